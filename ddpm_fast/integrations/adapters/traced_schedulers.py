"""The adapter for every subclass of diffusers' `SchedulerMixin` that has no other. Its methods are traced."""

from __future__ import annotations

import inspect
import sys
from functools import lru_cache
from typing import Any

from torch.compiler import is_compiling

from ddpm_fast._native import is_traced_or_intercepted
from ddpm_fast._torch import COPY_ON_WRITE_DEVICE_TYPES, is_symbolic, is_traced
from ddpm_fast.integrations.adapters import diffusers, flow_match
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryAdapter, LibraryObject, MethodSpec
from ddpm_fast.integrations.patching.guard import calls_inherited_method, compute_source_digest
from ddpm_fast.integrations.patching.wrapping import Function, get_original_method
from ddpm_fast.integrations.tracing import keys, noising
from ddpm_fast.integrations.tracing.cache import get_plan_cache
from ddpm_fast.integrations.tracing.degenerate import find_start_index
from ddpm_fast.integrations.tracing.sandbox import SandboxedMethod

_CAN_WATCH_CUDA = "cuda" in COPY_ON_WRITE_DEVICE_TYPES


def _make_traced_method(name: str, port: Function | None = None) -> MethodSpec:
    """`port` needs no trace, and supports the classes that have the ported method. It may return None."""
    is_noising = name not in ("step", "scale_model_input")

    def call_fused(self: LibraryObject, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (is_traced_or_intercepted() and (is_traced() or is_symbolic())):
            raise FusionFallback("torch is tracing the call")
        plans = get_plan_cache(type(self), name)
        code = plans.code
        if code.fallback_reason:
            raise FusionFallback(code.fallback_reason)
        if code.is_trivial:
            return code.method(self, *args, **kwargs)
        if not _CAN_WATCH_CUDA and getattr(self.__dict__.get("sigmas"), "is_cuda", False):
            raise FusionFallback("on this torch version, reading its sigmas from the GPU would cost a sync per call")
        attributes = self.__dict__
        if attributes.get("_step_index", 0) is None and not is_noising:
            attributes["_step_index"] = find_start_index(self, args[1] if len(args) > 1 else kwargs.get("timestep"))
        if port and _has_ported_method(code, name) and (result := port(self, *args, **kwargs)) is not None:
            return result
        if is_noising:
            return noising.add_noise(plans, self, args, kwargs)
        plan, pool = plans.find_plan(self, args, kwargs)
        return plan.run(pool, attributes)

    return MethodSpec(name, (call_fused,), draws=name == "step")


@lru_cache(maxsize=256)
def _has_ported_method(code: SandboxedMethod, name: str) -> bool:
    """Whether the method is the one that was ported or, for noising, a copy of it."""
    class_name = "FlowMatchEulerDiscreteScheduler" if name in ("step", "scale_noise") else "DDPMScheduler"
    cls = getattr(sys.modules["diffusers"], class_name)
    if name == "step":  # a later release may read another setting
        settings = code.names.keys() & inspect.signature(cls.__init__).parameters.keys()
        return code.is_library_code and code.owner is cls and settings <= {"num_train_timesteps", "stochastic_sampling"}
    digest, expected_digest = (compute_source_digest(get_original_method(item, name)) for item in (code.owner, cls))
    return code.is_library_code and digest is not None and digest == expected_digest


ADAPTER = LibraryAdapter(
    library="diffusers",
    module=r"diffusers\..*",
    class_name="SchedulerMixin",
    methods=(
        _make_traced_method("step", flow_match.step),
        _make_traced_method("scale_model_input"),
        _make_traced_method("add_noise", diffusers.add_noise),
        _make_traced_method("scale_noise", flow_match.scale_noise),
        _make_traced_method("get_velocity", diffusers.get_velocity),
    ),
    get_process=diffusers.get_process,
    min_version=(0, 35),
    is_original=lambda cls, base, name: not calls_inherited_method(cls, name),  # the sandbox checks the rest
    after_set_timesteps=keys.copy_arrays,
)

"""Steps at which the library's code wraps an index, divides by zero, or starts from the wrong repeated timestep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast._torch import has_no_value, is_capturing, is_traced
from ddpm_fast.integrations.adapters.adapter import LibraryObject
from ddpm_fast.integrations.patching.guard import is_defined_in
from ddpm_fast.integrations.patching.state import get_cached_array
from ddpm_fast.integrations.patching.wrapping import Function


class NotFinite(ValueError):
    """The step's result is inf or NaN whatever the data, and has no finite limit."""


def find_identity_sample(
    step: Function,
    attributes: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_retry: bool = False,
) -> Any:
    """The `sample` argument, if a library's `step` indexes ᾱ at t = -1, which wraps, or on a retry where ᾱ = 1."""
    if step.__name__ != "step" or "sigmas" in attributes or "alphas_cumprod" not in attributes:
        return None
    arguments = {**dict(zip(step.__code__.co_varnames[1:], args, strict=False)), **kwargs}
    t = arguments.get("timestep")
    if t is None or not (is_defined_in(step, "diffusers") or is_defined_in(step, "monai")):
        return None
    if isinstance(t, Tensor) and (t.is_meta or has_no_value(t) or is_capturing(t.device)):
        return None
    values = set(t.flatten().tolist() if isinstance(t, Tensor) else np.ravel(t))
    is_identity = values == {-1} or (is_retry and all(attributes["alphas_cumprod"][int(i)] == 1 for i in values))
    return arguments.get("sample") if is_identity else None


def call_original(original: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a call that falls back. At t = -1 the outputs of `step` become the sample, as in a fused call."""
    result = original(*args, **kwargs)
    sample = None if is_traced() else find_identity_sample(original, vars(args[0]), args[1:], kwargs)
    if sample is None:
        return result
    if isinstance(result, tuple):
        return tuple(sample.to(output.dtype, copy=True) for output in result)
    return type(result)(**{name: sample.to(output.dtype, copy=True) for name, output in result.items()})


def restart_solver(attributes: dict[str, Any], arguments: dict[str, object]) -> None:
    """Make the step first-order. A higher order divides by the previous step's length, which may be zero."""
    sigmas = attributes.get("sigmas", ())
    if len(sigmas) > 2 and sigmas[0] == sigmas[-2]:
        raise NotFinite  # every step has zero length, so the chain would return its starting noise
    cleared = {"lower_order_nums": 0, "last_sample": None}
    history = {"model_outputs": [None] * len(attributes.get("model_outputs", ()))}
    attributes.update({name: value for name, value in (cleared | history).items() if name in attributes})
    if "derivatives" in attributes:  # LMS takes its order as an argument
        arguments["order"] = 1


def describe_cause(scheduler: LibraryObject) -> str:
    """The message of `NotFinite`."""
    config, timesteps = scheduler.config, torch.as_tensor(scheduler.timesteps, device="cpu").tolist()
    prediction = config.get("prediction_type")
    if len(timesteps) > 1 and len(set(timesteps)) == 1:
        cause = f"all {len(timesteps)} timesteps are {timesteps[0]}; use fewer steps or another timestep_spacing"
    elif prediction == "sample" and hasattr(scheduler, "initial_alpha_cumprod"):
        cause = (
            "the inversion starts at zero noise, where prediction_type='sample' doesn't determine epsilon; "
            "pass set_alpha_to_one=False"
        )
    elif prediction == "epsilon" and getattr(scheduler, "alphas_cumprod", [1])[-1] == 0:
        cause = "at zero SNR prediction_type='epsilon' doesn't determine x0; use v_prediction"
    elif config.get("variance_type") == "fixed_large_log":
        cause = "variance_type='fixed_large_log' takes the square root of a negative logarithm; use 'fixed_large'"
    elif np.isnan(timesteps).any():
        cause = "set_timesteps gave NaN timesteps, because an ancestral sigma rounds to zero or below; use more steps"
    else:
        cause = "a coefficient is not finite; check for a sigma or alpha of zero, such as final_sigmas_type='zero'"
    return f"{type(scheduler).__name__}.step would return inf or NaN: {cause}"


def find_start_index(scheduler: LibraryObject, timestep: object) -> int | None:
    """The index of a chain's first timestep, if it is repeated. diffusers takes the second occurrence, and overruns.

    A view into `timesteps` has an index. A copy is ambiguous, so only the first timestep's is resolved.
    """
    attributes = vars(scheduler)
    if attributes.get("_begin_index") is not None or type(attributes.get("timesteps")) is not Tensor:
        return None
    timesteps = get_cached_array(scheduler, "timesteps")
    if timesteps is None or (type(timestep) is Tensor and (timestep.numel() != 1 or timestep.is_meta)):
        return None
    values = timesteps.numbers
    index = timesteps.find_index(timestep) if type(timestep) is Tensor else None
    if index is None:
        return 0 if len(values) > 1 and values[0] == values[1] and values[0] == timestep else None
    return index if index % getattr(scheduler, "order", 1) == 0 and values.count(values[index]) > 1 else None

"""Replacements for `_torch` that use torch's public API only. They run on versions newer than the tested ones.

No public function detects a dispatch mode, so every call is treated as intercepted: it launches its kernel through
the registered op, which is correct under any mode, and `torch.randn` draws its noise.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import assume_constant_result, is_compiling

__all__ = [
    "INTERCEPTION_QUERIES",
    "assume_constant_result",
    "call_below_autograd",
    "count_dispatch_modes",
    "get_bare_apply",
    "get_cuda_queries",
    "get_raw_stream",
    "get_version",
    "has_no_value",
    "increment_version",
    "is_any_autocast_enabled",
    "is_copy_on_write",
    "is_intercepted",
    "is_symbolic",
    "is_traced",
]

_PROBE_TENSOR = torch.empty(0, device="cpu")


class _TransformProbe(torch.autograd.Function):
    """It has no `setup_context`, so `apply` raises under every torch.func transform."""

    @staticmethod
    def forward(ctx: object) -> None:
        return None


def is_traced() -> bool:
    if is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    try:
        _TransformProbe.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return forward_ad.unpack_dual(_PROBE_TENSOR).primal is not _PROBE_TENSOR  # a view, inside a `dual_level`


def is_intercepted() -> bool:
    return True


def count_dispatch_modes() -> int:
    return 1


def is_symbolic() -> bool:
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")  # imported by whoever calls `make_fx`
    return bool(proxy_tensor and proxy_tensor.get_proxy_mode()) or type(torch.empty(0, device="cpu")) is not Tensor


def has_no_value(tensor: Tensor) -> bool:
    if is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return torch.func.debug_unwrap(tensor) is not tensor or is_symbolic()


def is_any_autocast_enabled() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return torch.is_autocast_enabled("cpu") or (accelerator is not None and torch.is_autocast_enabled(accelerator.type))


def call_below_autograd(op: Callable[..., Sequence[Tensor]], *arguments: object) -> Sequence[Tensor]:
    """Inference mode skips the autograd kernel. The results are cloned, since autograd rejects inference tensors."""
    with torch.inference_mode():
        results = op(*arguments)
    return [result.clone() for result in results]


def get_bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    return function.apply


def get_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def get_cuda_queries() -> dict[str, Callable[..., Any]]:
    return {
        "current_device": torch.cuda.current_device,
        "current_stream": get_raw_stream,
        "is_capturing": torch.cuda.is_current_stream_capturing,
    }


def get_version(tensor: Tensor) -> int | None:
    return None


def is_copy_on_write(tensor: Tensor) -> bool:
    return False


# The only query is always true, so the native call returns None before it reads the other entries.
INTERCEPTION_QUERIES = {"interception_queries": (is_intercepted,), "forward_ad": None, "is_function_mode_enabled": None}

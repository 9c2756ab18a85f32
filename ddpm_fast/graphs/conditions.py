"""The conditions of a replay: what forces a fallback to eager, and the global settings that a graph depends on."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from types import FunctionType

import torch
from torch import nn
from torch.nn.attention import current_flash_attention_impl

from ddpm_fast import backends
from ddpm_fast._torch import (
    UNTESTED_VERSION_REASON,
    get_attention_priority,
    is_capturing,
    is_compiled,
    is_intercepted,
    is_traced,
)
from ddpm_fast.graphs import cuda

COMPILED_REASON = "the model is already compiled"


class GraphFallback(BaseException):
    """Why a call runs eagerly. It isn't an `Exception`, which the model's own `except` could catch."""


def get_context_fallback_reason(device: torch.device) -> str | None:
    """Why no graph can be replayed on `device` in torch's current mode."""
    if UNTESTED_VERSION_REASON:
        return UNTESTED_VERSION_REASON
    if not cuda.is_gpu(device):
        return f"the data is on {device}, not on a CUDA device"
    if torch.is_grad_enabled():
        return "gradients are enabled: use torch.no_grad()"
    if is_traced() or is_intercepted() or is_capturing(device):
        return "the call is being traced or captured"
    return None


def get_model_fallback_reason(obj: object) -> str | None:
    """Why a model that refers to `obj` runs eagerly: it moves weights, skips layers or has graphs of its own."""
    if isinstance(obj, (nn.Module, FunctionType)) and is_compiled(obj):
        return COMPILED_REASON
    if isinstance(obj, nn.Module):
        if vars(obj).get("_hf_hook") is not None:
            return "the model is offloaded or dispatched by accelerate"
        if hooks := getattr(vars(obj).get("_diffusers_hook"), "hooks", None):
            return f"the model has diffusers' hook {next(iter(hooks))!r}"
    return None


def get_global_settings(device: torch.device) -> Hashable:
    """The current stream, and the global settings that select a model's kernels."""
    _initialize_attention_priority(device)
    backend, cudnn = torch.backends.cuda, torch.backends.cudnn
    matmul = backend.matmul
    return (
        (device, cuda.get_current_stream(device), backends._forced_backend),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        (cudnn.conv.fp32_precision, cudnn.enabled, cudnn.deterministic, cudnn.benchmark),  # type: ignore[attr-defined]
        matmul.allow_fp16_reduced_precision_reduction_split_k,
        matmul.allow_bf16_reduced_precision_reduction_split_k,
        (backend.preferred_blas_library(), backend.preferred_linalg_library()),
        cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
        (backend.math_sdp_enabled(), backend.fp16_bf16_reduction_math_sdp_allowed()),
        (*get_attention_priority(), current_flash_attention_impl()),
        (backend.flash_sdp_enabled(), backend.mem_efficient_sdp_enabled(), backend.cudnn_sdp_enabled()),
        torch.backends.mha.get_fastpath_enabled(),
        torch.nn.functional.scaled_dot_product_attention,  # attention libraries are often installed by replacing it
    )


@cache
def _initialize_attention_priority(device: torch.device) -> None:
    """On Hopper, the first attention call of a process moves cuDNN first in the priority order. Make that call now."""
    if torch.backends.cuda.math_sdp_enabled():  # the one backend that accepts any input
        with torch.autocast(device.type, enabled=False):
            torch.ops.aten.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 8, 8, dtype=torch.float32, device=device))

"""The quantile for dynamic thresholding, by selection: linear time, and no limit on size."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import ddpm_fast._native as _native
import ddpm_fast.backends as backends
from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.backends import torch_backend


def _detect_float64_ranks() -> bool:
    """Whether torch.quantile computes a float32 tensor's rank in float64, as 2.16 does and 2.13 doesn't."""
    # The rank is 9 in float32, and 8.9999998 in float64.
    values = torch.tensor([0.0] * 9 + [1.0] * 2, dtype=torch.float32, device="cpu")
    return values.quantile(0.9).item() < 1


_HAS_FLOAT64_RANKS = _detect_float64_ranks()


def compute_abs_quantile(x: Tensor, ratio: float, low: float = 0.0, high: float = math.inf) -> Tensor:
    """Per sample, the interpolated `ratio` quantile of |x|, kept within [low, high]. NaN if the sample has one."""
    if x.ndim == 0 or x.numel() == 0:
        return (x.abs().reshape(1) if x.ndim == 0 else x.new_ones(x.shape[0])).clamp(low, high)
    if x.ndim > 3 and not is_traced() and x.stride(1) == 1:
        x = x.movedim(1, -1)  # order doesn't matter, and channels_last then flattens in place
    count = x.numel() // x.shape[0]
    # Match torch.quantile, which rounds the ratio to the data's dtype. With float32 ranks it has a size limit.
    rank = ratio * (count - 1)
    if x.dtype is torch.float32 and _HAS_FLOAT64_RANKS and not x.is_mps:
        rank = _round_to_float32(ratio) * (count - 1)
    elif x.dtype is torch.float32 and count <= 2**24:
        rank = _round_to_float32(_round_to_float32(ratio) * (count - 1))
    below = math.floor(rank)
    top, weight = count - below, rank - below
    if count <= backends.MAX_SELECTION_LENGTH and _has_kernel(x):
        return backends.get_quantile_selector(x.device)(x.contiguous(), top, weight, low, high)
    return torch_backend.select_abs_quantile(x, top, weight, low, high)


def _round_to_float32(value: float) -> float:
    """Round to 24 bits, in arithmetic that torch.compile can trace (Veltkamp's split)."""
    scaled = value * (2**29 + 1)
    return scaled - (scaled - value)


def _has_kernel(x: Tensor) -> bool:
    return (
        x.dtype is torch.float32 and not (is_traced() or is_intercepted() or x.requires_grad) and _native.has_memory(x)
    )

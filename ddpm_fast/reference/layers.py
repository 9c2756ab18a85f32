"""The fused layers, with the parameters of `ddpm_fast.layers` that affect values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "gated_activation",
    "group_norm",
    "modulated_norm",
    "query_key_norm",
    "residual",
    "residual_group_norm",
    "residual_norm",
]

Array = NDArray[np.float64]


def _broadcast(operand: Array | None, x: Array, channel_dim: int, default: float) -> Any:
    """[C] and [B, C] operands gain the missing dimensions of `x`."""
    if operand is None:
        return default
    if operand.ndim == x.ndim:
        return operand
    kept_axes = [channel_dim % x.ndim] if operand.ndim == 1 else [0, channel_dim % x.ndim]
    return np.expand_dims(operand, [axis for axis in range(x.ndim) if axis not in kept_axes])


def _apply_activation(x: Array, activation: str | None) -> Any:
    if activation == "silu":
        return x * np.exp(-np.logaddexp(0, -x))
    if activation == "gelu":
        return x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))
    if activation == "gelu_tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x


def _modulate(
    x: Array, weight: Array | None, bias: Array | None, scale: Array | None, shift: Array | None, channel_dim: int
) -> Any:
    affine = x * _broadcast(weight, x, channel_dim, 1) + _broadcast(bias, x, channel_dim, 0)
    return affine * (1 + _broadcast(scale, x, channel_dim, 0)) + _broadcast(shift, x, channel_dim, 0)


def group_norm(
    x: Array,
    group_count: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    input_bias: Array | None = None,
    addend: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """activation((norm(x + input_bias + addend) · weight + bias) · (1 + scale) + shift), for `x` of [B, C, ...]."""
    groups = (x + _broadcast(input_bias, x, 1, 0) + _broadcast(addend, x, 1, 0)).reshape(len(x), group_count, -1)
    groups = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + eps)
    return _apply_activation(_modulate(groups.reshape(x.shape), weight, bias, scale, shift, 1), activation)


def residual(
    x: Array | None,
    y: Array,
    *,
    bias: Array | None = None,
    x_bias: Array | None = None,
    gate: Array | None = None,
    scale: float = 1.0,
    channel_dim: int = -1,
) -> Any:
    """(x + x_bias + gate · (y + bias)) · scale."""
    shortcut = _broadcast(x, y, channel_dim, 0) + _broadcast(x_bias, y, channel_dim, 0)
    return (shortcut + _broadcast(gate, y, channel_dim, 1) * (y + _broadcast(bias, y, channel_dim, 0))) * scale


def residual_group_norm(
    x: Array,
    y: Array,
    group_count: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    x_bias: Array | None = None,
    y_bias: Array | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """h = x + x_bias + y + y_bias, and `group_norm(h, ...)`."""
    total = residual(x, y, bias=y_bias, x_bias=x_bias, channel_dim=1)
    return total, group_norm(total, group_count, weight, bias, **options)


def modulated_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    rms: bool = False,
    scale: Array | None = None,
    shift: Array | None = None,
) -> Any:
    """(norm(x) · weight + bias) · (1 + scale) + shift, with LayerNorm or RMSNorm over the last dimension."""
    centered = x if rms else x - x.mean(-1, keepdims=True)
    return _modulate(centered / np.sqrt((centered**2).mean(-1, keepdims=True) + eps), weight, bias, scale, shift, -1)


def residual_norm(
    x: Array,
    y: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    gate: Array | None = None,
    total_bias: Array | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """With h = x + gate · y: h + total_bias, and `modulated_norm(h, ...)`."""
    total = residual(x, y, gate=gate)
    return total + _broadcast(total_bias, x, -1, 0), modulated_norm(total, weight, bias, **options)


def gated_activation(x: Array, activation: str = "gelu", *, gated: bool = True) -> Any:
    """x[..., :C] · activation(x[..., C:]) for `x` of shape [..., 2C], or activation(x) if not `gated`."""
    value, gate = np.split(x, 2, axis=-1) if gated else (np.ones_like(x), x)
    return value * _apply_activation(gate, activation)


def query_key_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    across_heads: bool = False,
    cos: Array | None = None,
    sin: Array | None = None,
) -> Any:
    """RMSNorm of `x`, [B, S, H, D], times `weight`, then the rotation of adjacent pairs by `cos` and `sin`."""
    rows = x.reshape(*x.shape[:2], -1) if across_heads else x
    normalized = modulated_norm(rows, weight, eps=eps, rms=True).reshape(x.shape)
    if cos is None or sin is None:
        return normalized
    cos, sin = (
        np.repeat(table, x.shape[-1] // table.shape[-1], axis=-1).reshape(-1, x.shape[1], 1, x.shape[-1])
        for table in (cos, sin)
    )
    result = normalized * cos
    result[..., 0::2] -= normalized[..., 1::2] * sin[..., 0::2]
    result[..., 1::2] += normalized[..., 0::2] * sin[..., 1::2]
    return result

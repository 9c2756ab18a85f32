"""RMSNorm and the rotary embedding of attention's queries and keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ddpm_fast.checks import check_finite, check_floating_tensor, make_unused_argument_error
from ddpm_fast.layers.call import LayerCall, OutputSpec, check_device, check_flags, check_shapes
from ddpm_fast.layers.dispatch import run_layer
from ddpm_fast.layers.launch import Launch, Plan, divide_up, needs_int64, round_up_to_power_of_two

MAX_BLOCK_SIZE, ELEMENTS_PER_WARP = 1024, 1024  # across heads, a block has every head
MAX_WARP_COUNT = 16
MAX_NORMALIZED_SIZE = 16384  # a program holds it in registers


def query_key_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    across_heads: bool = False,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """RMSNorm of `x`, [B, S, H, D], times `weight`, then (a, b) → (a cos − b sin, b cos + a sin) for adjacent pairs.

    Args:
        weight: [D], or [H · D] with `across_heads`.
        across_heads: Normalize all heads of a token together, as Wan does, instead of each head.
        cos, sin: Each [S, n] or [B or 1, S, 1, n]. n is D / 2 for one value per pair, or D for one per element.
        out: Receives the result. It may be strided, such as a slice of the joint sequence, and may be `x`.

    Returns:
        A contiguous tensor of `x`'s dtype.
    """
    return run_layer(QueryKeyNorm, (x, weight, cos, sin), (eps, across_heads), out)[0]


@dataclass
class QueryKeyNorm(LayerCall):
    name = "query_key_norm"
    accepts_out = True

    x: Tensor
    weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    eps: float
    across_heads: bool

    def check_arguments(self) -> OutputSpec:
        x, cos = self.x, self.cos
        if check_floating_tensor("x", x).ndim != 4:
            raise ValueError(f"x must be [batch, tokens, heads, head_dim], got shape {tuple(x.shape)}")
        batch_size, token_count, head_count, head_dim = x.shape
        check_flags(across_heads=self.across_heads)
        check_shapes((head_count * head_dim if self.across_heads else head_dim,), x.device, weight=self.weight)
        check_finite("eps", self.eps, low=0)
        if (cos is None) != (self.sin is None):
            raise (
                make_unused_argument_error("sin", None, needs="cos")
                if cos is None
                else make_unused_argument_error("cos", None, needs="sin")
            )
        if cos is not None:
            check_device("cos", cos, x.device)
            if head_dim % 2:
                raise ValueError(f"the last dimension of x must be even to apply cos and sin, got {head_dim}")
            leading_shapes = ((token_count,), (1, token_count, 1), (batch_size, token_count, 1))
            if tuple(cos.shape[:-1]) not in leading_shapes or cos.shape[-1] not in (head_dim, head_dim // 2):
                raise ValueError(
                    f"cos must be [{token_count}, n] or [{batch_size} or 1, {token_count}, 1, n] with "
                    f"n = {head_dim // 2} or {head_dim}, got shape {tuple(cos.shape)}"
                )
            check_shapes(tuple(cos.shape), x.device, sin=self.sin)
        return OutputSpec(tuple(x.shape), x.dtype, x.device)

    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        x = self.x.to(dtype)
        normalized_shape = x.shape[-2:] if self.across_heads else x.shape[-1:]
        result = functional.rms_norm(x, normalized_shape, eps=self.eps)
        if self.weight is not None:
            result = result * self.weight.to(dtype).reshape(normalized_shape)
        if self.cos is None or self.sin is None:
            return [result]
        cos, sin = (_align_table(table).to(dtype) for table in (self.cos, self.sin))
        if cos.shape[-1] != x.shape[-1]:
            cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
        rotated = torch.stack([-result[..., 1::2], result[..., ::2]], -1).flatten(-2)
        return [result * cos + rotated * sin]

    def plan_launches(self, out: Tensor) -> Plan | None:
        from ddpm_fast.layers.kernels.query_key_norm import query_key_norm_kernel

        x, weight, cos, sin = self.x, self.weight, self.cos, self.sin
        batch_size, token_count, head_count, head_dim = x.shape
        block_heads, block_columns = round_up_to_power_of_two(head_count), round_up_to_power_of_two(head_dim)
        if not self.across_heads:
            block_heads = min(block_heads, max(1, MAX_BLOCK_SIZE // block_columns))
        if block_heads * block_columns > MAX_NORMALIZED_SIZE:
            return None
        table_strides = [
            () if table is None else _align_table(table).expand(batch_size, -1, -1, -1).stride() for table in (cos, sin)
        ]
        arguments = (
            *(_get_strides(x.stride(), x), 0 if weight is None else weight.stride(0)),
            *(_get_strides(strides, x) for strides in table_strides),
            *(_get_strides(out.stride(), x), token_count, float(self.eps), head_count, head_dim, self.across_heads),
            *(cos is not None and cos.shape[-1] != head_dim, block_heads, block_columns),
            needs_int64(x, weight, cos, sin, out),
        )
        program_count = batch_size * token_count * divide_up(head_count, block_heads)
        warp_count = min(MAX_WARP_COUNT, max(1, block_heads * block_columns // ELEMENTS_PER_WARP))
        pointer_names = ("x", "weight", "cos", "sin", "out")
        return Plan([Launch(query_key_norm_kernel, program_count, pointer_names, arguments, warp_count)])

    @classmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        cos, sin = make_tensor(2, 2, 128).float()
        return cls(make_tensor(1, 2, 24, 128), make_tensor(128), cos, sin, 1e-6, False)


def _align_table(table: Tensor) -> Tensor:
    return table[None, :, None] if table.ndim == 2 else table


def _get_strides(strides: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    """Zero for a dimension of size 1, whose arbitrary stride would select another compiled kernel."""
    return tuple(stride if size > 1 else 0 for stride, size in zip(strides, x.shape, strict=False))

"""The gated residual connection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ddpm_fast.checks import check_finite
from ddpm_fast.layers.call import (
    LayerCall,
    OutputSpec,
    align_operand,
    check_broadcasts,
    check_flags,
    check_input,
    check_shapes,
    get_sum_dtype,
    is_channels_last,
)
from ddpm_fast.layers.dispatch import run_layer
from ddpm_fast.layers.launch import Launch, Plan, divide_up, merge_dimensions, needs_int64

BLOCK_SIZE, WARP_COUNT = 1024, 4


def residual(
    x: Tensor | None,
    y: Tensor,
    *,
    bias: Tensor | None = None,
    x_bias: Tensor | None = None,
    gate: Tensor | None = None,
    scale: float = 1.0,
    clamp: bool = False,
    channel_dim: int = -1,
    out: Tensor | None = None,
) -> Tensor:
    """(x + x_bias + gate · (y + bias)) · scale.

    Args:
        x: Of `y`'s shape, or None for zero.
        bias, x_bias, gate: Each [C], or [B, C], or with `y.ndim` dimensions that broadcast to `y`.
        clamp: Clamp the result to the finite range of its dtype.
        channel_dim: The dimension of `y` that has size C: 1 for images.
        out: Receives the result. It may be strided, and may be `x` or `y`.

    Returns:
        A tensor of the promoted dtype of `x` and `y`: channels-last if `y` is, and otherwise contiguous.
    """
    return run_layer(Residual, (x, y, bias, x_bias, gate), (scale, clamp, channel_dim), out)[0]


@dataclass
class Residual(LayerCall):
    name = "residual"
    accepts_out = True

    x: Tensor | None
    y: Tensor
    bias: Tensor | None
    x_bias: Tensor | None
    gate: Tensor | None
    scale: float
    clamp: bool
    channel_dim: int

    def check_arguments(self) -> OutputSpec:
        x, y = self.x, self.y
        check_input("y", y, min_ndim=1)
        check_shapes(tuple(y.shape), y.device, x=x)
        if not isinstance(self.channel_dim, int) or not -y.ndim <= self.channel_dim < y.ndim:
            raise ValueError(f"channel_dim must be an integer in [{-y.ndim}, {y.ndim - 1}], got {self.channel_dim!r}")
        check_broadcasts(y, self.channel_dim, bias=self.bias, x_bias=self.x_bias, gate=self.gate)
        check_finite("scale", self.scale)
        check_flags(clamp=self.clamp)
        return OutputSpec(tuple(y.shape), get_sum_dtype(y, x), y.device, is_channels_last(y))

    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        x, y, bias, x_bias, gate = (None if operand is None else operand.to(dtype) for operand in self._align_inputs())
        assert y is not None
        result = y if bias is None else y + bias
        result = result if gate is None else result * gate
        result = result if x is None else result + x
        result = result if x_bias is None else result + x_bias
        result = result if self.scale == 1 else result * self.scale
        if self.clamp:
            limit = torch.finfo(get_sum_dtype(self.y, self.x)).max
            result = result.clamp(-limit, limit)
        return [result]

    def plan_launches(self, out: Tensor) -> Plan | None:
        from ddpm_fast.layers.kernels.residual import residual_kernel

        inputs = self._align_inputs()
        if (layout := merge_dimensions(out, inputs)) is None:
            return None
        (batch_size, row_count, column_count), strides = layout
        limit = torch.finfo(out.dtype).max if self.clamp else torch.inf
        arguments = (*strides, row_count, column_count, float(self.scale), limit, BLOCK_SIZE, needs_int64(*inputs, out))
        program_count = batch_size * divide_up(row_count * column_count, BLOCK_SIZE)
        pointer_names = ("x", "y", "bias", "x_bias", "gate", "out")
        return Plan([Launch(residual_kernel, program_count, pointer_names, arguments, WARP_COUNT)])

    @classmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        return cls(make_tensor(2, 5, 48), make_tensor(2, 5, 48), None, None, make_tensor(2, 48), 0.5, False, -1)

    def _align_inputs(self) -> list[Tensor | None]:
        inputs = (self.x, self.y, self.bias, self.x_bias, self.gate)
        return [None if operand is None else align_operand(operand, self.y, self.channel_dim) for operand in inputs]

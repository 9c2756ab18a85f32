"""LayerNorm and RMSNorm with adaptive scale and shift, optionally after a gated residual connection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ddpm_fast.checks import check_finite, check_floating_tensor, make_unused_argument_error
from ddpm_fast.layers.call import (
    LayerCall,
    OutputSpec,
    align_operand,
    check_broadcasts,
    check_flags,
    check_input,
    check_shapes,
    get_sum_dtype,
)
from ddpm_fast.layers.dispatch import run_layer
from ddpm_fast.layers.launch import Launch, Plan, divide_up, merge_dimensions, needs_int64, round_up_to_power_of_two

MIN_BLOCK_SIZE, ELEMENTS_PER_WARP = 1024, 512
MAX_WARP_COUNT = 16
MAX_ROW_LENGTH = 16384  # a program holds a whole row in registers


def modulated_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    rms: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """(norm(x) · weight + bias) · (1 + scale) + shift, normalized over the last dimension, of size C.

    Args:
        weight, bias: Each [C].
        rms: RMSNorm instead of LayerNorm.
        scale, shift: Each [C], or [B, C], or with `x.ndim` dimensions that broadcast to `x`, such as per token.

    Returns:
        A contiguous tensor of `x`'s dtype.
    """
    return run_layer(ModulatedNorm, (x, None, None, weight, bias, scale, shift, None), (eps, rms, False))[0]


def residual_norm(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    clamp: bool = False,
    eps: float = 1e-5,
    rms: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    total_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """h = x + gate · y, and `modulated_norm(h, ...)`, which reads h before it is rounded.

    Args:
        gate, clamp: As in `residual`.
        total_bias: [C], added to the returned h but not to the norm's input. It takes the bias of a linear layer
            whose product is then accumulated with `h.addmm_`.

    Returns:
        h and its norm. Both are contiguous, of the promoted dtype of `x` and `y`.
    """
    if y is None:
        check_floating_tensor("y", y)
    tensors = (x, y, gate, weight, bias, scale, shift, total_bias)
    normalized, total = run_layer(ModulatedNorm, tensors, (eps, rms, clamp))
    return total, normalized


@dataclass
class ModulatedNorm(LayerCall):
    """The outputs are the normalized tensor and, if `y` is present, the sum."""

    name = "modulated_norm"

    x: Tensor
    y: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    total_bias: Tensor | None
    eps: float
    rms: bool
    clamp: bool

    def count_outputs(self) -> int:
        return 1 if self.y is None else 2

    def check_arguments(self) -> OutputSpec:
        x, y = self.x, self.y
        check_input("x", x, min_ndim=1)
        check_shapes(tuple(x.shape), x.device, y=y)
        check_shapes((x.shape[-1],), x.device, weight=self.weight, bias=self.bias, total_bias=self.total_bias)
        check_broadcasts(x, -1, gate=self.gate, scale=self.scale, shift=self.shift)
        check_finite("eps", self.eps, low=0)
        check_flags(rms=self.rms, clamp=self.clamp)
        if y is None and (self.gate is not None or self.clamp):
            raise make_unused_argument_error("clamp" if self.clamp else "gate", self.clamp or self.gate, needs="y")
        if y is None and self.total_bias is not None:
            raise make_unused_argument_error("total_bias", None, needs="y")
        return OutputSpec(tuple(x.shape), get_sum_dtype(x, y), x.device)

    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        total, y, gate, weight, bias, scale, shift, total_bias = (
            None if operand is None else operand.to(dtype) for operand in self._align_inputs()
        )
        assert total is not None
        if y is not None:
            total = total + (y if gate is None else gate * y)
        if self.clamp:
            limit = torch.finfo(get_sum_dtype(self.x, self.y)).max
            total = total.clamp(-limit, limit)
        result = (functional.rms_norm if self.rms else functional.layer_norm)(total, total.shape[-1:], eps=self.eps)
        result = result if weight is None else result * weight
        result = result if bias is None else result + bias
        result = result if scale is None else result * (1 + scale)
        result = result if shift is None else result + shift
        return [result] if y is None else [result, total if total_bias is None else total + total_bias]

    def plan_launches(self, out: Tensor) -> Plan | None:
        from ddpm_fast.layers.kernels.modulated_norm import modulated_norm_kernel

        inputs = self._align_inputs()
        if out.shape[-1] > MAX_ROW_LENGTH or (layout := merge_dimensions(out, inputs, keep_last=True)) is None:
            return None
        (batch_size, row_count, column_count), strides = layout
        block_columns = round_up_to_power_of_two(column_count)
        block_rows = max(1, MIN_BLOCK_SIZE // block_columns)
        warp_count = min(MAX_WARP_COUNT, max(1, block_rows * block_columns // ELEMENTS_PER_WARP))
        limit = torch.finfo(out.dtype).max if self.clamp else torch.inf
        constants = (self.rms, block_rows, block_columns, needs_int64(*inputs, out))
        arguments = (*strides, row_count, column_count, float(self.eps), limit, *constants)
        total_name = "y" if self.y is None else "second_out"
        pointer_names = ("x", "y", "gate", "weight", "bias", "scale", "shift", "total_bias", "out", total_name)
        program_count = batch_size * divide_up(row_count, block_rows)
        return Plan([Launch(modulated_norm_kernel, program_count, pointer_names, arguments, warp_count)])

    @classmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        x, y, weight, bias = make_tensor(2, 3, 640), make_tensor(2, 3, 640), make_tensor(640), make_tensor(640)
        return cls(x, y, None, weight, bias, None, None, None, 1e-5, False, False)

    def _align_inputs(self) -> list[Tensor | None]:
        inputs = (self.x, self.y, self.gate, self.weight, self.bias, self.scale, self.shift, self.total_bias)
        return [None if operand is None else align_operand(operand, self.x) for operand in inputs]

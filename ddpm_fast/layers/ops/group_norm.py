"""GroupNorm, with the additions before it and the activation after it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ddpm_fast.checks import (
    check_choice,
    check_finite,
    check_floating_tensor,
    check_positive_int,
    make_unused_argument_error,
)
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
from ddpm_fast.layers.launch import Launch, Plan, divide_up, needs_int64

# Tiles are (pixels, channels), keyed by whether x is channels-last.
STATISTICS_TILES = {True: (16, 64), False: (128, 8)}
NORMALIZE_TILES = {True: (64, 64), False: (128, 32)}
STATISTICS_UNROLL = {True: 8, False: 4}  # tiles in flight per program
# A load can't pass the store of the previous tile, so the residual form needs larger tiles.
RESIDUAL_TILES, RESIDUAL_UNROLL = {True: (32, 64), False: (256, 8)}, 2
STATISTICS_WARP_COUNT, NORMALIZE_WARP_COUNT = 4, 4
STATISTICS_PROGRAM_COUNT = 1024  # per sample, at most. It is a constant, so a result doesn't depend on the batch size.
COEFFICIENT_BLOCK_SIZE, COEFFICIENT_WARP_COUNT = 1024, 4
PIXEL_ALIGNMENT = 8  # a contiguous x gets 16-byte loads if this divides its pixel count


def group_norm(
    x: Tensor,
    group_count: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    input_bias: Tensor | None = None,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Literal["silu"] | None = None,
    channels_last: bool = False,
) -> Tensor:
    """activation((norm(x + input_bias + addend) · weight + bias) · (1 + scale) + shift), for `x` of shape [B, C, ...].

    Args:
        weight, bias, input_bias: Each [C]. `input_bias` takes the preceding convolution's bias.
        addend, scale, shift: Each [C], [B, C] or [B, C, 1, ...]. They take the time embedding.
        channels_last: Return a channels-last tensor whatever the layout of `x`.

    Returns:
        A tensor of `x`'s dtype: channels-last if `x` is, and otherwise contiguous.
    """
    tensors = (x, weight, bias, input_bias, addend, scale, shift, None, None, None)
    return run_layer(GroupNorm, tensors, (group_count, eps, activation, channels_last))[0]


def residual_group_norm(
    x: Tensor,
    y: Tensor,
    group_count: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    x_bias: Tensor | None = None,
    y_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Literal["silu"] | None = None,
    channels_last: bool = False,
) -> tuple[Tensor, Tensor]:
    """h = x + x_bias + y + y_bias, and `group_norm(h, ...)`. The pass that writes h also computes its statistics.

    Args:
        x, y: Both of shape [B, C, ...].
        weight, bias, x_bias, y_bias: Each [C]. `x_bias` and `y_bias` take the preceding convolutions' biases.
        channels_last: Return channels-last tensors whatever the layout of `x`.

    Returns:
        h, and the norm of h as it was rounded. Both have the promoted dtype of `x` and `y`, and are channels-last if
        `x` is, and otherwise contiguous.
    """
    if y is None:
        check_floating_tensor("y", y)
    tensors = (x, weight, bias, None, None, None, None, y, x_bias, y_bias)
    normalized, total = run_layer(GroupNorm, tensors, (group_count, eps, activation, channels_last))
    return total, normalized


@dataclass
class GroupNorm(LayerCall):
    """The outputs are the normalized tensor and, if `y` is present, the residual sum."""

    name = "group_norm"

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    input_bias: Tensor | None
    addend: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    y: Tensor | None
    x_bias: Tensor | None
    y_bias: Tensor | None
    group_count: int
    eps: float
    activation: str | None
    channels_last: bool

    def count_outputs(self) -> int:
        return 1 if self.y is None else 2

    def check_arguments(self) -> OutputSpec:
        x = self.x
        check_input("x", x, min_ndim=2)
        # Dynamo in torch 2.11 can't trace the check of a symbolic integer, which `index` specializes.
        group_count = operator.index(self.group_count) if type(self.group_count) is int else self.group_count
        if x.shape[1] % check_positive_int("group_count", group_count):
            raise ValueError(f"group_count must divide the {x.shape[1]} channels of x, got {self.group_count}")
        check_shapes((x.shape[1],), x.device, weight=self.weight, bias=self.bias, input_bias=self.input_bias)
        check_shapes(tuple(x.shape), x.device, y=self.y)
        check_shapes((x.shape[1],), x.device, x_bias=self.x_bias, y_bias=self.y_bias)
        if self.y is None and (self.x_bias is not None or self.y_bias is not None):
            raise make_unused_argument_error("y_bias" if self.x_bias is None else "x_bias", None, needs="y")
        per_sample = {"addend": self.addend, "scale": self.scale, "shift": self.shift}
        check_broadcasts(x, 1, **per_sample)
        for name, operand in per_sample.items():
            if operand is not None and any(size != 1 for size in operand.shape[2:]):
                raise ValueError(f"{name} must be constant over pixels, got shape {tuple(operand.shape)}")
        check_finite("eps", self.eps, low=0)
        if self.activation is not None:
            check_choice("activation", self.activation, ("silu",))
        check_flags(channels_last=self.channels_last)
        return OutputSpec(tuple(x.shape), get_sum_dtype(x, self.y), x.device, self.channels_last or is_channels_last(x))

    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        weight, bias, input_bias, addend, scale, shift = (
            None if operand is None else operand.to(dtype) for operand in self._align_operands().values()
        )
        total = self.x.to(dtype)
        if self.y is not None:
            biases = (
                align_operand(item, total, 1).to(dtype) for item in (self.x_bias, self.y_bias) if item is not None
            )
            total = (total + self.y + sum(biases)).to(get_sum_dtype(self.x, self.y)).to(dtype)
        result = total if input_bias is None else total + input_bias
        result = result if addend is None else result + addend
        # Each group as one row. torch's own CPU kernel for channels-last input loses the variance of a large mean.
        groups = result.unflatten(1, (int(self.group_count), result.shape[1] // self.group_count)).flatten(2)
        result = functional.layer_norm(groups, groups.shape[-1:], eps=self.eps).reshape(result.shape)
        result = result if weight is None else result * weight
        result = result if bias is None else result + bias
        result = result if scale is None else result * (1 + scale)
        result = result if shift is None else result + shift
        result = result if self.activation is None else functional.silu(result)
        return [result] if self.y is None else [result, total]

    def plan_launches(self, out: Tensor) -> Plan | None:
        from ddpm_fast.layers.kernels import group_norm as kernels

        batch_size, channel_count = out.shape[:2]
        pixel_count, group_count = out.numel() // (batch_size * channel_count), int(self.group_count)
        x_strides, out_strides = _get_strides(self.x), _get_strides(out)
        y_strides = () if self.y is None else _get_strides(self.y)
        if x_strides is None or y_strides is None or out_strides is None:
            return None
        is_x_channels_last = x_strides[-1] == 1
        has_pixel_vectors = 1 in (x_strides[1], out_strides[1]) and pixel_count % PIXEL_ALIGNMENT == 0
        constants = (
            PIXEL_ALIGNMENT if has_pixel_vectors else 1,
            needs_int64(self.x, self.y, out, self.x_bias, self.y_bias),
        )

        tile, unroll = STATISTICS_TILES[is_x_channels_last], STATISTICS_UNROLL[is_x_channels_last]
        if self.y is not None:
            tile, unroll = RESIDUAL_TILES[is_x_channels_last], RESIDUAL_UNROLL
        tile_count, step = divide_up(channel_count, tile[1]), tile[0] * unroll
        step_count = divide_up(pixel_count, step * max(1, STATISTICS_PROGRAM_COUNT // tile_count))
        split_count = divide_up(pixel_count, step * step_count)
        sizes = (pixel_count, channel_count, split_count)
        statistics_offset = 3 * batch_size * channel_count  # the workspace starts with the coefficients
        bias_strides = [0 if item is None else item.stride(0) for item in (self.x_bias, self.y_bias)]
        total_name, total_strides = ("y", ()) if self.y is None else ("second_out", out_strides)
        statistics_strides = (x_strides, y_strides, total_strides, *bias_strides)
        statistics = Launch(
            kernels.statistics_kernel,
            batch_size * split_count * tile_count,
            ("x", "y", "x_bias", "y_bias", total_name, "workspace"),
            (*statistics_strides, *sizes, step_count, statistics_offset, *tile, unroll, *constants),
            STATISTICS_WARP_COUNT,
        )

        # An absent operand is passed as x, with a negative stride, so all combinations share one compiled kernel.
        operands = self._align_operands()
        operand_strides = [
            stride
            for operand in operands.values()
            for stride in ((0, -1) if operand is None else operand.expand(out.shape).stride()[:2])
        ]
        split_size, eps = step * step_count, float(self.eps)
        coefficients = Launch(
            kernels.coefficient_kernel,
            batch_size * group_count,
            (*("x" if operand is None else name for name, operand in operands.items()), "workspace"),
            (*operand_strides, *sizes, split_size, statistics_offset, group_count, eps, COEFFICIENT_BLOCK_SIZE),
            COEFFICIENT_WARP_COUNT,
        )

        input_name, strides = ("x", (x_strides, out_strides)) if self.y is None else ("second_out", (out_strides,) * 2)
        tile = NORMALIZE_TILES[strides[0][-1] == 1]
        normalize = Launch(
            kernels.normalize_kernel,
            batch_size * divide_up(pixel_count, tile[0]) * divide_up(channel_count, tile[1]),
            (input_name, "workspace", "out"),
            (*strides, pixel_count, channel_count, int(self.activation is not None), *tile, *constants),
            NORMALIZE_WARP_COUNT,
        )
        return Plan([statistics, coefficients, normalize], batch_size * channel_count * (3 + 2 * split_count))

    @classmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        x, y = make_tensor(2, 1, 11, 13, 48).movedim(-1, 2)
        weight, bias, y_bias, addend = make_tensor(4, 48)
        return cls(x, weight, bias, None, addend, None, None, y, None, y_bias, 2, 1e-5, "silu", False)

    def _align_operands(self) -> dict[str, Tensor | None]:
        operands = {name: getattr(self, name) for name in ("weight", "bias", "input_bias", "addend", "scale", "shift")}
        return {name: None if value is None else align_operand(value, self.x, 1) for name, value in operands.items()}


def _get_strides(x: Tensor) -> tuple[int, int, int] | None:
    """The strides of (sample, pixel, channel), or None if one stride doesn't describe the pixels."""
    try:
        batch_stride, channel_stride, pixel_stride = x.view(*x.shape[:2], -1).stride()
    except RuntimeError:
        return None
    return batch_stride if x.shape[0] > 1 else 0, pixel_stride, channel_stride

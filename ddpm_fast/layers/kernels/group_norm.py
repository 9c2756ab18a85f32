"""The three kernels of `layers.group_norm` and `layers.residual_group_norm`.

Statistics are per channel, so the tiles don't depend on the group size, and a per-channel addend only moves a mean.
The float32 workspace holds [B, 3, C] coefficients, then [B, C, splits, 2] statistics. There are no atomics: every sum
has a fixed order.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ddpm_fast.backends.triton_formulas import cast_to_float32, cast_to_storage
from ddpm_fast.backends.triton_kernels import Block, Blocks
from ddpm_fast.layers.kernels.common import get_program_index, load_float32, multiply_by_sigmoid, store_rounded


@triton.jit
def get_tile(
    channel_count: Block, block_count: Block, BLOCK_CHANNELS: tl.constexpr, INT64: tl.constexpr
) -> tuple[Block, Block, Block]:
    """This program's sample, block of pixels and channels. Consecutive programs take adjacent channels."""
    program = get_program_index(INT64)
    tile_count = tl.cdiv(channel_count, BLOCK_CHANNELS)
    channels = program % tile_count * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return program // tile_count // block_count, program // tile_count % block_count, channels


@triton.jit(do_not_specialize=["pixel_count", "split_count", "step_count", "statistics_offset"])
def statistics_kernel(
    x: Block, y: Block, x_bias: Block, y_bias: Block, total_out: Block, workspace: Block,
    x_strides: Blocks, y_strides: Blocks, out_strides: Blocks, x_bias_stride: Block, y_bias_stride: Block,
    pixel_count: Block, channel_count: Block, split_count: Block, step_count: Block, statistics_offset: Block,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, UNROLL: tl.constexpr,
    PIXEL_ALIGNMENT: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    """The mean and the sum of squared deviations of each channel, over one split of the pixels.

    With `y`, they are those of the residual sum as it is stored in `total_out`.
    """
    batch, split, channels = get_tile(channel_count, split_count, BLOCK_CHANNELS, INT64)
    pixel_count = pixel_count // PIXEL_ALIGNMENT * PIXEL_ALIGNMENT  # proves the divisibility to the compiler
    split_size = step_count * (UNROLL * BLOCK_PIXELS)
    start = split * split_size
    count = tl.minimum(pixel_count - start, split_size)
    channel_mask = channels < channel_count
    x += batch * x_strides[0] + channels * x_strides[2]
    pixels = start + tl.arange(0, BLOCK_PIXELS)[:, None]

    # Deviations are from the first tile's mean, which is close enough to the true mean that the sums don't cancel.
    first_mask = channel_mask & (pixels < pixel_count)
    first_tile = load_float32(x + pixels * x_strides[1], first_mask)
    if y is not None:
        y += batch * y_strides[0] + channels * y_strides[2]
        total_out += batch * out_strides[0] + channels * out_strides[2]
        biases = tl.zeros((1, BLOCK_CHANNELS), tl.float32)
        if x_bias is not None:
            biases += load_float32(x_bias + channels * x_bias_stride, channel_mask)
        if y_bias is not None:
            biases += load_float32(y_bias + channels * y_bias_stride, channel_mask)
        first_tile = tl.where(
            first_mask, first_tile + load_float32(y + pixels * y_strides[1], first_mask) + biases, 0.0
        )
    pivot = tl.sum(first_tile, 0, keep_dims=True) / tl.minimum(count, BLOCK_PIXELS).to(tl.float32)
    sums = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    step = start * 0
    while step < count:
        for index in tl.static_range(UNROLL):
            tile_pixels = pixels + (step // BLOCK_PIXELS + index) * BLOCK_PIXELS
            mask = channel_mask & (tile_pixels < pixel_count)
            values = load_float32(x + tile_pixels * x_strides[1], mask)
            if y is not None:
                values = values + load_float32(y + tile_pixels * y_strides[1], mask) + biases
                rounded = cast_to_storage(values, total_out.dtype.element_ty)
                tl.store(total_out + tile_pixels * out_strides[1], rounded, mask=mask)
                values = cast_to_float32(rounded)
            deviations = tl.where(mask, values - pivot, 0.0)
            sums += deviations
            squares += deviations * deviations
        step += UNROLL * BLOCK_PIXELS

    total = tl.sum(sums, 0, keep_dims=True)
    mean_deviation = total / count.to(tl.float32)
    statistics = (
        workspace + statistics_offset + 2 * ((batch.to(tl.int64) * channel_count + channels) * split_count + split)
    )
    tl.store(statistics, pivot + mean_deviation, mask=channel_mask)
    tl.store(statistics + 1, tl.maximum(tl.sum(squares, 0, keep_dims=True) - total * mean_deviation, 0.0), channel_mask)


@triton.jit
def load_optional(operand: Blocks, batch: Block, channels: Block, mask: Block, default: Block) -> Block:
    """`operand` is (pointer, batch stride, channel stride). A negative channel stride marks it as absent."""
    is_present = channels * 0 + operand[2] >= 0  # the interpreter fails to broadcast a scalar mask
    values = load_float32(operand[0] + batch * operand[1] + channels * operand[2], mask & is_present)
    return tl.where(is_present, values, default)


@triton.jit
def load_addend(input_bias: Blocks, addend: Blocks, batch: Block, channels: Block, mask: Block) -> Block:
    return load_optional(input_bias, batch, channels, mask, 0.0) + load_optional(addend, batch, channels, mask, 0.0)


@triton.jit(do_not_specialize=range(25))  # every pointer and integer
def coefficient_kernel(
    weight: Block, bias: Block, input_bias: Block, addend: Block, scale: Block, shift: Block, workspace: Block,
    weight_batch_stride: Block, weight_stride: Block, bias_batch_stride: Block, bias_stride: Block,
    input_bias_batch_stride: Block, input_bias_stride: Block,
    addend_batch_stride: Block, addend_stride: Block, scale_batch_stride: Block, scale_stride: Block,
    shift_batch_stride: Block, shift_stride: Block,
    pixel_count: Block, channel_count: Block, split_count: Block, split_size: Block, statistics_offset: Block,
    group_count: Block, eps: Block,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Combine one group's statistics into (center, slope, intercept) for each of its channels."""
    batch = (tl.program_id(0) // group_count).to(tl.int64)
    group_size = channel_count // group_count
    first_channel = (tl.program_id(0) % group_count * group_size).to(tl.int64)
    input_bias_operand = (input_bias, input_bias_batch_stride, input_bias_stride)
    addend_operand = (addend, addend_batch_stride, addend_stride)
    statistics = workspace + statistics_offset + 2 * (batch * channel_count + first_channel) * split_count
    entry_count = group_size * split_count

    # Each lane merges its entries by Chan's parallel update, relative to the first entry's mean.
    pivot = tl.load(statistics) + load_addend(input_bias_operand, addend_operand, batch, first_channel, group_size > 0)
    counts = tl.zeros((BLOCK_SIZE,), tl.float32)
    means = tl.zeros((BLOCK_SIZE,), tl.float32)
    squares = tl.zeros((BLOCK_SIZE,), tl.float32)
    start = entry_count * 0
    while start < entry_count:
        entries = start + tl.arange(0, BLOCK_SIZE)
        mask = entries < entry_count
        addends = load_addend(input_bias_operand, addend_operand, batch, first_channel + entries // split_count, mask)
        differences = tl.where(mask, load_float32(statistics + 2 * entries, mask) - pivot + addends - means, 0.0)
        sizes = tl.where(mask, tl.minimum(pixel_count - entries % split_count * split_size, split_size), 0)
        fractions = sizes.to(tl.float32) / tl.maximum(counts + sizes.to(tl.float32), 1.0)
        squares += load_float32(statistics + 2 * entries + 1, mask) + counts * fractions * differences * differences
        means += fractions * differences
        counts += sizes.to(tl.float32)
        start += BLOCK_SIZE
    element_count = group_size.to(tl.float32) * pixel_count.to(tl.float32)
    mean = tl.sum(counts * means) / element_count
    inverse_std = tl.rsqrt(tl.sum(squares + counts * (means - mean) * (means - mean)) / element_count + eps)

    start = entry_count * 0
    while start < group_size:
        indices = start + tl.arange(0, BLOCK_SIZE // 8)
        channels, channel_mask = first_channel + indices, indices < group_size
        # The group's mean, less the addend, as a rounded center and a remainder that goes into the intercept.
        offsets = load_addend(input_bias_operand, addend_operand, batch, channels, channel_mask)
        centers = pivot - offsets + mean
        remainders = mean - (centers - pivot + offsets)
        weights = load_optional((weight, weight_batch_stride, weight_stride), batch, channels, channel_mask, 1.0)
        biases = load_optional((bias, bias_batch_stride, bias_stride), batch, channels, channel_mask, 0.0)
        scales = 1.0 + load_optional((scale, scale_batch_stride, scale_stride), batch, channels, channel_mask, 0.0)
        shifts = load_optional((shift, shift_batch_stride, shift_stride), batch, channels, channel_mask, 0.0)
        slopes = inverse_std * weights * scales
        coefficients = workspace + 3 * batch * channel_count + channels
        tl.store(coefficients, centers, mask=channel_mask)
        tl.store(coefficients + channel_count, slopes, mask=channel_mask)
        tl.store(coefficients + 2 * channel_count, biases * scales + shifts - remainders * slopes, mask=channel_mask)
        start += BLOCK_SIZE // 8


@triton.jit(do_not_specialize=["pixel_count", "applies_silu"])
def normalize_kernel(
    x: Block, workspace: Block, out: Block, x_strides: Blocks, out_strides: Blocks, pixel_count: Block,
    channel_count: Block, applies_silu: Block,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, PIXEL_ALIGNMENT: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    """(x − center) · slope + intercept, and the activation."""
    batch, block, channels = get_tile(channel_count, tl.cdiv(pixel_count, BLOCK_PIXELS), BLOCK_CHANNELS, INT64)
    pixels = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel_mask = channels < channel_count
    mask = channel_mask & (pixels < pixel_count // PIXEL_ALIGNMENT * PIXEL_ALIGNMENT)
    values = load_float32(x + batch * x_strides[0] + pixels * x_strides[1] + channels * x_strides[2], mask)
    coefficients = workspace + 3 * batch.to(tl.int64) * channel_count + channels
    centers = load_float32(coefficients, channel_mask)
    slopes = load_float32(coefficients + channel_count, channel_mask)
    values = (values - centers) * slopes + load_float32(coefficients + 2 * channel_count, channel_mask)
    if applies_silu:
        values = multiply_by_sigmoid(values, values)
    store_rounded(out + batch * out_strides[0] + pixels * out_strides[1] + channels * out_strides[2], values, mask)

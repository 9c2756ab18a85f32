"""The kernel of `layers.modulated_norm` and `layers.residual_norm`."""

from __future__ import annotations

import triton
import triton.language as tl

from ddpm_fast.backends.triton_formulas import clamp
from ddpm_fast.backends.triton_kernels import Block, Blocks
from ddpm_fast.layers.kernels.common import get_addresses, get_program_index, load_operand, store_rounded


@triton.jit(do_not_specialize=["row_count"])
def modulated_norm_kernel(
    x: Block, y: Block, gate: Block, weight: Block, bias: Block, scale: Block, shift: Block,
    total_bias: Block, out: Block, total_out: Block,
    x_strides: Blocks, y_strides: Blocks, gate_strides: Blocks, weight_strides: Blocks, bias_strides: Blocks,
    scale_strides: Blocks, shift_strides: Blocks, total_bias_strides: Blocks, out_strides: Blocks,
    row_count: Block, column_count: Block, eps: Block, limit: Block,
    RMS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    program = get_program_index(INT64)
    block_count = tl.cdiv(row_count, BLOCK_ROWS)
    rows = program % block_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :].to(program.dtype)
    # Rows past the end repeat the last one, so a load needs only the column mask, and keeps its operand's shape.
    indices = (program // block_count, tl.minimum(rows, row_count - 1), columns)
    load_mask = columns < column_count
    store_mask = load_mask & (rows < row_count)

    values = load_operand(x, x_strides, indices, load_mask)
    if y is not None:
        update = load_operand(y, y_strides, indices, load_mask)
        if gate is not None:
            update *= load_operand(gate, gate_strides, indices, load_mask)
        values = clamp(values + update, -limit, limit)
        total = values
        if total_bias is not None:
            total += load_operand(total_bias, total_bias_strides, indices, load_mask)
        store_rounded(get_addresses(total_out, out_strides, indices), total, store_mask)

    length = tl.cast(column_count, tl.float32)
    if not RMS:
        # In float32 the rounding error of a large mean is visible, so a second pass removes it.
        for _ in tl.static_range(2 if out.dtype.element_ty == tl.float32 else 1):
            values = tl.where(load_mask, values - tl.div_rn(tl.sum(values, 1, keep_dims=True), length), 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / length + eps)

    if weight is not None:
        values *= load_operand(weight, weight_strides, indices, load_mask)
    if bias is not None:
        values += load_operand(bias, bias_strides, indices, load_mask)
    if scale is not None:
        values *= 1.0 + load_operand(scale, scale_strides, indices, load_mask)
    if shift is not None:
        values += load_operand(shift, shift_strides, indices, load_mask)
    store_rounded(get_addresses(out, out_strides, indices), values, store_mask)

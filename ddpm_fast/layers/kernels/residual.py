"""The kernel of `layers.residual`."""

from __future__ import annotations

import triton
import triton.language as tl

from ddpm_fast.backends.triton_formulas import clamp
from ddpm_fast.backends.triton_kernels import Block, Blocks
from ddpm_fast.layers.kernels.common import get_addresses, get_flat_indices, load_operand, store_rounded


@triton.jit(do_not_specialize=["row_count"])
def residual_kernel(
    x: Block, y: Block, bias: Block, x_bias: Block, gate: Block, out: Block,
    x_strides: Blocks, y_strides: Blocks, bias_strides: Blocks, x_bias_strides: Blocks, gate_strides: Blocks,
    out_strides: Blocks,
    row_count: Block, column_count: Block, scale: Block, limit: Block,
    BLOCK_SIZE: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    indices, mask = get_flat_indices(row_count, column_count, BLOCK_SIZE, INT64)
    result = load_operand(y, y_strides, indices, mask)
    if bias is not None:
        result += load_operand(bias, bias_strides, indices, mask)
    if gate is not None:
        result *= load_operand(gate, gate_strides, indices, mask)
    if x is not None:
        result += load_operand(x, x_strides, indices, mask)
    if x_bias is not None:
        result += load_operand(x_bias, x_bias_strides, indices, mask)
    store_rounded(get_addresses(out, out_strides, indices), clamp(result * scale, -limit, limit), mask)

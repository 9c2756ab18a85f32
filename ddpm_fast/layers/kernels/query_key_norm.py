"""The kernel of `layers.query_key_norm`."""

from __future__ import annotations

import triton
import triton.language as tl

from ddpm_fast.backends.triton_kernels import Block, Blocks
from ddpm_fast.layers.kernels.common import get_program_index, load_float32, store_rounded


@triton.jit
def load_table(
    table: Block, strides: Blocks, batch: Block, token: Block, columns: Block, mask: Block, PER_PAIR: tl.constexpr
) -> Block:
    if PER_PAIR:
        columns = columns // 2
    return load_float32(table + batch * strides[0] + token * strides[1] + columns * strides[3], mask)


@triton.jit(do_not_specialize=["token_count"])
def query_key_norm_kernel(
    x: Block, weight: Block, cos: Block, sin: Block, out: Block, x_strides: Blocks, weight_stride: Block,
    cos_strides: Blocks, sin_strides: Blocks, out_strides: Blocks, token_count: Block, eps: Block,
    HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr, ACROSS_HEADS: tl.constexpr, PER_PAIR: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    program = get_program_index(INT64)
    block_count: tl.constexpr = (HEAD_COUNT + BLOCK_HEADS - 1) // BLOCK_HEADS
    batch, token = program // block_count // token_count, program // block_count % token_count
    heads = program % block_count * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :].to(program.dtype)
    column_mask = columns < HEAD_DIM
    mask = column_mask & (heads < HEAD_COUNT)

    x += batch * x_strides[0] + token * x_strides[1]
    values = load_float32(x + heads * x_strides[2] + columns * x_strides[3], mask)
    if cos is not None:  # issued before the reduction, whose barriers a load can't cross
        cos_values = load_table(cos, cos_strides, batch, token, columns, column_mask, PER_PAIR)
        sin_values = load_table(sin, sin_strides, batch, token, columns, column_mask, PER_PAIR)
    if ACROSS_HEADS:
        values *= tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / (HEAD_COUNT * HEAD_DIM) + eps)
        if weight is not None:
            values *= load_float32(weight + (heads * HEAD_DIM + columns) * weight_stride, mask)
    else:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD_DIM + eps)
        if weight is not None:
            values *= load_float32(weight + columns * weight_stride, column_mask)
    if cos is not None:
        even, odd = tl.split(tl.reshape(values, (BLOCK_HEADS, BLOCK_COLUMNS // 2, 2)))
        values = values * cos_values + tl.reshape(tl.join(-odd, even), (BLOCK_HEADS, BLOCK_COLUMNS)) * sin_values
    out += batch * out_strides[0] + token * out_strides[1]
    store_rounded(out + heads * out_strides[2] + columns * out_strides[3], values, mask)

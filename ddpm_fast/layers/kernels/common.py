"""Indexing, loads and stores that the layers' kernels share."""

from __future__ import annotations

import triton
import triton.language as tl

from ddpm_fast.backends.triton_formulas import cast_to_float32, cast_to_storage
from ddpm_fast.backends.triton_kernels import Block, Blocks


@triton.jit
def get_program_index(INT64: tl.constexpr) -> Block:
    """Every offset derives from this index, and so has its width."""
    index = tl.program_id(0)
    if INT64:
        index = index.to(tl.int64)
    return index


@triton.jit
def get_flat_indices(
    row_count: Block, column_count: Block, BLOCK_SIZE: tl.constexpr, INT64: tl.constexpr
) -> tuple[Blocks, Block]:
    """This program's (batch, row, column) and mask, for blocks of consecutive elements within a sample."""
    program = get_program_index(INT64)
    sample_size = (program * 0 + row_count) * column_count
    block_count = tl.cdiv(sample_size, BLOCK_SIZE)
    index = program % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return (program // block_count, index // column_count, index % column_count), index < sample_size


@triton.jit
def get_addresses(pointer: Block, strides: Blocks, indices: Blocks) -> Block:
    """`strides` has a tuple per dimension, which is empty where the operand is broadcast."""
    for dim in tl.static_range(3):
        if len(strides[dim]) == 1:
            pointer = pointer + indices[dim] * strides[dim][0]
    return pointer


@triton.jit
def load_float32(addresses: Block, mask: Block) -> Block:
    return cast_to_float32(tl.load(addresses, mask=mask, other=0.0))


@triton.jit
def load_operand(pointer: Block, strides: Blocks, indices: Blocks, mask: Block) -> Block:
    addresses, mask = tl.broadcast(get_addresses(pointer, strides, indices), mask)
    return load_float32(addresses, mask)


@triton.jit
def store_rounded(addresses: Block, values: Block, mask: Block) -> None:
    tl.store(addresses, cast_to_storage(values, addresses.dtype.element_ty), mask=mask)


@triton.jit
def multiply_by_sigmoid(x: Block, logit: Block) -> Block:
    return x / (1.0 + tl.exp(-logit))

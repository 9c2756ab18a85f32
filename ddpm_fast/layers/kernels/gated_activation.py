"""The kernel of `layers.gated_activation`."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ddpm_fast.backends.triton_kernels import Block, Blocks
from ddpm_fast.layers.kernels.common import (
    get_addresses,
    get_flat_indices,
    load_operand,
    multiply_by_sigmoid,
    store_rounded,
)

SQRT_HALF = tl.constexpr(math.sqrt(0.5))
# (1 + tanh u) / 2 = sigmoid(2u), which takes one exponential and doesn't cancel for negative u.
GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit(do_not_specialize=["row_count"])
def gated_activation_kernel(
    x: Block, out: Block, x_strides: Blocks, out_strides: Blocks, row_count: Block, column_count: Block,
    gate_offset: Block,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_SIZE: tl.constexpr, INT64: tl.constexpr,
) -> None:  # fmt: skip
    indices, mask = get_flat_indices(row_count, column_count, BLOCK_SIZE, INT64)
    gate = load_operand(x + gate_offset, x_strides, indices, mask)
    value = load_operand(x, x_strides, indices, mask) if GATED else 1.0
    if ACTIVATION == "gelu":
        result = 0.5 * gate * (1.0 + tl.erf(gate * SQRT_HALF))
    elif ACTIVATION == "gelu_tanh":
        result = multiply_by_sigmoid(gate, gate * (GELU_LINEAR + GELU_CUBIC * gate * gate))
    else:
        result = multiply_by_sigmoid(gate, gate)
    store_rounded(get_addresses(out, out_strides, indices), result * value, mask)

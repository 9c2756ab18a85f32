"""`formulas`, compiled by Triton: the same source, over these primitives instead of torch's."""

from __future__ import annotations

from types import FunctionType
from typing import Any, TypeAlias

import triton
import triton.language as tl

from ddpm_fast.backends import formulas, torch_primitives

Block: TypeAlias = tl.tensor


INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

static_range = range if INTERPRETED else tl.static_range


@triton.jit
def cast_to_storage(x: Block, dtype: tl.constexpr) -> Block:
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def cast_to_float32(x: Block) -> Block:
    if INTERPRETED and x.dtype == tl.bfloat16:
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def round_to_dtype(x: Block, dtype_code: Block) -> Block:
    if dtype_code == 1:
        x = cast_to_float32(cast_to_storage(x, tl.float16))
    elif dtype_code == 2:
        x = cast_to_float32(cast_to_storage(x, tl.bfloat16))
    return x


@triton.jit
def clamp(x: Block, low: Block, high: Block) -> Block:
    return tl.minimum(tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL), high, propagate_nan=tl.PropagateNan.ALL)


@triton.constexpr_function
def is_present(x: object) -> bool:
    """An absent operand is the empty tuple, because the compiler can't carry None inside a tuple."""
    return not isinstance(x, (tuple, tl.tuple))


@triton.jit
def detach_unless(x: Block, trained: Block) -> Block:
    return x


@triton.jit
def is_any_true(condition: Block) -> Block:
    return tl.max(condition.to(tl.int32)) > 0 if len(condition.shape) > 0 else condition


@triton.jit
def as_tensor(scalar: Block) -> Block:
    return tl.cast(scalar, tl.float32)


@triton.jit
def exp(x: Block) -> Block:
    return tl.exp(x)


@triton.jit
def log(x: Block) -> Block:
    return tl.log(x)


@triton.jit
def sqrt(x: Block) -> Block:
    return tl.sqrt(x)


@triton.jit
def where(condition: Block, a: Block, b: Block) -> Block:
    return tl.where(condition, a, b)


compute_mills_ratio = triton.jit(
    FunctionType(torch_primitives.evaluate_mills_fit.__code__, {"__name__": __name__, "tl": tl, "Any": Block})
)


def _compile_formulas() -> dict[str, Any]:
    scope: dict[str, Any] = {"__name__": formulas.__name__, "tl": tl, "Value": tl.tensor, "Values": tl.tuple}
    for name, value in vars(formulas).items():
        if name in formulas.PRIMITIVES:
            scope[name] = globals()[name]
        elif isinstance(value, FunctionType):
            scope[name] = triton.jit(FunctionType(value.__code__, scope, name))
        elif isinstance(value, (int, float)):  # interpreted, constexpr * block would be a constexpr
            scope[name] = value if triton.knobs.runtime.interpret else tl.constexpr(value)
    return scope


FORMULAS = _compile_formulas()

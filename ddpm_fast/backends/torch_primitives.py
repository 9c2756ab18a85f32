"""The primitives that `formulas` is written in, for torch."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, clamp, exp, log, sqrt, where

from ddpm_fast._torch import is_traced
from ddpm_fast.backends.signatures import DTYPES

__all__ = [
    "as_tensor",
    "clamp",
    "compute_mills_ratio",
    "detach_unless",
    "exp",
    "is_any_true",
    "is_present",
    "log",
    "round_to_dtype",
    "sqrt",
    "static_range",
    "where",
]

static_range = range


def evaluate_mills_fit(x: Any) -> Any:
    """P(Z > x) exp(x² / 2) for x >= 0, by the fit in `csrc/math/likelihood.h`."""
    t = 3.0 / (3.0 + x)
    q = 1.0 - 2.0 * t
    p = 0.00232208906 + q * (0.000311144318 + q * (-0.000339889135 + q * (-4.25099448e-05 + q * 3.98512722e-05)))
    return t * (
        0.243027917 + q * (-0.169777301 + q * (0.0766714452 + q * (-0.0157543548 + q * (-0.00347764312 + q * p))))
    )


def compute_mills_ratio(x: Tensor) -> Any:
    """With a derivative that autograd gets right. In float32 the fit's is poor near zero, and erfcx's far out."""
    if x.dtype is torch.float64:
        return 0.5 * torch.special.erfcx(x * math.sqrt(0.5))
    near = x.clamp(max=2)
    return where(x < 2, 0.5 * (near * math.sqrt(0.5)).erfc() * exp(0.5 * near * near), evaluate_mills_fit(x))


def round_to_dtype(x: Tensor, dtype_code: float) -> Tensor:
    """As it would be stored in one of `DTYPES`. The code for float32 leaves it alone."""
    return x.to(DTYPES[int(dtype_code)]).to(x.dtype) if dtype_code else x


def as_tensor(scalar: Tensor | float) -> Tensor:
    """A number becomes a zero-dimensional CPU tensor, which keeps the dtype and device of the other operand."""
    return scalar if isinstance(scalar, Tensor) else torch.full((), scalar, dtype=torch.float64, device="cpu")


def is_present(x: object) -> bool:
    return x is not None


def detach_unless(x: Tensor, trained: float) -> Tensor:
    """`x`, cut off from the gradient unless `trained`."""
    return x if trained else x.detach()


def is_any_true(condition: Tensor) -> bool:
    """False only when it costs nothing to see that no sample needs a branch."""
    return is_traced() or type(condition) is not Tensor or not condition.is_cpu or bool(condition.any())

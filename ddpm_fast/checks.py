"""Checks of single arguments, with errors that name the value."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Inputs = tuple[Tensor | None, ...]  # tensors, with None for an absent one; the first sets the shape
Timestep = int | np.integer[Any] | Tensor | NDArray[np.integer[Any]] | Sequence[int] | Sequence[Sequence[int]]
Source = TypeVar("Source")


class OperandError(ValueError, TypeError):
    """A tensor, timestep or generator that a kernel doesn't take. Raised before anything is modified."""


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_positive_int(name: str, value: Any) -> int:
    if isinstance(value, (Tensor, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not hasattr(value, "__index__"):  # isinstance on a Protocol is slow
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if (count := operator.index(value)) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return count


def check_finite(name: str, value: object, low: float = -math.inf) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (-math.inf < number < math.inf and number >= low):
        raise ValueError(f"{name} must be finite{f' and at least {low}' if low > -math.inf else ''}, got {value}")
    return number


def make_unused_argument_error(name: str, value: object, needs: str) -> ValueError:
    """The error for an argument that the call would ignore."""
    shown = f"{name}={value!r}" if isinstance(value, (int, float, str)) else name
    return ValueError(f"{shown} has no effect without {needs}: pass that too, or leave {name} out")


def check_has_density(*, eta: float | None = None, noise_scale: float) -> None:
    if eta == 0 or noise_scale == 0:
        name = "eta" if eta == 0 else "noise_scale"
        raise ValueError(f"{name} = 0 makes the step deterministic, so it has no density")


def check_floating_tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    return tensor


def unwrap_model_output(output: object) -> Tensor:
    """The tensor in a model's output: itself, a tuple's first item, or `.sample`, as diffusers' models return."""
    first = output[0] if isinstance(output, tuple) else getattr(output, "sample", output)
    return check_floating_tensor("the model's output", first)


def make_draw_request(noise: Tensor | None, generator: Source) -> tuple[Source, None] | None:
    """The engine's request to draw from `generator`, unless the noise is given."""
    return (generator, None) if noise is None else None


def needs_grad(tensors: Inputs) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)

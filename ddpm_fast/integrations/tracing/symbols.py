"""Proxies for data. Linear arithmetic on them yields weights, and any other op raises `FusionFallback`.

Their `device` is the CPU, wherever the data is, so the library computes its coefficients there without a sync.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddpm_fast.integrations.adapters.adapter import FusionFallback

Weight = float | NDArray[np.float64]  # one for the whole batch, or one per sample


@dataclass(eq=False)
class Term:
    """What a weight multiplies: an input, a draw or the clamped sum."""

    dtype: torch.dtype


@dataclass
class TraceRecord:
    """The effects of a traced call, other than arithmetic."""

    draws: list[tuple[Term, SymbolicTensor, object]] = field(default_factory=list)  # each with its generator
    clamp: tuple[Term, SymbolicTensor, float, float] | None = None
    messages: list[Callable[[], object]] = field(default_factory=list)


current_record: ContextVar[TraceRecord] = ContextVar("current_record")


class ForbiddenProxy:
    """May be passed as an argument. Any other use raises `FusionFallback`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _raise_fallback(self, *args: object, **kwargs: object) -> NoReturn:
        raise FusionFallback(self._reason)

    __call__ = __getattr__ = __getitem__ = __bool__ = __eq__ = __ne__ = __str__ = __format__ = _raise_fallback


class SymbolicTensor:
    """A tensor that is a weighted sum of terms. The first term is the one whose layout torch would give it."""

    __slots__ = ("dtype", "shape", "weights")
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators
    device = torch.device("cpu")

    def __init__(self, weights: dict[Term, Weight], shape: torch.Size, dtype: torch.dtype) -> None:
        self.weights, self.shape, self.dtype = weights, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def _replace_weights(self, weights: dict[Term, Weight], dtype: torch.dtype) -> SymbolicTensor:
        if not (dtype.is_floating_point and self.dtype.is_floating_point):
            raise FusionFallback(f"it computes with {self.dtype} and {dtype} data")
        return SymbolicTensor(weights, self.shape, dtype)

    def _read_coefficient(self, value: object) -> tuple[Weight, torch.dtype]:
        """The weight for `value`, and the dtype of its product with this tensor."""
        if isinstance(value, Tensor):
            if not value.ndim:
                return float(value.item()), self.dtype
            if value.itemsize == 2 and torch.is_autocast_enabled("cuda"):
                raise FusionFallback("autocast would decide the dtype of its half-precision coefficients")
            dtype = torch.promote_types(self.dtype, value.dtype)
            if value.numel() == 1 and value.ndim <= self.ndim:
                return float(value.item()), dtype
            if value.shape != (self.shape[0], *[1] * (self.ndim - 1)):
                raise FusionFallback(f"a coefficient of shape {tuple(value.shape)} is not one per sample")
            values = np.array(value.flatten().tolist(), dtype=np.float64)
            return float(values[0]) if (values == values[0]).all() else values, dtype
        if isinstance(value, (int, float, np.integer, np.floating)):
            return float(value), self.dtype
        if type(value) is ForbiddenProxy:
            value()
        raise FusionFallback("it multiplies data by data, as with a mask")

    def __mul__(self, other: object) -> SymbolicTensor:
        factor, dtype = self._read_coefficient(other)
        return self._replace_weights({term: weight * factor for term, weight in self.weights.items()}, dtype)

    def __truediv__(self, other: object) -> SymbolicTensor:
        divisor, dtype = self._read_coefficient(other)
        divisor = np.float64(divisor) if type(divisor) is float and not divisor else divisor  # inf, not an exception
        return self._replace_weights({term: weight / divisor for term, weight in self.weights.items()}, dtype)

    def __neg__(self) -> SymbolicTensor:
        return self * -1

    def __add__(self, other: object) -> SymbolicTensor:
        if not isinstance(other, SymbolicTensor):
            constant, dtype = self._read_coefficient(other)
            # A solver writes 0 for a term that it lacks, and NaN is that times an infinite coefficient.
            if isinstance(constant, np.ndarray) or abs(constant) > 0:
                raise FusionFallback("it adds a constant to the data")
            return self._replace_weights(self.weights, dtype)
        if other.shape != self.shape:
            raise FusionFallback("its tensors differ in shape")
        weights = dict(self.weights)
        for term, weight in other.weights.items():
            weights[term] = weights.get(term, 0.0) + weight
        dtype = self.dtype if other.dtype is self.dtype else torch.promote_types(self.dtype, other.dtype)
        return self._replace_weights(weights, dtype)

    def __sub__(self, other: Any) -> SymbolicTensor:
        return self.__add__(-other)

    def __rsub__(self, other: object) -> SymbolicTensor:
        return -self + other

    def __iadd__(self, other: object) -> SymbolicTensor:
        self.weights = (self + other).weights
        return self

    __rmul__, __radd__ = __mul__, __add__

    def to(self, *args: object, **kwargs: object) -> SymbolicTensor:
        """A cast only sets the dtype in which the result is stored: intermediate values are not rounded."""
        dtype = self.dtype
        for target in (*args, *kwargs.values()):
            if isinstance(target, torch.dtype):
                dtype = target
            elif target != self.device:
                raise FusionFallback("it moves the data")
        return self if dtype is self.dtype else self._replace_weights(self.weights, dtype)

    def float(self) -> SymbolicTensor:
        return self.to(torch.float32)

    def double(self) -> SymbolicTensor:
        return self.to(torch.float64)

    def type_as(self, other: SymbolicTensor) -> SymbolicTensor:
        return self.to(other.dtype)

    def zeros_like(self) -> SymbolicTensor:
        return self._replace_weights({}, self.dtype)

    def clamp(self, min: object, max: object) -> SymbolicTensor:
        record = current_record.get()
        if record.clamp or not (isinstance(min, (int, float)) and isinstance(max, (int, float)) and min <= max):
            raise FusionFallback("it clamps twice, or not to a fixed range")
        term = Term(self.dtype)
        record.clamp = term, self._replace_weights(self.weights, self.dtype), min, max
        return self._replace_weights({**dict.fromkeys(self.weights, 0.0), term: 1.0}, self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = function.__name__
        if name not in _FUNCTIONS:
            _reject_op(name)
        return _FUNCTIONS[name](*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _reject_op(name)

    def __getitem__(self, index: object) -> NoReturn:
        raise FusionFallback("it slices the data, as for a learned variance, a mask or timesteps per token")

    def _reject_branch(self, other: object = None) -> NoReturn:
        raise FusionFallback("it branches on the data")

    def _reject_mutation(self, other: object) -> NoReturn:
        raise FusionFallback("it edits the data in place")

    # Python's defaults for these would succeed, and mean something else than they do for a tensor.
    __bool__ = __eq__ = __ne__ = _reject_branch
    __isub__ = __imul__ = __itruediv__ = _reject_mutation


def _reject_op(name: str) -> NoReturn:
    if name == "reshape":
        raise FusionFallback("it reshapes the data, as dynamic thresholding and Piflow do")
    if name == "split":
        raise FusionFallback("it splits the data, as for a learned variance")
    raise FusionFallback(f"it applies {name} to the data")


@dataclass
class _Stack:
    """`torch.stack(parts, dim=1)`, which UniPC passes directly to einsum."""

    parts: Sequence[SymbolicTensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> SymbolicTensor:
        if function is not torch.einsum or args[0] != "k,bkc...->bc...":
            _reject_op(function.__name__)
        _, factors, stack = args
        products: list[SymbolicTensor] = [part * k for k, part in zip(factors.tolist(), stack.parts, strict=True)]
        return reduce(SymbolicTensor.__add__, products)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "mul": lambda a, b: b * a if isinstance(b, SymbolicTensor) else a * b,
    "add": lambda a, b: b + a if isinstance(b, SymbolicTensor) else a + b,
    "sub": lambda a, b: -b + a if isinstance(b, SymbolicTensor) else a - b,
    "to": lambda tensor, like: tensor.to(like.dtype),
    "clamp": SymbolicTensor.clamp,
    "zeros_like": SymbolicTensor.zeros_like,
    "stack": lambda parts, dim=0: _Stack(parts) if dim == 1 else _reject_op("stack"),
}


def is_instance(value: object, classes: Any) -> bool:
    """Replaces `isinstance` in the sandbox, so that code takes the branch that it takes for a tensor."""
    if type(value) is ForbiddenProxy:
        value()
    return issubclass(Tensor, classes) if type(value) is SymbolicTensor else isinstance(value, classes)


def record_message(logger: object, level: str, *args: object, **kwargs: object) -> None:
    """Replaces `logger.level` in the sandbox. The plan emits the message on every call."""
    current_record.get().messages.append(lambda: getattr(logger, level)(*args, **kwargs))


def randn_tensor(
    shape: Sequence[int], generator: object = None, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> SymbolicTensor:
    """Replaces diffusers' function in the sandbox."""
    term = Term(dtype or torch.get_default_dtype())
    noise = SymbolicTensor({term: 1.0}, torch.Size(shape), term.dtype)
    current_record.get().draws.append((term, noise, generator))
    return noise

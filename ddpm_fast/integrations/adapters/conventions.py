"""What all adapters share: argument checks, and the libraries' rules for broadcasting, dtypes, layouts and draws."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_traced
from ddpm_fast.checks import Timestep
from ddpm_fast.engine import Chain, Clip, Draw
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.patching.wrapping import Function
from ddpm_fast.tables import columns, rows
from ddpm_fast.tables.table import AnyTable, Table


def omit_parameters(function: Function, *omitted: str) -> Function:
    """A variant of `function` for a library release whose method lacks the one or two parameters `omitted`."""
    parameters = inspect.signature(function).parameters
    names = tuple(name for name in parameters if name not in omitted)
    first, last = omitted[0], omitted[-1]
    first_gap = list(parameters).index(first)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= first_gap and first not in kwargs and last not in kwargs:
            return function(*args, **kwargs)
        if len(args) > len(names) or first in kwargs or last in kwargs:
            raise FusionFallback(f"this release's {function.__name__} doesn't take {' or '.join(omitted)}")
        return function(*args[:first_gap], **dict(zip(names[first_gap:], args[first_gap:], strict=False)), **kwargs)

    vars(call)["__signature__"] = inspect.Signature([parameters[name] for name in names])
    return call


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise FusionFallback(f"{name} {value!r} is unknown")


def require_finite(name: str, value: object) -> float:
    if not isinstance(value, (float, int, Real)) or not -math.inf < float(value) < math.inf:
        raise FusionFallback(f"{name} is {'a tensor' if isinstance(value, Tensor) else value}, not a finite number")
    return float(value)


def require_clip_range(low: object, high: object) -> tuple[float, float]:
    if not (isinstance(low, (float, int, Real)) and isinstance(high, (float, int, Real)) and float(low) < float(high)):
        raise FusionFallback(f"the clipping bounds must be numbers with low < high, got {low} and {high}")
    return float(low), float(high)


def get_signed_timesteps(array: Tensor) -> Tensor:
    """Every index that `array` accepts, in ascending order."""
    return torch.arange(-array.shape[0], array.shape[0], device=array.device)


def promote_dtype(x: Tensor, other: Tensor, coefficient_dtype: torch.dtype = torch.float32) -> torch.dtype:
    """The result dtype where the library's coefficients have dimensions, and so take part in type promotion."""
    if not isinstance(other, Tensor):
        return x.dtype  # the kernel rejects `other`
    if x.dtype is coefficient_dtype and other.dtype is coefficient_dtype:
        return coefficient_dtype
    return torch.promote_types(torch.promote_types(x.dtype, other.dtype), coefficient_dtype)


def stack_columns(values: rows.Columns) -> Tensor:
    """Rows from columns, at least one of which is a tensor. Missing columns are zero."""
    zero = torch.zeros_like(next(value for value in values.values() if isinstance(value, Tensor)))
    return torch.stack([zero + values.get(column, 0.0) for column in range(columns.WIDTH)], dim=-1)


def build_mix_rows(x_weight: Tensor, noise_weight: Tensor) -> Tensor:
    """x_weight x + noise_weight noise, with the noise as the second output."""
    weights: rows.Columns = {columns.NOISED_X0_WEIGHT: x_weight, columns.NOISED_NOISE_WEIGHT: noise_weight}
    return stack_columns({**weights, columns.TARGET_NOISE_WEIGHT: 1.0})


def is_per_frame(t: Tensor, x: Tensor) -> bool:
    """Whether `t` has several dimensions, which line up with the leading dimensions of x."""
    return 1 < t.ndim <= x.ndim and all(size in (1, full) for size, full in zip(t.shape, x.shape, strict=False))


def mix(
    table: AnyTable, x: Tensor, noise: Tensor, t: Timestep, *, dtype: torch.dtype | None = None, velocity: bool = False
) -> Tensor:
    """`engine.mix`, where x, the noise and a column of timesteps may broadcast with each other.

    A `velocity` has the noise as its first term, and so takes the noise's layout.
    """
    if not x.ndim:
        raise FusionFallback("the data has no batch dimension")
    first, second = (noise, x) if velocity else (x, noise)
    try:
        return engine.mix(table, first, second, t, dtype=dtype)
    except engine.OperandError:
        if not isinstance(noise, Tensor) or not isinstance(t, Tensor) or t.ndim > 1:
            raise
    if noise.ndim > x.ndim:
        raise FusionFallback("the timesteps don't line up with the batch dimension")
    try:
        shape = torch.broadcast_shapes(x.shape, noise.shape, (t.numel(), *[1] * (x.ndim - 1)))
    except RuntimeError as error:
        raise FusionFallback(f"the data, noise and timesteps don't broadcast: {error}") from None
    return engine.mix(table, first.expand(shape), second.expand(shape), t, dtype=dtype)


def draw_like(x: Tensor) -> tuple[Tensor | None, Draw | None]:
    """`torch.randn_like(x)`, as the kernel's (noise, draw). It equals randn's stream only for a contiguous x."""
    return (None, (None, x.dtype)) if x.is_contiguous() else (torch.randn_like(x), None)


def discard_draw(x: Tensor) -> None:
    """Advance the generator as `torch.randn_like(x)` would, for a step that multiplies its noise by zero."""
    if draw := draw_like(x)[1]:
        engine.discard_noise(x, draw)


def match_layout(result: Tensor, model_output: Tensor) -> Tensor:
    """torch gives a sum the layout of its first term, and a predicted x0 is the first term of every step."""
    if is_traced() or (model_output.is_contiguous() and result.is_contiguous()):
        return result
    target = torch.empty_like(model_output[:, : result.shape[1]], dtype=result.dtype)
    return result if target.stride() == result.stride() else target.copy_(result)


def build_chain(step: AnyTable, forward: AnyTable, times: Iterable[int], draws: Iterable[bool], clip: Clip) -> Chain:
    if not isinstance(step, Table) or not isinstance(forward, Table):
        raise FusionFallback("its coefficients have no values while they are traced")
    timesteps = tuple(times)
    for t in timesteps:
        step.check(t)
    return Chain(step, forward, timesteps, timesteps, tuple(draws), clip)

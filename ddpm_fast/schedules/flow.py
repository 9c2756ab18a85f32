"""Rectified flow: x_t = (1 - t) x0 + t ε for t in [0, 1], with a model that predicts the velocity ε - x0."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.checks import check_finite, check_positive_int
from ddpm_fast.engine import Chain, Clip
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import AnyTable, Table, TimestepError, TracedTable

Rows = list[list[float]]

TOLERANCE = 1e-6  # a timestep is still recognised after rounding to float32


@dataclass(frozen=True)
class Flow:
    """A rectified flow, and the times that a chain visits. Immutable.

    The process is x_t = (1 - t) x0 + t ε for t in [0, 1], and the model predicts the velocity ε - x0.

    Attributes:
        shift: moves `respace`'s evenly spaced times to shift t / (1 + (shift - 1) t). Above 1, toward the noise.
        sigmas: the timesteps, then the 0 that the last step ends on. Empty until respaced.
    """

    shift: float = 1.0
    sigmas: tuple[float, ...] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not check_finite("shift", self.shift) > 0:
            raise ValueError(f"shift must be positive, got {self.shift}")
        sigmas = tuple(map(float, self.sigmas))
        if sigmas and not (len(sigmas) > 1 and sigmas[0] <= 1 and sigmas[-1] == 0):
            raise ValueError(f"a flow's times must descend from at most 1 to 0, got {sigmas[0]} to {sigmas[-1]}")
        for t, s in pairwise(sigmas):
            if not t > s:
                raise ValueError(f"a flow's timesteps must be distinct, positive and descending, got {t} then {s}")
        vars(self).update(shift=float(self.shift), sigmas=sigmas)

    def respace(self, steps: int | Iterable[float]) -> Flow:
        """The same flow with `steps` shifted times that descend from 1, or with the listed times, unshifted."""
        if isinstance(steps, Iterable) and not isinstance(steps, str) and getattr(steps, "ndim", None) != 0:
            timesteps = sorted(map(float, steps), reverse=True)
            if not timesteps:
                raise ValueError("the list of timesteps is empty")
        else:
            count = check_positive_int("steps", steps)
            timesteps = [self.shift * left / (count - left + self.shift * left) for left in range(count, 0, -1)]
        return replace(self, sigmas=(*timesteps, 0.0))

    @property
    def timesteps(self) -> NDArray[np.float64]:
        """The times that the steps start from, descending."""
        return np.array(self.sigmas[:-1], np.float64)

    @property
    def steps(self) -> int:
        """The number of steps, which is 0 until the flow is respaced."""
        return max(len(self.sigmas) - 1, 0)

    @cached_property
    def _positions(self) -> dict[float, int]:
        return {t: position for position, t in enumerate(self.sigmas[:-1])}

    @cached_property
    def _euler_tables(self) -> list[Table]:
        """Without clipping, and with it."""
        return [_get_cached_table(_build_euler_rows, self.sigmas, clipped) for clipped in (False, True)]

    def __getstate__(self) -> dict[str, object]:
        return {"shift": self.shift, "sigmas": self.sigmas}

    def __repr__(self) -> str:
        return f"Flow(shift={self.shift})" + (f".respace({self.steps})" if self.sigmas else "")


@overload
def euler_step(
    flow: Flow,
    model_output: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    clip: Clip = None,
    *,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    return_x0: Literal[False] = False,
    out: Tensor | None = None,
) -> Tensor: ...
@overload
def euler_step(
    flow: Flow,
    model_output: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    clip: Clip = None,
    *,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    return_x0: Literal[True],
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...
def euler_step(
    flow: Flow,
    model_output: Tensor,
    x_t: Tensor,
    t: float | Tensor,
    clip: Clip = None,
    *,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    return_x0: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """One Euler step, from t to the flow's next time s: x_s = x_t + (s - t) v. Returns x_s, or (x_s, x0).

    The arguments that aren't listed are `p_step`'s.

    Args:
        flow: a respaced `Flow`.
        model_output: the velocity v, of x_t's shape.
        x_t: (batch, ...).
        t: one of `flow.timesteps`, or a tensor with one per sample or per frame.
        clip: applies to x0 = x_t - t v. The step then uses the v of the clipped x0.
    """
    table: AnyTable
    position: int | Tensor
    if type(flow) is Flow and isinstance(t, float) and not is_dynamo_compiling() and t in flow._positions:
        table, position = flow._euler_tables[clip is not None], flow._positions[t]
    else:
        sigmas = _get_sigmas(flow)
        table, position = _get_table(_build_euler_rows, sigmas, clip is not None), _find_position(sigmas, t)
    x_s, x0 = engine.step(
        table,
        model_output,
        x_t,
        position,
        clip=clip,
        return_x0=return_x0,
        uncond=uncond,
        guidance_scale=guidance_scale,
        guidance_rescale=guidance_rescale,
        out=out,
    )
    return (x_s, x0) if return_x0 else x_s


def get_training_table(prediction: str | None = None) -> AnyTable:
    """The rows for t = 0 and t = 1, between which the kernels interpolate."""
    if prediction is not None:
        raise ValueError(f"prediction={prediction!r} has no effect on a Flow, whose model predicts the velocity")
    return _get_table(_build_noising_rows, (0.0, 1.0), continuous=True)


def build_euler_chain(flow: Flow, clip: Clip) -> Chain:
    """The flow's Euler steps, with tables that are indexed by position."""
    sigmas = _get_sigmas(flow)
    step, forward = (
        _get_cached_table(_build_euler_rows, sigmas, clip is not None),
        _get_cached_table(_build_noising_rows, sigmas),
    )
    return Chain(step, forward, tuple(range(flow.steps)), sigmas[:-1], (False,) * flow.steps, clip)


def _get_sigmas(flow: Flow) -> tuple[float, ...]:
    if not isinstance(flow, Flow):
        raise TypeError(f"an Euler step needs a ddpm_fast.Flow, got {type(flow).__name__}")
    if not flow.sigmas:
        raise ValueError(f"{flow} has no steps yet: use flow.respace(steps)")
    return flow.sigmas


def _find_position(sigmas: tuple[float, ...], t: float | Tensor) -> int | Tensor:
    """The index of t in the timesteps. On a GPU or in a graph, an unknown t gets an index that the kernel rejects."""
    if t is None or isinstance(t, str):
        raise TypeError(f"t must be one of the flow's timesteps, or a tensor of them, got {t!r}")
    if not isinstance(t, Tensor):
        t = torch.as_tensor(t, dtype=torch.float64, device="cpu")
    elif t.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"t must be float32 or float64 to distinguish a flow's timesteps, got {t.dtype}")
    timesteps = _get_table(_build_noising_rows, sigmas).get_rows(t.device, t.dtype)[:-1, columns.NOISED_NOISE_WEIGHT]
    distance, position = (t.detach()[..., None] - timesteps).abs().min(-1)
    known = distance <= TOLERANCE
    if t.is_cpu and not is_traced() and not is_intercepted() and not known.all():
        raise TimestepError(f"timestep {t[~known][0].item()} is not one of the respaced flow's timesteps")
    return torch.where(known, position, len(sigmas))


def _build_noising_rows(times: tuple[float, ...]) -> Rows:
    """x_t as the first output and the velocity as the second. Its error has the same weight at every time."""
    velocity = {columns.TARGET_X0_WEIGHT: -1.0, columns.TARGET_NOISE_WEIGHT: 1.0, columns.ERROR_WEIGHT: 1.0}
    return [
        columns.build_row({columns.NOISED_X0_WEIGHT: 1 - t, columns.NOISED_NOISE_WEIGHT: t, **velocity}) for t in times
    ]


def _build_euler_rows(sigmas: tuple[float, ...], clipped: bool) -> Rows:
    rows = []
    for t, s in pairwise(sigmas):
        mean = (
            {columns.MEAN_X0_WEIGHT: 1 - s / t, columns.MEAN_X_WEIGHT: s / t}
            if clipped
            else {columns.MEAN_X_WEIGHT: 1.0, columns.MEAN_OUTPUT_WEIGHT: s - t}
        )
        rows.append(
            columns.build_row({columns.X0_SCALE: 1.0, columns.X0_X_WEIGHT: 1.0, columns.X0_OUTPUT_WEIGHT: -t, **mean})
        )
    return rows


def _get_table(build: Callable[..., Rows], *arguments: object, continuous: bool = False) -> AnyTable:
    if not is_dynamo_compiling():
        return _get_cached_table(build, *arguments, continuous=continuous)
    rows = build(*arguments)
    return TracedTable(lambda device, dtype: torch.tensor(rows, device=device, dtype=dtype), continuous=continuous)


@lru_cache(maxsize=64)
def _get_cached_table(build: Callable[..., Rows], *arguments: object, continuous: bool = False) -> Table:
    return Table.from_rows(build(*arguments), continuous=continuous)

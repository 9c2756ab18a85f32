"""Noise levels in sigma space, as in k-diffusion and EDM: x = x0 + σ ε, with a model that predicts x0."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddpm_fast.checks import check_finite, check_positive_int
from ddpm_fast.engine import Chain, Clip
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import Table, TableCache


@dataclass(frozen=True, init=False)
class SigmaSchedule:
    """The noise levels of a sampler for x = x0 + σ ε. Immutable.

    `sample` calls the model as `denoiser(x, sigma)`, with sigma of shape (batch,), and takes its output as x0.

    Args:
        sigmas: strictly descending and ending in 0, as k-diffusion's `get_sigmas_*` functions return them.

    Attributes:
        sigmas: the same values, as a tuple of floats.
    """

    sigmas: tuple[float, ...]

    def __init__(self, sigmas: Iterable[float] | Tensor) -> None:
        if not isinstance(sigmas, Iterable):
            raise TypeError(f"sigmas must be a sequence, got {sigmas!r}: for a step count, use SigmaSchedule.karras")
        array = np.array(sigmas.tolist() if isinstance(sigmas, Tensor) else list(sigmas), dtype=np.float64)
        if array.ndim != 1 or len(array) < 2:
            raise ValueError(f"sigmas must be one-dimensional with at least 2 values, got shape {array.shape}")
        if array[-1] != 0:
            raise ValueError(f"sigmas must end in 0, got {array[-1]}: append a 0")
        for index, (sigma, next_sigma) in enumerate(pairwise(array)):
            if not math.inf > sigma > next_sigma:
                raise ValueError(
                    f"sigmas must be finite and strictly descending, got {sigma} then {next_sigma} at index {index}"
                )
        vars(self).update(sigmas=tuple(array.tolist()))

    @classmethod
    def karras(cls, steps: int, sigma_min: float, sigma_max: float, rho: float = 7.0) -> SigmaSchedule:
        """Karras et al.'s schedule: `steps` values from `sigma_max` to `sigma_min`, evenly spaced in σ^(1/rho)."""
        count, rho = check_positive_int("steps", steps), check_finite("rho", rho)
        low, high = (x.item() if isinstance(x, Tensor) else x for x in (sigma_min, sigma_max))
        if not 0 < check_finite("sigma_min", low) < check_finite("sigma_max", high):
            raise ValueError(f"karras needs 0 < sigma_min < sigma_max, got sigma_min={low} and sigma_max={high}")
        if rho <= 0:
            raise ValueError(f"rho must be positive, got {rho}")
        return cls([*np.linspace(high ** (1 / rho), low ** (1 / rho), count) ** rho, 0.0])

    @property
    def timesteps(self) -> NDArray[np.float64]:
        """The sigma that each step starts from: `sigmas` without the final 0."""
        return np.array(self.sigmas[:-1], np.float64)

    @property
    def steps(self) -> int:
        """The number of steps, `len(sigmas) - 1`."""
        return len(self.sigmas) - 1

    def __repr__(self) -> str:
        return f"SigmaSchedule({self.steps} steps, sigmas {self.sigmas[0]:.3g}..{self.sigmas[-2]:.3g})"


@lru_cache(TableCache.MAX_SIZE)
def build_sigma_chain(schedule: SigmaSchedule, clip: Clip, ancestral: bool) -> Chain:
    """Euler steps, with tables that are indexed by position.

    An ancestral step from σ_t to σ_s is an Euler step to σ_s² / σ_t, plus the noise that restores the variance σ_s².
    """
    step_rows, forward_rows, draws = [], [], []
    for sigma_t, sigma_s in pairwise(schedule.sigmas):
        ratio = sigma_s / sigma_t
        x_weight, std = (ratio**2, sigma_s * math.sqrt(1 - ratio**2)) if ancestral else (ratio, 0.0)
        x0 = {columns.X0_SCALE: 1.0, columns.X0_OUTPUT_WEIGHT: 1.0}
        mean = {columns.MEAN_X0_WEIGHT: 1 - x_weight, columns.MEAN_X_WEIGHT: x_weight}
        step_rows.append(columns.build_row({**x0, **mean, columns.STD_FACTOR: std}))
        forward_rows.append(columns.build_row({columns.NOISED_X0_WEIGHT: 1.0, columns.NOISED_NOISE_WEIGHT: sigma_t}))
        draws.append(std > 0)
    step, forward = Table.from_rows(step_rows), Table.from_rows(forward_rows)
    return Chain(step, forward, tuple(range(schedule.steps)), schedule.sigmas[:-1], tuple(draws), clip)

"""Validation and rescaling of a schedule's betas and timesteps."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray


def check_betas(betas: ArrayLike | torch.Tensor) -> NDArray[np.float64]:
    values = np.array(betas.tolist() if isinstance(betas, torch.Tensor) else betas, dtype=np.float64)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"betas must be one-dimensional and not empty, got shape {values.shape}")
    for index in np.flatnonzero(~((values > 0) & (values <= 1)))[:1]:
        raise ValueError(f"betas must lie in (0, 1], got {values[index]} at index {index}")
    return values


def check_timesteps(steps: Iterable[SupportsIndex], training_steps: int) -> NDArray[np.int64]:
    timesteps = np.array([operator.index(t) for t in steps], dtype=np.int64)
    if not len(timesteps):
        raise ValueError("the list of timesteps is empty")
    for t in timesteps[(timesteps < 0) | (timesteps >= training_steps)][:1]:
        raise ValueError(f"timestep {t} is outside the schedule's range 0..{training_steps - 1}")
    values, counts = np.unique(timesteps, return_counts=True)
    for t in values[counts > 1][:1]:
        raise ValueError(f"timestep {t} is listed more than once")
    return timesteps


def check_final_alpha_cumprod(name: str, final: float, last_alpha_cumprod: float) -> float:
    """`final`, or the ᾱ of the last timestep if they differ only by float32 rounding."""
    if final != 1 and math.isclose(final, last_alpha_cumprod, rel_tol=1e-6):
        return last_alpha_cumprod
    if not 0 < final <= 1 or final < last_alpha_cumprod:
        raise ValueError(f"{name} = {final}, outside its last step's range [{last_alpha_cumprod}, 1]")
    return final


def rescale_to_zero_terminal_snr(betas: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lin et al.'s rescaling: an affine map of √ᾱ that keeps its first value and makes its last value 0."""
    root = np.sqrt(np.cumprod(1 - betas))
    if len(betas) < 2 or root[-2] == 0:
        raise ValueError(f"zero terminal SNR needs signal left before the last step, got betas {betas}")
    signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
    return np.append(betas[0], 1 - signal[1:] / signal[:-1])

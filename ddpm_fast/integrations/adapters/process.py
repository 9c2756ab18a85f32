"""A library's forward process and current timesteps, in the terms of a `Schedule`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class ForwardProcess(NamedTuple):
    betas: NDArray[np.float64]  # one for each timestep of training
    timesteps: tuple[int, ...]  # those that a sampler would now visit, descending
    final_alpha_bar: float = 1.0  # where the last step ends


def recover_betas(signal: Tensor, betas: Tensor) -> NDArray[np.float64]:
    """The betas of ᾱ = `signal`. Some schedulers, like CogVideoX's, shift ᾱ and leave `betas` unchanged.

    `betas` are more precise, so they are returned if they give ᾱ to within its rounding.
    """
    precision = torch.finfo(signal.dtype)
    alpha_bar, stored_betas = (item.detach().cpu().double().numpy().copy() for item in (signal, betas))
    rounding = precision.eps + len(stored_betas) * min(precision.eps, torch.finfo(torch.float32).eps)
    implied = np.cumprod(1 - stored_betas)
    if implied.shape == alpha_bar.shape and np.allclose(implied, alpha_bar, rounding, precision.tiny):
        return stored_betas
    previous = np.append(1.0, alpha_bar[:-1])
    alphas: NDArray[np.float64] = np.divide(alpha_bar, previous, out=np.zeros_like(previous), where=previous > 0)
    return 1 - alphas


def check_integer_timesteps(owner: object, timesteps: Iterable[float]) -> tuple[int, ...]:
    """The timesteps as ints, without the consecutive repeats of PNDM and Heun."""
    visited = [t for t, _ in itertools.groupby(timesteps)]
    for t, following in itertools.pairwise([*visited, -1]):
        if t != int(t) or t <= following:
            raise ValueError(
                f"a Schedule's timesteps must be descending non-negative integers, but this {type(owner).__name__} "
                f"goes from {t} to {following if following >= 0 else 'the end'}"
            )
    return tuple(map(int, visited))

"""DPM-Solver++ 2M, as in Lu et al.'s Algorithm 2, and its SDE form."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import Array, as_float64


def dpmpp_2m(
    denoise: Callable[[Array, int], Array],
    x: ArrayLike,
    alphas: ArrayLike,
    sigmas: ArrayLike,
    *,
    noises: ArrayLike | None = None,
) -> Array:
    """A whole chain through the levels x = alphas[i] x0 + sigmas[i] ε, where `denoise(x, i)` estimates x0.

    With `noises`, one for each step, it solves the SDE.
    """
    x, alphas, sigmas = as_float64(x), as_float64(alphas), as_float64(sigmas)
    with np.errstate(divide="ignore"):
        lambdas = np.log(alphas) - np.log(sigmas)
    estimates = []
    for i in range(1, len(alphas)):
        estimates.append(denoise(x, i - 1))
        h, d = lambdas[i] - lambdas[i - 1], estimates[-1]
        if i > 1 and sigmas[i] > 0:
            r = (lambdas[i - 1] - lambdas[i - 2]) / h
            d = (1 + 1 / (2 * r)) * estimates[-1] - 1 / (2 * r) * estimates[-2]
        if noises is None:
            x = sigmas[i] / sigmas[i - 1] * x - alphas[i] * np.expm1(-h) * d
        else:
            x = sigmas[i] / sigmas[i - 1] * np.exp(-h) * x - alphas[i] * np.expm1(-2 * h) * d
            x = x + sigmas[i] * np.sqrt(-np.expm1(-2 * h)) * as_float64(noises)[i - 1]
    return x

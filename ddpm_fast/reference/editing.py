"""Inpainting and inversion, for any chain through the levels x = alphas[i] x0 + sigmas[i] ε."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import Array, as_float64


def inpaint(
    step: Callable[[Array, int], Array],
    x: ArrayLike,
    alphas: ArrayLike,
    sigmas: ArrayLike,
    *,
    image: ArrayLike,
    mask: ArrayLike,
    image_noise: ArrayLike,
    resample_count: int = 1,
    noises: Iterator[Array] | None = None,
) -> Array:
    """RePaint's Algorithm 1 with a fixed `image_noise`. `step(x, i)` goes from level i to i + 1.

    `noises` yields the noise that takes x back to level i after each repeat.
    """
    x, alphas, sigmas = as_float64(x), as_float64(alphas), as_float64(sigmas)
    last = len(alphas) - 2
    for i in range(last + 1):
        kept = alphas[i + 1] * as_float64(image) + sigmas[i + 1] * as_float64(image_noise)
        for remaining in reversed(range(1 if i == last else resample_count)):
            x = np.where(np.asarray(mask) != 0, step(x, i), kept)
            if remaining:
                assert noises is not None
                ratio = alphas[i] / alphas[i + 1]
                x = ratio * x + np.sqrt(sigmas[i] ** 2 - (ratio * sigmas[i + 1]) ** 2) * next(noises)
    return x


def invert_ddim(
    predict_noise: Callable[[Array, int], Array],
    image: ArrayLike,
    alphas: ArrayLike,
    sigmas: ArrayLike,
    iteration_count: int = 1,
) -> Array:
    """From `image` at the last level to level 0. `predict_noise(x, i)` estimates ε at level i."""
    x, alphas, sigmas = as_float64(image), as_float64(alphas), as_float64(sigmas)
    for i in reversed(range(len(alphas) - 1)):
        less_noisy = x
        for _ in range(iteration_count):
            noise = predict_noise(x, i)
            x = alphas[i] * (less_noisy - sigmas[i + 1] * noise) / alphas[i + 1] + sigmas[i] * noise
    return x

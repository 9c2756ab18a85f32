"""The step of any scheduler, once its coefficients are known."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import Array, as_float64

Weights = tuple[Sequence[float], float, float]  # of the inputs, of the noise, and of the clamped sum


def combine(
    inputs: Sequence[ArrayLike],
    outputs: Sequence[Weights],
    *,
    clamp: tuple[Weights, float, float] | None = None,
    noise: ArrayLike | None = None,
) -> tuple[Array, ...]:
    """A weighted sum for each of `outputs`. `clamp` is (weights, low, high). A term of weight zero is left out."""
    zero = np.zeros_like(as_float64(inputs[0]))

    def sum_terms(weights: Weights, clamped: Array) -> Array:
        terms = [*zip(weights[0], inputs, strict=False), (weights[1], noise), (weights[2], clamped)]
        return sum((weight * as_float64(term) for weight, term in terms if weight and term is not None), zero)

    clamped = zero if clamp is None else np.clip(sum_terms(clamp[0], zero), clamp[1], clamp[2])
    return tuple(sum_terms(weights, clamped) for weights in outputs)

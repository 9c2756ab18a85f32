"""Sigma space, x = x0 + σ ε: EDM's training loss and the samplers of Karras et al."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import Array, align_leading_dims, as_float64

Denoiser = Callable[[Array, float], Array]  # (x, σ) -> x0


def karras_sigmas(steps: int, sigma_min: float, sigma_max: float, rho: float = 7.0) -> Array:
    """Karras et al.'s equation 5, with the final 0."""
    fraction = np.arange(steps) / max(steps - 1, 1)
    return np.append((sigma_max ** (1 / rho) + fraction * (sigma_min ** (1 / rho) - sigma_max ** (1 / rho))) ** rho, 0)


def _compute_scalings(sigma: Array, sigma_data: float) -> tuple[Array, Array, Array]:
    """c_skip, c_out and c_in."""
    variance = sigma**2 + sigma_data**2
    return sigma_data**2 / variance, sigma * sigma_data / np.sqrt(variance), 1 / np.sqrt(variance)


def edm_training_pair(
    x0: ArrayLike, sigma: ArrayLike, sigma_data: float = 0.5, *, noise: ArrayLike
) -> tuple[Array, Array]:
    """The network's input and its target, for σ > 0."""
    x0 = as_float64(x0)
    sigma = as_float64(align_leading_dims(sigma, x0))
    c_skip, c_out, c_in = _compute_scalings(sigma, sigma_data)
    x = x0 + sigma * as_float64(noise)
    return c_in * x, (x0 - c_skip * x) / c_out


def edm_loss(
    network_output: ArrayLike, x0: ArrayLike, sigma: ArrayLike, sigma_data: float = 0.5, *, noise: ArrayLike
) -> Array:
    """Per sample, the mean of λ(σ) (D - x0)²."""
    x0 = as_float64(x0)
    sigma = as_float64(align_leading_dims(sigma, x0))
    c_skip, c_out, _ = _compute_scalings(sigma, sigma_data)
    denoised = c_skip * (x0 + sigma * as_float64(noise)) + c_out * as_float64(network_output)
    weight = (sigma**2 + sigma_data**2) / (sigma * sigma_data) ** 2
    return as_float64((weight * (denoised - x0) ** 2).reshape(len(x0), -1).mean(1))


def sample_euler(denoise: Denoiser, x: ArrayLike, sigmas: ArrayLike, *, noises: ArrayLike | None = None) -> Array:
    """A whole chain from x at sigmas[0]. With `noises`, one for each step, the steps are ancestral."""
    x, sigmas = as_float64(x), as_float64(sigmas)
    for i, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
        sigma_up = 0.0 if noises is None else np.sqrt(next_sigma**2 * (sigma**2 - next_sigma**2)) / sigma
        x = x + (np.sqrt(next_sigma**2 - sigma_up**2) - sigma) * (x - denoise(x, sigma)) / sigma
        if noises is not None and next_sigma > 0:
            x = x + sigma_up * as_float64(noises)[i]
    return x


def sample_heun(denoise: Denoiser, x: ArrayLike, sigmas: ArrayLike) -> Array:
    """A whole chain from x at sigmas[0], by Karras et al.'s Algorithm 1."""
    x, sigmas = as_float64(x), as_float64(sigmas)
    for sigma, next_sigma in pairwise(sigmas):
        slope = (x - denoise(x, sigma)) / sigma
        if next_sigma > 0:
            predicted = x + (next_sigma - sigma) * slope
            slope = (slope + (predicted - denoise(predicted, next_sigma)) / next_sigma) / 2
        x = x + (next_sigma - sigma) * slope
    return x

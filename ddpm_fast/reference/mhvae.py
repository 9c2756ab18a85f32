"""The Markovian hierarchical VAE.

`encoders[i]` maps z_i to the (mean, log-variance) of z_{i+1}, where z_0 is x. `decoders[i]` maps
z_{i+1} to the parameters of z_i. `likelihood(x, decoders[0](z_1))` is log p(x | z_1) per sample.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.bound import gaussian_log_prob, gaussian_sample, sum_per_sample
from ddpm_fast.reference.steps import Array, as_float64

Layers = Sequence[Callable[[Array], Any]]
Likelihood = Callable[[Array, Any], Array]


def bernoulli_log_prob(x: ArrayLike, logits: ArrayLike) -> Array:
    """log p(x) per sample, for independent Bernoulli elements with these logits."""
    return sum_per_sample(as_float64(x) * as_float64(logits) - np.logaddexp(0, as_float64(logits)))


def mhvae_log_joint(decoders: Layers, likelihood: Likelihood, x: ArrayLike, latents: Sequence[Array]) -> Array:
    """Float64 reference of `ddpm_fast.MHVAE.log_joint`."""
    total = likelihood(as_float64(x), decoders[0](latents[0])) + gaussian_log_prob(latents[-1], 0, 0)
    for i in range(1, len(latents)):
        total = total + gaussian_log_prob(latents[i - 1], *decoders[i](latents[i]))
    return total


def mhvae_log_posterior(encoders: Layers, x: ArrayLike, latents: Sequence[Array]) -> Array:
    """Float64 reference of `ddpm_fast.MHVAE.log_posterior`."""
    pairs = zip(encoders, [as_float64(x), *latents], latents, strict=False)
    return as_float64(sum(gaussian_log_prob(z, *encoder(below)) for encoder, below, z in pairs))


def mhvae_elbo(
    encoders: Layers,
    decoders: Layers,
    likelihood: Likelihood,
    x: ArrayLike,
    noise: Sequence[ArrayLike],
    importance_weighted: bool = False,
) -> Array:
    """`noise[i]` has shape (draws, batch, ...)."""
    estimates = []
    for draw in zip(*map(as_float64, noise), strict=True):
        latents = [as_float64(x)]
        for encoder, epsilon in zip(encoders, draw, strict=True):
            latents.append(gaussian_sample(*encoder(latents[-1]), noise=epsilon)[0])
        joint = mhvae_log_joint(decoders, likelihood, x, latents[1:])
        estimates.append(joint - mhvae_log_posterior(encoders, x, latents[1:]))
    if importance_weighted:
        return as_float64(np.logaddexp.reduce(estimates, axis=0) - np.log(len(estimates)))
    return as_float64(np.mean(estimates, axis=0))


def mhvae_sample(decoders: Layers, noise: Sequence[ArrayLike]) -> Any:
    """Ancestral sampling, with noise for z_T down to z_1. Returns the likelihood's parameters."""
    z = as_float64(noise[0])
    for decoder, epsilon in zip(decoders[:0:-1], noise[1:], strict=True):
        z = gaussian_sample(*decoder(z), noise=epsilon)[0]
    return decoders[0](z)

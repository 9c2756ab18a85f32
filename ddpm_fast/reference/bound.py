"""Gaussian densities, the DDPM bound and the training losses. Sums are per sample."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import (
    Array,
    Clip,
    Process,
    Step,
    align_leading_dims,
    as_float64,
    compute_ddim_gaussian,
    compute_ddpm_gaussian,
    compute_model_variance,
    compute_step_log_prob,
    split_model_output,
)


def sum_per_sample(x: Array) -> Array:
    return as_float64(x.sum(axis=tuple(range(1, x.ndim))))


def compute_log_upper_tail(x: Array) -> Array:
    """log P(Z > x). Past 25 deviations, before erfc underflows, it uses the asymptotic series."""
    tail = np.vectorize(math.erfc, otypes=[float])(np.minimum(np.abs(x), 25) / math.sqrt(2)) / 2
    far = np.maximum(x, 25)
    series = np.polyval([-945, 105, -15, 3, -1, 1], far**-2.0)
    asymptote = -(far**2) / 2 - np.log(far * math.sqrt(2 * math.pi) / series)
    return as_float64(np.where(x > 25, asymptote, np.where(x > 0, np.log(tail), np.log1p(-tail))))


def compute_normal_terms(x: ArrayLike, mean: ArrayLike, log_var: ArrayLike) -> Array:
    return as_float64(
        -(
            (as_float64(x) - as_float64(mean)) ** 2 / np.exp(as_float64(log_var))
            + as_float64(log_var)
            + math.log(2 * math.pi)
        )
        / 2
    )


def compute_discretized_terms(x: ArrayLike, mean: ArrayLike, log_var: ArrayLike, bin_width: float) -> Array:
    x, sigma = as_float64(x), np.exp(as_float64(log_var) / 2)
    low = np.where(x < -1 + bin_width / 2, -1e100, (x - bin_width / 2 - as_float64(mean)) / sigma)
    high = np.where(x > 1 - bin_width / 2, 1e100, (x + bin_width / 2 - as_float64(mean)) / sigma)
    low, high = np.where(low + high > 0, (low, high), (-high, -low))  # by symmetry, work in the upper tail
    return as_float64(
        compute_log_upper_tail(low) + np.log(-np.expm1(compute_log_upper_tail(high) - compute_log_upper_tail(low)))
    )


def compute_kl_terms(mean_q: ArrayLike, log_var_q: ArrayLike, mean_p: ArrayLike, log_var_p: ArrayLike) -> Array:
    log_ratio = as_float64(log_var_q) - as_float64(log_var_p)
    return as_float64(
        (
            np.expm1(log_ratio)
            - log_ratio
            + (as_float64(mean_q) - as_float64(mean_p)) ** 2 / np.exp(as_float64(log_var_p))
        )
        / 2
    )


def gaussian_log_prob(x: ArrayLike, mean: ArrayLike, log_var: ArrayLike) -> Array:
    """Float64 reference of `ddpm_fast.gaussian_log_prob`."""
    return sum_per_sample(compute_normal_terms(x, mean, log_var))


def discretized_log_prob(x: ArrayLike, mean: ArrayLike, log_var: ArrayLike, bin_width: float = 2 / 255) -> Array:
    """Float64 reference of `ddpm_fast.discretized_log_prob`."""
    return sum_per_sample(compute_discretized_terms(x, mean, log_var, bin_width))


def gaussian_kl(mean_q: ArrayLike, log_var_q: ArrayLike, mean_p: ArrayLike = 0.0, log_var_p: ArrayLike = 0.0) -> Array:
    """Float64 reference of `ddpm_fast.gaussian_kl`."""
    return sum_per_sample(compute_kl_terms(mean_q, log_var_q, mean_p, log_var_p))


def gaussian_sample(mean: ArrayLike, log_var: ArrayLike, *, noise: ArrayLike) -> tuple[Array, Array]:
    """Float64 reference of `ddpm_fast.gaussian_sample`."""
    z = as_float64(mean) + np.exp(as_float64(log_var) / 2) * as_float64(noise)
    return z, gaussian_log_prob(z, mean, log_var)


def compute_vlb_terms(
    schedule: Process,
    model_output: ArrayLike,
    x0: Array,
    x_t: Array,
    t: ArrayLike,
    prediction: str,
    variance: str,
    clip: Clip,
    decoder: str,
    bin_width: float,
) -> Array:
    step, (m, v) = Step(schedule, t, x0, to_data=True), split_model_output(model_output, variance)
    chain = sorted(schedule.timesteps)
    # The last step's posterior has no variance, so it takes that of the step before.
    substitute = Step(schedule, chain[1], x0).posterior_variance if len(chain) > 1 else step.beta
    small = np.where(step.last, substitute, step.posterior_variance)
    large = np.where(step.last & (variance == "fixed_large"), substitute, step.beta)
    log_var = np.log(compute_model_variance(variance, v, small, large))
    mean = step.posterior_mean(step.estimate_x0(m, x_t, prediction, clip), x_t)
    terms = compute_kl_terms(step.posterior_mean(x0, x_t), np.log(small), mean, log_var)
    if not step.last.any():
        return terms
    decoded = (
        compute_discretized_terms(x0, mean, log_var, bin_width)
        if decoder == "discretized"
        else compute_normal_terms(x0, mean, log_var)
    )
    return np.where(step.last, -decoded, terms)


def vlb_term(
    schedule: Process,
    model_output: ArrayLike,
    x0: ArrayLike,
    x_t: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    decoder: str = "discretized",
    bin_width: float = 2 / 255,
) -> Array:
    """Float64 reference of `ddpm_fast.vlb_term`."""
    return sum_per_sample(
        compute_vlb_terms(
            schedule, model_output, as_float64(x0), as_float64(x_t), t, prediction, variance, clip, decoder, bin_width
        )
    )


def prior_term(schedule: Process, x0: ArrayLike) -> Array:
    """Float64 reference of `ddpm_fast.prior_term`."""
    abar = Step(schedule, max(schedule.timesteps), as_float64(x0)).abar
    return gaussian_kl(np.sqrt(abar) * as_float64(x0), np.log1p(-abar))


def compute_masked_mean(terms: Array, mask: ArrayLike | None) -> Array:
    counts = np.broadcast_to(as_float64(align_leading_dims(1 if mask is None else mask, terms) != 0), terms.shape)
    return sum_per_sample(np.where(counts == 0, 0, terms)) / np.maximum(sum_per_sample(counts), 1e-300)


def reduce_losses(losses: Array, target: Array, mask: ArrayLike | None, reduction: str) -> Array:
    """From each sample's mean. "element_mean" weights each by its number of unmasked elements."""
    if reduction != "element_mean":
        return as_float64(losses.mean()) if reduction == "mean" else losses
    is_included = align_leading_dims(1 if mask is None else mask, target) != 0
    counts = sum_per_sample(np.broadcast_to(as_float64(is_included), target.shape))
    return as_float64((losses * counts).sum() / max(counts.sum(), 1))


def mse_loss(
    schedule: Process,
    model_output: ArrayLike,
    target: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    *,
    weights: str | ArrayLike | None = None,
    gamma: float = 5.0,
    sample_weights: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """Float64 reference of `ddpm_fast.mse_loss`."""
    step = Step(schedule, t, as_float64(target))
    weight: Array | float = 1.0
    if isinstance(weights, str):
        snr = np.maximum(step.abar / (1 - step.abar), 1e-300)
        weight = np.minimum(snr, gamma) / {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[prediction]
    elif weights is not None:
        weight = as_float64(weights)[step.t]
    losses = as_float64(sample_weights) * compute_masked_mean(
        weight * (as_float64(model_output) - as_float64(target)) ** 2, mask
    )
    return reduce_losses(losses, as_float64(target), mask, reduction)


def hybrid_loss(
    schedule: Process,
    model_output: ArrayLike,
    target: ArrayLike,
    x0: ArrayLike,
    x_t: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    variance: str = "learned_range",
    *,
    vlb_weight: float = 0.001,
    weights: str | ArrayLike | None = None,
    gamma: float = 5.0,
    sample_weights: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    decoder: str = "discretized",
    bin_width: float = 2 / 255,
    reduction: str = "mean",
) -> Array:
    """Float64 reference of `ddpm_fast.hybrid_loss`."""
    m, _ = split_model_output(model_output, variance)
    mse = mse_loss(schedule, m, target, t, prediction, weights=weights, gamma=gamma, mask=mask, reduction="none")
    nats = compute_vlb_terms(
        schedule, model_output, as_float64(x0), as_float64(x_t), t, prediction, variance, None, decoder, bin_width
    )
    losses = as_float64(sample_weights) * (
        mse + vlb_weight * len(list(schedule.timesteps)) * compute_masked_mean(nats, mask) / math.log(2)
    )
    return reduce_losses(losses, as_float64(target), mask, reduction)


def step_log_prob(
    schedule: Process,
    model_output: ArrayLike,
    x_t: ArrayLike,
    x_prev: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    eta: float | None = None,
    uncond: ArrayLike | None = None,
    guidance_scale: ArrayLike | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
) -> Array:
    """Float64 reference of `ddpm_fast.step_log_prob`."""
    step, (m, v) = (
        Step(schedule, t, as_float64(x_t)),
        split_model_output(model_output, variance, uncond, guidance_scale, guidance_rescale),
    )
    if eta is None:
        mean, sigma, _ = compute_ddpm_gaussian(step, m, v, as_float64(x_t), prediction, variance, clip)
    else:
        mean, sigma, _ = compute_ddim_gaussian(step, m, as_float64(x_t), eta, prediction, clip)
    return compute_step_log_prob(x_prev, mean, noise_scale * sigma)

"""What guided-diffusion and denoising-diffusion-pytorch share: coefficients stored as arrays, under the same names.

The rows are built from those arrays, so an edit of any one of them has the same effect as in the library.
`prediction` is one of `rows.PREDICTIONS`, or "previous" for a model that predicts the posterior mean.
"""

from __future__ import annotations

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.integrations.adapters import conventions
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.adapters.table_builder import Arrays
from ddpm_fast.tables import columns, rows
from ddpm_fast.tables.table import AnyTable

# The libraries' attribute names.
SIGNAL_SCALE, NOISE_SCALE = "sqrt_alphas_cumprod", "sqrt_one_minus_alphas_cumprod"
RECIP, RECIPM1 = "sqrt_recip_alphas_cumprod", "sqrt_recipm1_alphas_cumprod"
X0_WEIGHT, X_WEIGHT, LOG_VARIANCE = "posterior_mean_coef1", "posterior_mean_coef2", "posterior_log_variance_clipped"
NOISING, RECIPROCALS = f"{SIGNAL_SCALE} {NOISE_SCALE}", f"{RECIP} {RECIPM1}"
POSTERIOR = f"{X0_WEIGHT} {X_WEIGHT} {LOG_VARIANCE}"


def build_noising_rows(arrays: Arrays, velocity: bool = False) -> Tensor:
    return conventions.build_mix_rows(arrays[SIGNAL_SCALE], -arrays[NOISE_SCALE] if velocity else arrays[NOISE_SCALE])


def build_x0_columns(arrays: Arrays, prediction: str, clipped: rows.ClipOptions) -> rows.Columns:
    if prediction == "epsilon":  # x0 = recip x - recipm1 ε. Both are infinite at zero SNR.
        no_signal = arrays[RECIP].isinf()
        slope = torch.where(no_signal, 1.0, arrays[RECIPM1] / arrays[RECIP])
        return rows.build_x0_from_noise_columns(arrays[RECIP], slope, no_signal, clipped)
    x0: rows.Columns = {columns.X0_SCALE: 1.0, columns.X0_OUTPUT_WEIGHT: 1.0}
    if prediction == "v_prediction":
        return {**x0, columns.X0_X_WEIGHT: arrays[SIGNAL_SCALE], columns.X0_OUTPUT_WEIGHT: -arrays[NOISE_SCALE]}
    if prediction == "previous":
        return {**x0, columns.X0_SCALE: 1 / arrays[X0_WEIGHT], columns.X0_X_WEIGHT: -arrays[X_WEIGHT]}
    return x0


def build_step_rows(arrays: Arrays, prediction: str, clipped: rows.ClipOptions, step: rows.Columns) -> Tensor:
    """`step` holds the columns of the mean and the noise."""
    if prediction == "epsilon" and not clipped:
        recip, x0_weight = arrays[RECIP], step[columns.MEAN_X0_WEIGHT]
        is_low_signal = (recip > 1 / rows.LOW_SIGNAL_THRESHOLD) & ~recip.isinf()
        step = rows.substitute_x0(step, is_low_signal, x0_weight * recip, -x0_weight * arrays[RECIPM1])
    return conventions.stack_columns({**build_x0_columns(arrays, prediction, clipped), **step})


def build_posterior_mean_columns(arrays: Arrays) -> rows.Columns:
    return {columns.MEAN_X0_WEIGHT: arrays[X0_WEIGHT], columns.MEAN_X_WEIGHT: arrays[X_WEIGHT]}


def build_ddim_mean_columns(arrays: Arrays, x0_weight: Tensor | float, noise_weight: Tensor | float) -> rows.Columns:
    """x0_weight x0 + noise_weight ε, with ε recomputed from x0. Where no noise has been added, x is unchanged."""
    recip, recipm1 = arrays[RECIP], arrays[RECIPM1]
    x_weight = noise_weight * torch.where(recip.isinf(), 1.0, recip / recipm1)
    mean: rows.Columns = {columns.MEAN_X0_WEIGHT: x0_weight - noise_weight / recipm1, columns.MEAN_X_WEIGHT: x_weight}
    return rows.replace_columns(mean, recipm1 == 0, {columns.MEAN_X0_WEIGHT: 0.0, columns.MEAN_X_WEIGHT: 1.0})


def compute_direction_weight(prev_signal: Tensor, sigma: Tensor) -> Tensor:
    """The weight of ε in a DDIM step."""
    return (1 - prev_signal - sigma**2).clamp(min=0).sqrt()


def q_sample(table: AnyTable, x: Tensor, t: Tensor, noise: Tensor | None, coefficient_dtype: torch.dtype) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(t, Tensor)):
        raise FusionFallback(f"x_start and t must be tensors, got {type(x).__name__} and {type(t).__name__}")
    dtype = conventions.promote_dtype(x, x if noise is None else noise, coefficient_dtype)
    if noise is None:
        is_aligned = t.shape == x.shape[:1] or conventions.is_per_frame(t, x)
        if is_aligned and x.is_contiguous():
            return engine.mix(table, x, None, t, draw=(None, x.dtype), dtype=dtype)
        if not is_aligned and t.ndim > 1:  # checked before the generator advances
            raise FusionFallback(f"t has shape {tuple(t.shape)}")
        noise = torch.randn_like(x)
    return conventions.mix(table, x, noise, t, dtype=dtype)

"""The coefficient formulas: each sampler and each loss as rows for a kernel.

They run in the precision of the `NoiseLevels` they are given: float64 for a `Schedule`, and the
library's own precision for a patched object. See `columns` for what the kernels do with a row.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ddpm_fast.checks import check_choice
from ddpm_fast.tables import columns

PREDICTIONS = ("epsilon", "v_prediction", "sample")
VARIANCES = ("fixed_small", "fixed_large", "learned", "learned_range")
LEARNED = ("learned", "learned_range")

Columns = dict[int, Tensor | float]

# Predicted ε gives x0 = (x - √(1 - ᾱ) ε) / √ᾱ, which overflows float32 on a long schedule while the step stays small.
LOW_SIGNAL_THRESHOLD = 2.0**-40  # below this √ᾱ, an unclipped mean is written in x and ε, without x0
MAX_CLIPPED_SCALE = 2.0**100  # saturates a clip, and keeps x0 finite for a threshold's quantile
MAX_CLIP_BOUND = 2.0**64  # a bound beyond this, such as infinity, is one that the scale may not saturate

ClipOptions = bool | Literal["loosely"]  # "loosely": with a bound beyond MAX_CLIP_BOUND


class NoiseLevels(NamedTuple):
    """One entry per row, for a step from timestep t to the earlier s."""

    signal: Tensor  # ᾱ_t
    noise: Tensor  # 1 - ᾱ_t
    prev_signal: Tensor  # ᾱ_s
    prev_noise: Tensor  # 1 - ᾱ_s
    alpha: Tensor  # ᾱ_t / ᾱ_s
    beta: Tensor  # 1 - alpha
    kept: Tensor  # False where the chain skips t
    last: Tensor  # True where the step ends the chain

    @staticmethod
    def from_alpha_bars(signal: Tensor, prev_signal: Tensor, last: Tensor, kept: Tensor | None = None) -> NoiseLevels:
        """Levels derived from ᾱ_t and ᾱ_s alone, in their dtype."""
        alpha = torch.where(prev_signal > 0, signal / prev_signal, 0.0)
        kept = torch.ones_like(last) if kept is None else kept
        return NoiseLevels(signal, 1 - signal, prev_signal, 1 - prev_signal, alpha, 1 - alpha, kept, last)

    @property
    def posterior_variance(self) -> Tensor:
        return self.divide_by_noise(self.prev_noise) * self.beta

    def end_on_data(self) -> NoiseLevels:
        """The same, with the last step going to ᾱ = 1, where the forward process and the bound begin."""
        return self._replace(
            prev_signal=torch.where(self.last, 1.0, self.prev_signal),
            prev_noise=torch.where(self.last, 0.0, self.prev_noise),
            alpha=torch.where(self.last, self.signal, self.alpha),
            beta=torch.where(self.last, self.noise, self.beta),
        )

    def divide_by_noise(self, value: Tensor) -> Tensor:
        """value / (1 - ᾱ_t), for a value that vanishes with it. Zero where there is no noise yet."""
        return value / torch.where(self.noise == 0, 1.0, self.noise)


def replace_columns(values: Columns, where: Tensor, changes: Columns) -> Columns:
    """`values`, with `changes` in the rows `where`."""
    return values | {i: torch.where(where, value, values.get(i, 0.0)) for i, value in changes.items()}


def assemble(levels: NoiseLevels, values: Columns) -> Tensor:
    """Stack named columns into rows. Missing columns are zero."""
    zero = torch.zeros_like(levels.signal)
    status = torch.where(levels.kept, zero + values.get(columns.STATUS, 0.0), float(columns.SKIPPED))
    return torch.stack([status] + [zero + values.get(i, 0.0) for i in range(1, columns.WIDTH)], dim=-1)


def q_step(levels: NoiseLevels) -> Tensor:
    levels = levels.end_on_data()
    return assemble(
        levels, {columns.NOISED_X0_WEIGHT: levels.alpha.sqrt(), columns.NOISED_NOISE_WEIGHT: levels.beta.sqrt()}
    )


def q_sample(levels: NoiseLevels, prediction: str = "epsilon") -> Tensor:
    """x_t as the first output and the training target as the second."""
    check_choice("prediction", prediction, PREDICTIONS)
    signal, noise = levels.signal.sqrt(), levels.noise.sqrt()
    target: Columns
    if prediction == "v_prediction":
        target = {columns.TARGET_X0_WEIGHT: -noise, columns.TARGET_NOISE_WEIGHT: signal}
    else:
        target = {columns.TARGET_NOISE_WEIGHT if prediction == "epsilon" else columns.TARGET_X0_WEIGHT: 1.0}
    return assemble(levels, {columns.NOISED_X0_WEIGHT: signal, columns.NOISED_NOISE_WEIGHT: noise, **target})


def build_x0_columns(levels: NoiseLevels, prediction: str, clipped: ClipOptions) -> Columns:
    """The columns that turn a model's output into x0."""
    check_choice("prediction", prediction, PREDICTIONS)
    signal, noise = levels.signal.sqrt(), levels.noise.sqrt()
    if prediction == "sample":
        return {columns.X0_SCALE: 1.0, columns.X0_OUTPUT_WEIGHT: 1.0}
    if prediction == "v_prediction":
        return {columns.X0_SCALE: 1.0, columns.X0_X_WEIGHT: signal, columns.X0_OUTPUT_WEIGHT: -noise}
    no_signal = (signal == 0) & (levels.alpha == 0)
    return build_x0_from_noise_columns(1 / signal, noise, no_signal, clipped)


def build_x0_from_noise_columns(scale: Tensor, slope: Tensor, no_signal: Tensor, clipped: ClipOptions) -> Columns:
    """x0 = scale (x - slope ε). X0_SCALE stays separate and finite, to avoid inf - inf at zero SNR."""
    is_out_of_range = scale > MAX_CLIPPED_SCALE
    if clipped:
        status = is_out_of_range * float(columns.UNBOUNDED) if clipped == "loosely" else 0.0
        return {
            columns.STATUS: status,
            columns.X0_SCALE: scale.clamp(max=MAX_CLIPPED_SCALE),
            columns.X0_X_WEIGHT: 1.0,
            columns.X0_OUTPUT_WEIGHT: -slope,
        }
    # The weights take the part of the scale that exceeds float32, so x0 overflows only where its true value does.
    factor = torch.where(is_out_of_range, 2.0**64, torch.ones_like(scale))
    return {
        columns.STATUS: no_signal * float(columns.NO_SIGNAL),
        columns.X0_SCALE: (scale / factor).clamp(max=torch.finfo(scale.dtype).max),
        columns.X0_X_WEIGHT: factor,
        columns.X0_OUTPUT_WEIGHT: -slope * factor,
    }


def _find_low_signal_rows(levels: NoiseLevels) -> tuple[Tensor, Tensor]:
    """The rows whose x0 may overflow, and there √ᾱ_s / √ᾱ_t, which doesn't."""
    is_low_signal = (levels.signal.sqrt() < LOW_SIGNAL_THRESHOLD) & (levels.alpha > 0)
    return is_low_signal, torch.where(is_low_signal, levels.alpha, 1.0).rsqrt()


def substitute_x0(mean: Columns, where: Tensor, x_weight: Tensor, output_weight: Tensor) -> Columns:
    """`mean`, with its x0 term replaced by x_weight x + output_weight m in the rows `where`, whose x0 may overflow."""
    changes: Columns = {
        columns.MEAN_X0_WEIGHT: 0.0,
        columns.MEAN_X_WEIGHT: mean.get(columns.MEAN_X_WEIGHT, 0.0) + x_weight,
        columns.MEAN_OUTPUT_WEIGHT: mean.get(columns.MEAN_OUTPUT_WEIGHT, 0.0) + output_weight,
    }
    return replace_columns(mean, where, changes)


def _expand_x0_term(levels: NoiseLevels, factor: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """`substitute_x0`'s arguments for the term factor √ᾱ_s x0, where x0 comes from a predicted ε."""
    is_low_signal, growth = _find_low_signal_rows(levels)
    return is_low_signal, factor * growth, -factor * growth * levels.noise.sqrt()


def posterior_mean(levels: NoiseLevels) -> Columns:
    """Where no noise has been added yet, x stays as it is."""
    return {
        columns.MEAN_X0_WEIGHT: torch.where(
            levels.noise == 0, 0.0, levels.divide_by_noise(levels.prev_signal.sqrt() * levels.beta)
        ),
        columns.MEAN_X_WEIGHT: torch.where(
            levels.noise == 0, 1.0, levels.divide_by_noise(levels.alpha.sqrt() * levels.prev_noise)
        ),
    }


def build_variance_columns(variance: str, small: Tensor, large: Tensor, is_noiseless: Tensor) -> Columns:
    """The columns that give a step's noise scale. `is_noiseless` rows add no noise, whatever v is."""
    check_choice("variance", variance, VARIANCES)
    has_noise = (~is_noiseless).to(small.dtype)
    if variance == "learned":
        return {columns.STD_FACTOR: has_noise, columns.VARIANCE_SLOPE: has_noise / 2}
    is_noiseless = is_noiseless | (large == 0)
    if variance == "learned_range":
        is_noiseless = is_noiseless | (small == 0)
    scale = torch.where(is_noiseless, 0.0, (large if variance == "fixed_large" else small).sqrt())
    if variance != "learned_range":
        return {columns.STD_FACTOR: scale}
    return {
        columns.STD_FACTOR: scale,
        columns.VARIANCE_SLOPE: torch.where(is_noiseless, 0.0, (large / small).log() / 4),
        columns.VARIANCE_ORIGIN: -1.0,
    }


def p_mean(levels: NoiseLevels, prediction: str, clipped: ClipOptions) -> Columns:
    """The columns of a DDPM step, without its noise."""
    mean = posterior_mean(levels)
    if prediction == "epsilon" and not clipped:
        mean = substitute_x0(mean, *_expand_x0_term(levels, levels.divide_by_noise(levels.beta)))
    return {**build_x0_columns(levels, prediction, clipped), **mean}


def p_step(levels: NoiseLevels, prediction: str, variance: str, clipped: ClipOptions) -> Tensor:
    noise = build_variance_columns(
        variance, levels.posterior_variance, levels.beta, (levels.prev_noise == 0) | (levels.beta == 0)
    )
    return assemble(levels, {**p_mean(levels, prediction, clipped), **noise})


def ddim_step(levels: NoiseLevels, prediction: str, eta: float, clipped: ClipOptions, recompute: bool = True) -> Tensor:
    """With `recompute`, the direction comes from the clipped x0; without, from the model."""
    x0 = build_x0_columns(levels, prediction, clipped)
    signal, noise, prev_signal = levels.signal.sqrt(), levels.noise.sqrt(), levels.prev_signal.sqrt()
    sigma = eta * levels.posterior_variance.clamp(min=0).sqrt()
    direction = (levels.prev_noise - sigma**2).clamp(min=0).sqrt()
    mean: Columns
    if recompute and clipped:
        mean = {
            columns.MEAN_X0_WEIGHT: prev_signal - direction * signal / noise,
            columns.MEAN_X_WEIGHT: direction / noise,
        }
    elif prediction == "epsilon":
        mean = {columns.MEAN_X0_WEIGHT: prev_signal, columns.MEAN_OUTPUT_WEIGHT: direction}
    elif prediction == "v_prediction":
        mean = {
            columns.MEAN_X0_WEIGHT: prev_signal,
            columns.MEAN_X_WEIGHT: direction * noise,
            columns.MEAN_OUTPUT_WEIGHT: direction * signal,
        }
    else:
        mean = {
            columns.MEAN_X0_WEIGHT: prev_signal,
            columns.MEAN_X_WEIGHT: direction / noise,
            columns.MEAN_OUTPUT_WEIGHT: -direction * signal / noise,
        }
    if prediction == "epsilon" and not clipped:
        mean = substitute_x0(mean, *_expand_x0_term(levels, 1.0))
    mean = replace_columns(
        mean,
        levels.noise == 0,
        {columns.MEAN_X0_WEIGHT: 0.0, columns.MEAN_X_WEIGHT: 1.0, columns.MEAN_OUTPUT_WEIGHT: 0.0},
    )
    return assemble(levels, {**x0, **mean, columns.STD_FACTOR: sigma})


def log_prob(step_rows: Tensor) -> Tensor:
    """`vlb_loss` rows for the log-probability of a `step` table's output. It is zero for a noiseless step."""
    values = list(step_rows.unbind(-1))
    has_noise = values[columns.STD_FACTOR] > 0
    scale = torch.where(has_noise, values[columns.STD_FACTOR], 1.0)
    values[columns.STD_FACTOR] = 1 / scale
    values[columns.LOG_SCALE] = scale.log()
    values[columns.VARIANCE_OFFSET], values[columns.VARIANCE_SLOPE] = (
        2 * values[columns.VARIANCE_OFFSET],
        2 * values[columns.VARIANCE_SLOPE],
    )
    values[columns.TRUE_X0_WEIGHT] = torch.ones_like(scale)
    values[columns.TERM_KIND] = has_noise.to(scale.dtype) * columns.LIKELIHOOD_TERM
    return torch.stack(values, dim=-1)


def _build_bound_columns(levels: NoiseLevels, prediction: str, variance: str, clipped: ClipOptions) -> Columns:
    """The columns of a KL to the true posterior, or of the decoder term at the last step.

    That step's posterior has no variance, so it uses the next one's, as Ho et al. do.
    """
    check_choice("variance", variance, VARIANCES)
    variances = levels.posterior_variance[levels.kept]
    next_variance = variances[1] if len(variances) > 1 else levels.beta[levels.kept][0]
    small = torch.where(levels.last, next_variance, levels.posterior_variance)
    # log(beta / small), which is tiny at large t: noise / prev_noise = 1 + prev_signal beta / prev_noise.
    gap = (levels.prev_signal * levels.beta / levels.prev_noise).log1p()
    offset: Columns = {}
    if variance == "fixed_large":
        offset = {columns.VARIANCE_OFFSET: torch.where(levels.last, 0.0, gap)}
    elif variance == "learned_range":
        offset = {
            columns.VARIANCE_SLOPE: torch.where(levels.last, (levels.beta / small).log(), gap) / 2,
            columns.VARIANCE_ORIGIN: -1.0,
        }
    elif variance == "learned":
        centre = small.log().float().to(small.dtype)  # v - centre is exact; VARIANCE_OFFSET holds the remainder
        offset = {
            columns.VARIANCE_SLOPE: 1.0,
            columns.VARIANCE_ORIGIN: centre,
            columns.VARIANCE_OFFSET: centre - small.log(),
        }
    weight = torch.where(levels.last, 1.0, posterior_mean(levels)[columns.MEAN_X0_WEIGHT])
    residual: Columns = {
        columns.MEAN_X0_WEIGHT: 1.0,
        columns.TRUE_X0_WEIGHT: 1.0,
        columns.STD_FACTOR: weight / small.sqrt(),
    }
    if prediction == "epsilon" and not clipped:  # in the low-signal rows, compare √ᾱ x0 with its estimate
        is_low_signal, growth = _find_low_signal_rows(levels)
        scaled: Columns = {
            columns.MEAN_X0_WEIGHT: 0.0,
            columns.MEAN_X_WEIGHT: 1.0,
            columns.MEAN_OUTPUT_WEIGHT: -levels.noise.sqrt(),
        }
        scaled |= {
            columns.TRUE_X0_WEIGHT: levels.signal.sqrt(),
            columns.STD_FACTOR: growth * levels.divide_by_noise(levels.beta) / small.sqrt(),
        }
        residual = replace_columns(residual, is_low_signal & ~levels.last, scaled)
    return {
        **build_x0_columns(levels, prediction, clipped),
        **offset,
        **residual,
        columns.LOG_SCALE: small.log() / 2,
        columns.TERM_KIND: torch.where(levels.last, float(columns.LIKELIHOOD_TERM), float(columns.KL_TERM)),
    }


def build_bound_rows(
    levels: NoiseLevels, prediction: str, variance: str, clipped: ClipOptions, gamma: float | None
) -> Tensor:
    """The bound's term, and the squared error that the hybrid loss adds to it."""
    term = _build_bound_columns(levels.end_on_data(), prediction, variance, clipped)
    return assemble(levels, {**term, columns.ERROR_WEIGHT: _compute_loss_weight(levels, prediction, gamma)})


def build_prior_rows(levels: NoiseLevels) -> Tensor:
    """One row: a KL between N(√ᾱ x0, 1 - ᾱ) and N(0, 1)."""
    top = NoiseLevels(*(values[levels.kept][-1:] for values in levels))
    log_noise = torch.where(top.signal < 0.5, (-top.signal).log1p(), top.noise.log())
    return assemble(top, {columns.ERROR_WEIGHT: top.signal / 2, columns.ERROR_OFFSET: -(top.signal + log_noise) / 2})


def build_error_rows(levels: NoiseLevels, prediction: str, gamma: float | None) -> Tensor:
    return assemble(levels, {columns.ERROR_WEIGHT: _compute_loss_weight(levels, prediction, gamma)})


def _compute_loss_weight(levels: NoiseLevels, prediction: str, gamma: float | None) -> Tensor | float:
    """One, or with `gamma` Hang et al.'s weight: min(SNR, gamma) on x0's error, restated for each target."""
    check_choice("prediction", prediction, PREDICTIONS)
    if gamma is None:
        return 1.0
    if not 0 < gamma < math.inf:
        raise ValueError(f"gamma must be positive and finite, got {gamma}")
    snr = levels.signal / levels.noise
    if prediction == "epsilon":
        return (gamma / snr).clamp(max=1)
    return snr.clamp(max=gamma) / (snr + 1 if prediction == "v_prediction" else 1)

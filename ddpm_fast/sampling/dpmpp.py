"""DPM-Solver++ 2M (Lu et al., 2022), for any chain in which x_t = α_t x0 + σ_t ε."""

from __future__ import annotations

import math
from functools import lru_cache

import ddpm_fast.engine as engine
from ddpm_fast.engine import Chain
from ddpm_fast.sampling.multistep import Multistep, StepWeights, build_thresholding
from ddpm_fast.sampling.samplers import MAX_CACHED_SAMPLERS, gather_levels, gather_rows
from ddpm_fast.tables.columns import X0_OUTPUT_WEIGHT, X0_SCALE, X0_X_WEIGHT
from ddpm_fast.tables.combination import Clamp, Weights

MAX_X0_SCALE = 2.0**900  # keeps its products with the other weights finite in float64


@lru_cache(MAX_CACHED_SAMPLERS)
def build_dpmpp_2m(
    chain: Chain, start: int, final_alpha_cumprod: float, sde: bool, guidance_scale: float | None, noise_scale: float
) -> Multistep:
    """With h the step's increase in log(α / σ), and η = 1 for the SDE and 0 for the ODE,

        x_s = σ_s / σ_t exp(-ηh) x_t + α_s (1 - exp(-h - ηh)) d + σ_s √(1 - exp(-2ηh)) z,

    where d is x0, extrapolated to the middle of the step from the previous x0. The first step, and one to σ = 0,
    use d = x0. `chain` is first order, and supplies α, σ and the conversion from the model's output to x0.
    """
    timesteps = chain.timesteps[start:]
    levels = [*gather_levels(chain, timesteps), (math.sqrt(final_alpha_cumprod), math.sqrt(1 - final_alpha_cumprod))]
    x0_rows = gather_rows(chain.step, timesteps)[:, [X0_SCALE, X0_X_WEIGHT, X0_OUTPUT_WEIGHT]].tolist()
    thresholding = build_thresholding(chain, timesteps)
    low, high = engine.get_clip_bounds(None if thresholding else chain.clip)
    steps, previous_h, previous_unit = [], math.inf, 1.0
    for (alpha_t, sigma_t), (alpha_s, sigma_s), x0_row in zip(levels, levels[1:], x0_rows, strict=False):
        sigma_ratio = sigma_s / sigma_t if sigma_t else 1.0
        decay = sigma_ratio * alpha_t / alpha_s if alpha_s else 1.0  # exp(-h)
        h = -math.log(decay) if decay else math.inf
        eta_decay = decay if sde else 1.0  # exp(-ηh)
        d_weight = alpha_s * (1 - decay * eta_decay)
        slope = h / (2 * previous_h) if h < math.inf and previous_h else 0.0
        # The history holds x0 / unit, since 1 / α can overflow float32, or be infinite.
        x_weight, output_weight = (min(x0_row[0], MAX_X0_SCALE) * weight for weight in x0_row[1:])
        unit = max(x_weight, 1.0) if chain.clip is None else 1.0
        x0 = Clamp(Weights([0.0, 1.0] if thresholding else [x_weight / unit, output_weight / unit]), low, high)
        x_s = Weights(
            [sigma_ratio * eta_decay, 0.0, -d_weight * slope * previous_unit],
            noise=sigma_s * math.sqrt(max(1 - eta_decay**2, 0)),
            clamped=d_weight * (1 + slope) * unit,
        )
        steps.append(StepWeights([x_s, Weights([], clamped=1.0)], x0))
        previous_h, previous_unit = h, unit
    draws = [(None,) if sde else ()] * len(steps)
    return Multistep(steps, draws, guidance_scale=guidance_scale, noise_scale=noise_scale, thresholding=thresholding)

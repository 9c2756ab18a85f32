"""Heun's second-order method for a `SigmaSchedule` (Karras et al., 2022, Algorithm 1)."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

import ddpm_fast.engine as engine
from ddpm_fast.engine import Chain
from ddpm_fast.sampling.multistep import Multistep, StepWeights, build_thresholding
from ddpm_fast.sampling.samplers import MAX_CACHED_SAMPLERS
from ddpm_fast.tables.combination import Clamp, Weights


def list_heun_rows(chain: Chain, start: int) -> list[int]:
    """The chain's row for each model call. Every step but the last calls the model at both of its ends."""
    return [row for row in chain.timesteps[start:] for _ in range(2)][1:]


@lru_cache(MAX_CACHED_SAMPLERS)
def build_heun(chain: Chain, start: int, guidance_scale: float | None) -> Multistep:
    """With the slope d(x, σ) = (x - x0(x, σ)) / σ and h = σ_s - σ_t, the two launches of a step are

        x' = x_t + h d(x_t, σ_t),  history = x_t + h d(x_t, σ_t) / 2;  then  x_s = history + h d(x', σ_s) / 2.

    The step to σ = 0 is an Euler step.
    """
    thresholding = build_thresholding(chain, list_heun_rows(chain, start))
    x0 = Clamp(Weights([0.0, 1.0]), *engine.get_clip_bounds(None if thresholding else chain.clip))

    def add_slope(factor: float) -> Weights:
        """x + factor (x - x0)."""
        return Weights([1 + factor], clamped=-factor)

    steps = []
    for sigma_t, sigma_s in pairwise(chain.model_timesteps[start:]):
        h = sigma_s - sigma_t
        corrected = Weights([h / (2 * sigma_s), 0.0, 1.0], clamped=-h / (2 * sigma_s))
        steps += [StepWeights([add_slope(h / sigma_t), add_slope(h / (2 * sigma_t))], x0), StepWeights([corrected], x0)]
    steps.append(StepWeights([add_slope(-1.0)], x0))
    return Multistep(steps, [()] * len(steps), guidance_scale=guidance_scale, thresholding=thresholding)

"""Rectified flow."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ddpm_fast.reference.steps import Array, as_float64


class Respaced(Protocol):
    @property
    def timesteps(self) -> Array: ...


def _align_leading_dims(values: ArrayLike, x: Array) -> Array:
    """`values`, with its dimensions aligned with x's leading ones."""
    values = as_float64(values)
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def flow_timesteps(steps: int, shift: float = 1.0) -> Array:
    """Float64 reference of `ddpm_fast.Flow(shift).respace(steps).timesteps`."""
    t = np.linspace(1, 0, steps, endpoint=False)
    return as_float64(shift * t / (1 + (shift - 1) * t))


def flow_training_pair(x0: ArrayLike, t: ArrayLike, *, noise: ArrayLike) -> tuple[Array, Array]:
    """x_t and the velocity."""
    x0, noise = as_float64(x0), as_float64(noise)
    t = _align_leading_dims(t, x0)
    return (1 - t) * x0 + t * noise, noise - x0


def flow_mse_loss(model_output: ArrayLike, target: ArrayLike) -> Array:
    """Per sample."""
    squared = (as_float64(model_output) - as_float64(target)) ** 2
    return as_float64(squared.reshape(len(squared), -1).mean(1))


def euler_step(
    flow: Respaced,
    model_output: ArrayLike,
    x_t: ArrayLike,
    t: ArrayLike,
    clip: float | None = None,
    *,
    uncond: ArrayLike | None = None,
    guidance_scale: ArrayLike = 1.0,
    guidance_rescale: float = 0.0,
) -> tuple[Array, Array]:
    """x_s and x0."""
    x_t, v = as_float64(x_t), as_float64(model_output)
    if uncond is not None:
        guided, axes = (
            as_float64(uncond) + _align_leading_dims(guidance_scale, v) * (v - as_float64(uncond)),
            tuple(range(1, v.ndim)),
        )
        ratio = v.std(axes, keepdims=True) / guided.std(axes, keepdims=True) if guidance_rescale else 1
        v = guidance_rescale * ratio * guided + (1 - guidance_rescale) * guided
    times = np.append(flow.timesteps, 0)
    index = np.abs(_align_leading_dims(t, x_t)[..., None] - times[:-1]).argmin(-1)
    t, s = times[index], times[index + 1]
    x0 = x_t - t * v
    if clip is not None:
        x0 = np.clip(x0, -clip, clip)
        v = (x_t - x0) / t
    return x_t + (s - t) * v, x0

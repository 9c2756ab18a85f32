"""Forward noising and the reverse steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


class Process(Protocol):
    """A schedule. If it has a `final_alpha_cumprod`, its last reverse step goes there instead of to the data."""

    @property
    def betas(self) -> ArrayLike: ...
    @property
    def timesteps(self) -> Iterable[int]: ...


@runtime_checkable
class Thresholding(Protocol):
    @property
    def ratio(self) -> float: ...
    @property
    def max_value(self) -> float: ...


Clip = float | tuple[float, float] | Thresholding | None


def as_float64(x: ArrayLike) -> Array:
    return np.asarray(x, dtype=np.float64)


def align_leading_dims(values: ArrayLike, x: Array) -> NDArray[Any]:
    """`values` with x's rank, their dimensions aligned with the leading ones."""
    array = np.asarray(values)
    return array.reshape(array.shape + (1,) * (x.ndim - array.ndim) if x.ndim else ())


class Step:
    """The step from t to the chain's next timestep s, with values shaped to broadcast against x."""

    def __init__(self, schedule: Process, t: ArrayLike, x: Array, *, to_data: bool = False) -> None:
        chain = sorted(int(item) for item in schedule.timesteps)
        alphas, final = (
            1 - as_float64(schedule.betas),
            1.0 if to_data else getattr(schedule, "final_alpha_cumprod", 1.0),
        )
        earlier = dict(zip(chain, [-1, *chain], strict=False))
        self.t = align_leading_dims(t, x)
        for unknown in set(self.t.flat) - set(chain):
            raise ValueError(f"timestep {unknown} is not in the schedule")
        s = np.reshape([earlier[item] for item in self.t.flat], self.t.shape).astype(int)
        cumulative = np.append(np.cumprod(alphas), final)  # index -1 is the chain's end
        self.abar, self.abar_prev, self.last = cumulative[self.t], cumulative[s], s < 0
        between = [alphas[a + 1 : b + 1].prod() for a, b in zip(s.flat, self.t.flat, strict=True)]
        self.alpha = np.where(self.last, self.abar / final, np.reshape(between, s.shape))
        self.beta = 1 - self.alpha
        self.posterior_variance = self.beta * (1 - self.abar_prev) / (1 - self.abar)
        self.is_noiseless = self.last & (self.posterior_variance == 0)

    def posterior_mean(self, x0: Array, x_t: Array) -> Array:
        return as_float64(
            (np.sqrt(self.abar_prev) * self.beta * x0 + np.sqrt(self.alpha) * (1 - self.abar_prev) * x_t)
            / (1 - self.abar)
        )

    def estimate_x0(self, m: Array, x_t: Array, prediction: str, clip: Clip) -> Array:
        if prediction == "epsilon":
            with np.errstate(divide="ignore"):
                x0 = (x_t - np.sqrt(1 - self.abar) * m) / np.sqrt(self.abar)
        else:
            x0 = {"v_prediction": np.sqrt(self.abar) * x_t - np.sqrt(1 - self.abar) * m, "sample": m}[prediction]
        if clip is None:
            return as_float64(x0)
        if isinstance(clip, Thresholding):
            s = np.quantile(np.abs(x0).reshape(len(x0), -1), clip.ratio, axis=1)
            s = align_leading_dims(np.clip(s, 1, clip.max_value), x0)
            return as_float64(np.clip(x0, -s, s) / s)
        low, high = clip if isinstance(clip, Iterable) else (-clip, clip)
        return as_float64(np.clip(x0, low, high))


def split_model_output(
    model_output: ArrayLike,
    variance: str,
    uncond: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    rescale: float = 0.0,
) -> tuple[Array, Array | None]:
    """The guided prediction, and the variance half if there is one."""
    m, v = (
        np.split(as_float64(model_output), 2, axis=1)
        if variance.startswith("learned")
        else (as_float64(model_output), None)
    )
    if uncond is None or scale is None:
        return m, v
    base = as_float64(uncond) if v is None else as_float64(uncond)[:, : m.shape[1]]
    guided = base + align_leading_dims(scale, m) * (m - base)
    if rescale:  # Lin et al. 2024: move part of the way to the conditional prediction's deviation
        within = tuple(range(1, m.ndim))
        matched = guided * m.std(within, keepdims=True) / guided.std(within, keepdims=True)
        guided = rescale * matched + (1 - rescale) * guided
    return guided, v


def sample_gaussian_step(
    gaussian: tuple[Array, Array, Array], noise: ArrayLike, noise_scale: float, return_x0: bool, return_log_prob: bool
) -> Array | tuple[Array, ...]:
    mean, sigma, x0 = gaussian
    x_prev = mean + noise_scale * sigma * as_float64(noise)
    extras = [x0] * return_x0 + ([compute_step_log_prob(x_prev, mean, noise_scale * sigma)] if return_log_prob else [])
    return (x_prev, *extras) if extras else x_prev


def compute_step_log_prob(x_prev: ArrayLike, mean: Array, sigma: Array) -> Array:
    """The log-density per sample. Where the step adds no noise, it is zero."""
    safe = np.where(sigma == 0, 1, sigma)
    terms = -(((as_float64(x_prev) - mean) / safe) ** 2) / 2 - np.log(safe * np.sqrt(2 * np.pi))
    return as_float64(np.where(sigma == 0, 0, terms).sum(tuple(range(1, mean.ndim))))


def compute_model_variance(variance: str, v: Array | None, small: Array, large: Array) -> Array:
    if v is None:
        return {"fixed_small": small, "fixed_large": large}[variance]
    if variance == "learned":
        return as_float64(np.exp(v))
    return as_float64(np.exp((1 + v) / 2 * np.log(large) + (1 - v) / 2 * np.log(small)))


def compute_ddpm_gaussian(
    step: Step, m: Array, v: Array | None, x_t: Array, prediction: str, variance: str, clip: Clip
) -> tuple[Array, Array, Array]:
    """The mean, standard deviation and x0 of a DDPM step."""
    x0 = step.estimate_x0(m, x_t, prediction, clip)
    sigma = np.sqrt(
        compute_model_variance(variance, v, *np.where(step.is_noiseless, 1, (step.posterior_variance, step.beta)))
    )
    return step.posterior_mean(x0, x_t), np.where(step.is_noiseless, 0, sigma), x0


def compute_ddim_gaussian(
    step: Step, m: Array, x_t: Array, eta: float, prediction: str, clip: Clip
) -> tuple[Array, Array, Array]:
    x0 = step.estimate_x0(m, x_t, prediction, clip)
    epsilon = (x_t - np.sqrt(step.abar) * x0) / np.sqrt(1 - step.abar)
    sigma = eta * np.sqrt(step.posterior_variance)
    return np.sqrt(step.abar_prev) * x0 + np.sqrt(np.maximum(1 - step.abar_prev - sigma**2, 0)) * epsilon, sigma, x0


def q_step(schedule: Process, x_prev: ArrayLike, t: ArrayLike, *, noise: ArrayLike) -> Array:
    """Float64 reference of `ddpm_fast.q_step`."""
    step = Step(schedule, t, as_float64(x_prev), to_data=True)
    return as_float64(np.sqrt(step.alpha) * as_float64(x_prev) + np.sqrt(step.beta) * as_float64(noise))


def q_sample(schedule: Process, x0: ArrayLike, t: ArrayLike, *, noise: ArrayLike) -> Array:
    """Float64 reference of `ddpm_fast.q_sample`."""
    return training_pair(schedule, x0, t, noise=noise)[0]


def training_pair(
    schedule: Process,
    x0: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    *,
    noise: ArrayLike,
    noise_offset: float = 0.0,
    channel_noise: ArrayLike = 0.0,
) -> tuple[Array, Array]:
    """`channel_noise`, of shape (batch, channels), is the second draw, which `noise_offset` scales."""
    x0 = as_float64(x0)
    noise = as_float64(noise) + noise_offset * align_leading_dims(channel_noise, x0)
    abar = Step(schedule, t, x0).abar
    target = {"epsilon": noise, "sample": x0, "v_prediction": np.sqrt(abar) * noise - np.sqrt(1 - abar) * x0}[
        prediction
    ]
    return np.sqrt(abar) * x0 + np.sqrt(1 - abar) * noise, target


def p_step(
    schedule: Process,
    model_output: ArrayLike,
    x_t: ArrayLike,
    t: ArrayLike,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    noise: ArrayLike,
    uncond: ArrayLike | None = None,
    guidance_scale: ArrayLike | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
    return_x0: bool = False,
    return_log_prob: bool = False,
) -> Array | tuple[Array, ...]:
    """Float64 reference of `ddpm_fast.p_step`."""
    m, v = split_model_output(model_output, variance, uncond, guidance_scale, guidance_rescale)
    gaussian = compute_ddpm_gaussian(
        Step(schedule, t, as_float64(x_t)), m, v, as_float64(x_t), prediction, variance, clip
    )
    return sample_gaussian_step(gaussian, noise, noise_scale, return_x0, return_log_prob)


def ddim_step(
    schedule: Process,
    model_output: ArrayLike,
    x_t: ArrayLike,
    t: ArrayLike,
    eta: float = 0.0,
    prediction: str = "epsilon",
    clip: Clip = None,
    *,
    noise: ArrayLike | None = None,
    uncond: ArrayLike | None = None,
    guidance_scale: ArrayLike | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
    return_x0: bool = False,
    return_log_prob: bool = False,
) -> Array | tuple[Array, ...]:
    """Float64 reference of `ddpm_fast.ddim_step`."""
    if eta and noise is None:
        raise ValueError(f"eta = {eta} needs noise")
    m, _ = split_model_output(model_output, "", uncond, guidance_scale, guidance_rescale)
    gaussian = compute_ddim_gaussian(Step(schedule, t, as_float64(x_t)), m, as_float64(x_t), eta, prediction, clip)
    return sample_gaussian_step(gaussian, 0.0 if noise is None else noise, noise_scale, return_x0, return_log_prob)

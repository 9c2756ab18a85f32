"""MONAI's `DDPMScheduler`, `DDIMScheduler` and `RFlowScheduler`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_traced
from ddpm_fast.checks import Timestep
from ddpm_fast.engine import Chain, Clip, get_clip_options
from ddpm_fast.integrations.adapters import conventions, schedulers
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback, LibraryAdapter, MethodSpec
from ddpm_fast.integrations.adapters.table_builder import Arrays, TableBuilder
from ddpm_fast.tables import columns, rows
from ddpm_fast.tables.table import AnyTable, Table

_VARIANCES = {name: name for name in rows.VARIANCES} | {"learned_range": "linear_range"}


class Scheduler(schedulers.Scheduler, Protocol):
    num_train_timesteps: int
    num_inference_steps: int
    prediction_type: str
    variance_type: str
    clip_sample: bool
    clip_sample_values: list[float]


def _make_table_builder(build: Callable[..., Tensor], names: str = "") -> TableBuilder:
    """MONAI's own `add_noise` leaves ᾱ in the data's dtype. Entries rounded to half precision are recomputed from α."""

    def build_rows(arrays: Arrays, *options: Any) -> Tensor:
        signal = arrays["alphas_cumprod"]
        if signal.dtype in (torch.float16, torch.bfloat16):
            exact = arrays["alphas"].float().cumprod(0)
            signal = torch.where(exact.to(signal.dtype) == signal, exact, signal)
        return build({**arrays, "alphas_cumprod": signal}, *options)

    return TableBuilder(build_rows, f"alphas_cumprod alphas {names}")


def _build_ddpm_rows(arrays: Arrays, prediction: str, variance: str | None, clipped: rows.ClipOptions) -> Tensor:
    """A step to t - 1 reads α and β from their arrays, as MONAI does. A longer one derives them from ᾱ."""
    if variance is None:
        raise FusionFallback(f"variance_type is not one of {rows.VARIANCES}")
    signal, (previous, kept) = arrays["alphas_cumprod"], schedulers.find_previous_timesteps(arrays)
    levels = schedulers.compute_levels(signal, arrays["one"], previous, kept)
    is_consecutive = previous == conventions.get_signed_timesteps(signal) - 1
    levels = levels._replace(
        alpha=torch.where(is_consecutive, arrays["alphas"].repeat(2), levels.alpha),
        beta=torch.where(is_consecutive, arrays["betas"].repeat(2), levels.beta),
        last=levels.last | (previous < 0),
    )
    return schedulers.build_ddpm_rows(levels, prediction, variance, clipped)


_NOISING = _make_table_builder(schedulers.build_noising_rows)
# MONAI's `step` goes to t - 1, whatever `set_timesteps` chose. A chain must reach the next timestep to denoise fully.
_CONSECUTIVE_STEPS = _make_table_builder(_build_ddpm_rows, "betas one")
_LISTED_STEPS = _make_table_builder(_build_ddpm_rows, "betas one timesteps")
_STRIDED_STEPS = _make_table_builder(schedulers.build_ddim_rows, "final_alpha_cumprod")


def _get_clip(scheduler: Scheduler) -> Clip:
    if not scheduler.clip_sample:
        return None
    low, high = scheduler.clip_sample_values
    return high if type(high) is float and 0 < high == -low else conventions.require_clip_range(low, high)


def _get_ddim_table(scheduler: Scheduler, clip: Clip, eta: float) -> AnyTable:
    stride = scheduler.num_train_timesteps // scheduler.num_inference_steps
    return _STRIDED_STEPS.get_table(scheduler, stride, scheduler.prediction_type, eta, get_clip_options(clip))


def ddpm_step(
    self: Scheduler, model_output: Tensor, timestep: Timestep, sample: Tensor, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    clip, prediction, variance = _get_clip(self), self.prediction_type, _VARIANCES.get(self.variance_type)
    if self.variance_type in rows.LEARNED and model_output.shape == sample.shape:
        variance = "fixed_small"  # MONAI's default when the output has no variance channels
    table = _CONSECUTIVE_STEPS.get_table(self, prediction, variance, get_clip_options(clip))
    draw = (generator, model_output.dtype)
    return schedulers.step(self, table, model_output, timestep, sample, clip, prediction, draw, variance=variance)


def ddim_step(
    self: Scheduler,
    model_output: Tensor,
    timestep: Timestep,
    sample: Tensor,
    eta: float = 0.0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    clip, eta = _get_clip(self), conventions.require_finite("eta", eta)
    table, draw = _get_ddim_table(self, clip, eta), (generator, model_output.dtype) if eta > 0 else None
    return schedulers.step(self, table, model_output, timestep, sample, clip, self.prediction_type, draw)


def _mix(scheduler: Scheduler, x: Tensor, noise: Tensor, t: Tensor, *, velocity: bool) -> Tensor:
    result = schedulers.mix(scheduler, _NOISING, x, noise, t, velocity)
    dtype = scheduler.alphas_cumprod.dtype
    if dtype is not x.dtype and dtype.itemsize > 2 and x.dtype.itemsize > 2:  # later steps use the data's precision
        schedulers.convert_alphas_cumprod(scheduler, x.dtype)
    return result


def add_noise(self: Scheduler, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    return _mix(self, original_samples, noise, timesteps, velocity=False)


def get_velocity(self: Scheduler, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    return _mix(self, sample, noise, timesteps, velocity=True)


def _build_chain(scheduler: Scheduler, sampler: str, eta: float, requested_clip: ChainClip) -> Chain:
    clip = _get_clip(scheduler) if schedulers.uses_configured_clip(scheduler, requested_clip) else None
    if sampler == "ddim":
        table, variance = _get_ddim_table(scheduler, clip, eta), None
    else:
        variance = _VARIANCES.get(scheduler.variance_type)
        table = _LISTED_STEPS.get_table(scheduler, scheduler.prediction_type, variance, get_clip_options(clip))
    return schedulers.build_chain(scheduler, table, _NOISING, clip, variance, eta)


@lru_cache(maxsize=64)
def _get_flow_tables(times: tuple[float, ...], step_sizes: tuple[float, ...] | None = None) -> tuple[Table, Table]:
    """RFlowScheduler's step and noising, for each u = t / num_train_timesteps in `times`.

    x_t = (1 - u) x0 + u noise, x0 = x_t + u v, and x_prev = x_t + step_size v. Without `step_sizes` the tables are
    continuous, and a step takes v as its noise and step_size as its noise_scale, so that one table fits any grid.
    """
    continuous, (step, noising) = step_sizes is None, np.zeros((2, len(times), columns.WIDTH))
    step[:, [columns.X0_SCALE, columns.X0_X_WEIGHT, columns.MEAN_X_WEIGHT]] = 1
    step[:, columns.STD_FACTOR if continuous else columns.MEAN_OUTPUT_WEIGHT] = step_sizes or 1
    step[:, columns.X0_OUTPUT_WEIGHT] = noising[:, columns.NOISED_NOISE_WEIGHT] = times
    noising[:, columns.NOISED_X0_WEIGHT] = 1 - np.array(times)
    return Table.from_rows(step, continuous=continuous), Table.from_rows(noising, continuous=continuous)


_FLOW_STEP, _FLOW_NOISING = _get_flow_tables((0.0, 1.0, 2.0))  # `steps_offset` may take u above 1


def flow_step(
    self: Scheduler, model_output: Tensor, timestep: Timestep, sample: Tensor, next_timestep: int | None = None
) -> tuple[Tensor, Tensor]:
    step_count, total = getattr(self, "num_inference_steps", None), self.num_train_timesteps
    if is_traced() or type(step_count) is not int or step_count < 1 or getattr(timestep, "ndim", False):
        raise FusionFallback("the call is traced, set_timesteps has not been called, or timestep is not a scalar")
    t = conventions.require_finite("timestep", schedulers.read_timestep(self, timestep, traced=False, synchronize=True))
    step_size = 1 / step_count if next_timestep is None else (t - int(next_timestep)) / total
    if step_size < 0 or not 0 <= t <= 2 * total:
        raise FusionFallback("timestep is out of range, or below next_timestep")
    return engine.step(
        _FLOW_STEP, model_output, sample, t / total, noise=model_output, noise_scale=step_size, return_x0=True
    )


def flow_add_noise(self: Scheduler, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    if is_traced() or noise.ndim not in (4, 5) or timesteps.ndim != 1 or timesteps.requires_grad:
        raise FusionFallback("the call is traced, noise is not 4-D or 5-D, or timesteps is not a constant vector")
    dtype = conventions.promote_dtype(original_samples, noise)
    return engine.mix(_FLOW_NOISING, original_samples, noise, timesteps.float() / self.num_train_timesteps, dtype=dtype)


def _build_flow_chain(scheduler: Scheduler, sampler: str, eta: float, clip: ChainClip) -> Chain:
    """The steps of MONAI's `DiffusionInferer`, whose last one goes to 0. The tables are indexed by position."""
    schedulers.uses_configured_clip(scheduler, clip)
    if not hasattr(scheduler, "timesteps"):
        raise FusionFallback("set_timesteps has not been called")
    timesteps, total = tuple(scheduler.timesteps.tolist()), scheduler.num_train_timesteps
    step_sizes = tuple((t - int(following)) / total for t, following in pairwise((*timesteps, 0)))
    step, noising = _get_flow_tables(tuple(t / total for t in timesteps), step_sizes)
    return Chain(step, noising, tuple(range(len(timesteps))), timesteps, (False,) * len(timesteps), clip=None)


_make_adapter = partial(LibraryAdapter, library="MONAI", module=r"monai\.networks\.schedulers\..*", min_version=(1, 5))
_NOISING_METHODS = (MethodSpec("add_noise", (add_noise,)), MethodSpec("get_velocity", (get_velocity,)))
ADAPTERS = (
    *(
        _make_adapter(
            class_name=f"{sampler.upper()}Scheduler",
            methods=(MethodSpec("step", (step,), bypasses=("_get_variance",), draws=True), *_NOISING_METHODS),
            samplers={sampler: "step"},
            get_process=schedulers.get_process,
            build_chain=_build_chain,
        )
        for sampler, step in (("ddpm", ddpm_step), ("ddim", ddim_step))
    ),
    _make_adapter(
        class_name="RFlowScheduler",
        methods=(MethodSpec("step", (flow_step,)), MethodSpec("add_noise", (flow_add_noise,))),
        samplers={"euler": "step"},
        build_chain=_build_flow_chain,
    ),
)

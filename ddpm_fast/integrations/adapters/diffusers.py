"""diffusers' `DDPMScheduler` and `DDIMScheduler`."""

from __future__ import annotations

import math
import sys
from collections import OrderedDict
from typing import Protocol

import torch
from torch import Tensor

from ddpm_fast.checks import Timestep
from ddpm_fast.engine import Chain, Clip, Threshold, get_clip_options
from ddpm_fast.integrations.adapters import conventions, schedulers
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback, LibraryAdapter, MethodSpec
from ddpm_fast.integrations.adapters.process import ForwardProcess
from ddpm_fast.integrations.adapters.table_builder import Arrays, TableBuilder
from ddpm_fast.tables import rows
from ddpm_fast.tables.table import AnyTable, Table

Generators = torch.Generator | list[torch.Generator] | None
StepOutput = OrderedDict[str, Tensor] | tuple[Tensor, Tensor]

_VARIANCES = {name: name.removesuffix("_log") for name in (*rows.VARIANCES, "fixed_small_log", "fixed_large_log")}
_INTERCHANGEABLE_VARIANCES = ("fixed_small", "fixed_large", "fixed_large_log")
_DDPM, _DDIM = "diffusers.schedulers.scheduling_ddpm", "diffusers.schedulers.scheduling_ddim"
# Their constructors call set_timesteps(num_train_timesteps).
_SET_IN_CONSTRUCTOR = ("DPMSolverSDE", "HeunDiscrete", "KDPM2AncestralDiscrete", "KDPM2Discrete", "LMSDiscrete")
_new, _set_item = OrderedDict.__new__, OrderedDict.__setitem__


class Config(Protocol):
    num_train_timesteps: int
    prediction_type: str
    variance_type: str
    clip_sample: bool
    clip_sample_range: float
    thresholding: bool
    dynamic_thresholding_ratio: float
    sample_max_value: float | None

    def get(self, name: str, /) -> object: ...


class Scheduler(schedulers.Scheduler, Protocol):
    config: Config
    num_inference_steps: int | None
    custom_timesteps: bool
    variance_type: str
    sigmas: Tensor


def _build_ddpm_rows(arrays: Arrays, prediction: str, variance: str, clipped: rows.ClipOptions) -> Tensor:
    previous, kept = schedulers.find_previous_timesteps(arrays)
    levels = schedulers.compute_levels(arrays["alphas_cumprod"], arrays["one"], previous, kept)
    return schedulers.build_ddpm_rows(levels, prediction, variance, clipped)


_NOISING = TableBuilder(schedulers.build_noising_rows, "alphas_cumprod")
_CONSECUTIVE_STEPS = TableBuilder(_build_ddpm_rows, "alphas_cumprod one")
_LISTED_STEPS = TableBuilder(_build_ddpm_rows, "alphas_cumprod one timesteps")
_STRIDED_STEPS = TableBuilder(schedulers.build_ddim_rows, "alphas_cumprod final_alpha_cumprod")


def _get_clip(config: Config) -> Clip:
    if config.thresholding:
        ratio = conventions.require_finite("dynamic_thresholding_ratio", config.dynamic_thresholding_ratio)
        if not 0 <= ratio <= 1:
            raise FusionFallback(f"dynamic_thresholding_ratio is {ratio}")
        max_value = math.inf if config.sample_max_value is None else config.sample_max_value
        return Threshold(ratio, conventions.require_clip_range(0, max_value)[1])
    if not config.clip_sample:
        return None
    bound = config.clip_sample_range
    return bound if type(bound) is float and bound > 0 else conventions.require_clip_range(0, bound)[1]


def _get_ddpm_table(scheduler: Scheduler, config: Config, clip: Clip) -> tuple[AnyTable, str]:
    name, attribute_name = config.variance_type, scheduler.variance_type
    # diffusers computes the variance by the config's name, and interprets it by the attribute's.
    if attribute_name != name and not all(item in _INTERCHANGEABLE_VARIANCES for item in (attribute_name, name)):
        raise FusionFallback(f"variance_type is {attribute_name!r} on the scheduler but {name!r} in its config")
    if (variance := _VARIANCES.get(name)) is None:
        raise FusionFallback(f"variance_type {name!r} is unknown")
    builder = _LISTED_STEPS if scheduler.num_inference_steps or scheduler.custom_timesteps else _CONSECUTIVE_STEPS
    return builder.get_table(scheduler, config.prediction_type, variance, get_clip_options(clip)), variance


def _get_ddim_table(scheduler: Scheduler, config: Config, clip: Clip, eta: float, recompute: bool) -> AnyTable:
    if scheduler.num_inference_steps is None:
        raise FusionFallback("set_timesteps has not been called")
    stride = config.num_train_timesteps // scheduler.num_inference_steps
    return _STRIDED_STEPS.get_table(scheduler, stride, config.prediction_type, eta, get_clip_options(clip), recompute)


def _make_output(module: str, name: str, pair: tuple[Tensor, Tensor], table: AnyTable) -> StepOutput:
    cls: type[OrderedDict[str, Tensor]] = getattr(sys.modules[module], name)
    prev, x0 = pair
    if type(table) is not Table:
        return cls(prev_sample=prev, pred_original_sample=x0)
    output = _new(cls)  # its constructor takes longer than a small step
    _set_item(output, "prev_sample", prev)
    _set_item(output, "pred_original_sample", x0)
    attributes = output.__dict__
    attributes["prev_sample"], attributes["pred_original_sample"] = pair
    return output


def ddpm_step(
    self: Scheduler,
    model_output: Tensor,
    timestep: Timestep,
    sample: Tensor,
    generator: Generators = None,
    return_dict: bool = True,
) -> StepOutput:
    config = self.config
    clip, prediction = _get_clip(config), config.prediction_type
    table, variance = _get_ddpm_table(self, config, clip)
    draw = (generator[0] if type(generator) is list and len(generator) == 1 else generator, model_output.dtype)
    pair = schedulers.step(self, table, model_output, timestep, sample, clip, prediction, draw, variance=variance)
    return _make_output(_DDPM, "DDPMSchedulerOutput", pair, table) if return_dict else pair


def ddim_step(
    self: Scheduler,
    model_output: Tensor,
    timestep: Timestep,
    sample: Tensor,
    eta: float = 0.0,
    use_clipped_model_output: bool = False,
    generator: Generators = None,
    variance_noise: Tensor | None = None,
    return_dict: bool = True,
) -> StepOutput:
    config = self.config
    if type(eta) is not float or not 0 <= eta <= 1:
        eta = conventions.require_finite("eta", eta)
    clip = _get_clip(config)
    table = _get_ddim_table(self, config, clip, eta, bool(use_clipped_model_output))
    noise = draw = None
    if eta > 0 and variance_noise is not None:
        if generator is not None:
            raise FusionFallback("both generator and variance_noise were given")
        noise = variance_noise
    elif eta > 0:
        draw = (generator[0] if type(generator) is list and len(generator) == 1 else generator, model_output.dtype)
    pair = schedulers.step(self, table, model_output, timestep, sample, clip, config.prediction_type, draw, noise=noise)
    return _make_output(_DDIM, "DDIMSchedulerOutput", pair, table) if return_dict else pair


def add_noise(self: Scheduler, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    t = _flatten_timesteps(timesteps, original_samples)
    return schedulers.mix(self, _NOISING, original_samples, noise, t, velocity=False)


def get_velocity(self: Scheduler, sample: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    return schedulers.mix(self, _NOISING, sample, noise, _flatten_timesteps(timesteps, sample), velocity=True)


def _flatten_timesteps(t: Tensor, x: Tensor) -> Tensor:
    """Flatten `t` as diffusers does, unless it holds a timestep per frame."""
    if not isinstance(t, Tensor) or t.ndim < 2:
        return t
    return t if conventions.is_per_frame(t, x) and t.numel() not in (1, x.shape[0]) else t.flatten()


def _build_chain(scheduler: Scheduler, sampler: str, eta: float, requested_clip: ChainClip) -> Chain:
    clip = _get_clip(scheduler.config) if schedulers.uses_configured_clip(scheduler, requested_clip) else None
    if sampler == "ddim":
        table, variance = _get_ddim_table(scheduler, scheduler.config, clip, eta, recompute=False), None
    else:
        table, variance = _get_ddpm_table(scheduler, scheduler.config, clip)
    return schedulers.build_chain(scheduler, table, _NOISING, clip, variance, eta)


def _list_timesteps(scheduler: Scheduler, ancestors: set[str]) -> list[float]:
    """Every training timestep before `set_timesteps`. After it, the scheduler's, without trailing spacing's t = -1."""
    total, step_count = len(scheduler.alphas_cumprod), getattr(scheduler, "num_inference_steps", None)
    is_default = step_count is None or (step_count == total and not ancestors.isdisjoint(_SET_IN_CONSTRUCTOR))
    if is_default and not getattr(scheduler, "custom_timesteps", False):
        return list(range(total - 1, -1, -1))
    return [t for t in torch.as_tensor(scheduler.timesteps).tolist() if t != -1]


def get_process(scheduler: Scheduler) -> ForwardProcess:
    """For any diffusers scheduler."""
    config, ancestors = scheduler.config, {cls.__name__.removesuffix("Scheduler") for cls in type(scheduler).__mro__}
    if config.get("use_flow_sigmas") or not {"betas", "alphas_cumprod"} <= vars(scheduler).keys():
        raise TypeError(f"this {type(scheduler).__name__} isn't defined by betas, so it has no Schedule")
    betas, timesteps, final = schedulers.get_process(scheduler, _list_timesteps(scheduler, ancestors))
    if "LCM" in ancestors:  # these two have DDIM's attributes, but not its last step
        final = 1.0
    elif "TCD" in ancestors:
        final = float(scheduler.alphas_cumprod[0])
    elif "sigmas" in vars(scheduler) and scheduler.num_inference_steps:
        final = 1 / (1 + float(scheduler.sigmas[-1]) ** 2)
    elif config.get("final_sigmas_type") == "sigma_min":
        final = float(scheduler.alphas_cumprod[0])
    return ForwardProcess(betas, timesteps, final)


ADAPTERS = tuple(
    LibraryAdapter(
        library="diffusers",
        module=module,
        class_name=f"{sampler.upper()}Scheduler",
        methods=(
            MethodSpec("step", (step,), bypasses=bypasses, helpers=("randn_tensor",), draws=True),
            MethodSpec("add_noise", (add_noise,)),
            MethodSpec("get_velocity", (get_velocity,)),
        ),
        samplers={sampler: "step"},
        get_process=get_process,
        build_chain=_build_chain,
        min_version=(0, 35),
    )
    for module, sampler, step, bypasses in (
        (_DDPM, "ddpm", ddpm_step, ("_get_variance", "_threshold_sample", "previous_timestep")),
        (_DDIM, "ddim", ddim_step, ("_get_variance", "_threshold_sample")),
    )
)

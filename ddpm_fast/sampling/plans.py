"""From `sample`'s schedule and options to the `Plan` of steps that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.checks import check_choice, check_finite
from ddpm_fast.engine import Chain, Clip, Threshold, get_clip_options
from ddpm_fast.integrations.adapters.registry import UnsupportedChainError, find_adapter, get_chain
from ddpm_fast.sampling import schedulers
from ddpm_fast.sampling.dpmpp import build_dpmpp_2m
from ddpm_fast.sampling.heun import build_heun, list_heun_rows
from ddpm_fast.sampling.samplers import Levels, Plan, Sampler, build_single_step, gather_levels
from ddpm_fast.schedules.edm import EDM
from ddpm_fast.schedules.flow import Flow, build_euler_chain
from ddpm_fast.schedules.schedule import Schedule
from ddpm_fast.schedules.sigma import SigmaSchedule, build_sigma_chain
from ddpm_fast.tables import rows
from ddpm_fast.tables.table import Table

MULTISTEP = ("dpmpp_2m", "dpmpp_2m_sde")


class Options(NamedTuple):
    """The arguments of `sample` that select the steps."""

    sampler: str | None = None
    eta: float = 0.0
    prediction: str | None = None
    variance: str | None = None
    clip: Clip | Literal["default"] = "default"
    strength: float = 1.0
    has_image: bool = False
    guidance_scale: float | None = None  # only if it is one number, which can be folded into a step's weights
    noise_scale: float = 1.0


def build_plan(schedule: object, like: Tensor, options: Options) -> Plan | None:
    """None if `strength` leaves no step to run."""
    options = options._replace(eta=check_finite("eta", options.eta, low=0), clip=_check_clip(options.clip))
    if isinstance(schedule, Schedule | Flow | SigmaSchedule):
        return _build_chain_plan(schedule, build_chain(schedule, options), like, options)
    if isinstance(schedule, Tensor | Sequence):
        raise TypeError(
            f"can't sample with a {type(schedule).__name__}: for a list of sigmas, pass SigmaSchedule(sigmas)"
        )
    if isinstance(schedule, EDM):
        raise TypeError("an EDM has no steps: pass a SigmaSchedule, with partial(edm.denoise, network) as the model")
    reason = f"a {type(schedule).__name__} has its own setting"
    _reject_options(options, "prediction", "variance", reason=reason)
    if options.sampler in MULTISTEP:
        raise ValueError(f"sampler={options.sampler!r} takes a Schedule, a Flow or a SigmaSchedule: {reason}")
    if (chain := _get_adapter_chain(schedule, options)) is not None:
        return _build_chain_plan(schedule, chain, like, options)
    _reject_options(options, "sampler", reason=reason)
    if options.clip is not None:
        _reject_options(options, "clip", reason=reason)
    return _build_scheduler_plan(schedule, like, options)


def build_chain(schedule: Schedule | Flow | SigmaSchedule, options: Options) -> Chain:
    """The chain of `options.sampler`, or of its first-order form if it is of higher order."""
    clip = None if options.clip == "default" else options.clip
    if isinstance(schedule, Schedule):
        return _build_schedule_chain(schedule, options, clip)
    is_flow, sampler = isinstance(schedule, Flow), options.sampler or "euler"
    reason = f"a {type(schedule).__name__}'s model predicts {'the velocity' if is_flow else 'x0'}"
    _reject_options(options, "eta", "prediction", "variance", reason=f"{reason}, and it has no eta or variance")
    if isinstance(schedule, Flow):
        check_choice("sampler", sampler, ("euler", *MULTISTEP))
        return build_euler_chain(schedule, clip)
    check_choice("sampler", sampler, ("euler", "euler_ancestral", "heun", *MULTISTEP))
    return build_sigma_chain(schedule, clip, ancestral=sampler == "euler_ancestral")


def assemble_plan(schedule: object, chain: Chain, sampler: Sampler, indices: Sequence[int], like: Tensor) -> Plan:
    """A plan whose model calls are at the chain's steps `indices`."""
    table_rows = tuple([chain.timesteps[index] for index in indices])
    model_timesteps = [chain.model_timesteps[index] for index in indices]
    # Unlike a scheduler's model, this one receives x unscaled, so keeping only the state in float32 wouldn't help.
    is_unscaled_float16 = isinstance(schedule, SigmaSchedule) and like.dtype == torch.float16
    if is_unscaled_float16 and (max_sigma := max(model_timesteps)) > schedulers.MAX_HALF_PRECISION_SIGMA:
        raise ValueError(
            f"x overflows float16 at sigma={max_sigma:g}, above {schedulers.MAX_HALF_PRECISION_SIGMA:g}: "
            "use float32 for x, and cast it in the denoiser after scaling"
        )

    def initialize(noise: Tensor, image: Tensor | None) -> Tensor:
        if image is not None:
            return engine.mix(chain.forward, image, noise, table_rows[0])
        return noise * schedule.sigmas[0] if isinstance(schedule, SigmaSchedule) else noise

    def get_levels() -> Levels:
        return gather_levels(chain, table_rows)

    dtype = torch.int64 if isinstance(model_timesteps[0], int) else torch.float32
    if isinstance(schedule, SigmaSchedule):
        dtype = get_compute_dtype(like.dtype)
    timesteps = model_timesteps if isinstance(schedule, Flow | SigmaSchedule) else table_rows
    return Plan(sampler, timesteps, torch.tensor(model_timesteps, dtype=dtype, device="cpu"), initialize, get_levels)


def _get_adapter_chain(obj: object, options: Options) -> Chain | None:
    """None for a diffusers scheduler other than the unmodified DDPM and DDIM."""
    adapter, is_diffusers_scheduler = find_adapter(type(obj)), schedulers.is_scheduler(obj)
    if is_diffusers_scheduler and (adapter is None or adapter.build_chain is None):
        return None
    try:
        chain = get_chain(obj, options.sampler, options.eta, options.clip)
    except UnsupportedChainError:
        if is_diffusers_scheduler:
            return None
        raise
    if chain.timesteps[-1] != schedulers.EXTRA_TIMESTEP:
        return chain
    return replace(
        chain, timesteps=chain.timesteps[:-1], model_timesteps=chain.model_timesteps[:-1], draws=chain.draws[:-1]
    )


def _build_chain_plan(schedule: object, chain: Chain, like: Tensor, options: Options) -> Plan | None:
    step_count = len(chain.timesteps)
    start = _get_first_step(step_count, options)
    if start == step_count:
        return None
    sampler: Sampler
    if options.sampler == "heun":
        sampler = build_heun(chain, start, options.guidance_scale)
        return assemble_plan(schedule, chain, sampler, list_heun_rows(chain, start), like)._replace(calls_per_step=2)
    if options.sampler in MULTISTEP:
        final = schedule.final_alpha_cumprod if isinstance(schedule, Schedule) else 1.0
        sde = options.sampler == "dpmpp_2m_sde"
        sampler = build_dpmpp_2m(chain, start, final, sde, options.guidance_scale, options.noise_scale)
    else:
        sampler = build_single_step(chain, start, options.noise_scale)
    return assemble_plan(schedule, chain, sampler, range(start, step_count), like)


def _build_scheduler_plan(scheduler: schedulers.Scheduler, like: Tensor, options: Options) -> Plan | None:
    step_count = schedulers.count_steps(scheduler)
    if options.clip is None:
        scheduler = schedulers.copy_without_clipping(scheduler)
    if options.has_image:
        schedulers.check_noising(scheduler)
    start = _get_first_step(step_count, options)
    if start == step_count:
        return None
    return schedulers.build_plan(scheduler, start, options.eta, like, options.guidance_scale, options.noise_scale)


def _build_schedule_chain(schedule: Schedule, options: Options, clip: Clip) -> Chain:
    sampler, prediction = options.sampler or "ddpm", options.prediction or "epsilon"
    variance = options.variance or "fixed_small"
    check_choice("sampler", sampler, ("ddpm", "ddim", *MULTISTEP))
    if sampler != "ddim":
        _reject_options(options, "eta", reason="it applies to sampler='ddim'")
    if sampler == "ddpm":
        step = schedule.get_table(rows.p_step, prediction, variance, get_clip_options(clip))
    else:
        _reject_options(options, "variance", reason="it applies to sampler='ddpm'")
        step = schedule.get_table(rows.ddim_step, prediction, options.eta, get_clip_options(clip))
    forward, timesteps = schedule.get_table(rows.q_sample), tuple(schedule.timesteps.tolist())
    assert isinstance(step, Table) and isinstance(forward, Table)  # `sample` is never traced
    for t in set(timesteps) - step.usable:
        raise step.make_timestep_error(t)
    draws = (sampler == "ddpm" or options.eta > 0,) * len(timesteps)
    return Chain(step, forward, timesteps, timesteps, draws, clip, learned=variance in rows.LEARNED)


def _reject_options(options: Options, *names: str, reason: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value != Options._field_defaults[name]:
            raise ValueError(f"{name}={value!r} would have no effect: {reason}")


def _check_clip(clip: Clip | Literal["default"]) -> Clip | Literal["default"]:
    if isinstance(clip, bool):  # as the libraries' clip_denoised
        return 1.0 if clip else None
    if clip is None or isinstance(clip, Threshold) or (isinstance(clip, str) and clip == "default"):
        return clip
    low, high = engine.get_clip_bounds(clip)
    return high if low == -high else (low, high)


def _get_first_step(steps: int, options: Options) -> int:
    strength = check_finite("strength", options.strength)
    if not 0 <= strength <= 1 or (not options.has_image and strength != 1):
        raise ValueError(f"strength must lie in [0, 1], and below 1 needs an image, got {strength}")
    run_count = int(steps * strength + 1e-9)
    if strength and not run_count:
        raise ValueError(
            f"strength={strength} of a {steps}-step chain is less than one step: "
            "raise the strength or the number of steps until their product is at least 1"
        )
    return steps - run_count

"""Resolves `--sampler`: a built-in sampler, or any diffusers scheduler that is compatible with the model."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.cli.models import PretrainedModel
from ddpm_fast.cli.options import UsageError
from ddpm_fast.sampling.loop import sample

BUILTIN_SAMPLERS = ("ddim", "ddpm", "dpmpp_2m", "dpmpp_2m_sde")
SCHEDULER_ALIASES = {
    "unipc": "UniPCMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler_a": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "deis": "DEISMultistepScheduler",
    "lms": "LMSDiscreteScheduler",
    "pndm": "PNDMScheduler",
}
# These step by T // steps, regardless of the next timestep.
_FIXED_STRIDE = ("DDIM", "PNDM", "CogVideoX")


def add_sampler_argument(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*BUILTIN_SAMPLERS, *SCHEDULER_ALIASES])
    parser.add_argument("--sampler", default="ddim", help=f"{names}, or a diffusers class (default: %(default)s)")


def build_sampler(model: PretrainedModel, name: str, steps: int) -> Callable[..., Tensor]:
    """`sample` with the model and schedule bound. The chain starts at the last timestep, where x is pure noise."""
    timestep_count = model.schedule.steps
    if steps > timestep_count:
        raise UsageError(f"--steps is {steps}, but the model has {timestep_count} timesteps")
    if name not in BUILTIN_SAMPLERS:
        return partial(sample, model.predict_mean, _build_scheduler(model, name, steps))
    run = partial(sample, sampler=name, prediction=model.prediction, clip=model.clip)
    schedule = model.schedule.respace(steps, "trailing")
    if name != "ddpm":
        return partial(run, model.predict_mean, schedule)
    # The large variance leaves a short chain's images noisy.
    variance = "fixed_small" if model.variance == "fixed_large" and steps < timestep_count else model.variance
    return partial(run, model.predict, schedule, variance=variance)


def _build_scheduler(model: PretrainedModel, name: str, steps: int) -> object:
    import diffusers

    class_name = SCHEDULER_ALIASES.get(name, name)
    if not class_name.endswith("Scheduler") or not hasattr(diffusers, class_name):
        raise UsageError(
            f"there is no sampler {name!r}: choose from {', '.join([*BUILTIN_SAMPLERS, *SCHEDULER_ALIASES])} or a "
            "diffusers class"
        )
    settings = {"trained_betas": model.schedule.betas.tolist(), "variance_type": "fixed_small", "snr_shift_scale": 1.0}
    settings |= {"timestep_spacing": "trailing"}
    try:
        scheduler = getattr(diffusers, class_name).from_config(model.config | settings)
        _check_process(model, scheduler)
        if class_name.startswith(_FIXED_STRIDE) and model.schedule.steps % steps:
            raise ValueError(f"it needs --steps to divide {model.schedule.steps}")
        _set_timesteps(scheduler, steps)
        if abs(float(scheduler.timesteps[0]) - (model.schedule.steps - 1)) > 0.5:
            raise ValueError(f"it would start pure noise at timestep {float(scheduler.timesteps[0]):g}")
        sample(lambda x, t: x, scheduler, (1, *model.shape), generator=[torch.Generator()])  # a dry run, to fail early
    except Exception as error:  # a missing package, an unsupported setting, a different `step` signature
        cause = " ".join(str(error).split())
        raise UsageError(f"--sampler {name} with --steps {steps} doesn't fit this model: {cause}") from error
    return scheduler


def _set_timesteps(scheduler: Any, steps: int) -> None:
    if hasattr(scheduler, "pndm_order") and not scheduler.config.skip_prk_steps and steps < scheduler.pndm_order:
        raise ValueError(f"its Runge-Kutta warm-up needs --steps of at least {scheduler.pndm_order}")
    scheduler.set_timesteps(steps)
    if scheduler.timesteps[-1] < 0:  # for some counts, a rounding in "trailing" adds a step at -1
        scheduler.register_to_config(timestep_spacing="linspace")
        scheduler.set_timesteps(steps)


def _check_process(model: PretrainedModel, scheduler: Any) -> None:
    """Raise if the scheduler's process differs from the model's. Schedulers silently ignore unknown settings."""
    signal = np.asarray(getattr(scheduler, "alphas_cumprod", ()))
    if signal.shape != model.schedule.betas.shape or not np.allclose(signal, model.schedule.alphas_cumprod, 1e-3, 1e-6):
        raise ValueError("it is for another noising process than the model's betas")
    if model.prediction != "epsilon" and "prediction_type" not in scheduler._get_init_keys(type(scheduler)):
        raise ValueError(f"it has no prediction_type, and the model's is {model.prediction}")

"""`invert`: from an image to the noise that a deterministic sampler maps to it."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from ddpm_fast.checks import check_floating_tensor, check_positive_int
from ddpm_fast.engine import Chain
from ddpm_fast.sampling import arguments, plans
from ddpm_fast.sampling.conditioning import Keywords
from ddpm_fast.sampling.denoiser import Denoiser, Guidance, Model
from ddpm_fast.sampling.loop import Callback, run_steps
from ddpm_fast.sampling.multistep import Multistep, StepWeights
from ddpm_fast.sampling.samplers import MAX_CACHED_SAMPLERS, gather_rows
from ddpm_fast.sampling.stepper import EagerStepper
from ddpm_fast.schedules.flow import Flow
from ddpm_fast.schedules.schedule import Schedule
from ddpm_fast.schedules.sigma import SigmaSchedule
from ddpm_fast.tables import columns
from ddpm_fast.tables.combination import Weights

# For a model that predicts x0, x_weight is σ_s / σ_t while dF/dx may be near 1, so a gain above 2 would diverge.
MAX_GAIN = 1.5


@torch.no_grad()
def invert(
    model: Model,
    schedule: Schedule | Flow | SigmaSchedule,
    image: Tensor,
    *,
    prediction: str | None = None,
    iteration_count: int = 3,
    cond: Keywords | None = None,
    uncond: Keywords | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    batch_guidance: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    graph: bool = False,
) -> Tensor:
    """The noise from which `sample(model, schedule, noise=noise)` reconstructs `image`.

    It inverts `sampler="ddim"` for a `Schedule`, and `"euler"` for a `Flow` or a `SigmaSchedule`, without clipping.
    For each step x_s = F(x_t), from the last to the first, it solves for x_t by fixed-point iteration from x_t = x_s.
    The other arguments are `sample`'s. Nothing is drawn.

    Args:
        image: (batch, ...), on the model's device.
        iteration_count: model calls per step. 1 is standard DDIM inversion, which is faster and less accurate.
        callback: called as `callback(index, t, x)` after each model call, with the estimate of x at timestep t.

    Returns:
        A tensor with the image's shape, dtype and device.
    """
    if not isinstance(schedule, Schedule | Flow | SigmaSchedule):
        raise TypeError(
            f"invert takes a Schedule, a Flow or a SigmaSchedule, got {type(schedule).__name__}. "
            "For a library's scheduler, pass Schedule.from_scheduler(scheduler)."
        )
    arguments.check_callables(model, callback)
    like = arguments.make_template(model, image=check_floating_tensor("image", image))
    iteration_count = check_positive_int("iteration_count", iteration_count)
    guidance = arguments.check_guidance(cond, uncond, Guidance(guidance_scale, guidance_rescale, batch_guidance), like)
    build_calls = arguments.bind_model_calls(cond, uncond, guidance, like)

    options = plans.Options(sampler="ddim" if isinstance(schedule, Schedule) else "euler", prediction=prediction)
    chain = plans.build_chain(schedule, options)
    sampler = _build_inverse_sampler(chain, iteration_count, guidance.linear_scale)
    indices = [index for index in reversed(range(len(chain.timesteps))) for _ in range(iteration_count)]
    plan = plans.assemble_plan(schedule, chain, sampler, indices, like)
    stepper = EagerStepper(Denoiser(model, guidance, reads_whole_output=False), build_calls, plan, image)
    x = run_steps(stepper, callback=callback, progress=progress, graph=graph)
    return x / schedule.sigmas[0] if isinstance(schedule, SigmaSchedule) else x


@lru_cache(MAX_CACHED_SAMPLERS)
def _build_inverse_sampler(chain: Chain, iteration_count: int, guidance_scale: float | None) -> Multistep:
    """Iterates x ← x + gain (x_s - F(x)), where F(x) = x_weight x + output_weight model(x). The history holds x_s.

    gain = 1 / x_weight is exact where the model's output is constant, and gives standard DDIM inversion.
    """
    steps = []
    for row in gather_rows(chain.step, chain.timesteps[::-1]).tolist():
        x0_weight = row[columns.MEAN_X0_WEIGHT] * row[columns.X0_SCALE]
        x_weight = row[columns.MEAN_X_WEIGHT] + x0_weight * row[columns.X0_X_WEIGHT]
        output_weight = row[columns.MEAN_OUTPUT_WEIGHT] + x0_weight * row[columns.X0_OUTPUT_WEIGHT]
        gain = min(1 / x_weight, MAX_GAIN) if x_weight else 1.0
        residual_weight = 1 - gain * x_weight  # of x, in x - gain F(x)
        first = [Weights([residual_weight + gain, -gain * output_weight]), Weights([1.0])]
        later = [Weights([residual_weight, -gain * output_weight, gain]), Weights([0.0, 0.0, 1.0])]
        steps += [StepWeights(first[:iteration_count]), *[StepWeights(later)] * (iteration_count - 1)]
    return Multistep(steps, [()] * len(steps), guidance_scale=guidance_scale)

"""`sample`, and the loop that runs a plan's steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ddpm_fast.backends.noise import Generators, check_generator, draw_noise
from ddpm_fast.checks import check_finite, check_floating_tensor
from ddpm_fast.engine import Clip
from ddpm_fast.sampling import arguments, inpainting, plans
from ddpm_fast.sampling.conditioning import Keywords
from ddpm_fast.sampling.denoiser import Denoiser, Guidance, Model
from ddpm_fast.sampling.replay import open_graph_stepper
from ddpm_fast.sampling.stepper import EagerStepper

Callback = Callable[[int, Any, Tensor], Tensor | None]  # t is an int or a float, as the schedule's timesteps are


@torch.no_grad()
def sample(
    model: Model,
    schedule: object,
    shape: Sequence[int] | None = None,
    *,
    sampler: str | None = None,
    eta: float = 0.0,
    prediction: str | None = None,
    variance: str | None = None,
    clip: Clip | Literal["default"] = "default",
    cond: Keywords | None = None,
    uncond: Keywords | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    batch_guidance: bool = False,
    image: Tensor | None = None,
    strength: float = 1.0,
    mask: Tensor | None = None,
    resample_count: int = 1,
    noise: Tensor | None = None,
    noise_scale: float = 1.0,
    generator: Generators = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    graph: bool = False,
) -> Tensor:
    """Run a whole sampling chain, in constant memory and without gradients.

    Args:
        model: called as `model(x, t, **cond)`, with t of shape (batch,). It may modify x and t in place.
        schedule: a `Schedule`, a respaced `Flow`, a `SigmaSchedule`, any diffusers scheduler, or another supported
            library's object. A library's object supplies its own settings, and is not modified.
        shape: of x, batch first. Not needed with `image` or `noise`.
        sampler: for a `Schedule` "ddpm" (the default) or "ddim"; for a `Flow` "euler" (the default); for a
            `SigmaSchedule` "euler" (the default), "euler_ancestral" or "heun"; for all three "dpmpp_2m" or
            "dpmpp_2m_sde".
        eta: the stochasticity of "ddim", or of a scheduler whose step takes it.
        prediction: as for `p_step`.
        variance: as for `p_step`.
        clip: as for `p_step`; None or False turns it off. By default only a library's object clips, as its own
            sampling script does.
        cond: the model's keyword arguments.
        uncond: replaces entries of `cond` in a second model call, for classifier-free guidance.
        guidance_scale: a number, or a tensor of shape (batch,).
        guidance_rescale: as for `p_step`.
        batch_guidance: make both predictions in one model call, on twice the batch.
        image: the clean data to start from, or to inpaint.
        strength: the fraction of the steps to run, starting from `image` noised to that level.
        mask: nonzero where x is generated; elsewhere the result equals `image`. It has the image's rank, and
            broadcasts over dimensions of size 1. At `strength=1` a masked chain starts from pure noise.
        resample_count: with `mask`, how many times each step but the last runs, with x noised back in between
            (RePaint's resampling). Multistep samplers, such as DPM-Solver++ and UniPC, don't support it.
        noise: the initial noise, of unit variance. By default it is drawn.
        noise_scale: a factor on the noise that each step adds, but not on the initial noise.
        generator: a `torch.Generator`, or a list with one per sample.
        device: by default that of `image` or `noise`, or else the model's.
        dtype: by default that of `image` or `noise`, or else the model's.
        callback: called as `callback(step, t, x)` after the step from t. It may return a new x.
        progress: show a progress bar.
        graph: on a GPU, replay the model and the step as one CUDA graph. `report(model)` lists any fallbacks.

    Returns:
        The sample, with x's shape, dtype and device.
    """
    arguments.check_callables(model, callback)
    like = arguments.make_template(model, shape=shape, image=image, noise=noise, device=device, dtype=dtype)
    check_generator(generator, like)
    guidance = arguments.check_guidance(cond, uncond, Guidance(guidance_scale, guidance_rescale, batch_guidance), like)
    resample_count = inpainting.check_mask(mask, image, resample_count)
    options = plans.Options(
        sampler=sampler,
        eta=eta,
        prediction=prediction,
        variance=variance,
        clip=clip,
        strength=strength,
        has_image=image is not None,
        guidance_scale=guidance.linear_scale,
        noise_scale=check_finite("noise_scale", noise_scale, low=0),
    )
    plan = plans.build_plan(schedule, like, options)
    if plan is None:
        assert image is not None
        return image.to(like, copy=True)
    if noise_scale != 1 and not any(plan.sampler.draws):
        raise ValueError(f"noise_scale={noise_scale} would have no effect: these steps add no noise")
    build_calls = arguments.bind_model_calls(cond, uncond, guidance, like)
    resampler = inpainting.Resampler(plan, resample_count, generator) if resample_count > 1 else None
    if mask is not None:
        plan = inpainting.add_mask(plan)

    noise = draw_noise(like, like.dtype, generator) if noise is None else noise.to(like)
    image = None if image is None else image.to(like)
    x = plan.initialize(noise, None if mask is not None and strength == 1 else image)
    kept = None if mask is None or image is None else inpainting.make_kept_region(x, image, noise, mask)
    denoiser = Denoiser(model, guidance, plan.sampler.reads_whole_output)
    stepper = EagerStepper(denoiser, build_calls, plan, x, generator, kept)
    del noise, x, image
    return run_steps(stepper, resampler=resampler, callback=callback, progress=progress, graph=graph).to(like.dtype)


def run_steps(
    eager_stepper: EagerStepper,
    *,
    resampler: inpainting.Resampler | None = None,
    callback: Callback | None,
    progress: bool,
    graph: bool,
) -> Tensor:
    """Run every position of the stepper's plan, and return x."""
    timesteps = eager_stepper.plan.timesteps
    positions, call_count = range(len(timesteps)), len(timesteps) + (resampler.extra_call_count if resampler else 0)
    with open_graph_stepper(eager_stepper, call_count) if graph else nullcontext(eager_stepper) as stepper:
        for position in tqdm(positions, unit="step") if progress else positions:
            if resampler is not None:
                resampler.resample(stepper, position)
            stepper.step(position)
            if callback is not None:
                x = stepper.pause()
                stepper.resume(_apply_callback_result(x, callback(position, timesteps[position], x)))
        return stepper.pause()


def _apply_callback_result(x: Tensor, result: Tensor | None) -> Tensor:
    if result is None:
        return x
    if check_floating_tensor("the callback's result", result).shape != x.shape:
        raise ValueError(f"the callback returned shape {tuple(result.shape)} for x of shape {tuple(x.shape)}")
    return result.to(x)

"""Inpainting, the sigma-space samplers and EDM training against eager torch, without the model.

Each sampling case times a whole `sample` call, including its setup and the copy of x that the model receives.
"""

from functools import partial
from itertools import pairwise

import diffusers
import pytest
import torch

import ddpm_fast as df
from benchmarks.suite import DEVICE, LATENT, VIDEO, format_shape

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)

parametrize_implementations = pytest.mark.parametrize("implementation", ["eager", "ddpm_fast"])
parametrize_sizes = pytest.mark.parametrize(("shape", "steps"), [(LATENT, 30), (VIDEO, 10)], ids=["latent", "video"])


def time_implementation(benchmark, name, shape, implementation, **implementations):
    """Times one of `implementations`, after checking that they agree from the same seed."""
    results = []
    for call in implementations.values():
        torch.manual_seed(0)
        results.append(call())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

    def run():
        implementations[implementation]()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{name} {format_shape(shape)}"
    benchmark.extra_info.update(section="samplers", contender=implementation)
    benchmark(run)


def inpaint_eagerly(scheduler, initial_state, model_output, image, mask, noise):
    """The scheduler calls and the blend that diffusers' inpainting pipelines make at each step."""
    vars(scheduler).update(
        {name: value.copy() if type(value) is list else value for name, value in initial_state.items()}
    )
    x = noise * scheduler.init_noise_sigma
    for index, t in enumerate(scheduler.timesteps):
        scheduler.scale_model_input(x, t)
        x, next_t = scheduler.step(model_output, t, x, return_dict=False)[0], scheduler.timesteps[index + 1 : index + 2]
        kept = scheduler.add_noise(image, noise, next_t) if len(next_t) else image
        x = mask * x + (1 - mask) * kept
    return x


@parametrize_implementations
@parametrize_sizes
@pytest.mark.parametrize("name", ["DDIM", "EulerDiscrete", "DPMSolverMultistep"])
def test_inpainting(benchmark, name, shape, steps, implementation):
    scheduler, eager_scheduler = (getattr(diffusers, f"{name}Scheduler")(prediction_type="v_prediction") for _ in "ab")
    scheduler.set_timesteps(steps)
    eager_scheduler.set_timesteps(steps)
    model_output, image, noise = torch.randn(3, *shape, device=DEVICE)
    mask = (torch.rand(shape[0], 1, *shape[2:], device=DEVICE) < 0.5).float()
    time_implementation(
        benchmark,
        f"inpainting.{name}.{steps}_steps",
        shape,
        implementation,
        eager=partial(inpaint_eagerly, eager_scheduler, dict(vars(eager_scheduler)), model_output, image, mask, noise),
        ddpm_fast=partial(df.sample, lambda x, t: model_output, scheduler, image=image, mask=mask, noise=noise),
    )


def sample_eagerly(sampler, denoise, sigmas, noise):
    """The textbook updates, one torch op per operator, with sigmas as a tensor as in k-diffusion."""
    x, previous_x0, previous_h, ones = noise * sigmas[0], None, None, noise.new_ones(len(noise))
    for sigma, next_sigma in pairwise(sigmas):
        x0, is_last = denoise(x, sigma * ones), next_sigma == 0
        if sampler.startswith("dpmpp"):
            h = (sigma / next_sigma).log()
            exponent = -2 * h if sampler == "dpmpp_2m_sde" else -h
            estimate = x0 if previous_x0 is None or is_last else x0 + h / (2 * previous_h) * (x0 - previous_x0)
            x, previous_x0, previous_h = exponent.exp() * x - exponent.expm1() * estimate, x0, h
        else:
            slope = (x - x0) / sigma
            step_size = (next_sigma**2 / sigma if sampler == "euler_ancestral" else next_sigma) - sigma
            if sampler == "heun" and not is_last:
                predicted = x + step_size * slope
                slope = (slope + (predicted - denoise(predicted, next_sigma * ones)) / next_sigma) / 2
            x = x + step_size * slope
        if sampler in ("euler_ancestral", "dpmpp_2m_sde") and not is_last:
            x = x + next_sigma * (1 - (next_sigma / sigma) ** 2).sqrt() * torch.randn_like(x)
    return x


@parametrize_implementations
@parametrize_sizes
@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral", "heun", "dpmpp_2m", "dpmpp_2m_sde"])
def test_sigma_sampler(benchmark, sampler, shape, steps, implementation):
    schedule, (x0, noise) = df.SigmaSchedule.karras(steps, 0.03, 14.6), torch.randn(2, *shape, device=DEVICE)
    sigmas = torch.tensor(schedule.sigmas, device=DEVICE)
    eager = partial(sample_eagerly, sampler, sigmas=sigmas, noise=noise)
    fused = partial(df.sample, schedule=schedule, noise=noise, sampler=sampler)
    results = []
    for call in (eager, fused):  # a constant x0 would be the result of any sampler
        torch.manual_seed(0)
        results.append(call(lambda x, sigma: (x / (1 + sigma[0])).tanh()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    calls = {"eager": partial(eager, lambda x, sigma: x0), "ddpm_fast": partial(fused, lambda x, sigma: x0)}
    time_implementation(benchmark, f"{sampler}.{steps}_steps", shape, implementation, **calls)


@parametrize_implementations
@pytest.mark.parametrize("shape", [(16, *LATENT[1:]), (16, 3, 256, 256)], ids=format_shape)
def test_edm_training(benchmark, shape, implementation):
    edm, x0, sigma = df.EDM(), torch.randn(shape, device=DEVICE), torch.randn(shape[0], device=DEVICE).exp()
    output = torch.randn(shape, device=DEVICE, requires_grad=True)

    def train_eagerly():
        """Preconditioning and loss as Karras et al. state them."""
        level, sigma_data = sigma.reshape(-1, 1, 1, 1), edm.sigma_data
        x, variance = x0 + level * torch.randn_like(x0), level**2 + sigma_data**2
        model_input = x * variance.rsqrt()
        denoised = sigma_data**2 / variance * x + level * sigma_data * variance.rsqrt() * output
        loss = (variance / (level * sigma_data) ** 2 * (denoised - x0) ** 2).mean()
        return model_input, loss, torch.autograd.grad(loss, output)

    def train_fused():
        model_input, target = df.training_pair(edm, x0, sigma)
        loss = df.mse_loss(edm, output, target, sigma)
        return model_input, loss, torch.autograd.grad(loss, output)

    time_implementation(benchmark, "edm_training", shape, implementation, eager=train_eagerly, ddpm_fast=train_fused)

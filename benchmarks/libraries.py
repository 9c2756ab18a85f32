"""The libraries' own calls, as cases for `test_libraries.py`.

A case takes the data and returns (the object to patch, a call on that object). Except in the whole
loops, the model returns a precomputed tensor, so it takes no time.
"""

import importlib
import inspect
from operator import methodcaller
from unittest import mock

import numpy as np
import pytest
import torch

from ddpm_fast.integrations.patching.method_patch import is_patched

T = 500


def import_library(name):
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:  # the second, from a torchvision built for another torch
        pytest.skip(f"{name} doesn't import: {error}")


class ConstantModel(torch.nn.Module):
    channels = out_dim = 3
    self_condition = False

    def __init__(self, output):
        super().__init__()
        self.output = output

    def __call__(self, *args, **kwargs):
        return self.output


def make_scheduler_step_case(module, name, options=None, **config):
    def prepare_case(x):
        scheduler = getattr(import_library(module), name)(**config)
        scheduler.set_timesteps(50, device=x.device)
        output = torch.randn_like(x)
        t = scheduler.timesteps[24]  # a view, as in a pipeline's loop
        return scheduler, methodcaller("step", output, t, x, **(options or {}))

    return prepare_case


def prepare_add_noise(x):
    t = torch.randint(1000, x.shape[:1], device=x.device)
    return import_library("diffusers").DDPMScheduler(), methodcaller("add_noise", x, torch.randn_like(x), t)


def make_guided_case(package, method):
    def prepare_case(x):
        respace, module = import_library(f"{package}.respace"), import_library(f"{package}.gaussian_diffusion")
        diffusion = respace.SpacedDiffusion(
            range(0, 1000, 4),
            betas=np.linspace(1e-4, 0.02, 1000),
            model_mean_type=module.ModelMeanType.EPSILON,
            model_var_type=module.ModelVarType.LEARNED_RANGE,
            loss_type=module.LossType.MSE,
        )
        model = ConstantModel(torch.cat([torch.randn_like(x), torch.rand_like(x)], 1))
        return diffusion, methodcaller(method, model, x, torch.full(x.shape[:1], T // 4, device=x.device))

    return prepare_case


def make_lucidrains_case(name, method, **options):
    def prepare_case(x):
        diffusion = getattr(import_library("denoising_diffusion_pytorch"), name)(
            ConstantModel(torch.randn_like(x)), **options
        )
        call = methodcaller("p_sample", x, T) if method == "p_sample" else methodcaller(method, x.shape)
        return diffusion.to(x.device), call

    return prepare_case


def import_mar_library(name):
    """MAR's `diffusion` package has the same name as DiT's."""
    if "temperature" not in inspect.signature(import_library("diffusion").SpacedDiffusion.p_sample).parameters:
        pytest.skip("MAR doesn't import: the diffusion package on the path is DiT's")
    return import_library(name)


def prepare_mar_p_sample(x):
    diffusion = import_mar_library("diffusion").create_diffusion("100", noise_schedule="cosine")
    model, t = (
        ConstantModel(torch.cat([torch.randn_like(x), torch.rand_like(x)], 1)),
        torch.full(x.shape[:1], 50, device=x.device),
    )
    return diffusion, methodcaller("p_sample", model, x, t, clip_denoised=False, temperature=0.95)


def prepare_per_frame_add_noise(x):
    """diffusers flattens the timesteps, so its users fold the frames into the batch."""
    scheduler, noise = import_library("diffusers").DDPMScheduler(), torch.randn_like(x)
    t = torch.randint(1000, x.shape[:2], device=x.device)

    def call(scheduler):
        if is_patched(scheduler):
            return scheduler.add_noise(x, noise, t)
        return scheduler.add_noise(x.flatten(0, 1), noise.flatten(0, 1), t).view_as(x)

    return scheduler, call


def prepare_rflow_step(x):
    scheduler = import_library(MONAI).RFlowScheduler()
    scheduler.set_timesteps(30)
    return scheduler, methodcaller("step", torch.randn_like(x), scheduler.timesteps[14], x, scheduler.timesteps[15])


def prepare_rflow_add_noise(x):
    scheduler, x = import_library(MONAI).RFlowScheduler(), x if x.ndim > 3 else x[:, None]
    return scheduler, methodcaller("add_noise", x, torch.randn_like(x), scheduler.sample_timesteps(x))


MONAI = "monai.networks.schedulers"
CALLS = {
    "diffusers.ddpm_step": make_scheduler_step_case("diffusers", "DDPMScheduler"),
    "diffusers.thresholded_step": make_scheduler_step_case(
        "diffusers", "DDPMScheduler", thresholding=True, sample_max_value=2.0
    ),
    "diffusers.ddim_step": make_scheduler_step_case("diffusers", "DDIMScheduler"),
    "diffusers.noisy_ddim_step": make_scheduler_step_case("diffusers", "DDIMScheduler", {"eta": 1.0}),
    "diffusers.add_noise": prepare_add_noise,
    "diffusers.per_frame_add_noise": prepare_per_frame_add_noise,
    "monai.ddpm_step": make_scheduler_step_case(MONAI, "DDPMScheduler"),
    "monai.ddim_step": make_scheduler_step_case(MONAI, "DDIMScheduler"),
    "monai.rflow_step": prepare_rflow_step,
    "monai.rflow_add_noise": prepare_rflow_add_noise,
    "guided.p_sample": make_guided_case("guided_diffusion", "p_sample"),
    "guided.ddim_sample": make_guided_case("guided_diffusion", "ddim_sample"),
    "improved.p_sample": make_guided_case("improved_diffusion", "p_sample"),
    "dit.p_sample": make_guided_case("diffusion", "p_sample"),
    "dit.training_losses": make_guided_case("diffusion", "training_losses"),
    "lucidrains.p_sample": make_lucidrains_case("GaussianDiffusion", "p_sample", image_size=32),
    "lucidrains.p_sample_1d": make_lucidrains_case("GaussianDiffusion1D", "p_sample", seq_length=32),
    "lucidrains.ddim_10_steps": make_lucidrains_case(
        "GaussianDiffusion", "ddim_sample", image_size=32, sampling_timesteps=10
    ),
}


class Policy(torch.nn.Module):
    """A 0.2M-parameter MLP over a chunk of `size` action values."""

    def __init__(self, size, width=340):
        super().__init__()
        layers = [torch.nn.Linear(*shape) for shape in [(size + 1, width), (width, width), (width, size)]]
        self.mlp = torch.nn.Sequential(layers[0], torch.nn.Mish(), layers[1], torch.nn.Mish(), layers[2])

    def forward(self, actions, t):
        return self.mlp(torch.cat([actions.flatten(1), t[:, None] / 100], 1)).view_as(actions)


def run_scheduler_loop(model, scheduler, steps, like):
    """With `set_timesteps` each time, as in a pipeline or in LeRobot."""
    scheduler.set_timesteps(steps)
    x = torch.randn_like(like)
    for t in scheduler.timesteps:
        output = model(x, torch.full(x.shape[:1], t, device=x.device))
        x = scheduler.step(getattr(output, "sample", output), t, x).prev_sample
    return x


def make_policy_scheduler():
    return import_library("diffusers").DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")


def prepare_policy_loop(x):
    policy = Policy(x[0].numel()).to(x.device)
    return make_policy_scheduler(), lambda scheduler: run_scheduler_loop(policy, scheduler, 100, x)


def prepare_cifar_loop(x):
    """10 steps of `DDPMPipeline` on the CIFAR-10 UNet."""
    pipe = import_library("diffusers").DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(x.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe, lambda pipe: torch.from_numpy(pipe(len(x), num_inference_steps=10, output_type="np").images)


def prepare_mar_head(x):
    """`DiffLoss.sample` of MAR-B for `len(x)` tokens: 100 steps of a 36M-parameter MLP, with random weights."""
    head = import_mar_library("models.diffloss").DiffLoss(
        x.shape[1], 768, depth=6, width=1024, num_sampling_steps="100"
    )
    for layer in (head.net.final_layer.linear, head.net.final_layer.adaLN_modulation[-1]):  # they start as zeros
        torch.nn.init.normal_(layer.weight, std=0.002)
    z = torch.randn(len(x), 768, device=x.device)

    def call(head):
        with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor.to(x.device)):  # MAR's loop assumes a GPU
            return head.sample(z, temperature=0.95)

    return head.to(x.device), call


def make_lerobot_case(down_dims):
    """LeRobot's `conditional_sample`: 100 DDPM steps of its 1-D U-Net, with random weights."""

    def prepare_case(x):
        module, types = (
            import_library("lerobot.policies.diffusion.modeling_diffusion"),
            import_library("lerobot.configs.types"),
        )
        feature, kind = types.PolicyFeature, types.FeatureType
        config = module.DiffusionConfig(
            input_features={
                "observation.state": feature(kind.STATE, (8,)),
                "observation.environment_state": feature(kind.ENV, (16,)),
            },
            output_features={"action": feature(kind.ACTION, x.shape[2:])},
            horizon=x.shape[1],
            down_dims=down_dims,
            device=x.device.type,
        )
        state = torch.randn(len(x), (8 + 16) * config.n_obs_steps, device=x.device)
        return module.DiffusionModel(config).to(x.device).eval(), methodcaller("conditional_sample", len(x), state)

    return prepare_case

"""Pipelines at their published sizes, with random weights and no text encoder, so that nothing is downloaded.

A case returns the object to patch, the name of its denoiser, and a function that runs it. `tiny` is for a smoke test.
"""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import nn

from benchmarks.libraries import import_library, make_policy_scheduler

LATENT_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def build_sd15_512(device, tiny):
    diffusers, width = import_library("diffusers"), 32 if tiny else 768
    sizes = {"block_out_channels": (32,) * 4, "layers_per_block": 1} if tiny else {}
    unet = _instantiate(diffusers.UNet2DConditionModel, device, 8 if tiny else 64, cross_attention_dim=width, **sizes)
    scheduler = diffusers.PNDMScheduler(**LATENT_BETAS, skip_prk_steps=True)
    pipe = diffusers.StableDiffusionPipeline(
        _build_vae(device, tiny), None, None, unet, scheduler, None, None, None, False
    )
    prompts = {name: _draw_like_weights(unet, 1, 77, width) for name in ("prompt_embeds", "negative_prompt_embeds")}
    return _make_case(pipe, "unet", **prompts)


def build_sdxl_turbo_512(device, tiny):
    scheduler = import_library("diffusers").EulerAncestralDiscreteScheduler(**LATENT_BETAS, timestep_spacing="trailing")
    return _build_sdxl(device, tiny, scheduler, size=64, guidance_scale=0.0)


def build_sdxl_1024(device, tiny):
    scheduler = import_library("diffusers").EulerDiscreteScheduler(**LATENT_BETAS, timestep_spacing="leading")
    return _build_sdxl(device, tiny, scheduler, size=128, guidance_scale=5.0)


def build_dit_xl2_256(device, tiny):
    diffusers = import_library("diffusers")
    sizes = {"num_attention_heads": 2, "num_layers": 1, "sample_size": 8} if tiny else {}
    transformer = _instantiate(diffusers.DiTTransformer2DModel, device, out_channels=8, **sizes)
    pipe = diffusers.DiTPipeline(transformer, _build_vae(device, tiny), diffusers.DDIMScheduler(clip_sample=False))
    return _make_case(pipe, "transformer", class_labels=[207])


def build_cifar10(device, tiny):
    """The layout of google/ddpm-cifar10-32."""
    diffusers = import_library("diffusers")
    unet = _instantiate(
        diffusers.UNet2DModel,
        device,
        sample_size=16 if tiny else 32,
        block_out_channels=(32,) * 4 if tiny else (128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
        half=False,
    )
    return _make_case(diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), "unet")


def build_policy_unet(device, tiny):
    scheduler = import_library("diffusers").DDIMScheduler.from_config(make_policy_scheduler().config)
    unet = _instantiate(PolicyUNet, device, widths=(8, 16, 32) if tiny else (256, 512, 1024), half=False)
    policy, observation = (
        SimpleNamespace(unet=unet, scheduler=scheduler),
        _draw_like_weights(unet, 1, PolicyUNet.OBSERVATION_SIZE),
    )

    def run(steps):
        scheduler.set_timesteps(steps)
        actions = _draw_like_weights(unet, 1, 16, PolicyUNet.ACTION_SIZE)
        for t in scheduler.timesteps:
            actions = scheduler.step(policy.unet(actions, t, observation), t, actions).prev_sample
        return actions.cpu()

    return policy, "unet", run


STEPS = {
    build_cifar10: 50,
    build_policy_unet: 10,
    build_dit_xl2_256: 25,
    build_sd15_512: 25,
    build_sdxl_turbo_512: 4,
    build_sdxl_1024: 25,
}


class PolicyUNet(nn.Module):
    """A temporal UNet of Diffusion Policy's shape: 12 residual blocks, modulated by the step and the observation."""

    ACTION_SIZE, OBSERVATION_SIZE, EMBEDDING_SIZE = 7, 128, 256

    def __init__(self, widths):
        super().__init__()
        size, first, last = self.EMBEDDING_SIZE, widths[0], widths[-1]
        block = partial(_ModulatedBlock, condition=size + self.OBSERVATION_SIZE)
        self.register_buffer("frequencies", torch.logspace(0, -4, size // 2))
        self.embed = nn.Sequential(nn.Linear(size, 4 * size), nn.Mish(), nn.Linear(4 * size, size))
        self.down = nn.ModuleList(
            nn.ModuleList([block(a, b), block(b, b), nn.Identity() if b == last else nn.Conv1d(b, b, 3, 2, 1)])
            for a, b in pairwise((self.ACTION_SIZE, *widths))
        )
        self.middle = nn.ModuleList([block(last, last), block(last, last)])
        self.up = nn.ModuleList(
            nn.ModuleList([block(2 * a, b), block(b, b), nn.ConvTranspose1d(b, b, 4, 2, 1)])
            for a, b in pairwise(widths[::-1])
        )
        self.head = nn.Sequential(_make_convolution(first, first), nn.Conv1d(first, self.ACTION_SIZE, 1))

    def forward(self, actions, t, observation):
        angles = t.to(actions.device).expand(len(actions))[:, None] * self.frequencies
        condition = torch.cat([self.embed(torch.cat([angles.sin(), angles.cos()], 1)), observation], 1)
        x, skips = actions.mT, []
        for first, second, downsample in self.down:
            skips.append(second(first(x, condition), condition))
            x = downsample(skips[-1])
        for block in self.middle:
            x = block(x, condition)
        for first, second, upsample in self.up:
            x = upsample(second(first(torch.cat([x, skips.pop()], 1), condition), condition))
        return self.head(x).mT


class _ModulatedBlock(nn.Module):
    def __init__(self, inputs, outputs, condition):
        super().__init__()
        self.first, self.second = _make_convolution(inputs, outputs), _make_convolution(outputs, outputs)
        self.modulation = nn.Sequential(nn.Mish(), nn.Linear(condition, 2 * outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x, condition):
        scale, shift = self.modulation(condition)[..., None].chunk(2, 1)
        return self.second(scale * self.first(x) + shift) + self.skip(x)


def _make_convolution(inputs, outputs):
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())


def _build_sdxl(device, tiny, scheduler, size, guidance_scale):
    diffusers, (width, pooled) = import_library("diffusers"), (32, 32) if tiny else (2048, 1280)
    unet = _instantiate(
        diffusers.UNet2DConditionModel,
        device,
        sample_size=8 if tiny else size,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32,) * 3 if tiny else (320, 640, 1280),
        attention_head_dim=2 if tiny else (5, 10, 20),
        transformer_layers_per_block=1 if tiny else (1, 2, 10),
        cross_attention_dim=width,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=6 * 256 + pooled,
    )
    pipe = diffusers.StableDiffusionXLPipeline(
        _build_vae(device, tiny), *[None] * 4, unet, scheduler, add_watermarker=False
    )
    shapes = {"prompt_embeds": (1, 77, width), "pooled_prompt_embeds": (1, pooled)}
    prompts = {
        prefix + name: _draw_like_weights(unet, *shape)
        for name, shape in shapes.items()
        for prefix in ("", "negative_")
    }
    return _make_case(pipe, "unet", guidance_scale=guidance_scale, **prompts)


def _build_vae(device, tiny):
    return _instantiate(
        import_library("diffusers").AutoencoderKL,
        device,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32,) * 4 if tiny else (128, 256, 512, 512),
        layers_per_block=1 if tiny else 2,
        force_upcast=False,
    )


def _instantiate(cls, device, *arguments, half=True, **options):
    with device:
        model = cls(*arguments, **options).eval()
    return model.half() if half and device.type != "cpu" else model


def _draw_like_weights(model, *shape):
    weight = next(model.parameters())
    return torch.randn(shape, device=weight.device, dtype=weight.dtype)


def _make_case(pipe, denoiser, **options):
    pipe.set_progress_bar_config(disable=True)
    run = partial(pipe, output_type="np", **options)
    return pipe, denoiser, lambda steps: torch.as_tensor(run(num_inference_steps=steps).images)

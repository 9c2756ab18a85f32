"""Tiny, randomly initialised pipelines on their default schedulers, unpatched and patched."""

import inspect
from functools import cache

import pytest
import torch

import ddpm_fast as df
from tests.integrations.compare import get_fallback_reasons, randn
from tests.integrations.patching.test_pipelines import BLOCKS, make_stable_diffusion
from tests.integrations.tracing.cases import FLOW, assert_equivalent, diffusers

pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
SIZE = {"height": 16, "width": 16}
IMAGE = Image.fromarray((randn(16, 16, 3).sigmoid() * 255).byte().numpy())
MASK = Image.fromarray((torch.ones(16, 16).tril() * 255).byte().numpy())
TEXT = {"prompt_embeds": randn(1, 5, 8), "negative_prompt_embeds": randn(1, 5, 8, seed=1)}
POOLED = {"pooled_prompt_embeds": randn(1, 8, seed=2), "negative_pooled_prompt_embeds": randn(1, 8, seed=3)}


def make_vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**blocks, **BLOCKS, **options)


def make_sd():
    return make_stable_diffusion(diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS)).components, TEXT


def make_sdxl():
    config = {**make_sd()[0]["unet"].config, "_use_default_values": [], "addition_embed_type": "text_time"}
    unet = diffusers.UNet2DConditionModel.from_config(
        config, addition_time_embed_dim=2, projection_class_embeddings_input_dim=6 * 2 + 8
    )
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS)
    return {"unet": unet, "vae": make_vae(), "scheduler": scheduler, "add_watermarker": False}, TEXT | POOLED


TRANSFORMER = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}
TEXT_SIZES = {"joint_attention_dim": 8, "pooled_projection_dim": 8}


def make_sd3():
    transformer = diffusers.SD3Transformer2DModel(
        8, in_channels=16, out_channels=16, caption_projection_dim=8, pos_embed_max_size=8, **TRANSFORMER, **TEXT_SIZES
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    components = {
        "transformer": transformer,
        "vae": make_vae(latent_channels=16, shift_factor=0.06),
        "scheduler": scheduler,
    }
    return components, TEXT | POOLED


def make_flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_single_layers=1, axes_dims_rope=(2, 2, 4), **TRANSFORMER, **TEXT_SIZES
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    prompts = {"prompt_embeds": TEXT["prompt_embeds"], "pooled_prompt_embeds": POOLED["pooled_prompt_embeds"]}
    return {"transformer": transformer, "vae": make_vae(shift_factor=0.11), "scheduler": scheduler}, prompts


def make_wan():
    transformer = diffusers.WanTransformer3DModel(
        text_dim=8, freq_dim=8, ffn_dim=8, rope_max_seq_len=8, **{**TRANSFORMER, "attention_head_dim": 12}
    )
    autoencoder = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return {
        "transformer": transformer,
        "vae": autoencoder,
        "scheduler": diffusers.UniPCMultistepScheduler(**FLOW),
    }, TEXT


@cache
def build_components(family):
    torch.manual_seed(0)
    return family()


FROM_IMAGE = {"image": IMAGE, "strength": 0.7}
TASKS = {"": SIZE, "Img2Img": FROM_IMAGE | SIZE, "Inpaint": FROM_IMAGE | SIZE | {"mask_image": MASK}}
FAMILIES = {"StableDiffusion": make_sd, "StableDiffusionXL": make_sdxl, "StableDiffusion3": make_sd3, "Flux": make_flux}
PIPELINES = {
    **{f"{name}{task}": (family, options) for name, family in FAMILIES.items() for task, options in TASKS.items()},
    "Wan": (make_wan, SIZE | {"num_frames": 5}),
    "WanVideoToVideo": (make_wan, SIZE | {"video": [IMAGE] * 5, "strength": 0.7}),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_patched_pipeline_matches_the_original(name):
    family, options = PIPELINES[name]
    cls, (components, prompts) = getattr(diffusers, f"{name}Pipeline"), build_components(family)
    parameters = inspect.signature(cls).parameters
    missing_components = {key: None for key, parameter in parameters.items() if parameter.default is parameter.empty}
    scheduler = components["scheduler"].from_config(components["scheduler"].config)
    pipe = cls(**{**missing_components, **components, "scheduler": scheduler})
    pipe.set_progress_bar_config(disable=True)

    def generate():
        generator = torch.Generator().manual_seed(11)
        latents = pipe(num_inference_steps=5, generator=generator, output_type="latent", **prompts, **options)[0]
        return latents, generator.get_state()

    expected = generate()
    df.patch(pipe)
    for _ in range(2):  # traced, then replayed
        assert_equivalent(generate(), expected, tolerance=1e-4)
    report = df.report(pipe)
    assert report["scheduler.step"].fused >= 6 and not get_fallback_reasons(pipe)
    if "strength" in options:
        assert report.get("scheduler.add_noise", report.get("scheduler.scale_noise")).fused

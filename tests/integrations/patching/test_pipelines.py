"""Whole diffusers pipelines and a training run, unpatched and patched."""

import copy

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.patching.method_patch import is_patched
from tests.integrations.compare import assert_same_result, get_fallback_reasons, make_pair, randn

diffusers = pytest.importorskip("diffusers")

BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def make_small_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DModel(8, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, **BLOCKS)


def make_stable_diffusion(scheduler):
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **BLOCKS,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **BLOCKS
    )
    return diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)


def generate_images(pipe, **options):
    generator = torch.Generator().manual_seed(11)
    pipe.set_progress_bar_config(disable=True)
    images = pipe(generator=generator, output_type="np", **options).images
    return (images * 255).round(), generator.get_state()


def assert_same_images(pipe, steps, **options):
    expected, state = generate_images(pipe, num_inference_steps=steps, **options)
    actual, fused_state = generate_images(df.patch(pipe), num_inference_steps=steps, **options)
    assert np.abs(actual - expected).max() <= 1 and expected.std() > 5
    assert torch.equal(fused_state, state)
    assert df.report(pipe)["scheduler.step"].fused == steps and not get_fallback_reasons(pipe)


@pytest.mark.hub
def test_cifar_pipeline():
    assert_same_images(diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32"), 25)


def test_ddim_pipeline():
    assert_same_images(diffusers.DDIMPipeline(make_small_unet(), diffusers.DDPMScheduler()), 4, eta=0.5, batch_size=2)


@pytest.mark.parametrize("name", ["DDPMScheduler", "DDIMScheduler"])
def test_stable_diffusion_keeps_its_seed_and_eta(name):
    scheduler = getattr(diffusers, name)(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1)
    prompts = {"prompt_embeds": randn(1, 5, 8), "negative_prompt_embeds": randn(1, 5, 8, seed=1)}
    assert_same_images(make_stable_diffusion(scheduler), 4, eta=0.7, **prompts)


def test_a_pipeline_on_another_scheduler_keeps_it_and_its_images():
    pipe = diffusers.PNDMPipeline(make_small_unet(), diffusers.PNDMScheduler())
    expected = generate_images(pipe, num_inference_steps=4)[0]
    assert type(df.patch(pipe).scheduler) is diffusers.PNDMScheduler
    assert np.abs(generate_images(pipe, num_inference_steps=4)[0] - expected).max() <= 1
    calls = df.report(pipe)["scheduler.step"]
    assert calls.fused + sum(calls.fell_back.values()) == len(pipe.scheduler.timesteps)


def test_a_saved_pipeline_does_not_mention_the_patch(tmp_path):
    pipe = diffusers.DDPMPipeline(make_small_unet(), df.patch(diffusers.DDPMScheduler()))
    copy.deepcopy(pipe).to("cpu").save_pretrained(tmp_path)
    assert not any(b"ddpm_fast" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert not is_patched(diffusers.DDPMPipeline.from_pretrained(tmp_path).scheduler)


def test_a_training_run_has_the_same_losses_and_gradients():
    start, images = make_small_unet(), randn(4, 3, 8, 8).tanh()

    def train(scheduler):
        unet, history = copy.deepcopy(start), []
        optimizer = torch.optim.SGD(unet.parameters(), lr=0.01)
        for _ in range(5):
            noise, t = torch.randn_like(images), torch.randint(1000, (4,))
            output = unet(scheduler.add_noise(images, noise, t), t).sample
            loss = torch.nn.functional.mse_loss(output, scheduler.get_velocity(images, noise, t))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append((loss.detach(), torch.cat([p.grad.flatten() for p in unet.parameters()])))
        return history

    assert_same_result(make_pair(diffusers.DDPMScheduler(prediction_type="v_prediction")), train)

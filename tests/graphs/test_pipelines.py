"""diffusers' pipelines with their denoisers replayed, against copies that have only the scheduler patched."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ddpm_fast as df
from tests.graphs.support import Model, assert_equal, count_replays, get_fallback_reasons

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("transformers")

BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
DOWN = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 8, "attention_head_dim": 2}
STEPS = 5


def make_vae(**options):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **BLOCKS, **options
    )


def make_stable_diffusion(controlled=False):
    unet = diffusers.UNet2DConditionModel(4, up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **DOWN, **BLOCKS)
    scheduler = diffusers.DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1)
    if not controlled:
        return diffusers.StableDiffusionPipeline(make_vae(), None, None, unet, scheduler, None, None, None, False)
    controlnet = diffusers.ControlNetModel(conditioning_embedding_out_channels=(4, 8), **DOWN, **BLOCKS)
    for weight in controlnet.parameters():  # it starts at zero
        nn.init.normal_(weight, std=0.1)
    parts = make_vae(), None, None, unet, controlnet, scheduler, None, None, None, False
    return diffusers.StableDiffusionControlNetPipeline(*parts)


def make_sdxl():
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
    }
    unet = diffusers.UNet2DConditionModel(
        4, up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **added, **DOWN, **BLOCKS
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(make_vae(), *[None] * 4, unet, scheduler, add_watermarker=False)


def make_sd3():
    transformer = diffusers.SD3Transformer2DModel(4, 1, 4, 2, 4, 2, 8, 8, 8, 4, pos_embed_max_size=8)
    return diffusers.StableDiffusion3Pipeline(
        transformer, diffusers.FlowMatchEulerDiscreteScheduler(), make_vae(), *[None] * 6
    )


def make_wan():
    transformer = diffusers.WanTransformer3DModel((1, 2, 2), 2, 12, 16, 16, 8, 16, 16, 1, rope_max_seq_len=32)
    autoencoder = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1] * 4, num_res_blocks=1)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    return diffusers.WanPipeline(None, None, vae=autoencoder, scheduler=scheduler, transformer=transformer)


def make_flux():
    transformer = diffusers.FluxTransformer2DModel(1, 16, None, 1, 1, 8, 2, 8, 8, axes_dims_rope=(2, 2, 4))
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), make_vae(), *[None] * 4, transformer)


def make_ddpm():
    unet = diffusers.UNet2DModel(4, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, **BLOCKS)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def make_dit():
    transformer = diffusers.DiTTransformer2DModel(2, 4, 4, 8, num_layers=1, sample_size=4)
    return diffusers.DiTPipeline(transformer, make_vae(), diffusers.DDIMScheduler())


def make_embedding(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class PipelinePair:
    def __init__(self, gpu, make, **defaults):
        self.gpu, self.defaults, self.pipes = gpu, defaults, []
        for graph in (False, True):
            torch.manual_seed(0)
            pipe = make().to(gpu.device)
            pipe.set_progress_bar_config(disable=True)
            for part in pipe.components.values():
                if isinstance(part, nn.Module):
                    part.eval()
            self.pipes.append(df.patch(pipe, graph=graph))
        self.graphed_pipe = self.pipes[1]

    def change(self, function):
        for pipe in self.pipes:
            torch.manual_seed(1)
            function(pipe)

    def assert_same_result(self, **options):
        """Returns the result."""
        options = {"num_inference_steps": STEPS, "output_type": "latent", **self.defaults, **options}
        options = {key: x.to(self.gpu.device) if torch.is_tensor(x) else x for key, x in options.items()}
        results = [pipe(generator=torch.Generator().manual_seed(3), **options)[0] for pipe in self.pipes]
        assert_equal(*results)
        return torch.as_tensor(results[0])


PROMPTS = {"prompt_embeds": make_embedding(1, 3, 8), "negative_prompt_embeds": make_embedding(1, 3, 8, seed=1)}
POOLED = {
    **PROMPTS,
    "pooled_prompt_embeds": make_embedding(1, 8),
    "negative_pooled_prompt_embeds": make_embedding(1, 8, seed=1),
}
FLUX = {"prompt_embeds": make_embedding(1, 3, 8), "pooled_prompt_embeds": make_embedding(1, 8), "height": 8, "width": 8}


@pytest.fixture
def sd(gpu):
    pair = PipelinePair(gpu, make_stable_diffusion, **PROMPTS)
    pair.first = pair.assert_same_result()
    assert count_replays(pair.graphed_pipe) == STEPS - 3
    return pair


@pytest.mark.parametrize(
    ("make", "options", "denoisers"),
    [
        (make_ddpm, {"output_type": "np"}, ["unet"]),
        (make_dit, {"class_labels": [1], "output_type": "np"}, ["transformer"]),
        (make_sdxl, POOLED, ["unet"]),
        (make_sd3, POOLED, ["transformer"]),
        (make_flux, FLUX, ["transformer"]),
        (make_wan, {**PROMPTS, "height": 16, "width": 16, "num_frames": 5, "guidance_scale": 1.0}, ["transformer"]),
        (
            lambda: make_stable_diffusion(True),
            {**PROMPTS, "image": make_embedding(1, 3, 8, 8).sigmoid()},
            ["unet", "controlnet"],
        ),
    ],
    ids=["ddpm", "dit", "sdxl", "sd3", "flux", "wan", "controlnet"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pipelines(gpu, make, options, denoisers, mode):
    pair = PipelinePair(gpu, make, **options)
    with mode():
        pair.assert_same_result()
    lines = {path: calls.replayed for path, calls in df.report(pair.graphed_pipe).items() if path.endswith(".forward")}
    assert lines == {f"{name}.forward": STEPS - 3 for name in denoisers}, df.report(pair.graphed_pipe)


def test_another_prompt_scheduler_weights_or_callback_needs_no_recapture(gpu, sd):
    def modify_tensors(pipe, step, t, tensors):
        tensors["prompt_embeds"].mul_(0.9)
        return {"latents": tensors["latents"] * 0.9}

    results = [sd.first, sd.assert_same_result(prompt_embeds=make_embedding(1, 3, 8, seed=2))]
    results.append(
        sd.assert_same_result(
            callback_on_step_end=modify_tensors, callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"]
        )
    )
    sd.change(lambda pipe: setattr(pipe, "scheduler", diffusers.DDPMScheduler.from_config(pipe.scheduler.config)))
    results.append(sd.assert_same_result())
    sd.change(lambda pipe: pipe.unet.conv_in.weight.mul_(2))
    results.append(sd.assert_same_result())
    assert len({float(item.sum()) for item in results}) == len(results)
    assert gpu.captures == 1 and count_replays(sd.graphed_pipe) == 5 * STEPS - 3


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda pipe: None, {"height": 16, "width": 8}),
        (lambda pipe: None, {"num_images_per_prompt": 2}),
        (lambda pipe: pipe.unet.set_default_attn_processor(), {}),
        (lambda pipe: pipe.unet.fuse_qkv_projections(), {}),
        (lambda pipe: pipe.to(dtype=torch.bfloat16), {}),
    ],
    ids=["size", "batch", "processor", "fused projections", "dtype"],
)
def test_a_change_between_calls_causes_a_recapture(gpu, sd, change, options):
    sd.change(change)
    sd.assert_same_result(**options)
    assert gpu.captures == 2 and count_replays(sd.graphed_pipe) > STEPS - 3, df.report(sd.graphed_pipe)


@pytest.mark.slow
def test_loras_and_their_scales(gpu, sd):
    config = pytest.importorskip("peft").LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    results, embedded = [sd.first], [item.to(gpu.device) for item in PROMPTS.values()]
    sd.change(
        lambda pipe: setattr(pipe, "encode_prompt", lambda *_, **__: embedded)
    )  # there is no text encoder to scale
    for change, options in [
        (lambda pipe: pipe.unet.add_adapter(config, "style"), {}),
        (lambda pipe: None, {"cross_attention_kwargs": {"scale": 0.7}}),
        (lambda pipe: pipe.unet.set_adapters("style", 0.3), {}),
        (lambda pipe: pipe.unet.fuse_lora(lora_scale=2.0), {}),
    ]:
        df.free_graphs(sd.graphed_pipe)  # which also resets the backoff
        sd.assert_same_result()
        before = count_replays(sd.graphed_pipe)
        sd.change(change)
        results.append(sd.assert_same_result(**options))
        assert count_replays(sd.graphed_pipe) > before, df.report(sd.graphed_pipe)
    assert len({float(item.sum()) for item in results}) == len(results)


def test_a_callback_may_change_the_model(sd):
    def bypass(pipe, step, t, tensors):
        if step == 2:
            pipe.unet.conv_act = nn.Identity()
        return tensors

    assert not torch.equal(sd.assert_same_result(callback_on_step_end=bypass), sd.first)
    assert "UNet2DConditionModel.conv_act changed" in get_fallback_reasons(sd.graphed_pipe)


def test_a_processor_that_counts_steps(sd):
    class Fading(diffusers.models.attention_processor.AttnProcessor2_0):
        def __init__(self):
            self.progress = {"calls": 0}

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            self.progress["calls"] += 1
            return super().__call__(attn, hidden_states, encoder_hidden_states) / self.progress["calls"]

    sd.change(lambda pipe: pipe.unet.set_attn_processor(Fading()))
    sd.assert_same_result()
    assert count_replays(
        sd.graphed_pipe
    ) == STEPS - 3 and "progress.calls changes during the call" in get_fallback_reasons(sd.graphed_pipe)


def test_pyramid_attention_broadcast(gpu):
    def enable(pipe):
        config = diffusers.PyramidAttentionBroadcastConfig(
            spatial_attention_block_skip_range=2, current_timestep_callback=lambda: pipe.current_timestep
        )
        pipe.transformer.enable_cache(config)

    pair = PipelinePair(gpu, make_flux, **FLUX)
    first = pair.assert_same_result()
    pair.change(enable)
    assert not torch.equal(pair.assert_same_result(), first) and "pyramid_attention_broadcast" in get_fallback_reasons(
        pair.graphed_pipe
    )
    pair.change(lambda pipe: pipe.transformer.disable_cache())
    assert_equal(pair.assert_same_result(), first)
    assert count_replays(pair.graphed_pipe) > STEPS - 3


@pytest.mark.parametrize("patched", ["before", "after"])
@pytest.mark.parametrize("offload", ["cpu_offload", "cpu_offload_with_hook"])
def test_offloading(gpu, offload, patched):
    pair = PipelinePair(gpu, make_stable_diffusion, **PROMPTS)
    if patched == "after":
        df.unpatch(pair.graphed_pipe.unet)
    offload = getattr(pytest.importorskip("accelerate"), offload)
    pair.change(lambda pipe: [offload(part, gpu.device) for part in (pipe.vae, pipe.unet)])
    df.patch(pair.graphed_pipe, graph=True)
    pair.assert_same_result()
    assert not gpu.captures and "offloaded" in get_fallback_reasons(pair.graphed_pipe)


def test_copies_pickles_and_saved_pipelines(gpu, tmp_path):
    pair = PipelinePair(gpu, make_ddpm, output_type="np")
    first, original = pair.assert_same_result(), pair.graphed_pipe
    for duplicate in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
        pair.pipes[1] = duplicate
        assert_equal(pair.assert_same_result(), first)
        assert count_replays(duplicate) == count_replays(original) == STEPS - 3
    original.save_pretrained(tmp_path)
    assert not any(b"ddpm_fast" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert_equal(
        diffusers.DDPMPipeline.from_pretrained(tmp_path).unet.to(gpu.device).state_dict(), original.unet.state_dict()
    )


def test_the_denoiser_beside_a_policys_scheduler_is_found():
    policy = nn.Module()
    policy.encoder, policy.diffusion = Model(), nn.Module()
    policy.diffusion.unet, policy.diffusion.noise_scheduler = Model(), diffusers.DDPMScheduler()
    assert [path for path in df.report(df.patch(policy, graph=True)) if "forward" in path] == ["diffusion.unet.forward"]


def make_cascade_unet():
    sizes = {"block_out_channels": (8,), "num_attention_heads": (1,), "conditioning_dim": 8, "switch_level": None}
    layers = {"down_num_layers_per_block": (1,), "up_num_layers_per_block": (1,), "dropout": (0.0,)}
    repeats = {"down_blocks_repeat_mappers": (1,), "up_blocks_repeat_mappers": (1,)}
    block_types = (("SDCascadeResBlock", "SDCascadeTimestepBlock", "SDCascadeAttnBlock"),)
    return diffusers.StableCascadeUNet(block_types_per_layer=block_types, **sizes, **layers, **repeats)


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [
        ("StableCascadeCombinedPipeline", {"decoder", "prior_prior"}),
        ("StableCascadeDecoderPipeline", {"decoder"}),
        ("KandinskyCombinedPipeline", {"unet", "prior_prior"}),
        ("KandinskyV22CombinedPipeline", {"unet", "prior_prior"}),
    ],
)
def test_only_the_denoisers_of_a_combined_pipeline_are_patched(class_name, expected):
    def make_component(name):
        if name.endswith("scheduler"):
            return diffusers.DDPMScheduler()
        if name.endswith(("tokenizer", "processor", "extractor")):
            return None
        if name == "movq":
            return diffusers.VQModel(block_out_channels=(32,))
        return make_cascade_unet() if name == "decoder" else Model()

    cls = getattr(diffusers, class_name)
    names = inspect.signature(cls).parameters.keys() - {"latent_dim_scale"}
    pipe = df.patch(cls(**{name: make_component(name) for name in names}), graph=True)
    assert {path for path in df.report(pipe) if path.endswith(".forward")} == {f"{name}.forward" for name in expected}


def test_modular_pipelines_that_share_a_components_manager_are_patched_separately():
    manager = diffusers.ComponentsManager()
    first, second = (diffusers.StableDiffusionXLAutoBlocks().init_pipeline(components_manager=manager) for _ in "ab")
    for pipe, step_count in ((first, 10), (second, 20)):
        pipe.update_components(
            scheduler=diffusers.EulerDiscreteScheduler(step_count), unet=make_stable_diffusion().unet
        )
    first.unet._hf_hook = SimpleNamespace(other_hooks=[SimpleNamespace(model=second.unet)])  # as automatic offloading
    df.patch(first, graph=True)
    assert {path.partition(".")[0] for path in df.report(first)} == {"scheduler", "unet"}
    with pytest.raises(ValueError, match="is patched"):
        df.report([second.scheduler, second.unet])
    expected = df.report(df.patch(second, graph=True))
    df.unpatch(first)
    assert df.report(second) == expected
    assert df.report(df.patch(manager))


def test_without_a_denoiser_nothing_is_patched():
    scheduler = diffusers.DDPMScheduler()
    with pytest.raises(TypeError, match="no denoiser in this DDPMScheduler"):
        df.patch(scheduler, graph=True)
    with pytest.raises(ValueError, match="is patched"):
        df.report(scheduler)

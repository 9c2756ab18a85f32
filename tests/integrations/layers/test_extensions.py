"""LoRAs, hooks, processors, offloading, tiling and quantised layers give the library's result on a patched model."""

import copy

import pytest
import torch
from torch import nn

from ddpm_fast.integrations.layers import patch_layers, report_layers, unpatch_layers
from tests.integrations.layers.models import BUILDERS, assert_same_outputs, diffusers, make_model, run_model


def make_pair(name, device):
    """A model, a patched copy that has run once, and their arguments."""
    model, arguments = make_model(name, device)
    patched = copy.deepcopy(model)
    patch_layers(patched)
    run_model(patched, arguments)
    return model, patched, arguments


def add_lora(model):
    peft = pytest.importorskip("peft")
    names = [name for name, item in model.named_modules() if type(item) in (nn.Linear, nn.Conv2d)]
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=1, target_modules=names, init_lora_weights=False))
    model.eval()


def rescale_lora(model):
    diffusers.utils.set_weights_and_activate_adapters(model, ["default"], [0.5])


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize("name", ["sd15", "vae", "flux"])
def test_lora_is_loaded_rescaled_and_fused(name, is_patched_first, block_device):
    model, patched, arguments = make_pair(name, block_device)
    if not is_patched_first:
        unpatch_layers(patched)
    for change in (add_lora, rescale_lora, lambda m: m.fuse_lora()):
        change(model), change(patched)
        patch_layers(patched)
        assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))
    assert report_layers(patched).fell_back == {}


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("sdxl", "controlnet", "sd3")])
def test_hook_on_any_submodule_runs_once_and_sees_the_librarys_strides(name, block_device):
    model, patched, arguments = make_pair(name, block_device)
    paths = {(type(item), path.rpartition(".")[2]): path for path, item in model.named_modules()}
    for path in paths.values():
        results = []
        for item in (model, patched):
            strides = []

            def scale_output(module, inputs, output, strides=strides):
                strides.append(
                    output.is_contiguous() if isinstance(output, torch.Tensor) and output.ndim == 4 else None
                )
                return output * 0.5 if isinstance(output, torch.Tensor) else None

            with item.get_submodule(path).register_forward_hook(scale_output):
                results.append((run_model(item, arguments), strides))
        (expected, expected_strides), (actual, actual_strides) = results
        assert_same_outputs(actual, expected)
        assert len(actual_strides) == len(expected_strides), path
        assert all(a for a, e in zip(actual_strides, expected_strides, strict=True) if e), path


def test_controlnet_residuals_and_freeu(block_device):
    controlnet, arguments = make_model("controlnet", block_device)
    *down, middle = run_model(controlnet, arguments)
    model, patched, _ = make_pair("sd15", block_device)
    del arguments["controlnet_cond"]
    arguments.update(down_block_additional_residuals=down, mid_block_additional_residual=middle)
    for item in (model, patched):
        item.enable_freeu(0.9, 0.2, 1.2, 1.4)
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))


def test_ip_adapter_processor_runs_inside_fused_blocks(block_device):
    model, patched, arguments = make_pair("sdxl", block_device)
    processor_class = diffusers.models.attention_processor.IPAdapterAttnProcessor2_0
    for item in (model, patched):
        torch.manual_seed(1)
        for path, attention in list(item.named_modules()):
            if path.endswith("attn2"):
                attention.set_processor(processor_class(attention.inner_dim, 8, num_tokens=(2,)).to(block_device))
    arguments["encoder_hidden_states"] = arguments["encoder_hidden_states"], [torch.randn(1, 2, 8, device=block_device)]
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))
    assert list(report_layers(patched).fell_back) == ["Attention: IPAdapterAttnProcessor2_0 has no fused form"]


def test_flux_ip_adapter_output_is_added(block_device):
    model, patched, arguments = make_pair("flux", block_device)
    processor_class = diffusers.models.transformers.transformer_flux.FluxIPAdapterAttnProcessor
    for item in (model, patched):
        torch.manual_seed(1)
        item.transformer_blocks[0].attn.set_processor(processor_class(16, 8, num_tokens=(2,)).to(block_device))
    arguments["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 2, 8, device=block_device)]}
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))
    assert list(report_layers(patched).fell_back) == ["FluxAttention: FluxIPAdapterAttnProcessor has no fused form"]


@pytest.mark.parametrize("name", ["sd15", "vae", "flux"])
def test_no_kernel_overwrites_a_tensor_that_a_hook_has_seen(name, block_device):
    model, patched, arguments = make_pair(name, block_device)
    outputs = {model: [], patched: []}
    for item, saved in outputs.items():
        for module in item.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.register_forward_hook(lambda _, x, y, saved=saved: saved.extend((t, t.clone()) for t in (*x, y)))
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))
    assert len(outputs[patched]) == len(outputs[model])
    assert all(torch.equal(*pair) for pair in outputs[patched])


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.parametrize("kind", ["sequential", "block_level", "leaf_level", "disk", "casting"])
def test_offloading(kind, is_patched_first, block_device, tmp_path):
    model, patched, arguments = make_pair("sd15", block_device)
    if not is_patched_first:
        unpatch_layers(patched)
    for item in (model, patched):
        if kind == "sequential":
            pytest.importorskip("accelerate").cpu_offload(item, block_device)
        elif kind == "casting":
            item.enable_layerwise_casting(torch.bfloat16, torch.float32)
        elif kind == "disk":
            directory = str(tmp_path / str(id(item)))
            item.enable_group_offload(block_device, num_blocks_per_group=1, offload_to_disk_path=directory)
        else:
            item.enable_group_offload(block_device, offload_type=kind, num_blocks_per_group=1)
    expected = run_model(model, arguments)
    for change in (patch_layers, unpatch_layers):
        change(patched)
        assert_same_outputs(run_model(patched, arguments), expected)


@torch.no_grad()
def test_vae_tiling(block_device):
    model, patched, _ = make_pair("vae", block_device)
    latents = torch.randn(2, 4, 7, 5, device=block_device)
    for item in (model, patched):
        item.enable_tiling(), item.enable_slicing()
    assert_same_outputs(patched.decode(latents).sample, model.decode(latents).sample)


class QuantizedLinear(nn.Linear):
    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, device=linear.weight.device)
        self.weight = nn.Parameter((linear.weight * 64).round().to(torch.int8), requires_grad=False)
        self.bias = linear.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) / 64, self.bias)


@pytest.mark.parametrize("name", ["sdxl", "sd35", "flux", "wan", "qwen_image"])
def test_quantized_linear_layers(name, block_device):
    model, patched, arguments = make_pair(name, block_device)
    for item in (model, patched):
        for path, linear in list(item.named_modules()):
            if type(linear) is nn.Linear and "blocks" in path:
                item.set_submodule(path, QuantizedLinear(linear))
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))
    assert report_layers(patched).fell_back == {}


def test_circular_padding(block_device):
    model, patched, arguments = make_pair("vae", block_device)
    for item in (*model.modules(), *patched.modules()):
        if isinstance(item, nn.Conv2d):
            item.padding_mode = "circular"
    assert_same_outputs(run_model(patched, arguments), run_model(model, arguments))

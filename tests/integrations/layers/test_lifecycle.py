"""Fallbacks, copies, saved files and `unpatch`."""

import copy
import dataclasses
import pickle
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

import ddpm_fast as df
from ddpm_fast.integrations.layers import marker, patch_layers, report_layers, unpatch_layers
from ddpm_fast.integrations.layers.registry import FUSIONS
from ddpm_fast.integrations.layers.validation import Validation
from ddpm_fast.integrations.patching.guard import is_defined_in
from tests.integrations.layers.models import assert_same_outputs, make_model, run_model

ResnetBlock2D = resolve_name("diffusers.models.resnet:ResnetBlock2D")
RESNET = FUSIONS["diffusers.models.resnet:ResnetBlock2D", None]


def make_patched_unet(device):
    model, arguments = make_model("unet", device)
    expected = run_model(model, arguments)
    patch_layers(model)
    return model, arguments, expected


def get_reasons(model):
    return {reason.partition(": ")[2] for reason in report_layers(model).fell_back}


def test_cpu_runs_the_librarys_code():
    model, arguments, expected = make_patched_unet("cpu")
    assert torch.equal(run_model(model, arguments)[0], expected[0])
    assert report_layers(model).fused == 0
    assert all("cpu" in reason.lower() for reason in get_reasons(model))


def test_patch_does_not_draw_random_numbers():
    state = torch.get_rng_state()
    assert Validation(RESNET, ResnetBlock2D).fallback_reason is None
    assert torch.equal(torch.get_rng_state(), state)


def test_gradients_after_a_fused_call_are_the_librarys(block_device):
    model, arguments, _ = make_patched_unet(block_device)
    original = copy.deepcopy(model)
    unpatch_layers(original)
    run_model(model, arguments)
    for item in (model, original):
        item(**arguments).sample.sum().backward()
    assert_same_outputs([p.grad for p in model.parameters()], [p.grad for p in original.parameters()])
    assert get_reasons(model) == {"gradients are enabled: use torch.no_grad()"}


@pytest.mark.parametrize("name", ["unet", "sd15", "vae"])
def test_activations_are_channels_last(name, block_device, monkeypatch):
    model, arguments = make_model(name, block_device)
    patch_layers(model)
    convolve, formats = nn.functional.conv2d, []

    def record_format(x, weight, *options):
        if weight.shape[-1] > 1:  # the VAE's 1x1 convolutions are outside its encoder and decoder
            formats.append(x.is_contiguous(memory_format=torch.channels_last))
        return convolve(x, weight, *options)

    monkeypatch.setattr(nn.functional, "conv2d", record_format)
    run_model(model, arguments)
    assert set(formats) == {True}


@pytest.mark.parametrize("name", ["sd15", "vae"])
def test_weights_are_untouched_and_updates_are_seen(name, block_device):
    model, arguments = make_model(name, block_device)
    views = [(x.data_ptr(), x.stride(), x._version) for x in model.parameters()]
    patch_layers(model)
    run_model(model, arguments)
    assert [(x.data_ptr(), x.stride(), x._version) for x in model.parameters()] == views
    for parameter in model.parameters():
        parameter.data.view(-1).mul_(0.9)  # `data` bypasses the version counter
    actual = run_model(model, arguments)
    unpatch_layers(model)
    assert_same_outputs(actual, run_model(model, arguments))


@pytest.mark.parametrize("name", ["unet", "controlnet", "vae"])
def test_channels_last_model_keeps_its_output_strides(name, block_device):
    model, arguments = make_model(name, block_device)
    expected = run_model(model.to(memory_format=torch.channels_last), arguments)
    patch_layers(model)
    assert_same_outputs(run_model(model, arguments), expected)


def test_torch_classes_are_unmodified(block_device):
    classes = (nn.Module, nn.Conv2d, nn.GroupNorm, nn.Linear)
    before = [dict(vars(cls)) for cls in classes]  # `graph=True` on a bare layer, in another test, adds overrides
    make_patched_unet(block_device)
    assert [dict(vars(cls)) for cls in classes] == before
    assert all(is_defined_in(cls.forward, "torch") for cls in (nn.Conv2d, nn.GroupNorm))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_dict_is_contiguous_and_aliases_the_weights(mode, block_device, tmp_path):
    model, arguments, expected = make_patched_unet(block_device)
    with mode():
        model(**arguments)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(block_device)
    state = model.state_dict()
    torch.testing.assert_close(state, loaded.state_dict(), rtol=0, atol=0, check_stride=True)
    assert_same_outputs(run_model(model, arguments), expected)
    assert [x.data_ptr() for x in state.values()] == [x.data_ptr() for x in model.parameters()]
    assert not any(x.is_inference() for x in model.parameters())


def test_unpatch_restores_the_model(block_device):
    def describe_model():
        attributes = [(type(m), sorted(vars(m)), len(m._state_dict_pre_hooks)) for m in model.modules()]
        return attributes, [(id(x), x.stride()) for x in model.parameters()]

    model, arguments = make_model("sd15", block_device)
    expected, description = run_model(model, arguments), describe_model()
    patch_layers(model), patch_layers(model)
    run_model(model, arguments)
    unpatch_layers(model)
    assert describe_model() == description
    assert report_layers(model) is None
    assert torch.equal(run_model(model, arguments)[0], expected[0])


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_patched_and_independent(make_copy, block_device):
    model, arguments, expected = make_patched_unet(block_device)
    run_model(model, arguments)
    duplicate = make_copy(model)
    assert report_layers(duplicate).fused == 0
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_outputs(run_model(duplicate, arguments), expected)
    assert report_layers(duplicate) == report_layers(model)
    assert all(x.is_contiguous() for x in duplicate.state_dict().values())


@pytest.mark.parametrize("make_copy", [copy.copy, lambda module: module._replicate_for_data_parallel()])
@torch.no_grad()
def test_shallow_copy_uses_its_own_attributes(make_copy, block_device):
    model, _, _ = make_patched_unet(block_device)
    block = model.mid_block.resnets[0]
    duplicate = make_copy(block)
    duplicate.output_scale_factor = 2
    inputs = torch.randn(1, 16, 2, 2, device=block_device), torch.randn(1, 32, device=block_device)
    torch.testing.assert_close(duplicate(*inputs), block(*inputs) / 2)
    assert report_layers(model).fell_back == {}


def test_pickle_wraps_the_class_when_loaded(block_device, monkeypatch):
    model, arguments, expected = make_patched_unet(block_device)
    data = pickle.dumps(model)
    monkeypatch.setattr(ResnetBlock2D, "forward", marker.get_library_function(ResnetBlock2D.forward))
    loaded = pickle.loads(data)
    assert_same_outputs(run_model(loaded, arguments), expected)
    assert report_layers(loaded.mid_block.resnets[0]).fused == 1


@pytest.mark.parametrize("options", [("graph", "layers"), ("layers", "graph")], ids="-".join)
@torch.no_grad()
def test_graph_wraps_the_fused_forward_in_either_order(options, block_device, monkeypatch):
    decoder = make_model("vae", block_device)[0].decoder
    monkeypatch.setattr(type(decoder), "forward", marker.get_library_function(type(decoder).forward))
    for option in options:
        df.patch(decoder, **{option: True})
    decoder(torch.randn(1, 4, 2, 2, device=block_device))
    report = df.report(decoder)
    assert report["forward"].replayed + sum(report["forward"].fell_back.values()) == 1
    assert report["layers"].fused >= 2 and report["layers"].fell_back == {}


def test_model_offloaded_before_the_first_patch_is_fused(block_device, monkeypatch):
    model, arguments = make_model("unet", block_device)
    expected = run_model(model, arguments)
    monkeypatch.setattr(type(model), "forward", marker.get_library_function(type(model).forward))
    pytest.importorskip("accelerate").cpu_offload_with_hook(model, block_device)
    patch_layers(model)
    assert_same_outputs(run_model(model, arguments), expected)
    assert report_layers(model).fell_back == {}


@pytest.mark.parametrize("cls", [ResnetBlock2D, nn.GroupNorm, nn.Conv2d])
def test_replaced_library_code_runs(cls, block_device, monkeypatch):
    model, arguments, _ = make_patched_unet(block_device)
    run_model(model, arguments)
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args: forward(*args) * 0.5)
    actual = run_model(model, arguments)
    assert f"{cls.__name__}.forward differs from the library's" in get_reasons(model)
    unpatch_layers(model)
    assert_same_outputs(actual, run_model(model, arguments))


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ("forward(self, input_tensor, temb) * 1.01", "differs from this release of diffusers in the self-test"),
        ("forward(self, input_tensor, temb) * self.pre_norm", "reads pre_norm in this release of diffusers"),
        ("1 / 0", "the self-test raised ZeroDivisionError"),
    ],
)
def test_changed_release_fails_validation(result, reason, monkeypatch):
    cls = ResnetBlock2D
    namespace = {"__name__": cls.__module__, "forward": cls.forward}
    monkeypatch.setattr(cls, "forward", eval(f"lambda self, input_tensor, temb, *args, **kwargs: {result}", namespace))
    assert reason in Validation(RESNET, cls).fallback_reason


def test_changed_inner_block_fails_the_decoders_validation(monkeypatch):
    namespace = {"__name__": ResnetBlock2D.__module__, "forward": ResnetBlock2D.forward}
    forward = eval("lambda self, input_tensor, temb: forward(self, input_tensor, temb) * self.pre_norm", namespace)
    monkeypatch.setattr(ResnetBlock2D, "forward", forward)
    fusion = FUSIONS["diffusers.models.autoencoders.vae:Decoder", None]
    assert "ResnetBlock2D.forward reads pre_norm" in Validation(fusion, resolve_name(fusion.class_name)).fallback_reason


def test_changed_signature_fails_validation():
    fusion = dataclasses.replace(RESNET, forward=lambda block, input_tensor: None)
    assert "takes other arguments" in Validation(fusion, ResnetBlock2D).fallback_reason


@torch.no_grad()
def test_block_in_another_model_keeps_the_memory_format(block_device):
    block = ResnetBlock2D(in_channels=8, out_channels=16, temb_channels=None, groups=2)
    block, x = block.eval().to(block_device), torch.randn(2, 8, 3, 5, device=block_device)
    expected = block(x, None)
    patch_layers(block)
    assert_same_outputs(block(x, None), expected)
    assert report_layers(block).fused == 1


@pytest.mark.compiles
def test_compile_traces_the_whole_model(block_device):
    model, arguments, expected = make_patched_unet(block_device)
    run_model(model, arguments)
    assert_same_outputs(run_model(torch.compile(model, backend="eager", fullgraph=True), arguments), expected)


@pytest.mark.compiles
def test_export(block_device):
    model, arguments, expected = make_patched_unet(block_device)
    exported = torch.export.export(model, (), {**arguments, "return_dict": False}).module()
    assert_same_outputs(run_model(exported, arguments), expected)


@pytest.mark.compiles
@torch.no_grad()
def test_regional_compilation_shares_one_graph(block_device):
    model, _ = make_model("flux", block_device)
    patch_layers(model)
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    inputs = torch.randn(2, 5, 16), torch.randn(2, 3, 16), torch.randn(2, 16)
    for block in model.single_transformer_blocks:
        block.compile(backend=record_graph, fullgraph=True)
        block(*(x.to(block_device) for x in inputs))
    assert len(graphs) == 1

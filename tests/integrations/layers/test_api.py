"""`patch(obj, layers=True)` on pipelines, with graphs, and on trained weights."""

import pytest
import torch

import ddpm_fast as df
from tests.graphs.fake_cuda import gpu  # noqa: F401
from tests.integrations.layers.models import assert_same_outputs, diffusers, make_model, run_model


def generate_images(pipe, step_count):
    pipe.set_progress_bar_config(disable=True)
    return pipe(num_inference_steps=step_count, generator=torch.Generator().manual_seed(0), output_type="np").images


def make_pipeline(device):
    unet, _ = make_model("unet", device)
    unet.register_to_config(sample_size=4)
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())


def test_pipeline_is_patched_reported_and_unpatched(block_device):
    pipe = make_pipeline(block_device)
    expected = generate_images(pipe, 2)
    df.patch(pipe, layers=True)
    torch.testing.assert_close(generate_images(pipe, 2), expected, rtol=0, atol=1e-3)
    calls = df.report(pipe)["unet.layers"]
    assert calls.fused > 0
    assert calls.fell_back == {}
    df.unpatch(pipe)
    assert not any("forward" in vars(module) for module in pipe.unet.modules())


def test_model_without_fusable_layers_is_refused():
    with pytest.raises(TypeError, match="Linear"):
        df.patch(torch.nn.Linear(2, 2), layers=True)


def test_benchmark_tries_layers_and_restores_the_patch(block_device):
    pipe = df.patch(make_pipeline(block_device), layers=True)
    generate_images(pipe, 1)
    calls = df.report(pipe)["unet.layers"]
    comparison = df.benchmark(pipe, lambda: generate_images(pipe, 1), rounds=1)
    assert comparison.timings["layers"].difference < 1e-3
    assert comparison.report["unet.layers"].fused > 0
    assert df.report(pipe)["unet.layers"] == calls


@pytest.mark.parametrize("name", ["sd15", "flux"])
def test_layers_are_replayed_in_a_graph(name, gpu, block_device):  # noqa: F811
    model, arguments = make_model(name, gpu.device)
    expected = run_model(model, arguments)
    df.patch(model, layers=True, graph=True)
    for _ in range(7):
        assert_same_outputs(run_model(model, arguments), expected)
    report = df.report(model)
    assert report["forward"].replayed > 0, report
    assert report["layers"].fused > 0
    assert report["layers"].fell_back == {}


@pytest.mark.hub
def test_trained_unet_matches_the_unpatched_one(block_device):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to(block_device)
    expected = generate_images(pipe, 5)
    df.patch(pipe, layers=True)
    torch.testing.assert_close(generate_images(pipe, 5), expected, rtol=0, atol=1 / 255)
    assert df.report(pipe)["unet.layers"].fell_back == {}

"""`ddpm_fast.sample`, end to end, against the unpatched diffusers loop, with an eager and a compiled model."""

import pytest
import torch

import ddpm_fast as df
from benchmarks import libraries
from benchmarks.suite import DEVICE, format_shape
from ddpm_fast.graphs.cache import get_cache


def make_policy():
    return libraries.Policy(16 * 7), libraries.make_policy_scheduler(), 100, (1, 16, 7)


def make_policy_unipc():
    scheduler = libraries.import_library("diffusers").UniPCMultistepScheduler(100, prediction_type="sample")
    return libraries.Policy(16 * 7), scheduler, 20, (1, 16, 7)


def make_cifar_unet():
    """The layout of google/ddpm-cifar10-32. Weights don't change the time, so it needs no download."""
    diffusers = libraries.import_library("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )
    return unet, diffusers.DDPMScheduler(), 50 if DEVICE.type == "cuda" else 10, (1, 3, 32, 32)


@pytest.mark.benchmark(max_time=1, min_rounds=7)
@pytest.mark.parametrize("implementation", ["stock", "ddpm_fast", "ddpm_fast[graph]", "torch.compile"])
@pytest.mark.parametrize("case", [make_policy, make_policy_unipc, make_cifar_unet])
@torch.no_grad()
def test_loop(benchmark, request, case, implementation):
    if implementation == "torch.compile" and request.config.getoption("no_compile"):
        pytest.skip("--no-compile")
    graph = implementation == "ddpm_fast[graph]"
    if graph and DEVICE.type != "cuda":
        pytest.skip("a graph needs a GPU")
    torch.manual_seed(0)
    model, scheduler, steps, shape = case()
    if DEVICE.type == "cpu" and request.config.getoption("suite") == "quick":
        steps = max(2, steps // 10)
    model, like = model.to(DEVICE).eval(), torch.empty(shape, device=DEVICE)
    timed_model = torch.compile(model, mode="reduce-overhead") if implementation == "torch.compile" else model

    def run(steps=steps):
        if not implementation.startswith("ddpm_fast"):
            return libraries.run_scheduler_loop(timed_model, scheduler, steps, like).cpu()
        scheduler.set_timesteps(steps)
        return df.sample(model, scheduler, shape, graph=graph).cpu()

    # Over a short chain, since an untrained model amplifies one rounding error without bound.
    torch.manual_seed(0)
    expected = libraries.run_scheduler_loop(model, scheduler, 2, like).cpu()
    torch.manual_seed(0)
    torch.testing.assert_close(run(2), expected, rtol=0, atol=0.01)
    run()
    benchmark.group = f"{case.__name__.removeprefix('make_')} {format_shape(shape)}, {steps} steps"
    benchmark.extra_info.update(section="loop", contender=implementation)
    benchmark(run)
    if graph:
        assert get_cache(model).calls.replayed > steps, df.report(model)

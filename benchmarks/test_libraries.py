"""Unpatched and patched libraries, through their own calls, on the GPU if there is one."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ddpm_fast
from benchmarks import libraries
from benchmarks.suite import DEVICE, format_shape

SHAPES = [(1, 16, 7), (1, 4, 64, 64), (128, 3, 32, 32)]

parametrize_implementations = pytest.mark.parametrize("implementation", ["stock", "ddpm_fast"])


def time_implementation(benchmark, name, case, shape, implementation, tolerance):
    """Time one implementation, after checking that the patched object gives the unpatched result with no fallback."""

    def call_with_seed():
        torch.manual_seed(0)
        return tree_leaves(call(obj))

    def run_call():
        call(obj)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    torch.manual_seed(0)
    obj, call = case(torch.randn(shape, device=DEVICE))
    with torch.no_grad():
        expected = call_with_seed()
        if implementation == "ddpm_fast":
            ddpm_fast.patch(obj)
            torch.testing.assert_close(call_with_seed(), expected, rtol=tolerance, atol=tolerance)
            assert not any(calls.fell_back for calls in ddpm_fast.report(obj).values())
        benchmark.group = f"{name} {format_shape(shape)}"
        benchmark.extra_info.update(section="hosts", contender=implementation)
        benchmark(run_call)


@pytest.mark.benchmark(max_time=0.25, min_rounds=10)
@parametrize_implementations
@pytest.mark.parametrize("shape", SHAPES, ids=format_shape)
@pytest.mark.parametrize("name", libraries.CALLS)
def test_call(benchmark, name, shape, implementation):
    time_implementation(benchmark, name, libraries.CALLS[name], shape, implementation, 1e-4)


@parametrize_implementations
def test_policy_loop(benchmark, implementation):
    time_implementation(
        benchmark, "diffusers.policy_loop", libraries.prepare_policy_loop, (1, 16, 7), implementation, 1e-3
    )


@pytest.mark.benchmark(max_time=0.25, min_rounds=10)
@parametrize_implementations
@pytest.mark.parametrize("tokens", [16, 1024])
def test_mar_p_sample(benchmark, tokens, implementation):
    time_implementation(benchmark, "mar.p_sample", libraries.prepare_mar_p_sample, (tokens, 16), implementation, 1e-4)


@pytest.mark.benchmark(min_rounds=3)
@parametrize_implementations
def test_mar_head(benchmark, implementation):
    time_implementation(benchmark, "mar.head", libraries.prepare_mar_head, (4, 16), implementation, 1e-3)


@pytest.mark.benchmark(min_rounds=3)
@parametrize_implementations
@pytest.mark.parametrize("width", [64, pytest.param(512, marks=pytest.mark.slow)])  # 512 is LeRobot's default
def test_lerobot_policy(benchmark, width, implementation):
    case = libraries.make_lerobot_case((width, 2 * width, 4 * width))
    time_implementation(benchmark, f"lerobot.policy_{width}", case, (1, 16, 7), implementation, 1e-3)


@pytest.mark.hub
@parametrize_implementations
def test_cifar_loop(benchmark, implementation):
    time_implementation(
        benchmark, "diffusers.cifar_loop", libraries.prepare_cifar_loop, (1, 3, 32, 32), implementation, 1 / 255
    )

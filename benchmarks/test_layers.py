"""Each layer kernel beside eager torch, torch.compile, and a copy of the same number of bytes."""

from functools import lru_cache

import pytest
import torch

from benchmarks.suite import DEVICE, SECONDS
from ddpm_fast.bench import measure
from ddpm_fast.bench.cases import COMPILED, FUSED
from ddpm_fast.bench.layers import LAYER_CASES

DTYPE = torch.bfloat16
MIN_CALL_COUNT = 32  # per synchronization
pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="the layer kernels need a GPU")


def pytest_generate_tests(metafunc):
    implementations = [FUSED, "eager", "copy", *[COMPILED] * (not metafunc.config.getoption("no_compile"))]
    timing = pytest.mark.benchmark(max_time=SECONDS[metafunc.config.getoption("suite")], min_rounds=5)
    runs = [pytest.param(name, item, marks=timing) for name in LAYER_CASES for item in implementations]
    metafunc.parametrize(("name", "implementation"), runs)


@lru_cache(maxsize=1)
def make_input_sets(name):
    """Together they overflow the L2 cache."""
    torch.manual_seed(0)
    case, cache_size = LAYER_CASES[name], torch.cuda.get_device_properties(DEVICE).L2_cache_size
    copy_count = min(64, 1 + 3 * cache_size // case.count_bytes(DTYPE))
    return [case.make_inputs(DTYPE, DEVICE) for _ in range(copy_count)] * -(-MIN_CALL_COUNT // copy_count)


def test_layer(benchmark, name, implementation):
    case, input_sets = LAYER_CASES[name], make_input_sets(name)
    byte_count = case.count_bytes(DTYPE)
    if implementation == "copy":
        workload = measure.make_copy_workload(byte_count, DEVICE)
    else:
        torch.compiler.reset()
        functions = {FUSED: case.fused, "eager": case.eager, COMPILED: torch.compile(case.eager, dynamic=False)}
        workload = measure.Workload(functions[implementation], input_sets)
    if implementation == FUSED:
        inputs, results = [x.float() for x in input_sets[0]], case.fused(*input_sets[0])
        expected = case.eager(*inputs)
        if name.startswith("residual_group_norm"):  # it normalizes the rounded sum
            _, y, weight, bias, y_bias = inputs
            expected = expected[0], case.eager(results[0].float(), 0 * y, weight, bias, 0 * y_bias)[1]
        torch.testing.assert_close(results, expected, check_dtype=False, rtol=torch.finfo(DTYPE).eps, atol=1e-3)
    workload()
    benchmark.group = f"layers.{name} {'x'.join(map(str, case.input_shapes[0]))} bfloat16"
    benchmark(workload)
    benchmark.extra_info.update(section="layers", contender=implementation, calls=workload.calls, bytes=byte_count)
    benchmark.extra_info.update(
        kernel_seconds=workload.measure_kernel_seconds(), peak_bytes=workload.measure_peak_bytes()
    )

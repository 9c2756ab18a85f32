"""Each op against its baselines, the other backends, and memory bandwidth."""

from functools import lru_cache

import pytest
import torch

import ddpm_fast as df
from benchmarks.suite import CIFAR, DEVICE, SECONDS, SUITES
from ddpm_fast import backends
from ddpm_fast.bench import measure
from ddpm_fast.bench.accuracy import check_accuracy
from ddpm_fast.bench.cases import COMPILED, FUSED, build_cases

get_cases = lru_cache(maxsize=1)(build_cases)


def pytest_generate_tests(metafunc):
    runs, suite = [], metafunc.config.getoption("suite")
    timing = pytest.mark.benchmark(max_time=SECONDS[suite], min_rounds=5)
    for section, op, setup, threads, compiled in SUITES[suite]:
        if section not in (metafunc.config.getoption("section") or [section]):
            continue
        other_backends = ["triton"] if DEVICE.type == "cuda" else ["torch"] * (setup.shape == CIFAR and not threads)
        implementations = [
            FUSED,
            *(f"{FUSED}[{name}]" for name in other_backends),
            *get_cases(setup)[op].list_baselines(),
        ]
        implementations += ["add", "copy"] * (section == "core")
        if not compiled or metafunc.config.getoption("no_compile"):
            implementations.remove(COMPILED)
        group = f"{op} {setup}{' one thread' * (threads == 1)}"
        runs += [
            pytest.param(section, group, op, setup, threads, item, id=f"{group}-{item}", marks=timing)
            for item in implementations
        ]
    metafunc.parametrize(("section", "group", "op", "setup", "threads", "implementation"), runs)


@lru_cache(maxsize=1)
def make_inputs(op, setup):
    torch.manual_seed(0)
    return measure.make_input_sets(get_cases(setup)[op], setup)


@pytest.fixture(autouse=True)
def _restore_threads_and_backend():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)
    df.set_backend(None)


def test_op(benchmark, section, group, op, setup, threads, implementation):
    torch.set_num_threads(threads or torch.get_num_threads())
    case, inputs = get_cases(setup)[op], make_inputs(op, setup)
    size = case.count_bytes_moved(inputs[0])
    name, _, backend = implementation.rstrip("]").partition("[")
    if backend and (error_message := backends.get_unsupported_reason(backend, setup.device)):
        pytest.skip(error_message)
    if implementation == "add":
        workload = measure.make_add_workload(size, setup)
    elif implementation == "copy":
        workload = measure.make_copy_workload(size, setup.device)
    else:
        workload = measure.Workload(case.get_implementation(name), inputs)
        df.set_backend(backend or None)
        check_accuracy(case, name, workload.function, inputs[0])
    workload()
    benchmark.group = group
    benchmark(workload)
    benchmark.extra_info.update(section=section, contender=implementation, calls=workload.calls, bytes=size)
    benchmark.extra_info.update(
        page_faults=workload.count_page_faults(2), kernel_seconds=workload.measure_kernel_seconds()
    )
    if setup.device.type == "cuda" or (setup.shape == CIFAR and not threads):  # on a CPU it takes the profiler
        benchmark.extra_info.update(peak_bytes=workload.measure_peak_bytes())

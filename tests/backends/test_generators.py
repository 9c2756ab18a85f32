"""A shared generator under contention, after a fork and in a signal handler, and the layout that allows it."""

import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pybind11
import pytest
import torch

import ddpm_fast as df
from ddpm_fast import _native
from tests import toolchain
from tests.backends.philox import PhiloxGenerator
from tests.support import LINEAR


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=True).stdout


def run_contended(device, calls, sizes, draw_other):
    """Our op in this thread against `draw_other` in a second, on one generator.

    Every draw here takes a multiple of 16 values, so together they must partition one stream, with no repeats.
    """
    generator, done, expected = torch.Generator(device).manual_seed(1), threading.Event(), []

    def draw_concurrently():
        while not done.is_set():
            expected.append(draw_other(sizes[1], generator)[:2].clone())

    interval, thread = sys.getswitchinterval(), threading.Thread(target=draw_concurrently)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        actual = [draw_fused_noise(sizes[0], generator)[:2].tolist() for _ in range(calls)]
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(expected) > calls / 1000
    sequential, buffers = torch.Generator(device).manual_seed(1), [torch.empty(size, device=device) for size in sizes]
    queues = [iter(actual), iter(torch.stack(expected).tolist())]
    heads = [next(queue) for queue in queues]
    while heads != [None, None]:
        state = sequential.get_state()
        for i, head in enumerate(heads):
            a, b = buffers[i].normal_(generator=sequential.set_state(state))[:2].tolist()
            if head is not None and abs(head[0] - a) + abs(head[1] - b) < 2e-5:
                heads[i] = next(queues[i], None)
                break
        else:
            pytest.fail(f"neither thread's next draw, {heads}, comes next in the stream")
    assert torch.equal(sequential.get_state(), generator.get_state())


def draw_fused_noise(size, generator):
    return df.training_pair(LINEAR, torch.zeros(size, device=generator.device), 5, generator=generator)[1]


def draw_torch_noise(size, generator):
    return torch.randn(size, device=generator.device, generator=generator)


@pytest.mark.parametrize("draw_other", [draw_torch_noise, draw_fused_noise])
@pytest.mark.parametrize(("calls", "sizes"), [(3000, (4096, 512)), (200, (80_000, 16))])
def test_concurrent_draws_partition_generator_stream(any_device, calls, sizes, draw_other):
    run_contended(any_device, calls, sizes, draw_other)


@pytest.mark.slow
def test_a_million_contended_calls():
    run_contended("cpu", 1_000_000, (64, 32), draw_torch_noise)


@pytest.mark.slow
@pytest.mark.parametrize("imported", ["before", "after"])
def test_forked_worker_runs_after_parent_used_openmp(imported):
    code = f"""
import multiprocessing, torch
torch.set_num_threads(2)
def step(size):
    import ddpm_fast as df
    x = torch.zeros(size)
    result = df.p_step(df.Schedule.linear(), x, x, 500, generator=torch.Generator().manual_seed(0))
    return result.numpy().tobytes()
sizes = [(1, 4, 64, 64), (8, 4, 64, 64)]
torch.zeros = lambda size: torch.empty(size).apply_(lambda _: 0.0)  # torch's own threads would hang in the child
torch.ones(1 << 22).exp()
{"step(sizes[1])" if imported == "before" else ""}
with multiprocessing.get_context("fork").Pool(1) as pool:
    results = pool.map_async(step, sizes).get(120)
print(results == [step(size) for size in sizes])
"""
    assert run_python(code) == "True\n"


@pytest.mark.slow
def test_signal_handler_can_draw():
    code = """
import signal, torch, ddpm_fast as df
s, x, handled = df.Schedule.linear(), torch.zeros(4096), []
df.q_sample(s, x, 5)
signal.signal(signal.SIGALRM, lambda *_: handled.append(df.q_sample(s, x, 5)[0].item()))
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
while len(handled) < 500:
    df.q_sample(s, x, 5)
signal.setitimer(signal.ITIMER_REAL, 0)
print(len(set(handled[:500])) > 495)
"""
    assert run_python(code) == "True\n"


def test_unknown_generator_layout_is_detected():
    generator, philox_generator = torch.Generator().manual_seed(7), PhiloxGenerator(7, 8)
    assert _native.has_known_layout(generator, 7, None) and _native.has_known_layout(philox_generator, 7, 8)
    assert not _native.has_known_layout(generator, 8, None) and not _native.has_known_layout(generator, 7, 0)
    assert not _native.has_known_layout(philox_generator, 7, 12)
    philox_generator.impl.state = None
    assert not _native.has_known_layout(philox_generator, 7, 8)


@pytest.mark.toolchain
@pytest.mark.triton  # the marker of toolchain tests that also run on the oldest torch
def test_generator_layout_matches_torch_headers():
    directories = [toolchain.ROOT / "csrc", Path(torch.__file__).parent / "include"]
    directories += [pybind11.get_include(), sysconfig.get_path("include")]
    flags = [
        "-std=c++20",
        "-fsyntax-only",
        "-fno-access-control",
        "-Wno-invalid-offsetof",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
    ]
    flags += [f"-I{directory}" for directory in directories] + toolchain.find_includes(
        "cuda_runtime.h", "crt/host_defines.h"
    )
    subprocess.run(["g++", *flags, toolchain.ROOT / "tests/native/generator_layout.cpp"], check=True)

"""Measures time, page faults and peak memory."""

from __future__ import annotations

import math
import resource
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ddpm_fast.bench.cases import Case, Function, Setup


class Workload:
    """A function on its inputs. On a GPU they rotate through copies that together overflow the L2 cache."""

    def __init__(self, function: Function, inputs: Sequence[Sequence[Tensor]]) -> None:
        self.function, self.inputs = function, inputs
        self.device = inputs[0][0].device
        self.calls = len(inputs)

    def __call__(self) -> None:
        """Call the function on each input set, then synchronize."""
        for inputs in self.inputs:
            self.function(*inputs)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def measure_kernel_seconds(self) -> float | None:
        """Time on the GPU per call, without the host's share."""
        if self.device.type != "cuda":
            return None
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            self()
        return float(sum(event.self_device_time_total for event in profiler.key_averages())) * 1e-6 / self.calls

    def count_page_faults(self, rounds: int = 4) -> float:
        """Minor page faults per call. Many mean that the allocator releases memory between calls."""
        initial = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(rounds):
            self()
        return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial) / (rounds * self.calls)

    def measure_peak_bytes(self) -> int:
        """The peak memory that one call allocates through torch, including outputs."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            initial = torch.cuda.memory_allocated(self.device)
            self.function(*self.inputs[0])
            return torch.cuda.max_memory_allocated(self.device) - initial
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            self.function(*self.inputs[0])
        assert profiler.profiler is not None and profiler.profiler.kineto_results is not None
        allocated = peak = 0
        for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            allocated += event.nbytes() if event.name() == "[memory]" else 0
            peak = max(peak, allocated)
        return peak


def make_input_sets(case: Case, setup: Setup) -> list[list[Tensor]]:
    """The CPU reuses one input set: in a pipeline the model has just written the data, so it is in cache."""
    first = case.make_inputs(setup)
    if setup.device.type != "cuda":
        return [first] * max(1, min(50, 200_000 // math.prod(setup.shape)))
    cache_size = torch.cuda.get_device_properties(setup.device).L2_cache_size
    copies = min(64, max(2, -(-3 * cache_size // case.count_bytes_moved(first))))
    sets = [first] + [case.make_inputs(setup) for _ in range(copies - 1)]
    return sets * -(-32 // copies)  # enough calls to amortize the final synchronization


def make_copy_workload(size: int, device: torch.device) -> Workload:
    """A copy that moves `size` bytes: half read, half written. It alternates between two pairs of buffers."""
    pairs = [[torch.ones(size // 8, device=device) for _ in range(2)] for _ in range(2)]
    return Workload(Tensor.copy_, pairs * (1 if device.type == "cpu" else 16))


def make_add_workload(size: int, setup: Setup) -> Workload:
    """A `torch.add` that moves `size` bytes, into a fresh output as the ops do."""
    count = max(1, size // (3 * setup.dtype.itemsize))
    pair = [torch.ones(count, dtype=setup.dtype, device=setup.device) for _ in range(2)]
    return Workload(torch.add, [pair] * (1 if setup.device.type == "cpu" else 32))


def measure_seconds_per_call(workloads: dict[str, Workload], budget: float) -> dict[str, float]:
    """Median time per call. The workloads are interleaved, so that drift in the machine's speed affects all equally."""
    repeats = {}
    for name, workload in workloads.items():
        workload()
        repeats[name] = max(1, int(0.01 / _time_calls(workload, 2)))
    times: dict[str, list[float]] = {name: [] for name in workloads}
    deadline = time.perf_counter() + budget
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < 3:
        for name, workload in workloads.items():
            times[name].append(_time_calls(workload, repeats[name]) / workload.calls)
    return {name: statistics.median(values) for name, values in times.items()}


def _time_calls(function: Callable[[], None], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats

"""`benchmark`: timing the user's own call unpatched, patched, graphed and with fused layers."""

from __future__ import annotations

import math
import operator
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from ddpm_fast.bench import clock
from ddpm_fast.graphs.cache import CACHE_ATTRIBUTE, GraphCache, find_cache
from ddpm_fast.graphs.graph import WARM_UP_REASON
from ddpm_fast.graphs.verification import compute_max_difference
from ddpm_fast.integrations import layers
from ddpm_fast.integrations.patching import api, graph_patch, method_patch
from ddpm_fast.integrations.patching.state import states
from ddpm_fast.reports import Calls, Replays, Report

UNPATCHED, PATCHED, GRAPHED, LAYERS = "stock", "patched", "graphed", "layers"
MIN_SPEEDUP = 1.03
MAX_WARM_UPS = 4  # a run of one step needs three runs before its graph is replayed


@dataclass
class Timing:
    seconds: list[float]  # of each timed run
    first_seconds: float  # of the first run, with its setup
    difference: float | None  # the maximum from the first unpatched result; None if that has no numbers

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Comparison:
    """The result of `benchmark`. `report` counts the calls of the timed runs, and of the fused layers' warm-up."""

    timings: dict[str, Timing]  # "stock", and "patched", "graphed" and "layers" where they apply
    scheduler_share: float | None  # as a fraction of the unpatched time
    report: Report

    def speedup(self, variant: str) -> float:
        """The median time of "stock" divided by that of `variant`."""
        return self.timings[UNPATCHED].median / self.timings[variant].median

    @property
    def best(self) -> str:
        """The fastest variant that had fused or replayed calls, and won every round and by 3% at the median."""
        best = UNPATCHED
        for variant, timing in list(self.timings.items())[1:]:
            if variant == PATCHED and (self.scheduler_share or 0) < 1 - 1 / MIN_SPEEDUP:
                continue  # with so small a share, a speedup is noise
            best_timing = self.timings[best]
            wins_every_round = all(map(operator.lt, timing.seconds, best_timing.seconds))
            if self._has_fast_calls(variant) and wins_every_round and best_timing.median >= MIN_SPEEDUP * timing.median:
                best = variant
        return best

    def _has_fast_calls(self, variant: str) -> bool:
        return any(calls.fused for path, calls in self.report.items() if _get_variant(path, calls) == variant)

    def __str__(self) -> str:
        lines = [f"{'':8}{'median':>12}{'speed-up':>10}{'first run':>12}{'largest difference':>20}"]
        for variant, timing in self.timings.items():
            difference = "no numbers" if timing.difference is None else f"{timing.difference:.2g}"
            lines.append(
                f"{variant:8}{timing.median * 1e3:9.2f} ms{self.speedup(variant):9.2f}x"
                f"{timing.first_seconds * 1e3:9.0f} ms{difference:>20}"
            )
        if self.scheduler_share:
            lines.append(f"The scheduler takes {self.scheduler_share:.1%} of the stock time.")
        if self.timings[UNPATCHED].difference:
            lines.append("The stock result itself varies from run to run. If run() uses a generator, seed it in run().")
        called = Report({path: calls for path, calls in self.report.items() if calls.fused or calls.fell_back})
        lines.append(repr(called) or "run() called nothing that is patched.")
        if GRAPHED in self.timings and not self._has_fast_calls(GRAPHED):
            lines.append("Nothing was replayed, so any speedup of the graphed runs is noise.")
        if self.best == UNPATCHED:
            lines.append("Nothing to gain: no variant is clearly faster than stock.")
        else:
            options = ", layers=True" * (self.best == LAYERS)
            options += ", graph=True" * (self.best != PATCHED and GRAPHED in self.timings)
            lines.append(f"df.patch(obj{options}) makes this {self.speedup(self.best):.2f}x as fast.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Comparison: {', '.join(f'{variant} {self.speedup(variant):.2f}x' for variant in self.timings)}>"


def benchmark(obj: object, run: Callable[[], object], *, rounds: int = 5, seed: int = 0) -> Comparison:
    """Time `run()` with `obj` unpatched, patched, graphed and with fused layers, and print the comparison.

    `obj` is anything that `patch` accepts. `run` takes no arguments, and returns the tensors, arrays or images to
    compare. Each variant is warmed up, then timed `rounds` times, with torch, NumPy and Python seeded with `seed`
    before each run. The variants alternate, except that fused layers are timed last, since patching them invalidates
    every graph. The patches, counts and graphs of `obj`, and the global random generators, are restored afterwards.

    The result has `timings`, `speedup(variant)`, `best`, `scheduler_share` and `report`. The variants are "stock",
    "patched", "graphed" and "layers".
    """
    if not callable(run):
        raise TypeError(f"run must be a function, such as lambda: pipe(...), got a {type(run).__name__}")
    for name, value, minimum in (("rounds", rounds, 1), ("seed", seed, 0)):
        if not isinstance(value, int) or not minimum <= value < 2**32:
            raise ValueError(f"{name} must be an integer from {minimum} to 2**32 - 1, got {value!r}")
    schedulers = [item for _, item in api.find_patchable(obj)]
    denoisers = graph_patch.find_denoisers(obj, schedulers)
    models = [model for _, model in layers.find_models(obj)]
    with layers.suspend_layers(models), _suspend_patches(obj, schedulers), _restore_random_states():
        api.patch(obj, graph=bool(denoisers))
        runner = _BenchmarkRunner(run, seed, schedulers, denoisers)
        timings = runner.time_variants([UNPATCHED] + [PATCHED] * bool(schedulers) + [GRAPHED] * bool(denoisers), rounds)
        report = api.report(obj)
        result = Comparison(timings, runner.measure_scheduler_share() if schedulers else None, report)
        if models:
            graph_patch.free_graphs(obj)
            api.patch(obj, layers=True)
            timings |= runner.time_variants([LAYERS], rounds)
            report |= {path: calls for path, calls in api.report(obj).items() if path not in report}
    print(result)
    return result


class _BenchmarkRunner:
    """Switches between the variants by setting markers only, so that tables and graphs persist across rounds."""

    def __init__(
        self, run: Callable[[], object], seed: int, schedulers: list[object], denoisers: list[nn.Module]
    ) -> None:
        self._run, self._seed = run, seed
        self._schedulers = [(item, vars(item)[method_patch.MARKER_ATTRIBUTE]) for item in schedulers]
        self._denoisers = [(item, vars(item)[graph_patch.MARKER_ATTRIBUTE]) for item in denoisers]
        self._expected: list[Tensor] | None = None

    def time_variants(self, variants: list[str], rounds: int) -> dict[str, Timing]:
        """Warm each variant up, reset the counts, and time the variants round-robin."""
        timings = {variant: self.warm_up(variant) for variant in variants}
        for _, marker in self._schedulers:
            marker.calls.clear()
        for cache in self._get_caches():
            cache.calls = Replays()
        for _ in range(rounds):
            for variant, timing in timings.items():
                seconds, difference = self.measure_run(variant)
                timing.seconds.append(seconds)
                timing.difference = None if difference is None else max(difference, timing.difference or 0.0)
        return timings

    def warm_up(self, variant: str) -> Timing:
        timing = Timing([], *self.measure_run(variant))
        for _ in range(MAX_WARM_UPS - 1 if variant in (GRAPHED, LAYERS) else 0):
            graphs = [graph for cache in self._get_caches() for graph in cache.graphs.values()]
            if not any(graph.fallback_reason == WARM_UP_REASON for graph in graphs):
                break
            self.measure_run(variant)
        return timing

    def measure_run(self, variant: str) -> tuple[float, float | None]:
        """The time of one run, and its result's largest difference from the first."""
        seconds, result = self._time_run(variant)
        tensors = list(_iter_tensors(result))
        if self._expected is None:
            self._expected = tensors
        if [x.shape for x in tensors] != [x.shape for x in self._expected]:
            return seconds, math.inf
        return seconds, max(map(compute_max_difference, tensors, self._expected), default=None)

    def measure_scheduler_share(self) -> float:
        """From one more unpatched run, in which the patched methods that `report` counts are timed."""
        timer = clock.SchedulerClock()
        markers = {marker.cls: marker for item, marker in self._schedulers if _was_called(item)}.values()
        with ExitStack() as stack:
            for marker in markers:
                for name in marker.decisions:
                    stack.enter_context(
                        mock.patch.object(marker.cls, name, timer.wrap_with_timer(getattr(marker.cls, name)))
                    )
            if any(decision.method.calls_model for marker in markers for decision in marker.decisions.values()):
                hooks = nn.modules.module
                stack.enter_context(hooks.register_module_forward_pre_hook(timer.enter_model))
                stack.enter_context(hooks.register_module_forward_hook(timer.exit_scope, always_call=True))
            seconds, _ = self._time_run(UNPATCHED)
        return timer.seconds / seconds if timer.seconds else 0.0

    def _time_run(self, variant: str) -> tuple[float, object]:
        for scheduler, marker in self._schedulers:
            if variant == UNPATCHED:
                vars(scheduler).pop(method_patch.MARKER_ATTRIBUTE, None)
            else:
                method_patch.apply_patch(scheduler, marker)
        for module, marker in self._denoisers:
            vars(module)[graph_patch.MARKER_ATTRIBUTE] = marker if variant in (GRAPHED, LAYERS) else None
        torch.manual_seed(self._seed)
        random.seed(self._seed)
        np.random.seed(self._seed)
        devices = clock.find_cuda_devices()
        start = clock.read_synchronized_clock(devices)
        result = self._run()
        return clock.read_synchronized_clock(devices) - start, result

    def _get_caches(self) -> list[GraphCache]:
        return [cache for module, _ in self._denoisers if (cache := find_cache(module)) is not None]


def _get_variant(path: str, calls: Calls) -> str:
    """The variant that a line of the report belongs to."""
    return GRAPHED if isinstance(calls, Replays) else LAYERS if path.rpartition(".")[2] == LAYERS else PATCHED


def _was_called(scheduler: object) -> bool:
    return any(calls.fused or any(calls.fell_back.values()) for calls in api.report(scheduler).values())


def _iter_tensors(result: object) -> Iterator[Tensor]:
    """Copies of the tensors, arrays, images and numbers in a result."""
    if isinstance(result, Tensor):
        yield result.detach().to("cpu", copy=True)
    elif isinstance(result, (int, float)) or hasattr(result, "__array_interface__"):
        if (array := np.array(result)).dtype.kind in "biufc":
            yield torch.from_numpy(array)
    elif isinstance(result, (Mapping, list, tuple)):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _iter_tensors(part)
    elif is_dataclass(result):
        yield from _iter_tensors([getattr(result, field.name) for field in fields(result)])


@contextmanager
def _suspend_patches(obj: object, schedulers: Sequence[object]) -> Iterator[None]:
    """Remove any patch with its counts and graphs, and restore it afterwards."""
    modules = [module for _, module in graph_patch.find_modules(obj)]
    names = (method_patch.MARKER_ATTRIBUTE, graph_patch.MARKER_ATTRIBUTE, CACHE_ATTRIBUTE, "forward")
    saved = [
        (item, {name: vars(item)[name] for name in names if name in vars(item)}) for item in (*schedulers, *modules)
    ]
    saved_states = {id(item): states.pop(id(item)) for item in schedulers if id(item) in states}
    for module in modules:
        vars(module).pop(CACHE_ATTRIBUTE, None)
    try:
        api.unpatch(obj)
        yield
    finally:
        api.unpatch(obj)
        for item in schedulers:
            states.pop(id(item), None)
        states.update(saved_states)
        for item, attributes in saved:
            forward = attributes.pop("forward", None)
            vars(item).update(attributes)
            if isinstance(forward, graph_patch.GraphForward):  # any other is a library's, which may have replaced it
                vars(item)["forward"] = forward


@contextmanager
def _restore_random_states() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

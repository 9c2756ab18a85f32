"""Running a plan's steps as one CUDA graph of the model and the step, whose position advances on the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends import noise as generators
from ddpm_fast.backends.noise import Generators
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.engine import KeptRegion
from ddpm_fast.graphs.arguments import CallArguments
from ddpm_fast.graphs.cache import GraphCache, get_cache
from ddpm_fast.graphs.calls import call_with_graph
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback, get_context_fallback_reason, get_global_settings
from ddpm_fast.graphs.graph import Graph
from ddpm_fast.sampling.denoiser import Calls, Guidance, Prediction
from ddpm_fast.sampling.samplers import State, log
from ddpm_fast.sampling.stepper import EagerStepper

StepArguments = CallArguments[tuple[Calls, Guidance, Tensor, KeptRegion | None]]  # Tensor: the model's t


class StepComputation(Computation):
    """One step over fixed buffers. Its noise is drawn outside the graph, so it supports any generator."""

    def __init__(self, eager_stepper: EagerStepper, arguments: StepArguments) -> None:
        x, self._sampler = eager_stepper.state[0], eager_stepper.plan.sampler
        self.state = [torch.empty_like(tensor) for tensor in eager_stepper.state]
        self.position = torch.zeros(1, dtype=torch.int64, device=x.device)
        self.buffers = arguments.allocate_buffers()
        self._buffered_calls, guidance, self._timesteps, self._kept = arguments.replace_tensors(self.buffers)
        self._denoiser = replace(eager_stepper.denoiser, guidance=guidance)
        drawn_dtypes = {draws[-1] or x.dtype for draws in self._sampler.draws if draws}
        noise_dtype = next(iter(drawn_dtypes)) if len(drawn_dtypes) == 1 else get_compute_dtype(x.dtype)
        self._noise = x.new_zeros(x.shape, dtype=noise_dtype) if drawn_dtypes else None
        self.calls: Calls = ()  # the caller's own, while it samples
        self.pending_draws: tuple[Generators, Sequence[torch.dtype | None]] | None = None  # of the current step
        self.device, self.writes = x.device, (*self.state, self.position)
        self.reads = (eager_stepper.denoiser.model, *arguments.objects)

    def compute(self) -> None:
        self._update(self.state, self._predict(self.state[0], self._buffered_calls))

    def run_eager(self) -> None:
        """The model gets copies, since it may retain its inputs. It may draw noise, so the step's is drawn after it."""
        state = [tensor.clone() for tensor in self.state]
        prediction = self._predict(state[0], self.calls)
        self.load_inputs()
        self._update(state, prediction)

    def load_inputs(self) -> None:
        if self.pending_draws is None:
            return
        (generator, draws), self.pending_draws = self.pending_draws, None
        noise, x = self._noise, self.state[0]
        assert noise is not None
        for unused in draws[:-1]:
            engine.discard_noise(x, (generator, unused))
        dtype = draws[-1] or x.dtype
        if dtype is noise.dtype and (
            generator is None or (isinstance(generator, torch.Generator) and generator.device.type == x.device.type)
        ):
            noise.normal_(generator=generator)
        else:
            noise.copy_(generators.draw_noise_fast(x, dtype, generator))

    def _predict(self, x: Tensor, calls: Calls) -> Prediction:
        t = self._timesteps.index_select(0, self.position).expand(len(x))
        model_input = self._sampler.scale_model_input(x, self.position[0])
        return self._denoiser.predict(model_input, t, calls, owns_x=model_input is not x)

    def _update(self, state: State, prediction: Prediction) -> None:
        self._sampler.step(state, prediction, self.position[0], noise=self._noise, kept=self._kept, out=self.state)
        self.position.add_(1).remainder_(len(self._timesteps))  # a recording may follow the last step


class GraphStepper:
    """A `Stepper` that replays a graph, or falls back to `eager_stepper` if a callback invalidates the graph."""

    def __init__(
        self,
        graph: Graph[StepComputation],
        cache: GraphCache,
        eager_stepper: EagerStepper,
        arguments: StepArguments,
    ) -> None:
        self._graph, self._cache, self._eager_stepper, self._key = graph, cache, eager_stepper, arguments.key
        self._computation, self._draws, self._is_replaying = graph.computation, eager_stepper.plan.sampler.draws, True
        self._settings = get_global_settings(self._computation.device)
        self._computation.position.zero_()
        self._copy_in(eager_stepper.state, arguments)

    def step(self, position: int) -> None:
        if self._is_replaying:
            draws = self._draws[position]
            self._computation.pending_draws = (self._eager_stepper.generator, draws) if draws else None
            self._graph.run()
        else:
            self._cache.calls.record_fallback(
                "a callback changed the form of the model's arguments, or torch's kernel settings"
            )
            self._eager_stepper.step(position)

    def pause(self) -> Tensor:
        return self._computation.state[0].clone() if self._is_replaying else self._eager_stepper.pause()

    def resume(self, x: Tensor) -> None:
        self._eager_stepper.resume(x)
        if not self._is_replaying:
            return
        arguments = _collect_arguments(self._eager_stepper)
        has_same_settings = get_global_settings(self._computation.device) == self._settings
        if not isinstance(arguments, str) and arguments.key == self._key and has_same_settings:
            self._copy_in([x], arguments)
        else:
            self._eager_stepper.state = (x, *(buffer.clone() for buffer in self._computation.state[1:]))
            self._is_replaying = False

    def rewind(self, position: int, x: Tensor) -> None:
        if self._is_replaying:
            self._computation.position.fill_(position)
            self._computation.state[0].copy_(x)
        else:
            self._eager_stepper.rewind(position, x)

    def _copy_in(self, state: State, arguments: StepArguments) -> None:
        self._graph.drop_if_stale()
        self._computation.calls = self._eager_stepper.calls
        arguments.copy_to(self._computation.buffers)
        for buffer, value in zip(self._computation.state, state, strict=False):
            buffer.copy_(value)


@contextmanager
def open_graph_stepper(eager_stepper: EagerStepper, call_count: int) -> Iterator[GraphStepper | EagerStepper]:
    """Yields `eager_stepper` itself if the step can't be captured, and then records `call_count` fallbacks."""
    model, x, plan = eager_stepper.denoiser.model, eager_stepper.state[0], eager_stepper.plan
    cache = get_cache(model)
    before = Counter(cache.calls.fell_back)
    arguments = get_context_fallback_reason(x.device) or _collect_arguments(eager_stepper)
    if isinstance(arguments, str):
        for _ in range(call_count):
            cache.calls.record_fallback(arguments)
        yield eager_stepper
    elif plan.is_untraced:  # the scheduler's own step runs between replays of the model
        eager_stepper.denoiser = replace(
            eager_stepper.denoiser, model=lambda *args, **kwargs: call_with_graph(cache, model, args, kwargs)
        )
        yield eager_stepper
    else:
        # The graph's `StepComputation` holds the sampler, which keeps its id from being used again.
        key = id(plan.sampler), getattr(model, "__func__", None), x.shape, x.stride(), x.dtype, arguments.key
        with cache.acquire_graph(key, x.device, lambda: StepComputation(eager_stepper, arguments)) as graph:
            try:
                yield GraphStepper(graph, cache, eager_stepper, arguments)
            finally:
                graph.computation.calls, graph.computation.pending_draws = (), None
    for reason, count in (Counter(cache.calls.fell_back) - before).items():
        log.info("sample ran without a graph %d times: %s", count, reason)


def _collect_arguments(eager_stepper: EagerStepper) -> StepArguments | str:
    """The graph's arguments, or the fallback reason."""
    try:
        arguments = CallArguments(
            (eager_stepper.calls, eager_stepper.denoiser.guidance, eager_stepper.model_timesteps, eager_stepper.kept),
            eager_stepper.state[0].device,
        )
    except GraphFallback as reason:
        return str(reason)
    return "cond or uncond holds a CPU tensor: pass it on the GPU" if arguments.host_tensors else arguments

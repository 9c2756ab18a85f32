"""A diffusers scheduler's chain, traced without data, as a `Multistep` sampler."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpm_fast._native import build_call_key
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryObject
from ddpm_fast.integrations.patching.guard import CodeGuard, find_instance_override
from ddpm_fast.integrations.tracing import keys
from ddpm_fast.integrations.tracing.cache import get_plan_cache
from ddpm_fast.sampling.multistep import Multistep, StepWeights
from ddpm_fast.sampling.samplers import MAX_CACHED_SAMPLERS
from ddpm_fast.tables.combination import MAX_INPUTS, Clamp, Weights
from ddpm_fast.tables.table import TableCache

Call = tuple[object, Mapping[str, object]]  # a timestep, and the other keyword arguments of `step`

_METHODS = ("scale_model_input", "step")
_chains = TableCache()


class TracedChain(NamedTuple):
    """The arguments of `Multistep`, with one item per step."""

    steps: tuple[StepWeights, ...]
    draws: tuple[tuple[torch.dtype, ...], ...]
    input_scales: tuple[float, ...]


class _Launch(NamedTuple):
    """What one call computes. Tensors are identified by their `id`."""

    reads: Sequence[int]
    writes: dict[int, Weights]  # the result first; the weights are over `reads`
    clamp: Clamp | None = None
    draws: tuple[torch.dtype, ...] = ()


@lru_cache(MAX_CACHED_SAMPLERS)
def build_multistep(chain: TracedChain, guidance_scale: float | None, noise_scale: float) -> Multistep:
    steps, draws, scales = chain
    return Multistep(steps, draws, guidance_scale=guidance_scale, noise_scale=noise_scale, input_scales=scales)


def trace_chain(scheduler: LibraryObject, calls: Sequence[Call], like: Tensor) -> TracedChain:
    """Trace `calls` from the scheduler's current state, without changing it. May raise `FusionFallback`.

    All data has the shape, dtype and device of `like`.
    """
    CodeGuard().require_original_random_functions()
    if reason := find_instance_override(scheduler, _METHODS):
        raise FusionFallback(reason)
    cls, arguments = type(scheduler), tuple((t, *keywords.items()) for t, keywords in calls)
    key: list[Hashable] = [like.shape, like.dtype, like.device, torch.get_default_dtype(), keys.get_autocast_state()]
    for name in filter(lambda name: hasattr(cls, name), _METHODS):
        code = get_plan_cache(cls, name).code
        if getattr(code.owner, name) is not getattr(cls, name):
            raise FusionFallback(f"{cls.__name__}.{name} differs from the library's")
        state, leaves = build_call_key(scheduler, arguments, {}, code.names, keys.describe_other) or (None, [])
        has_values = all(keys.read_bytes(scheduler, leaf) is not None for leaf in filter(keys.is_device_vector, leaves))
        key += code, state if has_values else None
    if None in key:  # the chain is too long for a key, or a value on the GPU is unknown
        return _ChainTracer(scheduler, like).trace(calls)
    chain: TracedChain | None = _chains.get(tuple(key))
    return chain or _chains.put(tuple(key), _ChainTracer(scheduler, like).trace(calls))


class _ChainTracer:
    """Runs plans on a copy of the scheduler, with placeholder tensors for the data and for each launch's outputs."""

    def __init__(self, scheduler: LibraryObject, like: Tensor) -> None:
        self._scheduler, self._like = copy.copy(scheduler), like
        attributes = vars(self._scheduler)
        attributes.update({name: value.copy() for name, value in attributes.items() if type(value) is list})
        self._placeholders: dict[int, Tensor] = {}  # by id, which stays unique while they are alive

    def trace(self, calls: Sequence[Call]) -> TracedChain:
        # CogVideoX's DPM-Solver takes its history as arguments.
        takes_history = "timestep_back" in inspect.signature(self._scheduler.step).parameters
        history = dict.fromkeys(("old_pred_original_sample", "timestep_back") if takes_history else ())
        inputs, launches, scales = [], [], []
        for t, keywords in calls:
            x, output = self._make_placeholder(self._like.dtype), self._make_placeholder(self._like.dtype)
            scales.append(self._trace_input_scale(x, t))
            data = {"model_output": output, "timestep": t, "sample": x, "return_dict": False}
            result, launch = self._call("step", (), {**history, **keywords, **data})
            if takes_history:
                history = {"old_pred_original_sample": result[1], "timestep_back": t}
            if not launch.writes and result[0] is x:  # LTX at its last timestep
                launch = _Launch([id(x)], {id(self._make_placeholder(x.dtype)): Weights((1.0,))})
            elif next(iter(launch.writes), None) != id(result[0]):
                raise FusionFallback("a step is not one weighted sum for the whole batch")
            inputs.append([id(x), id(output)])
            launches.append(launch)
        return TracedChain(_allocate_history(inputs, launches), tuple(item.draws for item in launches), tuple(scales))

    def _make_placeholder(self, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_strided(self._like.shape, [0] * self._like.ndim, dtype=dtype, device=self._like.device)
        return self._placeholders.setdefault(id(tensor), tensor)

    def _call(self, name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[Any, _Launch]:
        plans = get_plan_cache(type(self._scheduler), name)
        if plans.code.is_trivial:
            return plans.code.method(None, *args), _Launch((), {})
        plan, pool = plans.find_plan(self._scheduler, args, kwargs)
        if (launch := plan.launch) is None:
            return plan.run(pool, vars(self._scheduler)), _Launch((), {})
        reads = [id(tensor) for tensor in launch.get_inputs(pool)]
        if not self._placeholders.keys() >= set(reads):
            raise FusionFallback("it reads a tensor from before the chain")
        if len(launch.rows) > 1:
            raise FusionFallback("a step is not one weighted sum for the whole batch")
        outputs, (weights, clamp) = list(map(self._make_placeholder, launch.dtypes)), launch.rows[0]
        writes = dict(zip(map(id, outputs), weights, strict=True))
        return plan.run(pool, vars(self._scheduler), outputs), _Launch(reads, writes, clamp, launch.draws)

    def _trace_input_scale(self, x: Tensor, t: object) -> float:
        if not hasattr(self._scheduler, "scale_model_input"):
            return 1.0
        result, launch = self._call("scale_model_input", (x, t), {})
        if result is not x and (launch.reads != [id(x)] or launch.draws or launch.clamp):
            raise FusionFallback("scale_model_input does more than scale")
        return 1.0 if result is x else launch.writes[id(result)].inputs[0]


def _allocate_history(step_inputs: list[list[int]], launches: list[_Launch]) -> tuple[StepWeights, ...]:
    """Each step outputs the next sample, then the tensors that a later step reads."""
    last_read = {tensor_id: index for index, launch in enumerate(launches) for tensor_id in launch.reads}
    history: list[int] = []
    steps = []
    for index, (reads, writes, clamp, _) in enumerate(launches):
        inputs = step_inputs[index] + history
        if len(inputs) > MAX_INPUTS:
            raise FusionFallback(f"it keeps {len(history)} tensors of history")
        history = [tensor_id for tensor_id in (*inputs, *writes) if last_read.get(tensor_id, index) > index]
        outputs = tuple(
            _reindex_weights(inputs, *((reads, writes[item]) if item in writes else ([item], Weights([1.0]))))
            for item in (next(iter(writes)), *history)
        )
        steps.append(StepWeights(outputs, clamp and Clamp(_reindex_weights(inputs, reads, clamp[0]), *clamp[1:])))
    return tuple(steps)


def _reindex_weights(inputs: Sequence[int], reads: Sequence[int], weights: Weights) -> Weights:
    """The same sum, with a weight for each of `inputs` instead of each of `reads`."""
    by_id = dict(zip(reads, weights.inputs, strict=True))
    return Weights(tuple([by_id.get(tensor_id, 0.0) for tensor_id in inputs]), weights.noise, weights.clamped)

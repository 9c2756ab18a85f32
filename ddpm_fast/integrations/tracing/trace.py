"""Running one call on proxies, and turning its effects into a plan."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryObject
from ddpm_fast.integrations.tracing import degenerate, symbols
from ddpm_fast.integrations.tracing.degenerate import NotFinite as NotFinite
from ddpm_fast.integrations.tracing.plan import CallPlan, CombineLaunch, ItemGetter, intern_value, make_item_getter
from ddpm_fast.integrations.tracing.proxies import ProxyFactory
from ddpm_fast.integrations.tracing.sandbox import PRIMITIVE_TYPES, SandboxedMethod
from ddpm_fast.integrations.tracing.symbols import ForbiddenProxy, SymbolicTensor, TraceRecord
from ddpm_fast.isolation import make_cpu_default_context
from ddpm_fast.tables.combination import MAX_INPUTS, MAX_OUTPUTS, Clamp, Weights

_FLOAT32_MAX = torch.finfo(torch.float32).max


class TraceError(FusionFallback):
    """The traced code raised. The original method will too, unless a proxy was the cause."""


def trace_call(
    code: SandboxedMethod,
    scheduler: LibraryObject,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    leaves: Sequence[object],
    synchronize: bool,
    is_retry: bool = False,
) -> CallPlan:
    """Has no side effect. `leaves` and `synchronize` are those of the call's key.

    A step that isn't finite is retried at first order and in float64, where a variance doesn't round below zero.
    """
    proxies, record = ProxyFactory(scheduler, leaves, synchronize, use_float64=is_retry), TraceRecord()
    is_step = code.method.__name__ == "step"
    token = symbols.current_record.set(record)
    try:
        with torch.inference_mode(False), make_cpu_default_context(), np.errstate(all="ignore"):
            arguments = proxies.get_proxy("an argument", args)
            keywords = {name: proxies.get_proxy(name, value) for name, value in kwargs.items()}
            argument_count = len(proxies.symbols)
            attributes, settings = (
                {name: proxies.get_proxy(name, value) for name, value in vars(holder).items() if name in code.names}
                for holder in (scheduler, scheduler.config)
            )
            sandbox, config = code.sandbox_class(), SimpleNamespace(**settings)
            vars(sandbox).update(attributes, config=config)
            if is_retry:
                degenerate.restart_solver(vars(sandbox), keywords)
            result = code.method(sandbox, *arguments, **keywords)
            sample = degenerate.find_identity_sample(code.method, attributes, arguments, keywords, is_retry)
            if sample is not None:
                record.clamp = None
                for output in _get_items(result):
                    if type(output) is SymbolicTensor and id(output) not in proxies.indices:
                        output.weights = sample.weights
            proxies.check_mutations(argument_count)
            if vars(sandbox).pop("config") is not config or proxies.find_changes(settings, vars(config)):
                raise FusionFallback("it edits its config")
            return _build_plan(proxies, record, proxies.find_changes(attributes, vars(sandbox)), result)
    except FusionFallback:
        raise
    except (NotFinite, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        # The second is from UniPC, whose linear system is singular with repeated sigmas.
        if not is_step:
            raise FusionFallback("a coefficient is not finite") from None
        if is_retry:
            raise NotFinite(degenerate.describe_cause(scheduler)) from None
        return trace_call(code, scheduler, args, kwargs, leaves, synchronize, is_retry=True)
    except Exception as error:
        raise TraceError(f"tracing it raised {type(error).__name__}: {str(error)[:100]}") from None
    finally:
        symbols.current_record.reset(token)


def _build_plan(proxies: ProxyFactory, record: TraceRecord, changes: dict[str, object], result: object) -> CallPlan:
    indices, mutated_lists = proxies.indices, proxies.find_mutated_lists()
    outputs: list[SymbolicTensor] = []
    constants: list[object] = []
    containers: list[object] = []  # each after its items
    visited = set(indices)

    def collect_new_objects(values: Iterable[object]) -> None:
        for value in values:
            if id(value) in visited:
                continue
            visited.add(id(value))
            if type(value) is SymbolicTensor:
                outputs.append(value)
            elif type(value) in PRIMITIVE_TYPES or isinstance(value, np.generic):
                constants.append(value)
            else:
                collect_new_objects(_get_items(value))
                containers.append(value)

    def make_getter(value: object) -> ItemGetter:
        return make_item_getter(tuple([indices[id(item)] for item in _get_items(value)]))

    collect_new_objects([result, *changes.values(), *(item for items in mutated_lists for item in items)])
    launch = _build_launch(outputs, proxies, record) if outputs or record.draws else None
    for index, value in enumerate([*outputs, *constants, *containers], len(proxies.leaves)):
        indices[id(value)] = index
    return CallPlan(
        launch=launch,
        constants=tuple(constants),
        builders=intern_value(tuple([(_get_builder(value), make_getter(value)) for value in containers])),
        list_updates=intern_value(tuple([(indices[id(items)], make_getter(items)) for items in mutated_lists])),
        attribute_updates=intern_value(tuple([(name, indices[id(value)]) for name, value in changes.items()])),
        messages=tuple(record.messages),
        result_index=indices[id(result)],
    )


def _get_items(value: Any) -> Iterable[object]:
    return value if type(value) in (list, tuple) else vars(value).values() if isinstance(value, OrderedDict) else ()


def _get_builder(value: Any) -> Callable[[Any], object]:
    if type(value) in (list, tuple):
        return type(value)
    if isinstance(value, OrderedDict):
        return make_output_builder(type(value), tuple(vars(value)))
    if not isinstance(value, Tensor):
        raise FusionFallback("it keeps or returns an object that can't be rebuilt")
    if value.ndim or not value.is_cpu:
        raise TraceError("it keeps or returns a tensor that isn't data")
    return lambda _: value.clone()  # a scalar for the next step, such as Heun's `dt`


@cache
def make_output_builder(cls: type[OrderedDict[str, object]], fields: tuple[str, ...]) -> Callable[[Any], object]:
    """For a subclass of diffusers' `BaseOutput`, whose constructor takes longer than a small step."""

    def build_output(values: Sequence[object]) -> object:
        output = OrderedDict.__new__(cls)
        attributes = output.__dict__
        for name, value in zip(fields, values):  # noqa: B905
            attributes[name] = value
            if value is not None:
                OrderedDict.__setitem__(output, name, value)
        return output

    return build_output


def _build_launch(outputs: Sequence[SymbolicTensor], proxies: ProxyFactory, record: TraceRecord) -> CombineLaunch:
    noise_term, _, generator = record.draws[-1] if record.draws else (None, None, None)
    clamp_term, clamp_input, low, high = record.clamp or (None, None, 0.0, 0.0)
    sums = outputs if clamp_input is None else [*outputs, clamp_input]
    terms = {term: None for item in sums for term in item.weights if term is not noise_term and term is not clamp_term}
    if not terms.keys() <= proxies.input_indices.keys() or any(draw[2] is not generator for draw in record.draws):
        raise FusionFallback("it uses two draws of noise")
    if not (0 < len(terms) <= MAX_INPUTS and 0 < len(outputs) <= MAX_OUTPUTS):
        limits = f"1 to {MAX_INPUTS} inputs and 1 to {MAX_OUTPUTS} outputs"
        raise FusionFallback(f"combine takes {limits}, got {len(terms)} and {len(outputs)}")
    indices = tuple([proxies.input_indices[term] for term in terms])
    shape, (device, *other_devices) = outputs[0].shape, {proxies.leaves[index].device for index in indices}
    if other_devices or any(item.shape != shape for item in (*sums, *(draw[1] for draw in record.draws))):
        raise FusionFallback("its tensors differ in shape or device")
    if type(generator) is list:
        if len(generator) not in (1, shape[0]):
            raise FusionFallback("the generators are not one per sample")
        generator = generator[0] if len(generator) == 1 else generator
    elif generator is not None and type(generator) is not ForbiddenProxy:
        raise FusionFallback(f"generator is a {type(generator).__name__}")

    # Indexed by sample, sum and term.
    columns: list[Any] = [*terms, noise_term, clamp_term]
    samples: Any = [[[item.weights.get(term, 0.0) for term in columns] for item in sums]]
    flat = [weight for weights in samples[0] for weight in weights]
    if np.ndarray in map(type, flat):
        array = np.array(np.broadcast_arrays(*flat)).T.reshape(-1, len(sums), len(columns))
        samples, flat = array.tolist(), array.ravel().tolist()
    if not all(abs(weight) <= _FLOAT32_MAX for weight in flat):
        # Only the first sum is certain to be the result: the library may clamp or discard the others.
        is_result_finite = all(math.isfinite(weight) for sample in samples for weight in sample[0])
        raise (FusionFallback if is_result_finite else NotFinite)("a coefficient is not finite")
    rows = []
    for sample in samples:
        groups = tuple([Weights(tuple(weights[:-2]), *weights[-2:]) for weights in sample])
        rows.append((groups[: len(outputs)], None if clamp_input is None else Clamp(groups[-1], low, high)))
    return CombineLaunch(
        get_inputs=make_item_getter(indices),
        rows=rows,
        dtypes=intern_value(tuple([item.dtype for item in outputs])),
        draws=tuple([draw[0].dtype for draw in record.draws]),
        generator_index=None if generator is None else proxies.indices[id(generator)],
        cuda_device=device if device.type == "cuda" else None,
    )

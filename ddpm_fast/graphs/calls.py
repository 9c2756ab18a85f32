"""Replaying a function call, whose arguments and result the caller owns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, TypeVar, cast

from torch import Tensor

from ddpm_fast.graphs.arguments import CallArguments
from ddpm_fast.graphs.cache import GraphCache
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback, get_context_fallback_reason

T = TypeVar("T")


def call_with_graph(
    cache: GraphCache,
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    fallback_reason: str | None = None,
) -> T:
    """Return `function(*args, **kwargs)`, by replay if possible. With a `fallback_reason`, the call is eager."""
    if get_ident() in cache.active_threads:  # a nested call: through super(), or inside the graph of `sample`
        return function(*args, **kwargs)
    try:
        arguments = CallArguments((args, kwargs))
        fallback_reason = get_context_fallback_reason(arguments.device) or fallback_reason
    except GraphFallback as fallback:
        fallback_reason = str(fallback)
    if fallback_reason:
        cache.calls.record_fallback(fallback_reason)
        cache.active_threads.append(get_ident())
        try:
            return function(*args, **kwargs)
        finally:
            cache.active_threads.remove(get_ident())
    key = id(getattr(function, "__func__", function)), arguments.key
    with cache.acquire_graph(key, arguments.device, lambda: _CallComputation(function, arguments), wait=True) as graph:
        graph.computation.current_arguments = arguments
        try:
            graph.drop_if_stale()
            return cast(T, graph.run())
        finally:
            del graph.computation.current_arguments


class _CallComputation(Computation):
    def __init__(self, function: Callable[..., object], arguments: CallArguments[Any]) -> None:
        self.device, self._function = arguments.device, function
        self.reads = getattr(function, "__self__", None), function, *arguments.objects  # paths start at the module
        self._buffers: list[Tensor] = []

    def run_eager(self) -> object:
        args, kwargs = self.current_arguments.tree
        return self._function(*args, **kwargs)

    def load_inputs(self) -> None:
        self._buffers = self._buffers or self.current_arguments.allocate_buffers()
        self.current_arguments.copy_to(self._buffers)

    def compute(self) -> object:
        args, kwargs = self.current_arguments.replace_tensors(self._buffers)
        return self._function(*args, **kwargs)

"""The graphs of a model, by key, with least-recently-used eviction."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from ddpm_fast.graphs import cuda
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import get_global_settings
from ddpm_fast.graphs.graph import Graph
from ddpm_fast.graphs.reachability import Untracked
from ddpm_fast.reports import Replays

C = TypeVar("C", bound=Computation)

MAX_CAPTURED_GRAPHS = 4  # per cache; each holds the memory of one call's activations
MAX_UNCAPTURED_GRAPHS = 8  # per cache; these are in warm-up, or have fallen back
BREAK_EVEN_REPLAY_COUNT = 16  # replays that amortize the time of a capture
MAX_BACKOFF_RUN_COUNT = 1024
CACHE_ATTRIBUTE = "_ddpm_fast_graph_cache"

_caches: weakref.WeakSet[GraphCache] = weakref.WeakSet()
_lock = threading.RLock()


class GraphCache(Untracked):
    """The graphs of one model, and the counts of its replays and fallbacks."""

    def __init__(self, owner: object = None) -> None:
        self.owner_id, self.calls = id(owner), Replays()
        self.backoff_run_count = 1  # eager runs before a capture
        self.active_threads: list[int] = []  # those inside a call of the model
        self.graphs: dict[Hashable, Graph[Any]] = {}  # the least recently used first
        with _lock:
            _caches.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # a copy or a pickle of the model gets no graphs, and doesn't need this package

    def __len__(self) -> int:
        """The number of captured graphs."""
        return sum(graph.captured is not None for graph in list(self.graphs.values()))

    @contextmanager
    def acquire_graph(
        self, key: Hashable, device: torch.device, make_computation: Callable[[], C], wait: bool = False
    ) -> Iterator[Graph[C]]:
        """Lock the graph for `key`. If another thread holds it, yield a new graph that isn't cached.

        With `wait`, block for a graph that is only being replayed.
        """
        key = key, get_global_settings(device)
        with _lock:
            cached = self.graphs.pop(key, None)
            graph = self.graphs[key] = cached or Graph(make_computation(), self)
        if not graph.lock.acquire(blocking=wait and graph.fallback_reason is None):
            graph = Graph(make_computation(), self)
            graph.lock.acquire()
        was_ready = graph.fallback_reason is None
        self.active_threads.append(threading.get_ident())
        try:
            yield graph
        except torch.OutOfMemoryError:
            free_caches()  # so that the caller's retry has all the memory that it would have without graphs
            raise
        finally:
            self.active_threads.remove(threading.get_ident())
            graph.lock.release()
            if not was_ready:
                self._evict_graphs()

    def adjust_backoff(self, replay_count: int) -> None:
        """Double the backoff if a discarded graph's `replay_count` didn't amortize its capture, and else halve it."""
        factor = 0.5 if replay_count >= BREAK_EVEN_REPLAY_COUNT else 2
        self.backoff_run_count = min(max(int(self.backoff_run_count * factor), 1), MAX_BACKOFF_RUN_COUNT)

    def drop_stale_graphs(self) -> None:
        """Drop the graphs of a modified model, which would hold its old weights until their next use."""
        with _lock:
            for key, graph in list(self.graphs.items()):
                if graph.lock.acquire(blocking=False):
                    if graph.snapshot and graph.snapshot.find_change():
                        del self.graphs[key]
                    graph.lock.release()

    def _evict_graphs(self) -> None:
        with _lock:
            for key in [key for key, graph in self.graphs.items() if graph.captured][:-MAX_CAPTURED_GRAPHS]:
                self.adjust_backoff(self.graphs.pop(key).replay_count)
            for key in [key for key, graph in self.graphs.items() if not graph.captured][:-MAX_UNCAPTURED_GRAPHS]:
                del self.graphs[key]


def get_cache(model: object) -> GraphCache:
    """The cache of a module or of its bound method. Any other callable can't store one, and gets a new cache."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return GraphCache()
    with _lock:
        if (cache := find_cache(owner)) is None:
            # Graphs refer to the module, so an entry in a weak dictionary would never be collected.
            cache = vars(owner)[CACHE_ATTRIBUTE] = GraphCache(owner)
        return cache


def find_cache(module: nn.Module) -> GraphCache | None:
    cache = vars(module).get(CACHE_ATTRIBUTE)
    return cache if isinstance(cache, GraphCache) and cache.owner_id == id(module) else None  # not a shallow copy's


def free_caches(modules: Iterable[nn.Module] | None = None) -> None:
    """Free the graphs of `modules`, or all graphs."""
    with _lock:
        for cache in list(_caches if modules is None else map(find_cache, modules)):
            if cache is not None:
                cache.graphs.clear()
                cache.backoff_run_count = 1
    cuda.release_memory()

"""The caches of a patched object, which are stored outside it so that copies and pickles don't carry them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast._torch import is_intercepted
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.patching.array_cache import CachedArray
from ddpm_fast.isolation import run_isolated
from ddpm_fast.tables.table import Table

_BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

# A TableBuilder's last result: its options, the arrays that native code checks, a check for each of the others, and
# the table. A NamedTuple would unpack slowly.
_LastLookup = tuple[
    tuple[Hashable, ...], list[tuple[str, Tensor, bytes]], list[tuple[str, Callable[[object], bool]]], Table
]


class PatchState:
    """It must hold no strong reference to the object, which would then never be freed."""

    def __init__(self, owner: weakref.ref[object]) -> None:
        self.owner = owner
        self.cached_arrays: dict[str, CachedArray] = {}
        self.last_lookups: dict[object, _LastLookup] = {}  # by TableBuilder
        self.cache: dict[Hashable, Any] = {}  # for the adapter


states: dict[int, PatchState] = {}  # by the object's id


def get_state(obj: object) -> PatchState:
    key, drop = id(obj), states.pop
    return states.get(key) or states.setdefault(key, PatchState(weakref.ref(obj, lambda _: drop(key, None))))


def drop_state(obj: object) -> None:
    states.pop(id(obj), None)


def refresh_host_copies(scheduler: object) -> None:
    """Copy a scheduler's timesteps, and its other cached arrays that are on a GPU, to the host."""
    state = get_state(scheduler)
    for name in {"timesteps", *state.cached_arrays}:
        array = getattr(scheduler, name, None)
        if isinstance(array, Tensor) and not array.is_cpu and not array.requires_grad:
            state.cached_arrays.pop(name, None)
            state.last_lookups.clear()
            get_cached_array(scheduler, name)


def get_cached_array(obj: object, name: str) -> CachedArray | None:
    """A current host copy of the attribute `name`. None if it has no values, like a fake or meta tensor."""
    array, cached_arrays = getattr(obj, name), (states.get(id(obj)) or get_state(obj)).cached_arrays
    cached: CachedArray | None = cached_arrays.get(name)
    if cached is not None and cached.matches(array):
        return cached
    if not isinstance(array, np.ndarray) and (not is_base_tensor(require_constant(name, array)) or array.is_meta):
        return None
    copy = partial(CachedArray, array)
    cached = cached_arrays[name] = run_isolated(copy) if is_intercepted() else copy()
    return cached


def is_base_tensor(value: object) -> bool:
    """Whether `value` is a tensor, and not of a subclass that could override its ops."""
    return type(value) in _BASE_TENSOR_TYPES


def require_constant(name: str, array: object) -> Tensor:
    if not isinstance(array, Tensor):
        raise FusionFallback(f"{name} is a {type(array).__name__}, not a tensor")
    # In a backward pass through a whole table, the square roots of unused rows would give 0 * inf.
    if array.requires_grad and torch.is_grad_enabled():
        raise FusionFallback(f"{name} needs a gradient")
    return array

"""Coefficient tables that are built from a library object's arrays, and rebuilt when those change."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from ddpm_fast._native import are_arrays_unchanged
from ddpm_fast._torch import is_traced
from ddpm_fast.integrations.patching import array_cache
from ddpm_fast.integrations.patching.state import PatchState, get_cached_array, get_state, require_constant, states
from ddpm_fast.tables.table import AnyTable, Table, TableCache, TracedTable, cast_saturating

Arrays = dict[str, Tensor]  # by attribute name

_tables = TableCache()  # keyed by value, so objects with equal settings share a table


class TableBuilder:
    """`build(arrays, *options)` returns the rows, from the attributes listed in `names`.

    With `signed`, the rows are for the timesteps -T ... T - 1, since the library accepts negative indices.
    """

    def __init__(self, build: Callable[..., Tensor], names: str, *, signed: bool = True) -> None:
        self.build, self.names, self.signed = build, tuple(names.split()), signed

    def get_table(self, obj: object, *options: Hashable) -> AnyTable:
        if is_traced():
            return self._build_traced_table(obj, options)
        state = states.get(id(obj)) or get_state(obj)
        if last_lookup := state.last_lookups.get(self):
            last_options, native_entries, checks, table = last_lookup
            attributes = obj.__dict__
            arrays = attributes.get("_buffers") or attributes  # nn.Module.__getattr__ is slow
            if last_options == options and are_arrays_unchanged(arrays, native_entries):
                for name, matches in checks:
                    if not matches(arrays.get(name)):
                        break
                else:
                    return table
        return self._look_up_table(obj, state, options)

    def _look_up_table(self, obj: object, state: PatchState, options: tuple[Hashable, ...]) -> AnyTable:
        if _is_broadcast(obj, state, self.names[0]):
            return self._build_traced_table(obj, options)
        copies = {name: cached for name in self.names if (cached := get_cached_array(obj, name))}
        if not copies.keys() >= set(self.names):
            return self._build_traced_table(obj, options)
        key = (self, options, *[cached.key for cached in copies.values()])
        table: Table | None = _tables.get(key)
        if table is None:
            arrays = {name: cached.values for name, cached in copies.items()}
            table = _tables.put(key, Table(lambda: self.build(arrays, *options), self._get_first_timestep(arrays)))
        native_entries = [(name, *cached.native_entry) for name, cached in copies.items() if cached.native_entry]
        checks = [(name, cached.matches) for name, cached in copies.items() if not cached.native_entry]
        state.last_lookups[self] = options, native_entries, checks, table
        return table

    def _build_traced_table(self, obj: object, options: tuple[Hashable, ...]) -> TracedTable:
        arrays = {}
        for name in self.names:
            array = getattr(obj, name)
            arrays[name] = torch.from_numpy(array) if isinstance(array, np.ndarray) else require_constant(name, array)

        def build_rows(device: torch.device, dtype: torch.dtype) -> Tensor:
            moved = {name: array.to(device, non_blocking=device.type == "cuda") for name, array in arrays.items()}
            return cast_saturating(self.build(moved, *options), dtype)

        return TracedTable(build_rows, self._get_first_timestep(arrays))

    def _get_first_timestep(self, arrays: Arrays) -> int:
        return -int(arrays[self.names[0]].shape[0]) if self.signed else 0


def _is_broadcast(obj: object, state: PatchState, name: str) -> bool:
    """Whether a GPU buffer was overwritten during distributed training, where a host copy would cost a sync per step.

    DistributedDataParallel overwrites every buffer in each forward with gradients.
    """
    if not (torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    cached, buffer = state.cached_arrays.get(name), vars(obj).get("_buffers", {}).get(name)
    if cached is None or not isinstance(buffer, Tensor) or array_cache.is_in_host_memory(buffer):
        return False
    return cached.array is buffer and not cached.matches(buffer)

"""The result of tracing a call: at most one launch, then the changes that the library would make to the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_capturing
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.tables.combination import Clamp, Weights, build_row
from ddpm_fast.tables.table import Table

# A plan refers to objects by their index in a list, the pool. It starts as the call's leaves (the tensors, lists and
# generators that `build_call_key` visited). The launch's outputs, the constants and new containers are appended.
Pool = list[Any]
ItemGetter = Callable[[Pool], Sequence[Any]]
T = TypeVar("T", bound=Hashable)

CAPTURING_REASON = "a CUDA graph is being captured"


@lru_cache(maxsize=1024)
def intern_value(value: T) -> T:
    """One object for equal parts of plans. A long chain's plans would otherwise outgrow the CPU's cache."""
    return value


@lru_cache(maxsize=1024)
def make_item_getter(indices: tuple[int, ...]) -> ItemGetter:
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


@dataclass(slots=True)
class CombineLaunch:
    """One call of `engine.combine`."""

    get_inputs: ItemGetter
    rows: Sequence[tuple[tuple[Weights, ...], Clamp | None]]  # the outputs' weights and the clamp: one, or per sample
    dtypes: tuple[torch.dtype, ...]  # of the outputs
    draws: tuple[torch.dtype, ...]  # the last is the noise, and the others only advance the generator
    generator_index: int | None
    cuda_device: torch.device | None
    row_by_timestep: dict[float, int] | None = None  # set by `noising`
    table: Table | None = None  # built on first use, since `sample` reads only `rows`

    def _build_table(self) -> Table:
        with torch.inference_mode(False):
            self.table = Table.from_rows([build_row(*row) for row in self.rows])
        return self.table

    def run(self, pool: Pool, row_indices: Tensor | int | None = None) -> Sequence[Tensor]:
        """`row_indices` selects each sample's row. By default, sample i takes row i, or the only row."""
        inputs, table = self.get_inputs(pool), self.table or self._build_table()
        if self.cuda_device and is_capturing(self.cuda_device):
            raise FusionFallback(CAPTURING_REASON)  # the graph could outlive this plan's table
        if row_indices is None:
            row_indices = 0 if len(self.rows) == 1 else torch.arange(len(self.rows), device=inputs[0].device)
        if not self.draws:
            return engine.combine(table, inputs, row_indices, outputs=self.dtypes)
        generator = None if self.generator_index is None else pool[self.generator_index]
        for dtype in self.draws[:-1]:
            engine.discard_noise(inputs[0], (generator, dtype))
        return engine.combine(table, inputs, row_indices, outputs=self.dtypes, draw=(generator, self.draws[-1]))


@dataclass(slots=True)
class CallPlan:
    launch: CombineLaunch | None
    constants: Sequence[object]
    builders: Sequence[tuple[Callable[[Any], object], ItemGetter]]  # of new lists, tuples and output objects
    list_updates: Sequence[tuple[int, ItemGetter]]  # the lists that the library mutates
    attribute_updates: Sequence[tuple[str, int]]
    messages: Sequence[Callable[[], object]]
    result_index: int

    def run(self, pool: Pool, attributes: dict[str, Any], outputs: Sequence[Tensor] | None = None) -> Any:
        """`attributes` is the scheduler's `__dict__`. It is updated last, so that an error leaves it unchanged."""
        for emit_message in self.messages:
            emit_message()
        if self.launch:
            pool += outputs or self.launch.run(pool)
        pool += self.constants
        for build, get_items in self.builders:
            pool.append(build(get_items(pool)))
        for index, get_items in self.list_updates:
            pool[index][:] = get_items(pool)
        for name, index in self.attribute_updates:
            attributes[name] = pool[index]
        return pool[self.result_index]

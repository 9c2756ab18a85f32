"""A schedule's tables under torch.compile.

A compiled graph identifies its schedule by a hash of its values and guards on that hash, so it never uses stale rows.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch

from ddpm_fast._torch import assume_constant_result
from ddpm_fast.tables.table import TracedTable

if TYPE_CHECKING:
    from ddpm_fast.schedules.schedule import Schedule

RowBuilder = Callable[..., torch.Tensor]

_live_schedules: dict[str, weakref.WeakSet[Schedule]] = {}  # by hash


def register_schedule(schedule: Schedule, key: str) -> None:
    _live_schedules.setdefault(key, weakref.WeakSet()).add(schedule)
    weakref.finalize(schedule, _remove_unused_key, key)


def make_traced_table(schedule: Schedule, key: str, build: RowBuilder, options: tuple[Hashable, ...]) -> TracedTable:
    # A float may be symbolic here. Its hex form is a constant, with a guard.
    constants = tuple(float.fromhex(option.hex()) if isinstance(option, float) else option for option in options)
    return TracedTable(lambda device, dtype: getattr(schedule, _publish_rows(key, build, constants, device, dtype)))


def _remove_unused_key(key: str) -> None:
    if not list(_live_schedules.get(key, ())):
        _live_schedules.pop(key, None)


@assume_constant_result
def _publish_rows(
    key: str, build: RowBuilder, options: tuple[Hashable, ...], device: torch.device, dtype: torch.dtype
) -> str:
    """Store rows in an attribute, which becomes a graph input, and return its name. Runs once, while Dynamo traces."""
    schedules = list(_live_schedules[key])
    rows = schedules[0].get_table(build, *options).get_rows(device, dtype)
    name = f"_rows_{id(rows)}"
    for schedule in schedules:
        vars(schedule)[name] = rows
    return name

"""Tables: one row of coefficients per timestep, cached on each device that uses it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ddpm_fast._torch import get_raw_stream, is_capturing, is_intercepted, is_traced
from ddpm_fast.isolation import run_isolated
from ddpm_fast.tables import columns
from ddpm_fast.tables.captured import keep_for_graph

T = TypeVar("T")
CPU = torch.device("cpu")


class TimestepError(ValueError, IndexError):
    """A timestep that the schedule has no step for."""


def cast_saturating(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in `dtype`. Finite values saturate, since 0 times an overflowed value would be NaN."""
    largest = min(torch.finfo(dtype).max, torch.finfo(rows.dtype).max)
    return torch.where(rows.isinf(), rows, rows.clamp(-largest, largest)).to(dtype)


class Table:
    """Rows for the timesteps `first`, `first + 1`, ..., from `build() -> (rows, width)`.

    In a `continuous` table a timestep is any number in that range, and its row is interpolated linearly.
    """

    def __init__(self, build: Callable[[], Tensor], first: int = 0, *, continuous: bool = False) -> None:
        self._initialize(run_isolated(lambda: build().detach().to(CPU, torch.float64).numpy()), first, continuous)

    @classmethod
    def from_rows(cls, rows: ArrayLike, *, continuous: bool = False) -> Table:
        """A table of the given numbers, for the timesteps 0, 1, ..."""
        table = cls.__new__(cls)
        table._initialize(np.array(rows, dtype=np.float64), 0, continuous)
        return table

    def _initialize(self, rows: NDArray[np.float64], first: int, continuous: bool) -> None:
        """`csrc/python/timesteps.h` reads the public attributes."""
        self._rows, self._copies = rows, dict[tuple[torch.device, torch.dtype], Tensor]()
        self._recorded_streams: set[tuple[int, int]] = set()  # (id of a copy, CUDA stream)
        self.first, self.continuous = first, continuous
        self.usable = frozenset((first + np.flatnonzero(rows[:, columns.STATUS] == columns.USABLE)).tolist())
        self.all_usable = len(self.usable) == len(rows)
        self.host_rows = self.get_rows(CPU, torch.float32)

    def get_rows(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The rows on `device`. Only the first call for a device copies anything."""
        rows = self._copies.get((device, dtype))
        if rows is None:

            def copy() -> Tensor:
                return cast_saturating(torch.from_numpy(self._rows), dtype).to(device).contiguous()

            is_safe_context = device == CPU and not (
                is_traced() or is_intercepted() or torch.is_inference_mode_enabled()
            )
            rows = self._copies.setdefault((device, dtype), copy() if is_safe_context else run_isolated(copy))
        if is_capturing(device):
            keep_for_graph(rows)
        elif rows.is_cuda and (stream := get_raw_stream(rows.get_device())):  # stream 0 allocated the rows
            self._record_stream(rows, stream)
        return rows

    def _record_stream(self, rows: Tensor, stream: int) -> None:
        """Once `rows` is freed, the allocator waits for the work queued on `stream` before it reuses the memory."""
        if (id(rows), stream) not in self._recorded_streams:
            run_isolated(partial(rows.record_stream, torch.cuda.current_stream(rows.device)))
            self._recorded_streams.add((id(rows), stream))

    def get_kernel_rows(self, x: Tensor) -> Tensor:
        """The rows for a kernel that runs on `x`."""
        return self.get_rows(x.device, torch.float32)

    def check(self, t: float) -> None:
        last = self.first + len(self._rows) - 1
        if not (self.first <= t <= last if self.continuous else t in self.usable):
            raise self.make_timestep_error(t)

    def make_timestep_error(self, t: float) -> TimestepError:
        """The error for a timestep that has no usable row."""
        last = self.first + len(self._rows) - 1
        if not self.first <= t <= last:
            return TimestepError(f"timestep {t} is outside the schedule's range {self.first}..{last}")
        status = self._rows[int(t) - self.first, columns.STATUS]
        if status == columns.UNBOUNDED:
            return TimestepError(
                f"timestep {t} has so little signal that x0 from a predicted epsilon is too large to compute: "
                "use v-prediction, or clip to a finite range"
            )
        if status == columns.NO_SIGNAL:
            return TimestepError(
                f"timestep {t} has zero SNR, so a predicted epsilon says nothing about x0: "
                "use v-prediction, or turn clipping on"
            )
        return TimestepError(f"timestep {t} is not one of the respaced schedule's timesteps")


class TracedTable:
    """Rows that are owned by a graph that is being traced, or by the caller of a registered op."""

    usable: frozenset[int] = frozenset()  # the graph or the kernel checks the timestep
    all_usable = False
    host_rows: Tensor | None = None

    def __init__(
        self, get_rows: Callable[[torch.device, torch.dtype], Tensor], first: int = 0, *, continuous: bool = False
    ) -> None:
        self.get_rows, self.first, self.continuous = get_rows, first, continuous

    def get_kernel_rows(self, x: Tensor) -> Tensor:
        return self.get_rows(x.device, torch.float32)


AnyTable = Table | TracedTable


class TableCache(dict[Hashable, Any]):
    """A dict that is emptied when full, so that sweeping an option such as eta can't leak."""

    MAX_SIZE = 64

    def put(self, key: Hashable, value: T) -> T:
        if len(self) >= self.MAX_SIZE:
            self.clear()
        self[key] = value
        return value

"""Keeping alive the tables that a CUDA graph reads, since it holds only their addresses."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_capture = threading.local()
_captured_by_others: dict[int, Tensor] = {}  # never released, since those graphs' lifetimes are unknown


def keep_for_graph(rows: Tensor) -> None:
    getattr(_capture, "rows", _captured_by_others)[id(rows)] = rows


@contextmanager
def collect_captured() -> Iterator[list[Tensor]]:
    """On exit, the list has the tables that this thread's CUDA graph captures read, for the graph to keep."""
    outer, collected = getattr(_capture, "rows", _captured_by_others), list[Tensor]()
    _capture.rows = {}
    try:
        yield collected
    finally:
        collected += _capture.rows.values()
        _capture.rows = outer

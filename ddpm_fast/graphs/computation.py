"""The interface of what a graph captures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ddpm_fast.graphs.arguments import CallArguments


class Computation(ABC):
    """A computation over static buffers."""

    device: torch.device
    reads: Sequence[object] = ()  # the model, and any other object whose modification makes a graph stale
    writes: Sequence[Tensor] = ()  # the buffers that `compute` updates in place
    current_arguments: CallArguments[Any] = CallArguments(())  # the caller's, which `run_eager` uses, during a run

    @abstractmethod
    def compute(self) -> object:
        """The captured function. It returns tensors and primitives, in any tree of tuples, lists and dicts."""

    def load_inputs(self) -> None:  # noqa: B027
        """Fill the buffers, before `compute` is captured or replayed."""

    def run_eager(self) -> object:
        """Compute the result that a replay must equal."""
        return self.compute()

    @contextmanager
    def revert_writes(self) -> Iterator[None]:
        saved = [buffer.clone() for buffer in self.writes]
        try:
            yield
        finally:
            for buffer, copy in zip(self.writes, saved, strict=True):
                buffer.copy_(copy)

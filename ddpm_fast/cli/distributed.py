"""Shards a command's work across the processes that torchrun starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

# Timeout of all_reduce across ranks. Effectively infinite: torchrun terminates all ranks if one fails.
PROCESS_GROUP_TIMEOUT = timedelta(days=24)  # under 2^31 milliseconds


class Shard(NamedTuple):
    rank: int
    world_size: int

    def get_indices(self, count: int) -> range:
        """The indices in `range(count)` that this rank processes."""
        return range(self.rank, count, self.world_size)

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over all ranks. Also a barrier."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values


def get_shard() -> Shard:
    launched = dist.is_available() and dist.is_torchelastic_launched()
    return Shard(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else Shard(0, 1)


@contextmanager
def open_process_group() -> Iterator[Shard]:
    """Initialize the process group that `Shard.all_reduce` needs, and destroy it on exit."""
    shard = get_shard()
    if shard.world_size > 1:
        dist.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield shard
    finally:
        if shard.world_size > 1:
            dist.destroy_process_group()

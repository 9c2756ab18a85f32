"""Launch plans: everything about a call that depends on its layout alone, computed once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor

# The largest offset for 32-bit indices. The margin covers the masked lanes of the last block.
MAX_INT32_OFFSET = 2**31 - 2**20

# A stride per dimension, each in a tuple of its own. An empty tuple marks a broadcast dimension at compile time.
Strides = tuple[tuple[int, ...], ...]


@dataclass
class Launch:
    """One kernel launch. The kernel's parameters are the pointers in `pointer_names`, then `arguments`."""

    kernel: Any
    program_count: int
    pointer_names: tuple[str, ...]  # fields of the call, "out", "second_out" or "workspace"
    arguments: tuple[object, ...]
    warp_count: int

    def run_jit(self, tensors: Mapping[str, Tensor | None]) -> Any:
        """Launch through Triton's JIT, which specializes and compiles. Returns the compiled kernel."""
        pointers = [tensors[name] for name in self.pointer_names]
        return self.kernel[(self.program_count,)](*pointers, *self.arguments, num_warps=self.warp_count)

    def bind_compiled(self, compiled: Any, names: Sequence[str]) -> BoundLaunch:
        """Skip the JIT's specialization and launch hooks, which take longer than the eager ops that a kernel replaces.

        `names` is the order of the addresses in later calls. Inductor calls `compiled.run` in the same way.
        """
        select_addresses = itemgetter(*map(names.index, self.pointer_names))
        handles = (compiled.function, compiled.packed_metadata, None, None, None)
        return partial(compiled.run, self.program_count, 1, 1), handles, select_addresses, self.arguments


BoundLaunch = tuple[Callable[..., None], tuple[object, ...], Callable[..., Any], tuple[object, ...]]


@dataclass
class Plan:
    launches: list[Launch]
    workspace_size: int = 0  # in float32 elements


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def get_extent(tensor: Tensor) -> int:
    """The number of elements from the tensor's first address to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def needs_int64(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and get_extent(tensor) > MAX_INT32_OFFSET for tensor in tensors)


def merge_dimensions(
    out: Tensor, operands: Sequence[Tensor | None], *, keep_last: bool = False
) -> tuple[list[int], list[Strides]] | None:
    """Describe `out` and the operands, which broadcast to it, as (batch, row, column), in `out`'s memory order.

    Returns the three sizes and the strides of each operand and then of `out`, or None if more dimensions remain. With
    `keep_last` the columns are exactly the last dimension. The batch stride is never empty, so that a batch of one
    and a larger batch share a compiled kernel.
    """
    tensors = [*operands, out]
    strides = [(0,) * out.ndim if tensor is None else tensor.expand(out.shape).stride() for tensor in tensors]
    dimensions = [(size, [item[dim] for item in strides]) for dim, size in enumerate(out.shape)]
    last = [dimensions.pop()] if keep_last else []
    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted(dimensions, key=lambda dimension: -dimension[1][-1]):
        if size == 1:
            continue
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    merged += last
    if len(merged) > 3:
        return None
    merged = [(1, [0] * len(tensors))] * (3 - len(merged)) + merged
    return [size for size, _ in merged], [
        () if tensor is None else _pack_strides(*(steps[index] for _, steps in merged), is_out=index == len(operands))
        for index, tensor in enumerate(tensors)
    ]


def _pack_strides(batch_stride: int, row_stride: int, column_stride: int, *, is_out: bool) -> Strides:
    return (batch_stride,), *((stride,) if stride or is_out else () for stride in (row_stride, column_stride))

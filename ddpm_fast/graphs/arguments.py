"""The arguments or the result of a call: their cache key, and their tensors' static buffers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from ddpm_fast._torch import tree_flatten, tree_unflatten
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.reachability import BASE_TENSOR_TYPES, PRIMITIVE_TYPES, make_value_key

T = TypeVar("T")


class CallArguments(Generic[T]):
    """A tree of tuples, lists and dicts. `key` has its tensors' layouts, its primitives and its other objects' ids.

    `device` defaults to that of the first tensor that isn't on the CPU.
    """

    def __init__(self, tree: T, device: torch.device | None = None) -> None:
        self.tree = tree
        self._leaves, self._structure = tree_flatten(tree)
        self.tensors: list[Tensor] = []  # without duplicates
        self.objects: list[object] = []
        self._tensor_indices: dict[int, int] = {}
        self.key: Hashable = (self._structure, *map(self._register_leaf, self._leaves))
        devices = [tensor.device for tensor in self.tensors if not tensor.is_cpu]
        self.device = device or (devices[0] if devices else torch.device("cpu"))
        for other in devices:
            if other != self.device:
                raise GraphFallback(f"the arguments are on both {self.device} and {other}")

    @property
    def host_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.device != self.device]

    def allocate_buffers(self) -> list[Tensor]:
        """Uninitialized tensors on `device`. They have the arguments' strides, which select the model's kernels."""
        return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self.device) for x in self.tensors]

    def copy_to(self, buffers: Sequence[Tensor]) -> None:
        for buffer, tensor in zip(buffers, self.tensors, strict=True):
            if 0 in tensor.stride():  # torch rejects a write to an expanded tensor
                index = tuple(slice(None if stride else 1) for stride in tensor.stride())
                buffer, tensor = buffer[index], tensor[index]
            if tensor.is_cpu and tensor.numel() == 1 and not buffer.is_cpu:
                buffer.fill_(tensor.reshape(()))  # by value: a host-to-device copy would synchronize
            else:
                buffer.copy_(tensor)

    def replace_tensors(self, tensors: Sequence[Tensor]) -> T:
        """A copy of the tree, with `tensors` substituted for `self.tensors`."""
        leaves = [tensors[self._tensor_indices[id(x)]] if isinstance(x, Tensor) else x for x in self._leaves]
        return cast(T, tree_unflatten(leaves, self._structure))

    def _register_leaf(self, leaf: object) -> Hashable:
        if isinstance(leaf, PRIMITIVE_TYPES):
            return make_value_key(leaf)
        if not isinstance(leaf, Tensor):
            self.objects.append(leaf)
            return id(leaf)
        if type(leaf) not in BASE_TENSOR_TYPES or leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            raise GraphFallback(f"an argument or a result is a {type(leaf).__name__} that isn't a dense base tensor")
        index = self._tensor_indices.setdefault(id(leaf), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(leaf)
        return index, leaf.shape, leaf.stride(), leaf.dtype, leaf.device

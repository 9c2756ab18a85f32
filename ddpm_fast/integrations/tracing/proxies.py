"""The proxies that replace a traced call's arguments and the scheduler's attributes, and their mutations."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast._torch import get_version
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryObject
from ddpm_fast.integrations.patching.state import is_base_tensor
from ddpm_fast.integrations.tracing import keys
from ddpm_fast.integrations.tracing.sandbox import PRIMITIVE_TYPES
from ddpm_fast.integrations.tracing.symbols import ForbiddenProxy, SymbolicTensor, Term


class ProxyFactory:
    """Makes one proxy per leaf, which holds exactly what the key records about that leaf."""

    def __init__(self, scheduler: LibraryObject, leaves: Sequence[Any], synchronize: bool, use_float64: bool) -> None:
        self._scheduler, self.leaves, self._synchronize, self._use_float64 = scheduler, leaves, synchronize, use_float64
        self._leaf_indices = {id(leaf): index for index, leaf in enumerate(leaves)}
        self._proxies: dict[int, Any] = {}  # by the leaf's index
        self.indices: dict[int, int] = {}  # in the pool, by the proxy's id
        self.input_indices: dict[Term, int] = {}
        # Each mutable proxy with its initial version, weights or items.
        self._copies: list[tuple[Tensor, int | None]] = []
        self.symbols: list[tuple[SymbolicTensor, object]] = []
        self._lists: list[tuple[list[object], list[object]]] = []

    def get_proxy(self, name: str, value: Any) -> Any:
        if type(value) in PRIMITIVE_TYPES:
            return value
        if type(value) is tuple:
            return tuple([self.get_proxy(name, item) for item in value])
        index = self._leaf_indices[id(value)]
        if index not in self._proxies:
            proxy = self._proxies[index] = self._make_proxy(name, value, index)
            self.indices[id(proxy)] = index
        return self._proxies[index]

    def _make_proxy(self, name: str, value: Any, index: int) -> object:
        kind = type(value)
        if kind is list:
            items = [self.get_proxy(name, item) for item in value]
            self._lists.append((items, items.copy()))
            return items
        if is_base_tensor(value) and value.layout is torch.strided and not value.is_meta:
            if value.ndim < 2:
                copy = self._copy_tensor(name, value)
                copy = copy.double() if self._use_float64 and copy.is_floating_point() else copy
                self._copies.append((copy, get_version(copy)))
                return copy
            term = Term(value.dtype)
            symbol = SymbolicTensor({term: 1.0}, value.shape, term.dtype)
            self.input_indices[term] = index
            self.symbols.append((symbol, symbol.weights))
            return symbol
        if kind is torch.Generator:
            return ForbiddenProxy("it seeds noise of its own, as a Brownian tree does")
        if kind is np.ndarray and not value.dtype.hasobject:
            return np.broadcast_to(value, value.shape)  # a read-only view
        if isinstance(value, np.generic) or (kind is FunctionType and keys.is_pure(value)):
            return value
        raise FusionFallback(f"{name} is a {kind.__name__}, which can't be traced")

    def _copy_tensor(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise FusionFallback(f"{name} needs a gradient")
        if tensor.is_cpu:
            return tensor.clone()
        if content := keys.read_bytes(self._scheduler, tensor, self._synchronize):
            return torch.frombuffer(bytearray(content), dtype=tensor.dtype).reshape(tensor.shape).clone()
        # Most steps never read their timestep. One that does raises on this, and is traced again with `synchronize`.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def check_mutations(self, argument_count: int) -> None:
        """The first `argument_count` symbols are the caller's. A mutated attribute, as in PNDM, becomes an output."""
        if not argument_count:
            raise FusionFallback("its data has fewer than two dimensions")
        mutated = [index for index, (symbol, weights) in enumerate(self.symbols) if symbol.weights is not weights]
        if (mutated and mutated[0] < argument_count) or any(get_version(x) != version for x, version in self._copies):
            raise FusionFallback("it edits a tensor in place")
        for index in mutated:
            del self.indices[id(self.symbols[index][0])]

    def _has_changed(self, old: object, new: object) -> bool:
        return new is not old or (type(new) is SymbolicTensor and id(new) not in self.indices)

    def find_changes(self, before: dict[str, object], after: dict[str, object]) -> dict[str, object]:
        if not before.keys() <= after.keys():
            raise FusionFallback("it deletes an attribute")
        return {name: new for name, new in after.items() if name not in before or self._has_changed(before[name], new)}

    def find_mutated_lists(self) -> list[list[object]]:
        return [new for new, old in self._lists if len(new) != len(old) or any(map(self._has_changed, old, new))]

"""Batch operations on a model's nested keyword arguments."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Keywords = Mapping[str, object]


def select_samples(cond: Keywords, indices: Tensor, batch_size: int) -> Keywords:
    """`cond` with the rows `indices` of every per-sample value."""

    def select_rows(path: str, value: Any) -> object:
        if not _is_per_sample(value, batch_size):
            return value
        if isinstance(value, list):
            return [value[index] for index in indices.tolist()]
        return value[indices if isinstance(value, Tensor) else indices.numpy()]

    return {name: _map_leaves(select_rows, name, value) for name, value in cond.items()}


def concatenate_batches(uncond: Keywords, cond: Keywords, batch_size: int) -> Keywords:
    """The keywords of one call on twice the batch, with the unconditional half first. `uncond` overrides `cond`."""
    for name in uncond.keys() - cond.keys():
        raise ValueError(f"batch_guidance needs {name!r} in cond as well as in uncond")

    def concatenate_rows(path: str, second: Any, first: Any) -> object:
        halves = first, second
        if type(first) is type(second) and all(_is_per_sample(half, batch_size) for half in halves):
            if isinstance(first, list):
                return first + second
            if isinstance(first, np.ndarray) and first.shape == second.shape:
                return np.concatenate(halves)
        if first is second and not _is_per_sample(first, batch_size):
            return first
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if first.shape[1:] == second.shape[1:] and {first.shape[:1], second.shape[:1]} <= {(1,), (batch_size,)}:
                return torch.cat([half.expand(batch_size, *half.shape[1:]) for half in halves])
        elif isinstance(first, str | float | int | list) and type(first) is type(second) and first == second:
            return first
        shown = [f"shape {tuple(half.shape)}" if isinstance(half, Tensor) else repr(half) for half in halves]
        raise ValueError(
            f"batch_guidance can't put {path} in one batch: it is {shown[0]} in uncond, {shown[1]} in cond"
        )

    return {name: _map_leaves(concatenate_rows, name, value, uncond.get(name, value)) for name, value in cond.items()}


def _is_per_sample(value: object, batch_size: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[:1] == (batch_size,)
    return isinstance(value, list) and len(value) == batch_size and _is_string_list(value)


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _map_leaves(function: Callable[..., object], path: str, tree: object, *others: object) -> object:
    """`tree` with each leaf replaced by `function(path, leaf, *other_leaves)`. Unchanged containers are not copied.

    Where the trees' keys differ, `function` receives the containers themselves.
    """
    children, other_children = _get_children(tree), [_get_children(other) for other in others]
    if not children or any(item.keys() != children.keys() for item in other_children):
        if isinstance(tree, Mapping | tuple) and not tree and all(type(o) is type(tree) and not o for o in others):
            return tree
        return function(path, tree, *others)
    mapped = {
        key: _map_leaves(function, f"{path}[{key!r}]", child, *(item[key] for item in other_children))
        for key, child in children.items()
    }
    changed = {key: child for key, child in mapped.items() if child is not children[key]}
    return _replace_children(tree, changed) if changed else tree


def _get_children(node: object) -> Mapping[Any, object]:
    """Empty for a leaf. A list of strings, such as prompts, is a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple) and not _is_string_list(node):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return vars(node) if isinstance(node, SimpleNamespace) else {}


def _replace_children(node: Any, changed: Mapping[Any, object]) -> object:
    """A copy of `node`, of the same type unless it is a mapping that can't be copied safely."""
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(changed.get(index, item) for index, item in enumerate(node))
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return {**node, **changed}
    result: Any = copy.copy(node)
    for key, child in changed.items():
        if isinstance(node, Mapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # a dataclass may be frozen
    return result

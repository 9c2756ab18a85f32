"""Traversal of the objects that are reachable from a root."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

BASE_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_PYTHON_PRIMITIVE_TYPES = (int, float, complex, str, bytes, type(None), range, Enum)
PRIMITIVE_TYPES = (*_PYTHON_PRIMITIVE_TYPES, np.generic, torch.dtype, torch.device, torch.Size)
_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")  # nn.Module exposes their items as attributes

Child = tuple[str, object, object]  # the format of its path suffix, the key that fills that format, and the object


class Untracked:
    """Base class of this package's bookkeeping objects, which are stored on a model and change at every call."""


def make_value_key(value: object) -> Hashable:
    """Equal only for primitives that a model can't distinguish, unlike 1 and 1.0, or 0.0 and -0.0."""
    return type(value), repr(value) if isinstance(value, (float, complex, np.generic)) else value


def get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def traverse(
    roots: Iterable[tuple[str, object]], get_children: Callable[[Any], Iterable[Child]], visited: dict[int, object]
) -> Iterator[tuple[str, object]]:
    """Yield each object that isn't in `visited`, breadth first, with its shortest path. Primitives are skipped."""
    queue: deque[tuple[str, Iterable[Child]]] = deque([("", (("{}", *root) for root in roots))])
    while queue:
        parent_path, children = queue.popleft()
        for suffix, key, obj in children:
            if id(obj) not in visited and not issubclass(type(obj), PRIMITIVE_TYPES):
                visited[id(obj)], path = obj, parent_path + suffix.format(key)
                yield path, obj
                queue.append((path, get_children(obj)))


def get_members(obj: Any) -> list[Child]:
    """The items of a dict, a list or a tuple, and the instance attributes, with a module's submodules and tensors."""
    cls, attributes = type(obj), get_attributes(obj) or {}
    members: list[Child] = []
    if issubclass(cls, dict):
        members += [("[{!r}]", key, value) for key, value in list(dict.items(obj))]
    elif issubclass(cls, (list, tuple)):
        members += [("[{}]", index, value) for index, value in enumerate(obj)]
    registries = [attributes.get(name, {}) for name in _MODULE_REGISTRIES] if issubclass(cls, torch.nn.Module) else []
    return members + [(".{}", key, value) for names in (*registries, attributes) for key, value in list(names.items())]


def get_attributes(obj: object) -> Mapping[str, Any] | None:
    """The object's `__dict__`, without calling its `__getattr__`."""
    with suppress(AttributeError):
        attributes = vars(obj) if issubclass(type(obj), type) else object.__getattribute__(obj, "__dict__")
        return attributes if isinstance(attributes, Mapping) else None
    return None

"""Finding the objects that a pipeline, a module or a trainer holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace

import torch

from ddpm_fast.graphs import reachability

_LEAF_TYPES = (type, ModuleType, torch.Tensor, reachability.Untracked)
_CONTAINER_TYPES = (dict, list, tuple, SimpleNamespace, torch.nn.Module)
# diffusers' ComponentsManager and accelerate's offloading hooks lead to the components of other pipelines.
_SHARED_ATTRIBUTES = ("_components_manager", "_hf_hook")


def walk_objects(root: object) -> Iterator[tuple[str, object]]:
    """`root` and all that it holds, once each, with the shortest path to it, such as ".policy.scheduler"."""
    return reachability.traverse([("", root)], _get_children, visited={})


def _get_children(obj: object) -> list[reachability.Child]:
    # Loggers, threads and functions lead to everything else in the process.
    if (
        not issubclass(type(obj), _CONTAINER_TYPES)
        and str(type(obj).__module__).partition(".")[0] in sys.stdlib_module_names
    ):
        return []
    return [
        (suffix, key, child)
        for suffix, key, child in reachability.get_members(obj)
        if not issubclass(type(child), _LEAF_TYPES) and not (isinstance(key, str) and key in _SHARED_ATTRIBUTES)
    ]

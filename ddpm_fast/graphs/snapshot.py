"""Detecting a change to the Python state that a captured graph depends on."""

from __future__ import annotations

import gc
import itertools
import random
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast._native import ChangeDetector, Trigger
from ddpm_fast._torch import get_version
from ddpm_fast.graphs import reachability
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.reachability import BASE_TENSOR_TYPES, PRIMITIVE_TYPES, get_package, make_value_key

MAX_ITEMS = 1_000_000  # of all containers; SDXL's UNet has a tenth of that
MAX_COMPARED_ELEMENTS = 1 << 16  # of a CPU tensor; a larger one is compared by its version counter
# Their globals are caches and dispatch state. `get_global_settings` has the settings that select torch's kernels.
RUNTIME_PACKAGES = {"ddpm_fast", "numpy", "torch", "triton", *sys.stdlib_module_names}

# Their objects refer to everything else in the process, and hold no model's settings.
_OPAQUE_PACKAGES = {"_weakrefset", "asyncio", "concurrent", "logging", "multiprocessing", "threading", "weakref"}
_OPAQUE_PACKAGES |= {"_pytest", "triton"}
_OPAQUE_TYPES = (reachability.Untracked, ModuleType, torch.autocast)  # an autocast saves the outer state on entry
# Half of a model's containers. No module call reads them when gradients are disabled.
_IGNORED_ATTRIBUTES = {"_backward_hooks", "_backward_pre_hooks", "_non_persistent_buffers_set", "_state_dict_hooks"}
_IGNORED_ATTRIBUTES |= {"_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}
_BUILTIN_CONTAINER_TYPES = {dict, OrderedDict, list, set, deque}
# `gc.get_referents` returns their contents, as it does the values of `__slots__`.
_REFERRER_TYPES = (list, set, frozenset, deque, CellType, MethodType, partial, staticmethod, classmethod, property)
# How to read the state that objects of these types keep outside any attribute.
_STATE_READERS: dict[type, Callable[[Any], object]] = {
    np.ndarray: lambda array: (array.shape, array.dtype, array.tobytes()),
    bytearray: bytes,
    itertools.count: repr,
    ContextVar: lambda variable: variable.get(None),
    random.Random: lambda source: isinstance(source, random.SystemRandom) or source.getstate(),
    np.random.Generator: lambda source: repr(source.bit_generator.state),
    np.random.RandomState: lambda source: source.get_state()[1].tobytes() + repr(source.get_state()[2:]).encode(),
}
_STATEFUL_TYPES = tuple(_STATE_READERS)


class StateSnapshot:
    """The state that is reachable from `roots`: attributes, items, closures and classes.

    Of a tensor on `device` it saves only the address and layout, since a replay reads the current values. Native code
    selects the entries that may have changed, so `find_change` runs no Python per object.
    """

    def __init__(self, roots: Iterable[tuple[str, object]], device: torch.device) -> None:
        self._device, self._detector, self._item_count = device, ChangeDetector(), 0
        self.objects: dict[int, object] = {}  # by id
        self._entries: list[tuple[str, Callable[[Any], object], Any, Any]] = []  # path, reader, object, saved value
        self._modified: set[int] = set()  # indices of the entries that may differ from their saved values
        self.add_objects(roots)

    def add_objects(self, roots: Iterable[tuple[str, object]]) -> None:
        for path, obj in reachability.traverse(roots, _get_children, self.objects):
            if isinstance(obj, dict):
                self.add_entry(path, _get_items, obj, Trigger.DICT)
            if type(obj) not in _BUILTIN_CONTAINER_TYPES and not _is_opaque(obj):
                self._add_instance(path, obj)
            # `move_to_end`, as on hooks, doesn't write to the underlying dict.
            if _is_referrer(obj) or (type(obj) is OrderedDict and len(obj) > 1):
                self.add_entry(path, _get_referents, obj, Trigger.REFERENTS)

    def add_entry(self, path: str, read: Callable[[Any], object], obj: object, trigger: Trigger) -> object:
        """Save and return `read(obj)`. `find_change` reads it again after `trigger` has fired for `obj`."""
        self._entries.append((path, read, obj, value := read(obj)))
        self._item_count += len(value) if isinstance(value, tuple) else 1
        if self._item_count > MAX_ITEMS:
            raise GraphFallback(f"the model refers to more than {MAX_ITEMS:,} objects, too many to track")
        self._detector.watch(len(self._entries) - 1, obj, trigger)
        return value

    def find_change(self) -> str | None:
        """The path of a value that has changed, or None. A primitive may be replaced by an equal one."""
        self._detector.collect_modified(self._modified)
        for index in sorted(self._modified):
            path, read, obj, saved = self._entries[index]
            if not _is_same(value := read(obj), saved):
                return _describe_change(path, value, saved) if read is _get_items else path
            self._modified.remove(index)
        return None

    @contextmanager
    def restore_on_error(self) -> Iterator[None]:
        """Restore the primitives in dicts and attributes if a forward pass is interrupted.

        diffusers, for example, scales its LoRAs on entry and unscales them on exit.
        """
        try:
            yield
        except BaseException:
            self._detector.collect_modified(self._modified)
            for _, read, obj, saved in (self._entries[index] for index in self._modified):
                for key, value in saved if read is _get_items else ():
                    if isinstance(value, PRIMITIVE_TYPES) and isinstance(dict.get(obj, key, ...), PRIMITIVE_TYPES):
                        dict.__setitem__(obj, key, value)
            raise

    def _add_instance(self, path: str, obj: object) -> None:
        self.add_entry(path, type, obj, Trigger.TYPE)
        if isinstance(obj, type):
            if get_package(obj.__module__) not in RUNTIME_PACKAGES - {"torch"}:  # a library's method may be replaced
                (class_dict,) = gc.get_referents(vars(obj))  # behind the read-only proxy
                self.add_entry(obj.__name__, _get_items, class_dict, Trigger.DICT)
        elif type(obj) not in BASE_TENSOR_TYPES and isinstance(attributes := reachability.get_attributes(obj), dict):
            self.add_entry(path, _get_items, attributes, Trigger.DICT)
        if isinstance(obj, _STATEFUL_TYPES):
            read = next(read for cls, read in _STATE_READERS.items() if isinstance(obj, cls))
            self.add_objects([(path, self.add_entry(path, read, obj, Trigger.ALWAYS))])
        elif isinstance(obj, Tensor):
            with suppress(RuntimeError):  # it is sparse, or wraps the tensors in its attributes
                self.add_entry(path, _get_metadata, obj, Trigger.TENSOR)
                if obj.is_cpu and (self._device.type != "cpu" or not obj.ndim):  # a kernel receives it by value
                    self.add_entry(path, _read_values, obj, Trigger.ALWAYS)


def is_user_code(obj: type | FunctionType) -> bool:
    file = getattr(sys.modules.get(obj.__module__), "__dict__", {}).get("__file__") or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and get_package(obj.__module__) not in {"diffusers", *RUNTIME_PACKAGES}


def get_tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()


def _get_children(obj: object) -> Iterable[reachability.Child]:
    if (type(obj) in _BUILTIN_CONTAINER_TYPES and not obj) or type(obj) in BASE_TENSOR_TYPES or _is_opaque(obj):
        return ()
    referents = gc.get_referents(obj) if _is_referrer(obj) else []
    if isinstance(obj, FunctionType):
        referents = [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__]
    classes = obj.__mro__[1:] if isinstance(obj, type) else (type(obj),)
    members = () if isinstance(obj, type) and not is_user_code(obj) else reachability.get_members(obj)
    return [
        *(member for member in members if not (isinstance(member[1], str) and member[1] in _IGNORED_ATTRIBUTES)),
        *((".<class {}>", cls.__name__, cls) for cls in classes if cls.__module__ != "builtins"),
        *(("", None, referent) for referent in referents),
    ]


def _is_opaque(obj: object) -> bool:
    return isinstance(obj, _OPAQUE_TYPES) or get_package(type(obj).__module__) in _OPAQUE_PACKAGES


def _is_referrer(obj: object) -> bool:
    return isinstance(obj, _REFERRER_TYPES) or (hasattr(type(obj), "__slots__") and not _is_opaque(obj))


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and a is not b:
        return type(a) is type(b) and len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, PRIMITIVE_TYPES) and type(a) is type(b) and make_value_key(a) == make_value_key(b))


def _describe_change(path: str, items: Any, saved_items: Any) -> str:
    """`path`, with the key of the first item that differs."""
    changed = next(old or new for old, new in itertools.zip_longest(saved_items, items) if not _is_same(old, new))
    return re.sub(r"\._(modules|parameters|buffers)$", "", path) + f".{changed[0]}"


def _get_items(mapping: dict[object, object]) -> object:
    return tuple(dict.items(mapping))


def _get_referents(obj: object) -> object:
    return tuple(gc.get_referents(obj))


def _get_metadata(x: Tensor) -> object:
    """Holding the storage keeps its address from being reused. `requires_grad` selects matmul's kernel in any mode."""
    return x.untyped_storage(), x.data_ptr(), x.stride(), x.shape, x.dtype, x.requires_grad


def _read_values(tensor: Tensor) -> object:
    if tensor.numel() > MAX_COMPARED_ELEMENTS and (version := get_version(tensor)) is not None:
        return version
    return get_tensor_bytes(tensor)

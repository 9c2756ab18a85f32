"""The guard that library code is unmodified. Adapters, the tracer and the fused layers all use it."""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.patching.wrapping import get_original_method, unwrap_method


class CodeGuard:
    """Records attributes of classes and modules. A decision based on them is valid while `is_current()`."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[object, str, object]] = {}  # (owner, name, value), by path in `_owners`
        self._owners = SimpleNamespace()
        self._read_values: Callable[[Any], object] = id
        self._values: object = id(self._owners)

    def watch(self, owner: object, name: str) -> Any:
        """Record an attribute, if it exists. Returns it without this package's wrappers, or None."""
        if hasattr(owner, name):
            setattr(self._owners, f"{id(owner)}", owner)
            self.entries[f"{id(owner)}.{name}"] = owner, name, getattr(owner, name)
            self._read_values = attrgetter(*self.entries)
            self._values = self._read_values(self._owners)
        return unwrap_method(getattr(owner, name, None))

    def is_current(self) -> bool:
        try:
            return bool(self._read_values(self._owners) == self._values)
        except (AttributeError, ValueError, RuntimeError):  # deleted, or replaced by an array that has no truth value
            return False

    def require_original(self, owner: type | ModuleType, name: str, package: str) -> Any:
        """As `watch`, but raises `FusionFallback` unless `package` defines the function."""
        function = self.watch(owner, name)
        if isinstance(owner, ModuleType) and not (is_defined_in(function, package) and function.__name__ == name):
            raise FusionFallback(f"{name} is replaced")
        if not is_defined_in(function, package):
            raise FusionFallback(f"{owner.__name__}.{name} differs from the library's")
        return function

    def require_original_random_functions(self) -> None:
        for name in ("randn", "randn_like"):
            function = self.watch(torch, name)
            if not isinstance(function, BuiltinFunctionType) or function.__name__ != name:
                raise FusionFallback(f"torch.{name} is replaced")

    def find_owner(self, cls: type, name: str, is_original: Callable[[type], bool] = lambda _: False) -> type:
        """The class whose method `name` can be fused. Overrides that call it, and aren't original, are skipped."""
        for owner in cls.__mro__:
            self.watch(owner, name)
            if name in vars(owner) and (not calls_inherited_method(owner, name) or is_original(owner)):
                return owner
        return cls


def is_defined_in(function: object, package: str) -> bool:
    """Whether `package` defines `function`. Only torch's decorators may wrap it."""
    origin = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if origin == "torch" and hasattr(function, "__wrapped__"):
        return is_defined_in(function.__wrapped__, package)
    return bool(origin == package)


def is_inherited(cls: type, base: type, name: str) -> bool:
    """Whether `cls` has the method that the library defines for `base`."""
    function = get_original_method(cls, name)
    return function is get_original_method(base, name) and is_defined_in(function, base.__module__.partition(".")[0])


def calls_inherited_method(cls: type, name: str) -> bool:
    """Whether the method's code has `super().name` or `Base.name`."""
    code = getattr(inspect.unwrap(getattr(cls, name)), "__code__", None)
    names = set(iter_names(code)) if code else set()
    return name in names and not names.isdisjoint(["super", *(base.__name__ for base in cls.__mro__[1:])])


def find_instance_override(obj: object, names: tuple[str, ...]) -> str:
    """The fallback reason if `obj.__dict__` shadows one of the methods `names`, or else ""."""
    for name in names:
        if name in obj.__dict__:
            return f"{name} is replaced on this object"
    return ""


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of its nested functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def iter_names(code: CodeType) -> Iterator[str]:
    """The attributes and globals that `code` refers to."""
    return (name for nested in iter_code_objects(code) for name in nested.co_names)


def compute_source_digest(function: object) -> str | None:
    """Identifies copied code: a digest of the syntax trees of `function` and of the global functions that it names.

    Formatting, comments and docstrings are ignored. None if the source is unavailable.
    """
    if not isinstance(function, FunctionType):
        return None
    try:
        return hashlib.sha256(" ".join(_iter_tokens(function, set())).encode()).hexdigest()[:10]
    except (OSError, TypeError, SyntaxError):
        return None


def _iter_tokens(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    visited.add(function)
    definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) is not None:
        del definition.body[0]
    for node in ast.walk(definition):  # the output of `ast.dump` differs between Python versions
        yield f"{type(node).__name__}/{len(list(ast.iter_child_nodes(node)))}"
        yield from (repr(value) for _, value in ast.iter_fields(node) if isinstance(value, (str, int, float)))
        callee = function.__globals__.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(callee, FunctionType) and callee not in visited:
            yield from _iter_tokens(callee, visited)

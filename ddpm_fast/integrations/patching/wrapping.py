"""Wrapping a method on the class that defines it.

That keeps `type(obj)` and stores no bound method in `obj.__dict__`, which would still act on the original object in
DataParallel's replicas and in pipelines that swap that dict.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]

_originals: dict[Function, Function] = {}  # by wrapper; an attribute would be copied by a user's `functools.wraps`
_lock = threading.RLock()


def wrap_method(cls: type, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Replace an instance method by `make_wrapper(original)`, unless it is wrapped already.

    Every instance calls the wrapper, which must call `original` for those that aren't patched.
    """
    with _lock:
        owner = next((item for item in cls.__mro__ if name in vars(item)), None)
        if owner is None or not isinstance(original := vars(owner)[name], FunctionType) or original in _originals:
            return
        wrapper = make_wrapper(original)
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # torch.compile limits recompiles by code object
        # Pipelines read the signature to decide whether to pass `eta` and `generator`.
        vars(wrapper)["__signature__"] = inspect.signature(original)
        setattr(owner, name, register_wrapper(wrapper, original))


def override_method(cls: type, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """As `wrap_method`, but an inherited method is overridden in `cls`, which leaves its base classes unmodified."""

    def call_inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    with _lock:
        if name not in vars(cls):
            call_inherited.__name__ = name
            setattr(cls, name, call_inherited)
        wrap_method(cls, name, make_wrapper)


def register_wrapper(wrapper: Function, wrapped: Function) -> Function:
    """Make `unwrap_method` remove `wrapper`, so that the guard accepts it. Returns `wrapper`."""
    _originals[functools.wraps(wrapped, updated=())(wrapper)] = unwrap_method(wrapped)
    return wrapper


def unwrap_method(function: Any) -> Any:
    """What `function` wraps, if it is one of these wrappers. Otherwise itself."""
    return _originals.get(function, function) if isinstance(function, FunctionType) else function


def get_original_method(cls: type, name: str) -> Any:
    """The method as it would be without any patch, or None."""
    return unwrap_method(getattr(cls, name, None))

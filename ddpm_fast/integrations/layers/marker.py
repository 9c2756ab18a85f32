"""The marker of a patched module, and the wrapper of its class's `forward` that acts on it.

The wrapper is on the class, so shallow copies need no rebinding, and Dynamo compiles one graph for all patched blocks
of a class. A `forward` on each instance would be guarded by identity.
"""

from __future__ import annotations

import functools
import inspect
import threading
from abc import ABC, abstractmethod
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

import ddpm_fast.layers as layers
from ddpm_fast._torch import is_any_autocast_enabled, is_traced
from ddpm_fast.graphs.reachability import Untracked
from ddpm_fast.integrations.patching.graph_patch import GraphMarker
from ddpm_fast.integrations.patching.wrapping import Function, unwrap_method

MARKER_ATTRIBUTE = "_ddpm_fast_layer"

_library_forwards: dict[Function, Function] = {}  # by wrapper
_lock = threading.Lock()


class LayerMarker(Untracked, ABC):
    """In the `__dict__` of a patched module. Constructing one wraps `cls.forward`, also when a pickle is loaded."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls = cls
        _wrap_forward(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cls,)

    @abstractmethod
    def run_forward(self, module: nn.Module, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute `original(module, *args, **kwargs)`, where `original` is the library's `forward`."""

    def attach(self, module: nn.Module) -> None:
        attributes = vars(module)
        attributes.setdefault(MARKER_ATTRIBUTE, self)
        wrapper = unwrap_method(self.cls.forward)
        # accelerate's offloading keeps the bound method that it found, which may predate the wrapper.
        for name in ("forward", "_old_forward"):
            method = attributes.get(name)
            if isinstance(method, MethodType) and method.__func__ is _library_forwards.get(wrapper):
                attributes[name] = MethodType(wrapper, method.__self__)


def get_library_function(function: Any) -> Any:
    """`function` without any wrapper of this package."""
    function = unwrap_method(function)
    return _library_forwards.get(function, function) if isinstance(function, FunctionType) else function


def is_wrapped(cls: type[nn.Module]) -> bool:
    return unwrap_method(cls.forward) in _library_forwards


def get_call_fallback_reason(module: nn.Module, x: object) -> str | None:
    """Why no kernel may run in a call of `module` whose main input is `x`, or None."""
    if torch.is_grad_enabled():
        return "gradients are enabled: use torch.no_grad()"
    if module.training:
        return "the model is in training mode: call eval()"
    if is_any_autocast_enabled():
        return "autocast is enabled"
    if type(x) is not Tensor:
        return f"the input is a {type(x).__name__}"
    return layers.get_fallback_reason(x)


def _wrap_forward(cls: type[nn.Module]) -> None:
    with _lock:
        outermost = vars(cls).get("forward")
        original = unwrap_method(outermost)
        if not isinstance(original, FunctionType) or original in _library_forwards:
            return

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_traced() or (marker := self.__dict__.get(MARKER_ATTRIBUTE)) is None:
                return original(self, *args, **kwargs)
            return marker.run_forward(self, original, args, kwargs)

        forward.__code__ = forward.__code__.replace(co_name="forward")  # Dynamo limits recompilations per code object
        functools.update_wrapper(forward, original, updated=())
        vars(forward)["__signature__"] = inspect.signature(original)
        _library_forwards[forward] = original
        cls.forward = forward
        if outermost is not original:
            GraphMarker(cls)  # the graph's wrapper stays outermost, so that it records the fused layers

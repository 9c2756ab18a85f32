"""Patching an object's methods: a marker in its `__dict__`, which the wrappers on its class check.

Copies and pickles carry the marker. A copy shares the call counts, and a pickle resets them. Caches are in `state`.
An object without a marker uses that of its class, if the class is patched.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ddpm_fast._torch import is_traced
from ddpm_fast.engine import OperandError
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryAdapter, LibraryObject
from ddpm_fast.integrations.patching.class_patch import class_patches, find_class_marker
from ddpm_fast.integrations.patching.dispatch import DispatchDecision
from ddpm_fast.integrations.patching.guard import find_instance_override
from ddpm_fast.integrations.patching.state import drop_state, refresh_host_copies
from ddpm_fast.integrations.patching.wrapping import Function, wrap_method
from ddpm_fast.integrations.tracing.degenerate import call_original
from ddpm_fast.reports import Calls

MARKER_ATTRIBUTE = "_ddpm_fast"


class PatchMarker:
    """A patched object's dispatch decisions and call counts. `make(cls)` returns a new one, also when unpickling."""

    __slots__ = ("adapter", "calls", "cls", "decisions", "make")

    def __init__(self, cls: type, adapter: LibraryAdapter | None, make: Callable[[type], PatchMarker]) -> None:
        self.cls, self.adapter, self.make = cls, adapter, make
        self.decisions: dict[str, DispatchDecision] = {}
        self.calls: defaultdict[str, Calls] = defaultdict(Calls)

    def __deepcopy__(self, memo: object) -> PatchMarker:
        return self

    def __reduce__(self) -> tuple[Callable[[Any], PatchMarker], tuple[object]]:
        return self.make, (self.cls,)

    def install(self) -> None:
        """Wrap those of the adapter's methods that aren't wrapped yet."""
        if self.adapter is None:
            return
        for method in self.adapter.methods:
            if hasattr(self.cls, method.name):
                decide = partial(DispatchDecision, self.cls, self.adapter, method, skip_overrides=True)
                decision = decide()
                wrap_method(decision.owner, method.name, partial(_wrap_with_dispatch, method.name))
                self.decisions[method.name] = decision if decision.guard.is_current() else decide()
        if self.adapter.build_chain or self.adapter.after_set_timesteps:
            wrap_method(self.cls, "set_timesteps", _wrap_set_timesteps)


def is_patched(obj: object) -> bool:
    return MARKER_ATTRIBUTE in getattr(obj, "__dict__", ())


def apply_patch(obj: object, marker: PatchMarker) -> None:
    marker.calls = vars(obj).get(MARKER_ATTRIBUTE, marker).calls  # patching twice keeps the counts
    vars(obj)[MARKER_ATTRIBUTE] = marker


def remove_patch(obj: object) -> None:
    del vars(obj)[MARKER_ATTRIBUTE]
    drop_state(obj)


def _wrap_with_dispatch(name: str, original: Function) -> Function:
    # The closure holds only functions and constants: Dynamo in torch 2.11 supports nothing else there.
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        self = args[0]  # left in `args`, so that no tuple is rebuilt for the call
        attributes = self.__dict__
        marker = attributes.get(MARKER_ATTRIBUTE)
        if marker is None and (not class_patches or (marker := find_class_marker(type(self))) is None):
            return original(*args, **kwargs)
        if is_dynamo_compiling():  # Dynamo would guard on a call count, and recompile at every call
            return _call_under_dynamo(marker, name, original, args, kwargs)
        decision = marker.decisions.get(name)
        if decision is None or decision.cls is not type(self) or not decision.guard.is_current():
            decision = _refresh_decision(self, marker, name)
        if decision is None or (decision.original is not original and decision.is_wrapped):
            return original(*args, **kwargs)  # the wrapper on `decision.owner` counts this call

        calls = marker.calls[name]
        fused = decision.fused
        if fused is None or (decision.bypasses and not attributes.keys().isdisjoint(decision.bypasses)):
            calls.record_fallback(decision.fallback_reason or find_instance_override(self, decision.bypasses))
        elif decision.original is not original:
            calls.record_fallback(f"{decision.owner.__name__}.{name} differs from the library's")
        else:
            try:
                result = fused(*args, **kwargs)
            except (FusionFallback, OperandError) as fallback:
                if decision.method.calls_model and not isinstance(fallback, FusionFallback):
                    raise
                calls.record_fallback(str(fallback))
            else:
                calls.fused += 1
                return result
        return call_original(original, args, kwargs)

    return dispatch


def _refresh_decision(obj: LibraryObject, marker: PatchMarker, name: str) -> DispatchDecision | None:
    """Needed after code is replaced, or after `obj.__class__` is, as under FSDP."""
    if marker.cls is not type(obj):
        marker = marker.make(type(obj))
        apply_patch(obj, marker)
    if marker.adapter is not None and name in marker.decisions:
        method = marker.decisions[name].method
        marker.decisions[name] = DispatchDecision(marker.cls, marker.adapter, method, skip_overrides=True)
    return marker.decisions.get(name)


def _call_under_dynamo(marker: PatchMarker, name: str, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    decision = marker.decisions.get(name)
    if marker.cls is type(args[0]) and decision is not None and decision.fused is not None:
        is_current = decision.original is original and not find_instance_override(args[0], decision.bypasses)
        for owner, attribute, function in decision.guard.entries.values():  # Dynamo can't trace `is_current`
            is_current = is_current and getattr(owner, attribute) is function
        if is_current:
            try:
                return decision.fused(*args, **kwargs)
            except FusionFallback:
                pass
            except OperandError:
                if decision.method.calls_model:
                    raise
    return original(*args, **kwargs)


def _wrap_set_timesteps(original: Function) -> Function:
    """The wrapper copies the GPU arrays to the CPU once, so that no step needs a sync."""

    def set_timesteps(self: LibraryObject, *args: Any, **kwargs: Any) -> Any:
        marker = self.__dict__.get(MARKER_ATTRIBUTE) or find_class_marker(type(self))
        if marker is None or is_traced():
            return original(self, *args, **kwargs)
        if torch.is_inference_mode_enabled() and (len(args) > 1 or kwargs.get("device") is not None):
            with torch.inference_mode(False):  # so that they have a version counter
                return set_timesteps(self, *args, **kwargs)
        result = original(self, *args, **kwargs)
        refresh_host_copies(self)
        if marker.adapter and marker.adapter.after_set_timesteps:
            marker.adapter.after_set_timesteps(self)
        return result

    return set_timesteps

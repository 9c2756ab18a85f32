"""The choice between a fused method and the library's."""

from __future__ import annotations

import inspect
import sys

from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryAdapter, MethodSpec
from ddpm_fast.integrations.patching.guard import CodeGuard, is_inherited
from ddpm_fast.integrations.patching.wrapping import Function, get_original_method


class DispatchDecision:
    """For one method of one class: the `fused` function, or a `fallback_reason`. Valid while `guard.is_current()`.

    It applies to the definition in `owner`. With `skip_overrides`, that is the one which `super()` calls end in.
    """

    def __init__(self, cls: type, adapter: LibraryAdapter, method: MethodSpec, skip_overrides: bool = False) -> None:
        base, name = adapter.find_base_class(cls) or cls, method.name
        is_original = adapter.is_original or is_inherited
        self.cls, self.method, self.bypasses, self.guard = cls, method, method.bypasses, CodeGuard()
        self.owner = self.guard.find_owner(cls, name, lambda c: is_original(c, base, name)) if skip_overrides else cls
        self.original = self.guard.watch(self.owner, name)
        self.is_wrapped = self.original is not getattr(self.owner, name, None)
        self.fused: Function | None = None
        self.fallback_reason = ""
        try:
            if self.original is None:
                raise FusionFallback(f"{cls.__name__} has no {name}")
            for owner, attribute in [(self.owner, name), *((cls, bypassed) for bypassed in method.bypasses)]:
                self.guard.watch(owner, attribute)
                if not is_original(owner, base, attribute):
                    raise FusionFallback(f"{owner.__name__}.{attribute} differs from the library's")
            for helper in method.helpers:
                self.guard.require_original(sys.modules[base.__module__], helper, base.__module__.partition(".")[0])
            if method.draws:
                self.guard.require_original_random_functions()
            self.fused = _match_signature(get_original_method(base, name) or self.original, adapter, method)
        except FusionFallback as reason:
            self.fallback_reason = str(reason)


def _match_signature(original: Function, adapter: LibraryAdapter, method: MethodSpec) -> Function:
    expected = list(inspect.signature(original).parameters)[1:]
    for fused in method.fused:
        if list(inspect.signature(fused).parameters)[1:] in (expected, ["args", "kwargs"]):
            return fused
    raise FusionFallback(f"{method.name} takes other arguments in this release of {adapter.library}")

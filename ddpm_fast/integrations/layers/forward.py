"""Choosing, at each call, between a module's fused `forward` and the library's."""

from __future__ import annotations

from typing import Any

from torch import nn

from ddpm_fast._torch import get_global_forward_hooks
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.marker import LayerMarker, get_call_fallback_reason
from ddpm_fast.integrations.layers.registry import get_validation
from ddpm_fast.integrations.patching.wrapping import Function
from ddpm_fast.reports import Calls

GLOBAL_HOOK_REASON = "a global forward hook is registered"


class FusionMarker(LayerMarker):
    """Marks a module that has a fused form. A deep copy counts its own calls. Pickles name this class."""

    def __init__(self, cls: type[nn.Module]) -> None:
        super().__init__(cls)
        self.calls = Calls()

    def run_forward(self, module: nn.Module, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason: str | None
        if any(get_global_forward_hooks()):  # first, since the self-test would call the hook
            reason = GLOBAL_HOOK_REASON
        elif (validation := get_validation(module)) is None:
            reason = f"{type(getattr(module, 'processor', module)).__name__} has no fused form"
        else:
            x = args[0] if args else kwargs.get(validation.input_name)
            reason = validation.fallback_reason or get_call_fallback_reason(module, x)
            if reason is None:
                try:
                    result = validation.forward(module, *args, **kwargs)
                except FusionFallback as error:
                    reason = str(error)
                else:
                    self.calls.fused += 1
                    return result
        self.calls.record_fallback(reason)
        return original(module, *args, **kwargs)

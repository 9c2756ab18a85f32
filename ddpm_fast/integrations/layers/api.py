"""Installing, removing and reporting the fused layers of a module and its submodules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ddpm_fast._torch import get_global_forward_hooks
from ddpm_fast.integrations.layers.forward import FusionMarker
from ddpm_fast.integrations.layers.layout import make_layout_marker
from ddpm_fast.integrations.layers.marker import MARKER_ATTRIBUTE, is_wrapped
from ddpm_fast.integrations.layers.registry import CLASS_NAMES, get_validation
from ddpm_fast.integrations.layers.submodules import get_class_name
from ddpm_fast.integrations.patching.discovery import walk_objects
from ddpm_fast.reports import Calls

REPLACED = "its forward is replaced, as by offloading"


def find_models(obj: object) -> list[tuple[str, nn.Module]]:
    """The outermost modules in `obj` that have layers with a fused form, with their paths."""
    models, visited = [], set[int]()
    for path, item in walk_objects(obj):
        if isinstance(item, nn.Module) and "_modules" in vars(item) and id(item) not in visited:
            submodules = list(item.modules())
            visited.update(map(id, submodules))
            if any(get_class_name(cls) in CLASS_NAMES for cls in set(map(type, submodules))):
                models.append((path, item))
    return models


def patch_layers(module: nn.Module) -> None:
    """Fuse the layers of `module` that have a fused form. Patching twice changes nothing."""
    fused_modules = [item for item in module.modules() if get_class_name(type(item)) in CLASS_NAMES]
    for item in fused_modules:
        FusionMarker(type(item)).attach(item)
    for item in module.modules():
        if (marker := make_layout_marker(item)) is not None:
            marker.attach(item)
    if not any(get_global_forward_hooks()):
        for item in fused_modules:
            get_validation(item)  # now, since the first call may be captured


def unpatch_layers(module: nn.Module) -> None:
    for item in module.modules():
        vars(item).pop(MARKER_ATTRIBUTE, None)


@contextmanager
def suspend_layers(models: Sequence[nn.Module]) -> Iterator[None]:
    """Unpatch `models` for the length of a `with` block. Afterwards each has the patch and the counts that it had."""
    markers = [(item, vars(item).pop(MARKER_ATTRIBUTE, None)) for model in models for item in model.modules()]
    try:
        yield
    finally:
        for model in models:
            unpatch_layers(model)
        for item, marker in markers:
            if marker is not None:
                marker.attach(item)


def report_layers(module: nn.Module) -> Calls | None:
    """The calls of all fused layers in `module`, or None if it has none. Each reason starts with the layer's class."""
    layers = [item for item in module.modules() if isinstance(vars(item).get(MARKER_ATTRIBUTE), FusionMarker)]
    if not layers:
        return None
    fused_count, reasons = 0, Counter[str]()
    for layer in layers:
        cls, calls = type(layer), vars(layer)[MARKER_ATTRIBUTE].calls
        fused_count += calls.fused
        reasons.update({f"{cls.__name__}: {reason}": count for reason, count in calls.fell_back.items()})
        if not is_wrapped(cls):
            reasons.update({f"{cls.__name__}: {cls.__name__}.forward differs from the library's": 0})
        elif "forward" in vars(layer) and calls == Calls():
            reasons.update({f"{cls.__name__}: {REPLACED}": 0})
    return Calls(fused_count, dict(reasons))

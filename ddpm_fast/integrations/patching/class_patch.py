"""Patched classes, whose instances have no marker of their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.compiler import is_dynamo_compiling

if TYPE_CHECKING:
    from ddpm_fast.integrations.patching.method_patch import PatchMarker

# For each patched class: the markers of itself and of the subclasses seen so far, which share their call counts.
class_patches: dict[type, dict[type, PatchMarker]] = {}


def find_class_marker(cls: type) -> PatchMarker | None:
    """The marker for instances of `cls`, if it or one of its bases is patched."""
    for base in cls.__mro__:
        if (markers := class_patches.get(base)) is not None:
            if cls not in markers and not is_dynamo_compiling():
                marker = markers[base].make(cls)
                marker.calls = markers[base].calls
                markers.setdefault(cls, marker)
            return markers.get(cls)
    return None

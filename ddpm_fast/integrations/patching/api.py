"""`patch`, `unpatch` and `report`."""

from __future__ import annotations

from typing import TypeVar

from ddpm_fast.integrations import layers as fused_layers
from ddpm_fast.integrations.adapters.registry import SUPPORTED_CLASSES, find_adapter
from ddpm_fast.integrations.patching import graph_patch, method_patch
from ddpm_fast.integrations.patching.class_patch import class_patches, find_class_marker
from ddpm_fast.integrations.patching.discovery import walk_objects
from ddpm_fast.reports import Calls, Report

T = TypeVar("T")


def patch(obj: T, *, graph: bool = False, layers: bool = False) -> T:
    """Replace a library's diffusion arithmetic by fused kernels, in place, and return `obj`.

    Args:
        obj: a scheduler or diffusion object; a pipeline, module or container that holds some at any depth; or a
            class, which patches all its existing and future instances and those of its subclasses.
        graph: also replay the denoisers in `obj`, or `obj` itself if it is a bare module, as CUDA graphs.
        layers: also fuse the normalisations, activations and residuals of the diffusers models in `obj`.

    Raises:
        TypeError: if `obj` holds nothing to patch, or the library's release is too old. Nothing is changed.
    """
    if isinstance(obj, type):
        if graph or layers:
            raise TypeError(f"graph=True and layers=True need an instance, got the class {obj.__name__}")
        if not (marker := get_marker(obj)).decisions:
            raise TypeError(f"can't patch the class {obj.__name__}: it has no method to fuse. {SUPPORTED_CLASSES}")
        class_patches.setdefault(obj, {obj: marker})
        return obj
    items = [item for _, item in find_patchable(obj)]
    denoisers = graph_patch.find_denoisers(obj, items) if graph else []
    if graph and not denoisers:
        raise TypeError(f"found no denoiser in this {type(obj).__name__}: pass the module itself with graph=True")
    models = fused_layers.find_models(obj) if layers else []
    if layers and not models:
        raise TypeError(f"found no diffusers layer with a fused form in this {type(obj).__name__}")
    if not items and not denoisers and not models:
        raise TypeError(f"can't patch a {type(obj).__name__}. {SUPPORTED_CLASSES}")
    markers = [get_marker(type(item)) for item in items]  # raises before any item is changed
    for item, marker in zip(items, markers, strict=True):
        method_patch.apply_patch(item, marker)
    for _, model in models:
        fused_layers.patch_layers(model)
    for module in denoisers:
        graph_patch.apply_patch(module)
    return obj


def unpatch(obj: T) -> T:
    """Undo `patch` on an object or a class, and return it. What isn't patched is left unchanged.

    Raises:
        ValueError: if a patch on a class would still apply to `obj`. Nothing is changed.
    """
    if isinstance(obj, type) and class_patches.pop(obj, None) is not None:
        return obj
    items = find_patchable(obj)
    for cls in [obj] if isinstance(obj, type) else {type(item) for _, item in items}:
        if base := next((base for base in cls.__mro__ if base in class_patches), None):
            raise ValueError(f"every {base.__name__} is patched: call ddpm_fast.unpatch({base.__name__}) first")
    for _, item in items:
        if method_patch.is_patched(item):
            method_patch.remove_patch(item)
    graph_patch.remove_patch(obj)
    for _, model in fused_layers.find_models(obj):
        fused_layers.unpatch_layers(model)
    return obj


def report(obj: object) -> Report:
    """For each patched method in `obj`: how many calls were fused, how many fell back, and why.

    A patched class and its instances share their counts. Raises `ValueError` if nothing in `obj` is patched.
    """
    result = Report()
    for path, item in [("", obj)] if isinstance(obj, type) else find_patchable(obj):
        cls = item if isinstance(item, type) else type(item)
        if (marker := vars(item).get(method_patch.MARKER_ATTRIBUTE) or find_class_marker(cls)) is None:
            continue
        if not marker.decisions:
            result[f"{path}.step".lstrip(".")] = Calls(0, {f"{cls.__name__} has no method to fuse": 0})
        for name in (*marker.decisions, *marker.calls):
            result[f"{path}.{name}".lstrip(".")] = Calls(marker.calls[name].fused, dict(marker.calls[name].fell_back))
    result.update(graph_patch.report_replays(obj))
    for path, model in fused_layers.find_models(obj):
        if (layer_calls := fused_layers.report_layers(model)) is not None:
            result[f"{path}.layers".lstrip(".")] = layer_calls
    if not result:
        name = f"the class {obj.__name__}" if isinstance(obj, type) else f"this {type(obj).__name__}"
        raise ValueError(f"nothing in {name} is patched: call ddpm_fast.patch on it first")
    return result


def get_marker(cls: type) -> method_patch.PatchMarker:
    """A new marker for an instance of `cls`, whose methods it wraps. Pickles name this function."""
    if adapter := find_adapter(cls):
        adapter.check_version(cls)
    marker = method_patch.PatchMarker(cls, adapter, get_marker)
    marker.install()
    return marker


def revive(cls: type[T]) -> T:
    """An empty patched instance, for `pickle` to fill. Pickles written by 0.1 name this function."""
    obj = object.__new__(cls)
    method_patch.apply_patch(obj, get_marker(cls))
    return obj


def find_patchable(obj: object) -> list[tuple[str, object]]:
    """The objects in `obj` that have an adapter, with their paths."""
    objects = list(walk_objects(obj))
    supported = {cls for cls in {type(item) for _, item in objects} if find_adapter(cls)}
    return [(path, item) for path, item in objects if type(item) in supported]

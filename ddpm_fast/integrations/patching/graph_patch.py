"""`patch(obj, graph=True)`: finding the denoisers, and routing their `forward` through a CUDA graph."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from types import CodeType, MethodType
from typing import Any

from torch import nn

from ddpm_fast._torch import is_compiled, is_traced
from ddpm_fast.graphs.cache import CACHE_ATTRIBUTE, find_cache, free_caches, get_cache
from ddpm_fast.graphs.calls import call_with_graph
from ddpm_fast.graphs.conditions import COMPILED_REASON, get_model_fallback_reason
from ddpm_fast.integrations.patching.discovery import walk_objects
from ddpm_fast.integrations.patching.wrapping import Function, override_method, wrap_method
from ddpm_fast.reports import Replays

MARKER_ATTRIBUTE = "_ddpm_fast_graph"

# The names that pipelines, policies and diffusion objects give to the module that runs at every step.
_DENOISER = re.compile(r"(\w+_)?(unet|transformer|controlnet|prior|denoiser)(_\w+)?|model|net|noise_pred_net")
_ENCODER = re.compile(r"\w+_(encoder|extractor|vae)(_\d+)?")  # such as a combined pipeline's `prior_text_encoder`
# diffusers' denoisers that pipelines name `decoder` or `super_res_first`.
_DENOISER_CLASSES = {"StableCascadeUNet", "T5FilmDecoder", "UNet2DConditionModel", "UNet2DModel"}


class GraphMarker:
    """Marks a patched module, in its `__dict__`. The constructor wraps the class, so unpickling does too."""

    __slots__ = ("cls",)

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls = cls
        if cls is nn.Module:
            return
        override_method(cls, "_apply", _wrap_apply)
        if _has_builtin_forward(cls):  # wrapping that would change how torch scripts and compiles every such module
            override_method(cls, "__setstate__", _wrap_copy)
            override_method(cls, "_replicate_for_data_parallel", _wrap_copy)
        else:
            wrap_method(cls, "forward", _wrap_forward)

    def __reduce__(self) -> tuple[type, tuple[type]]:
        return GraphMarker, (self.cls,)


class GraphForward:
    """An instance's `forward`, if the class's is torch's own or the instance had one already, `replaced`."""

    def __init__(self, module: nn.Module, replaced: Function | None) -> None:
        self.module, self.replaced = module, replaced

    @property
    def __wrapped__(self) -> Function:  # read by `inspect.signature`
        return self.replaced or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:  # read by `torch.export`
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not vars(self.module).get(MARKER_ATTRIBUTE):
            return self.__wrapped__(*args, **kwargs)
        return _call_forward(self.module, self.__wrapped__, args, kwargs)


def find_denoisers(obj: object, schedulers: Sequence[object]) -> list[nn.Module]:
    """The modules with a denoiser's name in or beside one of `schedulers`. If none, `obj` if it is a module."""
    scheduler_ids = set(map(id, schedulers))
    denoisers: dict[int, nn.Module] = {}
    for _, parent in walk_objects(obj) if scheduler_ids else ():
        attributes = getattr(parent, "__dict__", {})
        attributes = {**attributes, **attributes.get("_modules", {})} if isinstance(parent, nn.Module) else attributes
        if id(parent) in scheduler_ids or not scheduler_ids.isdisjoint(map(id, attributes.values())):
            denoisers.update((id(value), value) for name, value in attributes.items() if _is_denoiser(name, value))
    denoisers = {key: module for key, module in denoisers.items() if key not in scheduler_ids}
    return list(denoisers.values()) or ([obj] if isinstance(obj, nn.Module) else [])


def apply_patch(module: nn.Module) -> None:
    attributes = vars(module)
    marker = GraphMarker(type(module))
    attributes[MARKER_ATTRIBUTE] = attributes.get(MARKER_ATTRIBUTE) or marker
    forward = attributes.get("forward")
    if (forward is not None or _has_builtin_forward(type(module))) and not isinstance(forward, GraphForward):
        attributes["forward"] = GraphForward(module, forward)


def remove_patch(obj: object) -> None:
    for _, module in find_modules(obj):
        attributes = vars(module)
        attributes.pop(MARKER_ATTRIBUTE, None)
        if isinstance(forward := attributes.get("forward"), GraphForward):
            attributes["forward"] = forward.replaced
            if forward.replaced is None:
                del attributes["forward"]
        if find_cache(module) is not None:
            free_caches([module])
        attributes.pop(CACHE_ATTRIBUTE, None)


def report_replays(obj: object) -> Iterator[tuple[str, Replays]]:
    """Yield the path and counts of each module that is patched, or that `sample(graph=True)` has run."""
    for path, module in find_modules(obj):
        cache, is_patched = find_cache(module), vars(module).get(MARKER_ATTRIBUTE)
        if cache is None and not is_patched:
            continue
        calls = Replays() if cache is None else copy.deepcopy(cache.calls)
        # These calls bypass the counters.
        if path.endswith("._orig_mod") or is_compiled(module):
            calls.fell_back.setdefault(COMPILED_REASON, 0)
        elif is_patched and calls == Replays() and not isinstance(vars(module).get("forward"), GraphForward | None):
            calls.fell_back["its forward has been replaced, as by offloading: patch it again"] = 0
        yield f"{path}.{'forward' if is_patched else 'sample'}".lstrip("."), calls


def free_graphs(model: object = None) -> None:
    """Free CUDA graphs and their memory. A later call of the model captures again.

    `model` is a module, a bound method of one, or an object that holds modules, such as a pipeline. With None, every
    graph in the process is freed. This waits for the streams that replayed the graphs.
    """
    free_caches(None if model is None else [module for _, module in find_modules(getattr(model, "__self__", model))])


def find_modules(obj: object) -> list[tuple[str, nn.Module]]:
    return [(path, item) for path, item in walk_objects(obj) if isinstance(item, nn.Module)]


def _is_denoiser(name: str, obj: object) -> bool:
    if not isinstance(obj, nn.Module) or _ENCODER.fullmatch(name):
        return False
    return bool(_DENOISER.fullmatch(name)) or any(cls.__name__ in _DENOISER_CLASSES for cls in type(obj).__mro__)


def _has_builtin_forward(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner.__module__.partition(".")[0] == "torch"


def _wrap_forward(original: Function) -> Function:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not self.__dict__.get(MARKER_ATTRIBUTE):
            return original(self, *args, **kwargs)
        return _call_forward(self, MethodType(original, self), args, kwargs)

    return forward


def _wrap_apply(original: Function) -> Function:
    """`to`, `cpu` and `half` all go through `_apply`. They must release the memory of the old weights."""

    def _apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if (cache := find_cache(self)) is not None:
            cache.drop_stale_graphs()
        return result

    return _apply


def _wrap_copy(original: Function) -> Function:
    """`copy.copy` and DataParallel copy the `__dict__`, whose `GraphForward` refers to the original module."""

    def rebind_forward(self: nn.Module, *args: object) -> nn.Module | None:
        replica: nn.Module | None = original(self, *args)
        module = self if replica is None else replica  # `__setstate__` returns None
        forward = vars(module).get("forward")
        if isinstance(forward, GraphForward) and vars(forward).get("module", module) is not module:  # unset in loading
            vars(module)["forward"] = GraphForward(module, forward.replaced)
        return replica

    return rebind_forward


def _call_forward(module: nn.Module, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    reason = "the model is in training mode: call eval()" if module.training else get_model_fallback_reason(module)
    return call_with_graph(get_cache(module), forward, args, kwargs, fallback_reason=reason)

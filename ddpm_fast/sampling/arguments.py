"""Validation of the arguments that `sample` and `invert` share."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ddpm_fast.engine as engine
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.checks import FLOAT_DTYPES, check_finite, check_floating_tensor, make_unused_argument_error
from ddpm_fast.sampling.conditioning import Keywords
from ddpm_fast.sampling.denoiser import Calls, Guidance, Model, build_model_calls


def check_callables(model: object, callback: object) -> None:
    if not callable(model) or not (callback is None or callable(callback)):
        name, value = ("callback", callback) if callable(model) else ("model", model)
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")


def check_guidance(cond: Keywords | None, uncond: Keywords | None, guidance: Guidance, like: Tensor) -> Guidance:
    """`guidance`, with a tensor scale converted to one value per sample on x's device."""
    for name, keywords in (("cond", cond), ("uncond", uncond)):
        if not isinstance(keywords, Mapping | None):
            raise TypeError(f"{name} must be a dict of the model's keyword arguments, got {type(keywords).__name__}")
    if uncond is None and guidance.scale is None:
        for name, value in (("guidance_rescale", guidance.rescale), ("batch_guidance", guidance.batched)):
            if value:
                raise make_unused_argument_error(name, value, "uncond and guidance_scale")
        return guidance
    scale = engine.check_guidance(uncond, guidance.scale)
    if not uncond:
        raise ValueError("uncond={} replaces no entry of cond, so guidance would have no effect")
    if not 0 <= check_finite("guidance_rescale", guidance.rescale) <= 1:
        raise ValueError(f"guidance_rescale must lie in [0, 1], got {guidance.rescale}")
    if isinstance(scale, Tensor):
        if scale.shape not in ((), (1,), like.shape[:1]):
            raise ValueError(f"guidance_scale has shape {tuple(scale.shape)}, but the batch is {len(like)}")
        scale = scale.to(like.device, get_compute_dtype(like.dtype)).expand(len(like)).contiguous()
    return Guidance(scale, float(guidance.rescale), guidance.batched)


def bind_model_calls(
    cond: Keywords | None, uncond: Keywords | None, guidance: Guidance, like: Tensor
) -> Callable[[], Calls]:
    """A function that builds the keywords of each model call. Invalid keywords raise here, before noise is drawn."""
    build_calls = partial(build_model_calls, dict(cond or {}), uncond and dict(uncond), guidance, len(like))
    build_calls()
    return build_calls


def make_template(
    model: Model,
    *,
    shape: Sequence[int] | None = None,
    image: Tensor | None = None,
    noise: Tensor | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A tensor with x's shape, dtype and device, and one element of storage."""
    if shape is not None and not (isinstance(shape, Collection) and all(_is_size(size) for size in shape)):
        raise ValueError(f"shape must be a sequence of sizes, batch first, got {shape!r}")
    named = (("image", image), ("noise", noise))
    tensors = {name: check_floating_tensor(name, x) for name, x in named if x is not None}
    shapes = {name: tuple(x.shape) for name, x in tensors.items()} | ({} if shape is None else {"shape": tuple(shape)})
    x_shape = next(iter(shapes.values()), ())
    if not x_shape or len(set(shapes.values())) != 1:
        raise ValueError(
            f"give one shape with a batch dimension, through shape, image or noise, got {shapes or 'none'}"
        )
    first = next(iter(tensors.values()), None)
    default_device, default_dtype = _get_device_and_dtype(model) if first is None else (first.device, first.dtype)
    element = torch.empty((), device=default_device if device is None else device, dtype=dtype or default_dtype)
    return check_floating_tensor("dtype", element).expand(x_shape)


def _is_size(size: Any) -> bool:
    return hasattr(size, "__index__") and operator.index(size) >= 0


def _get_device_and_dtype(model: Model) -> tuple[torch.device | None, torch.dtype | None]:
    """The model's execution device and dtype. An offloaded model's weights are on another device between calls."""
    owner = model if isinstance(model, nn.Module) else getattr(inspect.unwrap(model), "__self__", None)
    if not isinstance(owner, nn.Module):
        return None, None
    weight = next((p for p in owner.parameters() if p.dtype in FLOAT_DTYPES), None)
    if weight is None:
        return None, None
    for module in owner.modules():
        outer_hook = vars(module).get("_hf_hook")  # accelerate's hook, or a sequence of hooks
        for hook in getattr(outer_hook, "hooks", (outer_hook,)):
            if (device := getattr(hook, "execution_device", None)) is not None:
                return torch.device(device), weight.dtype
        if "_diffusers_hook" in vars(module) and module is owner:  # its `device` accounts for group offloading
            return getattr(owner, "device", weight.device), weight.dtype
    return weight.device, weight.dtype

"""Keeping the activations of UNets and ControlNets channels-last, from the first convolution to the last.

A fused block returns the memory format that it was given, so other models see the strides that they always did.
Weights are never converted: a user can observe their strides and their addresses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ddpm_fast._torch import get_global_forward_hooks, tree_flatten, tree_unflatten
from ddpm_fast.integrations.layers.fusion import LibraryModule
from ddpm_fast.integrations.layers.marker import LayerMarker, get_call_fallback_reason
from ddpm_fast.integrations.layers.submodules import get_class_name, has_contiguous_weight
from ddpm_fast.integrations.patching.wrapping import Function

_MODELS = {
    "diffusers.models.unets.unet_2d:UNet2DModel",
    "diffusers.models.unets.unet_2d_condition:UNet2DConditionModel",
    "diffusers.models.controlnets.controlnet:ControlNetModel",
}
# These only call their submodules, add and concatenate, so any memory format works.
_BLOCKS = {
    f"diffusers.models.unets.unet_2d_blocks:{name}"
    for name in (
        *("DownBlock2D", "AttnDownBlock2D", "CrossAttnDownBlock2D"),
        *("UpBlock2D", "AttnUpBlock2D", "CrossAttnUpBlock2D"),
        *("UNetMidBlock2D", "UNetMidBlock2DCrossAttn"),
    )
}


class LayoutMarker(LayerMarker):
    """Marks a model whose input is converted to channels-last, and whose outputs back. Pickles name this class."""

    def __init__(self, cls: type[nn.Module]) -> None:
        super().__init__(cls)
        self.hook_dicts: list[dict[int, Any]] = []  # of the submodules: a hook may call `view`, which needs the strides

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"hook_dicts": self.hook_dicts}

    def run_forward(
        self, module: LibraryModule, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        x: Any = args[0] if args else kwargs.get("sample")
        if (
            get_call_fallback_reason(module, x)
            or any(self.hook_dicts)
            or any(get_global_forward_hooks())
            or not (x.ndim == 4 and x.is_contiguous() and has_contiguous_weight(module.conv_in))
        ):
            return original(module, *args, **kwargs)
        x = x.to(memory_format=torch.channels_last)
        outputs = original(module, x, *args[1:], **kwargs) if args else original(module, **kwargs | {"sample": x})
        leaves, structure = tree_flatten(outputs)
        return tree_unflatten([item.contiguous() if isinstance(item, Tensor) else item for item in leaves], structure)


def make_layout_marker(model: LibraryModule) -> LayoutMarker | None:
    """None unless `model` is known to allow channels-last activations."""
    if get_class_name(type(model)) not in _MODELS:
        return None
    blocks = [*model.down_blocks, model.mid_block, *getattr(model, "up_blocks", ())]
    if any(block is not None and get_class_name(type(block)) not in _BLOCKS for block in blocks):
        return None
    marker = LayoutMarker(type(model))
    submodules = [item for item in model.modules() if item is not model]  # the model's own hooks see no activation
    marker.hook_dicts = [hooks for item in submodules for hooks in (item._forward_pre_hooks, item._forward_hooks)]
    return marker

"""The convolutional blocks of UNets, ControlNets and VAEs. They compute channels-last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.deferred_sum import DeferredSum
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import (
    CONVOLUTION_FORWARDS,
    GROUP_NORM_FORWARD,
    apply_group_norm,
    convolve,
    is_channels_last,
    to_memory_format,
)
from ddpm_fast.integrations.layers.submodules import require_no_extra_arguments, require_unmodified

RESNET = "diffusers.models.resnet:ResnetBlock2D"
UPSAMPLER = "diffusers.models.upsampling:Upsample2D"
DOWNSAMPLER = "diffusers.models.downsampling:Downsample2D"
RESNET_BYPASSES = (GROUP_NORM_FORWARD, "torch.nn:SiLU.forward", "torch.nn:Dropout.forward", *CONVOLUTION_FORWARDS)

_MAX_INTERPOLATED_ELEMENTS = 2**31 - 2  # the limit of torch's channels-last upsampling
_WIDEST_DTYPE = torch.complex128  # torch's strided copy moves one element per load


def run_resnet(block: LibraryModule, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
    require_no_extra_arguments(args, kwargs)
    require_resnet(block, temb)
    if input_tensor.ndim != 4 or (temb is not None and temb.shape[0] not in (1, input_tensor.shape[0])):
        raise FusionFallback("its input is not an image, or its time embedding has another batch size")
    channels_last = is_channels_last(input_tensor)
    output = apply_resnet(block, DeferredSum(to_memory_format(input_tensor, True)), temb, channels_last)
    return to_memory_format(output.evaluate(), channels_last)


def require_resnet(block: LibraryModule, temb: Tensor | None) -> None:
    activation, dropout, time_mode = block.nonlinearity, block.dropout, block.time_embedding_norm
    require_unmodified(block.norm1, nn.GroupNorm)
    require_unmodified(block.norm2, nn.GroupNorm)
    require_unmodified(activation, nn.SiLU)
    require_unmodified(dropout, nn.Dropout)
    if block.upsample is not None or block.downsample is not None or dropout.training or activation.inplace:
        raise FusionFallback("it resamples, has active dropout or has an in-place activation")
    if temb is None:
        is_supported = block.time_emb_proj is None and time_mode != "scale_shift"
    else:
        is_supported = block.time_emb_proj is not None and temb.ndim == 2 and time_mode in ("default", "scale_shift")
    if not is_supported:
        raise FusionFallback(f"its time embedding has an unknown form, with time_embedding_norm={time_mode!r}")


def apply_resnet(block: LibraryModule, x: DeferredSum, temb: Tensor | None, channels_last: bool = True) -> DeferredSum:
    """(shortcut(x) + conv2(silu(norm2(conv1(silu(norm1(x))) + time)))) / output_scale_factor."""
    h, bias = convolve(block.conv1, x.normalize(block.norm1), channels_last)
    addend = scale = shift = None
    if temb is not None:
        time = block.time_emb_proj(temb if block.skip_time_act else F.silu(temb))
        if block.time_embedding_norm == "scale_shift":
            scale, shift = time.chunk(2, dim=1)
        else:
            addend = time
    h = apply_group_norm(block.norm2, h, input_bias=bias, addend=addend, scale=scale, shift=shift, activation="silu")
    h, bias = convolve(block.conv2, h, channels_last)
    return DeferredSum(h, bias, *x.apply_shortcut(block.conv_shortcut, channels_last), 1 / block.output_scale_factor)


def run_upsample(
    block: LibraryModule, hidden_states: Tensor, output_size: Sequence[int] | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    require_upsampler(block)
    _require_resampler_input(block, hidden_states, args, kwargs)
    return apply_upsampler(block, hidden_states, output_size).evaluate()


def require_upsampler(block: LibraryModule) -> None:
    require_downsampler(block)
    if block.use_conv_transpose or not block.interpolate or block.name != "conv":
        raise FusionFallback("it is not a nearest-neighbour upsampling followed by a convolution")


def apply_upsampler(block: LibraryModule, x: Tensor, output_size: Sequence[int] | None = None) -> DeferredSum:
    batch_size, channel_count, height, width = x.shape
    size = (2 * height, 2 * width) if output_size is None else output_size
    element_count = _WIDEST_DTYPE.itemsize // x.element_size()
    is_aligned = is_channels_last(x) and channel_count % element_count == 0 and x.storage_offset() == 0
    if size == (2 * height, 2 * width) and min(height, width) > 1 and is_aligned:
        pixels = x.permute(0, 2, 3, 1).view(-1).view(_WIDEST_DTYPE)
        pixels = pixels.view(-1, 1, width, 1, channel_count // element_count).expand(-1, 2, -1, 2, -1)
        x = pixels.contiguous().view(x.dtype).view(batch_size, *size, channel_count).permute(0, 3, 1, 2)
    else:
        is_small = batch_size * channel_count * size[0] * size[1] <= _MAX_INTERPOLATED_ELEMENTS
        x = to_memory_format(F.interpolate(to_memory_format(x, is_small), size=size, mode="nearest"), True)
    return DeferredSum(*convolve(block.conv, x))


def run_downsample(block: LibraryModule, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require_downsampler(block)
    _require_resampler_input(block, hidden_states, args, kwargs)
    return apply_downsampler(block, hidden_states).evaluate()


def require_downsampler(block: LibraryModule) -> None:
    if block.norm is not None or not block.use_conv:
        raise FusionFallback("it has a norm, or no convolution")


def apply_downsampler(block: LibraryModule, x: Tensor) -> DeferredSum:
    return DeferredSum(*convolve(block.conv, F.pad(x, (0, 1, 0, 1)) if block.padding == 0 else x))


def _require_resampler_input(block: LibraryModule, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    require_no_extra_arguments(args, kwargs)
    if not is_channels_last(x) or x.shape[1] != block.channels:
        raise FusionFallback("its input is not channels-last")


def make_image(make_tensor: RandomTensorFactory) -> Tensor:
    return make_tensor(2, 3, 4, 8).permute(0, 3, 1, 2)


def _make_resnet_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for options in (
        {"temb_channels": None},
        {"temb_channels": 4, "out_channels": 16, "output_scale_factor": 2.0},
        {"temb_channels": 4, "time_embedding_norm": "scale_shift", "skip_time_act": True},
    ):
        temb = make_tensor(2, 4) if options["temb_channels"] else None
        yield cls(in_channels=8, groups=2, **options), {"input_tensor": make_image(make_tensor), "temb": temb}


def _make_upsample_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for output_size in (None, (5, 7)):
        yield cls(8, use_conv=True), {"hidden_states": make_image(make_tensor), "output_size": output_size}


def _make_downsample_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for padding in (0, 1):
        yield cls(8, use_conv=True, padding=padding, name="op"), {"hidden_states": make_image(make_tensor)}


FUSIONS = (
    Fusion(
        class_name=RESNET,
        forward=run_resnet,
        make_examples=_make_resnet_examples,
        bypasses=RESNET_BYPASSES,
    ),
    Fusion(
        class_name=UPSAMPLER,
        forward=run_upsample,
        make_examples=_make_upsample_examples,
        bypasses=CONVOLUTION_FORWARDS,
    ),
    Fusion(
        class_name=DOWNSAMPLER,
        forward=run_downsample,
        make_examples=_make_downsample_examples,
        bypasses=CONVOLUTION_FORWARDS,
    ),
)

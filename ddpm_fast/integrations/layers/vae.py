"""The encoder and the decoder of AutoencoderKL, as a whole: each residual and bias is added by the next group norm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.deferred_sum import DeferredSum
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import convolve
from ddpm_fast.integrations.layers.resnet import (
    DOWNSAMPLER,
    RESNET,
    RESNET_BYPASSES,
    UPSAMPLER,
    apply_downsampler,
    apply_resnet,
    apply_upsampler,
    require_downsampler,
    require_resnet,
    require_upsampler,
)
from ddpm_fast.integrations.layers.submodules import has_contiguous_weight, require_library_class, require_unmodified

_MODULE = "diffusers.models.autoencoders.vae"
_DOWN_BLOCK, _MID_BLOCK, _UP_BLOCK = (
    f"diffusers.models.unets.unet_2d_blocks:{name}"
    for name in ("DownEncoderBlock2D", "UNetMidBlock2D", "UpDecoderBlock2D")
)


def run_encoder(encoder: LibraryModule, sample: Tensor) -> Tensor:
    _require_blocks(encoder, sample, encoder.down_blocks, _DOWN_BLOCK)
    for block in encoder.down_blocks:
        for downsampler in block.downsamplers or ():
            require_library_class(downsampler, DOWNSAMPLER)
            require_downsampler(downsampler)
    x = _apply_input_convolution(encoder, sample)
    for block in encoder.down_blocks:
        for resnet in block.resnets:
            x = apply_resnet(resnet, x, None)
        for downsampler in block.downsamplers or ():
            x = apply_downsampler(downsampler, x.evaluate())
    return _apply_output_layers(encoder, _apply_mid_block(encoder.mid_block, x))


def run_decoder(decoder: LibraryModule, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
    if latent_embeds is not None:
        raise FusionFallback("it was called with latent_embeds")
    _require_blocks(decoder, sample, decoder.up_blocks, _UP_BLOCK)
    for block in decoder.up_blocks:
        for upsampler in block.upsamplers or ():
            require_library_class(upsampler, UPSAMPLER)
            require_upsampler(upsampler)
    x = _apply_mid_block(decoder.mid_block, _apply_input_convolution(decoder, sample))
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = apply_resnet(resnet, x, None)
        for upsampler in block.upsamplers or ():
            x = apply_upsampler(upsampler, x.evaluate())
    return _apply_output_layers(decoder, x)


def _require_blocks(model: LibraryModule, sample: Tensor, blocks: LibraryModule, block_class_name: str) -> None:
    if sample.ndim != 4:
        raise FusionFallback(f"its input has {sample.ndim} dimensions")
    # A hook may call `view`, which needs the library's strides.
    if any(item._forward_hooks or item._forward_pre_hooks for item in model.modules() if item is not model):
        raise FusionFallback("a submodule has a forward hook")
    require_unmodified(model.conv_norm_out, nn.GroupNorm)
    require_unmodified(model.conv_act, nn.SiLU)
    for block in (model.mid_block, *blocks):
        require_library_class(block, _MID_BLOCK if block is model.mid_block else block_class_name)
        for resnet in block.resnets:
            require_library_class(resnet, RESNET)
            require_resnet(resnet, None)


def _apply_input_convolution(model: LibraryModule, sample: Tensor) -> DeferredSum:
    return DeferredSum(*convolve(model.conv_in, sample.to(memory_format=torch.channels_last)))


def _apply_mid_block(block: LibraryModule, x: DeferredSum) -> DeferredSum:
    first_resnet, *resnets = block.resnets
    x = apply_resnet(first_resnet, x, None)
    for attention, resnet in zip(block.attentions, resnets, strict=False):
        x = apply_resnet(resnet, x if attention is None else DeferredSum(attention(x.evaluate(), temb=None)), None)
    return x


def _apply_output_layers(model: LibraryModule, x: DeferredSum) -> Tensor:
    convolution = model.conv_out
    output: Tensor = convolution(x.normalize(model.conv_norm_out))
    return output.contiguous() if has_contiguous_weight(convolution) else output


def _make_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    options: dict[str, Any] = {"block_out_channels": (4, 8), "layers_per_block": 1, "norm_num_groups": 2}
    if cls.__name__ == "Encoder":
        options["down_block_types"] = ("DownEncoderBlock2D",) * 2
    else:
        options["up_block_types"] = ("UpDecoderBlock2D",) * 2
    yield cls(**options), {"sample": make_tensor(1, 3, 4, 6)}


FUSIONS = tuple(
    Fusion(
        class_name=f"{_MODULE}:{name}",
        forward=forward,
        make_examples=_make_examples,
        bypasses=(*(f"{item}.forward" for item in (block, resampler, _MID_BLOCK, RESNET)), *RESNET_BYPASSES),
        ignores=("gradient_checkpointing", "_gradient_checkpointing_func", "channels"),
    )
    for name, forward, block, resampler in (
        ("Encoder", run_encoder, _DOWN_BLOCK, DOWNSAMPLER),
        ("Decoder", run_decoder, _UP_BLOCK, UPSAMPLER),
    )
)

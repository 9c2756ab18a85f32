"""The attention and the spatial transformer of UNets, ControlNets and VAEs.

They compute channels-last, where [B, C, H, W] images and [B, H·W, C] tokens are views of each other.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import (
    CONVOLUTION_FORWARDS,
    GROUP_NORM_FORWARD,
    apply_group_norm,
    is_channels_last,
    is_pointwise_convolution,
    project_output,
    to_memory_format,
)
from ddpm_fast.integrations.layers.resnet import make_image
from ddpm_fast.integrations.layers.submodules import (
    require_known_options,
    require_unmodified,
)

_TRANSFORMER = "diffusers.models.transformers.transformer_2d:Transformer2DModel"


def run_attention(
    attn: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> Tensor:
    """Attention over tokens or over the pixels of an image, without the library's division by 1."""
    require_known_options(cross_attention_kwargs, "temb")  # only a spatial norm reads it
    if attn.spatial_norm is not None or attn.norm_cross or attn.norm_q is not None or attn.norm_k is not None:
        raise FusionFallback("it has a spatial, context, query or key norm")
    group_norm, is_image = attn.group_norm, hidden_states.ndim == 4
    if attention_mask is not None or not (is_image or (hidden_states.ndim == 3 and group_norm is None)):
        raise FusionFallback("it has a mask, or a group norm over tokens")
    x = hidden_states
    if group_norm is not None:
        require_unmodified(group_norm, nn.GroupNorm)
        x = apply_group_norm(group_norm, x)
    if is_image:
        x = _to_tokens(x)
    context = x if encoder_hidden_states is None else encoder_hidden_states
    query, key, value = attn.to_q(x), attn.to_k(context), attn.to_v(context)
    shape = (context.shape[0], -1, attn.heads, key.shape[-1] // attn.heads)
    x = F.scaled_dot_product_attention(*[item.view(shape).transpose(1, 2) for item in (query, key, value)])
    del query, key, value, context
    x = project_output(attn, x.transpose(1, 2).flatten(2))
    if is_image:
        x = _to_image(x, hidden_states)
    if attn.residual_connection:
        x = hidden_states + x
    if is_image:
        x = to_memory_format(x, is_channels_last(hidden_states))
    return x if attn.rescale_output_factor == 1 else x / attn.rescale_output_factor


def run_spatial_transformer(
    model: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    timestep: Tensor | None = None,
    added_cond_kwargs: dict[str, Tensor] | None = None,
    class_labels: Tensor | None = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    return_dict: bool = True,
) -> Any:
    """x + proj_out(blocks(proj_in(norm(x))))."""
    if not model.is_input_continuous or hidden_states.ndim != 4:
        raise FusionFallback("its input is patches or indices")
    if any(mask is not None and mask.ndim == 2 for mask in (attention_mask, encoder_attention_mask)):
        raise FusionFallback("it has a mask that is not yet a bias")
    if cross_attention_kwargs and "scale" in cross_attention_kwargs:
        raise FusionFallback("it was called with the attention option scale")
    norm = model.norm
    require_unmodified(norm, nn.GroupNorm)
    channels_last = is_channels_last(hidden_states)
    is_linear = model.use_linear_projection
    x = _project(model.proj_in, _to_tokens(apply_group_norm(norm, hidden_states)), hidden_states, is_linear)
    for block in model.transformer_blocks:
        x = block(
            x,
            attention_mask=attention_mask,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=encoder_attention_mask,
            timestep=timestep,
            cross_attention_kwargs=cross_attention_kwargs,
            class_labels=class_labels,
        )
    x = _to_image(_project(model.proj_out, x, hidden_states, is_linear), hidden_states)
    x = to_memory_format(hidden_states + x, channels_last)
    return sys.modules[type(model).__module__].Transformer2DModelOutput(sample=x) if return_dict else (x,)


def _project(projection: LibraryModule, tokens: Tensor, image: Tensor, is_linear: bool) -> Tensor:
    """A linear layer or a 1×1 convolution, from tokens to tokens."""
    if is_linear:
        return projection(tokens)  # type: ignore[no-any-return]
    # A matrix product adds the bias at no cost. In float32 it would lose the TF32 that convolutions use by default.
    if tokens.element_size() == 2 and is_pointwise_convolution(projection):
        return F.linear(tokens, projection.weight.flatten(1), projection.bias)
    return _to_tokens(projection(to_memory_format(_to_image(tokens, image), is_channels_last(image))))


def _to_tokens(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


def _to_image(tokens: Tensor, image: Tensor) -> Tensor:
    """[B, H·W, C] as [B, C, H, W], with the height and width of `image`."""
    return torch.unflatten(tokens, 1, image.shape[2:]).permute(0, 3, 1, 2)


def _make_attention_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    arguments = {"hidden_states": make_tensor(2, 3, 8), "encoder_hidden_states": make_tensor(2, 5, 4)}
    yield cls(8, cross_attention_dim=4, heads=2, dim_head=4), arguments
    options = {"norm_num_groups": 2, "residual_connection": True, "rescale_output_factor": 2.0}
    yield cls(8, heads=2, dim_head=4, **options), {"hidden_states": make_image(make_tensor)}


def _make_transformer_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for is_linear in (False, True):
        model = cls(2, 4, in_channels=8, norm_num_groups=2, cross_attention_dim=4, use_linear_projection=is_linear)
        arguments = {"hidden_states": make_image(make_tensor), "encoder_hidden_states": make_tensor(2, 5, 4)}
        yield model, {**arguments, "return_dict": False}  # the output class warns that it is deprecated


FUSIONS = (
    Fusion(
        class_name="diffusers.models.attention_processor:Attention",
        processor_name="diffusers.models.attention_processor:AttnProcessor2_0",
        forward=run_attention,
        make_examples=_make_attention_examples,
        bypasses=(GROUP_NORM_FORWARD,),
        ignores=("processor",),
    ),
    Fusion(
        class_name=_TRANSFORMER,
        forward=run_spatial_transformer,
        make_examples=_make_transformer_examples,
        bypasses=(
            f"{_TRANSFORMER}._operate_on_continuous_inputs",
            f"{_TRANSFORMER}._get_output_for_continuous_inputs",
            GROUP_NORM_FORWARD,
            *CONVOLUTION_FORWARDS,
        ),
        ignores=(
            *("is_input_vectorized", "is_input_patches", "patch_size"),
            *("gradient_checkpointing", "_gradient_checkpointing_func"),
        ),
    ),
)

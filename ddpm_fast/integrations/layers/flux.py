"""The double-stream and single-stream blocks of Flux, and their attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

import ddpm_fast.layers as layers
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import (
    add_gated,
    apply_attention,
    apply_feed_forward,
    concatenate_queries_or_keys,
    project_output,
)
from ddpm_fast.integrations.layers.submodules import (
    NORM_FORWARDS,
    require_known_options,
    require_norms,
    require_query_key_norms,
    require_tokens,
    require_unmodified,
)

_MODULE = "diffusers.models.transformers.transformer_flux"
RotaryTables = tuple[Tensor, Tensor]  # cos and sin, each [S, D]


def run_double_block(
    block: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: RotaryTables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image_norm, text_norm = block.norm2, block.norm2_context
    require_norms(image_norm, text_norm)
    require_tokens(hidden_states, encoder_hidden_states)
    image, *image_modulation = block.norm1(hidden_states, emb=temb)
    text, *text_modulation = block.norm1_context(encoder_hidden_states, emb=temb)
    options = joint_attention_kwargs or {}
    image, text, *adapter_outputs = block.attn(
        hidden_states=image, encoder_hidden_states=text, image_rotary_emb=image_rotary_emb, **options
    )
    image = apply_feed_forward(image_norm, block.ff, hidden_states, image, image_modulation)
    text = apply_feed_forward(text_norm, block.ff_context, encoder_hidden_states, text, text_modulation, clamp=True)
    return text, (image + adapter_outputs[0] if adapter_outputs else image)


def run_single_block(
    block: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: RotaryTables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, ...]:
    """x + gate · proj_out([attention(h), gelu(proj_mlp(h))]), where h is the modulated joint sequence x."""
    activation = block.act_mlp
    require_unmodified(activation, nn.GELU)
    require_tokens(hidden_states, encoder_hidden_states)
    x = _join_tokens(encoder_hidden_states, hidden_states)
    h, gate = block.norm(x, emb=temb)
    mlp = block.proj_mlp(h)
    h = block.attn(hidden_states=h, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    width = h.shape[-1]
    joint = h.new_empty((*h.shape[:-1], width + mlp.shape[-1]))
    layers.residual(None, h, out=joint[..., :width])
    name: Literal["gelu", "gelu_tanh"] = "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    layers.gated_activation(mlp, name, gated=False, out=joint[..., width:])
    del h, mlp
    x = add_gated(x, block.proj_out(joint), gate, clamp=True)
    return x.tensor_split([encoder_hidden_states.shape[1]], dim=1)


def _join_tokens(text: Tensor, image: Tensor) -> Tensor:
    """The concatenation. It is a view if both are still the two slices that the previous block returned."""
    batch_size, text_length, width = text.shape
    length = text_length + image.shape[1]
    strides = (length * width, width, 1)
    if (
        text.stride() == image.stride() == strides
        and (text.dtype, width) == (image.dtype, image.shape[2])
        and image.storage_offset() == text.storage_offset() + text_length * width
        and text.untyped_storage() is image.untyped_storage()
    ):
        return text.as_strided((batch_size, length, width), strides)
    return torch.cat([text, image], dim=1)


def run_attention(
    attn: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: RotaryTables | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over the text tokens followed by the image tokens."""
    require_known_options(kwargs)
    text = encoder_hidden_states
    if (text is None) != (attn.added_kv_proj_dim is None):
        raise FusionFallback("it has text tokens without projections for them, or the reverse")
    query_norms = [attn.norm_q] if text is None else [attn.norm_added_q, attn.norm_q]
    key_norms = [attn.norm_k] if text is None else [attn.norm_added_k, attn.norm_k]
    require_query_key_norms(*query_norms, *key_norms)
    inputs = [hidden_states] if text is None else [text, hidden_states]
    require_tokens(*inputs)
    cos, sin = image_rotary_emb or (None, None)
    expected = (sum(x.shape[1] for x in inputs), attn.head_dim), hidden_states.device
    if any((table.shape, table.device) != expected for table in image_rotary_emb or ()):
        raise FusionFallback("its rotary tables are not [tokens, head_dim] on the input's device")

    if attn.fused_projections:
        streams = [attn.to_qkv(hidden_states).chunk(3, dim=-1)]
        streams[:0] = [] if text is None else [attn.to_added_qkv(text).chunk(3, dim=-1)]
    else:
        streams = [(attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states))]
        streams[:0] = [] if text is None else [(attn.add_q_proj(text), attn.add_k_proj(text), attn.add_v_proj(text))]
    query, key, value = ([x.unflatten(-1, (-1, attn.head_dim)) for x in parts] for parts in zip(*streams, strict=True))
    del streams
    joint_query = concatenate_queries_or_keys(list(zip(query, query_norms, strict=True)), cos, sin)
    del query
    joint_key = concatenate_queries_or_keys(list(zip(key, key_norms, strict=True)), cos, sin)
    del key
    x = apply_attention(attn, joint_query, joint_key, value[0] if text is None else torch.cat(value, 1), attention_mask)
    if text is None:
        return x
    text, image = x.tensor_split([text.shape[1]], dim=1)
    return project_output(attn, image), attn.to_add_out(text.contiguous())


def _make_arguments(make_tensor: RandomTensorFactory) -> dict[str, Any]:
    return {
        "hidden_states": make_tensor(2, 3, 16),
        "encoder_hidden_states": make_tensor(2, 2, 16),
        "image_rotary_emb": (make_tensor(5, 8), make_tensor(5, 8)),
    }


def _make_block_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(16, 2, 8), {**_make_arguments(make_tensor), "temb": make_tensor(2, 16)}


def _make_attention_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    arguments = _make_arguments(make_tensor)
    yield cls(16, heads=2, dim_head=8, added_kv_proj_dim=16), arguments
    arguments = {**arguments, "hidden_states": make_tensor(2, 5, 16), "encoder_hidden_states": None}
    yield cls(16, heads=2, dim_head=8, pre_only=True), arguments


FUSIONS = (
    Fusion(
        class_name=f"{_MODULE}:FluxTransformerBlock",
        forward=run_double_block,
        make_examples=_make_block_examples,
        bypasses=NORM_FORWARDS,
    ),
    Fusion(
        class_name=f"{_MODULE}:FluxSingleTransformerBlock",
        forward=run_single_block,
        make_examples=_make_block_examples,
        bypasses=("torch.nn:GELU.forward",),
    ),
    Fusion(
        class_name=f"{_MODULE}:FluxAttention",
        processor_name=f"{_MODULE}:FluxAttnProcessor",
        forward=run_attention,
        make_examples=_make_attention_examples,
        bypasses=(
            *(f"{_MODULE}:{name}" for name in ("_get_qkv_projections", "_get_projections", "_get_fused_projections")),
            f"{_MODULE}:apply_rotary_emb",
            *NORM_FORWARDS,
        ),
        ignores=("heads",),
    ),
)

"""The double-stream block of Qwen-Image, and its attention."""

from __future__ import annotations

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ddpm_fast.layers as layers
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import apply_attention, apply_feed_forward, apply_norm, project_output
from ddpm_fast.integrations.layers.submodules import (
    NORM_FORWARDS,
    require_known_options,
    require_norms,
    require_query_key_norms,
    require_tokens,
)

_MODULE = "diffusers.models.transformers.transformer_qwenimage"
_PROCESSOR = f"{_MODULE}:QwenDoubleStreamAttnProcessor2_0"
RotaryTables = tuple[Tensor, Tensor]  # of the image and of the text, each complex and [S, D / 2]


def run_block(
    block: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: RotaryTables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if block.zero_cond_t or modulate_index is not None or "_modulate" in block.__dict__:
        raise FusionFallback("it selects a modulation per token, or _modulate is replaced on this object")
    require_norms(block.img_norm1, block.img_norm2, block.txt_norm1, block.txt_norm2)
    require_tokens(hidden_states, encoder_hidden_states)
    image_shift, image_scale, *image_modulation = block.img_mod(temb).chunk(6, dim=-1)
    text_shift, text_scale, *text_modulation = block.txt_mod(temb).chunk(6, dim=-1)
    image, text = block.attn(
        hidden_states=apply_norm(block.img_norm1, hidden_states, image_scale, image_shift),
        encoder_hidden_states=apply_norm(block.txt_norm1, encoder_hidden_states, text_scale, text_shift),
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = apply_feed_forward(block.img_norm2, block.img_mlp, hidden_states, image, image_modulation, clamp=True)
    text = apply_feed_forward(block.txt_norm2, block.txt_mlp, encoder_hidden_states, text, text_modulation, clamp=True)
    return text, image


def run_attention(
    attn: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Attention over the text tokens followed by the image tokens."""
    require_known_options(cross_attention_kwargs, "encoder_hidden_states_mask", "image_rotary_emb")
    image, text, tables = hidden_states, encoder_hidden_states, cross_attention_kwargs.get("image_rotary_emb")
    if text is None or attention_mask is not None or tables is None or not all(map(torch.is_complex, tables)):
        raise FusionFallback("it has no text tokens, no complex rotary tables, or an attention_mask")
    require_query_key_norms(attn.norm_q, attn.norm_k, attn.norm_added_q, attn.norm_added_k)
    require_tokens(image, text)
    mask = cross_attention_kwargs.get("encoder_hidden_states_mask")
    if mask is not None:
        mask = F.pad(mask, (0, image.shape[1]), value=1)[:, None, None]
    heads, text_length = (-1, attn.inner_dim // attn.heads), text.shape[1]
    image_tables, text_tables = ({"cos": table.real, "sin": table.imag} for table in tables)

    def project(image_projection: Any, image_norm: Any, text_projection: Any, text_norm: Any) -> Tensor:
        x = image_projection(image).unflatten(-1, heads)
        joint: Tensor = x.new_empty((x.shape[0], text_length + x.shape[1], *x.shape[2:]))
        layers.query_key_norm(x, image_norm.weight, eps=image_norm.eps, out=joint[:, text_length:], **image_tables)
        x = text_projection(text).unflatten(-1, heads)
        layers.query_key_norm(x, text_norm.weight, eps=text_norm.eps, out=joint[:, :text_length], **text_tables)
        return joint

    query = project(attn.to_q, attn.norm_q, attn.add_q_proj, attn.norm_added_q)
    key = project(attn.to_k, attn.norm_k, attn.add_k_proj, attn.norm_added_k)
    value = torch.cat([attn.add_v_proj(text), attn.to_v(image)], dim=1).unflatten(-1, heads)
    text_output, image_output = apply_attention(attn, query, key, value, mask).tensor_split([text_length], dim=1)
    return project_output(attn, image_output), attn.to_add_out(text_output.contiguous())


def _make_arguments(make_tensor: RandomTensorFactory) -> dict[str, Any]:
    return {
        "hidden_states": make_tensor(2, 3, 16),
        "encoder_hidden_states": make_tensor(2, 2, 16),
        "encoder_hidden_states_mask": torch.tensor([[True, True], [True, False]], device="cpu"),
        "image_rotary_emb": tuple(torch.view_as_complex(make_tensor(length, 4, 2)) for length in (3, 2)),
    }


def _make_block_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(16, 2, 8), {**_make_arguments(make_tensor), "temb": make_tensor(2, 16)}


def _make_attention_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield resolve_name(f"{_MODULE}:QwenImageTransformerBlock")(16, 2, 8).attn, _make_arguments(make_tensor)


FUSIONS = (
    Fusion(
        class_name=f"{_MODULE}:QwenImageTransformerBlock",
        forward=run_block,
        make_examples=_make_block_examples,
        bypasses=(f"{_MODULE}:QwenImageTransformerBlock._modulate", *NORM_FORWARDS),
    ),
    Fusion(
        class_name="diffusers.models.attention_processor:Attention",
        processor_name=_PROCESSOR,
        forward=run_attention,
        make_examples=_make_attention_examples,
        bypasses=(f"{_MODULE}:apply_rotary_emb_qwen", *NORM_FORWARDS),
    ),
)

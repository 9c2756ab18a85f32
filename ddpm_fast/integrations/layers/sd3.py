"""The joint block of Stable Diffusion 3 and 3.5, and its attention."""

from __future__ import annotations

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import (
    add_gated,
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
)

_PROCESSOR = "diffusers.models.attention_processor:JointAttnProcessor2_0"


def run_block(
    block: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor]:
    if block._chunk_size is not None:
        raise FusionFallback("it has a chunked feed-forward layer")
    is_last, options = block.context_pre_only, joint_attention_kwargs or {}
    require_norms(block.norm2, *(() if is_last else (block.norm2_context,)))
    require_tokens(hidden_states, encoder_hidden_states)

    image, gate, shift, scale, output_gate, *second_attention = block.norm1(hidden_states, emb=temb)
    if is_last:
        text, text_modulation = block.norm1_context(encoder_hidden_states, temb), []
    else:
        text, *text_modulation = block.norm1_context(encoder_hidden_states, emb=temb)
    image, text = block.attn(hidden_states=image, encoder_hidden_states=text, **options)
    if block.use_dual_attention:
        hidden_states = add_gated(hidden_states, image, gate)
        image, gate = block.attn2(hidden_states=second_attention[0], **options), second_attention[1]
    image = apply_feed_forward(block.norm2, block.ff, hidden_states, image, (gate, shift, scale, output_gate))
    if is_last:
        return None, image
    return apply_feed_forward(
        block.norm2_context, block.ff_context, encoder_hidden_states, text, text_modulation
    ), image


def run_attention(
    attn: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over the image tokens followed by the text tokens. The library ignores `attention_mask`."""
    require_known_options(cross_attention_kwargs)
    streams: list[tuple[Any, ...]] = [(hidden_states, attn.to_q, attn.to_k, attn.to_v)]
    query_norms, key_norms = [attn.norm_q], [attn.norm_k]
    if encoder_hidden_states is not None:
        streams.append((encoder_hidden_states, attn.add_q_proj, attn.add_k_proj, attn.add_v_proj))
        query_norms.append(attn.norm_added_q)
        key_norms.append(attn.norm_added_k)
    require_tokens(*[stream[0] for stream in streams])
    if any(norm is not None for norm in query_norms + key_norms):
        require_query_key_norms(*query_norms, *key_norms)

    operands = []
    for index, norms in enumerate((query_norms, key_norms, [None]), start=1):
        parts = [stream[index](stream[0]).unflatten(-1, (attn.heads, -1)) for stream in streams]
        if norms[0] is not None:
            joint = concatenate_queries_or_keys(list(zip(parts, norms, strict=True)))
        else:
            joint = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        operands.append(joint.transpose(1, 2))  # attention returns this memory order too, so `flatten` is a view
    del parts, joint
    query, key, value = operands
    x = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    del operands, query, key, value
    if encoder_hidden_states is None:
        return project_output(attn, x)
    image, text = x.tensor_split([hidden_states.shape[1]], dim=1)
    if not attn.context_pre_only:
        text = attn.to_add_out(text.contiguous())
    return project_output(attn, image), text


def _make_block_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    arguments = {"hidden_states": make_tensor(2, 3, 8), "encoder_hidden_states": make_tensor(2, 5, 8)}
    for options in ({"use_dual_attention": True}, {"context_pre_only": True}):
        yield cls(8, 2, 4, **options), {**arguments, "temb": make_tensor(2, 8)}


def _make_attention_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    options = {"heads": 2, "dim_head": 4, "added_kv_proj_dim": 8, "processor": resolve_name(_PROCESSOR)()}
    arguments = {"hidden_states": make_tensor(2, 3, 8), "encoder_hidden_states": make_tensor(2, 5, 8)}
    yield cls(8, context_pre_only=False, qk_norm="rms_norm", **options), arguments
    yield cls(8, context_pre_only=True, **options), arguments
    yield cls(8, qk_norm="rms_norm", **options), {"hidden_states": make_tensor(2, 3, 8)}


FUSIONS = (
    Fusion(
        class_name="diffusers.models.attention:JointTransformerBlock",
        forward=run_block,
        make_examples=_make_block_examples,
        bypasses=NORM_FORWARDS,
        ignores=("_chunk_dim",),
    ),
    Fusion(
        class_name="diffusers.models.attention_processor:Attention",
        processor_name=_PROCESSOR,
        forward=run_attention,
        make_examples=_make_attention_examples,
        bypasses=NORM_FORWARDS,
        ignores=("processor",),
    ),
)

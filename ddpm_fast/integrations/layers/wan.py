"""The block of Wan's video transformer, and its attention."""

from __future__ import annotations

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn

import ddpm_fast.layers as layers
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import (
    add_and_normalize,
    add_gated,
    apply_attention,
    apply_norm,
    project_output,
)
from ddpm_fast.integrations.layers.submodules import (
    NORM_FORWARDS,
    is_unmodified,
    require_no_extra_arguments,
    require_norms,
    require_query_key_norms,
    require_tokens,
)

_MODULE = "diffusers.models.transformers.transformer_wan"
RotaryTables = tuple[Tensor, Tensor]  # cos and sin, each [1, S, 1, D]


def run_block(
    block: LibraryModule, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: RotaryTables
) -> Tensor:
    """`temb` is [B, 6, C], or [B, S, 6, C] for a timestep per token. The modulation stays in float32."""
    norm1, norm2, norm3 = block.norm1, block.norm2, block.norm3
    has_cross_norm = not is_unmodified(norm2, nn.Identity)
    require_norms(norm1, norm3, *((norm2,) if has_cross_norm else ()))
    require_tokens(hidden_states)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (block.scale_shift_table + temb.float()).unbind(-2)
    x = hidden_states
    h = block.attn1(apply_norm(norm1, x, scale, shift), None, None, rotary_emb)
    if has_cross_norm:
        x, h = add_and_normalize(norm2, x, h, gate)
    else:
        x = h = add_gated(x, h, gate)
    h = block.attn2(h, encoder_hidden_states, None, None)
    x, h = add_and_normalize(norm3, x, h, None, mlp_scale, mlp_shift)
    return add_gated(x, block.ffn(h), mlp_gate)


def run_attention(
    attn: LibraryModule,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: RotaryTables | None = None,
    **kwargs: Any,
) -> Tensor:
    """Self-attention or cross-attention. The RMS norms span all heads."""
    require_no_extra_arguments((), kwargs)
    if attn.add_k_proj is not None or attn.processor._parallel_config is not None:
        raise FusionFallback("it attends to an image prompt, or is context-parallel")
    query_norm, key_norm = attn.norm_q, attn.norm_k
    require_query_key_norms(query_norm, key_norm)
    require_tokens(hidden_states)
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    if not attn.fused_projections:
        query, key, value = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
    elif attn.is_cross_attention:
        query, (key, value) = attn.to_q(hidden_states), attn.to_kv(context).chunk(2, dim=-1)
    else:
        query, key, value = attn.to_qkv(hidden_states).chunk(3, dim=-1)
    # Each table holds every angle twice, and the library reads these halves.
    tables = {} if rotary_emb is None else {"cos": rotary_emb[0][..., 0::2], "sin": rotary_emb[1][..., 1::2]}
    heads = (attn.heads, -1)
    query = _normalize(query_norm, query.unflatten(2, heads), tables)
    key = _normalize(key_norm, key.unflatten(2, heads), tables)
    return project_output(attn, apply_attention(attn, query, key, value.unflatten(2, heads), attention_mask))


def _normalize(norm: LibraryModule, x: Tensor, tables: dict[str, Any]) -> Tensor:
    return layers.query_key_norm(x, norm.weight, eps=norm.eps, across_heads=True, **tables)


def _make_arguments(make_tensor: RandomTensorFactory) -> dict[str, Any]:
    tables = (make_tensor(1, 3, 1, 8), make_tensor(1, 3, 1, 8))
    return {"hidden_states": make_tensor(2, 3, 16), "rotary_emb": tables}


def _make_block_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    arguments = {**_make_arguments(make_tensor), "encoder_hidden_states": make_tensor(2, 5, 16)}
    yield cls(16, 8, 2, cross_attn_norm=True), {**arguments, "temb": make_tensor(2, 6, 16)}
    yield cls(16, 8, 2, cross_attn_norm=False), {**arguments, "temb": make_tensor(2, 3, 6, 16)}


def _make_attention_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    options = {"heads": 2, "dim_head": 8, "processor": resolve_name(f"{_MODULE}:WanAttnProcessor")()}
    yield cls(16, **options), _make_arguments(make_tensor)
    yield cls(16, **options), {"hidden_states": make_tensor(2, 3, 16), "encoder_hidden_states": make_tensor(2, 5, 16)}


FUSIONS = (
    Fusion(
        class_name=f"{_MODULE}:WanTransformerBlock",
        forward=run_block,
        make_examples=_make_block_examples,
        bypasses=NORM_FORWARDS,
    ),
    Fusion(
        class_name=f"{_MODULE}:WanAttention",
        processor_name=f"{_MODULE}:WanAttnProcessor",
        forward=run_attention,
        make_examples=_make_attention_examples,
        bypasses=(f"{_MODULE}:_get_qkv_projections", *NORM_FORWARDS),
        ignores=("norm_added_k",),
    ),
)

"""BasicTransformerBlock: the block of DiT, and the one inside the spatial transformers of UNets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import add_and_normalize, add_gated, apply_norm
from ddpm_fast.integrations.layers.submodules import (
    NORM_FORWARDS,
    get_class_name,
    is_unmodified,
    require_norms,
    require_tokens,
)

_FEED_FORWARD = "diffusers.models.attention:FeedForward"


def run_block(
    block: LibraryModule,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Tensor | None = None,
    encoder_attention_mask: Tensor | None = None,
    timestep: Tensor | None = None,
    cross_attention_kwargs: dict[str, Any] | None = None,
    class_labels: Tensor | None = None,
    added_cond_kwargs: dict[str, Tensor] | None = None,
) -> Tensor:
    """Self-attention, optional cross-attention and a feed-forward layer. Each residual is fused with the next norm."""
    options = cross_attention_kwargs or {}
    if block.norm_type not in ("layer_norm", "ada_norm_zero"):
        raise FusionFallback(f"it has norm_type={block.norm_type!r}")
    if block.pos_embed is not None or block._chunk_size is not None or "gligen" in options or "scale" in options:
        raise FusionFallback(
            "it has a positional embedding, a chunked feed-forward layer, or the option gligen or scale"
        )
    is_adaptive, norm1, norm3, cross_attention = (
        block.norm_type == "ada_norm_zero",
        block.norm1,
        block.norm3,
        block.attn2,
    )
    norm2 = None if cross_attention is None else block.norm2
    require_norms(norm3, *(() if is_adaptive else (norm1,)), *(() if norm2 is None else (norm2,)))
    require_tokens(hidden_states)

    x, gate, shift, scale, output_gate = hidden_states, None, None, None, None
    if is_adaptive:
        h, gate, shift, scale, output_gate = norm1(x, timestep, class_labels, hidden_dtype=x.dtype)
    else:
        h = apply_norm(norm1, x)
    context = encoder_hidden_states if block.only_cross_attention else None
    h = block.attn1(h, encoder_hidden_states=context, attention_mask=attention_mask, **options)
    if cross_attention is not None:
        x, h = add_and_normalize(norm2, x, h, gate)
        gate = None
        h = cross_attention(
            h, encoder_hidden_states=encoder_hidden_states, attention_mask=encoder_attention_mask, **options
        )
    feed_forward = block.ff
    if output_gate is None and _is_unmodified_feed_forward(feed_forward):
        # The last matrix product accumulates into the residual stream, to which the norm's kernel has added its bias.
        activation, _, linear = feed_forward.net
        x, h = add_and_normalize(norm3, x, h, total_bias=linear.bias)
        x.view(-1, x.shape[-1]).addmm_(activation(h).flatten(0, 1), linear.weight.t())
        return x
    x, h = add_and_normalize(norm3, x, h, gate, scale, shift)
    h = feed_forward(h)
    return x + h if output_gate is None else add_gated(x, h, output_gate)


def _is_unmodified_feed_forward(feed_forward: LibraryModule) -> bool:
    cls = type(feed_forward)
    if (
        get_class_name(cls) != _FEED_FORWARD
        or not is_unmodified(feed_forward, cls)
        or len(net := feed_forward.net) != 3
    ):
        return False
    _, dropout, linear = net
    return is_unmodified(dropout, nn.Dropout) and not dropout.training and is_unmodified(linear, nn.Linear)


def _make_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    arguments = {"hidden_states": make_tensor(2, 3, 8), "encoder_hidden_states": make_tensor(2, 5, 4)}
    yield cls(8, 2, 4, cross_attention_dim=4), arguments
    indices = torch.tensor([1, 2], device="cpu")
    arguments = {**arguments, "timestep": indices, "class_labels": indices}
    for width in (None, 4):
        yield cls(8, 2, 4, cross_attention_dim=width, norm_type="ada_norm_zero", num_embeds_ada_norm=4), arguments


FUSIONS = (
    Fusion(
        class_name="diffusers.models.attention:BasicTransformerBlock",
        forward=run_block,
        make_examples=_make_examples,
        bypasses=(*NORM_FORWARDS, f"{_FEED_FORWARD}.forward", "torch.nn:Dropout.forward", "torch.nn:Linear.forward"),
        ignores=("_chunk_dim",),
    ),
)

"""The kernels of `ddpm_fast.layers`, applied with the parameters of torch's and diffusers' modules."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ddpm_fast.layers as layers
from ddpm_fast.integrations.layers.fusion import LibraryModule
from ddpm_fast.integrations.layers.submodules import is_rms_norm, is_unmodified

GROUP_NORM_FORWARD = "torch.nn:GroupNorm.forward"
CONVOLUTION_FORWARDS = ("torch.nn:Conv2d.forward", "torch.nn:Conv2d._conv_forward")


def is_channels_last(x: Tensor) -> bool:
    """As torch's convolutions decide it: unlike `is_contiguous`, they also read the stride of a batch of one."""
    return x.is_contiguous(memory_format=torch.channels_last) and x.stride(0) >= x.stride(2)


def to_memory_format(x: Tensor, channels_last: bool) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def apply_group_norm(norm: LibraryModule, x: Tensor, **options: Any) -> Tensor:
    parameters = norm._parameters
    return layers.group_norm(
        x, norm.num_groups, parameters["weight"], parameters.get("bias"), eps=norm.eps, channels_last=True, **options
    )


def apply_norm(norm: LibraryModule, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    """norm(x) · (1 + scale) + shift."""
    parameters, rms = norm._parameters, is_rms_norm(norm)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    return layers.modulated_norm(x, weight, bias, eps=norm.eps, rms=rms, scale=scale, shift=shift)


def add_and_normalize(
    norm: LibraryModule,
    x: Tensor,
    y: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    total_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With h = x + gate · y: h + total_bias, and norm(h) · (1 + scale) + shift."""
    if y.shape != x.shape:  # a hook or a processor may return anything that broadcasts
        x, y = torch.broadcast_tensors(x, y)
    parameters, rms = norm._parameters, is_rms_norm(norm)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    return layers.residual_norm(
        x, y, weight, bias, gate=gate, eps=norm.eps, rms=rms, scale=scale, shift=shift, total_bias=total_bias
    )


def add_gated(x: Tensor, y: Tensor, gate: Tensor, clamp: bool = False) -> Tensor:
    """x + gate · y. With `clamp`, a float16 result is clipped to the finite range."""
    if y.shape != x.shape:
        x, y = torch.broadcast_tensors(x, y)
    return layers.residual(x, y, gate=gate, clamp=clamp and x.dtype == y.dtype == torch.float16)


def is_unmodified_convolution(convolution: LibraryModule) -> bool:
    attributes = convolution.__dict__
    return (
        is_unmodified(convolution, nn.Conv2d)
        and attributes["padding_mode"] == "zeros"
        and "_conv_forward" not in attributes
    )


def is_pointwise_convolution(convolution: LibraryModule) -> bool:
    """Whether `convolution` is a matrix product over the channels of each pixel."""
    return is_unmodified_convolution(convolution) and (
        (convolution.kernel_size, convolution.stride, convolution.padding, convolution.groups)
        == ((1, 1), (1, 1), (0, 0), 1)
    )


def convolve(convolution: LibraryModule, x: Tensor, channels_last: bool = True) -> tuple[Tensor, Tensor | None]:
    """The convolution of a channels-last `x`, and the bias that the caller has yet to add.

    A convolution with a LoRA or a hook is called as a module, in the memory format that `channels_last` selects.
    """
    if not is_unmodified_convolution(convolution):
        return convolution(to_memory_format(x, channels_last)), None
    attributes = convolution.__dict__
    weight, bias = attributes["_parameters"]["weight"], attributes["_parameters"]["bias"]
    return F.conv2d(
        x, weight, None, attributes["stride"], attributes["padding"], attributes["dilation"], attributes["groups"]
    ), bias


def concatenate_queries_or_keys(
    parts: list[tuple[Tensor, LibraryModule]], cos: Tensor | None = None, sin: Tensor | None = None
) -> Tensor:
    """RMS-normalise each [B, S, H, D] tensor with its norm, rotate it, and concatenate the results along S.

    `cos` and `sin` cover the joint sequence.
    """
    if len(parts) == 1:
        x, norm = parts[0]
        return layers.query_key_norm(x, norm._parameters.get("weight"), eps=norm.eps, cos=cos, sin=sin)
    lengths = [x.shape[1] for x, _ in parts]
    first = parts[0][0]
    joint = first.new_empty((first.shape[0], sum(lengths), *first.shape[2:]))
    start = 0
    for (x, norm), length in zip(parts, lengths, strict=True):
        rows = slice(start, start + length)
        tables: dict[str, Any] = {} if cos is None or sin is None else {"cos": cos[rows], "sin": sin[rows]}
        layers.query_key_norm(x, norm._parameters.get("weight"), eps=norm.eps, out=joint[:, rows], **tables)
        start += length
    return joint


def project_output(attn: LibraryModule, x: Tensor) -> Tensor:
    """A linear layer adds its bias in the matrix product only if its input is contiguous."""
    x = x.contiguous()
    for layer in attn.to_out:
        x = layer(x)
    return x


def apply_feed_forward(
    norm: LibraryModule,
    feed_forward: LibraryModule,
    x: Tensor,
    attention_output: Tensor,
    modulation: Sequence[Tensor],
    clamp: bool = False,
) -> Tensor:
    """The second half of an adaLN-Zero block: both gated residuals, and the modulated feed-forward layer between."""
    attention_gate, shift, scale, output_gate = modulation
    x, h = add_and_normalize(norm, x, attention_output, attention_gate, scale, shift)
    return add_gated(x, feed_forward(h), output_gate, clamp)


def apply_attention(attn: LibraryModule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """[B, S, H, D] to [B, S, H·D], with the backend that the user has chosen in diffusers."""
    processor = attn.processor
    dispatch = sys.modules[type(processor).__module__].dispatch_attention_fn
    backend, parallel_config = processor._attention_backend, processor._parallel_config
    x: Tensor = dispatch(query, key, value, attn_mask=mask, backend=backend, parallel_config=parallel_config)
    return x.flatten(2).to(query.dtype)

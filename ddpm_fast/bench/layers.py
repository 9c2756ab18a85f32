"""The layers at the shapes of published models, each beside the eager ops that diffusers runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import ddpm_fast.layers as layers

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Shape = tuple[int, ...]
GROUP_COUNT, EPS = 32, 1e-6


@dataclass(frozen=True)
class LayerCase:
    fused: Function
    eager: Function
    input_shapes: tuple[Shape, ...]
    pass_count: float  # the kernel's memory traffic, in units of the first input's size
    float32_inputs: tuple[int, ...] = ()  # indices
    channels_last: bool = False

    def make_inputs(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        inputs = [
            torch.randn(shape, dtype=torch.float32 if index in self.float32_inputs else dtype, device=device)
            for index, shape in enumerate(self.input_shapes)
        ]
        if not self.channels_last:
            return inputs
        return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]

    def count_bytes(self, dtype: torch.dtype) -> int:
        return int(self.pass_count * torch.Size(self.input_shapes[0]).numel() * dtype.itemsize)


def _make_group_norm_case(*shape: int, channels_last: bool = True) -> LayerCase:
    def run_fused(x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor) -> Tensor:
        return layers.group_norm(x, GROUP_COUNT, weight, bias, eps=EPS, addend=addend, activation="silu")

    def run_eager(x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor) -> Tensor:
        return functional.silu(functional.group_norm(x + addend[:, :, None, None], GROUP_COUNT, weight, bias, EPS))

    return LayerCase(run_fused, run_eager, (shape, shape[1:2], shape[1:2], shape[:2]), 3, channels_last=channels_last)


def _make_residual_group_norm_case(*shape: int) -> LayerCase:
    def run_fused(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, y_bias: Tensor) -> tuple[Tensor, Tensor]:
        return layers.residual_group_norm(x, y, GROUP_COUNT, weight, bias, y_bias=y_bias, eps=EPS, activation="silu")

    def run_eager(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor, y_bias: Tensor) -> tuple[Tensor, Tensor]:
        total = x + (y + y_bias[:, None, None])
        return total, functional.silu(functional.group_norm(total, GROUP_COUNT, weight, bias, EPS))

    return LayerCase(run_fused, run_eager, (shape, shape, *[shape[1:2]] * 3), pass_count=5, channels_last=True)


def _make_image_residual_case(*shape: int) -> LayerCase:
    return LayerCase(
        lambda x, y, bias: layers.residual(x, y, bias=bias, channel_dim=1),
        lambda x, y, bias: x + (y + bias[:, None, None]),
        (shape, shape, shape[1:2]),
        pass_count=3,
        channels_last=True,
    )


def _make_gated_residual_case(*shape: int) -> LayerCase:
    return LayerCase(
        lambda x, y, gate: layers.residual(x, y, gate=gate),
        lambda x, y, gate: x + gate[:, None] * y,
        (shape, shape, shape[::2]),
        pass_count=3,
    )


def _modulate_eager(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normalized = functional.layer_norm(x.to(scale.dtype), x.shape[-1:], eps=EPS)
    return (normalized * (1 + scale[:, None]) + shift[:, None]).to(x.dtype)


def _make_modulated_norm_case(*shape: int, float32_inputs: tuple[int, ...] = ()) -> LayerCase:
    def run_fused(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return layers.modulated_norm(x, eps=EPS, scale=scale, shift=shift)

    return LayerCase(run_fused, _modulate_eager, (shape, shape[::2], shape[::2]), 2, float32_inputs)


def _make_residual_norm_case(*shape: int) -> LayerCase:
    def run_fused(x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        return layers.residual_norm(x, y, gate=gate, eps=EPS, scale=scale, shift=shift)

    def run_eager(x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        total = x + gate[:, None] * y
        return total, _modulate_eager(total, scale, shift)

    return LayerCase(run_fused, run_eager, (shape, shape, *[shape[::2]] * 3), pass_count=4)


def _make_affine_residual_norm_case(*shape: int) -> LayerCase:
    def run_eager(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        total = x + y
        return total, functional.layer_norm(total, shape[-1:], weight, bias)

    return LayerCase(layers.residual_norm, run_eager, (shape, shape, shape[-1:], shape[-1:]), pass_count=4)


def _make_geglu_case(*shape: int) -> LayerCase:
    def run_eager(x: Tensor) -> Tensor:
        value, gate = x.chunk(2, dim=-1)
        return value * functional.gelu(gate)

    return LayerCase(layers.gated_activation, run_eager, (shape,), pass_count=1.5)


def _make_gelu_case(*shape: int) -> LayerCase:
    run_fused = partial(layers.gated_activation, activation="gelu_tanh", gated=False)
    return LayerCase(run_fused, partial(functional.gelu, approximate="tanh"), (shape,), pass_count=2)


def _make_query_key_case(*shape: int, across_heads: bool = False, per_pair: bool = False) -> LayerCase:
    _, token_count, head_count, head_dim = shape

    def run_fused(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return layers.query_key_norm(x, weight, eps=EPS, across_heads=across_heads, cos=cos, sin=sin)

    def run_eager(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = functional.rms_norm(x.flatten(2) if across_heads else x, weight.shape, weight, EPS).view(shape)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = cos[:, None], sin[:, None]
        if per_pair:
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3).to(x.dtype)
        return (x * cos + torch.stack([-odd, even], -1).flatten(3) * sin).to(x.dtype)

    weight_shape = (head_count * head_dim if across_heads else head_dim,)
    table_shape = (token_count, head_dim // 2 if per_pair else head_dim)
    return LayerCase(run_fused, run_eager, (shape, weight_shape, table_shape, table_shape), 2, float32_inputs=(2, 3))


LAYER_CASES = {
    "group_norm VAE": _make_group_norm_case(1, 128, 1024, 1024),
    "group_norm VAE contiguous": _make_group_norm_case(1, 512, 256, 256, channels_last=False),
    "group_norm SDXL": _make_group_norm_case(2, 320, 128, 128),
    "group_norm SD1.5": _make_group_norm_case(2, 1280, 16, 16),
    "residual_group_norm VAE": _make_residual_group_norm_case(1, 128, 1024, 1024),
    "residual VAE": _make_image_residual_case(1, 128, 1024, 1024),
    "residual SD1.5": _make_image_residual_case(2, 320, 64, 64),
    "residual Flux": _make_gated_residual_case(1, 4608, 3072),
    "modulated_norm Flux": _make_modulated_norm_case(1, 4608, 3072),
    "modulated_norm Wan": _make_modulated_norm_case(1, 32760, 5120, float32_inputs=(1, 2)),
    "residual_norm Flux": _make_residual_norm_case(1, 4096, 3072),
    "residual_norm SD3": _make_residual_norm_case(2, 4096, 1536),
    "residual_norm SDXL": _make_affine_residual_norm_case(2, 1024, 1280),
    "residual_norm SD1.5": _make_affine_residual_norm_case(2, 4096, 320),
    "gated_activation SDXL": _make_geglu_case(2, 4096, 5120),
    "gated_activation Flux": _make_gelu_case(1, 4608, 12288),
    "query_key_norm Flux": _make_query_key_case(1, 4608, 24, 128),
    "query_key_norm Qwen-Image": _make_query_key_case(1, 6889, 24, 128, per_pair=True),
    "query_key_norm Wan": _make_query_key_case(1, 32760, 40, 128, across_heads=True, per_pair=True),
}

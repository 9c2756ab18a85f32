"""Gated activations and adaptive norms, which many model families share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import ddpm_fast.layers as layers
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.epilogue import apply_linear_gelu, supports_gelu_epilogue
from ddpm_fast.integrations.layers.fusion import Example, Fusion, LibraryModule, RandomTensorFactory
from ddpm_fast.integrations.layers.operations import apply_norm
from ddpm_fast.integrations.layers.submodules import (
    NORM_FORWARDS,
    is_unmodified,
    require_no_extra_arguments,
    require_norms,
    require_tokens,
    require_unmodified,
)

_ACTIVATIONS = "diffusers.models.activations"
_NORMS = "diffusers.models.normalization"


def run_geglu(module: LibraryModule, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require_no_extra_arguments(args, kwargs)
    if "gelu" in module.__dict__:
        raise FusionFallback("gelu is replaced on this object")
    return layers.gated_activation(module.proj(hidden_states), "gelu")


def run_gelu(module: LibraryModule, hidden_states: Tensor) -> Tensor:
    if "gelu" in module.__dict__:
        raise FusionFallback("gelu is replaced on this object")
    linear = module.proj
    if module.approximate != "tanh":
        return layers.gated_activation(linear(hidden_states), "gelu", gated=False)
    if is_unmodified(linear, nn.Linear) and (bias := linear.bias) is not None and supports_gelu_epilogue(hidden_states):
        return apply_linear_gelu(hidden_states, linear.weight, bias)
    return layers.gated_activation(linear(hidden_states), "gelu_tanh", gated=False)


def run_swiglu(module: LibraryModule, hidden_states: Tensor) -> Tensor:
    require_unmodified(module.activation, nn.SiLU)
    return layers.gated_activation(module.proj(hidden_states), "silu")


def run_rms_norm(module: LibraryModule, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    # Otherwise the library's result has the weight's dtype, or the input's strides.
    if weight is not None and (type(weight) is not nn.Parameter or weight.ndim != 1):
        raise FusionFallback("its weight has several dimensions, or is of a tensor subclass")
    if weight is not None and weight.dtype != hidden_states.dtype:
        raise FusionFallback(f"its weight is {weight.dtype} and its input {hidden_states.dtype}")
    if hidden_states.ndim < 2 or not hidden_states.is_contiguous():
        raise FusionFallback("its input is one-dimensional or not contiguous")
    return layers.modulated_norm(hidden_states, weight, module.bias, eps=module.eps, rms=True)


def run_ada_norm_zero(
    module: LibraryModule,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...]:
    norm, embedder = _get_norm(module, x), module.emb
    if embedder is not None:
        emb = embedder(timestep, class_labels, hidden_dtype=hidden_dtype)
    shift, scale, *others = module.linear(module.silu(emb)).chunk(6, dim=1)
    return _modulate(norm, x, scale, shift), *others


def run_ada_norm_zero_single(module: LibraryModule, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, Tensor]:
    norm = _get_norm(module, x)
    shift, scale, gate = module.linear(module.silu(emb)).chunk(3, dim=1)
    return _modulate(norm, x, scale, shift), gate


def run_ada_norm_dual(module: LibraryModule, hidden_states: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    norm = _get_norm(module, hidden_states)
    shift, scale, *others, second_shift, second_scale, second_gate = module.linear(module.silu(emb)).chunk(9, dim=1)
    first = _modulate(norm, hidden_states, scale, shift)
    return first, *others, _modulate(norm, hidden_states, second_scale, second_shift), second_gate


def run_ada_norm_continuous(module: LibraryModule, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    norm = _get_norm(module, x)
    scale, shift = module.linear(module.silu(conditioning_embedding).to(x.dtype)).chunk(2, dim=1)
    return _modulate(norm, x, scale, shift)


def _get_norm(module: LibraryModule, x: Tensor) -> LibraryModule:
    norm = module.norm
    require_norms(norm)
    require_tokens(x)
    return norm


def _modulate(norm: LibraryModule, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if scale.ndim == 2 and scale.dtype == x.dtype and scale.shape[0] in (1, x.shape[0]):
        return apply_norm(norm, x, scale, shift)
    normalized: Tensor = norm(x)
    return normalized * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)  # the result is promoted or broadcast


def _make_activation_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(8, 16), {"hidden_states": make_tensor(2, 3, 8)}


def _make_gelu_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for approximate in ("none", "tanh"):
        yield cls(8, 16, approximate=approximate), {"hidden_states": make_tensor(2, 3, 8)}


def _make_rms_norm_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(8, eps=0.1, bias=True), {"hidden_states": make_tensor(2, 3, 8)}


def _make_zero_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(8), {"x": make_tensor(2, 3, 8), "emb": make_tensor(2, 8)}


def _make_dual_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    yield cls(8), {"hidden_states": make_tensor(2, 3, 8), "emb": make_tensor(2, 8)}


def _make_continuous_examples(cls: type, make_tensor: RandomTensorFactory) -> Iterator[Example]:
    for norm_type in ("layer_norm", "rms_norm"):
        yield cls(8, 4, norm_type=norm_type), {"x": make_tensor(2, 3, 8), "conditioning_embedding": make_tensor(2, 4)}


FUSIONS = (
    Fusion(
        class_name=f"{_ACTIVATIONS}:GELU",
        forward=run_gelu,
        make_examples=_make_gelu_examples,
        bypasses=(f"{_ACTIVATIONS}:GELU.gelu", "torch.nn:Linear.forward"),
    ),
    Fusion(
        class_name=f"{_ACTIVATIONS}:GEGLU",
        forward=run_geglu,
        make_examples=_make_activation_examples,
        bypasses=(f"{_ACTIVATIONS}:GEGLU.gelu",),
    ),
    Fusion(
        class_name=f"{_ACTIVATIONS}:SwiGLU",
        forward=run_swiglu,
        make_examples=_make_activation_examples,
        bypasses=("torch.nn:SiLU.forward",),
    ),
    Fusion(class_name=f"{_NORMS}:RMSNorm", forward=run_rms_norm, make_examples=_make_rms_norm_examples),
    *(
        Fusion(class_name=f"{_NORMS}:{name}", forward=forward, make_examples=make_examples, bypasses=NORM_FORWARDS)
        for name, forward, make_examples in (
            ("AdaLayerNormZero", run_ada_norm_zero, _make_zero_examples),
            ("AdaLayerNormZeroSingle", run_ada_norm_zero_single, _make_zero_examples),
            ("SD35AdaLayerNormZeroX", run_ada_norm_dual, _make_dual_examples),
            ("AdaLayerNormContinuous", run_ada_norm_continuous, _make_continuous_examples),
        )
    ),
)

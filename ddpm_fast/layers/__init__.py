"""Fused layers: the memory-bound ops between a model's matrix products, each as one Triton kernel.

Arithmetic is float32, rounded once. Where no kernel applies (a CPU, float64, gradients, a tracer), a function evaluates
the same formula in eager torch. `ops/` has each layer's checks, eager form and launch plan, and `kernels/` its Triton
code, which is imported on first use.
"""

from ddpm_fast.layers import torch_ops as _library  # noqa: F401  (registers the torch ops)
from ddpm_fast.layers.ops.gated_activation import gated_activation
from ddpm_fast.layers.ops.group_norm import group_norm, residual_group_norm
from ddpm_fast.layers.ops.modulated_norm import modulated_norm, residual_norm
from ddpm_fast.layers.ops.query_key_norm import query_key_norm
from ddpm_fast.layers.ops.residual import residual
from ddpm_fast.layers.support import get_fallback_reason

__all__ = [
    "gated_activation",
    "get_fallback_reason",
    "group_norm",
    "modulated_norm",
    "query_key_norm",
    "residual",
    "residual_group_norm",
    "residual_norm",
]

"""The activations of feed-forward layers: GEGLU, SwiGLU and their ungated forms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ddpm_fast.checks import check_choice
from ddpm_fast.layers.call import LayerCall, OutputSpec, check_flags, check_input
from ddpm_fast.layers.dispatch import run_layer
from ddpm_fast.layers.launch import Launch, Plan, divide_up, merge_dimensions, needs_int64

BLOCK_SIZE, WARP_COUNT = 2048, 4
ACTIVATIONS = ("gelu", "gelu_tanh", "silu")


def gated_activation(
    x: Tensor,
    activation: Literal["gelu", "gelu_tanh", "silu"] = "gelu",
    *,
    gated: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """x[..., :C] · activation(x[..., C:]) for `x` of shape [..., 2C], or activation(x) if not `gated`.

    Args:
        activation: "gelu" gives GEGLU and "silu" gives SwiGLU. "gelu_tanh" is GELU's tanh approximation.
        out: Receives the result. It may be strided, such as a slice of the next concatenation.

    Returns:
        A contiguous tensor of `x`'s dtype.
    """
    return run_layer(GatedActivation, (x,), (activation, gated), out)[0]


@dataclass
class GatedActivation(LayerCall):
    name = "gated_activation"
    accepts_out = True

    x: Tensor
    activation: str
    gated: bool

    def check_arguments(self) -> OutputSpec:
        x = self.x
        check_input("x", x, min_ndim=1)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_flags(gated=self.gated)
        if self.gated and x.shape[-1] % 2:
            raise ValueError(f"the last dimension of x must be even when gated=True, got shape {tuple(x.shape)}")
        return OutputSpec((*x.shape[:-1], x.shape[-1] // (2 if self.gated else 1)), x.dtype, x.device)

    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        x = self.x.to(dtype)
        half_width = x.shape[-1] // 2
        gate = x[..., half_width:] if self.gated else x
        if self.activation == "silu":
            result = functional.silu(gate)
        else:
            result = functional.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return [x[..., :half_width] * result if self.gated else result]

    def plan_launches(self, out: Tensor) -> Plan | None:
        from ddpm_fast.layers.kernels.gated_activation import gated_activation_kernel

        x, width = self.x, out.shape[-1]
        if (layout := merge_dimensions(out, [x[..., :width]])) is None:
            return None
        (batch_size, row_count, column_count), strides = layout
        gate_offset = width * x.stride(-1) if self.gated else 0
        constants = (self.activation, self.gated, BLOCK_SIZE, needs_int64(x, out))
        arguments = (*strides, row_count, column_count, gate_offset, *constants)
        program_count = batch_size * divide_up(row_count * column_count, BLOCK_SIZE)
        return Plan([Launch(gated_activation_kernel, program_count, ("x", "out"), arguments, WARP_COUNT)])

    @classmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        return cls(make_tensor(2, 5, 96), "gelu", True)

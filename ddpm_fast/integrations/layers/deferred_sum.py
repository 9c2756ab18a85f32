"""`DeferredSum`: the additions after a convolution, left to the kernel that next reads their result."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

import ddpm_fast.layers as layers
from ddpm_fast.integrations.layers.fusion import LibraryModule
from ddpm_fast.integrations.layers.operations import apply_group_norm, convolve, is_pointwise_convolution


@dataclass(slots=True)
class DeferredSum:
    """The image (x + x_bias + y + y_bias) · scale. A method that computes it stores it in `y`, and frees the rest."""

    y: Tensor
    y_bias: Tensor | None = None  # if present, `y` is a convolution's output that nothing else refers to
    x: Tensor | None = None
    x_bias: Tensor | None = None
    scale: float = 1.0

    def evaluate(self) -> Tensor:
        if self.x is not None or self.y_bias is not None:
            out = None if self.y_bias is None else self.y
            total = layers.residual(
                self.x, self.y, bias=self.y_bias, x_bias=self.x_bias, scale=self.scale, channel_dim=1, out=out
            )
            self._store(total)
        return self.y

    def normalize(self, norm: LibraryModule) -> Tensor:
        """silu(norm(self)). Afterwards only `y` and `y_bias` are present."""
        if self.scale != 1:
            self.evaluate()
        if self.x is None:
            return apply_group_norm(norm, self.y, input_bias=self.y_bias, activation="silu")
        total, normalized = layers.residual_group_norm(
            self.x,
            self.y,
            norm.num_groups,
            norm.weight,
            norm.bias,
            x_bias=self.x_bias,
            y_bias=self.y_bias,
            eps=norm.eps,
            activation="silu",
            channels_last=True,
        )
        self._store(total)
        return normalized

    def apply_shortcut(self, convolution: LibraryModule, channels_last: bool) -> tuple[Tensor, Tensor | None]:
        """As `convolve`, after `normalize`. `convolution` is None for the identity."""
        if convolution is None:
            return self.y, self.y_bias
        if self.y_bias is None or not is_pointwise_convolution(convolution):
            return convolve(convolution, self.evaluate(), channels_last)
        output, bias = convolve(convolution, self.y)
        return output, F.linear(self.y_bias, convolution.weight.flatten(1), bias)  # W(y + b) = Wy + Wb

    def _store(self, total: Tensor) -> None:
        self.y, self.y_bias, self.x, self.x_bias, self.scale = total, None, None, None, 1.0

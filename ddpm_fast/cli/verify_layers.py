"""Every fused layer against the reference, for whichever backend is active."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import ddpm_fast.layers as layers
from ddpm_fast.cli.verify import find_mismatch
from ddpm_fast.reference import layers as reference_layers

IMAGES, TOKENS, HEADS = (2, 48, 13, 9), (2, 7, 96), (2, 3, 3, 32)

# The keyword arguments of each function. A tuple is the shape of a random tensor.
CASES: dict[str, dict[str, Any]] = {
    "group_norm": {"x": IMAGES, "group_count": 2, "weight": (48,), "addend": (2, 48), "activation": "silu"},
    "residual_group_norm": {"x": IMAGES, "y": IMAGES, "group_count": 2, "y_bias": (48,), "activation": "silu"},
    "residual": {"x": IMAGES, "y": IMAGES, "bias": (48,), "gate": (2, 48), "scale": 0.5, "channel_dim": 1},
    "modulated_norm": {"x": TOKENS, "rms": True, "weight": (96,), "scale": TOKENS, "shift": TOKENS},
    "residual_norm": {"x": TOKENS, "y": TOKENS, "gate": (2, 96), "scale": (2, 96), "shift": (2, 96)},
    "gated_activation": {"x": TOKENS, "activation": "silu"},
    "query_key_norm": {"x": HEADS, "weight": (32,), "cos": (3, 16), "sin": (3, 16)},
}


def compare_layers(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
    """Yield each function's name, and an error message or None."""
    generator = torch.Generator().manual_seed(0)
    for name, case in CASES.items():
        tensors = {
            key: torch.randn(shape, generator=generator).to(dtype)
            for key, shape in case.items()
            if isinstance(shape, tuple)
        }
        if name == "residual_group_norm":  # it normalizes the rounded sum, so that must be exact in every dtype
            tensors = {key: (16 * x).round() / 16 for key, x in tensors.items()}
        results = getattr(layers, name)(**case | {key: _move_input(x, device) for key, x in tensors.items()})
        expected = getattr(reference_layers, name)(**case | {key: x.double().numpy() for key, x in tensors.items()})
        pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
        messages = (find_mismatch(result, torch.from_numpy(array), torch.finfo(dtype).eps) for result, array in pairs)
        yield f"layers.{name}", next(filter(None, messages), None)


def _move_input(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, memory_format=torch.channels_last if x.shape == IMAGES else torch.contiguous_format)

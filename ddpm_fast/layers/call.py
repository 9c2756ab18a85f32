"""`LayerCall`, the base class of every layer's arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ddpm_fast.checks import check_floating_tensor
from ddpm_fast.layers.launch import Plan

LAYERS: list[type[LayerCall]] = []


class OutputSpec(NamedTuple):
    """The shape, dtype and layout that the kernel, the eager form and the fake implementation all return."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = False

    def allocate(self) -> Tensor:
        if not self.channels_last:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        batch_size, channel_count, *spatial_shape = self.shape
        shape = (batch_size, *spatial_shape, channel_count)
        return torch.empty(shape, dtype=self.dtype, device=self.device).movedim(-1, 1)

    def convert(self, result: Tensor) -> Tensor:
        """Round `result` to `dtype`, into new memory. Unlike `allocate().copy_()`, this works under vmap."""
        if not self.channels_last:
            return result.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return result.movedim(1, -1).to(self.dtype, memory_format=torch.contiguous_format, copy=True).movedim(-1, 1)


class LayerCall(ABC):
    """A subclass is a dataclass of one layer's arguments, tensors first. Its fields are the torch op's schema."""

    name: ClassVar[str]
    accepts_out: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        LAYERS.append(cls)

    @abstractmethod
    def check_arguments(self) -> OutputSpec:
        """Raise an error that names an invalid argument, or else describe the outputs."""

    @abstractmethod
    def evaluate_eager(self, dtype: torch.dtype) -> list[Tensor]:
        """Evaluate the formula in torch, in `dtype`."""

    @abstractmethod
    def plan_launches(self, out: Tensor) -> Plan | None:
        """Plan the launches for non-empty outputs laid out like `out`. None if no kernel supports the layout."""

    @classmethod
    @abstractmethod
    def make_example(cls, make_tensor: Callable[..., Tensor]) -> LayerCall:
        """Build the self-test's call, in a form that models use too. `make_tensor` takes the sizes."""

    def count_outputs(self) -> int:
        return 1

    def run_eager(self, spec: OutputSpec) -> list[Tensor]:
        results = self.evaluate_eager(torch.promote_types(spec.dtype, torch.float32))
        return [spec.convert(result) for result in results]


def check_input(name: str, tensor: Tensor, *, min_ndim: int) -> None:
    if check_floating_tensor(name, tensor).ndim < min_ndim:
        raise ValueError(f"{name} must have at least {min_ndim} dimensions, got shape {tuple(tensor.shape)}")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be a bool, got {value!r}")


def check_device(name: str, operand: Tensor, device: torch.device) -> None:
    if check_floating_tensor(name, operand).device != device:
        raise ValueError(f"{name} must be on {device}, got {operand.device}")


def check_shapes(shape: tuple[int, ...], device: torch.device, **operands: Tensor | None) -> None:
    """Each operand that is present must have exactly `shape`."""
    for name, operand in operands.items():
        if operand is not None:
            check_device(name, operand, device)
            if tuple(operand.shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(operand.shape)}")


def check_broadcasts(x: Tensor, channel_dim: int, **operands: Tensor | None) -> None:
    """Each operand that is present must be [C] or [B, C], or have `x.ndim` dimensions and broadcast to `x`."""
    for name, operand in operands.items():
        if operand is None:
            continue
        check_device(name, operand, x.device)
        shape = _align_shape(operand, x, channel_dim)
        if len(shape) != x.ndim or any(size != 1 and size != x.shape[dim] for dim, size in enumerate(shape)):
            raise ValueError(
                f"{name} must be [C] or [B, C] with C = {x.shape[channel_dim]}, or have {x.ndim} dimensions and "
                f"broadcast to {tuple(x.shape)}, got shape {tuple(operand.shape)}"
            )


def align_operand(operand: Tensor, x: Tensor, channel_dim: int = -1) -> Tensor:
    """View an operand that passed `check_broadcasts` with `x.ndim` dimensions."""
    return operand.reshape(_align_shape(operand, x, channel_dim))


def _align_shape(operand: Tensor, x: Tensor, channel_dim: int) -> list[int]:
    is_per_sample = operand.ndim == 2 < x.ndim and channel_dim % x.ndim != 0
    if operand.ndim != 1 and not is_per_sample:
        return list(operand.shape)
    shape = [1] * x.ndim
    shape[0] = operand.shape[0] if is_per_sample else 1
    shape[channel_dim] = operand.shape[-1]
    return shape


def get_sum_dtype(x: Tensor, y: Tensor | None) -> torch.dtype:
    """`torch.promote_types` for floats, which would itself appear as an op to a dispatch mode."""
    if y is None or x.dtype == y.dtype:
        return x.dtype
    return torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32


def is_channels_last(x: Tensor) -> bool:
    return x.ndim > 2 and x.stride(1) == 1 and x.stride(-1) != 1

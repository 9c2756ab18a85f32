"""The `triton` backend, for GPUs that the CUDA module doesn't support, or when it isn't built.

`csrc/python/triton.h` calls `prepare_launch` once for each layout, and then only the `PreparedLaunch` that it returned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import ddpm_fast._native as _native
from ddpm_fast.backends import gpu, signatures
from ddpm_fast.backends.triton_formulas import FORMULAS, INTERPRETED
from ddpm_fast.backends.triton_kernels import noisy_kernel, tile_kernel
from ddpm_fast.backends.triton_select import select_abs_quantile as select_abs_quantile

block, warps = 2048, 4  # elements and warps per program: the fastest in `benchmarks/sweep.py` on an H100

# `debug`, which the timestep assertion needs, would otherwise add an overflow check to every integer operation.
_OPTIONS = {"sanitize_overflow": False, "enable_fp_fusion": True}

Strides = tuple[tuple[int, ...], ...]  # an entry per operand, empty for an absent one


def get_unsupported_reason(device: torch.device) -> str | None:
    return None if device.type == "cuda" or INTERPRETED else "it needs a GPU, or TRITON_INTERPRET=1"


def make_launcher(device: torch.device, *, draws: bool) -> _native.Launcher:
    is_nvidia = device.type == "cuda" and not torch.version.hip and not INTERPRETED
    return gpu.make_launcher(_get_backend(block, warps, is_nvidia), device, draws=draws)


@cache
def _get_backend(block: int, warps: int, is_nvidia: bool) -> object:
    return _native.make_triton_backend(partial(prepare_launch, block=block, warps=warps, is_nvidia=is_nvidia))


@dataclass
class PreparedLaunch:
    """A kernel, with the arguments that depend on the layout alone."""

    kernel: Any
    program_count: int
    static_arguments: tuple[object, ...]
    options: dict[str, object]
    chunk_count: int = 1  # per sample, each with a partial sum
    compiled: Any = None

    def __call__(
        self, stream: int, data: object, sums: tuple[Tensor | tuple[()], ...], *dynamic_arguments: object
    ) -> None:
        partial_sums = sums
        if self.chunk_count != 1:
            partial_sums = tuple(x.new_empty(len(x), self.chunk_count) if isinstance(x, Tensor) else x for x in sums)
        if self.compiled is not None:
            self.compiled(data, partial_sums, *dynamic_arguments, *self.static_arguments, stream=stream)
        elif self.program_count:
            # Triton's JIT path computes the specialization, which takes longer than the rest of a small call.
            compiled = self.kernel[(self.program_count,)](
                data, partial_sums, *dynamic_arguments, *self.static_arguments, **self.options
            )
            self.compiled = None if INTERPRETED else compiled[self.program_count, 1, 1]
        if partial_sums is not sums:
            for partial_sum, total in zip(partial_sums, sums, strict=True):
                if isinstance(partial_sum, Tensor) and isinstance(total, Tensor):
                    torch.sum(partial_sum, 1, out=total)


def prepare_launch(
    *,
    block: int,
    warps: int,
    is_nvidia: bool,
    kernel_index: int,
    samples: int,
    length: int,
    sizes: tuple[int, ...],
    input_strides: Strides,
    input_kinds: tuple[int, ...],
    output_strides: Strides,
    output_kinds: tuple[int, ...],
    scalar_strides: Strides,
    first: int,
    row_count: int,
    continuous: bool,
    t_stride: int,
    frames: tuple[int, ...],
    noise_dtype: int | None,
    noise_stride: int,
) -> PreparedLaunch:
    kernel, draws = signatures.ALL_KERNELS[kernel_index], noise_dtype is not None
    layout = (input_strides, output_strides, scalar_strides, sizes)
    static_arguments = (
        *(layout, frames, first, row_count, t_stride, samples, length, noise_stride),
        *(FORMULAS[kernel.name], _pack_kinds(input_kinds), _pack_kinds(output_kinds), kernel.noise if draws else -1),
        *(kernel.row_width, continuous, noise_dtype or 0, is_nvidia),
    )
    if draws and not kernel.sums:
        # A program holds four blocks of each input in registers.
        size = math.gcd(noise_stride, block // (2 if sum(map(bool, input_strides)) <= 3 else 4))
        return PreparedLaunch(
            noisy_kernel,
            program_count=-(-samples * length // (4 * noise_stride)) * (noise_stride // size),
            static_arguments=(*static_arguments, size, samples == 1 or length % size == 0),
            options={"num_warps": min(warps, max(size // 128, 1)), **_OPTIONS},
        )
    width = min(1 << max(length - 1, 0).bit_length(), block)
    chunk_count = -(-length // width)
    return PreparedLaunch(
        tile_kernel,
        program_count=-(-samples // (block // width)) * chunk_count,
        static_arguments=(*static_arguments, block // width, width),
        options={"num_warps": warps, **_OPTIONS},
        chunk_count=chunk_count if kernel.sums else 1,
    )


def _pack_kinds(kinds: tuple[int, ...]) -> int:
    """Pack three bits per operand into an integer. `triton_kernels.get_element_type` unpacks them."""
    return sum(kind << 3 * slot for slot, kind in enumerate(kinds))

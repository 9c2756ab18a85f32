"""The `cuda` backend: the kernels that nvcc compiled at install time."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

import ddpm_fast._native as _native
from ddpm_fast._torch import get_raw_stream
from ddpm_fast.backends import gpu

threads = 128  # per block: the fastest in `benchmarks/sweep.py` on an H100


@cache
def import_cuda_module() -> ModuleType:
    return import_module("ddpm_fast._cuda")


def get_unsupported_reason(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "it runs on NVIDIA GPUs only"
    with torch.cuda.device(device):
        error_message = import_cuda_module().probe(device.index)
    return (
        f"{error_message} (built for {import_cuda_module().architectures} with CUDA {import_cuda_module().toolkit})"
        if error_message
        else None
    )


def make_launcher(device: torch.device, *, draws: bool) -> _native.Launcher:
    return gpu.make_launcher(_get_backend(import_cuda_module(), threads), device, draws=draws)


def select_abs_quantile(x: Tensor, top: int, weight: float, low: float, high: float) -> Tensor:
    quantiles, index = x.new_empty(x.shape[0]), x.get_device()
    with torch.cuda.device(index):
        import_cuda_module().select_abs_quantile(
            x, quantiles, top, weight, low, high, get_raw_stream(index) if x.is_cuda else 0, _allocate_scratch
        )
    return quantiles


@cache
def _get_backend(module: ModuleType, threads: int) -> object:
    return module.make_backend(threads=threads, new_scratch=_allocate_scratch)


def _allocate_scratch(like: Tensor, count: int) -> Tensor:
    """Scratch memory for reductions and quantiles, from torch's allocator, which is stream- and graph-aware."""
    return like.new_empty(count, dtype=torch.float64)

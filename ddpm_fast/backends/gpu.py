"""What the two GPU backends share: torch's streams and generators."""

from __future__ import annotations

import torch

import ddpm_fast._native as _native
from ddpm_fast._torch import get_cuda_queries

NOISE_BLOCK = 256  # threads per block in torch's own random kernels


def make_launcher(backend: object, device: torch.device, *, draws: bool) -> _native.Launcher:
    if device.type != "cuda":  # Triton's interpreter
        return _native.Launcher(backend)
    gpu = torch.cuda.get_device_properties(device)
    return _native.Launcher(
        backend,
        generator=torch.cuda.default_generators[device.index] if draws else None,
        resident_blocks=gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // NOISE_BLOCK),
        **get_cuda_queries(),
    )

"""The `cpu` backend: vectorised, threaded C++."""

from __future__ import annotations

import torch

import ddpm_fast._native as _native

_BACKEND = _native.make_cpu_backend()

select_abs_quantile = _native.select_abs_quantile


def get_unsupported_reason(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it runs on CPUs only"


def make_launcher(device: torch.device, *, draws: bool) -> _native.Launcher:
    return _native.Launcher(_BACKEND, generator=torch.default_generator if draws else None)

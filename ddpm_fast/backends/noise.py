"""Noise generation: validating generators, reserving noise for a kernel, and drawing it as a tensor."""

from __future__ import annotations

import torch
from torch import Tensor

import ddpm_fast.backends as backends
from ddpm_fast._torch import is_capturing, is_intercepted, is_traced
from ddpm_fast.backends.signatures import FILL, Call, Generators, Reservation
from ddpm_fast.checks import OperandError
from ddpm_fast.tables.table import CPU

__all__ = [
    "Generators",
    "check_generator",
    "draw_noise",
    "draw_noise_fast",
    "is_noise_stream_supported",
    "reserve_noise",
]


def check_generator(generator: Generators, x: Tensor) -> None:
    if generator is None:
        return
    if isinstance(generator, (list, tuple)) and (x.ndim == 0 or len(generator) != x.shape[0]):
        raise OperandError(f"got {len(generator)} generators for data of shape {tuple(x.shape)}: give one per sample")
    for item_generator in generator if isinstance(generator, (list, tuple)) else (generator,):
        if not isinstance(item_generator, torch.Generator):
            raise OperandError(f"generator must be a torch.Generator or a list of them, got {item_generator!r}")
        device_type = item_generator.device.type
        if device_type != "cpu" and device_type != x.device.type:
            raise OperandError(f"the generator is on {item_generator.device}, but the data is on {x.device}")


def draw_noise(x: Tensor, dtype: torch.dtype, generator: Generators | Reservation) -> Tensor:
    """`torch.randn` in x's shape, drawn on the generator's device and moved to x's."""
    if isinstance(generator, bytes):
        return _fill_noise(torch.empty(x.shape, dtype=dtype, device=x.device), generator)
    if generator is None:
        return torch.randn(x.shape, dtype=dtype, device=x.device)
    if not isinstance(generator, torch.Generator):
        samples = [draw_noise(x[:1], dtype, item_generator) for item_generator in generator]
        return torch.cat(samples) if samples else x.new_empty(x.shape, dtype=dtype)
    device = x.device if generator.device.type == x.device.type else generator.device
    return torch.randn(x.shape, dtype=dtype, device=device, generator=generator).to(x.device)


def draw_noise_fast(x: Tensor, dtype: torch.dtype, source: Generators | Reservation) -> Tensor:
    """`draw_noise` within the kernels' accuracy, for noise that the consuming kernel can't generate itself.

    Uses the `fill` kernel wherever it reproduces torch's stream. CPU noise for a GPU is written to pinned memory and
    copied without a sync.
    """
    if isinstance(source, bytes):
        return draw_noise(x, dtype, source)
    check_generator(source, x)
    if source is None or is_traced() or is_intercepted() or type(x) is not Tensor:
        return draw_noise(x, dtype, source)
    generators = [source] if isinstance(source, torch.Generator) else list(source)
    device_types = {item_generator.device.type for item_generator in generators}
    pinned = x.is_cuda and device_types == {"cpu"} and not is_capturing(x.device)
    if not pinned and (device_types != {x.device.type} or isinstance(source, torch.Generator)):
        return draw_noise(x, dtype, source)
    noise = torch.empty(x.shape, dtype=dtype, device=CPU if pinned else x.device, pin_memory=pinned)
    for destination, generator in zip(noise if len(generators) > 1 else (noise,), generators, strict=True):
        if reservation := reserve_noise(destination, dtype, generator):
            _fill_noise(destination, reservation)
        else:
            destination.normal_(generator=generator)
    return noise.to(x.device, non_blocking=True) if pinned else noise


def _fill_noise(noise: Tensor, reservation: Reservation) -> Tensor:
    device, dtype = noise.device, noise.dtype
    launcher = backends.choose_backend(device, dtype).launcher
    call = Call(FILL, inputs=(noise,), table=None, t=0, scalars=(), outputs=(noise,), draw=(reservation, None))
    with torch.cuda.device(noise.get_device()):
        if launcher is None or launcher.launch(call) is None:
            raise RuntimeError(f"the backend for {dtype} on {device} changed after this noise was reserved")
    return noise


def reserve_noise(x: Tensor, dtype: torch.dtype, generator: Generators) -> Reservation | None:
    """Advance the generator by `x.numel()` values and return their reservation. None, a no-op, if unsupported."""
    if is_traced() or is_intercepted() or type(x) not in (Tensor, torch.nn.Parameter) or x.ndim == 0:
        return None
    choice = backends.choose_backend(x.device, dtype)
    return choice.launcher.reserve(generator, x.numel(), dtype) if choice.launcher and choice.fuses_noise else None


def is_noise_stream_supported(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels implement torch's stream here. Older torch has another CPU algorithm for half dtypes."""
    if device.type != "cpu":
        return not torch.version.hip
    narrow, wide = (
        torch.randn(64, dtype=d, generator=torch.Generator().manual_seed(0), device=device)
        for d in (dtype, torch.float32)
    )
    return torch.equal(narrow, wide.to(dtype))

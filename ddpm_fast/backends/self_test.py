"""Self-tests that compare a backend with the `torch` backend before its first use."""

from __future__ import annotations

import torch
from torch import Tensor

import ddpm_fast._native as _native
from ddpm_fast._torch import UNTESTED_VERSION_REASON
from ddpm_fast.backends import torch_backend
from ddpm_fast.backends.signatures import STEP, Call, QuantileSelector
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import Table

SEED, OFFSET = 0x9E3779B97F4A7C15, 0x7F4A7C14
SCALARS = {"low": -0.25, "high": 0.5, "v_is_variance": 0.0, "stored_dtype": 0.0}  # all others are 1.0


def find_arithmetic_error(launcher: _native.Launcher, device: torch.device, dtype: torch.dtype) -> str | None:
    call = _make_test_call(device, dtype, width=1001)
    noise = call.like.flip(1)
    call_with_noise = call.replace_noise(noise)
    # Triton uses a cached launch from the second call with a layout.
    error_messages = (_find_mismatch(launcher, call_with_noise._replace(t=t), noise) for t in (call.t, 1, 0))
    return next(filter(None, error_messages), None)


def find_noise_error(launcher: _native.Launcher, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare with `torch.randn` from an advanced generator, at a size that uses every Philox lane twice."""
    if UNTESTED_VERSION_REASON:  # the generator's layout is private
        return UNTESTED_VERSION_REASON
    fused, baseline = (torch.Generator(device).manual_seed(SEED) for _ in range(2))
    offset = OFFSET if device.type == "cuda" else None
    for generator in (fused, baseline) if offset else ():
        generator.set_offset(OFFSET)
    if not _native.has_known_layout(fused, SEED, offset):
        return f"torch {torch.__version__} has an unknown generator memory layout"
    for generator in (fused, baseline):
        torch.rand(7, device=device, generator=generator)
    call = _make_test_call(device, dtype, width=1_250_008 if device.type == "cuda" else 1501)
    reservation = launcher.reserve(fused, call.like.numel(), dtype)
    if reservation is None:
        return "the backend doesn't draw on this device"
    for source in (reservation, fused):
        expected = torch.randn(call.like.shape, dtype=dtype, device=device, generator=baseline)
        if _find_mismatch(launcher, call._replace(draw=(source, None)), expected):
            return f"torch {torch.__version__} has a different noise stream for {dtype}"
        if not torch.equal(fused.get_state(), baseline.get_state()):
            return "the final generator state differs from torch.randn's"
    return None


def find_quantile_error(select: QuantileSelector, device: torch.device) -> str | None:
    """Compare short and long samples, aligned and unaligned, with distinct values, ties, clamping and a NaN."""
    for length in (4099, 100_003) if device.type == "cuda" else (1003,):
        x = torch.arange(4 * length, dtype=torch.float32, device=device).reshape(4, length).mul(0.7).tan()
        x[1], x[2], x[3, -1] = x[1].round(), x[2] * 1e-4, torch.nan
        for top in (length // 200, length // 2):
            fused, baseline = (
                function(x, top, 0.25, 0.5, 1e4) for function in (select, torch_backend.select_abs_quantile)
            )
            if not torch.allclose(fused, baseline, rtol=3e-7, atol=0, equal_nan=True):
                return f"the quantile self-test returned {fused.tolist()}, expected {baseline.tolist()}"
    return None


def _make_test_call(device: torch.device, dtype: torch.dtype, width: int) -> Call:
    rows = torch.linspace(0.25, 1, 2 * columns.WIDTH, dtype=torch.float32, device="cpu").reshape(2, -1)
    rows[:, columns.STATUS] = columns.USABLE
    indices = torch.arange(2 * width, dtype=torch.float32, device=device).reshape(2, width)
    return Call(
        STEP,
        inputs=(indices.sin().to(dtype), (indices * 0.7).cos().to(dtype), None, None),
        table=Table.from_rows(rows.numpy()),
        t=torch.tensor([1, 0], device=device),
        scalars=tuple(SCALARS.get(name, 1.0) for name in STEP.scalars),
        outputs=(True, False),
    )


def _find_mismatch(launcher: _native.Launcher, call: Call, noise: Tensor) -> str | None:
    result = torch.full_like(call.like, torch.nan)
    with torch.cuda.device(result.get_device()):  # a no-op for the CPU's index, -1
        launcher.launch(call._replace(outputs=(result, False)))
    expected = torch_backend.evaluate(call.replace_noise(noise)._replace(outputs=(torch.float32, False)))[0]
    error = (result.float() - expected).abs()
    if bool((error <= 2e-5 + torch.finfo(result.dtype).eps * (expected.abs() + noise.float().abs())).all()):
        return None
    return f"the step self-test has an error of {float(error.max()):.3g}"

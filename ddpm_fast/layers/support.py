"""Whether the kernels support a device and a dtype, and the self-test that decides it."""

from __future__ import annotations

import os

import torch
from torch import Tensor

import ddpm_fast.backends as backends
from ddpm_fast._torch import is_capturing
from ddpm_fast.backends.signatures import DTYPES
from ddpm_fast.isolation import run_isolated
from ddpm_fast.layers.call import LAYERS, LayerCall
from ddpm_fast.layers.execution import Executable

SELF_TEST_TOLERANCE = 1e-5  # absolute, beside one rounding to the dtype

_Key = tuple[str | None, torch.device, torch.dtype]  # starts with the forced backend
_reasons: dict[_Key, str | None] = {}


def get_fallback_reason(x: Tensor) -> str | None:
    """Why the layers evaluate their eager form for `x`'s device and dtype, or None if the kernels support them.

    The first call for a GPU and a dtype compiles every kernel and compares it with eager torch. Gradients and tracers
    select the eager form too, and aren't reported here. The meta device counts as supported.
    """
    key = (backends._forced_backend, x.device, x.dtype)
    try:
        return _reasons[key]
    except KeyError:
        pass
    forced_backend, device, dtype = key
    reason = _find_static_reason(forced_backend, device, dtype)
    if reason is None and device.type != "meta":
        if is_capturing(device):  # not cached: the self-test runs after the capture
            return "the kernels' self-test can't run during CUDA graph capture"
        reason = run_isolated(lambda: _run_self_test(device, dtype))
        if reason is not None and forced_backend == "triton":
            raise RuntimeError(f"backend 'triton' can't run the layers in {dtype} on {device}: {reason}")
    _reasons[key] = reason
    return reason


def _find_static_reason(forced_backend: str | None, device: torch.device, dtype: torch.dtype) -> str | None:
    if forced_backend == "torch":
        return "backend 'torch' is forced"
    if dtype not in DTYPES:
        return f"there are no layer kernels for {dtype}"
    if device.type == "meta":
        return None
    is_interpreted = forced_backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted):
        return f"there are no layer kernels for device type {device.type!r}"
    return backends.get_unsupported_reason("triton", device)


def _run_self_test(device: torch.device, dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def make_tensor(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    for layer in LAYERS:
        try:
            error_message = _compare_with_eager(layer.make_example(make_tensor))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no C compiler for Triton's launcher, an old driver, ...
            error_message = f"{type(error).__name__}: {error}"
        if error_message is not None:
            return f"{layer.name} failed its self-test: {error_message}"
    return None


def _compare_with_eager(call: LayerCall) -> str | None:
    spec = call.check_arguments()
    executable = Executable.build(call, spec, out=None)
    assert executable is not None
    tensors = executable.get_tensors(call)
    expected_results = call.evaluate_eager(torch.float32)
    # On a GPU the second run takes the cached launch. The first results stay alive, so it can't reuse their memory.
    for results in [executable.run(tensors, None) for _ in range(2 if spec.device.type == "cuda" else 1)]:
        for result, expected in zip(results, expected_results, strict=True):
            error = (result.float() - expected).abs()
            if not (error <= SELF_TEST_TOLERANCE + torch.finfo(spec.dtype).eps * expected.abs()).all():
                return f"the kernel differs from eager torch by {float(error.max()):.3g}"
    return None

"""Running a checked call: by a fused backend's kernel, or by its formula in torch."""

from __future__ import annotations

import torch
from torch import Tensor

import ddpm_fast._native as _native
import ddpm_fast.backends as backends
from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.backends import noise, torch_backend
from ddpm_fast.backends.signatures import DTYPES, Call, Results
from ddpm_fast.backends.torch_backend import get_output_dtype
from ddpm_fast.checks import needs_grad
from ddpm_fast.tables.table import TracedTable

_BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)


def find_launcher(call: Call) -> _native.Launcher | None:
    """None unless a kernel supports the call's tensors. No kernel has a gradient for timesteps or scalars."""
    if is_traced() or call.like.ndim == 0:
        return None
    constants = [x for x in (call.t, *call.scalars) if isinstance(x, Tensor)]
    tensors = [x for x in (*call.inputs, *call.outputs, *constants) if isinstance(x, Tensor)]
    if any(type(x) not in _BASE_TENSOR_TYPES for x in tensors) or not (
        is_intercepted() or all(map(_native.has_memory, tensors))
    ):
        return None
    if needs_grad(tuple(constants)):
        return None
    promoted = call.dtype
    drawn = call.draw[1] if call.draw else None
    if not {drawn, *(get_output_dtype(output, promoted) for output in call.outputs)} <= {None, *DTYPES}:
        return None
    if drawn is not None:  # runs the self-test for the noise's dtype
        backends.choose_backend(call.like.device, drawn)
    return backends.choose_backend(call.like.device, promoted).launcher


def execute(call: Call) -> Results:
    """For a forward or a backward inside the autograd function. A backward may itself be traced or differentiated."""
    fusable = type(call.table) is not TracedTable and not is_intercepted() and not needs_grad(call.inputs)
    launcher = find_launcher(call) if fusable else None
    return execute_formula(call) if launcher is None else execute_kernel(launcher, call)


def execute_formula(call: Call) -> Results:
    return torch_backend.evaluate(materialize_noise(call))


def execute_kernel(launcher: _native.Launcher, call: Call) -> Results:
    """An unsupported layout, or an output that partly overlaps an input, goes through contiguous copies."""
    with torch.cuda.device(call.like.get_device()):  # a no-op for the CPU's index, -1
        if (results := launcher.launch(call)) is not None:
            return results
        dense = call._replace(
            inputs=tuple(None if x is None else x.resolve_neg().contiguous() for x in call.inputs),
            outputs=tuple(x.dtype if isinstance(x, Tensor) else x for x in call.outputs),
        )
        if (results := launcher.launch(dense)) is None:
            raise RuntimeError(f"{call.kernel.name} rejected validated, contiguous tensors")
    return tuple(out.copy_(x) if isinstance(out, Tensor) else x for out, x in zip(call.outputs, results, strict=True))


def materialize_noise(call: Call) -> Call:
    if call.draw is None:
        return call
    source, dtype = call.draw
    if not isinstance(source, bytes):
        noise.check_generator(source, call.like)
    return call.replace_noise(noise.draw_noise(call.like, dtype or call.dtype, source))

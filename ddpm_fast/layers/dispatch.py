"""The paths from a public function to a kernel.

| Caller | Path |
|---|---|
| Ordinary tensors, in a layout seen before | one dictionary lookup, then the cached launch |
| The same in a new layout | the argument checks, then Triton's JIT |
| Dispatch and function modes, the meta device | the registered op |
| Gradients, tracers, tensor subclasses, unsupported devices, dtypes and layouts | the eager form |
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

import ddpm_fast.backends as backends
from ddpm_fast._torch import is_intercepted, is_symbolic, is_traced
from ddpm_fast.checks import needs_grad
from ddpm_fast.layers.call import LayerCall, OutputSpec, check_shapes
from ddpm_fast.layers.execution import Executable
from ddpm_fast.layers.support import get_fallback_reason

MAX_CACHED_LAYOUTS = 4096
POINTER_ALIGNMENT = 16  # in bytes; Triton specializes on it

_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_executables: dict[tuple[object, ...], Executable] = {}

Inputs = tuple[Tensor | None, ...]


def run_layer(
    layer: type[LayerCall], tensors: Inputs, options: tuple[Any, ...], out: Tensor | None = None
) -> list[Tensor]:
    """Run `layer(*tensors, *options)`."""
    is_tracing = is_traced()
    is_dispatched = not is_tracing and is_intercepted()
    if not is_tracing and not is_dispatched:
        key, addresses = _make_key(layer, tensors, options, out)
        try:
            executable = _executables.get(key)
        except TypeError:  # an unhashable option, which the checks name
            executable = None
        if executable is not None:
            return executable.run(tensors, out, addresses)
    call = layer(*tensors, *options)
    spec = check_call(call, out)
    operands = (*tensors, out)
    if is_tracing or needs_grad(operands) or (_has_subclass(operands) and not is_symbolic()):
        return run_eager(call, spec, out)
    if not is_dispatched and spec.device.type != "meta":
        return run_checked(call, spec, tensors, options, out)
    if out is None:
        return getattr(torch.ops.ddpm_fast, layer.name).default(*tensors, *options)  # type: ignore[no-any-return]
    getattr(torch.ops.ddpm_fast, f"{layer.name}_out").default(*tensors, *options, out)
    return [out]


def check_call(call: LayerCall, out: Tensor | None) -> OutputSpec:
    spec = call.check_arguments()
    if out is not None:
        check_shapes(spec.shape, spec.device, out=out)
        if out.dtype != spec.dtype:
            raise TypeError(f"out must have dtype {spec.dtype}, got {out.dtype}")
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"out must not be expanded, got strides {out.stride()} for shape {spec.shape}")
    return spec


def run_eager(call: LayerCall, spec: OutputSpec, out: Tensor | None) -> list[Tensor]:
    results = call.run_eager(spec)
    return results if out is None else [out.copy_(results[0])]


def run_checked(
    call: LayerCall, spec: OutputSpec, tensors: Inputs, options: tuple[Any, ...], out: Tensor | None
) -> list[Tensor]:
    """Run the kernel if there is one, and cache its launch. The arguments are valid, and need no gradient."""
    key, addresses = _make_key(type(call), tensors, options, out)
    executable = _executables.get(key)
    if executable is None and key and get_fallback_reason(torch.empty(0, dtype=spec.dtype, device=spec.device)) is None:
        executable = Executable.build(call, spec, out)
    if executable is None:
        return run_eager(call, spec, out)
    if len(_executables) >= MAX_CACHED_LAYOUTS:
        _executables.clear()
    _executables[key] = executable
    return executable.run(tensors, out, addresses)


def _make_key(
    layer: type[LayerCall], tensors: Inputs, options: tuple[Any, ...], out: Tensor | None
) -> tuple[tuple[object, ...], list[int | None]]:
    """Everything that the checks and the plan depend on, and the inputs' addresses.

    The key is empty if a kernel can't take one of the tensors.
    """
    key: list[object] = [layer, backends._forced_backend, options]
    addresses: list[int | None] = []
    tracks_gradients = is_grad_enabled()
    try:
        for tensor in (*tensors, out):
            if tensor is None:
                key.append(None)
                addresses.append(None)
            elif type(tensor) not in _ORDINARY_TYPES or (tracks_gradients and tensor.requires_grad) or tensor.is_neg():
                return (), []
            else:
                address = tensor.data_ptr()
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % POINTER_ALIGNMENT == 0
                addresses.append(address)
    except RuntimeError:  # a sparse or nested tensor
        return (), []
    addresses.pop()
    return tuple(key), addresses


def _has_subclass(tensors: Inputs) -> bool:
    return any(tensor is not None and type(tensor) not in _ORDINARY_TYPES for tensor in tensors)

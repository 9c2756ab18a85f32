"""Checks of a call's tensors, timesteps and generators. They run before a generator or an output is modified.

The native call only accepts or declines. These raise the specific error, or convert a valid argument.
"""

from __future__ import annotations

import operator
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.backends import noise
from ddpm_fast.backends.signatures import Call, Scalar, get_compute_dtype
from ddpm_fast.checks import INTEGER_DTYPES, OperandError, check_floating_tensor, needs_grad
from ddpm_fast.tables.table import AnyTable, Table


def check_call(call: Call, *, concrete: bool) -> Call:
    """The call in the form that every backend takes. Values can be read only if they are `concrete`."""
    kernel = call.kernel
    inputs = (*call.inputs, *[None] * (len(kernel.inputs) - len(call.inputs)))
    call = Call(kernel, inputs, call.table, call.t, call.scalars, call.outputs, call.learned, call.draw)
    _check_inputs(call)
    x, dtype = call.like, get_compute_dtype(call.dtype)
    t = call.t if call.table is None else check_timestep(call.t, call.table, x, concrete=concrete, dtype=dtype)
    scalars = [_check_scalar(name, value, x, dtype) for name, value in zip(kernel.scalars, call.scalars, strict=True)]
    if call.draw is not None and not isinstance(call.draw[0], bytes):
        noise.check_generator(call.draw[0], x)
    for output in call.outputs:
        if not isinstance(output, (bool, torch.dtype)):
            _check_out(output, call, concrete)
    return Call(kernel, inputs, call.table, t, tuple(scalars), call.outputs, call.learned, call.draw)


def _check_inputs(call: Call) -> None:
    kernel, first = call.kernel, call.kernel.inputs[0]
    x = _check_floating(first, call.inputs[0])
    if x.ndim < (2 if call.learned else 1 if kernel.sums else 0):
        needs = "batch and channel dimensions" if call.learned else "a batch dimension"
        raise OperandError(f"{first} needs {needs}, got shape {tuple(x.shape)}")
    for slot, (name, tensor) in enumerate(zip(kernel.inputs, call.inputs, strict=True)):
        if tensor is None and (name not in kernel.required or (slot == kernel.noise and call.draw is not None)):
            continue
        _check_floating(name, tensor)
        if tensor.device != x.device:
            raise OperandError(f"{name} is on {tensor.device}, but {first} is on {x.device}")
        doubled = call.learned and slot == kernel.halved
        if tensor.shape != (_get_doubled_shape(x) if doubled else x.shape):
            hint = ""
            if doubled:
                hint = f": a learned variance needs twice the channels, {_get_doubled_shape(x)}"
            elif slot == kernel.halved and x.ndim > 1 and tensor.shape == _get_doubled_shape(x):
                hint = ": name a learned variance, or pass the first half of the channels"
            raise OperandError(f"{name} has shape {tuple(tensor.shape)}, but {first} has {tuple(x.shape)}{hint}")


def _check_floating(name: str, tensor: object) -> Tensor:
    try:
        return check_floating_tensor(name, tensor)
    except TypeError as error:
        raise OperandError(str(error)) from None


def _get_doubled_shape(x: Tensor) -> tuple[int, ...]:
    return (x.shape[0], 2 * x.shape[1], *x.shape[2:])


def _check_scalar(name: str, value: Scalar, x: Tensor, dtype: torch.dtype) -> Scalar:
    if not isinstance(value, Tensor):
        return value
    batch = x.shape[0] if x.ndim else 1
    if value.numel() != 1 and (value.shape[0] != batch or value.numel() != batch):
        raise OperandError(
            f"{name} has shape {tuple(value.shape)}: data of shape {tuple(x.shape)} needs one per sample"
        )
    if not value.is_cpu and value.device != x.device:
        raise OperandError(f"{name} is on {value.device}: it must be on the CPU or with the data, on {x.device}")
    return move_to_device(value.resolve_neg().to(dtype).reshape(-1), x).expand(batch)


def check_timestep(t: object, table: AnyTable, x: Tensor, *, concrete: bool, dtype: torch.dtype) -> float | Tensor:
    """`t` as a number, or as a tensor on x's device whose dimensions align with x's leading ones.

    It holds int64, or `dtype` if the table is continuous. Values on the CPU are checked here if they are `concrete`.
    The kernel checks the rest.
    """
    if not isinstance(t, Tensor):
        if not isinstance(t, (list, tuple, np.ndarray)):
            return _check_single_timestep(t, table)
        values = t.tolist() if isinstance(t, np.ndarray) else t
        t = torch.tensor(values, device="cpu", dtype=torch.float64 if table.continuous else None)
    if t.dtype not in INTEGER_DTYPES and not (table.continuous and t.is_floating_point()):
        raise OperandError(f"t must hold {'real numbers' if table.continuous else 'integers'}, got {t.dtype}")
    sizes = x.shape or (1,)
    if t.ndim > len(sizes) or any(t.shape[d] != 1 and t.shape[d] != sizes[d] for d in range(t.ndim)):
        raise OperandError(
            f"t has shape {tuple(t.shape)}: data of shape {tuple(x.shape)} needs one timestep, one per sample, or "
            "dimensions that align with its leading ones"
        )
    if not t.is_cpu and t.device != x.device:
        raise OperandError(f"t is on {t.device}: it must be on the CPU or with the data, on {x.device}")
    if concrete and t.is_cpu and isinstance(table, Table) and type(t) is Tensor:
        if t.numel() == 1 and not t.requires_grad:
            return _check_single_timestep(t.item(), table)
        for value in () if t.numel() == 0 else t.aminmax() if table.all_usable else t.unique().tolist():
            table.check(value.item() if isinstance(value, Tensor) else value)
    t = t.resolve_neg().to(dtype) if table.continuous else t.long()
    if concrete and t.ndim > 2:  # the kernels take one run of dimensions that vary within a sample
        varying = [d for d in range(1, t.ndim) if t.shape[d] != 1] or [0]
        t = t.expand([x.shape[d] if varying[0] < d < varying[-1] else -1 for d in range(t.ndim)]).contiguous()
    return move_to_device(t, x) if concrete else t.to(x.device)


def move_to_device(values: Tensor, x: Tensor) -> Tensor:
    """On x's device. Pageable memory is staged before the copy returns, so only pinned memory has to be waited for."""
    if values.device == x.device:
        return values
    return values.to(x.device, non_blocking=x.is_cuda and not torch.compiler.is_compiling() and not values.is_pinned())


def _check_single_timestep(t: object, table: AnyTable) -> float:
    if isinstance(t, (torch.SymInt, torch.SymFloat)):
        return t  # type: ignore[return-value]
    if isinstance(t, bool) or not isinstance(t, (float, int, Real) if table.continuous else (int, Integral)):
        kind = "a number or a tensor" if table.continuous else "an int or an integer tensor"
        raise OperandError(f"t must be {kind}, got {t!r}")
    number: float = t if type(t) is int else float(t) if table.continuous else operator.index(t)  # type: ignore[arg-type]
    if isinstance(table, Table):
        table.check(number)
    return number


def _check_out(out: object, call: Call, concrete: bool) -> None:
    x, out = call.like, check_floating_tensor("out", out)
    if out.shape != x.shape or out.device != x.device:
        raise ValueError(f"out is {tuple(out.shape)} on {out.device}, but the result is {tuple(x.shape)} on {x.device}")
    if needs_grad((out, *call.inputs)):
        raise ValueError(
            "out= can't be differentiated, but an argument requires grad: drop out=, or use torch.no_grad()"
        )
    if concrete and out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode and can't be written outside it")
    if concrete and not out.is_contiguous():
        span = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride < span:
                raise ValueError(f"out overlaps itself: shape {tuple(out.shape)}, strides {out.stride()}")
            span += stride * (size - 1)

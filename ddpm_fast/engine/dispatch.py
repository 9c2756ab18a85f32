"""Dispatch of a kernel call.

| Caller | Path |
|---|---|
| Ordinary tensors, valid arguments | one native call, `csrc/python/call.h`, in an autograd function for gradients |
| The same on first use, or with arguments to convert | the checks in `operands`, then the same native call |
| Dispatch and function modes | the registered op |
| Tracers, transforms, subclasses, float64, other devices | the formula in torch |
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

import ddpm_fast._native as _native
import ddpm_fast._torch as _torch
from ddpm_fast._native import try_fast_call
from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.backends import noise
from ddpm_fast.backends.signatures import DTYPES, Call, Draw, Kernel, Output, Results, Scalar
from ddpm_fast.checks import needs_grad
from ddpm_fast.engine import autograd, execution, operands, torch_ops
from ddpm_fast.tables.table import AnyTable, Table, TracedTable

_native.bind_torch(
    tensor_type=Tensor,
    parameter_type=torch.nn.Parameter,
    table_type=Table,
    dtypes=DTYPES,
    empty_like=torch.empty_like,
    get_num_threads=torch.get_num_threads,
    increment_version=_torch.increment_version,
    is_grad_enabled=torch.is_grad_enabled,
    is_inference_mode_enabled=torch.is_inference_mode_enabled,
    is_intercepted=is_intercepted,
    draw=noise.draw_noise_fast,
    differentiate=autograd.differentiate,
    move_timesteps=operands.move_to_device,
    device_guard=torch.cuda.device,
    **_torch.INTERCEPTION_QUERIES,
)


def run_kernel(
    kernel: Kernel,
    inputs: tuple[Tensor | None, ...],
    table: AnyTable | None,
    t: object,
    scalars: tuple[Scalar, ...],
    outputs: tuple[Output, ...],
    learned: bool = False,
    draw: Draw | None = None,
) -> Results:
    """Check the arguments, which are the fields of a `Call`, and run the kernel."""
    if not is_compiling() and (results := try_fast_call(kernel, inputs, table, t, scalars, outputs, learned, draw)):
        return results
    call = check_call(Call(kernel, inputs, table, t, scalars, outputs, learned, draw))
    symbolic = type(table) is TracedTable or isinstance(call.t, (torch.SymInt, torch.SymFloat))
    launcher = None if symbolic else execution.find_launcher(call)
    if launcher is None:
        return execution.execute_formula(call)
    if is_intercepted():
        return torch_ops.call_registered_op(call)
    return autograd.differentiate(*call) if needs_grad(call.inputs) else execution.execute_kernel(launcher, call)


def check_call(call: Call) -> Call:
    return operands.check_call(call, concrete=not (is_traced() or is_intercepted()))


def discard_noise(x: Tensor, draw: Draw) -> None:
    """Advance the generator past noise of x's shape, for a step that would multiply it by zero."""
    source, dtype = draw[0], draw[1] or x.dtype
    if not isinstance(source, bytes) and noise.reserve_noise(x, dtype, source) is None:
        noise.draw_noise(x, dtype, source)

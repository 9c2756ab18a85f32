"""The kernels as torch ops, `torch.ops.ddpm_fast.<name>`, with the names in their signatures:

    name(<inputs>, Tensor? rows, Tensor? t, <float scalar>, <Tensor? scalar_per_sample>, <ScalarType? output_dtype>)

`t` indexes `rows`, and None means row 0. A floating-point `t` interpolates. The result is a list of
the outputs and sums whose dtype isn't None.

The ops are pure: they take their noise, because a compiler may merge two equal calls.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpm_fast._torch import call_below_autograd
from ddpm_fast.backends.signatures import FILL, FORWARD_KERNELS, Call, Kernel, Results, get_compute_dtype
from ddpm_fast.backends.torch_backend import get_output_dtype
from ddpm_fast.checks import needs_grad
from ddpm_fast.engine import execution, operands
from ddpm_fast.engine.autograd import KernelFunction
from ddpm_fast.tables.table import AnyTable, Table, TracedTable

REGISTERED_KERNELS = tuple(kernel for kernel in FORWARD_KERNELS.values() if kernel is not FILL)

_library = torch.library.Library("ddpm_fast", "DEF")


def call_registered_op(call: Call) -> Results:
    call = execution.materialize_noise(call)
    table, t, rows = call.table, call.t, None
    if table is not None:
        rows = table.get_kernel_rows(call.like)
        if isinstance(t, Tensor):
            t = t - table.first if table.first else t
        elif table.continuous:
            t = torch.full((), t - table.first, dtype=torch.float32, device=rows.device)
        else:
            rows, t = rows.narrow(0, t - table.first, 1), None
    dtypes = [get_output_dtype(output, call.dtype) for output in call.outputs]
    scalars = dict(zip(call.kernel.scalars, call.scalars, strict=True))
    shared = [0.0 if isinstance(value, Tensor) else value for value in scalars.values()]
    per_sample = [scalars[name] if isinstance(scalars[name], Tensor) else None for name in call.kernel.varying]
    results = _unpack_results(
        _get_op(call.kernel)(*call.inputs, rows, None if rows is None else t, *shared, *per_sample, *dtypes), call
    )
    return tuple(out.copy_(x) if isinstance(out, Tensor) else x for out, x in zip(call.outputs, results, strict=True))


def _get_op(kernel: Kernel) -> Any:
    return getattr(torch.ops.ddpm_fast, kernel.name).default


def _unpack_results(results: Iterable[Tensor], call: Call) -> Results:
    remaining = iter(results)
    return tuple(None if output is False else next(remaining) for output in call.outputs)


def _drop_absent(results: Results) -> list[Tensor]:
    return [x for x in results if x is not None]


def _parse_call(kernel: Kernel, arguments: tuple[Any, ...]) -> Call:
    remaining = iter(arguments)
    inputs, rows, t = tuple(next(remaining) for _ in kernel.inputs), next(remaining), next(remaining)
    scalars, per_sample = ({name: next(remaining) for name in names} for names in (kernel.scalars, kernel.varying))
    scalars |= {name: values for name, values in per_sample.items() if values is not None}
    dtypes, x = list(remaining), inputs[0]
    if needs_grad((rows, t, *per_sample.values())):
        raise ValueError(f"{kernel.name} has no gradient for rows, t or a scalar")
    table: AnyTable | None = None
    if kernel.row_width:
        if rows is None or rows.ndim != 2 or rows.shape[1] != kernel.row_width or rows.device != x.device:
            got = None if rows is None else f"{tuple(rows.shape)} on {rows.device}"
            raise ValueError(f"rows must be (n, {kernel.row_width}) on {x.device}, got {got}")
        continuous = t is not None and t.is_floating_point()
        table = TracedTable(lambda device, dtype: rows.to(dtype).contiguous(), continuous=continuous)
    halved = x if kernel.halved is None else inputs[kernel.halved]
    learned = min(x.ndim, halved.ndim) > 1 and halved.shape[1] != x.shape[1]
    return Call(
        kernel,
        inputs,
        table,
        0 if t is None else t,
        tuple(scalars.values()),
        tuple(d or False for d in dtypes),
        learned,
    )


def _run_meta(kernel: Kernel, *arguments: Any) -> list[Tensor]:
    call = _parse_call(kernel, arguments)
    x, dtypes = call.like, [get_output_dtype(output, call.dtype) for output in call.outputs]
    wide = torch.float64 if torch.float64 in dtypes else get_compute_dtype(call.dtype)
    return [
        torch.empty_like(x, dtype=dtype) if slot < len(kernel.outputs) else x.new_empty(x.shape[0], dtype=wide)
        for slot, dtype in enumerate(dtypes)
        if dtype is not None
    ]


def _run_concrete(kernel: Kernel, *arguments: Any) -> list[Tensor]:
    call = _parse_call(kernel, arguments)
    x, table = call.like, call.table
    if table is not None and not isinstance(call.t, Tensor):
        call = call._replace(t=x.new_zeros((), dtype=torch.int64))
    with torch.no_grad():
        call = operands.check_call(call, concrete=True)
        launcher = execution.find_launcher(call)
        if launcher is None:
            return _drop_absent(execution.execute_formula(call))
        if table is not None and x.is_cpu:
            table.host_rows = table.get_kernel_rows(x)
            if results := launcher.launch(call):
                return _drop_absent(results)
            checked_table = Table.from_rows(
                table.host_rows.tolist(), continuous=table.continuous
            )  # for the error message
            operands.check_timestep(call.t, checked_table, x, concrete=True, dtype=torch.float32)
        return _drop_absent(execution.execute_kernel(launcher, call))


def _run_autograd(kernel: Kernel, *arguments: Any) -> list[Tensor]:
    call = _parse_call(kernel, arguments)

    def compute(call: Call) -> Results:
        return _unpack_results(call_below_autograd(_get_op(kernel), *arguments), call)

    if not needs_grad(call.inputs):
        return _drop_absent(compute(call))
    if kernel.backward is None:
        return _drop_absent(execution.execute_formula(call))
    return _drop_absent(KernelFunction.apply(call, compute, *call.inputs))  # type: ignore[no-untyped-call]


for _kernel in REGISTERED_KERNELS:
    _parameters = [
        *(f"Tensor{'' if name in _kernel.required else '?'} {name}" for name in _kernel.inputs),
        "Tensor? rows, Tensor? t",
        *(f"float {name}" for name in _kernel.scalars),
        *(f"Tensor? {name}_per_sample" for name in _kernel.varying),
        *(f"ScalarType? {name}_dtype" for name in (*_kernel.outputs, *_kernel.sums)),
    ]
    _library.define(f"{_kernel.name}({', '.join(_parameters)}) -> Tensor[]")
    _library.impl(_kernel.name, partial(_run_concrete, _kernel), "CompositeExplicitAutograd")
    _library.impl(_kernel.name, partial(_run_autograd, _kernel), "Autograd")
    _library.impl(_kernel.name, partial(_run_meta, _kernel), "Meta")

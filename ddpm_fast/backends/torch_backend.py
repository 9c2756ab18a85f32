"""The `torch` backend: the formulas as ordinary torch ops, for any dtype, device or tracer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ddpm_fast.backends import formulas
from ddpm_fast.backends.signatures import Call, Output, Results, get_compute_dtype
from ddpm_fast.tables import columns


def evaluate(call: Call) -> Results:
    """Evaluate the kernel's formula with torch ops. The noise must be an input."""
    kernel, like, promoted = call.kernel, call.like, call.dtype
    dtypes = [get_output_dtype(output, promoted) for output in call.outputs]
    dtype = torch.float64 if torch.float64 in dtypes else get_compute_dtype(promoted)
    inputs = [None if x is None else x.to(dtype) for x in call.inputs]
    if kernel.halved is not None:
        full_output = inputs[kernel.halved]
        inputs[kernel.halved], upper = (
            full_output.chunk(2, 1) if call.learned and full_output is not None else (full_output, None)
        )
        inputs.append(upper)
    scalars = tuple(
        [_align_leading_dims(value.to(dtype), like) if isinstance(value, Tensor) else value for value in call.scalars]
    )
    values = getattr(formulas, kernel.name)(tuple(inputs), _gather_row(call, dtype), scalars, tuple(dtypes))

    results: list[Any] = []
    for slot, output in enumerate(call.outputs):
        value = values[slot]
        if output is False:
            results.append(None)
        elif slot >= len(kernel.outputs):
            results.append(value.flatten(1).sum(1) if like.ndim > 1 else value)
        elif isinstance(output, Tensor):
            results.append(value)
        else:
            if kernel.is_backward:  # a gradient may be a constant, and a halved input's has two halves
                zero = torch.zeros_like(like, dtype=dtype)
                halved = call.learned and slot == kernel.halved
                value = torch.cat([zero + value, zero + values[-1]], 1) if halved else zero + value
            results.append(value.to(dtypes[slot]))
    # Copy last, since an output may alias an input.
    return tuple([out.copy_(x) if isinstance(out, Tensor) else x for out, x in zip(call.outputs, results, strict=True)])


def select_abs_quantile(x: Tensor, top: int, weight: float, low: float, high: float) -> Tensor:
    """Per sample, interpolate by `weight` from the top-th largest |x| to the next larger. Clamps; propagates NaN."""
    largest = x.reshape(x.shape[0], -1).abs().topk(top, dim=1, sorted=False).values
    pair = largest.topk(min(2, top), dim=1, largest=False).values
    quantile = pair[:, 0] + weight * (pair[:, -1] - pair[:, 0])  # rounds as the kernels do, unlike torch.lerp
    return quantile.where(~largest.isnan().any(1), torch.nan).clamp(low, high)


def get_output_dtype(output: Output, promoted: torch.dtype) -> torch.dtype | None:
    if isinstance(output, bool):
        return promoted if output else None
    return output.dtype if isinstance(output, Tensor) else output


def _align_leading_dims(values: Tensor, like: Tensor) -> Tensor:
    """Append size-1 dimensions, so that `values` broadcasts against the leading dimensions of `like`."""
    return values.reshape([*values.shape] + [1] * (like.ndim - values.ndim) if like.ndim else [])


def _gather_row(call: Call, dtype: torch.dtype) -> tuple[Tensor, ...]:
    table, t, like = call.table, call.t, call.like
    if table is None:
        return ()
    rows = table.get_rows(like.device, dtype)
    if not isinstance(t, Tensor):
        t = torch.full((1,), t, dtype=dtype if table.continuous else torch.int64, device=rows.device)
    shape, count = t.shape if t.ndim else (1,), rows.shape[0]
    position = t.to(rows.device).reshape(-1) - table.first
    # An invalid timestep maps to an out-of-range index, so that torch's indexing raises.
    if table.continuous:
        index = torch.where(
            (position >= 0) & (position <= count - 1), position.detach().long().clamp(max=count - 2), count
        )
        before, after = rows.index_select(0, index), rows.index_select(0, index + 1)
        selected_rows = before + (position.to(dtype) - index)[:, None] * (after - before)
    else:
        clamped = position.clamp(0, count - 1)
        is_valid = (clamped == position) & (rows[:, columns.STATUS].index_select(0, clamped) == columns.USABLE)
        selected_rows = rows.index_select(0, torch.where(is_valid, position, count))
    return tuple([_align_leading_dims(column.reshape(shape), like) for column in selected_rows.unbind(1)])

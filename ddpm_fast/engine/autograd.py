"""Gradients: one autograd function for every kernel, which calls the fused backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddpm_fast._native import try_fast_call
from ddpm_fast._torch import get_bare_apply
from ddpm_fast.backends import noise
from ddpm_fast.backends.signatures import STEP, Call, Results
from ddpm_fast.engine import execution
from ddpm_fast.engine.clipping import UNBOUNDED


def differentiate(*fields: Any) -> Results:
    """Run a call, given as the fields of a validated `Call`, and record it for autograd."""
    call = tuple.__new__(Call, fields)  # NamedTuple's own constructor is written in Python
    kernel = call.kernel
    if len(call.inputs) < len(kernel.inputs):
        call = call._replace(inputs=(*call.inputs, *[None] * (len(kernel.inputs) - len(call.inputs))))
    if kernel.backward is None:
        return execution.execute_formula(call)
    if kernel is STEP and call.learned:  # the backward reads the variance, and a second derivative flows through it
        x_t, model_output, *others = call.inputs
        call = call._replace(inputs=(x_t, model_output.clone(), *others))
    redraws = kernel.backward.noise is not None
    if call.draw is not None and (redraws or call.learned) and not isinstance(call.draw[0], bytes):
        # The backward needs the noise too.
        generator, dtype = call.draw[0], call.draw[1] or call.dtype
        if redraws and (reservation := noise.reserve_noise(call.like, dtype, generator)):
            call = call._replace(draw=(reservation, dtype))
        else:
            call = call.replace_noise(noise.draw_noise_fast(call.like, dtype, generator))
    results: Results = _apply(call, _run, *call.inputs)
    return results


def _run(call: Call) -> Results:
    return (None if is_compiling() else try_fast_call(*call)) or execution.execute(call)


class KernelFunction(torch.autograd.Function):
    """Runs `compute(call)`. It saves only the inputs that the backward reads."""

    @staticmethod
    def forward(ctx: Any, call: Call, compute: Callable[[Call], Results], *inputs: Tensor | None) -> Results:
        kernel, _, table, t, scalars, _, learned, draw = call
        results = compute(call)
        ctx.set_materialize_grads(False)
        ctx.dtypes = [x is not None and x.dtype for x in inputs]
        # The caller may overwrite its timesteps or scales before the backward runs.
        if kernel.varying:
            scalars = tuple([x.clone() if isinstance(x, Tensor) else x for x in scalars])
        ctx.rest = kernel, table, t.clone() if isinstance(t, Tensor) else t, scalars, learned, draw
        if kernel is STEP:
            ctx.save_for_backward(*_select_step_inputs(call))
        elif not kernel.linear:
            ctx.save_for_backward(*inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Results:
        forward, table, t, scalars, learned, draw = ctx.rest
        kernel, count = forward.backward, len(forward.outputs)
        inputs = ((None,) * len(ctx.dtypes) if forward.linear else ctx.saved_tensors) + grads[:count]
        if not [grad for grad in grads if grad is not None]:
            return (None,) * (2 + len(ctx.dtypes))
        if forward is STEP and inputs[0] is None:  # the kernel requires two inputs, whose values don't matter
            zeros = torch.zeros_like(next(grad for grad in grads if grad is not None))
            inputs = (zeros, zeros, *inputs[2:])
        scalars += tuple([0.0 if grad is None else grad for grad in grads[count:]])
        outputs = tuple([needed and dtype for needed, dtype in zip(ctx.needs_input_grad[2:], ctx.dtypes, strict=True)])
        redraw = None if kernel.noise is None else draw
        return None, None, *_run(tuple.__new__(Call, (kernel, inputs, table, t, scalars, outputs, learned, redraw)))


def _select_step_inputs(call: Call) -> tuple[Tensor | None, ...]:
    """A step is linear except for its clip and learned variance. Callers overwrite x_t, so saved inputs are copies."""
    x_t, model_output, uncond, z = call.inputs
    if not call.learned and call.scalars[:2] == UNBOUNDED:
        return None, None, None if uncond is None else torch.zeros_like(uncond), None
    uncond = None if uncond is None else uncond.clone()
    return (x_t.clone(), model_output, uncond, z) if call.learned else (x_t.clone(), model_output.clone(), uncond, None)


_apply = get_bare_apply(KernelFunction)  # torch.func transforms use the formula instead

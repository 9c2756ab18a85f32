"""The layers as torch ops. The parameters are the fields of each `LayerCall`, in order:

    torch.ops.ddpm_fast.<name>(<tensors>, <options>) -> Tensor[]
    torch.ops.ddpm_fast.<name>_out(<tensors>, <options>, Tensor(a!) out) -> ()

Gradients come from the eager form.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ddpm_fast._torch import call_below_autograd
from ddpm_fast.checks import needs_grad
from ddpm_fast.layers import dispatch
from ddpm_fast.layers.call import LayerCall
from ddpm_fast.layers.execution import get_tensor_names
from ddpm_fast.layers.ops.gated_activation import GatedActivation
from ddpm_fast.layers.ops.group_norm import GroupNorm
from ddpm_fast.layers.ops.modulated_norm import ModulatedNorm
from ddpm_fast.layers.ops.query_key_norm import QueryKeyNorm
from ddpm_fast.layers.ops.residual import Residual

_library = torch.library.Library("ddpm_fast", "FRAGMENT")


def _register_op(layer: type[LayerCall], *, has_out: bool) -> None:
    name = f"{layer.name}_out" if has_out else layer.name
    fields = {key: value for key, value in layer.__annotations__.items() if not value.startswith("ClassVar")}
    parameters = ", ".join(f"{annotation.replace(' | None', '?')} {key}" for key, annotation in fields.items())
    tensor_count = len(get_tensor_names(layer))

    def run_op(dispatch_key: str, *arguments: Any) -> list[Tensor] | None:
        tensors, options = arguments[:tensor_count], arguments[tensor_count : len(fields)]
        out = arguments[-1] if has_out else None
        if dispatch_key == "Autograd" and not needs_grad((*tensors, out)):
            op = getattr(torch.ops.ddpm_fast, name).default
            results: list[Tensor] = list(call_below_autograd(lambda *values: op(*values) or [], *arguments))
            return None if has_out else results
        call = layer(*tensors, *options)
        spec = dispatch.check_call(call, out)
        if dispatch_key == "Autograd":
            results = dispatch.run_eager(call, spec, out)
        elif dispatch_key == "Meta":
            results = [] if has_out else [spec.allocate() for _ in range(call.count_outputs())]
        else:
            results = dispatch.run_checked(call, spec, tensors, options, out)
        return None if has_out else results

    _library.define(f"{name}({parameters}, Tensor(a!) out) -> ()" if has_out else f"{name}({parameters}) -> Tensor[]")
    for dispatch_key in ("CompositeExplicitAutograd", "Autograd", "Meta"):
        _library.impl(name, partial(run_op, dispatch_key), dispatch_key)


for _layer in (GroupNorm, Residual, ModulatedNorm, GatedActivation, QueryKeyNorm):
    _register_op(_layer, has_out=False)
    if _layer.accepts_out:
        _register_op(_layer, has_out=True)

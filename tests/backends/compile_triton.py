"""Compiles the Triton kernels for real GPUs, as a launch there would. It needs the interpreter off."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ddpm_fast import _native
from ddpm_fast.backends import signatures, triton_backend
from ddpm_fast.backends.signatures import COMBINE, MIX, REPARAMETERIZE, STEP, VLB_LOSS, Call
from ddpm_fast.tables.table import Table
from tests.backends.philox import PhiloxGenerator

TARGETS = {
    "sm_75": ("cuda", 75, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "gfx942": ("hip", "gfx942", 64),
}


def record_launch(
    kernel, target, shape=(4, 4, 512), dtype=torch.bfloat16, t=5, generator=None, scalar=0.5, all_operands=False
):
    """Triton's launch arguments. `all_operands` adds the optional inputs, per-sample scalars and strided data."""
    recorded, learned = [], all_operands and kernel.halved is not None

    def record(**layout):
        settings = {"block": triton_backend.block, "warps": triton_backend.warps, "is_nvidia": target.backend == "cuda"}
        launch = triton_backend.prepare_launch(**settings, **layout)
        return lambda stream, *varying: recorded.append((launch, (*varying, *launch.static_arguments)))

    inputs = [
        torch.zeros(shape[0], shape[1] * (2 if learned and slot == kernel.halved else 1), *shape[2:], dtype=dtype)
        if (all_operands or name not in ("uncond", "offset")) and not (generator and slot == kernel.noise)
        else None
        for slot, name in enumerate(kernel.inputs)
    ]
    if all_operands:
        inputs[0] = inputs[0].mT.contiguous().mT
    call = Call(
        kernel,
        tuple(inputs),
        Table.from_rows(torch.zeros(1000, kernel.row_width or 1), continuous=torch.as_tensor(t).is_floating_point()),
        t,
        tuple(torch.ones(shape[0]) if all_operands and name in kernel.varying else scalar for name in kernel.scalars),
        (True,) * len(kernel.outputs + kernel.sums),
        learned,
        generator and (None, None),
    )
    _native.Launcher(_native.make_triton_backend(record), generator=generator, resident_blocks=8).launch(call)
    return recorded[0]


def record_quantile_launches():
    """The launches that `select` makes, for a tiny, a short and a long sample."""
    recorded = []

    def record(kernel, *arguments, grid, warmup, **options):
        recorded.append((triton_backend.PreparedLaunch(kernel, grid[0], (), options), arguments))

    with mock.patch.object(triton.JITFunction, "run", record):
        for length, top in ((1, 1), (24_576, 100), (196_608, 500)):
            triton_backend.select_abs_quantile(torch.zeros(2, length), top, 0.5, 1.0, 2.0)
    return {f"{call[0].kernel.__name__} {number}": call for number, call in enumerate(recorded)}


def bind(call, target):
    (launch, arguments), backend = call, make_backend(target)
    options = launch.options | {"debug": launch.kernel.debug}
    binder = create_function_from_signature(launch.kernel.signature, launch.kernel.params, backend)
    return backend, options, *binder(*arguments, **options)


def build(call, target):
    backend, keywords, arguments, specialisation, options = bind(call, target)
    options, signature, constants, attributes = call[0].kernel._pack_args(
        backend, keywords, arguments, specialisation, options
    )
    return triton.compile(
        ASTSource(call[0].kernel, signature, constants, attributes), target=target, options=options.__dict__
    )


def main(name):
    target, generator, t = GPUTarget(*TARGETS[name]), PhiloxGenerator(1, 0), torch.arange(4)
    calls = {
        f"{kernel.name}, every operand": record_launch(kernel, target, t=t, all_operands=True)
        for kernel in signatures.ALL_KERNELS
    }
    noise_kernels = (MIX, STEP, COMBINE, REPARAMETERIZE, REPARAMETERIZE.backward)
    calls |= {
        f"{kernel.name}, drawn": record_launch(kernel, target, t=t, generator=generator) for kernel in noise_kernels
    }
    calls["step, given"] = record_launch(STEP, target, dtype=torch.float32)
    calls["step, drawn, odd"] = record_launch(STEP, target, (4, 3, 7), torch.float16, t, generator)
    calls["vlb_loss, tiny samples"] = record_launch(VLB_LOSS, target, (4, 1, 1), t=t)
    calls["mix, drawn, per frame"] = record_launch(MIX, target, t=torch.rand(4, 4), generator=generator)
    calls["mix, continuous"] = record_launch(MIX, target, t=0.5)
    calls["vlb_loss, per frame"] = record_launch(VLB_LOSS, target, (4, 4, 8), t=t.expand(4, 4))
    calls |= record_quantile_launches()
    code = {
        label: build(call, target).asm["ptx" if target.backend == "cuda" else "amdgcn"] for label, call in calls.items()
    }
    varied = [
        record_launch(STEP, target, t=step, generator=PhiloxGenerator(seed, offset), scalar=scalar)
        for step, seed, offset, scalar in (
            (0, 0, 0, 0.0),
            (1, 1, 4, 1.0),
            (16, 2**31, 64, -2.5),
            (999, 2**64 - 1, 2**40, float("inf")),
        )
    ]
    json.dump({"code": code, "variants": len({repr(bind(call, target)[3]) for call in varied})}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])

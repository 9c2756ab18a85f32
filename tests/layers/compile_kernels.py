"""Compiles the layers' kernels for a GPU architecture, as launches there would. It needs the interpreter off."""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ddpm_fast.bench.layers import LAYER_CASES
from ddpm_fast.layers import dispatch
from tests.backends import compile_triton

META = torch.device("meta")
CASE_NAMES = (
    *("group_norm VAE", "group_norm VAE contiguous", "residual Flux", "modulated_norm Wan", "residual_norm Flux"),
    *("residual_group_norm VAE", "gated_activation SDXL", "query_key_norm Flux", "query_key_norm Wan"),
)


def record_launches(case, dtype=torch.bfloat16):
    """The case's launches, as `compile_triton` takes them."""
    with mock.patch.object(dispatch, "check_call", wraps=dispatch.check_call) as check_call:
        case.fused(*case.make_inputs(dtype, META))
    call = check_call.call_args.args[0]
    out = call.check_arguments().allocate()
    tensors = vars(call) | {"out": out, "second_out": out, "workspace": torch.empty(1, device=META)}
    return [
        (
            SimpleNamespace(kernel=launch.kernel, options={"num_warps": launch.warp_count}),
            (*(tensors[name] for name in launch.pointer_names), *launch.arguments),
        )
        for launch in call.plan_launches(out).launches
    ]


def describe_kernel(launch, target):
    compiled = compile_triton.build(launch, target)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "register_count": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "accesses": sorted(set(re.findall(r"(?:ld|st)\.global[.\w]*", compiled.asm["ptx"]))),
    }


def resize_case(case, batch_size, length):
    """The same layer for another batch size, and another height or token count."""
    first_shape = case.input_shapes[0]
    dim = 2 if len(first_shape) == 4 and first_shape[2] == first_shape[3] else 1

    def resize_shape(shape):
        if shape == first_shape:
            return (batch_size, *shape[1:dim], length, *shape[dim + 1 :])
        if len(shape) == 2:  # per sample, or a rotary table
            return (batch_size if shape[0] == first_shape[0] else length, shape[1])
        return shape

    return dataclasses.replace(case, input_shapes=tuple(map(resize_shape, case.input_shapes)))


def count_variants(case, target):
    cases = [resize_case(case, batch_size, length) for batch_size, length in ((1, 64), (2, 77), (3, 333), (16, 2))]
    return len(
        {
            repr([(launch[0].options, compile_triton.bind(launch, target)[3]) for launch in record_launches(item)])
            for item in cases
        }
    )


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    kernels = {
        f"{name}: {launch[0].kernel.__name__}": describe_kernel(launch, target)
        for name in CASE_NAMES
        for launch in record_launches(LAYER_CASES[name])
    }
    variant_counts = {name: count_variants(case, target) for name, case in LAYER_CASES.items()}
    json.dump({"kernels": kernels, "variant_counts": variant_counts}, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))

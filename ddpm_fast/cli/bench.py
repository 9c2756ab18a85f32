"""Time the ops on this machine, at your shape, against each installed baseline."""

from __future__ import annotations

import argparse
import math
import os
import time
from typing import Any

import torch

import ddpm_fast.backends as backends
from ddpm_fast.bench import measure
from ddpm_fast.bench.accuracy import check_accuracy
from ddpm_fast.bench.cases import COMPILED, FUSED, LAYOUTS, Case, Setup, build_cases
from ddpm_fast.cli import options, outputs
from ddpm_fast.cli.info import describe_device
from ddpm_fast.cli.options import UsageError

DEFAULT_OPS = ("p_step", "q_sample", "ddim_guided")
WORKING_COPIES = 32  # of the data in float32, between inputs, temporaries and the check in float64
COMPILE_SECONDS = 30  # with the default ops, no compile starts later than this


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=_parse_shape, default="16,4,64,64", help="batch first (default: %(default)s)")
    options.add_device_and_dtype(parser)
    parser.add_argument("--layout", choices=LAYOUTS, default="contiguous", help="default: %(default)s")
    parser.add_argument(
        "--op", action="append", help=f"repeatable; 'all' or a name from --list (default: {', '.join(DEFAULT_OPS)})"
    )
    parser.add_argument("--list", action="store_true", help="print the ops' names")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--json", type=outputs.parse_output_path, metavar="FILE", help="write the results")


def run(arguments: argparse.Namespace) -> int:
    device = options.resolve_device(arguments)
    setup = Setup(arguments.shape, options.DTYPES[arguments.dtype], device, arguments.layout)
    cases = build_cases(setup)
    if arguments.list:
        print(*cases, sep="\n")
        return 0
    names = list(cases) if "all" in (arguments.op or ()) else arguments.op or DEFAULT_OPS
    for name in set(names) - set(cases):
        raise UsageError(f"unknown op {name!r}: choose from {', '.join(cases)}")
    if (required_bytes := WORKING_COPIES * 4 * math.prod(setup.shape)) > (total_bytes := _get_total_memory(device)):
        raise UsageError(
            f"shape {setup.shape} may need {required_bytes / 1e9:.0f} GB, and {device} has {total_bytes / 1e9:.0f}"
        )
    deadline = 0 if arguments.no_compile else math.inf if arguments.op else time.monotonic() + COMPILE_SECONDS
    backend = backends.choose_backend(device, setup.dtype).name
    print(f"{describe_device(device)}; torch {torch.__version__}; {backend} backend; {setup}")
    results = {}
    try:
        for name in names:
            results[name] = _run_case(name, cases[name], setup, deadline)
    finally:  # save the completed results, even if a later op fails
        if arguments.json and results:
            header = {
                "device": describe_device(device),
                "torch": torch.__version__,
                "backend": backend,
                "shape": setup.shape,
            }
            outputs.write_json(arguments.json, header | {"dtype": arguments.dtype, "ops": results})
    return 0


def _run_case(name: str, case: Case, setup: Setup, deadline: float) -> dict[str, Any]:
    inputs, fused = measure.make_input_sets(case, setup), case.get_implementation(FUSED)
    workloads, byte_count = {FUSED: measure.Workload(fused, inputs)}, case.count_bytes_moved(inputs[0])
    print(f"\n{name}", flush=True)
    check_accuracy(case, FUSED, fused, inputs[0])
    for baseline in case.list_baselines():
        if baseline == COMPILED and time.monotonic() > deadline:
            if deadline:
                print(f"  {baseline}: skipped to save time; --op {name} includes it")
            continue
        try:
            workload = measure.Workload(case.get_implementation(baseline), inputs)
            check_accuracy(case, baseline, workload.function, inputs[0])
        except Exception as error:  # no C++ compiler for torch.compile, a size that diffusers rejects, ...
            print(f"  {baseline}: not timed: {(str(error).strip() or repr(error)).splitlines()[0]}")
            continue
        workloads[baseline] = workload
    workloads["copy"] = measure.make_copy_workload(byte_count, setup.device)
    seconds, results = measure.measure_seconds_per_call(workloads, budget=1.0), {}
    for implementation, workload in workloads.items():
        call_seconds, kernel_seconds = seconds[implementation], workload.measure_kernel_seconds()
        results[implementation] = {"call_seconds": call_seconds, "kernel_seconds": kernel_seconds, "bytes": byte_count}
        kernel_text = "" if kernel_seconds is None else f"  kernels {kernel_seconds * 1e6:9.1f} us"
        if implementation in (FUSED, "copy"):
            summary = f"{byte_count / (kernel_seconds or call_seconds) / 1e9:.1f} GB/s"
        else:
            summary = f"ddpm_fast is {call_seconds / seconds[FUSED]:.2f}x as fast"
        print(f"  {implementation:<14}{call_seconds * 1e6:10.1f} us{kernel_text}  {summary}", flush=True)
    return results


def _get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _parse_shape(text: str) -> tuple[int, ...]:
    shape = tuple(map(options.parse_positive_int, text.strip("()[] ").replace("x", " ").replace(",", " ").split()))
    if len(shape) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} must have at least two dimensions, batch first, as in 16,4,64,64")
    return shape

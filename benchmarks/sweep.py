"""Times the GPU backends' launch settings: python -m benchmarks.sweep OUT.json [--seconds N]

The fastest settings go into `threads` in backends/cuda.py, and `block, warps` in backends/triton_backend.py.
Without a GPU it runs the same code on the CPU backend, which has no settings.
"""

import argparse
import json
import math
import time
from pathlib import Path
from unittest import mock

import ddpm_fast as df
from benchmarks.suite import BF16, DEVICE, F32, LARGE
from ddpm_fast import backends
from ddpm_fast.bench import measure
from ddpm_fast.bench.cases import FUSED, Setup, build_cases

SETTINGS = {
    "cuda": [{"threads": threads} for threads in (64, 128, 256)],
    "triton": [{"block": block, "warps": warps} for block, warps in ((1024, 4), (2048, 4), (2048, 8), (4096, 8))],
    "cpu": [{}],
}
# Those that depend most on the settings come first. Each costs Triton a compile per setting.
CASES = [(op, BF16) for op in ("p_step", "q_sample", "vlb_term", "p_step_given")] + [("p_step", F32), ("q_sample", F32)]


def sweep_settings(op, setup):
    case = build_cases(setup)[op]
    inputs = measure.make_input_sets(case, setup)
    size, workload = case.count_bytes_moved(inputs[0]), measure.Workload(case.get_implementation(FUSED), inputs)
    copy = measure.measure_seconds_per_call({"copy": measure.make_copy_workload(size, DEVICE)}, 0.05)["copy"]
    for name, choices in SETTINGS.items():
        for settings in [] if backends.get_unsupported_reason(name, DEVICE) else choices:
            with df.use_backend(name), mock.patch.dict(vars(backends.load_backend(name)), settings):
                call = measure.measure_seconds_per_call({op: workload}, 0.05)[op]
                seconds = workload.measure_kernel_seconds() or call
            yield {
                "op": op,
                "setup": str(setup),
                "backend": name,
                **settings,
                "seconds": seconds,
                "of_copy": copy / seconds,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case that is unlikely to end by then")
    arguments = parser.parse_args()
    results, deadline, longest, skipped = [], time.monotonic() + arguments.seconds, 0.0, []
    for op, dtype in CASES:
        setup, start = Setup(LARGE, dtype, DEVICE), time.monotonic()
        if start + longest > deadline:
            skipped.append(f"{op} {setup}")
            continue
        for result in sweep_settings(op, setup):
            print(result, flush=True)
            results.append(result)
            arguments.output.write_text(json.dumps(results, indent=1))  # each time, in case it is stopped
        longest = max(longest, time.monotonic() - start)
    print(f"{len(results)} timings" + f"; no time for {', '.join(skipped)}" * bool(skipped))


if __name__ == "__main__":
    main()

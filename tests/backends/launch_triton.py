"""Launches the Triton kernels into a fake CUDA driver. It needs the interpreter off.

Each call goes once through a backend that has seen its layout, and once through a new one, which uses Triton's JIT
path. Prints the driver's arguments, and the Python calls that the first made.
"""

import ctypes
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from ddpm_fast import _native
from ddpm_fast.backends import triton_backend
from ddpm_fast.backends.signatures import ERROR, MIX, STEP, Call
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import Table
from tests.backends.philox import PhiloxGenerator

STREAM = 2**40 + 7
launches, parameter_bytes = [], {}


def record_load(module, function, name, files, digest):
    entry = Path(files[f"{name}.ptx"]).read_text().split(".entry")[1].split(")")[0]
    parameter_bytes[function] = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]


@ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_uint, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def record_launch(function, programs, stream, parameters):
    sizes = enumerate(parameter_bytes[function])
    values = [int.from_bytes(ctypes.string_at(parameters[i], size), sys.byteorder) for i, size in sizes]
    launches.append({"function": function, "programs": programs, "stream": stream, "parameters": values})


def install_driver(path):
    ctypes.c_void_p.in_dll(ctypes.CDLL(path), "on_launch").value = ctypes.cast(record_launch, ctypes.c_void_p).value
    sys.setdlopenflags(os.RTLD_LAZY)  # the fake has only the functions that get called
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(record_load)


def make_launcher():
    backend = _native.make_triton_backend(partial(triton_backend.prepare_launch, block=2048, warps=4, is_nvidia=True))
    queries = {"current_device": lambda: 0, "current_stream": lambda device: STREAM}
    return _native.Launcher(backend, generator=PhiloxGenerator(0, 0), resident_blocks=8, **queries)


def iter_calls():
    """Each kernel comes with several values, of which the last is misaligned."""
    table = Table.from_rows(torch.zeros(1000, columns.WIDTH))
    for t, seed, scalar, shift in ((1, 1, 1.0, 0), (0, 0, 0.0, 0), (999, 2**64 - 1, -2.5, 0), (16, 2**31, 0.5, 1)):
        x, y, out = (torch.zeros(4096 + shift, dtype=torch.bfloat16)[shift:].view(2, -1) for _ in range(3))
        scalars = (scalar,) * len(STEP.scalars)
        yield Call(STEP, (x, y), table, t, scalars, (out, False)), seed
        yield Call(MIX, (x, y), table, torch.tensor([t, 5]), (scalar,), (out, False)), None
        yield Call(ERROR, (x, y), table, t, (torch.full((2,), scalar),), (True,)), None


def launch(launcher, call, seed):
    python_calls = []
    call = call if seed is None else call._replace(draw=(PhiloxGenerator(seed, seed // 8 * 4), None))
    sys.setprofile(lambda frame, event, _: event == "call" and python_calls.append(frame.f_code.co_filename))
    result = launcher.launch(call)[0]
    sys.setprofile(None)
    recorded = launches.pop()
    recorded["parameters"] = ["result" if value == result.data_ptr() else value for value in recorded["parameters"]]
    return recorded, sum(file != __file__ and "ctypes" not in file for file in python_calls)


def main(driver):
    install_driver(driver)
    cached_launcher, report = make_launcher(), []
    for call, seed in iter_calls():
        (cached, python_calls), (fresh, _) = launch(cached_launcher, call, seed), launch(make_launcher(), call, seed)
        report.append({"cached": cached, "fresh": fresh, "python_calls": python_calls})
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])

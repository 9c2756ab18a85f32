"""Show what this build contains, and which backend each device uses and why."""

from __future__ import annotations

import argparse
import platform
from importlib import import_module, metadata
from pathlib import Path

import torch

import ddpm_fast._native as _native
import ddpm_fast._torch as _torch
import ddpm_fast.backends as backends
from ddpm_fast import __version__
from ddpm_fast.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    """`info` has no options."""


def run(arguments: argparse.Namespace) -> int:
    print(f"ddpm_fast {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    threading = "OpenMP" if _native.HAS_OPENMP else "no OpenMP"
    print(
        f"cpu module:  {_native.get_instruction_set()} in use; "
        f"this CPU runs {', '.join(_native.list_instruction_sets())}; {threading}"
    )
    print(f"cuda module: {_describe_cuda_module()}")
    print(f"triton:      {_describe_triton()}")
    print(f"torch API:   {_describe_torch_api()}")
    for device in options.list_devices():
        print(f"\n{device}: {describe_device(device)}")
        for name, dtype in (options.DTYPES | {"float64": torch.float64}).items():
            try:
                choice = backends.choose_backend(device, dtype)
            except RuntimeError as error:
                print(f"  {name:<9} none    {error}")
                continue
            reasons = ["passed its self-test, and draws torch's noise in the kernel"] * choice.fuses_noise + list(
                choice.notes
            )
            print(f"  {name:<9} {choice.name:<7} {'; '.join(reasons)}")
    return 0


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, sm_{gpu.major}{gpu.minor}"
    if device.type != "cpu":
        return device.type
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {_native.get_instruction_set()}, {torch.get_num_threads()} threads"


def _describe_torch_api() -> str:
    if _torch.UNTESTED_VERSION_REASON:
        return (
            f"public fallbacks, because {_torch.UNTESTED_VERSION_REASON}. Kernels launch through torch.ops and "
            "torch.randn draws the noise; graph=True and scheduler tracing are disabled"
        )
    if "cuda" not in _torch.COPY_ON_WRITE_DEVICE_TYPES:
        return "private, except CUDA copy-on-write: a patched object's GPU arrays are read back to detect edits"
    return "private"


def _describe_cuda_module() -> str:
    try:
        module = import_module("ddpm_fast._cuda")
    except ModuleNotFoundError:
        return "not built (install with nvcc and a GPU present, or set TORCH_CUDA_ARCH_LIST)"
    except ImportError as error:
        return f"doesn't load: {error}"
    return f"{module.architectures}, built with CUDA {module.toolkit}"


def _describe_triton() -> str:
    names = metadata.packages_distributions().get("triton")
    return metadata.version(names[0]) if names else "not installed"

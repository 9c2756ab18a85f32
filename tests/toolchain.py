"""Builds the native test code. Results are cached under build/, keyed by the hash of their sources."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from functools import cache
from pathlib import Path

import pybind11
import pytest
import torch
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
CUDA_WHEEL_DIRECTORY = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13"
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1"


def report_missing_tool(tool_name):
    """Skip the test, or fail it in CI, where every tool must be present."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {tool_name}")


def find_nvcc():
    return shutil.which("nvcc") or shutil.which(CUDA_WHEEL_DIRECTORY / "bin" / "nvcc") or report_missing_tool("nvcc")


def find_includes(*headers):
    directories = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include", CUDA_WHEEL_DIRECTORY / "include"]
    found = [
        next((f for f in directories if (f / header).exists()), None) or report_missing_tool(header)
        for header in headers
    ]
    return [f"-isystem{directory}" for directory in dict.fromkeys([*found, found[0] / "cccl"])]


def build_library(name, sources, flags):
    files = [*sorted((ROOT / "csrc").rglob("*.h")), *sources]
    digest = hashlib.sha256(repr(flags).encode() + b"".join(file.read_bytes() for file in files)).hexdigest()
    target = ROOT / "build" / "tests" / f"{name}-{digest[:16]}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):  # other workers wait for the first one's build
        if not target.exists():
            temporary_path = target.with_suffix(".partial")
            subprocess.run(
                ["g++", "-std=c++17", "-shared", "-fPIC", *flags, *sources, "-o", temporary_path], check=True
            )
            temporary_path.rename(target)
    return target


@cache
def build_cuda_on_host():
    """ddpm_fast._cuda, with its kernels' bodies running on the CPU."""
    flags = [
        "-O1",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        '-DDDPM_ARCHITECTURES="host"',
        '-DDDPM_TOOLKIT="none"',
    ]
    flags += [f"-I{directory}" for directory in (ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include"))]
    flags += find_includes("cuda_fp16.h", "crt/host_defines.h") + os.environ.get("DDPM_TEST_CXXFLAGS", "").split()
    path = build_library("cuda_on_host", [ROOT / "csrc/cuda/bindings.cpp", ROOT / "tests/native/host_grid.cpp"], flags)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_cuda", path))
    module.__spec__.loader.exec_module(module)
    return module


@cache
def _load_curand_oracle():
    flags = ["-O2", *find_includes("cuda_runtime.h", "crt/host_defines.h", "curand_kernel.h")]
    return ctypes.CDLL(build_library("curand", [ROOT / "tests/native/curand_oracle.cpp"], flags))


def draw_curand_randn(count, seed, offset, threads):
    out = torch.empty(count)
    _load_curand_oracle().randn(*map(ctypes.c_uint64, (out.data_ptr(), count, seed, offset, threads)))
    return out

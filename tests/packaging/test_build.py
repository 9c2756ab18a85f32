"""Packaging, the CUDA build for every architecture, and the sanitizers."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests import toolchain
from tests.toolchain import ROOT

pytestmark = pytest.mark.toolchain

ARCHITECTURES = "7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"


def run_command(*command, cwd=None, check=True, **variables):
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TORCH_CUDA_ARCH_LIST")}
    process = subprocess.run(
        command, cwd=cwd, env=inherited | variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert (process.returncode == 0) == check, process.stdout[-6000:]
    return process.stdout


def run_pip(*arguments, **options):
    return run_command(sys.executable, "-m", "pip", *arguments, **options)


def run_installed_python(directory, *arguments):
    """Run Python in the install directory, which takes precedence over an editable install."""
    assert str(directory) in run_command(
        sys.executable, "-c", "import ddpm_fast._native as m; print(m.__file__)", cwd=directory
    )
    return run_command(sys.executable, *arguments, cwd=directory)


@pytest.fixture
def clone(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.so", "__pycache__", "*.egg-info", "build", "dist", "results")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=ignored)


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_install_without_nvcc(clone, tmp_path, source):
    if source == "sdist":
        run_command(sys.executable, "-m", "build", "--sdist", cwd=clone)
        (requirement,) = clone.glob("dist/*.tar.gz")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run_command("git", *command, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    run_pip("install", "--no-deps", "--target", tmp_path / "site", requirement, CUDA_HOME=str(tmp_path), CUDACXX="")
    assert not list((tmp_path / "site").glob("ddpm_fast/_cuda*")) and (tmp_path / "site/bin/ddpm-fast").exists()
    assert "all agree" in run_installed_python(tmp_path / "site", "-m", "ddpm_fast", "check", "--device", "cpu")


def test_wheel_has_no_register_spills(clone, tmp_path):
    variables = {"TORCH_CUDA_ARCH_LIST": ARCHITECTURES, "CUDACXX": toolchain.find_nvcc(), "CUDAFLAGS": "-Xptxas=-v"}
    log = run_pip("wheel", "-v", "--no-deps", "--wheel-dir", tmp_path, clone, **variables)
    kernels = re.findall(r"Compiling entry function .* for 'sm_(\d+)'", log)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert set(kernels) == {"75", "80", "86", "89", "90", "100", "120"} and len(frames) >= len(kernels) > 7 * 14
    assert set(frames) == {("0", "0", "0")}

    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"ddpm_fast"}
    run_pip("install", "--no-deps", "--target", tmp_path / "site", wheel)
    assert "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120+PTX" in run_installed_python(
        tmp_path / "site", "-m", "ddpm_fast", "info"
    )
    # The module must load where there is no driver, and say so rather than crash.
    assert run_installed_python(tmp_path / "site", "-c", "from ddpm_fast import _cuda; print(_cuda.probe(999))").strip()


@pytest.mark.parametrize(
    ("requested", "has_nvcc", "message"),
    [("3.0", True, "sm_30.* It has .*7.5"), ("sm90", True, "'sm90'"), ("9.0", False, "there is no nvcc")],
)
def test_unsupported_architecture_raises(clone, requested, has_nvcc, message):
    variables = {"TORCH_CUDA_ARCH_LIST": requested, "CUDACXX": toolchain.find_nvcc() if has_nvcc else "absent"}
    assert re.search(message, run_command(sys.executable, "setup.py", "build_ext", cwd=clone, check=False, **variables))


@pytest.mark.parametrize(("present", "built"), [("", {}), ("9.0\n9.0\n8.6", {"90": False, "86": False}), ("3.5", {})])
def test_default_architectures_are_detected_gpus(tmp_path, monkeypatch, present, built):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{present}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDACXX", toolchain.find_nvcc())
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert runpy.run_path(ROOT / "setup.py")["select_cuda_architectures"]() == built


def test_native_code_passes_sanitizers(clone):
    run_command(
        sys.executable,
        "setup.py",
        "build_ext",
        "--inplace",
        cwd=clone,
        CXXFLAGS=f"-O1 {toolchain.SANITIZE}",  # -O3 takes several times as long to compile
        DDPM_BUILD_TYPE="None",
        TORCH_CUDA_ARCH_LIST="",
    )
    (module,) = clone.glob("ddpm_fast/_native*.so")
    assert b"__asan_report" in module.read_bytes() and b"__ubsan_handle" in module.read_bytes()
    # libstdc++ too, or the sanitizer can't intercept a throw.
    runtimes = " ".join(run_command("g++", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++"))
    files = [
        "engine/test_layouts.py",
        "backends/test_noise.py",
        "engine/test_selection.py",
        "test_checks.py",
        "backends/test_gpu_stream.py",
    ]
    files += [
        "test_ops.py::test_many_tiny_samples",
        "engine/test_torch_ops.py::test_fused_backward_matches_float64_formula",
        "elbo/test_gaussian.py",
        "engine/test_kernels.py",
    ]
    log = run_command(
        *(sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", *(f"tests/{file}" for file in files)),
        *("-k", "not triton and not [torch and not int32 and not page_faults", "-m", "not gpu"),
        cwd=clone,
        LD_PRELOAD=runtimes,
        ASAN_OPTIONS="detect_leaks=0",
        DDPM_TEST_CXXFLAGS=toolchain.SANITIZE,
    )
    assert int(re.search(r"(\d+) passed", log)[1]) > 500

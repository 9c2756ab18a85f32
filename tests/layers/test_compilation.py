"""The kernels as a GPU would run them, without one."""

import json
import os
import subprocess
import sys

import pytest

from tests import toolchain

pytestmark = [pytest.mark.toolchain, pytest.mark.triton]


def run_script(module, argument, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", f"tests.layers.{module}", argument]
    return json.loads(subprocess.check_output(command, cwd=toolchain.ROOT, env=environment))


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_vectorized_without_spills(capability):
    report = run_script("compile_kernels", capability)
    assert set(report["variant_counts"].values()) == {1}, "a batch size or a resolution would cause a recompilation"
    for name, kernel in report["kernels"].items():
        assert kernel["stack_bytes"] == 0, f"{name} spills registers"
        accesses = set(kernel["accesses"])
        if "coefficient_kernel" not in name:  # which reads a few values per channel
            assert "ld.global.v4.b32" in accesses and "ld.global.b16" not in accesses, f"{name}: {accesses}"
        if not name.endswith(("coefficient_kernel", "statistics_kernel")):
            assert {access for access in accesses if access.startswith("st")} == {"st.global.v4.b32"}, name


def test_cached_launch_passes_same_parameters_as_jit(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    source = toolchain.ROOT / "tests/native/cuda_driver.cpp"
    driver.symlink_to(toolchain.build_library("cuda_driver", [source], [f"-Wl,-soname,{driver.name}"]))
    report = run_script("launch_kernels", driver, TRITON_LIBCUDA_PATH=str(tmp_path), LD_PRELOAD=str(driver))
    assert len(report) == 5
    for launches in report:
        assert launches["jit"] and launches["jit"] == launches["cached"] == launches["other_device"]

import json
import os
import re
import subprocess
import sys

import pytest

from tests import toolchain

pytestmark = [pytest.mark.toolchain, pytest.mark.triton]


def run_without_interpreter(module, argument, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", f"tests.backends.{module}", argument]
    process = subprocess.run(command, cwd=toolchain.ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout)


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120", "gfx942"])
def test_the_kernels_compile_for_real_gpus(target):
    report = run_without_interpreter("compile_triton", target)
    assert report["variants"] == 1, "a timestep, seed, offset or scalar would cause a recompile"
    for name in ("step, given", "step, drawn", "mix, drawn", "combine, drawn"):
        code = report["code"][name]
        assert re.search(r"__assertfail|s_trap", code), f"{name} doesn't trap on a bad timestep"
        if target != "gfx942":
            assert not re.search(r"st\.global\.(b16|b32)", code), f"{name} has scalar stores"
            assert not re.search(r"ld\.global\.b16", code), f"{name} has scalar loads"


def test_cached_launch_matches_jit_launch(tmp_path):
    driver = tmp_path / "libcuda.so.1"
    source = toolchain.ROOT / "tests/native/cuda_driver.cpp"
    driver.symlink_to(toolchain.build_library("cuda_driver", [source], [f"-Wl,-soname,{driver.name}"]))
    report = run_without_interpreter("launch_triton", driver, TRITON_LIBCUDA_PATH=str(tmp_path), LD_PRELOAD=str(driver))
    assert [item["cached"] for item in report] == [item["fresh"] for item in report]
    repeats, misaligned = report[3:9], report[9:]
    assert all(item["python_calls"] <= 16 for item in repeats), "a cached layout used Triton's JIT path"
    assert not {item["cached"]["function"] for item in repeats} & {item["cached"]["function"] for item in misaligned}

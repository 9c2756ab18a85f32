"""The benchmark report, and the test run's summary of skipped and unfinished tests."""

import json
import signal
import subprocess
import sys
from functools import partial

import pytest

from benchmarks import report
from tests.toolchain import ROOT


def write_run(path, seconds, page_fault_count=0):
    benchmarks = [
        {
            "group": "p_step 1x4x64x64 float32",
            "stats": {"median": time},
            "extra_info": {"section": "core", "contender": name, "page_faults": page_fault_count * (name == "eager")},
        }
        for name, time in seconds.items()
    ]
    machine = {"device": "a CPU", "torch": "2", "python_version": "3"}
    path.write_text(json.dumps({"machine_info": machine, "benchmarks": benchmarks}))
    return path


def test_ratio_is_bold_only_with_torch_compile(tmp_path):
    without_compile = write_run(tmp_path / "a.json", {"ddpm_fast": 1e-6, "eager": 2e-6, "copy": 1e-7})
    page = report.render_page(*report.load_results([without_compile]), None)
    assert "1.00 µs, 2.0x eager" in page and "x**" not in page and "Summary" not in page and "faults" not in page
    full = write_run(tmp_path / "b.json", {"ddpm_fast": 1e-6, "eager": 5e-6, "torch.compile": 3e-6})
    assert "| p_step | 1.00 µs, **3.0x** |" in report.render_page(*report.load_results([without_compile, full]), None)


def test_report_lists_high_page_fault_counts(tmp_path):
    run = write_run(tmp_path / "a.json", {"ddpm_fast": 1e-6, "eager": 2e-6}, page_fault_count=3000)
    assert "| p_step | 0 / 3,000 |" in report.render_page(*report.load_results([run]), None)


def test_report_has_layer_kernels_and_model_variants():
    def make_group(**seconds):
        return {name: {"seconds": value, "warm_up_seconds": 1.0} for name, value in seconds.items()}

    kernels = report.render_layers({("layers.residual", "8x8"): make_group(ddpm_fast=2e-6, eager=6e-6, copy=1e-6)})
    assert "| residual 8x8 | 2.00 µs | 3.0x | 50% |" in kernels
    models = report.render_pipelines(
        {
            ("unet", "one call"): make_group(**{"stock": 4e-3, "ddpm_fast[layers]": 2e-3, "ddpm_fast": 1e-3}),
            ("sdxl", "4 steps"): make_group(stock=4e-3, ddpm_fast=2e-3),
        }
    )
    assert "| unpatched | layers=True | layers=True, graph=True | patched, graph=True |" in models
    assert "| 2.00 ms, 2.00x (1.00 s) | 1.00 ms, 4.00x (1.00 s) |  |" in models


TESTS = """
import os, pytest, signal, time
def test_library(): pytest.importorskip("absent_library.respace")
def test_stuck():
    time.sleep(0.5)
    os.killpg(0, signal.SIGINT)  # as `timeout` does, to the session that this run has to itself
    time.sleep(5)
def test_last(): pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_run_lists_missing_libraries_and_unfinished_tests(tmp_path, workers):
    (tmp_path / "test_it.py").write_text(TESTS)
    options = ["-p", "tests.summary", "-n", workers, f"--unfinished={tmp_path / 'left'}", f"--rootdir={tmp_path}"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    run = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, start_new_session=True, preexec_fn=restore_sigint
    )
    assert "can't import them: absent_library" in run.stdout
    assert (tmp_path / "left").read_text() == "cut off: test_it.py::test_stuck\nnot started: test_it.py::test_last\n"

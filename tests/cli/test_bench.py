"""The benchmarks run, and their implementations compute the same results. No test asserts a time."""

import json
import mmap
from dataclasses import replace

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.bench import measure
from ddpm_fast.bench.accuracy import check_accuracy
from ddpm_fast.bench.cases import COMPILED, FUSED, LAYOUTS, Setup, build_cases
from ddpm_fast.cli import bench, main, verify


@pytest.mark.parametrize(
    ("layout", "dtype"), [("contiguous", torch.bfloat16), *((layout, torch.float32) for layout in LAYOUTS)], ids=str
)
def test_every_implementation_computes_the_float64_result(any_device, layout, dtype):
    setup = Setup((8, 3, 16, 16), dtype, any_device, layout)
    for name, case in build_cases(setup).items():
        inputs = case.make_inputs(setup)
        check_accuracy(case, FUSED, case.get_implementation(FUSED), inputs)
        for baseline in case.list_baselines():
            function = (
                replace(case, in_place=None).get_implementation("eager")
                if baseline == COMPILED
                else case.get_implementation(baseline)
            )
            check_accuracy(case, f"{name}'s {baseline}", function, inputs)


@pytest.mark.parametrize("name", [FUSED, "eager"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1.01), (torch.bfloat16, 1.04)], ids=str)
def test_inaccurate_implementation_is_rejected(name, dtype, scale):
    setup = Setup((8, 1000), dtype)
    case = build_cases(setup)["q_step"]

    def corrupt_one_element(x):
        result = case.fused(x)
        result[3, 7] += 0.25
        return result

    for wrong, message in ((lambda x: scale * case.fused(x), "disagrees"), (corrupt_one_element, "in 1 of 8000")):
        with pytest.raises(RuntimeError, match=message):
            check_accuracy(case, name, wrong, case.make_inputs(setup))


def test_page_faults_are_counted_per_call():
    def touch(x):
        with mmap.mmap(-1, 100 * mmap.PAGESIZE) as pages:
            pages[:: mmap.PAGESIZE] = bytes(100)

    inputs = [[torch.empty(1)]] * 3
    assert measure.Workload(touch, inputs).count_page_faults() == pytest.approx(100, abs=5)
    assert measure.Workload(len, inputs).count_page_faults() < 5


def test_bench_writes_what_it_prints(any_device, tmp_path, capsys):
    options = ["--shape", "3x5x7", "--op", "q_step", "--no-compile", "--device", str(any_device)]
    assert main(["bench", *options, "--json", str(tmp_path / "bench.json")]) == 0
    result, printed = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().out
    assert list(result["ops"]["q_step"]) == [FUSED, "eager", "copy"] and torch.__version__ in printed
    assert f"{result['ops']['q_step'][FUSED]['call_seconds'] * 1e6:.1f} us" in printed


def test_completed_results_are_saved_on_failure(tmp_path, monkeypatch, capsys):
    def run_case(name, *_):
        if name == "p_step":
            raise torch.OutOfMemoryError
        return {FUSED: {}}

    monkeypatch.setattr(bench, "_run_case", run_case)
    assert main(["bench", "--op", "q_step", "--op", "p_step", "--json", str(tmp_path / "bench.json")]) == 2
    assert list(json.loads((tmp_path / "bench.json").read_text())["ops"]) == ["q_step"]
    assert "smaller --shape" in capsys.readouterr().err


def test_check_fails_if_requested_backend_is_unavailable(capsys):
    assert main(["check", "--device", "cpu", "--backend", "cuda"]) == 2
    assert "nothing was checked" in capsys.readouterr().err


def test_unknown_op_is_rejected(capsys):
    assert main(["bench", "--op", "euler"]) == 2
    assert "'euler'" in capsys.readouterr().err


def test_oversized_shape_is_rejected(capsys):
    assert main(["bench", "--shape", "100000,1000,1000,3"]) == 2
    assert "(100000, 1000, 1000, 3) may need" in capsys.readouterr().err


def test_check_passes(any_device, capsys):
    assert main(["check", "--device", str(any_device)]) == 0, capsys.readouterr().out


def test_verify_passes_on_every_backend(device):
    assert [error_message for _, error_message in verify.find_mismatches(device, torch.float32) if error_message] == []


def test_check_fails_on_a_small_error(monkeypatch, capsys):
    kl = df.gaussian_kl
    monkeypatch.setattr(df, "gaussian_kl", lambda *inputs: kl(*inputs) * 1.0001)
    assert main(["check", "--device", "cpu"]) == 1
    assert "gaussian_kl: 4 of 4 values are off" in capsys.readouterr().out

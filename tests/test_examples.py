import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

diffusers = pytest.importorskip("diffusers")
Image = pytest.importorskip("PIL.Image")

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_example(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_digits_example_learns_and_plots(tmp_path, run_example):
    printed = run_example("mhvae_digits.py", "--epochs", 10, "--output", tmp_path / "digits.png")
    first, last, weighted = map(float, re.findall(r"\d+\.\d+", printed))
    assert weighted < last < first - 0.1 and Image.open(tmp_path / "digits.png").size == (900, 400)


def test_train_then_sample(tmp_path, run_example):
    printed = run_example("train.py", tmp_path / "discs", "--steps", 30, "--batch", 8)
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2
    assert "add_noise: 30 fused, 0 fell back" in printed and "get_velocity: 30 fused, 0 fell back" in printed

    printed = run_example("sample.py", tmp_path / "discs", "--out", tmp_path / "row.png", "--count", 2, "--steps", 5)
    assert "scheduler.step: 5 fused, 0 fell back" in printed
    original = diffusers.DDPMPipeline.from_pretrained(tmp_path / "discs").to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    expected = np.hstack(original(2, torch.Generator(original.device).manual_seed(0), 5).images)
    assert np.abs(np.asarray(Image.open(tmp_path / "row.png"), int) - expected).max() <= 1

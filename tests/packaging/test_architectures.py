"""Which GPUs setup.py compiles for, with fake nvcc and nvidia-smi scripts."""

import os
import re
import runpy

import pytest

from tests.toolchain import ROOT

CUDA_12_8 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90 100 101 120"
ALL_ARCHITECTURES = f"35 37 {CUDA_12_8} 103 107 110 121"


@pytest.fixture
def resolve_architectures(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDACXX", "nvcc")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)

    def select_architectures(requested, present="", known=CUDA_12_8):
        for name, line in (("nvcc", f"'sm_%s\\n' {known}"), ("nvidia-smi", f"'%s\\n' {present}")):
            (tmp_path / name).write_text(f"#!/bin/sh\nprintf {line}\n")
            (tmp_path / name).chmod(0o755)
        if requested is not None:
            monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
        return runpy.run_path(ROOT / "setup.py")["select_cuda_architectures"]()

    return select_architectures


@pytest.mark.parametrize(
    ("requested", "present", "expected"),
    [
        (None, "6.1", {}),
        (None, "6.0 7.0", {"70": False}),
        ("6.0 6.1 7.5+PTX", "", {"75": True}),
        ("Pascal;Volta", "", {"70": True}),
        ("Blackwell", "", {"100": False, "120": True}),
        ("native", "9.0 6.1 8.6", {"86": False, "90": True}),
        ("native", "13.0", {"120": True}),
        ("native", "", {}),
        ("", "9.0", {}),
    ],
)
def test_architecture_selection_with_cuda_12(resolve_architectures, requested, present, expected):
    assert resolve_architectures(requested, present) == expected


def test_named_architectures_match_torch(resolve_architectures):
    from torch.utils import cpp_extension

    with open(cpp_extension.__file__, encoding="utf-8") as source:
        names = re.findall(r"""\(['"]([A-Z][\w+]+)['"], ['"]\d+\.\d""", source.read())
    assert {"Volta", "Ampere+Tegra"} <= set(names)
    for name in names:
        actual = resolve_architectures(name, known=ALL_ARCHITECTURES)
        flags = " ".join(cpp_extension._get_cuda_arch_flags())
        expected = {code: f"code=compute_{code}" in flags for code in re.findall(r"code=sm_(\d+)", flags)}
        assert actual == {code: ptx for code, ptx in expected.items() if int(code) >= 70}, name

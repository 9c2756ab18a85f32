"""The choice of backend, and its self-test."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import ddpm_fast as df
from ddpm_fast import _native, backends
from ddpm_fast.backends import cpu, noise
from ddpm_fast.cli import main
from ddpm_fast.tables.table import CPU
from tests.support import LINEAR, assert_within, compute_reference, randn


@pytest.fixture(autouse=True)
def _reset_backend():
    with df.use_backend(None):
        yield


def test_default_backend_has_kernels(any_device, dtype):
    choice = backends.choose_backend(any_device, dtype)
    assert choice.name == any_device.type and choice.fuses_noise == noise.is_noise_stream_supported(any_device, dtype)


def override_launcher_methods(monkeypatch, **methods):
    """Each method is given the real launcher first."""
    make = cpu.make_launcher

    def make_launcher(device, draws):
        real = make(device, draws=draws)
        overrides = {name: partial(method, real) for name, method in methods.items()}
        return SimpleNamespace(**{name: getattr(real, name) for name in ("launch", "reserve", "register")} | overrides)

    monkeypatch.setattr(cpu, "make_launcher", make_launcher)


def break_arithmetic(monkeypatch):
    override_launcher_methods(
        monkeypatch, launch=lambda real, call: real.launch(call._replace(scalars=(-9.0, 9.0, *call.scalars[2:])))
    )


def test_wrong_arithmetic_selects_the_next_backend(monkeypatch, capsys):
    break_arithmetic(monkeypatch)
    x = randn(2, 50)
    assert_within(
        df.ddim_step(LINEAR, 3 * x, x, 5, clip=1), compute_reference("ddim_step", LINEAR, 3 * x, x, 5, clip=1), 4
    )
    main(["info"])
    assert "torch   not cpu: the step self-test has an error" in capsys.readouterr().out
    assert main(["check", "--device", "cpu"]) == 1


@pytest.mark.parametrize("defect", ["values", "state", "layout"])
def test_wrong_noise_selects_torch_randn(monkeypatch, capsys, defect):
    def reserve(real, generator, count, dtype):
        if defect == "values":
            torch.rand(1, generator=generator)
        stream = real.reserve(generator, count, dtype)
        if defect == "state":
            torch.rand(1, generator=generator)
        return stream

    override_launcher_methods(monkeypatch, reserve=reserve)
    if defect == "layout":
        monkeypatch.setattr(_native, "has_known_layout", lambda *arguments: False)
    z = df.training_pair(LINEAR, torch.zeros(5000), 5, generator=torch.Generator().manual_seed(1))[1]
    assert torch.equal(z, torch.randn(5000, generator=torch.Generator().manual_seed(1)))
    main(["info"])
    assert "cpu     torch.randn draws the noise" in capsys.readouterr().out
    assert main(["check", "--device", "cpu"]) == 1


def test_unsupported_backend_falls_back_to_next(monkeypatch):
    monkeypatch.setitem(backends.PREFERENCE, "cpu", ("cuda", "cpu"))
    choice = backends.choose_backend(CPU, torch.float32)
    assert choice.name == "cpu" and choice.notes == ("not cuda: it runs on NVIDIA GPUs only",)


def test_forced_backend_never_falls_back(monkeypatch):
    break_arithmetic(monkeypatch)
    with df.use_backend("cpu"), pytest.raises(RuntimeError, match="forced backend"):
        df.q_sample(LINEAR, torch.ones(2), 5)


def test_forced_gpu_backend_does_not_affect_cpu():
    with df.use_backend("cuda"):
        assert backends.choose_backend(CPU, torch.float32).name == "cpu"


def test_unknown_backend_raises():
    with pytest.raises(ValueError, match="'metal'"):
        df.set_backend("metal")


def test_self_test_preserves_default_generator():
    before = torch.get_rng_state()
    backends.choose_backend(CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), before)


def test_self_test_ignores_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert backends.choose_backend(CPU, torch.float32).fuses_noise
    finally:
        torch.set_default_dtype(torch.float32)


def test_first_use_after_main_thread_exits():
    code = """
import threading, torch, ddpm_fast as df
def serve():
    threading.main_thread().join()
    print(df.q_sample(df.Schedule([0.75]), torch.ones(1), 0, noise=torch.zeros(1)).item())
threading.Thread(target=serve).start()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "0.5\n"


def test_using_the_cpu_imports_no_optional_library():
    code = """
import sys, torch, ddpm_fast as df
df.q_sample(df.Schedule.linear(), torch.ones(5000), 5)
print({"triton", "diffusers", "monai", "denoising_diffusion_pytorch", "torch._dynamo"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"

"""Which torch APIs each version uses, and the public fallbacks for versions newer than the tested ones."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import ddpm_fast as df
from ddpm_fast import _native, _torch, _torch_fallback, backends
from ddpm_fast.cli import main
from tests.support import LINEAR
from tests.toolchain import ROOT

FUTURE_VERSION = "2.99.0"
requires_future_version = pytest.mark.skipif(
    not _torch.UNTESTED_VERSION_REASON, reason="runs in the subprocess of test_fallbacks_pass_on_a_future_version"
)


@pytest.mark.parametrize(
    ("version", "uses_private_api", "copy_on_write_device_types"),
    [
        ("2.11.0+cu130", True, ("cpu", "cuda")),
        ("2.13.1", True, ("cpu", "cuda")),
        ("2.14.0", True, ("cpu",)),
        ("2.16.2+cpu", True, ("cpu",)),
        ("2.17.0.dev20270101", False, ()),
        ("2.100.0a0+git1234567", False, ()),
        ("3.0.0", False, ()),
    ],
)
def test_version_selects_the_api(monkeypatch, version, uses_private_api, copy_on_write_device_types):
    monkeypatch.setattr(torch, "__version__", version)
    namespace = runpy.run_path(_torch.__file__)
    assert namespace["COPY_ON_WRITE_DEVICE_TYPES"] == copy_on_write_device_types
    assert {
        namespace[name] is getattr(_torch_fallback, name)
        for name in ("is_traced", "get_raw_stream", "INTERCEPTION_QUERIES")
    } == {not uses_private_api}


def test_newest_tested_version_is_the_one_in_ci():
    requirements = (ROOT / ".ci/requirements-newest.txt").read_text(encoding="utf-8")
    assert "torch=={}.{}.".format(*_torch.NEWEST_TESTED_VERSION) in requirements


def call_in(context_factory):
    def call(function, x):
        with context_factory():
            return function(x)

    return call


CONTEXTS = {
    "eager": lambda function, x: function(x),
    "inference": call_in(torch.inference_mode),
    "autocast": call_in(lambda: torch.autocast("cpu")),
    "forward_ad": call_in(forward_ad.dual_level),
    "dispatch_mode": call_in(lambda: FlopCounterMode(display=False)),
    "vmap": lambda function, x: torch.vmap(function)(x),
    "grad": lambda function, x: torch.func.grad(function)(x),
    "make_fx": lambda function, x: make_fx(function)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake")(x),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_public_queries_agree_with_private_ones(context):
    answers = []

    def record_answers(x):
        for api in (_torch, _torch_fallback):
            answers.append((api.is_traced(), api.is_symbolic(), api.is_any_autocast_enabled()))
        assert _torch_fallback.has_no_value(x) >= _torch.has_no_value(x)
        return x.sum()

    CONTEXTS[context](record_answers, torch.ones(2))
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.compiles
def test_fallbacks_pass_on_a_future_version():
    """Runs this file's `future` tests, and a sample of the others, in a process whose torch claims a later version."""
    script = f"import sys, pytest, torch; torch.__version__ = {FUTURE_VERSION!r}; sys.exit(pytest.main(sys.argv[1:]))"
    tests = [
        f"{__file__}::test_future_version_uses_no_private_native_path",
        f"{__file__}::test_future_version_is_reported_by_info",
        f"{__file__}::test_future_version_gives_the_schedulers_result",
        "tests/engine/test_torch_ops.py::test_fused_backward_matches_float64_formula",
        "tests/engine/test_torch_ops.py::test_gradients_with_drawn_noise",
        "tests/engine/test_torch_ops.py::test_second_derivatives_through_the_fused_forward",
    ]
    command = [sys.executable, "-c", script, "-q", "--quick", "-m", "not gpu", *tests]
    result = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode == 0 and int(re.search(r"(\d+) passed", result.stdout)[1]) > 50, result.stdout[-6000:]


@requires_future_version
def test_future_version_uses_no_private_native_path(monkeypatch):
    monkeypatch.setattr(_native, "has_known_layout", lambda *_: pytest.fail("read a generator's private layout"))
    x, t = torch.rand(3, 100), torch.tensor([0, 5, 999])
    with df.use_backend("cpu"), torch.profiler.profile() as profile:
        result = df.q_sample(LINEAR, x, t, generator=torch.Generator().manual_seed(1))
        assert not backends.choose_backend(x.device, x.dtype).fuses_noise
    assert {"ddpm_fast::mix", "aten::randn"} <= {event.name for event in profile.events()}
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
    expected = df.reference.q_sample(LINEAR, x.numpy(), t.numpy(), noise=noise.numpy())
    torch.testing.assert_close(result, torch.from_numpy(expected).float())
    with pytest.raises(df.TimestepError, match="1000"):
        df.q_sample(LINEAR, x, t + 1)


@requires_future_version
def test_future_version_is_reported_by_info(capsys):
    assert main(["info"]) == 0
    assert f"public fallbacks, because {_torch.UNTESTED_VERSION_REASON}" in capsys.readouterr().out


@requires_future_version
@pytest.mark.parametrize(
    ("name", "is_fused"), [("DDPMScheduler", True), ("DDIMScheduler", True), ("UniPCMultistepScheduler", False)]
)
def test_future_version_gives_the_schedulers_result(name, is_fused):
    scheduler_class = getattr(pytest.importorskip("diffusers"), name)
    patched, results = df.patch(scheduler_class()), []
    for scheduler in (patched, scheduler_class()):
        scheduler.set_timesteps(5)
        torch.manual_seed(1)
        x = torch.randn(2, 3, 4, 4)
        for t in scheduler.timesteps:
            x = scheduler.step(x.sin(), t, x).prev_sample
        results.append((x, torch.get_rng_state()))
    torch.testing.assert_close(*results)
    expected = (5, {}) if is_fused else (0, {_torch.UNTESTED_VERSION_REASON: 5})
    calls = df.report(patched)["step"]
    assert (calls.fused, calls.fell_back) == expected
    torch.manual_seed(1)
    torch.testing.assert_close(df.sample(lambda x, t: x.sin(), patched, (2, 3, 4, 4), device="cpu"), results[1][0])

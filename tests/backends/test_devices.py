"""Streams, the current device, and the default tensor type."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ddpm_fast as df
from ddpm_fast import _native
from ddpm_fast.backends.signatures import MIX, Call
from ddpm_fast.tables import rows
from tests.support import LINEAR, randn

FACTORIES = {
    "arange",
    "empty",
    "eye",
    "full",
    "linspace",
    "ones",
    "rand",
    "randint",
    "randn",
    "randperm",
    "tensor",
    "zeros",
}


@pytest.mark.parametrize("fails", [False, True])
def test_native_call_switches_and_restores_device(monkeypatch, fails):
    events, x = [], randn(2, 8)

    def get_stream(index):
        events.append(("stream", index))
        if fails:
            raise RuntimeError("no stream")
        return 0

    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: events.append(("enter", self.idx)))
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda self, *error: events.append(("exit", self.idx)))
    launcher = _native.Launcher(_native.make_cpu_backend(), current_device=lambda: 1, current_stream=get_stream)
    call = Call(MIX, (x, x), LINEAR.get_table(rows.q_sample), 5, (0.0,), (True, False))
    if fails:
        with pytest.raises(RuntimeError, match="no stream"):
            launcher.launch(call)
    else:
        alpha_bar = LINEAR.alphas_cumprod[5]
        torch.testing.assert_close(launcher.launch(call)[0], (alpha_bar**0.5 + (1 - alpha_bar) ** 0.5) * x)
    assert events == [("enter", 0), ("stream", 0), ("exit", 0)]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_on_a_second_gpu_takes_the_native_call():
    x = torch.ones(2, 8, device="cuda:1")
    expected = df.q_sample(LINEAR, x, 5, noise=x)
    results = _native.try_fast_call(*Call(MIX, (x, x), LINEAR.get_table(rows.q_sample), 5, (0.0,), (True, False)))
    assert torch.equal(results[0], expected) and torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
def test_a_table_outlives_the_kernels_queued_on_a_side_stream(backend):
    x, t, side_stream = torch.ones(4, 64, device="cuda"), torch.arange(4, device="cuda") * 300, torch.cuda.Stream()
    with df.use_backend(backend):
        schedule = df.Schedule.linear()
        expected = df.q_sample(schedule, x, t, noise=x)
        with torch.cuda.stream(side_stream):
            df.q_sample(LINEAR, x, t, noise=x)  # fills this stream's memory pool, since cudaMalloc may synchronize
        table = schedule.get_table(rows.q_sample).get_kernel_rows(x)
        address, shape = table.data_ptr(), table.shape
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream):
            torch.cuda._sleep(1_000_000_000)
            result = df.q_sample(schedule, x, t, noise=x)
        del schedule, table
        later = [torch.zeros(shape, device="cuda") for _ in range(64)]
        is_pending = not side_stream.query()
        side_stream.synchronize()
    assert not (is_pending and address in {item.data_ptr() for item in later})
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_a_cuda_default_tensor_type_keeps_the_kernels():
    code = """
import torch, ddpm_fast as df
from ddpm_fast import backends
torch.set_default_tensor_type(torch.cuda.FloatTensor)
s, x = df.Schedule.cosine(20), torch.zeros(2, 3, 8, 8)
results = [df.sample(lambda x, t: x, s, x.shape, sampler=name, clip=1.0) for name in ("ddpm", "dpmpp_2m")]
results += [df.p_step(s, x, x, [3, 4], clip=df.Threshold()), df.q_sample(df.Flow(), x, 0.5)]
results += [df.chain_bound(lambda x, t: x, s, x).total.cuda()]
assert all(each.is_cuda and each.isfinite().all() for each in results)
print(backends.choose_backend(x.device, x.dtype).name, backends.choose_backend(x.device, x.dtype).fuses_noise)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "cuda True\n", process.stderr


def test_every_factory_call_passes_device():
    """Otherwise a user's default device or tensor type decides. The commands and the benchmarks own their process."""
    package = Path(df.__file__).parent
    paths = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in ("cli", "bench")]
    violations = [
        f"{path.relative_to(package)}:{node.lineno}"
        for path in paths
        if path.name != "isolation.py"  # which asks for the default on purpose
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.{name}" for name in FACTORIES}
        and not {"device", None} & {keyword.arg for keyword in node.keywords}
    ]
    assert not violations

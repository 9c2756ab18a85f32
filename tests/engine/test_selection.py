import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpm_fast import _native, backends
from ddpm_fast.backends import cpu, torch_backend
from ddpm_fast.engine.selection import compute_abs_quantile


@given(
    st.integers(1, 40) | st.integers(1000, 70_000),
    st.floats(0, 1),
    st.sampled_from(["random", "rising", "falling", "tied"]),
)
def test_matches_torch_quantile(fast_device, length, ratio, order):
    x = torch.randn(3, length, device=fast_device)
    x = {"random": x, "rising": x.abs().sort().values, "falling": (-x.abs()).sort().values, "tied": x.round()}[order]
    torch.testing.assert_close(compute_abs_quantile(x, ratio), x.abs().quantile(ratio, dim=1), rtol=1e-6, atol=0)


def test_supports_sizes_beyond_torch_quantile_limit(any_device):
    x = torch.randn(1, 2**24 + 5)
    assert compute_abs_quantile(x.to(any_device), 0.995).item() == pytest.approx(
        np.quantile(x.abs().double().numpy(), 0.995), rel=1e-6
    )


def test_nan_affects_only_its_own_sample(fast_device):
    x = torch.randn(2, 500, device=fast_device)
    x[1, 77] = math.nan
    assert compute_abs_quantile(x, 0.5).isnan().tolist() == [False, True]


def make_edge_case_samples(length):
    x = torch.randn(9, length)
    x[1] = x[1].round()
    x[2] = 0
    x[3] = 1 + torch.randperm(length) * 2.0**-23  # neighbours that differ in their last digit alone
    x[4] = x[4].mul(20).exp()  # and those that share none
    x[5] *= 1e-41
    x[6, : length // 100 + 1] = -math.inf
    x[7, -1] = math.nan
    x[8] = x[8].abs().sort().values
    return x


@pytest.mark.parametrize("length", [1, 2, 7, 2051, 65_536, 65_537, 98_312])
def test_every_kernel_selects_the_same_bits(device, length):
    select, x = backends.get_quantile_selector(device), make_edge_case_samples(length)
    if backends.choose_backend(device, torch.float32).name == "torch":
        pytest.skip("torch has no kernel of ours")
    assert select is not torch_backend.select_abs_quantile
    for top, weight, low, high in (
        (length // 200 + 1, 0.3, 0.0, math.inf),
        (length // 100 + 2, 0.7, 1.0, 3.0),
        (length, 0.5, 0.0, math.inf),
        (1, 0.0, 1.0, 0.5),
    ):
        arguments = (min(top, length), weight, low, high)
        actual, expected = select(x.to(device), *arguments).cpu(), _native.select_abs_quantile(x, *arguments)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "error_message", [lambda x, top, *rest: _native.select_abs_quantile(x, top + 1, *rest), lambda *arguments: 1 / 0]
)
def test_faulty_selector_is_skipped_unless_forced(monkeypatch, error_message):
    monkeypatch.setattr(cpu, "select_abs_quantile", error_message)
    x = torch.randn(2, 500)
    with backends.use_backend(None):
        torch.testing.assert_close(compute_abs_quantile(x, 0.9), x.abs().quantile(0.9, dim=1))
    with backends.use_backend("cpu"), pytest.raises(RuntimeError, match="the quantile self-test"):
        compute_abs_quantile(x, 0.9)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("length", [5000, 200_000])
def test_graph_recomputes_the_quantile_on_each_replay(backend, length):
    x, graph = torch.randn(2, length, device="cuda"), torch.cuda.CUDAGraph()
    with backends.use_backend(backend):
        compute_abs_quantile(x, 0.995)
        with torch.cuda.graph(graph):
            result = compute_abs_quantile(x, 0.995)
    for scale in (2.0, 0.1):
        x.normal_(std=scale)
        graph.replay()
        torch.testing.assert_close(result, x.abs().quantile(0.995, dim=1), rtol=1e-6, atol=0)

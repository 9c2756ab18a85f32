"""The kernels' values, against the NumPy reference."""

from itertools import product

import pytest
import torch
from torch.nn import functional

from ddpm_fast import backends, layers
from ddpm_fast.cli.verify_layers import compare_layers
from ddpm_fast.layers import dispatch, launch
from ddpm_fast.layers.ops import group_norm as group_norm_module
from tests.layers.cases import FIRST_LABELS, LABELS, assert_rounded_once, build_cases, compute_reference, run_layer

pytestmark = pytest.mark.usefixtures("forbid_eager")


# The interpreter is slow, and a dtype changes only loads and stores, so a CPU runs one half-precision case per layer.
HALF_LABELS = LABELS if torch.cuda.is_available() else FIRST_LABELS


@pytest.mark.parametrize(
    ("dtype", "label"),
    [*product([torch.float32], LABELS), *product([torch.float16, torch.bfloat16], HALF_LABELS)],
    ids=str,
)
def test_kernel_matches_reference(kernel_device, dtype, label):
    name, arguments = build_cases(dtype, kernel_device)[label]
    results = run_layer(name, arguments)
    assert_rounded_once(results, compute_reference(name, arguments))
    if kernel_device.type == "cuda":  # the cached launch
        assert all(map(torch.equal, results, run_layer(name, arguments)))


@pytest.mark.parametrize("label", FIRST_LABELS)
def test_int64_offsets_give_same_result(kernel_device, label, monkeypatch):
    monkeypatch.setattr(launch, "MAX_INT32_OFFSET", 0)
    monkeypatch.setattr(dispatch, "_executables", {})
    name, arguments = build_cases(torch.float32, kernel_device)[label]
    assert_rounded_once(run_layer(name, arguments), compute_reference(name, arguments))


def test_offsets_beyond_int32(kernel_device):
    """Strides below 2³¹ whose multiples exceed it. On a CPU the untouched pages are never allocated."""
    storage = torch.empty(2**31 + 2**13, dtype=torch.float16, device=kernel_device)
    x = storage.as_strided((1, 3, 32), (0, 2**30 + 2**10, 1)).copy_(torch.randn(1, 3, 32))
    for name, arguments in (
        ("group_norm", {"x": x.mT, "group_count": 2}),
        ("group_norm", {"x": x, "group_count": 1}),
        ("residual_group_norm", {"x": torch.zeros_like(x), "y": x, "group_count": 1}),
        ("residual", {"x": x, "y": x}),
        ("modulated_norm", {"x": x}),
        ("gated_activation", {"x": x}),
        ("query_key_norm", {"x": x.unflatten(-1, (2, 16))}),
    ):
        assert_rounded_once(run_layer(name, arguments), compute_reference(name, arguments))


def test_group_norm_loops_over_steps_and_statistics(kernel_device, monkeypatch):
    monkeypatch.setattr(group_norm_module, "STATISTICS_PROGRAM_COUNT", 3)
    monkeypatch.setattr(group_norm_module, "COEFFICIENT_BLOCK_SIZE", 32)
    monkeypatch.setattr(dispatch, "_executables", {})
    x = torch.randn(1, 41, 37, 24) + torch.linspace(-5, 5, 41)[:, None, None]
    arguments = {"x": x.to(kernel_device).movedim(-1, 1), "group_count": 1}
    assert_rounded_once(run_layer("group_norm", arguments), compute_reference("group_norm", arguments))


@pytest.mark.parametrize("name", ["group_norm", "modulated_norm"])
@pytest.mark.parametrize("distribution", ["large mean", "constant", "outlier"])
def test_variance_is_accurate(kernel_device, name, distribution):
    x = torch.randn(2, 6, 700) * (distribution != "constant") + 1e4 / 3
    if distribution == "outlier":
        x[..., 0] = 1e6
    arguments = {"x": x.to(kernel_device)} | ({"group_count": 2} if name == "group_norm" else {})
    eager = functional.group_norm(x, 2) if name == "group_norm" else functional.layer_norm(x, (700,))
    (result,), (expected,) = run_layer(name, arguments), compute_reference(name, arguments)
    assert (result.cpu() - expected).abs().max() <= max(
        (eager - expected).abs().max(), 1e-6 * expected.abs().max(), 1e-6
    )


def test_residual_group_norm_normalizes_the_rounded_sum(kernel_device, dtype):
    x, y = torch.randn(2, 1, 9, 11, 6).to(kernel_device, dtype).movedim(-1, 2)
    y_bias = torch.full((6,), 100.0, device=kernel_device)
    total, normalized = layers.residual_group_norm(x, y, 2, y_bias=y_bias)
    assert_rounded_once([total], compute_reference("residual", {"x": x, "y": y, "bias": y_bias, "channel_dim": 1}))
    assert_rounded_once([normalized], compute_reference("group_norm", {"x": total, "group_count": 2}))


def test_float16_intermediates_do_not_overflow(kernel_device):
    x = (6e4 * torch.rand(2, 4, 16)).to(kernel_device, torch.float16)
    for name, arguments in (
        ("group_norm", {"x": x, "group_count": 2, "addend": x[:, :, 0]}),
        ("residual", {"x": x, "y": x, "scale": 0.5}),
        ("modulated_norm", {"x": x}),
        ("gated_activation", {"x": torch.cat([x, -x]), "activation": "gelu_tanh", "gated": False}),
        ("query_key_norm", {"x": x[None]}),
    ):
        assert_rounded_once(run_layer(name, arguments), compute_reference(name, arguments))


def test_clamp_limits_range_and_keeps_nan(kernel_device):
    x = torch.tensor([[6e4, -6e4, 1.0], [torch.nan, 0, 0]], dtype=torch.float16, device=kernel_device)
    expected = (x + x).clamp(-65504, 65504)
    total, normalized = layers.residual_norm(x, x, clamp=True)
    for result in (layers.residual(x, x, clamp=True), total):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert normalized[0].isfinite().all() and normalized[1].isnan().all()
    assert layers.residual(x, x)[0, 0] == torch.inf


def test_nan_stays_in_its_group(kernel_device):
    x = torch.randn(2, 4, 9, device=kernel_device)
    x[1, 3, 5] = torch.nan
    assert torch.equal(layers.group_norm(x, 2).isnan(), functional.group_norm(x, 2).isnan())


def test_group_norm_does_not_depend_on_batch_size(kernel_device):
    x = torch.randn(3, 17, 19, 16, device=kernel_device).movedim(-1, 1)
    assert torch.equal(layers.group_norm(x, 2)[1:2], layers.group_norm(x[1:2], 2))


@pytest.mark.parametrize("label", ["residual, token slice", "gated_activation, geglu", "query_key_norm, per head"])
def test_out_writes_only_its_slice(kernel_device, label):
    name, arguments = build_cases(torch.float32, kernel_device)[label]
    (expected,) = compute_reference(name, arguments)
    buffer = torch.full([size + 2 for size in expected.shape], torch.nan, device=kernel_device)
    out = buffer[(slice(1, -1),) * buffer.ndim]
    assert run_layer(name, arguments | {"out": out})[0] is out
    assert_rounded_once([out], [expected])
    assert buffer.isnan().sum() == buffer.numel() - out.numel()
    assert buffer._version > 0


@pytest.mark.parametrize("offset", [0, 4])
def test_out_may_overlap_input(kernel_device, offset):
    buffer, y = torch.randn(5004, device=kernel_device), torch.randn(5000, device=kernel_device)
    expected = buffer[:5000] + y
    assert torch.equal(layers.residual(buffer[:5000], y, out=buffer[offset : offset + 5000]), expected)


def test_cached_launch_is_not_reused_for_misaligned_input(kernel_device):
    buffer = torch.randn(65, device=kernel_device)
    for x in (buffer[:64], buffer[:64], buffer[1:], buffer[1:]):
        assert torch.equal(layers.residual(x, x), x + x)


def test_check_command_cases_pass(kernel_device):
    assert [message for _, message in compare_layers(kernel_device, torch.bfloat16) if message] == []


@pytest.mark.gpu
@pytest.mark.parametrize("label", FIRST_LABELS)
def test_cuda_graph_replays_kernel(label):
    assert backends._forced_backend is None
    name, arguments = build_cases(torch.bfloat16, "cuda:0")[label]
    run_layer(name, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_layer(name, arguments)
    arguments["x"].normal_()
    graph.replay()
    assert_rounded_once(results, compute_reference(name, arguments))

"""The eager form, the torch ops, the fallbacks and the argument checks."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddpm_fast import backends, layers
from ddpm_fast.bench.layers import LAYER_CASES
from ddpm_fast.cli.verify_layers import compare_layers
from ddpm_fast.layers import dispatch, support
from ddpm_fast.layers.ops.residual import Residual
from tests.layers.cases import (
    FIRST_LABELS,
    LABELS,
    assert_rounded_once,
    build_cases,
    compute_reference,
    map_tensors,
    run_layer,
    to_tuple,
)

OUT_LABELS = [
    label for label in FIRST_LABELS if label.split(",")[0] in ("residual", "gated_activation", "query_key_norm")
]


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("label", LABELS)
def test_eager_form_and_meta_match_reference(label):
    for dtype, tolerance in ((torch.bfloat16, 2e-6), (torch.float64, 1e-13)):
        name, arguments = build_cases(dtype, "cpu")[label]
        results = run_layer(name, arguments)
        assert_rounded_once(results, compute_reference(name, arguments), tolerance)
    meta_arguments = map_tensors(
        lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), arguments
    )
    for result, fake in zip(results, run_layer(name, meta_arguments), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (result.shape, result.stride(), result.dtype)


@pytest.mark.parametrize("label", FIRST_LABELS)
def test_gradients_match_finite_differences(label):
    name, arguments = build_cases(torch.float64, "cpu")[label]
    inputs = {key: x.double().requires_grad_() for key, x in arguments.items() if isinstance(x, torch.Tensor)}
    assert torch.autograd.gradcheck(
        lambda *values: run_layer(name, arguments | dict(zip(inputs, values, strict=True))),
        tuple(inputs.values()),
        fast_mode=True,
    )


def test_cached_layout_does_not_drop_gradient(kernel_device):
    x, weight = torch.randn(2, 8, device=kernel_device), torch.ones(8, device=kernel_device, requires_grad=True)
    with torch.no_grad():
        expected = layers.modulated_norm(x, weight).sum(0)
    torch.testing.assert_close(torch.autograd.grad(layers.modulated_norm(x, weight).sum(), weight)[0], expected)


@pytest.mark.parametrize("label", FIRST_LABELS)
def test_dispatch_mode_sees_one_op(kernel_device, forbid_eager, label):
    name, arguments = build_cases(torch.float32, kernel_device)[label]
    with OpRecorder() as recorder:
        results = run_layer(name, arguments)
    assert [op.namespace for op, _ in recorder.calls] == ["ddpm_fast"]
    assert_rounded_once(results, compute_reference(name, arguments))


@pytest.mark.compiles
@pytest.mark.parametrize(("label", "has_out"), [(x, False) for x in FIRST_LABELS] + [(x, True) for x in OUT_LABELS])
def test_opcheck(any_device, label, has_out):
    name, arguments = build_cases(torch.float32, any_device)[label]
    if has_out:
        arguments["out"] = torch.zeros_like(run_layer(name, arguments)[0])
    with OpRecorder() as recorder:
        run_layer(name, arguments)
    ((op, (x, *others)),) = recorder.calls
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if name == "residual":  # the costly check; one function registers every op
        checks.append("test_aot_dispatch_dynamic")
    results = torch.library.opcheck(op, (x.requires_grad_(not has_out), *others), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.compiles
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_tracers_take_eager_form(kernel_device, tracer):
    cases = [build_cases(torch.float32, kernel_device)[label] for label in FIRST_LABELS]

    class Model(torch.nn.Module):
        def forward(self, inputs):
            return [run_layer(name, arguments | {"x": x}) for (name, arguments), x in zip(cases, inputs, strict=True)]

    inputs = [arguments["x"] for _, arguments in cases]
    if tracer == "compile":
        traced = torch.compile(Model(), backend="eager", fullgraph=True, dynamic=True)
    else:
        traced = torch.export.export(Model(), (inputs,)).module()
    for results, case in zip(traced(inputs), cases, strict=True):
        assert_rounded_once(results, compute_reference(*case))


def test_vmap_takes_eager_form(kernel_device):
    x, gates = torch.randn(2, 3, 8, device=kernel_device)
    torch.testing.assert_close(torch.vmap(lambda gate: layers.residual(x, x, gate=gate))(gates), x + gates[:, None] * x)


def test_unsupported_layouts_take_eager_form(kernel_device):
    x = torch.randn(3, 4, 5, 6, device=kernel_device)[:2, :2, :3, :4]
    negated = torch.randn(2, 4, dtype=torch.complex64, device=kernel_device).conj().imag
    for name, arguments in (
        ("residual", {"x": x, "y": x}),
        ("group_norm", {"x": x, "group_count": 2}),
        ("modulated_norm", {"x": torch.randn(1, 20_000, device=kernel_device)}),
        ("gated_activation", {"x": negated}),
    ):
        expected = compute_reference(name, map_tensors(torch.Tensor.resolve_neg, arguments))
        assert_rounded_once(run_layer(name, arguments), expected)


def test_empty_batch(kernel_device):
    x = torch.empty(0, 4, 2, 8, device=kernel_device)
    results = [layers.group_norm(x, 2), layers.residual(x, x), layers.modulated_norm(x), layers.query_key_norm(x)]
    assert {result.shape for result in [*results, layers.gated_activation(x, gated=False)]} == {x.shape}


def test_known_layout_skips_checks(kernel_device):
    x = torch.randn(2, 8, device=kernel_device)
    layers.residual(x, x)
    with mock.patch.object(dispatch, "check_call", side_effect=AssertionError):
        assert torch.equal(layers.residual(x.clone(), x), 2 * x)


def test_fallback_reasons():
    assert "device type 'cpu'" in layers.get_fallback_reason(torch.empty(1))
    assert "torch.float64" in layers.get_fallback_reason(torch.empty(1, dtype=torch.float64, device="meta"))
    assert layers.get_fallback_reason(torch.empty(1, device="meta")) is None
    with backends.use_backend("torch"):
        assert "'torch' is forced" in layers.get_fallback_reason(torch.empty(1, device="meta"))


def test_failed_self_test_falls_back_or_raises(kernel_device, monkeypatch):
    monkeypatch.setattr(support, "_reasons", {})
    monkeypatch.setattr(dispatch, "_executables", {})
    monkeypatch.setattr(support, "LAYERS", [Residual])
    monkeypatch.setattr(Residual, "evaluate_eager", lambda call, dtype: [call.x])
    x = torch.randn(2, 8, device=kernel_device)
    with pytest.raises(RuntimeError, match="residual failed its self-test: the kernel differs"):
        layers.modulated_norm(x)
    monkeypatch.setattr(support, "_find_static_reason", lambda *key: None)
    with backends.use_backend(None):
        assert "residual failed its self-test" in layers.get_fallback_reason(x)
        torch.testing.assert_close(layers.modulated_norm(x), torch.layer_norm(x, (8,)))
    assert not dispatch._executables


def test_check_command_detects_small_error(monkeypatch):
    residual = layers.residual
    monkeypatch.setattr(layers, "residual", lambda **arguments: residual(**arguments) * 1.0001)
    failures = [name for name, message in compare_layers(torch.device("cpu"), torch.float32) if message]
    assert failures == ["layers.residual"]


@pytest.mark.parametrize("name", LAYER_CASES)
def test_benchmark_baseline_has_same_outputs(name):
    case = LAYER_CASES[name]
    inputs = case.make_inputs(torch.bfloat16, torch.device("meta"))
    fused, eager = ([(x.shape, x.dtype) for x in to_tuple(run(*inputs))] for run in (case.fused, case.eager))
    assert fused == eager


@pytest.mark.slow
def test_import_and_cpu_call_do_not_load_triton():
    code = "import sys, torch; from ddpm_fast import layers; layers.modulated_norm(torch.ones(2, 2)); "
    subprocess.run([sys.executable, "-c", code + "assert 'triton' not in sys.modules"], check=True)


X, HEADS = torch.zeros(2, 4, 6), torch.zeros(2, 4, 3, 6)


@pytest.mark.parametrize(
    ("name", "arguments", "error_type", "message"),
    [
        ("group_norm", {"x": [1.0], "group_count": 1}, TypeError, "x must be a tensor, got list"),
        ("group_norm", {"x": X.long(), "group_count": 1}, TypeError, "x must be float16.*int64"),
        ("group_norm", {"x": X.to_sparse(), "group_count": 1}, TypeError, "x must be a dense tensor"),
        ("group_norm", {"x": X[0, 0], "group_count": 1}, ValueError, "x must have at least 2 dimensions"),
        ("group_norm", {"x": X, "group_count": 3}, ValueError, "group_count must divide the 4 channels of x, got 3"),
        ("group_norm", {"x": X, "group_count": [2]}, TypeError, r"group_count must be an integer, got \[2\]"),
        ("group_norm", {"x": X, "group_count": 2, "weight": X[0, 0]}, ValueError, r"weight must have shape \(4,\)"),
        ("group_norm", {"x": X, "group_count": 2, "addend": X}, ValueError, "addend must be constant over pixels"),
        ("group_norm", {"x": X, "group_count": 2, "activation": "relu"}, ValueError, "activation.*'relu'"),
        ("residual_group_norm", {"x": X, "y": None, "group_count": 2}, TypeError, "y must be a tensor"),
        ("residual_group_norm", {"x": X, "y": X[0], "group_count": 2}, ValueError, "y must have shape"),
        ("residual_group_norm", {"x": X, "y": X, "group_count": 2, "y_bias": X}, ValueError, "y_bias must have shape"),
        ("residual_norm", {"x": X, "y": X, "total_bias": X}, ValueError, r"total_bias must have shape \(6,\)"),
        ("residual", {"x": X[0], "y": X}, ValueError, r"x must have shape \(2, 4, 6\), got \(4, 6\)"),
        ("residual", {"x": X, "y": X, "gate": X[0]}, ValueError, r"gate must be \[C\] or \[B, C\].*\(4, 6\)"),
        ("residual", {"x": X, "y": X, "bias": X.to("meta")}, ValueError, "bias must be on cpu, got meta"),
        ("residual", {"x": X, "y": X, "channel_dim": 3}, ValueError, "channel_dim.*got 3"),
        ("residual", {"x": X, "y": X, "scale": X}, TypeError, "scale must be a number"),
        ("residual", {"x": X, "y": X, "out": X.half()}, TypeError, "out must have dtype torch.float32"),
        ("residual", {"x": X, "y": X, "out": X[:1].expand(X.shape)}, ValueError, "out must not be expanded"),
        ("modulated_norm", {"x": X, "eps": -1.0}, ValueError, "eps must be finite and at least 0, got -1.0"),
        ("modulated_norm", {"x": X, "rms": "yes"}, TypeError, "rms must be a bool, got 'yes'"),
        ("residual_norm", {"x": X, "y": None}, TypeError, "y must be a tensor, got NoneType"),
        ("gated_activation", {"x": X[..., :5]}, ValueError, r"must be even when gated=True.*\(2, 4, 5\)"),
        ("query_key_norm", {"x": X}, ValueError, r"x must be \[batch, tokens, heads, head_dim\]"),
        ("query_key_norm", {"x": HEADS, "cos": X[0]}, ValueError, "cos has no effect without sin"),
        ("query_key_norm", {"x": HEADS, "cos": X, "sin": X}, ValueError, r"cos must be \[4, n\].*\(2, 4, 6\)"),
        ("query_key_norm", {"x": HEADS, "cos": X[0], "sin": X[0, :, :3]}, ValueError, "sin must have shape"),
    ],
)
def test_invalid_argument_is_named(name, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        run_layer(name, arguments)

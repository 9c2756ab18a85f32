"""GELU in the epilogue of a matrix product."""

from pkgutil import resolve_name

import pytest
import torch

from ddpm_fast.integrations.layers import epilogue, patch_layers
from tests.layers.test_dispatch import OpRecorder

pytest.importorskip("diffusers")
GELU = resolve_name("diffusers.models.activations:GELU")


@pytest.mark.parametrize(
    ("approximate", "dtype", "has_hook", "expected"),
    [
        ("tanh", torch.float16, False, ["_addmm_activation"]),
        ("tanh", torch.float16, True, ["addmm", "gated_activation"]),
        ("tanh", torch.float32, False, ["addmm", "gated_activation"]),
        ("none", torch.float16, False, ["addmm", "gated_activation"]),
    ],
)
@torch.no_grad()
def test_epilogue_runs_only_for_an_unmodified_half_precision_layer(approximate, dtype, has_hook, expected):
    module = GELU(8, 16, approximate).to("meta", dtype).eval()
    x = torch.empty(2, 3, 8, dtype=dtype, device="meta")
    patch_layers(module)
    if has_hook:
        module.proj.register_forward_hook(lambda *args: None)
    with OpRecorder() as recorder:
        assert module(x).shape == (2, 3, 16)
    names = [op.overloadpacket.__name__ for op, _ in recorder.calls if not op.is_view]
    assert [name for name in names if name != "_unsafe_view"] == expected  # a view too, which torch 2.16's linear uses


def test_self_test_detects_another_activation(monkeypatch):
    assert epilogue.run_self_test(torch.device("cpu"), torch.bfloat16)
    monkeypatch.setattr(epilogue, "addmm_activation", lambda *args, use_gelu: torch.addmm(*args).relu())
    assert not epilogue.run_self_test(torch.device("cpu"), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_epilogue_is_as_accurate_as_eager_torch(dtype):
    module, x = GELU(256, 1024, "tanh").to("cuda", dtype), 3 * torch.randn(2, 100, 256, dtype=dtype, device="cuda")
    assert epilogue.supports_gelu_epilogue(x)
    results = epilogue.apply_linear_gelu(x, module.proj.weight, module.proj.bias), module(x)
    fused_error, eager_error = ((result - module.double()(x.double())).norm() for result in results)
    assert fused_error <= eager_error

"""Each model family gives the library's result with all of its layers fused."""

import copy
from pkgutil import resolve_name

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.layers import patch_layers, report_layers
from ddpm_fast.integrations.layers.registry import FUSIONS
from ddpm_fast.integrations.layers.validation import Validation
from tests.integrations.layers.models import BUILDERS, assert_same_outputs, cast_arguments, make_model, run_model


def assert_all_fused(model):
    calls = report_layers(model)
    assert calls.fused > 0
    assert calls.fell_back == {}


@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=lambda fusion: fusion.class_name.partition(":")[2])
def test_fusion_passes_its_self_test(fusion):
    assert Validation(fusion, resolve_name(fusion.class_name)).fallback_reason is None


# The interpreter is slow, and SDXL and ControlNet have the same blocks as SD 1.5.
KERNEL_MODELS = [name for name in BUILDERS if torch.cuda.is_available() or name not in ("sdxl", "controlnet")]


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL_MODELS)
def test_kernels_match_the_library(name, kernel_device):
    model, arguments = make_model(name, kernel_device)
    expected = run_model(model, arguments)
    with df.use_backend(None):  # the self-tests would be slow in Triton's interpreter
        patch_layers(model)
    assert_same_outputs(run_model(model, arguments), expected)
    assert_all_fused(model)


def resample_argument(name, value, repeat_count):
    """The argument for `repeat_count` times the batch size, with independent values wherever they can vary."""
    if name.endswith("_ids"):  # Flux's positions have no batch dimension
        return value
    if name == "img_shapes":
        return value * repeat_count
    value = torch.cat([torch.atleast_1d(value)] * repeat_count)
    if value.dtype == torch.int64:
        return torch.randint_like(value, 256 if name == "timestep" else 4)
    return torch.randn_like(value) if value.ndim > 1 and value.is_floating_point() else value


@pytest.mark.parametrize("name", ["sdxl", "controlnet"])
def test_blocks_match_the_library(name, block_device):
    model, arguments = make_model(name, block_device)
    expected = run_model(model, arguments)
    patch_layers(model)
    assert_same_outputs(run_model(model, arguments), expected)
    assert_all_fused(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("name", BUILDERS)
def test_half_precision_is_as_accurate_as_the_library(name, dtype, block_device):
    model, arguments = make_model(name, block_device)
    arguments = cast_arguments({key: resample_argument(key, value, 128) for key, value in arguments.items()}, dtype)
    reference = run_model(copy.deepcopy(model.to(dtype)).double(), cast_arguments(arguments, torch.float64))

    def compute_error():
        outputs = run_model(model, arguments)
        assert {x.dtype for x in outputs} == {dtype}
        return sum((x - y).square().sum() for x, y in zip(outputs, reference, strict=True)).sqrt()

    library_error = compute_error()
    patch_layers(model)
    assert compute_error() <= library_error
    assert_all_fused(model)


@pytest.mark.parametrize("name", ["sd15", "sd3", "flux", "wan"])
def test_fused_projections(name, block_device):
    model, arguments = make_model(name, block_device)
    patch_layers(model)
    expected = run_model(model, arguments)
    model.fuse_qkv_projections()
    assert_same_outputs(run_model(model, arguments), expected)

import pytest
import torch

from ddpm_fast import layers
from tests.layers.devices import DEVICES, activate_kernels


@pytest.fixture(params=DEVICES)
def model_device(request, monkeypatch):
    """A GPU if there is one, with float32 convolutions in full precision. Otherwise the CPU."""
    device = torch.device(request.param)
    if device.type == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return device


@pytest.fixture
def block_device(model_device, monkeypatch):
    """On a CPU the fused blocks call the kernels' eager forms, which are faster than the interpreter."""
    if model_device.type == "cpu":
        monkeypatch.setattr(layers, "get_fallback_reason", lambda x: None)
    return model_device


@pytest.fixture
def kernel_device(model_device, monkeypatch):
    """On a CPU the kernels run in Triton's interpreter."""
    yield from activate_kernels(model_device, monkeypatch)

import pytest
import torch

from ddpm_fast.layers.call import LayerCall
from tests.layers.devices import DEVICES, activate_kernels


@pytest.fixture(params=DEVICES)
def kernel_device(request, monkeypatch):
    """The GPU, or else the CPU with Triton's interpreter."""
    yield from activate_kernels(torch.device(request.param), monkeypatch)


@pytest.fixture
def forbid_eager(monkeypatch):
    """Fail the test if a call falls back to the eager form."""
    monkeypatch.setattr(LayerCall, "run_eager", lambda call, spec: pytest.fail(f"{call.name} ran its eager form"))

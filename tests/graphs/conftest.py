import pytest
import torch

from tests.graphs.fake_cuda import gpu  # noqa: F401


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield

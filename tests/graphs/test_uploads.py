"""Constants that a model moves to the GPU. The fake has one device, so the meta device substitutes for the GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddpm_fast.graphs import cuda
from ddpm_fast.graphs.capture import CapturedGraph
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.uploads import ConstantUploadMode
from tests.graphs.support import Model, assert_same_calls, count_replays, make_pair

META = torch.device("meta")


class FunctionComputation(Computation):
    device = META

    def __init__(self, function):
        self.function, self.x = function, torch.ones(4, device=META)

    def compute(self):
        return self.function(self.x)


class Capture(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and result.is_meta and any(torch.is_tensor(x) and x.is_cpu for x in args):
            pytest.fail(f"{op} read a CPU tensor during the capture")
        return result


@pytest.fixture
def capture(monkeypatch):
    def capture(function, device):
        with Capture():
            return None, function()

    monkeypatch.setattr(cuda, "capture", capture)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("move", "dtype"),
    [
        (lambda c, x: c.to(device=x.device), torch.float64),
        (lambda c, x: c.to(torch.float32).to(x.device, torch.float16), torch.float16),
        (lambda c, x: c.type_as(x), torch.float32),
    ],
)
def test_a_constant_is_moved_before_the_capture(capture, move, dtype, mode):
    with mode():
        result = CapturedGraph(
            FunctionComputation(lambda x: move(torch.arange(4.0).double().exp(), x).mul_(x))
        ).outputs.tree
    assert result.is_meta and result.dtype == dtype


def test_a_move_that_would_invalidate_the_capture_falls_back(capture):
    with pytest.raises(GraphFallback, match="other than with to"):
        CapturedGraph(FunctionComputation(lambda x: x * torch.as_tensor(torch.ones(4), device=x.device)))


def test_constants_are_keyed_by_value_and_the_model_may_mutate_them():
    """With the CPU as the device, since a meta tensor has no values."""
    with ConstantUploadMode(torch.device("cpu")) as uploads:
        moved = [torch.full((2,), value).to("cpu", torch.float64).add_(1) for value in (1.0, 2.0, 1.0)]
    assert [item.tolist() for item in moved] == [[2, 2], [3, 3], [2, 2]] and uploads.upload_count == 3


@pytest.mark.gpu
def test_frequencies_created_on_the_cpu_are_replayed_and_track_their_settings():
    class EmbeddingModel(Model):
        def forward(self, x):
            return self.linear(x) * torch.exp(-self.gain * torch.arange(4)).to(device=x.device)

    gpu = SimpleNamespace(device=torch.device("cuda:0"))
    eager, model = make_pair(EmbeddingModel(), gpu)
    for gain in (1.0, 0.5):
        model.gain = eager.gain = gain
        assert_same_calls(eager, model, gpu)
    assert count_replays(model) == 5

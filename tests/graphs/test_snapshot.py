"""`StateSnapshot`, and the native change detection below it."""

import pytest
import torch
from torch import nn

from ddpm_fast._native import ChangeDetector, Trigger
from ddpm_fast.graphs.snapshot import StateSnapshot

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def set_data(make_data):
    return lambda x: setattr(x, "data", make_data(x.data))


def add_differentiable(x):
    with torch.enable_grad():
        x.add_(torch.ones_like(x, requires_grad=True))


METADATA_CHANGES = {
    "storage": set_data(torch.clone),
    "offset": set_data(lambda x: x.as_strided(x.shape, x.stride(), x.storage_offset() + 1)),
    "shape": set_data(lambda x: x[:2]),
    "strides": lambda x: x.transpose_(0, 1),
    "dimension count": lambda x: x.unsqueeze_(-1),
    "dtype": set_data(lambda x: x.view(torch.int32)),
    "address": lambda x: x.untyped_storage().resize_(1 << 20),
    "freed storage": lambda x: x.untyped_storage().resize_(0),
    "requires_grad": lambda x: x.requires_grad_(),
    "grad_fn": add_differentiable,
    "implementation": lambda x: torch.utils.swap_tensors(x, torch.ones_like(x)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ndim", [2, 5, 6])  # torch stores up to 5 sizes inline
@pytest.mark.parametrize("has_autograd_meta", [False, True])
@pytest.mark.parametrize("change", METADATA_CHANGES.values(), ids=METADATA_CHANGES)
def test_every_change_to_a_tensors_metadata_is_detected(device, ndim, has_autograd_meta, change):
    x = torch.zeros(0, device=device).set_(
        torch.zeros(20, device=device).untyped_storage(), 1, (3, 3, 1, 1, 1, 1)[:ndim]
    )
    if has_autograd_meta:
        x.requires_grad_().requires_grad_(False)
    snapshot = StateSnapshot([("x", x)], x.device)
    x.add_(1)
    assert snapshot.find_change() is None
    change(x)
    assert snapshot.find_change() == snapshot.find_change() == "x"


def test_a_view_tracks_the_requires_grad_of_its_base():
    base = torch.zeros(4)
    with torch.enable_grad():
        view = base[1:]
    snapshot = StateSnapshot([("view", view)], base.device)
    base.requires_grad_()
    assert view.requires_grad and snapshot.find_change() == "view"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_unchanged_weight_is_not_compared_in_python(device, mode):
    """This fails if the structs of tensor_metadata.h don't match the installed torch."""
    with mode():
        weights = [*nn.Conv3d(2, 2, 2).to(device, torch.float16).parameters(), torch.arange(3, device=device)]
        detector = ChangeDetector()
        for index, weight in enumerate(weights):
            detector.watch(index, weight, Trigger.TENSOR)
    weights[1].data = weights[1].data.clone()
    for expected in ({1}, set()):
        detector.collect_modified(modified := set())
        assert modified == expected


def test_a_write_from_specialized_bytecode_is_detected():
    """After warm-up, CPython stores attributes without calling the dict's methods."""

    class Settings:
        pass

    def set_gain(settings, gain):
        settings.gain = gain

    for _ in range(100):
        set_gain(settings := Settings(), 0)
    for gain in range(1, 100):
        snapshot = StateSnapshot([("Settings", settings)], torch.device("cpu"))
        assert snapshot.find_change() is None
        set_gain(settings, gain)
        assert snapshot.find_change() == snapshot.find_change() == "Settings.gain"

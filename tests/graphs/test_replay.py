"""A replay gives the eager result, whatever changes between calls."""

import contextvars
import itertools
import os
import sys
from collections import OrderedDict, deque, namedtuple
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ddpm_fast as df
from ddpm_fast.graphs.cache import get_cache
from ddpm_fast.graphs.computation import Computation
from tests.graphs.support import (
    CALLS,
    Model,
    assert_equal,
    assert_same_calls,
    count_replays,
    make_inputs,
    make_pair,
    patch_with_graph,
)
from tests.support import LINEAR

GLOBAL_GAIN = 1.0
VARIABLE = contextvars.ContextVar("gain", default=1.0)
Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_fourth_call_is_a_replay_and_the_caller_owns_each_result(gpu, mode):
    eager, model = make_pair(Model(), gpu)
    with mode():
        results = [model(make_inputs(gpu, seed=seed)) for seed in range(7)]
        assert_equal(results, [eager(make_inputs(gpu, seed=seed)) for seed in range(7)])
    assert gpu.captures == 1 and count_replays(model) == 4
    assert repr(df.report(model)).startswith("forward: 4 replayed, 3 fell back\n    3 x new shapes")


def test_a_replay_runs_none_of_the_models_python(gpu, capsys):
    class PrintingModel(Model):
        def forward(self, x):
            print("called")
            return super().forward(x)

    patch_with_graph(Model(), gpu)  # so that the call through super() meets a wrapper too
    model = patch_with_graph(PrintingModel(), gpu)
    for _ in range(10):
        model(make_inputs(gpu))
    assert capsys.readouterr().out.count("called") == 5  # three eager calls, the dry run and the capture
    assert count_replays(model) == 7


class Nested(Model):
    def forward(self, x, extra):
        return {"pair": Pair(super().forward(x) * extra["scale"] + extra["shifts"][0], x), "note": ("text", None)}


def test_nested_arguments_and_results(gpu):
    eager, model = make_pair(Nested(), gpu)
    for seed, scale in enumerate([2.0] * CALLS + [0.0] * CALLS + [-0.0, 2.0]):
        x, extra = make_inputs(gpu, seed=seed), {"scale": scale, "shifts": [make_inputs(gpu, seed=99 - seed)]}
        actual, expected = model(x, extra=extra), eager(x, extra=extra)
        assert_equal(actual["pair"], expected["pair"])
        assert type(actual["pair"]) is Pair and actual["note"] == ("text", None)
    assert gpu.captures == 2 and count_replays(model) == 7


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "expanded": lambda x: x[:1].expand(3, 4),
    "sliced": lambda x: x.repeat(1, 2)[:, ::2],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_model_sees_the_arguments_strides(gpu, layout):
    class Strides(nn.Module):
        def forward(self, x):
            return x * (10 * x.stride(0) + x.stride(1))

    eager, model = make_pair(Strides(), gpu)
    assert_same_calls(eager, model, gpu)
    assert_same_calls(lambda x: eager(layout(x)), lambda x: model(layout(x)), gpu)
    assert count_replays(model) == 6


def test_a_tensor_passed_twice_keeps_its_identity(gpu):
    class Identical(nn.Module):
        def forward(self, a, b):
            return a * 2 if a is b else a - b

    eager, model = make_pair(Identical(), gpu)
    assert_same_calls(lambda x: eager(x, x), lambda x: model(x, x), gpu)
    assert_same_calls(lambda x: eager(x, x + 1), lambda x: model(x, x + 1), gpu)
    assert count_replays(model) == 6


def test_weights_updated_in_place_need_no_recapture(gpu):
    eager, model = make_pair(Model(), gpu)
    for _ in range(3):
        assert_same_calls(eager, model, gpu)
        eager.linear.reset_parameters()
        model.load_state_dict(eager.state_dict())
    assert gpu.captures == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_freezing_the_weights_is_detected(gpu, mode):
    """On a transposed batch, as in attention, torch then multiplies with another kernel."""
    eager, model = make_pair(nn.Linear(8, 8), gpu)
    for trainable in (True, False):
        eager.requires_grad_(trainable), model.requires_grad_(trainable)
        with mode():
            for x in torch.randn(CALLS, 2, 8, 16, device=gpu.device).mT:
                assert_equal(model(x), eager(x))
    assert gpu.captures == 2 and count_replays(model) == 5


class Wrapped(nn.Parameter):
    pass


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class ConfigurableModel(Model):
    """A gain from each location where a model may keep one."""

    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.cfg = SimpleNamespace(guidance=SimpleNamespace(scale=1.0))
        self.array, self.gains, self.slotted, self.flags = np.ones(2), {"a": [1.0]}, Slotted(), set()
        self.scalar, self.bound = torch.tensor(1.0), partial(dict, gain=1.0)
        self.subclassed = Wrapped(torch.ones(4))
        self.ordered, self.queue = OrderedDict(a=1.0, b=0.5), deque([1.0, 0.5])

    def forward(self, x):
        gain = self.cfg.guidance.scale * float(self.array[1]) * self.gains.get("a", [0.5])[0] * self.slotted.gain
        gain *= GLOBAL_GAIN * VARIABLE.get() * self.class_gain * self.bound()["gain"] * (1 + len(self.flags))
        gain *= next(iter(self.ordered.values())) * self.queue[0]
        return super().forward(x) * gain * self.scalar * self.subclassed


class Negated(ConfigurableModel):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "attribute": lambda m: setattr(m, "gain", 0.5),
    "nested setting": lambda m: setattr(m.cfg.guidance, "scale", 0.5),
    "array": lambda m: m.array.fill(0.5),
    "list in a dict": lambda m: m.gains["a"].__setitem__(0, 0.5),
    "renamed key": lambda m: m.gains.update(b=m.gains.pop("a")),
    "reordered keys": lambda m: m.ordered.move_to_end("a"),
    "rotated deque": lambda m: m.queue.rotate(),
    "slot": lambda m: setattr(m.slotted, "gain", 0.5),
    "set": lambda m: m.flags.add("on"),
    "partial": lambda m: m.bound.keywords.update(gain=0.5),
    "CPU scalar": lambda m: m.scalar.fill_(0.5),
    "assigned weight": lambda m: setattr(m.linear, "bias", nn.Parameter(m.linear.bias + 1)),
    "swapped data": lambda m: setattr(m.linear.bias, "data", m.linear.bias.data + 1),
    "transposed data": lambda m: setattr(m.linear.weight, "data", m.linear.weight.data.t()),
    "moved subclass": lambda m: setattr(m.subclassed, "data", m.subclassed.data + 1),
    "submodule": lambda m: setattr(m, "linear", nn.Identity()),
    "class": lambda m: setattr(m, "__class__", Negated),
    "hook": lambda m: m.linear.register_forward_hook(lambda module, inputs, output: -output),
    "forward": lambda m: setattr(m.linear, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_is_detected(gpu, change):
    torch.manual_seed(1)
    eager = ConfigurableModel().to(gpu.device)
    torch.manual_seed(1)
    model = patch_with_graph(ConfigurableModel(), gpu)
    before = assert_same_calls(eager, model, gpu)
    change(eager), change(model)
    assert not torch.equal(assert_same_calls(eager, model, gpu), before)
    assert gpu.captures == 2 and count_replays(model) > 3


@pytest.mark.parametrize("location", ["global", "class", "context", "closure", "global hook", "library method"])
def test_a_change_outside_the_model_is_detected(gpu, location, monkeypatch, request):
    gain = 1.0
    eager, model = make_pair(ConfigurableModel(), gpu)
    for item in eager, model:
        item.linear.register_forward_hook(lambda module, inputs, output: output * gain)
    before = assert_same_calls(eager, model, gpu)
    if location == "global":
        monkeypatch.setitem(globals(), "GLOBAL_GAIN", 0.5)
    elif location == "class":
        monkeypatch.setattr(ConfigurableModel, "class_gain", 0.5)
    elif location == "context":
        request.addfinalizer(partial(VARIABLE.reset, VARIABLE.set(0.5)))
    elif location == "closure":
        gain = 0.5
    elif location == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda m, x, output: output / 2).remove)
    else:
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert not torch.equal(assert_same_calls(eager, model, gpu), before)
    assert gpu.captures == 2 and count_replays(model) > 3


LIBRARY_SOURCE = """
import os
SCALE, OPTIONS = 1.0, {"scale": 1.0}

def get_scale():
    return SCALE * OPTIONS["scale"] * float(os.getenv("DDPM_FAST_TEST_SCALE", "1"))
"""
EXTERNAL_CHANGES = {
    "global": lambda library, monkeypatch: monkeypatch.setattr(library, "SCALE", 0.5),
    "item of a global": lambda library, monkeypatch: monkeypatch.setitem(library.OPTIONS, "scale", 0.5),
    "environment variable": lambda library, monkeypatch: monkeypatch.setenv("DDPM_FAST_TEST_SCALE", "0.5"),
}


@pytest.mark.parametrize("change", EXTERNAL_CHANGES.values(), ids=EXTERNAL_CHANGES)
def test_a_change_to_what_an_installed_library_reads_is_detected(gpu, change, monkeypatch):
    library = ModuleType("installed_library")
    library.__file__ = os.path.join("site-packages", "installed_library.py")
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec(LIBRARY_SOURCE, vars(library))

    class Scaled(Model):
        def forward(self, x):
            return super().forward(x) * library.get_scale()

    eager, model = make_pair(Scaled(), gpu)
    before = assert_same_calls(eager, model, gpu)
    monkeypatch.setenv("DDPM_FAST_TEST_UNREAD", "1")
    assert_same_calls(eager, model, gpu)
    assert gpu.captures == 1
    change(library, monkeypatch)
    assert not torch.equal(assert_same_calls(eager, model, gpu), before)
    assert gpu.captures == 2


class Attention(nn.Module):
    def forward(self, x, t=None):
        heads = x.repeat(1, 16).to(torch.bfloat16)[None, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0, :, :4].float()


ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def test_each_attention_priority_order_has_its_own_graph(gpu):
    eager, model = make_pair(Attention(), gpu)
    for order in (ATTENTION_BACKENDS, ATTENTION_BACKENDS[::-1], ATTENTION_BACKENDS):
        with sdpa_kernel(order, set_priority=True):
            assert_same_calls(eager, model, gpu)
    assert gpu.captures == 2 and count_replays(model) == 12


def test_sample_stops_replaying_when_a_callback_changes_the_attention_backend(gpu):
    def generate(model, graph):
        with ExitStack() as stack:

            def switch_backend(*_):
                if next(step_indices) == 4:
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))

            step_indices = itertools.count()
            schedule = LINEAR.respace(8)
            return df.sample(
                model, schedule, noise=make_inputs(gpu), sampler="ddim", callback=switch_backend, graph=graph
            )

    model = Attention()
    assert_equal(generate(model, graph=True), generate(model, graph=False))
    assert df.report(model)["sample"].replayed == 2


def test_a_list_in_an_argument_object_is_detected(gpu):
    class Conditioned(Model):
        def forward(self, x, cond):
            return super().forward(x) * cond.gains[0] + cond.shift

    eager, model = make_pair(Conditioned(), gpu)
    cond = SimpleNamespace(gains=[1.0], shift=make_inputs(gpu))
    for change in (lambda: cond.shift.add_(1), lambda: cond.gains.insert(0, 2.0), lambda: None):
        assert_same_calls(eager, model, gpu, cond)
        change()
    assert gpu.captures == 2


def test_a_global_that_is_only_named_like_an_attribute_is_not_tracked(gpu, monkeypatch):
    class Sized(Model):
        def forward(self, x, shape):
            return self.linear(x).view(shape)

    eager, model = make_pair(Sized(), gpu)
    for step in range(CALLS):
        monkeypatch.setitem(globals(), "linear", step)
        assert_same_calls(eager, model, gpu, torch.Size([4, 3]), calls=1)
    assert count_replays(model) == 3


def test_an_equal_value_is_no_change(gpu):
    eager, model = make_pair(Model(), gpu)
    for _ in range(2):
        assert_same_calls(eager, model, gpu)
        model.gain = float("1.0")
    assert gpu.captures == 1


def test_dtype_device_and_batch(gpu):
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu)
    assert_same_calls(eager, model, gpu, batch=5)
    assert_same_calls(eager.double(), model.double(), gpu, dtype=torch.float64)
    assert model.to("meta")(make_inputs(gpu).to("meta", torch.float64)).is_meta
    model.load_state_dict(eager.float().state_dict(), assign=True)
    assert_same_calls(eager, model, gpu)
    assert gpu.captures == 4


def test_an_autocast_made_earlier_sees_updated_weights(gpu):
    """As accelerate's mixed precision does it. Within an outer autocast, its cache outlives the call."""
    eager, model = Model().to(gpu.device), Model()
    model.load_state_dict(eager.state_dict())
    for item in eager, model:
        item.forward = torch.autocast(gpu.device.type, torch.bfloat16)(item.forward)
    patch_with_graph(model, gpu)
    for _ in range(2):
        with torch.autocast(gpu.device.type, torch.bfloat16):
            assert assert_same_calls(eager, model, gpu).dtype == torch.bfloat16
        eager.linear.reset_parameters()
        model.load_state_dict(eager.state_dict())
    assert gpu.captures == 1 and count_replays(model) == 9


def test_each_forced_backend_has_its_own_graph(gpu):
    """The fused layers and ops select their kernels by it."""
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu)
    with df.use_backend("torch"):
        assert_same_calls(eager, model, gpu)
    assert gpu.captures == 2


def test_autocast_has_its_own_graph(gpu):
    eager, model = make_pair(Model(), gpu)
    for enabled in (False, True, False):
        with torch.autocast(gpu.device.type, torch.bfloat16, enabled=enabled):
            assert_same_calls(eager, model, gpu)
    assert gpu.captures == 2


def test_an_untracked_tensor_is_retained_by_the_graph(gpu):
    class Hidden(Model):
        def forward(self, x):
            return x + torch.hidden_shift

    torch.hidden_shift = make_inputs(gpu)
    model = patch_with_graph(Hidden(), gpu)
    results = [model(make_inputs(gpu)) for _ in range(4)]
    del torch.hidden_shift
    assert_equal(model(make_inputs(gpu)), results[0])


class Chain(Computation):
    """Fused steps in place, whose timestep advances on the device."""

    def __init__(self, model, x):
        self.model, self.x, self.t = model, x.clone(), torch.full((len(x),), 900, device=x.device)
        self.noise = x.flip(0)
        self.device, self.reads, self.writes = x.device, (model,), (self.x, self.t)

    def compute(self):
        df.p_step(LINEAR, self.model(self.x), self.x, self.t, noise=self.noise, out=self.x)
        self.t.sub_(1)


def test_an_in_place_computation_with_fused_kernels_is_replayed(gpu):
    model = Model().to(gpu.device)
    eager = Chain(model, make_inputs(gpu))
    with get_cache(model).acquire_graph("chain", gpu.device, lambda: Chain(model, make_inputs(gpu))) as graph:
        for _ in range(7):
            eager.compute()
            graph.run()
            assert_equal(graph.computation.writes, eager.writes)
    assert df.report(model)["sample"].replayed == 4
    assert not gpu.is_fake or any(op.namespace == "ddpm_fast" for op in gpu.ops)


@pytest.mark.gpu
def test_a_timestep_on_the_cpu_is_moved_for_the_graph():
    class Timed(Model):
        def forward(self, x, t):
            return super().forward(x) * t[None].to(x.device)

    gpu = SimpleNamespace(device=torch.device("cuda:0"))
    eager, model = make_pair(Timed(), gpu)
    for t in torch.arange(CALLS):
        assert_equal(model(make_inputs(gpu), t), eager(make_inputs(gpu), t))
    assert count_replays(model) == 3

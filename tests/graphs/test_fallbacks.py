"""What can't be captured runs eagerly, with the eager result and side effects, and the report says why."""

import gc
import importlib
import itertools
import logging
import os
import random
import re
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import ddpm_fast as df
from ddpm_fast._torch import is_capturing
from ddpm_fast.graphs import cuda, snapshot, verification
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.dry_run import execute_dry_run
from tests.graphs.support import (
    CALLS,
    Model,
    assert_equal,
    assert_same_calls,
    count_replays,
    get_fallback_reasons,
    make_inputs,
    make_pair,
    patch_with_graph,
)

HANDLED_TIMES = []


class ActionModel(Model):
    def __init__(self, action):
        super().__init__()
        self.action, self.state = action, Counter()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("sparse", torch.eye(3).to_sparse())

    def forward(self, x):
        self.gain *= 2  # undone only if the pass isn't interrupted, as with diffusers' LoRA scale
        result = self.action(self, super().forward(x), x)
        self.gain /= 2
        return result


class Counter:
    def __init__(self):
        self.steps, self.ticks, self.random = 0, itertools.count(1), random.Random(0)

    def __deepcopy__(self, memo):
        return Counter()  # itertools.count can't be copied from Python 3.14 on

    def next(self):
        self.steps += 1
        return self.steps


def suppress_sync_error(model, y, x):
    try:
        return y * y.sum().item()
    except Exception:
        return y


def synchronize_device(model, y, x):
    torch.cuda.synchronize()
    return y


ACTIONS = {
    "branch": (lambda m, y, x: y if x.sum() > 0 else -y, "synchronizes with the GPU"),
    "mask": (lambda m, y, x: y[x > 0].sum(), "synchronizes with the GPU, in index"),
    "swallowed": (suppress_sync_error, "synchronizes with the GPU"),
    "tolist": (lambda m, y, x: y * x.tolist()[0][0], "capture failed|copies to cpu"),
    "synchronize": (synchronize_device, "capture failed"),
    "new tensor": (lambda m, y, x: y * torch.tensor([2.0], device=x.device), "creates a GPU tensor from Python data"),
    "draw": (lambda m, y, x: y + torch.rand_like(y), "draws random numbers"),
    "dropout": (lambda m, y, x: nn.functional.dropout(y, 0.5), "draws random numbers"),
    "random": (lambda m, y, x: y * random.random(), "<random generator> changes"),
    "numpy": (lambda m, y, x: y * np.random.rand(), "<numpy.random generator> changes"),
    "own random": (lambda m, y, x: y * m.state.random.random(), r"ActionModel\.state\.random changes"),
    "clock": (lambda m, y, x: y * (time.time() > 0), "reads the clock"),
    "file": (lambda m, y, x: y * len(Path(__file__).read_bytes()), "opens a file"),
    "counter": (lambda m, y, x: y * m.state.next(), r"ActionModel\.state\.steps changes during the call"),
    "iterator": (lambda m, y, x: y * next(m.state.ticks), r"ActionModel\.state\.ticks changes"),
    "buffer": (lambda m, y, x: y + m.total.add_(1), "writes to an argument, a buffer or a weight, in add_"),
    "view of a buffer": (lambda m, y, x: y + m.total.data[:1].add_(1), "writes to an argument, a buffer"),
    "statistics": (lambda m, y, x: nn.functional.batch_norm(y, m.total, m.norm.running_var, training=True), "writes"),
    "argument": (lambda m, y, x: y + x.mul_(2), "writes to an argument"),
    "sparse": (lambda m, y, x: torch.sparse.mm(m.sparse, y), "sparse tensor"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("action", "reason"), ACTIONS.values(), ids=ACTIONS)
def test_uncapturable_model_runs_eagerly(gpu, action, reason, mode):
    outcomes = []
    for prepare in (lambda model: model.to(gpu.device).eval(), lambda model: patch_with_graph(model, gpu)):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        model, inputs = prepare(ActionModel(action)), [make_inputs(gpu, seed=seed) for seed in range(CALLS)]
        with mode():
            results = [model(x) for x in inputs]
        draws = torch.rand(2, device=gpu.device), random.random(), np.random.rand()
        outcomes.append((results, inputs, model.state_dict(), model.state.steps, model.gain, draws))
    assert_equal(*outcomes)
    assert not count_replays(model) and gpu.captures <= 1
    assert re.search(reason, get_fallback_reasons(model))


def test_ops_without_side_effects_are_replayed(gpu):
    def run_action(model, y, x):
        y = nn.functional.scaled_dot_product_attention(*[model.norm(y)[None, None]] * 3)[0, 0]
        return nn.functional.dropout(y, 0.5, training=False).relu_()[x.argmax(0)]

    for mode in torch.no_grad, torch.inference_mode:
        eager, model = make_pair(ActionModel(run_action), gpu)  # with a sparse buffer that it doesn't use
        with mode():
            assert_same_calls(eager, model, gpu)
        assert count_replays(model) == 3


def test_a_model_that_mutates_an_argument_runs_eagerly(gpu):
    class CachingModel(Model):
        def forward(self, x, cache):
            cache["last"] = cache["last"] + x
            return super().forward(x)

    model, cache = patch_with_graph(CachingModel(), gpu), {"last": make_inputs(gpu) * 0}
    for _ in range(CALLS):
        model(torch.ones_like(make_inputs(gpu)), cache)
    assert (cache["last"] == CALLS).all() and "arguments[0][1].last changes during the call" in get_fallback_reasons(
        model
    )


def test_a_result_that_cannot_be_cloned_runs_eagerly(gpu):
    model = patch_with_graph(ActionModel(lambda m, y, x: slice(y)), gpu)
    assert len({id(item) for item in [model(make_inputs(gpu)) for _ in range(CALLS)]}) == CALLS
    assert "returns a slice" in get_fallback_reasons(model)


def test_training_mode_and_gradients_run_eagerly(gpu):
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu)
    assert_same_calls(eager, model.train(), gpu)
    with torch.enable_grad():
        for item in eager, model.eval():
            item(make_inputs(gpu)).sum().backward()
    assert_equal(model.linear.weight.grad, eager.linear.weight.grad)
    assert (
        count_replays(model) == 3
        and "call eval()" in get_fallback_reasons(model)
        and "gradients are enabled" in get_fallback_reasons(model)
    )


def test_an_active_profiler_is_kept_and_postpones_the_capture(gpu):
    def profile(frame, event, argument):
        pass

    eager, model = make_pair(Model(), gpu)
    sys.setprofile(profile)
    try:
        assert_same_calls(eager, model, gpu, calls=2)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert not gpu.captures and "profiler is active" in get_fallback_reasons(model)
    assert_same_calls(eager, model, gpu)
    assert count_replays(model)


@pytest.mark.slow
def test_a_function_that_a_library_compiled_runs_under_the_profile_function(gpu, monkeypatch):
    monkeypatch.setattr(torch, "compiled_sine", torch.compile(lambda x: x.sin(), backend="eager"), raising=False)
    eager, model = make_pair(ActionModel(lambda m, y, x: torch.compiled_sine(y)), gpu)
    assert_same_calls(eager, model, gpu)
    assert count_replays(model), get_fallback_reasons(model)


def test_a_model_on_the_cpu_runs_eagerly():
    model = df.patch(Model().eval(), graph=True)
    for _ in range(CALLS):
        assert_equal(model(torch.ones(4)), model.linear(torch.ones(4)).tanh())
    assert df.report(model)["forward"].fell_back == {"the data is on cpu, not on a CUDA device": CALLS}


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after", "in place", "submodule"])
def test_a_compiled_model_is_not_captured(gpu, when):
    eager, model = make_pair(Model(), gpu)
    if when == "before":
        model = patch_with_graph(torch.compile(df.unpatch(model), backend="eager"), gpu)
    elif when == "after":
        model = torch.compile(model, backend="eager", fullgraph=True)
    else:
        (model if when == "in place" else model.linear).compile(backend="eager")
    assert_same_calls(eager, model, gpu)
    assert not gpu.captures and "already compiled" in get_fallback_reasons(model)


def test_untracked_state_fails_the_verification(gpu, monkeypatch):
    eager, model = make_pair(ActionModel(lambda m, y, x: y * torch.hidden_gain), gpu)
    for step in range(CALLS):
        monkeypatch.setattr(torch, "hidden_gain", 1 + step * 1e-6, raising=False)
        assert_same_calls(eager, model, gpu, calls=1)
    assert not count_replays(model) and "differs from eager output: error=" in get_fallback_reasons(model)


@pytest.mark.parametrize("failure_mode", ["does nothing", "is right once", "raises"])
def test_an_incorrect_graph_falls_back_to_eager(gpu, monkeypatch, failure_mode):
    capture = cuda.capture

    def capture_incorrectly(function, device):
        replay, result = capture(function, device)
        if failure_mode == "is right once":  # as when a library launches its kernel outside the capture
            replay()
        return (lambda: 1 / 0) if failure_mode == "raises" else (lambda: None), result

    monkeypatch.setattr(cuda, "capture", capture_incorrectly)
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu, calls=20)
    assert not count_replays(model) and gpu.captures == 1


def test_a_result_that_is_never_finite_fails_the_verification(gpu):
    model = patch_with_graph(ActionModel(lambda m, y, x: y * float("nan")), gpu)
    assert all(model(make_inputs(gpu)).isnan().all() for _ in range(10))
    assert not count_replays(model) and "never finite" in get_fallback_reasons(model)


@pytest.mark.parametrize(
    ("first", "second", "accepted"),
    [(0, 0, True), (1e-7, 1e-7, False), (2e-7, -2e-7, True), (1e-4, 1.01e-4, False), (0.1, -0.1, False)],
)
def test_only_nondeterministic_kernels_may_differ_and_only_by_rounding(first, second, accepted):
    outcomes = [("form", [torch.tensor([1.0 + shift, float("nan")])]) for shift in (0, first, second)]
    with nullcontext() if accepted else pytest.raises(GraphFallback):
        assert verification.compare_outcomes(*outcomes)


def test_a_failed_capture_leaves_torch_and_other_graphs_usable(gpu):
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu)
    assert_same_calls(*make_pair(ActionModel(synchronize_device), gpu), gpu)
    assert torch.rand(2, device=gpu.device).isfinite().all()
    assert_same_calls(eager, model, gpu)
    assert_same_calls(eager, model, gpu, batch=2)
    assert count_replays(model) == 12 and (not gpu.is_fake or len(gpu.pools) == 2)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_interrupted_capture_is_retried(gpu, monkeypatch, error):
    def fail_during_capture(model, y, x):
        if os.environ["FAIL"] and (is_capturing(x.device) or (x.is_cpu and torch.cuda.fake_is_capturing())):
            raise error
        return y

    monkeypatch.setattr(torch.cuda, "fake_is_capturing", lambda: gpu.capturing, raising=False)
    eager, model = make_pair(ActionModel(fail_during_capture), gpu)
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(KeyboardInterrupt) if error is KeyboardInterrupt else nullcontext():
        assert_same_calls(eager, model, gpu, calls=2)
    monkeypatch.setenv("FAIL", "")
    assert_same_calls(eager, model, gpu)
    assert count_replays(model) and ("out of memory" in get_fallback_reasons(model)) == (
        error is torch.OutOfMemoryError
    )


def test_a_model_over_the_item_limit_runs_eagerly(gpu, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_ITEMS", 1000)
    eager, model = make_pair(Model(), gpu)
    model.dataset = list(range(2000))
    assert_same_calls(eager, model, gpu)
    assert "too many to track" in get_fallback_reasons(model)


def test_a_global_over_the_item_limit_does_not_interrupt_the_call(gpu, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_ITEMS", 10_000)
    monkeypatch.setitem(globals(), "HANDLED_TIMES", list(range(20_000)))
    eager, model = make_pair(ActionModel(lambda m, y, x: y * HANDLED_TIMES[1] * float(os.getenv("UNSET", "2"))), gpu)
    assert_same_calls(eager, model, gpu)
    assert not gpu.captures and "too many to track" in get_fallback_reasons(model)


def test_backoff_bounds_the_captures_for_a_python_number_timestep(gpu):
    class Timed(Model):
        def forward(self, x, t):
            return super().forward(x) * t

    eager, model = make_pair(Timed(), gpu)
    for t in range(60):
        assert_same_calls(eager, model, gpu, t, calls=2)  # as with guidance in two calls
    assert gpu.captures <= 5


def test_a_dry_run_finds_every_older_tensor_among_short_lived_ones():
    older = [torch.ones(2) for _ in range(50)]
    read = execute_dry_run(
        lambda: [float(len(x + 1)) for x in older], torch.device("cpu"), writable=(), host_inputs=()
    )[0]
    assert [storage.data_ptr() for storage in read] == [x.data_ptr() for x in older]


# The fake has one device, so the meta device substitutes for the GPU.
HOST_USES = {
    "moved": (lambda x, t: x * t[None].to(x.device).expand(4), None),
    "constant scalar": (lambda x, t: x * torch.tensor(2.0), None),
    "as a scalar": (lambda x, t: x * t, "computes with a CPU argument"),
    "scaled first": (lambda x, t: x * (t / 1000).to(x.device), "computes with a CPU argument"),
    "read": (lambda x, t: x * t.item(), "computes with a CPU argument"),
    "offloaded": (lambda x, t: x * torch.ones(1 << 15, 4).to(x.device), "uses a tensor on cpu"),
    "copied in": (lambda x, t: x.clone().copy_(torch.ones(4)), "uses a tensor on cpu"),
    "index": (lambda x, t: x[torch.arange(2)], "uses a tensor on cpu"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("use", "reason"), HOST_USES.values(), ids=HOST_USES)
def test_a_cpu_argument_may_only_be_moved(use, reason, mode):
    x, t = torch.ones(4, device="meta"), torch.arange(5)[3]
    with mode(), pytest.raises(GraphFallback, match=reason) if reason else nullcontext():
        read = execute_dry_run(lambda: use(x, t), x.device, writable=(), host_inputs=[t])[0]
        assert any(storage is x.untyped_storage() for storage in read)


def test_a_gc_callback_that_reads_the_clock_causes_no_fallback(gpu):
    def read_clock(phase, info):
        time.perf_counter()

    eager, model = make_pair(Model(), gpu)
    thresholds = gc.get_threshold()
    gc.callbacks.append(read_clock)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        assert_same_calls(eager, model, gpu)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(read_clock)
    assert count_replays(model) == 3


@pytest.mark.parametrize("action", ["log", "warn", "import"])
def test_logging_warnings_and_imports_cause_no_fallback(gpu, action, tmp_path, monkeypatch):
    """Each reads the clock, opens a file and modifies a global at every call."""

    class Handler(logging.Handler):
        def emit(self, record):
            write_log()

    def write_log(*_):
        HANDLED_TIMES.append(time.time())
        (tmp_path / "log").write_text("called")

    def run_action(model, y, x):
        if action == "log":
            logger.warning("called")
        elif action == "warn":
            warnings.warn("called", stacklevel=1)
        else:
            sys.modules.pop("lazy_module", None)
            importlib.import_module("lazy_module")
        return y

    logger = logging.Logger("model")
    logger.addHandler(Handler())
    (tmp_path / "lazy_module.py").write_text(f"import {__name__} as test\ntest.HANDLED_TIMES.append(test.time.time())")
    monkeypatch.syspath_prepend(tmp_path)
    HANDLED_TIMES.clear()
    eager, model = make_pair(ActionModel(run_action), gpu)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = write_log
        assert_same_calls(eager, model, gpu)
    assert HANDLED_TIMES and count_replays(model) == 3, get_fallback_reasons(model)


@pytest.mark.parametrize("statement", ["COUNT += 1", "COUNT = len(x.shape) + x.data_ptr()", "SHAPES.append(x.shape)"])
def test_a_library_global_that_the_call_modifies_is_modified_once_per_call(gpu, statement, monkeypatch):
    library = ModuleType("installed_library")
    library.__file__ = os.path.join("site-packages", "installed_library.py")
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec(f"COUNT, SHAPES = 0, []\ndef update(x):\n    global COUNT\n    {statement}\n    return x", vars(library))
    model = patch_with_graph(ActionModel(lambda m, y, x: y + library.update(x)), gpu)
    inputs = [make_inputs(gpu) for _ in range(CALLS)]
    for x in inputs:
        model(x)
    assert library.COUNT + len(library.SHAPES) in (CALLS, 2 + inputs[-1].data_ptr())
    assert not gpu.captures and re.search(r"<global installed_library\.\w+> changes", get_fallback_reasons(model))


@pytest.mark.slow
def test_a_compiled_global_of_a_library_is_captured_and_one_of_the_user_is_not(gpu, monkeypatch):
    for module_name, is_replayed in (("diffusers.attention", True), (__name__, False)):
        function = torch.compile(lambda x: x.sin(), backend="eager")
        function.__module__ = module_name
        monkeypatch.setitem(globals(), "compiled_function", function)
        eager, model = make_pair(ActionModel(lambda m, y, x: compiled_function(y)), gpu)  # noqa: F821
        assert_same_calls(eager, model, gpu)
        assert bool(count_replays(model)) == is_replayed, get_fallback_reasons(model)

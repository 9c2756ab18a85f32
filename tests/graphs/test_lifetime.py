"""Memory, threads, copies and pickles."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ddpm_fast as df
from ddpm_fast.graphs import cache, cuda
from ddpm_fast.graphs.cache import GraphCache, find_cache
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.tables.rows import q_sample
from tests.graphs.fake_cuda import CAPTURE_STREAM, FakeCuda, Stream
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


def count_retained_memory(gpu):
    """Pools on the fake, and bytes on a GPU."""
    gc.collect()
    if gpu.is_fake:
        return len(gpu.pools)
    gpu.clear_cublas_workspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def count_baseline_memory(gpu):
    """After one graph has been captured and freed, since the first cuBLAS workspace persists on torch 2.11."""
    assert_same_calls(*make_pair(Model(), gpu), gpu)
    return count_retained_memory(gpu)


@pytest.mark.parametrize("release", [df.free_graphs, df.unpatch, lambda model: df.free_graphs()])
def test_memory_is_bounded_and_released(gpu, release):
    eager, model = make_pair(Model(), gpu)
    before = count_baseline_memory(gpu)
    for batch in range(1, 7):
        assert_same_calls(eager, model, gpu, batch=batch, calls=20)
    full = count_retained_memory(gpu)
    for batch in range(7, 50):
        assert_same_calls(eager, model, gpu, batch=batch, calls=20 if batch < 10 else 1)
    assert len(find_cache(model)) == cache.MAX_CAPTURED_GRAPHS and before < count_retained_memory(gpu) <= full
    assert len(find_cache(model).graphs) == cache.MAX_CAPTURED_GRAPHS + cache.MAX_UNCAPTURED_GRAPHS
    release(model)
    assert count_retained_memory(gpu) <= before
    assert_same_calls(eager, model, gpu)


def test_graphs_are_freed_with_their_model_and_retain_no_arguments(gpu):
    before = count_baseline_memory(gpu)
    model = patch_with_graph(Model(), gpu)
    for _ in range(5):
        argument = weakref.ref(x := make_inputs(gpu))
        model(x)
        del x
        assert argument() is None
    alive = weakref.ref(model)
    del model
    assert count_retained_memory(gpu) <= before and alive() is None


def test_replaced_weights_are_released_by_every_graph(gpu):
    eager, model = make_pair(Model(), gpu)
    for batch in (1, 2):
        assert_same_calls(eager, model, gpu, batch=batch)
    old = weakref.ref(model.linear.weight.untyped_storage())
    model.linear.weight.data = model.linear.weight.data.clone()
    assert_same_calls(eager, model, gpu, batch=1, calls=1)
    assert old() is None


@pytest.mark.parametrize("make", [Model, lambda: nn.Linear(4, 4)], ids=["own", "torch's"])
def test_moving_the_model_frees_its_old_weights_at_once(gpu, make):
    eager, model = make_pair(make(), gpu)
    assert_same_calls(eager, model, gpu)
    old = weakref.ref(next(model.parameters()).untyped_storage())
    assert len(find_cache(model.to(gpu.device))) == 1
    model.to("cpu", torch.float64)
    assert old() is None


def test_a_table_lives_as_long_as_its_graph_and_no_longer(gpu):
    class Steps(Computation):
        def __init__(self):
            self.device, self.x, self.t = gpu.device, make_inputs(gpu), torch.full((3,), 5, device=gpu.device)
            self.schedule = df.Schedule.linear(37)

        def compute(self):
            return df.q_sample(self.schedule, self.x, self.t, noise=self.x)

    graph_cache = GraphCache()
    with graph_cache.acquire_graph("key", gpu.device, Steps) as graph:
        expected = [graph.run().clone() for _ in range(4)][0]  # noqa: RUF015
        rows = weakref.ref(
            graph.computation.schedule.get_table(q_sample).get_rows(gpu.device, torch.float32).untyped_storage()
        )
        graph.computation.schedule = None
        gc.collect()
        assert_equal(graph.run(), expected)
    del graph
    df.free_graphs()
    gc.collect()
    assert rows() is None and graph_cache.calls.replayed == 2


@pytest.fixture(params=["newest torch", "torch 2.11"])
def torch_version(request, gpu):
    """A GPU has the one that is installed."""
    if request.param == "torch 2.11" and gpu.is_fake:
        gpu.emulate_torch_2_11()


def test_freeing_one_graph_preserves_the_cublas_workspace_of_others(gpu, torch_version):
    first, second = make_pair(Model(), gpu), make_pair(Model(), gpu)
    for pair in first, second:
        assert_same_calls(*pair, gpu)
    df.free_graphs(first[1])
    gpu.clear_cublas_workspaces()
    count_retained_memory(gpu)
    assert_same_calls(*second, gpu)
    assert count_replays(second[1]) == 9


def test_capture_preserves_the_cublas_workspace_of_other_streams(gpu, torch_version):
    """The user's own graph, or a matmul in another thread, may be using it."""
    eager, model = make_pair(Model(), gpu)
    if gpu.is_fake:
        workspace = gpu.get_workspace(lambda: None)
        assert_same_calls(eager, model, gpu)
        assert gpu.workspaces[0] is workspace
        return
    x, stream, user_graph = torch.randn(64, 1 << 16, device=gpu.device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = x @ x.T  # a long sum, which is split through the workspace
    with torch.cuda.graph(user_graph, stream=stream):
        result = x @ x.T
    assert_same_calls(eager, model, gpu)
    torch.cuda.empty_cache()
    user_graph.replay()
    assert_equal(result, expected)


def test_replays_that_share_a_cublas_workspace_are_serialized(monkeypatch):
    gpu, streams = FakeCuda(monkeypatch), (Stream(2), Stream(3))
    gpu.emulate_torch_2_11()
    eager, model = make_pair(Model(), gpu)
    for stream in (*streams, streams[0]):
        with gpu.stream(stream):
            assert_same_calls(eager, model, gpu)
    assert [item.awaited for item in streams] == [[CAPTURE_STREAM, 3], [CAPTURE_STREAM, 2]]


@pytest.mark.gpu
def test_one_streams_workspace_can_be_cleared_from_torch_2_12_on():
    assert (cuda.get_cublas_workspace_clearer() is not None) == (torch.__version__ >= "2.12")


RELEASES = {
    "free_graphs": df.free_graphs,
    "unpatch": df.unpatch,
    "conversion": lambda model: model.double(),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_a_pool_is_released_only_after_the_replays_stream_is_synchronized(monkeypatch, release):
    gpu, stream, pool_counts = FakeCuda(monkeypatch), Stream(2), []
    stream.synchronize = lambda: pool_counts.append(len(gpu.pools))
    eager, model = make_pair(Model(), gpu)
    with gpu.stream(stream):
        assert_same_calls(eager, model, gpu)
    assert not pool_counts
    release(model)
    assert pool_counts == [1] and count_retained_memory(gpu) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_a_graph_can_be_freed_during_its_replay_with_expandable_segments(release, request):
    gpu, stream = SimpleNamespace(device=torch.device("cuda:0")), torch.cuda.Stream()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    request.addfinalizer(lambda: torch._C._accelerator_setAllocatorSettings("expandable_segments:False"))
    with torch.cuda.stream(stream):
        eager, model = make_pair(Model(), gpu)
        expected, x = assert_same_calls(eager, model, gpu), make_inputs(gpu, seed=CALLS - 1)
        torch.cuda._sleep(500_000_000)  # keeps the replay queued
        result = model(x)
    assert not stream.query()
    release(model)
    assert stream.query()
    torch.cuda.empty_cache()
    assert_equal(result, expected)


def test_running_out_of_memory_in_an_eager_call_frees_the_graphs(gpu):
    class OutOfMemoryModel(Model):
        def forward(self, x):
            if len(x) > 3:
                raise torch.OutOfMemoryError
            return super().forward(x)

    eager, model = make_pair(OutOfMemoryModel(), gpu)
    assert_same_calls(eager, model, gpu)
    with pytest.raises(torch.OutOfMemoryError):
        model(make_inputs(gpu, batch=4))
    assert len(find_cache(model)) == 0
    assert_same_calls(eager, model, gpu)


def test_threads_share_a_model(gpu):
    eager, model = make_pair(Model(), gpu)

    @torch.no_grad()
    def run_worker(thread):
        for step in range(60):
            x = make_inputs(gpu, batch=2 + thread % 2, seed=100 * thread + step)
            assert_equal(model(x), eager(x))
            if thread == 0 and step == 20:
                df.free_graphs(model)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_worker, range(4)))
    assert count_replays(model) > 30


def test_another_thread_draws_and_syncs_during_a_capture(gpu, monkeypatch):
    """From the CPU's generator: before torch 2.13, a capture flags the GPU's default one."""
    drawn, capture, private_generator = [], cuda.capture, torch.Generator(gpu.device)

    def draw():
        drawn.append(torch.rand(1).item())
        torch.rand(1, device=gpu.device, generator=private_generator).item()

    def capture_with_concurrent_draw(function, device):
        def draw_and_compute():
            thread = threading.Thread(target=draw)
            thread.start()
            thread.join()
            return function()

        return capture(draw_and_compute, device)

    monkeypatch.setattr(cuda, "capture", capture_with_concurrent_draw)
    eager, model = make_pair(Model(), gpu)
    torch.manual_seed(5)
    assert_same_calls(eager, model, gpu)
    draw()
    torch.manual_seed(5)
    assert drawn == [torch.rand(1).item() for _ in range(2)] and count_replays(model) == 3


@pytest.mark.parametrize("make", [Model, lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())], ids=["own", "torch's"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_graphs(gpu, make, duplicate):
    eager, model = make_pair(make(), gpu)
    assert_same_calls(eager, model, gpu)
    other_eager, other = duplicate(eager), duplicate(model)
    for item in (*other_eager.parameters(), *other.parameters()):
        item.mul_(2)
    assert_same_calls(other_eager, other, gpu)
    assert_same_calls(eager, model, gpu)
    assert (count_replays(model), count_replays(other)) == (9, 3)


def test_a_shallow_copy_has_its_own_settings(gpu):
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model, gpu)
    other = copy.copy(model)
    other.gain = eager.gain = 2.0
    assert_same_calls(eager, other, gpu)
    df.unpatch(other)
    assert len(find_cache(model)) == 1


@pytest.mark.parametrize("duplicate", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_a_shallow_copy_of_torchs_own_module_runs_its_own_layers(gpu, duplicate):
    eager, model = make_pair(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), gpu)
    assert_same_calls(eager, model, gpu)
    other_eager, other = duplicate(eager), duplicate(model)
    for item in other_eager, other:
        item._modules = {**item._modules, "1": nn.Sigmoid()}
    assert_same_calls(other_eager, other, gpu)
    assert_same_calls(other_eager, other.forward, gpu, calls=1)
    assert_same_calls(eager, model, gpu)
    assert (count_replays(model), count_replays(other)) == (9, 4)


@pytest.mark.parametrize("make", [Model, lambda: nn.Linear(4, 4)], ids=["own", "torch's"])
def test_unpatch_restores_the_attributes(gpu, make):
    eager, model = make_pair(make(), gpu)
    assert_same_calls(eager, patch_with_graph(model, gpu), gpu)
    assert type(model) is type(eager) and inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert model.state_dict().keys() == eager.state_dict().keys()
    assert vars(df.unpatch(model)).keys() == vars(eager).keys()
    with pytest.raises(ValueError, match="is patched"):
        df.report(model)


@pytest.mark.parametrize("make", [Model, nn.Module, nn.Sequential])
def test_patch_never_modifies_the_base_class_of_modules(make):
    df.patch(make(), graph=True)
    functions = [item for item in vars(nn.Module).values() if inspect.isfunction(item)]
    assert not [item for item in functions if "ddpm_fast" in item.__globals__["__name__"]]


@pytest.mark.slow
@pytest.mark.parametrize("make", [Model, lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())], ids=["own", "torch's"])
def test_a_patched_module_can_be_exported(gpu, make):
    eager, model = make_pair(make(), gpu)
    assert_same_calls(eager, model, gpu)
    exported = torch.export.export(model, (make_inputs(gpu),)).module()
    torch.testing.assert_close(exported(make_inputs(gpu, seed=1)), eager(make_inputs(gpu, seed=1)))


def test_forward_may_be_called_directly(gpu):
    """As MAR calls its head."""
    eager, model = make_pair(Model(), gpu)
    assert_same_calls(eager, model.forward, gpu)
    assert count_replays(model) == 3

"""Patched schedulers under torch's compilers, tracers and transforms, and without a GPU sync."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import ddpm_fast as df
from ddpm_fast.integrations.patching.array_cache import CachedArray
from tests.integrations.compare import assert_same, assert_same_result, get_fallback_reasons, make_pair, randn

diffusers = pytest.importorskip("diffusers")
DDPM, DDIM = diffusers.DDPMScheduler, diffusers.DDIMScheduler

X, OUTPUT, T = randn(2, 3, 12, 12), randn(2, 3, 12, 12, seed=1), torch.tensor([3, 700])
parametrize_schedulers = pytest.mark.parametrize("cls", [DDPM, DDIM])


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_test_pair(cls, device=None, **config):
    pair = make_pair(cls(**config))
    for scheduler in pair:
        scheduler.set_timesteps(10, device)
    return pair


def call_with_seed(call, *args):
    torch.manual_seed(5)
    return call(*args)


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second, third):
        return self.function(first, second, third)


@parametrize_schedulers
@pytest.mark.parametrize("config", [{}, {"thresholding": True, "sample_max_value": 2.0}], ids=["clip", "threshold"])
def test_a_loop_is_one_graph_that_follows_the_scheduler(cls, config):
    graphs, pair = [], make_test_pair(cls, **config)

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    step = torch.compile(lambda t: pair[1].step(OUTPUT, t, X).prev_sample, backend=count, fullgraph=True)
    for _ in range(2):
        for t in pair[0].timesteps:
            assert_same(call_with_seed(step, t), call_with_seed(pair[0].step, OUTPUT, t, X).prev_sample)
        for scheduler in pair:
            scheduler.alphas_cumprod = scheduler.alphas_cumprod**2
    assert len(graphs) == 1


@parametrize_schedulers
def test_int_timesteps_compile(cls):
    original, patched = make_test_pair(cls)
    step = torch.compile(patched.step, backend="aot_eager", fullgraph=True)
    for t in (900, 500, 300, 0):
        assert_same(call_with_seed(step, OUTPUT, t, X), call_with_seed(original.step, OUTPUT, t, X))


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_loop_leaves_a_given_generator_in_the_unpatched_state():
    original, patched = make_test_pair(DDPM)
    step, actual, expected = torch.compile(patched.step, backend="eager"), torch.Generator(), torch.Generator()
    for t in original.timesteps[-3:]:
        assert_same(step(OUTPUT, t, X, actual)[0], original.step(OUTPUT, t, X, expected)[0])
        assert torch.equal(actual.get_state(), expected.get_state())


def test_a_fallback_compiles():
    original, patched = make_test_pair(DDPM)
    noised = torch.compile(patched.add_noise, backend="eager", fullgraph=True)(X[0], OUTPUT, T[0])
    assert torch.equal(noised, original.add_noise(X[0], OUTPUT, T[0]))


TRACERS = {
    "export": lambda module, args: torch.export.export(module, args).module(),
    "strict export": lambda module, args: torch.export.export(module, args, strict=True).module(),
    "jit": lambda module, args: torch.jit.trace(module, args, check_trace=False),
    "make_fx": lambda module, args: torch.fx.experimental.proxy_tensor.make_fx(module)(*args),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.compiles
def test_a_trace_supports_other_inputs(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    original, patched = make_test_pair(DDPM)
    traced = TRACERS[tracer](FunctionModule(patched.add_noise), (X, OUTPUT, T))
    assert_same(traced(OUTPUT, X, T + 9), original.add_noise(OUTPUT, X, T + 9))
    for original, patched in (make_test_pair(DDPM), make_test_pair(DDIM)):
        traced = TRACERS[tracer](
            FunctionModule(lambda *args, s=patched: s.step(*args)[0]), (OUTPUT, torch.tensor(500), X)
        )
        for t in (200, 0):
            assert_same(
                call_with_seed(traced, X, torch.tensor(t), OUTPUT), call_with_seed(original.step, X, t, OUTPUT)[0]
            )


def test_function_transforms():
    pair = make_test_pair(DDIM)
    assert_same_result(pair, lambda s: torch.vmap(s.add_noise)(X, OUTPUT, T))
    assert_same_result(pair, lambda s: torch.func.jvp(lambda x: s.step(OUTPUT, T[1], x)[0], (X,), (OUTPUT,)))
    assert_same_result(pair, lambda s: torch.func.grad(lambda x: s.step(OUTPUT, 100, x)[0].square().sum())(X))
    assert_same_result(make_test_pair(DDPM), lambda s: torch.vmap(lambda x: s.step(x, torch.tensor(0), x)[0])(X))


def test_fake_tensors_leave_nothing_in_the_cache():
    pair = make_test_pair(DDPM, beta_end=0.0123)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = torch.empty(2, 3, 4)
        assert pair[1].step(fake, 500, fake).prev_sample.shape == (2, 3, 4)
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))


@parametrize_schedulers
def test_a_step_runs_no_synchronizing_op(cls):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    names, patched = [], make_test_pair(cls)[1]
    patched.step(OUTPUT, 500, X)
    with Record():
        patched.step(OUTPUT, 500, X)
    assert names.count("ddpm_fast::step") == 1
    assert not {"aten::nonzero", "aten::_local_scalar_dense", "aten::_to_copy", "aten::mul.Tensor"} & set(names)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_view_into_the_timesteps_is_read_by_index(stride):
    memory = torch.arange(100, 0, -1)
    timesteps = memory[5:50:stride]
    cached = CachedArray(timesteps)
    expected = timesteps.tolist()
    memory.zero_()  # so that only the copy has the answers
    assert [cached.get_element(t) for t in timesteps[2:]] == expected[2:]
    assert cached.get_element(timesteps[3:4]) == expected[3]
    unknown_names = [memory[4], memory[50], timesteps[0].clone(), timesteps[0].view(torch.float64)]
    assert [cached.get_element(t) for t in unknown_names + [memory[6]] * (stride - 1)] == [None] * (3 + stride)
    assert cached.get_slice_bytes(timesteps[2:4]) == torch.tensor(expected[2:4]).numpy().tobytes()
    assert cached.get_slice_bytes(timesteps[2:6:2]) is None


@pytest.mark.parametrize("memory", ["simulated device"], indirect=True)
def test_reading_a_timestep_does_not_invalidate_the_copy(memory):
    timesteps = torch.arange(10)
    cached = CachedArray(timesteps)
    assert cached.get_element(timesteps[3]) == 3 and cached.get_slice_bytes(timesteps[3:]) and cached.matches(timesteps)
    timesteps.data[3] = 7
    assert not cached.matches(timesteps)


@pytest.mark.parametrize("memory", ["simulated device"], indirect=True)
def test_storage_without_copy_on_write_is_always_stale(memory):
    timesteps = torch.from_numpy(torch.arange(10).numpy())
    cached = CachedArray(timesteps)
    timesteps.data[3] = 7
    assert not cached.matches(timesteps)


@pytest.mark.gpu
@parametrize_schedulers
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_on_the_gpu_agrees_and_never_syncs(cls, mode):
    x, output, options = X.cuda(), OUTPUT.cuda(), {"eta": 0.5} if cls is DDIM else {}

    def run_loop(scheduler):
        torch.manual_seed(0)
        return [scheduler.step(output, t, x, **options) for t in scheduler.timesteps[1:]]

    with mode():
        original, patched = make_test_pair(cls, "cuda")
        expected, state = run_loop(original), torch.cuda.get_rng_state()
        run_loop(patched)  # puts the table on the GPU
        patched.set_timesteps(10, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = run_loop(patched)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(torch.cuda.get_rng_state(), state) and not get_fallback_reasons(patched)
    assert_same(actual, expected, 2e-5)


@pytest.mark.gpu
def test_add_noise_on_the_gpu_moves_and_follows_the_schedule():
    pair, arguments = make_test_pair(DDPM), (X.cuda(), OUTPUT.cuda(), T.cuda())
    for through_data in (False, True, False):
        assert_same_result(pair, lambda s: s.add_noise(*arguments))
        assert pair[1].alphas_cumprod.is_cuda
        for scheduler in pair:
            (scheduler.alphas_cumprod.data if through_data else scheduler.alphas_cumprod).mul_(0.5)
    with pytest.raises(df.TimestepError, match="timestep 1000"):
        pair[1].add_noise(*arguments[:2], torch.tensor([0, 1000]))

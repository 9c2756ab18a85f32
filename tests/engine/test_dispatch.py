"""The public functions under each of torch's compilers, tracers and modes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import ddpm_fast as df
from tests.support import LINEAR, make_image, randn


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Everything(torch.nn.Module):
    def __init__(self, schedule=None):
        super().__init__()
        self.s = schedule or df.Schedule.linear()  # with no tables built yet

    def forward(self, m, x, t, z):
        s, both = self.s, torch.cat([m, z], 1)
        x_t, target = df.training_pair(s, x, t, "v_prediction", noise=z)
        x_prev = df.p_step(s, both, df.q_step(s, x_t, t, noise=z), t, "v_prediction", "learned_range", 1.0, noise=z)
        guided = df.ddim_step(s, m, x_prev, t, 0.5, "sample", (-1, 2), uncond=z, guidance_scale=3.0, noise=z)
        sums = df.vlb_term(s, m, x, x_t, t, "sample", bin_width=0.1) + df.prior_term(s, x) + df.gaussian_kl(m, z)
        sums = sums + df.step_log_prob(s, m, x, z, t) + df.gaussian_sample(m, -1.5, noise=z)[1]
        losses = df.mse_loss(s, m, target, t, weights="min_snr") + df.hybrid_loss(
            s, both, target, x, x_t, t, "v_prediction"
        )
        return guided, sums, losses


def make_arguments(batch=3, width=5, device="cpu"):
    m, z = randn(2, batch, 2, width, device=device)
    return m, make_image(batch, 2, width, device=device), (torch.arange(batch, device=device) * 137 + batch - 3), z


def assert_same(results, reference):
    torch.testing.assert_close(tuple(results), tuple(reference), rtol=2e-5, atol=2e-5)


@pytest.mark.compiles
def test_one_graph_supports_all_shapes_and_timesteps(any_device):
    module = Everything()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for stance, batch, width in (("default", 3, 5), ("fail_on_recompile", 6, 7), ("fail_on_recompile", 4, 9)):
        inputs = make_arguments(batch, width, any_device)
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs)
        assert_same(results, module(*inputs))


@pytest.mark.compiles
def test_compiled_gradients(any_device):
    module, (m, *rest) = Everything(), make_arguments(device=any_device)
    results = []
    for function in (torch.compile(module, fullgraph=True, backend="aot_eager"), module):
        results.append(torch.autograd.grad(sum(x.sum() for x in function(m.requires_grad_(), *rest)), m)[0])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.compiles
def test_compiled_function_guards_on_schedule_and_options():
    def step(s, x, t, eta):
        return df.ddim_step(s, 2 * x, x, t, eta, clip=df.Threshold(0.9, 2.0), noise=x, out=torch.empty_like(x))

    compiled, x = torch.compile(step, fullgraph=True, backend="aot_eager"), randn(2, 30)
    for s, t, eta in (
        (LINEAR, 5, 0.5),
        (df.Schedule.cosine(), 5, 0.5),
        (df.Schedule.linear(), 6, 0.25),
        (LINEAR, 7, 0.75),
    ):
        torch.testing.assert_close(compiled(s, x, t, eta), step(s, x, t, eta))


@pytest.mark.compiles
def test_two_compiled_draws_are_not_merged(any_device):
    @torch.compile(fullgraph=True)
    def sample_twice(x, t):
        return df.q_sample(LINEAR, x, t), df.q_sample(LINEAR, x, t)

    a, b = sample_twice(
        torch.zeros(20_000, device=any_device, requires_grad=True), torch.tensor(999, device=any_device)
    )
    assert (a - b).std().item() == pytest.approx(2**0.5, abs=0.05)


@pytest.mark.parametrize("t", [-1, 500, 1000])
def test_invalid_timestep_in_a_graph_fails_as_indexing_does(t):
    s = LINEAR.respace(10)
    compiled = torch.compile(lambda x, t: df.q_sample(s, x, t), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError):
        compiled(torch.ones(2), torch.tensor(t))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.compiles
def test_export(any_device, strict):
    module, batch = Everything(), torch.export.Dim("batch", min=2, max=64)
    program = torch.export.export(
        module, make_arguments(device=any_device), dynamic_shapes=[{0: batch}] * 4, strict=strict
    )
    inputs = make_arguments(5, device=any_device)
    assert_same(program.module()(*inputs), module(*inputs))
    assert "ddpm_fast" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_jit_trace():
    module = Everything()
    traced, inputs = torch.jit.trace(module, make_arguments()), make_arguments()
    inputs[2].add_(100)
    assert_same(traced(*inputs), module(*inputs))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_captures_neither_timestep_nor_noise_as_a_constant(mode):
    s = df.Schedule.linear()
    trace = make_fx(lambda x, t: df.q_sample(s, x, t), tracing_mode=mode, _allow_non_fake_inputs=True)
    graph, x, t = trace(torch.ones(5000), torch.tensor(5)), randn(5000), torch.tensor(700)
    torch.manual_seed(1)
    result = graph(x, t)
    torch.manual_seed(1)
    torch.testing.assert_close(result, df.q_sample(s, x, t))


def test_vmap(any_device):
    module = Everything()
    many = [make_arguments(device=any_device) for _ in range(2)]
    many[1][2].add_(50)
    results = torch.vmap(module)(*map(torch.stack, zip(*many, strict=True)))
    assert_same(results, map(torch.stack, zip(*(module(*inputs) for inputs in many), strict=True)))
    noised = torch.vmap(lambda x: df.q_sample(LINEAR, x, 500), randomness="different")(
        torch.zeros(2, 9, device=any_device)
    )
    assert not torch.equal(*noised)


def test_jvp_and_grad():
    s, x = df.Schedule.linear(), randn(2, 3)
    slope = s.alphas_cumprod[300] ** 0.5 * torch.ones_like(x)
    torch.testing.assert_close(torch.func.grad(lambda x: df.q_sample(s, x, 300).sum())(x), slope)
    torch.testing.assert_close(torch.func.jvp(lambda x: df.q_sample(s, x, 300), (x,), (torch.ones_like(x),))[1], slope)


def test_autocast_changes_nothing(fast_device):
    module, inputs = Everything(), make_arguments(device=fast_device)
    with torch.autocast(fast_device.type, torch.bfloat16):
        results = module(*inputs)
    assert all(map(torch.equal, results, module(*inputs)))


def test_tables_built_in_inference_mode_support_training(fast_device):
    module, (m, *rest) = Everything(), make_arguments(device=fast_device)
    with torch.inference_mode():
        results, x = module(m, *rest), torch.ones(3, device=fast_device)
        df.q_sample(LINEAR, x, 5, out=x)
    trained = module(m.requires_grad_(), *rest)
    trained[1].sum().backward()
    assert all(map(torch.equal, results, trained)) and m.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_noise(any_device, reentrant):
    def compute_loss(x):
        return (df.q_sample(LINEAR, x, 500) ** 2).sum() + (df.gaussian_sample(x, x)[0] ** 2).sum()

    x, gradients = randn(2, 3000, device=any_device), []
    for function in (compute_loss, lambda x: checkpoint(compute_loss, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        function(leaf).backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)


def test_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = randn(2, 3)
    result = df.q_sample(LINEAR, x.as_subclass(Tagged), 5, noise=x)
    assert type(result) is Tagged
    torch.testing.assert_close(result.as_subclass(torch.Tensor), df.q_sample(LINEAR, x, 5, noise=x))


def test_default_device_and_meta_tensors():
    module, inputs = Everything(), make_arguments()
    with torch.device("meta"):
        results = module(*inputs)
        assert df.q_sample(module.s, torch.empty(2, 3), 5).is_meta
    assert all(map(torch.equal, results, module(*inputs)))


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(params=["cuda", "triton"], autouse=True)
    def _backend(self, request):
        with df.use_backend(request.param):
            yield

    def test_no_op_waits_for_the_gpu(self):
        module, (m, x, t, z) = Everything(), make_arguments(device="cuda")
        on_host = t.cpu()
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                module(m.requires_grad_(), x, t, z)[1].sum().backward()
                results = [df.p_step(LINEAR, z, x, item, clip=df.Threshold()) for item in (5, t[0], on_host)]
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert all(x.isfinite().all() for x in results)

    def test_side_stream(self):
        x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
        reference = df.q_sample(LINEAR, x + 1, 5, noise=x + 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            result = df.q_sample(LINEAR, x.add_(1), 5, noise=x)
        side.synchronize()
        assert torch.equal(result, reference)

    def test_cuda_graph_draws_afresh_and_reads_its_timestep(self):
        x, t, graph = randn(4, 1000, device="cuda"), torch.tensor(5, device="cuda"), torch.cuda.CUDAGraph()
        df.q_sample(LINEAR, x, t)
        with torch.cuda.graph(graph):
            result = df.q_sample(LINEAR, x, t)
        torch.manual_seed(1)
        replayed = [(t.fill_(step), graph.replay(), result.clone())[2] for step in (500, 500, 900)]
        torch.manual_seed(1)
        assert_same(replayed, [df.q_sample(LINEAR, x, step) for step in (500, 500, 900)])

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_second_gpu(self):
        results = []
        for device in ("cuda:0", "cuda:1"):
            torch.manual_seed(1)
            results.append(df.q_sample(LINEAR, torch.ones(5000, device=device), 500).cpu())
        assert torch.cuda.current_device() == 0
        torch.testing.assert_close(*results)

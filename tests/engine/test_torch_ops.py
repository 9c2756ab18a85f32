"""The registered ops, and gradients through every route."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

import ddpm_fast as df
from ddpm_fast import engine
from ddpm_fast.backends.signatures import FORWARD_KERNELS
from ddpm_fast.engine.torch_ops import REGISTERED_KERNELS
from ddpm_fast.tables import combination, rows
from ddpm_fast.tables.table import Table
from tests.support import LINEAR, assert_within, make_image, randn, to_float64_array

T = torch.tensor([0, 1, 400])
SHORT = df.Schedule(torch.linspace(0.05, 0.3, 401)).respace([0, 1, 3, 400])
MASK = torch.tensor([[1, 1], [1, 0], [0, 1]])
V = {"prediction": "v_prediction"}
RANGE = {"variance": "learned_range", **V}


def step_with_raw_variance(both, x, z):
    """diffusers' learned variance, which is no logarithm."""
    table = SHORT.get_table(rows.p_step, "v_prediction", "learned", False)
    return engine.step(table, both.abs() + 0.5, x, T, noise=z, learned=True, v_is_variance=True)[0]


def compute_tanh_decoder(both, x0, x):
    table = SHORT.get_table(rows.build_bound_rows, "v_prediction", "learned_range", False, None)
    return engine.vlb_loss(table, both, x, x0, T, likelihood=engine.Likelihood(2, 0.1, 0.9), learned=True)[0]


def run_combine(x, m, z):
    clamp = combination.Clamp(combination.Weights([1.5, -0.5]), -1.0, 1.0)
    sums = [combination.Weights([0.5, 0.0], noise=0.3, clamped=0.7), combination.Weights([0.2, -2.0])]
    return engine.combine(
        Table.from_rows([combination.build_row(sums, clamp)]), [x, m], 0, outputs=[x.dtype] * 2, noise=z
    )


# Parameters are named for the kind of input: `both` has twice the channels, and x0 is an image.
OPS = {
    "q_step": lambda x, z: df.q_step(SHORT, x, T, noise=z),
    "training_pair": lambda x, z: df.training_pair(SHORT, x, T, noise=z, **V),
    "p_step": lambda m, x, z: df.p_step(SHORT, m, x, T, clip=1.0, noise=z, return_x0=True, **V),
    "p_step-learned": lambda both, x, u, z: df.p_step(
        SHORT, both, x, T, uncond=u, guidance_scale=2.0, noise=z, **RANGE
    ),
    "p_step-root": step_with_raw_variance,
    "p_step-threshold": lambda m, x, z: df.p_step(SHORT, 3 * m, x, T, "sample", clip=df.Threshold(0.7), noise=z),
    "combine": run_combine,
    "edm_pair": lambda x, z: df.training_pair(df.EDM(), x, T + 0.5, noise=z),
    "ddim_step": lambda m, x: df.ddim_step(SHORT, m, x, T, **V),
    "vlb_term": lambda both, x0, x: df.vlb_term(SHORT, both, x0, x, T, clip=1.0, **RANGE),
    "vlb_term-fixed": lambda m, x0, x: df.vlb_term(
        SHORT, m, x0, x, T, decoder="continuous", variance="fixed_large", **V
    ),
    "vlb_term-tanh": lambda both, x0, x: compute_tanh_decoder(both, x0, x),
    "prior_term": lambda x0: df.prior_term(LINEAR.respace([50]), x0),
    "mse_loss": lambda m, z: df.mse_loss(SHORT, m, z, T, weights="min_snr", mask=MASK.to(m.device), reduction="none"),
    "step_log_prob": lambda both, x, y, u: df.step_log_prob(
        SHORT, both, x, y, T, uncond=u, guidance_scale=2.0, **RANGE
    ),
    "gaussian_sample": lambda x, v, z: df.gaussian_sample(x, v, noise=z),
    "gaussian_log_prob": lambda x, m, v: df.gaussian_log_prob(x, m, v[:1, :1]),
    "discretized_log_prob": lambda x0, m, v: df.discretized_log_prob(x0, m, 3 * v - 4, 0.1),
    "gaussian_kl": lambda a, b, c, d: df.gaussian_kl(a, b, c, d),
}
parametrize_ops = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def make_inputs(op, width, device="cpu", dtype=torch.float64):
    kinds = op.__code__.co_varnames[: op.__code__.co_argcount]
    made = [(make_image if kind == "x0" else randn)(3, 4 if kind == "both" else 2, width) for kind in kinds]
    return [x.to(device, dtype).requires_grad_() for x in made]


def compute_gradients(op, inputs, **options):
    results = op(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    seeds = [
        torch.arange(x.numel(), device=x.device).remainder(5).sub(1.5).reshape(x.shape).to(x.dtype) for x in results
    ]
    return torch.autograd.grad(results, inputs, seeds, **options)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ddpm_fast":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def record_registered_calls(op, device="cpu"):
    with Recorder() as recorder:
        op(*make_inputs(op, 3, device, torch.float32))
    return recorder.calls


@parametrize_ops
def test_gradcheck(op):
    assert gradcheck(op, make_inputs(op, 2), check_forward_ad=True) and gradgradcheck(
        op, make_inputs(op, 2), fast_mode=True
    )


@parametrize_ops
@pytest.mark.parametrize("width", [8, 21])
def test_fused_backward_matches_float64_formula(device, op, width):
    inputs = make_inputs(op, width, device, torch.float32)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    for actual, reference in zip(compute_gradients(op, inputs), compute_gradients(op, wide), strict=True):
        assert_within(actual, reference, reference.abs().amax((1, 2), keepdim=True))


@parametrize_ops
def test_second_derivatives_through_the_fused_forward(any_device, op):
    inputs = make_inputs(op, 3, any_device, torch.float32)
    results = []
    for leaves in (inputs, [x.detach().cpu().double().requires_grad_() for x in inputs]):
        first = compute_gradients(op, leaves, create_graph=True)
        total = sum((g * x).sum() for g, x in zip(first, leaves, strict=True))
        results.append(torch.autograd.grad(total, leaves))
    size = max(abs(to_float64_array(reference)).max() for reference in results[1])
    for actual, reference in zip(*results, strict=True):
        assert_within(actual, reference, size)


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("p_step-threshold", "combine", "edm_pair")])
def test_opcheck_and_gradcheck_of_the_registered_op(any_device, name):
    ((op, arguments),) = record_registered_calls(OPS[name], any_device)
    count = len(FORWARD_KERNELS[op._opname].inputs)
    data = [
        a.detach().clone().requires_grad_(not (name == "mse_loss" and i == 2)) if a is not None else a
        for i, a in enumerate(arguments[:count])
    ]
    torch.library.opcheck(op, (*data, *arguments[count:]))

    def call_in_float64(*data):
        return tuple(op(*data, *[torch.float64 if isinstance(a, torch.dtype) else a for a in arguments[count:]]))

    data = [a if a is None else a.detach().double().requires_grad_(a.requires_grad) for a in data]
    assert gradcheck(call_in_float64, data, fast_mode=True) and gradgradcheck(call_in_float64, data, fast_mode=True)


def test_every_kernel_is_registered_and_reached():
    reached = {op.name() for item in OPS.values() for op, _ in record_registered_calls(item)}
    x, table = randn(3, 4), SHORT.get_table(rows.p_step, "epsilon", "fixed_small", False)
    with Recorder() as recorder:
        engine.step_with_log_prob(table, x, x, T, noise=x, out=x.clone())
        engine.step(table, x, x, T, uncond=-x, guidance_scale=2.0, guidance_rescale=0.5)
        run_combine(x, x, x)
        for sampler in ("ddim", "dpmpp_2m"):
            df.sample(lambda x, t: x, LINEAR.respace(1), image=x, mask=x > 0, sampler=sampler)
        df.training_pair(df.EDM(), x, T + 0.5, noise=x)
    for op, arguments in recorder.calls:  # these have no fused backward, so they are reached only without gradients
        torch.library.opcheck(op, arguments)
    reached |= {op.name() for op, _ in recorder.calls}
    assert reached == {f"ddpm_fast::{kernel.name}" for kernel in REGISTERED_KERNELS}


def test_registered_op_checks_its_own_arguments():
    x, table = torch.ones(2, 3), LINEAR.get_table(rows.q_sample).host_rows
    with pytest.raises(IndexError, match="1000"):
        torch.ops.ddpm_fast.mix(x, x, None, table, torch.tensor([0, 1000]), 0.0, x.dtype, None)
    with pytest.raises(ValueError, match=r"\(1, 3\)"):
        torch.ops.ddpm_fast.mix(x, x[:1], None, table, None, 0.0, x.dtype, None)
    with pytest.raises(ValueError, match=r"\(1000, 4\)"):
        torch.ops.ddpm_fast.mix(x, x, None, table[:, :4], torch.tensor(0), 0.0, x.dtype, None)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["gaussian_sample", "p_step", "p_step-learned"])
def test_gradients_with_drawn_noise(fast_device, name, create_graph):
    op = OPS[name]
    inputs = make_inputs(op, 1000, fast_device, torch.float32)[:-1]
    torch.manual_seed(1)
    drawn = compute_gradients(lambda *inputs: op(*inputs, None), inputs, create_graph=create_graph)
    torch.manual_seed(1)
    z = torch.randn(3, 2, 1000, device=fast_device)
    for actual, reference in zip(drawn, compute_gradients(lambda *inputs: op(*inputs, z), inputs), strict=True):
        assert_within(actual, reference, reference.abs().max())


@pytest.mark.parametrize("name", ["vlb_term", "gaussian_kl", "step_log_prob"])
def test_backward_saves_only_the_inputs(any_device, name):
    inputs, saved = make_inputs(OPS[name], 500, any_device, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        OPS[name](*inputs)
    assert set(saved) == {x.data_ptr() for x in inputs}


def test_overwriting_timesteps_before_backward_changes_nothing(any_device):
    x, t = randn(2, 4, device=any_device).requires_grad_(), torch.tensor([0, 999], device=any_device)
    x_t = df.q_sample(LINEAR, x, t)
    t.fill_(500)
    x_t.sum().backward()
    assert x.grad[:, 0].tolist() == pytest.approx((LINEAR.alphas_cumprod[[0, 999]] ** 0.5).tolist())


def test_batched_backward(any_device):
    m, x = randn(2, 3, 4, device=any_device)
    jacobians = [
        torch.autograd.functional.jacobian(lambda m: df.vlb_term(SHORT, m, x, x, T), m, vectorize=v)
        for v in (True, False)
    ]
    torch.testing.assert_close(*jacobians)

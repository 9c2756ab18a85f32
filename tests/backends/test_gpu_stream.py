"""The CUDA and Triton kernels' noise, on the host, against cuRAND's own headers."""

import sys

import pytest
import torch

import ddpm_fast as df
from ddpm_fast import _native, engine
from ddpm_fast.backends import cpu
from ddpm_fast.backends.signatures import MIX, Call
from ddpm_fast.tables import combination, rows
from ddpm_fast.tables.table import Table
from tests.backends.philox import RESIDENT_BLOCKS, PhiloxGenerator, make_small_gpu_launcher
from tests.support import LINEAR, assert_within, compute_reference, randn
from tests.toolchain import draw_curand_randn


def predict_next_noise(
    emulated_gpu_backend, shape, seed=2**63 + 12345, offset=2**34 - 8
):  # the counter carries into its upper word
    """Seeds the backend's default generator, and returns what torch.randn would draw from it."""
    emulated_gpu_backend(PhiloxGenerator(seed, offset))
    count = torch.Size(shape).numel()
    return draw_curand_randn(count, seed, offset, 256 * min(-(-count // 256), RESIDENT_BLOCKS)).reshape(shape)


@pytest.mark.parametrize("shape", [(1, 1), (1, 257), (3, 1000), (2, 2304), (4, 4096), (5, 3, 31, 33), (2000, 8)])
@pytest.mark.parametrize("per_sample", [False, True])
def test_noise_matches_curand(emulated_gpu_backend, dtype, shape, per_sample):
    z, t = predict_next_noise(emulated_gpu_backend, shape), torch.arange(shape[0]) % 1000 if per_sample else 5
    assert_within(df.training_pair(LINEAR, torch.zeros(shape, dtype=dtype), t)[1], z.to(dtype), 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("noise_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("t", [[3, 500, 999], [[[3, 500] * 16]]], ids=["per sample", "per frame"])
def test_step_noise_follows_index_order(emulated_gpu_backend, layout, noise_dtype, t):
    x, both = (randn(3, channels, 32, 40).contiguous(memory_format=layout) for channels in (2, 4))
    z, t = predict_next_noise(emulated_gpu_backend, x.shape, seed=1, offset=0), torch.tensor(t)
    table, options = LINEAR.get_table(rows.p_step, "epsilon", "learned_range", True), {"clip": 1.0, "learned": True}
    reference = engine.step(table, both.double(), x.double(), t, noise=z.to(noise_dtype), **options)[0]
    engine.step(table, both, x, t, draw=(None, noise_dtype), out=x, **options)
    # In bfloat16 a value at a tie may round the other way, but unrounded noise would miss nearly everywhere.
    assert ((x - reference).abs() > 1e-5).sum() <= (0 if noise_dtype is torch.float32 else 5)


@pytest.mark.parametrize("shape", [(3, 2048), (5, 131)])
def test_step_log_prob_and_combine_kernels_draw_same_noise(emulated_gpu_backend, dtype, shape):
    x, table = randn(*shape, dtype=dtype), LINEAR.get_table(rows.p_step, "sample", "fixed_small", False)
    z = predict_next_noise(emulated_gpu_backend, shape).to(dtype)
    reference, size = (
        compute_reference("p_step", LINEAR, x, x, 900, "sample", noise=z),
        4 + z.abs() * torch.finfo(dtype).eps / 1e-5,
    )
    for step in (engine.step, engine.step_with_log_prob):
        predict_next_noise(emulated_gpu_backend, shape)
        assert_within(step(table, x, x, 900, draw=(None, None))[0], reference, size)
    predict_next_noise(emulated_gpu_backend, shape)
    only_noise = Table.from_rows([combination.build_row([combination.Weights([0.0], noise=1.0)])])
    assert_within(engine.combine(only_noise, [x], 0, outputs=[dtype], draw=(None, None))[0], z, 1)


@pytest.mark.parametrize("shape", [(3, 5000), (50, 131)])
def test_backward_redraws_forward_noise(emulated_gpu_backend, shape):
    z, log_var = predict_next_noise(emulated_gpu_backend, shape), torch.zeros(shape, requires_grad=True)
    sample, log_q = df.gaussian_sample(torch.zeros(shape), log_var)
    assert_within(sample, z, 1)
    torch.testing.assert_close(log_q, torch.distributions.Normal(0.0, 1.0).log_prob(z).sum(1))
    assert_within(torch.autograd.grad(2 * sample.sum(), log_var)[0], z, 1)


@pytest.mark.parametrize(("count", "advance"), [(1, 4), (1536, 4), (6144, 4), (6145, 8), (20_000, 16)])
def test_philox_offset_advances_like_torch(count, advance):
    generator = PhiloxGenerator(0, 40)
    assert _native.has_known_layout(generator, 0, 40)
    make_small_gpu_launcher(generator, cpu._BACKEND, None, True).reserve(None, count, torch.float32)
    assert generator.state.offset == 40 + advance


@pytest.mark.parametrize("emulated_gpu_backend", ["cuda-on-host"], indirect=True)  # test_triton.py finds Triton's trap
@pytest.mark.parametrize("t", [-1, 500, 1000, 2**40])
def test_kernel_rejects_unvalidated_timestep(emulated_gpu_backend, t):
    """The timestep changes after the host has seen it, while torch draws the noise."""
    x, timesteps = torch.ones(2, 8), torch.tensor([999, 99])
    call = Call(MIX, (x, None), LINEAR.respace(10).get_table(rows.q_sample), timesteps, (0.0,), (True, False))

    class TimestepMutatingList(list):
        def __len__(self):
            timesteps[1] = t
            return 2

    with pytest.raises(IndexError, match="timestep"):
        emulated_gpu_backend(None).launch(call._replace(draw=(TimestepMutatingList([torch.Generator()] * 2), None)))


def test_python_call_count_is_bounded(emulated_gpu_backend):
    """The Python call count is a proxy for the host time of a small GPU call."""
    x, counts = randn(2, 4, 16, dtype=torch.float16), []
    emulated_gpu_backend(PhiloxGenerator(1, 0))

    def record_call(frame, event, argument):
        file = frame.f_code.co_filename
        if event == "call" and "ddpm_fast" in file and not file.endswith(("formulas.py", "triton_kernels.py")):
            counts[-1] += 1

    for options in ({}, {}, {"out": x}):
        counts.append(0)
        sys.setprofile(record_call)
        try:
            df.p_step(LINEAR, x, x, 500, **options)
        finally:
            sys.setprofile(None)
    assert counts[1] == counts[2] <= 6

"""Shapes, strides, `out=` and memory."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddpm_fast as df
from ddpm_fast.bench.measure import Workload
from tests.support import LINEAR, assert_within, compute_reference, randn


@st.composite
def draw_views(draw, shape, device, dtype):
    """Random values of `shape`, permuted, padded, offset and stepped in memory, or broadcast."""
    order = draw(st.permutations(range(len(shape))) | st.just(list(range(len(shape)))))
    slices = [draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (0, 2)])) for _ in shape]
    base = randn(*(slices[d][0] + shape[d] * slices[d][1] for d in order), device=device, dtype=dtype)
    view = base.permute([order.index(d) for d in range(len(shape))])[tuple(slice(a, None, b) for a, b in slices)]
    return view[:1].expand(shape) if shape and draw(st.integers(0, 5)) == 0 else view


@given(st.data())
def test_any_layout_gives_the_contiguous_result(device, data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=0, max_size=5)))
    dtypes = data.draw(
        st.sampled_from([[torch.float32] * 3, [torch.bfloat16] * 3, [torch.float32, torch.float16, torch.bfloat16]])
    )
    x, m, z = (data.draw(draw_views(shape, device, dtype)) for dtype in dtypes)
    t = torch.randint(0, 1000, shape[:1], device=device) if data.draw(st.booleans()) else 400
    result = df.p_step(LINEAR, m, x, t, "sample", noise=z)
    size = compute_reference("p_step", LINEAR, m.abs(), x.abs(), t, "sample", noise=z.abs())
    assert_within(result, compute_reference("p_step", LINEAR, m, x, t, "sample", noise=z), size)
    if shape:
        reference = compute_reference("gaussian_kl", x, m, z, 0.5)
        assert_within(df.gaussian_kl(x, m, z, 0.5), reference, reference)


@pytest.mark.parametrize("shape", [(2, 3, 32, 40), (3, 4, 5, 6, 7), (700, 3, 2, 1)])
@pytest.mark.parametrize("drawn", [False, True])
def test_channels_last_halves(device, dtype, shape, drawn):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = randn(*shape, device=device, dtype=dtype)
    both = torch.cat([x.flip(0), x.flip(1)], 1)
    t = torch.randint(0, 1000, shape[:1], device=device)
    results = []
    for a, b in ((both, x), (both.contiguous(memory_format=layout), x.contiguous(memory_format=layout))):
        torch.manual_seed(1)
        results.append(df.p_step(LINEAR, a, b, t, "sample", "learned_range", noise=None if drawn else b))
    assert results[1].is_contiguous(memory_format=layout) or df.backends.choose_backend(device, dtype).name == "torch"
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("width", [15, 16, 33, 61, 2500])
def test_padded_rows(fast_device, dtype, width):
    memory = randn(3, 3, 50, width + 3, device=fast_device, dtype=dtype)
    before, (x, z, out) = memory.clone(), memory[..., :width]
    reference = df.q_sample(LINEAR, x.contiguous(), 500, noise=z.contiguous())
    assert torch.equal(df.q_sample(LINEAR, x, 500, noise=z, out=out), reference)
    assert torch.equal(memory[..., width:], before[..., width:])


@pytest.mark.parametrize("shape", [(0,), (0, 3, 4), (2, 0, 4)])
def test_empty_data(device, shape):
    x, t = torch.empty(shape, device=device), torch.zeros(shape[0], dtype=torch.long, device=device)
    assert df.p_step(LINEAR, x, x, t).shape == df.q_sample(LINEAR, x, 5).shape == shape
    assert df.ddim_step(LINEAR, x, x, t, clip=df.Threshold()).shape == shape
    assert df.vlb_term(LINEAR, x, x, x, t).tolist() == [0] * shape[0]


@pytest.mark.parametrize("alias", range(3))
def test_out_may_be_any_input(device, alias):
    inputs = list(randn(3, 2, 3000, device=device))
    reference = df.p_step(LINEAR, inputs[0], inputs[1], 500, noise=inputs[2], return_x0=True)
    results = df.p_step(LINEAR, inputs[0], inputs[1], 500, noise=inputs[2], return_x0=True, out=inputs[alias])
    assert results[0] is inputs[alias]
    assert all(map(torch.equal, results, reference))


def test_out_may_overlap_an_input_in_part(device):
    memory, z = randn(5001, device=device), randn(5000, device=device)
    reference = df.q_sample(LINEAR, memory[:-1], 500, noise=z)
    assert torch.equal(df.q_sample(LINEAR, memory[:-1], 500, noise=z, out=memory[1:]), reference)


def test_out_writes_nothing_out_of_bounds(device, dtype):
    x, memory = randn(3, 37, device=device, dtype=dtype), torch.zeros(3, 40, device=device, dtype=dtype)
    df.q_sample(LINEAR, x, 500, noise=x, out=memory[:, :37])
    assert torch.equal(memory[:, :37], df.q_sample(LINEAR, x, 500, noise=x)) and not memory[:, 37:].any()


def test_out_invalidates_what_autograd_saved(device):
    x, weight = randn(4, device=device), randn(4, device=device).requires_grad_()
    loss = (x * weight).sum()
    df.q_sample(LINEAR, x, 5, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lazily_negated_view_keeps_its_sign(device):
    x, z = randn(2, 6, device=device)
    negated = torch.complex(x, x).conj().imag
    torch.testing.assert_close(df.q_sample(LINEAR, negated, 5, noise=z), df.q_sample(LINEAR, -x, 5, noise=z))
    torch.testing.assert_close(df.q_sample(LINEAR, x, 5, noise=z, out=negated), df.q_sample(LINEAR, x, 5, noise=z))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_step_allocates_its_output_and_nothing_more(any_device, layout):
    x, both = (randn(8, channels, 64, 64, device=any_device).contiguous(memory_format=layout) for channels in (4, 8))
    workload = Workload(lambda both, x: df.p_step(LINEAR, both, x, 500, variance="learned", clip=1.0), [[both, x]])
    workload()
    assert workload.measure_peak_bytes() == x.nbytes


@pytest.mark.slow
def test_more_elements_than_int32_holds(any_device):
    count = 2**31 + 4096
    if any_device.type == "cpu" and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 3 * 2 * count:
        pytest.skip("needs 13 GB")
    x = torch.ones(2, count // 2, dtype=torch.bfloat16, device=any_device)
    x[1, -1] = 4
    t = torch.tensor([0, 300], device=any_device)
    df.q_sample(LINEAR, x, t, noise=x.new_zeros(()).expand(x.shape), out=x)
    scale = torch.tensor(math.sqrt(LINEAR.alphas_cumprod[300])).bfloat16().item()
    assert x[0, -1] == 1 and x[1, :-1].aminmax() == (scale, scale) and x[1, -1] == 4 * scale
    first, last = x[0, 0].item(), x[1, -1].item()
    df.q_step(df.Schedule([0.75]), x, 0, noise=x, out=x)  # as one long sample
    factor = 0.5 + math.sqrt(0.75)
    assert (x[0, 0].item(), x[1, -1].item()) == pytest.approx((first * factor, last * factor), rel=2**-8)


@pytest.mark.parametrize("shape", [(5, 2, 3, 50), (2, 3, 40, 61), (1, 1, 3, 4100)])
def test_padded_rows_with_drawn_noise_a_timestep_per_sample_and_sums(fast_device, dtype, shape):
    x, m = randn(2, *shape[:-1], shape[-1] + 3, device=fast_device, dtype=dtype)[..., : shape[-1]]
    t, results = torch.randint(1, 1000, shape[:1], device=fast_device), []
    for pair in ((m, x), (m.contiguous(), x), (m.contiguous(), x.contiguous())):
        torch.manual_seed(1)
        results.append(df.p_step(LINEAR, *pair, t, "sample", return_log_prob=True))
    for x_prev, log_prob in results[:2]:
        assert torch.equal(x_prev, results[2][0])
        torch.testing.assert_close(log_prob, results[2][1])

"""Same seed, same noise as torch.randn, and the same generator state afterwards."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpm_fast as df
from ddpm_fast import backends
from ddpm_fast.backends import noise
from tests.support import LINEAR, assert_within, randn


def draw_noise(shape, dtype, device, generator, t=500):
    return df.training_pair(LINEAR, torch.zeros(shape, dtype=dtype, device=device), t, generator=generator)[1]


def make_generator_pair(device, seed=3):
    return [torch.Generator(device).manual_seed(seed) for _ in range(2)]


def assert_follows_torch(shape, dtype, device, fused_generator, torch_generator, t=500):
    assert_within(
        draw_noise(shape, dtype, device, fused_generator, t),
        torch.randn(shape, dtype=dtype, device=device, generator=torch_generator),
        1,
    )
    assert torch.equal(fused_generator.get_state(), torch_generator.get_state())


def test_kernels_draw_without_torch_randn(fast_device, dtype):
    """So that the fallback to torch.randn can't make the rest of this file pass."""
    choice = backends.choose_backend(fast_device, dtype)
    if choice.name == "torch" or not noise.is_noise_stream_supported(fast_device, dtype):
        pytest.skip("torch.randn draws here by design")
    for _ in range(2):  # the second takes the fast path
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            z = draw_noise((5000,), dtype, fast_device, None)
        assert not {"aten::normal_", "aten::randn"} & {event.name for event in profiler.events()}
        assert z.float().std().item() == pytest.approx(1, abs=0.05)


@settings(max_examples=60)
@given(
    samples=st.sampled_from([1, 2, 3, 50]),
    length=st.integers(1, 40) | st.integers(600, 5000) | st.sampled_from([1024, 1248, 2048, 4096, 4097]),
    earlier=st.sampled_from([0, 1, 5, 15, 16, 608, 623, 624, 625, 1247]),
    count=st.sampled_from([1, 2, 3, 7]),
    seed=st.integers(0, 2**64 - 1),
)
def test_noise_matches_torch_for_any_size_state_and_thread_count(
    fast_device, dtype, threads, samples, length, earlier, count, seed
):
    threads(count)
    fused_generator, torch_generator = make_generator_pair(fast_device, seed)
    for generator in (fused_generator, torch_generator):
        torch.rand(earlier, device=fast_device, generator=generator)
        torch.randn(earlier % 2, device=fast_device, generator=generator)  # leaves a cached normal on the CPU
    for t in (500, torch.arange(samples)):
        assert_follows_torch((samples, length), dtype, fast_device, fused_generator, torch_generator, t)


def test_generator_state_matches_at_every_block_offset(dtype):
    fused_generator, torch_generator = make_generator_pair("cpu")
    for count in (*range(1, 700), *range(2040, 2700)):
        assert_follows_torch((count,), dtype, "cpu", fused_generator.manual_seed(0), torch_generator.manual_seed(0))


@pytest.mark.parametrize("shape", [(3_000_001,), (5, 3, 256, 256)])
def test_large_draws(fast_device, dtype, shape):
    assert_follows_torch(
        shape, dtype, fast_device, *make_generator_pair(fast_device), torch.arange(5) if len(shape) > 1 else 5
    )


@pytest.mark.parametrize("shape", [(2, 5), (2, 40), (4, 3, 32, 32)])
def test_each_op_uses_default_generator(fast_device, dtype, shape):
    x = randn(*shape, device=fast_device, dtype=dtype)
    ops = [
        lambda **noise: df.q_step(LINEAR, x, 500, **noise),
        lambda **noise: df.p_step(LINEAR, x, x, 500, "sample", **noise),
        lambda **noise: df.p_step(LINEAR, x.float(), x, 500, "sample", **noise),
        lambda **noise: df.ddim_step(LINEAR, x, x, 500, 0.5, "sample", **noise),
        lambda **noise: df.gaussian_sample(x, 0.0, **noise)[0],
    ]
    for op in ops:
        torch.manual_seed(5)
        result, following = op(), torch.rand(3, device=fast_device)
        torch.manual_seed(5)
        z = torch.randn(shape, dtype=result.dtype, device=fast_device)
        assert_within(result, op(noise=z), 1 + z.abs().double() * (torch.finfo(result.dtype).eps / 1e-5))
        assert torch.equal(following, torch.rand(3, device=fast_device))


@pytest.mark.parametrize("length", [10, 20_000])
def test_a_generator_per_sample_makes_a_sample_independent_of_its_batch(device, length):
    x, t = randn(3, length, device=device), torch.tensor([5, 500, 900])
    arguments = {"prediction": "sample", "clip": df.Threshold(0.9)}
    generators = [torch.Generator(device).manual_seed(i) for i in range(3)]
    together = df.p_step(LINEAR, 2 * x, x, t, generator=generators, **arguments)
    for i, generator in enumerate(generators):
        alone = torch.Generator(device).manual_seed(i)
        z = torch.randn(1, length, device=device, generator=alone)
        assert_within(
            together[i : i + 1], df.p_step(LINEAR, 2 * x[i : i + 1], x[i : i + 1], t[i], noise=z, **arguments), 1
        )
        assert torch.equal(generator.get_state(), alone.get_state())


def test_threads_that_share_a_generator_split_its_stream(any_device):
    fused_generator, torch_generator = make_generator_pair(any_device)
    with ThreadPoolExecutor(4) as pool:
        checksums = list(
            pool.map(
                lambda _: draw_noise((40_000,), torch.float32, any_device, fused_generator)[:4].sum().item(), range(200)
            )
        )
    sequential = [
        torch.randn(40_000, device=any_device, generator=torch_generator)[:4].sum().item() for _ in range(200)
    ]
    assert sorted(checksums) == pytest.approx(sorted(sequential), abs=4e-5)
    assert torch.equal(fused_generator.get_state(), torch_generator.get_state())


@pytest.mark.gpu
def test_a_cpu_generator_with_gpu_data():
    fused_generator, torch_generator = make_generator_pair("cpu")
    assert_within(
        draw_noise((5000,), torch.float32, "cuda", fused_generator), torch.randn(5000, generator=torch_generator), 1
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        z = draw_noise((5000,), torch.float32, "cuda", fused_generator)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_within(z, torch.randn(5000, generator=torch_generator), 1)
    assert torch.equal(fused_generator.get_state(), torch_generator.get_state())


@pytest.mark.gpu
def test_a_draw_past_two_gigabytes():
    count, (fused_generator, torch_generator) = math.ceil(2**31 / 4) + 1000, make_generator_pair("cuda")
    assert torch.equal(
        draw_noise((count,), torch.float32, "cuda", fused_generator),
        torch.randn(count, device="cuda", generator=torch_generator),
    )
    assert torch.equal(fused_generator.get_state(), torch_generator.get_state())


@pytest.mark.parametrize(
    "shape",
    [
        (1, 4, 64, 64),
        (5, 3, 19, 19),
        (1, 3, 211, 223),
        (3, 8, 33, 47),
        (2, 16, 3, 31, 37),
        (7, 5, 41, 53),
        (3, 128, 13, 17),
        (2, 129, 8, 8),
    ],
    ids=str,
)
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_channels_last_draws_equal_contiguous_draws(fast_device, dtype, threads, shape, thread_count):
    """The CPU kernels iterate in memory order and transpose the noise. Threads split samples and pixels."""
    threads(thread_count)
    x, output = (randn(*shape, device=fast_device, dtype=dtype) for _ in range(2))
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    for t, output_dtype in ((500, dtype), (torch.arange(shape[0]) * 100 + 1, torch.bfloat16)):
        generators, results = make_generator_pair(fast_device), []
        for memory_format, generator in zip((torch.contiguous_format, layout), generators, strict=True):
            torch.rand(5, device=fast_device, generator=generator)
            inputs = (
                output.to(output_dtype).contiguous(memory_format=memory_format),
                x.clone(memory_format=memory_format),
            )
            pair = df.training_pair(LINEAR, inputs[1], t, generator=generator)
            results.append((*pair, df.p_step(LINEAR, *inputs, t, clip=1.0, generator=generator)))
        tolerances = {"rtol": 0, "atol": 0} if fast_device.type == "cpu" else {}
        torch.testing.assert_close(*results, **tolerances)
        assert torch.equal(*(generator.get_state() for generator in generators))

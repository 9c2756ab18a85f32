"""The ops against the reference, on every backend."""

import itertools
import math

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.reference.steps import Step
from tests.support import (
    LINEAR,
    PREDICTIONS,
    SCHEDULES,
    VARIANCES,
    assert_within,
    compute_reference,
    randn,
    to_float64_array,
)

parametrize_schedules = pytest.mark.parametrize("s", SCHEDULES.values(), ids=SCHEDULES)


def make_timestep_batch(s, device, dtype, count):
    """A sample per timestep, and `count` tensors of data."""
    t = torch.tensor(s.timesteps, device=device)
    return t, *(randn(len(t), 2, 4, device=device, dtype=dtype) for _ in range(count))


@parametrize_schedules
def test_forward_ops(s, device, dtype):
    t, x, z = make_timestep_batch(s, device, dtype, 2)
    for name in ("q_step", "q_sample"):
        size = compute_reference(name, s, x.abs(), t, noise=z.abs())
        assert_within(getattr(df, name)(s, x, t, noise=z), compute_reference(name, s, x, t, noise=z), size)
    for prediction in PREDICTIONS:
        (x_t, target), reference = (
            df.training_pair(s, x, t, prediction, noise=z),
            compute_reference("training_pair", s, x, t, prediction, noise=z),
        )
        assert_within(x_t, reference[0], size)
        assert_within(
            target,
            reference[1],
            compute_reference("q_sample", s, z.abs(), t, noise=x.abs()) * (prediction == "v_prediction"),
        )


def iter_step_options(s):
    for prediction, clip, scale in itertools.product(PREDICTIONS, (None, (-1.0, 0.8)), (None, 7.5)):
        if not (s.alphas_cumprod[-1] == 0 and prediction == "epsilon" and clip is None):
            yield prediction, clip, scale


def compute_x0_size(s, t, x, m, uncond, prediction, clip, scale):
    """The size of the terms that make x0. Where the clip certainly applies, that is the bound."""
    step, x, m, uncond = (
        Step(s, t.cpu(), to_float64_array(x)),
        to_float64_array(x),
        to_float64_array(m),
        to_float64_array(uncond),
    )
    guided, terms = (
        (m, abs(m)) if scale is None else (uncond + scale * (m - uncond), abs(uncond) + scale * (abs(m) + abs(uncond)))
    )
    signal, noise = np.sqrt(step.abar), np.sqrt(1 - step.abar)
    size = {
        "epsilon": (abs(x) + noise * terms) / np.maximum(signal, 1e-300),
        "v_prediction": signal * abs(x) + noise * terms,
        "sample": terms,
    }[prediction]
    if clip is not None:
        size = np.where(abs(step.estimate_x0(guided, x, prediction, None)) > 1 + 1e-5 * size, 1, size)
    return step, size


@parametrize_schedules
def test_p_step(s, device, dtype):
    t, x, m, v, uncond, z = make_timestep_batch(s, device, dtype, 5)
    for (prediction, clip, scale), variance in itertools.product(iter_step_options(s), VARIANCES):
        output = torch.cat([m, v], 1) if variance.startswith("learned") else m
        options = {"noise": z, "return_x0": True} | ({"uncond": uncond, "guidance_scale": scale} if scale else {})
        x_prev, x0 = df.p_step(s, output, x, t, prediction, variance, clip, **options)
        reference = compute_reference("p_step", s, output, x, t, prediction, variance, clip, **options)
        step, size = compute_x0_size(s, t, x, m, uncond, prediction, clip, scale)
        noise = reference[0] - step.posterior_mean(reference[1], to_float64_array(x))
        assert_within(x0, reference[1], size)
        assert_within(x_prev, reference[0], step.posterior_mean(size, abs(to_float64_array(x))) + abs(noise))


@parametrize_schedules
def test_ddim_step(s, device, dtype):
    t, x, m, uncond, z = make_timestep_batch(s, device, dtype, 4)
    for (prediction, clip, scale), eta in zip(iter_step_options(s), itertools.cycle((0.0, 0.4, 1.0)), strict=False):
        options = {"noise": z, "return_x0": True} | ({"uncond": uncond, "guidance_scale": scale} if scale else {})
        options["noise"] = z if eta else None
        x_prev, x0 = df.ddim_step(s, m, x, t, eta, prediction, clip, **options)
        reference = compute_reference("ddim_step", s, m, x, t, eta, prediction, clip, **options)
        step, size = compute_x0_size(s, t, x, m, uncond, prediction, clip, scale)
        epsilon = (abs(to_float64_array(x)) + np.sqrt(step.abar) * size) / np.sqrt(1 - step.abar)
        assert_within(x0, reference[1], size)
        terms = np.sqrt(step.abar_prev) * size + np.sqrt(1 - step.abar_prev) * epsilon
        assert_within(x_prev, reference[0], terms + eta * np.sqrt(step.posterior_variance) * abs(to_float64_array(z)))


@pytest.mark.parametrize("length", [1, 3, 4, 5, 7, 8, 9])
def test_many_tiny_samples(device, dtype, length):
    t, (m, x, z) = torch.randint(0, 1000, (2101,), device=device), randn(3, 2101, length, device=device, dtype=dtype)
    for name, arguments in (("q_sample", (x, t)), ("p_step", (m, x, t, "sample"))):
        size = compute_reference(
            name, LINEAR, *(a.abs() if isinstance(a, torch.Tensor) else a for a in arguments), noise=z.abs()
        )
        assert_within(
            getattr(df, name)(LINEAR, *arguments, noise=z), compute_reference(name, LINEAR, *arguments, noise=z), size
        )
    reference = compute_reference("mse_loss", LINEAR, m, x, t, weights="min_snr", reduction="none")
    assert_within(df.mse_loss(LINEAR, m, x, t, weights="min_snr", reduction="none"), reference, reference)
    assert_within(df.gaussian_kl(m, x), reference := compute_reference("gaussian_kl", m, x), reference)
    size = x.abs() + m.abs() + z.abs()
    for name, arguments in (("training_pair", (x, t, "v_prediction")), ("ddim_step", (m, x, t, 0.5, "v_prediction"))):
        results, references = (
            getattr(df, name)(LINEAR, *arguments, noise=z),
            compute_reference(name, LINEAR, *arguments, noise=z),
        )
        assert_within(*((results[1], references[1]) if name == "training_pair" else (results, references)), size)


def test_ddim_with_eta_one_is_ddpm(any_device):
    s = LINEAR.respace(20)
    t, x, m, z = make_timestep_batch(s, any_device, torch.float32, 3)
    torch.testing.assert_close(df.ddim_step(s, m, x, t, 1, clip=1, noise=z), df.p_step(s, m, x, t, clip=1, noise=z))


@pytest.mark.parametrize("s", [df.Schedule.linear(200), LINEAR.respace([10, 60, 200, 310])], ids=["full", "respaced"])
def test_forward_steps_have_the_closed_forms_mean_and_variance(s, any_device):
    count = 400_000
    x = torch.full((count,), 2.0, device=any_device)
    for t in s.timesteps[::-1]:
        df.q_step(s, x, t, out=x)
    signal = s.alphas_cumprod[s.timesteps[0]]
    assert x.mean().item() == pytest.approx(2 * math.sqrt(signal), abs=4 * math.sqrt((1 - signal) / count))
    assert x.var().item() == pytest.approx(1 - signal, rel=4 * math.sqrt(2 / count))


@pytest.mark.parametrize("dtypes", list(itertools.permutations([torch.float32, torch.float16, torch.bfloat16]))[::2])
@pytest.mark.parametrize("width", [8, 7])
def test_mixed_dtypes_promote(device, dtypes, width):
    x, m, z = (randn(3, 2, width, device=device, dtype=dtype) for dtype in dtypes)
    x_prev = df.p_step(LINEAR, m, x, 500, "sample", noise=z)
    assert x_prev.dtype == torch.float32
    reference = compute_reference("p_step", LINEAR, m, x, 500, "sample", noise=z)
    assert_within(
        x_prev, reference, compute_reference("p_step", LINEAR, m.abs(), x.abs(), 500, "sample", noise=z.abs())
    )
    assert torch.equal(df.p_step(LINEAR, m, x, 500, "sample", noise=z, out=x), x_prev.to(x.dtype))


def test_float64_keeps_its_precision(any_device):
    t, x, m, z = make_timestep_batch(LINEAR, any_device, torch.float64, 3)
    np.testing.assert_allclose(
        to_float64_array(df.p_step(LINEAR, m, x, t, noise=z)),
        compute_reference("p_step", LINEAR, m, x, t, noise=z),
        atol=1e-10,
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_exactly(device, half):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).to(device)
    zero, keep = torch.zeros_like(values, dtype=torch.float32), df.Schedule([1e-30])
    torch.testing.assert_close(df.q_step(keep, values, 0, noise=zero), values.float(), rtol=0, atol=0, equal_nan=True)
    finite = values[values.isfinite()].float().sort().values
    ties = finite[:-1] / 2 + finite[1:] / 2
    wide = torch.cat(
        [
            ties,
            ties.nextafter(finite[1:]),
            ties.nextafter(finite[:-1]),
            ties.new_tensor([65520, 3.4e38, math.inf, math.nan]),
        ]
    )
    rounded = df.q_step(keep, wide, 0, noise=torch.zeros_like(wide), out=torch.empty_like(wide, dtype=half))
    torch.testing.assert_close(rounded, wide.to(half), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("where", range(3))
def test_nan_propagates(device, dtype, clip, where):
    m, x, z = inputs = randn(3, 2, 21, device=device, dtype=dtype)
    inputs[where, 1, 5] = math.nan
    x_prev, x0 = df.p_step(LINEAR, m, x, 500, clip=clip, noise=z, return_x0=True)
    assert x_prev.isnan().nonzero().tolist() == [[1, 5]]
    assert x0.isnan().nonzero().tolist() == ([[1, 5]] if where < 2 else [])


def test_clip_bounds_an_overflowed_model_output(device):
    x = torch.zeros(1, 4, device=device)
    assert torch.equal(
        df.p_step(LINEAR, x + math.inf, x, 9, clip=1.0, noise=x), df.p_step(LINEAR, x + 1e9, x, 9, clip=1.0, noise=x)
    )


def test_half_precision_uses_float32_coefficients(device):
    one = torch.ones(1, 8, device=device)
    assert df.q_sample(LINEAR, 0 * one.bfloat16(), 0, noise=one.bfloat16())[0, 0].item() == pytest.approx(
        0.01, rel=2**-8
    )
    zero = 0 * one.half()
    assert df.p_step(SCHEDULES["cosine"], zero, 3.5 + zero, 999, noise=zero)[0, 0].item() == pytest.approx(
        110.7, abs=0.07
    )


@pytest.mark.parametrize("variance", VARIANCES)
def test_last_step_adds_no_noise_but_draws(fast_device, variance):
    x, generator = randn(2, 1, 2000, device=fast_device), torch.Generator(fast_device)
    m = torch.cat([x, x * 0 + 1000], 1) if variance.startswith("learned") else x
    assert torch.equal(df.p_step(LINEAR, m, x, 0, "sample", variance, generator=generator.manual_seed(1)), x)
    after = generator.get_state()
    torch.randn(x.shape, device=fast_device, generator=generator.manual_seed(1))
    assert torch.equal(after, generator.get_state())


def test_ddim_at_eta_zero_draws_nothing():
    before, x = torch.get_rng_state(), torch.ones(4, 1000)
    df.ddim_step(LINEAR, x, x, 5)
    df.ddim_step(LINEAR, x, x, 5, eta=0.0, generator=torch.default_generator)  # as a sweep over eta would
    assert torch.equal(torch.get_rng_state(), before)


def test_every_form_of_timestep(device):
    x, z = randn(2, 3, 5, device=device)
    same = torch.full((3,), 70)
    forms = [
        np.int64(70),
        torch.tensor(70),
        torch.tensor([70]),
        same,
        same.int(),
        same.to(torch.uint8),
        [70] * 3,
        same.numpy(),
    ]
    forms += [
        torch.tensor(70, device=device),
        same.to(device),
        torch.tensor([70, 1] * 3, device=device)[::2],
        same[:1].to(device).expand(3),
    ]
    for t in forms:
        assert torch.equal(df.q_sample(LINEAR, x, t, noise=z), df.q_sample(LINEAR, x, 70, noise=z))


@pytest.mark.parametrize("shape", [(3, 1), (3, 2), (2, 3, 50), (2, 3, 40, 41)])
@pytest.mark.parametrize(("ratio", "most"), [(0.995, math.inf), (0.5, 1.5), (0.0, 9.0), (1.0, 9.0), (0.9, 1.0)])
def test_dynamic_thresholding(device, shape, ratio, most):
    m, x, z = 3 * randn(3, *shape, device=device)
    arguments = (
        LINEAR,
        m,
        x,
        torch.tensor([5, 300, 900][: shape[0]]),
        "v_prediction",
        "fixed_small",
        df.Threshold(ratio, most),
    )
    results = df.p_step(*arguments, noise=z, return_x0=True)
    for result, reference in zip(
        results, compute_reference("p_step", *arguments, noise=z, return_x0=True), strict=True
    ):
        assert_within(result, reference, 1 + x.abs())

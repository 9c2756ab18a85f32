"""Euler and DPM-Solver++ 2M: against the reference, and on Gaussian data, whose exact solution is known."""

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast import engine
from tests.support import LINEAR, randn, to_float64_array

SHAPE, MEAN, DEVIATION = (3, 40), 0.5, 0.6
PROCESSES = {
    "epsilon": (LINEAR.respace(7), "epsilon"),
    "sample": (df.Schedule.cosine().respace(5), "sample"),
    "zero-snr": (df.Schedule.scaled_linear(zero_terminal_snr=True).respace(6), "v_prediction"),
    "flow": (df.Flow(3.0).respace(6), None),
    "one step": (df.Flow(3.0).respace(1), None),
}


def compute_levels(process, t):
    """α and σ at the timesteps t."""
    if isinstance(process, df.Flow):
        return 1 - t, t
    return np.sqrt(process.alphas_cumprod[t]), np.sqrt(1 - process.alphas_cumprod[t])


def run_network(x, t, shift=0.0):
    return (x * 0.7 + shift).tanh() + t.to(x.dtype)[:, None].sin() / 10


@pytest.mark.parametrize("sampler", ["dpmpp_2m", "dpmpp_2m_sde"])
@pytest.mark.parametrize("clip", [None, 0.8, df.Threshold(0.9)], ids=str)
@pytest.mark.parametrize("name", PROCESSES)
def test_dpmpp_matches_reference(any_device, name, clip, sampler):
    process, prediction = PROCESSES[name]
    alphas, sigmas = (
        np.append(a, end) for a, end in zip(compute_levels(process, process.timesteps), (1, 0), strict=True)
    )

    def denoise(x, i):
        t = torch.tensor(process.timesteps[[i]]).float()
        cond, uncond = (run_network(torch.from_numpy(x), t, shift).numpy() for shift in (0.3, -0.2))
        m, a, s = uncond + 2.5 * (cond - uncond), alphas[i], sigmas[i]
        x0 = (
            (x - s * m) / a
            if prediction == "epsilon"
            else {"sample": m, None: x - s * m}.get(prediction, a * x - s * m)
        )
        if isinstance(clip, df.Threshold):
            bound = np.quantile(np.abs(x0), 0.9, axis=1, keepdims=True).clip(min=1)
            return x0.clip(-bound, bound) / bound
        return x0 if clip is None else x0.clip(-clip, clip)

    guidance = {"cond": {"shift": 0.3}, "uncond": {"shift": -0.2}, "guidance_scale": 2.5}
    options = {"sampler": sampler, "prediction": prediction, "clip": clip, "device": any_device, **guidance}
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        torch.manual_seed(1)
        result = df.sample(run_network, process, SHAPE, dtype=dtype, **options)
        torch.manual_seed(1)
        z, *noises = (to_float64_array(torch.randn(SHAPE, device=any_device, dtype=dtype)) for _ in alphas)
        expected = df.reference.dpmpp_2m(denoise, z, alphas, sigmas, noises=noises if "sde" in sampler else None)
        np.testing.assert_allclose(to_float64_array(result), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("algorithm", ["dpmsolver++", "sde-dpmsolver++"])
def test_dpmpp_matches_diffusers(algorithm):
    diffusers, results = pytest.importorskip("diffusers"), []
    scheduler = diffusers.DPMSolverMultistepScheduler(algorithm_type=algorithm, prediction_type="v_prediction")
    scheduler.set_timesteps(8)
    settings = {"sampler": "dpmpp_2m_sde" if "sde" in algorithm else "dpmpp_2m", "prediction": "v_prediction"}
    for process, options in ((scheduler, {}), (LINEAR.respace(scheduler.timesteps.tolist()), settings)):
        torch.manual_seed(1)
        results.append(df.sample(run_network, process, SHAPE, **options))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def make_ideal_model(process):
    """The best model of N(MEAN, DEVIATION²): it predicts x0, or a flow's velocity."""

    def predict(x, t):
        alpha, sigma = compute_levels(process, t[0].item())
        x0 = MEAN + alpha * DEVIATION**2 / ((alpha * DEVIATION) ** 2 + sigma**2) * (x - alpha * MEAN)
        return (x - x0) / sigma if isinstance(process, df.Flow) else x0

    return predict


def make_process(kind, steps):
    if kind == "flow":
        return df.Flow().respace(steps), {}
    signal = 1 / (1 + np.exp(np.linspace(-16, 10, steps)))  # even in log SNR
    return df.Schedule(1 - signal / np.append(1, signal[:-1])), {"prediction": "sample"}


def estimate_orders(errors):
    return np.log2(np.divide(errors[:-1], errors[1:]))


@pytest.mark.parametrize(
    ("kind", "sampler", "order"),
    [("flow", "euler", 1), ("flow", "dpmpp_2m", 2), ("schedule", "ddim", 1), ("schedule", "dpmpp_2m", 2)],
)
def test_order_of_convergence(kind, sampler, order):
    z, errors = torch.linspace(-2, 2, 5, dtype=torch.float64)[None], []
    for steps in (64, 128, 256):
        process, options = make_process(kind, steps)
        alpha, sigma = compute_levels(process, process.timesteps[0])
        exact = MEAN + DEVIATION * (z - alpha * MEAN) / np.hypot(alpha * DEVIATION, sigma)
        errors.append(
            (df.sample(make_ideal_model(process), process, noise=z, sampler=sampler, **options) - exact).abs().max()
        )
    if (kind, order) == ("flow", 2):  # even steps in t are long in log SNR at the ends, and add up to log(n) / n²
        errors = np.divide(errors, np.log([64, 128, 256]))
    np.testing.assert_allclose(estimate_orders(errors), order, atol=0.1)


@pytest.mark.parametrize("kind", ["flow", "schedule"])
def test_sde_converges_in_distribution_at_second_order(kind, monkeypatch):
    """The result is linear in its noises. Giving each its own element yields its exact mean and variance."""
    combine, errors = engine.combine, []
    for steps in (64, 128, 256):
        process, options = make_process(kind, steps)
        alpha, sigma = compute_levels(process, process.timesteps[0])
        units = iter(torch.eye(steps + 2, dtype=torch.float64)[:, None])
        start = alpha * MEAN + np.hypot(alpha * DEVIATION, sigma) * next(units)
        monkeypatch.setattr(
            engine, "combine", lambda *a, noise, draw, units=units, **k: combine(*a, noise=next(units), **k)
        )
        (x,) = df.sample(make_ideal_model(process), process, noise=start, sampler="dpmpp_2m_sde", **options)
        assert x[-1].item() == pytest.approx(MEAN, abs=1e-9)
        errors.append(abs((x - x[-1]).norm() - DEVIATION))
    np.testing.assert_allclose(estimate_orders(errors), 2, atol=0.3)


def test_guided_step_is_one_launch(monkeypatch):
    launches, combine = [], engine.combine
    monkeypatch.setattr(engine, "combine", lambda *a, **k: launches.append(1) or combine(*a, **k))
    monkeypatch.delattr(engine, "step")
    df.sample(run_network, LINEAR.respace(5), SHAPE, sampler="dpmpp_2m_sde", uncond={"shift": 1}, guidance_scale=3)
    assert len(launches) == 5


def test_dpmpp_starts_from_an_image_without_history():
    flow, (image, z) = df.Flow(2.0).respace(8), randn(2, *SHAPE)
    result, t = df.sample(run_network, flow, image=image, noise=z, strength=0.5, sampler="dpmpp_2m"), flow.timesteps[4]
    rest = flow.respace(flow.timesteps[4:])
    torch.testing.assert_close(result, df.sample(run_network, rest, noise=(1 - t) * image + t * z, sampler="dpmpp_2m"))


def test_dpmpp_clips_epsilon_prediction_at_zero_snr():
    schedule = df.Schedule.linear(zero_terminal_snr=True).respace(4)
    with pytest.raises(df.TimestepError, match="zero SNR"):
        df.sample(run_network, schedule, SHAPE, sampler="dpmpp_2m")
    z, seen = randn(*SHAPE), []
    for sampler in ("ddim", "dpmpp_2m"):
        df.sample(run_network, schedule, noise=z, sampler=sampler, clip=1.0, callback=lambda step, t, x: seen.append(x))
    torch.testing.assert_close(seen[4], seen[0])


def test_dpmpp_when_x0_overflows_float32():
    schedule, z = df.Schedule.linear(20000).respace(40), randn(*SHAPE)
    assert schedule.alphas_cumprod[-1] ** -0.5 > torch.finfo(torch.float32).max
    seen = []
    for x in (z, z.double()):
        df.sample(lambda x, t: x / 2, schedule, noise=x, sampler="dpmpp_2m", callback=lambda _, t, x: seen.append(x))
    torch.testing.assert_close(seen[2].double(), seen[42], rtol=1e-5, atol=0)


@pytest.mark.parametrize("offset", [0, 1])
def test_dpmpp_ends_on_the_schedules_final_level(offset):
    scheduler = pytest.importorskip("diffusers").DDIMScheduler(set_alpha_to_one=False, steps_offset=offset)
    scheduler.set_timesteps(10)
    schedule, (x0, z) = df.Schedule.from_scheduler(scheduler), randn(2, *SHAPE, dtype=torch.float64)
    result = df.sample(lambda x, t: x0, schedule, image=x0, noise=z, sampler="dpmpp_2m", prediction="sample")
    final = schedule.final_alpha_cumprod
    torch.testing.assert_close(result, final**0.5 * x0 + (1 - final) ** 0.5 * z)

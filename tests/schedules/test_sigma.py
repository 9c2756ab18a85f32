"""`SigmaSchedule` and its samplers."""

import math
import pickle

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.graphs.fake_cuda import gpu  # noqa: F401
from tests.support import randn, to_float64_array

SHAPE, SCHEDULE = (3, 21), df.SigmaSchedule.karras(4, 0.05, 20.0)
GUIDANCE = {"cond": {"shift": 0.3}, "uncond": {"shift": -0.2}, "guidance_scale": 2.5}
parametrize_samplers = pytest.mark.parametrize(
    "sampler", ["euler", "euler_ancestral", "heun", "dpmpp_2m", "dpmpp_2m_sde"]
)


def run_denoiser(x, sigma, shift=0.0):
    return (x / (1 + sigma[:, None]) + shift).tanh().to(x.dtype)


def compute_reference(sampler, x, sigmas, noises, clip=None):
    def denoise(x, sigma):
        cond, uncond = (np.tanh(x / (1 + sigma) + shift) for shift in (0.3, -0.2))
        x0 = uncond + 2.5 * (cond - uncond)
        if isinstance(clip, df.Threshold):
            bound = np.quantile(np.abs(x0), clip.ratio, axis=1, keepdims=True).clip(min=1)
            return x0.clip(-bound, bound) / bound
        return x0 if clip is None else x0.clip(-clip, clip)

    noises = noises if sampler in ("euler_ancestral", "dpmpp_2m_sde") else None
    if sampler == "heun":
        return df.reference.sample_heun(denoise, x, sigmas)
    if "euler" in sampler:
        return df.reference.sample_euler(denoise, x, sigmas, noises=noises)
    return df.reference.dpmpp_2m(lambda x, i: denoise(x, sigmas[i]), x, np.ones(len(sigmas)), sigmas, noises=noises)


def draw_noises(device, dtype=torch.float32):
    torch.manual_seed(1)
    noises = [to_float64_array(torch.randn(SHAPE, device=device, dtype=dtype)) for _ in SCHEDULE.sigmas]
    torch.manual_seed(1)
    return noises


@parametrize_samplers
def test_sampler_matches_reference(device, sampler):
    noise, *noises = draw_noises(device)
    result = df.sample(run_denoiser, SCHEDULE, SHAPE, sampler=sampler, device=device, **GUIDANCE)
    expected = compute_reference(sampler, SCHEDULE.sigmas[0] * noise, SCHEDULE.sigmas, noises)
    np.testing.assert_allclose(to_float64_array(result), expected, rtol=1e-4, atol=1e-4)


@parametrize_samplers
@pytest.mark.parametrize(("clip", "start"), [(0.8, 1), (df.Threshold(0.7), 1), (None, 3)], ids=str)
def test_clipped_image_to_image_matches_reference_in_float64(sampler, clip, start):
    image, (noise, *noises) = randn(*SHAPE, dtype=torch.float64), draw_noises("cpu", torch.float64)
    options = {"image": image, "strength": 1 - start / 4, "clip": clip, **GUIDANCE}
    result, sigmas = df.sample(run_denoiser, SCHEDULE, sampler=sampler, **options), SCHEDULE.sigmas[start:]
    expected = compute_reference(sampler, image.numpy() + sigmas[0] * noise, sigmas, noises, clip)
    np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-10)


@parametrize_samplers
def test_graph_matches_eager(gpu, sampler):  # noqa: F811
    results = []
    for graph in (False, True):
        torch.manual_seed(1)
        results.append(df.sample(run_denoiser, SCHEDULE, SHAPE, sampler=sampler, device=gpu.device, graph=graph))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert gpu.replays


def test_sigma_that_overflows_float16_raises():
    schedule, image = df.SigmaSchedule([20291.0, 10.0, 0.0]), randn(*SHAPE, dtype=torch.float16)
    with pytest.raises(ValueError, match="overflows float16 at sigma=20291"):
        df.sample(run_denoiser, schedule, noise=image)
    with pytest.raises(ValueError, match="overflows float16 at sigma=20291"):
        df.invert(run_denoiser, schedule, image)
    assert df.sample(run_denoiser, schedule, image=image, strength=0.5).isfinite().all()


def test_heun_calls_back_after_each_model_call():
    sigmas = []
    schedule = df.SigmaSchedule(torch.tensor([4.0, 2.0, 1.0, 0.0]))
    df.sample(run_denoiser, schedule, SHAPE, sampler="heun", callback=lambda _, sigma, x: sigmas.append(sigma))
    assert sigmas == [4, 2, 2, 1, 1]


@pytest.mark.parametrize("steps", [1, 2, 50])
def test_karras_matches_reference(steps):
    schedule = df.SigmaSchedule.karras(steps, 0.002, torch.tensor(80.0), rho=5)
    np.testing.assert_allclose(schedule.sigmas, df.reference.karras_sigmas(steps, 0.002, 80.0, 5), rtol=1e-12)
    assert schedule.steps == len(schedule.timesteps) == steps


def test_schedule_is_an_immutable_picklable_value():
    assert pickle.loads(pickle.dumps(SCHEDULE)) == SCHEDULE == df.SigmaSchedule(np.array(SCHEDULE.sigmas))
    assert b"cddpm_fast\nSigmaSchedule\n" in pickle.dumps(SCHEDULE, 2)
    with pytest.raises(AttributeError):
        SCHEDULE.sigmas = ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: df.SigmaSchedule(30), "sigmas must be a sequence, got 30"),
        (lambda: df.SigmaSchedule([0.0]), r"at least 2 values, got shape \(1,\)"),
        (lambda: df.SigmaSchedule([2.0, 1.0]), "must end in 0, got 1.0"),
        (lambda: df.SigmaSchedule([2.0, 1.0, 1.0, 0.0]), "got 1.0 then 1.0 at index 1"),
        (lambda: df.SigmaSchedule([math.inf, 0.0]), "got inf then 0.0"),
        (lambda: df.SigmaSchedule([math.nan, 0.0]), "got nan then 0.0"),
        (lambda: df.SigmaSchedule.karras(5, 80.0, 0.002), "got sigma_min=80.0 and sigma_max=0.002"),
        (lambda: df.SigmaSchedule.karras(5, 0.1, 1.0, rho=0), "rho must be positive"),
        (lambda: df.sample(run_denoiser, [1.0, 0.0], SHAPE), r"pass SigmaSchedule\(sigmas\)"),
        (lambda: df.sample(run_denoiser, SCHEDULE, SHAPE, sampler="ddim"), "sampler must be one of 'euler'"),
        (lambda: df.sample(run_denoiser, SCHEDULE, SHAPE, prediction="epsilon"), "model predicts x0"),
        (lambda: df.sample(run_denoiser, SCHEDULE, SHAPE, sampler="heun", noise_scale=0.5), "add no noise"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

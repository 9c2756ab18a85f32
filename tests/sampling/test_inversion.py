"""`invert`: against the reference and diffusers, and by reconstruction."""

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.sampling.test_inpainting import GUIDANCE, SHAPE, compute_levels, run_network
from tests.support import LINEAR, randn, to_float64_array

SCHEDULES = {
    "epsilon": (LINEAR.respace(20), "epsilon"),
    "v-zero-snr": (df.Schedule.scaled_linear(zero_terminal_snr=True).respace(20), "v_prediction"),
    "sample": (df.Schedule.cosine().respace(20), "sample"),
    "flow": (df.Flow(2.0).respace(20), None),
    "sigma": (df.SigmaSchedule.karras(40, 0.05, 40.0), None),
}


@pytest.mark.parametrize("iteration_count", [1, 2])
def test_matches_reference(device, iteration_count):
    schedule, image = LINEAR.respace([0, 100, 400]), randn(*SHAPE, device=device)

    def predict_noise(x, index):
        t = torch.tensor(schedule.timesteps[[index]])
        cond, uncond = (run_network(torch.from_numpy(x), t, shift).numpy() for shift in (0.3, -0.2))
        return uncond + 2.5 * (cond - uncond)

    result = df.invert(run_network, schedule, image, iteration_count=iteration_count, **GUIDANCE)
    levels = compute_levels(schedule)
    expected = df.reference.invert_ddim(predict_noise, to_float64_array(image), *levels, iteration_count)
    np.testing.assert_allclose(to_float64_array(result), expected, rtol=1e-5, atol=1e-5)


def test_matches_diffusers_inverse_scheduler():
    scheduler, image = pytest.importorskip("diffusers").DDIMInverseScheduler(clip_sample=False), randn(*SHAPE)
    scheduler.set_timesteps(10)
    x, timesteps = image, []
    for t in scheduler.timesteps:
        x = scheduler.step(run_network(x, t.expand(len(x))), t, x)[0]
    options = {"iteration_count": 1, "callback": lambda _, t, x: timesteps.append(t)}
    result = df.invert(run_network, LINEAR.respace(10, "leading"), image, **options)
    torch.testing.assert_close(result, x, rtol=1e-4, atol=1e-4)
    assert timesteps == scheduler.timesteps.tolist()


@pytest.mark.parametrize("name", SCHEDULES)
def test_sampling_reconstructs_the_image(name):
    """With the ideal model for data from N(0, 0.6²), whose exact inverse is image / 0.6."""
    (schedule, prediction), image = SCHEDULES[name], 0.6 * randn(*SHAPE)
    alphas, sigmas = compute_levels(schedule)

    def predict(x, t):
        index = np.abs(schedule.timesteps - t[0].item()).argmin()
        alpha, sigma = alphas[index], sigmas[index]
        x0, noise = (weight * x / (0.36 * alpha**2 + sigma**2) for weight in (0.36 * alpha, sigma))
        outputs = {"epsilon": noise, "v-zero-snr": alpha * noise - sigma * x0, "flow": noise - x0}
        return outputs.get(name, x0)

    errors, sampler = [], "ddim" if prediction else "euler"
    for iteration_count in (1, 5):
        noise = df.invert(predict, schedule, image, prediction=prediction, iteration_count=iteration_count)
        result = df.sample(predict, schedule, noise=noise, sampler=sampler, prediction=prediction)
        errors.append((result - image).norm() / image.norm())
    assert errors[0] < 0.15 and errors[1] < errors[0] / 20
    torch.testing.assert_close(noise, image / 0.6, rtol=0.2, atol=0)


@pytest.mark.parametrize("name", ["epsilon", "flow"])
def test_graph_matches_eager(gpu, name):
    image = randn(*SHAPE, device=gpu.device)
    original, options = image.clone(), {"iteration_count": 2, **GUIDANCE}
    results = [df.invert(run_network, SCHEDULES[name][0], image, graph=graph, **options) for graph in (False, True)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert gpu.replays and torch.equal(image, original)


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        ([1.0, 0.0], {}, "invert takes a Schedule, a Flow or a SigmaSchedule, got list"),
        (df.Flow(), {}, "has no steps yet"),
        (df.Flow().respace(2), {"prediction": "epsilon"}, "prediction='epsilon' would have no effect"),
        (LINEAR, {"iteration_count": 0}, "iteration_count must be at least 1, got 0"),
        (LINEAR, {"image": None}, "image must be a tensor, got NoneType"),
        (df.Schedule.linear(zero_terminal_snr=True), {}, "timestep 999 has zero SNR"),
    ],
)
def test_invalid_arguments_raise(schedule, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        df.invert(run_network, schedule, **{"image": randn(*SHAPE), **options})

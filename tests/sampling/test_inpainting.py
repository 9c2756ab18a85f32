"""`sample(image=, mask=)`: against the reference, diffusers' inpainting loop and an exact conditional distribution."""

import math

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.engine.test_torch_ops import Recorder
from tests.support import LINEAR, randn, to_float64_array

SHAPE = (2, 4, 4, 4)
SCHEDULE, FLOW, SIGMAS = LINEAR.respace(4), df.Flow(3.0).respace(4), df.SigmaSchedule.karras(4, 0.1, 10.0)
V = {"prediction": "v_prediction"}
GUIDANCE = {"cond": {"shift": 0.3}, "uncond": {"shift": -0.2}, "guidance_scale": 2.5}
SAMPLERS = {
    "ddpm": (SCHEDULE, V),
    "ddpm-learned": (SCHEDULE, {"variance": "learned_range", "cond": {"has_variance": True}, "clip": 1.0, **V}),
    "ddim-threshold": (SCHEDULE, {"sampler": "ddim", "clip": df.Threshold(0.9), "guidance_rescale": 0.5, **GUIDANCE}),
    "dpmpp_2m": (SCHEDULE, {"sampler": "dpmpp_2m", **V, **GUIDANCE}),
    "flow-euler": (FLOW, GUIDANCE),
    "flow-sde": (FLOW, {"sampler": "dpmpp_2m_sde"}),
    "euler_ancestral": (SIGMAS, {"sampler": "euler_ancestral"}),
    "heun": (SIGMAS, {"sampler": "heun", **GUIDANCE}),
}


def run_network(x, t, shift=0.0, has_variance=False):
    """Mixes neighbouring elements, so that the kept region affects the generated one."""
    output = (0.5 * x + 0.3 * x.roll(1, -1) + shift).tanh() + (t[:, None, None, None] / 300).sin().to(x.dtype) / 10
    return torch.cat([output, output.cos()], 1) if has_variance else output


def make_inputs(device="cpu", dtype=torch.float32, shape=SHAPE):
    """The image, the initial noise, and a mask that broadcasts over the channels."""
    mask = torch.rand(shape[0], 1, *shape[2:]) < 0.5
    return *randn(2, *shape, device=device, dtype=dtype), mask.to(device)


def compute_levels(schedule):
    """α and σ at each timestep, and then at the data."""
    t = schedule.timesteps
    if isinstance(schedule, df.Schedule):
        alphas, sigmas = np.sqrt(schedule.alphas_cumprod[t]), np.sqrt(1 - schedule.alphas_cumprod[t])
    else:
        alphas, sigmas = 1 - t if isinstance(schedule, df.Flow) else np.ones_like(t), t
    return np.append(alphas, 1), np.append(sigmas, 0)


def call_with_seed(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def make_scheduler(name, **config):
    scheduler = getattr(pytest.importorskip("diffusers"), f"{name}Scheduler")(**config)
    scheduler.set_timesteps(6)
    return scheduler


@pytest.mark.parametrize("name", SAMPLERS)
def test_mask_equals_blending_in_a_callback(device, name):
    (schedule, options), (image, noise, mask) = SAMPLERS[name], make_inputs(device, shape=(2, 2, 3, 7))
    alphas, sigmas = compute_levels(schedule)

    def blend(position, t, x):
        level = position // 2 + 1 if name == "heun" else position + 1
        return torch.where(mask, x, alphas[level] * image + sigmas[level] * noise)

    result = call_with_seed(df.sample, run_network, schedule, image=image, mask=mask, noise=noise, **options)
    expected = call_with_seed(df.sample, run_network, schedule, noise=noise, callback=blend, **options)
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(result.masked_select(~mask), image.masked_select(~mask))


@pytest.mark.parametrize("sampler", ["ddpm", "dpmpp_2m_sde"])
def test_kept_region_is_exact_in_every_dtype(device, dtype, sampler):
    image, noise, mask = make_inputs(device, dtype)
    image = image.masked_fill(mask, math.nan).contiguous(memory_format=torch.channels_last)
    schedule = df.Schedule(LINEAR.betas, final_alpha_cumprod=LINEAR.alphas_cumprod[0]).respace(2)
    result = df.sample(run_network, schedule, image=image, mask=mask.cpu() * 255, noise=noise, sampler=sampler, **V)
    assert result.dtype == dtype and result.isfinite().all()
    assert torch.equal(result.masked_select(~mask), image.masked_select(~mask))


@pytest.mark.parametrize("resample_count", [1, 3])
@pytest.mark.parametrize("strength", [1.0, 0.75])
def test_ddpm_matches_reference(any_device, strength, resample_count):
    image, noise, mask = make_inputs(any_device)
    options = {"image": image, "mask": mask, "noise": noise, "strength": strength, "resample_count": resample_count}
    result = call_with_seed(df.sample, run_network, SCHEDULE, **options, **V)
    torch.manual_seed(1)
    noises = (to_float64_array(torch.randn(SHAPE, device=any_device)) for _ in range(100))
    image, noise, start = to_float64_array(image), to_float64_array(noise), int(strength < 1)
    alphas, sigmas = (levels[start:] for levels in compute_levels(SCHEDULE))

    def step(x, index):
        t = SCHEDULE.timesteps[start + index]
        output = run_network(torch.from_numpy(x), torch.tensor([t])).numpy()
        return df.reference.p_step(SCHEDULE, output, x, t, noise=next(noises), **V)

    x = alphas[0] * image + sigmas[0] * noise if start else noise
    kept = {"image": image, "mask": mask.cpu().numpy(), "image_noise": noise}
    expected = df.reference.inpaint(step, x, alphas, sigmas, **kept, resample_count=resample_count, noises=noises)
    np.testing.assert_allclose(to_float64_array(result), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral", "heun"])
def test_resampling_approaches_the_conditional_mean(sampler):
    """For two unit normals of correlation 0.8, of which the first is 1.5, the second has a mean of 1.2."""
    covariance, image = torch.tensor([[1.0, 0.8], [0.8, 1.0]]), torch.full((2000, 2), 1.5)

    def denoise(x, sigma):
        return x @ torch.linalg.solve(covariance + sigma[0] ** 2 * torch.eye(2), covariance)

    options = {"image": image, "mask": torch.tensor([[0, 1]]), "sampler": sampler}
    schedule = df.SigmaSchedule.karras(20, 0.02, 20.0)
    errors = [1.2 - df.sample(denoise, schedule, resample_count=n, **options)[:, 1].mean() for n in (1, 10)]
    assert errors[0] > 0.3 and abs(errors[1]) < errors[0] / 3


@pytest.mark.parametrize(("sampler", "kernel"), [("ddpm", "masked_step"), ("dpmpp_2m", "masked_combine")])
def test_masked_step_is_one_launch(sampler, kernel):
    image, _, mask = make_inputs()
    with Recorder() as recorder:
        df.sample(run_network, SCHEDULE, image=image, mask=mask, sampler=sampler, **GUIDANCE)
    assert [op.name() for op, _ in recorder.calls] == [f"ddpm_fast::{kernel}"] * SCHEDULE.steps


V_CONFIG = {"prediction_type": "v_prediction"}
SCHEDULERS = [
    *[(name, V_CONFIG) for name in ("DDPM", "DDIM", "EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LCM")],
    *[(name, V_CONFIG) for name in ("DPMSolverMultistep", "UniPCMultistep", "PNDM")],
    ("UniPCMultistep", {"solver_order": 3, **V_CONFIG}),  # too many inputs for masked_combine
    ("DPMSolverMultistep", {"thresholding": True, **V_CONFIG}),  # not traced
    ("EDMEuler", {}),
    ("FlowMatchEulerDiscrete", {"shift": 3.0}),
]


@pytest.mark.parametrize(("name", "config"), SCHEDULERS, ids=lambda x: x if type(x) is str else "-".join(x))
def test_scheduler_matches_the_inpainting_pipeline(gpu, name, config):
    scheduler, (image, noise, mask) = make_scheduler(name, **config), make_inputs(gpu.device)
    options = {"image": image, "mask": mask, "noise": noise, **GUIDANCE}
    results = [call_with_seed(df.sample, run_network, scheduler, graph=graph, **options) for graph in (False, True)]
    torch.manual_seed(1)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    x = noise * getattr(scheduler, "init_noise_sigma", 1)
    for index, t in enumerate(scheduler.timesteps):
        model_input = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        cond, uncond = (run_network(model_input, t.to(x.device).expand(len(x)), shift) for shift in (0.3, -0.2))
        x, kept = scheduler.step(uncond + 2.5 * (cond - uncond), t, x)[0], image
        if len(next_t := scheduler.timesteps[index + 1 : index + 2]):
            is_flow = "Flow" in name
            kept = scheduler.scale_noise(image, next_t, noise) if is_flow else scheduler.add_noise(image, noise, next_t)
        x = torch.where(mask, x, kept)
    torch.testing.assert_close(results, [x, x], rtol=1e-4, atol=1e-4)
    assert gpu.replays and torch.equal(results[1].masked_select(~mask), image.masked_select(~mask))


@pytest.mark.parametrize("name", ["KDPM2Discrete", "KDPM2AncestralDiscrete", "DPMSolverSDE", "HeunDiscrete"])
def test_kept_region_has_the_noise_level_of_the_models_timestep(name):
    """Also at the middle of a step, where the scheduler's own add_noise gives the level of its end."""
    if name == "DPMSolverSDE":
        pytest.importorskip("torchsde")
    scheduler, levels = make_scheduler(name), []

    def record_level(x, t):
        levels.append((x[0, 0].item(), math.sqrt(1 - np.interp(t.item(), range(1000), scheduler.alphas_cumprod))))
        return x

    zeros = torch.zeros(1, 2)
    df.sample(record_level, scheduler, image=zeros, mask=zeros, noise=zeros + 1, strength=0.9)
    np.testing.assert_allclose(*zip(*levels, strict=True), rtol=1e-3)


@pytest.mark.parametrize("name", ["ddpm-learned", "dpmpp_2m", "heun"])
def test_graph_is_reused_for_another_image_and_mask(gpu, name):
    (schedule, options), model = SAMPLERS[name], torch.nn.Module()
    model.forward = run_network
    for resample_count in (1, 1 if name == "dpmpp_2m" else 2, 1):
        image, _, mask = make_inputs(gpu.device)
        options = {**options, "image": image, "mask": mask, "resample_count": resample_count}
        results = [call_with_seed(df.sample, model, schedule, graph=graph, **options) for graph in (False, True)]
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert gpu.captures == 1 and gpu.replays


@pytest.mark.parametrize("sampler", ["ddim", "dpmpp_2m"])
def test_in_place_steps_do_not_modify_the_arguments(sampler):
    inputs = make_inputs()
    image, noise, mask = (tensor.clone() for tensor in inputs)
    df.sample(lambda x, t: x.tanh_(), SCHEDULE, image=image, mask=mask, noise=noise, sampler=sampler)
    torch.testing.assert_close((image, noise, mask), inputs, rtol=0, atol=0)


def test_patched_scheduler_gives_the_same_result_and_no_fallback():
    schedulers, (image, noise, mask) = [make_scheduler("EulerDiscrete", beta_end=0.019) for _ in "ab"], make_inputs()
    df.patch(schedulers[0])
    results = [df.sample(run_network, scheduler, image=image, mask=mask, noise=noise) for scheduler in schedulers]
    torch.testing.assert_close(*results)
    assert not any(calls.fell_back for calls in df.report(schedulers[0]).values())


def test_half_precision_with_a_large_sigma_keeps_the_image():
    scheduler = make_scheduler("EulerDiscrete", beta_schedule="squaredcos_cap_v2", **V_CONFIG)
    image, _, mask = make_inputs(dtype=torch.float16)
    result = df.sample(run_network, scheduler, image=image, mask=mask, resample_count=2)
    assert result.isfinite().all() and torch.equal(result.masked_select(~mask), image.masked_select(~mask))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": None, "shape": SHAPE}, "mask has no effect without image"),
        ({"mask": None, "resample_count": 2}, "resample_count=2 has no effect without mask"),
        ({"resample_count": 0}, "resample_count must be at least 1, got 0"),
        ({"mask": np.ones(SHAPE)}, "mask must be a tensor, got ndarray"),
        ({"mask": torch.ones(4, 4)}, r"mask has shape \(4, 4\), but image has \(2, 4, 4, 4\)"),
        ({"mask": torch.ones(2, 1, 32, 32)}, r"mask has shape \(2, 1, 32, 32\)"),
    ],
)
def test_invalid_arguments_raise_before_drawing(options, message):
    image, _, mask = make_inputs()
    state = torch.get_rng_state()
    with pytest.raises((ValueError, TypeError), match=message):
        df.sample(run_network, SCHEDULE, **{"image": image, "mask": mask, **options})
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("UniPCMultistep", {}, "diverges"),
        ("DPMSolverMultistep", {}, "diverges"),
        ("DPMSolverMultistep", {"thresholding": True}, "can't be traced"),
    ],
)
def test_resampling_rejects_a_scheduler_that_cannot_repeat_a_step(name, config, reason):
    image, _, mask = make_inputs()
    with pytest.raises(ValueError, match=f"resample_count=2 .*{reason}"):
        df.sample(run_network, make_scheduler(name, **config), image=image, mask=mask, resample_count=2)

"""`sample` and `Schedule.from_scheduler` with diffusers' schedulers, on the exact ε for data from N(0, 0.5²)."""

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import randn

diffusers = pytest.importorskip("diffusers")

DATA_STD = 0.5
COSINE = {"beta_schedule": "squaredcos_cap_v2"}


def make_scheduler(name, steps, **config):
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config({"clip_sample": False} | config)
    scheduler.set_timesteps(steps)
    return scheduler


def make_ideal_model(scheduler):
    """It records its timesteps in `.timesteps`, and its input dtypes in `.dtypes`."""
    alpha_bars = scheduler.alphas_cumprod.double().numpy()

    def predict(x, t):
        predict.timesteps.append(float(t[0]))
        predict.dtypes.add(x.dtype)
        alpha_bar = np.interp(float(t[0]), range(len(alpha_bars)), alpha_bars)
        return x * ((1 - alpha_bar) ** 0.5 / (alpha_bar * DATA_STD**2 + 1 - alpha_bar))

    predict.timesteps, predict.dtypes = [], set()
    return predict


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "DDIMParallel", "DDPMParallel", "PNDM"])
@pytest.mark.parametrize("strength", [1.0, 0.5])
def test_trailing_spacing_drops_the_timestep_minus_one(name, strength):
    scheduler = make_scheduler(name, 61, timestep_spacing="trailing")
    assert scheduler.timesteps[-1] == -1
    model = make_ideal_model(scheduler)
    result = df.sample(model, scheduler, image=DATA_STD * torch.randn(4, 4096), strength=strength)
    assert float(result.std()) == pytest.approx(DATA_STD, abs=0.05) and model.timesteps[-1] == 15
    if name != "PNDM":
        assert len(model.timesteps) == int(61 * strength)


def test_inversion_drops_the_timestep_minus_one():
    scheduler = make_scheduler("DDIMInverse", 61, timestep_spacing="trailing")
    assert scheduler.timesteps[0] == -1
    model = make_ideal_model(scheduler)
    result = df.sample(model, scheduler, noise=DATA_STD * torch.randn(4, 4096))
    assert float(result.std()) == pytest.approx(1, abs=0.1) and model.timesteps[0] == 15


@pytest.mark.parametrize("name", ["EulerDiscrete", "HeunDiscrete", "KDPM2Discrete", "DPMSolverMultistep"])
def test_scheduler_with_sigmas_passes_timestep_zero_for_minus_one(name):
    scheduler = make_scheduler(name, 61, timestep_spacing="trailing")
    assert scheduler.timesteps[-1] == -1
    model = make_ideal_model(scheduler)
    result = df.sample(model, scheduler, (4, 4096))
    assert float(result.std()) == pytest.approx(DATA_STD, abs=0.05) and min(model.timesteps) == 0


@pytest.mark.parametrize("name", ["DDIM", "DDPM", "EulerDiscrete", "HeunDiscrete", "UniPCMultistep"])
def test_from_scheduler_drops_the_timestep_minus_one(name):
    scheduler = make_scheduler(name, 61, timestep_spacing="trailing")
    schedule = df.Schedule.from_scheduler(scheduler)
    assert schedule.timesteps.tolist() == df.Schedule.linear().respace(61).timesteps.tolist()
    result = df.sample(make_ideal_model(scheduler), schedule, (4, 4096), sampler="ddim")
    assert float(result.std()) == pytest.approx(DATA_STD, abs=0.05)


@pytest.mark.parametrize("name", ["EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LMSDiscrete"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("from_image", [False, True])
def test_half_precision_with_a_sigma_beyond_its_range(name, dtype, from_image):
    scheduler, noise = make_scheduler(name, 20, **COSINE), torch.randn(4, 4096).to(dtype)
    assert scheduler.init_noise_sigma * noise.float().abs().max() > torch.finfo(torch.float16).max
    model, image = make_ideal_model(scheduler), torch.zeros_like(noise) if from_image else None
    result = df.sample(model, scheduler, noise=noise, image=image)
    assert result.dtype == dtype and model.dtypes == {dtype} and result.isfinite().all()
    if name == "EulerDiscrete":
        torch.testing.assert_close(result.float(), df.sample(model, scheduler, noise=noise.float()), rtol=0, atol=0.03)


def test_untraced_step_with_a_large_sigma_runs_in_float32():
    scheduler = make_scheduler("DEISMultistep", 20, thresholding=True, **COSINE)
    model, noise = make_ideal_model(scheduler), torch.randn(4, 4, 256).bfloat16()
    result, expected = (df.sample(model, scheduler, noise=item) for item in (noise, noise.float()))
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.03)


def test_mixed_precision_replays_and_reuses_its_graph(gpu):
    class Model(torch.nn.Module):
        def forward(self, x, t):
            return x.clone()

    model, scheduler = Model(), make_scheduler("EulerDiscrete", 8, **COSINE)
    noise = randn(2, 64, device=gpu.device).half()
    expected = df.sample(model, scheduler, noise=noise)
    for _ in range(2):
        torch.testing.assert_close(df.sample(model, scheduler, noise=noise, graph=True), expected)
    assert gpu.captures == 1 and gpu.replays and expected.isfinite().all()


@pytest.mark.parametrize("name", ["DDPM", "DDIM", "DDIMParallel", "LCM", "DPMSolverMultistep"])
@pytest.mark.parametrize("setting", ["clip_sample", "thresholding"])
def test_clip_none_turns_off_the_schedulers_clipping(name, setting):
    def run_chain(scheduler, **options):
        generator = torch.Generator().manual_seed(0)
        return df.sample(make_ideal_model(scheduler), scheduler, (2, 4, 256), generator=generator, **options)

    clipping, expected = make_scheduler(name, 10, **{setting: True}), run_chain(make_scheduler(name, 10))
    assert torch.equal(run_chain(clipping, clip=None), expected) and expected.abs().max() > 1
    assert clipping.config[setting]


def test_brownian_tree_is_seeded_from_the_generator():
    pytest.importorskip("torchsde")
    scheduler, noise = make_scheduler("DPMSolverSDE", 3), torch.randn(1, 16).repeat(2, 1)

    def run_chain(*seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        generator = generators if len(seeds) > 1 else generators[0]
        return df.sample(make_ideal_model(scheduler), scheduler, noise=noise, generator=generator)

    global_state = torch.get_rng_state()
    assert torch.equal(run_chain(1), run_chain(1)) and not torch.equal(run_chain(1), run_chain(2))
    assert torch.equal(run_chain(1, 2), run_chain(2, 1).flip(0))
    assert torch.equal(torch.get_rng_state(), global_state) and scheduler.noise_sampler_seed is None

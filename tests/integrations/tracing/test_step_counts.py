"""Timestep grids on which diffusers wraps an index, overruns or returns NaN, against the ideal model."""

import copy
import random

import pytest
import torch

import ddpm_fast as df
from tests.integrations.compare import assert_same, get_fallback_reasons, make_pair, randn
from tests.integrations.tracing.cases import diffusers

from scripts import sweep_step_counts as sweep  # isort: skip  # after the skip for a missing diffusers

COSINE = {"beta_schedule": "squaredcos_cap_v2"}
CONFIGURATIONS = sweep.list_configurations()
WRAPPING_SCHEDULERS = ["CogVideoXDDIM", "CogVideoXDPM", "DDIM", "DDIMInverse", "DDIMParallel", "DDPM", "DDPMParallel"]


def assert_passes(case, **config):
    status, detail = sweep.check_case(case, **config)
    assert status == "passed", detail


def sample_cases(count):
    generator = random.Random(0)
    return [sweep.Case(*item, generator.randint(1, 64)) for item in generator.sample(CONFIGURATIONS, count)]


@pytest.mark.parametrize("case", sample_cases(12), ids=str)
def test_seeded_sample_of_the_sweep(case):
    status, detail = sweep.check_case(case)
    assert status in ("passed", "unsupported"), detail


def test_sweep_detects_a_wrong_result(monkeypatch):
    monkeypatch.setattr(df, "patch", lambda scheduler: scheduler)
    assert sweep.check_case(sweep.Case("DDIM", "trailing", 61))[0] == "failed"


@pytest.mark.parametrize("name", [*WRAPPING_SCHEDULERS, "PNDM", "EulerDiscrete", "DPMSolverMultistep"])
def test_trailing_spacing_with_timestep_minus_one(name):
    case = sweep.Case(name, "trailing", 61)
    assert sweep.is_irregular(case) and -1 in sweep.make_scheduler(case).timesteps
    assert_passes(case)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("name", [name for name in WRAPPING_SCHEDULERS if name != "CogVideoXDPM"])
def test_step_at_minus_one_returns_the_sample(name, prediction):
    case = sweep.Case(name, "trailing", 61)
    scheduler = df.patch(sweep.make_scheduler(case, prediction_type=prediction, clip_sample=True))
    output, x = randn(2, 3, 4), 3 * randn(2, 3, 4, seed=1)
    for t in (-1, torch.tensor(-1)):
        assert torch.equal(scheduler.step(output, t, x).prev_sample, x)
    assert not get_fallback_reasons(scheduler)


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize("name", ["DDIM", "DDPM", "DDIMParallel", "DDPMParallel"])
def test_fallback_at_minus_one_returns_the_sample(name, return_dict):
    original, patched = make_pair(sweep.make_scheduler(sweep.Case(name, "trailing", 61)))
    patched._get_variance = original._get_variance  # an instance attribute forces the fallback
    output, x = randn(2, 3, 4), 3 * randn(2, 3, 4, seed=1)
    expected, actual = (s.step(output, s.timesteps[-1], x, return_dict=return_dict) for s in (original, patched))
    assert type(actual) is type(expected) and len(actual) == len(expected)
    assert torch.equal(actual[0], x) and not torch.equal(expected[0], x) and actual[0] is not x
    assert "_get_variance" in get_fallback_reasons(patched)


@pytest.mark.parametrize("name", ["DDPMParallel", "DDIMParallel"])
def test_first_beta_of_zero_returns_the_sample(name):
    original, patched = make_pair(
        sweep.make_scheduler(sweep.Case(name, "leading", 10), beta_start=0.0, clip_sample=True)
    )
    output, x = randn(2, 3, 4), randn(2, 3, 4, seed=1)
    assert original.step(output, 0, x).prev_sample.isnan().all()
    assert torch.equal(patched.step(output, 0, x).prev_sample, x)


def test_euler_ancestral_with_a_variance_that_rounds_below_zero():
    case = sweep.Case("EulerAncestralDiscrete", "linspace", 4)
    scheduler = sweep.make_scheduler(case, **COSINE)
    model, noise = sweep.make_ideal_model(case.name, scheduler), randn(*sweep.SHAPE)
    assert sweep.run_loop(copy.deepcopy(scheduler), model, noise).isnan().all()
    scheduler.sigmas = scheduler.sigmas.double()
    torch.manual_seed(0)
    expected = sweep.run_loop(scheduler, model, noise)
    torch.manual_seed(0)
    actual = sweep.run_loop(df.patch(sweep.make_scheduler(case, **COSINE)), model, noise)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)  # x starts at 20,291 in float32
    assert_passes(case, **COSINE)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DPMSolverMultistep", {}),
        ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++", "solver_type": "heun"}),
        ("DPMSolverSinglestep", {}),
        ("DEISMultistep", {"solver_order": 3}),
        ("SASolver", {}),
        ("UniPCMultistep", {"solver_order": 3}),
    ],
    ids=str,
)
def test_step_of_zero_length(name, config):
    """As many steps as training timesteps repeat one of them, as 1,000 of 1,000 do."""
    case = sweep.Case(name, "default", 40)
    config = {"num_train_timesteps": 40, "beta_end": 0.3, **config}
    assert sweep.make_scheduler(case, **config).timesteps.unique().numel() == 39
    assert_passes(case, **config)


@pytest.mark.slow
def test_dpm_solver_at_1000_steps():
    assert_passes(sweep.Case("DPMSolverMultistep", "linspace", 1000))


def test_lms_with_a_step_of_zero_length():
    scheduler = df.patch(sweep.make_scheduler(sweep.Case("LMSDiscrete", "trailing", 769)))
    assert scheduler.sigmas[-3] == scheduler.sigmas[-2]
    scheduler.set_begin_index(len(scheduler.timesteps) - 2)
    x = randn(2, 3)
    for t in scheduler.timesteps[-2:]:
        scheduler.scale_model_input(x, t)
        previous, x0 = scheduler.step(randn(2, 3, seed=1), t, x, return_dict=False)
    assert_same(previous, x0)


def test_unipc_ends_on_the_predicted_x0_at_any_order():
    assert_passes(sweep.Case("UniPCMultistep", "linspace", 20), lower_order_final=False)


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        (("DDIMInverse", "leading", 10), {"prediction_type": "sample"}, "set_alpha_to_one=False"),
        (("DPMSolverMultistep", "leading", 1000), {}, "all 1000 timesteps are 0"),
        (("DDIMParallel", "trailing", 10), {"rescale_betas_zero_snr": True}, "zero SNR"),
        (("DDPMParallel", "leading", 10), {"variance_type": "fixed_large_log"}, "fixed_large_log"),
        (("KDPM2AncestralDiscrete", "linspace", 4), {"beta_schedule": "squaredcos_cap_v2"}, "NaN timesteps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_step_without_a_finite_limit_names_the_cause(case, config, cause):
    scheduler = sweep.make_scheduler(sweep.Case(*case), **config)
    model, noise = sweep.make_ideal_model(case[0], scheduler), randn(2, 3)
    with pytest.raises(ValueError, match=cause):
        df.sample(model, scheduler, noise=noise)
    with pytest.raises(ValueError, match=cause):
        sweep.run_loop(df.patch(scheduler), model, noise)


def test_suggested_inversion_setting_is_finite():
    case = sweep.Case("DDIMInverse", "leading", 10)
    scheduler = df.patch(sweep.make_scheduler(case, prediction_type="sample", set_alpha_to_one=False))
    assert sweep.run_loop(scheduler, lambda x, t: x / 2, randn(2, 3)).isfinite().all()


@pytest.mark.parametrize("convert", [lambda t: t, torch.clone, int], ids=["view", "copy", "int"])
@pytest.mark.parametrize("config", [{}, {"thresholding": True}], ids=["fused", "fallback"])
def test_repeated_first_timestep(config, convert):
    scheduler = sweep.make_scheduler(sweep.Case("DPMSolverMultistep", "karras", 20), **COSINE, **config)
    assert scheduler.timesteps[0] == scheduler.timesteps[1]
    x = randn(2, 3, 4, 4)
    expected = df.sample(lambda x, t: x, scheduler, noise=x)
    for t in df.patch(scheduler).timesteps:
        x = scheduler.step(x, convert(t), x).prev_sample
    torch.testing.assert_close(x, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("occurrence", [0, 1])
@pytest.mark.parametrize("name", ["DPMSolverMultistep", "UniPCMultistep"])
def test_img2img_from_a_repeated_timestep(name, occurrence):
    scheduler = getattr(diffusers, f"{name}Scheduler")(use_karras_sigmas=True)
    scheduler.set_timesteps(128)
    start = scheduler.timesteps.diff().tolist().index(0) + occurrence
    model, image, noise = sweep.make_ideal_model(name, scheduler), randn(2, 3), randn(2, 3, seed=1)
    expected = df.sample(model, scheduler, image=image, noise=noise, strength=1 - start / 128)
    timesteps = df.patch(scheduler).timesteps[start:]
    x = scheduler.add_noise(image, noise, timesteps[:1])
    for t in timesteps:
        x = scheduler.step(model(x, t), t, x).prev_sample
    assert_same(x, expected)
    assert scheduler.begin_index is None and not get_fallback_reasons(scheduler)

"""The betas, timesteps and final ᾱ that are read from diffusers' schedulers."""

import numpy as np
import pytest
import torch

from ddpm_fast.integrations.adapters.registry import get_process

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

STABLE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DDPMScheduler", {}),
        ("DDIMScheduler", {"set_alpha_to_one": False, "clip_sample": False}),
        ("DDIMScheduler", {"timestep_spacing": "trailing", "clip_sample": False}),
        ("PNDMScheduler", {"skip_prk_steps": True}),
        ("EulerDiscreteScheduler", {"timestep_spacing": "leading"}),
        ("DPMSolverMultistepScheduler", {"final_sigmas_type": "sigma_min"}),
        ("UniPCMultistepScheduler", {}),
        ("TCDScheduler", {}),
    ],
)
def test_the_chain_ends_where_the_librarys_does(name, config):
    """Data of one value, with no noise in it and none predicted, ends at √ᾱ times that value."""
    scheduler = getattr(diffusers, name)(**STABLE, **config)
    scheduler.set_timesteps(8)
    betas, timesteps, final = get_process(scheduler)
    assert np.array_equal(betas, scheduler.betas.double())
    assert timesteps == tuple(sorted(set(scheduler.timesteps.tolist()), reverse=True))
    x = torch.full((1, 1, 1, 1), 0.5)
    x = scheduler.add_noise(x, 0 * x, scheduler.timesteps[:1])
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch, "randn", lambda shape, **_: torch.zeros(shape))
        for t in scheduler.timesteps:
            scheduler.scale_model_input(x, t)
            x = scheduler.step(0 * x, t, x)[0]
    assert x.item() == pytest.approx(0.5 * final**0.5, rel=1e-5)


def test_a_last_step_that_ends_above_zero_noise():
    scheduler = diffusers.DDIMScheduler(timestep_spacing="trailing")
    scheduler.set_timesteps(7)
    assert get_process(scheduler).timesteps[-1] == 142
    assert get_process(scheduler).final_alpha_bar == scheduler.alphas_cumprod[0].item()


@pytest.mark.parametrize(
    "name", ["DDPMScheduler", "DDIMScheduler", "EulerDiscreteScheduler", "UniPCMultistepScheduler"]
)
def test_before_set_timesteps_the_chain_has_every_timestep(name):
    assert get_process(getattr(diffusers, name)())[1:] == (tuple(range(999, -1, -1)), 1.0)


def test_betas_follow_a_shifted_alpha_bar():
    scheduler = diffusers.CogVideoXDDIMScheduler(snr_shift_scale=3.0, rescale_betas_zero_snr=True)
    np.testing.assert_allclose(np.cumprod(1 - get_process(scheduler).betas), scheduler.alphas_cumprod, rtol=1e-9)


def test_schedulers_without_betas_or_integer_timesteps_are_rejected():
    for flow in (diffusers.FlowMatchEulerDiscreteScheduler(), diffusers.UniPCMultistepScheduler(use_flow_sigmas=True)):
        with pytest.raises(TypeError, match="isn't defined by betas"):
            get_process(flow)
    with pytest.raises(TypeError, match="can't read a schedule from a str"):
        get_process("linear")
    euler = diffusers.EulerDiscreteScheduler()
    euler.set_timesteps(3)
    with pytest.raises(ValueError, match=r"from 499\.5 to 0"):
        get_process(euler)

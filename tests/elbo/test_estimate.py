import math

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import compute_reference, make_image

SCHEDULE = df.Schedule.linear(100, end=0.2)


def make_generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.mark.parametrize("schedule", [SCHEDULE, SCHEDULE.respace(9)], ids=["whole", "respaced"])
def test_chain_bound_matches_reference(any_device, schedule):
    calls, x0, gain = [], make_image(3, 2, 5, device=any_device), torch.tensor([0.2, 0.5, 0.9], device=any_device)

    def predict(x, t, gain, shift):
        calls.append((x, t))
        return (gain[:, None, None] * x + shift,)

    bound = df.chain_bound(predict, schedule, x0, "sample", "fixed_large", cond={"gain": gain, "shift": 0.1}, batch=7)
    x_t, t = (torch.cat(item).unflatten(0, (3, -1)) for item in zip(*calls, strict=True))
    assert t.tolist() == bound.timesteps.tolist() == [sorted(schedule.timesteps)] * 3
    for i in range(3):
        inputs = (gain[i] * x_t[i] + 0.1, x0[i].expand_as(x_t[i]), x_t[i], t[i])
        terms = compute_reference("vlb_term", schedule, *inputs, "sample", "fixed_large")
        prior = compute_reference("prior_term", schedule, x0)[i]
        parts = [prior + terms.sum(), prior, terms[1:].sum(), terms[0]]
        np.testing.assert_allclose([part[i] for part in bound[:4]], parts, rtol=1e-4)


def test_bound_is_tight_for_the_exact_model_of_gaussian_data():
    """For N(0, 1) data the reverse process is N(√α x_t, β), so the bound's mean is the entropy."""
    signal = torch.tensor(SCHEDULE.alphas_cumprod).float()
    x0 = torch.randn(4, 50_000)

    def predict(x, t):
        return (1 - signal[t, None]).sqrt() * x

    bound = df.chain_bound(predict, SCHEDULE, x0, variance="fixed_large", decoder="continuous")
    exact = (x0.double() ** 2 + math.log(2 * math.pi)).mean(1) / 2
    # The decoder's variance is the next step's posterior one, not β, which costs this much.
    ratio = SCHEDULE.betas[0] * (1 - SCHEDULE.alphas_cumprod[1]) / (SCHEDULE.betas[1] * SCHEDULE.betas[0])
    np.testing.assert_allclose(bound.total / 50_000, exact + (ratio - 1 - math.log(ratio)) / 2, atol=0.02)


def test_model_may_modify_x_and_t_in_place():
    x0 = make_image(2, 5)
    expected_bound, bound = (
        df.chain_bound(model, SCHEDULE, x0, timesteps=6, generator=make_generators(0, 1))
        for model in (lambda x, t: x / 2, lambda x, t: (x.div_(2), t.zero_()))
    )
    torch.testing.assert_close(list(bound), list(expected_bound), rtol=0, atol=0)


def test_sample_estimate_depends_only_on_its_generator():
    x0 = make_image(3, 20)
    together = df.chain_bound(lambda x, t: x, SCHEDULE, x0, timesteps=6, batch=4, generator=make_generators(0, 1, 2))
    alone = df.chain_bound(lambda x, t: x, SCHEDULE, x0[1:2], timesteps=6, generator=make_generators(1)[0])
    torch.testing.assert_close([part[1:2] for part in together], list(alone))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timesteps": 1}, "at least 2"),
        ({"batch": 0}, "batch"),
        ({"generator": make_generators(0)}, "1 generators for 2"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        df.chain_bound(lambda x, t: x, SCHEDULE, make_image(2, 3), **options)

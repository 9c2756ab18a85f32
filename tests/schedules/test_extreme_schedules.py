"""Schedules whose signal fades past float32's range, and steps whose beta is zero."""

import itertools
import math

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast import engine
from ddpm_fast.tables import rows
from ddpm_fast.tables.table import Table
from tests.support import PREDICTIONS, VARIANCES, assert_within, compute_reference, randn, to_float64_array

# 1 / √ᾱ ends near 2^44, 2^117, 2^146 and 2^438.
LONG = {steps: df.Schedule.linear(steps) for steps in (6000, 16_000, 20_000, 60_000)}
parametrize_lengths = pytest.mark.parametrize("s", LONG.values(), ids=map(str, LONG))


def make_late_batch(s, device):
    return torch.tensor([1, s.steps // 2, s.steps * 9 // 10, s.steps - 1], device=device), *randn(
        3, 4, 9, device=device
    )


@parametrize_lengths
@pytest.mark.parametrize("clip", [None, 1.0, df.Threshold(0.8)], ids=["unclipped", "clipped", "threshold"])
def test_steps(s, device, clip):
    t, m, x, z = make_late_batch(s, device)
    for name, options in (("p_step", {}), ("ddim_step", {"eta": 0.5})):
        reference = compute_reference(name, s, m, x, t, clip=clip, noise=z, **options)
        assert_within(getattr(df, name)(s, m, x, t, clip=clip, noise=z, **options), reference, 1 + x.abs())


@parametrize_lengths
def test_x0_overflows_only_where_its_true_value_does(s, device):
    t, m, x, z = make_late_batch(s, device)
    x0 = df.p_step(s, m, x, t, noise=z, return_x0=True)[1]
    size = to_float64_array(x.abs() + m.abs()) / np.sqrt(s.alphas_cumprod[t.tolist()])[:, None]
    assert_within(x0, compute_reference("p_step", s, m, x, t, noise=z, return_x0=True)[1], size)


@parametrize_lengths
def test_float64_x0_has_float64s_range(s):
    t, m, x, z = make_late_batch(s, "cpu")
    m, x, z = m.double(), x.double(), z.double()
    signal = torch.tensor(s.alphas_cumprod[t.tolist()])[:, None]
    x0 = df.p_step(s, m, x, t, noise=z, return_x0=True)[1]
    torch.testing.assert_close(x0 * signal.sqrt(), x - (1 - signal).sqrt() * m)


@pytest.mark.parametrize("clip", [(0, math.inf), (-math.inf, 1.0), math.inf, 1e35], ids=str)
def test_unbounded_clip_is_correct_or_raises(device, clip):
    t, m, x, z = make_late_batch(LONG[6000], device)
    reference = compute_reference("p_step", LONG[6000], m, x, t, clip=clip, noise=z)
    assert_within(df.p_step(LONG[6000], m, x, t, clip=clip, noise=z), reference, 1 + x.abs())
    s = LONG[20_000]
    for call in (
        lambda: df.p_step(s, m, x, 19_999, clip=clip),
        lambda: df.ddim_step(s, m, x, 19_999, clip=clip),
        lambda: df.vlb_term(s, m, z, x, 19_999, clip=clip),
        lambda: df.step_log_prob(s, m, x, z, 19_999, clip=clip),
        lambda: df.sample(lambda x, t: x, s, noise=x, sampler="dpmpp_2m", clip=clip),
    ):
        with pytest.raises(df.TimestepError, match="clip to a finite range"):
            call()


@parametrize_lengths
def test_bound_and_the_log_probability(s, device):
    t, m, x, z = make_late_batch(s, device)
    assert_within(df.vlb_term(s, m, z, x, t), reference := compute_reference("vlb_term", s, m, z, x, t), reference)
    reference = compute_reference("step_log_prob", s, m, x, z, t)
    assert_within(df.step_log_prob(s, m, x, z, t), reference, abs(reference))


@pytest.mark.parametrize("steps", [20_000, 100_000])  # in the second, ᾱ underflows even float64
def test_values_and_gradients_match_the_epsilon_formulas(device, steps):
    s, (m, x, z) = df.Schedule.linear(steps), randn(3, 2, 9, device=device)
    beta, t = s.betas[-1], steps - 1
    x_prev = df.p_step(s, m.requires_grad_(), x, t, noise=z)
    torch.testing.assert_close(x_prev, (x - beta * m) / math.sqrt(1 - beta) + math.sqrt(beta) * z)
    torch.testing.assert_close(torch.autograd.grad(x_prev.sum(), m)[0], 0 * x - beta / math.sqrt(1 - beta))
    nats, formula = df.vlb_term(s, m, z, x, t), beta / (2 * (1 - beta)) * (x - m).square().sum(1)
    torch.testing.assert_close(nats, formula)
    torch.testing.assert_close(*(torch.autograd.grad(item.sum(), m) for item in (nats, formula)))


@pytest.mark.parametrize(("betas", "t"), [([0, 0.1], 0), ([1e-9, 0.1], 0), ([0, 0, 0.1], 1), ([0.1, 0, 0.1], 1)])
def test_step_with_zero_float32_beta_is_the_identity(device, betas, t):
    signal = (1 - torch.tensor(betas)).cumprod(0)
    levels = rows.NoiseLevels.from_alpha_bars(
        signal, torch.cat([torch.ones(1), signal[:-1]]), torch.arange(len(betas)) == 0
    )
    m, v, x, z = 2 * randn(4, 2, 1, 9, device=device)
    for prediction, clip in itertools.product(PREDICTIONS, (None, 1.0)):
        table = Table(lambda: rows.ddim_step(levels, prediction, 1.0, clip is not None))  # noqa: B023
        torch.testing.assert_close(engine.step(table, m, x, t, clip=clip, noise=z)[0], x)
        for variance in VARIANCES:
            table = Table(lambda: rows.p_step(levels, prediction, variance, clip is not None))  # noqa: B023
            learned = variance in rows.LEARNED
            output = torch.cat([m, v], 1) if learned else m
            assert torch.equal(engine.step(table, output, x, t, clip=clip, noise=z, learned=learned)[0], x)

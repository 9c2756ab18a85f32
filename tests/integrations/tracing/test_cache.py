"""Eviction of plans, and the budget for tracing noising calls."""

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.tracing import cache
from tests.integrations.compare import assert_same, count_fused_calls, get_fallback_reasons, make_pair, randn
from tests.integrations.tracing.cases import Case, diffusers


def record_traces(monkeypatch):
    traces, trace = [], cache.trace_call
    monkeypatch.setattr(cache, "trace_call", lambda *args: traces.append(None) or trace(*args))
    return traces


def test_recently_used_plan_is_not_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    traces, scheduler = record_traces(monkeypatch), df.patch(Case("DDIMParallel").make())
    for t in range(1, 10):
        scheduler.step(randn(2, 3), 500, randn(2, 3))
        scheduler.step(randn(2, 3), t, randn(2, 3))
    assert len(traces) == 1 + 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_flow_noising_with_a_mu_per_batch_is_fused_without_tracing(batch_size, dtype, any_device, monkeypatch):
    traces = record_traces(monkeypatch)
    pair = make_pair(diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True))
    x, noise = (randn(batch_size, 3, 4, seed=seed, dtype=dtype).to(any_device).requires_grad_() for seed in range(2))
    for index in range(24):
        results = []
        for scheduler in pair:
            scheduler.set_timesteps(1000, mu=0.5 + index / 24)
            noised = scheduler.scale_noise(x, scheduler.timesteps[index::125][:batch_size], noise)
            results.append((noised, torch.autograd.grad(noised.sum(), [x, noise])))
        assert_same(results[1], results[0], tolerance=4 * torch.finfo(dtype).eps)
    assert not traces and count_fused_calls(pair[1]) == 24


@pytest.mark.parametrize(
    ("begin_index", "copies_timestep", "trace_count"), [(None, False, 0), (0, True, 0), (None, True, 2)]
)
def test_flow_steps_are_traced_only_to_find_the_first_index(
    begin_index, copies_timestep, trace_count, any_device, monkeypatch
):
    traces = record_traces(monkeypatch)
    pair = make_pair(diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True))
    output, x = (randn(2, 3, 4, seed=seed).to(any_device) for seed in range(2))
    for mu in (0.5, 0.8):
        results = []
        for scheduler in pair:
            scheduler.set_timesteps(10, mu=mu, device=any_device)
            scheduler.set_begin_index(begin_index)
            timesteps = scheduler.timesteps[3:].cpu().clone() if copies_timestep else scheduler.timesteps[3:]
            results.append([scheduler.step(output, t, x) for t in timesteps])
        assert_same(results[1], results[0])
    assert len(traces) == trace_count and count_fused_calls(pair[1]) == 14


def noise_with_scaled_sigmas(scheduler, scale, x):
    scheduler.sigmas = scale * torch.linspace(1, 0, 1001)
    return scheduler.add_noise(x, x.flip(0), scheduler.timesteps[: len(x)])


def test_changing_schedule_exhausts_the_trace_budget(monkeypatch):
    traces, x = record_traces(monkeypatch), randn(8, 3)
    pair = make_pair(diffusers.EulerDiscreteScheduler())
    for index in range(72):
        expected, actual = (noise_with_scaled_sigmas(scheduler, 1 + index % 24, x) for scheduler in pair)
        assert_same(actual, expected)
    assert len(traces) == 4 and count_fused_calls(pair[1]) == 3 * 4
    assert "changes too often" in get_fallback_reasons(pair[1])


def test_fused_calls_refill_the_budget():
    scheduler, x = df.patch(diffusers.EulerDiscreteScheduler()), randn(520, 2)
    noise_with_scaled_sigmas(scheduler, 1, x)
    cache.get_plan_cache(type(scheduler), "add_noise").trace_budget = 0
    for scale in (1, 1, 1, 1, 2):
        noise_with_scaled_sigmas(scheduler, scale, x)
    assert not get_fallback_reasons(scheduler)


def test_unique_timesteps_exhaust_the_trace_budget(monkeypatch):
    traces, scheduler = record_traces(monkeypatch), df.patch(diffusers.EulerDiscreteScheduler())
    cache.get_plan_cache(type(scheduler), "add_noise").trace_budget = 40
    for t in scheduler.timesteps[:20, None]:
        scheduler.add_noise(torch.ones(1, 2), torch.ones(1, 2), t)
    assert len(traces) == 2

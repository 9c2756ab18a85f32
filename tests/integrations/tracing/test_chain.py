"""Chains traced without data, against the library's loop."""

import copy

import pytest
import torch

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.sampling import traced
from ddpm_fast.sampling.traced import trace_chain
from tests.integrations.compare import randn
from tests.integrations.tracing.cases import (
    CASES,
    SHAPE,
    Case,
    assert_equivalent,
    diffusers,
    get_attributes,
    parametrize_cases,
)


def predict(x):
    return (0.3 * x).tanh()


def run_chain(chain, x):
    history = []
    for step, draws, scale in zip(*chain, strict=True):
        inputs = [x, predict(scale * x), *history]
        noise = [0, *(torch.randn(x.shape, dtype=dtype) for dtype in draws)][-1]

        def sum_terms(weights, clamped=0, inputs=inputs, noise=noise):
            products = (weight * tensor for weight, tensor in zip(weights.inputs, inputs, strict=True))
            return sum(products) + weights.noise * noise + weights.clamped * clamped

        clamped = sum_terms(step.clamp.weights).clamp(*step.clamp[1:]) if step.clamp else 0
        x, *history = (sum_terms(weights, clamped) for weights in step.outputs)
    return x


@parametrize_cases([case for case in CASES if case.name not in ("HeliosDMD", "DDPMWuerstchen")])
def test_traced_chain_matches_the_library_loop(case):
    scheduler = case.make()
    calls = [(t, case.keywords) for t in case.get_timesteps(scheduler)]
    before = copy.deepcopy(get_attributes(scheduler))
    chain = trace_chain(scheduler, calls, torch.empty(SHAPE))
    assert_equivalent(get_attributes(scheduler), before)
    assert trace_chain(scheduler, calls, torch.empty(SHAPE)) is chain

    torch.manual_seed(1)
    x, history = randn(*SHAPE), (None, None)
    for i, (t, _) in enumerate(calls):
        output = predict(scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x)
        if case.name == "CogVideoXDPM":
            x, x0 = scheduler.step(output, history[0], t, history[1], x)
            history = x0, t
        else:
            x = case.step(scheduler, i, t, output, x)[0]
    torch.manual_seed(1)
    assert_equivalent(run_chain(chain, randn(*SHAPE)), x, tolerance=1e-4)


def test_only_history_that_is_read_later_is_written():
    scheduler = Case("DPMSolverMultistep").make()
    chain = trace_chain(scheduler, [(t, {}) for t in scheduler.timesteps], torch.empty(SHAPE))
    assert [len(step.outputs) for step in chain.steps] == [2, 2, 2, 2, 1, 1]  # the last step is of first order


@pytest.mark.parametrize(
    "edit",
    [
        lambda s, calls, patches: s.sigmas.data.mul_(0.5),
        lambda s, calls, patches: s.register_to_config(prediction_type="v_prediction"),
        lambda s, calls, patches: s.set_begin_index(1) or calls.pop(),
        lambda s, calls, patches: calls[2][1].update(s_churn=1.0),
        lambda s, calls, patches: patches.setattr(
            type(s), "scale_model_input", diffusers.DDIMScheduler.scale_model_input
        ),
    ],
    ids=["sigmas", "config", "start", "keywords", "method"],
)
def test_cached_chain_is_not_stale(edit, monkeypatch):
    scheduler = Case("EulerDiscrete").make()
    calls = [(t, {}) for t in scheduler.timesteps]
    before = trace_chain(scheduler, calls, torch.empty(SHAPE))
    edit(scheduler, calls, monkeypatch)
    after = trace_chain(scheduler, calls, torch.empty(SHAPE))
    traced._chains.clear()
    assert before != after == trace_chain(scheduler, calls, torch.empty(SHAPE))


def test_untraceable_chain_raises_with_a_reason():
    scheduler = Case("DPMSolverMultistep", {"thresholding": True}).make()
    with pytest.raises(FusionFallback, match="thresholding"):
        trace_chain(scheduler, [(t, {}) for t in scheduler.timesteps], torch.empty(SHAPE))

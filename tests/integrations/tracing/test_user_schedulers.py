"""Schedulers that diffusers doesn't define: subclasses, copies of its modules, and code with hidden state."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.reports import Calls
from tests.integrations.compare import get_fallback_reasons, make_pair, randn
from tests.integrations.tracing.cases import (
    FLOW,
    SHAPE,
    STEPS,
    Case,
    assert_equivalent,
    copy_scheduler_class,
    diffusers,
    get_attributes,
    parametrize_cases,
)

GAIN = 0.5
GAINS = [0.5]
SETTINGS = SimpleNamespace(gain=0.5)
call_count = 0


def run_chain(case, scheduler):
    torch.manual_seed(0)
    results = [case.step(scheduler, i, t, *case.make_inputs(i))[0] for i, t in enumerate(scheduler.timesteps)]
    return results, get_attributes(scheduler), torch.rand(2)


def make_subclass(base, style):
    class Negating:
        @torch.no_grad()
        def step(self, *args, **kwargs):
            return (-super().step(*args, **kwargs)[0],)

    class Counting(base):
        step_count = 0

        def step(self, *args, **kwargs):
            self.step_count += 1
            return (super().step(*args, **kwargs)[0].tanh(),)

    class Nested(Counting):
        def step(self, *args, **kwargs):
            return (super().step(*args, **kwargs)[0] + 1,)

    return {"override": Counting, "two overrides": Nested, "mixin": type("Mixed", (Negating, base), {})}[style]


@pytest.mark.parametrize("style", ["override", "two overrides", "mixin"])
@parametrize_cases([Case("DDPM"), Case("EulerAncestralDiscrete"), Case("UniPCMultistep")])
def test_inherited_step_is_fused_under_an_override(case, style):
    original, patched = make_pair(case.restart(make_subclass(type(case.make()), style)()))
    assert_equivalent(run_chain(case, patched), run_chain(case, original), tolerance=1e-4)
    assert df.report(patched)["step"] == Calls(STEPS, {})


class ExplicitBase(diffusers.FlowMatchEulerDiscreteScheduler):
    def step(self, *args, **kwargs):
        return (diffusers.FlowMatchEulerDiscreteScheduler.step(self, *args, **kwargs)[0].tanh(),)


def test_base_step_called_by_name_is_fused():
    case = Case("FlowMatchEulerDiscrete")
    original, patched = make_pair(case.restart(ExplicitBase()))
    assert_equivalent(run_chain(case, patched), run_chain(case, original))
    assert df.report(patched)["step"] == Calls(STEPS, {})


@pytest.mark.parametrize("name", ["DDIM", "FlowMatchEulerDiscrete"])
def test_sample_runs_a_linear_override_of_a_patched_scheduler(name):
    case = Case(name)
    original, patched = make_pair(case.restart(make_subclass(type(case.make()), "mixin")()))
    expected = noise = randn(*SHAPE)
    for t in original.timesteps:
        expected = original.step(expected / 2, t, expected)[0]
    assert_equivalent(df.sample(lambda x, t: x / 2, patched, noise=noise), expected)


@parametrize_cases(
    [
        Case("UniPCMultistep", FLOW),
        Case("DPMSolverMultistep", FLOW),
        Case("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}),
        Case("FlowMatchEulerDiscrete"),  # it has its own output class
    ]
)
def test_copy_of_a_diffusers_module_is_fused(case, any_device):
    scheduler = case.restart(copy_scheduler_class(type(case.make()))(**case.config), any_device)
    original, patched = make_pair(scheduler)
    for i, t in enumerate(original.timesteps):
        inputs = case.make_inputs(i, device=any_device)
        expected, actual = (case.step(s, i, t, *inputs, torch.Generator().manual_seed(i)) for s in (original, patched))
        assert_equivalent((actual, get_attributes(patched)), (expected, get_attributes(original)))
    assert df.report(patched)["step"] == Calls(STEPS, {})


def test_overridden_helper_disables_the_port_of_scale_noise():
    class Constant(diffusers.FlowMatchEulerDiscreteScheduler):
        def index_for_timestep(self, timestep, schedule_timesteps=None):
            return 2

    (x, noise), pair = Case("").make_inputs(0), make_pair(Case("").restart(Constant()))
    expected, actual = (scheduler.scale_noise(x, scheduler.timesteps[:2], noise) for scheduler in pair)
    assert_equivalent(actual, expected)


class ScaledEuler(diffusers.SchedulerMixin, diffusers.ConfigMixin):
    """Euler steps of length `get_gain(sample)`, which each test defines."""

    config_name = "scheduler_config.json"
    class_gain = 0.5

    def __init__(self):
        self.register_to_config()
        self.sigmas = torch.ones(2)

    def step(self, model_output, timestep, sample):
        return sample.float() - self.get_gain(sample) * self.sigmas[0] * model_output


def test_overridden_config_property_falls_back():
    class Configured(ScaledEuler):
        config = property(lambda self: SETTINGS)

        def get_gain(self, sample):
            return self.config.gain

    scheduler, x = df.patch(Configured()), randn(*SHAPE)
    for SETTINGS.gain in (0.25, 0.5):
        assert_equivalent(scheduler.step(x, 0, x), (1 - SETTINGS.gain) * x)
    assert "Configured.config differs" in get_fallback_reasons(scheduler)


def increment_global(self, sample):
    global call_count
    call_count += 1
    return call_count


def catch_exception(self, sample):
    try:
        return sample.abs().mean()
    except Exception:
        return 1.0


def import_module(self, sample):
    import random

    return random.Random(0).random() * torch.get_num_threads()


def increment_class_attribute(self, sample):
    self.__class__.class_gain += 1
    return self.class_gain


def edit_sigmas(self, sample):
    self.sigmas.data.mul_(0.5)
    return 1.0


def run_scaled_euler(get_gain, monkeypatch):
    """Checks three equal calls, between which the state outside the scheduler changes. Returns the report."""
    results = []
    for patch in (copy.copy, df.patch):
        scheduler = patch(type("Scaled", (ScaledEuler,), {"get_gain": get_gain})())
        monkeypatch.setitem(globals(), "call_count", 0)
        torch.manual_seed(0)
        np.random.seed(0)
        for index in range(3):
            monkeypatch.setitem(globals(), "GAIN", index + 0.5)
            monkeypatch.setattr(ScaledEuler, "class_gain", index + 0.5)
            GAINS[0] = index + 0.5
            with torch.set_grad_enabled(index == 1):
                results.append(scheduler.step(randn(*SHAPE), 0, randn(*SHAPE, seed=1)))
    assert_equivalent(results[3:], results[:3])
    return scheduler


@pytest.mark.parametrize(
    "get_gain",
    [
        lambda self, sample: GAIN,
        lambda self, sample: self.class_gain,
        lambda self, sample: 2.0 if isinstance(sample, torch.Tensor) and torch.is_tensor(sample) else 3.0,
        lambda self, sample: float(np.sqrt(2.0)) * torch.exp(self.sigmas[1]),
    ],
    ids=["global constant", "class constant", "isinstance", "pure functions"],
)
def test_pure_code_is_fused(get_gain, monkeypatch):
    assert df.report(run_scaled_euler(get_gain, monkeypatch))["step"] == Calls(3, {})


@pytest.mark.parametrize(
    ("get_gain", "reason"),
    [
        (lambda self, sample: GAINS[0], "it uses GAINS"),
        (lambda self, sample, gains=GAINS: gains[0], "default argument"),
        (lambda self, sample: globals()["GAINS"][0], "it uses globals"),
        (lambda self, sample: torch.rand_like(self.sigmas[0]), "it uses torch.rand_like"),
        (lambda self, sample: torch.ones(()).uniform_(), "it uses uniform_"),
        (lambda self, sample: np.random.uniform(), "it uses numpy.random"),
        (lambda self, sample: 1.0 + torch.is_grad_enabled(), "it uses torch.is_grad_enabled"),
        (lambda self, sample: 1.0 + (type(sample) is torch.Tensor), "it uses type"),
        (lambda self, sample: 1.0 + hasattr(sample, "grad_fn"), "it uses hasattr"),
        (lambda self, sample: 1.0 + (sample.device.type in ("cuda", "xpu")), "device type"),
        (increment_global, "global variable"),
        (catch_exception, "try or with"),
        (import_module, "import statement"),
        (increment_class_attribute, "it uses __class__"),
        (edit_sigmas, "it uses data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_code_with_hidden_state_falls_back(get_gain, reason, monkeypatch):
    scheduler = run_scaled_euler(get_gain, monkeypatch)
    assert reason in get_fallback_reasons(scheduler) and not df.report(scheduler)["step"].fused

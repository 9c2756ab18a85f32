"""Traced schedulers, unpatched and patched: the steps of a chain, and the cost of tracing them."""

from functools import partial

import diffusers
import pytest
import torch

from benchmarks.suite import LATENT, VIDEO
from benchmarks.test_libraries import parametrize_implementations, time_implementation
from ddpm_fast.integrations.adapters import table_builder
from ddpm_fast.integrations.patching.state import get_state
from ddpm_fast.integrations.tracing.cache import get_plan_cache
from tests.integrations.tracing.cases import FLOW, copy_scheduler_class

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
SCHEDULERS = {
    "UniPC": partial(diffusers.UniPCMultistepScheduler, **BETAS),
    "DPMSolver": partial(diffusers.DPMSolverMultistepScheduler, **BETAS),
    "EulerAncestral": partial(diffusers.EulerAncestralDiscreteScheduler, **BETAS),
    "Euler": partial(diffusers.EulerDiscreteScheduler, **BETAS),
    "PNDM": partial(diffusers.PNDMScheduler, skip_prk_steps=True, **BETAS),
    "FlowMatchEuler": partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=3.0),
    # Like Wan's own UniPC: a copy of diffusers' in another package, on flow sigmas.
    "CopiedFlowUniPC": partial(copy_scheduler_class(diffusers.UniPCMultistepScheduler), **FLOW),
}
parametrize_schedulers = pytest.mark.parametrize("name", SCHEDULERS)


def prepare_chain(name, steps, dtype, x, clear_plans=False):
    """`step` alone, called as a pipeline calls it. `set_timesteps` isn't timed: the attributes are restored instead."""
    scheduler, x = SCHEDULERS[name](), x.to(dtype)
    scheduler.set_timesteps(steps, device=x.device)
    scheduler.is_scale_input_called = True
    initial_state = dict(vars(scheduler))
    list_names = [key for key, value in initial_state.items() if type(value) is list]
    outputs = [torch.randn_like(x) for _ in range(5)]  # more than any history holds
    calls = [(outputs[i % len(outputs)], t) for i, t in enumerate(scheduler.timesteps)]

    def call(scheduler):
        if clear_plans:
            get_plan_cache(type(scheduler), "step").entries.clear()
            table_builder._tables.clear()
            get_state(scheduler).last_lookups.clear()
        vars(scheduler).update(initial_state, **{key: initial_state[key].copy() for key in list_names})
        for output, t in calls:
            result = scheduler.step(output, t, x, return_dict=False)[0]
        return result

    return scheduler, call


@pytest.mark.benchmark(max_time=0.25, min_rounds=10)
@parametrize_implementations
@parametrize_schedulers
def test_latent(benchmark, name, implementation):
    time_implementation(
        benchmark,
        f"diffusers.{name}.30_steps",
        partial(prepare_chain, name, 30, torch.float32),
        LATENT,
        implementation,
        1e-4,
    )


@pytest.mark.benchmark(max_time=0.25, min_rounds=10)
@parametrize_implementations
def test_long_chain(benchmark, implementation):
    case = partial(prepare_chain, "FlowMatchEuler", 1000, torch.float32)
    time_implementation(benchmark, "diffusers.FlowMatchEuler.1000_steps", case, LATENT, implementation, 1e-4)


@pytest.mark.benchmark(max_time=0.25, min_rounds=3)
@parametrize_implementations
@parametrize_schedulers
def test_video(benchmark, name, implementation):
    case = partial(prepare_chain, name, 10, torch.bfloat16)
    time_implementation(benchmark, f"diffusers.{name}.10_steps_bfloat16", case, VIDEO, implementation, 2**-3)


@pytest.mark.benchmark(max_time=0.25, min_rounds=10)
@parametrize_implementations
@parametrize_schedulers
def test_first_chain(benchmark, name, implementation):
    case = partial(prepare_chain, name, 30, torch.float32, clear_plans=True)
    time_implementation(benchmark, f"diffusers.{name}.30_steps_first_time", case, LATENT, implementation, 1e-4)

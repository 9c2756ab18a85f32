"""A patched scheduler matches the library after any edit at any step."""

import copy
import pickle
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpm_fast as df
from ddpm_fast._native import build_call_key
from ddpm_fast.integrations.tracing import cache
from tests.integrations.compare import count_fused_calls, get_fallback_reasons, make_pair
from tests.integrations.tracing.cases import (
    STEPS,
    Case,
    assert_equivalent,
    diffusers,
    get_attributes,
    parametrize_cases,
)

EDITED_CASES = [
    Case("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}),
    Case("EulerAncestralDiscrete"),
    Case("FlowMatchEulerDiscrete"),
    Case("HeunDiscrete"),
    Case("LCM"),
    Case("PNDM", {"skip_prk_steps": True}),
    Case("UniPCMultistep"),
]
HELPERS = ("_sigma_to_alpha_sigma_t", "_get_prev_sample", "get_scalings_for_boundary_condition_discrete")


def get_levels_attribute(scheduler):
    return "sigmas" if "sigmas" in vars(scheduler) else "alphas_cumprod"


def get_histories(scheduler):
    return [vars(scheduler)[name] for name in ("model_outputs", "ets") if name in vars(scheduler)]


def increment_step_index(scheduler, increment):
    name = "counter" if "counter" in vars(scheduler) else "_step_index"
    vars(scheduler)[name] = max((vars(scheduler)[name] or 0) + increment, 0)


def edit_history(scheduler, edit):
    for history in get_histories(scheduler):
        history[:] = [None if tensor is None else edit(tensor) for tensor in history]


def wrap_with_half_result(function):
    def return_half(*args, **kwargs):
        result = function(*args, **kwargs)
        return result / 2 if isinstance(result, torch.Tensor) else (result[0] / 2, *result[1:])

    return return_half


def replace_helpers(holder, patches):
    for name in HELPERS:
        if hasattr(holder, name):
            patches.setattr(holder, name, wrap_with_half_result(getattr(holder, name)))


def replace_randn_tensor(scheduler, patches):
    module = sys.modules[type(scheduler).__module__]
    if hasattr(module, "randn_tensor"):
        patches.setattr(module, "randn_tensor", wrap_with_half_result(module.randn_tensor))


def move_to_subclass(scheduler, patches):
    scheduler.__class__ = type("Shifted", (type(scheduler),), {"step_index": property(lambda self: 1)})


EDITS = {
    "levels in place": lambda s, _: getattr(s, get_levels_attribute(s)).mul_(0.9),
    "levels through .data": lambda s, _: getattr(s, get_levels_attribute(s)).data.mul_(0.8),
    "levels through NumPy": lambda s, _: getattr(s, get_levels_attribute(s)).numpy().__imul__(0.7),
    "levels replaced": lambda s, _: setattr(s, get_levels_attribute(s), getattr(s, get_levels_attribute(s)) * 0.95),
    "levels' memory replaced": lambda s, _: setattr(
        getattr(s, get_levels_attribute(s)), "data", getattr(s, get_levels_attribute(s)) * 0.85
    ),
    "the last level": lambda s, _: getattr(s, get_levels_attribute(s)).__setitem__(-1, 0.004),
    "timesteps": lambda s, _: s.timesteps.copy_(s.timesteps // 2 + 1),
    "index back": lambda s, _: increment_step_index(s, -1),
    "index forward": lambda s, _: increment_step_index(s, 1),
    "begin index": lambda s, _: vars(s).update(_begin_index=2, _step_index=None),
    "history's values": lambda s, _: edit_history(s, lambda tensor: tensor.mul_(0.5)),
    "history's dtype": lambda s, _: edit_history(s, torch.Tensor.double),
    "history's shape": lambda s, _: edit_history(s, lambda tensor: tensor[:1]),
    "history's order": lambda s, _: [history.reverse() for history in get_histories(s)],
    "history aliased": lambda s, _: [h.__setitem__(0, h[-1]) for h in get_histories(s) if h],
    "history shortened": lambda s, _: [history.__delitem__(slice(1)) for history in get_histories(s)],
    "a stored scalar": lambda s, _: getattr(s, "dt", None) is None or s.dt.mul_(2),
    "the order": lambda s, _: vars(s).update(lower_order_nums=0),
    "a list of settings": lambda s, _: setattr(s, "disable_corrector", [1, 2]),
    "config registered": lambda s, _: s.register_to_config(prediction_type="v_prediction", stochastic_sampling=True),
    "config in place": lambda s, _: vars(s.config).update(prediction_type="sample", clip_sample=True),
    "config's item": lambda s, _: s.config.__setitem__("solver_type", "heun"),
    "helper on the object": replace_helpers,
    "helper on the class": lambda s, patches: replace_helpers(type(s), patches),
    "step on the class": lambda s, patches: patches.setattr(type(s), "step", wrap_with_half_result(type(s).step)),
    "randn_tensor": replace_randn_tensor,
    "torch.randn": lambda s, patches: patches.setattr(torch, "randn", wrap_with_half_result(torch.randn)),
    "the class": move_to_subclass,
    "__dict__ swapped": lambda s, _: setattr(s, "__dict__", dict(vars(s))),
}


def run_with_edits(case, scheduler, edits=()):
    """The result or exception of each step, with the attributes and the generator after it."""
    observations, data = [], [case.make_inputs(i) for i in range(STEPS)]
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patches:
        for i, (output, x) in enumerate(data):
            for name in [name for position, name in edits if position == i]:
                EDITS[name](scheduler, patches)
            try:
                t = scheduler.timesteps[i]
                result = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else None
                result = result, case.step(scheduler, i, t, output, x, return_dict=False)
            except Exception as error:
                result = type(error).__name__
            observations.append(copy.deepcopy((result, get_attributes(scheduler), torch.rand(2))))
    return observations


def assert_same_after_edits(case, edits):
    original, patched = make_pair(case.make())
    run_with_edits(case, copy.deepcopy(patched))  # so that there is a plan for every step of the unedited chain
    assert_equivalent(run_with_edits(case, patched, edits), run_with_edits(case, original, edits), tolerance=1e-4)


@parametrize_cases(EDITED_CASES)
@settings(max_examples=20)
@given(edits=st.lists(st.tuples(st.integers(0, STEPS - 1), st.sampled_from(list(EDITS))), min_size=2, max_size=4))
def test_no_plan_is_stale(case, edits):
    assert_same_after_edits(case, edits)


@pytest.mark.parametrize("name", EDITS)
def test_single_edit_invalidates_plans(name):
    for case in (EDITED_CASES[0], EDITED_CASES[3], EDITED_CASES[5]):
        assert_same_after_edits(case, [(3, name)])


def test_edits_of_values_stay_fused():
    case = Case("UniPCMultistep")
    scheduler = df.patch(case.make())
    run_with_edits(case, scheduler, [(1, "levels in place"), (2, "history's values"), (3, "config registered")])
    assert df.report(scheduler)["step"].fused == STEPS


def test_helper_override_with_a_closure_falls_back():
    gain = [1.0]

    class Renamed(diffusers.DPMSolverMultistepScheduler):
        def describe(self):
            return "mine"

    class Scaled(diffusers.DPMSolverMultistepScheduler):
        def convert_model_output(self, *args, **kwargs):
            return gain[0] * super().convert_model_output(*args, **kwargs)

    case = Case("DPMSolverMultistep")
    for cls, reason in [(Renamed, ""), (Scaled, "Scaled.convert_model_output differs from the library's")]:
        for gain[0] in (1.0, 0.5):
            original, patched = make_pair(case.restart(cls()))
            assert_equivalent(run_with_edits(case, patched), run_with_edits(case, original))
            assert get_fallback_reasons(patched) == reason


def test_default_dtype_is_part_of_the_key():
    case = Case("SCM")  # it draws in the default dtype
    output, x = case.make_inputs(0)
    schedulers = [df.patch(case.make()) for _ in range(2)]
    try:
        for scheduler, dtype in zip(schedulers, (torch.float32, torch.float64), strict=True):
            torch.set_default_dtype(dtype)
            assert scheduler.step(output, scheduler.timesteps[0], x)[0].dtype is dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s)), df.unpatch])
def test_copy_or_unpatch_in_mid_chain(make_copy):
    case = Case("UniPCMultistep")
    original, patched = make_pair(case.make())
    for i, t in enumerate(original.timesteps):
        patched = make_copy(patched) if i == 3 else patched
        assert_equivalent(*(case.step(scheduler, i, t, *case.make_inputs(i)) for scheduler in (patched, original)))


@pytest.mark.parametrize(("limit", "value"), [("MAX_PLANS", 8), ("MAX_BYTES", 20_000)])
def test_cache_is_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(cache, limit, value)
    case = Case("FlowMatchEulerDiscrete", {"stochastic_sampling": True})  # its deterministic step isn't traced
    scheduler = df.patch(case.make())
    for shift in range(20, 30):
        scheduler.set_shift(shift / 7)
        run_with_edits(case, case.restart(scheduler))
        assert 0 < len(cache.get_plan_cache(type(scheduler), "step").entries) <= 10
    assert count_fused_calls(scheduler) == 10 * STEPS


def test_threads_share_plans_while_plans_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 5)
    case, results = Case("UniPCMultistep"), []

    def run_chain(scheduler):
        return [case.step(scheduler, i, t, *case.make_inputs(i)) for i, t in enumerate(scheduler.timesteps)]

    schedulers = [df.patch(case.make()) for _ in range(6)]
    threads = [threading.Thread(target=lambda s=s: results.append(run_chain(s))) for s in schedulers]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert_equivalent(results, [run_chain(case.make())] * len(threads))
    assert not get_fallback_reasons(schedulers)


def test_long_array_is_keyed_by_value_after_eviction():
    scheduler = Case("FlowMatchEulerDiscrete").make()

    def build_key(sigmas):
        return build_call_key(scheduler, (sigmas,), {}, {}, None)[0]

    sigmas = torch.linspace(1, 0, 1000)
    keys = [build_key(sigmas)]
    assert len(keys[0]) < 100 and build_key(sigmas.clone()) == build_key(sigmas.repeat_interleave(2)[::2]) == keys[0]
    for _ in range(1100):  # more than the interner holds
        sigmas[-1] += 1
        keys.append(build_key(sigmas))
    assert len(set(keys)) == len(keys)

"""Traced steps against the library's own."""

import copy
import logging

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.tracing import cache
from tests.integrations.compare import assert_same_result, compute_tolerance, get_fallback_reasons, make_pair, randn
from tests.integrations.tracing.cases import (
    CASES,
    DEFAULTS,
    SHAPE,
    Case,
    assert_equivalent,
    diffusers,
    get_attributes,
    parametrize_cases,
)

POPULAR_CASES = [
    case
    for case in CASES
    if case.name in ("DPMSolverMultistep", "EulerAncestralDiscrete", "FlowMatchEulerDiscrete", "PNDM", "UniPCMultistep")
]


def scale_and_step(case, scheduler, i, t, output, x, generator=None):
    scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else None
    return scaled, case.step(scheduler, i, t, output, x, generator)


def assert_same_chain(case, pair, tolerance=1e-5, dtypes=(torch.float32,) * 2, device="cpu", generators=lambda: None):
    """After every step the results, the attributes and the generator agree."""
    for i, timesteps in enumerate(zip(*map(case.get_timesteps, pair), strict=True)):
        output, x = (data.to(dtype) for data, dtype in zip(case.make_inputs(i, device=device), dtypes, strict=True))
        observations = []
        for scheduler, t in zip(pair, timesteps, strict=True):
            torch.manual_seed(i)
            generator = generators()
            result = scale_and_step(case, scheduler, i, t, output, x, generator)
            states = [g.get_state() for g in (generator if isinstance(generator, list) else [generator]) if g]
            observations.append((result, get_attributes(scheduler), states, torch.randn(4, device=device)))
        assert_equivalent(observations[1], observations[0], tolerance)


@parametrize_cases(CASES)
def test_chain_matches_the_library(case, any_device):
    pair = make_pair(case.make(any_device))
    # The library finds this one's derivative as (x - (x - σv)) / σ, which magnifies its rounding at σ = 0.001.
    tolerance = compute_tolerance(1000) if case.name == "FlowMatchHeunDiscrete" else 1e-5
    assert_same_chain(case, pair, tolerance, device=any_device)
    assert not get_fallback_reasons(pair[1]) and df.report(pair[1])["step"].fused == len(case.get_timesteps(pair[1]))


def test_cases_cover_all_library_schedulers():
    ported = {"DDPM", "DDIM"}
    unfused = {"CosineDPMSolverMultistep", "DPMSolverSDE", "Piflow", "RePaint", "RFD4Proteina"}
    discrete = {"Amused", "BlockRefinement", "DiscreteDDIM", "EntropyBound", "VQDiffusion"}
    without_step = {"KarrasVe", "ScoreSdeVe", "ScoreSdeVp"}
    names = {name.removesuffix("Scheduler") for name in diffusers.schedulers.__all__ if name.endswith("Scheduler")}
    unknown = names - ported - unfused - discrete - without_step - {case.name for case in DEFAULTS}
    if unknown and tuple(map(int, diffusers.__version__.split(".")[:2])) > (0, 44):
        pytest.skip(f"newer than these tests: {sorted(unknown)}")
    assert not {name for name in unknown if not name.startswith("Flax")}


@parametrize_cases(DEFAULTS)
@pytest.mark.parametrize("sample_dtype", [torch.bfloat16, torch.float32], ids=["half", "mixed"])
def test_half_precision_matches_library_dtypes_and_draws(case, sample_dtype):
    pair = make_pair(case.make())
    assert_same_chain(case, pair, tolerance=None, dtypes=(torch.bfloat16, sample_dtype))
    assert not get_fallback_reasons(pair[1])


@parametrize_cases(POPULAR_CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_as_close_to_float64_as_the_library(case, dtype, monkeypatch):
    original, patched = make_pair(case.make())
    reference_scheduler, errors = copy.deepcopy(original), torch.zeros(2)
    original_randn, cast = torch.randn, torch.Tensor.to
    for i, t in enumerate(original.timesteps):
        output, x = case.make_inputs(i, dtype)
        results, draws = [], []
        with monkeypatch.context() as patches:
            patches.setattr(torch, "randn", lambda *a, **k: draws.append(original_randn(*a, **k)) or draws[-1])  # noqa: B023
            results.append(scale_and_step(case, original, i, t, output, x, torch.Generator().manual_seed(i))[1][0])
        results.append(scale_and_step(case, patched, i, t, output, x, torch.Generator().manual_seed(i))[1][0])
        with monkeypatch.context() as patches:  # the same noise, and no cast to float32
            patches.setattr(torch, "randn", lambda *a, **k: draws[-1].double())  # noqa: B023
            patches.setattr(torch.Tensor, "to", lambda x, *a, **k: x if a == (torch.float32,) else cast(x, *a, **k))
            reference = scale_and_step(case, reference_scheduler, i, t, output.double(), x.double())[1][0]
        assert reference.dtype is torch.float64
        errors += torch.stack([((result - reference) / reference.std()).square().mean() for result in results])
    assert errors[1] <= errors[0] and not get_fallback_reasons(patched)


@parametrize_cases([Case("EulerDiscrete", {"use_karras_sigmas": True}), Case("FlowMatchHeunDiscrete")])
def test_float32_is_within_one_rounding_of_float64(case):
    """Given the same output every time, both take Euler steps. The library forms x0 and subtracts it again."""
    scheduler = df.patch(case.make())
    output, x = randn(*SHAPE), 50 * randn(*SHAPE, seed=1)
    for i, t in enumerate(scheduler.timesteps):
        start = i - i % scheduler.order
        terms = x.double(), (scheduler.sigmas[start + 1] - scheduler.sigmas[start]).double() * output.double()
        actual = scale_and_step(case, scheduler, i, t, output, x)[1][0]
        assert ((actual - sum(terms)).abs() <= 2**-23 * (terms[0].abs() + terms[1].abs())).all()


@parametrize_cases(POPULAR_CASES)
def test_float64_stays_float64(case):
    pair = make_pair(case.make())
    casts_to_float32 = case.name not in ("PNDM", "UniPCMultistep")  # the others cast the sample to float32
    assert_same_chain(case, pair, tolerance=1e-5 if casts_to_float32 else 1e-11, dtypes=(torch.float64,) * 2)
    assert not get_fallback_reasons(pair[1])


@parametrize_cases([Case("EulerAncestralDiscrete"), Case("CogVideoXDPM"), Case("SASolver")])
@pytest.mark.parametrize("count", [None, 1, 2])
def test_generators(case, count, any_device):
    def make_generators():
        generators = [torch.Generator().manual_seed(seed) for seed in range(count or 1)]
        return generators if count else generators[0]

    pair = make_pair(case.make(any_device))
    assert_same_chain(case, pair, device=any_device, generators=make_generators)
    assert not get_fallback_reasons(pair[1])


@parametrize_cases(
    [*POPULAR_CASES, Case("DDIMInverse"), Case("HeunDiscrete", {"clip_sample": True}), Case("LMSDiscrete")]
)
def test_gradients_through_a_chain(case):
    def compute_gradients(scheduler):
        torch.manual_seed(0)
        start, gain = randn(*SHAPE).requires_grad_(), torch.tensor(0.4, requires_grad=True)
        x = start
        for i, t in enumerate(scheduler.timesteps):
            x = scale_and_step(case, scheduler, i, t, gain * x, x)[1][0]
        return torch.autograd.grad(x.square().mean(), [start, gain])

    original, patched = make_pair(case.make())
    for actual, expected in zip(compute_gradients(patched), compute_gradients(original), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max().item())
    assert not get_fallback_reasons(patched)


@parametrize_cases([*POPULAR_CASES, Case("HeunDiscrete")])
@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_modes(case, context):
    with context():
        pair = make_pair(case.make())
        uses_bfloat16 = (
            torch.is_autocast_enabled("cpu") and case.name == "UniPCMultistep"
        )  # its einsum becomes bfloat16
        assert_same_chain(case, pair, tolerance=3e-2 if uses_bfloat16 else 1e-5)
    assert not get_fallback_reasons(pair[1])


@pytest.mark.parametrize("layouts", [(0, 1), (1, 0), (1, 1)])
@parametrize_cases([Case("EulerDiscrete"), Case("DPMSolverMultistep"), Case("FlowMatchEulerDiscrete"), Case("PNDM")])
def test_layouts(case, layouts):
    formats = torch.contiguous_format, torch.channels_last
    output, x = (data.to(memory_format=formats[i]) for data, i in zip(case.make_inputs(0), layouts, strict=True))
    assert_same_result(make_pair(case.make()), lambda s: scale_and_step(case, s, 0, s.timesteps[0], output, x)[1][0])


@parametrize_cases([case for case in DEFAULTS if case.name != "HeliosDMD"])
@pytest.mark.parametrize("has_begin_index", [False, True])
def test_noising(case, has_begin_index, any_device):
    pair = make_pair(case.make(any_device))
    x, noise = case.make_inputs(0, device=any_device)
    for scheduler in pair:
        if has_begin_index and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(1)
    for name in ("add_noise", "get_velocity", "scale_noise"):
        for indices in ([1], [1, 1], [2, 0]) if hasattr(pair[0], name) else ():
            t = pair[0].timesteps[indices]
            if case.name == "FlowMatchHeunDiscrete":
                t = t[0]
            arguments = (x, t, noise) if name == "scale_noise" else (x, noise, t)
            expected, actual = ((getattr(s, name)(*arguments), get_attributes(s)) for s in pair)
            assert_equivalent(actual, expected)
    assert not get_fallback_reasons(pair[1])


@parametrize_cases([Case("EulerDiscrete"), Case("DPMSolverMultistep")])
def test_training_with_random_timesteps_traces_once(case, any_device):
    original, patched = make_pair(type(case.make())())
    plans = cache.get_plan_cache(type(patched), "add_noise").entries
    plans.clear()
    for batch in (5, 9, 9):
        x, noise = (randn(batch, 3, 4, seed=seed).to(any_device).requires_grad_() for seed in range(2))
        t = original.timesteps[torch.randint(1000, (batch,))].to(any_device)
        actual, expected = (scheduler.add_noise(x, noise=noise, timesteps=t) for scheduler in (patched, original))
        assert_equivalent(*((y, torch.autograd.grad(y.sum(), [x, noise])) for y in (actual, expected)))
    assert len(plans) == 1 and not get_fallback_reasons(patched)
    for scheduler in (original, patched):
        scheduler.sigmas.mul_(0.5)
    assert_equivalent(patched.add_noise(x, noise, t), original.add_noise(x, noise, t))


def test_continuous_timesteps_per_sample_fall_back():
    x, noise = Case("").make_inputs(0)
    pair = make_pair(Case("FlowMapEulerDiscrete").make())
    assert_same_result(pair, lambda s: s.scale_noise(x, torch.tensor([12.3, 456.7]), noise), falls_back="not among")


def test_list_and_tensor_identity_is_preserved():
    case = Case("UniPCMultistep")
    scheduler = df.patch(case.make())
    history, t, (output, x) = scheduler.model_outputs, scheduler.timesteps[0], case.make_inputs(0)
    scheduler.step(output, t, x)
    assert scheduler.model_outputs is history and history[-1] is not None
    assert scheduler.timestep_list[-1] is t and scheduler.last_sample is x


def test_library_warnings_are_emitted_on_every_call(monkeypatch):
    case, warnings = Case("EulerDiscrete"), []
    monkeypatch.setattr(logging.getLogger(type(case.make()).__module__), "warning", warnings.append)
    for _ in range(2):
        scheduler = df.patch(case.make())
        scheduler.step(case.make_inputs(0)[0], scheduler.timesteps[0], case.make_inputs(0)[1])
    assert len(warnings) == 2 and "scale_model_input" in warnings[1] and not get_fallback_reasons(scheduler)


MASK = (randn(*SHAPE) > 0).float()


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("DPMSolverMultistep", {"thresholding": True}), "thresholding"),
        (Case("DPMSolverMultistep", {"variance_type": "learned_range"}), "learned variance"),
        (Case("DPMSolverSDE", {"noise_sampler_seed": 0}), "Brownian"),
        (Case("CosineDPMSolverMultistep"), "Brownian"),
        (Case("RePaint", {}, {"original_image": randn(*SHAPE), "mask": MASK}), "mask"),
        (Case("SASolver", {"tau_func": lambda t: SHAPE[0] / 4}), "tau_func"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_nonlinear_step_falls_back(case, reason):
    if reason == "Brownian":
        pytest.importorskip("torchsde")
    pair = make_pair(case.make())
    assert_same_chain(case, pair)
    assert reason in get_fallback_reasons(pair[1])


def test_absent_term_with_infinite_coefficient_is_zero():
    """UniPC's last step with bh1, where the library gives NaN. A step to no noise ends on the predicted x0."""
    case = Case("UniPCMultistep", {"solver_type": "bh1"})
    original, patched = make_pair(case.make())
    for i, t in enumerate(original.timesteps):
        expected, actual = (case.step(item, i, t, *case.make_inputs(i))[0] for item in (original, patched))
    assert expected.isnan().all() and not get_fallback_reasons(patched)
    assert_equivalent(actual, original.model_outputs[-1])


def test_scheduler_without_fusable_methods_is_reported():
    scheduler = df.patch(diffusers.schedulers.ScoreSdeVpScheduler())
    assert "no method to fuse" in repr(df.report(scheduler))


@parametrize_cases([Case(name) for name in ("HeunDiscrete", "FlowMatchHeunDiscrete", "KDPM2AncestralDiscrete")])
def test_scheduler_made_in_inference_mode_is_fused(case):
    with torch.inference_mode():
        test_chain_matches_the_library(case, None)


def test_timesteps_per_token_fall_back():
    output, x, per_token = randn(2, 5, 4), randn(2, 5, 4, seed=1), torch.linspace(300, 900, 10).reshape(2, 5)
    pair = make_pair(Case("FlowMatchEulerDiscrete").make())
    assert_same_result(
        pair, lambda s: s.step(output, s.timesteps[0], x, per_token_timesteps=per_token), falls_back="data"
    )


def test_nested_solver_falls_back():
    case = Case("UniPCMultistep")
    original = case.make()
    original.solver_p = Case("DEISMultistep").make()
    pair = make_pair(original)
    for i, t in enumerate(original.timesteps):
        assert_same_result(pair, lambda s: case.step(s, i, t, *case.make_inputs(i)), falls_back="solver_p")  # noqa: B023


def test_every_scheduler_can_be_patched_and_reported_on():
    classes = [
        getattr(diffusers.schedulers, name) for name in diffusers.schedulers.__all__ if name.endswith("Scheduler")
    ]
    available = [cls for cls in classes if issubclass(cls, diffusers.SchedulerMixin)]  # the rest lack a dependency
    assert len(available) > 40
    for cls in available:
        scheduler = object.__new__(cls)  # some have no default settings
        assert type(df.patch(scheduler)) is cls
        assert not hasattr(cls, "step") or "step" in df.report(scheduler)


def test_library_errors_propagate():
    scheduler = df.patch(Case("EulerDiscrete").make())
    with pytest.raises(ValueError, match="integer indices"):
        scheduler.step(randn(*SHAPE), 3, randn(*SHAPE))
    with pytest.raises(RuntimeError, match="must match"):
        scheduler.step(randn(*SHAPE), scheduler.timesteps[0], randn(2, 3, 4, 5))


def test_gradient_reaches_the_sigmas():
    scheduler = df.patch(Case("FlowMatchEulerDiscrete").make())
    scheduler.sigmas.requires_grad_()
    scheduler.step(torch.ones(SHAPE), scheduler.timesteps[0], randn(*SHAPE))[0].mean().backward()
    torch.testing.assert_close(scheduler.sigmas.grad[:3], torch.tensor([-1.0, 1.0, 0.0]))
    assert "sigmas needs a gradient" in get_fallback_reasons(scheduler)

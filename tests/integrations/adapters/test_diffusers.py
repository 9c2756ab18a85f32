"""Patched diffusers schedulers against unpatched ones, call by call."""

import copy
import inspect
import itertools
import math
import sys
from operator import methodcaller

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.adapters.registry import get_chain
from ddpm_fast.integrations.patching.state import get_cached_array
from tests.integrations.compare import (
    ToyModel,
    assert_same,
    assert_same_chain,
    assert_same_result,
    count_fused_calls,
    get_fallback_reasons,
    make_pair,
    randn,
    run_scheduler_loop,
)

diffusers = pytest.importorskip("diffusers")
DDPM, DDIM = diffusers.DDPMScheduler, diffusers.DDIMScheduler

SHAPE = (2, 3, 12, 12)
X, OUTPUT = randn(*SHAPE), randn(*SHAPE, seed=1)
PREDICTIONS = ["epsilon", "v_prediction", "sample"]
CLIPS = {
    "unclipped": {"clip_sample": False},
    "clipped": {"clip_sample_range": 2},
    "threshold": {"thresholding": True, "sample_max_value": 3.0, "dynamic_thresholding_ratio": 0.9},
    "threshold of one": {"thresholding": True},
}
parametrize_schedulers = pytest.mark.parametrize("cls", [DDPM, DDIM])


def make_test_pair(cls, steps=10, **config):
    scheduler = cls(**config)
    if steps:
        scheduler.set_timesteps(steps)
    return make_pair(scheduler)


def get_noise_options(cls):
    return {"eta": 0.5} if cls is DDIM else {}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("variance", ["fixed_small", "fixed_small_log", "fixed_large", "learned", "learned_range"])
def test_ddpm_step_over_the_options(variance, prediction, clip):
    output = torch.cat([OUTPUT, randn(*SHAPE, seed=2).sigmoid()], 1) if "learned" in variance else OUTPUT
    for steps, spacing in [(None, "leading"), (7, "trailing"), (50, "linspace")]:
        config = {"variance_type": variance, "prediction_type": prediction, "timestep_spacing": spacing}
        pair = make_test_pair(DDPM, steps, **config, **CLIPS[clip])
        for t in pair[0].timesteps[[0, 3, -2, -1]]:
            assert_same_result(pair, lambda s, t=t: s.step(output, t, X))


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("to_one", [True, False])
def test_ddim_step_over_the_options(to_one, prediction, clip):
    pair = make_test_pair(DDIM, 7, prediction_type=prediction, set_alpha_to_one=to_one, steps_offset=1, **CLIPS[clip])
    for t, eta, recompute in itertools.product(pair[0].timesteps[[0, 3, -1]], [0, 0.3, 1.0], [False, True]):
        assert_same_result(pair, lambda s, args=(t, X, eta, recompute): s.step(OUTPUT, *args))


@parametrize_schedulers
@pytest.mark.parametrize("schedule", ["linear", "scaled_linear", "squaredcos_cap_v2"])
def test_every_step_of_each_schedule(cls, schedule):
    pair = make_test_pair(cls, 40, beta_schedule=schedule, timestep_spacing="trailing", prediction_type="v_prediction")
    for t in pair[0].timesteps.tolist():
        assert_same_result(pair, lambda s, t=t: s.step(OUTPUT, t, X, return_dict=False, **get_noise_options(cls)))


@parametrize_schedulers
def test_trailing_spacing_that_ends_at_minus_one(cls):
    steps = next(n for n in range(2, 999) if len(np.arange(1000, 0, -1000 / n)) > n)
    pair = make_test_pair(cls, steps, timestep_spacing="trailing")
    assert pair[0].timesteps[-1] == -1
    assert_same_result(pair, lambda s: s.step(OUTPUT, s.timesteps[-2], X))
    assert torch.equal(pair[1].step(OUTPUT, pair[1].timesteps[-1], X).prev_sample, X)


def test_custom_timesteps():
    pair = make_test_pair(DDPM, None)
    for scheduler in pair:
        scheduler.set_timesteps(timesteps=[900, 450, 449, 3])
    for t in [900, 450, np.int64(449), 3]:
        assert_same_result(pair, lambda s, t=t: s.step(OUTPUT, t, X))
    with pytest.raises(IndexError, match="timestep 451"):
        pair[1].step(OUTPUT, 451, X)


@parametrize_schedulers
@pytest.mark.parametrize("count", [None, 1, 2, 3])
def test_generators(cls, count):
    def call(scheduler):
        generators = [torch.Generator().manual_seed(i) for i in range(count or 1)]
        result = scheduler.step(
            OUTPUT, 500, X, generator=generators if count else generators[0], **get_noise_options(cls)
        )
        return result, [torch.rand(3, generator=g) for g in generators]

    assert_same_result(make_test_pair(cls), call, falls_back="3 generators" if count == 3 else None)


def test_variance_noise():
    pair, noise = make_test_pair(DDIM), randn(*SHAPE, seed=4)
    for eta in [0.0, 0.7]:
        assert_same_result(pair, lambda s, eta=eta: s.step(OUTPUT, 500, X, eta, variance_noise=noise))
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X, 0.7, variance_noise=noise.double()))
    with pytest.raises(ValueError, match="both generator and variance_noise"):
        pair[1].step(OUTPUT, 500, X, 0.7, generator=torch.Generator(), variance_noise=noise)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat(1, 2, 1, 1)[:, :3],
}


@parametrize_schedulers
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("clip", ["clipped", "threshold"])
def test_layouts(cls, prediction, clip):
    pair = make_test_pair(cls, prediction_type=prediction, **CLIPS[clip])
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        x, output = first(X), second(OUTPUT)
        assert_same_result(pair, lambda s, x=x, output=output: s.step(output, 500, x, **get_noise_options(cls)))
        for name in ["add_noise", "get_velocity"]:
            assert_same_result(pair, methodcaller(name, x, output, torch.tensor([5, 700])))


@parametrize_schedulers
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("t", [500, torch.tensor([500])])
def test_dtypes(cls, prediction, t):
    pair = make_test_pair(cls, prediction_type=prediction, clip_sample=False)
    for x_dtype, dtype in itertools.product([torch.float16, torch.bfloat16, torch.float32, torch.float64], repeat=2):
        x, output = X.to(x_dtype), OUTPUT.to(dtype)
        rounding = max(4e-6, 4 * torch.finfo(x_dtype).eps, 4 * torch.finfo(dtype).eps)  # the library's own rounding
        assert_same_result(pair, lambda s, x=x, output=output: s.step(output, t, x, **get_noise_options(cls)), rounding)


@parametrize_schedulers
@pytest.mark.parametrize("name", ["add_noise", "get_velocity"])
def test_noising_broadcasts(cls, name):
    pair = make_test_pair(cls)
    for x, noise, t in [
        (X, OUTPUT, [0, 999]),
        (X, OUTPUT, 5),
        (X, OUTPUT, [-1]),
        (X, OUTPUT, [[3], [-1000]]),
        (X[:1], OUTPUT[:1], [1, 20, 300]),
        (X[:1], OUTPUT, [1, 20]),
        (X, OUTPUT[0], [1, 20]),
        (X[:, 0, 0, 0], OUTPUT[:, 0, 0, 0], [1, 20]),
        (X[:0], OUTPUT[:0], 7),
    ]:
        assert_same_result(pair, methodcaller(name, x, noise, torch.tensor(t, dtype=torch.int32)))
    assert_same_result(pair, lambda s: getattr(s, name)(X.double(), OUTPUT.double(), torch.tensor([0, 9])), 1e-15)
    assert_same_result(pair, lambda s: getattr(s, name)(X[0], OUTPUT, torch.tensor(4)), falls_back="line up")


@parametrize_schedulers
@pytest.mark.parametrize("clip", CLIPS)
def test_gradients(cls, clip):
    def call(scheduler):
        x, output = (X / 2).requires_grad_(), OUTPUT.clone().requires_grad_()
        prev, x0 = scheduler.step(output, 300, x, return_dict=False, **get_noise_options(cls))
        return torch.autograd.grad(prev.square().sum() + x0.sin().sum(), (x, output))

    assert_same_result(make_test_pair(cls, **CLIPS[clip]), call, 1e-5)


def test_coefficients_that_need_gradients_get_them():
    def call(scheduler):
        scheduler.alphas_cumprod.requires_grad_()
        return torch.autograd.grad(scheduler.step(OUTPUT, 500, X)[0].sum(), scheduler.alphas_cumprod)

    pair = make_test_pair(DDPM)
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
    assert_same_result(pair, call, falls_back="alphas_cumprod needs a gradient")


EDITS = {
    "set_timesteps": lambda s: s.set_timesteps(20),
    "register_to_config": lambda s: s.register_to_config(prediction_type="v_prediction"),
    "config attribute": lambda s: setattr(s.config, "clip_sample_range", 0.25),
    "replace": lambda s: setattr(s, "alphas_cumprod", s.alphas_cumprod**2),
    "edit": lambda s: s.alphas_cumprod.mul_(0.5),
    "edit data": lambda s: s.alphas_cumprod.data.mul_(0.5),
    "replace data": lambda s: setattr(s.alphas_cumprod, "data", s.alphas_cumprod / 2),
    "edit through numpy": lambda s: s.alphas_cumprod.numpy().__setitem__(500, 0.01),
}


@parametrize_schedulers
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tables_are_rebuilt_after_edits(cls, edit, mode, memory):
    with mode():
        pair = make_test_pair(cls)
        before = assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
        for scheduler in pair:
            EDITS[edit](scheduler)
        assert not torch.allclose(assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))[0], before[0])


def test_tables_follow_edited_timesteps_and_variance():
    pair = make_test_pair(DDPM)
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
    for scheduler in pair:
        scheduler.timesteps[5] = 123
        scheduler.register_to_config(variance_type="fixed_large")
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
    for scheduler in pair:
        scheduler.register_to_config(variance_type="fixed_small_log")
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X), falls_back="'fixed_small' on the scheduler")


@pytest.mark.parametrize(
    "edit",
    [lambda t: setattr(t, "data", t[::2]), lambda t: t.resize_(5), lambda t: t.data[5:].sub_(50).abs_()],
    ids=["data", "resize", "write through data"],
)
def test_tables_follow_timesteps_edited_in_place(edit, memory):
    pair = make_test_pair(DDPM, None)
    for scheduler in pair:
        scheduler.set_timesteps(10)
        scheduler.timesteps = scheduler.timesteps.clone()
    before = assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
    for scheduler in pair:
        edit(scheduler.timesteps)
    assert not torch.allclose(assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))[0], before[0])
    for scheduler in pair:
        scheduler.timesteps[0] = 555
    assert_same_result(pair, lambda s: s.step(OUTPUT, 555, X))


def test_a_cached_array_can_be_resized():
    scheduler = df.patch(DDPM())
    scheduler.step(OUTPUT, 500, X)
    assert scheduler.alphas_cumprod.resize_(5000).shape == (5000,)


def test_copies_that_share_an_array_both_follow_it(memory):
    original, patched = make_test_pair(DDPM)
    both = [patched, copy.copy(patched)]
    for _ in range(3):
        for item in both:
            assert_same_result((original, item), methodcaller("add_noise", X, OUTPUT, torch.tensor([5, 700])))
        for scheduler in (original, patched):
            scheduler.alphas_cumprod.data.mul_(0.5)


def test_an_array_that_is_only_read_is_not_copied_again(memory):
    scheduler, t = df.patch(DDPM()), torch.tensor([5, 700])
    scheduler.add_noise(X, OUTPUT, t)
    cached = get_cached_array(scheduler, "alphas_cumprod")
    scheduler.alphas_cumprod.sqrt()[t], scheduler.alphas_cumprod[t]  # as for a min-SNR weight
    scheduler.add_noise(X, OUTPUT, t)
    assert get_cached_array(scheduler, "alphas_cumprod") is cached


@parametrize_schedulers
@pytest.mark.parametrize("name", ["randn_tensor", "randn"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_replaced_source_of_noise_is_used(cls, name, compiled, monkeypatch):
    pair = make_test_pair(cls)
    torch.compiler.reset()
    step = torch.compile(pair[1].step, backend="eager") if compiled else pair[1].step
    step(OUTPUT, 500, X, **get_noise_options(cls))
    monkeypatch.setattr(torch if name == "randn" else sys.modules[cls.__module__], name, lambda *_, **__: X.cos())
    assert_same(step(OUTPUT, 500, X, **get_noise_options(cls)), pair[0].step(OUTPUT, 500, X, **get_noise_options(cls)))
    assert compiled or f"{name} is replaced" in get_fallback_reasons(pair[1])
    with pytest.raises(ValueError, match=f"{name} is replaced"):
        get_chain(pair[0])
    monkeypatch.undo()
    before = count_fused_calls(pair[1])
    pair[1].step(OUTPUT, 500, X)
    assert count_fused_calls(pair[1]) == before + 1


@parametrize_schedulers
@pytest.mark.parametrize("clip", ["unclipped", "clipped"])
def test_a_schedule_below_the_low_signal_threshold(cls, clip):
    pair = make_test_pair(cls, 1000, beta_end=0.12, **CLIPS[clip])
    assert pair[0].alphas_cumprod[-1].sqrt() < 2**-40
    assert_same_result(pair, lambda s: s.step(OUTPUT, 999, X)[0])
    actual, expected = (s.step(OUTPUT, 999, 0 * X)[1] for s in pair[::-1])
    assert_same(actual, expected)


def test_repeated_set_timesteps_builds_no_table():
    scheduler = df.patch(DDPM())
    tables = []
    for steps in [10, 20, 10]:
        scheduler.set_timesteps(steps)
        tables.append(get_chain(scheduler).step)
    assert tables[0] is tables[2] and tables[0] is not tables[1]


@parametrize_schedulers
def test_signatures_and_output_object(cls):
    pair = make_test_pair(cls)
    for name in ["step", "add_noise", "get_velocity", "set_timesteps", "__init__"]:
        assert inspect.signature(getattr(pair[1], name)) == inspect.signature(getattr(pair[0], name))
    output = assert_same_result(pair, lambda s: s.step(sample=X, timestep=500, model_output=OUTPUT))
    assert output.prev_sample is output["prev_sample"] is output[0]
    assert output.pred_original_sample is output.to_tuple()[1]


def test_a_fallback_gives_the_library_result_or_error():
    assert_same_result(make_test_pair(DDPM), lambda s: s.step(OUTPUT[:1], 500, X), falls_back="model_output has shape")
    assert_same_result(
        make_test_pair(DDPM, variance_type="other"), lambda s: s.step(OUTPUT, 500, X), falls_back="'other'"
    )
    assert_same_result(make_test_pair(DDIM), lambda s: s.step(OUTPUT, 500, X, torch.tensor(0.5)), falls_back="eta")
    with pytest.raises(ValueError, match="prediction_type given as other"):
        make_test_pair(DDPM, prediction_type="other")[1].step(OUTPUT, 500, X)
    with pytest.raises(ValueError, match="set_timesteps"):
        make_test_pair(DDIM, None)[1].step(OUTPUT, 500, X)


@pytest.mark.parametrize(
    ("cls", "config", "eta"),
    [
        (DDPM, {}, 0.0),
        (DDPM, {"variance_type": "learned", "timestep_spacing": "trailing"}, 0.0),
        (DDPM, {"variance_type": "learned_range", **CLIPS["threshold"]}, 0.0),
        (DDIM, {"prediction_type": "v_prediction"}, 0.0),
        (DDIM, {"steps_offset": 1}, 0.6),
    ],
)
def test_chain(cls, config, eta):
    original, patched = make_test_pair(cls, 6, **config)
    chain, model = get_chain(original, eta=eta), ToyModel("variance_type" in config).requires_grad_(False)
    assert chain == get_chain(patched, eta=eta)
    assert_same_chain(
        chain, model, SHAPE, lambda: run_scheduler_loop(original, model, SHAPE, **({"eta": eta} if eta else {}))
    )
    noised = df.engine.mix(chain.forward, X, OUTPUT, chain.timesteps[1])
    assert_same(noised, original.add_noise(X, OUTPUT, original.timesteps[1]))


def test_chain_rejects_conflicting_options():
    with pytest.raises(ValueError, match="'ddim' contradicts the DDPMScheduler"):
        get_chain(DDPM(), "ddim")
    with pytest.raises(ValueError, match=r"eta=0\.5"):
        get_chain(DDPM(), eta=0.5)
    with pytest.raises(ValueError, match="set_timesteps"):
        get_chain(DDIM())
    with pytest.raises(ValueError, match=r"clip=1\.0"):
        get_chain(DDPM(), clip=1.0)
    with pytest.raises(TypeError, match="PNDMScheduler"):
        get_chain(diffusers.PNDMScheduler())
    with pytest.raises(df.TimestepError, match="timestep 1000"):
        get_chain(make_test_pair(DDIM, 1000, steps_offset=1)[0])


class TestWhereDiffusersFails:
    @parametrize_schedulers
    def test_bfloat16_add_noise_adds_noise(self, cls):
        zero, one = torch.zeros(1, 4, dtype=torch.bfloat16), torch.ones(1, 4, dtype=torch.bfloat16)
        noised = make_test_pair(cls)[1].add_noise(zero, one, torch.tensor([0]))
        assert torch.equal(noised, one * 0.01)

    @parametrize_schedulers
    @pytest.mark.parametrize("first", [0.0, 1e-9])
    @pytest.mark.parametrize("prediction", PREDICTIONS)
    def test_a_first_beta_that_adds_no_noise(self, cls, first, prediction):
        for clip, variance in itertools.product(["clipped", "unclipped"], ["fixed_small", "fixed_large"]):
            config = {
                "prediction_type": prediction,
                **CLIPS[clip],
                **({"variance_type": variance} if cls is DDPM else {}),
            }
            pair = make_test_pair(cls, 4, num_train_timesteps=4, trained_betas=[first, first, 0.1, 0.2], **config)
            for t in (0, 1):
                assert torch.equal(pair[1].step(OUTPUT, t, 3 * X, **get_noise_options(cls)).prev_sample, 3 * X)
            assert_same_result(pair, lambda s: s.step(OUTPUT, 3, X, **get_noise_options(cls)))

    @parametrize_schedulers
    @pytest.mark.parametrize("name", ["add_noise", "get_velocity"])
    @pytest.mark.parametrize("batch", [1, 2])
    def test_a_timestep_per_frame(self, cls, name, batch):
        original, patched = (getattr(scheduler, name) for scheduler in make_test_pair(cls))
        x, noise, t = X[:batch], OUTPUT[:batch], torch.tensor([[0, 500, 999], [7, 7, 300]])[:batch]
        expected = original(x.flatten(0, 1), noise.flatten(0, 1), t).view_as(x)
        assert_same(patched(x, noise, t), expected)
        assert_same(patched(x.transpose(1, 2), noise.transpose(1, 2), t[:, None, :, None]), expected.transpose(1, 2))
        assert count_fused_calls(patched.__self__) == 2

    def test_fixed_large_log(self):
        pair = DDPM(variance_type="fixed_large"), df.patch(DDPM(variance_type="fixed_large_log"))
        assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))

    @parametrize_schedulers
    def test_zero_snr_with_epsilon(self, cls):
        config = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        state = torch.get_rng_state()
        with pytest.raises(ValueError, match=r"timestep 999 .* v-prediction"):
            make_test_pair(cls, clip_sample=False, **config)[1].step(OUTPUT, 999, X)
        assert torch.equal(torch.get_rng_state(), state)
        pair = make_test_pair(cls, **config)
        assert torch.equal(assert_same_result(pair, lambda s: s.step(OUTPUT, 999, X))[1], (X - OUTPUT).sign())
        assert pair[1].step(X, 999, X)[0].isfinite().all()

    def test_zero_snr_ddim_with_eta_one(self):
        config = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "prediction_type": "v_prediction"}
        scheduler, noise = make_test_pair(DDIM, 50, clip_sample=False, **config)[1], randn(*SHAPE, seed=3)
        signal = scheduler.alphas_cumprod[979]
        prev = scheduler.step(OUTPUT, 999, X, eta=1.0, variance_noise=noise).prev_sample
        # The weight of ε is the root of a float32 rounding error: at most 2⁻¹².
        assert_same(prev, -signal.sqrt() * OUTPUT + (1 - signal).sqrt() * noise, 2**-12)

    @parametrize_schedulers
    def test_a_timestep_per_sample(self, cls):
        original, patched = make_test_pair(cls, 1000)
        for t in ([3, 4], [0, 700]):
            generators = [torch.Generator().manual_seed(i) for i in range(2)]
            actual = patched.step(OUTPUT, torch.tensor(t), X, generator=generators, **get_noise_options(cls))[0]
            for i, generator in enumerate(generators):
                expected = original.step(
                    OUTPUT[[i]], t[i], X[[i]], generator=generator.manual_seed(i), **get_noise_options(cls)
                )[0]
                assert_same(actual[[i]], expected)

    @parametrize_schedulers
    def test_timestep_past_the_end(self, cls):
        scheduler = make_test_pair(cls, 1000, steps_offset=1)[1]
        with pytest.raises(IndexError, match="timestep 1000"):
            scheduler.step(OUTPUT, scheduler.timesteps[0], X)
        with pytest.raises(IndexError, match="timestep 1000"):
            scheduler.add_noise(X, OUTPUT, torch.tensor([0, 1000]))

    def test_thresholding_a_huge_sample(self):
        config = {"thresholding": True, "sample_max_value": 9.0, "dynamic_thresholding_ratio": 0.75}
        scheduler = make_test_pair(DDIM, prediction_type="sample", **config)[1]
        ramp = torch.linspace(0, 4, 2**24 + 2).reshape(1, 2, -1)
        x0 = scheduler.step(ramp, 0, ramp).pred_original_sample
        assert_same(x0[..., ::4097].clone(), ramp[..., ::4097].clamp(max=3) / 3)
        assert not get_fallback_reasons(scheduler)

    def test_float16_at_the_end_of_the_cosine_schedule(self):
        scheduler = make_test_pair(DDPM, None, beta_schedule="squaredcos_cap_v2", clip_sample=False)[1]
        x = torch.full((1, 1, 64, 64), 3.5, dtype=torch.float16)
        prev = scheduler.step(torch.zeros_like(x), 999, x, generator=torch.Generator().manual_seed(0)).prev_sample
        assert prev.dtype is torch.float16
        assert math.isclose(prev.float().mean().item(), 110.6, abs_tol=0.15)

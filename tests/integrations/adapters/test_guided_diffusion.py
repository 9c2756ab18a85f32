"""Patched guided-diffusion, improved-diffusion, DiT and MAR against unpatched ones.

The tests always run on a test double. To run them on the libraries too, put their checkouts on PYTHONPATH.
DiT and MAR each name their package `diffusion`, so run once with each.
"""

import functools
import importlib
import inspect
import itertools
import math
from operator import methodcaller

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.adapters import guided_diffusion
from ddpm_fast.integrations.adapters.registry import get_chain, get_process
from ddpm_fast.integrations.patching.guard import compute_source_digest
from tests.integrations.adapters import gaussian_diffusion as fake
from tests.integrations.compare import (
    ToyModel,
    assert_same,
    assert_same_chain,
    assert_same_result,
    compute_tolerance,
    make_pair,
    randn,
)

SHAPE = (3, 3, 12, 12)
X = randn(*SHAPE)
IMAGES = (randn(*SHAPE, seed=1).clamp(-1, 1) * 127.5 + 127.5).round() / 127.5 - 1
T = torch.tensor([0, 1, 19])
parametrize_means = pytest.mark.parametrize("mean", ["EPSILON", "START_X", "PREVIOUS_X"])
parametrize_variances = pytest.mark.parametrize("variance", ["FIXED_SMALL", "FIXED_LARGE", "LEARNED", "LEARNED_RANGE"])


PACKAGES = {"guided": "guided_diffusion", "improved": "improved_diffusion", "DiT": "diffusion"}


@pytest.fixture(params=["fake-guided", "fake-MAR", *PACKAGES])
def library(request, monkeypatch):
    if request.param in PACKAGES:
        pytest.importorskip(f"{PACKAGES[request.param]}.respace")
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)  # MAR's loops assume a GPU
        return importlib.import_module(PACKAGES[request.param])
    # The adapter accepts the test double's source in place of the originals'.
    monkeypatch.setattr(guided_diffusion, "_has_original_digest", lambda function, _: function in fake.METHODS)
    return fake.LIBRARIES[request.param]


def make_diffusion(library, mean="EPSILON", variance="FIXED_SMALL", loss="MSE", steps=20, betas=None, cls=None):
    module = library.gaussian_diffusion
    options = {
        "betas": np.linspace(1e-4, 0.02, 1000) if betas is None else betas,
        "model_mean_type": module.ModelMeanType[mean],
        "model_var_type": module.ModelVarType[variance],
        "loss_type": module.LossType[loss],
        **({} if library.__name__ == "diffusion" else {"rescale_timesteps": True}),
    }
    if steps is None:
        return module.GaussianDiffusion(**options)
    kept = library.respace.space_timesteps(len(options["betas"]), [steps])
    return (cls or library.respace.SpacedDiffusion)(kept, **options)


def get_rounding_tolerance(diffusion, mean):
    gains = {"EPSILON": diffusion.sqrt_recip_alphas_cumprod, "PREVIOUS_X": 1 / diffusion.posterior_mean_coef1}
    return compute_tolerance(np.max(gains.get(mean, 1)))


# Large enough that no pixel is in the tails, where the library's decoder term loses its digits.
LARGE_BETAS = np.linspace(0.5, 0.6, 20)


@parametrize_means
@parametrize_variances
def test_steps(library, mean, variance):
    model = ToyModel("LEARNED" in variance)
    for steps, clipped in itertools.product([20, None], [True, False]):
        pair, options = (
            make_pair(make_diffusion(library, mean, variance, steps=steps)),
            {"model_kwargs": {"shift": 0.1}},
        )
        t = T if steps else torch.tensor([0, 300, -1])
        for eta in [None, 0.0, 0.7]:
            name, extra = ("p_sample", options) if eta is None else ("ddim_sample", {**options, "eta": eta})
            assert_same_result(
                pair, methodcaller(name, model, X, t, clipped, **extra), get_rounding_tolerance(pair[0], mean)
            )


@parametrize_means
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layouts_and_dtypes(library, mean, dtype):
    pair = make_pair(make_diffusion(library, mean, "LEARNED_RANGE"))
    formats = [torch.contiguous_format, torch.channels_last]
    for first, second in itertools.product(formats, repeat=2):
        x = X.to(dtype).contiguous(memory_format=first)
        output = randn(3, 6, 12, 12, seed=2, dtype=dtype).clamp(-1, 1).contiguous(memory_format=second)
        # The library takes (v + 1) / 2 in the output's dtype.
        tolerance = max(get_rounding_tolerance(pair[0], mean), 2 * torch.finfo(dtype).eps)
        assert_same_result(pair, lambda d, x=x: d.q_sample(x, T))
        for name in ["p_sample", "ddim_sample"]:
            assert_same_result(
                pair, lambda d, name=name, x=x, m=output: getattr(d, name)(lambda *_: m, x, T), tolerance
            )


def test_loops(library):
    pair, model = make_pair(make_diffusion(library, variance="LEARNED_RANGE", steps=6)), ToyModel(True)
    assert_same_result(pair, lambda d: d.p_sample_loop(model, SHAPE), 2e-5)
    assert_same_result(pair, lambda d: d.ddim_sample_loop(model, SHAPE, eta=0.3), 2e-5)
    assert df.report(pair[1])["p_sample"].fused == 6


def test_callbacks_fall_back(library):
    pair = make_pair(make_diffusion(library))
    assert_same_result(
        pair, lambda d: d.p_sample(ToyModel(), X, T, denoised_fn=torch.tanh), 0, falls_back="denoised_fn"
    )
    if library.__name__ != "improved_diffusion":
        options = {"cond_fn": lambda x, t: -x, "model_kwargs": {}}
        assert_same_result(pair, lambda d: d.ddim_sample(ToyModel(), X, T, **options), 0, falls_back="cond_fn")


@parametrize_means
@parametrize_variances
@pytest.mark.parametrize("loss", ["MSE", "RESCALED_MSE", "KL", "RESCALED_KL"])
def test_training_losses_and_gradients(library, mean, variance, loss):
    model = ToyModel("LEARNED" in variance)

    def call(diffusion, noise):
        terms = diffusion.training_losses(model, IMAGES / 2, T, {"shift": 0.1}, noise)
        return terms, torch.autograd.grad(terms["loss"].sum(), model.gain)

    pair = make_pair(make_diffusion(library, mean, variance, loss, betas=LARGE_BETAS))
    for noise in [None, X / 2]:
        assert_same_result(
            pair, lambda d, noise=noise: call(d, noise), 1e-4
        )  # the library's decoder subtracts two float32 CDFs


@parametrize_means
@parametrize_variances
def test_calc_bpd_loop(library, mean, variance):
    pair, model = (
        make_pair(make_diffusion(library, mean, variance, steps=4, betas=LARGE_BETAS[:8])),
        ToyModel("LEARNED" in variance),
    )
    assert_same_result(pair, lambda d: d.calc_bpd_loop(model, IMAGES / 2), 1e-4)
    assert_same_result(pair, lambda d: d._vb_terms_bpd(model, IMAGES, IMAGES / 2, T % 4, clip_denoised=False), 1e-4)


def test_decoder_term_far_in_the_tail(library):
    diffusion = df.patch(make_diffusion(library, "START_X", "LEARNED_RANGE", "KL", steps=None))
    output = torch.tensor([0.055, 1.0]).reshape(1, 2, 1).requires_grad_()  # v = 1 gives σ = √β = 0.01
    bits = diffusion.training_losses(lambda *_: output, torch.zeros(1, 1, 1), torch.tensor([0]))["loss"]

    mean = torch.tensor(0.055, dtype=torch.float64, requires_grad=True)
    edges = (torch.tensor([-1 / 255, 1 / 255], dtype=torch.float64) - mean) / 0.01
    expected = -torch.sigmoid(2 * math.sqrt(2 / math.pi) * (edges + 0.044715 * edges**3)).diff().log2()
    torch.testing.assert_close(bits.double(), expected, rtol=1e-5, atol=0)
    slope = torch.autograd.grad(bits, output)[0][0, 0, 0]
    torch.testing.assert_close(slope.double(), torch.autograd.grad(expected, mean)[0], rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_zero_terminal_snr(library):
    diffusion = df.patch(make_diffusion(library, steps=None, betas=np.array([0.1, 0.5, 1.0])))
    t = torch.tensor([2, 2, 2])
    for step in (diffusion.p_sample, diffusion.ddim_sample):
        result = step(lambda x, t: x / 2, X, t)
        assert result["sample"].isfinite().all() and torch.equal(result["pred_xstart"], X.sign())
        with pytest.raises(df.TimestepError, match="timestep 2 has zero SNR"):
            step(ToyModel(), X, t, clip_denoised=False)


def test_tables_are_rebuilt_after_edits(library):
    pair = make_pair(make_diffusion(library))
    step, tolerance = methodcaller("p_sample", ToyModel(), X, T), get_rounding_tolerance(pair[0], "EPSILON")
    before = assert_same_result(pair, step, tolerance)
    for diffusion in pair:
        diffusion.posterior_mean_coef2 *= 0.5
        diffusion.timestep_map[1] = 700
    assert not torch.allclose(assert_same_result(pair, step, tolerance)["sample"], before["sample"])


def test_edited_copies_keep_their_overrides(library, monkeypatch):
    class Damped(library.respace.SpacedDiffusion):
        def _predict_xstart_from_eps(self, x_t, t, eps):
            return super()._predict_xstart_from_eps(x_t, t, eps) / 2

    assert_same_result(
        make_pair(make_diffusion(library, cls=Damped)),
        lambda d: d.p_sample(ToyModel(), X, T),
        0,
        falls_back="_predict_xstart_from_eps",
    )
    monkeypatch.setattr(library.gaussian_diffusion.GaussianDiffusion, "q_sample", lambda self, x_start, t, noise: noise)
    assert_same_result(
        make_pair(make_diffusion(library)), lambda d: d.training_losses(ToyModel(), X, T), 0, falls_back="q_sample"
    )


def test_compiles_with_fullgraph(library):
    original, patched = make_pair(make_diffusion(library, variance="LEARNED_RANGE", betas=LARGE_BETAS))
    model = ToyModel(True)
    for name in ["p_sample", "training_losses"]:
        torch.manual_seed(0)
        actual = torch.compile(getattr(patched, name), backend="eager", fullgraph=True)(model, IMAGES / 2, T)
        torch.manual_seed(0)
        assert_same(actual, getattr(original, name)(model, IMAGES / 2, T), 1e-4)
    torch.compiler.reset()


@pytest.mark.parametrize("sampler", [None, "ddim"])
@pytest.mark.parametrize("clip", ["default", None, (-1.0, 1.0)])
def test_chain(library, sampler, clip):
    diffusion, model = make_diffusion(library, variance="LEARNED_RANGE", steps=6), ToyModel(True).requires_grad_(False)
    loop = diffusion.ddim_sample_loop if sampler else diffusion.p_sample_loop
    options = {"eta": 0.4} if sampler else {}
    clipped = library.__name__ != "diffusion" if clip == "default" else clip is not None
    chain = get_chain(diffusion, sampler, clip=clip, **options)
    assert_same_chain(chain, model, SHAPE, lambda: loop(model, SHAPE, clip_denoised=clipped, **options))


@pytest.mark.parametrize("steps", [None, 7])
def test_process(library, steps):
    diffusion = make_diffusion(library, steps=steps)
    betas, timesteps, final = get_process(diffusion)
    assert len(betas) == 1000 and final == 1 and len(timesteps) == (steps or 1000)
    whole = make_diffusion(library, steps=None).alphas_cumprod
    np.testing.assert_allclose(np.cumprod(1 - betas)[list(timesteps)], whole[list(timesteps)], rtol=1e-10)


def test_a_replaced_randn_like_is_used(library, monkeypatch):
    pair = make_pair(make_diffusion(library))
    monkeypatch.setattr(torch, "randn_like", torch.cos)
    for name in ["p_sample", "training_losses"]:
        assert_same_result(pair, methodcaller(name, ToyModel(), X, T), 0, falls_back="torch.randn_like is replaced")
    assert_same_result(pair, lambda d: d.q_sample(X, T), 0, falls_back="torch.randn_like is replaced")


@pytest.mark.parametrize("last_beta", [0.12, 0.3, 0.5])
def test_a_long_schedule_against_float64(library, last_beta):
    """The last √ᾱ is near 2⁻⁴⁵, 2⁻¹²⁰ and 2⁻²²⁰. The library gives NaN for the last two."""
    betas = np.linspace(1e-4, last_beta, 1000)
    diffusion, output, t = (
        df.patch(make_diffusion(library, steps=None, betas=betas)),
        X.flip(0),
        torch.tensor([999] * 3),
    )
    x, eps, alpha = X.double(), output.double(), 1 - last_beta  # 1 - ᾱ is 1 at both ends of the step
    ddim = diffusion.ddim_sample(lambda *_: output, X, t, clip_denoised=False)["sample"]
    assert_same(ddim, ((x - eps) / alpha**0.5 + eps).float())
    torch.manual_seed(1)
    ddpm = diffusion.p_sample(lambda *_: output, X, t, clip_denoised=False)["sample"]
    torch.manual_seed(1)
    assert_same(ddpm, ((x - last_beta * eps) / alpha**0.5 + last_beta**0.5 * torch.randn_like(X)).float())


def test_first_betas_too_small_for_float32(library):
    diffusion = df.patch(make_diffusion(library, steps=None, betas=np.array([1e-9, 1e-9, 0.1])))
    for step in (diffusion.p_sample, functools.partial(diffusion.ddim_sample, eta=0.5)):
        result = step(lambda x, t: 0 * x, X, torch.tensor([0, 1, 0]), clip_denoised=False)
        assert_same(result["sample"], X, 1e-4)  # the step from t = 1 adds noise of scale 2e-5


def test_sample_leaves_latents_unclipped_only_for_dit(library):
    diffusion = make_diffusion(library, "START_X", steps=3)
    for options, top in [({}, 3 if library.__name__ == "diffusion" else 1), ({"clip": None}, 3), ({"clip": 2.0}, 2)]:
        result = df.sample(lambda x, t: torch.full_like(x, 3), diffusion, noise=X, **options)
        assert_same(result, torch.full_like(X, top))


def test_a_timestep_per_frame(library):
    pair, t = make_pair(make_diffusion(library)), torch.tensor([[0, 5, 19], [3, 3, 1], [7, -1, 2]])
    for x, noise, times in itertools.product([X, X.mT], [None, IMAGES], [t, t[:1]]):
        assert_same_result(pair, methodcaller("q_sample", x, times, noise))


@pytest.mark.parametrize("library", ["fake-MAR", "DiT"], ids=["fake-MAR", "MAR"], indirect=True)
def test_mar_temperature(library):
    if "temperature" not in inspect.signature(library.respace.SpacedDiffusion.p_sample).parameters:
        pytest.skip("MAR doesn't import: the diffusion package on the path is DiT's")
    pair = make_pair(make_diffusion(library, variance="LEARNED_RANGE", steps=10, betas=np.linspace(1e-4, 0.01, 1000)))
    model, tokens = ToyModel(True), randn(3, 16)
    for temperature in [0.0, 0.95, 1, 2.0]:
        assert_same_result(pair, methodcaller("p_sample", model, tokens, T % 10 // 2, False, temperature=temperature))
    assert_same_result(pair, lambda d: d.p_sample_loop(model, (3, 16), tokens, temperature=0.9), 2e-5)
    for odd in (torch.tensor([[0.5], [1.0], [2.0]]), -1.0):
        assert_same_result(
            pair, methodcaller("p_sample", model, tokens, T % 10, temperature=odd), 0, falls_back="temperature is"
        )


@pytest.mark.parametrize("library", [*fake.LIBRARIES, *PACKAGES], indirect=True)
@pytest.mark.parametrize("name", ["p_sample", "ddim_sample"])
def test_each_release_keeps_its_signature(library, name):
    pair = make_pair(make_diffusion(library, betas=LARGE_BETAS))
    parameters = inspect.signature(getattr(pair[0], name)).parameters
    values = {"model": ToyModel(), "x": X, "t": T % 3, "model_kwargs": {"shift": 0.5}, "eta": 0.5, "temperature": 0.5}
    arguments = {key: values.get(key, parameter.default) for key, parameter in parameters.items()}
    assert_same_result(pair, methodcaller(name, *arguments.values()))
    assert_same_result(pair, methodcaller(name, **arguments))
    with pytest.raises(TypeError, match="positional arguments"):
        getattr(pair[1], name)(*arguments.values(), None)
    for unknown in {"cond_fn", "temperature"} - arguments.keys():
        with pytest.raises(TypeError, match=unknown):
            getattr(pair[1], name)(**arguments, **{unknown: None})


def test_a_method_is_fused_only_with_a_listed_source_digest(monkeypatch):
    library, call = fake.LIBRARIES["fake-guided"], methodcaller("q_sample", X, T)
    assert_same_result(make_pair(make_diffusion(library)), call, 0, falls_back="q_sample differs")
    digest = compute_source_digest(next(function for function in fake.METHODS if function.__name__ == "q_sample"))
    monkeypatch.setitem(guided_diffusion._ORIGINAL_DIGESTS, "q_sample", (digest, ""))
    monkeypatch.setattr(guided_diffusion, "_has_original_digest", guided_diffusion._has_original_digest.__wrapped__)
    assert_same_result(make_pair(make_diffusion(library)), call)
    assert_same_result(make_pair(make_diffusion(fake.LIBRARIES["fake-MAR"])), call, 0, falls_back="q_sample differs")

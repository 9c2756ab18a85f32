"""Patched MONAI schedulers against unpatched ones."""

import itertools
from operator import methodcaller

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ddpm_fast as df
from ddpm_fast.integrations.adapters.registry import get_chain, get_process
from tests.integrations.compare import (
    ToyModel,
    assert_same,
    assert_same_chain,
    assert_same_result,
    count_fused_calls,
    make_pair,
    randn,
    run_scheduler_loop,
)

monai = pytest.importorskip("monai")
DDPM, DDIM = monai.networks.schedulers.DDPMScheduler, monai.networks.schedulers.DDIMScheduler
RFLOW = monai.networks.schedulers.RFlowScheduler

SHAPE = (2, 2, 5, 6, 7)
X, OUTPUT = randn(*SHAPE), randn(*SHAPE, seed=1)
CLIPS = [{"clip_sample": False}, {}, {"clip_sample_min": 0, "clip_sample_max": 2}]
parametrize_predictions = pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
parametrize_schedulers = pytest.mark.parametrize("cls", [DDPM, DDIM])


@parametrize_predictions
@pytest.mark.parametrize("variance", ["fixed_small", "fixed_large", "learned", "learned_range"])
def test_ddpm_step(variance, prediction):
    outputs = [OUTPUT, torch.cat([OUTPUT, randn(*SHAPE, seed=2).sigmoid()], 1)][: 1 + ("learned" in variance)]
    for clip, schedule in zip(CLIPS, ["linear_beta", "cosine", "sigmoid_beta"], strict=True):
        pair = make_pair(DDPM(schedule=schedule, variance_type=variance, prediction_type=prediction, **clip))
        for t, output in itertools.product([999, torch.tensor(400), 1, 0, -2], outputs):
            assert_same_result(pair, lambda s, t=t, output=output: s.step(output, t, X))
        assert torch.equal(pair[1].step(outputs[-1], -1, X)[0], X)


@parametrize_predictions
@pytest.mark.parametrize("to_one", [True, False])
def test_ddim_step(to_one, prediction):
    for clip in CLIPS:
        scheduler = DDIM(prediction_type=prediction, set_alpha_to_one=to_one, **clip)
        scheduler.steps_offset = 1  # MONAI 1.5's constructor rejects one
        scheduler.set_timesteps(7)
        pair = make_pair(scheduler)
        for t, eta in itertools.product(scheduler.timesteps[[0, 3, -1]], [0.0, 0.4, 1]):
            assert_same_result(pair, lambda s, t=t, eta=eta: s.step(OUTPUT, t, X, eta))
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X, 0.5, torch.Generator().manual_seed(1)))


@parametrize_schedulers
def test_noising(cls):
    pair = make_pair(cls())
    for name, t in itertools.product(["add_noise", "get_velocity"], [[0, 999], [-1], 7]):
        assert_same_result(pair, lambda s, name=name, t=t: getattr(s, name)(X, OUTPUT, torch.tensor(t)))
    frames = torch.tensor([[1, 2], [3, 4]])
    assert_same_result(pair, lambda s: s.add_noise(X, OUTPUT, frames))
    assert_same_result(pair, lambda s: s.get_velocity(X, OUTPUT, frames[:1]))
    assert_same_result(pair, lambda s: s.add_noise(X[:1], OUTPUT[:1], frames), falls_back="t has shape (2, 2)")


@parametrize_schedulers
def test_meta_tensors_stay_meta_tensors(cls):
    x, pair = monai.data.MetaTensor(X, affine=2 * torch.eye(4)), make_pair(cls())
    for call in (lambda s: s.step(OUTPUT, 500, x)[0], lambda s: s.add_noise(x, OUTPUT, torch.tensor([1, 2]))):
        result = assert_same_result(pair, call)
        assert type(result) is monai.data.MetaTensor and torch.equal(result.affine, x.affine)


@parametrize_schedulers
@pytest.mark.parametrize("patched_first", [True, False])
def test_bfloat16_add_noise_does_not_change_later_steps(cls, patched_first):
    scheduler = df.patch(cls()) if patched_first else cls()
    scheduler.add_noise(X.bfloat16(), OUTPUT.bfloat16(), torch.tensor([1, 2]))
    assert_same_result((cls(), df.patch(scheduler)), lambda s: s.step(OUTPUT, 1, X))


@parametrize_schedulers
def test_float64_add_noise_widens_later_steps(cls):
    pair = make_pair(cls())
    assert_same_result(pair, lambda s: s.add_noise(X.double(), OUTPUT.double(), torch.tensor([1, 2])), 1e-15)
    assert pair[1].alphas_cumprod.dtype is torch.float64
    assert_same_result(pair, lambda s: s.step(OUTPUT, 2, X))


def test_tables_are_rebuilt_after_edits(memory):
    pair = make_pair(DDPM())
    before = assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))
    for scheduler in pair:
        scheduler.betas.data.mul_(2)
        scheduler.clip_sample_values[1] = 0.5
    assert not torch.allclose(assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X))[0], before[0])


def test_inferer_samples_and_scores():
    def predict(x, timesteps, context=None):
        return ToyModel().requires_grad_(False)(x, timesteps)

    original, patched = make_pair(monai.inferers.DiffusionInferer(DDPM(num_train_timesteps=10)))
    assert_same_result((original, patched), lambda inferer: inferer.sample(X, predict, verbose=False))
    assert_same_result(
        (original, patched), lambda inferer: inferer.get_likelihood(X.sigmoid(), predict, verbose=False), 1e-4
    )
    assert df.report(patched)["scheduler.step"].fused == 10


@parametrize_schedulers
def test_compiles_with_fullgraph(cls):
    original, patched = make_pair(cls())
    step = torch.compile(lambda t: patched.step(OUTPUT, t, X), backend="eager", fullgraph=True)
    torch.manual_seed(0)
    actual = step(torch.tensor(500))
    torch.manual_seed(0)
    assert_same(actual, original.step(OUTPUT, 500, X))
    assert count_fused_calls(patched) == 0  # calls inside a graph aren't counted


@pytest.mark.parametrize(("cls", "config", "eta"), [(DDPM, {"variance_type": "learned_range"}, 0), (DDIM, {}, 0.5)])
def test_chain(cls, config, eta):
    scheduler, model = cls(6 if cls is DDPM else 1000, **config), ToyModel(bool(config)).requires_grad_(False)
    scheduler.set_timesteps(6)
    options = {"eta": eta} if eta else {}
    assert_same_chain(
        get_chain(scheduler, eta=eta), model, SHAPE, lambda: run_scheduler_loop(scheduler, model, SHAPE, **options)
    )


def test_a_short_ddpm_chain_steps_to_its_next_timestep():
    """With the ideal model of N(0.5, 0.2²). MONAI's own loop leaves a mean of 0.005 and a deviation of 0.98."""
    scheduler = DDPM(clip_sample=False)
    scheduler.set_timesteps(10)
    scheduler.timesteps = torch.arange(999, -1, -111)  # as MONAI 1.6 spaces them

    def predict_ideal(x, t):
        signal = scheduler.alphas_cumprod[t].reshape(-1, 1)
        return (1 - signal).sqrt() * (x - signal.sqrt() * 0.5) / (signal * 0.2**2 + 1 - signal)

    samples = df.sample(predict_ideal, scheduler, noise=randn(4, 50_000, seed=9))
    assert samples.mean().item() == pytest.approx(0.5, abs=1e-3)
    assert samples.std().item() == pytest.approx(0.087, abs=1e-3)
    assert_same_result(make_pair(scheduler), lambda s: s.step(OUTPUT, 999, X))


@parametrize_schedulers
def test_a_replaced_randn_is_used(cls, monkeypatch):
    pair, options = make_pair(cls()), {"eta": 0.5} if cls is DDIM else {}
    monkeypatch.setattr(torch, "randn", lambda *_, **__: X.cos())
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X, **options), 0, falls_back="torch.randn is replaced")


@parametrize_schedulers
def test_a_long_schedule_and_a_first_beta_of_zero(cls):
    pair = make_pair(cls(beta_start=0.0, beta_end=0.12, clip_sample=False))
    assert_same_result(pair, lambda s: s.step(OUTPUT, 999, X)[0])
    assert torch.equal(pair[1].step(OUTPUT, 0, X)[0], X)


def test_process():
    scheduler = DDIM(set_alpha_to_one=False)
    scheduler.steps_offset = 1
    scheduler.set_timesteps(4)
    betas, timesteps, final = get_process(scheduler)
    assert betas.tolist() == scheduler.betas.tolist() and timesteps == tuple(scheduler.timesteps.tolist())
    assert final == scheduler.alphas_cumprod[0].item()


def make_flow_pair(step_count=7, **config):
    scheduler = RFLOW(**config)
    scheduler.set_timesteps(step_count, input_img_size_numel=torch.tensor(64**3))
    return make_pair(scheduler)


FLOW_CONFIGS = [{}, {"steps_offset": 1}, {"use_discrete_timesteps": False, "use_timestep_transform": True}]
parametrize_flow_configs = pytest.mark.parametrize("config", FLOW_CONFIGS, ids=["discrete", "offset", "transformed"])


@parametrize_flow_configs
def test_flow_step(config):
    pair = make_flow_pair(**config)
    for t, next_t in itertools.pairwise([*pair[0].timesteps, 0]):
        assert_same_result(pair, methodcaller("step", OUTPUT, t, X, next_t))
        assert_same_result(pair, methodcaller("step", OUTPUT, t.item(), X))


def test_flow_layouts_dtypes_and_gradients():
    pair, t = make_flow_pair(), torch.tensor([1000, 3])
    variants = [torch.clone, torch.Tensor.double, torch.Tensor.bfloat16, lambda x: x.mT.contiguous().mT]
    for convert_x, convert_output in itertools.product(variants, repeat=2):
        x, output = convert_x(X), convert_output(OUTPUT)
        tolerance = 2**-5 if torch.bfloat16 in (x.dtype, output.dtype) else 4e-6  # MONAI rounds after each op
        assert_same_result(pair, methodcaller("step", output, 600, x, 450), tolerance)
        assert_same_result(pair, methodcaller("add_noise", x, output, t))

    def compute_gradients(scheduler):
        x, output = X.clone().requires_grad_(), OUTPUT.clone().requires_grad_()
        previous, x0 = scheduler.step(output, 600, scheduler.add_noise(x, output, t), 450)
        return torch.autograd.grad(previous.square().sum() + x0.sin().sum(), (x, output))

    assert_same_result(pair, compute_gradients, 1e-5)


@parametrize_flow_configs
def test_flow_add_noise(config):
    pair = make_flow_pair(**config)
    for x, noise in [(X, OUTPUT), (X[:, 0], OUTPUT[:, 0])]:
        assert_same_result(pair, lambda s, x=x, noise=noise: s.add_noise(x, noise, s.sample_timesteps(x)))
        assert_same_result(pair, methodcaller("add_noise", x, noise, pair[0].timesteps[:1]))


def test_flow_keeps_meta_tensors():
    x, pair = monai.data.MetaTensor(X, affine=2 * torch.eye(4)), make_flow_pair()
    for call in (lambda s: s.step(OUTPUT, 500, x)[0], lambda s: s.add_noise(x, OUTPUT, torch.tensor([1, 2]))):
        result = assert_same_result(pair, call)
        assert type(result) is monai.data.MetaTensor and torch.equal(result.affine, x.affine)


def test_flow_fallbacks_give_the_library_result_or_error():
    pair = make_flow_pair()
    assert_same_result(pair, lambda s: s.step(OUTPUT, 400, X, 500), 0, falls_back="below next_timestep")
    assert_same_result(pair, lambda s: s.step(OUTPUT, torch.tensor([400]), X), 0, falls_back="not a scalar")
    assert_same_result(pair, lambda s: s.add_noise(X[:1], OUTPUT, torch.tensor([4, 5])), 0, falls_back="has shape")
    step = make_fx(lambda output, x: pair[1].step(output, 500, x))(X, OUTPUT)
    assert_same(step(OUTPUT, X), pair[0].step(OUTPUT, 500, X))
    with pytest.raises(ValueError, match="4D or 5D"):
        pair[1].add_noise(X[0, 0], OUTPUT[0, 0], torch.tensor([4]))
    with pytest.raises(df.TimestepError):
        pair[1].add_noise(X, OUTPUT, torch.tensor([-1, 5]))
    with pytest.raises(AttributeError, match="set_timesteps"):
        df.patch(RFLOW()).step(OUTPUT, 500, X)


@parametrize_flow_configs
def test_flow_sample_matches_the_inferer(config):
    def predict(x, timesteps, context=None):
        return ToyModel().requires_grad_(False)(x, timesteps)

    pair = [monai.inferers.DiffusionInferer(scheduler) for scheduler in make_flow_pair(**config)]
    expected = assert_same_result(pair, lambda inferer: inferer.sample(X, predict, verbose=False))
    scheduler = pair[0].scheduler
    assert_same(df.sample(predict, scheduler, noise=X), expected)
    actual = df.sample(predict, scheduler, image=OUTPUT, noise=X, strength=3 / 7)
    scheduler.timesteps = scheduler.timesteps[4:]
    assert_same(actual, pair[0].sample(scheduler.add_noise(OUTPUT, X, scheduler.timesteps[:1]), predict, verbose=False))


def test_flow_inpainting_keeps_the_unmasked_region():
    scheduler, mask = make_flow_pair()[0], (X[:, :1] > 0).expand_as(X)
    result = df.sample(lambda x, t: 0 * x, scheduler, image=OUTPUT, noise=X, mask=mask)
    assert_same(result, torch.where(mask, X, OUTPUT))


def test_flow_sample_rejects_invalid_options():
    with pytest.raises(ValueError, match="set_timesteps"):
        get_chain(RFLOW())
    for options in ({"sampler": "ddim"}, {"eta": 0.5}, {"clip": 1.0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            get_chain(make_flow_pair()[0], **options)
    with pytest.raises(TypeError, match="isn't defined by betas"):
        get_process(RFLOW())


def test_an_unknown_variance_type_falls_back():
    pair = make_pair(DDPM())
    for scheduler in pair:
        scheduler.variance_type = "other"
    assert_same_result(pair, lambda s: s.step(OUTPUT, 500, X), 0, falls_back="variance_type")


@pytest.mark.gpu
def test_flow_on_the_gpu():
    pair, x, output = make_flow_pair(), X.cuda(), OUTPUT.cuda()
    assert_same_result(pair, methodcaller("step", output, torch.tensor(600, device="cuda"), x, 450))
    assert_same_result(pair, methodcaller("add_noise", x, output, torch.tensor([1000, 3], device="cuda")))

"""Patched denoising-diffusion-pytorch modules against unpatched ones."""

import copy
import itertools
import random
import re

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.adapters.registry import get_chain, get_process
from ddpm_fast.integrations.patching import array_cache, state
from tests.integrations import compare
from tests.integrations.compare import ToyModel, assert_same, assert_same_chain, compute_tolerance, make_pair, randn

try:
    import denoising_diffusion_pytorch as library
except (ImportError, RuntimeError) as error:  # the second, from a torchvision built for another torch
    pytest.skip(f"denoising-diffusion-pytorch doesn't import: {error}", allow_module_level=True)

SHAPES = {"images": (2, 3, 12, 12), "sequences": (2, 3, 100)}
parametrize_forms = pytest.mark.parametrize("form", SHAPES)
parametrize_objectives = pytest.mark.parametrize("objective", ["pred_noise", "pred_x0", "pred_v"])


RELEASE = tuple(int(part) for part in re.findall(r"\d+", library.version.__version__))


class Conditioned(ToyModel):
    """Releases differ in the name that they give the previous x0, and the name decides its effect here."""

    def forward(self, x, t, x_self_cond=None, shift=0.0, self_cond=None):
        return super().forward(x, t, x_self_cond if self_cond is None else -self_cond, shift)


def assert_same_result(pair, call, *args, **options):
    """Older releases lack some arguments, and mishandle others. There the patched object raises the same error."""
    if RELEASE < (2, 3, 4):
        try:
            call(copy.deepcopy(pair[0]))
        except TypeError as error:
            with pytest.raises(TypeError, match=re.escape(str(error).partition("() ")[2])):
                call(copy.deepcopy(pair[1]))
            return None
    return compare.assert_same_result(pair, call, *args, **options)


def make_test_pair(form, self_condition=False, **options):
    model = Conditioned(self_condition=self_condition)
    if form == "images":
        return make_pair(library.GaussianDiffusion(model, image_size=12, **options))
    return make_pair(library.GaussianDiffusion1D(model, seq_length=100, **options))


@parametrize_forms
@parametrize_objectives
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_p_sample(form, objective, schedule):
    pair, x = make_test_pair(form, objective=objective, beta_schedule=schedule), randn(*SHAPES[form])
    for t, data in itertools.product([999, 500, 1, 0], [x, x.mT.contiguous().mT]):
        gain = pair[0].sqrt_recip_alphas_cumprod[t] if objective == "pred_noise" else 1
        assert_same_result(pair, lambda d, t=t, data=data: d.p_sample(data, t, x / 2), compute_tolerance(gain))
    assert_same_result(pair, lambda d: d.p_sample(x, 0))
    if form == "sequences":
        assert_same_result(pair, lambda d: d.p_sample(x, 500, clip_denoised=False, model_forward_kwargs={"shift": 0.5}))


@parametrize_forms
@parametrize_objectives
@pytest.mark.parametrize("eta", [0.0, 0.5, 1.0])
def test_ddim_sample(form, objective, eta):
    pair = make_test_pair(
        form, True, objective=objective, sampling_timesteps=5, ddim_sampling_eta=eta, beta_schedule="linear"
    )
    assert_same_result(pair, lambda d: d.sample(2), 2e-5)
    if form == "images":
        assert_same_result(pair, lambda d: d.sample(2, return_all_timesteps=True), 2e-5)
    else:
        options = {"clip_denoised": False, "model_forward_kwargs": {"shift": 0.1}}
        assert_same_result(pair, lambda d: d.ddim_sample(SHAPES[form], **options), 2e-5)
        assert_same_result(pair, lambda d: d.sample(2, return_noise=True), 0, falls_back="return_noise")


@parametrize_forms
def test_ddpm_loop_and_interpolation(form):
    pair, x = make_test_pair(form, True, timesteps=8), randn(*SHAPES[form])
    assert_same_result(pair, lambda d: d.sample(2), 2e-5)
    assert_same_result(pair, lambda d: d.interpolate(x, -x / 2), 2e-5)


@parametrize_forms
@parametrize_objectives
def test_training_losses_and_gradients(form, objective):
    def call(diffusion):
        random.seed(1)
        loss = diffusion(randn(*SHAPES[form]).sigmoid())
        return loss, torch.autograd.grad(loss, diffusion.model.gain)

    extras = {"offset_noise_strength": 0.1} if form == "images" else {}
    if extras and RELEASE >= (2, 0, 14):
        extras["immiscible"] = True
    assert_same_result(make_test_pair(form, objective=objective), call)
    assert_same_result(make_test_pair(form, True, objective=objective, **extras), call)


@parametrize_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_noising(form, dtype):
    pair, x, t = make_test_pair(form), randn(*SHAPES[form], dtype=dtype), torch.tensor([0, 999])
    for data in (x, x.mT.contiguous().mT, x[:1]):
        assert_same_result(pair, lambda d, data=data: d.q_sample(data, t))
        assert_same_result(pair, lambda d, data=data: d.predict_v(data, t, x.flip(1)))
    with pytest.raises(df.TimestepError, match="timestep -1"):
        pair[1].q_sample(x, torch.tensor([-1, 0]))


@parametrize_forms
def test_follows_to_and_load_state_dict(form):
    pair, x = make_test_pair(form), randn(*SHAPES[form])
    assert list(pair[1].state_dict()) == list(pair[0].state_dict())
    before = assert_same_result(pair, lambda d: d.p_sample(x, 500))
    for diffusion in pair:
        diffusion.load_state_dict(make_test_pair(form, beta_schedule="linear")[0].state_dict())
    assert not torch.allclose(assert_same_result(pair, lambda d: d.p_sample(x, 500))[0], before[0])
    assert_same_result([d.double() for d in pair], lambda d: d.p_sample(x, 500))
    assert_same_result(
        [d.bfloat16() for d in pair], lambda d: d.p_sample(x.bfloat16(), 500), 0, falls_back="torch.bfloat16"
    )


def test_a_copy_samples_with_its_own_model():
    pair = [copy.copy(d) for d in make_test_pair("images")]
    for diffusion in pair:
        diffusion._modules = {"model": ToyModel()}
        diffusion.model.gain.data.fill_(-1.0)
    assert_same_result(pair, lambda d: d.p_sample(randn(*SHAPES["images"]), 500))


def test_a_subclass_keeps_its_overrides():
    class Damped(library.GaussianDiffusion):
        def predict_start_from_v(self, x_t, t, v):
            return super().predict_start_from_v(x_t, t, v) / 2

    pair = make_pair(Damped(ToyModel(), image_size=12))
    assert_same_result(pair, lambda d: d.p_sample(randn(*SHAPES["images"]), 500), 0, falls_back="predict_start_from_v")


@parametrize_forms
def test_the_loss_compiles_with_fullgraph(form):
    original, patched = make_test_pair(form, objective="pred_v")
    x, t, noise = randn(*SHAPES[form]), torch.tensor([3, 800]), randn(*SHAPES[form], seed=1)
    assert_same(
        torch.compile(patched.p_losses, backend="eager", fullgraph=True)(x, t, noise), original.p_losses(x, t, noise)
    )


@parametrize_forms
@pytest.mark.parametrize("options", [{"timesteps": 8}, {"sampling_timesteps": 5, "ddim_sampling_eta": 0.5}])
def test_chain(form, options):
    original = make_test_pair(form, auto_normalize=False, **options)[0].requires_grad_(False)
    loop = original.ddim_sample if original.is_ddim_sampling else original.p_sample_loop
    assert_same_chain(get_chain(original), original.model, SHAPES[form], lambda: loop(SHAPES[form]))
    with pytest.raises(ValueError, match="self-conditioned"):
        get_chain(make_test_pair(form, True, **options)[0])
    with pytest.raises(ValueError, match=r"eta=0\.25"):
        get_chain(original, eta=0.25)


@parametrize_forms
def test_process(form):
    diffusion = make_test_pair(form, sampling_timesteps=4)[0]
    betas, timesteps, final = get_process(diffusion)
    assert betas.tolist() == diffusion.betas.tolist() and timesteps == (999, 749, 499, 249) and final == 1


@parametrize_forms
def test_follows_an_edit_through_data(form, memory):
    pair, x, t = make_test_pair(form), randn(*SHAPES[form]), torch.tensor([5, 700])
    before = assert_same_result(pair, lambda d: d.q_sample(x, t))
    for diffusion in pair:
        diffusion.sqrt_alphas_cumprod.data.mul_(0.5)
    assert not torch.allclose(assert_same_result(pair, lambda d: d.q_sample(x, t)), before)


@parametrize_forms
def test_a_replaced_randn_like_is_used(form, monkeypatch):
    pair, x = make_test_pair(form, sampling_timesteps=3, ddim_sampling_eta=1.0), randn(*SHAPES[form])
    monkeypatch.setattr(torch, "randn_like", torch.cos)
    for call in (lambda d: d.q_sample(x, torch.tensor([5, 700])), lambda d: d.p_sample(x, 500), lambda d: d.sample(2)):
        assert_same_result(pair, call, 0, falls_back="torch.randn_like is replaced")


def test_a_schedule_below_the_low_signal_threshold():
    pair = make_test_pair("sequences", objective="pred_noise", beta_schedule="linear")
    signal = torch.linspace(1e-4, 0.12, 1000, dtype=torch.float64).neg().log1p().cumsum(0).exp()
    for diffusion in pair:
        diffusion.alphas_cumprod.copy_(signal)
        diffusion.sqrt_recip_alphas_cumprod.copy_(signal.rsqrt())
        diffusion.sqrt_recipm1_alphas_cumprod.copy_((1 / signal - 1).sqrt())
        diffusion.posterior_mean_coef1[999] = signal[998].sqrt() * 0.12
    assert_same_result(pair, lambda d: d.p_sample(randn(2, 3, 100), 999, clip_denoised=False)[0])
    assert_same_result(pair, lambda d: d.p_sample(randn(2, 3, 100), 999))


@pytest.mark.parametrize("options", [{"timesteps": 8}, {"sampling_timesteps": 5}])
def test_chain_without_clipping(options):
    original, shape = (
        make_test_pair("sequences", auto_normalize=False, objective="pred_v", **options)[0],
        SHAPES["sequences"],
    )

    def run_loop():
        if original.is_ddim_sampling:
            return original.ddim_sample(shape, clip_denoised=False)
        x = torch.randn(shape)
        for t in range(7, -1, -1):
            x = original.p_sample(x, t, clip_denoised=False)[0]
        return x

    assert_same_chain(get_chain(original, clip=None), original.model.requires_grad_(False), shape, run_loop)


def test_a_timestep_per_frame():
    (original, patched), x, t = (
        make_test_pair("sequences"),
        randn(2, 3, 100),
        torch.tensor([[0, 500, 999], [7, 7, 300]]),
    )
    expected = original.q_sample(x.flatten(0, 1), t.flatten(), x.cos().flatten(0, 1)).view_as(x)
    assert_same(patched.q_sample(x, t, x.cos()), expected)


def test_buffers_that_are_broadcast_in_every_forward_are_copied_to_the_host_once(monkeypatch):
    monkeypatch.setattr(array_cache, "is_in_host_memory", lambda tensor: False)
    copies, copy_array = [], state.CachedArray
    monkeypatch.setattr(state, "CachedArray", lambda array: copies.append(None) or copy_array(array))
    pair, x = make_test_pair("images"), randn(*SHAPES["images"]).sigmoid()
    copy_counts = []

    def compute_loss(wrapper):
        loss = wrapper(x)
        loss.backward()
        return loss

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrappers = {item: torch.nn.parallel.DistributedDataParallel(item) for item in pair}
        for _ in range(3):
            for item in pair:  # as if rank 0 had other values
                item.sqrt_alphas_cumprod.mul_(0.9)
            compare.assert_same_result(pair, lambda item: compute_loss(wrappers[item]))
            copy_counts.append(len(copies))
    finally:
        torch.distributed.destroy_process_group()
    assert 0 < copy_counts[0] == copy_counts[-1]

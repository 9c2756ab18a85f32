"""A timestep per frame, the noise offset, and the steps' guidance, noise and scoring options, on every backend."""

import math

import pytest
import torch

import ddpm_fast as df
from tests.support import LINEAR, PREDICTIONS, assert_within, compute_reference, make_image, randn

S = LINEAR.respace([0, 30, 200, 450, 700])
V = {"prediction": "v_prediction"}


def make_timesteps(shape, device):
    """Every timestep of S in turn, so that a sample mixes the last step with others."""
    return torch.tensor(S.timesteps)[torch.arange(math.prod(shape)) * 2 % S.steps].reshape(shape).to(device)


def assert_matches(name, size, *arguments, **options):
    results, references = getattr(df, name)(S, *arguments, **options), compute_reference(name, S, *arguments, **options)
    if not isinstance(results, tuple):
        results, references = (results,), (references,)
    for result, reference in zip(results, references, strict=True):
        assert_within(result, reference, size + abs(reference))


def assert_same_gradients(function, *inputs):
    """As those of the same call in float64, which torch differentiates."""
    gradients = []
    for leaves in ([x.clone() for x in inputs], [x.cpu().double() for x in inputs]):
        result = function(*(x.requires_grad_() for x in leaves))
        seed = torch.arange(result.numel()).remainder(5).sub(1.5).reshape(result.shape)
        gradients.append(torch.autograd.grad(result, leaves, seed.to(result)))
    for actual, reference in zip(*gradients, strict=True):
        assert_within(actual, reference, reference.abs().max())


FRAMES = {
    "frames": ((2, 3, 20), (2, 3)),
    "channels-first": ((2, 2, 3, 4, 5), (2, 1, 3, 1, 1)),
    "shared": ((2, 3, 7), (1, 3)),
    "tokens": ((3, 4), (3, 4)),
}
parametrize_frames = pytest.mark.parametrize(("shape", "t_shape"), FRAMES.values(), ids=FRAMES)


@parametrize_frames
def test_timestep_per_frame_in_the_steps(device, dtype, shape, t_shape):
    t, (m, v, x, z) = make_timesteps(t_shape, device), randn(4, *shape, device=device, dtype=dtype)
    assert_matches("q_step", 1, x, t, noise=z)
    assert_matches("q_sample", 1, x, t, noise=z)
    assert_matches("training_pair", 1, x, t, noise=z, **V)
    assert_matches("p_step", 1, torch.cat([m, v], 1), x, t, variance="learned_range", noise=z, return_x0=True, **V)
    assert_matches("ddim_step", 1, m, x, t, 0.5, clip=df.Threshold(0.8), noise=z, **V)
    assert_matches("step_log_prob", 1, m, x, z, t, **V)


@parametrize_frames
@pytest.mark.parametrize("weights", [None, "min_snr", torch.linspace(0, 2, 1000)], ids=["plain", "min_snr", "tensor"])
def test_timestep_per_frame_in_the_bound_and_the_losses(device, shape, t_shape, weights):
    t, x0, (miss, v) = (
        make_timesteps(t_shape, device),
        make_image(*shape, device=device),
        0.3 * randn(2, *shape, device=device),
    )
    x_t, target = df.training_pair(S, x0, t)
    both = torch.cat([target + miss, v], 1)
    options = {"weights": weights, "mask": torch.rand(shape[:2], device=device) < 0.7, "reduction": "none"}
    assert_matches("vlb_term", 0, both, x0, x_t, t, variance="learned_range")
    assert_matches("mse_loss", 0, target + miss, target, t, **options)
    assert_matches("hybrid_loss", 0, both, target, x0, x_t, t, **options)


def test_timestep_per_frame_equals_frames_as_a_batch(fast_device):
    t, x = make_timesteps((2, 3), fast_device), randn(2, 3, 4, 128, device=fast_device)
    generator = torch.Generator(fast_device)
    framed = df.q_sample(S, x, t, generator=generator.manual_seed(1))
    batched = df.q_sample(S, x.flatten(0, 1), t.flatten(), generator=generator.manual_seed(1))
    torch.testing.assert_close(framed.flatten(0, 1), batched)


def test_gradients_with_a_timestep_per_frame(device):
    t, (m, x, z) = make_timesteps((2, 3), "cpu"), randn(3, 2, 3, 9, device=device)
    assert_same_gradients(lambda x, z: df.q_sample(S, x, t, noise=z), x, z)
    assert_same_gradients(lambda m, x, z: df.p_step(S, m, x, t, noise=z), m, x, z)
    assert_same_gradients(lambda m, x: df.mse_loss(S, m, x, t, weights="min_snr"), m, x)


def test_learned_timestep_weights_get_their_gradient_from_each_frame(fast_device):
    t, (m, target) = make_timesteps((2, 3), fast_device), randn(2, 2, 3, 9, device=fast_device)
    weights = torch.linspace(0, 1, 1000, device=fast_device, requires_grad=True)
    actual = df.mse_loss(S, m.requires_grad_(), target, t, weights=weights)
    eager = (weights[t][..., None] * (m - target).square()).mean()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (m, weights))) for loss in (actual, eager)))


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 16, 16)])
def test_noise_offset_is_a_second_draw_per_channel(fast_device, dtype, prediction, shape):
    t, x = make_timesteps((2,), fast_device), randn(*shape, device=fast_device, dtype=dtype)
    actual, expected = (torch.Generator(fast_device).manual_seed(1) for _ in range(2))
    results = df.training_pair(S, x, t, prediction, generator=actual, noise_offset=0.25)
    z, offset = (torch.randn(size, generator=expected, device=fast_device, dtype=dtype) for size in (shape, shape[:2]))
    references = compute_reference(
        "training_pair", S, x, t, prediction, noise=z, noise_offset=0.25, channel_noise=offset
    )
    drawn = torch.finfo(dtype).eps / 1e-5 * z.float().abs()  # a draw may be a unit in the last place from torch's
    for result, reference in zip(results, references, strict=True):
        assert_within(result, reference, 1 + x.float().abs() + drawn)
    assert torch.equal(actual.get_state(), expected.get_state())


def test_noise_offset_does_not_change_the_gradient(fast_device):
    x = randn(2, 3, 400, device=fast_device).requires_grad_()
    gradients = (torch.autograd.grad(sum(df.training_pair(S, x, 200, noise_offset=o, **V)).sum(), x) for o in (0, 0.1))
    torch.testing.assert_close(*gradients)


def test_noise_offset_is_rejected_with_given_noise():
    with pytest.raises(ValueError, match=r"noise_offset=0\.1"):
        df.training_pair(S, torch.ones(2, 3), 200, noise=torch.ones(2, 3), noise_offset=0.1)


SCALES = torch.tensor([1.0, 7.5, 0.0, 3.0, -1.0])
OPTIONS = {
    "noise_scale": {"noise_scale": 0.9},
    "scales": {"guidance_scale": SCALES},
    "rescale": {"guidance_scale": 4.0, "guidance_rescale": 0.7},
    "all": {"guidance_scale": SCALES, "guidance_rescale": 1.0, "noise_scale": 1.5, "clip": 2.0},
}
STEPS = {"ddpm": {}, "learned": {"variance": "learned_range"}, "ddim": {"eta": 0.5}}
parametrize_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
parametrize_steps = pytest.mark.parametrize("kind", STEPS.values(), ids=STEPS)


def build_step_call(kind, options, m, v, uncond):
    """The op's name, the model's output, and the keywords that the step shares with `step_log_prob`."""
    options = {key: x.to(m.device) if isinstance(x, torch.Tensor) else x for key, x in options.items()}
    guidance = {"uncond": uncond} if "guidance_scale" in options else {}
    output = torch.cat([m, v], 1) if "variance" in kind else m
    return "ddim_step" if "eta" in kind else "p_step", output, kind | options | guidance | V


@parametrize_steps
@parametrize_options
def test_step_options(device, dtype, kind, options):
    t, (m, v, uncond, x, z) = make_timesteps((5,), device), randn(5, 5, 2, 21, device=device, dtype=dtype)
    name, output, options = build_step_call(kind, options, m, v, uncond)
    assert_matches(name, 4, output, x, t, noise=z, return_x0=True, **options)
    assert_matches("step_log_prob", 1, output, x, z, t, **options)


@parametrize_steps
@parametrize_options
def test_gradients_of_step_options(device, kind, options):
    t = make_timesteps((5,), "cpu")

    def step(m, v, uncond, x, z, scored):
        name, output, keywords = build_step_call(kind, options, m, v, uncond)
        unused = 0 * (v + uncond).sum()
        if scored:
            return df.step_log_prob(S, output, x, z, t, **keywords) + unused
        return getattr(df, name)(S, output, x, t, noise=z, **keywords) + unused

    inputs = randn(5, 5, 2, 9, device=device)
    assert_same_gradients(lambda *inputs: step(*inputs, scored=False), *inputs)
    assert_same_gradients(lambda *inputs: step(*inputs, scored=True), *inputs)


@pytest.mark.slow
def test_guidance_rescale_matches_diffusers(any_device):
    rescale = pytest.importorskip("diffusers.guiders.guider_utils").rescale_noise_cfg
    m, uncond, x = 3 + randn(3, 2, 4, 50, device=any_device)
    actual = df.ddim_step(S, m, x, 200, uncond=uncond, guidance_scale=5.0, guidance_rescale=0.7)
    torch.testing.assert_close(actual, df.ddim_step(S, rescale(uncond + 5 * (m - uncond), m, 0.7), x, 200))


@parametrize_steps
@pytest.mark.parametrize("options", [{}, OPTIONS["all"]], ids=["plain", "all"])
@pytest.mark.parametrize("width", [21, 600])  # the second has its noise drawn in the kernel
def test_step_returns_the_log_probability_of_the_rounded_result(device, dtype, kind, options, width):
    t, (m, v, uncond, x) = make_timesteps((5,), device), randn(4, 5, 2, width, device=device, dtype=dtype)
    name, output, options = build_step_call(kind, options, m, v, uncond)
    step, generator = getattr(df, name), torch.Generator(device)
    unscored = step(S, output, x, t, generator=generator.manual_seed(1), return_x0=True, **options)
    *results, log_prob = step(
        S, output, x, t, generator=generator.manual_seed(1), return_x0=True, return_log_prob=True, **options
    )
    torch.testing.assert_close(tuple(results), unscored)
    reference = compute_reference("step_log_prob", S, output, x, results[0], t, **options)
    assert_within(log_prob, reference, abs(reference) + x[0].numel())  # z² / 2 and log σ partly cancel


@parametrize_steps
@pytest.mark.parametrize("options", [{}, OPTIONS["all"]], ids=["plain", "all"])
def test_returned_log_probability_is_step_log_prob_bit_for_bit(device, dtype, kind, options):
    t, (m, v, uncond, x) = make_timesteps((5,), device), randn(4, 5, 2, 600, device=device, dtype=dtype)
    name, output, options = build_step_call(kind, options, m, v, uncond)
    x_prev, log_prob = getattr(df, name)(S, output, x, t, return_log_prob=True, **options)
    assert torch.equal(log_prob, df.step_log_prob(S, output, x, x_prev, t, **options))


def test_log_probability_comes_last_and_out_may_be_the_input(device):
    m, x, z = randn(3, 2, 30, device=device)
    assert_matches("p_step", 30, m, x, 200, noise=z, return_log_prob=True)
    apart = df.p_step(S, m, x, 200, noise=z, return_log_prob=True)
    in_place = df.p_step(S, m, x, 200, noise=z, return_log_prob=True, out=x)
    assert in_place[0] is x and all(map(torch.equal, apart, in_place))


def test_returned_log_probability_has_the_policy_gradient(device):
    m, x, z = randn(3, 2, 30, device=device)
    x_prev, log_prob = df.ddim_step(S, m.requires_grad_(), x, 200, 1.0, noise=z, return_log_prob=True)
    again = df.step_log_prob(S, m, x, x_prev.detach(), 200, eta=1.0)
    actual, expected = (torch.autograd.grad(item.sum(), m)[0] for item in (log_prob, again))
    torch.testing.assert_close(actual, expected)
    assert actual.abs().max() > 0.1


def test_deterministic_step_has_no_log_probability_to_return():
    with pytest.raises(ValueError, match="eta = 0"):
        df.ddim_step(S, torch.ones(2, 3), torch.ones(2, 3), 200, return_log_prob=True)


@pytest.mark.slow
@pytest.mark.compiles
def test_options_compile_into_one_graph():
    def step(m, uncond, x, t):
        options = {"uncond": uncond, "noise": x, "return_log_prob": True} | OPTIONS["all"]
        return *df.p_step(S, m, x, t, **options), df.mse_loss(S, m, x, t, weights=weights, sample_weights=SCALES)

    weights, inputs = torch.rand(1000), (*randn(3, 5, 2, 9), make_timesteps((5, 2), "cpu"))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), step(*inputs), rtol=2e-5, atol=2e-5)

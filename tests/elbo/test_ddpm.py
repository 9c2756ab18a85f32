import itertools
import math

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import (
    LINEAR,
    PREDICTIONS,
    SCHEDULES,
    VARIANCES,
    assert_within,
    compute_reference,
    make_image,
    randn,
    to_float64_array,
)


def make_training_batch(s, t, prediction, device, dtype=torch.float32, shape=(2, 32), miss=0.3):
    """A model that is near the target, as a trained one is. Returns (both halves, target, x0, x_t)."""
    x0 = make_image(len(t), *shape, device=device, dtype=dtype)
    x_t, target = df.training_pair(s, x0, t, prediction)
    error, v = randn(2, len(t), *shape, device=device, dtype=dtype)
    return torch.cat([target + miss * error, v * 0.5], 1), target, x0, x_t


def select_model_output(both, variance):
    return both if variance.startswith("learned") else both.chunk(2, 1)[0]


@pytest.mark.parametrize("name", ["linear", "respaced"])
@pytest.mark.parametrize("variance", VARIANCES)
def test_vlb_term_at_every_timestep(device, dtype, name, variance):
    s = SCHEDULES[name]
    t = torch.tensor(s.timesteps, device=device)
    for prediction, clip, decoder in zip(
        PREDICTIONS, (1.0, None, None), ("discretized", "continuous", "discretized"), strict=True
    ):
        both, _, x0, x_t = make_training_batch(s, t, prediction, device, dtype, shape=(2, 8))
        arguments = (s, select_model_output(both, variance), x0, x_t, t, prediction, variance, clip)
        reference = compute_reference("vlb_term", *arguments, decoder=decoder)
        # A continuous decoder's terms have both signs: each has about 4 nats of -log σ.
        size = abs(reference) + (decoder == "continuous") * (to_float64_array(t) == s.timesteps[-1]) * 8 * x0[0].numel()
        assert_within(df.vlb_term(*arguments, decoder=decoder), reference, size)


@pytest.mark.parametrize("variance", ["fixed_large", "learned_range", "learned"])
def test_kl_at_large_t_where_only_the_variances_differ(device, variance):
    t = torch.tensor([600, 900, 999], device=device)
    both, _, x0, x_t = make_training_batch(LINEAR, t, "sample", device, miss=0)
    if variance == "learned":
        both[:, 2:] = torch.tensor(np.log(LINEAR.betas[[600, 900, 999]]), device=device)[:, None, None]
    arguments = (LINEAR, select_model_output(both, variance), x0, x_t, t, "sample", variance)
    reference = compute_reference("vlb_term", *arguments)
    assert reference[-1] < 1e-10
    assert_within(df.vlb_term(*arguments), reference, reference)


@pytest.mark.parametrize("s", [*SCHEDULES.values(), LINEAR.respace([3])], ids=[*SCHEDULES, "one-step"])
def test_prior_term(device, s):
    x0 = make_image(3, 2, 50, device=device)
    assert_within(df.prior_term(s, x0), reference := compute_reference("prior_term", s, x0), reference)


def test_other_bin_widths_and_a_chain_of_one_step(device):
    s, t = LINEAR.respace([30]), torch.tensor([30, 30])
    both, _, x0, x_t = make_training_batch(s, t, "epsilon", device)
    arguments, options = (s, both, x0.round(), x_t, t), {"variance": "learned_range", "bin_width": 1.0}
    assert_within(
        df.vlb_term(*arguments, **options), reference := compute_reference("vlb_term", *arguments, **options), reference
    )


MASKS = [
    None,
    torch.tensor([[1, 1], [1, 0], [0, 0], [0, 1]]).bool(),
    torch.rand(1, 1, 32).round(),
    torch.rand(4, 2, 32),
]


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_losses(device, dtype, prediction):
    s, t = SCHEDULES["zero-snr"], torch.tensor([0, 30, 400, 998 if prediction == "epsilon" else 999], device=device)
    both, target, x0, x_t = make_training_batch(s, t, prediction, device, dtype)
    settings = zip(
        MASKS, (None, "min_snr", torch.rand(1000), "min_snr"), itertools.cycle(("none", "none", "mean")), strict=False
    )
    for mask, weights, reduction in settings:
        options = {
            "weights": weights,
            "mask": None if mask is None else mask.to(device),
            "reduction": reduction,
        } | ({"gamma": 3.0} if isinstance(weights, str) else {})
        for name, arguments in (("mse_loss", (both[:, :2], target)), ("hybrid_loss", (both, target, x0, x_t))):
            reference = compute_reference(name, s, *arguments, t, prediction, **options)
            assert_within(getattr(df, name)(s, *arguments, t, prediction, **options), reference, reference + 1e-30)


@pytest.mark.parametrize("mask", [[1, 255, 0, 0], [1, -1, 0, 0], [0.25, 1e-30, 0, 0], [True, True, False, False]])
def test_nonzero_mask_counts_once(device, mask):
    mask, m = torch.tensor([mask], device=device), torch.tensor([[1.0, 3.0, 5.0, 7.0]], device=device)
    assert (
        df.mse_loss(LINEAR, m, 0 * m, 5, mask=mask).item()
        == 5
        == compute_reference("mse_loss", LINEAR, m, 0 * m, 5, mask=mask)
    )
    rest = (0 * m, m / 7, m)
    masked = df.hybrid_loss(LINEAR, torch.cat([m, m / 9], 1), *rest, 5, mask=mask)
    cut = df.hybrid_loss(LINEAR, torch.cat([m[:, :2], m[:, :2] / 9], 1), *(x[:, :2] for x in rest), 5)
    torch.testing.assert_close(masked, cut)


def test_tensor_weights_take_a_reversed_numpy_t():
    m, t = torch.ones(3, 2), np.arange(1, 4)[::-1]
    assert df.mse_loss(LINEAR, m, 0 * m, t, weights=torch.arange(1000.0), reduction="none").tolist() == [3, 2, 1]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_sample_weights_scale_each_samples_loss(device, dtype, reduction):
    t, item = torch.tensor([0, 30, 400, 5], device=device), torch.tensor([2.0, 0.0, 0.5, 7.0])
    both, target, x0, x_t = make_training_batch(LINEAR, t, "epsilon", device, dtype)
    options = {"weights": "min_snr", "mask": MASKS[2].to(device), "sample_weights": item, "reduction": reduction}
    for name, arguments in (("mse_loss", (both[:, :2], target)), ("hybrid_loss", (both, target, x0, x_t))):
        reference = compute_reference(name, LINEAR, *arguments, t, **options)
        assert_within(getattr(df, name)(LINEAR, *arguments, t, **options), reference, reference)


def test_learned_sample_weights_get_their_gradient(device):
    (m, target), item = randn(2, 3, 9, device=device), torch.rand(3, device=device, requires_grad=True)
    actual = df.mse_loss(LINEAR, m.requires_grad_(), target, 5, sample_weights=item)
    eager = ((m - target).square().mean(1) * item).mean()
    torch.testing.assert_close(*(torch.autograd.grad(loss, (m, item)) for loss in (actual, eager)))


def test_unweighted_loss_matches_torch(any_device):
    m, target = randn(2, 4, 3, 5, device=any_device)
    torch.testing.assert_close(df.mse_loss(LINEAR, m, target, 5), torch.nn.functional.mse_loss(m, target))


def test_hybrid_loss_bound_trains_only_the_variance(device):
    t = torch.tensor([0, 30, 400], device=device)
    both, target, x0, x_t = make_training_batch(LINEAR, t, "epsilon", device)
    both.requires_grad_()
    (hybrid,) = torch.autograd.grad(df.hybrid_loss(LINEAR, both, target, x0, x_t, t, vlb_weight=0.002), both)
    (mse,) = torch.autograd.grad(df.mse_loss(LINEAR, both[:, :2], target, t), both)
    (vlb,) = torch.autograd.grad(2 * df.vlb_term(LINEAR, both, x0, x_t, t, variance="learned_range").sum(), both)
    torch.testing.assert_close(hybrid[:, :2], mse[:, :2], rtol=1e-5, atol=0)
    reference = vlb[:, 2:] / (x0.numel() * math.log(2))
    assert_within(hybrid[:, 2:], reference, reference.abs().amax((1, 2), keepdim=True))


def test_padding_may_hold_nan(device):
    t, mask = torch.tensor([0, 30, 400, 5], device=device), MASKS[1].to(device)
    clean = make_training_batch(LINEAR, t, "epsilon", device)
    results = []
    for fill in (0.0, math.nan):
        both, *rest = (x.masked_fill(~mask.repeat(1, x.shape[1] // 2)[..., None], fill) for x in clean)
        loss = df.hybrid_loss(LINEAR, both.requires_grad_(), *rest, t, mask=mask) + df.mse_loss(
            LINEAR, both[:, :2], rest[0], t, mask=mask
        )
        results.append((loss, *torch.autograd.grad(loss, both)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    "options", [*({"variance": v} for v in VARIANCES), {"eta": 0.5}, {"eta": 1.0, "clip": 1.0}], ids=str
)
def test_step_log_prob(device, dtype, options):
    s = LINEAR.respace(50)
    t = torch.tensor(s.timesteps, device=device)
    both, uncond, _, x_t = make_training_batch(s, t, "v_prediction", device, dtype)
    m = select_model_output(both, options.get("variance", ""))
    options = options | {"prediction": "v_prediction", "uncond": uncond, "guidance_scale": 2.0}
    x_prev = (df.ddim_step if "eta" in options else df.p_step)(s, m, x_t, t, **options)
    first, reference = (
        df.step_log_prob(s, m, x_t, x_prev, t, **options),
        compute_reference("step_log_prob", s, m, x_t, x_prev, t, **options),
    )
    assert_within(first, reference, abs(reference) + x_t[0].numel())  # z² / 2 and log σ partly cancel
    again = df.step_log_prob(s, m.clone().requires_grad_(), x_t, x_prev, t, **options)
    assert ((again - first).exp() == 1).all() and first[-1] == 0


def test_step_log_prob_is_the_density_of_the_noise_that_the_step_added():
    m, x, z = randn(3, 2, 40, dtype=torch.float64)
    x_prev, mean = (df.p_step(LINEAR, m, x, 300, noise=noise) for noise in (z, 0 * z))
    sigma = (x_prev - mean) / z
    torch.testing.assert_close(
        df.step_log_prob(LINEAR, m, x, x_prev, 300), torch.distributions.Normal(mean, sigma).log_prob(x_prev).sum(1)
    )


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: df.vlb_term(LINEAR, X, X, X, 5, decoder="beta"), "'beta'"),
        (lambda: df.vlb_term(LINEAR, X, X, X, 5, bin_width=0), "got 0"),
        (lambda: df.vlb_term(LINEAR, X, X.byte(), X, 5), "uint8"),
        (lambda: df.vlb_term(LINEAR, X, X, X, 5, clip=df.Threshold()), "Threshold"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, weights="snr"), "'snr'"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, weights=torch.ones(2)), r"\(2,\)"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, weights="min_snr", gamma=0), "got 0"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, mask=torch.ones(3)), r"\(3,\)"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, sample_weights=torch.ones(2, 1)), r"\(2, 1\)"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, sample_weights=[1, 2]), "list"),
        (lambda: df.mse_loss(LINEAR, X, X, 1000, weights=torch.ones(1000)), "timestep 1000"),
        (lambda: df.mse_loss(LINEAR, None, X, 5), "model_output must be a tensor"),
        (lambda: df.mse_loss(LINEAR, X, X.numpy(), 5), "target must be a tensor"),
        (lambda: df.mse_loss(LINEAR, X, X, 5, reduction="sum"), "'sum'"),
        (lambda: df.hybrid_loss(LINEAR, X, X, X, X, 5, variance="fixed_small"), "'fixed_small'"),
        (lambda: df.step_log_prob(LINEAR, X, X, X, 5, eta=0), "no density"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("lengths", [(5, 1, 0), (0, 0, 0)])
def test_element_mean_averages_over_all_unmasked_elements(device, lengths):
    (output, target), t = randn(2, 3, 5, 4, device=device), torch.tensor([3, 500, 900])
    mask = (torch.arange(5) < torch.tensor(lengths)[:, None]).to(device)
    options = {"mask": mask, "reduction": "element_mean"}
    loss = df.mse_loss(LINEAR, output.requires_grad_(), target, t, **options)
    expected = ((output - target).square() * mask[..., None]).sum() / max(4 * sum(lengths), 1)
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, output)) for x in (loss, expected)])

    options |= {"weights": "min_snr", "sample_weights": torch.tensor([1.0, 2.0, 3.0])}
    both, x0, x_t = torch.cat([output, output.tanh()], 1), target.tanh(), output.cos()
    for name, inputs in (("mse_loss", (output, target)), ("hybrid_loss", (both, target, x0, x_t))):
        expected = compute_reference(name, LINEAR, *inputs, t, **options)
        assert getattr(df, name)(LINEAR, *inputs, t, **options).item() == pytest.approx(expected, rel=1e-5)

"""`EDM` in `training_pair` and `mse_loss`, and its denoiser."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import assert_within, compute_reference, randn, to_float64_array

EDM, SIGMA = df.EDM(0.7), torch.tensor([0.002, 0.7, 5.0, 3000.0])


@pytest.mark.parametrize("shape", [(4, 3, 7), (4, 2, 16)])
def test_training_pair_matches_reference(device, dtype, shape):
    x0, noise = randn(2, *shape, device=device, dtype=dtype)
    for sigma in (SIGMA.to(device), SIGMA.reshape(4, 1, 1), 1.5):
        expected = compute_reference("edm_training_pair", x0, sigma, 0.7, noise=noise)
        for result, reference in zip(df.training_pair(EDM, x0, sigma, noise=noise), expected, strict=True):
            assert result.dtype == dtype
            assert_within(result, reference, x0.abs() + noise.abs())


def test_training_pair_draws_torch_randn(device):
    x0 = randn(4, 3, 16, device=device)
    torch.manual_seed(1)
    result = df.training_pair(EDM, x0, SIGMA, out=x0.clone())
    torch.manual_seed(1)
    torch.testing.assert_close(result, df.training_pair(EDM, x0, SIGMA, noise=torch.randn_like(x0)))


def test_mse_loss_is_the_weighted_denoising_loss(device):
    x0, noise, output = randn(3, 4, 3, 7, device=device)
    target = df.training_pair(EDM, x0, SIGMA, noise=noise)[1]
    losses = df.mse_loss(EDM, output.requires_grad_(), target, SIGMA, reduction="none")
    expected = compute_reference("edm_loss", output, x0, SIGMA, 0.7, noise=noise)
    np.testing.assert_allclose(to_float64_array(losses), expected, rtol=1e-5)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), output)[0], 2 * (output - target) / 21)


def test_denoise_recovers_the_data_from_the_target():
    x0, noise = randn(2, 4, 3, 7, dtype=torch.float64)
    model_input, target = df.training_pair(EDM, x0, SIGMA, noise=noise)

    def run_network(x, sigma, *, output):
        torch.testing.assert_close((x, sigma), (model_input, SIGMA.double()))
        return output

    torch.testing.assert_close(EDM.denoise(run_network, x0 + SIGMA[:, None, None] * noise, SIGMA, output=target), x0)


@pytest.mark.parametrize("sigma", [SIGMA, 2.0])
def test_denoise_lets_the_network_modify_its_arguments(sigma):
    x = randn(4, 8)
    expected = EDM.denoise(lambda x, sigma: x.tanh() + sigma.log()[:, None], x, sigma)
    assert torch.equal(EDM.denoise(lambda x, sigma: x.tanh_() + sigma.log_()[:, None], x, sigma), expected)


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: SimpleNamespace(sample=x)])
def test_denoise_unwraps_the_network_output(wrap):
    x = randn(4, 8)
    assert torch.equal(EDM.denoise(lambda x, _: wrap(x), x, SIGMA), EDM.denoise(lambda x, _: x, x, SIGMA))


def test_zero_sigma_is_the_limit(device):
    x0, noise = randn(2, 4, 8, device=device)
    torch.testing.assert_close(df.training_pair(EDM, x0, 0.0, noise=noise), (x0 / 0.7, -noise))


def test_unchecked_negative_sigma_gives_nan(device):
    """As on a GPU, where reading sigma would synchronize."""
    x0 = randn(4, 8, device=device)
    for result in df.engine.edm_pair(x0, x0, (SIGMA - 1).to(device), 0.7, draw=None):
        assert result[:2].isnan().all() and result[2:].isfinite().all()


@pytest.mark.compiles
def test_training_step_compiles_without_graph_breaks():
    def compute_loss(x0, sigma, noise):
        return df.mse_loss(EDM, *df.training_pair(EDM, x0, sigma, noise=noise), sigma)

    arguments = randn(4, 8), SIGMA, randn(4, 8)
    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*arguments), compute_loss(*arguments))


def test_pickle_uses_the_public_name():
    assert pickle.loads(pickle.dumps(EDM)) == EDM and b"cddpm_fast\nEDM\n" in pickle.dumps(EDM, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: df.EDM(0), "sigma_data must be positive, got 0"),
        (lambda x: df.training_pair(EDM, x, -1.0), "sigma must be finite and at least 0, got -1.0"),
        (lambda x: df.training_pair(EDM, x, SIGMA.log()), "sigma must be finite and at least 0, got -6.2"),
        (lambda x: df.training_pair(EDM, x, SIGMA * math.nan), "got nan"),
        (lambda x: df.training_pair(EDM, x, torch.arange(4)), "sigma must be float.*torch.int64"),
        (lambda x: df.training_pair(EDM, x, SIGMA, "epsilon"), "prediction doesn't apply to an EDM"),
        (lambda x: df.training_pair(EDM, x, SIGMA, noise_offset=0.1), "noise_offset doesn't apply to an EDM"),
        (lambda x: EDM.denoise(lambda x, _: x[:, :1], x, 1.0), r"returned shape \(4, 1\) for x of shape \(4, 8\)"),
        (lambda x: EDM.denoise(lambda x, _: x, x.long(), 1.0), "x must be float.*torch.int64"),
        (lambda x: df.sample(torch.mul, EDM, x.shape), "pass a SigmaSchedule"),
        (lambda x: df.mse_loss(EDM, x, x, SIGMA[:3]), r"sigma has shape \(3,\)"),
        (lambda x: df.mse_loss(EDM, x, x, SIGMA, weights="min_snr"), "weights doesn't apply to an EDM"),
    ],
)
def test_invalid_arguments_raise_before_drawing(call, message):
    state = torch.get_rng_state()
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(4, 8))
    assert torch.equal(state, torch.get_rng_state())

import math

import mpmath
import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast import engine
from ddpm_fast.tables import columns
from tests.support import assert_within, compute_reference, make_image, randn, to_float64_array


@pytest.mark.parametrize("shape", [(5,), (3, 1), (3, 2, 7), (2, 3, 32, 32), (2, 9001)])
def test_matches_reference(device, dtype, shape):
    x = make_image(*shape, device=device, dtype=dtype)
    a, b, c = randn(3, *shape, device=device, dtype=dtype)
    for name, arguments in [
        ("gaussian_kl", (x, a, b, c)),
        ("gaussian_kl", (x, a)),
        ("discretized_log_prob", (x, a, b)),
    ]:
        result, reference = getattr(df, name)(*arguments), compute_reference(name, *arguments)
        assert result.dtype == torch.float32
        assert_within(result, reference, abs(reference))
    size = -compute_reference("gaussian_log_prob", x, a, b) + 2 * df.reference.bound.sum_per_sample(
        abs(to_float64_array(b))
    )
    assert_within(df.gaussian_log_prob(x, a, b), compute_reference("gaussian_log_prob", x, a, b), size)
    (z, log_q), reference = df.gaussian_sample(a, b, noise=c), compute_reference("gaussian_sample", a, b, noise=c)
    assert_within(z, reference[0], abs(to_float64_array(a)) + abs(reference[0] - to_float64_array(a)))
    assert_within(log_q, reference[1], -compute_reference("gaussian_sample", a, b.abs(), noise=c)[1])


def test_reference_matches_torch_distributions():
    x, a, b, c = torch.randn(4, 3, 5, dtype=torch.float64)
    q, p = torch.distributions.Normal(a, (b / 2).exp()), torch.distributions.Normal(x, (c / 2).exp())
    np.testing.assert_allclose(compute_reference("gaussian_log_prob", x, a, b), q.log_prob(x).sum(1))
    np.testing.assert_allclose(
        compute_reference("gaussian_kl", a, b, x, c), torch.distributions.kl_divergence(q, p).sum(1)
    )


def test_arguments_broadcast_and_numbers_keep_their_precision(device):
    x, log_var = randn(4, 6, device=device, dtype=torch.bfloat16), randn(6, device=device)
    for arguments in ((x, 0.3, log_var), (x, x[:, :1], -1.2345)):
        assert_within(
            df.gaussian_log_prob(*arguments),
            reference := compute_reference("gaussian_log_prob", *arguments),
            abs(reference),
        )
    assert df.gaussian_sample(x, -1.2345)[0].dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"mean \(4, 5\)"):
        df.gaussian_log_prob(x, x[:, :5], 0.0)


def compute_exact_bin(x, mean, log_var, cdf):
    def compute_nats(mean, log_var):
        sigma = mpmath.exp(log_var / 2)
        low, high = ((x + side * mpmath.mpf(1) / 255 - mean) / sigma for side in (-1, 1))
        if abs(x) == 1:
            return -mpmath.log(cdf(-low if x > 0 else high))
        return -mpmath.log(cdf(-low) - cdf(-high) if x > mean else cdf(high) - cdf(low))

    with mpmath.workdps(80):
        point = (mpmath.mpf(mean), mpmath.mpf(log_var))
        return [
            float(v)
            for v in (
                compute_nats(*point),
                mpmath.diff(compute_nats, point, (1, 0)),
                mpmath.diff(compute_nats, point, (0, 1)),
            )
        ]


def compute_tanh_cdf(x):
    return 1 / (1 + mpmath.exp(-2 * mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)))


@pytest.fixture(scope="module", params=[columns.BINNED, columns.BINNED_TANH], ids=["normal", "tanh"])
def tails(request):
    """Bins from a thousandth of a deviation to four wide, out to 300 deviations, and their values to 80 digits."""
    grid = [
        (x, x - z * sigma, 2 * math.log(sigma))
        for x in (-1, 0, 1)
        for z in (-300, -30, -5.5, -1.3, -0.01, 0.4, 2.5, 12, 100)
        for sigma in (0.002, 0.01, 0.016, 0.1, 8)
    ]
    grid = torch.tensor(grid)
    cdf = mpmath.ncdf if request.param == columns.BINNED else compute_tanh_cdf
    return request.param, grid, np.array([compute_exact_bin(*row, cdf) for row in grid.tolist()]).T


def test_decoder_and_its_gradient_far_into_the_tails(device, tails):
    kind, grid, (nats, by_mean, by_log_var) = tails
    x, mean, log_var = (column[:, None].to(device).requires_grad_() for column in grid.T)
    result = -engine.density(x, mean, log_var, likelihood=engine.Likelihood(kind, 1 / 255, 0.999))
    actual = torch.autograd.grad(result.sum(), (mean, log_var))
    # The inputs' own rounding moves a value of 1e-30 by more than 1e-5 of itself, hence the floors.
    assert_within(result, nats, nats + 1e-4)
    assert_within(actual[0][:, 0], by_mean, abs(by_mean) + 0.1 * np.exp(-to_float64_array(log_var[:, 0]) / 2))
    assert_within(actual[1][:, 0], by_log_var, abs(by_log_var) + 0.1)
    if kind == columns.BINNED:
        np.testing.assert_allclose(
            -compute_reference("discretized_log_prob", x, mean, log_var), nats, rtol=1e-9, atol=1e-100
        )


def test_where_guided_diffusion_saturates(device):
    mean = torch.full((1, 1), 0.055, device=device, requires_grad=True)
    nats = -df.discretized_log_prob(torch.zeros_like(mean), mean, 2 * math.log(0.01))
    assert nats.item() == pytest.approx(15.64, abs=0.005)
    assert torch.autograd.grad(nats, mean)[0].item() == pytest.approx(527, abs=3)


def test_bins_sum_to_one(any_device):
    levels = (torch.arange(256, device=any_device) / 127.5 - 1)[:, None]
    for mean, log_var in ((0.3, -9.0), (1.2, -2.0), (0.0, 3.0)):
        assert df.discretized_log_prob(levels, mean, log_var).exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-5])
def test_kl_of_nearly_equal_gaussians(device, gap):
    mean, log_var, a, b = randn(4, 3, 50, device=device)
    arguments = (mean, log_var, mean + gap * a, log_var + gap * b)
    assert_within(df.gaussian_kl(*arguments), reference := compute_reference("gaussian_kl", *arguments), reference)


def test_nan_affects_only_its_own_sum(device):
    for name in ("gaussian_log_prob", "discretized_log_prob", "gaussian_kl"):
        for where in range(3):
            inputs = randn(3, 2, 5, device=device)
            inputs[where, 1, 2] = math.nan
            assert getattr(df, name)(*inputs).isnan().tolist() == [False, True]


def test_large_sums_are_accurate_and_independent_of_thread_count(fast_device, threads):
    x = randn(2, 10_000_019, device=fast_device)
    x[1] = 0.1  # equal terms, whose rounding errors don't cancel
    results = []
    for count in (1, 2, 5, 2):
        threads(count)
        results.append(df.gaussian_log_prob(x, 0.25, 0.0))
    reference = -((x.double() - 0.25) ** 2 + math.log(2 * math.pi)).sum(1) / 2
    assert_within(results[0], reference, -reference)
    assert all(torch.equal(result, results[0]) for result in results)

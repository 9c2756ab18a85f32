import math

import numpy as np
import pytest
import torch
from torch import nn

import ddpm_fast as df
from ddpm_fast import reference
from ddpm_fast.elbo import estimate
from tests.support import assert_within, make_image, randn, to_float64_array


class LinearChain:
    """z_2 ~ N(0, I), z_1 ~ N(0.8 z_2, 0.5), x ~ N(1.5 z_1, 0.3), in each dimension. Its posterior is known."""

    decoders = (lambda z: (1.5 * z, math.log(0.3)), lambda z: (0.8 * z, math.log(0.5)))
    middle = 0.8**2 + 0.5
    variance = 1.5**2 * middle + 0.3
    exact = (
        lambda x: (
            1.5 * LinearChain.middle / LinearChain.variance * x,
            math.log(0.3 * LinearChain.middle / LinearChain.variance),
        ),
        lambda z: (0.8 / LinearChain.middle * z, math.log(0.5 / LinearChain.middle)),
    )
    rough = (lambda x: (0.5 * x, -1.5), lambda z: (0.5 * z, -0.5))

    @classmethod
    def log_prob(cls, x):
        return torch.distributions.Normal(0, cls.variance**0.5).log_prob(x).sum(1)


def test_exact_posterior_makes_the_bound_tight(device):
    x = 2 * randn(4, 3, device=device)
    torch.testing.assert_close(df.MHVAE(LinearChain.exact, LinearChain.decoders).elbo(x).total, LinearChain.log_prob(x))


def test_inexact_posterior_gives_a_lower_bound_that_importance_weighting_tightens(any_device):
    x, model = 2 * randn(4, 3, device=any_device), df.MHVAE(LinearChain.rough, LinearChain.decoders)
    gap = LinearChain.log_prob(x) - model.elbo(x, 50_000).total
    assert (gap > 0.2).all()
    torch.testing.assert_close(
        model.elbo(x, 50_000, importance_weighted=True).total, LinearChain.log_prob(x), rtol=0, atol=0.03
    )


def test_ancestral_samples_have_the_marginal(any_device):
    x = df.MHVAE(LinearChain.exact, LinearChain.decoders).sample((100_000, 2), device=any_device)
    assert x.mean().item() == pytest.approx(0, abs=0.02) and x.var().item() == pytest.approx(
        LinearChain.variance, rel=0.015
    )


def test_forward_steps_as_encoders_give_the_ddpm_bound(any_device):
    s, draws = df.Schedule([0.02, 0.1, 0.3, 0.5, 0.7]), 80_000
    x0 = make_image(1, 4, device=any_device)

    def denoise(x, t):
        return 0.6 * x.tanh()

    def make_decoder(t):
        variance = s.betas[t] if t else s.betas[1] * s.betas[0] / (1 - s.alphas_cumprod[1])
        return lambda x: (df.p_step(s, denoise(x, t), x, t, noise=0 * x), math.log(variance))

    encoders = [lambda x, beta=beta: (math.sqrt(1 - beta) * x, math.log(beta)) for beta in s.betas]
    many = x0.expand(draws, 4)
    general = -df.MHVAE(encoders, map(make_decoder, range(5)), "discretized").elbo(many).total
    special = df.prior_term(s, many)
    for t in range(5):
        x_t = df.q_sample(s, many, t)
        special += df.vlb_term(s, denoise(x_t, t), many, x_t, t, variance="fixed_large")
    error = ((general.var() + special.var()) / draws).sqrt().item()
    assert error < 0.02 and general.mean().item() == pytest.approx(special.mean().item(), abs=4 * error)


def make_layers(likelihood, convert):
    """x (2, 3) <-> z_1 (4,) <-> z_2 (1, 2), as functions of either torch or NumPy arrays."""
    generator = torch.Generator().manual_seed(0)

    def make_layer(size, *shape):
        a, b = (convert(0.3 * torch.randn(size, math.prod(shape), generator=generator)) for _ in range(2))
        return lambda z: tuple((z.reshape(len(z), -1) @ w).reshape(-1, *shape) for w in (a, b))

    bottom = make_layer(4, 2, 3)
    return [make_layer(6, 4), make_layer(4, 1, 2)], [
        (lambda z: bottom(z)[0]) if likelihood == "bernoulli" else bottom,
        make_layer(2, 4),
    ]


LIKELIHOODS = {
    "gaussian": lambda x, p: reference.gaussian_log_prob(x, *p),
    "discretized": lambda x, p: reference.discretized_log_prob(x, *p),
    "bernoulli": reference.bernoulli_log_prob,
}


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_matches_reference(device, likelihood):
    model, (encoders, decoders) = (
        df.MHVAE(*make_layers(likelihood, lambda w: w.to(device)), likelihood),
        make_layers(likelihood, to_float64_array),
    )
    x = make_image(5, 2, 3, device=device)
    x = (x > 0).float() if likelihood == "bernoulli" else x
    noise = [randn(3, 5, 4, device=device), randn(3, 5, 1, 2, device=device)]
    for weighted in (True, False):
        bound = model.elbo(x, 3, weighted, noise=noise)
        total = reference.mhvae_elbo(
            encoders,
            decoders,
            LIKELIHOODS[likelihood],
            to_float64_array(x),
            [to_float64_array(n) for n in noise],
            weighted,
        )
        assert_within(bound.total, total, abs(total))
    assert bound.layers.shape == (5, 2)
    torch.testing.assert_close(bound.reconstruction - bound.layers.sum(1), bound.total)
    latents, log_q = model.encode(x)
    wide = [to_float64_array(z) for z in latents]
    joint = reference.mhvae_log_joint(decoders, LIKELIHOODS[likelihood], to_float64_array(x), wide)
    posterior = reference.mhvae_log_posterior(encoders, to_float64_array(x), wide)
    assert_within(model.log_joint(x, latents), joint, abs(joint))
    assert_within(model.log_posterior(x, latents), posterior, abs(posterior))
    assert_within(log_q.sum(1), posterior, abs(posterior))


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_samples(likelihood):
    model, generator = df.MHVAE(*make_layers(likelihood, lambda w: w), likelihood), torch.Generator()
    mean = model.sample((7, 1, 2), mean=True, generator=generator.manual_seed(1))
    generator.manual_seed(1)
    parameters = reference.mhvae_sample(
        make_layers(likelihood, to_float64_array)[1],
        [to_float64_array(torch.randn(7, *s, generator=generator)) for s in ((1, 2), (4,))],
    )
    np.testing.assert_allclose(
        mean, 1 / (1 + np.exp(-parameters)) if likelihood == "bernoulli" else parameters[0], atol=1e-5
    )
    levels = {"bernoulli": 1, "discretized": 127.5, "gaussian": 127.5}[likelihood] * (model.sample((7, 1, 2)) + 1)
    assert torch.allclose(levels, levels.round(), atol=1e-4) == (likelihood != "gaussian")


@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_flow_through_the_draws(weighted):
    x, noise = randn(2, 3, dtype=torch.float64), list(randn(2, 4, 2, 3, dtype=torch.float64))

    def compute_bound(w):
        encoders = [lambda x: (w[0] * x, w[1]), lambda z: (w[2] * z, w[3] * z)]
        return df.MHVAE(encoders, LinearChain.decoders).elbo(x, 4, weighted, noise=noise).total

    assert torch.autograd.gradcheck(compute_bound, randn(4, dtype=torch.float64).requires_grad_())


def test_modules_and_bound_methods_register_their_parameters():
    class Layer(nn.Linear):
        def predict_gaussian(self, x):
            return self(x).chunk(2, 1)

    model = df.MHVAE([Layer(3, 4).predict_gaussian], [nn.Linear(2, 3)], "bernoulli")
    model(torch.ones(5, 3)).total.sum().backward()
    assert [p.grad is not None for p in model.parameters()] == [True] * 4


@pytest.mark.parametrize(
    ("encoder", "decoder", "message"),
    [
        (lambda x: x, lambda z: (z, 0.0), r"encoders\[0\] must return"),
        (lambda x: (x, 0.0), lambda z: (z[:, :1], 0.0), r"decoders\[0\] returned shape \(2, 1\)"),
        (lambda x: (x[:1], 0.0), lambda z: (z, 0.0), r"\(1, 3\) from a batch of 2"),
        (lambda x: (x, x[:, None]), lambda z: (z, 0.0), r"log-variance has shape \(2, 1, 3\)"),
    ],
)
def test_layer_with_a_broadcastable_wrong_shape_raises(encoder, decoder, message):
    with pytest.raises((ValueError, TypeError), match=message):
        df.MHVAE([encoder], [decoder]).elbo(torch.ones(2, 3))


def test_sampled_timesteps_are_unbiased():
    for count in (2, 3, 19, 500, 999, 1000, 5000):
        edges = estimate.compute_strata(1000, count)
        assert (
            edges[:2].tolist() == [0, 1]
            and edges[-1] == 1000
            and len(edges) == min(count, 1000) + 1
            and (edges.diff() > 0).all()
        )
    edges, generator, terms = (
        estimate.compute_strata(1000, 6),
        torch.Generator().manual_seed(0),
        1 / torch.arange(1.0, 1001),
    )
    sums = torch.stack([(terms[estimate.sample_strata(edges, generator)] * edges.diff()).sum() for _ in range(4000)])
    assert sums.mean().item() == pytest.approx(terms.sum().item(), abs=4 * sums.std().item() / 4000**0.5)

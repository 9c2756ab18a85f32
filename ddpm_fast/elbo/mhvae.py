"""The Markovian hierarchical VAE, with Gaussian layers of any shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpm_fast.checks import check_choice, check_floating_tensor, check_positive_int, make_unused_argument_error
from ddpm_fast.elbo.gaussian import (
    BIN_WIDTH,
    discretized_log_prob,
    gaussian_log_prob,
    gaussian_sample,
    make_binned_likelihood,
)

Gaussian = tuple[Tensor, Tensor | float]  # the mean and the log-variance
Layer = Callable[[Tensor], Gaussian | Sequence[Tensor] | Tensor]  # a lone tensor is a Bernoulli decoder's logits


class Bound(NamedTuple):
    """In nats per sample. The terms are means over the draws."""

    total: Tensor  # (batch,): reconstruction - layers.sum(1), or the importance-weighted estimate
    reconstruction: Tensor  # (batch,): log p(x | z_1)
    layers: Tensor  # (batch, T): log q(z_t | z_t-1) - log p(z_t | z_t+1), with the prior for t = T


class MHVAE(nn.Module):
    """p(x, z) = p(z_T) p(x | z_1) ∏ p(z_t-1 | z_t) and q(z | x) = ∏ q(z_t | z_t-1), with z_0 = x and p(z_T) = N(0, I).

    Args:
        encoders: T callables. `encoders[i](z_i)` is the (mean, log-variance) of z_i+1.
        decoders: T callables. `decoders[i](z_i+1)` is the same for z_i. A log-variance may be a
            number or any shape that broadcasts to the mean's.
        likelihood: "gaussian", "discretized" (x in [-1, 1], in bins of `bin_width`, 2/255 by default)
            or "bernoulli", for which `decoders[0]` returns logits.
    """

    def __init__(
        self,
        encoders: Iterable[Layer],
        decoders: Iterable[Layer],
        likelihood: str = "gaussian",
        bin_width: float | None = None,
    ) -> None:
        super().__init__()
        check_choice("likelihood", likelihood, ("gaussian", "discretized", "bernoulli"))
        if bin_width is None:
            bin_width = BIN_WIDTH
        elif likelihood != "discretized":
            raise make_unused_argument_error("bin_width", bin_width, "likelihood='discretized'")
        make_binned_likelihood(bin_width)
        self.encoders, self.decoders = (nn.ModuleList(map(_as_module, layers)) for layers in (encoders, decoders))
        if not 0 < len(self.encoders) == len(self.decoders):
            raise ValueError(
                f"got {len(self.encoders)} encoders and {len(self.decoders)} decoders: give one of each per layer"
            )
        self.likelihood, self.bin_width = likelihood, bin_width

    def encode(
        self, x: Tensor, *, noise: Sequence[Tensor] | None = None, generator: torch.Generator | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Draw z_1 ... z_T from q. Returns them, and log q(z_t | z_t-1) as (batch, T)."""
        latents, log_q = [check_floating_tensor("x", x)], []
        for i, epsilon in enumerate(
            [None] * len(self.encoders) if noise is None else self._check_one_per_layer("noise", noise)
        ):
            z, log_prob = gaussian_sample(
                *self._predict_gaussian("encoders", i, latents[-1]), noise=epsilon, generator=generator
            )
            latents.append(z)
            log_q.append(log_prob)
        return latents[1:], torch.stack(log_q, 1)

    def log_posterior(self, x: Tensor, latents: Sequence[Tensor]) -> Tensor:
        """log q(z_1 ... z_T | x) per sample."""
        chain = [x, *self._check_one_per_layer("latents", latents)]
        terms = [
            gaussian_log_prob(z, *self._predict_gaussian("encoders", i, chain[i], z)) for i, z in enumerate(latents)
        ]
        return torch.stack(terms).sum(0)

    def log_joint(self, x: Tensor, latents: Sequence[Tensor]) -> Tensor:
        """log p(x, z_1 ... z_T) per sample."""
        reconstruction, log_p = self._compute_generative_terms(x, self._check_one_per_layer("latents", latents))
        return reconstruction + log_p.sum(1)

    def elbo(
        self,
        x: Tensor,
        draws: int = 1,
        importance_weighted: bool = False,
        *,
        noise: Sequence[Tensor] | None = None,
        generator: torch.Generator | None = None,
    ) -> Bound:
        """E_q[log p(x, z) - log q(z | x)] from `draws` reparameterised draws, or log mean(p / q) over them.

        The layers see the draws as one batch of draws * batch rows. `noise[i]` is (draws, batch, ...).
        """
        draws, batch = check_positive_int("draws", draws), check_floating_tensor("x", x).shape[0]
        if noise is not None:
            for item in noise:
                if item.shape[:2] != (draws, batch):
                    raise ValueError(
                        f"noise has shape {tuple(item.shape)}, but must start with (draws, batch) = {draws, batch}"
                    )
            noise = [item.flatten(0, 1) for item in noise]
        repeated = x.expand(draws, *x.shape).flatten(0, 1)
        latents, log_q = self.encode(repeated, noise=noise, generator=generator)
        reconstruction, log_p = self._compute_generative_terms(repeated, latents)
        reconstruction, layers = (
            reconstruction.unflatten(0, (draws, batch)),
            (log_q - log_p).unflatten(0, (draws, batch)),
        )
        log_weights = reconstruction - layers.sum(2)
        total = log_weights.logsumexp(0) - math.log(draws) if importance_weighted else log_weights.mean(0)
        return Bound(total, reconstruction.mean(0), layers.mean(0))

    forward = elbo  # so that DistributedDataParallel and torch.compile can wrap it

    def sample(
        self,
        shape: Sequence[int],
        *,
        mean: bool = False,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Ancestral samples from z_T of `shape`, batch first. With `mean`, x is the likelihood's mean, not a draw."""
        like = next(self.parameters(), torch.empty(0, device=torch.get_default_device()))
        z = gaussian_sample(
            torch.zeros(tuple(shape), device=device or like.device, dtype=dtype or like.dtype), 0.0, generator=generator
        )[0]
        for i in range(len(self.decoders) - 1, 0, -1):
            z = gaussian_sample(*self._predict_gaussian("decoders", i, z), generator=generator)[0]
        if self.likelihood == "bernoulli":
            probability = self._compute_logits(z).sigmoid()
            if mean:
                return probability
            uniform = torch.rand(
                probability.shape,
                generator=generator,
                device=probability.device if generator is None else generator.device,
            )
            return (uniform.to(probability.device) < probability).to(probability.dtype)
        centre, log_var = self._predict_gaussian("decoders", 0, z)
        x = centre if mean else gaussian_sample(centre, log_var, generator=generator)[0]
        if mean or self.likelihood == "gaussian":
            return x
        return (((x.float() + 1) / self.bin_width).round() * self.bin_width - 1).clamp(-1, 1).to(x.dtype)

    def _compute_generative_terms(self, x: Tensor, latents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        log_p = [
            gaussian_log_prob(latents[i - 1], *self._predict_gaussian("decoders", i, latents[i], latents[i - 1]))
            for i in range(1, len(latents))
        ]
        log_p.append(gaussian_log_prob(latents[-1], 0.0, 0.0))
        return self._compute_reconstruction(x, latents[0]), torch.stack(log_p, 1)

    def _compute_reconstruction(self, x: Tensor, z: Tensor) -> Tensor:
        if self.likelihood == "gaussian":
            return gaussian_log_prob(x, *self._predict_gaussian("decoders", 0, z, x))
        if self.likelihood == "discretized":
            return discretized_log_prob(x, *self._predict_gaussian("decoders", 0, z, x), self.bin_width)
        logits = self._compute_logits(z)
        _check_shape("decoders[0]", logits, x)
        wide = torch.promote_types(torch.promote_types(logits.dtype, x.dtype), torch.float32)
        terms = nn.functional.binary_cross_entropy_with_logits(logits.to(wide), x.to(wide), reduction="none")
        return -terms.unsqueeze(-1).flatten(1).sum(1)

    def _compute_logits(self, z: Tensor) -> Tensor:
        return check_floating_tensor("decoders[0]'s result, the logits,", self.decoders[0](z))

    def _predict_gaussian(self, side: str, i: int, layer_input: Tensor, data: Tensor | None = None) -> Gaussian:
        name, result = f"{side}[{i}]", getattr(self, side)[i](layer_input)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"{name} must return (mean, log_variance), got {type(result).__name__}")
        mean, log_var = check_floating_tensor(f"{name}'s mean", result[0]), result[1]
        if mean.shape[:1] != layer_input.shape[:1]:
            raise ValueError(f"{name} made a mean of shape {tuple(mean.shape)} from a batch of {layer_input.shape[0]}")
        if data is not None:
            _check_shape(name, mean, data)
        if isinstance(log_var, Tensor) and log_var.shape != mean.shape:
            if log_var.ndim > mean.ndim or any(
                a not in (1, b) for a, b in zip(log_var.shape[::-1], mean.shape[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name}'s log-variance has shape {tuple(log_var.shape)}, but its mean {tuple(mean.shape)}"
                )
            log_var = log_var.expand(mean.shape)
        return mean, log_var

    def _check_one_per_layer(self, name: str, values: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(values) != len(self.encoders):
            raise ValueError(f"{name} has {len(values)} entries, but there are {len(self.encoders)} layers")
        return values


def _check_shape(name: str, output: Tensor, data: Tensor) -> None:
    if output.shape != data.shape:
        raise ValueError(f"{name} returned shape {tuple(output.shape)} for data of shape {tuple(data.shape)}")


class _Function(nn.Module):
    def __init__(self, function: Layer) -> None:
        super().__init__()
        self.function = function
        owner = getattr(function, "__self__", None)
        if isinstance(owner, nn.Module):  # so that a bound method's module has its parameters registered
            self.owner = owner

    def forward(self, x: Tensor) -> Gaussian | Sequence[Tensor] | Tensor:
        return self.function(x)


def _as_module(layer: Layer) -> nn.Module:
    if not callable(layer):
        raise TypeError(f"encoders and decoders must be callable, got {layer!r}")
    return layer if isinstance(layer, nn.Module) else _Function(layer)

"""EDM's preconditioning (Karras et al., 2022), for training and for sampling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.checks import check_finite, check_floating_tensor, unwrap_model_output


@dataclass(frozen=True)
class EDM:
    """EDM's process x = x0 + σ ε, with the denoiser D(x, σ) = c_skip x + c_out F(c_in x, σ). Immutable.

    With r = √(σ² + sigma_data²): c_in = 1 / r, c_skip = sigma_data² / r² and c_out = σ sigma_data / r.

    `training_pair` returns c_in x and the network's target (x0 - c_skip x) / c_out. `mse_loss` on that target equals
    EDM's loss, the mean of (D - x0)² / c_out². Both take σ as their `t`: a number, or a tensor with one per sample.

    Attributes:
        sigma_data: the standard deviation of the data.
    """

    sigma_data: float = 0.5

    def __post_init__(self) -> None:
        if not check_finite("sigma_data", self.sigma_data) > 0:
            raise ValueError(f"sigma_data must be positive, got {self.sigma_data}")
        vars(self).update(sigma_data=float(self.sigma_data))

    def denoise(self, network: Callable[..., object], x: Tensor, sigma: float | Tensor, /, **cond: object) -> Tensor:
        """D(x, σ), the estimate of x0. `functools.partial(edm.denoise, network)` is a model for a `SigmaSchedule`.

        Args:
            network: F, called as `network(c_in * x, sigma, **cond)` with sigma of shape (batch,). It may modify
                both in place, and returns a tensor of x's shape, a tuple, or an object with `.sample`.
            x: (batch, ...).
            sigma: a number, or a tensor with one per sample.

        Returns:
            A tensor of x's shape and dtype. The arithmetic is in float32 or wider.
        """
        dtype = get_compute_dtype(check_floating_tensor("x", x).dtype)
        sigma = torch.as_tensor(check_sigma(sigma, x), dtype=dtype, device=x.device)
        sigma = sigma.reshape(-1, *[1] * (x.ndim - 1))
        c_in = (sigma.square() + self.sigma_data**2).rsqrt()
        output = unwrap_model_output(network((c_in * x).to(x.dtype), sigma.flatten().expand(len(x)).clone(), **cond))
        if output.shape != x.shape:
            raise ValueError(f"the network returned shape {tuple(output.shape)} for x of shape {tuple(x.shape)}")
        return torch.addcmul((self.sigma_data * c_in).square() * x, sigma * self.sigma_data * c_in, output).to(x.dtype)


def check_sigma(sigma: object, x: Tensor) -> float | Tensor:
    """`sigma`, if it is one value or one per sample of `x`. Values are checked only where that needs no GPU sync."""
    if not isinstance(sigma, Tensor):
        return check_finite("sigma", sigma, low=0)
    batch_shape, count = check_floating_tensor("the data", x).shape[:1], check_floating_tensor("sigma", sigma).numel()
    if count != 1 and not sigma.shape[:1] == batch_shape == (count,):
        raise ValueError(f"sigma has shape {tuple(sigma.shape)}: data of shape {tuple(x.shape)} needs one per sample")
    if sigma.is_cpu and count and not (is_traced() or is_intercepted()):
        for value in sigma.aminmax():
            check_finite("sigma", value.item(), low=0)
    return sigma


def reject_options(**options: object) -> None:
    """Raise for the first of a call's `options` that is set, since none applies to an `EDM`."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} doesn't apply to an EDM, whose noise, target and loss weight are fixed by sigma")

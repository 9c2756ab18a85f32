"""Diagonal Gaussians, each op one pass that sums over all but the batch dimension.

Arguments broadcast against each other, and may be numbers. Sums are float32 (float64 for float64).
"""

from __future__ import annotations

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.noise import Generators
from ddpm_fast.checks import check_choice, check_floating_tensor, make_draw_request, make_unused_argument_error
from ddpm_fast.tables import columns

BIN_WIDTH = 2 / 255  # 8-bit images scaled to [-1, 1]
CONTINUOUS = engine.Likelihood(columns.NORMAL)


def gaussian_sample(
    mean: Tensor, log_var: Tensor | float, *, noise: Tensor | None = None, generator: Generators = None
) -> tuple[Tensor, Tensor]:
    """z = mean + exp(log_var / 2) ε, and log q(z) per sample. Both are reparameterised.

    Args:
        mean: (batch, ...).
        log_var: a number, or a tensor that broadcasts with `mean`.
        noise: ε. By default it is drawn from `generator`.

    Returns:
        z, of the broadcast shape, and log q(z), of shape (batch,).
    """
    inputs, dtype = _broadcast(("mean", "log_var"), mean, log_var), None
    draw: engine.Draw | None = make_draw_request(noise, generator)
    if not isinstance(log_var, Tensor):  # a number doesn't promote
        dtype = torch.promote_types(mean.dtype, getattr(noise, "dtype", mean.dtype))
        draw = draw and (generator, dtype)
    return engine.reparameterize(*inputs, noise=noise, draw=draw, dtype=dtype)


def gaussian_log_prob(x: Tensor, mean: Tensor | float, log_var: Tensor | float) -> Tensor:
    """log N(x; mean, exp(log_var)), summed to (batch,). The arguments broadcast to (batch, ...)."""
    return engine.density(*_broadcast(("x", "mean", "log_var"), x, mean, log_var), likelihood=CONTINUOUS)


def discretized_log_prob(
    x: Tensor, mean: Tensor | float, log_var: Tensor | float, bin_width: float = BIN_WIDTH
) -> Tensor:
    """The log of the Gaussian's mass on the bin around x, summed to (batch,).

    The arguments broadcast to (batch, ...). x lies in [-1, 1], and the bins at -1 and 1 extend to infinity.
    """
    return engine.density(
        *_broadcast(("x", "mean", "log_var"), x, mean, log_var), likelihood=make_binned_likelihood(bin_width)
    )


def gaussian_kl(
    mean_q: Tensor, log_var_q: Tensor | float, mean_p: Tensor | float = 0.0, log_var_p: Tensor | float = 0.0
) -> Tensor:
    """KL(q ‖ p) of diagonal Gaussians, summed to (batch,). The arguments broadcast. p is N(0, I) by default."""
    return engine.kl(*_broadcast(("mean_q", "log_var_q", "mean_p", "log_var_p"), mean_q, log_var_q, mean_p, log_var_p))


def make_binned_likelihood(bin_width: float) -> engine.Likelihood:
    if not 0 < bin_width <= 2:
        raise ValueError(f"bin_width must lie in (0, 2], got {bin_width}")
    return engine.Likelihood(columns.BINNED, half_bin=bin_width / 2, outer_edge=1 - bin_width / 2)


_EIGHT_BIT_LIKELIHOOD = make_binned_likelihood(BIN_WIDTH)


def get_decoder_likelihood(decoder: str, bin_width: float | None) -> engine.Likelihood:
    if decoder == "discretized":
        return _EIGHT_BIT_LIKELIHOOD if bin_width is None else make_binned_likelihood(bin_width)
    check_choice("decoder", decoder, ("discretized", "continuous"))
    if bin_width is not None:
        raise make_unused_argument_error("bin_width", bin_width, "decoder='discretized'")
    return CONTINUOUS


def _broadcast(names: tuple[str, ...], first: Tensor, *rest: Tensor | float) -> tuple[Tensor, ...]:
    shape = (first if type(first) is Tensor else check_floating_tensor(names[0], first)).shape
    if all(type(x) is Tensor and x.shape == shape for x in rest):
        return (first, *rest)  # type: ignore[arg-type]
    tensors = [check_floating_tensor(names[0], first)]
    for name, x in zip(names[1:], rest, strict=False):
        tensors.append(_make_constant(x, first) if isinstance(x, (int, float)) else check_floating_tensor(name, x))
    try:
        return tuple(torch.broadcast_tensors(*tensors))
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in zip(names, tensors, strict=False))
        raise ValueError(f"the shapes don't broadcast: {shapes}") from None


def _make_constant(value: float, like: Tensor) -> Tensor:
    """A nonzero number keeps float32 precision when the data is half precision."""
    return like.new_full((), value, dtype=like.dtype if value == 0 else torch.promote_types(like.dtype, torch.float32))

"""The training losses."""

from __future__ import annotations

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.checks import (
    Timestep,
    check_choice,
    check_finite,
    check_floating_tensor,
    make_unused_argument_error,
    needs_grad,
)
from ddpm_fast.elbo.gaussian import get_decoder_likelihood
from ddpm_fast.schedules.edm import EDM, check_sigma, reject_options
from ddpm_fast.schedules.flow import Flow, get_training_table
from ddpm_fast.schedules.schedule import Schedule, get_table
from ddpm_fast.tables import rows
from ddpm_fast.tables.table import AnyTable

Weights = str | Tensor | None

GAMMA = 5.0  # Hang et al.'s cap on the SNR
REDUCTIONS = ("mean", "element_mean", "none")


def mse_loss(
    schedule: Schedule | Flow | EDM,
    model_output: Tensor,
    target: Tensor,
    t: Timestep | float,
    prediction: str | None = None,
    *,
    weights: Weights = None,
    gamma: float | None = None,
    sample_weights: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The weighted squared error w_t (model_output - target)², averaged, with a fused backward.

    For an `EDM` this equals its weighted denoising loss.

    Args:
        model_output: (batch, ...).
        target: from `training_pair`, with the same `t` and `prediction`.
        weights: w_t, for a `Schedule`. None, "min_snr", or a (T,) tensor indexed by timestep.
        gamma: the cap on the SNR for "min_snr", 5 by default.
        sample_weights: (batch,), a factor on each sample's loss.
        mask: nonzero where an element is included. Its dimensions align with the data's leading ones.
        reduction: "none" for each sample's mean over its included elements, and "mean" for the mean of those.
            "element_mean" is the mean over all included elements of the batch, as in LeRobot.

    Returns:
        A scalar, or (batch,) with `reduction="none"`. It is float32, or float64 for float64 data.
    """
    cap = _get_snr_cap(weights, gamma)
    if isinstance(schedule, EDM):
        reject_options(prediction=prediction, weights=weights)
        check_sigma(t, target)
        table, t = get_training_table(), 0.0  # the target's scaling makes EDM's weight 1, as a flow's is
    elif not isinstance(schedule, Flow):
        table = get_table(schedule, rows.build_error_rows, "epsilon" if prediction is None else prediction, cap)
    elif weights is None:
        table = get_training_table(prediction)
    else:
        raise ValueError("weights applies to a Schedule's timesteps: weight a Flow's times through sample_weights")
    scale = _get_mean_scale(model_output, target, reduction)
    if mask is not None:
        mask = _normalize_mask(mask, target, reduction)
    if weights is None or isinstance(weights, str):
        losses = engine.error(table, target, model_output, t, mask=mask, scale=scale)
    else:
        assert isinstance(schedule, Schedule)
        t = cast(Timestep, t)  # the engine rejects a float
        losses = _compute_weighted_error(
            table, model_output, target, t, _gather_weights(schedule, weights, t, target), mask, scale
        )
    return _reduce(losses, sample_weights, reduction)


def hybrid_loss(
    schedule: Schedule,
    model_output: Tensor,
    target: Tensor,
    x0: Tensor,
    x_t: Tensor,
    t: Timestep,
    prediction: str = "epsilon",
    variance: str = "learned_range",
    *,
    vlb_weight: float = 0.001,
    weights: Weights = None,
    gamma: float | None = None,
    sample_weights: Tensor | None = None,
    mask: Tensor | None = None,
    decoder: str = "discretized",
    bin_width: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Nichol and Dhariwal's loss: `mse_loss` + vlb_weight * steps * `vlb_term` in bits per element.

    The bound's term trains only the variance half of `model_output`. `weights` apply to the squared
    error alone, and `sample_weights` to the whole. The arguments that aren't listed, and the result, are `mse_loss`'s.

    Args:
        model_output: twice x_t's channels: the prediction, then the variance.
        x0: the clean data, (batch, ...).
        x_t: from `training_pair`, with `target`.
        variance: "learned_range" or "learned".
        decoder: as for `vlb_term`, as is `bin_width`.
    """
    if variance not in rows.LEARNED:
        check_choice("variance", variance, rows.LEARNED)
    table = get_table(schedule, rows.build_bound_rows, prediction, variance, False, _get_snr_cap(weights, gamma))
    scale, likelihood = _get_mean_scale(model_output, target, reduction), get_decoder_likelihood(decoder, bin_width)
    per_nat = check_finite("vlb_weight", vlb_weight, low=0) * schedule.steps / math.log(2)
    if mask is not None:
        mask = _normalize_mask(mask, target, reduction)
    nats, squared = engine.vlb_loss(
        table, model_output, x_t, x0, t, likelihood=likelihood, learned=True, target=target, mask=mask
    )
    if isinstance(weights, Tensor):
        weight = _gather_weights(schedule, weights, t, target)
        if weight.ndim > 1:
            squared = _compute_weighted_error(
                table, model_output[:, : target.shape[1]], target, t, weight, mask, scale=1.0
            )
        else:
            squared = squared * weight
    return _reduce(torch.add(squared, nats, alpha=per_nat), sample_weights, reduction) * scale


def _get_snr_cap(weights: Weights, gamma: float | None) -> float | None:
    """The cap on the SNR, or None if the weights aren't min-SNR's."""
    if isinstance(weights, str) and weights == "min_snr":
        return GAMMA if gamma is None else check_finite("gamma", gamma)
    if weights is not None and not isinstance(weights, Tensor):
        raise ValueError(f"weights must be None, 'min_snr' or a tensor, got {weights!r}")
    if gamma is not None:
        raise make_unused_argument_error("gamma", gamma, "weights='min_snr'")
    return None


def _get_mean_scale(model_output: Tensor, target: Tensor, reduction: str) -> float:
    """The factor that turns the kernel's sums into means."""
    if type(target) is not Tensor or model_output is None:  # the engine checks the rest, but takes None for zero
        check_floating_tensor("model_output", model_output)
        check_floating_tensor("target", target)
    if reduction == "none":
        return 1 / max(1, math.prod(target.shape[1:]))
    if reduction != "mean":
        check_choice("reduction", reduction, REDUCTIONS)
    return 1 / max(1, target.numel())


def _align_leading_dims(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with the data's rank, its dimensions aligned with the leading ones."""
    shape = tensor.shape
    if not 0 < len(shape) <= like.ndim or any(m not in (1, n) for m, n in zip(shape, like.shape, strict=False)):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which doesn't align with the leading dimensions of {tuple(like.shape)}"
        )
    return tensor.reshape(*shape, *[1] * (like.ndim - len(shape)))


def _normalize_mask(mask: Tensor, like: Tensor, reduction: str) -> Tensor:
    """The mask in the data's shape, scaled to a mean of one: over the batch for "element_mean", else per sample."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    factors = _align_leading_dims("mask", mask.bool(), like).to(get_compute_dtype(like.dtype))
    if dims := list(range(0 if reduction == "element_mean" else 1, like.ndim)):
        factors = factors / factors.mean(dims, keepdim=True).clamp(min=1e-30)
    return factors.expand(like.shape)


def _gather_weights(schedule: Schedule, weights: Tensor, t: Timestep, like: Tensor) -> Tensor:
    """weights[t]: one, one per sample, or one per frame with the data's rank."""
    total = schedule.training_steps
    if weights.shape != (total,):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but there are {total} timesteps: "
            "a weight per sample goes in sample_weights"
        )
    index = torch.as_tensor(t.tolist() if isinstance(t, np.ndarray) else t, device=like.device)
    # The engine reports an out-of-range timestep.
    gathered = weights.to(like.device, get_compute_dtype(like.dtype))[index.long().clamp(0, total - 1)]
    return _align_leading_dims("t", gathered, like) if gathered.ndim > 1 else gathered


def _compute_weighted_error(
    table: AnyTable, output: Tensor, target: Tensor, t: Timestep, weight: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    if weight.ndim <= 1:
        return engine.error(table, target, output, t, mask=mask, scale=scale) * weight
    # The kernel's mask is a factor per element, so it can carry a weight per frame.
    factor = weight.expand(target.shape) if mask is None else weight * mask
    fused = engine.error(table, target, output, t, mask=factor.detach(), scale=scale)
    if not needs_grad((weight,)):
        return fused
    # The kernel has no gradient for the mask. This term, whose value is zero, supplies it.
    difference = output.detach().to(factor.dtype) - target.detach()
    difference = difference if mask is None else difference.masked_fill(mask == 0, 0)
    return fused + scale * ((factor - factor.detach()) * difference.square()).flatten(1).sum(1)


def _reduce(losses: Tensor, sample_weights: Tensor | None, reduction: str) -> Tensor:
    """`losses` are already divided by the element count."""
    if sample_weights is None:
        return losses if reduction == "none" else losses.sum()
    if not isinstance(sample_weights, Tensor):
        raise TypeError(f"sample_weights must be a tensor, got {type(sample_weights).__name__}")
    if sample_weights.shape != losses.shape:
        raise ValueError(f"sample_weights has shape {tuple(sample_weights.shape)}, but the batch is {len(losses)}")
    sample_weights = sample_weights.to(losses)
    return losses * sample_weights if reduction == "none" else losses.dot(sample_weights)

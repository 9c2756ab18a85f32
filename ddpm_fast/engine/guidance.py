"""Classifier-free guidance: its arguments, and the gain that rescales it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ddpm_fast.backends.signatures import MOMENT, Scalar
from ddpm_fast.checks import check_finite, check_floating_tensor, make_unused_argument_error
from ddpm_fast.engine.dispatch import run_kernel


def check_guidance(uncond: object, scale: Scalar | None) -> Scalar:
    if uncond is None or scale is None:
        missing, given = ("uncond", "guidance_scale") if uncond is None else ("guidance_scale", "uncond")
        raise ValueError(f"{given} needs {missing} as well")
    if isinstance(scale, Tensor) or (type(scale) is float and -math.inf < scale < math.inf):
        return scale
    return check_finite("guidance_scale", scale)


def get_mean_half(uncond: Tensor | None, model_output: Tensor) -> Tensor | None:
    """`uncond` without its variance half, if it has one. The learned variance comes from the conditional output."""
    if isinstance(uncond, Tensor) and uncond.ndim > 1 and uncond.shape == getattr(model_output, "shape", None):
        return uncond[:, : uncond.shape[1] // 2]
    return uncond


def compute_rescaling_gain(
    model_output: Tensor, uncond: Tensor | None, guidance: Scalar, rescale: float, learned: bool
) -> Tensor:
    """Lin et al.'s gain per sample: the guided output's std moves `rescale` of the way back to the model's.

    The means take a separate pass, since E[x²] - E[x]² loses the variance of a nearly constant image.
    """
    if not 0 <= rescale <= 1:
        raise ValueError(f"guidance_rescale must lie in [0, 1], got {rescale}")
    if uncond is None:
        raise make_unused_argument_error("guidance_rescale", rescale, "uncond")
    inputs, both = (uncond, model_output), (True, True)
    inverse_count = 1 / max(1, math.prod(check_floating_tensor("uncond", uncond).shape[1:]))
    means = run_kernel(MOMENT, inputs, None, 0, (guidance, 0.0, 0.0, False, inverse_count), both, learned)
    conditional, guided = run_kernel(MOMENT, inputs, None, 0, (guidance, *means, True, inverse_count), both, learned)
    return torch.rsub((conditional / guided).sqrt(), 1 - rescale, alpha=-rescale)

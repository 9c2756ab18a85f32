"""The DDPM bound, and the density of a step."""

from __future__ import annotations

from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.checks import Timestep, check_finite, check_floating_tensor, check_has_density
from ddpm_fast.elbo.gaussian import get_decoder_likelihood
from ddpm_fast.engine import Clip, get_clip_options
from ddpm_fast.schedules.schedule import Schedule, get_table
from ddpm_fast.tables import rows


def vlb_term(
    schedule: Schedule,
    model_output: Tensor,
    x0: Tensor,
    x_t: Tensor,
    t: Timestep,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    decoder: str = "discretized",
    bin_width: float | None = None,
) -> Tensor:
    """The bound's term for timestep t, in nats per sample.

    That is KL(q(x_prev | x_t, x0) ‖ p(x_prev | x_t)), and at the chain's last step -log p(x0 | x_t),
    with a "discretized" decoder for images in [-1, 1] or a "continuous" one for latents.

    Args:
        model_output: x_t's shape, or twice its channels for a learned variance.
        x0: the clean data, (batch, ...).
        x_t: x0 noised to timestep t.
        t: as for `p_step`, as are `prediction`, `variance` and `clip`. `clip` can't be a `Threshold`.
        decoder: "discretized" or "continuous".
        bin_width: of the discretized decoder, 2/255 by default.

    Returns:
        (batch,), in float32, or float64 for float64 data.
    """
    table = get_table(schedule, rows.build_bound_rows, prediction, variance, get_clip_options(clip), None)
    likelihood = get_decoder_likelihood(decoder, bin_width)
    nats, _ = engine.vlb_loss(
        table, model_output, x_t, x0, t, clip=clip, likelihood=likelihood, learned=variance in rows.LEARNED
    )
    return nats


def prior_term(schedule: Schedule, x0: Tensor) -> Tensor:
    """KL(q(x_T | x0) ‖ N(0, I)) at the chain's first timestep, in nats: (batch,) for x0 of shape (batch, ...)."""
    if type(x0) is not Tensor:
        check_floating_tensor("x0", x0)
    return engine.error(get_table(schedule, rows.build_prior_rows), x0, None, t=0)


def step_log_prob(
    schedule: Schedule,
    model_output: Tensor,
    x_t: Tensor,
    x_prev: Tensor,
    t: Timestep,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    eta: float | None = None,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
) -> Tensor:
    """log p(x_prev | x_t) per sample, under `p_step`, or under `ddim_step` if `eta` is given.

    x_prev has x_t's shape, and the other arguments are those of the step. The same arguments give the same bits.

    Returns:
        (batch,), in nats. It is zero for a step that adds no noise, such as the one that ends on the data.
    """
    if eta is None:
        table = get_table(schedule, rows.p_step, prediction, variance, get_clip_options(clip))
    elif variance != "fixed_small":
        raise ValueError(f"eta sets a DDIM step's variance, so variance={variance!r} doesn't apply")
    else:
        table = get_table(schedule, rows.ddim_step, prediction, check_finite("eta", eta, low=0), get_clip_options(clip))
    check_has_density(eta=eta, noise_scale=noise_scale)
    return engine.log_prob(
        table,
        model_output,
        x_t,
        x_prev,
        t,
        clip=clip,
        learned=variance in rows.LEARNED,
        uncond=uncond,
        guidance_scale=guidance_scale,
        guidance_rescale=guidance_rescale,
        noise_scale=noise_scale,
    )

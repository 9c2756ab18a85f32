"""Forward noising and the reverse steps.

Throughout, `t` is an int or an integer tensor, on the CPU or with the data. Its dimensions align
with the data's leading ones, so it can hold a timestep per sample, or per frame.
An op that needs noise takes `noise`, or draws what `torch.randn(x.shape, generator=generator)`
would. `generator` may be a list with one generator per sample, and is left unchanged by a call that draws nothing.
`out` may be an input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict, overload

from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.noise import Generators
from ddpm_fast.checks import Timestep, check_finite, check_has_density, make_draw_request, make_unused_argument_error
from ddpm_fast.engine import Clip, get_clip_options
from ddpm_fast.schedules.edm import EDM, check_sigma, reject_options
from ddpm_fast.schedules.flow import Flow, get_training_table
from ddpm_fast.schedules.schedule import Schedule, get_table
from ddpm_fast.tables import rows

if TYPE_CHECKING:
    from typing_extensions import Unpack


def q_step(
    schedule: Schedule,
    x_prev: Tensor,
    t: Timestep,
    *,
    noise: Tensor | None = None,
    generator: Generators = None,
    out: Tensor | None = None,
) -> Tensor:
    """One forward step, x_t = √α_t x_prev + √β_t ε. A respaced schedule steps from its previous timestep.

    The arguments are `q_sample`'s, and the result has x_prev's shape.
    """
    table = get_table(schedule, rows.q_step)
    return engine.mix(table, x_prev, noise, t, draw=make_draw_request(noise, generator), out=out)


def q_sample(
    schedule: Schedule | Flow,
    x0: Tensor,
    t: Timestep | float,
    *,
    noise: Tensor | None = None,
    generator: Generators = None,
    out: Tensor | None = None,
) -> Tensor:
    """The forward process in closed form: x_t = √ᾱ_t x0 + √(1 - ᾱ_t) ε, or (1 - t) x0 + t ε for a `Flow`.

    Args:
        x0: the clean data, (batch, ...).
        t: a number, (batch,), or one per frame, such as (batch, frames). Integer, or in [0, 1] for a `Flow`.
        noise: ε, of x0's shape. By default it is drawn from `generator`.
        generator: a `torch.Generator`, or a list with one per sample.
        out: receives the result. It may be x0.

    Returns:
        x_t, of x0's shape.
    """
    table = get_training_table() if isinstance(schedule, Flow) else get_table(schedule, rows.q_sample)
    return engine.mix(table, x0, noise, t, draw=make_draw_request(noise, generator), out=out)


def training_pair(
    schedule: Schedule | Flow | EDM,
    x0: Tensor,
    t: Timestep | float,
    prediction: str | None = None,
    *,
    noise: Tensor | None = None,
    generator: Generators = None,
    noise_offset: float = 0.0,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The model's input and its training target, in one pass over the data.

    | schedule | Input | Target |
    |---|---|---|
    | `Schedule` | √ᾱ_t x0 + √(1 - ᾱ_t) ε | ε, v = √ᾱ_t ε - √(1 - ᾱ_t) x0, or x0 |
    | `Flow` | (1 - t) x0 + t ε | ε - x0 |
    | `EDM` | c_in x, for x = x0 + σ ε | (x0 - c_skip x) / c_out |

    Args:
        x0: the clean data, (batch, ...).
        t: one timestep, one per sample or one per frame. For an `EDM` it is σ: one, or one per sample.
        prediction: for a `Schedule`, "epsilon" (the default), "v_prediction" or "sample".
        noise: ε, of x0's shape. By default it is drawn from `generator`.
        noise_offset: adds this multiple of a second draw, with one value per sample and channel, to ε.
        out: receives the input. It may be x0.

    Returns:
        The input and the target, each of x0's shape.
    """
    if noise_offset and noise is not None:
        raise ValueError(
            f"noise_offset={noise_offset} applies to drawn noise: add the offset to the noise that you pass"
        )
    if isinstance(schedule, Flow):
        table = get_training_table(prediction)
    elif isinstance(schedule, EDM):
        reject_options(prediction=prediction, noise_offset=noise_offset or None)
        draw = make_draw_request(noise, generator)
        return engine.edm_pair(x0, noise, check_sigma(t, x0), schedule.sigma_data, draw=draw, out=out)
    else:
        table = get_table(schedule, rows.q_sample, "epsilon" if prediction is None else prediction)
    return engine.mix_pair(
        table, x0, noise, t, draw=make_draw_request(noise, generator), noise_offset=noise_offset, out=out
    )


class StepOptions(TypedDict, total=False):
    """The steps' keywords that don't change the type of the result."""

    uncond: Tensor | None
    guidance_scale: float | Tensor | None
    guidance_rescale: float
    noise: Tensor | None
    generator: Generators
    noise_scale: float
    out: Tensor | None


# fmt: off
@overload
def p_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, prediction: str = ..., variance: str = ...,
    clip: Clip = ..., *, return_x0: Literal[False] = ..., return_log_prob: Literal[False] = ...,
    **options: Unpack[StepOptions],
) -> Tensor: ...
@overload
def p_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, prediction: str = ..., variance: str = ...,
    clip: Clip = ..., *, return_x0: Literal[True], return_log_prob: Literal[False] = ...,
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def p_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, prediction: str = ..., variance: str = ...,
    clip: Clip = ..., *, return_x0: Literal[False] = ..., return_log_prob: Literal[True],
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def p_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, prediction: str = ..., variance: str = ...,
    clip: Clip = ..., *, return_x0: Literal[True], return_log_prob: Literal[True],
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def p_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, prediction: str = ..., variance: str = ...,
    clip: Clip = ..., *, return_x0: bool = ..., return_log_prob: bool = ...,
    **options: Unpack[StepOptions],
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
def p_step(
    schedule: Schedule,
    model_output: Tensor,
    x_t: Tensor,
    t: Timestep,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    noise: Tensor | None = None,
    generator: Generators = None,
    noise_scale: float = 1.0,
    return_x0: bool = False,
    return_log_prob: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """One DDPM step: x_prev = posterior mean(x0, x_t) + noise_scale σ z.

    Args:
        model_output: x_t's shape, or twice its channels for a learned variance.
        x_t: (batch, ...).
        t: one of `schedule.timesteps`, or an integer tensor with one per sample or per frame.
        prediction: "epsilon", "v_prediction" or "sample".
        variance: "fixed_small", "fixed_large", "learned" (a log-variance) or "learned_range".
        clip: None, a bound, (low, high) or a `Threshold`, applied to x0.
        uncond: the unconditional output. The step then uses uncond + guidance_scale (model_output - uncond).
        guidance_scale: a number, or a tensor of shape (batch,).
        guidance_rescale: how far to move that sum's standard deviation back to model_output's, from 0 to 1.
        noise: z, of x_t's shape. By default it is drawn from `generator`.
        generator: a `torch.Generator`, or a list with one per sample.
        return_x0: also return the clipped estimate of x0.
        return_log_prob: also return `step_log_prob` of x_prev, of shape (batch,).
        out: receives x_prev. It may be an input.

    Returns:
        x_prev, or a tuple of x_prev, then x0 and the log-probability if they are requested.

    A step that ends on the data adds no noise but still draws it, so the generator advances equally for every t.
    """
    table = get_table(schedule, rows.p_step, prediction, variance, clip is not None and get_clip_options(clip))
    if return_log_prob:
        check_has_density(noise_scale=noise_scale)
    results = (engine.step_with_log_prob if return_log_prob else engine.step)(
        table,
        model_output,
        x_t,
        t,
        clip=clip,
        noise=noise,
        draw=make_draw_request(noise, generator),
        noise_scale=noise_scale,
        return_x0=return_x0,
        learned=variance in rows.LEARNED,
        uncond=uncond,
        guidance_scale=guidance_scale,
        guidance_rescale=guidance_rescale,
        out=out,
    )
    return _drop_absent(results) if return_x0 or return_log_prob else results[0]


# fmt: off
@overload
def ddim_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, eta: float | None = ..., prediction: str = ...,
    clip: Clip = ..., *, return_x0: Literal[False] = ..., return_log_prob: Literal[False] = ...,
    **options: Unpack[StepOptions],
) -> Tensor: ...
@overload
def ddim_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, eta: float | None = ..., prediction: str = ...,
    clip: Clip = ..., *, return_x0: Literal[True], return_log_prob: Literal[False] = ...,
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def ddim_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, eta: float | None = ..., prediction: str = ...,
    clip: Clip = ..., *, return_x0: Literal[False] = ..., return_log_prob: Literal[True],
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def ddim_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, eta: float | None = ..., prediction: str = ...,
    clip: Clip = ..., *, return_x0: Literal[True], return_log_prob: Literal[True],
    **options: Unpack[StepOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def ddim_step(
    schedule: Schedule, model_output: Tensor, x_t: Tensor, t: Timestep, eta: float | None = ..., prediction: str = ...,
    clip: Clip = ..., *, return_x0: bool = ..., return_log_prob: bool = ...,
    **options: Unpack[StepOptions],
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
def ddim_step(
    schedule: Schedule,
    model_output: Tensor,
    x_t: Tensor,
    t: Timestep,
    eta: float | None = None,
    prediction: str = "epsilon",
    clip: Clip = None,
    *,
    uncond: Tensor | None = None,
    guidance_scale: float | Tensor | None = None,
    guidance_rescale: float = 0.0,
    noise: Tensor | None = None,
    generator: Generators = None,
    noise_scale: float = 1.0,
    return_x0: bool = False,
    return_log_prob: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """One DDIM step: x_prev = √ᾱ_s x0 + √(1 - ᾱ_s - σ²) ε + noise_scale σ z, with σ = eta times the posterior's.

    The arguments and results are `p_step`'s. ε is taken from the clipped x0, so eta = 1 is `p_step`.
    At eta = 0, the default, nothing is drawn.
    """
    if eta is None:
        eta = 0.0
    elif type(eta) is not float or not 0 <= eta <= 1:
        eta = check_finite("eta", eta, low=0)
    if not eta and (noise is not None or noise_scale != 1):
        name, value = ("noise_scale", noise_scale) if noise is None else ("noise", noise)
        raise make_unused_argument_error(name, value, "an eta above 0")
    table = get_table(schedule, rows.ddim_step, prediction, eta, clip is not None and get_clip_options(clip))
    if return_log_prob:
        check_has_density(eta=eta, noise_scale=noise_scale)
    results = (engine.step_with_log_prob if return_log_prob else engine.step)(
        table,
        model_output,
        x_t,
        t,
        clip=clip,
        noise=noise,
        draw=make_draw_request(noise, generator) if eta else None,
        noise_scale=noise_scale,
        return_x0=return_x0,
        uncond=uncond,
        guidance_scale=guidance_scale,
        guidance_rescale=guidance_rescale,
        out=out,
    )
    return _drop_absent(results) if return_x0 or return_log_prob else results[0]


def _drop_absent(results: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    return results if results[1] is not None else (results[0], results[2])  # type: ignore[return-value]

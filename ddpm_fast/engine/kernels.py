"""One typed function per kernel. Only these know the order of a kernel's inputs, scalars and outputs.

Throughout, `noise` is given, or `draw` requests it. `out` receives the first result. `dtype` is that of the results,
if not the one that the inputs promote to. With `learned`, the upper half of the model's channels is a variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.backends import noise as generators
from ddpm_fast.backends.signatures import (
    COMBINE,
    DENSITY,
    DTYPES,
    EDM_PAIR,
    ERROR,
    KL,
    LOG_PROB,
    MASKED_COMBINE,
    MASKED_STEP,
    MIX,
    REPARAMETERIZE,
    STEP,
    STEP_WITH_LOG_PROB,
    VLB_LOSS,
    Call,
    Draw,
    Output,
    Results,
    Scalar,
    get_compute_dtype,
)
from ddpm_fast.checks import OperandError, Timestep, check_finite
from ddpm_fast.engine.clipping import UNBOUNDED, Clip, Threshold, get_clip_bounds
from ddpm_fast.engine.dispatch import check_call, run_kernel
from ddpm_fast.engine.guidance import check_guidance, compute_rescaling_gain, get_mean_half
from ddpm_fast.engine.selection import compute_abs_quantile
from ddpm_fast.tables.combination import MAX_INPUTS, MAX_MASKED_INPUTS, MAX_OUTPUTS
from ddpm_fast.tables.table import AnyTable

Time = Timestep | float  # a float only for a continuous table

_UNROUNDED = DTYPES.index(torch.float32)  # a step's `stored_dtype`, which only `step_with_log_prob` reads


class Likelihood(NamedTuple):
    kind: int  # one of the codes in `tables.columns`
    half_bin: float = 0.0
    outer_edge: float = 0.0  # where the two unbounded bins begin


class KeptRegion(NamedTuple):
    """The part of x that inpainting keeps. Both tensors have x's shape."""

    image: Tensor
    noise: Tensor  # NaN where x is generated


def mix(
    table: AnyTable,
    x: Tensor,
    noise: Tensor | None,
    t: Time,
    *,
    draw: Draw | None = None,
    noise_offset: float = 0.0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """NOISED_X0_WEIGHT x + NOISED_NOISE_WEIGHT z, for z = noise + noise_offset (a draw per sample and channel)."""
    outputs = (dtype or True if out is None else out, False)
    if noise_offset:
        results = _mix_with_offset(Call(MIX, (x, noise), table, t, (noise_offset,), outputs, draw=draw))
    else:
        results = run_kernel(MIX, (x, noise), table, t, (0.0,), outputs, False, draw)
    x_t: Tensor = results[0]
    return x_t


def mix_pair(
    table: AnyTable,
    x: Tensor,
    noise: Tensor | None,
    t: Time,
    *,
    draw: Draw | None = None,
    noise_offset: float = 0.0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`mix`, and TARGET_X0_WEIGHT x + TARGET_NOISE_WEIGHT z."""
    outputs = (dtype or True if out is None else out, dtype or True)
    if noise_offset:
        return _mix_with_offset(Call(MIX, (x, noise), table, t, (noise_offset,), outputs, draw=draw))
    return run_kernel(MIX, (x, noise), table, t, (0.0,), outputs, False, draw)


def _mix_with_offset(call: Call) -> Results:
    """The offset is drawn after the noise, as in diffusers' trainers, so the noise is reserved first."""
    offset_scale, x = check_finite("noise_offset", call.scalars[0]), call.inputs[0]
    # Validate before the generator advances. A call without outputs validates natively.
    if isinstance(call.outputs[0], Tensor) or is_traced() or is_intercepted():
        check_call(call)
    else:
        run_kernel(MIX, (x, x), call.table, call.t, (0.0,), (False, False))
    if x.ndim < 2 or call.draw is None or isinstance(call.draw[0], bytes):
        raise OperandError(f"noise_offset needs drawn noise, and data with channels; got shape {tuple(x.shape)}")
    generator, dtype = call.draw[0], call.draw[1] or x.dtype
    generators.check_generator(generator, x)
    reservation = generators.reserve_noise(x, dtype, generator)
    noise = None if reservation else generators.draw_noise(x, dtype, generator)
    offset = generators.draw_noise(x.new_empty(x.shape[:2] + (1,) * (x.ndim - 2)), dtype, generator).expand_as(x)
    draw = (reservation, dtype) if reservation else None
    return run_kernel(MIX, (x, noise, offset), call.table, call.t, (offset_scale,), call.outputs, draw=draw)


def edm_pair(
    x0: Tensor, noise: Tensor | None, sigma: Scalar, sigma_data: float, *, draw: Draw | None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """EDM's input (x0 + σ ε) / r and target (σ x0 / sigma_data - sigma_data ε) / r, for r² = σ² + sigma_data²."""
    outputs = (True if out is None else out, True)
    return run_kernel(EDM_PAIR, (x0, noise), None, 0, (sigma, sigma_data), outputs, False, draw)


def step(
    table: AnyTable,
    model_output: Tensor,
    x_t: Tensor,
    t: Time,
    *,
    clip: Clip = None,
    noise: Tensor | None = None,
    draw: Draw | None = None,
    return_x0: bool = False,
    learned: bool = False,
    v_is_variance: bool = False,
    uncond: Tensor | None = None,
    guidance_scale: Scalar | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
    kept: KeptRegion | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """One reverse step: x_prev, and x0, which is None without `return_x0`.

    With `v_is_variance`, a learned v is a variance, not its log. With `kept`, the kernel is `masked_step`, which
    has no x0.
    """
    if type(guidance_scale) is float:
        guidance, is_fast_path = guidance_scale, uncond is not None and -inf < guidance_scale < inf and not learned
    else:
        guidance, is_fast_path = 1.0, uncond is None and guidance_scale is None
    is_fast_path = (
        is_fast_path
        and type(guidance_rescale) is type(noise_scale) is float
        and (guidance_rescale, noise_scale) == (0, 1)
    )
    scalars: tuple[Scalar, ...]
    # `_build_step_scalars` would dominate the time of a call on a small tensor.
    if is_fast_path and (clip is None or (type(clip) is float and clip > 0)):
        high, gain, threshold = clip or inf, 1.0, 1.0
        scalars = (-high, high, guidance, gain, threshold, noise_scale, v_is_variance, _UNROUNDED)
    else:
        uncond, scalars = _build_step_scalars(
            table, model_output, x_t, t, clip, learned, uncond, guidance_scale, guidance_rescale, noise_scale,
            v_is_variance,
        )  # fmt: skip
    outputs = (dtype or True if out is None else out, dtype or True if return_x0 else False)
    if kept is None:
        return run_kernel(STEP, (x_t, model_output, uncond, noise), table, t, scalars, outputs, learned, draw)
    inputs = (x_t, model_output, uncond, noise, *kept)
    results: Results = (*run_kernel(MASKED_STEP, inputs, table, t, scalars, outputs[:1], learned, draw), None)
    return results


def step_with_log_prob(
    table: AnyTable,
    model_output: Tensor,
    x_t: Tensor,
    t: Time,
    *,
    clip: Clip = None,
    noise: Tensor | None = None,
    draw: Draw | None = None,
    return_x0: bool = False,
    learned: bool = False,
    uncond: Tensor | None = None,
    guidance_scale: Scalar | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`step`, and `log_prob` of x_prev as it is stored. To the log-probability's gradient, x_prev is a constant."""
    uncond, scalars = _build_step_scalars(
        table, model_output, x_t, t, clip, learned, uncond, guidance_scale, guidance_rescale, noise_scale
    )
    inputs = (x_t, model_output, uncond, noise)
    outputs: tuple[Output, ...] = (dtype or True if out is None else out, dtype or True if return_x0 else False)
    # A tensor among the scalars, such as a threshold, only needs a gradient if one of these does.
    trained = any([getattr(x, "requires_grad", False) for x in (*inputs, guidance_scale)]) and torch.is_grad_enabled()  # noqa: C419
    if trained or (out is None and is_traced()):
        x_prev, x0 = run_kernel(STEP, inputs, table, t, scalars, outputs, learned, draw)
        (total,) = run_kernel(
            LOG_PROB, (x_t, model_output, uncond, x_prev.detach()), table, t, scalars, (True,), learned
        )
        return x_prev, x0, total
    stored = dtype or _promote_dtype(inputs) if out is None else getattr(out, "dtype", None)
    scalars = (*scalars[:-1], DTYPES.index(stored) if stored in DTYPES else _UNROUNDED)
    return run_kernel(STEP_WITH_LOG_PROB, inputs, table, t, scalars, (*outputs, True), learned, draw)


def log_prob(
    table: AnyTable,
    model_output: Tensor,
    x_t: Tensor,
    x_prev: Tensor,
    t: Time,
    *,
    clip: Clip = None,
    learned: bool = False,
    uncond: Tensor | None = None,
    guidance_scale: Scalar | None = None,
    guidance_rescale: float = 0.0,
    noise_scale: float = 1.0,
) -> Tensor:
    """log p(x_prev | x_t) per sample, under `step` with the same table. It is zero for a noiseless step."""
    uncond, scalars = _build_step_scalars(
        table, model_output, x_t, t, clip, learned, uncond, guidance_scale, guidance_rescale, noise_scale
    )
    total: Tensor = run_kernel(LOG_PROB, (x_t, model_output, uncond, x_prev), table, t, scalars, (True,), learned)[0]
    return total


def _build_step_scalars(
    table: AnyTable,
    model_output: Tensor,
    x_t: Tensor,
    t: Time,
    clip: Clip,
    learned: bool,
    uncond: Tensor | None,
    guidance_scale: Scalar | None,
    guidance_rescale: float,
    noise_scale: float,
    v_is_variance: bool = False,
) -> tuple[Tensor | None, tuple[Scalar, ...]]:
    """The kernels' `uncond` and scalars. Rescaling and thresholding need a prior pass over the data."""
    guidance: Scalar = 1.0
    if uncond is not None or guidance_scale is not None:
        guidance = check_guidance(uncond, guidance_scale)
        uncond = get_mean_half(uncond, model_output) if learned else uncond
    noise_scale, rescale = (
        check_finite("noise_scale", noise_scale, 0),
        check_finite("guidance_rescale", guidance_rescale),
    )
    gain = compute_rescaling_gain(model_output, uncond, guidance, rescale, learned) if rescale else 1.0
    threshold: Scalar = 1.0
    if type(clip) is Threshold:
        low, high = -1.0, 1.0
        if clip.max_value != 1:  # otherwise the threshold is 1, whatever the data
            inputs, unclipped = (
                (x_t, model_output, uncond),
                (*UNBOUNDED, guidance, gain, threshold, noise_scale, False, _UNROUNDED),
            )
            _, x0 = run_kernel(
                STEP, inputs, table, t, unclipped, (False, get_compute_dtype(_promote_dtype(inputs))), learned
            )
            threshold = compute_abs_quantile(x0, clip.ratio, low=1.0, high=clip.max_value)
    else:
        low, high = get_clip_bounds(clip)
    return uncond, (low, high, guidance, gain, threshold, noise_scale, bool(v_is_variance), _UNROUNDED)


def _promote_dtype(inputs: tuple[object, ...]) -> torch.dtype:
    """Runs before validation, so it tolerates inputs that aren't tensors."""
    dtypes = [getattr(x, "dtype", torch.float32) for x in inputs if x is not None] or [torch.float32]
    if dtypes.count(dtypes[0]) == len(dtypes):
        return dtypes[0]
    return torch.float64 if torch.float64 in dtypes else torch.float32


def combine(
    table: AnyTable,
    inputs: Sequence[Tensor],
    t: Time,
    *,
    outputs: Sequence[torch.dtype | Tensor],
    noise: Tensor | None = None,
    draw: Draw | None = None,
    kept: KeptRegion | None = None,
) -> tuple[Tensor, ...]:
    """The weighted sums of `tables.combination`, for inputs of one shape and any dtypes.

    Each entry of `outputs` is the dtype of a new tensor, laid out like the first input, or a tensor to write into,
    which may be an input. With `kept`, the kernel is `masked_combine`, which masks the first output.
    """
    count, max_inputs = len(outputs), MAX_INPUTS if kept is None else MAX_MASKED_INPUTS
    if len(inputs) > max_inputs or count > MAX_OUTPUTS:
        raise ValueError(
            f"combine takes at most {max_inputs} inputs and {MAX_OUTPUTS} outputs, "
            f"got {len(inputs)} inputs and {count} outputs"
        )
    all_inputs: tuple[Tensor | None, ...]
    if noise is None and kept is None:
        all_inputs = tuple(inputs)
    else:
        all_inputs = (*inputs, *(None,) * (max_inputs - len(inputs)), *(kept or ()), noise)
    kernel, all_outputs = COMBINE if kept is None else MASKED_COMBINE, (*outputs, *(False,) * (MAX_OUTPUTS - count))
    return run_kernel(kernel, all_inputs, table, t, (), all_outputs, False, draw)[:count]


def vlb_loss(
    table: AnyTable,
    model_output: Tensor,
    x_t: Tensor,
    x0: Tensor,
    t: Time,
    *,
    likelihood: Likelihood,
    clip: Clip = None,
    learned: bool = False,
    target: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Per sample: the bound's term in nats, and the squared error against `target`, which is None without one.

    With a target, the nats train the variance alone.
    """
    trains_mean = target is None
    scalars = (*likelihood, *get_clip_bounds(clip), trains_mean)
    return run_kernel(
        VLB_LOSS, (x_t, model_output, x0, target, mask), table, t, scalars, (True, not trains_mean), learned
    )


def error(
    table: AnyTable,
    target: Tensor,
    model_output: Tensor | None,
    t: Time,
    *,
    mask: Tensor | None = None,
    scale: Scalar = 1.0,
) -> Tensor:
    """Per sample, the sum of mask (scale ERROR_WEIGHT (target - model_output)² + ERROR_OFFSET)."""
    total: Tensor = run_kernel(ERROR, (target, model_output, mask), table, t, (scale,), (True,))[0]
    return total


def density(x: Tensor, mean: Tensor, log_var: Tensor, *, likelihood: Likelihood) -> Tensor:
    """Per sample, the log of a Gaussian's density at x, or of its mass on x's bin."""
    total: Tensor = run_kernel(DENSITY, (x, mean, log_var), None, 0, tuple(likelihood), (True,))[0]
    return total


def kl(mean_q: Tensor, log_var_q: Tensor, mean_p: Tensor, log_var_p: Tensor) -> Tensor:
    """KL(q ‖ p) per sample."""
    total: Tensor = run_kernel(KL, (mean_q, log_var_q, mean_p, log_var_p), None, 0, (), (True,))[0]
    return total


def reparameterize(
    mean: Tensor, log_var: Tensor, *, noise: Tensor | None, draw: Draw | None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """mean + exp(log_var / 2) noise, and its log-density per sample."""
    return run_kernel(REPARAMETERIZE, (mean, log_var, noise), None, 0, (), (dtype or True, True), False, draw)

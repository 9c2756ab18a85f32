"""`GaussianDiffusion` and `SpacedDiffusion` of guided-diffusion, improved-diffusion, DiT and MAR.

Many projects carry an edited copy of these classes under the same names, so a method is fused only
if its source, and that of all it calls, is one of the four originals'.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_intercepted, is_traced
from ddpm_fast.checks import needs_grad
from ddpm_fast.engine import Chain, get_clip_options
from ddpm_fast.integrations.adapters import conventions, tabulated
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback, LibraryAdapter, MethodSpec
from ddpm_fast.integrations.adapters.conventions import omit_parameters
from ddpm_fast.integrations.adapters.process import ForwardProcess, check_integer_timesteps
from ddpm_fast.integrations.adapters.table_builder import Arrays, TableBuilder
from ddpm_fast.integrations.adapters.tabulated import LOG_VARIANCE, POSTERIOR, RECIP, RECIPROCALS, X0_WEIGHT, X_WEIGHT
from ddpm_fast.integrations.patching.guard import compute_source_digest
from ddpm_fast.integrations.patching.state import get_state
from ddpm_fast.integrations.patching.wrapping import Function, unwrap_method
from ddpm_fast.tables import columns, rows

ModelKwargs = dict[str, Any] | None
Terms = dict[str, Tensor]

_LIKELIHOOD = engine.Likelihood(columns.BINNED_TANH, half_bin=1 / 255, outer_edge=0.999)
_CALLBACK_REASON = "{} runs in the middle of the step"
# By the names in the library's enums.
_PREDICTIONS = {"EPSILON": "epsilon", "START_X": "sample", "PREVIOUS_X": "previous"}
_VARIANCES = {name.upper(): name for name in rows.VARIANCES}

# Each method's source digests in OpenAI's two libraries, then in DiT and MAR, SpacedDiffusion's overrides included.
_ORIGINAL_DIGESTS = {
    "__call__": ("5f709873a0", "523f8ad857"),
    "_predict_eps_from_xstart": ("2c0811586c", "c88c147748"),
    "_predict_xstart_from_eps": ("cb4dc9021e", "bbd75e67af"),
    "_predict_xstart_from_xprev": ("da43f2035d", ""),
    "_scale_timesteps": ("1b2e154e10 255702d58a", "255702d58a"),
    "_vb_terms_bpd": ("ddcdfb8cd7", "ddcdfb8cd7"),
    "_wrap_model": ("760967e66a", "99bcf63d46"),
    "calc_bpd_loop": ("31f10b2e6d", "31f10b2e6d"),
    "ddim_sample": ("f292cd8182 7dfc215dc7", "7676938ee4"),
    "p_mean_variance": ("332125899c 3cd4fb972f", "cdad46b983 3cd4fb972f"),
    "p_sample": ("bc47b29d00 7b08ddd1bc", "bc47b29d00 78bb7e9d53"),
    "q_posterior_mean_variance": ("1cf894a9da", "a85217f3ea"),
    "q_sample": ("6a0d484749", "b34abdfeec"),
    "training_losses": ("fecb06441d cdbf245a95", "8b33bc33d0 cdbf245a95"),
}


class Diffusion(Protocol):
    betas: NDArray[np.float64]
    model_mean_type: Enum
    model_var_type: Enum
    loss_type: Enum
    num_timesteps: int
    rescale_timesteps: bool  # not in DiT
    original_num_steps: int  # these two in SpacedDiffusion only
    timestep_map: list[int]

    def _prior_bpd(self, x_start: Tensor) -> Tensor: ...


def _make_table_builder(build: Callable[..., Tensor], names: str) -> TableBuilder:
    """`build` receives each float64 array twice over, for the signed timesteps, and the mask "is_last" of t = 0."""

    def build_signed_rows(arrays: Arrays, *options: Any) -> Tensor:
        signed = {name: array.repeat(2) for name, array in arrays.items()}
        if LOG_VARIANCE in arrays and arrays[LOG_VARIANCE].shape[0] == 0:  # as in DiT's one-step chain
            signed[LOG_VARIANCE] = (1 - signed[RECIP] ** -2).log()
        return build({**signed, "is_last": conventions.get_signed_timesteps(arrays[names.split()[0]]) == 0}, *options)

    return TableBuilder(build_signed_rows, names)


def _compute_log_variance_ratio(arrays: Arrays, variance: str) -> tuple[Tensor, Tensor, Tensor | float]:
    """The model's log-variance minus the posterior's is offset + slope (v - origin). Returns those three."""
    posterior, is_last = arrays[LOG_VARIANCE], arrays["is_last"]
    zero, beta_ratio = torch.zeros_like(posterior), arrays["betas"].log() - posterior
    if variance == "learned":
        origin = posterior.float().double()  # so that v - origin is exact; the offset holds the remainder
        return origin - posterior, zero + 1, origin
    if variance == "learned_range":
        return zero, beta_ratio / 2, -1.0
    if variance == "fixed_large":  # t = 0 and t = -T take the posterior variance of t = 1
        next_ratio = arrays["posterior_variance"].roll(-1).log() - posterior
        return torch.where(is_last | is_last.roll(is_last.shape[0] // 2), next_ratio, beta_ratio), zero, 0.0
    return zero, zero, 0.0


def _build_ddpm_rows(arrays: Arrays, prediction: str, variance: str, clipped: rows.ClipOptions) -> Tensor:
    offset, slope, origin = _compute_log_variance_ratio(arrays, variance)
    std = ((arrays[LOG_VARIANCE] + (0.0 if variance in rows.LEARNED else offset)) / 2).exp()
    step = (
        {columns.MEAN_OUTPUT_WEIGHT: 1.0}
        if prediction == "previous"
        else tabulated.build_posterior_mean_columns(arrays)
    )
    noise = {columns.STD_FACTOR: std, columns.VARIANCE_OFFSET: offset / 2, columns.VARIANCE_SLOPE: slope / 2}
    noise = {column: torch.where(arrays["is_last"], 0.0, value) for column, value in noise.items()}
    return tabulated.build_step_rows(arrays, prediction, clipped, {**step, **noise, columns.VARIANCE_ORIGIN: origin})


def _build_ddim_rows(arrays: Arrays, prediction: str, eta: float, clipped: rows.ClipOptions) -> Tensor:
    exact, prev_exact = arrays["alphas_cumprod"], arrays["alphas_cumprod_prev"]
    signal, prev_signal = exact.float(), prev_exact.float()  # the library rounds these before it derives σ
    underflowed = signal < torch.finfo(torch.float32).tiny  # on a long schedule
    alpha = torch.where(underflowed, (exact / prev_exact).nan_to_num().float(), signal / prev_signal)
    x0_weight = torch.where(underflowed, prev_exact.sqrt(), prev_signal.sqrt())
    sigma = eta * ((1 - prev_signal) / (1 - signal)).sqrt() * (1 - alpha).sqrt()
    sigma = torch.where(arrays["is_last"] | (signal == 1), 0.0, sigma)
    mean = tabulated.build_ddim_mean_columns(arrays, x0_weight, tabulated.compute_direction_weight(prev_signal, sigma))
    return tabulated.build_step_rows(arrays, prediction, clipped, {**mean, columns.STD_FACTOR: sigma})


def _build_estimate_rows(arrays: Arrays, prediction: str, clipped: rows.ClipOptions) -> Tensor:
    """A step whose two outputs are the predicted ε and x0."""
    return tabulated.build_step_rows(arrays, prediction, clipped, tabulated.build_ddim_mean_columns(arrays, 0.0, 1.0))


def _build_bound_rows(arrays: Arrays, prediction: str, variance: str, clipped: rows.ClipOptions) -> Tensor:
    offset, slope, origin = _compute_log_variance_ratio(arrays, variance)
    is_last, log_std = arrays["is_last"], arrays[LOG_VARIANCE] / 2
    weight, values = (
        torch.where(is_last, 1.0, arrays[X0_WEIGHT]),
        tabulated.build_x0_columns(arrays, prediction, clipped),
    )
    if prediction == "previous":
        values[columns.MEAN_X_WEIGHT] = torch.where(is_last, 0.0, -arrays[X_WEIGHT])
        values[columns.MEAN_OUTPUT_WEIGHT] = 1.0
        values[columns.TRUE_X0_WEIGHT], values[columns.STD_FACTOR] = weight, (-log_std).exp()
    else:  # the x_t terms of the two means cancel, except in the decoder's row
        values[columns.MEAN_X_WEIGHT] = torch.where(is_last, arrays[X_WEIGHT], 0.0)
        values[columns.MEAN_X0_WEIGHT] = torch.where(is_last, arrays[X0_WEIGHT], 1.0)
        values[columns.TRUE_X0_WEIGHT], values[columns.STD_FACTOR] = 1.0, weight * (-log_std).exp()
    values[columns.TERM_KIND] = torch.where(is_last, float(columns.LIKELIHOOD_TERM), float(columns.KL_TERM))
    values.update({columns.VARIANCE_OFFSET: offset, columns.VARIANCE_SLOPE: slope, columns.VARIANCE_ORIGIN: origin})
    return conventions.stack_columns({**values, columns.LOG_SCALE: log_std, columns.ERROR_WEIGHT: 1.0})


_NOISING = _make_table_builder(tabulated.build_noising_rows, tabulated.NOISING)
_POSTERIOR_MEAN = _make_table_builder(
    lambda arrays: conventions.build_mix_rows(arrays[X0_WEIGHT], arrays[X_WEIGHT]), f"{X0_WEIGHT} {X_WEIGHT}"
)
_SQUARED_ERROR = _make_table_builder(
    lambda arrays: conventions.stack_columns({columns.ERROR_WEIGHT: torch.ones_like(arrays["betas"])}), "betas"
)
_DDPM = _make_table_builder(_build_ddpm_rows, f"{RECIPROCALS} {POSTERIOR} betas posterior_variance")
_DDIM = _make_table_builder(_build_ddim_rows, f"{RECIPROCALS} {POSTERIOR} alphas_cumprod alphas_cumprod_prev")
_ESTIMATES = _make_table_builder(_build_estimate_rows, f"{RECIPROCALS} {POSTERIOR}")
_BOUND = _make_table_builder(_build_bound_rows, f"{RECIPROCALS} {POSTERIOR} betas posterior_variance")


def _is_dit(diffusion: object) -> bool:
    """Whether it is DiT's copy, or MAR's, which is DiT's with a temperature."""
    return not hasattr(diffusion, "_predict_xstart_from_xprev")


def _get_model_types(diffusion: Diffusion) -> tuple[str, str, bool]:
    """The model's prediction, its variance, and whether that is learned."""
    prediction = _PREDICTIONS.get(getattr(diffusion.model_mean_type, "_name_", ""))
    variance = _VARIANCES.get(getattr(diffusion.model_var_type, "_name_", ""))
    if prediction is None or variance is None:
        raise FusionFallback(f"{diffusion.model_mean_type} with {diffusion.model_var_type} is unknown")
    # DiT has the enum members PREVIOUS_X and LEARNED, but treats them as these.
    if prediction == "previous" and _is_dit(diffusion):
        prediction = "epsilon"
    if variance == "learned" and _is_dit(diffusion):
        variance = "learned_range"
    return prediction, variance, variance in rows.LEARNED


def _get_model_timesteps(diffusion: Diffusion, t: Tensor) -> Tensor:
    total = diffusion.num_timesteps
    if hasattr(diffusion, "_wrap_model"):
        total, t = diffusion.original_num_steps, _get_timestep_map(diffusion, t)[t]
    return t.float() * (1000.0 / total) if not _is_dit(diffusion) and diffusion.rescale_timesteps else t


def _get_timestep_map(diffusion: Diffusion, t: Tensor) -> Tensor:
    """`timestep_map` as a tensor like `t`, cached until the list changes."""
    values, key = diffusion.timestep_map, (t.device, t.dtype)
    if is_traced() or is_intercepted() or type(values) is not list:
        return torch.tensor(values, device=t.device, dtype=t.dtype)
    maps: dict[Any, tuple[list[int], Tensor]] = get_state(diffusion).cache
    if (entry := maps.get(key)) is None or entry[0] != values:
        entry = maps[key] = list(values), torch.tensor(values, device=t.device, dtype=t.dtype)
    return entry[1]


def _predict(diffusion: Diffusion, model: Function, x: Tensor, t: Tensor, model_kwargs: ModelKwargs) -> Tensor:
    if t.shape != x.shape[:1]:
        raise ValueError(f"t has shape {tuple(t.shape)}, but x of shape {tuple(x.shape)} needs one timestep per sample")
    is_wrapped = type(model).__name__ == "_WrappedModel" and hasattr(diffusion, "_wrap_model")
    output: Tensor = model(x, t if is_wrapped else _get_model_timesteps(diffusion, t), **(model_kwargs or {}))
    return output[0] if isinstance(output, tuple) and _is_dit(diffusion) else output


def _run_step(
    diffusion: Diffusion,
    model: Function,
    x: Tensor,
    t: Tensor,
    clipped: bool,
    model_kwargs: ModelKwargs,
    *,
    eta: float | None = None,
    temperature: float = 1.0,
) -> Terms:
    """A DDPM step, or with `eta` a DDIM step. Both always draw."""
    prediction, variance, learned = _get_model_types(diffusion)
    builder, option = (_DDPM, variance) if eta is None else (_DDIM, eta)
    table = builder.get_table(diffusion, prediction, option, clipped)
    output, is_dit = _predict(diffusion, model, x, t, model_kwargs), _is_dit(diffusion)
    if eta is not None and learned:
        output, learned = output.chunk(2, 1)[0], False
    noise, draw = (None, None) if eta == 0 else conventions.draw_like(x)
    prev, x0 = engine.step(
        table,
        output,
        x.contiguous() if is_dit else x,  # DiT's first factors are contiguous coefficients of the data's shape
        t,
        clip=1.0 if clipped else None,
        noise=noise,
        draw=draw,
        return_x0=True,
        learned=learned,
        noise_scale=temperature,
        dtype=conventions.promote_dtype(x, output),
    )
    if eta == 0:
        conventions.discard_draw(x)
    if prediction != "epsilon":
        prev = prev if is_dit and eta is None else conventions.match_layout(prev, output)
        x0 = conventions.match_layout(x0.to(output.dtype) if prediction == "sample" else x0, output)
    return {"sample": prev, "pred_xstart": x0}


def p_sample(
    self: Diffusion,
    model: Function,
    x: Tensor,
    t: Tensor,
    clip_denoised: bool = True,
    denoised_fn: Function | None = None,
    cond_fn: Function | None = None,
    model_kwargs: ModelKwargs = None,
    temperature: float = 1.0,
) -> Terms:
    if denoised_fn is not None or cond_fn is not None:
        raise FusionFallback(_CALLBACK_REASON.format("cond_fn" if denoised_fn is None else "denoised_fn"))
    is_default = type(temperature) is float and temperature == 1
    if not is_default and (temperature := conventions.require_finite("temperature", temperature)) < 0:
        raise FusionFallback("temperature is negative")
    return _run_step(self, model, x, t, bool(clip_denoised), model_kwargs, temperature=temperature)


def ddim_sample(
    self: Diffusion,
    model: Function,
    x: Tensor,
    t: Tensor,
    clip_denoised: bool = True,
    denoised_fn: Function | None = None,
    cond_fn: Function | None = None,
    model_kwargs: ModelKwargs = None,
    eta: float = 0.0,
) -> Terms:
    if denoised_fn is not None or cond_fn is not None:
        raise FusionFallback(_CALLBACK_REASON.format("cond_fn" if denoised_fn is None else "denoised_fn"))
    return _run_step(self, model, x, t, bool(clip_denoised), model_kwargs, eta=conventions.require_finite("eta", eta))


def q_sample(self: Diffusion, x_start: Tensor, t: Tensor, noise: Tensor | None = None) -> Tensor:
    is_aligned = t.numel() in (1, x_start.shape[0]) or conventions.is_per_frame(t, x_start)
    if not is_aligned or (noise is not None and noise.shape != x_start.shape):
        raise FusionFallback("the shape of noise or t doesn't match that of x_start")
    x_t = tabulated.q_sample(_NOISING.get_table(self), x_start, t, noise, torch.float32)
    return x_t.contiguous() if _is_dit(self) else x_t


def _add_noise(diffusion: Diffusion, x0: Tensor, t: int | Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """x_t and its noise."""
    table = _NOISING.get_table(diffusion)
    noise, draw = conventions.draw_like(x0) if noise is None else (noise, None)
    if noise is None:
        x_t, drawn = engine.mix_pair(table, x0, None, t, draw=draw, dtype=conventions.promote_dtype(x0, x0))
        return x_t, drawn.to(x0.dtype)
    x_t = engine.mix(table, x0, noise, t, dtype=conventions.promote_dtype(x0, noise))
    return x_t.contiguous() if _is_dit(diffusion) else x_t, noise


def _compute_bits(
    diffusion: Diffusion,
    output: Tensor,
    x0: Tensor,
    x_t: Tensor,
    t: int | Tensor,
    clipped: bool,
    target: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The bound's term in bits per element, and the summed squared error against `target`."""
    prediction, variance, learned = _get_model_types(diffusion)
    table, clip = _BOUND.get_table(diffusion, prediction, variance, clipped), 1.0 if clipped else None
    nats, squared_error = engine.vlb_loss(
        table, output, x_t, x0, t, clip=clip, likelihood=_LIKELIHOOD, learned=learned, target=target
    )
    return nats / (math.prod(x0.shape[1:]) * math.log(2)), squared_error


def _compute_estimates(
    diffusion: Diffusion, output: Tensor, x_t: Tensor, t: int | Tensor, clipped: bool
) -> tuple[Tensor, Tensor]:
    """The predicted ε and x0."""
    prediction, _, learned = _get_model_types(diffusion)
    table, clip = _ESTIMATES.get_table(diffusion, prediction, clipped), 1.0 if clipped else None
    dtype = conventions.promote_dtype(x_t, output)
    eps, x0 = engine.step(table, output, x_t, t, clip=clip, return_x0=True, learned=learned, dtype=dtype)
    return eps, x0.to(output.dtype) if prediction == "sample" else x0


def _compute_squared_error(diffusion: Diffusion, target: Tensor, output: Tensor) -> Tensor:
    return engine.error(_SQUARED_ERROR.get_table(diffusion), target, output, t=0)


def vb_terms_bpd(
    self: Diffusion,
    model: Function,
    x_start: Tensor,
    x_t: Tensor,
    t: Tensor,
    clip_denoised: bool = True,
    model_kwargs: ModelKwargs = None,
) -> Terms:
    _get_model_types(self)  # falls back before the model runs
    output, clipped = _predict(self, model, x_t, t, model_kwargs), bool(clip_denoised)
    x0 = _compute_estimates(self, output, x_t, t, clipped)[1]
    return {"output": _compute_bits(self, output, x_start, x_t, t, clipped)[0], "pred_xstart": x0}


def training_losses(
    self: Diffusion,
    model: Function,
    x_start: Tensor,
    t: Tensor,
    model_kwargs: ModelKwargs = None,
    noise: Tensor | None = None,
) -> Terms:
    (prediction, _, learned), loss = _get_model_types(self), getattr(self.loss_type, "_name_", None)
    if loss not in ("MSE", "RESCALED_MSE", "KL", "RESCALED_KL") or t.shape != x_start.shape[:1]:
        raise FusionFallback(f"{self.loss_type} is unknown, or t isn't one timestep per sample")
    x_t, noise = _add_noise(self, x_start, t, noise)
    output = _predict(self, model, x_t, t, model_kwargs)
    if loss in ("KL", "RESCALED_KL"):
        bits = _compute_bits(self, output, x_start, x_t, t, clipped=False)[0]
        return {"loss": bits if loss == "KL" else bits * self.num_timesteps}

    target = x_start if prediction == "sample" else noise
    if self.model_mean_type._name_ == "PREVIOUS_X":
        target = conventions.mix(_POSTERIOR_MEAN.get_table(self), x_start, x_t, t)
    terms = {}
    if learned:
        bits, squared_error = _compute_bits(self, output, x_start, x_t, t, clipped=False, target=target)
        terms["vb"] = bits if loss == "MSE" else bits * (self.num_timesteps / 1000)
    else:
        squared_error = _compute_squared_error(self, target, output)
    terms["mse"] = (squared_error / math.prod(x_start.shape[1:])).to(torch.promote_types(target.dtype, output.dtype))
    return {**terms, "loss": terms["mse"] + terms["vb"] if learned else terms["mse"]}


def calc_bpd_loop(
    self: Diffusion, model: Function, x_start: Tensor, clip_denoised: bool = True, model_kwargs: ModelKwargs = None
) -> Terms:
    _get_model_types(self)  # falls back before the model runs
    if needs_grad((x_start,)):
        raise FusionFallback("x_start needs a gradient")
    clipped, steps = bool(clip_denoised), []
    with torch.no_grad():
        for t in range(self.num_timesteps - 1, -1, -1):
            x_t, noise = _add_noise(self, x_start, t, None)
            output = _predict(self, model, x_t, torch.full(x_t.shape[:1], t, device=x_t.device), model_kwargs)
            eps, x0 = _compute_estimates(self, output, x_t, t, clipped)
            bits = _compute_bits(self, output, x_start, x_t, t, clipped)[0]
            steps.append((bits, _compute_squared_error(self, x_start, x0), _compute_squared_error(self, noise, eps)))
    bits, x0_error, eps_error = (torch.stack(column, 1) for column in zip(*steps, strict=True))
    size, prior = math.prod(x_start.shape[1:]), self._prior_bpd(x_start)
    x0_mse, mse = (x0_error / size).to(torch.promote_types(x_start.dtype, x0.dtype)), eps_error / size
    return {"total_bpd": bits.sum(1) + prior, "prior_bpd": prior, "vb": bits, "xstart_mse": x0_mse, "mse": mse}


def _build_chain(diffusion: Diffusion, sampler: str, eta: float, clip: ChainClip) -> Chain:
    """By default it clips as OpenAI's scripts do. DiT's script samples latents, and doesn't clip."""
    if isinstance(clip, str):
        clip = None if _is_dit(diffusion) else 1.0
    prediction, variance, learned = _get_model_types(diffusion)
    builder, option = (_DDIM, eta) if sampler == "ddim" else (_DDPM, variance)
    table = builder.get_table(diffusion, prediction, option, get_clip_options(clip))
    times = range(diffusion.num_timesteps - 1, -1, -1)
    chain = conventions.build_chain(table, _NOISING.get_table(diffusion), times, [True] * len(times), clip)
    model_timesteps = _get_model_timesteps(diffusion, torch.tensor(times, device="cpu")).tolist()
    return replace(chain, learned=learned, model_timesteps=tuple(model_timesteps))


def _get_process(diffusion: Diffusion) -> ForwardProcess:
    """SpacedDiffusion keeps only the betas of its own steps. Each is split evenly over the timesteps that it spans."""
    betas = np.array(diffusion.betas, dtype=np.float64)
    timesteps = getattr(diffusion, "timestep_map", range(len(betas)))
    spans = np.diff(timesteps, prepend=-1)
    betas = np.repeat(np.where(spans == 1, betas, 1 - (1 - betas) ** (1 / spans)), spans)
    padding = getattr(diffusion, "original_num_steps", len(betas)) - len(betas)
    return ForwardProcess(np.pad(betas, (0, padding), "edge"), check_integer_timesteps(diffusion, reversed(timesteps)))


def _is_original(cls: type, base: type, name: str) -> bool:
    """SpacedDiffusion overrides some methods and calls the base's, so every definition is checked."""
    definitions = [unwrap_method(vars(item)[name]) for item in cls.__mro__ if name in vars(item)]
    if name == "_wrap_model" and definitions:
        wrapper = getattr(definitions[0], "__globals__", {}).get("_WrappedModel", object)
        definitions.append(vars(wrapper).get("__call__"))
    return all(_has_original_digest(function, _is_dit(base)) for function in definitions)


@cache
def _has_original_digest(function: object, is_dit: bool) -> bool:
    digests = _ORIGINAL_DIGESTS.get(getattr(function, "__name__", ""), ("", ""))[is_dit]
    return compute_source_digest(function) in digests.split()


_MODEL = ("p_mean_variance", "_wrap_model", "_scale_timesteps", "q_posterior_mean_variance")
_STEP = (*_MODEL, "_predict_xstart_from_eps", "_predict_xstart_from_xprev", "_predict_eps_from_xstart")
_LOSS = (*_STEP, "q_sample", "_vb_terms_bpd")
# Only MAR's has a temperature, and improved-diffusion's has no cond_fn.
_P_SAMPLE = (p_sample, omit_parameters(p_sample, "temperature"), omit_parameters(p_sample, "cond_fn", "temperature"))
_make_spec = partial(MethodSpec, draws=True, calls_model=True)
ADAPTER = LibraryAdapter(
    library="guided-diffusion, improved-diffusion, DiT and MAR",
    module=r"(.*\.)?gaussian_diffusion",
    class_name="GaussianDiffusion",
    methods=(
        MethodSpec("q_sample", (q_sample,), draws=True),
        _make_spec("p_sample", _P_SAMPLE, bypasses=_STEP),
        _make_spec("ddim_sample", (ddim_sample, omit_parameters(ddim_sample, "cond_fn")), bypasses=_STEP),
        _make_spec("training_losses", (training_losses,), bypasses=_LOSS),
        _make_spec("calc_bpd_loop", (calc_bpd_loop,), bypasses=_LOSS),
        MethodSpec("_vb_terms_bpd", (vb_terms_bpd,), bypasses=_STEP, calls_model=True),
    ),
    samplers={"ddpm": "p_sample", "ddim": "ddim_sample"},
    get_process=_get_process,
    build_chain=_build_chain,
    is_original=_is_original,
)

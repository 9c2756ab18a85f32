"""`GaussianDiffusion` and `GaussianDiffusion1D` of lucidrains' denoising-diffusion-pytorch."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.engine import Chain, get_clip_options
from ddpm_fast.integrations.adapters import conventions, tabulated
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback, LibraryAdapter, MethodSpec
from ddpm_fast.integrations.adapters.conventions import omit_parameters
from ddpm_fast.integrations.adapters.process import ForwardProcess, check_integer_timesteps, recover_betas
from ddpm_fast.integrations.adapters.table_builder import Arrays, TableBuilder
from ddpm_fast.integrations.adapters.tabulated import NOISING, POSTERIOR, RECIPROCALS
from ddpm_fast.tables import columns, rows
from ddpm_fast.tables.table import AnyTable

Model = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes x, t and the previous x0
ModelKwargs = dict[str, Any] | None

_IMAGE_MODULE = "denoising_diffusion_pytorch.denoising_diffusion_pytorch"
_SEQUENCE_MODULE = f"{_IMAGE_MODULE}_1d"
_PREDICTIONS = {"pred_noise": "epsilon", "pred_x0": "sample", "pred_v": "v_prediction"}  # by objective


class Diffusion(Protocol):
    model: Callable[..., Tensor]
    objective: str
    self_condition: bool
    num_timesteps: int
    sampling_timesteps: int
    is_ddim_sampling: bool
    ddim_sampling_eta: float
    betas: Tensor
    alphas_cumprod: Tensor
    _buffers: dict[str, Tensor]

    def model_predictions(self) -> object: ...
    def noise_assignment(self, x_start: Tensor, noise: Tensor) -> Tensor: ...
    def unnormalize(self, x: Tensor) -> Tensor: ...


def _build_ddpm_rows(arrays: Arrays, prediction: str, clipped: rows.ClipOptions) -> Tensor:
    std = (arrays[tabulated.LOG_VARIANCE] / 2).exp()
    std = std * (torch.arange(std.shape[0], device=std.device) > 0)
    step = {**tabulated.build_posterior_mean_columns(arrays), columns.STD_FACTOR: std}
    return tabulated.build_step_rows(arrays, prediction, clipped, step)


def _build_ddim_rows(
    arrays: Arrays, prediction: str, clipped: rows.ClipOptions, times: tuple[int, ...], eta: float, recompute: bool
) -> Tensor:
    signal, following = arrays["alphas_cumprod"], dict(zip(times, (*times[1:], -1), strict=True))
    previous = torch.tensor([following.get(t, -1) for t in range(signal.shape[0])], device=signal.device)
    prev_signal = torch.where(previous < 0, 1.0, signal[previous])
    sigma = eta * ((1 - signal / prev_signal) * (1 - prev_signal) / (1 - signal)).sqrt()
    sigma = torch.where((previous < 0) | (signal == 1), 0.0, sigma)
    weight = tabulated.compute_direction_weight(prev_signal, sigma)
    mean: rows.Columns = {columns.MEAN_X0_WEIGHT: prev_signal.sqrt(), columns.MEAN_OUTPUT_WEIGHT: weight}
    if recompute or prediction != "epsilon":
        mean = tabulated.build_ddim_mean_columns(arrays, prev_signal.sqrt(), weight)
    return tabulated.build_step_rows(arrays, prediction, clipped, {**mean, columns.STD_FACTOR: sigma})


_make_builder = partial(TableBuilder, signed=False)
_NOISING = _make_builder(tabulated.build_noising_rows, NOISING)
_VELOCITY = _make_builder(lambda arrays: tabulated.build_noising_rows(arrays, velocity=True), NOISING)
# By objective, so that a call checks only the arrays that it reads.
_X0_ARRAYS = {"pred_noise": RECIPROCALS, "pred_x0": "", "pred_v": NOISING}
_DDPM = {key: _make_builder(_build_ddpm_rows, f"{POSTERIOR} {names}") for key, names in _X0_ARRAYS.items()}
_DDIM = {
    key: _make_builder(_build_ddim_rows, f"alphas_cumprod {RECIPROCALS} {names}") for key, names in _X0_ARRAYS.items()
}


def _get_buffer_dtype(diffusion: Diffusion) -> torch.dtype:
    dtype: torch.dtype = getattr(diffusion._buffers.get("betas"), "dtype", torch.float32)
    if dtype is not torch.float32 and dtype is not torch.float64:
        raise FusionFallback(f"its buffers have been cast to {dtype}")
    return dtype


def _get_table(builders: dict[str, TableBuilder], diffusion: Diffusion, *options: Hashable) -> AnyTable:
    if (objective := diffusion.objective) not in builders:
        raise FusionFallback(f"objective {objective!r} is unknown")
    return builders[objective].get_table(diffusion, _PREDICTIONS[objective], *options)


def _get_timesteps(diffusion: Diffusion, is_ddim: bool) -> tuple[int, ...]:
    if not is_ddim:
        return tuple(range(diffusion.num_timesteps - 1, -1, -1))
    grid = torch.linspace(-1, diffusion.num_timesteps - 1, diffusion.sampling_timesteps + 1, device="cpu")
    return tuple(grid.int().tolist()[:0:-1])


def _get_ddim_table(diffusion: Diffusion, clipped: rows.ClipOptions, times: tuple[int, ...], eta: float) -> AnyTable:
    if len(set(times)) < len(times):
        raise FusionFallback("a timestep is repeated")
    # After clipping x0, the image class recomputes ε from it. The 1-D class keeps the predicted ε.
    recompute = any(cls.__module__ == _IMAGE_MODULE for cls in type(diffusion).__mro__)
    return _get_table(_DDIM, diffusion, clipped, times, conventions.require_finite("eta", eta), recompute)


def _run_step(
    diffusion: Diffusion,
    table: AnyTable,
    model: Model,
    x: Tensor,
    t: int,
    x0: Tensor | None,
    clipped: bool,
    draws: bool,
) -> tuple[Tensor, Tensor]:
    """`x0` is the previous step's estimate, for a self-conditioned model."""
    buffer_dtype, shape = _get_buffer_dtype(diffusion), x.shape
    output = model(x, torch.full((shape[0],), t, device=x.device, dtype=torch.long), x0)
    if output.shape != shape:
        output = output.expand_as(x)
    noise, draw = conventions.draw_like(x) if draws else (None, None)
    dtype, clip = conventions.promote_dtype(x, output, buffer_dtype), 1.0 if clipped else None
    prev, x0 = engine.step(table, output, x, t, clip=clip, noise=noise, draw=draw, return_x0=True, dtype=dtype)
    if diffusion.objective != "pred_x0":
        return prev, x0
    return conventions.match_layout(prev, output), conventions.match_layout(x0.to(output.dtype), output)


def _iter_ddim_states(
    diffusion: Diffusion, module: str, model: Model, shape: Sequence[int], *, clipped: bool
) -> Iterator[Tensor]:
    """The initial noise, then the result of each step."""
    _get_buffer_dtype(diffusion)
    eta, times = diffusion.ddim_sampling_eta, _get_timesteps(diffusion, is_ddim=True)
    table = _get_ddim_table(diffusion, clipped, times, eta)
    x, x0 = torch.randn(shape, device=diffusion.betas.device), None
    yield x
    for t in sys.modules[module].tqdm(times, desc="sampling loop time step"):
        self_cond, is_last = x0 if diffusion.self_condition else None, t == times[-1]
        prev, x0 = _run_step(diffusion, table, model, x, t, self_cond, clipped, draws=eta != 0 and not is_last)
        if eta == 0 and not is_last:
            conventions.discard_draw(x)
        x = x0 if is_last else prev
        yield x


def _get_self_cond_keyword(diffusion: Diffusion) -> str | None:
    """The keyword under which the 1-D class passes the previous x0 to its model. Before 2.2.1 it was positional."""
    constants = type(diffusion).model_predictions.__code__.co_consts
    return "x_self_cond" if "x_self_cond" in constants else "self_cond" if "self_cond" in constants else None


def _wrap_sequence_model(diffusion: Diffusion, model_kwargs: ModelKwargs) -> Model:
    keyword, options = _get_self_cond_keyword(diffusion), model_kwargs or {}
    if keyword is None:
        return diffusion.model
    return lambda x, t, x0: diffusion.model(x, t, **(options if x0 is None else {**options, keyword: x0}))


def p_sample(self: Diffusion, x: Tensor, t: int, x_self_cond: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled() or not torch.is_inference_mode_enabled():  # the library's loops have set both already
        with torch.inference_mode():
            return _run_step(self, _get_table(_DDPM, self, True), self.model, x, t, x_self_cond, True, draws=t > 0)
    return _run_step(self, _get_table(_DDPM, self, True), self.model, x, t, x_self_cond, True, draws=t > 0)


def p_sample_1d(
    self: Diffusion,
    x: Tensor,
    t: int,
    x_self_cond: Tensor | None = None,
    clip_denoised: bool = True,
    model_forward_kwargs: ModelKwargs = None,
) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return p_sample_1d(self, x, t, x_self_cond, clip_denoised, model_forward_kwargs)
    if (model_forward_kwargs or x_self_cond is not None) and _get_self_cond_keyword(self) == "self_cond":
        raise FusionFallback("this release passes the model's arguments to model_predictions")
    model, clipped = _wrap_sequence_model(self, model_forward_kwargs), bool(clip_denoised)
    return _run_step(self, _get_table(_DDPM, self, clipped), model, x, t, x_self_cond, clipped, draws=t > 0)


@torch.inference_mode()
def ddim_sample(self: Diffusion, shape: Sequence[int], return_all_timesteps: bool = False) -> Tensor:
    states = _iter_ddim_states(self, _IMAGE_MODULE, self.model, shape, clipped=True)
    return self.unnormalize(torch.stack(list(states), 1) if return_all_timesteps else deque(states, 1)[0])


@torch.no_grad()
def ddim_sample_1d(
    self: Diffusion,
    shape: Sequence[int],
    clip_denoised: bool = True,
    model_forward_kwargs: ModelKwargs = None,
    return_noise: bool = False,
) -> Tensor:
    if return_noise:
        raise FusionFallback("return_noise requests the last draw, which a fused step doesn't store")
    model = _wrap_sequence_model(self, model_forward_kwargs)
    states = _iter_ddim_states(self, _SEQUENCE_MODULE, model, shape, clipped=bool(clip_denoised))
    return self.unnormalize(deque(states, 1)[0])


def q_sample(self: Diffusion, x_start: Tensor, t: Tensor, noise: Tensor | None = None) -> Tensor:
    table, buffer_dtype = _NOISING.get_table(self), _get_buffer_dtype(self)
    if self.__dict__.get("immiscible"):
        noise = torch.randn_like(x_start) if noise is None else noise
        noise = noise[self.noise_assignment(x_start, noise)]
    return tabulated.q_sample(table, x_start, t, noise, buffer_dtype)


def predict_v(self: Diffusion, x_start: Tensor, t: Tensor, noise: Tensor) -> Tensor:
    dtype = conventions.promote_dtype(x_start, noise, _get_buffer_dtype(self))
    return conventions.mix(_VELOCITY.get_table(self), x_start, noise, t, dtype=dtype, velocity=True)


def _get_process(diffusion: Diffusion) -> ForwardProcess:
    timesteps = check_integer_timesteps(diffusion, _get_timesteps(diffusion, diffusion.is_ddim_sampling))
    return ForwardProcess(recover_betas(diffusion.alphas_cumprod, diffusion.betas), timesteps)


def _build_chain(diffusion: Diffusion, sampler: str, eta: float, clip: ChainClip) -> Chain:
    if diffusion.self_condition:
        raise FusionFallback("its model is self-conditioned: patch it, and call its own sample()")
    _get_buffer_dtype(diffusion)
    clip, times = 1.0 if isinstance(clip, str) else clip, _get_timesteps(diffusion, sampler == "ddim")
    if sampler == "ddim":
        configured_eta = diffusion.ddim_sampling_eta
        if eta and configured_eta and eta != configured_eta:
            raise ValueError(f"eta={eta} contradicts {type(diffusion).__name__}.ddim_sampling_eta={configured_eta}")
        table = _get_ddim_table(diffusion, get_clip_options(clip), times, eta or configured_eta)
    else:
        table = _get_table(_DDPM, diffusion, get_clip_options(clip))
    return conventions.build_chain(table, _NOISING.get_table(diffusion), times, [t != times[-1] for t in times], clip)


_ESTIMATES = ("model_predictions", "predict_start_from_noise", "predict_start_from_v", "predict_noise_from_start")
_make_spec = partial(MethodSpec, helpers=("extract",))
_make_step_spec = partial(_make_spec, draws=True, calls_model=True)
# The current release's signatures, then those of earlier ones.
_P_SAMPLE_1D = (p_sample_1d, omit_parameters(p_sample_1d, "model_forward_kwargs"))
_DDIM_SAMPLE_1D = (
    ddim_sample_1d,
    omit_parameters(ddim_sample_1d, "return_noise"),
    omit_parameters(ddim_sample_1d, "model_forward_kwargs", "return_noise"),
)
ADAPTERS = tuple(
    LibraryAdapter(
        library="denoising-diffusion-pytorch",
        module=module,
        class_name=class_name,
        methods=(
            _make_spec("q_sample", (q_sample,), draws=True),
            _make_spec("predict_v", (predict_v,)),
            _make_step_spec("p_sample", ddpm, bypasses=(*_ESTIMATES, "p_mean_variance", "q_posterior")),
            _make_step_spec("ddim_sample", ddim, bypasses=_ESTIMATES),
        ),
        samplers={"ddpm": "p_sample", "ddim": "ddim_sample"},
        get_process=_get_process,
        build_chain=_build_chain,
        min_version=(2, 0),
        get_default_sampler=lambda diffusion: "ddim" if diffusion.is_ddim_sampling else "ddpm",
    )
    for module, class_name, ddpm, ddim in (
        (_IMAGE_MODULE, "GaussianDiffusion", (p_sample,), (ddim_sample,)),
        (_SEQUENCE_MODULE, "GaussianDiffusion1D", _P_SAMPLE_1D, _DDIM_SAMPLE_1D),
    )
)

"""Sampling with any of diffusers' schedulers, on a copy and by position."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping
from functools import cache
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor

from ddpm_fast.backends.noise import Generators
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.engine import Draw, KeptRegion
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.tracing.trace import NotFinite
from ddpm_fast.sampling.denoiser import Prediction
from ddpm_fast.sampling.samplers import (
    Levels,
    MixedPrecision,
    Plan,
    Position,
    Sampler,
    State,
    get_mixed_precision_sampler,
    log,
)
from ddpm_fast.sampling.traced import build_multistep, trace_chain
from ddpm_fast.tables.rows import LEARNED
from ddpm_fast.tables.table import TableCache

Scheduler = Any  # diffusers' schedulers share no typed interface
Call = tuple[Tensor, dict[str, object]]

# With trailing spacing, a rounding error in np.arange appends this timestep for about one step count in twenty.
EXTRA_TIMESTEP = -1
# Above this sigma x is kept in float32: float16 overflows at 8 sigma, and bfloat16's rounding exceeds the next sigma.
MAX_HALF_PRECISION_SIGMA = 8000.0

# The attributes that `step` modifies, with their values before the first step.
_INITIAL_STATE: dict[str, object] = {
    **dict.fromkeys(("lower_order_nums", "counter", "cur_model_output"), 0),
    **dict.fromkeys(("_step_index", "last_sample", "last_noise", "cur_sample", "sample", "prev_derivative", "dt")),
    **dict.fromkeys(("noise_sampler", "mid_point_sigma", "_init_size")),
    **{name: [] for name in ("ets", "derivatives")},
}
_HISTORY_BUFFERS = ("model_outputs", "timestep_list")  # lists of a fixed length, which start as None

_SCHEDULERS_WITH_FINAL_TIMESTEP = ("DDPMWuerstchenScheduler", "SCMScheduler")  # their last timestep starts no step
_DISCRETE = tuple(
    f"{name}Scheduler" for name in ("Amused", "BlockRefinement", "DiscreteDDIM", "EntropyBound", "VQDiffusion")
)
_SUPPLIED_PARAMETERS = ("self", "model_output", "timestep", "sample", "old_pred_original_sample", "timestep_back")

_levels = TableCache()


def _is_diffusers_instance(scheduler: object, *names: str) -> bool:
    return any(cls.__name__ in names and cls.__module__.startswith("diffusers.") for cls in type(scheduler).__mro__)


def is_scheduler(obj: object) -> bool:
    return _is_diffusers_instance(obj, "SchedulerMixin")


@cache
def _get_step_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(cls.step).parameters if hasattr(cls, "step") else {}
    required = [name for name, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):  # a subclass that forwards its arguments
        parameters = {
            **next((_get_step_parameters(base) for base in cls.__bases__ if hasattr(base, "step")), {}),
            **parameters,
        }
    if not parameters or set(required) - set(_SUPPLIED_PARAMETERS):
        needs = (
            f"its step needs {', '.join(n for n in required if n not in _SUPPLIED_PARAMETERS)}"
            if parameters
            else "it has no step"
        )
        raise TypeError(f"can't sample with a {cls.__name__}: {needs}")
    return parameters


def count_steps(scheduler: Scheduler) -> int:
    """As `strength` counts them: a step of Heun's, or of PNDM's warm-up, calls the model more than once."""
    if _is_diffusers_instance(scheduler, *_DISCRETE):
        raise TypeError(f"can't sample with a {type(scheduler).__name__}: its samples are tokens, not real numbers")
    _get_step_parameters(scheduler.__class__)
    if not _has_timesteps(scheduler):
        raise ValueError(f"call set_timesteps on the {type(scheduler).__name__} first")
    if _is_diffusers_instance(scheduler, "PNDMScheduler"):
        return int((scheduler._timesteps != EXTRA_TIMESTEP).sum())
    order: int = getattr(scheduler, "order", 1)
    return math.ceil(_count_model_calls(scheduler) / order) - _has_extra_timestep(scheduler)


def _has_timesteps(scheduler: Scheduler) -> bool:
    """Whether `set_timesteps` has run, in the constructor or since."""
    timesteps = getattr(scheduler, "timesteps", None)
    if timesteps is None or not len(timesteps):
        return False
    if hasattr(scheduler, "num_inference_steps"):
        return scheduler.num_inference_steps is not None or getattr(scheduler, "custom_timesteps", False)
    sigmas = getattr(scheduler, "sigmas", None)  # a flow scheduler's lack the final sigma until then
    return sigmas is None or len(sigmas) != len(timesteps)


def _has_extra_timestep(scheduler: Scheduler) -> bool:
    if scheduler.config.get("timestep_spacing") != "trailing":
        return False
    return EXTRA_TIMESTEP in (float(scheduler.timesteps[0]), float(scheduler.timesteps[-1]))  # first in an inversion


def copy_without_clipping(scheduler: Scheduler) -> Scheduler:
    """A copy that neither clips nor thresholds x0."""
    scheduler_copy = _copy_scheduler(scheduler)
    if enabled := [name for name in ("clip_sample", "thresholding") if scheduler_copy.config.get(name)]:
        scheduler_copy.register_to_config(**dict.fromkeys(enabled, False))
    return scheduler_copy


def build_plan(
    scheduler: Scheduler, start: int, eta: float, like: Tensor, guidance_scale: float | None, noise_scale: float
) -> Plan:
    """The chain from step `start` on: traced ahead if it can be, and else through the library's own `step`."""
    if eta and "eta" not in _get_step_parameters(scheduler.__class__):
        raise ValueError(f"eta={eta} would have no effect: {type(scheduler).__name__} takes none")
    scheduler_copy, timesteps = _copy_at_step(scheduler, start)
    calls = _build_step_calls(scheduler_copy, timesteps, eta)
    sampler: Sampler
    try:
        if _has_learned_variance(scheduler_copy):
            raise FusionFallback("its variance is learned")
        sampler = build_multistep(trace_chain(scheduler_copy, calls, like), guidance_scale, noise_scale)
    except NotFinite as error:
        raise ValueError(str(error)) from None
    except FusionFallback as reason:
        if noise_scale != 1:
            raise ValueError(
                f"noise_scale={noise_scale} can't reach this {type(scheduler_copy).__name__}'s step: {reason}"
            ) from None
        log.info("sample runs the %s's own step: %s", type(scheduler_copy).__name__, reason)
        sampler = LibrarySampler(scheduler_copy, calls)
    is_untraced = isinstance(sampler, LibrarySampler)
    initial_sigma = max_sigma = float(getattr(scheduler_copy, "init_noise_sigma", 1.0))
    if is_untraced and isinstance(getattr(scheduler_copy, "sigmas", None), Tensor):  # its step computes x0 in x's dtype
        max_sigma = max(initial_sigma, float(scheduler_copy.sigmas.max()))
    x_dtype = get_compute_dtype(like.dtype) if max_sigma > MAX_HALF_PRECISION_SIGMA else like.dtype
    if x_dtype != like.dtype:
        sampler = cast(Sampler, (MixedPrecision if is_untraced else get_mixed_precision_sampler)(sampler, like.dtype))

    def initialize(noise: Tensor, image: Tensor | None) -> Tensor:
        noise = noise.to(x_dtype)
        if image is None:
            return noise * initial_sigma
        return _add_noise(scheduler_copy, image.to(x_dtype), noise, timesteps[:1].repeat(len(image))).to(x_dtype)

    def get_levels() -> Levels:
        if is_untraced:
            return _compute_levels(scheduler, start)
        # The sampler identifies the traced coefficients.
        key: tuple[object, ...] = sampler, type(scheduler), tuple(timesteps.tolist())
        return _levels.get(key) or _levels.put(key, _compute_levels(scheduler, start))

    # Where t = -1 remains, its sigma is that of t = 0.
    model_timesteps = timesteps.clamp(min=0) if _has_extra_timestep(scheduler_copy) else timesteps
    order = getattr(scheduler, "order", 1)
    return Plan(sampler, model_timesteps.tolist(), model_timesteps, initialize, get_levels, order, is_untraced)


def check_noising(scheduler: Scheduler) -> None:
    if not hasattr(scheduler, "add_noise") and not hasattr(scheduler, "scale_noise"):
        raise ValueError(f"a {type(scheduler).__name__} can't noise an image: pass its starting point as noise=")


def _add_noise(scheduler: Scheduler, image: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    has_add_noise = hasattr(scheduler, "add_noise")
    x: Tensor = scheduler.add_noise(image, noise, t) if has_add_noise else scheduler.scale_noise(image, t, noise)
    return x


def _compute_levels(scheduler: Scheduler, start: int) -> Levels:
    """(α, σ) at each model call from step `start` on, read from the scheduler's noising of two basis vectors."""
    scheduler, timesteps = _copy_at_step(scheduler, start)
    image, noise = torch.eye(2, dtype=torch.float64, device="cpu")[:, None]
    state: dict[str, object] = scheduler.__dict__
    order, levels = getattr(scheduler, "order", 1), []
    for index, t in enumerate(timesteps[:, None], start * order):
        # By index, since timesteps may repeat.
        state.update({name: value for name, value in (("_begin_index", index), ("_step_index", None)) if name in state})
        alpha, sigma = _add_noise(scheduler, image, noise, t)[0].tolist()
        # These call the model at the middle of a step, for which add_noise gives the sigma of its end.
        if index % order and "sigmas_interpol" in state:
            offset = _is_diffusers_instance(scheduler, "KDPM2AncestralDiscreteScheduler")
            sigma = float(scheduler.sigmas_interpol[index - offset])
        elif index % order and "mid_point_sigma" in state:
            sigma = math.sqrt(sigma * scheduler.sigmas[index - 1])
        levels.append((alpha, sigma))
    return tuple(levels)


def _copy_scheduler(scheduler: Scheduler) -> Scheduler:
    """A shallow copy with no history."""
    scheduler_copy = copy.copy(scheduler)
    state = vars(scheduler_copy)
    for name, value in state.items():
        if name in _HISTORY_BUFFERS:
            state[name] = [None] * len(value)
        elif name in _INITIAL_STATE or type(value) in (list, dict):
            state[name] = copy.copy(_INITIAL_STATE.get(name, value))
        elif isinstance(value, MethodType) and value.__self__ is scheduler:
            state[name] = MethodType(value.__func__, scheduler_copy)
        elif name in ("step", "scale_model_input") and not state.keys().isdisjoint(_INITIAL_STATE):
            raise ValueError(
                f"this {type(scheduler).__name__}'s {name} is replaced by a function, which may go on counting steps "
                "on the original: override it in a subclass, or bind it with types.MethodType"
            )
    return scheduler_copy


def _copy_at_step(scheduler: Scheduler, start: int) -> tuple[Scheduler, Tensor]:
    """A copy with no history, whose next step is `start`, and the timesteps that remain."""
    scheduler_copy = _copy_scheduler(scheduler)
    state = vars(scheduler_copy)
    if state.get("solver_p") is not None:  # UniPC's predictor is another scheduler
        scheduler_copy.solver_p = _copy_at_step(scheduler_copy.solver_p, start)[0]
    scheduler_copy.timesteps = torch.as_tensor(scheduler_copy.timesteps).cpu()
    if "sigmas" not in state and _has_extra_timestep(scheduler_copy):  # it would index the last alphas_cumprod
        scheduler_copy.timesteps = scheduler_copy.timesteps[scheduler_copy.timesteps != EXTRA_TIMESTEP]
    if start and _is_diffusers_instance(scheduler_copy, "PNDMScheduler"):
        # Restart with the linear warm-up, which visits the second timestep twice.
        scheduler_copy.register_to_config(skip_prk_steps=True)
        remaining = torch.tensor(scheduler_copy._timesteps[::-1][start:].tolist(), device="cpu").long()
        remaining = remaining[remaining != EXTRA_TIMESTEP]
        return scheduler_copy, torch.cat([remaining[:2], remaining[1:]])
    first = start * getattr(scheduler_copy, "order", 1)
    if hasattr(scheduler_copy, "set_begin_index"):
        scheduler_copy.set_begin_index(first)
    elif "_step_index" in state:
        scheduler_copy._step_index = first
    return scheduler_copy, scheduler_copy.timesteps[first : _count_model_calls(scheduler_copy)]


def _count_model_calls(scheduler: Scheduler) -> int:
    return len(scheduler.timesteps) - _is_diffusers_instance(scheduler, *_SCHEDULERS_WITH_FINAL_TIMESTEP)


def _has_learned_variance(scheduler: Scheduler) -> bool:
    return scheduler.config.get("variance_type") in LEARNED and hasattr(scheduler, "_get_variance")


def _build_step_calls(scheduler: Scheduler, timesteps: Tensor, eta: float) -> list[Call]:
    """For each position, the timestep, and `step`'s other arguments except the data and the generator."""
    parameters, times = _get_step_parameters(scheduler.__class__), timesteps.unbind()
    is_lms = _is_diffusers_instance(scheduler, "LMSDiscreteScheduler")
    takes_batched_t = _is_diffusers_instance(scheduler, "DDPMWuerstchenScheduler")
    calls = []
    for position, t in enumerate(times):
        keywords: dict[str, object] = {
            "eta": eta,
            "timestep_back": times[position - 1] if position else None,  # CogVideoX's DPM-Solver
            "prev_timestep": times[position + 1] if position + 1 < len(times) else None,  # UnCLIP
        }
        if is_lms:  # it has no derivatives from before the start
            keywords["order"] = min(position + 1, parameters["order"].default)
        keywords = {name: value for name, value in keywords.items() if name in parameters}
        calls.append((t[None] if takes_batched_t else t, keywords))
    return calls


def _draw_seed(generator: Generators) -> int | list[int] | None:
    """One seed per generator. None leaves it to the library."""
    if generator is None:
        return None
    generators = [generator] if isinstance(generator, torch.Generator) else generator
    seeds = [int(torch.randint(2**63 - 1, (), generator=item, device=item.device)) for item in generators]
    return seeds[0] if isinstance(generator, torch.Generator) else seeds


class LibrarySampler:
    """A `Sampler` that calls the scheduler's own methods. The scheduler holds the history, so it runs once."""

    history_length = 0

    def __init__(self, scheduler: Scheduler, calls: list[Call]) -> None:
        self._scheduler, self._calls = scheduler, calls
        self._parameters = _get_step_parameters(scheduler.__class__)
        self._x0: Tensor | None = None
        # DPMSolverSDE takes no generator: its Brownian tree takes a seed, by default from the global generator.
        self._needs_seed = vars(scheduler).get("noise_sampler_seed", 0) is None
        self.draws = [(None,) * ("generator" in self._parameters or self._needs_seed)] * len(calls)
        self._learned = _has_learned_variance(scheduler)
        # Piflow's step takes a grid of velocities.
        self.reads_whole_output = self._learned or _is_diffusers_instance(scheduler, "PiflowScheduler")

    def scale_model_input(self, x: Tensor, position: Position) -> Tensor:
        if not hasattr(self._scheduler, "scale_model_input"):
            return x
        scaled: Tensor = self._scheduler.scale_model_input(x, self._calls[position][0])
        return scaled.to(x.dtype, copy=scaled is not x)  # it may be a view of x

    def step(
        self,
        state: State,
        prediction: Prediction,
        position: Position,
        *,
        noise: Tensor | None = None,
        draw: Draw | None = None,
        kept: KeptRegion | None = None,
        out: State | None = None,
    ) -> State:
        x, t, keywords = state[0], self._calls[position][0], dict(self._calls[position][1])
        if draw is not None and self._needs_seed:
            assert not isinstance(draw[0], bytes)  # Stepper passes the generator, not a reservation
            self._scheduler.noise_sampler_seed, self._needs_seed = _draw_seed(draw[0]), False
        if draw is not None and "generator" in self._parameters:
            keywords["generator"] = list(draw[0]) if isinstance(draw[0], tuple) else draw[0]
        if "old_pred_original_sample" in self._parameters:
            keywords["old_pred_original_sample"] = self._x0
        output = prediction.apply_guidance(x.dtype, learned=self._learned and prediction.output.shape != x.shape)
        result = self._scheduler.step(output, timestep=t, sample=x, **keywords)
        if "old_pred_original_sample" in self._parameters:
            self._x0 = result[1]
        return (result[0].to(x.dtype),)

"""The benchmark cases: each op with its inputs and baselines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import ddpm_fast as df
from ddpm_fast.bench import baselines
from ddpm_fast.bench.baselines import GAMMA, GUIDANCE, NOISE_OFFSET, NOISE_SCALE, RESCALE, Baselines, T

Function = Callable[..., Any]

FUSED = "ddpm_fast"
COMPILED = "torch.compile"
LAYOUTS = ("contiguous", "channels_last", "strided")


@dataclass(frozen=True)
class Setup:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    layout: str = "contiguous"
    model_dtype: torch.dtype | None = None  # of the model's outputs, where it differs

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.shape)), str(self.dtype)[6:]]
        parts += [f"with {str(self.model_dtype)[6:]}"] * (self.model_dtype is not None)
        return " ".join(parts + [self.layout] * (self.layout != "contiguous"))

    def make_tensor(self, name: str) -> Tensor:
        """A random input of kind `name`. "m" is a model output, and "both" is one with a variance half."""
        batch, *rest = self.shape
        if name == "t":
            return torch.randint(1, 1000, (batch,), device=self.device)
        if name == "time":
            return torch.rand(batch, device=self.device)
        if name == "frame_t":
            return torch.randint(1, 1000, self.shape[:2], device=self.device)
        if name == "scales":
            return 1 + 7 * torch.rand(batch, device=self.device)
        shape = (batch, 2 * rest[0], *rest[1:]) if name == "both" else self.shape
        if self.layout == "strided":
            shape = (*shape[:-1], shape[-1] + 3)
        x = torch.randn(shape, device=self.device)
        if name in ("image", "near"):  # a fixed image, and a decoder mean close to it
            image = torch.randn(shape, device=self.device, generator=torch.Generator(self.device).manual_seed(0))
            x = (image * 60).round().clamp(-127, 128).sub(0.5) / 127.5 + 0.007 * x * (name == "near")
        elif name in ("log_var", "decoder_log_var"):
            x = x * 0.2 - 9.2 * (name != "log_var")
        x = x.to(self.model_dtype if self.model_dtype and name in ("m", "both") else self.dtype)
        if self.layout == "channels_last":
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x[..., : self.shape[-1]] if self.layout == "strided" else x


@dataclass(frozen=True)
class Case:
    inputs: str  # their kinds, for `Setup.make_tensor`
    fused: Function
    formula: Function  # compiled by torch.compile; also the eager baseline, unless there is `in_place`
    in_place: Function | None = None
    diffusers: Callable[[], Function] | None = None
    draws: bool = False
    outputs: int = 1  # the number of outputs of the data's size
    grad_input_indices: tuple[int, ...] = ()  # the inputs that a backward differentiates
    reads_result: bool = False  # a sum depends on the rounded output

    def make_inputs(self, setup: Setup) -> list[Tensor]:
        return [
            setup.make_tensor(name).requires_grad_(i in self.grad_input_indices)
            for i, name in enumerate(self.inputs.split())
        ]

    def count_bytes_moved(self, inputs: list[Tensor]) -> int:
        sizes = [x.numel() * x.element_size() for x in inputs]
        data = max(
            x.numel() * x.element_size() for x, n in zip(inputs, self.inputs.split(), strict=True) if n != "both"
        )
        forward = sum(sizes) + self.outputs * data
        return 2 * forward + sum(sizes[i] for i in self.grad_input_indices) if self.grad_input_indices else forward

    def get_implementation(self, name: str) -> Function:
        if name == "diffusers":
            assert self.diffusers is not None
            function = self.diffusers()
        elif name == COMPILED:
            torch.compiler.reset()  # avoids Dynamo's recompile limit
            function = torch.compile(self.formula, dynamic=False)
        else:
            function = self.fused if name == FUSED else self.in_place or self.formula
        return _wrap_with_backward(function, self.grad_input_indices) if self.grad_input_indices else function

    def list_baselines(self) -> list[str]:
        return ["diffusers"] * (self.diffusers is not None and find_spec("diffusers") is not None) + ["eager", COMPILED]


def _wrap_with_backward(function: Function, grad_input_indices: tuple[int, ...]) -> Function:
    grad_outputs: list[Tensor] = []

    def run(*inputs: Tensor) -> Any:
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        differentiable = [x for x in results if x.requires_grad]
        if not grad_outputs:
            grad_outputs.extend(torch.ones_like(x) for x in differentiable)
        gradients = torch.autograd.grad(differentiable, [inputs[i] for i in grad_input_indices], grad_outputs)
        return (*gradients, *(x for x in results if not x.requires_grad))

    return run


def _make_scheduler_baseline(call: Function, kind: str = "DDPMScheduler", **config: Any) -> Callable[[], Function]:
    def build() -> Function:
        import diffusers

        scheduler = getattr(diffusers, kind)(**config)
        if kind == "DDIMScheduler":
            scheduler.set_timesteps(1000)
        return lambda *inputs: call(scheduler, *inputs)

    return build


def _run_diffusers_step(scheduler: Any, m: Tensor, x: Tensor) -> Any:
    return scheduler.step(m, T, x).prev_sample


def _run_diffusers_training_pair(scheduler: Any, x: Tensor, t: Tensor, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    z = baselines.draw_offset_noise(x, offset)
    return scheduler.add_noise(x, z, t), scheduler.get_velocity(x, z, t)


def _run_diffusers_trainer(scheduler: Any, x0: Tensor, t: Tensor, m: Tensor) -> tuple[Tensor, Tensor]:
    """The torch calls of diffusers' train_text_to_image.py with --snr_gamma, around a model whose output is m."""
    from diffusers.training_utils import compute_snr

    z = torch.randn(x0.shape, dtype=x0.dtype, device=x0.device)
    x_t, snr = scheduler.add_noise(x0, z, t), compute_snr(scheduler, t)
    capped = torch.stack([snr, GAMMA * torch.ones_like(t)], 1).min(1).values
    errors = torch.nn.functional.mse_loss(m.float(), z.float(), reduction="none")
    return (errors.mean(list(range(1, m.ndim))) * (capped / snr)).mean(), x_t


def _build_option_cases(schedule: df.Schedule, eager: Baselines) -> dict[str, Case]:
    """An op with one option each, and a trainer's whole step around its model."""

    def run_trainer(x0: Tensor, t: Tensor, m: Tensor) -> tuple[Tensor, Tensor]:
        x_t, target = df.training_pair(schedule, x0, t)
        return df.mse_loss(schedule, m, target, t, weights="min_snr"), x_t

    return {
        "p_step_noise_scale": Case(
            "m x",
            lambda m, x: df.p_step(schedule, m, x, T, clip=1.0, noise_scale=NOISE_SCALE),
            partial(eager.p_step, noise_scale=NOISE_SCALE),
            partial(eager.p_step_in_place, noise_scale=NOISE_SCALE),
            draws=True,
        ),
        "p_step_scored": Case(
            "m x",
            lambda m, x: df.p_step(schedule, m, x, T, return_log_prob=True),
            eager.p_step_with_log_prob,
            draws=True,
            reads_result=True,
        ),
        "ddim_scales": Case(
            "m m x scales",
            lambda m, uncond, x, scales: df.ddim_step(schedule, m, x, T, uncond=uncond, guidance_scale=scales),
            eager.ddim_scales,
        ),
        "ddim_rescaled": Case(
            "m m x",
            lambda m, uncond, x: df.ddim_step(
                schedule, m, x, T, uncond=uncond, guidance_scale=GUIDANCE, guidance_rescale=RESCALE
            ),
            eager.ddim_rescaled,
            None,
            _make_scheduler_baseline(
                lambda scheduler, m, uncond, x: _run_diffusers_step(
                    scheduler, baselines.rescale_guidance(m, uncond), x
                ),
                "DDIMScheduler",
                clip_sample=False,
            ),
        ),
        "q_sample_frames": Case(
            "x frame_t",
            lambda x, t: df.q_sample(schedule, x, t),
            eager.q_sample_frames,
            eager.q_sample_frames_in_place,
            draws=True,
        ),
        "q_sample_frames_given": Case(
            "x frame_t z",
            lambda x, t, z: df.q_sample(schedule, x, t, noise=z),
            eager.q_sample_frames,
            eager.q_sample_frames_in_place,
        ),
        "training_pair_offset": Case(
            "x t",
            lambda x, t: df.training_pair(schedule, x, t, "v_prediction", noise_offset=NOISE_OFFSET),
            partial(eager.training_pair, offset=NOISE_OFFSET),
            partial(eager.training_pair_in_place, offset=NOISE_OFFSET),
            _make_scheduler_baseline(partial(_run_diffusers_training_pair, offset=NOISE_OFFSET)),
            draws=True,
            outputs=2,
        ),
        "mse_loss_weighted": Case(
            "m x t scales",
            lambda m, x, t, scales: df.mse_loss(schedule, m, x, t, weights="min_snr", sample_weights=scales),
            eager.mse_loss,
            outputs=0,
        ),
        "trainer": Case(
            "x t m",
            run_trainer,
            eager.run_trainer,
            None,
            _make_scheduler_baseline(_run_diffusers_trainer),
            draws=True,
            grad_input_indices=(2,),
        ),
    }


def _build_flow_cases() -> dict[str, Case]:
    flow = df.Flow(3.0).respace(28)
    t, next_t = flow.sigmas[14:16]
    return {
        "flow_pair": Case(
            "x time",
            lambda x, t: df.training_pair(flow, x, t),
            baselines.flow_pair,
            baselines.flow_pair_in_place,
            draws=True,
            outputs=2,
        ),
        "flow_loss": Case("m x time", lambda m, x, t: df.mse_loss(flow, m, x, t), baselines.flow_loss, outputs=0),
        "euler_guided": Case(
            "m m x",
            lambda v, uncond, x: df.euler_step(flow, v, x, t, uncond=uncond, guidance_scale=GUIDANCE),
            partial(baselines.euler_guided, dt=next_t - t),
            partial(baselines.euler_guided_in_place, dt=next_t - t),
        ),
    }


def build_cases(setup: Setup) -> dict[str, Case]:
    schedule, eager = df.Schedule.linear(), Baselines(setup.device, setup.dtype, len(setup.shape))
    threshold = df.Threshold(0.995, 4.0)
    cases = {
        "p_step": Case(
            "m x",
            lambda m, x: df.p_step(schedule, m, x, T, clip=1.0),
            eager.p_step,
            eager.p_step_in_place,
            _make_scheduler_baseline(_run_diffusers_step),
            draws=True,
        ),
        "p_step_given": Case(
            "m x t z",
            lambda m, x, t, z: df.p_step(schedule, m, x, t, clip=1.0, noise=z),
            eager.p_step_given,
            eager.p_step_given_in_place,
        ),
        "p_step_learned": Case(
            "both x",
            lambda output_with_variance, x: df.p_step(
                schedule, output_with_variance, x, T, variance="learned_range", clip=1.0
            ),
            eager.p_step_learned,
            None,
            _make_scheduler_baseline(_run_diffusers_step, variance_type="learned_range"),
            draws=True,
        ),
        "p_step_threshold": Case(
            "m x",
            lambda m, x: df.p_step(schedule, m, x, T, clip=threshold),
            eager.p_step_threshold,
            None,
            _make_scheduler_baseline(_run_diffusers_step, thresholding=True, sample_max_value=4.0),
            draws=True,
        ),
        "ddim_guided": Case(
            "m m x",
            lambda m, uncond, x: df.ddim_step(schedule, m, x, T, uncond=uncond, guidance_scale=GUIDANCE),
            eager.ddim_guided,
            eager.ddim_guided_in_place,
            _make_scheduler_baseline(
                lambda scheduler, m, uncond, x: _run_diffusers_step(scheduler, uncond + GUIDANCE * (m - uncond), x),
                "DDIMScheduler",
                clip_sample=False,
            ),
        ),
        "q_step": Case("x", lambda x: df.q_step(schedule, x, T), eager.q_step, eager.q_step_in_place, draws=True),
        "q_sample": Case(
            "x t",
            lambda x, t: df.q_sample(schedule, x, t),
            eager.q_sample,
            eager.q_sample_in_place,
            _make_scheduler_baseline(
                lambda scheduler, x, t: scheduler.add_noise(x, torch.randn(x.shape, dtype=x.dtype, device=x.device), t)
            ),
            draws=True,
        ),
        "q_sample_given": Case(
            "x t z",
            lambda x, t, z: df.q_sample(schedule, x, t, noise=z),
            eager.q_sample,
            eager.q_sample_in_place,
            _make_scheduler_baseline(lambda scheduler, x, t, z: scheduler.add_noise(x, z, t)),
        ),
        "training_pair": Case(
            "x t",
            lambda x, t: df.training_pair(schedule, x, t, "v_prediction"),
            eager.training_pair,
            eager.training_pair_in_place,
            _make_scheduler_baseline(_run_diffusers_training_pair),
            draws=True,
            outputs=2,
        ),
        "vlb_term": Case(
            "both image x t",
            lambda output_with_variance, x0, x, t: df.vlb_term(
                schedule, output_with_variance, x0, x, t, variance="learned_range"
            ),
            eager.vlb_term,
            outputs=0,
        ),
        "prior_term": Case("image", lambda x0: df.prior_term(schedule, x0), eager.prior_term, outputs=0),
        "mse_loss": Case(
            "m x t", lambda m, x, t: df.mse_loss(schedule, m, x, t, weights="min_snr"), eager.mse_loss, outputs=0
        ),
        "hybrid_loss": Case(
            "both z image x t", lambda *inputs: df.hybrid_loss(schedule, *inputs), eager.hybrid_loss, outputs=0
        ),
        "step_log_prob": Case(
            "m x x", lambda m, x, y: df.step_log_prob(schedule, m, x, y, T), eager.step_log_prob, outputs=0
        ),
        "gaussian_sample": Case("x log_var", df.gaussian_sample, baselines.gaussian_sample, draws=True),
        "gaussian_log_prob": Case("x x log_var", df.gaussian_log_prob, baselines.gaussian_log_prob, outputs=0),
        "gaussian_kl": Case("x log_var x log_var", df.gaussian_kl, baselines.gaussian_kl, outputs=0),
        "discretized_log_prob": Case(
            "image near decoder_log_var", df.discretized_log_prob, baselines.discretized_log_prob, outputs=0
        ),
    }
    backward_cases = {
        "p_step_given": (0, 1),
        "q_sample_given": (0,),
        "vlb_term": (0,),
        "mse_loss": (0,),
        "hybrid_loss": (0,),
        "step_log_prob": (0,),
        "gaussian_sample": (0, 1),
        "gaussian_log_prob": (1, 2),
        "gaussian_kl": (0, 1, 2, 3),
        "discretized_log_prob": (1, 2),
    }
    for name, grad_input_indices in backward_cases.items():
        case = cases[name]
        cases[f"{name}+backward"] = Case(
            case.inputs, case.fused, case.formula, None, None, case.draws, case.outputs, grad_input_indices
        )
    return cases | _build_option_cases(schedule, eager) | _build_flow_cases()

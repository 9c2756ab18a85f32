"""Running a plan's steps eagerly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_traced
from ddpm_fast.backends.noise import Generators
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.engine import KeptRegion
from ddpm_fast.sampling.denoiser import Calls, Denoiser
from ddpm_fast.sampling.samplers import Plan, State
from ddpm_fast.tables.combination import MAX_OUTPUTS


class Stepper(Protocol):
    """Holds x and the history between steps. Implemented by `EagerStepper` and `replay.GraphStepper`."""

    def step(self, position: int) -> None:
        """Call the model and update the state. Positions are consecutive, except after `rewind`."""

    def pause(self) -> Tensor:
        """x, which later steps don't modify."""

    def resume(self, x: Tensor) -> None:
        """Continue from `x`, after a callback that may have modified the tensors in `cond`."""

    def rewind(self, position: int, x: Tensor) -> None:
        """Continue from `x` at `position`, whose step must read no history."""


class EagerStepper:
    """Updates the state in place, unless the caller, a callback or a library's scheduler may still refer to x."""

    def __init__(
        self,
        denoiser: Denoiser,
        build_calls: Callable[[], Calls],
        plan: Plan,
        x: Tensor,
        generator: Generators = None,
        kept: KeptRegion | None = None,
    ) -> None:
        self.calls, self._build_calls = build_calls(), build_calls
        self.denoiser, self.plan, self.generator, self.kept = denoiser, plan, generator, kept
        history_dtype = get_compute_dtype(x.dtype)
        self.state: State = (x, *(torch.zeros_like(x, dtype=history_dtype) for _ in range(plan.sampler.history_length)))
        self.model_timesteps = plan.model_timesteps.to(x.device, copy=True)
        self._timesteps_per_sample = self.model_timesteps[:, None].expand(-1, len(x)).unbind()
        # A state of more than MAX_OUTPUTS tensors takes two launches, which both read the old one.
        self._supports_in_place = not (plan.is_untraced or is_traced()) and len(self.state) <= MAX_OUTPUTS
        self._owns_x = False

    def step(self, position: int) -> None:
        sampler, x, draw = self.plan.sampler, self.state[0], None
        model_input, t = sampler.scale_model_input(x, position), self._timesteps_per_sample[position]
        prediction = self.denoiser.predict(model_input, t, self.calls, owns_x=model_input is not x)
        for dtype in sampler.draws[position]:
            if draw is not None:
                engine.discard_noise(x, draw)
            draw = self.generator, dtype or x.dtype
        out = self.state if self._owns_x else None
        self.state = sampler.step(self.state, prediction, position, draw=draw, kept=self.kept, out=out)
        self._owns_x = self._supports_in_place

    def pause(self) -> Tensor:
        self._owns_x = False
        return self.state[0]

    def resume(self, x: Tensor) -> None:
        self.state, self.calls = (x, *self.state[1:]), self._build_calls()

    def rewind(self, position: int, x: Tensor) -> None:
        self.state = (x, *self.state[1:])

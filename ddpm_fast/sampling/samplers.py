"""The `Sampler` interface, whose steps are indexed by position 0, 1, ..., and the single-step samplers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ddpm_fast.engine import Chain, Draw, KeptRegion
from ddpm_fast.sampling.denoiser import Prediction
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import CPU, Table

Position = int | Tensor  # the index of a model call; a CUDA graph increments it on the device
State = Sequence[Tensor]  # x, then the history
Levels = tuple[tuple[float, float], ...]  # (α, σ) at each position, where x = α x0 + σ ε

MAX_CACHED_SAMPLERS = 64  # of each kind. The graph cache is keyed by a sampler's identity.

log = logging.getLogger("ddpm_fast")


class Sampler(Hashable, Protocol):
    @property
    def draws(self) -> Sequence[Sequence[torch.dtype | None]]:
        """For each position, the dtype of each noise tensor that it draws, with None for x's. Only the last is used."""

    @property
    def reads_whole_output(self) -> bool:
        """Whether a step reads more of the model's output than x's shape, such as a variance."""

    @property
    def history_length(self) -> int:
        """The number of tensors in the state, besides x."""

    def scale_model_input(self, x: Tensor, position: Position) -> Tensor: ...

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
        """The next state. Only a sampler from `inpainting.build_masked_sampler` takes `kept`."""


class Plan(NamedTuple):
    """The steps of one call of `sample` or `invert`."""

    sampler: Sampler
    timesteps: Sequence[float]  # the callback's t at each position
    model_timesteps: Tensor  # the model's t at each position
    initialize: Callable[[Tensor, Tensor | None], Tensor]  # the first x, from unit noise and an optional image
    get_levels: Callable[[], Levels]
    calls_per_step: int = 1  # the last step may make fewer
    is_untraced: bool = False  # the library's own step runs, which a graph can't capture


def gather_rows(table: Table, timesteps: Sequence[int]) -> Tensor:
    """A copy of the float64 rows of `timesteps`."""
    return table.get_rows(CPU, torch.float64)[[t - table.first for t in timesteps]]


@lru_cache(MAX_CACHED_SAMPLERS)
def gather_levels(chain: Chain, timesteps: tuple[int, ...]) -> Levels:
    rows = gather_rows(chain.forward, timesteps).tolist()
    return tuple((row[columns.NOISED_X0_WEIGHT], row[columns.NOISED_NOISE_WEIGHT]) for row in rows)


@dataclass(frozen=True, eq=False)
class SingleStep:
    """DDPM, DDIM, Euler and Euler ancestral: one `engine.step` per step, with no history."""

    chain: Chain
    table: Table
    draws: Sequence[Sequence[None]]
    reads_whole_output: bool
    noise_scale: float
    history_length = 0

    def scale_model_input(self, x: Tensor, position: Position) -> Tensor:
        return x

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
        x = state[0]
        x_prev = prediction.step(
            self.table,
            x,
            position,
            dtype=x.dtype,
            clip=self.chain.clip,
            noise=noise,
            draw=draw,
            noise_scale=self.noise_scale,
            learned=self.chain.learned,
            v_is_variance=self.chain.v_is_variance,
            kept=kept,
            out=out[0] if out else None,
        )
        return (x_prev,)


@lru_cache(MAX_CACHED_SAMPLERS)
def build_single_step(chain: Chain, start: int, noise_scale: float) -> SingleStep:
    table = Table(lambda: gather_rows(chain.step, chain.timesteps[start:]))
    return SingleStep(chain, table, [(None,) * draws for draws in chain.draws[start:]], chain.learned, noise_scale)


@dataclass(frozen=True, eq=False)
class MixedPrecision:
    """A sampler whose x is float32, for a model that takes `model_dtype`."""

    sampler: Sampler
    model_dtype: torch.dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def scale_model_input(self, x: Tensor, position: Position) -> Tensor:
        return self.sampler.scale_model_input(x, position).to(self.model_dtype)


get_mixed_precision_sampler = lru_cache(MAX_CACHED_SAMPLERS)(MixedPrecision)

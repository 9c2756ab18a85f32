"""A sampling chain as tables and timesteps for the kernels."""

from __future__ import annotations

from dataclasses import dataclass

from ddpm_fast.engine.clipping import Clip
from ddpm_fast.tables.table import Table


@dataclass(frozen=True)
class Chain:
    """Equal chains give equal samples. Tables compare by identity, so they must come from a cache."""

    step: Table  # for `engine.step`
    forward: Table  # `rows.q_sample`, to start from a noised image
    timesteps: tuple[int, ...]  # index both tables, in sampling order
    model_timesteps: tuple[int, ...] | tuple[float, ...]  # the model's t at each step
    draws: tuple[bool, ...]  # whether each step takes noise from the generator; if not, its STD_FACTOR is 0
    clip: Clip
    learned: bool = False  # the step reads a variance from the model's output
    v_is_variance: bool = False  # and that is a variance, not its log

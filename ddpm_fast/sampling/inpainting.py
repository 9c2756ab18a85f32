"""Inpainting: after each step, the kept region of x is the image, noised to the next level with the initial noise."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.noise import Generators
from ddpm_fast.checks import check_positive_int, make_unused_argument_error
from ddpm_fast.engine import KeptRegion
from ddpm_fast.sampling.denoiser import Prediction
from ddpm_fast.sampling.multistep import Multistep
from ddpm_fast.sampling.samplers import (
    MAX_CACHED_SAMPLERS,
    Levels,
    MixedPrecision,
    Plan,
    Position,
    Sampler,
    SingleStep,
    State,
    gather_rows,
)
from ddpm_fast.sampling.stepper import Stepper
from ddpm_fast.tables import columns, combination
from ddpm_fast.tables.table import Table


def check_mask(mask: Tensor | None, image: Tensor | None, resample_count: int) -> int:
    """Returns `resample_count` as an int."""
    resample_count = check_positive_int("resample_count", resample_count)
    if mask is None:
        if resample_count != 1:
            raise make_unused_argument_error("resample_count", resample_count, "mask")
    elif image is None:
        raise make_unused_argument_error("mask", mask, "image")
    elif not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
    elif mask.ndim != image.ndim or any(m not in (1, n) for m, n in zip(mask.shape, image.shape, strict=True)):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, but image has {tuple(image.shape)}: "
            f"mask needs {image.ndim} dimensions, each of the image's size or of size 1"
        )
    return resample_count


def make_kept_region(x: Tensor, image: Tensor, noise: Tensor, mask: Tensor) -> KeptRegion:
    """In x's dtype and memory layout, so that the kernels use their vectorized paths."""
    if (image.dtype, image.stride()) != (x.dtype, x.stride()):
        image = torch.empty_like(x).copy_(image)
    nan_where_generated = torch.zeros_like(mask, dtype=x.dtype, device=x.device)
    nan_where_generated.masked_fill_(mask.to(x.device, torch.bool), math.nan)
    return KeptRegion(image, torch.add(noise, nan_where_generated, out=torch.empty_like(x)))


def add_mask(plan: Plan) -> Plan:
    """`plan` with a sampler whose `step` takes `kept`. The last step restores the image exactly."""
    build = build_masked_sampler if plan.is_untraced else _get_masked_sampler
    return plan._replace(sampler=build(plan.sampler, (*plan.get_levels()[1:], (1.0, 0.0))))


def build_masked_sampler(sampler: Sampler, next_levels: Levels) -> Sampler:
    if isinstance(sampler, MixedPrecision):
        return cast(Sampler, replace(sampler, sampler=build_masked_sampler(sampler.sampler, next_levels)))
    if isinstance(sampler, SingleStep):
        return replace(sampler, table=_add_levels(sampler.table, columns.KEPT_IMAGE_WEIGHT, next_levels))
    if isinstance(sampler, Multistep) and sampler.input_count <= combination.MAX_MASKED_INPUTS:
        masked, (first, *others) = copy.copy(sampler), sampler.tables
        masked.tables = [_add_levels(first, combination.KEPT_IMAGE_WEIGHT, next_levels), *others]
        return masked
    identity = Table.from_rows([combination.build_row([combination.Weights([1.0])])] * len(next_levels))
    return cast(Sampler, _MaskAfterStep(sampler, _add_levels(identity, combination.KEPT_IMAGE_WEIGHT, next_levels)))


_get_masked_sampler = lru_cache(MAX_CACHED_SAMPLERS)(build_masked_sampler)


def _add_levels(table: Table, first_column: int, levels: Levels) -> Table:
    """A copy of `table` with (α, σ) in `first_column` and the next."""

    def build_rows() -> Tensor:
        rows = gather_rows(table, range(len(levels)))
        rows[:, first_column : first_column + 2] = rows.new_tensor(levels)
        return rows

    return Table(build_rows)


@dataclass(frozen=True, eq=False)
class _MaskAfterStep:
    """Masks in a separate launch: for the library's own step, or a step with more than MAX_MASKED_INPUTS inputs."""

    sampler: Sampler
    table: Table

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def step(
        self, state: State, prediction: Prediction, position: Position, *, kept: KeptRegion, **options: Any
    ) -> State:
        x, *history = self.sampler.step(state, prediction, position, **options)
        outputs = [x if options.get("out") else x.dtype]
        return (*engine.combine(self.table, [x], position, outputs=outputs, kept=kept), *history)


class Resampler:
    """RePaint's resampling (Lugmayr et al., 2022, Algorithm 1): take a step, noise x back to its start, and repeat.

    Args:
        resample_count: how many times each step but the last is taken, including the final time by the caller.

    Attributes:
        extra_call_count: the number of positions that it runs in a chain.
    """

    def __init__(self, plan: Plan, resample_count: int, generator: Generators) -> None:
        if plan.is_untraced or (plan.sampler.history_length and plan.calls_per_step == 1):
            reason = (
                "this scheduler's step can't be traced, so it can't be repeated"
                if plan.is_untraced
                else "a multistep sampler extrapolates from earlier steps, and diverges when x is resampled"
            )
            raise ValueError(f"resample_count={resample_count} needs a sampler such as DDPM, DDIM or Euler: {reason}")
        self._repeat_count, self._generator, self._stride = resample_count - 1, generator, plan.calls_per_step
        levels, rows = plan.get_levels()[:: self._stride], []
        for (alpha_t, sigma_t), (alpha_s, sigma_s) in pairwise(levels):
            x_weight = alpha_t / alpha_s if alpha_s else 1.0
            std = math.sqrt(max(sigma_t**2 - (x_weight * sigma_s) ** 2, 0))
            rows.append(columns.build_row({columns.NOISED_X0_WEIGHT: x_weight, columns.NOISED_NOISE_WEIGHT: std}))
        self._table, self._step_count = Table.from_rows(rows or [columns.build_row({})]), len(rows)
        self.extra_call_count = self._repeat_count * self._stride * self._step_count

    def resample(self, stepper: Stepper, position: int) -> None:
        """If a step starts at `position`, run its repeats, and leave `stepper` at `position`."""
        step_index, stage = divmod(position, self._stride)
        if stage or step_index >= self._step_count:
            return
        for _ in range(self._repeat_count):
            for offset in range(self._stride):
                stepper.step(position + offset)
            x = engine.mix(self._table, stepper.pause(), None, step_index, draw=(self._generator, None))
            stepper.rewind(position, x)

"""Calling the model, with its conditioning and guidance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.checks import unwrap_model_output
from ddpm_fast.engine import Clip, Draw, KeptRegion
from ddpm_fast.sampling.conditioning import Keywords, concatenate_batches
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import Table

Model = Callable[..., object]
Calls = tuple[Keywords, ...]


class Guidance(NamedTuple):
    scale: float | Tensor | None = None
    rescale: float = 0.0
    batched: bool = False

    @property
    def linear_scale(self) -> float | None:
        """The scale, if guidance is one weighted sum for the whole batch, which a step can fold into its weights."""
        return None if self.rescale or isinstance(self.scale, Tensor) else self.scale


class Prediction(NamedTuple):
    """The model's outputs at one step, before guidance combines them."""

    output: Tensor
    uncond: Tensor | None
    guidance: Guidance

    def step(
        self,
        table: Table,
        x: Tensor,
        row: int | Tensor,
        *,
        dtype: torch.dtype,
        clip: Clip = None,
        noise: Tensor | None = None,
        draw: Draw | None = None,
        noise_scale: float = 1.0,
        learned: bool = False,
        v_is_variance: bool = False,
        kept: KeptRegion | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`engine.step`, which applies the guidance."""
        result: Tensor = engine.step(
            table,
            self.output,
            x,
            row,
            clip=clip,
            noise=noise,
            draw=draw,
            learned=learned,
            v_is_variance=v_is_variance,
            uncond=self.uncond,
            guidance_scale=self.guidance.scale,
            guidance_rescale=self.guidance.rescale,
            noise_scale=noise_scale,
            kept=kept,
            out=out,
            dtype=dtype,
        )[0]
        return result

    def apply_guidance(self, dtype: torch.dtype, learned: bool = False) -> Tensor:
        """The guided output as a new tensor. With `learned`, the variance half comes from the conditional call."""
        if self.uncond is None:
            return self.output.to(dtype, copy=True)
        if not learned:
            return self.step(_get_identity_table(), self.output, 0, dtype=dtype)
        mean, variance = self.output.chunk(2, 1)
        return torch.cat([self.step(_get_identity_table(), mean, 0, dtype=dtype, learned=True), variance.to(dtype)], 1)


@cache
def _get_identity_table() -> Table:
    """A step whose result is the model's output."""
    return Table.from_rows([columns.build_row({columns.MEAN_OUTPUT_WEIGHT: 1.0})])


def build_model_calls(cond: Keywords, uncond: Keywords | None, guidance: Guidance, batch: int) -> Calls:
    """The keywords of each call of the model in a step. The unconditional call, or half of the batch, is first."""
    if uncond is None:
        return (cond,)
    if not guidance.batched:
        return {**cond, **uncond}, cond
    return (concatenate_batches(uncond, cond, batch),)


@dataclass(frozen=True)
class Denoiser:
    model: Model
    guidance: Guidance
    reads_whole_output: bool  # if False, a variance half is dropped, and the output must then have x's shape

    def predict(self, x: Tensor, t: Tensor, calls: Calls, *, owns_x: bool = False) -> Prediction:
        """Each model call gets its own `x` and `t`, which it may modify in place. With `owns_x`, the last gets `x`."""
        if self.guidance.batched:
            both = self._call(torch.cat([x, x]), torch.cat([t, t]), calls[0])
            return Prediction(both[len(x) :], both[: len(x)], self.guidance)
        # The output is cloned too, since a compiled model may reuse its memory.
        uncond = self._call(x.clone(), t.clone(), calls[0]).clone() if len(calls) > 1 else None
        return Prediction(self._call(x if owns_x else x.clone(), t.clone(), calls[-1]), uncond, self.guidance)

    def _call(self, x: Tensor, t: Tensor, keywords: Keywords) -> Tensor:
        output = self.model(x, t, **keywords)
        if not isinstance(output, Tensor):
            output = unwrap_model_output(output)
        if self.reads_whole_output or output.shape == x.shape:
            return output
        if x.ndim < 2 or output.shape != (x.shape[0], 2 * x.shape[1], *x.shape[2:]):
            raise ValueError(f"the model returned shape {tuple(output.shape)} for x of shape {tuple(x.shape)}")
        return output[:, : x.shape[1]]

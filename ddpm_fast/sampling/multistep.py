"""Linear multistep samplers, each step of which is one launch of `combine`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast.backends.noise import draw_noise_fast
from ddpm_fast.backends.signatures import get_compute_dtype
from ddpm_fast.engine import Chain, Draw, KeptRegion, Threshold
from ddpm_fast.sampling.denoiser import Prediction
from ddpm_fast.sampling.samplers import Position, State, gather_rows
from ddpm_fast.tables import columns, combination
from ddpm_fast.tables.combination import MAX_INPUTS, MAX_OUTPUTS, Clamp, Weights
from ddpm_fast.tables.table import Table


class StepWeights(NamedTuple):
    """One step of a linear sampler: the next (x, *history), as weights of (x, the model's output, *history)."""

    outputs: Sequence[Weights]
    clamp: Clamp | None = None


class Thresholding(NamedTuple):
    """A `step` whose result is the thresholded x0, which then replaces the model's output."""

    table: Table
    clip: Threshold


def build_thresholding(chain: Chain, timesteps: Sequence[int]) -> Thresholding | None:
    """For the rows `timesteps` of the chain. None unless its clip is a `Threshold`."""
    if not isinstance(chain.clip, Threshold):
        return None

    def build_rows() -> Tensor:
        rows = gather_rows(chain.step, timesteps)
        rows[:, columns.MEAN_X0_WEIGHT] = 1
        rows[:, [columns.MEAN_X_WEIGHT, columns.MEAN_OUTPUT_WEIGHT, columns.STD_FACTOR]] = 0
        return rows

    return Thresholding(Table(build_rows), chain.clip)


class Multistep:
    """Any linear sampler: one `engine.combine` per step, or two if x and the history exceed MAX_OUTPUTS.

    Args:
        steps: history that a step doesn't write becomes zero.
        guidance_scale: folded into the weights, with the unconditional output as one more input. If it is None,
            guidance takes a separate launch.
        input_scales: the factor on x that the model expects at each step.

    Attributes:
        input_count: the number of tensors that a launch reads, without the noise.
        tables: one per launch. Each writes the next MAX_OUTPUTS tensors of the state.
    """

    reads_whole_output = False

    def __init__(
        self,
        steps: Sequence[StepWeights],
        draws: Sequence[Sequence[torch.dtype | None]],
        *,
        guidance_scale: float | None,
        noise_scale: float = 1.0,
        input_scales: Sequence[float] = (),
        thresholding: Thresholding | None = None,
    ) -> None:
        self.draws, self.history_length = draws, max(len(step.outputs) for step in steps) - 1
        unguided_count = 2 + self.history_length
        if thresholding or unguided_count == MAX_INPUTS:
            guidance_scale = None
        self._thresholding, self._is_guidance_folded = thresholding, guidance_scale is not None
        self.input_count = unguided_count + self._is_guidance_folded

        def fold_scales(weights: Weights) -> Weights:
            weights = weights._replace(noise=weights.noise * noise_scale)
            if guidance_scale is None:
                return weights
            x, output, *history = [*weights.inputs, *[0.0] * (unguided_count - len(weights.inputs))]
            return weights._replace(inputs=(x, output * guidance_scale, *history, output * (1 - guidance_scale)))

        def build_row(step: StepWeights, outputs: slice) -> list[float]:
            clamp = step.clamp and step.clamp._replace(weights=fold_scales(step.clamp.weights))
            return combination.build_row([fold_scales(weights) for weights in step.outputs[outputs]], clamp)

        self._slices = [slice(first, first + MAX_OUTPUTS) for first in range(0, 1 + self.history_length, MAX_OUTPUTS)]
        self.tables = [Table.from_rows([build_row(step, outputs) for step in steps]) for outputs in self._slices]
        self._input_table = None
        if any(scale != 1 for scale in input_scales):
            self._input_table = Table.from_rows([combination.build_row([Weights([scale])]) for scale in input_scales])

    def scale_model_input(self, x: Tensor, position: Position) -> Tensor:
        table = self._input_table
        return x if table is None else engine.combine(table, [x], position, outputs=[x.dtype])[0]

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
        x, *history = state
        if self._thresholding:
            table, clip = self._thresholding
            inputs = [x, prediction.step(table, x, position, dtype=get_compute_dtype(x.dtype), clip=clip), *history]
        elif prediction.uncond is None:
            inputs = [x, prediction.output, *history]
        elif self._is_guidance_folded:
            inputs = [x, prediction.output, *history, prediction.uncond]
        else:
            inputs = [x, prediction.apply_guidance(get_compute_dtype(x.dtype)), *history]
        dtypes = [tensor.dtype for tensor in state]
        if len(self.tables) == 1:
            outputs = out or dtypes
            return engine.combine(self.tables[0], inputs, position, outputs=outputs, noise=noise, draw=draw, kept=kept)
        if draw is not None:
            noise = draw_noise_fast(x, draw[1] or x.dtype, draw[0])
        results: list[Tensor] = []
        for table, part in zip(self.tables, self._slices, strict=True):
            results += engine.combine(table, inputs, position, outputs=dtypes[part], noise=noise, kept=kept)
            kept = None  # x is among the first launch's outputs
        return [buffer.copy_(result) for buffer, result in zip(out, results, strict=True)] if out else results

"""Comparing the replays of a new graph with an eager run."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from ddpm_fast.graphs.arguments import CallArguments
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback

MAX_REPLAY_SPREAD_FACTOR = 4  # the tolerance, as a multiple of the difference between two replays

Outcome = tuple[Hashable, list[Tensor]]  # the structure of a result; copies of its tensors and of the written buffers


def copy_outcome(computation: Computation, result: object) -> Outcome:
    outputs = CallArguments(result, computation.device)
    return outputs.key, [tensor.clone() for tensor in (*outputs.tensors, *computation.writes)]


def compare_outcomes(eager: Outcome, first_replay: Outcome, second_replay: Outcome) -> bool:
    """Raise `GraphFallback` unless the replays match `eager`: bitwise, if they match each other.

    Returns False if there was no finite value to compare.
    """
    if eager[0] != first_replay[0]:
        raise GraphFallback("graph replay differs from eager output in structure, shape, strides or dtype")
    for expected, first, second in zip(eager[1], first_replay[1], second_replay[1], strict=True):
        if error := compute_max_difference(first, expected):
            tolerance = min(MAX_REPLAY_SPREAD_FACTOR * compute_max_difference(first, second), _bound_rounding(expected))
            if error > tolerance:
                raise GraphFallback(f"graph replay differs from eager output: {error=:.3g}, {tolerance=:.3g}")
    floats = [tensor for tensor in eager[1] if tensor.is_floating_point() and tensor.numel()]
    return not floats or any(tensor.float().isfinite().any() for tensor in floats)


def compute_max_difference(a: Tensor, b: Tensor) -> float:
    """A NaN equals a NaN, and is infinitely far from any other value."""
    if torch.equal(a, b):
        return 0.0
    dtype = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to(dtype), b.to(dtype)
    is_equal = (a == b) | (a.isnan() & b.isnan())
    return float((a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(is_equal, 0).max())


def _bound_rounding(tensor: Tensor) -> float:
    """The largest error that is attributed to the order of summation: the lower half of the significand."""
    if not tensor.is_floating_point():
        return 0.0
    return math.sqrt(torch.finfo(tensor.dtype).eps) * float(tensor.float().nan_to_num(0, 0, 0).abs().max())

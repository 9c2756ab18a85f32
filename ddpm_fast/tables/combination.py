"""Rows for the `combine` kernel, whose outputs are weighted sums of its inputs, the noise and one clamped sum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_INPUTS = 8
MAX_MASKED_INPUTS = 6  # `masked_combine` uses the other two slots for the image and its noise
MAX_OUTPUTS = 4

# A row is its status, the clamp's two bounds and one unused value, then a group of weights for the clamped sum and
# one for each output. A group has a weight for each input, then the noise's, then the clamped sum's. The last two
# columns are `masked_combine`'s weights in the kept region.
LOW, HIGH, FIRST_WEIGHT = 1, 2, 4
GROUP_WIDTH = MAX_INPUTS + 2
WIDTH = 56
KEPT_IMAGE_WEIGHT, KEPT_NOISE_WEIGHT = WIDTH - 2, WIDTH - 1


class Weights(NamedTuple):
    """One weighted sum. A term of weight zero is left out, even if it is infinite or NaN."""

    inputs: Sequence[float]
    noise: float = 0.0
    clamped: float = 0.0


class Clamp(NamedTuple):
    """The sum of `weights`, kept within [low, high]. It can't include itself."""

    weights: Weights
    low: float
    high: float


def build_row(outputs: Sequence[Weights], clamp: Clamp | None = None) -> list[float]:
    if len(outputs) > MAX_OUTPUTS:
        raise ValueError(f"a combination has at most {MAX_OUTPUTS} outputs, got {len(outputs)}")
    inner, low, high = clamp or (Weights(()), -math.inf, math.inf)
    values = [0.0, low, high, 0.0]
    for inputs, noise, clamped in (inner, *outputs):
        if len(inputs) > MAX_INPUTS:
            raise ValueError(f"a combination has at most {MAX_INPUTS} inputs, got {len(inputs)}")
        values += [*inputs, *[0.0] * (MAX_INPUTS - len(inputs)), noise, clamped]
    return values + [0.0] * (WIDTH - len(values))

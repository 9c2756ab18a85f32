"""Clipping and thresholding of a step's estimate of x0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpm_fast.tables.rows import MAX_CLIP_BOUND, ClipOptions


@dataclass(frozen=True)
class Threshold:
    """Imagen's dynamic thresholding, as a value for `clip`.

    Per sample, s is the `ratio` quantile of |x0|, kept within [1, `max_value`], and x0 becomes
    clamp(x0, -s, s) / s.

    Attributes:
        ratio: the quantile, in [0, 1].
        max_value: the upper bound on s.
    """

    ratio: float = 0.995
    max_value: float = math.inf

    def __post_init__(self) -> None:
        if not 0 <= self.ratio <= 1:
            raise ValueError(f"ratio must lie in [0, 1], got {self.ratio}")
        if not self.max_value > 0:
            raise ValueError(f"max_value must be positive, got {self.max_value}")


Clip = float | tuple[float, float] | Threshold | None

UNBOUNDED = (-math.inf, math.inf)


def get_clip_bounds(clip: Any) -> tuple[float, float]:
    if clip is None:
        return UNBOUNDED
    if type(clip) is float and clip > 0:
        return -clip, clip
    pair = clip if isinstance(clip, (tuple, list)) else (clip, clip)
    if len(pair) != 2 or any(isinstance(b, (bool, str, Tensor)) or not hasattr(b, "__float__") for b in pair):
        raise TypeError(f"clip must be None, a bound or (low, high), got {clip!r}")
    low, high = (float(pair[0]), float(pair[1])) if pair is clip else (-float(clip), float(clip))
    if not low < high:
        raise ValueError(f"clip must leave a range, low < high, got {clip!r}")
    return low, high


def get_clip_options(clip: Clip) -> ClipOptions:
    """The property of `clip` that a table's rows depend on."""
    if clip is None or (type(clip) is float and clip <= MAX_CLIP_BOUND) or isinstance(clip, Threshold):
        return clip is not None
    low, high = get_clip_bounds(clip)
    return True if low >= -MAX_CLIP_BOUND and high <= MAX_CLIP_BOUND else "loosely"

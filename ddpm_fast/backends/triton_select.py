"""A quantile of |x| per sample, by a radix select over its bits. `csrc/cuda/select.h` is the CUDA backend's.

As integers, the bits of |x| order as |x| does, with NaN on top. Each pass counts one byte of the keys that share the
bytes found so far. The counts are integers, so the result doesn't depend on the order of the atomics.
"""

from __future__ import annotations

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

MAX_SINGLE_PROGRAM_LENGTH = 65536  # up to this length, one program processes a whole sample
CHUNK = 32768  # elements per program for longer samples, with one launch per pass

_UNFUSED = {"enable_fp_fusion": False}  # so that it interpolates as the CPU does

PASSES, BINS = tl.constexpr(4), tl.constexpr(256)
HISTOGRAM_SIZE = tl.constexpr(4 * 256 + 2)  # of a long sample: the counts of each pass, then the two extremes
MAX_KEY, INFINITY = tl.constexpr(0x7FFFFFFF), tl.constexpr(0x7F800000)


def select_abs_quantile(x: Tensor, top: int, weight: float, low: float, high: float) -> Tensor:
    samples, length = x.shape[0], x.numel() // x.shape[0]
    quantiles = x.new_empty(samples)
    arguments = (length, top, float(weight), float(low), float(high))
    with torch.cuda.device(x.get_device()):  # a no-op for the interpreter's index, -1
        if length <= MAX_SINGLE_PROGRAM_LENGTH:
            block, warps = (512, 2) if length <= 2048 else (4096, 16)
            select_kernel[(samples,)](x, quantiles, None, *arguments, block, num_warps=warps, **_UNFUSED)
        else:
            histograms = x.new_zeros((samples, HISTOGRAM_SIZE.value), dtype=torch.int32)
            programs = samples * triton.cdiv(length, CHUNK)
            for pass_index in range(PASSES.value):
                count_kernel[(programs,)](x, histograms, length, top, pass_index, CHUNK, 2048, num_warps=8, **_UNFUSED)
            select_kernel[(samples,)](x, quantiles, histograms, *arguments, 0, **_UNFUSED)
    return quantiles


@triton.jit
def count_digits(x: Block, length: Block, pass_index: Block, prefix: Block, BLOCK: tl.constexpr) -> Blocks:
    """The histogram of the next byte among keys with `prefix`, the largest key, and the smallest key above `prefix`.

    Zero padding changes no rank, since ranks count down from the largest key.
    """
    counts = tl.zeros((BINS,), tl.int32)
    max_key, next_key = tl.zeros((BLOCK,), tl.int32), tl.full((BLOCK,), MAX_KEY, tl.int32)
    start = 0
    while start < length:
        offset = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        keys = tl.load(x + offset, mask=offset < length, other=0.0).to(tl.int32, bitcast=True) & MAX_KEY
        leading = keys >> (24 - 8 * pass_index)
        has_prefix = leading >> 8 == prefix
        if tl.max(has_prefix.to(tl.int32)) > 0:  # rare in the later passes, and Triton 3.6's histogram is slow
            counts += tl.histogram(leading & 255, BINS, mask=has_prefix)
        max_key = tl.maximum(max_key, keys)
        next_key = tl.minimum(next_key, tl.where(leading >> 8 > prefix, keys, MAX_KEY))
        start += BLOCK
    return counts, tl.max(max_key), tl.min(next_key)


@triton.jit
def extend_prefix(counts: Block, prefix: Block, rank: Block) -> Blocks:
    """The prefix with one more byte, and the rank among the keys that have it."""
    above = tl.sum(counts) - tl.cumsum(counts, 0)
    found = (above < rank) & (rank <= above + counts)
    return prefix * BINS + tl.sum(tl.where(found, tl.arange(0, BINS), 0)), rank - tl.sum(tl.where(found, above, 0))


@triton.jit(do_not_specialize=("top", "pass_index"))
def count_kernel(
    x: Block, histograms: Block, length: Block, top: Block, pass_index: Block, CHUNK: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One pass over one chunk of a long sample. Each program recomputes the prefix from the earlier passes."""
    chunks = tl.cdiv(length, CHUNK)
    sample, start = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK
    histogram, bins = histograms + sample * HISTOGRAM_SIZE, tl.arange(0, BINS)
    prefix, rank = top * 0, top
    for earlier_pass in tl.static_range(PASSES - 1):
        if earlier_pass < pass_index:
            prefix, rank = extend_prefix(tl.load(histogram + earlier_pass * BINS + bins), prefix, rank)
    counts, max_key, next_key = count_digits(
        x + sample * length + start, tl.minimum(length - start, CHUNK), pass_index, prefix, BLOCK
    )
    tl.atomic_add(histogram + pass_index * BINS + bins, counts, mask=counts > 0, sem="relaxed")
    if pass_index == PASSES - 1:  # both stored as maxima, since the buffer is zero-initialized
        tl.atomic_max(histogram + PASSES * BINS, max_key, sem="relaxed")
        tl.atomic_max(histogram + PASSES * BINS + 1, next_key ^ MAX_KEY, sem="relaxed")


@triton.jit(do_not_specialize=("top",))
def select_kernel(
    x: Block,
    quantiles: Block,
    histograms: Block,
    length: Block,
    top: Block,
    weight: Block,
    low: Block,
    high: Block,
    BLOCK: tl.constexpr,
) -> None:
    """Compute a sample's quantile, from `histograms` if given."""
    sample, bins = tl.program_id(0).to(tl.int64), tl.arange(0, BINS)
    key, rank, max_key, next_key, counts = top * 0, top, top * 0, top * 0, tl.zeros((BINS,), tl.int32)
    for pass_index in range(PASSES):
        if histograms is None:
            counts, max_key, next_key = count_digits(x + sample * length, length, pass_index, key, BLOCK)
        else:
            histogram = histograms + sample * HISTOGRAM_SIZE
            counts = tl.load(histogram + pass_index * BINS + bins)
            max_key, next_key = tl.load(histogram + PASSES * BINS), tl.load(histogram + PASSES * BINS + 1) ^ MAX_KEY
        key, rank = extend_prefix(counts, key, rank)
    # The next larger key is a tie, in the last histogram, or above its range.
    bin_keys = (key & -BINS) + bins
    larger = tl.min(tl.where((counts > 0) & (bin_keys > key), bin_keys, next_key))
    below = key.to(tl.float32, bitcast=True)
    above = tl.where((rank > 1) | (top == 1), key, larger).to(tl.float32, bitcast=True)
    quantile = tl.where((weight == 0) | (above == below), below, below + weight * (above - below))
    quantile = tl.minimum(tl.maximum(quantile, low), high)
    tl.store(quantiles + sample, tl.where(max_key > INFINITY, float("nan"), quantile))

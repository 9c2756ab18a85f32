"""The two Triton kernels. Each takes a formula and runs it over tuples of operands.

An operand is empty or an address, with a sample stride and three strides within a sample. A stride of 1 and an
address's alignment reach the compiler as constants, which is what lets dense data vectorise. Timesteps, seeds and
offsets are never specialised on, so that they can't cause a recompile.
"""

from __future__ import annotations

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ddpm_fast.backends.triton_formulas import cast_to_float32, cast_to_storage, is_present

Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

UNSPECIALISED = ("shared_t", "seed", "counter", "first", "row_count", "t_stride", "samples", "stride")


@triton.constexpr_function
def get_element_type(kinds: int, slot: int) -> tl.dtype:
    """`kinds` has three bits for each slot: two for the dtype, and one for an address that 16 divides."""
    return (tl.float32, tl.float16, tl.bfloat16)[kinds >> 3 * slot & 3]


@triton.jit
def philox(seed: Block, counter: Block, subsequence: Block) -> Blocks:
    """Philox4x32-10. `tl.philox` takes the halves of each product in two multiplications, where one will do."""
    a, b, c = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), subsequence.to(tl.uint32)
    d, key0, key1 = a ^ a, seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ key0, (first >> 32).to(tl.uint32) ^ d ^ key1
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return a, b, c, d


@triton.jit
def box_muller(first: Block, second: Block, NVIDIA: tl.constexpr) -> Blocks:
    """cuRAND's: the sine first, and uniforms centred in their bins. See `csrc/cuda/philox.h` for the series."""
    u = first.to(tl.float32) * 2.0**-32 + 2.0**-33
    angle = second.to(tl.float32) * (2.0**-32 * 6.2831855) + 2.0**-33 * 6.2831855
    if NVIDIA:
        log2, sine, cosine = libdevice.fast_log2f(u), libdevice.fast_sinf(angle), libdevice.fast_cosf(angle)
    else:
        log2, sine, cosine = tl.log2(u), tl.sin(angle), tl.cos(angle)
    gap = 1.0 - u
    series = gap * (2.0 + gap * (1.0 + gap * (2.0 / 3.0 + gap * 0.5)))
    radius = tl.sqrt(tl.where(gap < 0.03125, series, -1.386294361 * log2))
    return radius * sine, radius * cosine


@triton.jit
def make_pointer(address: Block, dtype: tl.constexpr) -> Block:
    return tl.cast(address, tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def compute_address(
    address: Block,
    KINDS: tl.constexpr,
    SLOT: tl.constexpr,
    strides: Blocks,
    sizes: Blocks,
    sample: Block,
    offset: Block,
) -> Block:
    # Triton 3.6 forgets an integer's alignment when it becomes a pointer, and a hint on the result of a call.
    start = tl.cast(address, tl.int64).to(tl.pointer_type(get_element_type(KINDS, SLOT)))
    if (KINDS >> 3 * SLOT) & 4:
        start = tl.multiple_of(start, 16)
    if len(sizes) == 0:
        element_offset = offset.to(tl.int64) * strides[3]
    else:
        line = offset // sizes[1]
        element_offset = (line // sizes[0]).to(tl.int64) * strides[1] + (line % sizes[0]).to(tl.int64) * strides[2]
        element_offset += (offset % sizes[1]).to(tl.int64) * strides[3]
    return start + sample * strides[0] + element_offset


@triton.jit
def load_row(
    table: Blocks, sample: Block, offset: Block, mask: Block, WIDTH: tl.constexpr, CONTINUOUS: tl.constexpr
) -> Blocks:
    rows, first, row_count, timesteps, t_stride, shared_t, frames = table
    t_type: tl.constexpr = tl.float32 if CONTINUOUS else tl.int64
    if not is_present(timesteps):
        t = tl.cast(shared_t, t_type) + (0 * sample).to(t_type)
    else:
        position = tl.where(mask, sample, 0) * t_stride
        if len(frames) > 0:
            count, frame_length, frame_stride = frames
            position += offset // frame_length % count * frame_stride
        t = tl.load(make_pointer(timesteps, t_type) + position)
    t -= first
    in_range = (t >= 0) & (t <= row_count - 1)
    index = tl.where(in_range, t, 0).to(tl.int64)
    if CONTINUOUS:
        index = tl.minimum(index, row_count - 2)
    start = make_pointer(rows, tl.float32) + index * WIDTH
    tl.device_assert(in_range & (tl.load(start) == 0), "ddpm_fast: the schedule has no step for this timestep")
    row = ()
    for column in tl.static_range(WIDTH):  # the compiler drops the loads that a formula doesn't use
        value = tl.load(start + column)
        if CONTINUOUS:
            value += (t - index) * (tl.load(start + WIDTH + column) - value)
        row += (value,)
    return row


@triton.jit
def load_inputs(
    inputs: Blocks, layout: Blocks, position: Blocks, INPUT_KINDS: tl.constexpr, NOISE_SLOT: tl.constexpr
) -> Blocks:
    """Load the inputs in their storage dtypes.

    `position` is (sample index, sample mask, offset within the sample, element mask).
    """
    sample, _, offset, mask = position
    values = ()
    for k in tl.static_range(len(inputs)):
        if k == NOISE_SLOT or not is_present(inputs[k]):
            values += ((),)
        else:
            values += (
                tl.load(compute_address(inputs[k], INPUT_KINDS, k, layout[0][k], layout[3], sample, offset), mask=mask),
            )
    return values


@triton.jit
def apply_and_store(
    data: Blocks,
    layout: Blocks,
    table: Blocks,
    position: Blocks,
    loaded: Blocks,
    noise: Block,
    FORMULA: tl.constexpr,
    OUTPUT_KINDS: tl.constexpr,
    NOISE_SLOT: tl.constexpr,
    WIDTH: tl.constexpr,
    CONTINUOUS: tl.constexpr,
) -> Blocks:
    """Apply the formula and store its outputs. Returns the outputs and the sum terms."""
    inputs, outputs, scalars = data
    output_strides, scalar_strides, sizes = layout[1], layout[2], layout[3]
    sample, sample_mask, offset, mask = position
    values = ()
    for k in tl.static_range(len(inputs)):
        if k == NOISE_SLOT:
            values += (noise,)
        elif not is_present(inputs[k]):
            values += ((),)
        else:
            values += (cast_to_float32(loaded[k]),)
    constants = ()
    for k in tl.static_range(len(scalars)):
        if len(scalar_strides[k]) == 0:
            constants += (scalars[k],)
        else:
            address = make_pointer(scalars[k], tl.float32) + sample * scalar_strides[k][0]
            constants += (tl.load(address, mask=sample_mask, other=1.0),)
    row = load_row(table, sample, offset, sample_mask, WIDTH, CONTINUOUS) if WIDTH > 0 else ()
    results = FORMULA(values, row, constants, outputs)
    for k in tl.static_range(len(outputs)):
        if is_present(outputs[k]):
            # tl.cast, because the result may be a Python constant.
            result = cast_to_storage(tl.cast(results[k], tl.float32), get_element_type(OUTPUT_KINDS, k))
            tl.store(
                compute_address(outputs[k], OUTPUT_KINDS, k, output_strides[k], sizes, sample, offset), result, mask
            )
    return results


@triton.jit(debug=True, do_not_specialize=UNSPECIALISED)  # without debug, Triton drops device_assert
def tile_kernel(
    data: Blocks,
    sums: Blocks,
    rows: Block,
    timesteps: Block,
    shared_t: Block,
    seed: tl.int64,
    counter: tl.int64,
    layout: Blocks,
    frames: Blocks,
    first: tl.int64,
    row_count: tl.int64,
    t_stride: tl.int64,
    samples: tl.int64,
    length: Block,
    stride: tl.int32,
    FORMULA: tl.constexpr,
    INPUT_KINDS: tl.constexpr,
    OUTPUT_KINDS: tl.constexpr,
    NOISE_SLOT: tl.constexpr,
    WIDTH: tl.constexpr,
    CONTINUOUS: tl.constexpr,
    NOISE_TYPE: tl.constexpr,
    NVIDIA: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program processes a chunk of one long sample, or several short samples, and writes a sum for each."""
    chunks = tl.cdiv(length, COLUMNS)
    chunk = (tl.program_id(0) % chunks).to(tl.int64)
    sample = (tl.program_id(0) // chunks).to(tl.int64) * SAMPLES
    if SAMPLES > 1:  # otherwise the row stays scalar
        sample += tl.arange(0, SAMPLES)[:, None]
    offset = chunk * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sample_mask = sample < samples
    mask = sample_mask & (offset < length) if SAMPLES > 1 else offset < length
    position = (sample, sample_mask, offset, mask)
    loaded = load_inputs(data[0], layout, position, INPUT_KINDS, NOISE_SLOT)
    noise = 0.0
    if NOISE_SLOT >= 0:  # a tile's elements come from one Philox lane, so the other three are discarded
        element = (sample * length + offset).to(tl.int32)  # in-kernel noise is limited to fewer than 2^30 elements
        stride_index = element // stride
        a, b, c, d = philox(seed, counter + stride_index // 4, element - stride_index * stride)
        sine, cosine = box_muller(
            tl.where((stride_index & 2) == 0, a, c), tl.where((stride_index & 2) == 0, b, d), NVIDIA
        )
        noise = cast_to_float32(
            cast_to_storage(tl.where((stride_index & 1) == 0, sine, cosine), get_element_type(NOISE_TYPE, 0))
        )
    table = (rows, first, row_count, timesteps, t_stride, shared_t, frames)
    results = apply_and_store(
        data, layout, table, position, loaded, noise, FORMULA, OUTPUT_KINDS, NOISE_SLOT, WIDTH, CONTINUOUS
    )
    for k in tl.static_range(len(sums)):
        if is_present(sums[k]):
            terms = tl.where(mask, results[len(data[1]) + k], 0.0)
            total = tl.sum(terms, 1, keep_dims=True) if SAMPLES > 1 else tl.sum(terms)
            tl.store(sums[k] + sample * chunks + chunk, total, mask=sample_mask)


@triton.jit(debug=True, do_not_specialize=UNSPECIALISED)
def noisy_kernel(
    data: Blocks,
    sums: Blocks,
    rows: Block,
    timesteps: Block,
    shared_t: Block,
    seed: tl.int64,
    counter: tl.int64,
    layout: Blocks,
    frames: Blocks,
    first: tl.int64,
    row_count: tl.int64,
    t_stride: tl.int64,
    samples: tl.int64,
    length: Block,
    stride: tl.int32,
    FORMULA: tl.constexpr,
    INPUT_KINDS: tl.constexpr,
    OUTPUT_KINDS: tl.constexpr,
    NOISE_SLOT: tl.constexpr,
    WIDTH: tl.constexpr,
    CONTINUOUS: tl.constexpr,
    NOISE_TYPE: tl.constexpr,
    NVIDIA: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Each program computes one Philox round for BLOCK subsequences, which gives four blocks a stride apart.

    BLOCK divides the stride. ALIGNED means that no block spans two samples. In-kernel noise is limited to fewer than
    2^30 elements, so indices have 32 bits.
    """
    blocks, count = stride // BLOCK, (samples * length).to(tl.int32)
    block, round_index = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    span = tl.arange(0, BLOCK)
    origin, positions, loaded = (4 * round_index * blocks + block) * BLOCK, (), ()
    for lane in tl.static_range(4):  # all loads first, to be in flight while the noise is computed
        start = origin + lane * blocks * BLOCK
        if ALIGNED:
            sample = start // length
            offset = (
                start - sample * length
            ) // BLOCK * BLOCK + span  # an identity that proves the alignment to the compiler
        else:
            sample = (start + span) // length
            offset = start + span - sample * length
        mask = offset < tl.where(sample < samples, length, 0) if ALIGNED else sample < samples
        position = (sample.to(tl.int64), sample < samples, offset, mask)
        positions += (position,)
        loaded += (load_inputs(data[0], layout, position, INPUT_KINDS, NOISE_SLOT),)
    table = (rows, first, row_count, timesteps, t_stride, shared_t, frames)
    if origin < count:
        words = philox(seed, counter + round_index, block * BLOCK + span)
        normals = box_muller(words[0], words[1], NVIDIA) + box_muller(words[2], words[3], NVIDIA)
        for lane in tl.static_range(4):
            if origin + lane * stride < count:
                noise = cast_to_float32(cast_to_storage(normals[lane], get_element_type(NOISE_TYPE, 0)))
                apply_and_store(
                    data, layout, table, positions[lane], loaded[lane], noise,
                    FORMULA, OUTPUT_KINDS, NOISE_SLOT, WIDTH, CONTINUOUS,
                )  # fmt: skip

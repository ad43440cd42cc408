"""Reads a program's block of pixels from each frame, following each tensor's order in memory.

A block is `CONFIG.rows` by `CONFIG.cols` elements, where a column is one channel of a pixel.
`TemporalKernelConfig` says what ALONG and VECTOR mean. The argument `stack` is a tuple of the
frames, their `StridedView`, the mask, its `StridedView` and the shifts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import SIDE_BY_SIDE, whole_vectors

EVICT_NORMALLY, EVICT_FIRST, EVICT_LAST = map(tl.constexpr, ("", "evict_first", "evict_last"))


class StridedView(NamedTuple):
    """A tensor's offset and strides."""

    offset: tl.tensor
    time: tl.tensor
    outer: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    channels: tl.tensor


class PixelBlock(NamedTuple):
    """Where a block starts, and the sizes of the stack around it."""

    outer: tl.tensor
    top: tl.tensor
    left: tl.tensor
    outers: tl.tensor
    height: tl.tensor
    width: tl.tensor


@triton.jit
def _clamp(value: tl.tensor, highest: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), highest).to(tl.int32)


@triton.jit
def _indices(CONFIG: tl.constexpr, ALONG: tl.constexpr) -> tl.tuple:
    """Neighbouring threads take the last dimension, so that must be the densest."""
    if ALONG == "rows":
        indices = tl.arange(0, CONFIG.rows)[None, :], tl.arange(0, CONFIG.cols)[:, None]
    else:
        columns = tl.arange(0, 1 if ALONG == "nothing" else CONFIG.cols)
        indices = tl.arange(0, CONFIG.rows)[:, None], columns[None, :]
    return indices


@triton.jit
def reorder(values: tl.tensor, ALONG: tl.constexpr) -> tl.tensor:
    """Convert between a block's order of dimensions and that of `locate`, in either direction."""
    if ALONG == "rows":
        values = tl.trans(values)
    return values


@triton.jit
def aligned(pointer: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`pointer`, which must suit a load of VECTOR elements, in a form that tells Triton so."""
    if VECTOR > 1:
        BYTES: tl.constexpr = min(16, VECTOR * pointer.dtype.element_ty.primitive_bitwidth // 8)
        pointer = tl.multiple_of((pointer.to(tl.int64) & -BYTES).to(pointer.dtype), BYTES)
    return pointer


@triton.jit
def locate(
    view: StridedView,
    block: PixelBlock,
    CONFIG: tl.constexpr,
    ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """The offsets of the block's elements in frame 0, and which of them exist."""
    offset, _, outer_stride, row_stride, col_stride, channel_stride = view
    rows, cols = _indices(CONFIG, ALONG)
    row_room = _clamp(block.height - block.top, CONFIG.rows)
    col_room = _clamp(block.width - block.left, CONFIG.cols)
    plane = offset + block.outer * outer_stride
    down = (block.top + rows) * row_stride
    element = (block.left % CONFIG.channels).to(tl.int32) + cols
    across = (block.left // CONFIG.channels + element // CONFIG.channels) * col_stride
    across += element % CONFIG.channels * channel_stride
    if VECTOR > 1 and ALONG == "cols":
        offsets = whole_vectors(plane + down + block.left, VECTOR) + cols
        col_room = whole_vectors(col_room, VECTOR)
    elif VECTOR > 1 and ALONG == "rows":
        offsets = whole_vectors(plane + across + block.top, VECTOR) + rows
        row_room = whole_vectors(row_room, VECTOR)
    else:
        offsets = plane + down + across
        if ALONG == "cols" or ALONG == "rows":
            offsets = tl.max_contiguous(offsets, (1, min(offsets.shape[1], SIDE_BY_SIDE)))
    return offsets, (rows < row_room) & (cols < col_room)


@triton.jit
def _shift(shifts: tl.tensor, time: tl.tensor, size: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """How far one dimension of a frame moves, or `size` if the frame leaves altogether."""
    wide = tl.load(shifts + 2 * time + COLUMN)
    return tl.where((wide + size).to(tl.uint64) < 2 * size.to(tl.uint64), wide, size).to(tl.int32)


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _cover(
    view: StridedView,
    block: PixelBlock,
    shifts: tl.tensor,
    time: tl.tensor,
    CONFIG: tl.constexpr,
    ALONG: tl.constexpr,
) -> tl.tuple:
    """A shifted frame's offset in memory, and the rows and columns of the block that it covers.

    Shifted dimensions are short enough for 32-bit arithmetic.
    """
    _, _, outer_stride, row_stride, col_stride, _ = view
    rows, _ = _indices(CONFIG, ALONG)
    offset = 0
    covered = rows < _clamp(block.height - block.top, CONFIG.rows)
    first_col, last_col = 0, _clamp(block.width - block.left, CONFIG.cols)
    if CONFIG.outer_shift >= 0:
        moved = _shift(shifts, time, block.outers, CONFIG.outer_shift)
        offset += moved * outer_stride
        covered &= _within(block.outer.to(tl.int32) - moved, block.outers)
    if CONFIG.row_shift >= 0:
        moved = _shift(shifts, time, block.height, CONFIG.row_shift)
        offset += moved * row_stride
        covered &= _within(block.top.to(tl.int32) + rows - moved, block.height)
    if CONFIG.col_shift >= 0:
        moved = _shift(shifts, time, block.width // CONFIG.channels, CONFIG.col_shift)
        offset += moved.to(tl.int64) * (CONFIG.channels if ALONG == "words" else col_stride)
        first_col = moved * CONFIG.channels - block.left.to(tl.int32)
        last_col = first_col + block.width.to(tl.int32)
    return offset, covered, first_col, last_col


@triton.jit
def _unpack(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    for half in tl.static_range(32, 0, -8):
        if words.dtype.primitive_bitwidth == 2 * half and dtype.primitive_bitwidth <= half:
            narrow = tl.core.get_int_dtype(half, False)
            words = tl.interleave(words.to(narrow), (words >> half).to(narrow))
    return words.to(dtype, bitcast=True)


@triton.jit
def _load_words(
    lines: tl.tensor,
    covered: tl.tensor,
    first_col: tl.tensor,
    last_col: tl.tensor,
    CONFIG: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Dense rows at any alignment: a lane cuts its elements from two aligned words.

    It reads only words that hold one of them. The other elements are 0.
    """
    BITS: tl.constexpr = lines.dtype.element_ty.primitive_bitwidth
    WORD_BITS: tl.constexpr = VECTOR * BITS
    word_type: tl.constexpr = tl.core.get_int_dtype(WORD_BITS, False)
    lanes = tl.arange(0, CONFIG.cols // VECTOR)[None, :]
    first = _clamp(first_col - lanes * VECTOR, VECTOR) * BITS
    last = _clamp(last_col - lanes * VECTOR, VECTOR) * BITS
    ones = tl.full(lanes.shape, 2**WORD_BITS - 1, word_type)
    keep = ones << first.to(word_type) & ones >> (-last + WORD_BITS).to(word_type)
    keep = tl.where(first < last, keep, 0)

    address = lines.to(tl.int64)
    lead = (address.to(tl.int32) & WORD_BITS // 8 - 1) * 8
    words = (address & -WORD_BITS // 8).to(tl.pointer_type(word_type)) + lanes
    wanted = covered & (first < last)
    low = tl.load(words, wanted & (first + lead < WORD_BITS), other=0)
    high = tl.load(words + 1, wanted & (last + lead > WORD_BITS), other=0)
    # With no lead `high` is 0, so it needs no shift by a whole word, which is undefined.
    joined = low >> lead.to(word_type) | high << (-lead & WORD_BITS - 1).to(word_type)
    return _unpack(joined & keep, lines.dtype.element_ty)


@triton.jit
def _read_runs(
    pointer: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    time: tl.tensor,
    count: tl.tensor,
    CONFIG: tl.constexpr,
    MOST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Where time is the densest dimension, load each pixel's values at once and split them up."""
    offsets, live = locate(view, block, CONFIG, "time", 1)
    steps = tl.arange(0, MOST)[None, None, :]
    starts = whole_vectors(offsets + time * view.time, VECTOR)[:, :, None]
    if VECTOR > 1:
        places = aligned(pointer, VECTOR) + starts + steps
    else:
        places = pointer + tl.max_contiguous(
            starts + steps * view.time, (1, 1, min(MOST, SIDE_BY_SIDE))
        )
    runs = (tl.load(places, live[:, :, None] & (steps < count), other=0),)
    for level in tl.static_range(1, MOST):
        if level == len(runs):
            evens, odds = (), ()
            for i in tl.static_range(level):
                pairs = tl.reshape(runs[i], CONFIG.rows, CONFIG.cols, MOST // level // 2, 2)
                even, odd = tl.split(pairs)
                evens, odds = evens + (even,), odds + (odd,)
            runs = evens + odds
    frames = ()
    for i in tl.static_range(MOST):
        frames = frames + (tl.reshape(runs[i], CONFIG.rows, CONFIG.cols),)
    return frames


@triton.jit
def read(
    pointer: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    shifts: tl.tensor,
    time: tl.tensor,
    count: tl.tensor,
    CONFIG: tl.constexpr,
    MOST: tl.constexpr,
    ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
    EVICT: tl.constexpr = EVICT_NORMALLY,
) -> tl.tuple:
    """Read MOST frames from `time` on, and where each covers the block. Past `count` they are 0."""
    everywhere = tl.full((1, 1), True, tl.int1)
    if ALONG == "time":
        values = _read_runs(pointer, view, block, time, count, CONFIG, MOST, min(MOST, VECTOR))
        covers = (everywhere,) * MOST
    else:
        WORDS: tl.constexpr = ALONG == "words"
        STEP: tl.constexpr = 1 if WORDS else VECTOR
        if WORDS:
            offsets, live = locate(view, block, CONFIG, "nothing", 1)
        else:
            offsets, live = locate(view, block, CONFIG, ALONG, VECTOR)
        places = aligned(pointer, STEP) + offsets
        values, covers = (), ()
        for i in tl.static_range(MOST):
            offset, rows, first_col, last_col = (time + i) * view.time, live, 0, 0
            covered = everywhere
            if WORDS or shifts is not None:
                moved, rows, first_col, last_col = _cover(
                    view, block, shifts, time + i, CONFIG, ALONG
                )
                offset -= moved
            if shifts is not None:
                cols = _indices(CONFIG, ALONG)[1]
                covered = rows & (cols >= first_col) & (cols < last_col)
            shifted = places + whole_vectors(offset, STEP)
            if WORDS:
                value = _load_words(
                    shifted, rows & (i < count), first_col, last_col, CONFIG, VECTOR
                )
            else:
                value = tl.load(shifted, live & covered & (i < count), 0, eviction_policy=EVICT)
            values, covers = values + (reorder(value, ALONG),), covers + (reorder(covered, ALONG),)
    return values, covers


@triton.jit
def read_used(
    stack: tl.tuple,
    block: PixelBlock,
    time: tl.tensor,
    count: tl.tensor,
    CONFIG: tl.constexpr,
    MOST: tl.constexpr,
) -> tl.tuple:
    """As `read`, but gives where each frame is used. The values that are not used are 0."""
    frames, view, mask, mask_view, shifts = stack
    values, uses = read(
        frames, view, block, shifts, time, count, CONFIG, MOST, CONFIG.along, CONFIG.vector
    )
    if mask is not None and not CONFIG.mask_is_still:
        flags, _ = read(
            mask, mask_view, block, shifts, time, count, CONFIG, MOST,
            CONFIG.mask_along, CONFIG.mask_vector,
        )  # fmt: skip
        kept, used = (), ()
        for i in tl.static_range(MOST):
            kept = kept + (tl.where(flags[i] != 0, values[i], 0),)
            used = used + (uses[i] & (flags[i] != 0),)
        values, uses = kept, used
    return values, uses


@triton.jit
def unless_masked(
    stack: tl.tuple, block: PixelBlock, results: tl.tuple, otherwise: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """Apply a mask that is the same for all frames. It is read only once, after the frames."""
    _, _, mask, view, _ = stack
    if CONFIG.mask_is_still:
        flags, _ = read(
            mask, view, block, None, 0, 1, CONFIG, 1, CONFIG.mask_along, CONFIG.mask_vector
        )
        chosen = ()
        for i in tl.static_range(len(results)):
            chosen = chosen + (tl.where(flags[0] != 0, results[i], otherwise[i]),)
        results = chosen
    return results

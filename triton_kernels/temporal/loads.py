"""Reads and writes a program's block of pixels, each tensor in the order in which it lies.

A block is `FORM.rows` by `FORM.cols` elements, where a column is one channel of a pixel. A *view*
is a tensor's offset and its strides in time, outer, row, column and channel. `stack_forms.Form`
says what ALONG and VECTOR mean. A *stack* is the frames, their view, the mask, its view and the
shifts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import SIDE_BY_SIDE, whole_vectors

EVICT_NORMALLY, EVICT_FIRST, EVICT_LAST = map(tl.constexpr, ("", "evict_first", "evict_last"))


class Block(NamedTuple):
    """Where a block starts, and the sizes of the whole."""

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
def _indices(FORM: tl.constexpr, ALONG: tl.constexpr) -> tl.tuple:
    """Neighbouring threads take the last dimension, so that must be the densest."""
    if ALONG == "rows":
        indices = tl.arange(0, FORM.rows)[None, :], tl.arange(0, FORM.cols)[:, None]
    else:
        columns = tl.arange(0, 1 if ALONG == "nothing" else FORM.cols)
        indices = tl.arange(0, FORM.rows)[:, None], columns[None, :]
    return indices


@triton.jit
def turn(values: tl.tensor, ALONG: tl.constexpr) -> tl.tensor:
    """From a block's order to that of `locate`, or back."""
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
    view: tl.tuple, block: Block, FORM: tl.constexpr, ALONG: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """The offsets of the block's elements in frame 0, and which of them exist."""
    offset, _, outer_stride, row_stride, col_stride, channel_stride = view
    rows, cols = _indices(FORM, ALONG)
    row_room = _clamp(block.height - block.top, FORM.rows)
    col_room = _clamp(block.width - block.left, FORM.cols)
    plane = offset + block.outer * outer_stride
    down = (block.top + rows) * row_stride
    element = (block.left % FORM.channels).to(tl.int32) + cols
    across = (block.left // FORM.channels + element // FORM.channels) * col_stride
    across += element % FORM.channels * channel_stride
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
    view: tl.tuple,
    block: Block,
    shifts: tl.tensor,
    time: tl.tensor,
    FORM: tl.constexpr,
    ALONG: tl.constexpr,
) -> tl.tuple:
    """How far a frame moves in memory, the rows that it covers, and its run of columns.

    Shifted dimensions are short enough for 32-bit arithmetic.
    """
    _, _, outer_stride, row_stride, col_stride, _ = view
    rows, _ = _indices(FORM, ALONG)
    offset = 0
    covered = rows < _clamp(block.height - block.top, FORM.rows)
    first_col, last_col = 0, _clamp(block.width - block.left, FORM.cols)
    if FORM.outer_shift >= 0:
        moved = _shift(shifts, time, block.outers, FORM.outer_shift)
        offset += moved * outer_stride
        covered &= _within(block.outer.to(tl.int32) - moved, block.outers)
    if FORM.row_shift >= 0:
        moved = _shift(shifts, time, block.height, FORM.row_shift)
        offset += moved * row_stride
        covered &= _within(block.top.to(tl.int32) + rows - moved, block.height)
    if FORM.col_shift >= 0:
        moved = _shift(shifts, time, block.width // FORM.channels, FORM.col_shift)
        offset += moved.to(tl.int64) * (FORM.channels if ALONG == "words" else col_stride)
        first_col = moved * FORM.channels - block.left.to(tl.int32)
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
    FORM: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Dense rows at any alignment: a lane cuts its elements from two aligned words.

    It reads only words that hold one of them. The other elements are 0.
    """
    BITS: tl.constexpr = lines.dtype.element_ty.primitive_bitwidth
    WORD_BITS: tl.constexpr = VECTOR * BITS
    word_type: tl.constexpr = tl.core.get_int_dtype(WORD_BITS, False)
    lanes = tl.arange(0, FORM.cols // VECTOR)[None, :]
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
    view: tl.tuple,
    block: Block,
    time: tl.tensor,
    count: tl.tensor,
    FORM: tl.constexpr,
    MOST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Frames whose densest dimension is time: each pixel's run in one load, cut up afterwards."""
    offsets, live = locate(view, block, FORM, "time", 1)
    steps = tl.arange(0, MOST)[None, None, :]
    starts = whole_vectors(offsets + time * view[1], VECTOR)[:, :, None]
    if VECTOR > 1:
        places = aligned(pointer, VECTOR) + starts + steps
    else:
        places = pointer + tl.max_contiguous(
            starts + steps * view[1], (1, 1, min(MOST, SIDE_BY_SIDE))
        )
    runs = (tl.load(places, live[:, :, None] & (steps < count), other=0),)
    for level in tl.static_range(1, MOST):
        if level == len(runs):
            evens, odds = (), ()
            for i in tl.static_range(level):
                pairs = tl.reshape(runs[i], FORM.rows, FORM.cols, MOST // level // 2, 2)
                even, odd = tl.split(pairs)
                evens, odds = evens + (even,), odds + (odd,)
            runs = evens + odds
    frames = ()
    for i in tl.static_range(MOST):
        frames = frames + (tl.reshape(runs[i], FORM.rows, FORM.cols),)
    return frames


@triton.jit
def read(
    pointer: tl.tensor,
    view: tl.tuple,
    block: Block,
    shifts: tl.tensor,
    time: tl.tensor,
    count: tl.tensor,
    FORM: tl.constexpr,
    MOST: tl.constexpr,
    ALONG: tl.constexpr,
    VECTOR: tl.constexpr,
    EVICT: tl.constexpr = EVICT_NORMALLY,
) -> tl.tuple:
    """MOST frames from `time` on, of which all past `count` are 0, and where each one covers."""
    everywhere = tl.full((1, 1), True, tl.int1)
    if ALONG == "time":
        values = _read_runs(pointer, view, block, time, count, FORM, MOST, min(MOST, VECTOR))
        covers = (everywhere,) * MOST
    else:
        WORDS: tl.constexpr = ALONG == "words"
        STEP: tl.constexpr = 1 if WORDS else VECTOR
        if WORDS:
            offsets, live = locate(view, block, FORM, "nothing", 1)
        else:
            offsets, live = locate(view, block, FORM, ALONG, VECTOR)
        places = aligned(pointer, STEP) + offsets
        values, covers = (), ()
        for i in tl.static_range(MOST):
            offset, rows, first_col, last_col = (time + i) * view[1], live, 0, 0
            covered = everywhere
            if WORDS or shifts is not None:
                moved, rows, first_col, last_col = _cover(
                    view, block, shifts, time + i, FORM, ALONG
                )
                offset -= moved
            if shifts is not None:
                cols = _indices(FORM, ALONG)[1]
                covered = rows & (cols >= first_col) & (cols < last_col)
            shifted = places + whole_vectors(offset, STEP)
            if WORDS:
                value = _load_words(shifted, rows & (i < count), first_col, last_col, FORM, VECTOR)
            else:
                value = tl.load(shifted, live & covered & (i < count), 0, eviction_policy=EVICT)
            values, covers = values + (turn(value, ALONG),), covers + (turn(covered, ALONG),)
    return values, covers


@triton.jit
def read_used(
    stack: tl.tuple, block: Block, time: tl.tensor, FORM: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """COUNT frames, and where each is used. Elsewhere its values are 0."""
    frames, view, mask, mask_view, shifts = stack
    values, uses = read(
        frames, view, block, shifts, time, COUNT, FORM, COUNT, FORM.along, FORM.vector
    )
    if mask is not None and not FORM.mask_is_still:
        flags, _ = read(
            mask, mask_view, block, shifts, time, COUNT, FORM, COUNT,
            FORM.mask_along, FORM.mask_vector,
        )  # fmt: skip
        kept, used = (), ()
        for i in tl.static_range(COUNT):
            kept = kept + (tl.where(flags[i] != 0, values[i], 0),)
            used = used + (uses[i] & (flags[i] != 0),)
        values, uses = kept, used
    return values, uses


@triton.jit
def unless_masked(
    stack: tl.tuple, block: Block, results: tl.tuple, otherwise: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    """A mask that is the same for all frames is read once, after them."""
    _, _, mask, view, _ = stack
    if FORM.mask_is_still:
        flags, _ = read(mask, view, block, None, 0, 1, FORM, 1, FORM.mask_along, FORM.mask_vector)
        chosen = ()
        for i in tl.static_range(len(results)):
            chosen = chosen + (tl.where(flags[0] != 0, results[i], otherwise[i]),)
        results = chosen
    return results

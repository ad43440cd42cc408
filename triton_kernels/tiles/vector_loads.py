"""The tile kernel's inner loops for dense rows. Each gives `Moments` for each channel.

A lane reads one aligned vector from each of its rows, so every load is wide whatever the crop.
`by_words` takes bools and unsigned bytes, and with DRIFTS any step. `by_columns` takes the other
dtypes, and needs a step that keeps the alignment.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments, packed
from ..common.launch import load_vectors, whole_vectors
from ..common.moments import Moments


class Walk(NamedTuple):
    """Each lane's way through one tensor, in elements."""

    base: tl.tensor  # a 16-byte boundary
    offset: tl.tensor  # from there to `Lanes.column` in the lane's first row
    step: tl.tensor  # to the lane's next row


class Lanes(NamedTuple):
    """Which part of its piece each lane reads."""

    column: tl.tensor  # elements from the piece's left edge, before alignment moves it left
    span: tl.tensor  # elements across the piece
    steps: tl.tensor
    most_steps: tl.tensor
    # The view's ends as offsets, if a vector across them could leave the storage; else equal.
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _skip(walk: Walk, steps: tl.tensor) -> Walk:
    return Walk(walk.base, walk.offset + steps * walk.step, walk.step)


@triton.jit
def _vector_start(pixels: Walk, lanes: Lanes, VECTOR: tl.constexpr) -> tl.tensor:
    """Where a lane's aligned vector begins, from its piece's left edge."""
    return lanes.column - (pixels.offset.to(tl.int32) & (VECTOR - 1))


@triton.jit
def _overhangs(pixels: Walk, lanes: Lanes, steps: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Whether a vector crosses an end of the view, as only a lane's first and last can."""
    first = pixels.offset & -VECTOR
    return (steps > 0) & ((first < lanes.begin) | (first + VECTOR > lanes.end))


@triton.jit
def _vectors(walk: Walk, VECTOR: tl.constexpr) -> tl.tensor:
    return walk.base + whole_vectors(walk.offset, VECTOR)


@triton.jit
def _add_row(
    sums: Moments,
    values: tl.tensor,
    flags: tl.tensor,
    use: tl.tensor,
    readable: tl.tensor,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
) -> Moments:
    VECTOR: tl.constexpr = sums.total.shape[1]
    value = load_vectors(values, use & readable, VECTOR)
    if MASKED:
        use = load_vectors(flags, use & readable, VECTOR) != 0
        value = tl.where(use, value, tl.zeros_like(value))
    return moments.add(sums, value, use, STATS)


@triton.jit
def by_columns(
    pixels: Walk,
    mask: Walk,
    lanes: Lanes,
    GROUP: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    GUARDED: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> tl.tuple:
    """Each column of a vector keeps its own sums. Those outside the piece are dropped last."""
    dtype: tl.constexpr = pixels.base.dtype.element_ty
    start = _vector_start(pixels, lanes, VECTOR)
    position = (start[:, None] + tl.arange(0, VECTOR)[None, :]).to(tl.uint32)
    inside = position < lanes.span.to(tl.uint32)[:, None]
    steps = tl.where(start < lanes.span, lanes.steps, 0)
    sums = moments.start(position, dtype, MASKED, STATS, LOWEST, HIGHEST)

    skipped = tl.zeros_like(steps)
    if GUARDED:
        for last in range(2 * (lanes.begin < lanes.end).to(tl.int32)):
            at = last * (skipped + steps - 1)
            use = _overhangs(_skip(pixels, at), lanes, steps, VECTOR)
            values, flags = _vectors(_skip(pixels, at), VECTOR), _vectors(_skip(mask, at), VECTOR)
            sums = _add_row(sums, values, flags, use[:, None], inside, MASKED, STATS)
            steps -= use.to(tl.int32)
            skipped += use.to(tl.int32) * (1 - last)

    values, flags = _vectors(_skip(pixels, skipped), VECTOR), _vectors(_skip(mask, skipped), VECTOR)
    for done in range(0, lanes.most_steps, UNROLL):
        for i in tl.static_range(UNROLL):
            live = (i < steps - done)[:, None]
            sums = _add_row(sums, values, flags, live, True, MASKED, STATS)
            values += whole_vectors(pixels.step, VECTOR)
            flags += whole_vectors(mask.step, VECTOR)

    if dtype.is_int() and dtype.primitive_bitwidth == 16 and GROUP * VECTOR > 128:
        sums = Moments(sums[0], sums[1], sums.total.to(tl.int64), sums[3], sums[4], sums[5])
    results = ()
    for channel in tl.static_range(CHANNELS):
        chosen = inside & (position % PIXEL_STRIDE == channel)
        results += (moments.reduce(sums, chosen, GROUP, STATS, LOWEST, HIGHEST),)
    return results


@triton.jit
def _load_words(
    starts: tl.tensor, use: tl.tensor, readable: tl.tensor, BYTEWISE: tl.constexpr
) -> tl.tensor:
    """Each lane's vector as words; with BYTEWISE only the bytes chosen in `readable`."""
    WORDS: tl.constexpr = readable.shape[1]
    if BYTEWISE:
        first = starts[:, None] + 4 * tl.arange(0, WORDS)[None, :]
        words = tl.zeros(first.shape, tl.int32)
        for i in tl.static_range(4):
            chosen = use[:, None] & (readable >> 8 * i & 1 != 0)
            words |= tl.load(first + i, chosen, other=0).to(tl.int32) << 8 * i
    else:
        words = load_vectors(starts.to(tl.pointer_type(tl.int32)), use[:, None], WORDS)
    return words


@triton.jit
def _choices(
    start: tl.tensor,
    span: tl.tensor,
    VECTOR: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    choices = ()
    for channel in tl.static_range(CHANNELS):
        choices += (packed.choose(start, span, channel, PIXEL_STRIDE, VECTOR),)
    return choices


@triton.jit
def _add_words(
    sums: tl.tuple,
    values: tl.tensor,
    flags: tl.tensor,
    choices: tl.tuple,
    use: tl.tensor,
    BYTEWISE: tl.constexpr,
    BOOL: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    chosen = choices[0]
    for channel in tl.static_range(1, len(choices)):
        chosen |= choices[channel]
    words = _load_words(values, use, chosen, BYTEWISE)
    if BOOL:
        words = packed.nonzero(words)
    added = ()
    for channel in tl.static_range(len(choices)):
        choice, live = choices[channel], use[:, None]
        if MASKED:  # a row that is not loaded has no flags
            choice, live = choice & packed.nonzero(_load_words(flags, use, chosen, BYTEWISE)), True
        added += (packed.add(sums[channel], words, choice, live, STATS, ARCH),)
    return added


@triton.jit
def by_words(
    pixels: Walk,
    mask: Walk,
    lanes: Lanes,
    GROUP: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    GUARDED: tl.constexpr,
    DRIFTS: tl.constexpr,
    PIXEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BOOL: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Bytes outside the piece or the channel are dropped as they are added, four at a time."""
    span, steps = lanes.span, lanes.steps
    start = _vector_start(pixels, lanes, VECTOR)
    if not DRIFTS:
        steps = tl.where(start < span, steps, 0)
    choices = _choices(start, span, VECTOR, PIXEL_STRIDE, CHANNELS)
    sums = ()
    for channel in tl.static_range(CHANNELS):
        sums += (packed.start(choices[channel]),)

    if GUARDED:
        skipped = tl.zeros_like(steps)
        for last in range(2 * (lanes.begin < lanes.end).to(tl.int32)):
            at = last * (skipped + steps - 1)
            edge = _skip(pixels, at)
            use = _overhangs(edge, lanes, steps, VECTOR)
            values, flags = _vectors(edge, VECTOR), _vectors(_skip(mask, at), VECTOR)
            own = _choices(_vector_start(edge, lanes, VECTOR), span, VECTOR, PIXEL_STRIDE, CHANNELS)
            sums = _add_words(sums, values, flags, own, use, True, BOOL, MASKED, STATS, ARCH)
            steps -= use.to(tl.int32)
            skipped += use.to(tl.int32) * (1 - last)
        pixels, mask = _skip(pixels, skipped), _skip(mask, skipped)

    offset, mask_offset = pixels.offset, mask.offset
    values, flags = _vectors(pixels, VECTOR), _vectors(mask, VECTOR)
    for done in range(0, lanes.most_steps, UNROLL):
        for i in tl.static_range(UNROLL):
            live = i < steps - done
            if DRIFTS:
                values = pixels.base + whole_vectors(offset, VECTOR)
                flags = mask.base + whole_vectors(mask_offset, VECTOR)
                start = lanes.column - (offset.to(tl.int32) & (VECTOR - 1))
                choices = _choices(start, span, VECTOR, PIXEL_STRIDE, CHANNELS)
                live &= start < span
                offset += pixels.step
                mask_offset += mask.step
            sums = _add_words(sums, values, flags, choices, live, False, BOOL, MASKED, STATS, ARCH)
            values += whole_vectors(pixels.step, VECTOR)
            flags += whole_vectors(mask.step, VECTOR)

    results = ()
    for channel in tl.static_range(CHANNELS):
        words = packed.finish(sums[channel], 1 if BOOL else 255)
        results += (moments.reduce(words, True, GROUP, STATS, 0, 255),)
    return results

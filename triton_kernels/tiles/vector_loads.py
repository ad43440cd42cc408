"""Reads a subtile of dense rows with wide, aligned loads.

Each lane loads one aligned vector from each of its rows, so loads are wide whatever the crop. A
vector can reach past the subtile's edges, and those elements do not count. `read_words` takes
bools and unsigned bytes. `read_elements` takes the other dtypes, and needs a pitch that keeps the
alignment. Both return one result for each channel; `subtiles.py` describes the reduction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import packed
from ..common.launch import load_vectors, whole_vectors


class VectorSource(NamedTuple):
    """Where each lane reads the frames or the mask. Distances count elements."""

    base: tl.tensor  # a 16-byte boundary
    offset: tl.tensor  # from there to `LaneBounds.column` in the lane's first row
    step: tl.tensor  # to the lane's next row


class LaneBounds(NamedTuple):
    """Which part of its subtile each lane reads."""

    column: tl.tensor  # elements from the subtile's left edge, before alignment moves it left
    span: tl.tensor  # elements across the subtile
    steps: tl.tensor  # rows that the lane reads
    most_steps: tl.tensor
    # The offsets of the frames' two ends if a load across them could leave the storage, or equal.
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _skip(source: VectorSource, steps: tl.tensor) -> VectorSource:
    return VectorSource(source.base, source.offset + steps * source.step, source.step)


@triton.jit
def _vector_start(pixels: VectorSource, bounds: LaneBounds, VECTOR: tl.constexpr) -> tl.tensor:
    """Where a lane's aligned vector begins, from its subtile's left edge."""
    return bounds.column - (pixels.offset.to(tl.int32) & (VECTOR - 1))


@triton.jit
def _overhangs(
    pixels: VectorSource, bounds: LaneBounds, steps: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """Whether a vector crosses an end of the frames. Only a lane's first and last can."""
    first = pixels.offset & -VECTOR
    return (steps > 0) & ((first < bounds.begin) | (first + VECTOR > bounds.end))


@triton.jit
def _pointers(source: VectorSource, VECTOR: tl.constexpr) -> tl.tensor:
    return source.base + whole_vectors(source.offset, VECTOR)


@triton.jit
def _load_row(
    values: tl.tensor, flags: tl.tensor, use: tl.tensor, readable: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """A vector for each lane, which is 0 where it is not used, and where it is used."""
    value = load_vectors(values, use & readable, CONFIG.vector)
    if CONFIG.masked:
        use = load_vectors(flags, use & readable, CONFIG.vector) != 0
        value = tl.where(use, value, tl.zeros_like(value))
    return value, use


@triton.jit
def read_elements(
    pixels: VectorSource,
    mask: VectorSource,
    bounds: LaneBounds,
    context: tl.tuple,
    START: tl.constexpr,
    ADD: tl.constexpr,
    FINISH: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Each column of a vector keeps its own state, and the channels are told apart at the end."""
    VECTOR: tl.constexpr = CONFIG.vector
    start = _vector_start(pixels, bounds, VECTOR)
    position = (start[:, None] + tl.arange(0, VECTOR)[None, :]).to(tl.uint32)
    inside = position < bounds.span.to(tl.uint32)[:, None]
    steps = tl.where(start < bounds.span, bounds.steps, 0)
    state = START(position, pixels.base.dtype.element_ty, context, CONFIG)

    skipped = tl.zeros_like(steps)
    if CONFIG.guarded:  # a first or last vector that overhangs is read an element at a time
        for last in range(2 * (bounds.begin < bounds.end).to(tl.int32)):
            at = last * (skipped + steps - 1)
            overhangs = _overhangs(_skip(pixels, at), bounds, steps, VECTOR)
            values, flags = _pointers(_skip(pixels, at), VECTOR), _pointers(_skip(mask, at), VECTOR)
            edge, edge_use = _load_row(values, flags, overhangs[:, None], inside, CONFIG)
            state = ADD(state, (edge,), (edge_use,), inside, CONFIG, ARCH)
            steps -= overhangs.to(tl.int32)
            skipped += overhangs.to(tl.int32) * (1 - last)

    values = _pointers(_skip(pixels, skipped), VECTOR)
    flags = _pointers(_skip(mask, skipped), VECTOR)
    for done in range(0, bounds.most_steps, CONFIG.unroll):
        for i in tl.static_range(CONFIG.unroll):
            value, use = _load_row(values, flags, (i < steps - done)[:, None], True, CONFIG)
            state = ADD(state, (value,), (use,), inside, CONFIG, ARCH)
            values += whole_vectors(pixels.step, VECTOR)
            flags += whole_vectors(mask.step, VECTOR)

    results = ()
    for channel in tl.static_range(CONFIG.channels):
        results += (FINISH(state, inside & (position % CONFIG.pixel_stride == channel), CONFIG),)
    return results


@triton.jit
def _load_words(
    starts: tl.tensor, use: tl.tensor, readable: tl.tensor, BYTEWISE: tl.constexpr
) -> tl.tensor:
    """Each lane's vector as words. With BYTEWISE, only the bytes that `readable` chooses."""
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
def _channel_bytes(start: tl.tensor, span: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """For each channel, which bytes of a lane's vector are its pixels within the subtile."""
    choices = ()
    for channel in tl.static_range(CONFIG.channels):
        choices += (packed.choose(start, span, channel, CONFIG.pixel_stride, CONFIG.vector),)
    return choices


@triton.jit
def _add_word_row(
    states: tl.tuple,
    values: tl.tensor,
    flags: tl.tensor,
    choices: tl.tuple,
    use: tl.tensor,
    BYTEWISE: tl.constexpr,
    ADD: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    chosen = choices[0]
    for channel in tl.static_range(1, len(choices)):
        chosen |= choices[channel]
    words = _load_words(values, use, chosen, BYTEWISE)
    if CONFIG.highest == 1:
        words = packed.nonzero(words)
    added = ()
    for channel in tl.static_range(len(choices)):
        choice, live = choices[channel], use[:, None]
        if CONFIG.masked:  # a row that is not loaded has no flags
            choice, live = choice & packed.nonzero(_load_words(flags, use, chosen, BYTEWISE)), True
        added += (ADD(states[channel], (words,), (choice,), live, CONFIG, ARCH),)
    return added


@triton.jit
def read_words(
    pixels: VectorSource,
    mask: VectorSource,
    bounds: LaneBounds,
    context: tl.tuple,
    START: tl.constexpr,
    ADD: tl.constexpr,
    FINISH: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Each channel keeps its own state, and takes its bytes from every word."""
    VECTOR: tl.constexpr = CONFIG.vector
    span, steps = bounds.span, bounds.steps
    start = _vector_start(pixels, bounds, VECTOR)
    if not CONFIG.drifts:
        steps = tl.where(start < span, steps, 0)
    choices = _channel_bytes(start, span, CONFIG)
    states = ()
    for channel in tl.static_range(CONFIG.channels):
        states += (START(choices[channel], tl.uint8, context, CONFIG),)

    if CONFIG.guarded:  # a first or last vector that overhangs is read a byte at a time
        skipped = tl.zeros_like(steps)
        for last in range(2 * (bounds.begin < bounds.end).to(tl.int32)):
            at = last * (skipped + steps - 1)
            edge = _skip(pixels, at)
            use = _overhangs(edge, bounds, steps, VECTOR)
            values, flags = _pointers(edge, VECTOR), _pointers(_skip(mask, at), VECTOR)
            own = _channel_bytes(_vector_start(edge, bounds, VECTOR), span, CONFIG)
            states = _add_word_row(states, values, flags, own, use, True, ADD, CONFIG, ARCH)
            steps -= use.to(tl.int32)
            skipped += use.to(tl.int32) * (1 - last)
        pixels, mask = _skip(pixels, skipped), _skip(mask, skipped)

    offset, mask_offset = pixels.offset, mask.offset
    values, flags = _pointers(pixels, VECTOR), _pointers(mask, VECTOR)
    for done in range(0, bounds.most_steps, CONFIG.unroll):
        for i in tl.static_range(CONFIG.unroll):
            live = i < steps - done
            if CONFIG.drifts:  # each row is aligned in its own way
                values = pixels.base + whole_vectors(offset, VECTOR)
                flags = mask.base + whole_vectors(mask_offset, VECTOR)
                start = bounds.column - (offset.to(tl.int32) & (VECTOR - 1))
                choices = _channel_bytes(start, span, CONFIG)
                live &= start < span
                offset += pixels.step
                mask_offset += mask.step
            states = _add_word_row(states, values, flags, choices, live, False, ADD, CONFIG, ARCH)
            values += whole_vectors(pixels.step, VECTOR)
            flags += whole_vectors(mask.step, VECTOR)

    results = ()
    for channel in tl.static_range(CONFIG.channels):
        results += (FINISH(states[channel], True, CONFIG),)
    return results

"""The tile kernel's inner loop for all that wide, aligned loads do not suit.

A piece is cut into *units*: one pixel, or a word's four, in each of `FORM.depth` rows. Its lanes
take the units in turn, row after row, so none is idle whatever the piece's width. A lane keeps one
set of sums for each channel. `tile_jobs.Gather` describes the choices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments, packed
from ..common.launch import scale
from ..common.moments import Moments


class Source(NamedTuple):
    """A piece's corner in one tensor, and that tensor's strides."""

    corner: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    channels: tl.tensor


class Turns(NamedTuple):
    """How lanes go through units. `down` and `right` are a turn's step, in rows and pixels."""

    row: tl.tensor
    col: tl.tensor
    down: tl.tensor
    right: tl.tensor
    wrap: tl.tensor  # the width after which a lane goes on in the next units' rows
    count: tl.tensor


@triton.jit
def take_turns(
    member: tl.tensor,
    across: tl.tensor,
    per_across: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> Turns:
    """For the GROUP members of a piece that is `across` units wide."""
    row, down = scale(member, per_across), scale(tl.full((), GROUP, tl.int32), per_across)
    col, right = member - row * across, GROUP - down * across
    return Turns(
        row * FORM.depth,
        col * FORM.run,
        down * FORM.depth,
        right * FORM.run,
        across * FORM.run,
        count,
    )


@triton.jit
def _elements(
    places: tl.tensor, stride: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    values = ()
    for channel in tl.static_range(CHANNELS):
        values += (tl.load(places + channel * stride, live, other=0),)
    return values


@triton.jit
def _words(
    places: tl.tensor,
    pixels: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """For each channel a word of four pixels' bytes. Only the first `pixels` mean anything.

    It loads the aligned words that hold those, and no others.
    """
    address = places.to(tl.int64)
    lead = address.to(tl.int32) & 3
    first = (address & -4).to(tl.pointer_type(tl.int32))
    reach = tl.where(pixels > 0, lead + (pixels - 1) * STRIDE + CHANNELS, 0)
    loaded = ()
    for i in tl.static_range((3 * STRIDE + CHANNELS + 6) // 4):
        loaded += (tl.load(first + i, reach > 4 * i, other=0),)
    run = ()
    for i in tl.static_range(STRIDE):  # bytes from past the last word are never picked
        run += (packed.join(loaded[i], loaded[(i + 1) % len(loaded)], lead),)
    words = ()
    for channel in tl.static_range(CHANNELS):
        words += (packed.every(run, channel, ARCH),)
    return words


@triton.jit
def _read(
    source: Source,
    places: tl.tensor,
    pixels: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """One row of a unit, by channel. A STRIDE of 0 is a mask whose words cannot be loaded."""
    if FORM.run == 1:
        values = _elements(places, source.channels, pixels > 0, CHANNELS)
    elif STRIDE > 0:
        values = _words(places, pixels, STRIDE, CHANNELS, ARCH)
    else:
        values = (tl.zeros_like(pixels),) * CHANNELS
        for i in tl.static_range(FORM.run):
            more = _elements(places + i * source.cols, source.channels, pixels > i, CHANNELS)
            joined = ()
            for channel in tl.static_range(CHANNELS):
                joined += (values[channel] | more[channel].to(tl.int32) << 8 * i,)
            values = joined
    return values


@triton.jit
def _turn(
    words: tl.tuple, flags: tl.tuple, pixels: tl.tuple, CHANNEL: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """From a word of channels for each pixel, a word of one channel for every four pixels."""
    turned, joined, counts = (), (), ()
    for first in tl.static_range(0, len(words), 4):
        flag, count = tl.zeros_like(words[0]), tl.zeros_like(words[0])
        for i in tl.static_range(4):
            flag |= flags[first + i].to(tl.int32) << 8 * i
            count += (pixels[first + i] > 0).to(tl.int32)
        turned += (packed.every(words[first : first + 4], CHANNEL, ARCH),)
        joined, counts = joined + (flag,), counts + (count,)
    return turned, joined, counts


@triton.jit
def _add_around_pivot(sums: Moments, values: tl.tuple, uses: tl.tuple) -> Moments:
    """As `moments.add`, with few selections: the pivot stands in for values that are not used.

    It has the values' dtype. The extremes mean nothing until there is a count.
    """
    count, pivot, total, squares, low, high = sums
    some = tl.zeros_like(values[0])
    for i in tl.static_range(len(values)):
        some = tl.where(uses[i], values[i], some)
    fresh = count == 0
    pivot = tl.where(fresh, some.to(pivot.dtype), pivot)
    low, high = tl.where(fresh, pivot, low), tl.where(fresh, pivot, high)
    for i in tl.static_range(len(values)):
        value = tl.where(uses[i], values[i].to(pivot.dtype), pivot)
        term = value.to(tl.float64) - pivot.to(tl.float64)
        count, total, squares = count + uses[i].to(tl.int32), total + term, squares + term * term
        low = tl.minimum(low, value, tl.PropagateNan.ALL)
        high = tl.maximum(high, value, tl.PropagateNan.ALL)
    return Moments(count, pivot, total, squares, low, high)


@triton.jit
def _add_elements(
    sums: Moments,
    values: tl.tuple,
    flags: tl.tuple,
    pixels: tl.tuple,
    BOOL: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
) -> Moments:
    uses = ()
    for i in tl.static_range(len(values)):
        uses += (flags[i] != 0 if MASKED else pixels[i] > 0,)
    before = sums.total
    if before.dtype.is_floating():  # a turn is summed by itself, so that the total rounds once
        sums = Moments(sums[0], sums[1], tl.zeros_like(before), sums[3], sums[4], sums[5])
    if STATS and before.dtype.is_floating():
        sums = _add_around_pivot(sums, values, uses)
    else:
        for i in tl.static_range(len(values)):
            value = values[i] != 0 if BOOL else values[i]
            if MASKED:
                value = tl.where(uses[i], value, tl.zeros_like(value))
            sums = moments.add(sums, value, uses[i], STATS)
    if before.dtype.is_floating():
        sums = Moments(sums[0], sums[1], sums.total + before, sums[3], sums[4], sums[5])
    return sums


@triton.jit
def _add_words(
    sums: Moments,
    words: tl.tuple,
    flags: tl.tuple,
    pixels: tl.tuple,
    BOOL: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    for i in tl.static_range(len(words)):
        choice = packed.first(pixels[i])
        if MASKED:
            choice &= packed.nonzero(flags[i])
        word = packed.nonzero(words[i]) if BOOL else words[i]
        sums = packed.add(sums, word, choice, True, STATS, ARCH)
    return sums


@triton.jit
def by_units(
    frames: Source,
    mask: Source,
    turns: Turns,
    rows: tl.tensor,
    cols: tl.tensor,
    FORM: tl.constexpr,
    GROUP: tl.constexpr,
    UNROLL: tl.constexpr,
    CHANNELS: tl.constexpr,
    BOOL: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """A tuple of `Moments`, one for each channel of a piece of `rows` by `cols` pixels."""
    PACKED: tl.constexpr = FORM.run > 1 or FORM.channel_words
    if not PACKED:  # with room for statistics, which puts sums of floats in float64
        empty = moments.start(rows, frames.corner.dtype.element_ty, True, True, LOWEST, HIGHEST)
        empty = Moments(empty[0], tl.zeros_like(empty.low), empty[2], empty[3], empty[4], empty[5])
    else:
        empty = packed.start(rows)
    sums = (empty,) * CHANNELS
    FLAGS: tl.constexpr = 1 if FORM.mask_is_shared else CHANNELS

    col, rows_left = turns.col, rows - turns.row
    values = frames.corner + turns.row * frames.rows + col * frames.cols
    flags = mask.corner + turns.row * mask.rows + col * mask.cols
    step = turns.down * frames.rows + turns.right * frames.cols
    mask_step = turns.down * mask.rows + turns.right * mask.cols
    wrapped_step = step + FORM.depth * frames.rows - turns.wrap * frames.cols
    wrapped_mask_step = mask_step + FORM.depth * mask.rows - turns.wrap * mask.cols
    for _ in range(0, turns.count, UNROLL):
        found, used, counts = (), (), ()
        for _unit in tl.static_range(UNROLL):
            width = tl.minimum(cols - col, FORM.run)
            for row in tl.static_range(FORM.depth):
                pixels = tl.where(rows_left > row, width, 0)
                places = values + row * frames.rows
                if FORM.channel_words:
                    word = tl.load(places.to(tl.pointer_type(tl.int32)), pixels > 0, other=0)
                    unit = (word,) * CHANNELS
                else:
                    unit = _read(frames, places, pixels, FORM.stride, CHANNELS, FORM, ARCH)
                found, counts = found + unit, counts + (pixels,)
                if MASKED:
                    places = flags + row * mask.rows
                    unit = _read(mask, places, pixels, FORM.mask_stride, FLAGS, FORM, ARCH)
                used += unit[:FLAGS]
            col += turns.right
            wraps = col >= turns.wrap
            col = tl.where(wraps, col - turns.wrap, col)
            rows_left -= tl.where(wraps, turns.down + FORM.depth, turns.down)
            values += tl.where(wraps, wrapped_step, step)
            flags += tl.where(wraps, wrapped_mask_step, mask_step)
        added = ()
        for channel in tl.static_range(CHANNELS):
            own, own_flags = found[channel::CHANNELS], used[channel % FLAGS :: FLAGS]
            sizes = counts
            if FORM.channel_words:
                own, own_flags, sizes = _turn(own, own_flags, counts, channel, ARCH)
            if PACKED:
                more = _add_words(sums[channel], own, own_flags, sizes, BOOL, MASKED, STATS, ARCH)
            else:
                more = _add_elements(sums[channel], own, own_flags, sizes, BOOL, MASKED, STATS)
            added += (more,)
        sums = added

    results = ()
    for channel in tl.static_range(CHANNELS):
        lane = sums[channel]
        if PACKED:
            lane = packed.finish(lane, 1 if BOOL else 255)
        lane = Moments(lane[0], lane.pivot.to(lane.total.dtype), lane[2], lane[3], lane[4], lane[5])
        if frames.corner.dtype.element_ty.primitive_bitwidth == 16 and GROUP > 4:
            lane = moments.widen(lane)
        column = Moments(*[field[:, None] for field in lane])
        counted = column.count > 0 if STATS and lane.total.dtype.is_floating() else True
        results += (moments.reduce(column, counted, GROUP, STATS, LOWEST, HIGHEST, FORM.apart),)
    return results

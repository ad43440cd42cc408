"""Reads a subtile of any layout, a pixel or a word at a time.

The subtile is cut into units, which are one or four pixels wide and a few rows high. Its lanes take
the units in reading order, so none is idle whatever the subtile's width. Each lane keeps one state
for each channel; `subtiles.py` describes the reduction.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import packed
from ..common.launch import scale


class GatherSource(NamedTuple):
    """A subtile's corner in the frames or the mask, and that tensor's strides."""

    corner: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    channels: tl.tensor


class LanePath(NamedTuple):
    """Where a lane starts in its subtile and how it moves on, in pixels."""

    row: tl.tensor
    col: tl.tensor
    down: tl.tensor
    right: tl.tensor
    wrap: tl.tensor  # the width after which a lane goes on in the next row of units
    steps: tl.tensor


@triton.jit
def find_path(
    lane: tl.tensor,
    across: tl.tensor,
    per_across: tl.tensor,
    steps: tl.tensor,
    CONFIG: tl.constexpr,
) -> LanePath:
    """For a subtile that is `across` units wide."""
    row, down = scale(lane, per_across), scale(tl.full((), CONFIG.lanes, tl.int32), per_across)
    col, right = lane - row * across, CONFIG.lanes - down * across
    HEIGHT: tl.constexpr = CONFIG.unit_height
    WIDTH: tl.constexpr = CONFIG.unit_width
    return LanePath(row * HEIGHT, col * WIDTH, down * HEIGHT, right * WIDTH, across * WIDTH, steps)


@triton.jit
def _load_elements(
    places: tl.tensor, stride: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    values = ()
    for channel in tl.static_range(CHANNELS):
        values += (tl.load(places + channel * stride, live, other=0),)
    return values


@triton.jit
def _load_words(
    places: tl.tensor,
    pixels: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """For each channel, a word with the bytes of four pixels. Only the first `pixels` are valid.

    It loads the aligned words that hold those bytes, and no others.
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
def _load_unit_row(
    source: GatherSource,
    places: tl.tensor,
    pixels: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """One value for each channel. With a STRIDE of 0, a word is put together from single bytes."""
    if CONFIG.unit_width == 1:
        values = _load_elements(places, source.channels, pixels > 0, CHANNELS)
    elif STRIDE > 0:
        values = _load_words(places, pixels, STRIDE, CHANNELS, ARCH)
    else:
        values = (tl.zeros_like(pixels),) * CHANNELS
        for i in tl.static_range(CONFIG.unit_width):
            more = _load_elements(places + i * source.cols, source.channels, pixels > i, CHANNELS)
            joined = ()
            for channel in tl.static_range(CHANNELS):
                joined += (values[channel] | more[channel].to(tl.int32) << 8 * i,)
            values = joined
    return values


@triton.jit
def _transpose_bytes(
    words: tl.tuple, flags: tl.tuple, pixels: tl.tuple, CHANNEL: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """From a word of channels for each pixel, make a word of one channel for every four pixels."""
    picked, joined, counts = (), (), ()
    for first in tl.static_range(0, len(words), 4):
        flag, count = tl.zeros_like(words[0]), tl.zeros_like(words[0])
        for i in tl.static_range(4):
            flag |= flags[first + i].to(tl.int32) << 8 * i
            count += (pixels[first + i] > 0).to(tl.int32)
        picked += (packed.every(words[first : first + 4], CHANNEL, ARCH),)
        joined, counts = joined + (flag,), counts + (count,)
    return picked, joined, counts


@triton.jit
def _decode(loaded: tl.tuple, flags: tl.tuple, pixels: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """The `values` and `uses` that a reduction takes."""
    values, uses = (), ()
    for i in tl.static_range(len(loaded)):
        value = loaded[i]
        if CONFIG.packed:
            use = packed.first(pixels[i])
            if CONFIG.masked:
                use &= packed.nonzero(flags[i])
            if CONFIG.highest == 1:
                value = packed.nonzero(value)
        else:
            use = flags[i] != 0 if CONFIG.masked else pixels[i] > 0
            if CONFIG.highest == 1:
                value = value != 0
        values, uses = values + (value,), uses + (use,)
    return values, uses


@triton.jit
def read_units(
    frames: GatherSource,
    mask: GatherSource,
    path: LanePath,
    rows: tl.tensor,
    cols: tl.tensor,
    context: tl.tuple,
    START: tl.constexpr,
    ADD: tl.constexpr,
    FINISH: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """Returns one result for each channel of a subtile of `rows` by `cols` pixels."""
    CHANNELS: tl.constexpr = CONFIG.channels
    FLAGS: tl.constexpr = 1 if CONFIG.mask_is_shared else CHANNELS
    HEIGHT: tl.constexpr = CONFIG.unit_height
    states = (START(rows, frames.corner.dtype.element_ty, context, CONFIG),) * CHANNELS

    col, rows_left = path.col, rows - path.row
    values = frames.corner + path.row * frames.rows + col * frames.cols
    flags = mask.corner + path.row * mask.rows + col * mask.cols
    step = path.down * frames.rows + path.right * frames.cols
    mask_step = path.down * mask.rows + path.right * mask.cols
    wrapped_step = step + HEIGHT * frames.rows - path.wrap * frames.cols
    wrapped_mask_step = mask_step + HEIGHT * mask.rows - path.wrap * mask.cols
    for _ in range(0, path.steps, CONFIG.unroll):
        found, used, counts = (), (), ()
        for _unit in tl.static_range(CONFIG.unroll):
            width = tl.minimum(cols - col, CONFIG.unit_width)
            for row in tl.static_range(HEIGHT):
                pixels = tl.where(rows_left > row, width, 0)
                places = values + row * frames.rows
                if CONFIG.channel_words:
                    word = tl.load(places.to(tl.pointer_type(tl.int32)), pixels > 0, other=0)
                    unit = (word,) * CHANNELS
                else:
                    unit = _load_unit_row(
                        frames, places, pixels, CONFIG.word_stride, CHANNELS, CONFIG, ARCH
                    )
                found, counts = found + unit, counts + (pixels,)
                if CONFIG.masked:
                    places = flags + row * mask.rows
                    unit = _load_unit_row(
                        mask, places, pixels, CONFIG.mask_word_stride, FLAGS, CONFIG, ARCH
                    )
                used += unit[:FLAGS]
            col += path.right
            wraps = col >= path.wrap
            col = tl.where(wraps, col - path.wrap, col)
            rows_left -= tl.where(wraps, path.down + HEIGHT, path.down)
            values += tl.where(wraps, wrapped_step, step)
            flags += tl.where(wraps, wrapped_mask_step, mask_step)
        added = ()
        for channel in tl.static_range(CHANNELS):
            own, sizes = found[channel::CHANNELS], counts
            own_flags = used if CONFIG.mask_is_shared else used[channel::CHANNELS]
            if CONFIG.channel_words:
                own, own_flags, sizes = _transpose_bytes(own, own_flags, counts, channel, ARCH)
            own, uses = _decode(own, own_flags, sizes, CONFIG)
            added += (ADD(states[channel], own, uses, True, CONFIG, ARCH),)
        states = added

    results = ()
    for channel in tl.static_range(CHANNELS):
        results += (FINISH(states[channel], True, CONFIG),)
    return results

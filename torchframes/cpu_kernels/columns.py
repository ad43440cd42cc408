"""Running statistics for each column of a strip of rows, held in scratch memory.

Rows are added a vector at a time, whatever the tiles' edges are. Cutting the columns into tiles
comes afterwards, once for many rows.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numba.core import types

from .compiler import Constants, inline
from .dtypes import Pixel, decode, pixel_of, rank
from .moments import Moments, value_of
from .pointers import load, prefetch, store
from .vectors import (
    Number,
    convert,
    full,
    lane_max,
    lane_min,
    lane_numbers,
    lane_sum,
    maximum,
    minimum,
    where,
)

MAX_ROWS = 256  # that the narrow sums of a column hold
MAX_BYTES = 8192  # of one row of a strip; its columns stay in cache, and their sum in `span_total`
FOLD_LANES = 8
PREFETCH_BYTES = 256  # how far ahead a long row is fetched


@dataclass(frozen=True)
class Reduction(Constants):
    """Everything that a compiled reduction depends on."""

    pixel: Pixel
    stats: bool
    masked: bool
    pixel_stride: int  # columns for each pixel: its channels, and gaps
    pivoted: bool
    lanes: int
    total: Number  # of one column
    squares: Number
    span_total: Number  # of many columns
    wide: Number  # of anything more
    mean: Number


@functools.cache
def reduction_of(dtype: torch.dtype, stats: bool, masked: bool, pixel_stride: int) -> Reduction:
    pixel = pixel_of(dtype)
    wide: Number = types.int64 if pixel.exact else types.float64
    total = squares = span_total = wide
    lanes = 8 if stats else 16
    if pixel.exact:
        width = 8 * pixel.itemsize
        total = types.Integer.from_bitwidth(2 * width, signed=dtype.is_signed)
        squares = span_total = types.Integer.from_bitwidth(4 * width)
        lanes = (32 if stats else 64) // pixel.itemsize
    mean = types.float64 if dtype == torch.float64 else types.float32
    pivoted = stats and not pixel.exact
    return Reduction(
        pixel, stats, masked, pixel_stride, pivoted, lanes, total, squares, span_total, wide, mean
    )


class Columns(NamedTuple):
    """The address of each field of `Moments`, with one element a column."""

    counts: int
    pivots: int
    totals: int
    squares: int
    lows: int
    highs: int


def column_bytes(how: Reduction) -> Columns:
    """The bytes that one column takes in each field."""
    return Columns(
        counts=2 * how.masked,
        pivots=8 * how.pivoted,
        totals=how.total.bitwidth // 8,
        squares=how.squares.bitwidth // 8 * how.stats,
        lows=how.pixel.itemsize * how.stats,
        highs=how.pixel.itemsize * how.stats,
    )


@inline
def add_rows(
    how: Reduction,
    columns: Columns,
    pixels: int,
    pitch: int,
    flags: int,
    flag_pitch: int,
    height: int,
    width: int,
    ahead: int,
    first: bool,
    last: bool,
) -> None:
    """Add `height` rows, `pitch` elements apart, and prefetch those `ahead` elements on.

    `width` is at least one vector. `first` and `last` mark the ends of a strip.
    """
    pixel = how.pixel
    slot = 0
    while slot < width:
        # The last vector moves left so as to end with the row. Its sums have a slot of their own.
        column = min(slot, width - how.lanes)
        count = full(0, types.int16, how.lanes)
        pivot = total = full(0, how.total, how.lanes)
        squares = full(0, how.squares, how.lanes)
        low = full(pixel.highest, pixel.bits, how.lanes)
        high = full(pixel.lowest, pixel.bits, how.lanes)
        if not first:
            total = load(columns.totals, slot, how.total, how.lanes)
            if how.masked:
                count = load(columns.counts, slot, types.int16, how.lanes)
            if how.pivoted:
                pivot = load(columns.pivots, slot, how.total, how.lanes)
            if how.stats:
                squares = load(columns.squares, slot, how.squares, how.lanes)
                low = load(columns.lows, slot, pixel.bits, how.lanes)
                high = load(columns.highs, slot, pixel.bits, how.lanes)
        elif how.pivoted and not how.masked:
            pivot = decode(pixel, load(pixels, column, pixel.bits, how.lanes), how.total)

        for row in range(height):
            prefetch(pixels, row * pitch + column + ahead, pixel.bits)
            bits = load(pixels, row * pitch + column, pixel.bits, how.lanes)
            use = count == count
            if how.masked:
                prefetch(flags, row * flag_pitch + column + PREFETCH_BYTES, types.uint8)
                use = load(flags, row * flag_pitch + column, types.uint8, how.lanes) != 0
            term = decode(pixel, where(use, bits, 0), how.total)
            if how.pivoted:
                if how.masked:
                    pivot = where(count == 0, term, pivot)
                term = where(use, term - pivot, 0)
            count += convert(use, types.int16)
            total += term
            squares += convert(term * term, how.squares)  # `total` is wide enough for one square
            low = minimum(low, where(use, rank(pixel, bits), pixel.highest))
            high = maximum(high, where(use, rank(pixel, bits), pixel.lowest))

        place = column if last else slot
        store(columns.totals, place, total)
        if how.masked:
            store(columns.counts, place, count)
        if how.pivoted:
            store(columns.pivots, place, pivot)
        if how.stats:
            store(columns.squares, place, squares)
            store(columns.lows, place, low)
            store(columns.highs, place, high)
        slot += how.lanes


@inline
def fold(how: Reduction, columns: Columns, start: int, pixels: int, height: int) -> Moments:
    """The moments of one channel of `pixels` pixels side by side, from column `start`."""
    pixel = how.pixel
    stop = start + pixels * how.pixel_stride
    step = (FOLD_LANES + how.pixel_stride - 1) // how.pixel_stride * how.pixel_stride
    lanes = lane_numbers(FOLD_LANES, how.pixel_stride)

    counts = full(0, types.int32, FOLD_LANES)
    totals = full(0, how.span_total, FOLD_LANES)
    squares = full(0, how.wide, FOLD_LANES)
    lows = full(pixel.highest, pixel.bits, FOLD_LANES)
    highs = full(pixel.lowest, pixel.bits, FOLD_LANES)
    at = start
    while at < stop:
        use = lanes < stop - at
        count = full(height, types.int32, FOLD_LANES)
        total = convert(load(columns.totals, at, how.total, FOLD_LANES), how.span_total)
        if how.masked:
            count = convert(load(columns.counts, at, types.int16, FOLD_LANES), types.int32)
        if how.pivoted:
            pivots = load(columns.pivots, at, how.span_total, FOLD_LANES)
            total += pivots * convert(count, how.span_total)
        elif how.stats:
            square = convert(load(columns.squares, at, how.squares, FOLD_LANES), how.wide)
            squares += where(use, square, 0)
        if how.stats:
            low = load(columns.lows, at, pixel.bits, FOLD_LANES)
            high = load(columns.highs, at, pixel.bits, FOLD_LANES)
            lows = minimum(lows, where(use, low, pixel.highest))
            highs = maximum(highs, where(use, high, pixel.lowest))
        counts += where(use, count, 0)
        totals += where(use, total, 0)
        at += step
    used = types.int64(lane_sum(counts)) if how.masked else pixels * height
    least, most = types.int64(lane_min(lows)), types.int64(lane_max(highs))

    pivot = how.wide(0)
    if how.pivoted and used > 0:
        # Move every column to one pivot: near the mean, and exactly the value of a flat tile.
        pivot = how.wide(value_of(pixel, least) if least == most else lane_sum(totals) / used)
        totals = full(0, how.span_total, FOLD_LANES)
        at = start
        while at < stop:
            use = lanes < stop - at
            weight = full(height, how.wide, FOLD_LANES)
            if how.masked:
                weight = convert(load(columns.counts, at, types.int16, FOLD_LANES), how.wide)
            moved = load(columns.pivots, at, how.wide, FOLD_LANES) - pivot
            before = load(columns.totals, at, how.wide, FOLD_LANES)
            after = before + weight * moved
            square = load(columns.squares, at, how.wide, FOLD_LANES) + moved * (before + after)
            squares += where(use, square, 0)
            totals += convert(where(use, after, 0), how.span_total)
            at += step
    return Moments(used, pivot, how.wide(lane_sum(totals)), lane_sum(squares), least, most)

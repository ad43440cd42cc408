"""Running statistics for each column of a strip of rows, held in scratch memory.

Rows are added a vector at a time, whatever the tiles' edges are. Cutting the columns into tiles
comes afterwards, once for many rows.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numba.core import types

from ...core.layout import MAX_PIXEL_STRIDE
from ..common.compiler import Constants, inline
from ..common.dtypes import Pixel, decode, pixel_of, rank
from ..common.pointers import load, prefetch, store
from ..common.vectors import Number, convert, full, maximum, minimum, where

MAX_ROWS = 256  # that the narrow sums of a column hold
MAX_BYTES = 8192  # of one row of a strip; its columns stay in cache, and their sum in `span_total`
GROUP_ROWS = 6  # added in registers between two visits to the columns' sums
FOLD_LANES = 8
PREFETCH_BYTES = 256  # how far ahead a long row is fetched


@dataclass(frozen=True)
class Reduction(Constants):
    """Everything that a compiled reduction depends on."""

    pixel: Pixel
    stats: bool
    masked: bool
    pixel_stride: int  # columns for each pixel: its channels, and gaps
    banded: bool  # whether those are too many for a variant each, so `pixel_stride` is left at 1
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
    banded = pixel_stride > MAX_PIXEL_STRIDE
    spacing = 1 if banded else pixel_stride, banded
    return Reduction(
        pixel, stats, masked, *spacing, pivoted, lanes, total, squares, span_total, wide, mean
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

        # A known count is unrolled, so that each row has a load of its own. That is faster on
        # an EPYC, probably since its prefetcher would follow a single load down the column.
        for top in range(0, height, GROUP_ROWS):
            for below in range(GROUP_ROWS):
                row = top + below
                if row >= height:
                    break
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
                squares += convert(term * term, how.squares)  # `total` holds one square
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

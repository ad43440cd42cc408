"""Cuts the columns of a strip into tiles.

Wide tiles are folded one at a time, with a column in each lane. Narrow ones are folded side by
side, with a tile in each lane, so that they share the cost of finishing.
"""

from typing import Any

from numba.core import types

from ..common.compiler import inline
from ..common.dtypes import decode, rank
from ..common.moments import Moments, Outputs, mean_and_std, value_of
from ..common.pointers import load, store_every, take
from ..common.vectors import (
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
from .columns import FOLD_LANES, Columns, Reduction

# The first column and the end of a fold, the columns between two steps, how near the end each lane
# stops, each lane's distance from the first, and whether those are anything but 0, 1, 2...
Course = tuple[int, int, int, Any, Any, bool]


@inline
def _add_columns(how: Reduction, columns: Columns, course: Course, height: int) -> tuple[Any, ...]:
    """Each lane's count, sum and extremes, and its sum of squares if that needs no pivot."""
    pixel = how.pixel
    at, stop, step, margins, offsets, apart = course
    counts = full(0, types.int32, FOLD_LANES)
    totals = full(0, how.span_total, FOLD_LANES)
    squares = full(0, how.wide, FOLD_LANES)
    lows = full(pixel.highest, pixel.bits, FOLD_LANES)
    highs = full(pixel.lowest, pixel.bits, FOLD_LANES)
    while at < stop:
        use = margins < stop - at
        count = full(height, types.int32, FOLD_LANES)
        total = convert(take(columns.totals, at, how.total, offsets, apart), how.span_total)
        if how.masked:
            count = convert(take(columns.counts, at, types.int16, offsets, apart), types.int32)
        if how.pivoted:
            pivots = take(columns.pivots, at, how.span_total, offsets, apart)
            total += pivots * convert(count, how.span_total)
        elif how.stats:
            square = convert(take(columns.squares, at, how.squares, offsets, apart), how.wide)
            squares += where(use, square, 0)
        if how.stats:
            low = take(columns.lows, at, pixel.bits, offsets, apart)
            high = take(columns.highs, at, pixel.bits, offsets, apart)
            lows = minimum(lows, where(use, low, pixel.highest))
            highs = maximum(highs, where(use, high, pixel.lowest))
        counts += where(use, count, 0)
        totals += where(use, total, 0)
        at += step
    return counts, totals, squares, lows, highs


@inline
def _add_around(
    how: Reduction, columns: Columns, course: Course, height: int, pivots: Any
) -> tuple[Any, Any]:
    """Each lane's sum and sum of squares, with its columns moved to the lane's pivot."""
    at, stop, step, margins, offsets, apart = course
    totals = squares = full(0, how.wide, FOLD_LANES)
    while at < stop:
        use = margins < stop - at
        weight = full(height, how.wide, FOLD_LANES)
        if how.masked:
            weight = convert(take(columns.counts, at, types.int16, offsets, apart), how.wide)
        moved = take(columns.pivots, at, how.wide, offsets, apart) - pivots
        before = take(columns.totals, at, how.wide, offsets, apart)
        after = before + weight * moved
        square = take(columns.squares, at, how.wide, offsets, apart) + moved * (before + after)
        squares += where(use, square, 0)
        totals += where(use, after, 0)
        at += step
    return convert(totals, how.span_total), squares


@inline
def fold(
    how: Reduction, columns: Columns, start: int, pixels: int, stride: int, height: int
) -> Moments:
    """The moments of one channel of `pixels` pixels, `stride` columns apart, from `start`."""
    step = (FOLD_LANES + how.pixel_stride - 1) // how.pixel_stride * how.pixel_stride
    lanes = lane_numbers(FOLD_LANES, how.pixel_stride)
    if how.banded:
        step, lanes = step * stride, lanes * stride
    stop = start + pixels * stride
    offsets = where(lanes < stop - start, lanes, 0)
    course = start, stop, step, lanes, offsets, types.boolean(how.banded)
    counts, totals, squares, lows, highs = _add_columns(how, columns, course, height)
    used = types.int64(lane_sum(counts)) if how.masked else pixels * height
    least, most = types.int64(lane_min(lows)), types.int64(lane_max(highs))

    pivot = how.wide(0)
    if how.pivoted and used > 0:
        # Move every column to one pivot: near the mean, and exactly the value of a flat tile.
        pivot = how.wide(value_of(how.pixel, least) if least == most else lane_sum(totals) / used)
        pivots = full(pivot, how.wide, FOLD_LANES)
        totals, squares = _add_around(how, columns, course, height, pivots)
    return Moments(used, pivot, how.wide(lane_sum(totals)), lane_sum(squares), least, most)


@inline
def finish_side_by_side(
    how: Reduction,
    columns: Columns,
    tiles: tuple[int, int, int, int, int],
    results: tuple[Outputs, int, int, int],
) -> None:
    """Write the results of `FOLD_LANES` whole tiles, as `fold` and `store_results` would.

    `edges` is the address of their edges, and none is more than `widest` pixels across.
    """
    edges, widest, channel, stride, height = tiles
    outs, index, out_stride, correction = results
    pixel = how.pixel
    lefts = load(edges, 0, types.int32, FOLD_LANES)
    margins = (lefts - load(edges, 1, types.int32, FOLD_LANES) + widest) * stride
    apart = types.boolean(True)  # a literal would compile the loops a second time
    course = channel, channel + widest * stride, stride, margins, lefts * stride, apart
    counts, totals, squares, lows, highs = _add_columns(how, columns, course, height)
    used = convert(counts, types.float64)
    means = convert(totals, types.float64) / used

    if how.stats:
        least = decode(pixel, rank(pixel, lows), types.float64)
        pivots = where(lows == highs, least, means)
        if how.pivoted:
            totals, squares = _add_around(how, columns, course, height, convert(pivots, how.wide))
        count = convert(counts, types.int64)
        means, stds = mean_and_std(how, count, pivots, totals, squares, types.float64(correction))
        if pixel.floating:
            spoilt = (lows < pixel.lowest) | (highs > pixel.highest)
            nan = full(pixel.nan, pixel.bits, FOLD_LANES)
            lows, highs = where(spoilt, nan, lows), where(spoilt, nan, highs)
            ends = least + decode(pixel, rank(pixel, highs), types.float64)
            means = where((lows == pixel.lowest) | (highs == pixel.highest), ends, means)
        store_every(outs.stds, index, convert(stds, how.mean), out_stride)
        store_every(outs.lows, index, rank(pixel, lows), out_stride)
        store_every(outs.highs, index, rank(pixel, highs), out_stride)
        store_every(outs.counts, index, count, out_stride)
    store_every(outs.means, index, convert(means, how.mean), out_stride)

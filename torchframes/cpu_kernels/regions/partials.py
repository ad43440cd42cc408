"""Keeps the moments (see `common/moments.py`) of a region or a box while its pixels are read.

Pixels are summed in the lanes of vectors, and the lanes are then folded into a *partial* in memory.
One thread adds all the pixels of a partial in a fixed order, so threads do not change the result.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numba.core import types

from ..common.compiler import inline
from ..common.dtypes import decode, rank, rank_values
from ..common.moments import MomentTypes, mean_and_std, moment_types
from ..common.pointers import load, read, store, write
from ..common.vectors import (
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

MAX_LANES = 32  # few runs of one label are longer
MAX_TERMS = 256  # the most values that `MomentTypes.total` can sum
# The fields of a partial, of 8 bytes each. A mean needs only the first two. Extremes are ranks.
USED, TOTAL, SQUARES, LOW, HIGH, PIVOT = range(6)


@dataclass(frozen=True)
class RegionMoments(MomentTypes):
    partial_bytes: int
    lane: Number  # a signed integer as wide as a pixel


class RegionOutputs(NamedTuple):
    """The correction, and the address of each output that is wanted."""

    correction: int
    means: int
    stds: int = 0
    lows: int = 0
    highs: int = 0
    counts: int = 0


@functools.cache
def region_moments(dtype: torch.dtype, stats: bool) -> RegionMoments:
    numbers = vars(moment_types(dtype, stats))
    return RegionMoments(
        **{**numbers, "lanes": min(numbers["lanes"], MAX_LANES)},
        partial_bytes=8 * (PIVOT + 1 if stats else TOTAL + 1),
        lane=types.Integer.from_bitwidth(8 * dtype.itemsize),
    )


@inline
def clear(config: RegionMoments, partial: int) -> None:
    store(partial, USED, full(0, types.int64, 2))
    if config.stats:
        write(partial, SQUARES, types.int64, 0)
        write(partial, LOW, types.int64, config.pixel.highest)
        write(partial, HIGH, types.int64, config.pixel.lowest)
        write(partial, PIVOT, types.int64, 0)


@inline
def pivot_of(config: RegionMoments, partial: int, next_pixel: int) -> Any:
    """The partial's pivot. One that is still empty takes the pixel at the address `next_pixel`."""
    if not config.pivoted:
        return config.wide(0)
    if read(partial, USED, types.int64) == 0:
        store(
            partial,
            PIVOT,
            decode(config.pixel, load(next_pixel, 0, config.pixel.bits, 1), config.wide),
        )
    return read(partial, PIVOT, config.wide)


@inline
def first_lanes(config: RegionMoments, count: int) -> Any:
    return convert(lane_numbers(config.lanes, 1), config.lane) < count


@inline
def lane_moments(config: RegionMoments, bits: Any, use: Any, pivot: Any) -> tuple[Any, ...]:
    """The sum, squares and extremes of one pixel in each lane, or of none where `use` is false."""
    pixel = config.pixel
    term = decode(pixel, where(use, bits, 0), config.total)
    if config.pivoted:
        term = where(use, term - pivot, 0)
    ranks = rank(pixel, bits)
    squares = convert(term * term, config.squares)  # a square fits the type `total`
    return term, squares, where(use, ranks, pixel.highest), where(use, ranks, pixel.lowest)


@inline
def joined(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    low, high = minimum(one[2], other[2]), maximum(one[3], other[3])
    return one[0] + other[0], one[1] + other[1], low, high


@inline
def fold(config: RegionMoments, partial: int, pixels: int, lanes: tuple[Any, ...]) -> None:
    """Add the moments in `lanes`, which are those of this many pixels, to a partial."""
    before = read(partial, USED, types.int64)
    used = before + pixels
    total = read(partial, TOTAL, config.wide) + config.wide(lane_sum(lanes[0]))
    if config.stats:
        squares = read(partial, SQUARES, config.wide) + config.wide(lane_sum(lanes[1]))
        if config.pivoted and used ^ before > before:
            # The first pixel may be an outlier, so the pivot moves to the mean whenever the count
            # passes a power of two.
            pivot = read(partial, PIVOT, config.wide)
            moved = config.wide(pivot + total / used) - pivot
            squares -= moved * (2 * total - used * moved)
            total -= used * moved
            write(partial, PIVOT, config.wide, pivot + moved)
        write(partial, SQUARES, config.wide, squares)
        low, high = types.int64(lane_min(lanes[2])), types.int64(lane_max(lanes[3]))
        store(partial, LOW, minimum(load(partial, LOW, types.int64, 1), low))
        store(partial, HIGH, maximum(load(partial, HIGH, types.int64, 1), high))
    write(partial, USED, types.int64, used)
    write(partial, TOTAL, config.wide, total)


@inline
def finish(config: RegionMoments, outs: RegionOutputs, index: int, partial: int) -> None:
    """Write a partial's results to element `index` of the outputs."""
    pixel = config.pixel
    used, total = load(partial, USED, types.int64, 1), load(partial, TOTAL, config.wide, 1)
    mean = convert(total, types.float64) / convert(used, types.float64)
    if config.stats:
        pivot = load(partial, PIVOT, types.float64, 1)
        squares = load(partial, SQUARES, config.wide, 1)
        mean, std = mean_and_std(
            config, used, pivot, total, squares, types.float64(outs.correction)
        )
        low = convert(load(partial, LOW, types.int64, 1), pixel.bits)
        high = convert(load(partial, HIGH, types.int64, 1), pixel.bits)
        if pixel.floating:
            no_nan = (low >= pixel.lowest) & (high <= pixel.highest)
            low, high = where(no_nan, low, pixel.nan), where(no_nan, high, pixel.nan)
            # An infinite pixel turns the sums into NaN, but the extremes still give the mean.
            is_infinite = (low == pixel.lowest) | (high == pixel.highest)
            mean = where(is_infinite, rank_values(pixel, low) + rank_values(pixel, high), mean)
        store(outs.stds, index, convert(std, config.mean))
        store(outs.lows, index, rank(pixel, low))
        store(outs.highs, index, rank(pixel, high))
        store(outs.counts, index, used)
    store(outs.means, index, convert(mean, config.mean))

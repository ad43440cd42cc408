"""The statistics of a set of pixels: merge them, keep them in scratch, write them out.

The arithmetic is that of the GPU's `moments`, so that exact results have the same bits.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from numba.core import types

from .compiler import inline
from .dtypes import Pixel, decode, rank
from .pointers import read, store, write
from .vectors import convert, floor, full, lane_sum, maximum, square_root, where

if TYPE_CHECKING:
    from ..tiles.columns import Reduction

MOMENTS_BYTES = 48


class Moments(NamedTuple):
    """`total` and `squares` sum `value - pivot` and its square; `low` and `high` are ranks.

    For 8- and 16-bit integers the pivot is 0 and the sums are exact. Other dtypes take a pivot
    from the data, so that the variance does not cancel.
    """

    used: int
    pivot: float
    total: float
    squares: float
    low: int
    high: int


class Outputs(NamedTuple):
    """The address of each result. Without statistics only `means` is written."""

    means: int
    stds: int = 0
    lows: int = 0
    highs: int = 0
    counts: int = 0


@inline
def value_of(pixel: Pixel, ranked: int) -> float:
    value: float = lane_sum(decode(pixel, rank(pixel, full(ranked, pixel.bits, 1)), types.float64))
    return value


@inline
def load_moments(how: "Reduction", address: int) -> Moments:
    return Moments(
        read(address, 0, types.int64),
        read(address, 1, how.wide),
        read(address, 2, how.wide),
        read(address, 3, how.wide),
        read(address, 4, types.int64),
        read(address, 5, types.int64),
    )


@inline
def store_moments(how: "Reduction", address: int, moments: Moments) -> None:
    write(address, 0, types.int64, moments.used)
    write(address, 1, how.wide, moments.pivot)
    write(address, 2, how.wide, moments.total)
    write(address, 3, how.wide, moments.squares)
    write(address, 4, types.int64, moments.low)
    write(address, 5, types.int64, moments.high)


@inline
def merge(how: "Reduction", one: Moments, other: Moments) -> Moments:
    if other.used == 0:
        return one
    if one.used == 0:
        return other
    used = one.used + other.used
    pivot, total, squares = one.pivot, one.total + other.total, one.squares + other.squares
    if how.pivoted:
        pivot = how.wide(one.pivot + (other.pivot - one.pivot) * (other.used / used))
        for part in (one, other):
            moved = part.pivot - pivot
            total += part.used * moved
            squares += moved * (2 * part.total + part.used * moved)
    return Moments(used, pivot, total, squares, min(one.low, other.low), max(one.high, other.high))


@inline
def mean_and_std(
    how: "Reduction", count: Any, pivot: Any, total: Any, squares: Any, correction: float
) -> tuple[Any, Any]:
    """The arithmetic of `store_results`, on vectors. Exact sums take no notice of `pivot`."""
    used, summed = convert(count, types.float64), convert(total, types.float64)
    mean = summed / used
    if how.pixel.exact:
        rounded = convert(convert(mean, how.mean), types.float64)
        nearest = where(used > 0, floor(rounded + 0.5), 0)
        whole = convert(convert(nearest, types.int32), how.wide)
        squares -= whole * (convert(total, how.wide) * 2 - whole * convert(count, how.wide))
        remainder = summed - nearest * used
        spread = convert(squares, types.float64) - remainder * (remainder / used)
    else:
        spread = convert(squares, types.float64) - summed * mean
        mean += pivot
    return mean, square_root(maximum(spread, 0) / maximum(used - correction, 0))


@inline
def store_results(
    how: "Reduction", outs: Outputs, index: int, moments: Moments, correction: int
) -> None:
    used, pivot, total, squares, low, high = moments
    pixel = how.pixel
    mean = total / used
    if how.stats:
        if pixel.exact:
            # Move the pivot to an integer next to the mean, exactly. That also undoes any wrap of
            # the squares, for tiles of up to 2**34 pixels.
            nearest = math.floor(how.mean(mean) + 0.5) if used else 0
            remainder = total - nearest * used
            shifted = types.uint64(int(squares - nearest * (total + remainder)))
            spread = float(shifted) - remainder * (remainder / used)
        else:
            spread = squares - total * mean
            mean += pivot
        if pixel.floating:
            if low < pixel.lowest or high > pixel.highest:
                low = high = pixel.nan
            if low == pixel.lowest or high == pixel.highest:
                # An infinite pivot makes NaN of the sums, but the extremes still tell the mean.
                mean = value_of(pixel, low) + value_of(pixel, high)
        std = math.sqrt((0.0 if spread < 0 else spread) / max(used - correction, 0))
        write(outs.stds, index, how.mean, std)
        store(outs.lows, index, rank(pixel, full(low, pixel.bits, 1)))
        store(outs.highs, index, rank(pixel, full(high, pixel.bits, 1)))
        write(outs.counts, index, types.int64, used)
    write(outs.means, index, how.mean, mean)

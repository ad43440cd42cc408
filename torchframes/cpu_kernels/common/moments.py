"""The arithmetic of means and standard deviations, shared by tiles and by stacks.

The *moments* of a set of pixels are their count, sum, sum of squares and extremes. The sums are of
`value - pivot`. For 8- and 16-bit integers the *pivot* is 0 and the sums are exact. Other dtypes
take a pivot from the data, so that the variance is not lost to cancellation. The GPU does the same
arithmetic, so exact results have the same bits there.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numba.core import types

from .compiler import inline
from .dtypes import ReadConfig, pixel_of
from .vectors import Number, convert, floor, maximum, square_root, where


@dataclass(frozen=True)
class MomentTypes(ReadConfig):
    """The number types in which the moments of one dtype are kept."""

    stats: bool  # whether squares and extremes are kept, or only what a mean needs
    pivoted: bool
    total: Number  # for the sum of up to 256 values
    squares: Number  # for the sum of their squares
    span_total: Number  # for the sum of a whole strip of a tile
    wide: Number  # for any larger sum
    mean: Number  # for the results


@functools.cache
def moment_types(dtype: torch.dtype, stats: bool) -> MomentTypes:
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
    return MomentTypes(pixel, lanes, stats, pivoted, total, squares, span_total, wide, mean)


class MomentArrays(NamedTuple):
    """The addresses of arrays that hold the moments of many sets of pixels."""

    counts: int
    pivots: int
    totals: int
    squares: int
    lows: int
    highs: int


@inline
def mean_and_std(
    config: MomentTypes, count: Any, pivot: Any, total: Any, squares: Any, correction: float
) -> tuple[Any, Any]:
    """The mean and standard deviation in each lane. Exact sums ignore `pivot`."""
    used, summed = convert(count, types.float64), convert(total, types.float64)
    mean = summed / used
    if config.pixel.exact:
        # Move the pivot to an integer next to the mean, which is exact. That also undoes any wrap
        # of the squares, for up to 2**34 pixels.
        rounded = convert(convert(mean, config.mean), types.float64)
        nearest = where(used > 0, floor(rounded + 0.5), 0)
        whole = convert(convert(nearest, types.int32), config.wide)
        squares -= whole * (convert(total, config.wide) * 2 - whole * convert(count, config.wide))
        remainder = summed - nearest * used
        around_nearest = convert(convert(squares, types.uint64), types.float64)
        spread = around_nearest - remainder * (remainder / used)
    else:
        spread = convert(squares, types.float64) - summed * mean
        mean += pivot
    return mean, square_root(maximum(spread, 0) / maximum(used - correction, 0))

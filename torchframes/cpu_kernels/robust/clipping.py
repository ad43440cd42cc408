"""Sigma clipping of sorted keys, a pixel to a lane.

What is kept of sorted values is a range of them, so each round takes a few searches.
A lane that has settled finds the same bounds again, and so does not depend on its neighbours.
"""

import math
from typing import Any, NamedTuple

from numba.core import types

from ...core.layout import MAD_TO_STD
from ..common.compiler import inline
from ..common.pointers import load
from ..common.vectors import (
    Emit,
    VectorType,
    convert,
    full,
    lane_bits,
    lane_max,
    lane_min,
    maximum,
    minimum,
    primitive,
    square_root,
    where,
)
from .keys import Keying, gather, midpoint, value_of

_MAD_OR_STEP, _MAD, _STD = range(3)
DEVIATIONS = {None: _MAD_OR_STEP, "mad": _MAD, "std": _STD}


class Clipping(NamedTuple):
    sigma: float
    iterations: int
    deviation: int  # one of `DEVIATIONS`
    rounding: float  # see `relative_rounding`
    largest_step: float


@primitive
def _within(values: VectorType, lower: Any, upper: Any) -> tuple[Any, Emit]:
    """`lower <= values <= upper`, which is false if any of them is NaN."""
    return VectorType(types.boolean, values.lanes), lambda e: e.builder.and_(
        e.arithmetic(">=", values.dtype, e.values[0], e.argument(1, values)),
        e.arithmetic("<=", values.dtype, e.values[0], e.argument(2, values)),
    )


@inline
def _at(how: Keying, keys: int, pitch: int, rows: Any) -> Any:
    return value_of(how, gather(keys, rows, pitch, how.pixel.bits))


@inline
def _median_and_mad(how: Keying, keys: int, pitch: int, first: Any, end: Any) -> tuple[Any, Any]:
    """Of rows `first` to `end`. The median is NaN where there are none."""
    half, reach = (end - first) >> 1, (end - first - 1) >> 1
    low, high = _at(how, keys, pitch, first + reach), _at(how, keys, pitch, first + half)
    median = where(end > first, midpoint(low, high), math.nan)

    # The `reach + 1` values nearest to the median are neighbours. Search for the first of them,
    # and keep the distances to both ends of that window and to the values just outside it.
    start, inner_left, inner_right = first, median - high, low - median
    outer_left = outer_right = convert(half, types.float64) + math.inf
    step = 1
    while 2 * step <= lane_max(half):
        step *= 2
    while step:
        probe = minimum(start + step, first + half)
        left = median - _at(how, keys, pitch, probe - 1)
        right = _at(how, keys, pitch, probe + reach) - median
        moves = left > right
        start = where(moves, probe, start)
        outer_left, inner_left = where(moves, left, outer_left), where(moves, inner_left, left)
        inner_right, outer_right = (
            where(moves, right, inner_right),
            where(moves, outer_right, right),
        )
        step >>= 1
    near = where(half > 0, maximum(inner_left, inner_right), 0.0)
    return median, midpoint(near, where(half > reach, minimum(outer_left, outer_right), near))


@inline
def _offsets(
    how: Keying, keys: int, pitch: int, row: int, first: Any, end: Any, median: Any
) -> Any:
    """One row's differences from the median, or 0 in lanes that do not keep that row."""
    values = value_of(how, load(keys, row * pitch, how.pixel.bits, how.group))
    return where((first < row + 1) & (end > row), values - median, 0.0)


@inline
def _standard_deviation(
    how: Keying, keys: int, pitch: int, first: Any, end: Any, median: Any
) -> Any:
    """From sums of the differences from the median, which is too near the mean to cancel."""
    total = squares = full(0, types.float64, how.group)
    for row in range(lane_min(first), lane_max(end)):
        offsets = _offsets(how, keys, pitch, row, first, end, median)
        total, squares = total + offsets, squares + offsets * offsets
    count = convert(end - first, types.float64)
    spread = squares - total * total / count
    spread = where(_within(spread, 0.0, math.inf), spread, math.inf)  # if the squares overflowed
    return square_root(spread / count)


@inline
def _step(
    how: Keying, keys: int, pitch: int, first: Any, end: Any, median: Any, clipping: Clipping
) -> Any:
    """What stands in for a MAD of 0: the least distance above 0, if two values share that.

    Otherwise it is 1 for integers and 0 for floats.
    """
    least = second = full(math.inf, types.float64, how.group)
    for row in range(lane_min(first), lane_max(end)):
        offsets = _offsets(how, keys, pitch, row, first, end, median)
        distances = where(offsets != 0.0, maximum(offsets, offsets * -1.0), math.inf)
        least, second = minimum(least, distances), minimum(second, maximum(least, distances))
    slack = (maximum(median, median * -1.0) + least) * clipping.rounding
    is_shared = _within(second, 0.0, least + slack) & (least < math.inf)
    is_small = _within(least, 0.0, clipping.largest_step) | (median == 0.0)
    return where(is_shared & is_small, least, 0.0 if how.pixel.floating else 1.0)


@inline
def clip_bounds(
    how: Keying, keys: int, pitch: int, counts: Any, clipping: Clipping
) -> tuple[Any, Any]:
    """The last bounds for the first `counts` keys of each column, or NaN where none is left.

    The rows just before and after those must be readable.
    """
    sigma, iterations, deviation = clipping.sigma, clipping.iterations, clipping.deviation
    first, end = counts ^ counts, counts
    while True:
        median, mad = _median_and_mad(how, keys, pitch, first, end)
        if deviation == _MAD_OR_STEP and lane_bits(mad == 0.0):
            mad = where(mad == 0.0, _step(how, keys, pitch, first, end, median, clipping), mad)
        radius = mad * MAD_TO_STD * sigma
        if deviation == _STD:
            radius = _standard_deviation(how, keys, pitch, first, end, median) * sigma
        lower, upper = median - radius, median + radius
        iterations -= 1

        # Few values go as a rule, so steps from each end double until one fails, and then halve.
        step, growing, settled = 1 if iterations else 0, True, True
        while step:
            kept, left, right = end - first, minimum(first + step, end), maximum(end - step, first)
            first = where(_at(how, keys, pitch, left - 1) < lower, left, first)
            end = where(_at(how, keys, pitch, right) > upper, right, end)
            growing = growing and lane_max(kept - (end - first)) > 0
            settled = settled and not growing
            step = 2 * step if growing else step >> 1
        if settled:
            return lower, upper


@inline
def tally(
    values: Any, used: Any, lower: Any, upper: Any, total: Any, count: Any
) -> tuple[Any, Any]:
    """Add the used values within the bounds to a sum and a count."""
    used = used & _within(values, lower, upper)
    return total + where(used, values, 0.0), count + convert(used, types.int64)

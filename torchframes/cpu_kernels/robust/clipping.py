"""Sigma clipping of sorted keys. Each lane is one pixel, whose keys are a column in scratch.

The values that a round keeps are a range of the sorted rows, so each round takes only a few
searches. A lane that has converged finds the same bounds again while the others go on, so its
result does not depend on them. MAD is the median absolute deviation from the median.
"""

import math
from typing import Any, NamedTuple

from numba.core import types

from ...core.layout import MAD_TO_STD
from ..common.compiler import inline
from ..common.dtypes import rank_values
from ..common.pointers import load
from ..common.vectors import (
    convert,
    full,
    lane_bits,
    lane_max,
    lane_min,
    maximum,
    minimum,
    square_root,
    where,
)
from .keys import SortKeyConfig, gather, midpoint

_MAD_OR_STEP, _MAD, _STD = range(3)
DEVIATIONS = {None: _MAD_OR_STEP, "mad": _MAD, "std": _STD}


class ClipOptions(NamedTuple):
    sigma: float
    iterations: int
    deviation: int  # one of `DEVIATIONS`
    rounding: float  # see `relative_rounding`
    largest_step: float


class _KeptKeys(NamedTuple):
    """Sorted keys, of which each lane keeps the rows from `first` up to `end`."""

    address: int
    pitch: int
    first: Any
    end: Any


@inline
def _within(values: Any, lower: Any, upper: Any) -> Any:
    """`lower <= values <= upper`, which is false if any of them is NaN."""
    return (values >= lower) & (values <= upper)


@inline
def _at(config: SortKeyConfig, keys: int, pitch: int, rows: Any) -> Any:
    return rank_values(config.pixel, gather(config, keys, pitch, rows))


@inline
def _median_and_mad(config: SortKeyConfig, kept: _KeptKeys) -> tuple[Any, Any]:
    """The median and MAD of the kept keys. The median is NaN where there are none."""
    keys, pitch, first, end = kept
    half, reach = (end - first) >> 1, (end - first - 1) >> 1
    low, high = _at(config, keys, pitch, first + reach), _at(config, keys, pitch, first + half)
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
        left = median - _at(config, keys, pitch, probe - 1)
        right = _at(config, keys, pitch, probe + reach) - median
        moves = left > right
        start = where(moves, probe, start)
        outer_left, inner_left = where(moves, left, outer_left), where(moves, inner_left, left)
        inner_right = where(moves, right, inner_right)
        outer_right = where(moves, outer_right, right)
        step >>= 1
    near = where(half > 0, maximum(inner_left, inner_right), 0.0)
    return median, midpoint(near, where(half > reach, minimum(outer_left, outer_right), near))


@inline
def _offsets(config: SortKeyConfig, kept: _KeptKeys, row: int, median: Any) -> Any:
    """One row's differences from the median, or 0 in lanes that do not keep that row."""
    keys, pitch, first, end = kept
    values = rank_values(config.pixel, load(keys, row * pitch, config.pixel.bits, config.group))
    return where((first < row + 1) & (end > row), values - median, 0.0)


@inline
def _standard_deviation(config: SortKeyConfig, kept: _KeptKeys, median: Any) -> Any:
    """Computed around the median, which is near enough to the mean to avoid cancellation."""
    total = squares = full(0, types.float64, config.group)
    for row in range(lane_min(kept.first), lane_max(kept.end)):
        offsets = _offsets(config, kept, row, median)
        total, squares = total + offsets, squares + offsets * offsets
    count = convert(kept.end - kept.first, types.float64)
    spread = squares - total * total / count
    spread = where(_within(spread, 0.0, math.inf), spread, math.inf)  # if the squares overflowed
    return square_root(spread / count)


@inline
def _quantisation_step(
    config: SortKeyConfig, kept: _KeptKeys, median: Any, clipping: ClipOptions
) -> Any:
    """Estimate the spacing of the data's levels, which replaces a MAD of 0.

    It is the least nonzero distance from the median, if two values are at that distance. Otherwise
    it is 1 for integers and 0 for floats.
    """
    least = second = full(math.inf, types.float64, config.group)
    for row in range(lane_min(kept.first), lane_max(kept.end)):
        offsets = _offsets(config, kept, row, median)
        distances = where(offsets != 0.0, maximum(offsets, offsets * -1.0), math.inf)
        least, second = minimum(least, distances), minimum(second, maximum(least, distances))
    slack = (maximum(median, median * -1.0) + least) * clipping.rounding
    is_shared = _within(second, 0.0, least + slack) & (least < math.inf)
    is_small = _within(least, 0.0, clipping.largest_step) | (median == 0.0)
    return where(is_shared & is_small, least, 0.0 if config.pixel.floating else 1.0)


@inline
def clip_bounds(
    config: SortKeyConfig, keys: int, pitch: int, counts: Any, clipping: ClipOptions
) -> tuple[Any, Any]:
    """The final bounds for the first `counts` keys of each column, or NaN where none is left.

    The rows just before and after those must be readable.
    """
    sigma, iterations, deviation = clipping.sigma, clipping.iterations, clipping.deviation
    first, end = full(0, config.index, config.group), counts
    while True:
        kept = _KeptKeys(keys, pitch, first, end)
        median, mad = _median_and_mad(config, kept)
        if deviation == _MAD_OR_STEP and lane_bits(mad == 0.0):
            mad = where(mad == 0.0, _quantisation_step(config, kept, median, clipping), mad)
        radius = mad * MAD_TO_STD * sigma
        if deviation == _STD:
            radius = _standard_deviation(config, kept, median) * sigma
        lower, upper = median - radius, median + radius
        iterations -= 1

        # Usually few values are clipped, so search from each end: double the step until it
        # overshoots, and then halve it.
        step, growing, settled = 1 if iterations else 0, True, True
        while step:
            before = end - first
            left, right = minimum(first + step, end), maximum(end - step, first)
            first = where(_at(config, keys, pitch, left - 1) < lower, left, first)
            end = where(_at(config, keys, pitch, right) > upper, right, end)
            growing = growing and lane_max(before - (end - first)) > 0
            settled = settled and not growing
            step = 2 * step if growing else step >> 1
        if settled:
            return lower, upper


@inline
def add_kept(
    values: Any, used: Any, lower: Any, upper: Any, total: Any, count: Any
) -> tuple[Any, Any]:
    """Add the used values within the bounds to a sum and a count."""
    used = used & _within(values, lower, upper)
    return total + where(used, values, 0.0), count + convert(used, types.int64)

"""Medians and clipped means of short stacks: a thread sorts its pixel's values in registers.

Float64 defines which values are clipped. Where it is slow, float32 decides instead, and notes any
value that is too near a bound to be sure of. Only then does the program repeat the work in float64.
Values are taken relative to an `origin`, the lower of the middle two, so that the errors of float32
are small beside the deviation however large the values are. In float64 it is not subtracted.
"""

import triton
import triton.language as tl

from ..common.float_pairs import two_sum
from ..common.sorting import columns, pick, sort
from .series import (
    INFINITY,
    as_float,
    clip_bounds,
    halfway,
    interpolate,
    mad_to_std,
    rank_of,
    read,
    standard_deviation,
    step_for_zero,
    with_slack,
)

ROUNDING = tl.constexpr(2.0**-24)  # the most relative error of a float32 operation


@triton.jit
def _sorted(values: tl.tensor, use: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Each pixel's values in order, with those that are not used last."""
    return sort(
        columns(tl.where(use, values, tl.full((), CONFIG.highest, values.dtype)))[: CONFIG.sorted]
    )


@triton.jit
def _middle_two(ordered: tl.tuple, start: tl.tensor, count: tl.tensor) -> tl.tuple:
    return pick(ordered, start + ((count - 1) >> 1)), pick(ordered, start + (count >> 1))


@triton.jit
def sorted_median(
    stack: tl.tuple, quantile: tl.tensor, rank: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Or the `quantile`, if it is given. With a `rank`, the two are the results of `rank_of`."""
    values, use = read(stack, 0, CONFIG)
    if CONFIG.masked:
        count = tl.sum(use.to(tl.int32), 1)
    else:  # where it is a constant, only the middle of the order is worked out
        count = tl.zeros((CONFIG.pixels,), tl.int32) + stack[2].to(tl.int32)
    has_median = count > 0
    if values.dtype.is_floating():
        has_median &= tl.sum((use & (values != values)).to(tl.int32), 1) == 0
    ordered = _sorted(values, use, CONFIG)
    if quantile is None:
        low, high = _middle_two(ordered, 0, count)
        if CONFIG.narrow:
            result = (low + high).to(tl.float32) * 0.5
        else:
            result = halfway(as_float(low, CONFIG), as_float(high, CONFIG))
    else:
        share = quantile
        if rank is None:
            rank, share = rank_of(quantile, count)
        result = interpolate(pick(ordered, rank), pick(ordered, rank + 1), share, CONFIG)
    return tl.where(has_median, result, float("nan"))


@triton.jit
def _relative(value: tl.tensor, origin: tl.tensor) -> tl.tensor:
    return value.to(tl.float32) - origin if origin.dtype == tl.float32 else value.to(tl.float64)


@triton.jit
def _median_deviation(
    ordered: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    origin: tl.tensor,
    centre: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The nearer half of the values is a run of the order. A binary search finds its start."""
    low, high, half = start, start + (count >> 1), (count + 1) >> 1
    inside_left, inside_right = tl.zeros_like(centre), tl.zeros_like(centre)
    outside_left, outside_right = inside_left + INFINITY, inside_right + INFINITY
    for _ in range(CONFIG.halvings - 1):
        probe = (low + high) >> 1
        left = centre - _relative(pick(ordered, probe), origin)
        right = _relative(pick(ordered, probe + half), origin) - centre
        later, sooner = (low < high) & (left > right), (low < high) & ~(left > right)
        outside_left, inside_right = (
            tl.where(later, left, outside_left),
            tl.where(later, right, inside_right),
        )
        inside_left, outside_right = (
            tl.where(sooner, left, inside_left),
            tl.where(sooner, right, outside_right),
        )
        low, high = tl.where(later, probe + 1, low), tl.where(sooner, probe, high)
    inside = tl.maximum(inside_left, inside_right)
    return halfway(
        inside, tl.where((count & 1) == 1, inside, tl.minimum(outside_left, outside_right))
    )


@triton.jit
def _rank(
    ordered: tl.tuple,
    count: tl.tensor,
    origin: tl.tensor,
    bound: tl.tensor,
    OR_EQUAL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """How many values are below a bound, and how far the nearest is from it."""
    rank, margin = tl.zeros_like(count), tl.full(bound.shape, INFINITY, bound.dtype)
    for step in range(CONFIG.halvings):  # unrolled here, it would take seconds longer to compile
        bit = (tl.full((), 1, tl.int32) << (CONFIG.halvings - 1)) >> step
        probe = rank | (bit - 1)
        value = _relative(pick(ordered, probe), origin)
        rank |= tl.where((probe < count) & (value <= bound if OR_EQUAL else value < bound), bit, 0)
        margin = tl.minimum(margin, tl.abs(value - bound))
    return rank, margin


@triton.jit
def _distance_at(
    ordered: tl.tuple, index: tl.tensor, exists: tl.tensor, origin: tl.tensor, centre: tl.tensor
) -> tl.tensor:
    return tl.where(exists, tl.abs(_relative(pick(ordered, index), origin) - centre), INFINITY)


@triton.jit
def _two_nearest(
    ordered: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    origin: tl.tensor,
    centre: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The two least distances above 0. They lie beside the run of values that equal `centre`."""
    left = _rank(ordered, stop, origin, centre, False, CONFIG)[0] - 1
    right = _rank(ordered, stop, origin, centre, True, CONFIG)[0]
    below = _distance_at(ordered, left, left >= start, origin, centre)
    above = _distance_at(ordered, right, right < stop, origin, centre)
    beyond = tl.where(below < above, left - 1, right + 1)
    further = _distance_at(ordered, beyond, (beyond >= start) & (beyond < stop), origin, centre)
    return tl.minimum(below, above), tl.minimum(tl.maximum(below, above), further)


@triton.jit
def _step(
    mad: tl.tensor,
    least: tl.tensor,
    second: tl.tensor,
    origin: tl.tensor,
    centre: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """`step_for_zero`, or NaN where float32 cannot tell whether two distances count as equal."""
    if origin.dtype == tl.float32:  # which is the median wherever the MAD is 0
        slack = (tl.abs(origin) + least) * CONFIG.rounding
        excess = second - least - slack
        if not CONFIG.narrow:
            is_unsure = tl.abs(excess) < (second + 2 * slack) * (3 * ROUNDING)
            mad = tl.where((mad == 0) & is_unsure, float("nan"), mad)
        mad = step_for_zero(mad, least, excess <= 0, origin, CONFIG)
    else:
        mad = step_for_zero(mad, least, second <= with_slack(least, centre, CONFIG), centre, CONFIG)
    return mad


@triton.jit
def _deviation(
    ordered: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    origin: tl.tensor,
    centre: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    if CONFIG.deviation == "std":
        total, squares = tl.zeros_like(centre), tl.zeros_like(centre)
        for i in tl.static_range(len(ordered)):
            offset = tl.where(
                (start <= i) & (stop > i), _relative(ordered[i], origin) - centre, 0.0
            )
            total, squares = total + offset, squares + offset * offset
        deviation = standard_deviation(total, squares, stop - start)
    else:
        mad = _median_deviation(ordered, start, stop - start, origin, centre, CONFIG)
        if CONFIG.deviation == "step":  # noqa: SIM102  # this one is decided at compile time
            if tl.max((mad == 0).to(tl.int32)) > 0:
                least, second = _two_nearest(ordered, start, stop, origin, centre, CONFIG)
                mad = _step(mad, least, second, origin, centre, CONFIG)
        deviation = mad_to_std(mad)
    return deviation


@triton.jit
def _clip(
    ordered: tl.tuple,
    count: tl.tensor,
    sigma: tl.tensor,
    iterations: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The run of values within the last bounds, worked out in the dtype of `sigma`.

    For float32, also whether float64 is sure to agree.
    """
    # This is at least twice what can be lost in a standard deviation of 64 values, or in a MAD.
    ERROR: tl.constexpr = ROUNDING * (512 if CONFIG.deviation == "std" else 64)
    start, stop = tl.zeros_like(count), count  # the values that have never been clipped
    first, last, is_sure = start, stop, count >= 0
    while iterations > 0:
        kept = stop - start
        low, high = _middle_two(ordered, start, kept)
        origin = low.to(sigma.dtype)
        centre = halfway(_relative(low, origin), _relative(high, origin))
        deviation = _deviation(ordered, start, stop, origin, centre, CONFIG)
        lower, upper = clip_bounds(centre, deviation, sigma)
        first, below = _rank(ordered, count, origin, lower, False, CONFIG)
        last, above = _rank(ordered, count, origin, upper, True, CONFIG)
        is_sure &= (kept == 0) | (tl.minimum(below, above) >= deviation * ((sigma + 1) * ERROR))
        last = tl.where(kept > 0, last, first)
        start = tl.maximum(start, first)
        stop = tl.maximum(start, tl.minimum(stop, last))
        iterations = tl.where(tl.max(kept - (stop - start)) > 0, iterations - 1, 0)
    return first, last, is_sure


@triton.jit
def _mean(ordered: tl.tuple, first: tl.tensor, last: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    total = tl.zeros(first.shape, tl.int32 if CONFIG.narrow else tl.float64)
    for i in tl.static_range(len(ordered)):
        total += tl.where((first <= i) & (last > i), ordered[i], 0).to(total.dtype)
    count = tl.maximum(last - first, 0)
    if CONFIG.narrow:  # float32 holds the total
        mean = tl.div_rn(total.to(tl.float32), count.to(tl.float32))
    else:
        mean = total / count.to(tl.float64)
    return mean


@triton.jit
def _paired_mean(ordered: tl.tuple, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The mean from a pair of float32, and whether its sum is sure to be right to 26 bits."""
    total = tl.zeros(first.shape, tl.float32)
    rest, rounded = total, total  # the errors of `rest` are at most ROUNDING times `rounded`
    for i in tl.static_range(len(ordered)):
        total, lost = two_sum(total, tl.where((first <= i) & (last > i), ordered[i], 0.0))
        rest += lost
        rounded += tl.abs(rest)
    total, rest = two_sum(total, rest)
    count = tl.maximum(last - first, 0).to(tl.float32)
    mean = total / count
    return mean + (tl.fma(mean, -count, total) + rest) / count, 4 * rounded <= tl.abs(total)


@triton.jit
def _suits_float32(ordered: tl.tuple, count: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Whether the values' differences, and for "std" their squares, are far from its limits."""
    SMALLEST: tl.constexpr = 2.0**-32 if CONFIG.deviation == "std" else 2.0**-72
    suits = (ordered[0] > -(2.0**50)) & (pick(ordered, count - 1) < 2.0**50)
    for i in tl.static_range(len(ordered)):
        suits &= (ordered[i] == 0) | (tl.abs(ordered[i]) > SMALLEST)
    return suits | (count == 0)


@triton.jit
def sorted_clipped_mean(
    stack: tl.tuple, sigma: tl.tensor, iterations: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    values, use = read(stack, 0, CONFIG)
    if values.dtype.is_floating():
        use &= tl.abs(values) < INFINITY
    ordered, count = _sorted(values, use, CONFIG), tl.sum(use.to(tl.int32), 1)
    if CONFIG.in_float32:
        rough_sigma = sigma.to(tl.float32)
        first, last, is_sure = _clip(ordered, count, rough_sigma, iterations, CONFIG)
        is_sure &= rough_sigma < INFINITY
        if CONFIG.narrow:
            mean = _mean(ordered, first, last, CONFIG)
        else:
            mean, is_precise = _paired_mean(ordered, first, last)
            is_sure &= is_precise
            if stack[0][0].dtype.element_ty != tl.float16:
                is_sure &= _suits_float32(ordered, count, CONFIG)
        if tl.min(is_sure.to(tl.int32)) == 0:
            first, last, _ = _clip(ordered, count, sigma, iterations, CONFIG)
            # Sure pixels keep their mean, so that none depends on its neighbours.
            mean = tl.where(is_sure, mean, _mean(ordered, first, last, CONFIG).to(tl.float32))
    else:
        first, last, _ = _clip(ordered, count, sigma, iterations, CONFIG)
        mean = _mean(ordered, first, last, CONFIG)
    return mean

"""Medians and clipped means of long stacks, by halving the range in which a median lies.

Values are compared as integer keys of the same order. The keys of the first frames stay in
registers, and any others are read again for each halving.
"""

import triton
import triton.language as tl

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

LARGEST, LARGEST_FLOAT32 = tl.constexpr(1.7976931348623157e308), tl.constexpr(3.4028234663852886e38)


@triton.jit
def _highest_key(keys: tl.tensor) -> tl.tensor:
    return tl.full((), keys.dtype.get_int_max_value(), keys.dtype)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    """Convert a float's bits to its key, or back."""
    return tl.where(bits < 0, bits ^ _highest_key(bits), bits)


@triton.jit
def _read_within(
    stack: tl.tuple, first: tl.tensor, bounds: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    values, use = read(stack, first, CONFIG)
    if bounds is not None:
        floats = as_float(values, CONFIG)
        use &= (floats >= bounds[0][:, None]) & (floats <= bounds[1][:, None])
    return values, use


@triton.jit
def _keys(
    stack: tl.tuple, first: tl.tensor, bounds: tl.tuple, centre: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The keys of the values, or of their distances from `centre`. NaN and unused ones are last."""
    keys, use = _read_within(stack, first, bounds, CONFIG)
    if centre is not None and CONFIG.narrow:
        keys = tl.abs(2 * keys - (2 * centre).to(tl.int32)[:, None])
    elif centre is not None:
        keys = tl.abs(keys.to(tl.float64) - centre[:, None]).to(tl.int64, bitcast=True)
    elif keys.dtype.is_floating():
        bits = keys.to(tl.int64 if keys.dtype == tl.float64 else tl.int32, bitcast=True)
        keys = tl.where(keys == keys, _flip_negative(bits), _highest_key(bits))
    return tl.where(use, keys, _highest_key(keys)), use


@triton.jit
def _value(key: tl.tensor, centre: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if centre is not None and CONFIG.narrow:
        value = key.to(tl.float32) * 0.5
    elif centre is not None or CONFIG.highest == float("inf"):
        value = _flip_negative(key).to(
            tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True
        )
    else:
        value = key
    return as_float(value, CONFIG)


@triton.jit
def _extent(keys: tl.tensor, use: tl.tensor) -> tl.tuple:
    """The count, the lowest and the highest. One past the highest key wraps to the lowest."""
    return (
        tl.sum(use.to(tl.int32), 1),
        tl.min(keys, 1),
        tl.max(tl.where(use, keys, _highest_key(keys) + 1), 1),
    )


@triton.jit
def _count_to(keys: tl.tensor, pivot: tl.tensor) -> tl.tensor:
    return tl.sum((keys <= pivot[:, None]).to(tl.int32), 1)


@triton.jit
def _around(keys: tl.tensor, pivot: tl.tensor) -> tl.tuple:
    """How many keys are up to the pivot, the last of them, and the next."""
    count, _, below = _extent(keys, keys <= pivot[:, None])
    return count, below, tl.min(tl.where(keys > pivot[:, None], keys, _highest_key(keys)), 1)


@triton.jit
def bisected_median(
    stack: tl.tuple, bounds: tl.tuple, centre: tl.tensor, quantile: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The median or `quantile` of the values within `bounds`, or of their distances from `centre`.

    Each of those three may be None.
    """
    held, use = _keys(stack, 0, bounds, centre, CONFIG)
    count, low, high = _extent(held, use)
    if CONFIG.streams:
        for first in range(CONFIG.slots, stack[2], CONFIG.slots):
            keys, used = _keys(stack, first, bounds, centre, CONFIG)
            more, lowest, highest = _extent(keys, used)
            count, low, high = count + more, tl.minimum(low, lowest), tl.maximum(high, highest)
    last = _value(high, centre, CONFIG)
    has_median, wanted = (count > 0) & (last == last), (count + 1) >> 1
    if quantile is not None:
        rank, share = rank_of(quantile, count)
        wanted = rank + 1

    while tl.max((low < high).to(tl.int32)) > 0:
        pivot = (low & high) + ((low ^ high) >> 1)
        reached = _count_to(held, pivot)
        if CONFIG.streams:
            for first in range(CONFIG.slots, stack[2], CONFIG.slots):
                reached += _count_to(_keys(stack, first, bounds, centre, CONFIG)[0], pivot)
        # A pivot with just the wanted number up to it ends the search.
        is_open = low < high
        low = tl.where(is_open & (reached <= wanted), pivot + (reached < wanted), low)
        high = tl.where(is_open & (reached >= wanted), pivot, high)

    reached, below, above = _around(held, low)
    if CONFIG.streams:
        for first in range(CONFIG.slots, stack[2], CONFIG.slots):
            more, last_below, first_above = _around(
                _keys(stack, first, bounds, centre, CONFIG)[0], low
            )
            reached += more
            below, above = tl.maximum(below, last_below), tl.minimum(above, first_above)
    above = tl.where(reached > (count >> 1 if quantile is None else wanted), below, above)
    lower, upper = _value(below, centre, CONFIG), _value(above, centre, CONFIG)
    if bounds is not None:  # clipping takes its medians unrounded
        lower, upper = lower.to(tl.float64), upper.to(tl.float64)
    result = halfway(lower, upper) if quantile is None else interpolate(lower, upper, share, CONFIG)
    return tl.where(has_median, result, float("nan"))


@triton.jit
def _total(stack: tl.tuple, bounds: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """The count and the sum of the values within bounds."""
    count, total = tl.zeros((CONFIG.pixels,), tl.int32), tl.zeros((CONFIG.pixels,), tl.float64)
    for first in range(0, stack[2], CONFIG.slots):
        values, use = _read_within(stack, first, bounds, CONFIG)
        count += tl.sum(use.to(tl.int32), 1)
        total += tl.sum(tl.where(use, values, 0).to(tl.int32 if CONFIG.narrow else tl.float64), 1)
    return count, total


@triton.jit
def _rounded_up(bound: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values of `dtype` reach this just if they reach `bound`, and it is quicker to compare."""
    rounded = bound.to(dtype)
    if dtype == tl.float32:
        following = _flip_negative(_flip_negative(rounded.to(tl.int32, bitcast=True)) + 1)
        rounded = tl.where(rounded < bound, following.to(dtype, bitcast=True), rounded)
    return rounded


@triton.jit
def _tighter(bounds: tl.tuple, lower: tl.tensor, upper: tl.tensor) -> tl.tuple:
    """The intersection of two ranges. If a new bound is NaN, nothing lies within the result."""
    return tl.where(bounds[0] > lower, bounds[0], lower), tl.where(
        bounds[1] < upper, bounds[1], upper
    )


@triton.jit
def _offsets(
    stack: tl.tuple, first: tl.tensor, bounds: tl.tuple, centre: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Each value's difference from `centre`, or 0 if it is not within bounds. It is exact for
    narrow values, in float32."""
    values, use = _read_within(stack, first, bounds, CONFIG)
    real: tl.constexpr = tl.float32 if CONFIG.narrow else tl.float64
    return tl.where(use, values.to(real) - centre.to(real)[:, None], 0.0)


@triton.jit
def _least_distance(
    stack: tl.tuple, bounds: tl.tuple, centre: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The least distance above 0, and whether two values share it."""
    least, sharing = tl.zeros_like(centre) + INFINITY, tl.zeros((CONFIG.pixels,), tl.int32)
    for first in range(0, stack[2], CONFIG.slots):
        distances = tl.abs(_offsets(stack, first, bounds, centre, CONFIG))
        least = tl.minimum(least, tl.min(tl.where(distances > 0, distances, INFINITY), 1))
    most = (least.to(tl.float32) if CONFIG.narrow else with_slack(least, centre, CONFIG))[:, None]
    for first in range(0, stack[2], CONFIG.slots):
        distances = tl.abs(_offsets(stack, first, bounds, centre, CONFIG))
        sharing += tl.sum(((distances > 0) & (distances <= most)).to(tl.int32), 1)
    return least, sharing > 1


@triton.jit
def _deviation(
    stack: tl.tuple, bounds: tl.tuple, centre: tl.tensor, count: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if CONFIG.deviation == "std":
        total, squares = tl.zeros_like(centre), tl.zeros_like(centre)
        for first in range(0, stack[2], CONFIG.slots):
            offsets = _offsets(stack, first, bounds, centre, CONFIG)
            if CONFIG.narrow:
                doubled = (2 * offsets).to(tl.int32)
                total += tl.sum(doubled, 1).to(tl.float64) * 0.5
                squares += tl.sum(doubled.to(tl.int64) * doubled, 1).to(tl.float64) * 0.25
            else:
                total, squares = total + tl.sum(offsets, 1), squares + tl.sum(offsets * offsets, 1)
        deviation = standard_deviation(total, squares, count)
    else:
        mad = bisected_median(stack, bounds, centre, None, CONFIG)
        if CONFIG.deviation == "step":  # noqa: SIM102  # this one is decided at compile time
            if tl.max((mad == 0).to(tl.int32)) > 0:
                least, is_shared = _least_distance(stack, bounds, centre, CONFIG)
                mad = step_for_zero(mad, least, is_shared, centre, CONFIG)
        deviation = mad_to_std(mad)
    return deviation


@triton.jit
def bisected_clipped_mean(
    stack: tl.tuple, sigma: tl.tensor, iterations: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    real: tl.constexpr = as_float(read(stack, 0, CONFIG)[0], CONFIG).dtype  # nothing is loaded
    largest = tl.full((CONFIG.pixels,), LARGEST if real == tl.float64 else LARGEST_FLOAT32, real)
    lower, upper = -largest, largest
    never_clipped = lower, upper
    kept, _ = _total(stack, never_clipped, CONFIG)
    while iterations > 0:
        centre = bisected_median(stack, never_clipped, None, None, CONFIG)
        deviation = _deviation(stack, never_clipped, centre, kept, CONFIG)
        lower, upper = clip_bounds(centre, deviation, sigma)
        lower, upper = _rounded_up(lower, real), -_rounded_up(-upper, real)
        never_clipped = _tighter(never_clipped, lower, upper)
        left = _total(stack, never_clipped, CONFIG)[0]
        iterations, kept = tl.where(tl.max(kept - left) > 0, iterations - 1, 0), left
    count, total = _total(stack, _tighter((-largest, largest), lower, upper), CONFIG)
    return total / count.to(tl.float64)

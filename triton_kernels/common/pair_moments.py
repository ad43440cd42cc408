"""Adds a run of float32 values to `Moments` in float64, with 8 float64 instructions for them all.

The run has a pivot of its own, which can be subtracted exactly. That is one of its values if they
are all within a factor of 2, and otherwise 0. Either way, what is left is no more than twice the
run's range, so its variance does not cancel. A power of two then scales it to below 4, so that no
square overflows or underflows. The sums are pairs of float32, with about 40 bits.
"""

import triton
import triton.language as tl

from . import float_pairs
from .moments import Moments


@triton.jit
def _last_used(values: tl.tuple, uses: tl.tuple) -> tl.tensor:
    found = tl.zeros_like(values[0])
    for i in tl.static_range(len(values)):
        found = tl.where(uses[i], values[i], found)
    return found


@triton.jit
def _extremes(values: tl.tuple, uses: tl.tuple, stand_in: tl.tensor) -> tl.tuple:
    low, high = stand_in, stand_in
    for i in tl.static_range(len(values)):
        value = tl.where(uses[i], values[i], stand_in)
        low = tl.minimum(low, value, tl.PropagateNan.ALL)
        high = tl.maximum(high, value, tl.PropagateNan.ALL)
    return low, high


@triton.jit
def add(
    sums: Moments,
    values: tl.tuple,
    uses: tl.tuple,
    rests: tl.tuple = None,
    EXPONENT: tl.constexpr = 0,
) -> Moments:
    """Add the values that are used. With `rests` they are pairs, in units of `2**EXPONENT`."""
    count, pivot, total, squares, low, high = sums
    values = [value.to(tl.float32) for value in values]
    some = _last_used(values, uses)
    least, most = _extremes(values, uses, some)
    size = tl.maximum(tl.abs(least), tl.abs(most))
    are_close = most - least < tl.minimum(tl.abs(least), tl.abs(most))
    reach = tl.where(are_close, tl.maximum(most - least, size * 2.0**-22), size)
    exponent = tl.minimum(tl.maximum(float_pairs.exponent_field(reach), 1), 253) - 127
    scale, own = float_pairs.power_of_two(-exponent), tl.where(are_close, some, 0.0)
    own_pivot = float_pairs.widen(own, EXPONENT)
    if rests is not None:
        own_rest = tl.where(are_close, _last_used(rests, uses), 0.0)
        own_pivot += float_pairs.widen(own_rest, EXPONENT)

    # Sums that start above every term, and stay there, need only Dekker's three operations.
    START: tl.constexpr = 8.0 * len(values)
    zero, used = tl.zeros_like(some), tl.zeros(some.shape, tl.int32)
    first, first_rest, second, second_rest = zero + START, zero, zero + 16.0, zero
    for i in tl.static_range(len(values)):
        term = tl.where(uses[i], tl.fma(values[i], scale, -own * scale), 0.0)
        first, lost = float_pairs.fast_two_sum(first, term)
        before, second = second, tl.fma(term, term, second)
        first_rest += lost
        second_rest += tl.fma(term, term, before - second)
        if rests is not None:
            rest = tl.where(uses[i], tl.fma(rests[i], scale, -own_rest * scale), 0.0)
            first_rest += rest
            second_rest = tl.fma(rest, 2 * term + rest, second_rest)
        used += uses[i].to(tl.int32)

    exponent += EXPONENT
    own_total = float_pairs.widen_pair(first - START, first_rest, exponent)
    squares += float_pairs.widen_pair(second - 16.0, second_rest, 2 * exponent)
    pivot = tl.where(count == 0, own_pivot, pivot)
    moved = own_pivot - pivot
    moved_total = tl.fma(float_pairs.widen(used.to(tl.float32), 0), moved, own_total)
    squares = tl.fma(moved, own_total + moved_total, squares)
    low = tl.where(used > 0, tl.minimum(low, least, tl.PropagateNan.ALL), low)
    high = tl.where(used > 0, tl.maximum(high, most, tl.PropagateNan.ALL), high)
    return Moments(count + used, pivot, total + moved_total, squares, low, high)

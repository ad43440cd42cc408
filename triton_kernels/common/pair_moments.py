"""Adds a run of float32 values to `Moments` in float64, with 8 float64 instructions for them all.

The run has a pivot of its own, which can be subtracted exactly. That is its minimum if its values
are all within a factor of 2, and otherwise 0. Either way, what is left is no more than twice the
run's range, so its variance does not cancel. A power of two then scales it to below 4, so that no
square overflows or underflows. The sums are pairs of float32, with about 40 bits.
"""

import triton
import triton.language as tl

from . import float_pairs
from .moments import Moments


@triton.jit
def _survey(values: tl.tuple, uses: tl.tuple) -> tl.tuple:
    """The values with 0 for the unused, and the count and extremes of the others.

    Nothing else reads `uses`, since a thread has only seven predicate registers to keep them in.
    """
    kept, count = (), tl.zeros(values[0].shape, tl.int32)
    low = tl.full(count.shape, float("inf"), tl.float32)
    high = -low
    for i in tl.static_range(len(values)):
        value = values[i].to(tl.float32)
        kept, count = kept + (tl.where(uses[i], value, 0.0),), count + uses[i].to(tl.int32)
        low = tl.where(uses[i], tl.minimum(low, value, tl.PropagateNan.ALL), low)
        high = tl.where(uses[i], tl.maximum(high, value, tl.PropagateNan.ALL), high)
    return kept, count, low, high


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
    values, used, least, most = _survey(values, uses)
    size, zero = tl.maximum(tl.abs(least), tl.abs(most)), tl.zeros_like(least)
    are_close = tl.abs(most - least) < tl.minimum(tl.abs(least), tl.abs(most))
    reach = tl.where(are_close, tl.maximum(most - least, size * 2.0**-22), size)
    exponent = tl.minimum(tl.maximum(float_pairs.exponent_field(reach), 1), 253) - 127
    scale, own = float_pairs.power_of_two(-exponent), tl.where(are_close, least, 0.0)
    own_pivot = float_pairs.widen(own, EXPONENT)
    if rests is not None:
        own_rest = zero  # with its rest in the pivot, a flat run has a variance of exactly 0
        for i in tl.static_range(len(values)):
            own_rest = tl.where(values[i] == least, rests[i], own_rest)
        own_rest = tl.where(are_close, own_rest, 0.0)
        own_pivot += float_pairs.widen(own_rest, EXPONENT)

    # Sums that start above every term, and stay there, need only Dekker's three operations.
    START: tl.constexpr = 8.0 * len(values)
    first, first_rest, second, second_rest = zero + START, zero, zero + 16.0, zero
    for i in tl.static_range(len(values)):
        adds = values[i] != 0  # a 0 that is used has a pivot of 0
        term = tl.where(adds, tl.fma(values[i], scale, -own * scale), 0.0)
        first, lost = float_pairs.fast_two_sum(first, term)
        before, second = second, tl.fma(term, term, second)
        first_rest += lost
        second_rest += tl.fma(term, term, before - second)
        if rests is not None:
            rest = tl.where(adds, tl.fma(rests[i], scale, -own_rest * scale), 0.0)
            first_rest += rest
            second_rest = tl.fma(rest, 2 * term + rest, second_rest)

    exponent += EXPONENT
    own_total = float_pairs.widen_pair(first - START, first_rest, exponent)
    squares += float_pairs.widen_pair(second - 16.0, second_rest, 2 * exponent)
    pivot = tl.where(count == 0, own_pivot, pivot)
    moved = own_pivot - pivot
    moved_total = tl.fma(float_pairs.widen(used.to(tl.float32), 0), moved, own_total)
    squares = tl.fma(moved, own_total + moved_total, squares)
    low = tl.minimum(low, least, tl.PropagateNan.ALL)
    high = tl.maximum(high, most, tl.PropagateNan.ALL)
    return Moments(count + used, pivot, total + moved_total, squares, low, high)

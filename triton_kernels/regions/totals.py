"""The running totals of every region of every frame, to which threads add with atomics.

The order of atomics changes from run to run, so all totals are integers. Floats take two passes.
The first finds each region's extremes. The second sums `value - minimum` in fixed point, with as
many fractional bits as the region's range and size leave in 64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import from_bits
from ..common.moments import Moments

TOTAL, SQUARES, LOW, HIGH = (tl.constexpr(field) for field in range(4))
SIGN = tl.constexpr(-(2**63))


class RegionPlace(NamedTuple):
    """Where one region's totals are. They start as zeros."""

    count: tl.tensor  # which frames with the same labels share
    totals: tl.tensor
    field_stride: tl.tensor


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Makes the bits of floats order as the floats do. It is its own inverse."""
    return bits ^ (bits >> 63 & ~SIGN)


@triton.jit
def _keep_highest(place: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    """Keys are unsigned, so that zero is below every value. NaN is above them all."""
    if values.dtype.is_floating():
        bits = _mirror_negatives(values.to(tl.float64).to(tl.int64, bitcast=True))
        keys = tl.where(values != values, ~SIGN, bits)
    else:
        keys = values.to(tl.int64)
    keys = (keys ^ SIGN).to(tl.uint64, bitcast=True)
    tl.atomic_max(place.to(tl.pointer_type(tl.uint64)), keys, live, sem="relaxed")


@triton.jit
def add_extremes(place: RegionPlace, sums: Moments, live: tl.tensor) -> None:
    """The minimum is kept as the maximum of the opposites."""
    opposite = -sums.low if sums.low.dtype.is_floating() else ~sums.low.to(tl.int64)
    _keep_highest(place.totals + LOW * place.field_stride, opposite, live)
    _keep_highest(place.totals + HIGH * place.field_stride, sums.high, live)


@triton.jit
def add_sums(
    place: RegionPlace, total: tl.tensor, squares: tl.tensor, live: tl.tensor, STATS: tl.constexpr
) -> None:
    tl.atomic_add(place.totals, total.to(tl.int64), live, sem="relaxed")
    if STATS:
        own = place.totals + SQUARES * place.field_stride
        tl.atomic_add(own, squares.to(tl.int64), live, sem="relaxed")


@triton.jit
def load_extremes(place: RegionPlace, live: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """In float64 or int64. They mean nothing for an empty region."""
    low = tl.load(place.totals + LOW * place.field_stride, live, other=0) ^ SIGN
    high = tl.load(place.totals + HIGH * place.field_stride, live, other=0) ^ SIGN
    if dtype.is_floating():
        low, high = -from_bits(_mirror_negatives(low)), from_bits(_mirror_negatives(high))
    else:
        low = ~low
    return low, high


@triton.jit
def _exponent(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int64, bitcast=True) >> 52 & 2047) - 1023


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return from_bits(exponent + 1023 << 52)


@triton.jit
def fixed_point(low: tl.tensor, high: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Two exponents. `(value - low) / 2**first` is below 4, and times `2**second` it sums safely."""
    span = high.to(tl.float64) - low.to(tl.float64)
    return tl.minimum(_exponent(span) + 1, 1022), 58 - _exponent(
        tl.maximum(count, 1).to(tl.float64)
    )

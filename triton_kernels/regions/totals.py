"""The running totals of every region of every frame, to which threads add with atomics.

The order of atomics changes from run to run, so all totals are integers. Floats take two passes.
The first finds each region's extremes. The second sums `value - minimum` in fixed point, with as
many fractional bits as the region's range and size leave in 64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments
from ..common.batches import FiveDims, divide, frame_offset
from ..common.launch import await_earlier_kernels, from_bits, kernel
from ..common.moments import Moments, StatsPointers

TOTAL, SQUARES, LOW, HIGH = (tl.constexpr(field) for field in range(4))
BLOCK = tl.constexpr(256)
SIGN = tl.constexpr(-(2**63))


class RegionPlace(NamedTuple):
    """Where one region's totals are. They start as zeros."""

    count: tl.tensor  # which frames with the same labels share
    totals: tl.tensor
    field_stride: tl.tensor


class RegionScratch(NamedTuple):
    """The counts lie as `(outer, inner, label)`, and then come the totals.

    Those lie as `(outer, inner, frame // lanes, field, label, frame % lanes)`, so that the atomics
    of neighbouring lanes share a transaction. The frames that share labels are the channels.
    """

    labels: tl.int32
    counts: tl.int64
    group_stride: tl.int64
    plane_stride: tl.int64


@triton.jit
def find_place(
    scratch: tl.tensor,
    layout: RegionScratch,
    plane: tl.tensor,
    frame: tl.tensor,
    label: tl.tensor,
    LANES: tl.constexpr,
) -> RegionPlace:
    plane, label = plane.to(tl.int64), label.to(tl.int64)
    group = layout.counts + plane * layout.plane_stride
    group += (frame // LANES).to(tl.int64) * layout.group_stride
    own = scratch + (group + label * LANES + frame % LANES)
    field_stride = layout.labels.to(tl.int64) * LANES
    return RegionPlace(scratch + (plane * layout.labels + label), own, field_stride)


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
def add_extremes(place: RegionPlace, low: tl.tensor, high: tl.tensor, live: tl.tensor) -> None:
    """The minimum is kept as the maximum of the opposites."""
    opposite = -low if low.dtype.is_floating() else ~low.to(tl.int64)
    _keep_highest(place.totals + LOW * place.field_stride, opposite, live)
    _keep_highest(place.totals + HIGH * place.field_stride, high, live)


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
    """Two exponents: `(value - low) / 2**first` is below 4, and has `second` fractional bits."""
    span = high.to(tl.float64) - low.to(tl.float64)
    return tl.minimum(_exponent(span) + 1, 1022), 58 - _exponent(
        tl.maximum(count, 1).to(tl.float64)
    )


@kernel
def finish_regions(
    frames: tl.tensor,
    scratch: tl.tensor,
    outs: StatsPointers,
    results: tl.int32,
    sizes: FiveDims,
    out_strides: FiveDims,
    layout: RegionScratch,
    correction: tl.int64,
    LANES: tl.constexpr,
    SUMS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Turn the totals into results. `frames` only gives the dtype."""
    dtype: tl.constexpr = frames.dtype.element_ty
    EXACT: tl.constexpr = SUMS.highest < 2**16
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < results
    index, label = divide(index, layout.labels)
    plane, frame = divide(index, sizes.channels)
    outer, inner = divide(plane, sizes.inner)
    place = find_place(scratch, layout, plane, frame, label, LANES)

    await_earlier_kernels(ARCH)
    count, total = tl.load(place.count, live, other=0), tl.load(place.totals, live, other=0)
    squares = tl.load(place.totals + SQUARES * place.field_stride, live & SUMS.stats, other=0)
    low, high = load_extremes(place, live & (SUMS.stats or not EXACT), dtype)
    pivot = tl.zeros_like(total)
    if not EXACT:
        size, bits = fixed_point(low, high, count)
        pivot, span = low.to(tl.float64), high.to(tl.float64) - low.to(tl.float64)
        unit, fraction = power_of_two(size), power_of_two(-bits)
        # Fixed point cannot hold NaN or infinity, but the extremes show them.
        finite = (span < float("inf")) & (count > 0)
        total = tl.where(finite, total.to(tl.float64) * fraction * unit, float("nan"))
        squares = squares.to(tl.float64) * fraction * unit * unit
    low = tl.where(count > 0, low, tl.full((), SUMS.highest, low.dtype))
    high = tl.where(count > 0, high, tl.full((), SUMS.lowest, high.dtype))
    offset = frame_offset((outer, inner, frame), out_strides) + label
    sums = Moments(count, pivot, total, squares, low, high)
    if SUMS.stats or EXACT:
        moments.store_results(outs, offset, sums, live, correction, False, SUMS.stats)
    else:
        tl.store(outs.mean + offset, moments.mean_about_pivot(sums), live)

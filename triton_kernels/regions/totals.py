"""The running totals of every region of every frame, to which threads add with atomics.

The order of atomics changes from run to run, so all totals are integers. Floats take two passes.
The first finds each region's extremes. The second sums `value - minimum` in fixed point, scaled by
the region's range. Each sum has two words, so that even a large region loses no bit of a float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments
from ..common.batches import FiveDims, divide, frame_offset
from ..common.launch import await_earlier_kernels, from_bits, kernel
from ..common.moments import Moments, StatsPointers
from ..common.unit_moments import SumConfig

TOTAL, SQUARES, LOW, HIGH, TOTAL_REST, SQUARES_REST = (tl.constexpr(field) for field in range(6))
BLOCK = tl.constexpr(256)
SIGN = tl.constexpr(-(2**63))


def count_fields(sums: SumConfig) -> int:
    """How many totals a region needs in each frame."""
    last = SQUARES_REST if sums.stats else TOTAL_REST
    if sums.exact:
        last = HIGH if sums.stats else TOTAL
    return int(last.value) + 1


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

    regions: tl.int32
    first_total: tl.int64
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
    group = layout.first_total + plane * layout.plane_stride
    group += (frame // LANES).to(tl.int64) * layout.group_stride
    own = scratch + (group + label * LANES + frame % LANES)
    field_stride = layout.regions.to(tl.int64) * LANES
    return RegionPlace(scratch + (plane * layout.regions + label), own, field_stride)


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
def add(place: RegionPlace, FIELD: tl.constexpr, values: tl.tensor, live: tl.tensor) -> None:
    own = place.totals + FIELD * place.field_stride
    tl.atomic_add(own, values.to(tl.int64), live, sem="relaxed")


@triton.jit
def _load(place: RegionPlace, FIELD: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(place.totals + FIELD * place.field_stride, live, other=0)


@triton.jit
def load_extremes(place: RegionPlace, live: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """In float64 or int64. They mean nothing for an empty region."""
    low = _load(place, LOW, live) ^ SIGN
    high = _load(place, HIGH, live) ^ SIGN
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
def range_exponent(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A region's values less their minimum are below 4 times this power of two."""
    return tl.minimum(_exponent(high.to(tl.float64) - low.to(tl.float64)) + 1, 1022)


@triton.jit
def _one(count: tl.tensor) -> tl.tensor:
    """What stands for 1 in fixed point. A word has room for `count` squares of scaled values."""
    return power_of_two(58 - _exponent(tl.maximum(count, 1).to(tl.float64)))


@triton.jit
def add_fixed_point(
    place: RegionPlace,
    FIELD: tl.constexpr,
    REST: tl.constexpr,
    scaled: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
) -> None:
    one = _one(count)
    whole = tl.floor(scaled * one)
    add(place, FIELD, whole, live)
    add(place, REST, (scaled * one - whole) * one, live)


@triton.jit
def _load_fixed_point(
    place: RegionPlace, FIELD: tl.constexpr, REST: tl.constexpr, count: tl.tensor, live: tl.tensor
) -> tl.tensor:
    one = _one(count)
    return (_load(place, FIELD, live).to(tl.float64) + _load(place, REST, live) / one) / one


@triton.jit
def _store_floats(
    place: RegionPlace,
    outs: StatsPointers,
    offset: tl.tensor,
    sums: Moments,
    live: tl.tensor,
    correction: tl.tensor,
    STATS: tl.constexpr,
) -> None:
    """`sums` has the count and the extremes. Results are scaled back last, so none overflows."""
    count, low, high = sums.count, sums.low.to(tl.float64), sums.high.to(tl.float64)
    size, scale = count.to(tl.float64), power_of_two(range_exponent(low, high))
    total = _load_fixed_point(place, TOTAL, TOTAL_REST, count, live)
    # Fixed point cannot hold NaN or infinity, but the extremes show them.
    total = tl.where(high - low < float("inf"), total, float("nan"))
    infinite = (low == float("-inf")) | (high == float("inf"))
    tl.store(outs.mean + offset, tl.where(infinite, low + high, low + total / size * scale), live)
    if STATS:
        spread = _load_fixed_point(place, SQUARES, SQUARES_REST, count, live) - total * (
            total / size
        )
        std = moments.deviation(spread, count, correction) * scale
        moments.store_others(outs, offset, std, sums, live)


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
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < results
    index, label = divide(index, layout.regions)
    plane, frame = divide(index, sizes.channels)
    outer, inner = divide(plane, sizes.inner)
    place = find_place(scratch, layout, plane, frame, label, LANES)

    await_earlier_kernels(ARCH)
    count = tl.load(place.count, live, other=0)
    low, high = load_extremes(place, live & (SUMS.stats or not SUMS.exact), dtype)
    low = tl.where(count > 0, low, tl.full((), SUMS.highest, low.dtype))
    high = tl.where(count > 0, high, tl.full((), SUMS.lowest, high.dtype))
    total, squares = _load(place, TOTAL, live), _load(place, SQUARES, live & SUMS.stats)
    sums = Moments(count, tl.zeros_like(count), total, squares, low, high)
    offset = frame_offset((outer, inner, frame), out_strides) + label
    if SUMS.exact:
        moments.store_results(outs, offset, sums, live, correction, False, SUMS.stats)
    else:
        _store_floats(place, outs, offset, sums, live, correction, SUMS.stats)

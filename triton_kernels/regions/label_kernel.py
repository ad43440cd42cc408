"""The kernels of `region_means` and `region_stats`.

A lane takes one unit of `common/units.py`. Regions are mostly compact, so a unit holds few labels.
For each of them in turn, the lane goes through its frames and adds that label's pixels to the
region's totals. The work on the labels is thus done once for many frames, and nothing is sorted.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments, units
from ..common.batches import FiveDims, divide, frame_offset
from ..common.launch import await_earlier_kernels, kernel
from ..common.moments import Moments, StatsPointers
from ..common.units import Rectangle, Unit, UnitSource
from . import totals
from .totals import RegionPlace

BLOCK = tl.constexpr(256)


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
def _place(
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
def _load_labels(
    source: UnitSource, unit: Unit, count: tl.tensor, BOOLS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """A unit's labels in 32 bits, with `count` in the place of those that do not count."""
    rows, labels = units.load(source, unit, BOOLS, CONFIG), ()
    for i in tl.static_range(CONFIG.height):
        known = tl.minimum(rows[i].to(tl.int64).to(tl.uint64), count.to(tl.uint64)).to(tl.int32)
        labels += (tl.where((i < unit.rows)[:, None], known, count),)
    return labels


@triton.jit
def _next_label(labels: tl.tuple, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Each lane's lowest label from `first` on, or `count`. Lower ones wrap to large distances."""
    distances = [(row - first[:, None]).to(tl.uint32) for row in labels]
    nearest = distances[0]
    for i in tl.static_range(1, len(labels)):
        nearest = tl.minimum(nearest, distances[i])
    return first + tl.minimum(tl.min(nearest, 1), (count - first).to(tl.uint32)).to(tl.int32)


@triton.jit
def _reduce_unit(
    rows: tl.tuple,
    uses: tl.tuple,
    dtype: tl.constexpr,
    together: tl.tensor,
    STATS: tl.constexpr,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Moments:
    """With no pivot. Where the units are `together` in one region, each lane gets the whole sum."""
    sums = moments.start(rows[0], dtype, True, True, SUMS.lowest, SUMS.highest)
    for i in tl.static_range(len(rows)):
        values = tl.where(uses[i], rows[i], tl.zeros_like(rows[i]))
        sums = moments.add(sums, values, uses[i], STATS, False)
    count, _, total, squares, low, high = sums
    low_or_nan = tl.sum(tl.where(low != low, low, 0), 1)  # `tl.min` skips NaN
    fields = tl.sum(count, 1), tl.sum(total, 1), tl.sum(squares, 1), low_or_nan
    low, high = tl.min(low, 1).to(low.dtype), tl.max(high, 1).to(low.dtype)
    count, total, squares, spoiled = fields
    if together:
        GROUP: tl.constexpr = CONFIG.threads // CONFIG.lanes
        count = moments.fold_lanes(count[:, None], tl.sum, GROUP, CONFIG.lanes)
        total = moments.fold_lanes(total[:, None], tl.sum, GROUP, CONFIG.lanes)
        squares = moments.fold_lanes(squares[:, None], tl.sum, GROUP, CONFIG.lanes)
        spoiled = moments.fold_lanes(spoiled[:, None], tl.sum, GROUP, CONFIG.lanes)
        low = moments.fold_lanes(low[:, None], tl.min, GROUP, CONFIG.lanes)
        high = moments.fold_lanes(high[:, None], tl.max, GROUP, CONFIG.lanes)
    if low.dtype.is_floating():
        low, high = low + spoiled, high + spoiled
    return Moments(count, total, total, squares, low, high)


@kernel
def add_regions(
    frames: tl.tensor,
    labels: tl.tensor,
    scratch: tl.tensor,
    sizes: FiveDims,
    frame_strides: FiveDims,
    label_strides: FiveDims,
    layout: RegionScratch,
    blocks: tl.int32,
    spans: tl.int32,
    span: tl.int32,
    SECOND_PASS: tl.constexpr,
    BOOL_LABELS: tl.constexpr,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program takes one of a frame's `blocks` of units through one of the `spans` of frames.

    `CONFIG.lanes` neighbouring lanes have the same unit, and take its frames in turn.
    """
    dtype: tl.constexpr = frames.dtype.element_ty
    EXACT: tl.constexpr = SUMS.highest < 2**16
    LANES: tl.constexpr = CONFIG.lanes
    thread = tl.arange(0, CONFIG.threads)
    index, block = divide(tl.program_id(0), blocks)
    plane, own_span = divide(index, spans)
    outer, inner = divide(plane, sizes.inner)
    begin, zero = own_span * span, tl.full((), 0, tl.int64)
    end = tl.minimum(begin + span, sizes.channels).to(tl.int32)
    whole = Rectangle(zero, zero, sizes.rows.to(tl.int32), sizes.cols.to(tl.int32))
    unit = units.find(whole, block * (CONFIG.threads // LANES) + thread // LANES, CONFIG)

    await_earlier_kernels(ARCH)
    source = units.source(labels, (outer, inner, zero), label_strides)
    own_labels = _load_labels(source, unit, layout.labels, BOOL_LABELS, CONFIG)
    label = _next_label(own_labels, tl.zeros_like(thread), layout.labels)
    while tl.min(label) < layout.labels:
        together = tl.min(label) == tl.max(label)
        has_label = label < layout.labels
        uses = [row == tl.where(has_label, label, -1)[:, None] for row in own_labels]
        needed = [tl.max(use.to(tl.int32), 1) != 0 for use in uses]
        writes = has_label & (thread < tl.where(together, LANES, CONFIG.threads))
        for first in range(begin, end, LANES):
            frame = first + thread % LANES
            pixels = units.at(
                units.source(frames, (outer, inner, frame), frame_strides), unit, CONFIG
            )
            rows = ()
            for i in tl.static_range(CONFIG.height):
                values = units.load_row(pixels, i, needed[i] & (frame < end), CONFIG)
                rows += ((values != 0).to(dtype) if SUMS.highest == 1 else values,)
            place = _place(scratch, layout, plane, frame, label, LANES)
            live = writes & (frame < end)
            if SECOND_PASS:
                _add_in_fixed_point(
                    rows,
                    uses,
                    place,
                    has_label & (frame < end),
                    live,
                    together,
                    dtype,
                    SUMS,
                    CONFIG,
                )
            else:
                sums = _reduce_unit(
                    rows, uses, dtype, together, SUMS.stats or not EXACT, SUMS, CONFIG
                )
                if first == 0:
                    tl.atomic_add(
                        place.count, sums.count.to(tl.int64), live & (frame == 0), sem="relaxed"
                    )
                if EXACT:
                    totals.add_sums(place, sums.total, sums.squares, live, SUMS.stats)
                if SUMS.stats or not EXACT:
                    totals.add_extremes(place, sums, live)
        label = _next_label(own_labels, tl.minimum(label, layout.labels - 1) + 1, layout.labels)


@triton.jit
def _add_in_fixed_point(
    rows: tl.tuple,
    uses: tl.tuple,
    place: RegionPlace,
    reads: tl.tensor,
    writes: tl.tensor,
    together: tl.tensor,
    dtype: tl.constexpr,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    low, high = totals.load_extremes(place, reads, dtype)
    size, bits = totals.fixed_point(low, high, tl.load(place.count, reads, other=0))
    pivot, scale = low.to(tl.float64)[:, None], totals.power_of_two(-size)[:, None]
    terms = [(row.to(tl.float64) - pivot) * scale for row in rows]
    sums = _reduce_unit(terms, uses, tl.float64, together, SUMS.stats, SUMS, CONFIG)
    one = totals.power_of_two(bits)
    totals.add_sums(place, sums.total * one + 0.5, sums.squares * one + 0.5, writes, SUMS.stats)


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
    place = _place(scratch, layout, plane, frame, label, LANES)

    await_earlier_kernels(ARCH)
    count, total = tl.load(place.count, live, other=0), tl.load(place.totals, live, other=0)
    squares = tl.load(
        place.totals + totals.SQUARES * place.field_stride, live & SUMS.stats, other=0
    )
    low, high = totals.load_extremes(place, live & (SUMS.stats or not EXACT), dtype)
    pivot = tl.zeros_like(total)
    if not EXACT:
        size, bits = totals.fixed_point(low, high, count)
        pivot, span = low.to(tl.float64), high.to(tl.float64) - low.to(tl.float64)
        unit, fraction = totals.power_of_two(size), totals.power_of_two(-bits)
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

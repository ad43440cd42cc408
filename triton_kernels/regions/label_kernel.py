"""The kernel of `region_means` and `region_stats`.

A lane takes one unit of `common/units.py`. Regions are mostly compact, so a unit holds few labels.
For each of them in turn, the lane goes through its frames and adds that label's pixels to the
region's totals. The work on the labels is thus done once for many frames, and nothing is sorted.
"""

import triton
import triton.language as tl

from ..common import moments, packed, pair_moments, unit_moments, units
from ..common.batches import FiveDims, divide
from ..common.launch import await_earlier_kernels, kernel
from ..common.moments import Moments
from ..common.sorting import columns, joined
from ..common.units import Rectangle, Unit, UnitSource
from . import totals
from .totals import RegionPlace, RegionScratch


@triton.jit
def _load_labels(
    source: UnitSource, unit: Unit, count: tl.tensor, BOOLS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """A unit's labels in 32 bits, with `count` in the place of those that do not count."""
    own, labels = units.at(source, unit, CONFIG), ()
    for i in tl.static_range(CONFIG.height):
        row = units.load_row(own, i, i < unit.rows, False, CONFIG)
        row = row != 0 if BOOLS else row
        known = tl.minimum(row.to(tl.int64).to(tl.uint64), count.to(tl.uint64)).to(tl.int32)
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
def _as_choice(use: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For each word of pixels, a word with a byte for each of them that is 1 if it is used."""
    PIXELS: tl.constexpr = 32 // dtype.primitive_bitwidth
    flags, words = columns(use.to(tl.int32)), ()
    for first in tl.static_range(0, len(flags), PIXELS):
        word = flags[first]
        for i in tl.static_range(1, PIXELS):
            word |= flags[first + i] << 8 * i
        words += (word,)
    return joined(words)


@triton.jit
def _reduce_unit(
    rows: tl.tuple,
    uses: tl.tuple,
    dtype: tl.constexpr,
    STATS: tl.constexpr,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    """The moments of each column, with no pivot."""
    sums = moments.start(rows[0], dtype, True, True, SUMS.lowest, SUMS.highest)
    for i in tl.static_range(len(rows)):
        if CONFIG.packed:
            total = packed.add_chosen(rows[i], uses[i], sums.total, dtype, ARCH)
            sums = Moments(sums[0], sums[1], total, sums[3], sums[4], sums[5])
        else:
            values = tl.where(uses[i], rows[i], tl.zeros_like(rows[i]))
            sums = moments.add(sums, values, uses[i], STATS, False)
    return sums


@triton.jit
def _reduce_run(
    rows: tl.tuple, uses: tl.tuple, pivot: tl.tensor, scale: tl.tensor, SUMS: tl.constexpr
) -> Moments:
    """The unit's sums of `(value - pivot) * scale`. Moments with a count keep their pivot."""
    count, _, total, squares, low, high = moments.start(
        pivot, tl.float32, True, True, SUMS.lowest, SUMS.highest
    )
    values, chosen = unit_moments.as_run(rows, rows[0]), unit_moments.as_run(uses, rows[0])
    sums = pair_moments.add(Moments(count + 1, pivot, total, squares, low, high), values, chosen)
    return Moments(count, pivot, sums.total * scale, sums.squares * scale * scale, low, high)


@triton.jit
def _fold(
    values: tl.tensor, fold: tl.constexpr, together: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Over a unit's columns, and over the program's units if they are `together` in a region."""
    folded = fold(values, 1)
    if together:
        UNITS: tl.constexpr = CONFIG.threads // CONFIG.lanes
        folded = moments.fold_lanes(folded[:, None], fold, UNITS, CONFIG.lanes)
    return folded


@triton.jit
def _first_pass(
    sums: Moments,
    place: RegionPlace,
    live: tl.tensor,
    together: tl.tensor,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if SUMS.exact:
        totals.add(place, totals.TOTAL, _fold(sums.total, tl.sum, together, CONFIG), live)
        if SUMS.stats:
            totals.add(place, totals.SQUARES, _fold(sums.squares, tl.sum, together, CONFIG), live)
    if SUMS.stats or not SUMS.exact:
        low, high = (
            _fold(sums.low, tl.min, together, CONFIG),
            _fold(sums.high, tl.max, together, CONFIG),
        )
        if low.dtype.is_floating():  # `tl.min` skips NaN
            spoiled = _fold(tl.where(sums.low != sums.low, sums.low, 0), tl.sum, together, CONFIG)
            low, high = low + spoiled, high + spoiled
        totals.add_extremes(place, low, high, live)


@triton.jit
def _second_pass(
    rows: tl.tuple,
    uses: tl.tuple,
    place: RegionPlace,
    exists: tl.tensor,
    live: tl.tensor,
    together: tl.tensor,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    low, high = totals.load_extremes(place, exists, rows[0].dtype)
    count = tl.load(place.count, exists, other=0)
    scale = totals.power_of_two(-totals.range_exponent(low, high))
    low, scale = low.to(tl.float64)[:, None], scale[:, None]
    if SUMS.pairs:
        sums = _reduce_run(rows, uses, low, scale, SUMS)
    else:
        terms = [(row.to(tl.float64) - low) * scale for row in rows]
        sums = _reduce_unit(terms, uses, tl.float64, SUMS.stats, SUMS, CONFIG, 0)
    total = _fold(sums.total, tl.sum, together, CONFIG)
    totals.add_fixed_point(place, totals.TOTAL, totals.TOTAL_REST, total, count, live)
    if SUMS.stats:
        squares = _fold(sums.squares, tl.sum, together, CONFIG)
        totals.add_fixed_point(place, totals.SQUARES, totals.SQUARES_REST, squares, count, live)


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
    EXTREMES: tl.constexpr = SUMS.stats or not SUMS.exact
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
    own_labels = _load_labels(source, unit, layout.regions, BOOL_LABELS, CONFIG)
    label = _next_label(own_labels, tl.zeros_like(thread), layout.regions)
    while tl.min(label) < layout.regions:
        together = tl.min(label) == tl.max(label)
        has_label = label < layout.regions
        uses = [row == tl.where(has_label, label, -1)[:, None] for row in own_labels]
        counts = joined([tl.sum(use.to(tl.int32), 1) for use in uses])
        needed = columns(counts > 0)
        if CONFIG.packed:
            uses = [_as_choice(use, dtype) for use in uses]
        writes = thread < tl.where(together, LANES, CONFIG.threads)
        if not SECOND_PASS and begin == 0:
            count = _fold(counts, tl.sum, together, CONFIG).to(tl.int64)
            counter = totals.find_place(scratch, layout, plane, begin, label, LANES).count
            tl.atomic_add(counter, count, has_label & writes & (thread % LANES == 0), sem="relaxed")
        for first in range(begin, end, LANES):
            frame = first + thread % LANES
            pixels = units.source(frames, (outer, inner, frame), frame_strides)
            pixels, rows = units.at(pixels, unit, CONFIG), ()
            for i in tl.static_range(CONFIG.height):
                values = units.load_row(pixels, i, needed[i] & (frame < end), CONFIG.packed, CONFIG)
                rows += ((values != 0).to(dtype) if SUMS.bools else values,)
            place = totals.find_place(scratch, layout, plane, frame, label, LANES)
            exists = has_label & (frame < end)
            if SECOND_PASS:
                _second_pass(rows, uses, place, exists, exists & writes, together, SUMS, CONFIG)
            else:
                sums = _reduce_unit(rows, uses, dtype, EXTREMES, SUMS, CONFIG, ARCH)
                _first_pass(sums, place, exists & writes, together, SUMS, CONFIG)
        label = _next_label(own_labels, tl.minimum(label, layout.regions - 1) + 1, layout.regions)

"""The kernel of `tile_means` and `tile_stats`: the reduction that keeps `Moments`.

Where it splits tiles into subtiles it writes their moments to scratch, for `merging.py` to join.
"""

import triton
import triton.language as tl

from ..common import moments, packed, pair_moments
from ..common.launch import from_bits, kernel
from ..common.moments import Moments, StatsPointers
from .subtiles import TileGeometry, reduce_subtiles


@triton.jit
def _start(
    like: tl.tensor, dtype: tl.constexpr, context: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    """The state is the moments, and the limits of the values that count."""
    if CONFIG.packed:
        empty = packed.start(like)
    elif CONFIG.gathers:  # a lane adds many values here, so floats are always summed in float64
        empty = moments.start(like, dtype, True, True, CONFIG.lowest, CONFIG.highest)
        if not CONFIG.pairs:
            pivot = tl.zeros_like(empty.low)
            empty = Moments(empty[0], pivot, empty[2], empty[3], empty[4], empty[5])
    else:
        COUNTS: tl.constexpr = CONFIG.masked or CONFIG.limited
        empty = moments.start(like, dtype, COUNTS, CONFIG.stats, CONFIG.lowest, CONFIG.highest)
    low, high = context[5], context[6]
    if dtype.is_floating():
        low, high = from_bits(low), from_bits(high)
    return empty, low.to(empty.low.dtype), high.to(empty.low.dtype)


@triton.jit
def _keep_valid(
    values: tl.tuple,
    uses: tl.tuple,
    live: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The values and their uses, without the values outside the limits."""
    kept, kept_uses = (), ()
    for i in tl.static_range(len(values)):
        value = values[i]
        if CONFIG.packed:
            use = tl.where(live, uses[i] & packed.within(value, low, high), 0)
        else:
            value = value.to(low.dtype)
            if CONFIG.highest < 2**16:  # one comparison, in which values below `low` wrap round
                span = tl.where(uses[i], high - low + 1, 0)
                use = (value - low).to(tl.uint32) < span.to(tl.uint32)
            else:
                use = uses[i] & (value >= low) & (value <= high)
            value = tl.where(use, value, 0)
        kept, kept_uses = kept + (value,), kept_uses + (use,)
    return kept, kept_uses


@triton.jit
def _add_around_pivot(sums: Moments, values: tl.tuple, uses: tl.tuple) -> Moments:
    """As `moments.add`, but with fewer selections: the pivot stands in for unused values.

    The pivot has the values' dtype here. The extremes mean nothing until there is a count.
    """
    count, pivot, total, squares, low, high = sums
    some = tl.zeros_like(values[0])
    for i in tl.static_range(len(values)):
        some = tl.where(uses[i], values[i], some)
    fresh = count == 0
    pivot = tl.where(fresh, some.to(pivot.dtype), pivot)
    low, high = tl.where(fresh, pivot, low), tl.where(fresh, pivot, high)
    for i in tl.static_range(len(values)):
        value = tl.where(uses[i], values[i].to(pivot.dtype), pivot)
        term = value.to(tl.float64) - pivot.to(tl.float64)
        count, total, squares = count + uses[i].to(tl.int32), total + term, squares + term * term
        low = tl.minimum(low, value, tl.PropagateNan.ALL)
        high = tl.maximum(high, value, tl.PropagateNan.ALL)
    return Moments(count, pivot, total, squares, low, high)


@triton.jit
def _add_gathered(sums: Moments, values: tl.tuple, uses: tl.tuple, CONFIG: tl.constexpr) -> Moments:
    before = sums.total
    if before.dtype.is_floating():  # these values are summed first, so that the total rounds once
        sums = Moments(sums[0], sums[1], tl.zeros_like(before), sums[3], sums[4], sums[5])
    if CONFIG.stats and before.dtype.is_floating():
        sums = _add_around_pivot(sums, values, uses)
    else:
        for i in tl.static_range(len(values)):
            value = values[i]
            if CONFIG.masked:
                value = tl.where(uses[i], value, tl.zeros_like(value))
            sums = moments.add(sums, value, uses[i], CONFIG.stats)
    if before.dtype.is_floating():
        sums = Moments(sums[0], sums[1], sums.total + before, sums[3], sums[4], sums[5])
    return sums


@triton.jit
def _sum_pairwise(terms: tl.tuple) -> tl.tensor:
    total = terms[0]
    if len(terms) > 1:
        total = _sum_pairwise(terms[0::2]) + _sum_pairwise(terms[1::2])
    return total


@triton.jit
def _add_run(sums: Moments, values: tl.tuple, uses: tl.tuple) -> Moments:
    """For a mean, gathered floats may be added in float32, as those of a vector's column are."""
    count, terms = sums.count, ()
    for i in tl.static_range(len(values)):
        count += uses[i].to(tl.int32)
        terms += (tl.where(uses[i], values[i].to(tl.float32), 0.0),)
    total = sums.total + _sum_pairwise(terms).to(tl.float64)
    return Moments(count, sums[1], total, sums[3], sums[4], sums[5])


@triton.jit
def _add(
    state: tl.tuple,
    values: tl.tuple,
    uses: tl.tuple,
    live: tl.tensor,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    sums, low, high = state
    if CONFIG.limited:
        values, uses = _keep_valid(values, uses, live, low, high, CONFIG)
    if CONFIG.packed:
        for i in tl.static_range(len(values)):
            sums = packed.add(sums, values[i], uses[i], live, CONFIG.stats, ARCH)
    elif CONFIG.gathers and CONFIG.pairs:
        sums = (
            pair_moments.add(sums, values, uses) if CONFIG.stats else _add_run(sums, values, uses)
        )
    elif CONFIG.gathers:
        sums = _add_gathered(sums, values, uses, CONFIG)
    else:  # it is cheaper to drop the columns that are not live once, in `_finish`
        sums = moments.add(sums, values[0], uses[0], CONFIG.stats)
    return sums, low, high


@triton.jit
def _finish(state: tl.tuple, chosen: tl.tensor, CONFIG: tl.constexpr) -> Moments:
    sums = state[0]
    TEAM: tl.constexpr = CONFIG.lanes * CONFIG.row_lanes
    # A lane's 32-bit sums of 16-bit values have room for only a few more lanes.
    IS_16_BITS: tl.constexpr = CONFIG.highest == 32767 or CONFIG.highest == 65535
    if CONFIG.packed:
        sums = packed.finish(sums, CONFIG.highest)
    if CONFIG.gathers:
        sums = Moments(sums[0], sums.pivot.to(sums.total.dtype), sums[2], sums[3], sums[4], sums[5])
        if IS_16_BITS and TEAM > 4:
            sums = moments.widen(sums)
        sums = Moments(*[field[:, None] for field in sums])
        if CONFIG.stats and sums.total.dtype.is_floating():
            chosen = sums.count > 0
    elif IS_16_BITS and TEAM * CONFIG.vector > 128:
        sums = Moments(sums[0], sums[1], sums.total.to(tl.int64), sums[3], sums[4], sums[5])
    return moments.reduce(
        sums, chosen, TEAM, CONFIG.stats, CONFIG.lowest, CONFIG.highest, CONFIG.interleave
    )


@triton.jit
def _write(
    sums: Moments,
    context: tl.tuple,
    offset: tl.tensor,
    pixels: tl.tensor,
    live: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    partials, outs, field_stride, correction, fits_float32, _, _ = context
    if not CONFIG.masked and not CONFIG.limited:
        sums = Moments(pixels, sums[1], sums[2], sums[3], sums[4], sums[5])
    if CONFIG.splits:
        moments.store_partial(partials + offset, field_stride, sums, live, CONFIG.stats)
    else:
        moments.store_results(outs, offset, sums, live, correction, fits_float32, CONFIG.stats)


@kernel
def reduce_tiles(
    frames: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
    outs: StatsPointers,
    geometry: TileGeometry,
    field_stride: tl.int64,
    correction: tl.int64,
    fits_float32: tl.int32,
    low: tl.int64,
    high: tl.int64,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`outs` are None where tiles are split. For floats the limits are from `float_bits`."""
    context = partials, outs, field_stride, correction, fits_float32, low, high
    reduce_subtiles(frames, mask, geometry, context, _start, _add, _finish, _write, CONFIG, ARCH)

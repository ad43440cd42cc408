"""The kernels of `tile_means` and `tile_stats`: the reduction that keeps `Moments`.

`reduce_tiles` reads the frames. Where it splits tiles into subtiles it writes their moments to
scratch, and `merge_subtiles` joins them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import moments, packed
from ..common.launch import await_earlier_kernels, kernel
from ..common.moments import Moments
from .subtiles import TileGeometry, reduce_subtiles


class StatsPointers(NamedTuple):
    """All but the mean are None for `tile_means`, and all are None where tiles are split."""

    mean: tl.tensor
    std: tl.tensor
    min: tl.tensor
    max: tl.tensor
    count: tl.tensor


class FiveDims(NamedTuple):
    outer: tl.int64
    inner: tl.int64
    channels: tl.int64
    rows: tl.int64
    cols: tl.int64


@triton.jit
def _start(like: tl.tensor, dtype: tl.constexpr, _: tl.tuple, CONFIG: tl.constexpr) -> Moments:
    if CONFIG.packed:
        empty = packed.start(like)
    elif CONFIG.gathers:  # a lane adds many values here, so floats are always summed in float64
        empty = moments.start(like, dtype, True, True, CONFIG.lowest, CONFIG.highest)
        empty = Moments(empty[0], tl.zeros_like(empty.low), empty[2], empty[3], empty[4], empty[5])
    else:
        empty = moments.start(
            like, dtype, CONFIG.masked, CONFIG.stats, CONFIG.lowest, CONFIG.highest
        )
    return empty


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
def _add(
    sums: Moments,
    values: tl.tuple,
    uses: tl.tuple,
    live: tl.tensor,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    if CONFIG.packed:
        for i in tl.static_range(len(values)):
            sums = packed.add(sums, values[i], uses[i], live, CONFIG.stats, ARCH)
    elif CONFIG.gathers:
        sums = _add_gathered(sums, values, uses, CONFIG)
    else:  # it is cheaper to drop the columns that are not live once, in `_finish`
        sums = moments.add(sums, values[0], uses[0], CONFIG.stats)
    return sums


@triton.jit
def _finish(sums: Moments, chosen: tl.tensor, CONFIG: tl.constexpr) -> Moments:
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
    partials, outs, field_stride, correction, fits_float32 = context
    if not CONFIG.masked:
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
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    context = partials, outs, field_stride, correction, fits_float32
    reduce_subtiles(frames, mask, geometry, context, _start, _add, _finish, _write, CONFIG, ARCH)


@kernel
def merge_subtiles(
    frames: tl.tensor,
    partials: tl.tensor,
    outs: StatsPointers,
    tiles: tl.int64,
    parts: tl.int32,
    sizes: FiveDims,
    out_strides: FiveDims,
    correction: tl.int64,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Join the subtiles of each tile, always in the same order. `frames` only gives the dtype.

    `partials` has the shape `(field, *sizes, parts)`.
    """
    dtype: tl.constexpr = frames.dtype.element_ty
    lane = tl.arange(0, TILES * PARTS)
    tile = tl.program_id(0).to(tl.int64) * TILES + lane // PARTS
    place = partials + tile * parts + lane % PARTS
    parts_left = tl.where(tile < tiles, parts - lane % PARTS, 0)

    await_earlier_kernels(ARCH)
    merged = moments.load_partial(place, tiles * parts, parts_left > 0, dtype, STATS)
    for done in range(PARTS, parts, PARTS):
        more = moments.load_partial(place + done, tiles * parts, parts_left > done, dtype, STATS)
        pairs = [tl.join(merged[i], more[i]) for i in (0, 1, 2, 3, 4, 5)]
        merged = moments.reduce(pairs, pairs[0] > 0, 1, STATS, LOWEST, HIGHEST)
    column = [field[:, None] for field in merged]
    merged = moments.reduce(column, column[0] > 0, PARTS, STATS, LOWEST, HIGHEST)

    index, offset = tile.to(tl.int32), tl.zeros_like(tile)
    for dim in tl.static_range(4, 0, -1):
        offset += index % sizes[dim].to(tl.int32) * out_strides[dim].to(tl.int64)
        index //= sizes[dim].to(tl.int32)
    offset += index * out_strides.outer.to(tl.int64)
    live = (tile < tiles) & (lane % PARTS == 0)
    moments.store_results(outs, offset, merged, live, correction, False, STATS)

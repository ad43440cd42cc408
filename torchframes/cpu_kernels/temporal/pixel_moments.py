"""Each pixel's count, sums and extremes over time, and the statistics that follow from them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import decode, rank
from ..common.moments import mean_and_std
from ..common.pointers import load, store, store_after, write
from ..common.vectors import Number, convert, full, maximum, minimum, where
from ..tiles.columns import Columns, Reduction, reduction_of
from .visits import Reading, Visit, fetch, place

SUMS_BYTES = 32  # of a pixel's total, squares, count and pivot
_RESULT_LANES = 8  # no more than any `Tracking.lanes`


@dataclass(frozen=True)
class Tracking(Reading):
    """Which moments are kept. A count, and a low or high alone, are left to run time."""

    sums: bool
    squares: bool
    extremes: bool
    total: Number
    reduction: Reduction  # has the narrow types that hold the sums of a group of frames


@functools.cache
def tracking_of(
    frames: torch.dtype, total: torch.dtype | None, squares: bool, extremes: bool
) -> Tracking:
    reduction = reduction_of(frames, squares, False, 1)
    kept = types.int32 if total == torch.int32 else reduction.wide
    sums = total is not None
    return Tracking(reduction.pixel, reduction.lanes, sums, squares, extremes, kept, reduction)


@inline
def _merge_pivoted(
    how: Tracking,
    state: Columns,
    at: int,
    skipped: int,
    used: Any,
    pivot: Any,
    total: Any,
    squares: Any,
) -> None:
    """Merge a group's sums into the state's, around whichever pivot is nearer the new mean."""
    wide = how.total
    old_used = convert(load(state.counts, at, types.int64, how.lanes), wide)
    old_pivot = load(state.pivots, at, wide, how.lanes)
    old_total = load(state.totals, at, wide, how.lanes)
    old_squares = load(state.squares, at, wide, how.lanes)
    pivot = where(used == 0, old_pivot, pivot)
    old_pivot = where(old_used == 0, pivot, old_pivot)

    gap = pivot - old_pivot
    moved, old_moved = total + used * gap, old_total - old_used * gap
    around_old, around_new = old_total + moved, old_moved + total
    switch = maximum(around_new, around_new * -1) < maximum(around_old, around_old * -1)
    squares = where(
        switch,
        (old_squares - gap * (old_total + old_moved)) + squares,
        old_squares + (squares + gap * (total + moved)),
    )
    store_after(state.pivots, at, where(switch, pivot, old_pivot), skipped)
    store_after(state.totals, at, where(switch, around_new, around_old), skipped)
    store_after(state.squares, at, squares, skipped)


@inline
def _merge_extremes(
    how: Tracking, state: Columns, at: int, skipped: int, low: Any, high: Any
) -> None:
    """`low` and `high` are ranks, so a NaN shows in only one of them, according to its sign."""
    pixel = how.pixel
    if state.lows:
        old = rank(pixel, load(state.lows, at, pixel.bits, how.lanes))
        low, high = minimum(low, old), where(old > pixel.highest, old, high)
    if state.highs:
        old = rank(pixel, load(state.highs, at, pixel.bits, how.lanes))
        low, high = where(old < pixel.lowest, old, low), maximum(high, old)
    if pixel.floating:
        spoilt = (low < pixel.lowest) | (high > pixel.highest)
        nan = full(pixel.nan, pixel.bits, how.lanes)
        low, high = where(spoilt, nan, low), where(spoilt, nan, high)
    if state.lows:
        store_after(state.lows, at, rank(pixel, low), skipped)
    if state.highs:
        store_after(state.highs, at, rank(pixel, high), skipped)


@inline
def add_frames(how: Tracking, visit: Visit, state: Columns, pitch: int) -> None:
    """Add the frames of a visit to `state`, where a field that is not kept has the address 0."""
    pixel, narrow = how.pixel, how.reduction
    for row in range(visit.height):
        for slot in range(0, visit.width, how.lanes):
            column, ahead = place(how, visit, row, slot)
            used = full(0 if how.masked else visit.frames, types.uint8, how.lanes)
            pivot = total = full(0, narrow.total, how.lanes)
            squares = full(0, narrow.squares, how.lanes)
            low = full(pixel.highest, pixel.bits, how.lanes)
            high = full(pixel.lowest, pixel.bits, how.lanes)
            for frame in range(visit.frames):
                bits, use = fetch(how, visit, frame, row, column, ahead)
                term = decode(pixel, where(use, bits, 0), narrow.total)
                if narrow.pivoted:
                    if how.masked or frame == 0:
                        finite = where(term - term == 0, term, 0)
                        pivot = where(used == 0, finite, pivot) if how.masked else finite
                    term = where(use, term - pivot, 0)
                if how.masked:
                    used += convert(use, types.uint8)
                total += term
                squares += convert(term * term, narrow.squares)
                ranked = rank(pixel, bits)
                low = minimum(low, where(use, ranked, pixel.highest))
                high = maximum(high, where(use, ranked, pixel.lowest))

            at, skipped = row * pitch + column, slot - column
            sums = convert(total, how.total)
            if narrow.pivoted:
                weight, centre = convert(used, how.total), convert(pivot, how.total)
                spread = convert(squares, how.total)
                _merge_pivoted(how, state, at, skipped, weight, centre, sums, spread)
            elif how.sums:
                sums += load(state.totals, at, how.total, how.lanes)
                store_after(state.totals, at, sums, skipped)
                if how.squares:
                    before = load(state.squares, at, narrow.wide, how.lanes)
                    store_after(state.squares, at, before + convert(squares, narrow.wide), skipped)
            if state.counts:
                counts = load(state.counts, at, types.int64, how.lanes)
                store_after(state.counts, at, counts + convert(used, types.int64), skipped)
            if how.extremes:
                _merge_extremes(how, state, at, skipped, low, high)


@Callback
def add_to_moments(how: Tracking, visit: Visit, _: float) -> None:
    counts, pivots, totals, squares, lows, highs = visit.targets
    add_frames(
        how, visit, Columns(counts, pivots, totals, squares, lows, highs), visit.target_pitch
    )


@inline
def _write_stats(how: Tracking, visit: Visit, state: Columns, correction: float) -> None:
    bits, wide, result = how.pixel.bits, how.reduction.wide, how.reduction.mean
    means, stds, lows, highs, counts, _ = visit.targets
    for row in range(visit.height):
        for slot in range(0, visit.width, _RESULT_LANES):
            column = max(min(slot, visit.width - _RESULT_LANES), 0)
            at, index = row * visit.width + column, row * visit.target_pitch + column
            count = full(visit.stack_frames, types.int64, _RESULT_LANES)
            if how.masked:
                count = load(state.counts, at, types.int64, _RESULT_LANES)
            total = load(state.totals, at, wide, _RESULT_LANES)
            squares = load(state.squares, at, wide, _RESULT_LANES)
            pivot = load(state.pivots, at, types.float64, _RESULT_LANES)
            mean, std = mean_and_std(how.reduction, count, pivot, total, squares, correction)
            store(means, index, convert(mean, result))
            store(stds, index, convert(std, result))
            store(lows, index, load(state.lows, at, bits, _RESULT_LANES))
            store(highs, index, load(state.highs, at, bits, _RESULT_LANES))
            store(counts, index, count)


@Callback
def reduce_to_stats(how: Tracking, visit: Visit, correction: float) -> None:
    """Keep the moments in scratch, and write the statistics after the last frame."""
    pixel, pixels = how.pixel, max(visit.height * visit.width, how.lanes)
    sums, field = visit.scratch, 8 * pixels
    counts = sums + 2 * field if how.masked or how.reduction.pivoted else 0
    lows = sums + 4 * field
    state = Columns(
        counts, sums + 3 * field, sums, sums + field, lows, lows + pixels * pixel.itemsize
    )
    if visit.start == 0:
        for at in range(pixels * (4 if counts else 2)):
            write(sums, at, types.int64, 0)
        for at in range(pixels):
            store(state.lows, at, rank(pixel, full(pixel.highest, pixel.bits, 1)))
            store(state.highs, at, rank(pixel, full(pixel.lowest, pixel.bits, 1)))
    add_frames(how, visit, state, visit.width)
    if visit.start + visit.frames == visit.stack_frames:
        _write_stats(how, visit, state, correction)

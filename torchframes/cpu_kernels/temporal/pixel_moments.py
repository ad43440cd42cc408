"""The reducers for each pixel's moments over time, and for the statistics that follow.

`common/moments.py` defines moments and pivots.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import ReadConfig, decode, rank
from ..common.moments import MomentArrays, MomentTypes, mean_and_std, moment_types
from ..common.pointers import load, store, store_after, write
from ..common.vectors import Number, convert, full, maximum, minimum, where
from .groups import FrameGroup, fetch, locate

SUMS_BYTES = 32  # of a pixel's total, squares, count and pivot
_RESULT_LANES = 8  # no more than any `PixelMomentsConfig.lanes`


@dataclass(frozen=True)
class PixelMomentsConfig(ReadConfig):
    """Which moments are kept. An address of 0 leaves out the count, minimum or maximum too."""

    sums: bool
    squares: bool
    extremes: bool
    total: Number
    numbers: MomentTypes  # has the narrow types that hold the sums of a group of frames


@functools.cache
def pixel_moments_config(
    frames: torch.dtype, total: torch.dtype | None, squares: bool, extremes: bool
) -> PixelMomentsConfig:
    numbers = moment_types(frames, squares)
    kept = types.int32 if total == torch.int32 else numbers.wide
    sums = total is not None
    return PixelMomentsConfig(numbers.pixel, numbers.lanes, sums, squares, extremes, kept, numbers)


@inline
def _merge_pivoted(
    config: PixelMomentsConfig,
    state: MomentArrays,
    at: int,
    skipped: int,
    sums: tuple[Any, Any, Any, Any],
) -> None:
    """Merge a group's sums into the state's, around whichever pivot is nearer the new mean."""
    (used, pivot, total, squares), wide = sums, config.total
    old_used = convert(load(state.counts, at, types.int64, config.lanes), wide)
    old_pivot = load(state.pivots, at, wide, config.lanes)
    old_total = load(state.totals, at, wide, config.lanes)
    old_squares = load(state.squares, at, wide, config.lanes)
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
    config: PixelMomentsConfig, state: MomentArrays, at: int, skipped: int, low: Any, high: Any
) -> None:
    """Merge ranks into the state. A NaN shows in `low` or `high`, depending on its sign."""
    pixel = config.pixel
    if state.lows:
        old = rank(pixel, load(state.lows, at, pixel.bits, config.lanes))
        low, high = minimum(low, old), where(old > pixel.highest, old, high)
    if state.highs:
        old = rank(pixel, load(state.highs, at, pixel.bits, config.lanes))
        low, high = where(old < pixel.lowest, old, low), maximum(high, old)
    if pixel.floating:
        has_nan = (low < pixel.lowest) | (high > pixel.highest)
        nan = full(pixel.nan, pixel.bits, config.lanes)
        low, high = where(has_nan, nan, low), where(has_nan, nan, high)
    if state.lows:
        store_after(state.lows, at, rank(pixel, low), skipped)
    if state.highs:
        store_after(state.highs, at, rank(pixel, high), skipped)


@inline
def add_frames(
    config: PixelMomentsConfig, group: FrameGroup, state: MomentArrays, pitch: int
) -> None:
    """Add a group's frames to `state`, where a moment that is not kept has the address 0."""
    pixel, narrow = config.pixel, config.numbers
    for row in range(group.height):
        for slot in range(0, group.width, config.lanes):
            column, ahead = locate(config, group, row, slot)
            used = full(0 if config.masked else group.frames, types.uint8, config.lanes)
            pivot = total = full(0, narrow.total, config.lanes)
            squares = full(0, narrow.squares, config.lanes)
            low = full(pixel.highest, pixel.bits, config.lanes)
            high = full(pixel.lowest, pixel.bits, config.lanes)
            for frame in range(group.frames):
                bits, use = fetch(config, group, frame, row, column, ahead)
                term = decode(pixel, where(use, bits, 0), narrow.total)
                if narrow.pivoted:
                    if config.masked or frame == 0:
                        finite = where(term - term == 0, term, 0)
                        pivot = where(used == 0, finite, pivot) if config.masked else finite
                    term = where(use, term - pivot, 0)
                if config.masked:
                    used += convert(use, types.uint8)
                total += term
                squares += convert(term * term, narrow.squares)
                ranked = rank(pixel, bits)
                low = minimum(low, where(use, ranked, pixel.highest))
                high = maximum(high, where(use, ranked, pixel.lowest))

            at, skipped = row * pitch + column, slot - column
            sums = convert(total, config.total)
            if narrow.pivoted:
                weight, centre = convert(used, config.total), convert(pivot, config.total)
                spread = convert(squares, config.total)
                _merge_pivoted(config, state, at, skipped, (weight, centre, sums, spread))
            elif config.sums:
                sums += load(state.totals, at, config.total, config.lanes)
                store_after(state.totals, at, sums, skipped)
                if config.squares:
                    before = load(state.squares, at, narrow.wide, config.lanes)
                    store_after(state.squares, at, before + convert(squares, narrow.wide), skipped)
            if state.counts:
                counts = load(state.counts, at, types.int64, config.lanes)
                store_after(state.counts, at, counts + convert(used, types.int64), skipped)
            if config.extremes:
                _merge_extremes(config, state, at, skipped, low, high)


@Callback
def add_to_moments(config: PixelMomentsConfig, group: FrameGroup, _: float) -> None:
    add_frames(config, group, MomentArrays(*group.targets), group.target_pitch)


@inline
def _write_stats(
    config: PixelMomentsConfig, group: FrameGroup, state: MomentArrays, correction: float
) -> None:
    bits, wide, result = config.pixel.bits, config.numbers.wide, config.numbers.mean
    means, stds, lows, highs, counts, _ = group.targets
    for row in range(group.height):
        for slot in range(0, group.width, _RESULT_LANES):
            column = max(min(slot, group.width - _RESULT_LANES), 0)
            at, index = row * group.width + column, row * group.target_pitch + column
            count = full(group.stack_frames, types.int64, _RESULT_LANES)
            if config.masked:
                count = load(state.counts, at, types.int64, _RESULT_LANES)
            total = load(state.totals, at, wide, _RESULT_LANES)
            squares = load(state.squares, at, wide, _RESULT_LANES)
            pivot = load(state.pivots, at, types.float64, _RESULT_LANES)
            mean, std = mean_and_std(config.numbers, count, pivot, total, squares, correction)
            store(means, index, convert(mean, result))
            store(stds, index, convert(std, result))
            store(lows, index, load(state.lows, at, bits, _RESULT_LANES))
            store(highs, index, load(state.highs, at, bits, _RESULT_LANES))
            store(counts, index, count)


@Callback
def reduce_to_stats(config: PixelMomentsConfig, group: FrameGroup, correction: float) -> None:
    """Keep the moments in scratch, and write the statistics after the last frame."""
    pixel, pixels = config.pixel, max(group.height * group.width, config.lanes)
    sums, field = group.scratch, 8 * pixels
    counts = sums + 2 * field if config.masked or config.numbers.pivoted else 0
    lows = sums + 4 * field
    state = MomentArrays(
        counts, sums + 3 * field, sums, sums + field, lows, lows + pixels * pixel.itemsize
    )
    if group.start == 0:
        for at in range(pixels * (4 if counts else 2)):
            write(sums, at, types.int64, 0)
        for at in range(pixels):
            store(state.lows, at, rank(pixel, full(pixel.highest, pixel.bits, 1)))
            store(state.highs, at, rank(pixel, full(pixel.lowest, pixel.bits, 1)))
    add_frames(config, group, state, group.width)
    if group.start + group.frames == group.stack_frames:
        _write_stats(config, group, state, correction)

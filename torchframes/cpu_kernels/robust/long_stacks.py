"""Medians and clipped means of long stacks, a pixel at a time, at a cost linear in their length."""

import math
from typing import Any

from llvmlite import ir
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.pointers import load, read, store, write
from ..common.vectors import (
    Emit,
    Emitter,
    VectorType,
    convert,
    full,
    lane_max,
    lane_min,
    lane_numbers,
    lane_sum,
    maximum,
    minimum,
    primitive,
    where,
)
from .clipping import clip_bounds, tally
from .kernel import Patch, Settings
from .keys import VECTOR_BYTES, Keying, midpoint, read_keys, value_of

_SUM_LANES = 8  # no more than a vector of any keys
_RUN = 255  # vectors whose count fits in a lane of any keys
_DIGITS = 256
_SPARE = 8 * _DIGITS + VECTOR_BYTES  # where in scratch the sort's second row is, after its counters


def sorting_bytes(frames: int, itemsize: int) -> int:
    return _SPARE + frames * itemsize + VECTOR_BYTES


@primitive
def _count_true(flags: VectorType) -> tuple[Any, Emit]:
    def emit(e: Emitter) -> Any:
        packed = e.builder.bitcast(e.values[0], ir.IntType(flags.lanes))
        return e.builder.zext(e.builder.ctpop(packed), e.llvm(types.int64))

    return types.int64, emit


@inline
def _make_keys(how: Keying, patch: Patch, pixel: int) -> tuple[int, int]:
    """Turn a pixel's row into whole vectors of keys. Returns its address and how many count."""
    lanes, row = how.lanes, patch.values + pixel * patch.pitch * how.pixel.itemsize
    flags = patch.flags + pixel * patch.flag_pitch if patch.flags else 0
    numbers = convert(lane_numbers(lanes, 1), how.pixel.bits)
    count, spoiled = 0, 0
    for at in range(0, patch.frames, lanes):
        keys, used, spoils = read_keys(how, row, flags, at, at)
        present = numbers < min(patch.frames - at, lanes)
        store(row, at, where(present, keys, how.last))
        count += _count_true(used & present)
        spoiled += _count_true(spoils & present)
    return row, 0 if spoiled else count


@inline
def _count_below(how: Keying, row: int, frames: int, limit: int) -> int:
    bits, lanes, total = how.pixel.bits, how.lanes, 0
    for start in range(0, frames, _RUN * lanes):
        counts = full(0, bits, lanes)
        for at in range(start, min(start + _RUN * lanes, frames), lanes):
            counts += convert(load(row, at, bits, lanes) < limit, bits)
        total += lane_sum(convert(convert(counts, types.uint8), types.int16))
    return total


@Callback
def find_medians(how: Keying, patch: Patch, settings: Settings) -> None:
    bits, lanes, frames = how.pixel.bits, how.lanes, patch.frames
    for pixel in range(patch.pixels):
        row, count = _make_keys(how, patch, pixel)

        # Halve the range of keys that holds the upper middle, until its start splits the values
        # there or it is one key wide. `before` keys lie below it.
        low, high, before = how.first, how.last, 0
        while low < high and before < count >> 1:
            split = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, without overflow
            below = _count_below(how, row, frames, split)
            if below > count >> 1:
                high = split - 1
            else:
                low, before = split, below

        under, over = full(how.first, bits, lanes), full(how.last, bits, lanes)
        for at in range(0, frames, lanes):
            keys = load(row, at, bits, lanes)
            under = maximum(under, where(keys < low, keys, how.first))
            over = minimum(over, where(keys < low, full(how.last, bits, lanes), keys))
        upper = full(lane_min(over), bits, 1)
        lower = full(lane_max(under), bits, 1) if 2 * before == count else upper
        median = lane_sum(midpoint(value_of(how, lower), value_of(how, upper)))
        write(patch.results, pixel, how.result, median if count else math.nan)


@inline
def _sort(how: Keying, row: int, frames: int, scratch: int) -> int:
    """Sort keys byte by byte, from the lowest. Returns where they end up."""
    bits, size, spare = how.pixel.bits, how.pixel.itemsize, scratch + _SPARE
    for byte in range(size):
        shift = 8 * byte
        for digit in range(_DIGITS):
            write(scratch, digit, types.int64, 0)
        for at in range(frames):
            digit = (types.int64(read(row, at, bits)) >> shift) & 255
            write(scratch, digit, types.int64, read(scratch, digit, types.int64) + 1)
        start, most, sign = 0, 0, 128 if how.first and byte == size - 1 else 0
        for digit in range(_DIGITS):
            count = read(scratch, digit ^ sign, types.int64)
            write(scratch, digit ^ sign, types.int64, start)
            start, most = start + count, max(most, count)
        if most == frames:
            continue
        for at in range(frames):
            key = read(row, at, bits)
            digit = (types.int64(key) >> shift) & 255
            place = read(scratch, digit, types.int64)
            write(scratch, digit, types.int64, place + 1)
            write(spare, place, bits, key)
        row, spare = spare, row
    return row


@Callback
def find_clipped_means(how: Keying, patch: Patch, settings: Settings) -> None:
    numbers = convert(lane_numbers(_SUM_LANES, 1), types.int64)
    for pixel in range(patch.pixels):
        row, used = _make_keys(how, patch, pixel)
        row = _sort(how, row, patch.frames, patch.scratch)
        bounds = clip_bounds(how, row, 1, full(used, types.int64, 1), settings.clipping)
        lower, upper = lane_sum(bounds[0]), lane_sum(bounds[1])
        total, count = full(0, types.float64, _SUM_LANES), full(0, types.int64, _SUM_LANES)
        for at in range(0, used, _SUM_LANES):
            values = value_of(how, load(row, at, how.pixel.bits, _SUM_LANES))
            total, count = tally(values, numbers < used - at, lower, upper, total, count)
        write(patch.results, pixel, how.result, lane_sum(total) / lane_sum(count))

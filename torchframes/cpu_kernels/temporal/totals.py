"""Adds or blends frames into a total, which stays in registers for a group of frames."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import Pixel, decode, encode, pixel_of
from ..common.pointers import load, prefetch, store_after, write
from ..common.vectors import Number, convert, full, lane_bits, multiply_add, where
from ..tiles.plan import CACHE_LINE
from .visits import Reading, Visit, fetch, place, target_ahead

_TOTAL_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Addition(Reading):
    total: Pixel
    working: Number  # that a group of frames is added in
    stored: Number  # that of a float total
    blend: bool
    checked: bool  # whether an integer total that wraps sets the alarm
    checks_each_frame: bool  # since a group's sum could itself wrap


@functools.cache
def addition_of(
    frames: torch.dtype, total: torch.dtype, blend: bool = False, checked: bool = False
) -> Addition:
    stored = types.float64 if total == torch.float64 else types.float32
    working: Number = stored
    if not total.is_floating_point:
        width = 8 * min(2 * frames.itemsize, total.itemsize)
        working = types.Integer.from_bitwidth(width, signed=frames.is_signed)
    lanes = min(64, 2048 // working.bitwidth)
    each_frame = checked and frames.itemsize == total.itemsize
    return Addition(
        pixel_of(frames), lanes, pixel_of(total), working, stored, blend, checked, each_frame
    )


@inline
def _add_integers(how: Addition, before: Any, added: Any, wraps: Any) -> tuple[Any, Any]:
    """The sum, and `wraps` with the top bit set in the lanes where the sum wrapped."""
    after = before + added
    if how.total.lowest < 0:
        return after, wraps | ((before ^ after) & (added ^ after))
    return after, wraps | (before & added) | ((before | added) & (after ^ -1))


@inline
def _raise_alarm(how: Addition, visit: Visit, wraps: Any, skipped: int) -> None:
    """Lanes that the vector before has covered, or that lie past a narrow row, do not count."""
    lanes = lane_bits(wraps >> 8 * how.total.itemsize - 1 != 0)
    if lanes:
        for lane in range(skipped, min(visit.width, how.lanes)):
            if lanes >> lane & 1:
                write(visit.alarm, 0, types.uint8, 1)


@inline
def _add_frames(how: Addition, visit: Visit, frames: int, alpha: float) -> None:
    pixel, total, working = how.pixel, how.total, how.working
    totals, lead = visit.targets[0], _TOTAL_PREFETCH_BYTES // total.itemsize
    for row in range(visit.height):
        for slot in range(0, visit.width, how.lanes):
            column, ahead = place(how, visit, row, slot)
            at = row * visit.target_pitch + column
            coming = at + target_ahead(visit, row, slot, lead)
            for line in range(0, how.lanes * total.itemsize, CACHE_LINE):
                prefetch(totals + line, coming, total.bits)
            bits = load(totals, at, total.bits, how.lanes)
            group_sum, wraps = full(0, working, how.lanes), full(0, total.bits, how.lanes)
            for frame in range(frames):
                pixels, use = fetch(how, visit, frame, row, column, ahead)
                value = decode(pixel, pixels, working)
                if how.blend:
                    before = decode(total, bits, working)
                    after = multiply_add(value - before, alpha, before)
                    bits = where(use, encode(total, after), bits)
                elif how.checks_each_frame:
                    added = convert(where(use, value, 0), total.bits)
                    bits, wraps = _add_integers(how, bits, added, wraps)
                else:
                    group_sum += where(use, value, 0)
            if total.floating and not how.blend:
                bits = encode(
                    total, decode(total, bits, how.stored) + convert(group_sum, how.stored)
                )
            elif not total.floating:
                bits, wraps = _add_integers(how, bits, convert(group_sum, total.bits), wraps)
            if how.checked:
                _raise_alarm(how, visit, wraps, slot - column)
            store_after(totals, at, bits, slot - column)


@Callback
def add_to_total(how: Addition, visit: Visit, alpha: float) -> None:
    # A known count removes the loop over frames, whose set-up costs as much as one frame.
    if visit.frames == 1:
        _add_frames(how, visit, int(types.int64(1)), alpha)
    else:
        _add_frames(how, visit, visit.frames, alpha)


@Callback
def settle_sums(how: Addition, visit: Visit, _: float) -> None:
    """Add the sums in scratch, which are of `how.pixel`, to a float total."""
    totals, total = visit.targets[0], how.total
    for row in range(visit.height):
        for slot in range(0, visit.width, how.lanes):
            column = place(how, visit, row, slot)[0]
            at = row * visit.target_pitch + column
            sums = load(visit.scratch, row * visit.pitch + column, how.pixel.bits, how.lanes)
            before = decode(total, load(totals, at, total.bits, how.lanes), types.float64)
            after = before + decode(how.pixel, sums, types.float64)
            store_after(totals, at, encode(total, after), slot - column)

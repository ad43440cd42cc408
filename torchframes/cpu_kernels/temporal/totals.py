"""The reducer that adds or blends frames into a total, which stays in registers for a group."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import PixelType, ReadConfig, decode, encode, pixel_of
from ..common.pointers import load, prefetch, store_after, write
from ..common.scratch import CACHE_LINE
from ..common.vectors import Number, convert, full, lane_bits, multiply_add, where
from .groups import FrameGroup, fetch, locate

_TOTAL_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class AddConfig(ReadConfig):
    total: PixelType
    working: Number  # the type in which a group of frames is added
    stored: Number  # the type of a float total
    blend: bool
    checked: bool  # whether to report that an integer total wrapped
    checks_each_frame: bool  # needed when the sum of a group could itself wrap


@functools.cache
def add_config(
    frames: torch.dtype, total: torch.dtype, blend: bool = False, checked: bool = False
) -> AddConfig:
    stored = types.float64 if total == torch.float64 else types.float32
    working: Number = stored
    if not total.is_floating_point:
        width = 8 * min(2 * frames.itemsize, total.itemsize)
        working = types.Integer.from_bitwidth(width, signed=frames.is_signed)
    lanes = min(64, 2048 // working.bitwidth)
    each_frame = checked and frames.itemsize == total.itemsize
    return AddConfig(
        pixel_of(frames), lanes, pixel_of(total), working, stored, blend, checked, each_frame
    )


@inline
def _add_integers(config: AddConfig, before: Any, added: Any, wraps: Any) -> tuple[Any, Any]:
    """The sum, and `wraps` with the top bit set in the lanes where the sum wrapped."""
    after = before + added
    if config.total.lowest < 0:
        return after, wraps | ((before ^ after) & (added ^ after))
    return after, wraps | (before & added) | ((before | added) & (after ^ -1))


@inline
def _report_overflow(config: AddConfig, group: FrameGroup, wraps: Any, skipped: int) -> None:
    """Report a wrap, ignoring lanes that overlap the previous vector or lie past a narrow row."""
    lanes = lane_bits(wraps >> 8 * config.total.itemsize - 1 != 0)
    if lanes:
        for lane in range(skipped, min(group.width, config.lanes)):
            if lanes >> lane & 1:
                write(group.overflow, 0, types.uint8, 1)


@inline
def _add_frames(config: AddConfig, group: FrameGroup, frames: int, alpha: float) -> None:
    pixel, total, working = config.pixel, config.total, config.working
    totals = group.targets[0]
    # Prefetch the total's next row, or further along the row if there is only one.
    lead = group.target_pitch if group.height > 1 else _TOTAL_PREFETCH_BYTES // total.itemsize
    for row in range(group.height):
        for slot in range(0, group.width, config.lanes):
            column, ahead = locate(config, group, row, slot)
            at = row * group.target_pitch + column
            for line in range(0, config.lanes * total.itemsize, CACHE_LINE):
                prefetch(totals + line, at + lead, total.bits)
            bits = load(totals, at, total.bits, config.lanes)
            group_sum, wraps = full(0, working, config.lanes), full(0, total.bits, config.lanes)
            for frame in range(frames):
                pixels, use = fetch(config, group, frame, row, column, ahead)
                value = decode(pixel, pixels, working)
                if config.blend:
                    before = decode(total, bits, working)
                    after = multiply_add(value - before, alpha, before)
                    bits = where(use, encode(total, after), bits)
                elif config.checks_each_frame:
                    added = convert(where(use, value, 0), total.bits)
                    bits, wraps = _add_integers(config, bits, added, wraps)
                else:
                    group_sum += where(use, value, 0)
            if total.floating and not config.blend:
                bits = encode(
                    total, decode(total, bits, config.stored) + convert(group_sum, config.stored)
                )
            elif not total.floating:
                bits, wraps = _add_integers(config, bits, convert(group_sum, total.bits), wraps)
            if config.checked:
                _report_overflow(config, group, wraps, slot - column)
            store_after(totals, at, bits, slot - column)


@Callback
def add_to_total(config: AddConfig, group: FrameGroup, alpha: float) -> None:
    # A constant count lets LLVM remove the loop over frames, whose set-up costs as much as a frame.
    if group.frames == 1:
        _add_frames(config, group, int(types.int64(1)), alpha)
    else:
        _add_frames(config, group, group.frames, alpha)


@Callback
def settle_sums(config: AddConfig, group: FrameGroup, _: float) -> None:
    """Add the sums in scratch, which are of `config.pixel`, to a float total."""
    totals, total = group.targets[0], config.total
    for row in range(group.height):
        for slot in range(0, group.width, config.lanes):
            column = locate(config, group, row, slot)[0]
            at = row * group.target_pitch + column
            sums = load(group.scratch, row * group.pitch + column, config.pixel.bits, config.lanes)
            before = decode(total, load(totals, at, total.bits, config.lanes), types.float64)
            after = before + decode(config.pixel, sums, types.float64)
            store_after(totals, at, encode(total, after), slot - column)

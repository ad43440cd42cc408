"""The mean of every window of consecutive frames, at a cost that does not depend on its size.

Frames are taken in blocks of one window's size, and a ring in scratch has a place for each frame
of a block. For 8- and 16-bit integers it holds the pixels, which leave an exact running sum again.
For other dtypes it holds the sums from each frame to the end of the last whole block. A window is
one of those plus the sum of this block so far (van Herk), so nothing is ever subtracted.
"""

import functools
from dataclasses import dataclass

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import decode, pixel_of
from ..common.pointers import load, prefetch, read, store, write
from ..common.vectors import Number, convert, full
from .visits import Reading, Visit, fetch, place, target_ahead

LANES = 16
_PREFETCH_MEANS = 128  # how far ahead each result's memory is fetched
# In a shorter window no mean of 16-bit integers lies halfway between two float32 values, or near
# enough for the error of a reciprocal to change how it rounds.
_FIRST_TIE = 512


@dataclass(frozen=True)
class Window(Reading):
    mean: Number
    wide: bool  # whether the means are float64
    ring_bytes: int  # for each pixel and place


@functools.cache
def window_of(frames: torch.dtype) -> Window:
    pixel = pixel_of(frames)
    wide = frames == torch.float64
    mean = types.float64 if wide else types.float32
    return Window(pixel, LANES, mean, wide, pixel.itemsize if pixel.exact else 8)


def scratch_bytes(how: Window, frames: int, size: int) -> int:
    """For each pixel: a running sum, and a place for each frame of a block that starts a window."""
    return 8 + how.ring_bytes * min(size, frames - size + 1)


@inline
def _sum_to_block_end(ring: int, places: int) -> None:
    total = full(0, types.float64, LANES)
    for spot in range(places - 1, 0, -1):
        total += load(ring, spot * LANES, types.float64, LANES)
        store(ring, spot * LANES, total)


@Callback
def average_windows(how: Window, visit: Visit, window_size: float) -> None:
    pixel, size = how.pixel, int(window_size)
    places = min(size, visit.stack_frames - size + 1)
    means, first_phase = visit.targets[0], visit.start % size
    running = visit.scratch
    divides, weight = how.wide or size >= _FIRST_TIE, 1 / window_size
    zeros = full(0, types.float64, LANES)
    for row in range(visit.height):
        for slot in range(0, visit.width, LANES):
            column, ahead = place(how, visit, row, slot)
            coming = target_ahead(visit, row, slot, _PREFETCH_MEANS)
            ring, phase = running + 8 * LANES, first_phase
            total = load(running, 0, types.float64, LANES) if visit.start else zeros
            for frame in range(visit.frames):
                bits = fetch(how, visit, frame, row, column, ahead)[0]
                result = visit.start + frame - size + 1
                following = phase + 1 if phase + 1 < size else 0
                if pixel.exact:
                    change = decode(pixel, bits, types.int32)
                    if result > 0:
                        leaving = load(ring, phase * LANES, pixel.bits, LANES)
                        change -= decode(pixel, leaving, types.int32)
                    if phase < places:
                        store(ring, phase * LANES, bits)
                    window = total = total + convert(change, types.float64)
                else:
                    value = decode(pixel, bits, types.float64)
                    window = total = total + value
                    if following and result > 0:
                        window += load(ring, following * LANES, types.float64, LANES)
                    if phase >= places:  # no window starts here, so it joins the last that does
                        value += load(ring, (places - 1) * LANES, types.float64, LANES)
                    store(ring, min(phase, places - 1) * LANES, value)
                    if following == 0:
                        _sum_to_block_end(ring, places)
                        total = zeros
                phase = following
                if result < 0:
                    continue
                at = result * visit.stack_pixels + row * visit.target_pitch + column
                prefetch(means, at + coming, how.mean)
                mean = convert(window / window_size if divides else window * weight, how.mean)
                if visit.width >= LANES:
                    store(means, at, mean)
                else:
                    store(running, 0, mean)
                    for lane in range(visit.width):
                        write(means, at + lane, how.mean, read(running, lane, how.mean))
            store(running, 0, total)
            running = ring + places * LANES * how.ring_bytes

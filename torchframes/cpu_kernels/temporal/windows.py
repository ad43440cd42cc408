"""The reducer for the mean of every window of frames, at a cost independent of its size.

Time is divided into *blocks* as long as a window, and a ring buffer in scratch has one place for
each frame of a block. For 8- and 16-bit integers the ring holds the pixels, so that each can be
subtracted from an exact running sum when it leaves the window. Subtraction would lose precision for
other dtypes, so they use van Herk's method: the ring holds the sum from each frame to the end of
the previous block, and a window is one of those plus the sum of the current block so far.
"""

import functools
from dataclasses import dataclass

import torch
from numba.core import types

from ..common.compiler import Callback, inline
from ..common.dtypes import ReadConfig, decode, pixel_of
from ..common.pointers import load, prefetch, read, store, write
from ..common.vectors import Number, convert, full
from .groups import FrameGroup, fetch, locate

LANES = 16
_PREFETCH_MEANS = 128  # how far ahead each result's memory is fetched
# Windows shorter than this multiply by a reciprocal and do not divide. No mean of so few 16-bit
# integers is near enough to halfway between two float32 values for that to change its rounding.
_MIN_DIVIDED_WINDOW = 512


@dataclass(frozen=True)
class SlidingMeanConfig(ReadConfig):
    mean: Number
    wide: bool  # whether the means are float64
    ring_bytes: int  # for each pixel and place


@functools.cache
def sliding_mean_config(frames: torch.dtype) -> SlidingMeanConfig:
    pixel = pixel_of(frames)
    wide = frames == torch.float64
    mean = types.float64 if wide else types.float32
    return SlidingMeanConfig(pixel, LANES, mean, wide, pixel.itemsize if pixel.exact else 8)


def scratch_bytes(config: SlidingMeanConfig, frames: int, size: int) -> int:
    """For each pixel: a running sum, and a place for each frame of a block that starts a window."""
    return 8 + config.ring_bytes * min(size, frames - size + 1)


@inline
def _sum_to_block_end(ring: int, places: int) -> None:
    total = full(0, types.float64, LANES)
    for place in range(places - 1, 0, -1):
        total += load(ring, place * LANES, types.float64, LANES)
        store(ring, place * LANES, total)


@Callback
def average_windows(config: SlidingMeanConfig, group: FrameGroup, window_size: float) -> None:
    pixel, size = config.pixel, int(window_size)
    places = min(size, group.stack_frames - size + 1)
    means, first_phase = group.targets[0], group.start % size
    running = group.scratch
    divides, weight = config.wide or size >= _MIN_DIVIDED_WINDOW, 1 / window_size
    zeros = full(0, types.float64, LANES)
    for row in range(group.height):
        for slot in range(0, group.width, LANES):
            column, ahead = locate(config, group, row, slot)
            ring, phase = running + 8 * LANES, first_phase
            total = load(running, 0, types.float64, LANES) if group.start else zeros
            for frame in range(group.frames):
                bits = fetch(config, group, frame, row, column, ahead)[0]
                result = group.start + frame - size + 1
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
                    if phase >= places:  # no window starts here, so add it to the last that does
                        value += load(ring, (places - 1) * LANES, types.float64, LANES)
                    store(ring, min(phase, places - 1) * LANES, value)
                    if following == 0:
                        _sum_to_block_end(ring, places)
                        total = zeros
                phase = following
                if result < 0:
                    continue
                at = result * group.stack_pixels + row * group.target_pitch + column
                prefetch(means, at + _PREFETCH_MEANS, config.mean)
                mean = convert(window / window_size if divides else window * weight, config.mean)
                if group.width >= LANES:
                    store(means, at, mean)
                else:
                    store(running, 0, mean)
                    for lane in range(group.width):
                        write(means, at + lane, config.mean, read(running, lane, config.mean))
            store(running, 0, total)
            running = ring + places * LANES * config.ring_bytes

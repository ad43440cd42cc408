"""The means of short windows, each summed afresh so that the result is written in order.

The system clears a new result's pages as they are first touched, which leaves them in the cache.
A walk through time would come back to them much later. Here each window is a stack of its own,
and the windows are one more dimension of the pixels.
"""

import functools
from dataclasses import dataclass

import torch
from numba.core import types

from ...core.layout import TensorSpec
from ..common.compiler import Callback
from ..common.dtypes import decode, pixel_of
from ..common.pointers import store
from ..common.vectors import Number, convert, full
from .visits import Reading, Visit, fetch, place

LANES = 32
LONGEST = 4  # frames; past it, reading each again costs more than it saves. One visit holds them
CACHED_BYTES = 2**20  # of a window of wider pixels than bytes, which must be read again from cache


@dataclass(frozen=True)
class ShortWindow(Reading):
    total: Number


@functools.cache
def short_window_of(frames: torch.dtype) -> ShortWindow:
    pixel = pixel_of(frames)
    return ShortWindow(pixel, LANES, types.int32 if pixel.exact else types.float64)


def is_short(frames: TensorSpec, size: int) -> bool:
    """Only for contiguous frames, since each window would stage them, or start each row, anew."""
    is_cheap = (
        frames.itemsize == 1
        or size * frames.narrow(0, 0, 1).numel() * frames.itemsize <= CACHED_BYTES
    )
    return size <= LONGEST and frames.itemsize <= 4 and is_cheap and frames.is_contiguous()


@Callback
def average_stack(how: ShortWindow, visit: Visit, _: float) -> None:
    means, weight = visit.targets[0], 1 / visit.frames
    for row in range(visit.height):
        for slot in range(0, visit.width, how.lanes):
            column, ahead = place(how, visit, row, slot)
            total = full(0, how.total, how.lanes)
            for frame in range(visit.frames):
                bits = fetch(how, visit, frame, row, column, ahead)[0]
                total += decode(how.pixel, bits, how.total)
            mean = convert(convert(total, types.float64) * weight, types.float32)
            store(means, row * visit.target_pitch + column, mean)

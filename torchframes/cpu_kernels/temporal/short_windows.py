"""The reducer for the means of short windows, which sums each window from scratch.

Each window is treated as a stack of its own, so the result is written in memory order. That is
faster because the operating system clears each new page when it is first touched, which leaves it
in cache. `windows.py` would come back to that page much later.
"""

import functools
from dataclasses import dataclass

import torch
from numba.core import types

from ...core.layout import TensorSpec
from ..common.compiler import Callback
from ..common.dtypes import ReadConfig, decode, pixel_of
from ..common.pointers import store
from ..common.vectors import Number, convert, full
from .groups import FrameGroup, fetch, locate

LANES = 32
LONGEST = 4  # frames in a window; at most `GROUP_FRAMES`, since one group must hold them all
CACHED_BYTES = 2**20  # pixels wider than a byte gain only if a window fits in this much cache


@dataclass(frozen=True)
class ShortMeanConfig(ReadConfig):
    total: Number


@functools.cache
def short_mean_config(frames: torch.dtype) -> ShortMeanConfig:
    pixel = pixel_of(frames)
    return ShortMeanConfig(pixel, LANES, types.int32 if pixel.exact else types.float64)


def is_short(frames: TensorSpec, size: int) -> bool:
    """Whether this reducer is the faster one. Frames with gaps would be staged for each window."""
    is_cheap = (
        frames.itemsize == 1
        or size * frames.narrow(0, 0, 1).numel() * frames.itemsize <= CACHED_BYTES
    )
    return size <= LONGEST and frames.itemsize <= 4 and is_cheap and frames.is_contiguous()


@Callback
def average_stack(config: ShortMeanConfig, group: FrameGroup, _: float) -> None:
    means, weight = group.targets[0], 1 / group.frames
    for row in range(group.height):
        for slot in range(0, group.width, config.lanes):
            column, ahead = locate(config, group, row, slot)
            total = full(0, config.total, config.lanes)
            for frame in range(group.frames):
                bits = fetch(config, group, frame, row, column, ahead)[0]
                total += decode(config.pixel, bits, config.total)
            mean = convert(convert(total, types.float64) * weight, types.float32)
            store(means, row * group.target_pitch + column, mean)

"""A tile job, and the terms in which `tile_shapes` and `tile_gather_shapes` say how to run it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchframes.core.layout import MAX_PIXEL_STRIDE, UNIT, Layout, Tiling, ceil_div

from ..common import moments
from ..common.launch import Device

CROWD = 512  # lanes a processor, from which memory and not latency sets the time
SMALL_PIXELS = 2**26
SCRATCH_SHARE = 128  # a piece reads at least this many times the scratch that it writes


class Memory(NamedTuple):
    """What a plan may assume about addresses."""

    address: int  # of the first pixel, modulo WIDEST_LOAD
    ragged: bool  # whether the storage starts or ends in the middle of a vector
    mask_address: int | None  # None if the mask must be read by the element


class Job(NamedTuple):
    """One reduction: everything about it but the data."""

    layout: Layout
    row_tiling: Tiling
    col_tiling: Tiling
    dtype: torch.dtype
    memory: Memory
    masked: bool
    stats: bool
    device: Device

    @property
    def frame_count(self) -> int:
        return math.prod(dim.size for dim in self.layout.batch)

    @property
    def inner_frames(self) -> int:
        return (UNIT, *self.layout.batch)[-1].size

    @property
    def tile_count(self) -> int:
        """Interleaved channels share their tiles."""
        return self.frame_count * self.row_tiling.tiles * self.col_tiling.tiles

    @property
    def small(self) -> bool:
        planes = self.frame_count * ceil_div(self.layout.channels.size, MAX_PIXEL_STRIDE)
        return planes * self.layout.rows.size * self.layout.cols.size < SMALL_PIXELS

    @property
    def has_bytes(self) -> bool:
        """Whether `packed` can add its values."""
        return self.dtype in (torch.uint8, torch.bool)

    @property
    def crowd(self) -> int:
        return CROWD * self.device.processors

    @property
    def fields(self) -> int:
        """The int64 values of scratch for one channel of a piece."""
        return int((moments.FIELDS if self.stats else moments.FIELDS_WITHOUT_STATS).value)

    @property
    def fewest_pixels(self) -> int:
        """The smallest piece that is worth its scratch."""
        return ceil_div(SCRATCH_SHARE * 8 * self.fields, self.dtype.itemsize)


@dataclass(frozen=True)
class Gather:
    """What `tile_gathers` is compiled for."""

    run: int  # pixels across a unit: 1, or a word's
    depth: int  # rows of a unit
    apart: int  # pieces whose lanes alternate, because they are nearer in memory than pixels are
    stride: int  # of pixels that are cut from whole words, or 0
    mask_stride: int
    mask_is_shared: bool  # among channels
    channel_words: bool  # whether a pixel's four channels are loaded as one word


class Shape(NamedTuple):
    """The compile-time shape of a program."""

    lanes: int
    unroll: int
    registers: int | None
    channels: int  # that each lane takes
    gather: Gather | None = None  # for `tile_gathers`; the rest is for `tile_walks`
    vector: int = 1
    row_lanes: int = 1
    guarded: bool = False
    packed: bool = False
    drifts: bool = False

    @property
    def warps(self) -> int:
        return max(4, self.lanes * self.row_lanes * (self.gather.apart if self.gather else 1) // 32)

    @property
    def pieces(self) -> int:
        return 32 * self.warps // (self.lanes * self.row_lanes)


class Cut(NamedTuple):
    """How a job is shared among programs of one shape."""

    shape: Shape
    row_parts: int
    col_parts: int
    part_width: int
    repeats: int

"""What a tile reduction is asked to do, and how a kernel is configured to do it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchframes.core.layout import (
    MAX_PIXEL_STRIDE,
    UNIT,
    WARP,
    Layout,
    Tiling,
    ceil_div,
    value_range,
)

from ..common import moments
from ..common.float_pairs import uses_pairs
from ..common.launch import Device

SATURATING_THREADS = 512  # for each SM, to saturate memory bandwidth
SMALL_PIXELS = 2**26  # below which the launch costs more than a poorly fitted kernel does
SCRATCH_SHARE = 128  # a subtile reads at least this many times the scratch that it writes


class TileProblem(NamedTuple):
    """Everything about one reduction except the pixels' values."""

    layout: Layout
    row_tiling: Tiling
    col_tiling: Tiling
    dtype: torch.dtype
    address: int  # of the first pixel, modulo WIDEST_LOAD
    ragged: bool  # whether the storage starts or ends in the middle of a widest load
    mask_address: int | None  # None if the mask must be read an element at a time
    masked: bool
    stats: bool  # whether it needs squares and extremes as well as sums
    device: Device
    limited: bool = False  # whether only the values between two limits count

    @property
    def counts(self) -> bool:
        """Whether the pixels that are used have to be counted."""
        return self.masked or self.limited

    @property
    def frame_count(self) -> int:
        return math.prod(dim.size for dim in self.layout.batch)

    @property
    def inner_frames(self) -> int:
        return (UNIT, *self.layout.batch)[-1].size

    @property
    def tile_count(self) -> int:
        """Interleaved channels are read together, so their tiles count once."""
        return self.frame_count * self.row_tiling.tiles * self.col_tiling.tiles

    @property
    def is_small(self) -> bool:
        planes = self.frame_count * ceil_div(self.layout.channels.size, MAX_PIXEL_STRIDE)
        return planes * self.layout.rows.size * self.layout.cols.size < SMALL_PIXELS

    @property
    def has_bytes(self) -> bool:
        """Whether its pixels can be added four at a time, packed in a 32-bit word."""
        return self.dtype in (torch.uint8, torch.bool)

    @property
    def pairs(self) -> bool:
        """Whether floats are summed in float32, and only the sums of runs in float64."""
        return self.dtype.is_floating_point and uses_pairs(self.device.arch, self.dtype)

    @property
    def saturating_threads(self) -> int:
        return SATURATING_THREADS * self.device.processors

    @property
    def fewest_pixels(self) -> int:
        """The smallest subtile that is worth its scratch."""
        return ceil_div(SCRATCH_SHARE * 8 * moments.count_fields(self.stats), self.dtype.itemsize)


@dataclass(frozen=True)
class TileKernelConfig:
    """Everything but the dtypes that a tile kernel is compiled for. A lane is one thread."""

    lanes: int  # side by side in a subtile
    unroll: int  # steps whose loads are in flight together
    registers: int | None
    channels: int  # that each lane reads
    packed: bool  # whether values come four bytes to a word
    gathers: bool = False  # whether `gather_loads` reads the pixels, instead of `vector_loads`

    # For `vector_loads`
    vector: int = 1  # elements in a load
    row_lanes: int = 1  # lanes above each other in a subtile
    guarded: bool = False  # whether a load must be kept from leaving the storage
    drifts: bool = False  # whether the alignment changes from row to row

    # For `gather_loads`
    unit_width: int = 1  # pixels: one, or the four of a word
    unit_height: int = 1
    interleave: int = 1  # subtiles whose lanes alternate, since they are nearer than pixels are
    word_stride: int = 0  # bytes between pixels that are cut from whole words, or 0
    mask_word_stride: int = 0
    mask_is_shared: bool = False  # among channels
    channel_words: bool = False  # whether a pixel's four channels are loaded as one word

    # `complete_config` fills these in.
    subtiles: int = 0  # in a program
    pixel_stride: int = 1
    splits: bool = False  # whether a tile has several subtiles
    masked: bool = False
    limited: bool = False
    stats: bool = False
    pairs: bool = False
    lowest: float = 0  # of the dtype
    highest: float = 0  # 1 for bools, which are read as bytes, of which any but 0 is true


def count_warps(config: TileKernelConfig) -> int:
    return max(4, config.lanes * config.row_lanes * config.interleave // WARP)


def count_subtiles(config: TileKernelConfig) -> int:
    """In one program."""
    return WARP * count_warps(config) // (config.lanes * config.row_lanes)


class TileSplit(NamedTuple):
    """How each tile is split into subtiles, and the kernel that reads them."""

    config: TileKernelConfig
    row_parts: int
    col_parts: int
    part_width: int
    repeats: int  # consecutive frames from which a program reads the same subtiles

    @property
    def parts(self) -> int:
        return self.row_parts * self.col_parts


def complete_config(problem: TileProblem, split: TileSplit) -> TileKernelConfig:
    """The split's configuration, with the fields that follow from the problem."""
    lowest, highest = value_range(problem.dtype)
    return replace(
        split.config,
        subtiles=count_subtiles(split.config),
        pixel_stride=problem.layout.pixel_stride,
        splits=split.parts > 1,
        masked=problem.masked,
        limited=problem.limited,
        stats=problem.stats,
        pairs=problem.pairs,
        lowest=lowest,
        highest=highest,
    )

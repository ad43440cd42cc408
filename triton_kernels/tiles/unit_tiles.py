"""Shares tiles among the lanes of a kernel that reads them with `common/units.py`."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from torchframes.core.dynamic import typical
from torchframes.core.layout import WARP, TensorSpec, Tiling, ceil_div

from ..common.arrangement import Arrangement
from ..common.batches import FiveDims, divide, frame_offset
from ..common.launch import Device
from ..common.units import Rectangle, UnitConfig
from . import config as limits
from .subtiles import TileAxis, describe_axis, locate

WAVES = 8  # times the threads that saturate the GPU, so that its half-idle last wave matters little
MOST_TILES = 2**30  # in one launch, whose indices have 32 bits and are rounded up to whole groups
MOST_PIXELS = 2**24  # in a subtile, whose counts have 32 bits
COLUMN_HEIGHTS = (8, 16, 2)  # of units that are one pixel wide
UNIT_COST = 16  # of locating a unit, in pixels that could be added instead
ROW_COST = 2  # of loading a row of a unit, likewise
SUBTILE_COST = 48  # of locating a subtile and writing its result, likewise


class UnitMenu(NamedTuple):
    """The configurations that suit a kernel. Small inputs take the first height only."""

    threads: int
    lanes: tuple[int, ...]
    heights: tuple[int, ...]
    fewest_pixels: int  # in a subtile that is worth splitting off
    halo: int = 0  # rows that a unit reads besides its own


class UnitGeometry(NamedTuple):
    """Subtiles are numbered by outer index, inner index, row, group of columns, channel and column.

    A warp thus reads whole cache lines of one channel, and the next warps read the other channels.
    """

    subtiles: tl.int32
    inner: tl.int32
    channels: tl.int32
    groups: tl.int32
    group_size: tl.int32
    rows: TileAxis
    cols: TileAxis
    steps: tl.int32  # that the busiest lane takes
    out_strides: FiveDims


class UnitPlan(NamedTuple):
    config: UnitConfig
    geometry: UnitGeometry

    @property
    def programs(self) -> int:
        return ceil_div(self.geometry.subtiles * self.config.lanes, self.config.threads)

    @property
    def parts(self) -> int:
        return int(self.geometry.rows.parts * self.geometry.cols.parts)


def result_spec(frames: TensorSpec, tilings: tuple[Tiling, Tiling]) -> TensorSpec:
    return frames.new_empty((*frames.shape[:-2], tilings[0].tiles, tilings[1].tiles), frames.dtype)


def _count_steps(config: UnitConfig, height: int, width: int, period: int) -> int:
    """For subtiles whose left edges are multiples of `period`."""
    across = ceil_div(width + config.vector - math.gcd(config.vector, period), config.vector)
    return ceil_div(across * ceil_div(height, config.height), config.lanes)


def _period(tiling: Tiling) -> int:
    return 0 if tiling.tiles == 1 else 1 if tiling.extent % tiling.tiles else tiling.largest


def _choose_config(
    widest: UnitConfig, menu: UnitMenu, tilings: tuple[Tiling, Tiling], tiles: int, threads: int
) -> UnitConfig:
    """The configuration that leaves the fewest lanes idle, among `threads` that could work."""
    height, width = tilings[0].largest, tilings[1].largest
    vectors, lanes = [widest.vector], menu.lanes
    heights = menu.heights if widest.vector > 1 else COLUMN_HEIGHTS
    if tiles * height * width < limits.SMALL_PIXELS:  # more choices would only mean more compiling
        heights, lanes = heights[:1], lanes[::2]
    elif widest.vector >= 8:
        vectors.append(widest.vector // 2)

    def cost(config: UnitConfig) -> float:
        steps = _count_steps(config, height, width, _period(tilings[1]))
        unit = (config.height + menu.halo) * (config.vector + ROW_COST) + UNIT_COST
        work = steps * unit + SUBTILE_COST
        # Too few lanes to span a row leave cache lines half used.
        spans_row = config.lanes >= min(ceil_div(width, config.vector), WARP)
        return work * max(config.lanes * tiles, threads) * (1 if spans_row else 4)

    choices = itertools.product(vectors, heights, lanes)
    return min((replace(widest, vector=v, height=h, lanes=n) for v, h, n in choices), key=cost)


def plan_units(
    layout: Arrangement,
    tilings: tuple[Tiling, Tiling],
    menu: UnitMenu,
    device: Device,
    masked: bool,
    has_bytes: bool = False,
) -> UnitPlan:
    """`has_bytes` says that the kernel can take words of four pixels."""
    down, across = tilings[::-1] if layout.transposed else tilings
    tiles = typical(math.prod(layout.sizes[:3])) * down.tiles * across.tiles
    threads = WAVES * limits.SATURATING_THREADS * device.processors
    packs = has_bytes and layout.vector >= 4 and not layout.paired
    widest = UnitConfig(menu.threads, 0, layout.vector, 0, layout.paired, masked, packs)
    config = _choose_config(widest, menu, (down, across), tiles, threads // WAVES)

    height, width = down.largest, across.largest
    parts = min(ceil_div(threads, tiles * config.lanes), height * width // menu.fewest_pixels)
    parts = max(parts, ceil_div(height * width, MOST_PIXELS))
    bands = ceil_div(height, config.height)
    part_height = config.height * ceil_div(bands, parts)
    part_width = ceil_div(width, ceil_div(parts, bands))
    period = _period(across) if part_width == width else 1
    rows = describe_axis(layout.sizes.rows, down, ceil_div(height, part_height), part_height)
    cols = describe_axis(layout.sizes.cols, across, ceil_div(width, part_width), part_width)
    parts = rows.parts * cols.parts
    steps = _count_steps(config, part_height, part_width, period)
    groups = ceil_div(cols.subtiles, ceil_div(WARP, config.lanes))
    group_size = ceil_div(cols.subtiles, groups)
    subtiles = math.prod(layout.sizes[:3]) * rows.subtiles * groups * group_size
    geometry = UnitGeometry(
        subtiles, *layout.sizes[1:3], groups, group_size, rows, cols, steps, layout.out
    )
    return UnitPlan(replace(config, splits=parts > 1), geometry)


class Subtile(NamedTuple):
    lane: tl.tensor
    frame: tl.tuple
    area: Rectangle  # with no rows where a program has more lanes than there is work
    out: tl.tensor  # the offset of its tile's result
    part: tl.tensor  # its number in the tile
    exists: tl.tensor


@triton.jit
def own_subtile(geometry: UnitGeometry, CONFIG: tl.constexpr) -> Subtile:
    thread = tl.arange(0, CONFIG.threads)
    index = tl.program_id(0) * (CONFIG.threads // CONFIG.lanes) + thread // CONFIG.lanes
    exists = index < geometry.subtiles
    index, member = divide(index, geometry.group_size)
    index, channel = divide(index, geometry.channels)
    index, group = divide(index, geometry.groups)
    col_index = group * geometry.group_size + member
    exists &= col_index < geometry.cols.subtiles
    index, row_index = divide(index, geometry.rows.subtiles)
    outer, inner = divide(index, geometry.inner)
    row, row_part, top, rows = locate(row_index, geometry.rows, CONFIG.splits)
    col, col_part, left, cols = locate(col_index, geometry.cols, CONFIG.splits)

    frame, strides = (outer, inner, channel), geometry.out_strides
    out = frame_offset(frame, strides) + row.to(tl.int64) * strides.rows
    out += col.to(tl.int64) * strides.cols
    area = Rectangle(top, left, tl.where(exists, rows, 0), cols)
    part = row_part * geometry.cols.parts + col_part
    return Subtile(thread % CONFIG.lanes, frame, area, out, part, exists)

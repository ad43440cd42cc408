"""Splits a tile reduction into tasks. The split depends on shapes alone, never on threads.

A *band* is one row of subtiles in one frame. A *task* is some neighbouring subtiles of a band, and
is the least work that a thread takes. `reduction.py` defines the other terms.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.layout import (
    MAX_PIXEL_STRIDE,
    UNIT,
    Dim,
    Layout,
    TensorSpec,
    Tiling,
    ceil_div,
    describe,
    merge_dims,
)
from ..common.batches import batch_table
from ..common.scratch import CACHE_LINE, ScratchAllocator
from .reduction import FOLD_LANES, GROUP_ROWS, MAX_ROW_BYTES, MAX_ROWS, TileReduction

SUBTILE_PIXELS = 2**15  # smaller tiles are not split, since each subtile needs a partial
MAX_TASK_PIXELS = 2**20  # so that tall thin tiles also make work for many threads
MIN_TASK_WIDTH = 512  # pixels; shorter rows are read too slowly from memory
MAX_TASK_SUBTILES = 512
MAX_CHANNELS = 2048  # the most that are read together, and the most partials in a task
NARROW_TILE = 6  # tiles up to this many pixels wide go to `finish_narrow`
NARROW_SPACED_TILE = 16  # the same limit for pixels with channels or gaps, where `fold` is slower
MIN_WRAPPED = 512  # a tile of one row with this many pixels is read as several shorter rows
CROSSWISE_STRIP = 128  # the width of a strip when each pixel's mask is on another cache line


class SubtileSplit(NamedTuple):
    """How the rows or the columns divide into subtiles. It starts with the fields of a `Dim`."""

    size: int
    frames: int
    mask: int
    out: int
    tiles: int
    whole: int  # `divmod(Tiling.extent, tiles)`
    rest: int
    parts: int  # subtiles for each tile


class StripBuffers(NamedTuple):
    """The offset of each buffer in a thread's scratch."""

    columns: int
    pixels: int  # a copy of a group of rows that vectors cannot read in place
    flags: int  # the same for their mask
    spare: int  # room for three rows of any dtype, each with a pixel more at both ends
    edges: int  # where each subtile starts, in pixels from the left of its task
    fresh: int  # the partial that was folded last
    running: int  # the partials of subtiles that take more than one strip


class StripSchedule(NamedTuple):
    """The sizes and strides that the kernel gets at run time."""

    batch: NDArray[np.int64]  # see `batch_table`
    frame_count: int
    channels: Dim
    rows: SubtileSplit
    cols: SubtileSplit
    element_stride: int
    vectors_end: int  # vectors may read the frames in place up to this element; 0 if not dense
    flags_end: int  # the same for the mask
    narrow: int  # the width of the widest tile if `finish_narrow` is used, or else 0
    task_subtiles: int
    strip_width: int  # in pixels, at most
    line: int  # elements in a row of scratch
    buffers: StripBuffers


class CpuTilePlan(NamedTuple):
    config: TileReduction
    schedule: StripSchedule
    tasks: int
    scratch_bytes: int  # for each thread
    partial_bytes: int  # for all subtiles; 0 if tiles are not split


def strip_layout(
    frames: TensorSpec, mask: TensorSpec | None, out_strides: tuple[int, ...]
) -> Layout:
    """Read interleaved channels together even if they are masked or many, unlike the GPU."""
    mask_strides = None if mask is None else mask.strides
    layout = describe(frames.shape, frames.strides, mask_strides, out_strides)
    stride = layout.cols.frames
    if layout.dense or not 1 < stride <= MAX_CHANNELS:
        return layout
    channels = next((d for d in layout.batch if d.frames == 1 and d.size <= stride), UNIT)
    if stride > MAX_PIXEL_STRIDE * channels.size:
        return layout
    batch = tuple(d for d in layout.batch if d is not channels)
    return layout._replace(batch=batch, channels=channels, dense=True)


def _wrapped(
    layout: Layout, down: Tiling, across: Tiling, lanes: int
) -> tuple[Layout, Tiling, Tiling]:
    """Read a long tile of one row as several short rows, since folding costs more than adding."""
    cols, length = layout.cols, across.largest
    if down.largest > 1 or length < MIN_WRAPPED or length * across.tiles != cols.size:
        return layout, down, across
    height = max(n for n in range(1, min(MAX_ROWS, length // lanes) + 1) if length % n == 0)
    width = length // height
    rows = Dim(across.tiles * height, width * cols.frames, width * cols.mask, cols.out)
    batch = merge_dims((*layout.batch, layout.rows))
    layout = layout._replace(batch=batch, rows=rows, cols=cols._replace(size=width))
    return layout, Tiling(across.tiles, rows.size), Tiling(1, width)


def _end(tensor: TensorSpec) -> int:
    """The offset just past the tensor's last element."""
    return 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))


def _split(dim: Dim, tiling: Tiling, longest_subtile: int) -> SubtileSplit:
    whole, rest = divmod(tiling.extent, tiling.tiles)
    return SubtileSplit(*dim, tiling.tiles, whole, rest, ceil_div(tiling.largest, longest_subtile))


def plan_strips(
    config: TileReduction,
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    layout: Layout,
    subtile_pixels: int = SUBTILE_PIXELS,
    task_partials: int = MAX_CHANNELS,
) -> CpuTilePlan:
    stride, channels = layout.pixel_stride, layout.channels
    many = stride > MAX_PIXEL_STRIDE
    config = replace(
        config, masked=mask is not None, pixel_stride=1 if many else stride, many_channels=many
    )
    down, across = reversed(tilings) if layout.transposed else tilings
    if not config.derived:  # derived values need to know where their pixels are
        layout, down, across = _wrapped(layout, down, across, config.lanes)
    rows = _split(layout.rows, down, max(MAX_ROWS, subtile_pixels // across.largest))
    cols = _split(layout.cols, across, subtile_pixels)

    strip = min(cols.size, max(1, MAX_ROW_BYTES // (config.pixel.itemsize * stride)))
    mask_alike = cols.mask == stride and channels.mask == channels.frames
    if cols.mask >= CACHE_LINE and not mask_alike:
        strip = min(strip, CROSSWISE_STRIP)
    width = min(strip, max(MAX_TASK_PIXELS // ceil_div(down.largest, rows.parts), MIN_TASK_WIDTH))
    # Several subtiles share a task only if they fit in one strip.
    fitting = cols.tiles if width == cols.size else width // across.largest
    fitting = min(fitting, MAX_TASK_SUBTILES, task_partials // channels.size)
    band_subtiles = cols.tiles * cols.parts
    band_tasks = ceil_div(band_subtiles, 1 if cols.parts > 1 else max(1, fitting))
    task_subtiles = ceil_div(band_subtiles, band_tasks)

    # A row of scratch has room for one whole vector, and for `fold` to read past its end. With many
    # channels it may read up to a row further, which is safe because `pixels` follows `columns`.
    line = ceil_div(strip * stride + 2 * FOLD_LANES, CACHE_LINE) * CACHE_LINE
    scratch = ScratchAllocator()
    buffers = StripBuffers(
        columns=scratch.reserve(line * config.column_bytes),
        pixels=scratch.reserve(GROUP_ROWS * line * config.pixel.itemsize),
        flags=scratch.reserve(GROUP_ROWS * line * config.masked),
        spare=scratch.reserve(3 * 8 * (line + 2 * stride) * config.derived),
        edges=scratch.reserve(4 * (task_subtiles + 1)),
        fresh=scratch.reserve(config.partial_bytes),
        running=scratch.reserve(config.partial_bytes * task_subtiles * channels.size),
    )
    has_shortcut = config.finish_narrow is not TileReduction.finish_narrow
    is_narrow = across.largest <= (NARROW_TILE if stride == 1 else NARROW_SPACED_TILE)
    schedule = StripSchedule(
        batch=batch_table(layout.batch),
        frame_count=math.prod(dim.size for dim in layout.batch),
        channels=channels,
        rows=rows,
        cols=cols,
        element_stride=1 if layout.dense else cols.frames,
        vectors_end=_end(frames) if layout.dense else 0,
        flags_end=_end(mask) if mask is not None and mask_alike else 0,
        narrow=across.largest if has_shortcut and is_narrow else 0,
        task_subtiles=task_subtiles,
        strip_width=strip,
        line=line,
        buffers=buffers,
    )
    bands = schedule.frame_count * rows.tiles * rows.parts
    partials = bands * band_subtiles * channels.size if rows.parts * cols.parts > 1 else 0
    return CpuTilePlan(
        config, schedule, bands * band_tasks, scratch.nbytes, partials * config.partial_bytes
    )

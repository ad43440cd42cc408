"""Cuts a tile reduction into units of work. The cut depends on shapes alone, never on threads.

A *piece* is a tile, or part of a large one. A *unit* is a run of pieces side by side in one frame.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.layout import (
    MAX_PIXEL_STRIDE,
    UNIT,
    Dim,
    Layout,
    Tiling,
    ceil_div,
    describe,
    merge_dims,
)
from ..common.moments import MOMENTS_BYTES
from .columns import (
    FOLD_LANES,
    GROUP_ROWS,
    MAX_BYTES,
    MAX_ROWS,
    Columns,
    Reduction,
    column_bytes,
    reduction_of,
)

CACHE_LINE = 64
MIN_PIECE = 2**15  # pixels that earn a piece the scratch for its own moments
MAX_UNIT = 2**20  # pixels, so that tall thin tiles also make work for many threads
MIN_UNIT_WIDTH = 512  # pixels, so that rows still stream from memory
MAX_RUN = 512  # pieces in a unit
MAX_CHANNELS = 2048  # that are read together, and moments that a unit holds
NARROW_TILE = 6  # pixels across, up to which tiles are finished side by side
NARROW_SPACED_TILE = 16  # the same if pixels have channels or gaps, which slow a plain fold
MIN_WRAPPED = 512  # pixels in a tile of one row, from which wrapping it repays a unit of its own
CROSSWISE_STRIP = 128  # pixels across a strip, if each has its mask on a cache line of its own


class Axis(NamedTuple):
    """The rows or the columns: a `Dim`, its `Tiling`, and the pieces that each tile is cut into."""

    size: int
    frames: int
    mask: int
    out: int
    tiles: int
    whole: int  # the quotient and remainder of the extent by the tiles
    rest: int
    parts: int


class Scratch(NamedTuple):
    """Where each buffer starts in a thread's scratch, after the `Columns`."""

    pixels: int  # a group of rows that had to be gathered
    flags: int  # and their mask
    edges: int  # of the pieces in a unit, from its left
    running: int  # moments of the pieces that take more than one strip


class Walk(NamedTuple):
    """What the kernel needs to know of the shapes."""

    batch: NDArray[np.int64]  # one `Dim` a row, innermost first
    frame_count: int
    channels: Dim
    rows: Axis
    cols: Axis
    element_stride: int
    vectors_end: int  # elements that vectors may read in place: all up to the last, or none
    flags_end: int  # the same for the mask
    narrow: int  # the width of the widest tile if they are finished side by side, or else 0
    run: int  # pieces in a unit
    strip: int  # pixels across a strip, at most
    line: int  # elements in a row of scratch
    columns: Columns
    scratch: Scratch


class Plan(NamedTuple):
    how: Reduction
    walk: Walk
    units: int
    scratch_bytes: int  # for each thread
    partial_bytes: int  # for the moments of all pieces; 0 if they are whole tiles


def _interleaved(layout: Layout) -> Layout:
    """Read channels together, unlike the GPU, even if they are masked or there are many."""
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
    """Take a long tile of one row as several short rows, since a fold costs more than a row."""
    cols, length = layout.cols, across.largest
    if down.largest > 1 or length < MIN_WRAPPED or length * across.tiles != cols.size:
        return layout, down, across
    height = max(n for n in range(1, min(MAX_ROWS, length // lanes) + 1) if length % n == 0)
    width = length // height
    rows = Dim(across.tiles * height, width * cols.frames, width * cols.mask, cols.out)
    batch = merge_dims((*layout.batch, layout.rows))
    layout = layout._replace(batch=batch, rows=rows, cols=cols._replace(size=width))
    return layout, Tiling(across.tiles, rows.size), Tiling(1, width)


def _end(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _axis(dim: Dim, tiling: Tiling, longest_piece: int) -> Axis:
    whole, rest = divmod(tiling.extent, tiling.tiles)
    return Axis(*dim, tiling.tiles, whole, rest, ceil_div(tiling.largest, longest_piece))


def plan_tiles(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    mask_strides: tuple[int, ...] | None,
    out_strides: tuple[int, ...],
    tilings: tuple[Tiling, Tiling],
    stats: bool,
) -> Plan:
    layout = _interleaved(describe(shape, strides, mask_strides, out_strides))
    how = reduction_of(dtype, stats, mask_strides is not None, layout.pixel_stride)
    down, across = reversed(tilings) if layout.transposed else tilings
    layout, down, across = _wrapped(layout, down, across, how.lanes)
    rows = _axis(layout.rows, down, max(MAX_ROWS, MIN_PIECE // across.largest))
    cols = _axis(layout.cols, across, MIN_PIECE)

    strip = min(cols.size, max(1, MAX_BYTES // (dtype.itemsize * layout.pixel_stride)))
    channels = layout.channels
    mask_alike = cols.mask == layout.pixel_stride and channels.mask == channels.frames
    if cols.mask >= CACHE_LINE and not mask_alike:
        strip = min(strip, CROSSWISE_STRIP)
    unit_width = min(strip, max(MAX_UNIT // ceil_div(down.largest, rows.parts), MIN_UNIT_WIDTH))
    # Several pieces share a unit only if they share a strip.
    fitting = cols.tiles if unit_width == cols.size else unit_width // across.largest
    fitting = min(fitting, MAX_RUN, MAX_CHANNELS // channels.size)
    longest_run = 1 if cols.parts > 1 else max(1, fitting)
    runs = ceil_div(cols.tiles * cols.parts, longest_run)
    run = ceil_div(cols.tiles * cols.parts, runs)

    # A row of scratch has room for one whole vector, and for `fold` to read past its end.
    # Lanes that are taken apart stray by up to a row more, which `Scratch.pixels` covers.
    line = ceil_div(strip * layout.pixel_stride + 2 * FOLD_LANES, CACHE_LINE) * CACHE_LINE
    sizes = [
        *(line * size for size in column_bytes(how)),
        *Scratch(
            pixels=GROUP_ROWS * line * dtype.itemsize,
            flags=GROUP_ROWS * line * how.masked,
            edges=4 * (run + 1),
            running=MOMENTS_BYTES * run * channels.size,
        ),
    ]
    *starts, scratch_bytes = itertools.accumulate(sizes, initial=0)
    narrow = NARROW_TILE if layout.pixel_stride == 1 else NARROW_SPACED_TILE
    walk = Walk(
        batch=np.array(layout.batch[::-1] or [UNIT], np.int64),
        frame_count=math.prod(dim.size for dim in layout.batch),
        channels=channels,
        rows=rows,
        cols=cols,
        element_stride=1 if layout.dense else cols.frames,
        vectors_end=_end(shape, strides) if layout.dense else 0,
        flags_end=_end(shape, mask_strides) if mask_strides and mask_alike else 0,
        narrow=across.largest * (across.largest <= narrow),
        run=run,
        strip=strip,
        line=line,
        columns=Columns(*starts[: len(Columns._fields)]),
        scratch=Scratch(*starts[len(Columns._fields) :]),
    )
    bands = walk.frame_count * rows.tiles * rows.parts
    pieces = bands * cols.tiles * cols.parts * channels.size
    partial_bytes = MOMENTS_BYTES * pieces if rows.parts * cols.parts > 1 else 0
    return Plan(how, walk, bands * runs, scratch_bytes + CACHE_LINE, partial_bytes)

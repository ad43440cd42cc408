"""Finds each thread's subtile, and has a reduction go over its pixels.

A subtile is a tile, or a part of a large one. A few threads, its lanes, read it together:

    a frame                  one subtile, read by 4 lanes
    +-----+-----+-----+      | lane 0 | lane 1 | lane 2 | lane 3 |   first step
    |     |#####|     |      | lane 0 | lane 1 | lane 2 | lane 3 |   second step
    +-----+-----+-----+          add      add      add      add      each into its own state
    |     |     |     |           +--------+---+----+--------+       finish: across the lanes
    +-----+-----+-----+                      write                   by lane 0

A reduction is four functions, which `reduce_subtiles` takes as arguments:

- `START(like, dtype, context, CONFIG)` returns an empty state for values in the shape of `like`.
- `ADD(state, values, uses, live, CONFIG, ARCH)` returns the state with a tuple of values added.
  A value counts only where both its entry of `uses` and `live` hold. With `CONFIG.packed` it is a
  word of four pixels, and its `uses` has a 1 in each byte that counts.
- `FINISH(state, chosen, CONFIG)` merges the lanes of each subtile. Each column of a vector has a
  state of its own, and `chosen` tells which of them belong to the channel.
- `WRITE(result, context, offset, pixels, live, CONFIG)` stores a subtile of so many pixels.

`stats_kernel.py` is one such reduction. Sizes are run-time arguments, so a new frame size seldom
needs a new kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchframes.core.layout import UNIT, Dim, Tiling, ceil_div

from ..common.launch import align_down, await_earlier_kernels, fraction, scale
from . import gather_loads, vector_loads
from .config import TileProblem, TileSplit
from .gather_loads import GatherSource
from .vector_loads import LaneBounds, VectorSource


class TensorStrides(NamedTuple):
    frames: tl.int64
    mask: tl.int64
    out: tl.int64


class TileAxis(NamedTuple):
    """The rows or the columns. Each `per_` field is a reciprocal, made by `fraction`."""

    size: tl.int64
    tile_size: tl.int64  # rounded down
    tile_rest: tl.uint64  # the fraction that was rounded away
    parts: tl.int32  # of a tile
    part_size: tl.int32
    subtiles: tl.int32
    per_subtiles: tl.uint64


class TileGeometry(NamedTuple):
    """Where every subtile of a batch of outer × inner frames is."""

    subtiles: tl.int32
    rows: TileAxis
    cols: TileAxis
    steps: tl.int32  # that the busiest lane takes through its subtile
    inner: tl.int32
    repeats: tl.int32  # inner frames in a group, from which a program reads the same subtiles
    groups: tl.int32
    per_groups: tl.uint64
    row_strides: TensorStrides
    col_strides: TensorStrides
    inner_strides: TensorStrides
    outer_strides: TensorStrides
    channel_strides: TensorStrides
    # For vector loads: the frames' length in elements if a load could leave their storage, or 0.
    guarded_span: tl.int64
    # For gathers: the channels come in bundles of `CONFIG.channels`, and each has its own lanes.
    bundles: tl.int32
    per_bundles: tl.uint64
    units_across: tl.int32
    per_units_across: tl.uint64


def five_dims(problem: TileProblem) -> tuple[Dim, ...]:
    """Outer, inner, channels, rows and columns."""
    layout = problem.layout
    return *(UNIT, UNIT, *layout.batch)[-2:], layout.channels, layout.rows, layout.cols


def describe_axis(size: int, tiling: Tiling, parts: int, part_size: int) -> TileAxis:
    whole, rest = divmod(tiling.extent, tiling.tiles)
    subtiles = tiling.tiles * parts
    tile = whole, fraction(rest, tiling.tiles), parts, part_size
    return TileAxis(size, *tile, subtiles, fraction(1, subtiles))


def describe_geometry(
    problem: TileProblem, split: TileSplit, dims: tuple[Dim, ...]
) -> TileGeometry:
    """`dims` are those of `five_dims`, with the strides of what the kernel writes."""
    (outer, inner, channels, row_dim, col_dim), config = dims, split.config
    part_height = ceil_div(problem.row_tiling.largest, split.row_parts)
    rows = describe_axis(row_dim.size, problem.row_tiling, split.row_parts, part_height)
    cols = describe_axis(col_dim.size, problem.col_tiling, split.col_parts, split.part_width)
    groups, bundles = ceil_div(inner.size, split.repeats), channels.size // config.channels
    across, steps = 1, ceil_div(part_height, config.row_lanes)
    if config.gathers:
        across = ceil_div(split.part_width, config.unit_width)
        steps = ceil_div(ceil_div(part_height, config.unit_height) * across, config.lanes)
    span = 1 + sum((dim.size - 1) * dim.frames for dim in dims)
    return TileGeometry(
        subtiles=outer.size * groups * rows.subtiles * cols.subtiles * bundles,
        rows=rows,
        cols=cols,
        steps=steps,
        inner=inner.size,
        repeats=split.repeats,
        groups=groups,
        per_groups=fraction(1, groups),
        row_strides=TensorStrides(*row_dim[1:]),
        col_strides=TensorStrides(*col_dim[1:]),
        inner_strides=TensorStrides(*inner[1:]),
        outer_strides=TensorStrides(*outer[1:]),
        channel_strides=TensorStrides(*channels[1:]),
        guarded_span=span if problem.ragged else 0,
        bundles=bundles,
        per_bundles=fraction(1, bundles),
        units_across=across,
        per_units_across=fraction(1, across),
    )


@triton.jit
def locate(index: tl.tensor, axis: TileAxis, SPLIT: tl.constexpr) -> tl.tuple:
    """Along one axis: a subtile's tile, its part of that tile, its first pixel and its length."""
    tile = index // axis.parts if SPLIT else index
    part = index - tile * axis.parts
    base = tile.to(tl.int64) * axis.tile_size
    first = base + scale(tile, axis.tile_rest)
    length = tl.minimum(base + axis.tile_size + scale(tile + 1, axis.tile_rest), axis.size) - first
    if SPLIT:
        skipped = part.to(tl.int64) * axis.part_size
        first += skipped
        length = tl.minimum(tl.maximum(length - skipped, 0), axis.part_size)
    return tile, part, first, length.to(tl.int32)


@triton.jit
def reduce_subtiles(
    frames: tl.tensor,
    mask: tl.tensor,
    geometry: TileGeometry,
    context: tl.tuple,
    START: tl.constexpr,
    ADD: tl.constexpr,
    FINISH: tl.constexpr,
    WRITE: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Where tiles are split, the results of a tile's subtiles go to consecutive offsets."""
    SPLIT: tl.constexpr = CONFIG.splits
    TEAM: tl.constexpr = CONFIG.row_lanes * CONFIG.lanes
    INTERLEAVE: tl.constexpr = CONFIG.interleave
    down, across = geometry.row_strides, geometry.col_strides
    inner, outer, channel = geometry.inner_strides, geometry.outer_strides, geometry.channel_strides

    # Each lane works out every value for itself, so that none has to move between threads.
    thread = tl.arange(0, CONFIG.subtiles * TEAM)
    lane = thread // INTERLEAVE % TEAM
    index = tl.program_id(0) * CONFIG.subtiles + thread // (TEAM * INTERLEAVE) * INTERLEAVE
    index += thread % INTERLEAVE
    exists = index < geometry.subtiles
    if CONFIG.gathers:
        bundle = index - scale(index, geometry.per_bundles) * geometry.bundles
        first_channel = bundle * CONFIG.channels
        index = scale(index, geometry.per_bundles)
    band = scale(index, geometry.cols.per_subtiles)
    group = scale(band, geometry.rows.per_subtiles)
    outer_index = scale(group, geometry.per_groups)
    first_frame = (group - outer_index * geometry.groups) * geometry.repeats
    row_index, col_index = (
        band - group * geometry.rows.subtiles,
        index - band * geometry.cols.subtiles,
    )
    tile_row, row_part, top, rows = locate(row_index, geometry.rows, SPLIT)
    tile_col, col_part, left, cols = locate(col_index, geometry.cols, SPLIT)
    corner = outer_index * outer.frames + first_frame * inner.frames + top * down.frames
    corner += left * across.frames
    mask_corner = outer_index * outer.mask + first_frame * inner.mask
    mask_corner += top * down.mask + left * across.mask
    out_offset = outer_index * outer.out + first_frame * inner.out
    out_offset += tile_row * down.out + tile_col * across.out
    if SPLIT:
        out_offset += row_part * geometry.cols.parts + col_part
    frames_left = tl.where(exists, geometry.inner - first_frame, 0)
    frames_to_read = tl.where(cols > 0, frames_left, 0)

    if CONFIG.gathers:
        corner += first_channel * channel.frames
        mask_corner += first_channel * channel.mask
        out_offset += first_channel * channel.out
        path = gather_loads.find_path(
            lane, geometry.units_across, geometry.per_units_across, geometry.steps, CONFIG
        )
        steps = rows
    else:
        # With any more arithmetic in an address, Triton 3.6 passes pointers through shared memory.
        lane_row = thread // CONFIG.lanes % CONFIG.row_lanes
        column = thread % CONFIG.lanes * CONFIG.vector
        base, origin = align_down(frames, frames.dtype.element_ty)
        corner += origin + lane_row * down.frames + column
        mask_base, mask_origin = align_down(mask if CONFIG.masked else frames, tl.uint8)
        mask_corner += mask_origin + lane_row * down.mask + column
        span = tl.maximum((cols - 1) * CONFIG.pixel_stride + CONFIG.channels, 0)
        steps = (rows + (CONFIG.row_lanes - 1 - lane_row)).to(tl.uint32) // CONFIG.row_lanes
        steps = steps.to(tl.int32)

    await_earlier_kernels(ARCH)
    for repeat in range(geometry.repeats):
        steps_now = tl.where(repeat < frames_to_read, steps, 0)
        if CONFIG.gathers:
            # A constant channel stride lets one address serve all the channels.
            pixels = GatherSource(frames + corner, down.frames, across.frames, 1)
            flags_corner = (mask if CONFIG.masked else frames) + mask_corner
            flags = GatherSource(flags_corner, down.mask, across.mask, channel.mask)
            results = gather_loads.read_units(
                pixels, flags, path, steps_now, cols, context, START, ADD, FINISH, CONFIG, ARCH
            )
        else:
            pixels = VectorSource(base, corner, down.frames * CONFIG.row_lanes)
            flags = VectorSource(mask_base, mask_corner, down.mask * CONFIG.row_lanes)
            end = origin + geometry.guarded_span
            bounds = LaneBounds(column, span, steps_now, geometry.steps, origin, end)
            if CONFIG.packed:
                results = vector_loads.read_words(
                    pixels, flags, bounds, context, START, ADD, FINISH, CONFIG, ARCH
                )
            else:
                results = vector_loads.read_elements(
                    pixels, flags, bounds, context, START, ADD, FINISH, CONFIG, ARCH
                )

        live = (repeat < frames_left) & (lane == 0)
        for i in tl.static_range(CONFIG.channels):
            WRITE(results[i], context, out_offset + i * channel.out, rows * cols, live, CONFIG)

        corner += inner.frames
        mask_corner += inner.mask
        out_offset += inner.out

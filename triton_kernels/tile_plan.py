"""Chooses how the tile kernels are launched, and launches them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import moments, tiles
from .launch import Launch, fraction
from .layout import UNIT, Layout, Tiling, ceil_div, describe, sums_exactly, value_range

MAX_STEPS = 256  # rows that one lane adds before its narrow sums could overflow
MAX_TILES = 2**30  # in one launch, whose indices are 32-bit
WIDEST_LOAD = 16  # bytes


class Shape(NamedTuple):
    """The compile-time shape of a program."""

    lanes: int
    vector_bytes: int
    row_lanes: int
    unroll: int
    pieces: int
    warps: int
    guarded: bool = False
    registers: int | None = None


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


class Cut(NamedTuple):
    """How a job is shared among programs of one shape."""

    shape: Shape
    vector: int
    row_parts: int
    col_parts: int
    part_width: int
    repeats: int


def _widest_vector(job: Job) -> int:
    """Elements in the widest load that suits both frames and mask."""
    layout, memory = job.layout, job.memory
    if not layout.dense or (layout.rows.frames == 0 and layout.rows.size > 1):
        return 1
    vector = WIDEST_LOAD // job.dtype.itemsize
    if not job.masked:
        return vector
    if memory.mask_address is None or layout.cols.mask != 1:
        return 1
    drifts = [d.frames - d.mask for d in (*layout.batch, layout.rows) if d.size > 1]
    return math.gcd(vector, memory.address // job.dtype.itemsize - memory.mask_address, *drifts)


def _room(job: Job, shape: Shape, vector: int) -> int:
    """Pixels that fit across a piece's lanes, however badly its left edge is aligned."""
    layout, tiling = job.layout, job.col_tiling
    even = tiling.extent % tiling.tiles == 0
    moves = [d.frames for d in (*layout.batch, layout.rows) if d.size > 1]
    if tiling.tiles > 1:
        moves.append(layout.pixel_stride * (tiling.largest if even else 1))
    period = math.gcd(vector, *moves)
    lead = vector - period + job.memory.address // job.dtype.itemsize % period
    return (shape.lanes * vector - lead - layout.channels.size) // layout.pixel_stride + 1


def cut(job: Job, shape: Shape, steps: int = MAX_STEPS, repeats: int = 1) -> Cut | None:
    layout = job.layout
    vector = max(1, min(shape.vector_bytes // job.dtype.itemsize, _widest_vector(job)))
    height, width = job.row_tiling.largest, job.col_tiling.largest
    if height > shape.row_lanes and shape.row_lanes * layout.rows.frames % vector:
        return None
    if job.memory.ragged and vector > 1 and not shape.guarded:
        return None
    room = _room(job, shape, vector)
    part_width = width
    if room < width:
        part_width = room // vector * vector  # so that every part is aligned as the first is
        if part_width <= 0:
            return None
    row_parts = ceil_div(height, steps * shape.row_lanes)
    inner = (UNIT, *layout.batch)[-1]
    if inner.frames % vector:
        repeats = 1
    return Cut(shape, vector, row_parts, ceil_div(width, part_width), part_width, min(repeats, inner.size))


def choose_cut(job: Job) -> Cut:
    found = cut(job, Shape(16, 4, 4, 8, 2, 4))
    assert found
    return found


class Plan:
    """The launches for one job."""

    def __init__(self, job: Job, cut: Cut, correction: int) -> None:
        layout, shape = job.layout, cut.shape
        outer, inner = (UNIT, UNIT, *layout.batch)[-2:]
        channels, rows, cols = layout.channels, layout.rows, layout.cols
        parts = cut.row_parts * cut.col_parts
        sizes = outer.size, inner.size, channels.size, job.row_tiling.tiles, job.col_tiling.tiles
        tile_count = math.prod(sizes)
        names = [f"out_{name}_stride" for name in ("outer", "inner", "channel", "row", "col")]
        out_strides = {
            name: dim.out for name, dim in zip(names, (outer, inner, channels, rows, cols), strict=True)
        }
        lowest, highest = value_range(job.dtype)
        common = {"correction": correction, "STATS": job.stats, "LOWEST": lowest, "HIGHEST": highest}

        self.merge = None
        self.scratch = 0
        if parts > 1:
            block = 4 if parts <= 8 else 32 if parts <= 128 else 256
            merge_tiles = max(1, 256 // block)
            arguments = dict(
                tiles=tile_count, parts=parts, inner=inner.size, channels=channels.size,
                tile_rows=sizes[3], tile_cols=sizes[4], TILES=merge_tiles, PARTS=block,
                **out_strides, **common,
            )  # fmt: skip
            self.merge = Launch(tiles.merge_pieces, ceil_div(tile_count, merge_tiles), arguments, 8)
            fields = moments.FIELDS if job.stats else moments.FIELDS_WITHOUT_STATS
            self.scratch = fields.value * tile_count * parts
            out_strides = {name: parts * math.prod(sizes[i + 1 :]) for i, name in enumerate(names)}

        row_slots = job.row_tiling.tiles * cut.row_parts
        col_slots = job.col_tiling.tiles * cut.col_parts
        groups = ceil_div(inner.size, cut.repeats)
        slots = outer.size * groups * row_slots * col_slots
        part_height = ceil_div(job.row_tiling.largest, cut.row_parts)
        row_whole, row_rest = divmod(job.row_tiling.extent, job.row_tiling.tiles)
        col_whole, col_rest = divmod(job.col_tiling.extent, job.col_tiling.tiles)
        span = 1 + sum((d.size - 1) * d.frames for d in (outer, inner, channels, rows, cols))
        pixels = job.row_tiling.largest * job.col_tiling.largest
        if sums_exactly(job.dtype):
            fits_float32 = pixels * max(-lowest, highest) <= 2**24
        else:
            fits_float32 = job.dtype.is_floating_point and job.dtype.itemsize < 8 and not job.stats
        arguments = dict(
            slots=slots,
            height=rows.size, row_whole=row_whole, row_ratio=fraction(row_rest, sizes[3]),
            row_parts=cut.row_parts, part_height=part_height,
            row_slots=row_slots, per_row_slots=fraction(1, row_slots),
            row_stride=rows.frames, mask_row_stride=rows.mask,
            most_steps=ceil_div(part_height, shape.row_lanes),
            width=cols.size, col_whole=col_whole, col_ratio=fraction(col_rest, sizes[4]),
            col_parts=cut.col_parts, part_width=cut.part_width,
            col_slots=col_slots, per_col_slots=fraction(1, col_slots),
            element_stride=1 if layout.dense else cols.frames, mask_col_stride=cols.mask,
            inner=inner.size, repeats=cut.repeats, groups=groups, per_groups=fraction(1, groups),
            inner_stride=inner.frames, mask_inner_stride=inner.mask,
            outer_stride=outer.frames, mask_outer_stride=outer.mask,
            guarded_span=span if job.memory.ragged and cut.vector > 1 else 0,
            field_stride=tile_count * parts, fits_float32=int(fits_float32),
            PIECES=shape.pieces, ROW_LANES=shape.row_lanes, LANES=shape.lanes, VECTOR=cut.vector,
            UNROLL=shape.unroll, GUARDED=shape.guarded and cut.vector > 1, PIXEL_STRIDE=layout.pixel_stride, CHANNELS=channels.size,
            **out_strides, **common,
        )  # fmt: skip
        self.reduce = Launch(tiles.reduce_pieces, ceil_div(slots, shape.pieces), arguments, shape.warps, shape.registers)

    def __call__(
        self, frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor | None]
    ) -> None:
        if self.merge is None:
            self.reduce(frames, mask, None, *outs)
        else:
            partials = frames.new_empty(self.scratch, dtype=torch.int64)
            self.reduce(frames, mask, partials, None, None, None, None, None)
            self.merge(frames, partials, *outs)


def _is_ragged(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool((storage.data_ptr() | storage.nbytes()) % WIDEST_LOAD)


def make_job(frames, mask, outs, tilings) -> Job:
    layout = describe(frames.shape, frames.stride(), None if mask is None else mask.stride(), outs[0].stride())
    memory = Memory(frames.data_ptr() % 16, _is_ragged(frames), None if mask is None or _is_ragged(mask) else mask.data_ptr() % 16)
    r, c = tilings[::-1] if layout.transposed else tilings
    return Job(layout, r, c, frames.dtype, memory, mask is not None, outs[1] is not None)

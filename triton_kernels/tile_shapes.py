"""Chooses by rule how a tile job is cut into pieces and which shape of program takes them.

Each shape is a compile, so sizes are rounded to a short menu. The menu is shortest for inputs too
small to crowd the GPU, where the launch costs more than idle lanes do.
"""

import math
from typing import NamedTuple

import torch

from . import moments
from .launch import Device
from .layout import UNIT, WIDEST_LOAD, Layout, Tiling, ceil_div, sums_exactly

MAX_STEPS = 256  # rows that one lane adds before its narrow sums could overflow
CROWD = 512  # lanes a processor, from which memory and not latency sets the time
SMALL_PIXELS = 2**26
SCRATCH_SHARE = 128  # a piece reads at least this many times the scratch that it writes

ALL_LANES = (1, 2, 4, 8, 16, 32)
FEW_LANES = (2, 8, 32)
FLAT_LANES = (32, 256, 2048)  # for wide tiles of few rows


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
    def tile_count(self) -> int:
        """Interleaved channels share their tiles."""
        return self.frame_count * self.row_tiling.tiles * self.col_tiling.tiles

    @property
    def small(self) -> bool:
        return self.frame_count * self.layout.rows.size * self.layout.cols.size < SMALL_PIXELS

    @property
    def fields(self) -> int:
        """The int64 values of scratch for one channel of a piece."""
        return int((moments.FIELDS if self.stats else moments.FIELDS_WITHOUT_STATS).value)


class Shape(NamedTuple):
    """The compile-time shape of a program."""

    vector: int
    lanes: int
    row_lanes: int
    unroll: int
    registers: int | None
    guarded: bool
    packed: bool
    drifts: bool

    @property
    def warps(self) -> int:
        return min(16, max(4, self.lanes * self.row_lanes // 32))

    @property
    def pieces(self) -> int:
        return max(1, 128 // (self.lanes * self.row_lanes))


class Cut(NamedTuple):
    """How a job is shared among programs of one shape."""

    shape: Shape
    row_parts: int
    col_parts: int
    part_width: int
    repeats: int


def _packs(job: Job, vector: int) -> bool:
    # Packed statistics repeat all their work for each channel.
    interleaved_stats = job.stats and job.layout.channels.size > 1
    return job.dtype in (torch.uint8, torch.bool) and vector >= 4 and not interleaved_stats


def _widest_vector(job: Job) -> int:
    """Elements in the widest load that suits the frames, the mask and the registers."""
    layout, memory, itemsize = job.layout, job.memory, job.dtype.itemsize
    if not layout.dense or (layout.rows.frames == 0 and layout.rows.size > 1):
        return 1
    vector = WIDEST_LOAD // itemsize
    if job.masked:
        if memory.mask_address is None or layout.cols.mask != 1:
            return 1
        drifts = [d.frames - d.mask for d in (*layout.batch, layout.rows) if d.size > 1]
        vector = math.gcd(vector, memory.address // itemsize - memory.mask_address, *drifts)
    if _packs(job, vector):
        return vector
    return min(vector, 8 // itemsize if job.stats else 8)


def _room(job: Job, lanes: int, vector: int) -> int:
    """Pixels that fit across a piece's lanes, however badly its left edge is aligned."""
    layout, tiling = job.layout, job.col_tiling
    even = tiling.extent % tiling.tiles == 0
    moves = [d.frames for d in (*layout.batch, layout.rows) if d.size > 1]
    if tiling.tiles > 1:
        moves.append(layout.pixel_stride * (tiling.largest if even else 1))
    period = math.gcd(vector, *moves)
    lead = vector - period + job.memory.address // job.dtype.itemsize % period
    return (lanes * vector - lead - layout.channels.size) // layout.pixel_stride + 1


def _fewest_pixels(job: Job) -> int:
    """The smallest piece that is worth its scratch."""
    return ceil_div(SCRATCH_SHARE * 8 * job.fields, job.dtype.itemsize)


def _lanes(job: Job, vector: int, menu: tuple[int, ...]) -> int:
    """The fewest lanes that span a tile, or else a part of it that is worth its scratch."""
    width, height = job.col_tiling.largest, job.row_tiling.largest
    for lanes in menu:
        if _room(job, lanes, vector) >= width:
            return lanes
    for lanes in FLAT_LANES:
        room = _room(job, lanes, vector)
        if room >= width or room * height >= 2 * _fewest_pixels(job):
            break
    return lanes


def _choose_loop(
    job: Job, lanes: int, row_lanes: int, drifts: bool, crowded: bool
) -> tuple[int, int | None]:
    """The rows to unroll, and the registers for a thread.

    Light loops keep more loads in flight. Heavy ones need the registers, and more threads.
    """
    steps = ceil_div(job.row_tiling.largest, row_lanes)
    if lanes * row_lanes > 512:
        return 1, None
    if job.stats or job.masked or drifts:
        return 4, 64 if sums_exactly(job.dtype) else 80
    if row_lanes == 1 and steps <= 4:
        return 4, None
    if lanes > ALL_LANES[-1]:
        return 4, 64
    fills_16_rows = -steps % 16 < 8
    if not crowded or (fills_16_rows and not job.small and job.layout.channels.size == 1):
        return 16, 96
    return 8, 64


def _choose_shape(job: Job) -> Shape:
    layout, height = job.layout, job.row_tiling.largest
    pitch = layout.rows.frames if height > 1 else 0  # one row takes no step
    vector = _widest_vector(job)
    crowded = job.tile_count * _lanes(job, vector, ALL_LANES) >= CROWD * job.device.processors
    row_lanes = 1 if crowded and height <= MAX_STEPS else 4

    # Narrower loads are better if they leave fewer lanes idle, or if only they suit the pitch.
    half = vector // 2
    if crowded and vector * job.dtype.itemsize == WIDEST_LOAD and pitch % half == 0:
        idle = _lanes(job, vector, ALL_LANES) >= _lanes(job, half, ALL_LANES)
        if pitch % vector or (idle and _room(job, ALL_LANES[-1], half) >= job.col_tiling.largest):
            vector = half
    drifts = pitch % vector != 0 and _packs(job, vector) and pitch >= vector
    if pitch % vector and not drifts:
        vector, row_lanes = min(vector, 4), 4  # four rows on, any pitch is aligned again

    lanes = _lanes(job, vector, ALL_LANES if crowded else FEW_LANES)
    if lanes == FLAT_LANES[-1] and pitch % vector and not drifts:
        vector = 1  # four rows of so many lanes would not fit in registers
    if lanes > ALL_LANES[-1] and (drifts or pitch % vector == 0):
        row_lanes = 1
    elif lanes <= 4 and height > MAX_STEPS:
        row_lanes = 32

    unroll, registers = _choose_loop(job, lanes, row_lanes, drifts, crowded)
    if registers and layout.channels.size > 1:
        registers += 16
    # A guard that is not needed costs little, and spares small inputs another compile.
    guarded = vector > 1 and (job.memory.ragged or drifts or (job.small and not crowded))
    return Shape(vector, lanes, row_lanes, unroll, registers, guarded, _packs(job, vector), drifts)


def choose_cut(job: Job) -> Cut:
    shape = _choose_shape(job)
    height, width = job.row_tiling.largest, job.col_tiling.largest
    room = _room(job, shape.lanes, shape.vector)
    # Whole vectors, so that every part is aligned as the first is.
    part_width = width if width <= room else room // shape.vector * shape.vector
    col_parts = ceil_div(width, part_width)

    # Splitting rows costs a second kernel: do it for tall tiles only, and enough to fill the GPU.
    crowd = CROWD * job.device.processors
    lanes = job.tile_count * col_parts * shape.lanes * shape.row_lanes
    steps = ceil_div(height, shape.row_lanes)
    if steps > (MAX_STEPS if lanes >= crowd else 64) or (col_parts > 1 and lanes < crowd):
        fewest = ceil_div(2 * _fewest_pixels(job) * col_parts, width * shape.row_lanes)
        steps = min(MAX_STEPS, max(16, fewest, min(64, steps * lanes // crowd)))
    row_parts = ceil_div(height, steps * shape.row_lanes)

    # A short piece is quicker to read than to locate, so a program takes it from several frames.
    inner = (UNIT, *job.layout.batch)[-1].size
    repeats = min(16 if steps <= 4 else 4 if steps <= 16 else 1, inner, lanes // (16 * crowd))
    if job.layout.channels.size > 1 and steps <= 64:
        repeats = max(repeats, min(4, inner, lanes // (16 * crowd)))
    return Cut(shape, row_parts, col_parts, part_width, max(1, repeats))

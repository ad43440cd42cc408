"""Chooses by rule how `tile_walks` takes a tile job with wide loads, if they suit it.

Each shape is a compile, so sizes are rounded to a short menu. The menu is shortest for inputs too
small to crowd the GPU, where the launch costs more than idle lanes do.
"""

import math

import torch

from torchframes.core.layout import WIDEST_LOAD, ceil_div, sums_exactly

from .config import Cut, Job, Shape

MAX_STEPS = 256  # rows that one lane adds before its narrow sums could overflow
NARROWEST_LOAD = 8  # bytes
NARROWEST_TILE = 5  # bytes
SHORT_TILE = 16  # rows, up to which finding and writing a tile costs more than its idle lanes do
LEAST_FILL = 0.7  # of the lanes, where a tile is wider than they are

ALL_LANES = (1, 2, 4, 8, 16, 32)
FEW_LANES = (2, 8, 32)


def _widest_vector(job: Job) -> int:
    """Elements in the widest load that suits the frames, the mask and the registers."""
    layout, memory, itemsize = job.layout, job.memory, job.dtype.itemsize
    if not layout.dense or (layout.rows.frames == 0 and layout.rows.size > 1):
        return 0
    vector = WIDEST_LOAD // itemsize
    if job.masked:
        if memory.mask_address is None or layout.cols.mask != 1:
            return 0
        drifts = [d.frames - d.mask for d in (*layout.batch, layout.rows) if d.size > 1]
        vector = math.gcd(vector, memory.address // itemsize - memory.mask_address, *drifts)
    return vector if job.has_bytes else min(vector, 8 // itemsize if job.stats else 8)


def _has_light_sums(job: Job) -> bool:
    """Statistics of each column and channel take too many registers, or too long to merge."""
    if not job.stats:
        return True
    if job.has_bytes:
        span = job.col_tiling.largest * job.layout.pixel_stride
        half_idle = span < WIDEST_LOAD and span != NARROWEST_LOAD  # loads straddle such tiles
        return job.layout.channels.size == 1 and (not half_idle or job.small or job.memory.ragged)
    return sums_exactly(job.dtype) and job.layout.pixel_stride <= 2 and not job.masked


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


def _lanes(job: Job, vector: int, menu: tuple[int, ...]) -> int:
    """The fewest lanes that span a tile, or else the most."""
    return next((n for n in menu if _room(job, n, vector) >= job.col_tiling.largest), menu[-1])


def _choose_loop(job: Job, row_lanes: int, drifts: bool, crowded: bool) -> tuple[int, int | None]:
    """The rows to unroll, and the registers for a thread.

    Light loops keep more loads in flight. Heavy ones need the registers, and more threads.
    """
    steps = ceil_div(job.row_tiling.largest, row_lanes)
    if job.stats and (job.masked or drifts):
        return 4, 96
    if job.stats or job.masked or drifts:
        return 4, 64 if sums_exactly(job.dtype) and job.dtype != torch.int8 else 80
    if row_lanes == 1 and steps <= 4:
        return (2 if steps <= 2 else 4), None
    fills_16_rows = -steps % 16 < 8
    if not crowded or (fills_16_rows and not job.small and job.layout.channels.size == 1):
        return 16, 96
    return 8, 64


def _choose_shape(job: Job, vector: int) -> Shape | None:
    layout, height = job.layout, job.row_tiling.largest
    pitch = layout.rows.frames if height > 1 else 0  # one row takes no step
    crowded = job.tile_count * _lanes(job, vector, ALL_LANES) >= job.crowd
    row_lanes = 1 if crowded and height <= MAX_STEPS else 4

    # Narrower loads are better if they leave fewer lanes idle, or if only they suit the pitch.
    half = vector // 2
    if crowded and vector * job.dtype.itemsize == WIDEST_LOAD and pitch % half == 0:
        idle = _lanes(job, vector, ALL_LANES) >= _lanes(job, half, ALL_LANES)
        if pitch % vector or (idle and _room(job, ALL_LANES[-1], half) >= job.col_tiling.largest):
            vector = half
    drifts = pitch % vector != 0 and job.has_bytes and pitch >= vector
    if pitch % vector and not drifts:
        if job.stats:
            return None
        vector, row_lanes = min(vector, 4), 4  # four rows on, any pitch is aligned again

    lanes = _lanes(job, vector, ALL_LANES if crowded else FEW_LANES)
    if lanes <= 4 and height > MAX_STEPS:
        row_lanes = 32
    unroll, registers = _choose_loop(job, row_lanes, drifts, crowded)
    if registers and layout.channels.size > 1:
        registers += 16
    # A guard that is not needed costs little, and spares small inputs another compile.
    guarded = vector > 1 and (job.memory.ragged or drifts or (job.small and not crowded))
    wide = vector, row_lanes, guarded, job.has_bytes, drifts
    return Shape(lanes, unroll, registers, layout.channels.size, None, *wide)


def _is_worth_splitting(job: Job, part_width: int, col_parts: int) -> bool:
    fill = job.col_tiling.largest / (part_width * col_parts)
    tall = part_width * job.row_tiling.largest >= 2 * job.fewest_pixels
    return tall and fill >= LEAST_FILL and (job.has_bytes or job.layout.pixel_stride == 1)


def choose_cut(job: Job) -> Cut | None:
    height, width = job.row_tiling.largest, job.col_tiling.largest
    vector, itemsize = _widest_vector(job), job.dtype.itemsize
    narrow = width * job.layout.pixel_stride * itemsize < NARROWEST_TILE
    if narrow and (job.stats or height > SHORT_TILE):
        return None
    if vector * itemsize < NARROWEST_LOAD or not _has_light_sums(job):
        return None
    shape = _choose_shape(job, vector)
    if shape is None:
        return None
    room = _room(job, shape.lanes, shape.vector)
    # Whole vectors, so that every part is aligned as the first is.
    part_width = width if width <= room else room // shape.vector * shape.vector
    col_parts = ceil_div(width, part_width)
    if col_parts > 1 and not _is_worth_splitting(job, part_width, col_parts):
        return None

    # Splitting rows costs a second kernel: do it for tall tiles only, and enough to fill the GPU.
    crowd = job.crowd
    lanes = job.tile_count * col_parts * shape.lanes * shape.row_lanes
    steps = ceil_div(height, shape.row_lanes)
    if steps > (MAX_STEPS if lanes >= crowd else 64) or (col_parts > 1 and lanes < crowd):
        fewest = ceil_div(2 * job.fewest_pixels * col_parts, width * shape.row_lanes)
        steps = min(MAX_STEPS, max(16, fewest, min(64, steps * lanes // crowd)))
    row_parts = ceil_div(height, steps * shape.row_lanes)

    # A short piece is quicker to read than to locate, so a program takes it from several frames.
    most = min(job.inner_frames, lanes // (16 * crowd))
    repeats = min(16 if steps <= 4 else 4 if steps <= 16 else 1, most)
    if job.layout.channels.size > 1 and steps <= 64:
        repeats = max(repeats, min(4, most))
    return Cut(shape, row_parts, col_parts, part_width, max(1, repeats))

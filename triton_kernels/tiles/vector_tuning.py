"""Chooses the configuration of `vector_loads`, for the problems that wide loads suit.

Each configuration compiles separately, so we use only a few sizes. We use fewest for inputs too
small to saturate the GPU, where the launch costs more than idle lanes do.
"""

import torch

from torchframes.core.dynamic import common_divisor
from torchframes.core.layout import WIDEST_LOAD, ceil_div, sums_exactly

from .config import TileKernelConfig, TileProblem, TileSplit

MAX_STEPS = 256  # rows that one lane adds before its narrow sums could overflow
NARROWEST_LOAD = 8  # bytes
NARROWEST_TILE = 5  # bytes
SHORT_TILE = 16  # rows, up to which locating and writing a tile cost more than idle lanes do
LEAST_FILL = 0.7  # the share of lanes that must have pixels for a wide tile to be split

ALL_LANES = (1, 2, 4, 8, 16, 32)
FEW_LANES = (2, 8, 32)


def _widest_vector(problem: TileProblem) -> int:
    """Elements in the widest load that suits the frames, the mask and the registers."""
    layout, itemsize = problem.layout, problem.dtype.itemsize
    if not layout.dense or (layout.rows.frames == 0 and layout.rows.size > 1):
        return 0
    vector = WIDEST_LOAD // itemsize
    if problem.masked:
        if problem.mask_address is None or layout.cols.mask != 1:
            return 0
        drifts = [d.frames - d.mask for d in (*layout.batch, layout.rows) if d.size > 1]
        vector = common_divisor(vector, problem.address // itemsize - problem.mask_address, *drifts)
    return vector if problem.has_bytes else min(vector, 8 // itemsize if problem.stats else 8)


def _has_light_sums(problem: TileProblem) -> bool:
    """Whether a state for each column and channel fits in registers, and is quick to merge."""
    if not problem.stats:
        return True
    if problem.has_bytes:
        span = problem.col_tiling.largest * problem.layout.pixel_stride
        half_idle = span < WIDEST_LOAD and span != NARROWEST_LOAD  # loads straddle such tiles
        return problem.layout.channels.size == 1 and (
            not half_idle or problem.is_small or problem.ragged
        )
    return sums_exactly(problem.dtype) and problem.layout.pixel_stride <= 2 and not problem.counts


def _room(problem: TileProblem, lanes: int, vector: int) -> int:
    """Pixels that fit across a subtile's lanes, however badly its left edge is aligned."""
    layout, tiling = problem.layout, problem.col_tiling
    even = tiling.extent % tiling.tiles == 0
    moves = [d.frames for d in (*layout.batch, layout.rows) if d.size > 1]
    if tiling.tiles > 1:
        moves.append(layout.pixel_stride * (tiling.largest if even else 1))
    period = common_divisor(vector, *moves)
    lead = vector - period + problem.address // problem.dtype.itemsize % period
    return (lanes * vector - lead - layout.channels.size) // layout.pixel_stride + 1


def _lanes(problem: TileProblem, vector: int, menu: tuple[int, ...]) -> int:
    """The fewest lanes that span a tile, or else the most."""
    return next(
        (n for n in menu if _room(problem, n, vector) >= problem.col_tiling.largest), menu[-1]
    )


def _choose_loop(
    problem: TileProblem, row_lanes: int, drifts: bool, saturates: bool
) -> tuple[int, int | None]:
    """The rows to unroll, and the registers for a thread.

    A loop with little arithmetic keeps more loads in flight. One with much needs the registers.
    """
    steps = ceil_div(problem.row_tiling.largest, row_lanes)
    if problem.stats and (problem.counts or drifts):
        return 4, 96
    if problem.stats or problem.counts or drifts:
        return 4, 64 if sums_exactly(problem.dtype) and problem.dtype != torch.int8 else 80
    if row_lanes == 1 and steps <= 4:
        return (2 if steps <= 2 else 4), None
    fills_16_rows = -steps % 16 < 8
    if not saturates or (
        fills_16_rows and not problem.is_small and problem.layout.channels.size == 1
    ):
        return 16, 96
    return 8, 64


def _choose_config(problem: TileProblem, vector: int) -> TileKernelConfig | None:
    layout, height = problem.layout, problem.row_tiling.largest
    pitch = layout.rows.frames if height > 1 else 0  # one row takes no step
    saturates = (
        problem.tile_count * _lanes(problem, vector, ALL_LANES) >= problem.saturating_threads
    )
    row_lanes = 1 if saturates and height <= MAX_STEPS else 4

    # Narrower loads are better if they leave fewer lanes idle, or if only they suit the pitch.
    half = vector // 2
    if saturates and vector * problem.dtype.itemsize == WIDEST_LOAD and pitch % half == 0:
        idle = _lanes(problem, vector, ALL_LANES) >= _lanes(problem, half, ALL_LANES)
        if pitch % vector or (
            idle and _room(problem, ALL_LANES[-1], half) >= problem.col_tiling.largest
        ):
            vector = half
    drifts = pitch % vector != 0 and problem.has_bytes and pitch >= vector
    if pitch % vector and not drifts:
        if problem.stats:
            return None
        vector, row_lanes = min(vector, 4), 4  # four rows on, any pitch is aligned again

    lanes = _lanes(problem, vector, ALL_LANES if saturates else FEW_LANES)
    if lanes <= 4 and height > MAX_STEPS:
        row_lanes = 32
    unroll, registers = _choose_loop(problem, row_lanes, drifts, saturates)
    if registers and layout.channels.size > 1:
        registers += 16
    # A guard that is not needed costs little, and saves compiling a second kernel.
    guarded = vector > 1 and (problem.ragged or drifts or (problem.is_small and not saturates))
    return TileKernelConfig(
        lanes,
        unroll,
        registers,
        layout.channels.size,
        packed=problem.has_bytes,
        vector=vector,
        row_lanes=row_lanes,
        guarded=guarded,
        drifts=drifts,
    )


def _is_worth_splitting(problem: TileProblem, part_width: int, col_parts: int) -> bool:
    fill = problem.col_tiling.largest / (part_width * col_parts)
    tall = part_width * problem.row_tiling.largest >= 2 * problem.fewest_pixels
    return tall and fill >= LEAST_FILL and (problem.has_bytes or problem.layout.pixel_stride == 1)


def choose_split(problem: TileProblem) -> TileSplit | None:
    height, width = problem.row_tiling.largest, problem.col_tiling.largest
    vector, itemsize = _widest_vector(problem), problem.dtype.itemsize
    narrow = width * problem.layout.pixel_stride * itemsize < NARROWEST_TILE
    if narrow and (problem.stats or height > SHORT_TILE):
        return None
    if vector * itemsize < NARROWEST_LOAD or not _has_light_sums(problem):
        return None
    config = _choose_config(problem, vector)
    if config is None:
        return None
    room = _room(problem, config.lanes, config.vector)
    # Whole vectors, so that every part is aligned as the first is.
    part_width = width if width <= room else room // config.vector * config.vector
    col_parts = ceil_div(width, part_width)
    if col_parts > 1 and not _is_worth_splitting(problem, part_width, col_parts):
        return None

    # Splitting rows costs a second kernel: do it for tall tiles only, and enough to fill the GPU.
    saturating = problem.saturating_threads
    lanes = problem.tile_count * col_parts * config.lanes * config.row_lanes
    steps = ceil_div(height, config.row_lanes)
    if steps > (MAX_STEPS if lanes >= saturating else 64) or (col_parts > 1 and lanes < saturating):
        fewest = ceil_div(2 * problem.fewest_pixels * col_parts, width * config.row_lanes)
        steps = min(MAX_STEPS, max(16, fewest, min(64, steps * lanes // saturating)))
    row_parts = ceil_div(height, steps * config.row_lanes)

    # A short subtile is quicker to read than to locate, so a program reads it in several frames.
    most = min(problem.inner_frames, lanes // (16 * saturating))
    repeats = min(16 if steps <= 4 else 4 if steps <= 16 else 1, most)
    if problem.layout.channels.size > 1 and steps <= 64:
        repeats = max(repeats, min(4, most))
    return TileSplit(config, row_parts, col_parts, part_width, max(1, repeats))

"""Chooses the configuration of `gather_loads`, which can take any problem."""

import math

import torch

from torchframes.core.layout import (
    MAX_PIXEL_STRIDE,
    UNIT,
    WARP,
    Dim,
    Tiling,
    ceil_div,
    power_of_two,
    sums_exactly,
)

from .config import TileKernelConfig, TileProblem, TileSplit

WORD = 4
MOST_ADDS = 2048  # by one lane. Rounding may double it, and 32-bit sums have room for that
MOST_UNITS = 8  # in one iteration of the loop. More would take long to compile
WORD_ROWS = 16  # of channel words, in flight
MOST_LANES = 256  # in a program
WAVES = 4  # times the threads that saturate the GPU, so that its half-idle last wave matters little
FEW_LANES = (2, 8, 32, 128)  # for small inputs, where more choices would only mean more compiling


def _has_channel_words(problem: TileProblem) -> bool:
    """Whether every four channels of a pixel are an aligned word."""
    layout = problem.layout
    moves = [dim.frames for dim in (*layout.batch, layout.rows, layout.cols) if dim.size > 1]
    whole = math.gcd(problem.address, layout.channels.size, *moves) % WORD == 0
    return problem.has_bytes and layout.channels.frames == 1 and whole


def with_channels(problem: TileProblem) -> TileProblem:
    """Treat a batch dimension that is denser than the columns as the channels, however long it is.

    Where every column is a tile, treat the columns so, if four of them then make a word.
    """
    layout = problem.layout._replace(dense=False)
    if layout.channels is not UNIT:
        return problem._replace(layout=layout)
    if within := [dim for dim in layout.batch if 0 < dim.frames < layout.cols.frames]:
        channels = min(within, key=lambda dim: dim.frames)
        batch = list(layout.batch)
        batch.remove(channels)
        return problem._replace(layout=layout._replace(batch=tuple(batch), channels=channels))
    one_column = layout._replace(channels=layout.cols, cols=UNIT)
    folded = problem._replace(layout=one_column, col_tiling=Tiling(1, 1))
    is_profile = problem.col_tiling.largest == 1 and problem.row_tiling.largest >= WORD
    return folded if is_profile and _has_channel_words(folded) else problem._replace(layout=layout)


def _bundle(channels: Dim) -> int:
    """The channels that one lane takes."""
    if channels.frames != 1:
        return 1
    return next(count for count in range(MAX_PIXEL_STRIDE, 0, -1) if channels.size % count == 0)


def _word_strides(problem: TileProblem, bundle: int) -> tuple[int, int]:
    """The pixel strides of the frames and the mask, or 0 where whole words cannot be loaded."""
    cols, channels = problem.layout.cols, problem.layout.channels
    flags = bundle if channels.mask else 1
    if not problem.has_bytes or problem.ragged or problem.col_tiling.largest < WORD - 1:
        return 0, 0
    if not bundle <= cols.frames <= MAX_PIXEL_STRIDE:
        return 0, 0
    follows = problem.mask_address is not None and (flags == 1 or channels.mask == 1)
    return cols.frames, cols.mask if follows and flags <= cols.mask <= MAX_PIXEL_STRIDE else 0


def _budget(problem: TileProblem, bundle: int, stride: int, mask_stride: int) -> tuple[int, int]:
    """The loads from the frames that a lane keeps in flight, and its registers."""
    if stride:
        return 8 if problem.masked and not mask_stride else 32, 128
    if problem.pairs and problem.stats:  # long runs share their float64 instructions
        return (32, 128) if bundle == 1 else (16 * bundle, 168)
    if problem.dtype.itemsize == WORD or problem.pairs:
        return 16 if problem.masked else 32, 128
    if problem.dtype.itemsize > WORD:
        return 8, 64 if bundle == 1 else 128
    if not problem.stats:
        return 16, 64
    if bundle == 1:
        return 8, 64 if problem.masked else 48
    if not sums_exactly(problem.dtype):
        return 16, 96
    return (8, 64) if problem.masked else (16, 48 if bundle < MAX_PIXEL_STRIDE else 80)


def _unit_height(problem: TileProblem, most: int) -> int:
    """The height of the tallest unit that leaves few rows idle."""
    height = problem.row_tiling.largest
    if problem.is_small and not problem.pairs:
        return min(most, 4) if height > 2 else 1
    return next(d for d in (16, 8, 4, 2, 1) if d <= most and -height % d <= height / 6)


def _lanes(problem: TileProblem, unit_width: int, interleave: int, bundle: int, steps: int) -> int:
    """The fewest lanes that read whole cache lines and fill the GPU, since merging them takes time.

    A single lane would need `steps` iterations of its loop.
    """
    subtiles = problem.tile_count * problem.layout.channels.size // bundle
    row_bytes = problem.col_tiling.largest * problem.layout.cols.frames * problem.dtype.itemsize
    merges_quickly = not problem.stats and unit_width == 1
    lane_bytes = (8 if merges_quickly else 16) * bundle if interleave == 1 < bundle else 16
    together = max(ceil_div(row_bytes, lane_bytes), 2 if row_bytes > 16 * unit_width else 1)
    enough = max(
        min(WARP, ceil_div(WAVES * problem.saturating_threads, subtiles)),
        problem.saturating_threads // subtiles,
    )
    pixels = problem.row_tiling.largest * problem.col_tiling.largest
    # With fewer, parts would take much scratch, and a float64 mean would show a sum's rounding.
    fewest = min(
        8, ceil_div(pixels, 32 if problem.dtype == torch.float64 else MOST_ADDS * unit_width)
    )
    most = 16 if merges_quickly and problem.row_tiling.largest == 1 else 8
    wanted = max(fewest, min(most, together) // interleave, min(enough, steps))
    lanes = next((n for n in FEW_LANES if n >= wanted), wanted) if problem.is_small else wanted
    return min(power_of_two(lanes), FEW_LANES[-1], MOST_LANES // interleave)


def _choose_config(problem: TileProblem) -> TileKernelConfig:
    channels, height, width = (
        problem.layout.channels,
        problem.row_tiling.largest,
        problem.col_tiling.largest,
    )
    bundle = _bundle(channels)
    bundles, (stride, mask_stride) = channels.size // bundle, _word_strides(problem, bundle)
    loads, registers = _budget(problem, bundle, stride, mask_stride)
    rows = loads // (stride + 1 if stride else bundle)  # of units, in flight
    interleave = min(WARP, power_of_two(bundles * (problem.col_tiling.tiles if width == 1 else 1)))
    unit_height = _unit_height(problem, rows)
    words = not stride and _has_channel_words(problem) and _unit_height(problem, WORD) == WORD
    if words:  # four rows are transposed into a word for each channel
        rows, registers = WORD if problem.masked else WORD_ROWS, 96 if problem.stats else 64
        unit_height = _unit_height(problem, rows)
    unit_width = WORD if stride else 1
    units, unroll = ceil_div(height, unit_height) * ceil_div(width, unit_width), rows // unit_height
    lanes = _lanes(problem, unit_width, interleave, bundle, units // unroll)
    unroll = min(unroll, 4 if problem.is_small else min(MOST_UNITS, ceil_div(units, lanes)))
    return TileKernelConfig(
        lanes,
        unroll,
        registers,
        bundle,
        packed=bool(stride) or words,
        gathers=True,
        unit_width=unit_width,
        unit_height=unit_height,
        interleave=interleave,
        word_stride=stride,
        mask_word_stride=mask_stride,
        mask_is_shared=channels.mask == 0,
        channel_words=words,
    )


def choose_split(problem: TileProblem) -> TileSplit:
    """`problem` is from `with_channels`."""
    config, height, width = (
        _choose_config(problem),
        problem.row_tiling.largest,
        problem.col_tiling.largest,
    )
    unit_width, unit_height = config.unit_width, config.unit_height
    lanes = problem.tile_count * problem.layout.channels.size // config.channels * config.lanes
    bands = ceil_div(height, unit_height)
    adds = ceil_div(bands * ceil_div(width, unit_width), config.lanes) * unit_height

    # Splitting costs a second kernel: do it only to keep sums from overflowing, or to fill the GPU.
    worthwhile = min(adds // 32, height * width // (2 * problem.fewest_pixels))
    parts = max(
        ceil_div(adds, MOST_ADDS), min(WAVES * problem.saturating_threads // lanes, worthwhile)
    )
    row_parts = ceil_div(height, unit_height * ceil_div(bands, parts))
    part_width = ceil_div(width, ceil_div(parts, bands))

    # A short subtile is quicker to read than to locate, so a program reads it in several frames.
    short = adds <= 2 * unit_height * config.unroll
    repeats = min(
        4 if short else 1, problem.inner_frames, lanes // (16 * problem.saturating_threads)
    )
    return TileSplit(config, row_parts, ceil_div(width, part_width), part_width, max(1, repeats))

"""Chooses by rule how `tile_gathers` takes a tile job. It can take any."""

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

from .config import Cut, Gather, Job, Shape

WORD = 4
MOST_ADDS = 2048  # by one lane. Rounding may double it, and 32-bit sums have room for that
MOST_UNITS = 8  # in one turn of the loop. More would take long to compile
WORD_ROWS = 16  # of channel words, in flight
MOST_LANES = 256  # in a program
CROWDS = 4  # so that the last programs, which leave the GPU half idle, are few among many
LANES_MENU = (2, 8, 32, 128)  # for small inputs, where each choice is a compile that gains nothing


def _has_channel_words(job: Job) -> bool:
    """Whether every four channels of a pixel are an aligned word."""
    layout = job.layout
    moves = [dim.frames for dim in (*layout.batch, layout.rows, layout.cols) if dim.size > 1]
    whole = math.gcd(job.memory.address, layout.channels.size, *moves) % WORD == 0
    return job.has_bytes and layout.channels.frames == 1 and whole


def with_channels(job: Job) -> Job:
    """Any batch dimension that lies within a pixel serves as its channels, however long.

    So do columns that each are a tile, if that makes words of them.
    """
    layout = job.layout._replace(dense=False)
    if layout.channels is not UNIT:
        return job._replace(layout=layout)
    if within := [dim for dim in layout.batch if 0 < dim.frames < layout.cols.frames]:
        channels = min(within, key=lambda dim: dim.frames)
        batch = list(layout.batch)
        batch.remove(channels)
        return job._replace(layout=layout._replace(batch=tuple(batch), channels=channels))
    one_column = layout._replace(channels=layout.cols, cols=UNIT)
    folded = job._replace(layout=one_column, col_tiling=Tiling(1, 1))
    is_profile = job.col_tiling.largest == 1 and job.row_tiling.largest >= WORD
    return folded if is_profile and _has_channel_words(folded) else job._replace(layout=layout)


def _bundle(channels: Dim) -> int:
    """The channels that one lane takes."""
    if channels.frames != 1:
        return 1
    return next(count for count in range(MAX_PIXEL_STRIDE, 0, -1) if channels.size % count == 0)


def _word_strides(job: Job, bundle: int) -> tuple[int, int]:
    """The pixel strides of the frames and the mask, or 0 where whole words cannot be loaded."""
    cols, channels, memory = job.layout.cols, job.layout.channels, job.memory
    flags = bundle if channels.mask else 1
    if not job.has_bytes or memory.ragged or job.col_tiling.largest < WORD - 1:
        return 0, 0
    if not bundle <= cols.frames <= MAX_PIXEL_STRIDE:
        return 0, 0
    follows = memory.mask_address is not None and (flags == 1 or channels.mask == 1)
    return cols.frames, cols.mask if follows and flags <= cols.mask <= MAX_PIXEL_STRIDE else 0


def _budget(job: Job, bundle: int, stride: int, mask_stride: int) -> tuple[int, int]:
    """The loads from the frames that a lane keeps in flight, and its registers."""
    if stride:
        return 8 if job.masked and not mask_stride else 32, 128
    if job.dtype.itemsize == WORD:
        return 16 if job.masked else 32, 128
    if job.dtype.itemsize > WORD:
        return 8, 64 if bundle == 1 else 128
    if not job.stats:
        return 16, 64
    if bundle == 1:
        return 8, 64 if job.masked else 48
    if not sums_exactly(job.dtype):
        return 16, 96
    return (8, 64) if job.masked else (16, 48 if bundle < MAX_PIXEL_STRIDE else 80)


def _depth(job: Job, most: int) -> int:
    """The deepest unit that leaves few rows idle."""
    height = job.row_tiling.largest
    if job.small:
        return min(most, 4) if height > 2 else 1
    return next(d for d in (16, 8, 4, 2, 1) if d <= most and -height % d <= height / 6)


def _lanes(job: Job, form: Gather, bundle: int, pieces: int, turns: int) -> int:
    """The fewest that share cache lines and fill the GPU, since merging them takes time.

    One lane would take `turns` times round its loop.
    """
    row_bytes = job.col_tiling.largest * job.layout.cols.frames * job.dtype.itemsize
    merges_quickly = not job.stats and form.run == 1
    lane_bytes = (8 if merges_quickly else 16) * bundle if form.apart == 1 < bundle else 16
    together = max(ceil_div(row_bytes, lane_bytes), 2 if row_bytes > 16 * form.run else 1)
    enough = max(min(WARP, ceil_div(CROWDS * job.crowd, pieces)), job.crowd // pieces)
    pixels = job.row_tiling.largest * job.col_tiling.largest
    # With fewer, parts would take much scratch, and a float64 mean would show a sum's rounding.
    fewest = min(8, ceil_div(pixels, 32 if job.dtype == torch.float64 else MOST_ADDS * form.run))
    most = 16 if merges_quickly and job.row_tiling.largest == 1 else 8
    wanted = max(fewest, min(most, together) // form.apart, min(enough, turns))
    lanes = next((n for n in LANES_MENU if n >= wanted), wanted) if job.small else wanted
    return min(power_of_two(lanes), LANES_MENU[-1], MOST_LANES // form.apart)


def _choose_shape(job: Job) -> Shape:
    channels, height, width = job.layout.channels, job.row_tiling.largest, job.col_tiling.largest
    bundle = _bundle(channels)
    bundles, (stride, mask_stride) = channels.size // bundle, _word_strides(job, bundle)
    loads, registers = _budget(job, bundle, stride, mask_stride)
    rows = loads // (stride + 1 if stride else bundle)  # of units, in flight
    apart = min(WARP, power_of_two(bundles * (job.col_tiling.tiles if width == 1 else 1)))
    depth = _depth(job, rows)
    words = not stride and _has_channel_words(job) and _depth(job, WORD) == WORD
    if words:  # four rows are turned into a word for each channel
        rows, registers = WORD if job.masked else WORD_ROWS, 96 if job.stats else 64
        depth = _depth(job, rows)
    shared = channels.mask == 0
    form = Gather(WORD if stride else 1, depth, apart, stride, mask_stride, shared, words)
    units, unroll = ceil_div(height, form.depth) * ceil_div(width, form.run), rows // form.depth
    lanes = _lanes(job, form, bundle, job.tile_count * bundles, units // unroll)
    unroll = min(unroll, 4 if job.small else min(MOST_UNITS, ceil_div(units, lanes)))
    return Shape(lanes, unroll, registers, bundle, form)


def choose_cut(job: Job) -> Cut:
    """`job` is from `with_channels`."""
    shape, height, width = _choose_shape(job), job.row_tiling.largest, job.col_tiling.largest
    assert shape.gather is not None
    run, depth = shape.gather.run, shape.gather.depth
    lanes = job.tile_count * job.layout.channels.size // shape.channels * shape.lanes
    bands = ceil_div(height, depth)
    adds = ceil_div(bands * ceil_div(width, run), shape.lanes) * depth

    # Splitting costs a second kernel: do it for room in the sums, or to fill the GPU.
    worthwhile = min(adds // 32, height * width // (2 * job.fewest_pixels))
    parts = max(ceil_div(adds, MOST_ADDS), min(CROWDS * job.crowd // lanes, worthwhile))
    row_parts = ceil_div(height, depth * ceil_div(bands, parts))
    part_width = ceil_div(width, ceil_div(parts, bands))

    # A short piece is quicker to read than to locate, so a program takes it from several frames.
    short = adds <= 2 * depth * shape.unroll
    repeats = min(4 if short else 1, job.inner_frames, lanes // (16 * job.crowd))
    return Cut(shape, row_parts, ceil_div(width, part_width), part_width, max(1, repeats))

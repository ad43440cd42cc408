"""The kernel of `region_means` and `region_stats`. A task is one frame.

A frame is read as one long row, a block at a time. The block's labels are cut into runs once for
all the frames that share them, and each run is then added to its region as one vector.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import UNIT, Dim, TensorSpec, dims_of, merge_dims
from ..common.batches import batch_table, frame_offsets
from ..common.compiler import Kernel, inline
from ..common.dtypes import pixel_of
from ..common.pointers import call, load, prefetch, read_int
from ..common.scratch import ScratchAllocator, aligned_address
from ..common.threads import run_shared
from .partials import (
    RegionMoments,
    RegionOutputs,
    clear,
    finish,
    first_lanes,
    fold,
    lane_moments,
    pivot_of,
    region_moments,
)
from .runs import (
    BLOCK,
    COMPARED,
    LABEL,
    LENGTH,
    NO_REGION,
    RUN_FIELDS,
    START,
    LabelBlock,
    find_runs,
)
from .staging import end_of, stager

MAX_TOGETHER = 64  # frames that use one list of runs
MAX_PARTIAL_BYTES = 2**21  # for those frames, unless a single one needs more


class RegionSchedule(NamedTuple):
    """The sizes and strides that the kernel gets at run time. `Dim.mask` is for the labels."""

    batch: NDArray[np.int64]  # see `batch_table`
    rows: Dim
    cols: Dim
    sharing: int  # this many frames in a row have the same labels
    together: int  # and this many of them are read in turns
    regions: int
    label_bytes: int
    longest_run: int
    end: int  # see `end_of`
    stage: int  # see `stager`
    find_runs: int
    # Offsets in a thread's scratch.
    partials: int
    pixels: int
    labels: int
    runs: int
    found: int


@inline
def _block_pixels(
    config: RegionMoments,
    schedule: RegionSchedule,
    frames: int,
    corner: int,
    block: LabelBlock,
    staged: int,
) -> int:
    """The address of a block's pixels, which are staged unless they follow each other."""
    rows, cols, itemsize = schedule.rows, schedule.cols, config.pixel.itemsize
    row, column = divmod(block.start, cols.size)
    first = corner + row * rows.frames + column * cols.frames
    is_whole = cols.frames == 1 and column + block.pixels <= cols.size
    is_whole |= cols.frames == 1 and rows.frames == cols.size
    if is_whole and first + block.pixels + config.lanes <= schedule.end:
        return frames + first * itemsize
    done = 0
    while done < block.pixels:
        length = min(block.pixels - done, cols.size - column)
        source = frames + (corner + row * rows.frames + column * cols.frames) * itemsize
        call(schedule.stage, staged + done * itemsize, source, cols.frames, length)
        done, row, column = done + length, row + 1, 0
    return staged


@inline
def _add_block(
    config: RegionMoments, partials: int, pixels: int, block: LabelBlock, upcoming: int
) -> None:
    """Add a block's pixels to their regions, and prefetch those at the address `upcoming`."""
    pixel, found = config.pixel, read_int(block.found, 0, types.int64)
    for run in range(found):
        region = read_int(block.runs, run * RUN_FIELDS + LABEL, types.int32)
        start = read_int(block.runs, run * RUN_FIELDS + START, types.int32)
        length = read_int(block.runs, run * RUN_FIELDS + LENGTH, types.int32)
        prefetch(upcoming, start, pixel.bits)
        partial = partials + region * config.partial_bytes
        pivot = pivot_of(config, partial, pixels + start * pixel.itemsize)
        bits = load(pixels, start, pixel.bits, config.lanes)
        fold(
            config, partial, length, lane_moments(config, bits, first_lanes(config, length), pivot)
        )
    for at in range(block.pixels if found < 0 else 0):
        region = read_int(block.labels, at, types.int32)
        if region != NO_REGION:
            partial = partials + region * config.partial_bytes
            pivot = pivot_of(config, partial, pixels + at * pixel.itemsize)
            one = load(pixels, at, pixel.bits, 1)
            fold(config, partial, 1, lane_moments(config, one, one == one, pivot))


@Kernel
def _measure_regions(
    config: RegionMoments,
    schedule: RegionSchedule,
    outs: RegionOutputs,
    frames: int,
    labels: int,
    scratch: NDArray[np.uint8],
    frame: int,
    stop: int,
) -> None:
    rows, cols, count = schedule.rows, schedule.cols, schedule.regions
    base = aligned_address(scratch)
    partials, area = base + schedule.partials, rows.size * cols.size
    gap = schedule.batch[0, 1]  # between two frames
    while frame < stop:
        together = min(schedule.sharing - frame % schedule.sharing, stop - frame)
        together = min(together, schedule.together)
        for i in range(together * count):
            clear(config, partials + i * config.partial_bytes)
        source = labels + frame_offsets(schedule.batch, frame)[1] * schedule.label_bytes
        start = 0
        while start < area:
            block = LabelBlock(
                source, rows.mask, cols.mask, cols.size, start, min(area - start, BLOCK), count,
                schedule.longest_run, base + schedule.labels, base + schedule.runs,
                base + schedule.found,
            )  # fmt: skip
            call(schedule.find_runs, block)
            for i in range(together):
                corner = frame_offsets(schedule.batch, frame + i)[0]
                pixels = _block_pixels(
                    config, schedule, frames, corner, block, base + schedule.pixels
                )
                step = (
                    gap if i + 1 < together else BLOCK - i * gap
                )  # to the block that is read next
                own = partials + i * count * config.partial_bytes
                _add_block(config, own, pixels, block, pixels + step * config.pixel.itemsize)
            start += BLOCK
        for i in range(together):
            out = frame_offsets(schedule.batch, frame + i)[2]
            for region in range(count):
                finish(
                    config,
                    outs,
                    out + region,
                    partials + (i * count + region) * config.partial_bytes,
                )
        frame += together


def plan_region_stats(
    frames: TensorSpec, labels: TensorSpec, count: int, correction: int | None
) -> Callable[[Sequence[Tensor], Tensor, Tensor], None]:
    """`run(outs, frames, labels)` fills `(mean,)` without a correction, or else all of `Stats`."""
    config = region_moments(frames.dtype, correction is not None)
    out_strides = (*frames.new_empty((*frames.shape[:-2], count), frames.dtype).strides[:-1], 0, 0)
    dims = dims_of(frames.shape, frames.strides, labels.strides, out_strides)
    rows, cols = (UNIT, UNIT, *merge_dims(dims[-2:]))[-2:]
    # Frames with the same labels come one after the other.
    batch = sorted(merge_dims(dims[:-2]), key=lambda dim: dim.mask == 0)
    sharing = math.prod(dim.size for dim in batch if dim.mask == 0)
    frame_bytes = count * config.partial_bytes
    together = max(1, min(sharing, MAX_TOGETHER, MAX_PARTIAL_BYTES // frame_bytes))

    scratch = ScratchAllocator()
    schedule = RegionSchedule(
        batch=batch_table(batch),
        rows=rows,
        cols=cols,
        sharing=sharing,
        together=together,
        regions=count,
        label_bytes=labels.itemsize,
        longest_run=config.lanes,
        end=end_of(frames),
        stage=stager(frames),
        find_runs=find_runs.address(pixel_of(labels.dtype), LabelBlock(*[0] * 11)),
        partials=scratch.reserve(together * frame_bytes),
        pixels=scratch.reserve((BLOCK + config.lanes) * frames.itemsize),
        labels=scratch.reserve(4 * (BLOCK + COMPARED)),
        runs=scratch.reserve(4 * RUN_FIELDS * BLOCK),
        found=scratch.reserve(8),
    )
    kernel, tasks = _measure_regions.bind(config), math.prod(frames.shape[:-2])
    elements = 4 * frames.numel() + 32 * tasks * count

    def run(outs: Sequence[Tensor], frames: Tensor, labels: Tensor) -> None:
        def work(start: int, stop: int) -> None:
            addresses = RegionOutputs(correction or 0, *[out.data_ptr() for out in outs])
            memory = np.empty(scratch.nbytes, np.uint8)
            kernel(schedule, addresses, frames.data_ptr(), labels.data_ptr(), memory, start, stop)

        run_shared(work, tasks, elements)

    return run

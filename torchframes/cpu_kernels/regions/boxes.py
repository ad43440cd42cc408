"""The kernel of `box_stats`. A task is one box in one frame."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import MAX_PIXEL_STRIDE, Dim, TensorSpec, dims_of, is_transposed, merge_dims
from ..common.batches import batch_table, frame_offsets
from ..common.compiler import Kernel, inline
from ..common.pointers import call, load, prefetch, read_int
from ..common.scratch import CACHE_LINE, aligned_address
from ..common.threads import run_shared
from ..common.vectors import convert, full
from .partials import (
    MAX_TERMS,
    RegionMoments,
    RegionOutputs,
    clear,
    finish,
    first_lanes,
    fold,
    joined,
    lane_moments,
    pivot_of,
    region_moments,
)
from .staging import end_of, stager

ROWS_AHEAD = 4  # of the row that is read, for prefetching
TYPICAL_BOX = 1 / 32  # of a frame, to judge whether more threads would pay


class BoxSchedule(NamedTuple):
    """The sizes and strides that the kernel gets at run time."""

    batch: NDArray[np.int64]  # see `batch_table`
    rows: Dim  # each `mask` is the offset, within a box, of the first of its two sides
    cols: Dim
    end: int  # see `end_of`
    stage: int  # see `stager`
    boxes: int
    box_stride: int
    side_stride: int
    is_int64: int


@inline
def _span(schedule: BoxSchedule, boxes: int, box: int, dim: Dim) -> tuple[int, int]:
    """Where a box starts in one dimension once it is clipped, and its length there."""
    first = box * schedule.box_stride + dim.mask
    second = first + 2 * schedule.side_stride
    if schedule.is_int64:
        start, stop = read_int(boxes, first, types.int64), read_int(boxes, second, types.int64)
    else:
        start, stop = read_int(boxes, first, types.int32), read_int(boxes, second, types.int32)
    start = min(max(start, 0), dim.size)
    return start, min(max(stop, start), dim.size) - start


@Kernel
def _measure_boxes(
    config: RegionMoments,
    schedule: BoxSchedule,
    outs: RegionOutputs,
    frames: int,
    boxes: int,
    scratch: NDArray[np.uint8],
    start: int,
    stop: int,
) -> None:
    pixel, rows, cols = config.pixel, schedule.rows, schedule.cols
    partial = aligned_address(scratch)
    staged = partial + CACHE_LINE
    zeros = full(0, pixel.bits, config.lanes)
    for task in range(start, stop):
        frame, box = divmod(task, schedule.boxes)
        corner, _, out = frame_offsets(schedule.batch, frame)
        top, height = _span(schedule, boxes, box, rows)
        left, unread = _span(schedule, boxes, box, cols)
        corner += top * rows.frames + left * cols.frames
        clear(config, partial)
        while unread > 0:
            # Each lane takes at most MAX_TERMS pixels between two folds.
            width = min(unread, MAX_TERMS * config.lanes)
            last = (width - 1) // config.lanes * config.lanes
            rows_in_fold = MAX_TERMS // (last // config.lanes + 1)
            tail = first_lanes(config, width - last)
            span = width * min(cols.frames, MAX_PIXEL_STRIDE) * pixel.itemsize + CACHE_LINE
            row = 0
            while row < height:
                count = min(rows_in_fold, height - row)
                first = corner + row * rows.frames
                pivot = pivot_of(config, partial, frames + first * pixel.itemsize)
                lanes = lane_moments(config, zeros, zeros != 0, pivot)
                for _ in range(count):
                    line = frames + first * pixel.itemsize
                    for ahead in range(0, span, CACHE_LINE):
                        prefetch(
                            line + ROWS_AHEAD * rows.frames * pixel.itemsize, ahead, types.uint8
                        )
                    if cols.frames != 1 or first + last + config.lanes > schedule.end:
                        call(schedule.stage, staged, line, cols.frames, width)
                        line = staged
                    column = 0
                    while column < last:
                        bits = load(line, column, pixel.bits, config.lanes)
                        lanes = joined(lanes, lane_moments(config, bits, zeros == 0, pivot))
                        column += config.lanes
                    bits = load(line, last, pixel.bits, config.lanes)
                    lanes = joined(lanes, lane_moments(config, bits, tail, pivot))
                    first += rows.frames
                totals = convert(lanes[0], config.span_total)
                fold(config, partial, count * width, (totals, lanes[1], lanes[2], lanes[3]))
                row += count
            corner += width * cols.frames
            unread -= width
        finish(config, outs, out + box, partial)


def plan_box_stats(
    frames: TensorSpec, boxes: TensorSpec, correction: int
) -> Callable[[Sequence[Tensor], Tensor, Tensor], None]:
    """`run(outs, frames, boxes)` fills `(mean, std, min, max, count)`."""
    config, count = region_moments(frames.dtype, True), boxes.shape[0]
    out_strides = frames.new_empty((*frames.shape[:-2], count, 1), frames.dtype).strides
    *batch, rows, cols = dims_of(frames.shape, frames.strides, None, out_strides)
    rows = rows._replace(mask=boxes.strides[1])
    if is_transposed(rows, cols):
        rows, cols = cols, rows
    table, is_int64 = batch_table(merge_dims(batch)), int(boxes.itemsize == 8)
    schedule = BoxSchedule(
        table,
        rows,
        cols,
        end_of(frames),
        stager(frames),
        count,
        boxes.strides[0],
        boxes.strides[1],
        is_int64,
    )
    kernel, tasks = _measure_boxes.bind(config), math.prod(frames.shape[:-2]) * count
    scratch_bytes = 2 * CACHE_LINE + MAX_TERMS * config.lanes * frames.itemsize
    elements = int(frames.numel() * count * TYPICAL_BOX)

    def run(outs: Sequence[Tensor], frames: Tensor, boxes: Tensor) -> None:
        def work(start: int, stop: int) -> None:
            addresses = RegionOutputs(correction, *[out.data_ptr() for out in outs])
            scratch = np.empty(scratch_bytes, np.uint8)
            kernel(schedule, addresses, frames.data_ptr(), boxes.data_ptr(), scratch, start, stop)

        run_shared(work, tasks, elements)

    return run

"""`tile_histograms`. It reads strips as a `TileReduction` does, but keeps counters, not columns.

Vectors turn each row into the numbers of the counters to add one to. A channel of a subtile has
several copies of its histogram, which neighbouring pixels take in turn, so that equal pixels do
not wait for each other. After its bins, each copy has a counter for pixels that are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.bins import Bins, compares_in_float32
from ...core.layout import UNIT, TensorSpec, Tiling, merge_dims, power_of_two
from ..common.batches import frame_offsets
from ..common.compiler import Kernel, inline
from ..common.dtypes import decode, pixel_of
from ..common.pointers import add_atomically, fill_bytes, load, prefetch, read, store, write
from ..common.scratch import aligned_address, odd_pitch
from ..common.threads import run_shared
from ..common.vectors import Number, convert, minimum, where
from .kernel import subtile_edge
from .plan import StripSchedule, plan_strips, strip_layout
from .reduction import MAX_ROWS, RowGroup, StripColumns, TileReduction
from .strips import StripSource, read_strip, stride_of

_LANES = 16
_UNROLLED = 8  # counters that one turn of the loop adds to
_MAX_COPIES = 4
_CACHED_COUNTERS = 2**13  # a task has no more than these if it can, so that they stay in cache
_MAX_COUNTERS = 2**22  # channels that need more are read one at a time
_SUBTILE_PIXELS = 2**19
_PIXEL_COST = 8  # counting a pixel takes as long as summing this many


class BinArgs(NamedTuple):
    """The bins, and how their counters lie."""

    number: int
    low: float
    high: float
    width: float
    shift: int  # `Bins.shift`, or -1
    copies: int  # a power of two
    pitch: int  # counters from one copy to the next
    counters: int  # their offset in the scratch


@inline
def _shifted_bins(config: "TileHistogram", bins: BinArgs, bits: Any) -> Any:
    """The bin of each integer, or `bins.number`, when the bins' width is a power of two."""
    above = convert(decode(config.pixel, bits, types.int32) - int(bins.low), types.uint32)
    found = minimum(above >> bins.shift, bins.number - 1)
    return where(above <= min(bins.number << bins.shift, 2**30), found, bins.number)


@inline
def _compared_bins(config: "TileHistogram", bins: BinArgs, bits: Any) -> Any:
    """The bin of each value, or `bins.number`, from a comparison with the nearest edge."""
    values = decode(config.pixel, bits, config.compared)
    inside = (values >= bins.low) & (values <= bins.high)
    guess = where(inside, (values - bins.low) * (1 / bins.width) + 0.5, 0)
    nearest = minimum(convert(guess, types.int32), bins.number - 1)
    edges = convert(convert(nearest, types.float64) * bins.width + bins.low, config.compared)
    found = nearest - convert(values < edges, types.int32)
    return convert(where(inside, found, bins.number), types.uint32)


@inline
def _count_rows(
    config: "TileHistogram",
    args: tuple[BinArgs, int, int, int],
    strip: StripColumns,
    rows: RowGroup,
) -> None:
    """The strip's scratch holds the first counter for each column, then one row's counters."""
    bins, counters, width, ahead = args
    pixel, chosen = config.pixel, strip.address + 4 * strip.capacity
    for row in range(rows.height):
        for slot in range(0, rows.width, _LANES):
            x = min(slot, rows.width - _LANES)
            prefetch(rows.pixels, row * rows.pitch + x + ahead, pixel.bits)
            bits = load(rows.pixels, row * rows.pitch + x, pixel.bits, _LANES)
            if pixel.exact and bins.shift >= 0:
                found = _shifted_bins(config, bins, bits)
            else:
                found = _compared_bins(config, bins, bits)
            if config.masked:
                flags = load(rows.flags, row * rows.flag_pitch + x, types.uint8, _LANES)
                found = where(flags != 0, found, bins.number)
            store(chosen, x, found + load(strip.address, x, types.uint32, _LANES))
        for slot in range(0, width - _UNROLLED + 1, _UNROLLED):
            for x in range(_UNROLLED):
                counter = read(chosen, slot + x, types.uint32)
                write(counters, counter, types.int32, read(counters, counter, types.int32) + 1)
        for x in range(width - width % _UNROLLED, width):
            counter = read(chosen, x, types.uint32)
            write(counters, counter, types.int32, read(counters, counter, types.int32) + 1)


@dataclass(frozen=True)
class TileHistogram(TileReduction):
    compared: Number  # the type in which values are compared with edges

    add_rows = staticmethod(_count_rows)


@inline
def _write_counts(bins: BinArgs, copies: int, out: int, shared: bool) -> None:
    """Add up the copies of one histogram. If `shared`, other subtiles add to the same output."""
    for slot in range(0, bins.number, _LANES):
        counts = load(copies, slot, types.int32, _LANES)
        for copy in range(1, bins.copies):
            counts += load(copies, copy * bins.pitch + slot, types.int32, _LANES)
        store(copies, slot, counts)
    for index in range(bins.number):
        count = read(copies, index, types.int32)
        if not shared:
            write(out, index, types.int64, count)
        elif count:
            add_atomically(out, index, count)


@Kernel
def _count_tasks(
    config: TileHistogram,
    plan: StripSchedule,
    bins: BinArgs,
    addresses: tuple[int, int, int],
    buffer: NDArray[np.uint8],
    start: int,
    stop: int,
) -> None:
    rows, cols, stride = plan.rows, plan.cols, stride_of(config, plan)
    frames, mask, out = addresses
    scratch = aligned_address(buffer)
    firsts, counters = scratch + plan.buffers.columns, scratch + bins.counters
    band_subtiles, histogram = cols.tiles * cols.parts, bins.copies * bins.pitch
    band_tasks = (band_subtiles + plan.task_subtiles - 1) // plan.task_subtiles
    for task in range(start, stop):
        frame, band = divmod(task // band_tasks, rows.tiles * rows.parts)
        frame_start, mask_start, out_start = frame_offsets(plan.batch, frame)
        first = task % band_tasks * plan.task_subtiles
        subtiles = min(plan.task_subtiles, band_subtiles - first)
        task_left, task_right = subtile_edge(cols, first), subtile_edge(cols, first + subtiles)
        if task == start or band_tasks > 1:
            x = 0
            for subtile in range(subtiles):
                while x < min(
                    plan.strip_width, subtile_edge(cols, first + subtile + 1) - task_left
                ):
                    counter = subtile * stride * histogram + (x & (bins.copies - 1)) * bins.pitch
                    for channel in range(stride):
                        write(
                            firsts,
                            x * stride + channel,
                            types.uint32,
                            counter + channel * histogram,
                        )
                    x += 1
        fill_bytes(counters, 0, 4 * subtiles * stride * histogram)

        bottom = subtile_edge(rows, band + 1)
        for top in range(subtile_edge(rows, band), bottom, MAX_ROWS):
            for left in range(task_left, task_right, plan.strip_width):
                width = min(plan.strip_width, task_right - left)
                corner = frame_start + top * rows.frames + left * cols.frames
                mask_corner = mask_start + top * rows.mask + left * cols.mask
                source = StripSource(frames, corner, mask, mask_corner, width, 0, top, left, (0, 0))
                columns = StripColumns(firsts, plan.line, stride, min(MAX_ROWS, bottom - top))
                args = bins, counters, width * stride, rows.frames
                read_strip(config, plan, args, scratch, source, columns)

        out_start += band // rows.parts * rows.out
        for subtile in range(subtiles):
            tile = out_start + (first + subtile) // cols.parts * cols.out
            for channel in range(stride):
                copies = counters + 4 * (subtile * stride + channel) * histogram
                counts = out + 8 * bins.number * (tile + channel * plan.channels.out)
                _write_counts(bins, copies, counts, rows.parts * cols.parts > 1)


def plan_tile_histograms(
    frames: TensorSpec, mask: TensorSpec | None, tilings: tuple[Tiling, Tiling], bins: Bins
) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """Returns `run(out, frames, mask)`."""
    shape = (*frames.shape[:-2], *(tiling.tiles for tiling in tilings))
    layout = strip_layout(frames, mask, frames.new_empty(shape, frames.dtype).strides)
    pitch = odd_pitch(bins.number + 1, _LANES)
    stride = layout.pixel_stride
    if stride > layout.channels.size or stride * pitch > _MAX_COUNTERS:
        # Copying the pixels out is quicker than counting the gaps between them too.
        batch = merge_dims((*layout.batch, layout.channels))
        layout = layout._replace(batch=batch, channels=UNIT, dense=False)
    # A copy must be cleared and added up, which pays only if there are many pixels for each bin.
    tile_pixels = tilings[0].largest * tilings[1].largest
    copies = min(_MAX_COPIES, power_of_two(1 + tile_pixels // (8 * pitch)))
    while copies > 1 and layout.pixel_stride * copies * pitch > 8 * _CACHED_COUNTERS:
        copies //= 2

    compared = types.float32 if compares_in_float32(frames.dtype) else types.float64
    config = TileHistogram(
        pixel_of(frames.dtype), _LANES, compared, column_bytes=8, partial_bytes=0
    )
    subtile_pixels, histograms = (
        max(_SUBTILE_PIXELS, 64 * pitch),
        _CACHED_COUNTERS // (copies * pitch),
    )
    plan = plan_strips(config, frames, mask, tilings, layout, subtile_pixels, histograms)
    schedule, shift = plan.schedule, -1 if bins.shift is None else bins.shift
    ends = float(bins.low), float(bins.high)
    args = BinArgs(bins.number, *ends, bins.width, shift, copies, pitch, plan.scratch_bytes)
    counters = schedule.task_subtiles * layout.pixel_stride * copies * pitch
    count_tasks, cost = _count_tasks.bind(plan.config), _PIXEL_COST * frames.numel()

    def run(out: Tensor, frames: Tensor, mask: Tensor | None) -> None:
        def count_share(start: int, stop: int) -> None:
            addresses = frames.data_ptr(), 0 if mask is None else mask.data_ptr(), out.data_ptr()
            scratch = np.empty(plan.scratch_bytes + 4 * counters + 64, np.uint8)
            count_tasks(schedule, args, addresses, scratch, start, stop)

        if schedule.rows.parts * schedule.cols.parts > 1:
            out.zero_()
        run_shared(count_share, plan.tasks, cost)

    return run

"""`tile_histograms`. It reads strips as a `TileReduction` does, but keeps counters, not columns.

Vectors turn each row into the numbers of the counters to add one to, unless its values are those
numbers already. A channel of a subtile has several copies of its histogram, which neighbouring
pixels take in turn, so that equal pixels do not wait for each other. After its bins, each copy has
a counter for pixels that are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.bins import Bins, compares_in_float32
from ...core.layout import UNIT, TensorSpec, Tiling, merge_dims, power_of_two, value_range
from ..common.batches import frame_offsets
from ..common.compiler import Kernel, inline
from ..common.dtypes import decode, pixel_of
from ..common.pointers import (
    add_atomically,
    fill_bytes,
    load,
    prefetch,
    read,
    read_int,
    store,
    write,
)
from ..common.scratch import CACHE_LINE, aligned_address, odd_pitch
from ..common.threads import run_shared
from ..common.vectors import Number, convert, lane_bits, minimum, where
from .kernel import subtile_edge
from .plan import StripSchedule, plan_strips, strip_layout
from .reduction import MAX_ROWS, RowGroup, StripColumns, TileReduction
from .strips import StripSource, read_strip, stride_of

_LANES = 16
_MAX_COPIES = 4
_CACHED_COUNTERS = 2**13  # a task has no more than these if it can, so that they stay in cache
_MAX_COUNTERS = 2**22  # channels that need more are read one at a time
_SUBTILE_PIXELS = 2**19
_MANY_BYTES = 2**11  # a tile with this many is counted value by value, and put in bins afterwards
_WIDE_TILE = 128  # pixels; narrower tiles share a task, and so are not counted directly
_PIXEL_COST = 8  # counting a pixel takes as long as summing this many


class BinArgs(NamedTuple):
    """The bins that pixels are counted in, and how their counters lie."""

    number: int
    low: float
    high: float
    width: float
    shift: int  # `Bins.shift`, or -1
    direct: bool  # whether each value is the number of its bin, and each task has one subtile
    outputs: int  # the bins of the result
    starts: NDArray[np.intp]  # the first counted bin in each of those; empty if they are the same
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
def _add_one(counters: int, index: int) -> None:
    write(counters, index, types.int32, read(counters, index, types.int32) + 1)


@inline
def _count_directly(
    config: "TileHistogram", bins: BinArgs, counters: int, pixels: int, width: int, ahead: int
) -> int:
    """Count from the start of a row for as long as each value is a bin. Returns where it ends."""
    pixel, size = config.pixel, 8 * config.pixel.itemsize
    x = 0
    while x + _LANES <= width:
        prefetch(pixels, x + ahead, pixel.bits)
        if size > 8 and lane_bits(load(pixels, x, types.uint16, _LANES) > bins.number - 1):
            break
        # Memory accesses set the pace, so several pixels are read at once.
        for lane in range(0, _LANES, 32 // size):
            word = read_int(pixels + (x + lane) * pixel.itemsize, 0, types.uint32)
            for part in range(32 // size):
                copy = (lane + part) % _MAX_COPIES & (bins.copies - 1)
                _add_one(counters + 4 * copy * bins.pitch, word >> part * size & (1 << size) - 1)
        x += _LANES
    return x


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
        pixels, done = rows.pixels + row * rows.pitch * pixel.itemsize, 0
        if config.plain and bins.direct:
            done = _count_directly(config, bins, counters, pixels, width, ahead)
        for slot in range(done, width, _LANES):
            x = min(slot, rows.width - _LANES)
            prefetch(pixels, x + ahead, pixel.bits)
            bits = load(pixels, x, pixel.bits, _LANES)
            if pixel.exact and bins.shift >= 0:
                found = _shifted_bins(config, bins, bits)
            else:
                found = _compared_bins(config, bins, bits)
            if config.masked:
                flags = load(rows.flags, row * rows.flag_pitch + x, types.uint8, _LANES)
                found = where(flags != 0, found, bins.number)
            store(chosen, x, found + load(strip.address, x, types.uint32, _LANES))
        while done + _LANES <= width:
            for lane in range(_LANES):
                _add_one(counters, read_int(chosen, done + lane, types.uint32))
            done += _LANES
        for x in range(done, width):
            _add_one(counters, read_int(chosen, x, types.uint32))


@dataclass(frozen=True)
class TileHistogram(TileReduction):
    compared: Number  # the type in which values are compared with edges
    plain: bool  # whether pixels are unmasked, adjacent and unsigned, as `BinArgs.direct` needs

    add_rows = staticmethod(_count_rows)


@inline
def _write_counts(bins: BinArgs, copies: int, out: int, shared: bool) -> None:
    """Add up the copies of one histogram. If `shared`, other subtiles add to the same output."""
    for slot in range(0, bins.number, _LANES):
        counts = load(copies, slot, types.int32, _LANES)
        for copy in range(1, bins.copies):
            counts += load(copies, copy * bins.pitch + slot, types.int32, _LANES)
        store(copies, slot, counts)
    for index in range(bins.outputs):
        count = 0
        if len(bins.starts):
            for value in range(bins.starts[index], bins.starts[index + 1]):
                count += read(copies, value, types.int32)
        else:
            count = read(copies, index, types.int32)
        if not shared:
            write(out, index, types.int64, count)
        elif count:
            add_atomically(out, index, count)


@Kernel
def _count_tasks(
    config: TileReduction,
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
                counts = out + 8 * bins.outputs * (tile + channel * plan.channels.out)
                _write_counts(bins, copies, counts, rows.parts * cols.parts > 1)


def _counted_bins(bins: Bins, dtype: torch.dtype, pixels: int) -> tuple[Bins, NDArray[np.intp]]:
    """The bins to count a tile of so many pixels in, and `BinArgs.starts`."""
    if dtype.itemsize > 1 or pixels < _MANY_BYTES:
        return bins, np.empty(0, np.intp)
    lowest, edges = int(value_range(dtype)[0]), bins.edges(dtype)
    values = np.arange(lowest, lowest + 256)
    starts = np.append(values.searchsorted(edges[:-1]), values.searchsorted(edges[-1], "right"))
    return Bins(256, lowest, lowest + 256), starts


def plan_tile_histograms(
    frames: TensorSpec, mask: TensorSpec | None, tilings: tuple[Tiling, Tiling], bins: Bins
) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """Returns `run(out, frames, mask)`."""
    outputs, tile_pixels = bins.number, tilings[0].largest * tilings[1].largest
    bins, starts = _counted_bins(bins, frames.dtype, tile_pixels)
    shape = (*frames.shape[:-2], *(tiling.tiles for tiling in tilings))
    layout = strip_layout(frames, mask, frames.new_empty(shape, frames.dtype).strides)
    pitch, stride = odd_pitch(bins.number + 1, _LANES), layout.pixel_stride
    if stride > layout.channels.size or stride * pitch > _MAX_COUNTERS:
        # Copy the pixels out, so that the gaps between them are not counted too.
        batch = merge_dims((*layout.batch, layout.channels))
        layout, stride = layout._replace(batch=batch, channels=UNIT, dense=False), 1
    # A copy must be cleared and added up, which pays only if there are many pixels for each bin.
    copies = min(_MAX_COPIES, power_of_two(1 + tile_pixels // (8 * pitch)))
    while copies > 1 and stride * copies * bins.number > _CACHED_COUNTERS:
        copies //= 2

    plain = frames.dtype in (torch.uint8, torch.uint16) and mask is None and stride == 1
    direct = plain and bins.low == 0 and bins.shift == 0 and 256 <= bins.number <= 2**16
    direct = direct and tilings[0 if layout.transposed else 1].largest >= _WIDE_TILE
    compared = types.float32 if compares_in_float32(frames.dtype) else types.float64
    pixel = pixel_of(frames.dtype)
    config = TileHistogram(pixel, _LANES, compared, plain, column_bytes=8, partial_bytes=0)
    together = 1 if direct else _CACHED_COUNTERS // (copies * pitch)
    subtile_pixels = max(_SUBTILE_PIXELS, 64 * pitch)
    plan = plan_strips(config, frames, mask, tilings, layout, subtile_pixels, together)
    schedule, shift = plan.schedule, -1 if bins.shift is None else bins.shift
    edges = bins.number, float(bins.low), float(bins.high), bins.width, shift
    args = BinArgs(*edges, direct, outputs, starts, copies, pitch, plan.scratch_bytes)
    counter_bytes = 4 * schedule.task_subtiles * stride * copies * pitch
    count_tasks, cost = _count_tasks.bind(plan.config), _PIXEL_COST * frames.numel()

    def run(out: Tensor, frames: Tensor, mask: Tensor | None) -> None:
        def count_share(start: int, stop: int) -> None:
            addresses = frames.data_ptr(), 0 if mask is None else mask.data_ptr(), out.data_ptr()
            scratch = np.empty(plan.scratch_bytes + counter_bytes + CACHE_LINE, np.uint8)
            count_tasks(schedule, args, addresses, scratch, start, stop)

        if schedule.rows.parts * schedule.cols.parts > 1:
            out.zero_()
        run_shared(count_share, plan.tasks, cost)

    return run

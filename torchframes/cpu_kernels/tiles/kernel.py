"""Reads each tile's pixels once and hands them to a `TileReduction`.

`reduction.py` defines subtiles, strips and partials, and `plan.py` tasks and bands. The subtiles of
a large tile are merged at the end in a fixed order, so results do not depend on the threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import TensorSpec, Tiling
from ..common.batches import frame_offsets
from ..common.compiler import Kernel, inline
from ..common.pointers import address_of, read, write
from ..common.scratch import aligned_address
from ..common.threads import run_shared
from .derived import Derivation
from .plan import StripSchedule, SubtileSplit, plan_strips, strip_layout
from .reduction import FOLD_LANES, MAX_ROWS, NarrowTiles, StripColumns, TileReduction
from .strips import StripSource, read_strip, stride_of

_NO_BYTES = np.empty(0, np.uint8)


@inline
def subtile_edge(axis: SubtileSplit, subtile: int) -> int:
    """The pixel at which a subtile starts along one axis."""
    tile, part = divmod(subtile, axis.parts) if axis.parts > 1 else (subtile, 0)
    start = tile * axis.whole + (tile * axis.rest // axis.tiles if axis.rest else 0)
    if part:
        stop = min(axis.size, (tile + 1) * axis.whole + (tile + 1) * axis.rest // axis.tiles)
        start += part * (stop - start) // axis.parts
    return min(axis.size, start)


@inline
def _merge_subtiles(config: TileReduction, plan: StripSchedule, args: Any, partials: int) -> None:
    """Finish all tiles from partials that lie as `(frame, band, subtile in the band, channel)`."""
    rows, cols, channels = plan.rows, plan.cols, plan.channels
    subtile_bytes = channels.size * config.partial_bytes
    band_bytes = cols.tiles * cols.parts * subtile_bytes
    for tile in range(plan.frame_count * rows.tiles * cols.tiles * channels.size):
        outer, channel = divmod(tile, channels.size)
        outer, col = divmod(outer, cols.tiles)
        frame, row = divmod(outer, rows.tiles)
        first = partials + outer * rows.parts * band_bytes
        first += col * cols.parts * subtile_bytes + channel * config.partial_bytes
        # Merge into the last subtile, which is the only one that is never empty.
        last = first + (rows.parts - 1) * band_bytes + (cols.parts - 1) * subtile_bytes
        for part in range(rows.parts * cols.parts - 1):
            other = first + part // cols.parts * band_bytes + part % cols.parts * subtile_bytes
            config.merge(config, last, other)
        index = frame_offsets(plan.batch, frame)[2] + channel * channels.out
        config.finish(config, args, index + row * rows.out + col * cols.out, last)


@Kernel
def _reduce_tasks(
    config: TileReduction,
    plan: StripSchedule,
    args: Any,
    inputs: tuple[int, int, Any],
    partials: NDArray[np.uint8],
    buffer: NDArray[np.uint8],
    start: int,
    stop: int,
) -> None:
    """Write the results of some tasks, or fill in their `partials` if tiles are split.

    Given no tasks, it merges `partials`. Both are one kernel so that a new size never compiles.
    """
    if start == stop:
        _merge_subtiles(config, plan, args, address_of(partials))
        return
    rows, cols, channels, stride = plan.rows, plan.cols, plan.channels, stride_of(config, plan)
    frames, mask, derive = inputs
    scratch = aligned_address(buffer)
    edges, fresh = scratch + plan.buffers.edges, scratch + plan.buffers.fresh
    bands, band_subtiles = rows.tiles * rows.parts, cols.tiles * cols.parts
    band_tasks = (band_subtiles + plan.task_subtiles - 1) // plan.task_subtiles
    split = len(partials) > 0
    frame, band = divmod(start // band_tasks, bands)
    first_subtile = start % band_tasks * plan.task_subtiles
    frame_start, mask_start, out_start = frame_offsets(plan.batch, frame)
    task_left = task_right = 0

    for task in range(start, stop):
        subtiles = min(plan.task_subtiles, band_subtiles - first_subtile)
        if task == start or band_tasks > 1:
            task_left = subtile_edge(cols, first_subtile)
            task_right = subtile_edge(cols, first_subtile + subtiles)
            for subtile in range(subtiles + 1):
                edge = subtile_edge(cols, first_subtile + subtile)
                write(edges, subtile, types.int32, edge - task_left)
        task_top, task_bottom = subtile_edge(rows, band), subtile_edge(rows, band + 1)
        running = scratch + plan.buffers.running
        if split:
            earlier = (frame * bands + band) * band_subtiles + first_subtile
            running = address_of(partials) + earlier * channels.size * config.partial_bytes
        out = out_start + band * rows.out + first_subtile * cols.out

        top, left = task_top, task_left
        while top < task_bottom and left < task_right:
            # Only a task of one subtile can be wider than a strip.
            height = min(MAX_ROWS, task_bottom - top)
            right = min(left + plan.strip_width, task_right)
            corner = frame_start + top * rows.frames + left * cols.frames
            mask_corner = mask_start + top * rows.mask + left * cols.mask
            source = StripSource(
                frames, corner, mask, mask_corner, right - left, out_start, top, left, derive
            )
            columns = StripColumns(scratch + plan.buffers.columns, plan.line, stride, height)
            read_strip(config, plan, args, scratch, source, columns)

            begun = top > task_top or left > task_left
            finished = top + height == task_bottom and right == task_right and not split
            for channel in range(channels.size if stride > 1 else 1):
                index = out + channel * channels.out
                if plan.narrow and finished and not begun and subtiles >= FOLD_LANES:
                    for slot in range(0, subtiles, FOLD_LANES):
                        tile = min(slot, subtiles - FOLD_LANES)
                        at = index + tile * cols.out
                        tiles = NarrowTiles(edges + 4 * tile, plan.narrow, channel, at, cols.out)
                        config.finish_narrow(config, args, columns, tiles)
                    continue
                edge = 0
                for subtile in range(subtiles):
                    end = min(source.width, read(edges, subtile + 1, types.int32))
                    kept = running + (subtile * channels.size + channel) * config.partial_bytes
                    partial = fresh if begun or finished else kept
                    config.fold(config, columns, edge * stride + channel, end - edge, partial)
                    if begun:
                        config.merge(config, kept, fresh)
                        partial = kept
                    if finished:
                        config.finish(config, args, index + subtile * cols.out, partial)
                    edge = end
            top, left = (top, right) if right < task_right else (top + height, task_left)

        first_subtile += subtiles
        if first_subtile == band_subtiles:
            first_subtile, band = 0, band + 1
        if band == bands:
            band, frame = 0, frame + 1
            frame_start, mask_start, out_start = frame_offsets(plan.batch, frame)


def plan_tile_reduction(
    reduction: TileReduction,
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    out_strides: tuple[int, ...],
    derivation: Derivation | None = None,
) -> Callable[..., None]:
    """Returns `run(frames, mask, make_args)`. `out_strides` has one entry for each frame dimension.

    `make_args()` gives the reduction's `args`. It must hold the tensors whose addresses it gives,
    because threads may go on writing to them after Ctrl-C. With a `derivation`, `run` also takes
    the other tensors that it reads.
    """
    config, schedule, tasks, scratch_bytes, partial_bytes = plan_strips(
        reduction, frames, mask, tilings, strip_layout(frames, mask, out_strides)
    )
    derive = derivation.bind(schedule) if derivation else lambda: (0, 0)
    reduce_tasks, elements = _reduce_tasks.bind(config), frames.numel()

    def run(
        frames: Tensor, mask: Tensor | None, make_args: Callable[[], Any], *others: Tensor
    ) -> None:
        partials = np.zeros(partial_bytes, np.uint8) if partial_bytes else _NO_BYTES

        def reduce_share(start: int, stop: int) -> None:
            inputs = frames.data_ptr(), 0 if mask is None else mask.data_ptr(), derive(*others)
            scratch = np.empty(scratch_bytes, np.uint8)
            reduce_tasks(schedule, make_args(), inputs, partials, scratch, start, stop)

        run_shared(reduce_share, tasks, elements)
        if partial_bytes:
            reduce_share(tasks, tasks)

    return run

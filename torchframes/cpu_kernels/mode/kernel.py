"""The commonest value in each pixel's window.

Each tile takes the method that suits what it holds. Long runs, as in masks, are swept. Otherwise a
small window compares its pairs, and a large one keeps histograms. All give the same result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.types import int64
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import TensorSpec
from ..common.compiler import Kernel, NoConstants, inline
from ..common.pointers import call, read
from ..common.threads import run_shared
from .histograms import paint_ranks, slide_window, sum_columns
from .pairs import Window, count_pairs
from .plan import (
    ALIGNMENT,
    CHUNK,
    MAX_CHUNKS,
    TILE_COLS,
    Job,
    Plan,
    Scratch,
    Tile,
    compares_pairs,
    plan_tiles,
)
from .runs import rank_keys, sweep_runs
from .staging import find_runs, gather, store_scores


class _Steps(NamedTuple):
    """The addresses of callbacks. Those that a job cannot need are 0, and are not compiled."""

    gather: int
    count_pairs: int = 0
    find_runs: int = 0
    rank_keys: int = 0
    sweep_runs: int = 0
    store_scores: int = 0
    paint_ranks: int = 0
    sum_columns: int = 0
    slide_window: int = 0


@inline
def _tile_of(job: Job, batch: NDArray[np.int64], out: int, frames: int, unit: int) -> Tile:
    band, strip = divmod(unit, job.strips)
    frame, band = divmod(band, job.bands)
    top, left, radius = band * job.tile_rows, strip * TILE_COLS, job.radius
    height, width = min(job.tile_rows, job.rows - top), min(TILE_COLS, job.cols - left)
    first_row, first_col = max(top - radius, 0), max(left - radius, 0)
    rows = min(top + height + radius, job.rows) - first_row
    cols = min(left + width + radius, job.cols) - first_col
    source, target = first_row * job.row_stride + first_col * job.col_stride, top * job.cols + left
    for dim in range(len(batch)):
        frame, index = divmod(frame, batch[dim, 0])
        source += index * batch[dim, 1]
        target += index * batch[dim, 3]
    return Tile(
        out=out + target * job.itemsize,
        height=height,
        width=width,
        size=(height + 2 * radius) * job.pitch,
        source=frames + source * job.itemsize,
        rows=rows,
        cols=cols,
        corner=(first_row - top + radius) * job.pitch + first_col - left + radius,
        clipped=int(rows < height + 2 * radius or cols < job.pitch - 1),
    )


@Kernel
def _filter_tiles(
    how: NoConstants,
    job: Job,
    steps: _Steps,
    at: Scratch,
    batch: NDArray[np.int64],
    out: int,
    frames: int,
    start: int,
    stop: int,
) -> None:
    for unit in range(start, stop):
        tile = _tile_of(job, batch, out, frames, unit)
        call(steps.gather, job, at, tile)
        runs = tile.size
        if steps.find_runs:
            call(steps.find_runs, at, tile, job.swept_runs if steps.count_pairs else tile.size)
            runs = read(at.run_count, 0, int64)
        if steps.count_pairs and runs > job.swept_runs:
            call(steps.count_pairs, job, at, tile)
            continue
        call(steps.rank_keys, at, runs)
        if runs <= job.swept_runs:
            call(steps.sweep_runs, job, at, tile, runs)
        else:
            call(steps.paint_ranks, at, runs)
            keys = read(at.key_count, 0, int64)
            step = steps.sum_columns if keys <= MAX_CHUNKS * CHUNK else steps.slide_window
            call(step, job, at, tile, keys)
        call(steps.store_scores, job, at, tile)


def _steps_for(plan: Plan) -> _Steps:
    how, job, at, generic = plan.how, plan.job, plan.scratch, NoConstants()
    tile = Tile._make([0] * len(Tile._fields))
    steps = {"gather": gather.address(how, job, at, tile)}
    if compares_pairs(job.radius, how.itemsize):
        window = Window(**vars(how), side=2 * job.radius + 1)
        steps["count_pairs"] = count_pairs.address(window, job, at, tile)
    else:
        steps["paint_ranks"] = paint_ranks.address(generic, at, 0)
        steps["sum_columns"] = sum_columns.address(generic, job, at, tile, 0)
        if how.itemsize > 1:
            steps["slide_window"] = slide_window.address(generic, job, at, tile, 0)
    if job.swept_runs:
        steps["find_runs"] = find_runs.address(how, at, tile, 0)
        steps["rank_keys"] = rank_keys.address(generic, at, 0)
        steps["sweep_runs"] = sweep_runs.address(generic, job, at, tile, 0)
        steps["store_scores"] = store_scores.address(how, job, at, tile)
    return _Steps(**steps)


def plan_mode_filter(
    frames: TensorSpec, radius: int, bitshift: int, min_count: int, ignore: int | None
) -> Callable[[Tensor, Tensor], None]:
    """`run(out, frames)` fills a contiguous `out` of the frames' shape and dtype.

    The plan looks only at the shape, strides and dtype of the frames, which are not empty. `run`
    takes any tensors that lie the same way, from any thread. Nothing is checked here.
    """
    plan = plan_tiles(frames, radius, bitshift, min_count, ignore)
    kernel, steps = _filter_tiles.bind(NoConstants()), _steps_for(plan)
    # A pixel of a mask takes about as long as summing this many.
    elements = frames.numel() * (8 if plan.job.radius <= 1 else 16)

    def run(out: Tensor, frames: Tensor) -> None:
        def task(start: int, stop: int) -> None:
            scratch = np.empty(plan.scratch_bytes, np.uint8)
            base = -(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT
            at = Scratch._make([base + offset for offset in plan.scratch])
            kernel(plan.job, steps, at, plan.batch, out.data_ptr(), frames.data_ptr(), start, stop)

        run_shared(task, plan.units, elements)

    return run

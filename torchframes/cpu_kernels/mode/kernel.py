"""The mode filter: the commonest value in each pixel's window. `plan.py` defines the terms.

Each tile takes the fastest method for its content. Tiles with long runs, as in segmentation masks,
are swept (`runs.py`). Otherwise small windows compare all pairs (`pairs.py`), and large ones keep
histograms (`histograms.py`). All give the same result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.types import int64
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import TensorSpec
from ..common.batches import frame_offsets
from ..common.compiler import Kernel, NoConstants, inline
from ..common.pointers import call, read
from ..common.scratch import CACHE_LINE
from ..common.threads import run_shared
from .histograms import paint_ranks, slide_window, sum_columns
from .pairs import PairsConfig, count_pairs
from .plan import (
    CHUNK,
    MAX_CHUNKS,
    TILE_COLS,
    CpuModePlan,
    HaloTile,
    ModeBuffers,
    ModeSchedule,
    compares_pairs,
    plan_halo_tiles,
)
from .runs import rank_keys, sweep_runs
from .staging import find_runs, gather, store_scores


class _ModeCallbacks(NamedTuple):
    """The addresses of callbacks. Those that a plan cannot need are 0, and are not compiled."""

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
def _tile_of(
    plan: ModeSchedule, batch: NDArray[np.int64], out: int, frames: int, number: int
) -> HaloTile:
    band, strip = divmod(number, plan.strips)
    frame, band = divmod(band, plan.bands)
    top, left, radius = band * plan.tile_rows, strip * TILE_COLS, plan.radius
    height, width = min(plan.tile_rows, plan.rows - top), min(TILE_COLS, plan.cols - left)
    first_row, first_col = max(top - radius, 0), max(left - radius, 0)
    rows = min(top + height + radius, plan.rows) - first_row
    cols = min(left + width + radius, plan.cols) - first_col
    source, _, target = frame_offsets(batch, frame)
    source += first_row * plan.row_stride + first_col * plan.col_stride
    target += top * plan.cols + left
    return HaloTile(
        out=out + target * plan.itemsize,
        height=height,
        width=width,
        size=(height + 2 * radius) * plan.pitch,
        source=frames + source * plan.itemsize,
        rows=rows,
        cols=cols,
        corner=(first_row - top + radius) * plan.pitch + first_col - left + radius,
        clipped=int(rows < height + 2 * radius or cols < plan.pitch - 1),
    )


@Kernel
def _filter_tiles(
    config: NoConstants,
    plan: ModeSchedule,
    steps: _ModeCallbacks,
    buffers: ModeBuffers,
    batch: NDArray[np.int64],
    tensors: tuple[int, int],
    start: int,
    stop: int,
) -> None:
    out, frames = tensors
    for number in range(start, stop):
        tile = _tile_of(plan, batch, out, frames, number)
        call(steps.gather, plan, buffers, tile)
        runs = tile.size
        if steps.find_runs:
            limit = plan.swept_runs if steps.count_pairs else tile.size
            call(steps.find_runs, buffers, tile, limit)
            runs = read(buffers.run_count, 0, int64)
        if steps.count_pairs and runs > plan.swept_runs:
            call(steps.count_pairs, plan, buffers, tile)
            continue
        call(steps.rank_keys, buffers, runs)
        if runs <= plan.swept_runs:
            call(steps.sweep_runs, plan, buffers, tile, runs)
        else:
            call(steps.paint_ranks, buffers, runs)
            keys = read(buffers.key_count, 0, int64)
            step = steps.sum_columns if keys <= MAX_CHUNKS * CHUNK else steps.slide_window
            call(step, plan, buffers, tile, keys)
        call(steps.store_scores, plan, buffers, tile)


def _steps_for(planned: CpuModePlan) -> _ModeCallbacks:
    config, plan, buffers, generic = (
        planned.config,
        planned.schedule,
        planned.scratch,
        NoConstants(),
    )
    tile = HaloTile._make([0] * len(HaloTile._fields))
    steps = {"gather": gather.address(config, plan, buffers, tile)}
    if compares_pairs(plan.radius, config.itemsize):
        window = PairsConfig(**vars(config), side=2 * plan.radius + 1)
        steps["count_pairs"] = count_pairs.address(window, plan, buffers, tile)
    else:
        steps["paint_ranks"] = paint_ranks.address(generic, buffers, 0)
        steps["sum_columns"] = sum_columns.address(generic, plan, buffers, tile, 0)
        if config.itemsize > 1:
            steps["slide_window"] = slide_window.address(generic, plan, buffers, tile, 0)
    if plan.swept_runs:
        steps["find_runs"] = find_runs.address(config, buffers, tile, 0)
        steps["rank_keys"] = rank_keys.address(generic, buffers, 0)
        steps["sweep_runs"] = sweep_runs.address(generic, plan, buffers, tile, 0)
        steps["store_scores"] = store_scores.address(config, plan, buffers, tile)
    return _ModeCallbacks(**steps)


def plan_mode_filter(
    frames: TensorSpec, radius: int, bitshift: int, min_count: int, ignore: int | None
) -> Callable[[Tensor, Tensor], None]:
    """`run(out, frames)` fills a contiguous `out` of the frames' shape, which is not empty."""
    planned = plan_halo_tiles(frames, radius, bitshift, min_count, ignore)
    kernel, steps = _filter_tiles.bind(NoConstants()), _steps_for(planned)
    # Even on long runs, filtering a pixel takes as long as summing this many.
    elements = frames.numel() * (8 if planned.schedule.radius <= 1 else 16)

    def run(out: Tensor, frames: Tensor) -> None:
        def task(start: int, stop: int) -> None:
            scratch = np.empty(planned.scratch_bytes, np.uint8)
            base = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
            buffers = ModeBuffers._make([base + offset for offset in planned.scratch])
            tensors = out.data_ptr(), frames.data_ptr()
            kernel(planned.schedule, steps, buffers, planned.batch, tensors, start, stop)

        run_shared(task, planned.tiles, elements)

    return run

"""The mode filter: the commonest value in each pixel's window. `plan.py` defines the terms.

Each tile takes the fastest method for its content. Tiles with long runs, as in segmentation masks,
are swept (`runs.py`). Otherwise small windows compare all pairs (`pairs.py`), and large ones keep
histograms (`histograms.py`). All give the same result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ...core.layout import TensorSpec
from ..common.batches import frame_offsets
from ..common.compiler import Kernel, inline
from ..common.dtypes import ReadConfig, pixel_of
from ..common.scratch import CACHE_LINE
from ..common.threads import run_shared
from .histograms import count_histograms
from .pairs import PairsConfig, count_pairs
from .plan import (
    MAX_VECTOR_BYTES,
    TILE_COLS,
    HaloTile,
    ModeBuffers,
    ModeSchedule,
    compares_pairs,
    plan_buffers,
    plan_halo_tiles,
)
from .runs import find_runs, rank_keys, sweep_runs
from .staging import load_tile, store_scores


@inline
def _pairs_or_sweep(
    config: PairsConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile
) -> None:
    runs = find_runs(config, buffers, tile, plan.swept_runs)
    if runs > plan.swept_runs:
        count_pairs(config, plan, buffers, tile)
    else:
        keys = rank_keys(config, buffers, runs)
        sweep_runs(plan, buffers, tile, runs, keys)
        store_scores(config, plan, buffers, tile)


@inline
def _histograms_or_sweep(
    config: ReadConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile
) -> None:
    runs = find_runs(config, buffers, tile, tile.size)
    keys = rank_keys(config, buffers, runs)
    if runs > plan.swept_runs:
        count_histograms(plan, buffers, tile, runs, keys)
    else:
        sweep_runs(plan, buffers, tile, runs, keys)
    store_scores(config, plan, buffers, tile)


# Each variant of the kernel compiles only the methods that its windows can need.
class _TinyWindows(PairsConfig):
    filter_tile = staticmethod(count_pairs)


class _SmallWindows(PairsConfig):
    filter_tile = staticmethod(_pairs_or_sweep)


class _LargeWindows(ReadConfig):
    filter_tile = staticmethod(_histograms_or_sweep)


@inline
def _tile_of(config: ReadConfig, plan: ModeSchedule, out: int, frames: int, index: int) -> HaloTile:
    band, strip = divmod(index, plan.strips)
    frame, band = divmod(band, plan.bands)
    top, left, radius = band * plan.tile_rows, strip * TILE_COLS, plan.radius
    height, width = min(plan.tile_rows, plan.rows - top), min(TILE_COLS, plan.cols - left)
    first_row, first_col = max(top - radius, 0), max(left - radius, 0)
    rows = min(top + height + radius, plan.rows) - first_row
    cols = min(left + width + radius, plan.cols) - first_col
    source, _, target = frame_offsets(plan.batch, frame)
    source += first_row * plan.row_stride + first_col * plan.col_stride
    target += top * plan.cols + left
    return HaloTile(
        out=out + target * config.pixel.itemsize,
        height=height,
        width=width,
        size=(height + 2 * radius) * plan.pitch,
        source=frames + source * config.pixel.itemsize,
        rows=rows,
        cols=cols,
        corner=(first_row - top + radius) * plan.pitch + first_col - left + radius,
        clipped=int(rows < height + 2 * radius or cols < plan.pitch - 1),
    )


@Kernel
def _filter_tiles(
    config: Any,  # one of the three variants above
    plan: ModeSchedule,
    buffers: ModeBuffers,
    out: int,
    frames: int,
    start: int,
    stop: int,
) -> None:
    for index in range(start, stop):
        tile = _tile_of(config, plan, out, frames, index)
        load_tile(config, plan, buffers, tile)
        config.filter_tile(config, plan, buffers, tile)


def _variant(frames: TensorSpec, plan: ModeSchedule) -> ReadConfig:
    pixel, lanes = pixel_of(frames.dtype), min(64, MAX_VECTOR_BYTES // frames.itemsize)
    if not compares_pairs(plan.radius, frames.itemsize):
        return _LargeWindows(pixel, lanes)
    return (_SmallWindows if plan.swept_runs else _TinyWindows)(pixel, lanes, 2 * plan.radius + 1)


def plan_mode_filter(
    frames: TensorSpec, radius: int, bitshift: int, min_count: int, ignore: int | None
) -> Callable[[Tensor, Tensor], None]:
    """`run(out, frames)` fills a contiguous `out` of the frames' shape, which is not empty."""
    plan = plan_halo_tiles(frames, radius, bitshift, min_count, ignore)
    offsets, scratch_bytes = plan_buffers(plan, frames.itemsize)
    filter_tiles = _filter_tiles.bind(_variant(frames, plan))
    # Even on long runs, filtering a pixel takes as long as summing this many.
    elements = frames.numel() * (8 if plan.radius <= 1 else 16)

    def run(out: Tensor, frames: Tensor) -> None:
        def filter_share(start: int, stop: int) -> None:
            scratch = np.empty(scratch_bytes, np.uint8)
            base = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
            buffers = ModeBuffers._make([base + offset for offset in offsets])
            filter_tiles(plan, buffers, out.data_ptr(), frames.data_ptr(), start, stop)

        run_shared(filter_share, plan.tiles, elements)

    return run

"""Tile means and statistics in one read.

Each unit of work is walked in strips. A strip's rows are added into sums for each column, and the
columns are then cut into pieces. Pieces of a large tile are merged at the end, in a fixed order.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numba.core import types
from numpy.typing import NDArray

from ...core.layout import TensorSpec, Tiling
from ..common.compiler import Kernel, inline
from ..common.moments import (
    MOMENTS_BYTES,
    Outputs,
    load_moments,
    merge,
    store_moments,
    store_results,
)
from ..common.pointers import address_of, read, write
from ..common.threads import run_shared
from .columns import FOLD_LANES, MAX_ROWS, Columns, Reduction
from .folds import finish_side_by_side, fold
from .plan import CACHE_LINE, Axis, Walk, plan_tiles
from .strips import stride_of, sum_strip

_NO_BYTES = np.empty(0, np.uint8)


@inline
def _edge(axis: Axis, piece: int) -> int:
    """Where a piece starts, along one axis."""
    tile, part = divmod(piece, axis.parts) if axis.parts > 1 else (piece, 0)
    start = tile * axis.whole + (tile * axis.rest // axis.tiles if axis.rest else 0)
    if part:
        stop = min(axis.size, (tile + 1) * axis.whole + (tile + 1) * axis.rest // axis.tiles)
        start += part * (stop - start) // axis.parts
    return min(axis.size, start)


@inline
def _frame_offsets(batch: NDArray[np.int64], frame: int) -> tuple[int, int, int]:
    """Where a frame starts in the frames, the mask and the outputs."""
    frames = mask = out = 0
    for dim in range(len(batch)):
        frame, index = divmod(frame, batch[dim, 0])
        frames += index * batch[dim, 1]
        mask += index * batch[dim, 2]
        out += index * batch[dim, 3]
    return frames, mask, out


@inline
def _merge_pieces(
    how: Reduction,
    walk: Walk,
    outs: Outputs,
    correction: int,
    partials: NDArray[np.uint8],
) -> None:
    """`partials` holds moments as `(frame, row, row part, column, column part, channel)`."""
    rows, cols, channels = walk.rows, walk.cols, walk.channels
    piece_bytes = channels.size * MOMENTS_BYTES
    band_bytes = cols.tiles * cols.parts * piece_bytes
    for tile in range(walk.frame_count * rows.tiles * cols.tiles * channels.size):
        outer, channel = divmod(tile, channels.size)
        outer, col = divmod(outer, cols.tiles)
        frame, row = divmod(outer, rows.tiles)
        first = address_of(partials) + outer * rows.parts * band_bytes
        first += col * cols.parts * piece_bytes + channel * MOMENTS_BYTES
        # Start from the last piece: the others are left as zeros if a partial tile ends too soon.
        last = first + (rows.parts - 1) * band_bytes + (cols.parts - 1) * piece_bytes
        moments = load_moments(how, last)
        for part in range(rows.parts * cols.parts - 1):
            place = first + part // cols.parts * band_bytes + part % cols.parts * piece_bytes
            moments = merge(how, moments, load_moments(how, place))
        index = _frame_offsets(walk.batch, frame)[2] + channel * channels.out
        store_results(how, outs, index + row * rows.out + col * cols.out, moments, correction)


@Kernel
def _reduce_units(
    how: Reduction,
    walk: Walk,
    frames: int,
    mask: int,
    outs: Outputs,
    correction: int,
    partials: NDArray[np.uint8],
    buffer: NDArray[np.uint8],
    start: int,
    stop: int,
) -> None:
    """Write the results of some units, or their moments to `partials` if there are any.

    Given no units, merge `partials`. It is one kernel so that no size causes another compile.
    """
    if start == stop:
        _merge_pieces(how, walk, outs, correction, partials)
        return
    rows, cols, channels, stride = walk.rows, walk.cols, walk.channels, stride_of(how, walk)
    scratch = (address_of(buffer) + CACHE_LINE - 1) & -CACHE_LINE
    counts, pivots, totals, squares, lows, highs = walk.columns
    columns = Columns(
        scratch + counts,
        scratch + pivots,
        scratch + totals,
        scratch + squares,
        scratch + lows,
        scratch + highs,
    )
    edges = scratch + walk.scratch.edges
    bands, band_pieces = rows.tiles * rows.parts, cols.tiles * cols.parts
    runs = (band_pieces + walk.run - 1) // walk.run
    split = len(partials) > 0
    frame, band = divmod(start // runs, bands)
    first_piece = start % runs * walk.run
    frame_start, mask_start, out_start = _frame_offsets(walk.batch, frame)
    unit_left = unit_right = 0

    for unit in range(start, stop):
        pieces = min(walk.run, band_pieces - first_piece)
        if unit == start or runs > 1:
            unit_left, unit_right = _edge(cols, first_piece), _edge(cols, first_piece + pieces)
            for piece in range(pieces + 1):
                write(edges, piece, types.int32, _edge(cols, first_piece + piece) - unit_left)
        unit_top, unit_bottom = _edge(rows, band), _edge(rows, band + 1)
        running = scratch + walk.scratch.running
        if split:
            earlier = (frame * bands + band) * band_pieces + first_piece
            running = address_of(partials) + earlier * channels.size * MOMENTS_BYTES
        out = out_start + band * rows.out + first_piece * cols.out

        top, left = unit_top, unit_left
        while top < unit_bottom and left < unit_right:
            # Only a unit of one piece can be wider than a strip.
            height, right = min(MAX_ROWS, unit_bottom - top), min(left + walk.strip, unit_right)
            corner = frame_start + top * rows.frames + left * cols.frames
            mask_corner = mask_start + top * rows.mask + left * cols.mask
            width = right - left
            sum_strip(how, walk, scratch, columns, frames, corner, mask, mask_corner, height, width)

            begun = top > unit_top or left > unit_left
            finished = top + height == unit_bottom and right == unit_right and not split
            for channel in range(channels.size if stride > 1 else 1):
                index = out + channel * channels.out
                if walk.narrow and finished and not begun and pieces >= FOLD_LANES:
                    for slot in range(0, pieces, FOLD_LANES):
                        piece = min(slot, pieces - FOLD_LANES)
                        tiles = edges + 4 * piece, walk.narrow, channel, stride, height
                        results = outs, index + piece * cols.out, cols.out, correction
                        finish_side_by_side(how, columns, tiles, results)
                    continue
                piece_left = 0
                for piece in range(pieces):
                    piece_right = min(width, read(edges, piece + 1, types.int32))
                    column = piece_left * stride + channel
                    moments = fold(how, columns, column, piece_right - piece_left, stride, height)
                    place = running + (piece * channels.size + channel) * MOMENTS_BYTES
                    if begun:
                        moments = merge(how, load_moments(how, place), moments)
                    if finished:
                        store_results(how, outs, index + piece * cols.out, moments, correction)
                    else:
                        store_moments(how, place, moments)
                    piece_left = piece_right
            top, left = (top, right) if right < unit_right else (top + height, unit_left)

        first_piece += pieces
        if first_piece == band_pieces:
            first_piece, band = 0, band + 1
        if band == bands:
            band, frame = 0, frame + 1
            frame_start, mask_start, out_start = _frame_offsets(walk.batch, frame)


def plan_tile_stats(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
) -> Callable[[torch.Tensor, torch.Tensor | None, Sequence[torch.Tensor]], None]:
    """`run(frames, mask, outs)` fills `(mean,)` or `(mean, std, min, max, count)`."""
    how, walk, units, scratch_bytes, partial_bytes = plan_tiles(
        frames.dtype,
        frames.shape,
        frames.stride(),
        None if mask is None else mask.stride(),
        outs[0].stride(),
        tilings,
        len(outs) > 1,
    )
    reduce_units, elements = _reduce_units.bind(how), frames.numel()

    def run(frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor]) -> None:
        partials = np.zeros(partial_bytes, np.uint8) if partial_bytes else _NO_BYTES

        def reduce_share(start: int, stop: int) -> None:
            inputs = frames.data_ptr(), 0 if mask is None else mask.data_ptr()
            outputs = Outputs(*[out.data_ptr() for out in outs])
            scratch = np.empty(scratch_bytes, np.uint8)
            reduce_units(walk, *inputs, outputs, correction, partials, scratch, start, stop)

        run_shared(reduce_share, units, elements)
        if partial_bytes:
            reduce_share(units, units)

    return run

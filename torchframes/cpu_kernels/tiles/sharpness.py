"""`tile_sharpness`: the variance of the Laplacian in each tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numba.core import types
from torch import Tensor

from ...core.layout import TensorSpec, Tiling
from ..common.compiler import Callback, inline
from ..common.dtypes import ReadConfig, decode, pixel_of
from ..common.moments import MomentTypes, moment_types
from ..common.pointers import load, prefetch, store, write
from ..common.vectors import Number
from .derived import Derivation, DerivedRows, SourceRow, dense_row
from .kernel import plan_tile_reduction
from .moments import StatsArgs, TileMoments, load_partial
from .plan import StripSchedule
from .reduction import TileReduction


@dataclass(frozen=True)
class LaplacianTypes(ReadConfig):
    value: Number


@inline
def _laplacian(
    config: LaplacianTypes, lines: tuple[int, int, int], x: int, left: int, right: int, lanes: int
) -> Any:
    """The Laplacian from element `x` of the middle line. `left` and `right` are its neighbours."""
    pixel, (above, middle, below) = config.pixel, lines
    up = decode(pixel, load(above, x, pixel.bits, lanes), config.value)
    down = decode(pixel, load(below, x, pixel.bits, lanes), config.value)
    before = decode(pixel, load(middle, left, pixel.bits, lanes), config.value)
    after = decode(pixel, load(middle, right, pixel.bits, lanes), config.value)
    centre = decode(pixel, load(middle, x, pixel.bits, lanes), config.value)
    return (up + down) + (before + after) - centre * 4


@inline
def _neighbours(index: int, size: int) -> tuple[int, int]:
    """The steps to the pixel before and the pixel after, which are reflected at the ends."""
    inwards = min(1, size - 1)
    return -1 if index > 0 else inwards, 1 if index < size - 1 else -inwards


@Callback
def _write_laplacians(
    config: LaplacianTypes, plan: StripSchedule, args: int, rows: DerivedRows
) -> None:
    pixel, lanes, stride, channels = config.pixel, config.lanes, rows.stride, plan.channels.size
    size, right = plan.cols.size, rows.left + rows.pixels
    # The lines reach one pixel past each end of the rows, unless the frame ends there.
    before, after = min(1, rows.left), min(1, size - right)
    pixels, margin = before + rows.pixels + after, before * stride
    stop = (pixels - 2) * stride + channels  # of the elements that have both neighbours
    last = max(stride, stop - lanes)
    shortest, room = lanes + 2 * stride, 8 * (plan.line + 2 * stride)
    pitch = plan.rows.frames * pixel.itemsize
    corner = rows.frames + (rows.corner - before * plan.cols.frames) * pixel.itemsize
    for row in range(rows.height):
        at, start = corner + row * rows.step * pitch, row * plan.line - margin
        up, down = _neighbours(rows.top + row * rows.step, plan.rows.size)
        above = SourceRow(at + up * pitch, pixels, plan.cols.frames, channels, 1)
        middle = SourceRow(at, pixels, plan.cols.frames, channels, 1)
        below = SourceRow(at + down * pitch, pixels, plan.cols.frames, channels, 1)
        lines = (
            dense_row(pixel, above, stride, shortest, rows.spare),
            dense_row(pixel, middle, stride, shortest, rows.spare + room),
            dense_row(pixel, below, stride, shortest, rows.spare + 2 * room),
        )
        for slot in range(stride, stop, lanes):
            x = min(slot, last)
            prefetch(lines[2], x + plan.rows.frames, pixel.bits)
            store(
                rows.values, start + x, _laplacian(config, lines, x, x - stride, x + stride, lanes)
            )
        for end, inside in ((0, before), (pixels - 1, after)):
            if not inside:
                back, forth = _neighbours(end, pixels)
                for x in range(end * stride, end * stride + channels):
                    value = _laplacian(config, lines, x, x + back * stride, x + forth * stride, 1)
                    store(rows.values, start + x, value)


@inline
def _finish(config: TileMoments, outs: StatsArgs, index: int, partial: int) -> None:
    used, _, total, squares, _, _ = load_partial(config, partial)
    if not config.pivoted and used > 0:
        # Move the pivot to the integer nearest to the mean, which is exact.
        nearest = math.floor(total / used + 0.5)
        remainder = total - nearest * used
        total, squares = remainder, squares - nearest * (total + remainder)
    variance = (np.float64(squares) - np.float64(total) * total / used) / used
    write(outs.means, index, config.mean, 0.0 if variance < 0 else variance)


@dataclass(frozen=True)
class TileVariance(TileMoments):
    """Writes each tile's population variance where `TileMoments` writes its mean."""

    finish = staticmethod(_finish)
    finish_narrow = staticmethod(TileReduction.finish_narrow)


def _sum_types(dtype: torch.dtype, tile_pixels: int) -> MomentTypes:
    """The types in which the Laplacians of a dtype are summed."""
    pixel, int32, int64 = pixel_of(dtype), types.int32, types.int64
    mean = moment_types(dtype, True).mean
    if not pixel.exact or tile_pixels * (4 * (pixel.highest - pixel.lowest)) ** 2 >= 2**63:
        return replace(moment_types(torch.float64, True), mean=mean)
    if pixel.itemsize == 1:  # a strip's sum, and a column's sum of squares, fit in 32 bits
        return MomentTypes(pixel_of(torch.int16), 16, True, False, int32, int32, int32, int64, mean)
    return MomentTypes(pixel_of(torch.int32), 8, True, False, int64, int64, int64, int64, mean)


def plan_tile_sharpness(
    frames: TensorSpec, mask: TensorSpec | None, tilings: tuple[Tiling, Tiling]
) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """Returns `run(out, frames, mask)`."""
    numbers = _sum_types(frames.dtype, tilings[0].largest * tilings[1].largest)
    value = types.float64 if numbers.pivoted else numbers.pixel.bits
    config = LaplacianTypes(pixel_of(frames.dtype), 64 // numbers.pixel.itemsize, value)
    reduction = TileVariance.of(numbers, mask is not None, derived=True)
    shape = (*frames.shape[:-2], *(tiling.tiles for tiling in tilings))
    out_strides = frames.new_empty(shape, frames.dtype).strides
    derivation = Derivation(_write_laplacians, config, lambda: 0)
    reduce = plan_tile_reduction(reduction, frames, mask, tilings, out_strides, derivation)
    return lambda out, frames, mask: reduce(
        frames, mask, lambda: StatsArgs(0, 0, 0, out.data_ptr())
    )

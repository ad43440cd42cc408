"""`tile_differences`: the tile means of |frames - reference|, or of whether that is large."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numba.core import types
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import TensorSpec, Tiling, dims_of, is_transposed, value_range
from ..common.batches import batch_table, frame_offsets
from ..common.compiler import Callback, Constants
from ..common.dtypes import PixelType, decode, pixel_of
from ..common.moments import moment_types
from ..common.pointers import load, prefetch, store
from ..common.vectors import Number, convert, maximum, minimum
from .derived import Derivation, DerivedRows, SourceRow, dense_row
from .kernel import plan_tile_reduction
from .moments import StatsArgs, TileMoments
from .plan import StripSchedule

# Integer types in which to subtract, each with the type that holds any distance between two values.
_DISTANCE_DTYPES = {
    torch.uint8: torch.uint8,
    torch.int8: torch.uint8,
    torch.uint16: torch.uint16,
    torch.int16: torch.uint16,
}


@dataclass(frozen=True)
class DifferenceTypes(Constants):
    frames: PixelType
    reference: PixelType
    common: Number  # holds the values of both
    distance: Number
    exact: bool
    thresholded: bool
    lanes: int


class DifferenceArgs(NamedTuple):
    reference: int  # an address
    batch: NDArray[np.int64]  # its batch dimensions, in the order of the output's
    row_stride: int
    pixel_stride: int
    tiles: int  # in a frame
    threshold: float


@Callback
def _write_differences(
    config: DifferenceTypes, plan: StripSchedule, args: DifferenceArgs, rows: DerivedRows
) -> None:
    one, other, lanes = config.frames, config.reference, config.lanes
    pixels, stride, channels = rows.pixels, rows.stride, plan.channels.size
    # The output is contiguous, so an offset in it tells which frame or channel is meant.
    corner = frame_offsets(args.batch, rows.out // args.tiles)[0]
    channel_stride = frame_offsets(args.batch, plan.channels.out // args.tiles)[0]
    corner += rows.top * args.row_stride + rows.left * args.pixel_stride
    width = max(lanes, (pixels - 1) * stride + channels)
    threshold = config.distance(args.threshold)
    for row in range(rows.height):
        at = rows.frames + (rows.corner + row * rows.step * plan.rows.frames) * one.itemsize
        source = SourceRow(at, pixels, plan.cols.frames, channels, 1)
        frames = dense_row(one, source, stride, lanes, rows.spare)
        at = args.reference + (corner + row * rows.step * args.row_stride) * other.itemsize
        source = SourceRow(at, pixels, args.pixel_stride, channels, channel_stride)
        reference = dense_row(other, source, stride, lanes, rows.spare + 8 * plan.line)
        for slot in range(0, width, lanes):
            x = min(slot, width - lanes)
            prefetch(frames, x + plan.rows.frames, one.bits)
            prefetch(reference, x + args.row_stride, other.bits)
            a = decode(one, load(frames, x, one.bits, lanes), config.common)
            b = decode(other, load(reference, x, other.bits, lanes), config.common)
            apart = maximum(a, b) - minimum(a, b) if config.exact else maximum(a - b, b - a)
            distance = convert(apart, config.distance)
            if config.thresholded:
                store(rows.values, row * plan.line + x, convert(distance > threshold, types.uint8))
            else:
                store(rows.values, row * plan.line + x, distance)


def _difference_types(
    frames: torch.dtype, reference: torch.dtype, thresholded: bool
) -> tuple[DifferenceTypes, torch.dtype]:
    """The types in which two dtypes are subtracted, and the dtype of their distance."""
    pixels = pixel_of(frames), pixel_of(reference)
    ends = *value_range(frames), *value_range(reference)
    for common, distance in _DISTANCE_DTYPES.items():
        lowest, highest = value_range(common)
        if lowest <= min(ends) and max(ends) <= highest:
            numbers = pixel_of(common).bits, pixel_of(distance).bits
            lanes = 64 // common.itemsize
            return DifferenceTypes(*pixels, *numbers, True, thresholded, lanes), distance
    # This also serves uint16 against a signed type, whose sums are exact in float64.
    config = DifferenceTypes(*pixels, types.float64, types.float64, False, thresholded, 16)
    return config, torch.float64


def plan_tile_differences(
    frames: TensorSpec,
    reference: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    threshold: float | None,
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], None]:
    """Returns `run(out, frames, reference, mask)`."""
    config, distance = _difference_types(frames.dtype, reference.dtype, threshold is not None)
    limit = float(min(threshold or 0, value_range(distance)[1]))
    mean = types.float64 if torch.float64 in (frames.dtype, reference.dtype) else types.float32
    numbers = replace(
        moment_types(distance if threshold is None else torch.uint8, False), mean=mean
    )
    reduction = TileMoments.of(numbers, mask is not None, derived=True)

    grid = [tiling.tiles for tiling in tilings]
    out_strides = frames.new_empty((*frames.shape[:-2], *grid), frames.dtype).strides
    *batch, down, across = dims_of(frames.shape, reference.strides, None, out_strides)
    if is_transposed(*dims_of(frames.shape, frames.strides, None, out_strides)[-2:]):
        down, across = across, down
    fixed = batch_table(batch), down.frames, across.frames, math.prod(grid), limit
    derivation = Derivation(
        _write_differences, config, lambda reference: DifferenceArgs(reference.data_ptr(), *fixed)
    )
    reduce = plan_tile_reduction(reduction, frames, mask, tilings, out_strides, derivation)
    return lambda out, frames, reference, mask: reduce(
        frames, mask, lambda: StatsArgs(0, 0, 0, out.data_ptr()), reference
    )

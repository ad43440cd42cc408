"""Brings all frames of a few pixels into scratch at once, calls an op, and puts its results away.

Pixels are numbered in the order in which the frames hold them, and a *patch* is a range of those
numbers. The walk knows bytes only, so it is compiled once for all ops and dtypes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...core.layout import TensorSpec, ceil_div
from ..common.compiler import Callback, Kernel, NoConstants
from ..common.copies import Block, copier
from ..common.pointers import address_of, call
from ..common.threads import run_shared
from ..tiles.plan import CACHE_LINE
from .clipping import Clipping
from .keys import Keying

Run = Callable[[Tensor, Tensor, Tensor | None], None]

PATCH_BYTES = 2**18  # of values, flags and results
MIN_RUN_BYTES = 256  # read from one frame at a time, for which a patch grows beyond that
MAX_PATCH_BYTES = 2**24  # unless a single pixel takes more

_SIZE, _STRIDE = range(2)  # the fields of `_Place.axes`


class Patch(NamedTuple):
    """What an op gets. Rows have room for whole vectors, and the op may overwrite them.

    It may also read the element before and after each row.
    """

    pixels: int
    frames: int
    values: int  # addresses
    flags: int  # or 0
    results: int
    scratch: int  # the op's own
    pitch: int  # elements between rows: of a frame each, or of a pixel each if `Op.by_pixel`
    flag_pitch: int


class Settings(NamedTuple):
    """Handed to the op as they are."""

    network: NDArray[np.uint16]
    clipping: Clipping


class Op(NamedTuple):
    body: Callback[Any, [Patch, Settings]]
    how: Keying
    by_pixel: bool  # whether vectors run through one pixel's frames, instead of across pixels
    scratch_bytes: int
    cost: int  # of a value, counted in elements of a plain sum


class _Place(NamedTuple):
    """How one tensor lies, and how its part of a patch does in scratch. Strides count elements."""

    axes: NDArray[np.int64]  # of the pixels, innermost first; at least two
    frames: int  # 0 for a mask that is absent
    time: int
    itemsize: int
    copy: int  # the address of its `copier`
    offset: int  # in scratch, in bytes
    staged_time: int
    staged_pixel: int


class _Walk(NamedTuple):
    places: tuple[_Place, ...]  # frames, mask, out
    patch: Patch  # the largest, with offsets in scratch for addresses
    op: int


@Kernel
def _walk_patches(
    _: NoConstants,
    walk: _Walk,
    settings: Settings,
    tensors: tuple[int, int, int],
    buffer: NDArray[np.uint8],
    first_pixel: int,
    end_pixel: int,
) -> None:
    scratch = (address_of(buffer) + 2 * CACHE_LINE - 1) & -CACHE_LINE  # a spare line comes first
    most, frames, values, flags, results, own, pitch, flag_pitch = walk.patch
    flags = scratch + flags if walk.places[1].frames else 0
    for start in range(first_pixel, end_pixel, most):
        pixels = min(most, end_pixel - start)
        for tensor in range(3):
            place, outward = walk.places[tensor], tensor == 2
            if outward:
                addresses = scratch + values, flags, scratch + results, scratch + own
                call(walk.op, Patch(pixels, frames, *addresses, pitch, flag_pitch), settings)
            axes, size, step = place.axes, place.itemsize, place.staged_pixel
            length, stride, row_stride = axes[0, _SIZE], axes[0, _STRIDE], axes[1, _STRIDE]
            done = 0
            while place.frames and done < pixels:
                home, rest = tensors[tensor], start + done
                for axis in range(len(axes)):
                    home += rest % axes[axis, _SIZE] * axes[axis, _STRIDE] * size
                    rest //= axes[axis, _SIZE]
                staged = scratch + place.offset + done * step * size

                # Take part of a row, or as many whole ones as step evenly.
                width, rows = min(length - (start + done) % length, pixels - done), 1
                if width == length:
                    row = (start + done) // length % axes[1, _SIZE]
                    rows = min(axes[1, _SIZE] - row, (pixels - done) // length)
                done += rows * width

                # A copy has two dimensions, so this loop takes the shorter of time and rows.
                inner = place.frames, place.time, place.staged_time
                outer = rows, row_stride, width * step
                if rows > place.frames:
                    inner, outer = outer, inner
                for index in range(outer[0]):
                    there = Block(home + index * outer[1] * size, inner[1], stride)
                    here = Block(staged + index * outer[2] * size, inner[2], step)
                    target, source = (there, here) if outward else (here, there)
                    call(place.copy, target, source, inner[0], width)


def _axes(sizes: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> NDArray[np.int64]:
    """Dimensions in the given order, with those that step evenly joined."""
    merged: list[list[int]] = []
    for dim in order:
        if merged and strides[dim] == math.prod(merged[-1]):
            merged[-1][_SIZE] *= sizes[dim]
        else:
            merged.append([sizes[dim], strides[dim]])
    return np.array(merged + [[1, 0]] * (2 - len(merged)), np.int64)


def plan_patches(op: Op, settings: Settings, frames: TensorSpec, mask: TensorSpec | None) -> Run:
    """A function of a contiguous `out`, and `frames` and `mask` that lie as these do."""
    (count, *shape), (time, *strides) = frames.shape, frames.stride()
    mask_time, *mask_strides = [0] * len(frames.shape) if mask is None else mask.stride()
    out_strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    moving = (dim for dim in reversed(range(len(shape))) if shape[dim] > 1)
    order = sorted(moving, key=lambda dim: strides[dim] or math.inf)

    pixels, lanes = math.prod(shape), op.how.lanes
    itemsize, result_size = frames.itemsize, op.how.result.bitwidth // 8
    # A mask that all frames share is one row, where rows are frames.
    mask_frames = 0 if mask is None else count if mask_time or op.by_pixel else 1
    pixel_bytes, unit = count * itemsize + mask_frames + result_size, 1 if op.by_pixel else lanes
    width = max(PATCH_BYTES // pixel_bytes, MIN_RUN_BYTES // itemsize)
    width = max(min(width, MAX_PATCH_BYTES // pixel_bytes) // unit, 1) * unit
    width = min(width, ceil_div(pixels, unit) * unit)

    # An odd number of vectors keeps a column out of a single set of the cache.
    pitch = (ceil_div(count if op.by_pixel else width, lanes) | 1) * lanes
    flag_pitch = pitch if mask_frames > 1 or op.by_pixel else 0
    rows, flag_rows = (width, width * bool(mask_frames)) if op.by_pixel else (count, mask_frames)
    sizes = rows * pitch * itemsize, flag_rows * pitch, width * result_size, op.scratch_bytes
    flags, results, own, scratch_bytes = np.cumsum(
        [ceil_div(size, CACHE_LINE) * CACHE_LINE for size in sizes]
    ).tolist()

    def place(strides: list[int], frames: int, time: int, size: int, offset: int) -> _Place:
        staged = (1, pitch) if op.by_pixel else (pitch, 1)
        copy = copier(size) if frames else 0
        return _Place(_axes(shape, strides, order), frames, time, size, copy, offset, *staged)

    places = (
        place(strides, count, time, itemsize, 0),
        place(mask_strides, mask_frames, mask_time, 1, flags),
        place(out_strides, 1, 0, result_size, results)._replace(staged_pixel=1),
    )
    patch = Patch(width, count, 0, flags, results, own, pitch, flag_pitch)
    walk = _Walk(places, patch, op.body.address(op.how, patch, settings))
    walk_patches = _walk_patches.bind(NoConstants())

    def run(out: Tensor, frames: Tensor, mask: Tensor | None) -> None:
        def walk_share(start: int, stop: int) -> None:
            tensors = frames.data_ptr(), 0 if mask is None else mask.data_ptr(), out.data_ptr()
            scratch = np.empty(scratch_bytes + 2 * CACHE_LINE, np.uint8)
            walk_patches(walk, settings, tensors, scratch, start * unit, min(stop * unit, pixels))

        run_shared(walk_share, ceil_div(pixels, unit), pixels * count * op.cost)

    return run

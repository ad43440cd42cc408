"""Copies pixels to scratch memory where vectors cannot read them in place."""

from dataclasses import dataclass

from numba.core import types

from ...core.layout import TensorSpec
from ..common.compiler import Callback, Constants
from ..common.pointers import copy_bytes, load_every, read, store, write
from ..common.vectors import Number


@dataclass(frozen=True)
class StagedPixel(Constants):
    bits: Number
    itemsize: int
    lanes: int


@Callback
def _stage(pixel: StagedPixel, target: int, source: int, stride: int, count: int) -> None:
    """Copy `count` pixels that lie `stride` apart, so that they follow each other."""
    if stride == 1:
        copy_bytes(target, source, count * pixel.itemsize)
        return
    done = 0
    # A vector also reads the gap after its last pixel, so it must not hold the row's last one.
    while 2 <= stride <= 4 and count > pixel.lanes and done < count - 1:
        done = min(done, count - 1 - pixel.lanes)
        if stride == 2:
            store(target, done, load_every(source, 2 * done, pixel.bits, pixel.lanes, 2))
        elif stride == 3:
            store(target, done, load_every(source, 3 * done, pixel.bits, pixel.lanes, 3))
        else:
            store(target, done, load_every(source, 4 * done, pixel.bits, pixel.lanes, 4))
        done += pixel.lanes
    while done < count:
        write(target, done, pixel.bits, read(source, done * stride, pixel.bits))
        done += 1


def stager(frames: TensorSpec) -> int:
    """The address of `stage(target, source, stride, count)` for these frames' pixels."""
    size = frames.itemsize
    pixel = StagedPixel(types.Integer.from_bitwidth(8 * size), size, 16 // size)
    return _stage.address(pixel, 0, 0, 0, 0)


def end_of(frames: TensorSpec) -> int:
    """The offset just past the last element. No vector may be read from beyond it."""
    return 1 + sum((n - 1) * step for n, step in zip(frames.shape, frames.strides, strict=True))

"""Lets a tile reduction add up values that are derived from the pixels, such as differences.

The values of a group of rows are written to scratch, where they stay in cache. The function that
writes them is compiled apart from the reduction, so each can be reused with many of the other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..common.compiler import Callback, Constants, inline
from ..common.dtypes import PixelType
from ..common.pointers import read, write
from .plan import StripSchedule


class DerivedRows(NamedTuple):
    """A group of rows whose values are wanted."""

    frames: int  # an address
    corner: int  # the group's first element, counted from there
    out: int  # the element of the outputs at which its frame starts
    top: int  # the rows are `top`, `top + step` and so on
    step: int
    height: int
    left: int  # in pixels
    pixels: int
    stride: int  # values from one pixel to the next; those after its channels are ignored
    values: int  # the address to write to; rows are `StripSchedule.line` values apart
    spare: int  # the address of `StripBuffers.spare`


class Derivation(NamedTuple):
    """A function `(config, StripSchedule, args, DerivedRows)` that writes the rows' values."""

    function: Callback[Any, ...]
    config: Constants
    make_args: Callable[..., Any]  # from the tensors that it reads besides the frames

    def bind(self, plan: StripSchedule) -> Callable[..., tuple[int, Any]]:
        """Returns a function from those tensors to the address to call and the `args` to pass."""
        example = DerivedRows(*[0] * len(DerivedRows._fields))
        find = functools.partial(self.function.address, self.config, plan)
        address = 0

        def derive(*others: Tensor) -> tuple[int, Any]:
            nonlocal address
            args = self.make_args(*others)
            address = address or find(args, example)
            return address, args

        return derive


class SourceRow(NamedTuple):
    """Part of a row of a tensor. Strides count elements."""

    address: int
    pixels: int
    pixel_stride: int
    channels: int
    channel_stride: int


@inline
def dense_row(pixel: PixelType, row: SourceRow, stride: int, shortest: int, spare: int) -> int:
    """The address of the row with its pixels `stride` elements apart and its channels adjacent.

    That is a copy at `spare` if the row lies otherwise, or has fewer than `shortest` elements.
    """
    address, pixels, pixel_stride, channels, channel_stride = row
    alike = pixel_stride == stride and (channels == 1 or channel_stride == 1)
    if alike and (pixels - 1) * stride + channels >= shortest:
        return address
    for channel in range(channels):
        for x in range(pixels):
            value = read(address, x * pixel_stride + channel * channel_stride, pixel.bits)
            write(spare, x * stride + channel, pixel.bits, value)
    return spare

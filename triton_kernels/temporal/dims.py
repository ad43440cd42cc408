"""Reduces the shapes and strides of a stack, its mask and its target to five dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchframes.core.layout import MAX_PIXEL_STRIDE, UNIT, Dim, TensorSpec, merge_dims, stack_dims

FRAMES, MASK, OUT = 1, 2, 3  # the fields of `Dim` that hold their strides
UNSHIFTED = -1


class StackDims(NamedTuple):
    """A block spans `rows` and `cols`, with all `channels` of each column."""

    time: Dim
    outer: Dim
    rows: Dim  # where the target or the mask is densest, if the frames are not
    cols: Dim  # where the frames are densest, but for their channels
    channels: Dim
    extra: tuple[Dim, ...]  # one launch for each index
    shifts: tuple[int, int, int]  # the column of `shifts` that moves outer, rows and cols

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.time, self.outer, self.rows, self.cols, self.channels

    @property
    def width(self) -> int:
        return self.cols.size * self.channels.size

    @property
    def shifted(self) -> bool:
        return max(self.shifts) != UNSHIFTED

    def with_strides(self, tensor: int, strides: Sequence[int]) -> "StackDims":
        """The same with another tensor's strides. Every launch uses that one from its start."""
        name = Dim._fields[tensor]
        time, outer, rows, cols, channels = (
            dim._replace(**{name: stride}) for dim, stride in zip(self.dims, strides, strict=True)
        )
        extra = tuple(dim._replace(**{name: 0}) for dim in self.extra)
        return StackDims(time, outer, rows, cols, channels, extra, self.shifts)


def spacing(dim: Dim, tensor: int) -> float:
    """The stride, or infinity where the dimension does not move in the tensor."""
    return dim[tensor] if dim.size > 1 and dim[tensor] else torch.inf


def describe_stack(
    frames: TensorSpec, mask: TensorSpec | None, out: TensorSpec, shifted: bool
) -> StackDims:
    """`mask` has the frames' shape. `out` has one frame's, or a time dimension of its own."""
    time, *space = stack_dims(frames, mask, out)
    left = [(dim, UNSHIFTED) for dim in merge_dims(space[:-2] if shifted else space)]
    left += [(space[-2], 0), (space[-1], 1)] if shifted else []

    def densest(tensor: int) -> tuple[Dim, int]:
        return min(left, key=lambda axis: spacing(axis[0], tensor), default=(UNIT, UNSHIFTED))

    def take(axis: tuple[Dim, int]) -> tuple[Dim, int]:
        if axis in left:
            left.remove(axis)
        return axis

    channels, cols = UNIT, take(densest(FRAMES))
    if left and cols[0].size <= MAX_PIXEL_STRIDE and cols[1] == UNSHIFTED:
        channels, cols = cols[0], take(densest(FRAMES))
    transposed = [
        tensor
        for tensor in (OUT, MASK)
        if spacing(densest(tensor)[0], tensor)
        < min(spacing(cols[0], tensor), spacing(channels, tensor))
    ]
    rows = take(densest(transposed[0] if transposed else FRAMES))
    # A shifted dimension cannot be left to separate launches.
    left.sort(key=lambda axis: (axis[1], axis[0].size))
    if len(left) > 1 and left[-2][1] != UNSHIFTED:
        left[-2], rows = rows, left[-2]
    outer = left.pop() if left else (UNIT, UNSHIFTED)
    extra = tuple(dim for dim, _ in left)
    return StackDims(
        time, outer[0], rows[0], cols[0], channels, extra, (outer[1], rows[1], cols[1])
    )

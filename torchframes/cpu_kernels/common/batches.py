"""Finds a frame in a batch that has any number of dimensions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...core.layout import UNIT, Dim
from .compiler import inline


def batch_table(dims: Sequence[Dim]) -> NDArray[np.int64]:
    """The batch dimensions as an array with one `Dim` in each row, innermost first."""
    return np.array(dims[::-1] or [UNIT], np.int64)


@inline
def frame_offsets(batch: NDArray[np.int64], frame: int) -> tuple[int, int, int]:
    """The element at which a frame starts in the frames, the mask and the output."""
    frames = mask = out = 0
    for dim in range(len(batch)):
        frame, index = divmod(frame, batch[dim, 0])
        frames += index * batch[dim, 1]
        mask += index * batch[dim, 2]
        out += index * batch[dim, 3]
    return frames, mask, out

"""The bins of a histogram, which every device must draw in the same places."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


def compares_in_float32(dtype: torch.dtype) -> bool:
    """Whether limits are rounded to float32 before pixels are compared with them, as in NumPy."""
    return dtype.is_floating_point and dtype.itemsize <= 4


class Bins(NamedTuple):
    """Bin i holds the values from edge i up to edge i + 1. Only the last includes its upper edge.

    Kernels guess a value's nearest edge by arithmetic and then compare the value with that edge.
    The op refuses bins so narrow that rounding could move the guess by half a bin.
    """

    number: int
    low: float
    high: float

    @property
    def width(self) -> float:
        return (self.high - self.low) / self.number

    def edges(self, dtype: torch.dtype) -> NDArray[np.floating]:
        """Those of `numpy.histogram` for frames of `dtype`: `i * width + low`, then `high`."""
        edges = np.linspace(self.low, self.high, self.number + 1)
        return edges.astype(np.float32) if compares_in_float32(dtype) else edges

    @property
    def shift(self) -> int | None:
        """The s for which an integer's bin is `(value - low) >> s`, if there is one below 17."""
        shift = int(self.width).bit_length() - 1
        is_whole = self.low == int(self.low) and abs(self.low) <= 2**16 and 0 <= shift <= 16
        return shift if is_whole and self.high == self.low + (self.number << shift) else None

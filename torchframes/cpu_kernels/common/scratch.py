"""Lays out scratch memory: the temporary bytes that each thread of a kernel has to itself."""

import numpy as np
from numpy.typing import NDArray

from ...core.layout import ceil_div
from .compiler import inline
from .pointers import address_of

CACHE_LINE = 64  # bytes


class ScratchAllocator:
    """Gives each buffer an offset from `aligned_address(scratch)`, on a cache line of its own."""

    def __init__(self) -> None:
        self._end = 0

    def reserve(self, nbytes: int) -> int:
        start = self._end
        self._end += ceil_div(nbytes, CACHE_LINE) * CACHE_LINE
        return start

    @property
    def nbytes(self) -> int:
        """The size to allocate. It allows for alignment, and no buffer reaches its last byte."""
        return self._end + CACHE_LINE


@inline
def aligned_address(scratch: NDArray[np.uint8]) -> int:
    address: int = (address_of(scratch) + CACHE_LINE - 1) & -CACHE_LINE
    return address


def odd_pitch(elements: int, lanes: int) -> int:
    """Round a row up to an odd number of vectors, so that a column spreads over the cache sets."""
    return (ceil_div(elements, lanes) | 1) * lanes

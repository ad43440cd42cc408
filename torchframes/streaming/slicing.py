"""Reads a chunked array, such as Zarr's, h5py's or Dask's, in slices that follow its chunks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

SLICE_BYTES = 2**24  # Small chunks are read together, since each read has a fixed cost.
CACHED_SLICE_BYTES = 2**20  # h5py's fixed cost is small, so its slices can stay in the cache.
MOST_SLICE_BYTES = 2**28  # Chunks whose frames take more than this are decoded more than once.


class SlicedArray:
    """The array's frames. Its own iterator would decode a chunk anew for each frame in it."""

    is_decoded = True  # Tells streaming to copy on one core, and leave the others to the decoder

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def _slices(self) -> Iterator[slice]:
        frame_bytes = max(1, math.prod(self._array.shape[1:]) * self._array.dtype.itemsize)
        depth = self._array.chunks[0] if self._array.chunks else 1
        # Dask gives the length of each chunk, and the others one length for all.
        ends = itertools.accumulate(depth if isinstance(depth, tuple) else itertools.repeat(depth))
        start, length, most = 0, len(self), max(1, MOST_SLICE_BYTES // frame_bytes)
        nbytes = CACHED_SLICE_BYTES if hasattr(self._array, "read_direct") else SLICE_BYTES
        while start < length:
            least = min(length, start + max(1, nbytes // frame_bytes))
            end = min(length, next(end for end in ends if end >= least))
            yield from (slice(at, min(end, at + most)) for at in range(start, end, most))
            start = end

    def __iter__(self) -> Iterator[Any]:
        for part in self._slices():
            frames = np.asanyarray(self._array[part])
            yield from (frames[n, ...] for n in range(len(frames) - 1))
            is_large = len(frames) > 1 and frames.nbytes > CACHED_SLICE_BYTES
            last = frames[-1, ...].copy() if is_large else frames[-1, ...]
            del frames  # so that the frame in the caller's hands does not keep a slice alive
            yield last


def as_iterable(source: Any) -> Any:
    """A chunked array as an iterable of frames. Any other source is returned as it is."""
    if not hasattr(source, "chunks") or not isinstance(getattr(source, "dtype", None), np.dtype):
        return source
    if not source.shape:
        raise ValueError("a source needs a first dimension to cut along, but this is a scalar")
    if any(map(math.isnan, source.shape)):
        raise ValueError(f"source has the shape {source.shape}; call its compute_chunk_sizes()")
    return SlicedArray(source)

"""Compares the length that a header declares for an array with the bytes that are there."""

import math

from .axes import Axes
from .flat import FlatArray
from .reader import Reader


def whole_part(reader: Reader, stored: FlatArray, axes: Axes, size: int) -> FlatArray:
    """The array up to a cut, which is marked. `size` is that of the unzipped file."""
    shape, time = stored.shape, axes.time
    nbytes = math.prod(shape) * stored.dtype.itemsize
    if stored.offset + nbytes <= size:
        return stored
    cause = f"its header needs {stored.offset + nbytes:,} bytes, but it has {size:,}"
    if time is None or math.prod(shape[:time]) > 1:  # every frame reaches into the lost part
        raise reader.error(f"truncated: {cause}")
    count = max(0, size - stored.offset) * shape[time] // nbytes
    reader.mark_cut(count, cause)
    return stored._replace(shape=(*shape[:time], count, *shape[time + 1 :]))

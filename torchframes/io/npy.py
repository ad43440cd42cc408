"""NumPy's .npy files, memory-mapped."""

import io
import math
from pathlib import Path

import numpy as np

from .axes import Axes, Axis, Selection
from .reader import Array, Reader

MOST_HEADER_BYTES = 2**16  # NumPy allocates as many as a header states before it refuses them


class NpyReader(Reader):
    format, kind = "npy", "a .npy file"

    def __init__(
        self,
        path: Path,
        max_frame_bytes: int,
        *,
        axis: Axis | None = None,
        select: Selection = None,
        layout: str | None = None,
    ) -> None:
        super().__init__(path, max_frame_bytes)
        with self.path.open("rb") as disk, io.BytesIO(disk.read(MOST_HEADER_BYTES)) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            shape, self._is_fortran, self._stored_dtype = (
                np.lib.format.read_array_header_1_0(file)
                if is_first_version
                else np.lib.format.read_array_header_2_0(file)
            )
            self._offset, self._stored_shape = file.tell(), shape
        self._axes = Axes(self.name, shape, "", axis, select, layout)
        self.describe_axes(self._axes, self._stored_dtype)
        size, end = self.path.stat().st_size, self._offset + math.prod(shape) * self.dtype.itemsize
        if size > end:
            raise self.error(
                f"damaged, or it holds several arrays: {size - end:,} bytes follow the first"
            )
        if size < end:
            # Whole frames come before the cut only if time is the outermost axis in the file.
            time, count = self._axes.time or 0, self._axes.count
            is_first = math.prod(shape[time + 1 :] if self._is_fortran else shape[:time]) == 1
            whole = (size - self._offset) * count // (end - self._offset) if is_first else 0
            self.mark_cut(whole, f"its header needs {end:,} bytes, but it has {size:,}")
            self._stored_shape = (*shape[:time], whole, *shape[time + 1 :])

    def mapped(self) -> Array:
        dtype, offset, shape = self._stored_dtype, self._offset, self._stored_shape
        stored = np.memmap(self.path, dtype, "r", offset, shape, "F" if self._is_fortran else "C")
        return self._axes.view(stored)


READER = NpyReader

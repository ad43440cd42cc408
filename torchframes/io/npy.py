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
        with self.path.open("rb") as whole, io.BytesIO(whole.read(MOST_HEADER_BYTES)) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            shape, self._is_fortran, self._stored_dtype = (
                np.lib.format.read_array_header_1_0(file)
                if is_first_version
                else np.lib.format.read_array_header_2_0(file)
            )
            self._offset, self._stored_shape = file.tell(), shape
        self._axes = Axes(self.name, shape, "", axis, select, layout)
        self.describe_axes(self._axes, self._stored_dtype)
        self._check_whole()

    def _check_whole(self) -> None:
        end = self._offset + math.prod(self._stored_shape) * self.dtype.itemsize
        self.check_holds(end)
        if extra := self.path.stat().st_size - end:
            raise self.error(
                f"damaged, or it holds several arrays: {extra:,} bytes follow the first"
            )

    def mapped(self) -> Array:
        self._check_whole()
        dtype, offset, shape = self._stored_dtype, self._offset, self._stored_shape
        stored = np.memmap(self.path, dtype, "r", offset, shape, "F" if self._is_fortran else "C")
        return self._axes.view(stored)


READER = NpyReader

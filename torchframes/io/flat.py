"""An array that lies in C order in a file, which may be gzipped as a whole."""

import gzip
import math
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from .axes import Axes
from .pieces import frames_from_planes
from .reader import Array, Frame, frames_from_map


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def open_unzipped(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


def unzipped_size(path: Path) -> int:
    """This reads a gzipped file through, and so verifies its checksum."""
    with open_unzipped(path) as file:
        return file.seek(0, os.SEEK_END)


class FlatArray(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_gzipped: bool = False

    def mapped(self, axes: Axes) -> Array | None:
        if self.is_gzipped:
            return None
        return axes.view(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))

    def read(self, axes: Axes, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if (frames := self.mapped(axes)) is not None:
            yield from frames_from_map(frames, numbers)
            return
        outer, plane = self.shape[:-2], self.shape[-2:]
        nbytes = math.prod(plane) * self.dtype.itemsize
        with gzip.open(self.path) as file:

            def read_plane(number: int) -> Array:
                file.seek(self.offset + number * nbytes)
                return np.frombuffer(file.read(nbytes), self.dtype).reshape(plane)

            yield from frames_from_planes(axes, numbers, outer, read_plane)

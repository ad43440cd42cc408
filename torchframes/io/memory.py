"""A file that is given as bytes or as a file object, and not by its path."""

import dataclasses
import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from .errors import FileError, blaming

LONGEST_PATH = 4096  # bytes, on Linux


@dataclasses.dataclass(frozen=True)
class MemoryFile:
    """Opens as a `Path` does. Each open file has its own position, and all share the bytes."""

    name: str
    data: bytes = dataclasses.field(repr=False)

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.data)


Source = Path | MemoryFile


def size_of(source: Source) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source.data)


def is_data(given: Any) -> bool:
    """Whether it is a file's bytes, since `bytes` can be a path too."""
    if not isinstance(given, bytes):
        return isinstance(given, (bytearray, memoryview))
    # Nearly every video has a NUL, which no path has. A y4m may have no more than a line break.
    is_unlike_path = len(given) > LONGEST_PATH or re.search(rb"[\0-\x1f]", given) is not None
    return is_unlike_path and not os.path.lexists(given)


def load(file: Any, name: str) -> MemoryFile:
    """Leaves the position as it was. Loops and forked workers could not share the file itself."""
    try:
        can_seek = file.seekable()
    except AttributeError:  # as from a member of a tar file that is read as a stream
        can_seek = False
    if not can_seek:
        advice = "for raw frames pass their shape, and for a video its bytes"
        raise FileError(name, f"it cannot seek; {advice}")
    with blaming(name, "a video"):
        position = file.tell()
        has_size = file.seek(0, os.SEEK_END) != 0  # a device has none, and may never end
        file.seek(0)
        data = bytes(file.read()) if has_size else b""
        file.seek(position)
    return MemoryFile(name, data)

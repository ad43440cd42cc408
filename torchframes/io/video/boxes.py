"""The boxes that MP4 and QuickTime files are made of."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple


class Box(NamedTuple):
    kind: bytes
    start: int  # of its data
    end: int


def boxes(file: BinaryIO, position: int, end: int) -> Iterator[Box]:
    while position + 8 <= end:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        header = 16 if length == 1 else 8
        length = long_length if length == 1 else length or end - position  # 0 is "to the end"
        if length < header:
            return
        yield Box(kind, position + header, position + length)
        position += length


def inside(file: BinaryIO, parent: Box, *kinds: bytes) -> list[Box]:
    if not kinds:
        return [parent]
    children = boxes(file, parent.start, parent.end)
    matches = [box for box in children if box.kind == kinds[0] and box.end <= parent.end]
    return [found for box in matches for found in inside(file, box, *kinds[1:])]


def contents(file: BinaryIO, parent: Box, *kinds: bytes, limit: int = 64) -> bytes:
    """Zeros stand for what is missing."""
    for box in inside(file, parent, *kinds):
        file.seek(box.start)
        return file.read(min(limit, box.end - box.start)).ljust(64, b"\0")
    return bytes(64)


def field(data: bytes, short: str, long: str) -> int:
    """Version 1 of a box has 64-bit times."""
    return int(struct.unpack_from(long if data[0] else short, data)[0])

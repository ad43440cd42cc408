"""Finds a cut file from the lengths that its container states. FFmpeg reads up to the cut."""

import struct
from typing import BinaryIO

from ..memory import Source, size_of
from .matroska import segment_end
from .mp4 import boxes_end

FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide")
TRANSPORT_PACKETS = ((188, 0), (192, 4), (204, 0))  # size, and where its sync byte lies


def _flv_end(file: BinaryIO, size: int) -> int:
    """Each tag states its length at both ends, so the last one can be checked from behind."""
    file.seek(max(0, size - 4))
    length = int.from_bytes(file.read(4), "big")
    file.seek(max(0, size - 3 - length))
    return size if int.from_bytes(file.read(3), "big") + 11 == length else size + 1


def _riff_end(file: BinaryIO, size: int) -> int:
    """AVI, which past 1 GiB is a row of RIFF chunks."""
    position = end = 0
    while position + 8 <= size:
        file.seek(position)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind != b"RIFF" or length == 2**32 - 1:  # written to a pipe, so never filled in
            break
        end = position + 8 + length
        position = end + length % 2
    return end


def stated_size(source: Source) -> int:
    """How many bytes the file must at least have, or 0 if its container does not say."""
    size = size_of(source)
    with source.open("rb") as file:
        head = file.read(1024)
        if head[4:8] in FIRST_BOXES:
            return boxes_end(file, size)
        if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
            return _riff_end(file, size)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return segment_end(file) or 0
        if head.startswith(b"FLV\x01"):
            return _flv_end(file, size)
    for packet, sync in TRANSPORT_PACKETS:
        if head[sync::packet][:4] == b"GGGG":
            return size + -size % packet
    return 0

"""Finds a cut file by the length that its header states, since FFmpeg just reads up to the cut."""

import re
import struct
from typing import BinaryIO

from ..memory import Source, size_of

TRANSPORT_PACKETS = ((188, 0), (192, 4), (204, 0))  # size, and where its sync byte lies
FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide")
SEGMENT = b"\x18\x53\x80\x67"
# How more frames would begin after the last packet. A live recording shows a cut in no other way.
MORE_FRAMES = {
    "matroska": rb"[\xa0\xa3]|\x1f\x43\xb6\x75.{2,24}[\xa0\xa3]",
    "avi": rb"\0?\d\d(dc|db|wb)(?!\0{4})",
    "yuv4mpegpipe": rb".",
}
# What may follow Matroska's last block: its alpha, padding, cues, tags, or another such element.
CLOSING = rb".{0,56}(\Z|\x75\xa1|\xec|\x1c\x53\xbb|\x12\x54\xc3|\x11\x4d\x9b|\x19\x41|\x10\x43)"


def _stated_size(file: BinaryIO, size: int) -> int:
    head, end = file.read(1024), 0
    if head[4:8] in FIRST_BOXES:
        # Cameras append data of their own, so only the boxes that hold or precede frames count.
        while len(head) >= 8 and head[4:8] in (*FIRST_BOXES, b"moof", b"mfra", b"sidx", b"uuid"):
            length, kind, long_length = struct.unpack_from(">I4sQ", head.ljust(16))
            end += max(8, long_length if length == 1 else length or size - end)
            file.seek(min(end, size))
            if not (head := file.read(16)) and kind in (b"moof", b"styp"):
                return end + 8
    elif head.startswith(b"RIFF"):  # AVI has such a chunk for each GiB
        while head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:  # as written to a pipe
            end += end % 2 + 8 + int.from_bytes(head[4:8], "little")
            file.seek(end + end % 2)
            head = file.read(8)
    elif head.startswith(b"\x1a\x45\xdf\xa3") and (rest := head.partition(SEGMENT)[2]):
        width = 9 - rest[0].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(rest[:width], "big") & unknown
        end = 0 if length == unknown else len(head) - len(rest) + width + length
    elif head.startswith(b"FLV\x01"):  # a tag states its length at both ends
        file.seek(size - 4)
        length = int.from_bytes(file.read(4), "big")
        file.seek(max(0, size - 3 - length))
        end = size + (int.from_bytes(file.read(3), "big") + 11 != length)
    else:
        sizes = (n for n, sync in TRANSPORT_PACKETS if head[sync::n][:4] == b"GGGG")
        end = size + -size % next(sizes, 1)
    return end


def find_cut(
    source: Source, container: str = "", last_byte: int | None = None, ends_early: bool = False
) -> str | None:
    """`last_byte` is where the packets of all streams end, and `ends_early` is by the duration."""
    size = size_of(source)
    with source.open("rb") as file:
        if (stated := _stated_size(file, size)) > size:
            return f"truncated: it has {size:,} bytes, but needs at least {stated:,}"
        if last_byte is None or container not in MORE_FRAMES:
            return None
        file.seek(max(0, last_byte - 8))  # a muxer may have stripped bytes that each packet has
        tail = file.read(128)
    is_unclosed = container == "matroska" and ends_early and not re.match(CLOSING, tail, re.DOTALL)
    if is_unclosed or re.match(MORE_FRAMES[container], tail[8:], re.DOTALL):
        return f"truncated or damaged: what follows byte {last_byte:,} cannot be read"
    return None

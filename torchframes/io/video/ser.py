"""What FFmpeg leaves unread in a SER file: its depth, its notes and the times in its trailer."""

import datetime
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from ..memory import Source
from ..reader import Array

HEADER = struct.Struct("<18xI4x4I40s40s40s8xQ")
TICKS = 10**7  # a second, counted from the year 1
FIRST_RGB = 100  # among the colour IDs


class Ser(NamedTuple):
    tags: dict[str, Any]
    bit_depth: int
    is_swapped: bool  # the bytes are in the other order than FFmpeg takes them to be
    times: Array | None  # in seconds from the first frame


def _is_swapped(samples: Array, depth: int) -> bool:
    """Programs disagree on what the flag of byte order means, so the first frame overrules it."""
    both = samples, samples.byteswap()
    fits = [int(each.max()) >> depth == 0 for each in both]
    if fits[0] != fits[1]:
        return fits[1]
    # The right order is far smoother. Six samples on is the same colour, in a mosaic and in RGB.
    given, swapped = (np.abs(each[6:].astype(np.int32) - each[:-6]).sum() for each in both)
    return bool(2 * swapped < given and (samples & 255).any())  # 8 bits may have been shifted up


def read_ser(source: Source, is_big_endian: bool) -> Ser:
    with source.open("rb") as file:
        color, width, height, depth, count, *notes, start = HEADER.unpack(file.read(HEADER.size))
        frame_bytes = width * height * (3 if color >= FIRST_RGB else 1) * (2 if depth > 8 else 1)
        is_swapped = False
        if depth > 8:
            samples = np.frombuffer(file.read(frame_bytes), ">u2" if is_big_endian else "<u2")
            is_swapped = _is_swapped(samples, depth)
            if int((samples.byteswap() if is_swapped else samples).max()) >> depth:
                depth = 16  # some programs fill the high bits
        trailer = HEADER.size + count * frame_bytes
        has_trailer = file.seek(0, os.SEEK_END) >= trailer + 8 * count
        file.seek(trailer if has_trailer else 0)
        ticks = np.frombuffer(file.read(8 * count * has_trailer), "<u8").astype(np.int64) % 2**62
    texts = (note.partition(b"\0")[0].decode("latin-1").strip() for note in notes)
    tags = dict(zip(("observer", "instrument", "telescope"), texts, strict=True))
    is_timed = has_trailer and ticks.all() and (count == 1 or ticks[-1] > ticks[0])
    first = int(ticks[0]) if is_timed else start % 2**62
    if 0 < first < 3e18:  # the year 9500
        date = datetime.datetime.min + datetime.timedelta(microseconds=first // 10)
        tags["creation_time"] = f"{date.isoformat()}Z"
    times = (ticks - ticks[0]) / TICKS if is_timed else None
    return Ser({k: v for k, v in tags.items() if v}, min(16, max(8, depth)), is_swapped, times)

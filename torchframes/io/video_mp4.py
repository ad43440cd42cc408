"""Checks the boxes of MP4 and QuickTime, where a damaged table can pass for an edit."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .reader import Array

MEDIA_BOXES = (b"moov", b"moof", b"mdat")
BEFORE_DATA = (*MEDIA_BOXES, b"free", b"skip", b"wide", b"uuid")
FARTHEST_REORDERING = 32  # frames
TABLES = b"mdia", b"minf", b"stbl"


class Box(NamedTuple):
    kind: bytes
    start: int  # of its data
    end: int


def _boxes(file: BinaryIO, position: int, end: int) -> Iterator[Box]:
    while position + 8 <= end:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        header = 16 if length == 1 else 8
        length = long_length if length == 1 else length or end - position  # 0 is "to the end"
        if length < header:
            return
        yield Box(kind, position + header, position + length)
        position += length


def boxes_end(file: BinaryIO, size: int) -> int:
    """Where the media end. Cameras append data of their own, which need not be boxes."""
    end = 0
    for box in _boxes(file, 0, size):
        if box.kind in MEDIA_BOXES:
            end = box.end + 8 if box.kind == b"moof" else box.end  # data follow a fragment's header
    return end


def _inside(file: BinaryIO, parent: Box, *kinds: bytes) -> list[Box]:
    if not kinds:
        return [parent]
    children = _boxes(file, parent.start, parent.end)
    matches = [box for box in children if box.kind == kinds[0] and box.end <= parent.end]
    return [found for box in matches for found in _inside(file, box, *kinds[1:])]


def _data(file: BinaryIO, parent: Box, *kinds: bytes, limit: int = 64) -> bytes:
    """Zeros stand for what is missing."""
    for box in _inside(file, parent, *kinds):
        file.seek(box.start)
        return file.read(min(limit, box.end - box.start)).ljust(64, b"\0")
    return bytes(64)


def _field(data: bytes, short: str, long: str) -> int:
    """Version 1 of a box has 64-bit times."""
    return int(struct.unpack_from(long if data[0] else short, data)[0])


def _rows(file: BinaryIO, track: Box, data_path: tuple[bytes, ...], *layouts: str) -> Array:
    """A table's rows, which have one layout for each version of the box."""
    data = _data(file, track, *data_path, limit=track.end)
    row = np.dtype(layouts[min(data[0], len(layouts) - 1)])
    count = min(int.from_bytes(data[4:8], "big"), (len(data) - 8) // row.itemsize)
    return np.frombuffer(data, row, count, 8)


def _per_sample(file: BinaryIO, track: Box, kind: bytes, samples: int) -> Array | None:
    """None if the table's runs do not add up to the samples. No table at all means zeros."""
    runs = _rows(file, track, (*TABLES, kind), ">u4,>i4")
    if not len(runs):
        return np.zeros(samples, np.int64)
    is_whole = runs["f0"].sum(dtype=np.int64) == samples
    return runs["f1"].astype(np.int64).repeat(runs["f0"]) if is_whole else None


def _is_edited(file: BinaryIO, track: Box, movie_scale: int, samples: int, shown: int) -> bool:
    """Whether an edit list, with tables that agree, explains why only some samples are shown."""
    edits = _rows(file, track, (b"edts", b"elst"), ">u4,>i4,>i4", ">u8,>i8,>i4").tolist()
    steps, offsets = (_per_sample(file, track, kind, samples) for kind in (b"stts", b"ctts"))
    if not edits or steps is None or offsets is None:
        return False
    media = _data(file, track, b"mdia", b"mdhd")
    scale, duration = _field(media, ">12xI", ">20xI"), _field(media, ">16xI", ">24xQ")
    track_length = _field(_data(file, track, b"tkhd"), ">20xI", ">28xQ")
    times, picked = steps.cumsum() - steps + offsets, 0
    for length, start, _ in edits:
        if start >= 0:  # else it is a pause
            end = start + length * scale / max(1, movie_scale)
            picked += int(np.count_nonzero((start <= times) & (times < end)))
    # Each edit's end is rounded, and FFmpeg moves it by any offsets below zero.
    slack = len(edits) * (1 if offsets.min() >= 0 else FARTHEST_REORDERING)
    skipped = max(start for _, start, _ in edits)  # some muxers leave it out of the duration
    return bool(
        shown >= picked - slack
        and np.ptp(offsets) <= FARTHEST_REORDERING * steps.max()
        and steps.sum() <= 2 * duration + np.ptp(offsets) + skipped
        and sum(length for length, _, _ in edits) >= track_length - len(edits)
    )


def _fragment_samples(file: BinaryIO, fragment: Box) -> dict[int, int] | None:
    """How many samples it holds for each track's ID, or None if it is broken."""
    counts: dict[int, int] = {}
    for part in _inside(file, fragment, b"traf"):
        if max((box.end for box in _boxes(file, part.start, part.end)), default=0) != part.end:
            return None
        track_id = int.from_bytes(_data(file, part, b"tfhd")[4:8], "big")
        for run in _inside(file, part, b"trun"):
            count = int.from_bytes(_data(file, run)[4:8], "big")
            if count == 0 and run.end - run.start > 16:  # it has rows for samples all the same
                return None
            counts[track_id] = counts.get(track_id, 0) + count
    return counts or None


def find_damage(path: Path, track_id: int, packets: int, shown: int) -> str | None:
    """`packets` is how many the whole track gave, and `shown` how many of those are frames."""
    size = path.stat().st_size
    tracks: dict[int, Box] = {}
    movie_scale, in_fragments, is_fragmented, previous = 0, 0, False, Box(b"", 0, 0)
    with path.open("rb") as file:
        for box in _boxes(file, 0, size):
            is_broken = box.end > size or not box.kind.replace(b" ", b"").isalnum()
            if box.kind == b"moov":
                for track in _inside(file, box, b"trak"):
                    tracks[_field(_data(file, track, b"tkhd"), ">12xI", ">20xI")] = track
                movie_scale = _field(_data(file, box, b"mvhd"), ">12xI", ">20xI")
                is_fragmented = bool(_inside(file, box, b"mvex"))
            elif box.kind == b"moof":
                counts = _fragment_samples(file, box) or {-1: 0}
                is_broken = not counts.keys() <= tracks.keys()
                in_fragments += counts.get(track_id, 0)
            elif box.kind == b"mdat":
                is_broken = previous.kind not in BEFORE_DATA
            if is_broken and is_fragmented:
                return f"damaged or truncated: its fragments break off near byte {previous.end:,}"
            previous = box
        if track_id not in tracks:  # as in a compressed header
            return None
        track = tracks[track_id]
        samples = int.from_bytes(_data(file, track, *TABLES, b"stsz")[8:12], "big")
        is_short = shown < samples and (
            samples > size or not _is_edited(file, track, movie_scale, samples, shown)
        )
    if is_short or packets < in_fragments:
        return f"damaged: its tables list {samples + in_fragments} frames, but give only {shown}"
    return None

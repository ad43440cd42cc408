"""Checks the boxes of MP4 and QuickTime, where a damaged table can pass for an edit."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

MEDIA_BOXES = (b"moov", b"moof", b"mdat")
BEFORE_DATA = (*MEDIA_BOXES, b"free", b"skip", b"wide", b"uuid")
FARTHEST_REORDERING = 64  # frames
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


def _runs(file: BinaryIO, track: Box, kind: bytes) -> tuple[int, list[int], int]:
    """A table of counts and values: how many samples it covers, its extremes, and its sum."""
    data = _data(file, track, *TABLES, kind, limit=track.end)
    rows = min(int.from_bytes(data[4:8], "big"), len(data) // 8 - 1)
    counts, values = np.frombuffer(data, ">i4", 2 * rows, 8).reshape(-1, 2).T.astype(np.int64)
    extremes = [int(values.min(initial=0)), int(values.max(initial=0))]
    return int(counts.sum()), extremes, int(counts @ values)


def _is_edited(file: BinaryIO, track: Box, samples: int) -> bool:
    """Whether an edit list, with tables that agree, explains why samples are not shown."""
    duration = _field(_data(file, track, b"mdia", b"mdhd"), ">16xI", ">24xQ")
    timed, (_, longest), total = _runs(file, track, b"stts")
    reordered, (earliest, latest), _ = _runs(file, track, b"ctts")
    edits = _data(file, track, b"edts", b"elst", limit=track.end)
    row = struct.Struct(">Q12x" if edits[0] else ">I8x")
    rows = min(int.from_bytes(edits[4:8], "big"), (len(edits) - 8) // row.size)
    edited = sum(length for (length,) in row.iter_unpack(edits[8 : 8 + rows * row.size]))
    shown = _field(_data(file, track, b"tkhd"), ">20xI", ">28xQ")
    return (
        rows > 0
        and timed == samples
        and reordered in (0, samples)
        and total <= 2 * duration + latest - earliest + _first_edit_start(edits)
        and latest - earliest <= min(total, FARTHEST_REORDERING * longest)
        and edited >= shown - rows  # each is rounded
    )


def _first_edit_start(edits: bytes) -> int:
    """Some muxers leave what an edit skips out of the media's duration."""
    return max(0, _field(edits, ">12xi", ">16xq"))


def find_damage(path: Path, track_id: int, packets: int, shown: int) -> str | None:
    """`packets` is how many the whole track gave, and `shown` how many of those are frames."""
    size = path.stat().st_size
    tracks: dict[int, Box] = {}
    in_fragments, is_fragmented, previous = 0, False, Box(b"", 0, 0)
    with path.open("rb") as file:
        for box in _boxes(file, 0, size):
            is_broken = is_fragmented and box.end > size
            if box.kind == b"moov":
                for track in _inside(file, box, b"trak"):
                    tracks[_field(_data(file, track, b"tkhd"), ">12xI", ">20xI")] = track
                is_fragmented = bool(_inside(file, box, b"mvex"))
            elif box.kind == b"moof":
                parts = _inside(file, box, b"traf")
                ids = [int.from_bytes(_data(file, part, b"tfhd")[4:8], "big") for part in parts]
                is_broken = not _inside(file, box, b"traf", b"trun") or not tracks.keys() >= {*ids}
                for part in (part for part, id in zip(parts, ids, strict=True) if id == track_id):
                    for run in _inside(file, part, b"trun"):
                        in_fragments += int.from_bytes(_data(file, run)[4:8], "big")
            elif is_fragmented and box.kind == b"mdat":
                is_broken = is_broken or previous.kind not in BEFORE_DATA
            elif is_fragmented and not box.kind.replace(b" ", b"").isalnum():
                is_broken = True
            if is_broken:
                return f"damaged or truncated: its fragments break off near byte {previous.end:,}"
            previous = box
        if track_id not in tracks:  # as in a compressed header
            return None
        samples = int.from_bytes(_data(file, tracks[track_id], *TABLES, b"stsz")[8:12], "big")
        is_short = shown < samples and not _is_edited(file, tracks[track_id], samples)
    if is_short or packets < in_fragments:
        return f"damaged: its tables list {samples + in_fragments} frames, but give only {shown}"
    return None

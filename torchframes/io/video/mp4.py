"""Checks the boxes of MP4 and QuickTime, where a damaged table can pass for an edit."""

from typing import BinaryIO

import numpy as np

from ..memory import Source, size_of
from ..reader import Array
from .boxes import Box, boxes, contents, field, inside
from .fragments import Fragments, indexed_end

MEDIA_BOXES = (b"moov", b"moof", b"mdat")
FARTHEST_REORDERING = 32  # frames
TABLES = b"mdia", b"minf", b"stbl"


def boxes_end(file: BinaryIO, size: int) -> int:
    """Where the media end. Cameras append data of their own, which need not be boxes."""
    end = 0
    for box in boxes(file, 0, size):
        if box.kind in MEDIA_BOXES:
            end = max(end, box.end + 8 * (box.kind == b"moof"))  # data follow a fragment's header
        elif box.kind == b"sidx":
            end = max(end, indexed_end(file, box) if box.end <= size else box.end)
    return end


def fragments_start(source: Source) -> int:
    """The file's size if it has no fragments."""
    size = size_of(source)
    with source.open("rb") as file:
        return next((box.start for box in boxes(file, 0, size) if box.kind == b"moof"), size)


def _rows(file: BinaryIO, track: Box, data_path: tuple[bytes, ...], *layouts: str) -> Array:
    """A table's rows, which have one layout for each version of the box."""
    data = contents(file, track, *data_path, limit=track.end)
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
    media = contents(file, track, b"mdia", b"mdhd")
    scale, duration = field(media, ">12xI", ">20xI"), field(media, ">16xI", ">24xQ")
    track_length = field(contents(file, track, b"tkhd"), ">20xI", ">28xQ")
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


def find_damage(
    source: Source, track_id: int, packets: int, shown: int, last_place: int | None = None
) -> str | None:
    """`packets` is how many the track gave, and `shown` how many of those are frames.

    `last_place` is that of the last packet, if the track was not read to its end.
    """
    size = size_of(source)
    with source.open("rb") as file:
        movie = next((box for box in boxes(file, 0, size) if box.kind == b"moov"), None)
        if movie is None or movie.end > size:
            return None
        tracks = {
            field(contents(file, track, b"tkhd"), ">12xI", ">20xI"): track
            for track in inside(file, movie, b"trak")
        }
        fragments = Fragments.of(file, movie, track_id, list(tracks))
        if inside(file, movie, b"mvex") or fragments_start(source) < size:
            place = fragments.find_break(file, size, size if last_place is None else last_place)
            if place is not None:
                return f"damaged or truncated: its fragments break off near byte {place:,}"
        if last_place is not None or track_id not in tracks:  # as in a compressed header
            return None
        track = tracks[track_id]
        movie_scale = field(contents(file, movie, b"mvhd"), ">12xI", ">20xI")
        samples = int.from_bytes(contents(file, track, *TABLES, b"stsz")[8:12], "big")
        is_short = shown < samples and (
            samples > size or not _is_edited(file, track, movie_scale, samples, shown)
        )
        listed = samples + fragments.samples
        is_cut = bool(fragments.samples) and packets < listed
        if is_cut and packets >= fragments.samples:  # an edit drops packets, but none of a fragment
            is_cut = not _is_edited(file, track, movie_scale, samples, packets - fragments.samples)
    if is_short or is_cut:
        return f"damaged: its tables list {listed} frames, but give only {shown}"
    return None

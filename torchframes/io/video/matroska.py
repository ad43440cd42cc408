"""Checks the structure of Matroska and WebM, where FFmpeg skips to the next cluster in silence."""

import collections
import os
import zlib
from typing import BinaryIO

from ..memory import Source, size_of

SEGMENT, CLUSTER, TRACKS, TRACK, TRACK_NUMBER = 0x18538067, 0x1F43B675, 0x1654AE6B, 0xAE, 0xD7
BLOCK_GROUP, BLOCK, SIMPLE_BLOCK, CHECKSUM = 0xA0, 0xA1, 0xA3, 0xBF
# What a segment or a cluster may hold. A live recording's clusters have no size to part the two.
MEMBERS = {
    *(0x1A45DFA3, SEGMENT, 0x114D9B74, 0x1549A966, TRACKS, CLUSTER, 0x1C53BB6B, 0x1941A469),
    *(0x1043A770, 0x1254C367, 0xEC, CHECKSUM, 0xE7, 0x5854, 0xA7, 0xAB, 0xAF),
    *(BLOCK_GROUP, SIMPLE_BLOCK),
}


def _element(file: BinaryIO, position: int) -> tuple[int, int, int | None]:
    """Its ID, and where its data start and end. The end is None if it was left open."""
    file.seek(position)
    head = file.read(12).ljust(18, b"\0")
    id_bytes = 9 - head[0].bit_length()
    size_bytes = 9 - head[id_bytes].bit_length()
    if id_bytes > 4 or size_bytes > 8:
        return 0, position, position + 1  # no element has this ID
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(head[id_bytes : id_bytes + size_bytes], "big") & unknown
    start = position + id_bytes + size_bytes
    return int.from_bytes(head[:id_bytes], "big"), start, None if size == unknown else start + size


def segment_end(file: BinaryIO) -> int | None:
    _, start, end = _element(file, 0)
    size = file.seek(0, os.SEEK_END)  # a file system refuses to seek very far past it
    kind, _, end = _element(file, min(end or start, size))
    return end if kind == SEGMENT else None


def _matches_checksum(file: BinaryIO, start: int, end: int) -> bool | None:
    """None where the cluster has no checksum."""
    kind, value_start, value_end = _element(file, start)
    if kind != CHECKSUM or value_end != value_start + 4:
        return None
    file.seek(value_start)
    stored, found = int.from_bytes(file.read(4), "little"), 0
    for position in range(value_end, end, 2**18):
        found = zlib.crc32(file.read(min(2**18, end - position)), found)
    return found == stored


def _members(file: BinaryIO, start: int, end: int, wanted: int) -> list[tuple[int, int]]:
    """Where their data start and end, within the parent's even if they state more."""
    found = []
    while start < end:
        kind, data_start, data_end = _element(file, start)
        start = min(data_end or end, end)
        if kind == wanted:
            found.append((min(data_start, start), start))
    return found


def _track_at(file: BinaryIO, block_start: int) -> int:
    file.seek(block_start)
    head = file.read(8).ljust(9, b"\0")
    length = 9 - head[0].bit_length()
    return int.from_bytes(head[:length], "big") & (1 << 7 * length) - 1


def _track_numbers(file: BinaryIO, start: int, end: int) -> set[int]:
    numbers = set()
    for track in _members(file, start, end, TRACK):
        for number_start, number_end in _members(file, *track, TRACK_NUMBER):
            file.seek(number_start)
            numbers.add(int.from_bytes(file.read(min(8, number_end - number_start)), "big"))
    return numbers


def find_damage(
    source: Source, last_block: int, packets: int, *, is_whole: bool, checksums: bool, blocks: bool
) -> str | None:
    """What is wrong with the file, or with its part up to `last_block` unless `is_whole`.

    Args:
        last_block, packets: Where the last packet of a stream lay, and how many it has given.
        checksums: Whether to verify those of the clusters.
        blocks: Whether to walk through the clusters that no checksum vouches for.
    """
    size = size_of(source)
    counts: collections.Counter[int] = collections.Counter()
    tracks: set[int] = set()
    with source.open("rb") as file:
        limit = min(size, segment_end(file) or size)
        position = cluster_end = 0
        while position < (limit if is_whole else last_block):
            kind, start, end = _element(file, position)
            if (end or start) > size or (kind not in MEMBERS and position + 12 > size):
                return f"truncated: it ends inside the element at byte {position:,}"
            outer_end = cluster_end if position < cluster_end else limit
            if kind not in MEMBERS or (end or start) > outer_end:
                return f"damaged: its structure breaks at byte {position:,}"
            if kind == SEGMENT or end is None:
                end = start
            elif kind == CLUSTER:
                matches = _matches_checksum(file, start, end) if checksums else None
                if matches is False:
                    return f"damaged: the cluster at byte {position:,} fails its checksum"
                if blocks and not matches:
                    cluster_end, end = end, start
            elif kind == TRACKS:
                tracks |= _track_numbers(file, start, end)
            elif kind == SIMPLE_BLOCK:
                counts[_track_at(file, start)] += 1
            elif kind == BLOCK_GROUP:
                found = _members(file, start, end, BLOCK)
                counts[_track_at(file, found[0][0]) if found else -1] += 1
            position = end
        if counts[_track_at(file, last_block)] > packets or (tracks and counts.keys() - tracks):
            return "damaged: some of its blocks cannot be read"
    return None

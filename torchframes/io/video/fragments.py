"""Checks a fragmented MP4, where FFmpeg takes a lost fragment for a pause or for the end."""

import dataclasses
import struct
from typing import BinaryIO, NamedTuple

from .boxes import Box, boxes, contents, field, inside

MOST_PADDING = 32  # bytes after the closing box, too few for a fragment
BEFORE_DATA = (b"moov", b"moof", b"mdat", b"free", b"skip", b"wide", b"uuid")
BEFORE_FRAGMENT = (b"styp", b"prft")


class BrokenFragment(Exception):
    pass


class Defaults(NamedTuple):
    """Of a track's samples."""

    duration: int
    size: int


class Run(NamedTuple):
    """Consecutive samples of one track."""

    track_id: int
    time: int | None  # of decoding, where it is stated
    samples: int
    duration: int
    size: int
    has_rows: bool  # or else nothing but its data confirms how many samples it has


def indexed_end(file: BinaryIO, index: Box) -> int:
    """Where the fragments end that a sidx box lists."""
    data = contents(file, index, limit=2**20)
    offset, first_row = field(data, ">16xI", ">20xQ"), 32 if data[0] else 24
    count = min(
        int.from_bytes(data[first_row - 2 : first_row], "big"), (len(data) - first_row) // 12
    )
    rows = struct.iter_unpack(">I8x", data[first_row : first_row + 12 * count])
    return index.end + offset + sum(size & 0x7FFFFFFF for (size,) in rows)


def _header(data: bytes, known: dict[int, Defaults]) -> tuple[int, Defaults]:
    """The track's ID and its defaults in this fragment, from a tfhd box."""
    flags, track_id = struct.unpack_from(">II", data)
    if track_id not in known:
        raise BrokenFragment
    values, position = list(known[track_id]), 8 + 8 * (flags & 1) + 2 * (flags & 2)
    for number, flag in enumerate((0x8, 0x10)):
        if flags & flag:
            (values[number],) = struct.unpack_from(">I", data, position)
            position += 4
    return track_id, Defaults(*values)


def _run(file: BinaryIO, box: Box, track_id: int, time: int | None, defaults: Defaults) -> Run:
    data = contents(file, box, limit=box.end)
    flags, count = struct.unpack_from(">II", data)
    first_row, columns = 8 + 4 * (flags & 0x5).bit_count(), (flags & 0xF00).bit_count()
    if columns and (box.end - box.start - first_row) // (4 * columns) != count:
        raise BrokenFragment
    cells = struct.unpack_from(f">{count * columns}I", data, first_row)
    has_durations = bool(flags & 0x100)
    duration = sum(cells[::columns]) if has_durations else count * defaults.duration
    size = sum(cells[has_durations::columns]) if flags & 0x200 else count * defaults.size
    return Run(track_id, time, count, duration, size, columns > 0)


def _read_fragment(file: BinaryIO, box: Box, known: dict[int, Defaults]) -> tuple[int, list[Run]]:
    """Its sequence number and its runs."""
    number, runs = 0, []
    for part in boxes(file, box.start, box.end):
        if part.end > box.end:
            raise BrokenFragment
        if part.kind == b"mfhd":
            number = int.from_bytes(contents(file, part)[4:8], "big")
        elif part.kind == b"traf":
            members = list(boxes(file, part.start, part.end))
            if not members or members[-1].end != part.end:
                raise BrokenFragment
            data = {m.kind: contents(file, m) for m in members if m.kind in (b"tfhd", b"tfdt")}
            track_id, defaults = _header(data.get(b"tfhd", bytes(8)), known)
            time = field(data[b"tfdt"], ">4xI", ">4xQ") if b"tfdt" in data else None
            for member in members:
                if member.kind == b"trun":
                    runs.append(_run(file, member, track_id, time, defaults))
                    time = None
    if not runs:
        raise BrokenFragment
    return number, runs


@dataclasses.dataclass
class Fragments:
    """Follows one track through the boxes at the top of a file."""

    track_id: int
    defaults: dict[int, Defaults]  # for each track's ID
    samples: int = 0
    _runs: list[Run] = dataclasses.field(default_factory=list)  # of the last fragment
    _number: int | None = None
    _has_skipped: bool = False  # a sequence number, since the track's last samples
    _end_time: int | None = None

    @classmethod
    def of(cls, file: BinaryIO, movie: Box, track_id: int, tracks: list[int]) -> "Fragments":
        defaults = dict.fromkeys(tracks, Defaults(0, 0))
        for box in inside(file, movie, b"mvex", b"trex"):
            number, duration, size = struct.unpack_from(">4xI4xII", contents(file, box))
            if number in defaults:
                defaults[number] = Defaults(duration, size)
        return cls(track_id, defaults)

    def _add_fragment(self, file: BinaryIO, box: Box) -> None:
        number, self._runs = _read_fragment(file, box, self.defaults)
        self._has_skipped |= self._number is not None and number > self._number + 1
        self._number = number
        for run in self._runs:
            if run.track_id != self.track_id or not run.samples:
                continue
            if run.time is not None:
                # Numbers may skip and recordings may pause, but both at once are a loss.
                pause = 0 if self._end_time is None else run.time - self._end_time
                if self._has_skipped and 2 * pause * run.samples > run.duration:
                    raise BrokenFragment
                self._end_time = run.time
            if self._end_time is not None:
                self._end_time += run.duration
            self._has_skipped = False
            self.samples += run.samples

    def _has_unlisted_samples(self, data: Box) -> bool:
        spare = data.end - data.start - sum(run.size for run in self._runs)
        unconfirmed = (r for r in self._runs if r.track_id == self.track_id and not r.has_rows)
        return any(spare > 0 and spare * max(1, r.samples) >= r.size for r in unconfirmed)

    def find_break(self, file: BinaryIO, size: int, last_place: int) -> int | None:
        """Where the file stops making sense, in the boxes that start up to `last_place`."""
        previous = Box(b"", 0, 0)
        for box in boxes(file, 0, size):
            if box.end > size or not box.kind.replace(b" ", b"").isalnum():
                return previous.end
            if box.kind == b"moof":
                try:
                    self._add_fragment(file, box)
                except BrokenFragment:
                    return previous.end
            elif box.kind == b"mdat" and (
                previous.kind not in BEFORE_DATA
                or (previous.kind == b"moof" and self._has_unlisted_samples(box))
            ):
                return previous.end
            if box.end > last_place or (box.kind == b"mfra" and size - box.end <= MOST_PADDING):
                return None
            previous = box
        return previous.end if previous.end < size or previous.kind in BEFORE_FRAGMENT else None

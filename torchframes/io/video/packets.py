"""A stream's packets, checked against what the container says that it holds."""

import array
import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import require
from ..memory import size_of
from ..reader import Array
from . import matroska, mp4
from .track import Track, container_name

BROADCASTS = ("mpegts", "mpeg", "flv", "live_flv", "h264", "hevc", "mpegvideo")
NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS
LARGEST_SKIPPED_FRAME = 10  # bytes of an MPEG-4 packet that may stand for no frame at all


def _is_hidden_vp8(packet: Any) -> bool:
    return not memoryview(packet)[0] & 0x10


def _is_hidden_vp9(packet: Any) -> bool:
    data = memoryview(packet)
    flags = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # profile 3 has one more bit
    is_bundle = data[-1] & 0xE0 == 0xC0  # of hidden frames and a shown one
    return not (flags & 0b1010 or is_bundle)  # show_existing_frame, show_frame


HIDDEN_FRAME_TESTS = {"vp8": _is_hidden_vp8, "vp9": _is_hidden_vp9}


class Keyframe(NamedTuple):
    pts: int
    seek_time: int


class Packets:
    """One pass over a stream, from its start or from a keyframe."""

    def __init__(self, track: Track, stream: Any, keyframe: Keyframe | None = None) -> None:
        self.track, self.stream, self.keyframe = track, stream, keyframe
        self.container, self.codec = container_name(stream), stream.codec_context.name
        self.is_timed = not stream.container.format.flags & NO_TIMESTAMPS
        self.shown = 0  # how many frames the packets so far should give
        self.last_leading = 0  # packets up to the last that is taken to need a missing group
        self.doubtful = 0  # how many of those may stand for a frame that was never coded
        # AVI times its packets in the order of decoding. Frames take those times as they come out.
        self.is_reordered_avi = self.container == "avi" and stream.codec_context.has_b_frames
        self.avi_times: collections.deque[int] = collections.deque()
        self.keyframe_pts: int | None = None  # of the last keyframe so far
        self._seen = 0
        self._last: Any = None
        self._is_finished = False
        self._indexed = len(stream.index_entries)

    def _is_too_early(self, packet: Any) -> bool:
        """Whether it lies before the keyframe, or before any in a broadcast joined late."""
        if self.keyframe is None:
            return self.container in BROADCASTS and not packet.is_keyframe
        pts = packet.dts if self.container == "avi" else packet.pts
        return not packet.is_keyframe or pts is None or pts < self.keyframe.pts

    @functools.cached_property
    def _fragments_start(self) -> int:
        return mp4.fragments_start(self.track.source)

    def _check_discarded(self, packet: Any, before: Any) -> None:
        """In a fragment no edit discards a frame, but FFmpeg does if time has run back.

        It also does if time stands still, as its own muxer has it with a fragment for each frame.
        """
        stands_still = before is not None and not before.is_discard and packet.dts == before.dts
        in_fragment = self.container == "mov" and (packet.pos or 0) > self._fragments_start
        if in_fragment and not stands_still:
            raise self.track.error(f"damaged: its fragments overlap near frame {self.shown}")

    def _demux(self) -> Iterator[Any]:
        # After the last packet, PyAV looks up streams that appeared since it listed them.
        with contextlib.suppress(IndexError):
            yield from self.stream.container.demux(self.stream)

    def __iter__(self) -> Iterator[Any]:
        is_avi, is_mpeg4 = self.container == "avi", self.codec == "mpeg4"
        is_hidden = HIDDEN_FRAME_TESTS.get(self.codec)
        earliest = None
        for packet in itertools.dropwhile(self._is_too_early, self._demux()):
            if not (size := packet.size):
                self._seen += packet.pos is not None  # else it is PyAV's mark of the end
                continue
            if packet.is_corrupt:
                raise self.track.error(f"damaged: data are missing near frame {self.shown}")
            if is_avi:
                packet.pts = packet.dts
            pts = packet.pts
            if self._last is None and pts is not None:
                # Frames that are shown before the first keyframe may need a group that is gone.
                first = None if self.keyframe else self.track.first_pts
                earliest = pts if first is None else min(pts, first)
            elif earliest is not None and packet.is_keyframe:
                earliest = None
            if packet.is_keyframe:
                self.keyframe_pts = pts
            before, self._last = self._last, packet
            self._seen += 1
            if is_mpeg4 and size <= LARGEST_SKIPPED_FRAME:
                self.doubtful += 1
            if packet.is_discard:
                self._check_discarded(packet, before)
            elif earliest is not None and pts is not None and pts < earliest:
                self.last_leading = self._seen
            elif not (is_hidden and is_hidden(packet)):
                self.shown += 1
                if self.is_reordered_avi:
                    self.avi_times.append(pts)
            yield packet
        self._is_finished = True

    def has_reached(self, keyframe: Keyframe) -> bool:
        return self.keyframe_pts is not None and self.keyframe_pts >= keyframe.pts

    def _lasts_as_stated(self) -> bool:
        """Whether there are just the frames that the duration and the rate call for."""
        duration, rate = self.stream.container.duration, self.stream.average_rate
        return bool(duration and rate and abs(duration / 1e6 * rate - self.shown) < 0.5)

    def _has_lost_indexed_packets(self) -> bool:
        if self._seen >= self._indexed:
            return False
        next_place: int = self.stream.index_entries[self._seen].pos
        return self._is_finished or next_place < (self._last.pos or 0)

    def _find_damage(self) -> str | None:
        source = self.track.source
        if self._last is None:
            return "damaged, or empty: its video stream has no frames"
        if self.container == "matroska":
            return matroska.find_damage(
                source,
                self._last.pos,
                self._seen,
                is_whole=self._is_finished,
                checksums=self.codec != "rawvideo",  # where they cost more than decoding does
                blocks=not self._lasts_as_stated(),
            )
        is_indexed = self.container == "avi" or (self.container == "mov" and self._is_finished)
        if is_indexed and self._has_lost_indexed_packets():
            return f"damaged or truncated: some of its {self._indexed} indexed frames are missing"
        if self.container == "mov":
            last_place = None if self._is_finished else self._last.pos or 0
            return mp4.find_damage(source, self.stream.id, self._seen, self.shown, last_place)
        is_y4m_end = self.container == "yuv4mpegpipe" and self._is_finished
        if is_y4m_end and self._last.pos + self._last.size < size_of(source):
            return f"truncated: it ends inside frame {self.shown}"
        return None

    def check(self) -> None:
        """Raises if the demuxer has passed over anything so far."""
        # A keyframe comes from an index, and making that has checked the whole file.
        if self.keyframe is None and (damage := self._find_damage()):
            raise self.track.error(damage)


class Index(NamedTuple):
    """What a pass without decoding tells of the frames."""

    count_of_frames: int
    pts: Array | None  # of each frame, if the packets' own times put them in order
    keyframes: Array  # rows of pts and seek time, of those that decoding can start at

    def keyframe_for(self, number: int) -> tuple[int, Keyframe] | None:
        """The last keyframe up to that frame, with its number, unless it is the first frame."""
        if self.pts is None:
            return None
        pts = self.pts[min(number, len(self.pts) - 1)]
        row = int(np.searchsorted(self.keyframes[:, 0], pts, "right")) - 1
        if row < 0 or self.keyframes[row, 0] == self.pts[0]:
            return None
        keyframe = Keyframe(*self.keyframes[row].tolist())
        return int(np.searchsorted(self.pts, keyframe.pts)), keyframe


def _decodes_as_counted(track: Track, count: int) -> bool:
    """Whether the first `count` packets give just the frames that their times promise."""
    with track.open("SLICE") as stream:
        packets = Packets(track, stream)
        first = itertools.chain(itertools.islice(packets, count), [None])
        try:
            decoded = sum(len(stream.decode(packet)) for packet in first)
        except require("av", track.name).FFmpegError:
            return False
    return decoded == packets.shown


def make_index(track: Track) -> Index | None:
    """None where only decoding can tell which packets give a frame."""
    if not track.has_frame_per_packet:
        return None
    times, keyframes, latest = array.array("q"), array.array("q"), -(2**63)
    with track.open() as stream:
        packets = Packets(track, stream)
        is_ordered, shown = packets.is_timed, 0
        try:
            for packet in packets:
                if shown == packets.shown:
                    continue
                shown, pts = packets.shown, packet.pts
                packets.avi_times.clear()
                if pts is None or (packet.is_keyframe and pts <= latest):
                    is_ordered = False  # a clock that starts again, as in joined recordings
                    continue
                latest = max(latest, pts)
                times.append(pts)
                if packet.is_keyframe and not packets.is_reordered_avi:
                    keyframes.extend((pts, pts if packet.dts is None else min(pts, packet.dts)))
        except require("av", track.name).FFmpegError as error:
            raise track.error(f"damaged near frame {shown} ({error.strerror})") from error
        packets.check()
    if packets.doubtful:
        return None
    # A damaged time looks like that of a frame from before the file's start, yet it decodes.
    if packets.last_leading and not _decodes_as_counted(track, packets.last_leading):
        return None
    pts = np.unique(times)
    is_ordered = is_ordered and len(pts) == shown > 0
    return Index(shown, pts if is_ordered else None, np.array(keyframes).reshape(-1, 2))

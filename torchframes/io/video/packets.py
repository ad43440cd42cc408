"""A stream's packets, checked against what the container says that it holds."""

import array
import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import require
from ..memory import size_of
from ..reader import Array
from .lengths import MORE_FRAMES, find_cut
from .track import Track, container_name

BROADCASTS = ("mpegts", "mpeg", "flv", "live_flv", "h264", "hevc", "mpegvideo")
INDEXED = ("mov", "avi", "cine")  # their index lists every packet
NO_TIMESTAMPS = 0x80  # AVFMT_NOTIMESTAMPS
LONGEST_HEADERS = 64  # bytes between two of Matroska's packets
LARGEST_SKIPPED_FRAME = 10  # bytes of an MPEG-4 packet that may stand for no frame at all
VP8_SHOW_FRAME = 0x10  # in a packet's first byte. VP9 packs a hidden frame with a shown one.


def has_times(stream: Any) -> bool:
    """FFmpeg makes up 25 frames a second for a file that has none."""
    name = container_name(stream)
    return not (stream.container.format.flags & NO_TIMESTAMPS or name.endswith(("ser", "_pipe")))


class Keyframe(NamedTuple):
    pts: int
    seek_time: int


class Packets:
    """One pass over a stream, from its start or from a keyframe.

    Where packets are lost or cut off, it raises, or else tells `on_loss` the cause and goes on.
    """

    on_loss: Callable[[str], None] | None = None

    def __init__(self, track: Track, stream: Any, keyframe: Keyframe | None = None) -> None:
        self.track, self.stream, self.keyframe = track, stream, keyframe
        self.container, self.codec = container_name(stream), stream.codec_context.name
        self.is_timed = has_times(stream)
        self.shown = 0  # how many frames the packets so far should give
        self.doubtful = 0  # how many of those may stand for a frame that was never coded
        # AVI times its packets in the order of decoding. Frames take those times as they come out.
        self.is_reordered_avi = self.container == "avi" and stream.codec_context.has_b_frames
        self.avi_times: collections.deque[int] = collections.deque()
        self.keyframe_pts: int | None = None  # of the last keyframe so far
        self._seen = 0
        self._last: Any = None
        self._end: int | None = None  # of the packets of all streams, where that is certain
        self._has_passed_bytes = False  # since the last packet of this stream

    def _is_too_early(self, packet: Any) -> bool:
        """Whether it lies before the keyframe, or before any in a broadcast joined late."""
        if self.keyframe is None:
            return self.container in BROADCASTS and not packet.is_keyframe
        pts = packet.dts if self.container == "avi" else packet.pts
        return not packet.is_keyframe or pts is None or pts < self.keyframe.pts

    def _lose(self, cause: str) -> None:
        if self.on_loss is None:
            raise self.track.error(cause)
        self.on_loss(cause)

    def _demux(self) -> Iterator[Any]:
        stream, is_matroska, end, last_place = self.stream, self.container == "matroska", 0, None
        av = require("av", self.track.name)
        # Where the packets end depends on the other streams too.
        streams = list(stream.container.streams) if self.container in MORE_FRAMES else [stream]
        try:
            # After the last packet, PyAV looks up streams that appeared since it listed them.
            with contextlib.suppress(IndexError):
                for packet in stream.container.demux(streams):
                    if (place := packet.pos) is not None:
                        is_laced = is_matroska and place == last_place  # several in one block
                        if is_matroska and self._end and place > end + LONGEST_HEADERS:
                            self._has_passed_bytes = True
                        end = max(end, place + 4 * is_matroska + packet.size)
                        self._end, last_place = None if is_laced else end, place
                    if packet.stream is stream and (packet.size or place is not None):
                        yield packet
        except av.FFmpegError as error:
            self._lose(f"damaged or truncated near frame {self.shown} ({error.strerror})")

    def _follows_a_loss(self, packet: Any, latest: int) -> bool:
        """These demuxers pass over what they cannot parse, and only log it."""
        if self.container == "avi":
            entries, seen = self.stream.index_entries, self._seen
            if not seen and len(entries) > 1 and entries[0].size != packet.size == entries[1].size:
                # FFmpeg aligns the index with the first chunk that it finds, so no place is true.
                raise self.track.error("damaged: its first frame is missing")
            while self._seen < len(entries) and entries[self._seen].pos < packet.pos - 8:
                self._seen += 1
            return self._seen > seen
        # Padding alone is no loss, and nor is a pause alone.
        has_alpha = self._last.has_sidedata("matroska_block_additional")
        return not has_alpha and (packet.pts or 0) > latest + 1.5 * (packet.duration or 0)

    def _checked(self, packets: Iterator[Any]) -> Iterator[Any]:
        stream, source = self.stream, self.track.source
        is_avi, is_transport = self.container == "avi", self.container == "mpegts"
        if is_transport and find_cut(source):  # nothing marks the partial packet
            packets = (packet for packet, _ in itertools.pairwise(packets))
        is_doubted, latest, skipped, duration = False, 0, 0, 0
        for packet in packets:
            may_follow = is_avi or (self._has_passed_bytes and self._last is not None)
            if may_follow and packet.pos and self._follows_a_loss(packet, latest):
                self._lose(f"damaged: frames are missing near frame {self.shown}")
                if is_avi and self._seen < len(stream.index_entries):
                    skipped = stream.index_entries[self._seen].timestamp - packet.dts
            if skipped:  # AVI's times are only a count of the packets
                packet.dts += skipped
            self._seen, self._has_passed_bytes = self._seen + 1, False
            latest, duration = max(latest, packet.pts or 0), packet.duration or 0
            if packet.is_corrupt or is_doubted:
                is_last = (packet.pos or 0) + packet.size + 16 >= size_of(source)
                fault = "truncated" if is_last and not is_transport else "damaged"
                self._lose(f"{fault}: data are missing near frame {self.shown}")
            elif packet.size:
                yield packet
            is_doubted = is_transport and packet.is_corrupt  # the parser flags a packet too soon
        is_early = (latest + 2 * duration) * stream.time_base * 1e6 < (
            stream.container.duration or 0
        )
        indexed = len(stream.index_entries) if self.container in INDEXED else 0
        listed = stream.frames if self.container == "ser" else indexed
        if cut := find_cut(source, self.container, self._end, is_early):
            self._lose(cut)
        elif self._seen < listed:
            self._lose(f"truncated or damaged: it lists {listed} frames, but has {self._seen}")

    def __iter__(self) -> Iterator[Any]:
        is_avi, is_mpeg4 = self.container == "avi", self.codec == "mpeg4"
        earliest = None
        packets = itertools.dropwhile(self._is_too_early, self._demux())
        # A keyframe comes from an index, and making that has checked the whole file.
        for packet in (p for p in packets if p.size) if self.keyframe else self._checked(packets):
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
            elif pts is not None and self.keyframe_pts is not None and pts < self.keyframe_pts:
                self.track.has_open_groups = True
            self._last = packet
            if is_mpeg4 and packet.size <= LARGEST_SKIPPED_FRAME:
                self.doubtful += 1
            is_leading = earliest is not None and pts is not None and pts < earliest
            is_hidden = self.codec == "vp8" and not memoryview(packet)[0] & VP8_SHOW_FRAME
            if not (is_leading or is_hidden or packet.is_discard):
                self.shown += 1
                if self.is_reordered_avi:
                    self.avi_times.append(pts)
            yield packet

    def has_reached(self, keyframe: Keyframe) -> bool:
        return self.keyframe_pts is not None and self.keyframe_pts >= keyframe.pts


class Index(NamedTuple):
    """What a pass without decoding tells of the frames."""

    count_of_frames: int
    pts: Array | None  # of each frame, if the packets' own times put them in order
    keyframes: Array  # rows of pts and seek time, of those that decoding can start at
    damage: str | None = None  # the first. The count then takes in a frame that fails.

    def keyframe_for(self, number: int) -> tuple[int, Keyframe] | None:
        """The last keyframe up to that frame, with its number, unless it is the first frame."""
        if self.pts is None or self.damage:
            return None
        pts = self.pts[min(number, len(self.pts) - 1)]
        row = int(np.searchsorted(self.keyframes[:, 0], pts, "right")) - 1
        if row < 0 or self.keyframes[row, 0] == self.pts[0]:
            return None
        keyframe = Keyframe(*self.keyframes[row].tolist())
        return int(np.searchsorted(self.pts, keyframe.pts)), keyframe


def make_index(track: Track) -> Index | None:
    """None where only decoding can tell which packets give a frame."""
    if not track.has_frame_per_packet:
        return None
    times, keyframes, latest = array.array("q"), array.array("q"), -(2**63)
    losses: list[str] = []
    with track.open() as stream:
        packets = Packets(track, stream)
        is_ordered, shown = packets.is_timed, 0
        packets.on_loss = losses.append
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
    if packets.doubtful:
        return None
    pts = np.unique(times)
    is_ordered = is_ordered and len(pts) == shown > 0
    rows = np.array(keyframes).reshape(-1, 2)
    return Index(shown + bool(losses), pts if is_ordered else None, rows, *losses[:1])

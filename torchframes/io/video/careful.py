"""Decodes on one thread, to tell exactly which frames are damaged or depend on one that is."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from .decoding import Decoding
from .packets import LARGEST_SKIPPED_FRAME

FARTHEST_REORDERING = 17  # frames may be shown so far ahead of one that they are predicted from
UNDECODED = "damaged: a frame does not decode"


class CarefulDecoding(Decoding):
    """Gives a frame once all the packets from its keyframe up to its own have decoded well.

    It raises at the first other frame, or else tells `on_gap` the cause, and goes on.
    """

    on_gap: Callable[[str], None] | None = None

    def _numbered(self, doubts: dict[float, tuple[float, str]]) -> Iterator[tuple[int, Any]]:
        """Each frame with its packet's number. Packets that have not decoded well are `doubts`."""
        packets, times, decoder = self.packets, self.packets.avi_times, self._stream.codec_context
        number, shown, failed, pts, dts = 0, 0, set(), math.inf, -math.inf
        # Without times of display, a frame that is lost may belong before any other.
        is_placed = packets.is_timed and not packets.is_reordered_avi
        # A loss lies between two numbers, and no lost frame is shown before the last dts.
        packets.on_loss = lambda cause: doubts.update({number + 0.5: (dts, cause)})
        for packet in itertools.chain(packets, [None]):
            number += 1
            if packet is not None:
                packet.opaque = [number]  # PyAV goes by the list's identity
                pts = packet.pts if is_placed and packet.pts is not None else math.inf
                dts = packet.dts if is_placed and packet.dts is not None else -math.inf
                is_empty = packets.codec == "mpeg4" and packet.size <= LARGEST_SKIPPED_FRAME
                if packets.shown > shown and self._track.has_frame_per_packet and not is_empty:
                    doubts[number] = pts, UNDECODED
                shown = packets.shown
            try:
                frames = decoder.decode(packet)
            except self._ffmpeg_error:
                doubts[number], frames = (pts if is_placed else -math.inf, UNDECODED), []
                failed.add(number)
            for place, frame in enumerate(frames):
                own = frame.opaque[0] if frame.opaque else number
                if times and frame.key_frame and min(doubts, default=own) < own:
                    while len(times) > decoder.reorder_depth + len(frames) - place:
                        times.popleft()  # that of a frame which never came out
                if times:
                    frame.pts = times.popleft()
                if frame.is_corrupt:
                    doubts.setdefault(own, (math.inf, UNDECODED))
                elif own not in failed:
                    doubts.pop(own, None)
                yield own, frame

    def _report(self, cause: str) -> None:
        if self.on_gap is None:
            near = f"damaged near frame {self._decoded}"
            raise self.error(near if cause == UNDECODED else cause)
        self.on_gap(cause)

    def _batches(self) -> Iterator[list[Any]]:
        doubts: dict[float, tuple[float, str]] = {}  # a time and a cause, by packet number
        held: collections.deque[tuple[int, Any]] = collections.deque()
        skips = self.on_gap is not None
        for numbered in itertools.chain(self._numbered(doubts), [None]):
            held.extend(filter(None, [numbered]))
            while held:
                own, frame = held[0]
                pts = frame.pts or 0
                faults = sorted(n for n, (time, _) in doubts.items() if n <= own or time < pts)
                if skips and frame.key_frame and own not in doubts:  # it needs no other frame
                    for n in faults:  # a later packet is of the group before, if it is shown before
                        if n < own or (n % 1 == 0 and doubts[n][0] > -math.inf):
                            self._report(doubts.pop(n)[1])
                    faults = []
                if faults and numbered is not None and len(held) <= FARTHEST_REORDERING:
                    break
                held.popleft()
                if not faults:
                    yield [frame]
                elif not skips:  # or else the next keyframe reports it
                    self._report(doubts[faults[0]][1])
        for _, cause in doubts.values():
            self._report(cause)

    def finish(self) -> None:
        """Each frame was checked before it was given."""

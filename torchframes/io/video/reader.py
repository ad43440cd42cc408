"""Video files, decoded by PyAV."""

import contextlib
import functools
import math
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ...core.arguments import at_least
from ..errors import FileError, require
from ..palettes import needs_lookup
from ..reader import Array, Frame, Reader
from .decoding import Decoding, has_frame_per_packet
from .feeding import fed_ahead
from .lengths import stated_size
from .orientation import UPRIGHT, Orientation
from .packets import Index, Keyframe, make_index
from .pixels import (
    Convert,
    bytes_per_sample,
    color_range,
    palette_entries,
    palette_luma,
    pixel_reader,
)
from .track import Track, container_name, summary, video_streams

COLORS = ("luma", "rgb")
FAR_START = 32  # fewer frames are decoded sooner than the file is indexed
BATCH_BYTES, BATCH_FRAMES = 2**22, 64  # at a time, since each hand-over wakes a thread
FEW_FRAMES = 8  # are not worth a thread
PREDICTED = 2  # AV_PICTURE_TYPE_P
DEFAULT_RATE = 25  # FFmpeg's, for a stream with neither times nor a rate


def _layout(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class VideoReader(Reader):
    """Decodes the first frame when it is made, since headers can be wrong about the pixels."""

    format, kind = "video", "a video"
    _palette: str | None = None

    def __init__(
        self,
        path: Path,
        max_frame_bytes: int,
        *,
        stream: int | None = None,
        color: str = "luma",
        palette: str | None = None,
    ) -> None:
        super().__init__(path, max_frame_bytes)
        if color not in COLORS:
            raise self.error(f"color must be 'luma' or 'rgb', got {color!r}")
        try:
            number = 0 if stream is None else at_least(0, "stream", stream)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from error
        self._color, self._palette, self.is_color = color, palette, color == "rgb"
        self._track = Track(self.path, self.name, number, max_frame_bytes)
        self.check_holds(stated_size(self.path))
        try:
            self._track.skip_probe_if_stated()
            self._read_first_frame()
        except FileError:
            # A decoder that refuses a size forgets it, so ask the container alone.
            with contextlib.ExitStack() as stack:
                undecoded = None
                with contextlib.suppress(FileError):
                    undecoded = stack.enter_context(self._track.open(may_decode=False))
                if undecoded is not None:
                    self._check_stated_size(undecoded.codec_context)
            raise

    def _check_stated_size(self, decoder: Any) -> None:
        channels = (3,) if self._color == "rgb" else ()
        itemsize = 1 if decoder.format is None else bytes_per_sample(decoder.format)
        self.check_size((*channels, decoder.height, decoder.width), itemsize)

    def _pixel_reader(self, first: Any) -> Convert:
        read = pixel_reader(require("av", self.name), first, self._color)
        if not first.format.has_palette or (self.is_color and self._palette != "indices"):
            return read
        if self.is_color:
            raise self.error('color="rgb" and palette="indices" conflict; leave one of them out')

        def read_palette_frame(frame: Any) -> Array:
            entries, indices = palette_entries(frame), read(frame)  # each frame has its own palette
            is_looked_up = needs_lookup(self, entries, self._palette)
            return palette_luma(entries, indices) if is_looked_up else indices

        return read_palette_frame

    def _read_first_frame(self) -> None:
        with self._track.open("SLICE") as stream:
            self._check_stated_size(stream.codec_context)
            decoding = Decoding(self._track, stream)
            first = next(iter(decoding), None)
            if first is None:
                decoding.finish()
                raise self.error("damaged, or empty: none of its frames can be decoded")
            if decoding.packets.container == "avi" and first.pict_type == PREDICTED:
                raise self.error("damaged: its first frame is predicted from one that is missing")
            self._track.first_pts = first.pts
            self._track.has_frame_per_packet = has_frame_per_packet(decoding.packets, first)
            av = require("av", self.name)
            self._layout, self._orientation = _layout(first), Orientation.of(av, first)
            self.pixel_format = first.format.name
            self.color_range = color_range(first, self._color)
            pixels = self._pixel_reader(first)(first)
            self.describe(self._orientation.apply(pixels).shape, pixels.dtype)
            self._note_header(stream, decoding.packets.is_timed)
            self._track.remember_probe(stream)

    def _note_header(self, stream: Any, is_timed: bool) -> None:
        container = stream.container
        # A bare stream's average is only FFmpeg's default, and AVI's counts empty slots.
        is_measured = is_timed and container_name(stream) != "avi"
        rate = (is_measured and stream.average_rate) or stream.guessed_rate
        self.rate = float(rate) if rate else None
        self._time_base = stream.time_base.numerator, stream.time_base.denominator
        seconds = (
            float(stream.duration * stream.time_base)
            if stream.duration
            else (container.duration or 0) / 1e6
        )
        hint = stream.frames or round(seconds * (self.rate or 0))
        if 0 < hint < self.path.stat().st_size:  # a header that was never filled in claims more
            self.count_hint = hint
        else:
            seconds = 0
        streams = enumerate(video_streams(container))
        others = [f"{n} ({summary(s)})" for n, s in streams if n != self._track.number]
        details = {
            "codec": stream.codec_context.codec.canonical_name,
            "container": container.format.long_name,
            "stream": str(self._track.number),
            "other video streams": ", ".join(others),
            "rotation": "" if self._orientation == UPRIGHT else str(self._orientation),
            "duration": f"{seconds:.3f} s" if seconds > 0 else "",
        }
        self.details.update({name: text for name, text in details.items() if text})

    @functools.cached_property
    def _index(self) -> Index | None:
        return make_index(self._track)

    @functools.cached_property
    def _decoded_count(self) -> int:
        return sum(1 for _ in self._decode(0, None, 1))

    def find_count(self) -> int:
        return self._decoded_count if self._index is None else self._index.count_of_frames

    def find_times(self) -> list[float]:
        if self._index is None or self._index.pts is None:
            return [frame.time or 0.0 for frame in self._decode(0, None, 1)]
        numerator, denominator = self._time_base
        return [pts * numerator / denominator for pts in self._index.pts.tolist()]

    def read(self, start: int, stop: int | None, step: int) -> Generator[Frame, None, None]:
        ended = threading.Event()
        frames = self._seek_and_decode(start, stop, step, ended)
        if stop is not None and len(range(start, stop, step)) < FEW_FRAMES:
            return frames
        fitting = BATCH_BYTES // (math.prod(self.shape) * self.dtype.itemsize)
        return fed_ahead(self.name, frames, max(1, min(fitting, BATCH_FRAMES // step)), ended)

    def _seek_and_decode(
        self, start: int, stop: int | None, step: int, ended: threading.Event
    ) -> Generator[Frame, None, None]:
        if stop is not None and stop <= start:
            return
        index = self._index if start >= FAR_START else None
        if index is not None and (found := index.keyframe_for(start)):
            try:
                for frame in self._decode(start, stop, step, *found, index.pts, ended):
                    yield frame
                    start += step
                return
            except FileError:
                # Not every packet marked as a keyframe is one. Real damage is met again below.
                pass
        yield from self._decode(start, stop, step, ended=ended)

    def _decode(
        self,
        start: int,
        stop: int | None,
        step: int,
        number: int = 0,
        keyframe: Keyframe | None = None,
        indexed_pts: Array | None = None,
        ended: threading.Event | None = None,
    ) -> Generator[Frame, None, None]:
        """From the first frame, or from `keyframe`, which is the frame `number`."""
        width, height, format = self._layout
        numerator, denominator = self._time_base
        turn = None if self._orientation == UPRIGHT else self._orientation.apply
        rate, first_number = self.rate or DEFAULT_RATE, number
        last_timed, last_time = 0, 0.0
        pixels_of, new_tuple = None, tuple.__new__  # which takes half the time that Frame() does
        with self._track.open() as stream:
            decoding = Decoding(self._track, stream, keyframe)
            is_timed = decoding.packets.is_timed
            for frame in decoding:
                if frame.width != width or frame.height != height or frame.format.name != format:
                    raise self.error(
                        "its frames change from {}x{} {} to {}x{} {} at frame {}".format(
                            *self._layout, *_layout(frame), number
                        )
                    )
                pts = frame.pts
                if indexed_pts is not None and (
                    number >= len(indexed_pts)
                    or pts != indexed_pts.item(number)
                    or (number == first_number and not frame.key_frame)
                ):
                    raise self.error(f"frame {number} is not where its index says")
                if is_timed and pts is not None:
                    time = last_time = pts * numerator / denominator
                    last_timed = number
                else:
                    time = last_time + (number - last_timed) / rate
                if number == start:
                    if pixels_of is None:
                        pixels_of = self._pixel_reader(frame)
                    pixels = pixels_of(frame)
                    yield new_tuple(Frame, (turn(pixels) if turn else pixels, time))
                    start += step
                elif ended is not None and ended.is_set():
                    return
                number += 1
                if number == stop:
                    break
            else:
                if indexed_pts is not None and number < len(indexed_pts):
                    raise self.error(f"frame {number} is not where its index says")
            decoding.finish()


READER = VideoReader

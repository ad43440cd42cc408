"""Video files, decoded by PyAV."""

import contextlib
import copy
import functools
import math
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.arguments import at_least
from ..errors import FileError, require
from ..memory import Source, size_of
from ..palettes import needs_lookup
from ..reader import Array, Frame, Reader
from .decoding import Decoding, has_frame_per_packet
from .feeding import fed_ahead
from .lengths import stated_size
from .orientation import UPRIGHT, Orientation
from .packets import Index, Keyframe, make_index
from .pixels import (
    Convert,
    bit_depth,
    bytes_per_sample,
    color_range,
    is_gray,
    palette_entries,
    palette_luma,
    pixel_reader,
)
from .planes import describe_planes, pack_planes
from .track import Track, container_name, summary, video_streams

COLORS = ("luma", "rgb")
FAR_START = 32  # fewer frames are decoded sooner than the file is indexed
BATCH_BYTES, BATCH_FRAMES = 2**22, 64  # at a time, since each hand-over wakes a thread
FEW_FRAMES = 8  # are not worth a thread
PREDICTED = 2  # AV_PICTURE_TYPE_P
DEFAULT_RATE = 25  # FFmpeg's, for a stream with neither times nor a rate
EVERY_FRAME, NO_FRAME = range(sys.maxsize), -1

Decoded = Generator[tuple[Any, float], None, None]  # PyAV's frames and their times
Start = tuple[int, Keyframe]  # a keyframe's number, and how to seek to it


class _Wanted:
    """The frames that a read has yet to give: `number`, and then `rest`."""

    def __init__(self, numbers: Sequence[int], ended: threading.Event) -> None:
        self.rest, self.last, self.ended = iter(numbers), numbers[-1], ended
        self.number = next(self.rest)


def _layout(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class VideoReader(Reader):
    """Decodes the first frame when it is made, since headers can be wrong about the pixels."""

    format, kind = "video", "a video"
    _palette: str | None = None

    def __init__(
        self,
        source: Source,
        max_frame_bytes: int,
        *,
        stream: int | None = None,
        color: str = "luma",
        palette: str | None = None,
    ) -> None:
        super().__init__(source if isinstance(source, Path) else Path(source.name), max_frame_bytes)
        self.keeps_header = isinstance(source, Path)  # bytes cannot change
        source = self.path if isinstance(source, Path) else source
        if color not in COLORS:
            raise self.error(f"color must be 'luma' or 'rgb', got {color!r}")
        try:
            number = 0 if stream is None else at_least(0, "stream", stream)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from error
        self._color, self._palette, self.is_color = color, palette, color == "rgb"
        self.track = Track(source, self.name, number, max_frame_bytes)
        self.check_holds(stated_size(source), size_of(source))
        try:
            self.track.skip_probe_if_stated()
            self._read_first_frame()
        except FileError:
            # A decoder that refuses a size forgets it, so ask the container alone.
            with contextlib.ExitStack() as stack:
                undecoded = None
                with contextlib.suppress(FileError):
                    undecoded = stack.enter_context(self.track.open(may_decode=False))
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
        with self.track.open("SLICE") as stream:
            self._check_stated_size(stream.codec_context)
            decoding = Decoding(self.track, stream)
            first = next(iter(decoding), None)
            if first is None:
                decoding.finish()
                raise self.error("damaged, or empty: none of its frames can be decoded")
            if decoding.packets.container == "avi" and first.pict_type == PREDICTED:
                raise self.error("damaged: its first frame is predicted from one that is missing")
            self.track.first_pts = first.pts
            self.track.has_frame_per_packet = has_frame_per_packet(decoding.packets, first)
            av = require("av", self.name)
            self.layout, self.orientation = _layout(first), Orientation.of(av, first)
            self.pixel_format = first.format.name
            self.color_range = color_range(first, self._color)
            pixels = self._pixel_reader(first)(first)
            self.describe(self.orientation.apply(pixels).shape, pixels.dtype)
            self.planes = describe_planes(first, self.orientation)
            self._depth, self._is_gray = bit_depth(first.format), is_gray(first.format)
            self._note_header(stream, decoding.packets.is_timed)
            self.track.remember_probe(stream)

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
        if 0 < hint < size_of(self.track.source):  # a header never filled in claims more
            self.count_hint = hint
        else:
            seconds = 0
        streams = enumerate(video_streams(container))
        others = [f"{n} ({summary(s)})" for n, s in streams if n != self.track.number]
        details = {
            "codec": stream.codec_context.codec.canonical_name,
            "container": container.format.long_name,
            "stream": str(self.track.number),
            "other video streams": ", ".join(others),
            "rotation": "" if self.orientation == UPRIGHT else str(self.orientation),
            "duration": f"{seconds:.3f} s" if seconds > 0 else "",
        }
        self.details.update({name: text for name, text in details.items() if text})

    @functools.cached_property
    def index(self) -> Index | None:
        return make_index(self.track)

    @functools.cached_property
    def _decoded_count(self) -> int:
        return sum(1 for _ in self._decode(EVERY_FRAME, threading.Event()))

    def find_count(self) -> int:
        return self._decoded_count if self.index is None else self.index.count_of_frames

    def find_times(self) -> list[float]:
        if self.index is None or self.index.pts is None:
            return [time for _, time in self._decode(EVERY_FRAME, threading.Event())]
        numerator, denominator = self._time_base
        return [pts * numerator / denominator for pts in self.index.pts.tolist()]

    def read_at(
        self, numbers: Sequence[int], convert: Callable[[Any], Any] | None = None
    ) -> Generator[Frame, None, None]:
        """`convert` takes PyAV's frame, not yet turned, and gives what stands for its pixels.

        It may run in another thread and ahead of the caller, so it must not reuse memory.
        """
        ended = threading.Event()
        frames = self._converted(self._decode(numbers, ended), convert)
        if len(numbers) < FEW_FRAMES:
            return frames
        fitting = BATCH_BYTES // (math.prod(self.shape) * self.dtype.itemsize)
        step = (numbers[-1] - numbers[0]) // (len(numbers) - 1)
        return fed_ahead(self.name, frames, max(1, min(fitting, BATCH_FRAMES // step)), ended)

    def decoded(self, numbers: Sequence[int]) -> Generator[tuple[Any, float | None], None, None]:
        """As `read_at`, but PyAV's frames with their times. `orientation` is not applied."""
        return self.read_at(numbers, lambda frame: frame)

    def read_planes(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        layout: Any = self.planes
        buffer = np.empty(layout.length, layout.dtype)
        with contextlib.closing(self.decoded(numbers)) as frames:
            for frame, time in frames:
                pack_planes(frame, self.orientation, buffer)
                yield Frame(buffer, time)

    def as_shown(self) -> tuple[Reader, dict[str, Any]]:
        shown = copy.copy(self)
        shown.is_color = self.is_color or not self._is_gray
        shown._color = "rgb" if shown.is_color else "gray"
        shown.describe((*[3] * shown.is_color, *self.shape[-2:]), self.dtype)
        is_deep = self.dtype.kind == "u" and self._depth > 8
        return shown, {"bit_depth": self._depth} if is_deep else {}

    def _upright_pixels(self, first: Any) -> Convert:
        read, turn = self._pixel_reader(first), self.orientation.apply
        return read if self.orientation == UPRIGHT else lambda frame: turn(read(frame))

    def _converted(self, decoded: Decoded, convert: Convert | None) -> Generator[Frame, None, None]:
        new_tuple = tuple.__new__  # which takes half the time that Frame() does
        with contextlib.closing(decoded):
            for frame, time in decoded:
                convert = convert or self._upright_pixels(frame)
                yield new_tuple(Frame, (convert(frame), time))

    def _keyframe_ahead(self, number: int, wanted: int) -> Start | None:
        """A keyframe and its number, from which `wanted` is nearer than from the frame `number`."""
        is_indexed = "index" in vars(self)  # as after `len`, and then even a short seek pays
        index = self.index if is_indexed or wanted - number >= FAR_START else None
        found = None if index is None else index.keyframe_for(wanted)
        return found if found and found[0] > number else None

    def _decode(self, numbers: Sequence[int], ended: threading.Event) -> Decoded:
        """PyAV's frames with these numbers and their times, until `ended` is set."""
        if not numbers:
            return
        wanted = _Wanted(numbers, ended)
        start = self._keyframe_ahead(0, wanted.number)
        try:
            with self.track.open() as stream:
                while start := (yield from self._stretch(stream, wanted, start)):
                    pass
            return
        except FileError:
            if start is None:
                raise
        # Not every packet marked as a keyframe is one. Real damage is met again from the start.
        with self.track.open() as stream:
            yield from self._stretch(stream, wanted, None, may_seek=False)

    def _stretch(
        self, stream: Any, wanted: _Wanted, start: Start | None, may_seek: bool = True
    ) -> Generator[tuple[Any, float], None, Start | None]:
        """Decodes from `start` or the first frame, and returns where to seek to next, if at all."""
        width, height, format = self.layout
        numerator, denominator = self._time_base
        number, keyframe = start or (0, None)
        indexed_pts = self.index.pts if start and self.index else None
        rate, first_number = self.rate or DEFAULT_RATE, number
        last_timed, last_time, following = 0, 0.0, None
        decoding = Decoding(self.track, stream, keyframe)
        is_timed = decoding.packets.is_timed
        for frame in decoding:
            if frame.width != width or frame.height != height or frame.format.name != format:
                raise self.error(
                    "its frames change from {}x{} {} to {}x{} {} at frame {}".format(
                        *self.layout, *_layout(frame), number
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
            if number == wanted.number:
                yield frame, time
                wanted.number = next(wanted.rest, NO_FRAME)
                if may_seek and wanted.number > number + 1:
                    ahead = self._keyframe_ahead(number + 1, wanted.number)
                    # The decoder works ahead, and a seek to what it has begun would repeat that.
                    if ahead and not decoding.packets.has_reached(ahead[1]):
                        following = ahead
                        break
            elif wanted.ended.is_set():
                return None
            if number == wanted.last:
                break
            number += 1
        else:
            if indexed_pts is not None and number < len(indexed_pts):
                raise self.error(f"frame {number} is not where its index says")
        decoding.finish()
        return following


READER = VideoReader

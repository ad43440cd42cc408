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
from .careful import CarefulDecoding
from .decoding import Decoding, DecodingError, has_frame_per_packet
from .feeding import fed_ahead
from .lengths import find_cut
from .orientation import UPRIGHT, Orientation
from .packets import Index, Keyframe, has_times, make_index
from .pixels import (
    UNCONVERTED,
    Convert,
    bit_depth,
    color_range,
    color_tags,
    converter,
    is_gray,
    palette_entries,
    palette_luma,
    pixel_reader,
)
from .planes import describe_planes, pack_planes
from .ser import read_ser
from .track import Track, container_name, summary, video_streams

COLORS = ("luma", "rgb")
FAR_START = 32  # fewer frames are decoded sooner than the file is indexed
BATCH_BYTES, BATCH_FRAMES = 2**22, 64  # at a time, since each hand-over wakes a thread
FEW_FRAMES = 8  # are not worth a thread
PREDICTED = 2, 3  # AV_PICTURE_TYPE_P and AV_PICTURE_TYPE_B
EVERY_FRAME, NO_FRAME = range(sys.maxsize), -1

Decoded = Generator[tuple[Any, float | None], None, None]  # PyAV's frames and their times
Start = tuple[int, Keyframe]  # a keyframe's number, and how to seek to it


class _Wanted:
    """The frames that a read has yet to give: `number`, and then `rest`."""

    def __init__(self, numbers: Sequence[int], ended: threading.Event) -> None:
        self.rest, self.last, self.ended = iter(numbers), numbers[-1], ended
        self.number = next(self.rest)


def _layout(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _moment(number: int, time: float | None) -> str:
    return f"frame {number}" if time is None else f"{time:.3f} s"


class VideoReader(Reader):
    """Decodes the first frame when it is made, since headers can be wrong about the pixels."""

    format, kind = "video", "a video"
    _palette: str | None = None
    _times: Array | None = None  # where FFmpeg does not read them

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
        try:
            self.track.skip_probe_if_stated()
            self._read_first_frame()
        except FileError as error:
            if cut := find_cut(source):
                raise self.error(cut) from error
            raise

    def _pixel_reader(self, first: Any) -> Convert:
        if self.is_color and first.colorspace in UNCONVERTED:
            raise self.error(
                f"its colours are {UNCONVERTED[first.colorspace]}, which cannot be converted to "
                'RGB; read it with color="luma"'
            )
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
        with self.track.open(is_careful=True) as stream:
            self.header = {**stream.container.metadata, **stream.metadata}
            decoding, causes = CarefulDecoding(self.track, stream), list[str]()
            decoding.on_gap = causes.append  # a read raises for them, unless it skips damage
            first = next(iter(decoding), None)
            if first is None:
                raise decoding.error(next(iter(causes), "damaged, or empty: it gives no frame"))
            if decoding.packets.container == "avi" and first.pict_type in PREDICTED:
                raise self.error("damaged: its first frame is predicted from one that is missing")
            self.track.first_pts = first.pts
            self.track.has_frame_per_packet = has_frame_per_packet(decoding.packets, first)
            self.orientation = Orientation.of(require("av", self.name), first)
            self._note_header(stream)
            self.pixel_format = self.track.pixel_format or first.format.name
            self.layout = first.width, first.height, self.pixel_format
            self.color_range, self.color_tags = color_range(first, self._color), color_tags(first)
            self.stated_tags = first.colorspace, first.color_range
            pixels = self._pixel_reader(first)(first)
            self.describe(self.orientation.apply(pixels).shape, pixels.dtype)
            self.planes = describe_planes(first, self.orientation)
            self._is_gray, depth = is_gray(first.format), bit_depth(first.format)
            if self.dtype.kind == "u":
                self.bit_depth = max(8, min(depth, self.track.stated_depth or depth))
            self.bayer = None if self.is_color else self.orientation.bayer(*self.layout)
            self.track.remember_probe(stream)

    def _note_ser(self, format: Any) -> None:
        ser = read_ser(self.track.source, format.is_big_endian)
        self.header, self._times, self.track.stated_depth = ser.tags, ser.times, ser.bit_depth
        if ser.is_swapped:
            self.track.pixel_format = format.name[:-2] + ("le" if format.is_big_endian else "be")
        if ser.times is not None and len(ser.times) > 1:
            self.rate = float((len(ser.times) - 1) / ser.times[-1])

    def _note_header(self, stream: Any) -> None:
        container, is_timed = stream.container, has_times(stream)
        self._is_timed = is_timed
        # AVI's average counts empty slots. A bare stream has no rate, unless its codec states one.
        average = container_name(stream) != "avi" and stream.average_rate
        rate = (average or stream.guessed_rate) if is_timed else stream.codec_context.framerate
        self.rate = float(rate) if rate else None
        if container_name(stream) == "ser":
            self._note_ser(stream.codec_context.format)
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
            "duration": f"{seconds:.3f} s" if seconds > 0 and is_timed else "",
        }
        self.details.update({name: text for name, text in details.items() if text})

    @functools.cached_property
    def index(self) -> Index | None:
        return None if self.skips_damage else make_index(self.track)

    @functools.cached_property
    def _decoded_times(self) -> list[Any]:
        times: list[Any] = []
        try:
            times.extend(time for _, time in self._decode(EVERY_FRAME, threading.Event()))
        except FileError:
            if self.skips_damage or not times:
                raise
            times.append(math.nan)  # reading this frame raises it again
        return times

    def find_count(self) -> int:
        return len(self._decoded_times) if self.index is None else self.index.count_of_frames

    def find_times(self) -> list[float] | None:
        if self._times is not None and not self.skips_damage:
            return list(self._times.tolist())
        if self.rate is None and not self._is_timed:
            return None
        if self.index is None or self.index.pts is None:
            return self._decoded_times
        numerator, denominator = self._time_base
        times = [pts * numerator / denominator for pts in self.index.pts.tolist()]
        return times + [math.nan] * bool(self.index.damage)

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
        width, _, format = self.layout
        as_first = converter(require("av", self.name), width, format, self.color_tags)
        with contextlib.closing(self.read_at(numbers, as_first)) as frames:
            for frame, time in frames:
                pack_planes(frame, self.orientation, buffer)
                yield Frame(buffer, time)

    def as_shown(self) -> tuple[Reader, dict[str, Any]]:
        shown = copy.copy(self)
        shown.is_color = self.is_color or not self._is_gray
        shown._color = "rgb" if shown.is_color else "gray"
        shown.describe((*[3] * shown.is_color, *self.shape[-2:]), self.dtype)
        return shown, {"bit_depth": self.bit_depth} if (self.bit_depth or 8) > 8 else {}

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
        # An index that is made before the decoder opens tells it whether the groups are open.
        self._keyframe_ahead(0, numbers[:2][-1])
        start = self._keyframe_ahead(0, wanted.number)
        if not self.skips_damage:
            with contextlib.suppress(DecodingError), self.track.open() as stream:
                while start := (yield from self._stretch(stream, wanted, start)):
                    pass
                return
        # Threads blur where damage begins, and the strict decoder also refuses harmless faults.
        if start is not None:
            with contextlib.suppress(DecodingError), self.track.open(is_careful=True) as stream:
                yield from self._stretch(stream, wanted, start, is_careful=True)
                return
        # Not every packet marked as a keyframe is one. Real damage is met again from the start.
        with self.track.open(is_careful=True) as stream:
            yield from self._stretch(stream, wanted, None, is_careful=True)

    def _note_gap(self, causes: list[str], number: int, time: float | None, end: str) -> None:
        """`time` is that of the last frame before the gap, and `number` counts those given."""
        start = _moment(number - 1, time) if number else "the start"
        self.leave_out(f"the frames between {start} and {end}: {causes[0]}")
        causes.clear()

    def _stretch(
        self, stream: Any, wanted: _Wanted, start: Start | None, is_careful: bool = False
    ) -> Generator[tuple[Any, float | None], None, Start | None]:
        """Decodes from `start` or the first frame, and returns where to seek to next, if at all."""
        width, height, format = self.layout
        numerator, denominator = self._time_base
        number, keyframe = start or (0, None)
        indexed_pts = self.index.pts if start and self.index else None
        rate, first_number, gaps = self.rate, number, list[str]()
        last_timed, last_time, following = 0, 0.0, None
        time: float | None = None
        decoding: Any = (CarefulDecoding if is_careful else Decoding)(self.track, stream, keyframe)
        if self.skips_damage:
            decoding.on_gap = gaps.append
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
                raise decoding.error(f"frame {number} is not where its index says")
            before = time
            if is_timed and pts is not None:
                time = last_time = pts * numerator / denominator
                last_timed = number
            elif self._times is not None:
                time = self._times.item(number)
            elif rate:
                time = last_time + (number - last_timed) / rate
            if gaps:
                self._note_gap(gaps, number, before, _moment(number, time))
            if number == wanted.number:
                yield frame, time
                wanted.number = next(wanted.rest, NO_FRAME)
                if not is_careful and wanted.number > number + 1:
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
            if gaps:
                self._note_gap(gaps, number, time, "the end")
            if indexed_pts is not None and number < len(indexed_pts):
                raise decoding.error(f"frame {number} is not where its index says")
        decoding.finish()
        return following


READER = VideoReader

"""Decodes packets, and makes sure that no frame is lost on the way."""

from collections.abc import Iterator
from typing import Any

from ..errors import FileError, require
from .packets import Keyframe, Packets
from .track import Track

# Besides those that code each frame alone, these give one frame for each packet that is shown.
FRAME_PER_PACKET = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "ffv1", "png")
HEADERS_APART = ("h264", "hevc")  # they read the headers in a packet whose picture is skipped
MOST_PIXELS = 2**28  # FFmpeg decodes no larger frame
FRAMES_IN_FLIGHT = 32  # FFmpeg's 16 threads at most, and as many frames held for reordering


def has_frame_per_packet(packets: Packets, first_frame: Any) -> bool:
    decoder = packets.stream.codec_context
    if decoder.codec.intra_only:
        return True
    if packets.codec not in FRAME_PER_PACKET or first_frame.interlaced_frame:
        return False  # each field may have a packet of its own
    # Without times of display, frames that need a group before the file's start cannot be told.
    has_display_times = packets.is_timed and packets.container != "avi"
    return has_display_times or not decoder.has_b_frames or packets.codec == "h264"


class DecodingError(FileError):
    """The container looks whole, but its frames do not come out as they should.

    The reader then decodes again with care, which finds the frame or else that all is well.
    """


class Decoding:
    """One stretch of frames, from the start or from a keyframe.

    `finish` must follow the last frame that is wanted. The stream can then serve a later stretch.
    """

    def __init__(self, track: Track, stream: Any, keyframe: Keyframe | None = None) -> None:
        self.packets = Packets(track, stream, keyframe)
        self._track, self._stream, self._keyframe = track, stream, keyframe
        self._ffmpeg_error = require("av", track.name).FFmpegError
        self._decoded = 0
        self._is_drained = False

    def error(self, cause: str) -> FileError:
        if self._track.max_frame_bytes < MOST_PIXELS:  # decoders report both alike
            cause += f", or a frame is past max_frame_bytes={self._track.max_frame_bytes:,}"
        return DecodingError(self._track.name, cause)

    def _failure(self, error: Any) -> FileError:
        return self.error(f"damaged near frame {self._decoded} ({error.strerror})")

    def _seek(self, keyframe: Keyframe) -> None:
        decoder = self._stream.codec_context
        if not decoder.is_open:
            # The first packet may hold headers that the decoder needs for all the others.
            if decoder.name in HEADERS_APART:
                decoder.skip_frame = "ALL"
            self._stream.decode(next(iter(Packets(self._track, self._stream))))
            decoder.skip_frame = "DEFAULT"
        self._stream.container.seek(keyframe.seek_time, stream=self._stream)

    def _decode(self, packet: Any) -> list[Any]:
        frames: list[Any] = self._stream.codec_context.decode(packet)
        for frame in frames:
            if frame.is_corrupt:
                raise DecodingError(self._track.name, f"damaged near frame {self._decoded}")
            if self.packets.avi_times:
                frame.pts = self.packets.avi_times.popleft()
        return frames

    def _batches(self) -> Iterator[list[Any]]:
        packets, loss = iter(self.packets), None
        while not self._is_drained:
            try:
                packet = next(packets, None)
            except FileError as error:
                packet, loss = None, error
            self._is_drained = packet is None
            if loss is not None:
                # A lost frame may belong before those that were held for reordering.
                frames, held = self._decode(None), self._stream.codec_context.reorder_depth
                self._decoded += min(held, len(frames))
                yield frames[: max(0, len(frames) - held)]
                raise loss
            yield self._decode(packet)

    def __iter__(self) -> Iterator[Any]:
        keyframe = self._keyframe
        try:
            if keyframe is not None:
                self._seek(keyframe)
            for frames in self._batches():
                if keyframe is not None and not self._decoded:
                    frames = [f for f in frames if f.pts is None or f.pts >= keyframe.pts]
                self._decoded += len(frames)
                yield from frames
        except self._ffmpeg_error as error:
            raise self._failure(error) from error

    def finish(self) -> None:
        """Raises if the decoder may have left out a frame."""
        if not self._is_drained:
            try:
                self._decoded += len(self._decode(None))
            except self._ffmpeg_error as error:
                raise self._failure(error) from error
        missing = self.packets.shown - self._decoded
        is_lost = self._track.has_frame_per_packet and missing > self.packets.doubtful
        # PyAV drops an error that threads report while they drain, and the frames that follow it.
        may_be_dropped = self._is_drained and 0 < missing <= FRAMES_IN_FLIGHT
        if is_lost or may_be_dropped:
            raise self.error(f"damaged: {missing} of its frames do not decode")

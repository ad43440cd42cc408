"""Opens a video file, and nothing but that file, and says what is known of its chosen stream."""

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import FileError, require
from ..memory import Source

# Demuxers that read only the file they are given. Playlists and scripts (hls, concat, sdp), name
# patterns (image2) and text drawn as a picture (tty) are left out.
DEMUXERS = (
    "mov,matroska,avi,yuv4mpegpipe,mpegts,mpeg,flv,live_flv,asf,ogg,nut,mxf,gxf,dv,ivf,rm,wtv,swf,"
    "dhav,cine,ser,nsv,nuv,bink,smk,flic,gif,apng,h261,h263,h264,hevc,vvc,av1,obu,apv,m4v,vc1,"
    "mpegvideo,dirac,dnxhd,mjpeg,mpjpeg,jpeg_pipe,png_pipe,j2k_pipe,"
    "mp3,wav,flac,aac,ac3,aiff"  # so that sound is refused for having no video stream
)
# Decoders otherwise paint over damage, or leave a frame out, and only log it.
ERROR_DETECTION = "crccheck+buffer+explode"
# Without "explode", H.264's only flags a damaged frame, and its threads now and then lose the flag.
# With it, it refuses a start at an open group, and some harmless faults.
LENIENT_DETECTION = "crccheck+buffer"
MOST_THREADS = 16  # above which FFmpeg warns
# These state the times and the decoder's headers, and the headers state the pixels.
SELF_DESCRIBED = {(box, codec) for box in ("mov", "matroska") for codec in ("h264", "hevc")}
COVER_ART = 0x400 | 0x800  # AV_DISPOSITION_ATTACHED_PIC and AV_DISPOSITION_TIMED_THUMBNAILS


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _thread_count() -> int:
    """More than FFmpeg's choice, so that no core idles while the caller works on a frame."""
    if torch.utils.data.get_worker_info() is not None:
        # The other workers fill the cores, and each thread decodes a frame past the last wanted.
        return min(MOST_THREADS, torch.get_num_threads())
    return min(MOST_THREADS, 2 * usable_cores() + 1)


def av_version(av: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", av.__version__)[:3]))


def video_streams(container: Any) -> list[Any]:
    return [s for s in container.streams.video if not s.disposition.value & COVER_ART]


def container_name(stream: Any) -> str:
    return str(stream.container.format.name).partition(",")[0]


def summary(stream: Any) -> str:
    decoder = stream.codec_context
    return "no decoder" if decoder is None else f"{decoder.name} {decoder.width}x{decoder.height}"


@dataclasses.dataclass
class Track:
    """One video stream of a file. It holds nothing open."""

    source: Source  # if it is a path, an absolute one
    name: str
    number: int  # among the video streams
    max_frame_bytes: int
    first_pts: int | None = None  # of the first frame that is shown
    has_frame_per_packet: bool = False
    has_open_groups: bool = False  # as far as its packets have been read
    stated_depth: int | None = None  # where it is not that of the pixel format
    pixel_format: str | None = None  # where FFmpeg's is wrong
    reorder_depth: int | None = None  # where that is all that a probe's decoding finds out

    def error(self, cause: str) -> FileError:
        return FileError(self.name, cause)

    @property
    def _max_pixels(self) -> str:
        # A pixel takes a byte or more, and decoders count their padding against this limit.
        return str(min(self.max_frame_bytes * 5 // 4 + 2**17, 2**31 - 1))

    def _open_container(self, may_decode: bool) -> Any:
        av = require("av", self.name)
        is_path = isinstance(self.source, Path)
        options = {
            "format_whitelist": DEMUXERS,
            "protocol_whitelist": "file" if is_path else "none",
        }
        if not may_decode:
            options["codec_whitelist"] = "none"
        # Older PyAV refuses tags that are not UTF-8, and newer PyAV this argument.
        tags = {"metadata_errors": "replace"} if av_version(av) < (19,) else {}
        try:
            return av.open(
                f"file:{self.source}" if is_path else self.source.open("rb"),
                container_options=options,
                options={"max_pixels": self._max_pixels},  # probing decodes too
                **tags,
            )
        except av.FFmpegError as error:
            if error.errno in (errno.ENOENT, errno.EACCES):
                raise OSError(error.errno, error.strerror, self.name) from error
            raise self.error(f"damaged, or not a video ({error.strerror})") from error

    def _choose(self, container: Any) -> Any:
        streams = video_streams(container)
        if not streams:
            others = ", ".join(sorted({s.type for s in container.streams} - {"video"}))
            raise self.error("it has no video stream" + (f", only {others}" if others else ""))
        if self.number >= len(streams):
            listed = ", ".join(f"{n} ({summary(s)})" for n, s in enumerate(streams))
            raise self.error(f"stream is {self.number}, but its video streams are {listed}")
        if streams[self.number].codec_context is None:
            raise self.error("FFmpeg has no decoder for its video stream")
        return streams[self.number]

    def remember_probe(self, stream: Any) -> None:
        """Spares later passes FFmpeg's probe, which decodes the first frames on one thread."""
        decoder = stream.codec_context
        if (container_name(stream), decoder.name) in SELF_DESCRIBED and decoder.extradata_size:
            self.reorder_depth = decoder.reorder_depth

    def skip_probe_if_stated(self) -> None:
        """An MP4's times show how far its frames are reordered, though 0 may mean unknown."""
        with self.source.open("rb") as file:
            is_mp4 = file.read(8)[4:] == b"ftyp"
        if is_mp4:
            with contextlib.suppress(FileError), self.open(may_decode=False) as stream:
                if stream.codec_context.reorder_depth:
                    self.remember_probe(stream)

    @contextlib.contextmanager
    def open(self, *, is_careful: bool = False, may_decode: bool = True) -> Iterator[Any]:
        """PyAV's stream, ready to decode. A careful decoder has one thread, so errors are exact."""
        with self._open_container(may_decode and self.reorder_depth is None) as container:
            stream = self._choose(container)
            decoder = stream.codec_context
            if self.reorder_depth is not None:
                decoder.reorder_depth = self.reorder_depth
            if self.pixel_format is not None:
                decoder.pix_fmt, decoder.codec_tag = self.pixel_format, "\0" * 4
            if container_name(stream) == "cine":
                if decoder.codec_tag.startswith("BIT"):
                    raise self.error("its pixels are packed; save it unpacked, with 16 bits each")
                self.stated_depth = decoder.bits_per_coded_sample
                decoder.bits_per_coded_sample = 16  # or FFmpeg stretches the values to 16 bits
            decoder.thread_type, decoder.thread_count = "AUTO", 1 if is_careful else _thread_count()
            is_lenient = decoder.name == "h264" and (is_careful or self.has_open_groups)
            decoder.options = {
                "err_detect": LENIENT_DETECTION if is_lenient else ERROR_DETECTION,
                "max_pixels": self._max_pixels,
                "flags": "+unaligned",  # or a crop on the left is rounded down
            }
            decoder.copy_opaque = is_careful
            try:
                yield stream
            finally:
                # Older PyAV frees a decoder under the GIL, which its threads may need for logging.
                decoder.flush_buffers()

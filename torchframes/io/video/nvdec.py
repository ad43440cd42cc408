"""Decodes stretches of a video on an NVIDIA GPU's decoders (NVDEC), through PyAV.

FFmpeg writes the frames on CUDA's default stream, and reuses their memory in that stream's order.
So they must be read on that stream too, which is the current one in a new thread.

The hardware conceals damage within a picture's coded data, and FFmpeg does not report it.
"""

import collections
import contextlib
import ctypes
import itertools
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import require
from .packets import Index, Keyframe, Packets
from .pixels import color_tags
from .planes import plane_views
from .reader import VideoReader
from .track import av_version

CODECS = {"h264": 4, "hevc": 8, "vp9": 10, "av1": 11}  # to NVIDIA's cudaVideoCodec
DEPTHS = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10, "yuv420p12le": 12}
CHROMA_420 = 1  # a cudaVideoChromaFormat
FIRST_PYAV = (18, 1, 1)  # that can decode in torch's CUDA context
SHORTEST_STRETCH = 60  # frames, since a decoder is drained after each
FRAMES_IN_FLIGHT = 3  # FFmpeg's threads keep the hardware fed while Python handles a frame
ZEROS = bytes(16)  # H.264 and HEVC never have so many within a packet


class CannotDecodeError(Exception):
    """Says why the GPU cannot give the frames that the CPU would."""


class _Capabilities(ctypes.Structure):
    """CUVIDDECODECAPS."""

    _fields_ = (
        ("codec", ctypes.c_int),
        ("chroma", ctypes.c_int),
        ("bits_past_8", ctypes.c_uint),
        ("reserved", ctypes.c_uint * 3),
        ("is_supported", ctypes.c_ubyte),
        ("decoders", ctypes.c_ubyte),
        ("formats", ctypes.c_ushort),
        ("max_width", ctypes.c_uint),
        ("max_height", ctypes.c_uint),
        ("max_macroblocks", ctypes.c_uint),
        ("min_width", ctypes.c_ushort),
        ("min_height", ctypes.c_ushort),
        ("rest", ctypes.c_uint * 11),
    )


class Stretch(NamedTuple):
    """Frames that one decoder gives without seeking."""

    keyframe: Keyframe | None  # None for the start of the file
    numbers: Sequence[int]


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    """Make torch's CUDA context current, which takes a first call in each thread."""
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()
        yield


def check_video(reader: VideoReader) -> None:
    """Raise `CannotDecodeError` for what no GPU would serve."""
    if reader.details["codec"] not in CODECS:
        raise CannotDecodeError(f"its codec is {reader.details['codec']}, not {', '.join(CODECS)}")
    if reader.pixel_format not in DEPTHS:
        raise CannotDecodeError(f"its pixels are {reader.pixel_format}, not planar 4:2:0")
    if (version := av_version(require("av", reader.name))) < FIRST_PYAV:
        names = (".".join(map(str, numbers)) for numbers in (version, FIRST_PYAV))
        raise CannotDecodeError("PyAV is {}, and it takes {} or later".format(*names))


def count_decoders(reader: VideoReader, device: torch.device) -> int:
    """How many of the GPU's decoders take this video. With none, raise `CannotDecodeError`."""
    codec, depth = reader.details["codec"], DEPTHS[str(reader.pixel_format)]
    av = require("av", reader.name)
    configs = av.Codec(codec, "r").hardware_configs
    if not any(config.device_type == av.codec.hwaccel.HWDeviceType.cuda for config in configs):
        raise CannotDecodeError(f"this PyAV's FFmpeg was built without NVDEC for {codec}")
    try:
        ask = ctypes.CDLL("libnvcuvid.so.1").cuvidGetDecoderCaps
    except OSError as error:
        raise CannotDecodeError(
            "the driver's libnvcuvid is missing; in a container, add video to "
            "NVIDIA_DRIVER_CAPABILITIES"
        ) from error
    caps = _Capabilities(CODECS[codec], CHROMA_420, depth - 8)
    with _in_context(device):
        has_failed = ask(ctypes.byref(caps))
    width, height, _ = reader.layout
    fits = (
        caps.min_width <= width <= caps.max_width and caps.min_height <= height <= caps.max_height
    )
    if has_failed or not caps.is_supported or not fits:
        name = torch.cuda.get_device_name(device)
        raise CannotDecodeError(
            f"the {name} does not decode {depth}-bit {codec} of {width}x{height}"
        )
    return max(1, int(caps.decoders))


def split_at_keyframes(index: Index | None, numbers: Sequence[int]) -> list[Stretch]:
    """`numbers` rise, and are all in the file."""
    if index is None or index.pts is None or not len(index.keyframes):
        raise CannotDecodeError("its packets do not tell each frame's number and time")
    starts = np.searchsorted(index.pts, index.keyframes[:, 0])
    groups = np.searchsorted(starts, numbers, "right")
    cuts = [0]
    for at in (np.flatnonzero(np.diff(groups)) + 1).tolist():
        skips_a_group = groups[at] > groups[at - 1] + 1
        if skips_a_group or numbers[at] - numbers[cuts[-1]] >= SHORTEST_STRETCH:
            cuts.append(at)
    parts = (numbers[first:last] for first, last in itertools.pairwise([*cuts, len(numbers)]))
    return [Stretch((index.keyframe_for(part[0]) or (0, None))[1], part) for part in parts]


def _open_decoder(av: Any, name: str, device: torch.device) -> Any:
    # FFmpeg would make the primary context anew with flags of its own, which torch's use forbids.
    accelerator = av.codec.hwaccel.HWAccel(
        "cuda",
        device=device.index,
        allow_software_fallback=False,
        options={"current_ctx": "1", "primary_ctx": "0"},
        is_hw_owned=True,
    )
    return av.CodecContext.create(name, "r", hwaccel=accelerator)


def _as_tensors(frame: Any) -> tuple[Tensor, Tensor]:
    """Views of the luma `(H, W)` and the chroma `(h, w, 2)`. Deep samples fill the high bits."""
    luma, chroma = (torch.from_dlpack(plane.__dlpack__()) for plane in frame.planes)
    return luma, chroma


def _low_bits(planes: Tensor, depth: int) -> Tensor:
    """Torch cannot shift or flip uint16, so deep planes are int16 until they are upright."""
    return planes if depth == 8 else planes.view(torch.int16) >> (16 - depth) & (2**depth - 1)


class GpuDecoder:
    """One decoder and an open file, for one thread. It takes stretches in rising order."""

    def __init__(
        self, reader: VideoReader, stream: Any, device: torch.device, is_converted: bool
    ) -> None:
        self._is_converted, self._checked_tags = is_converted, {reader.stated_tags}
        self._reader, self._stream, stated = reader, stream, stream.codec_context
        self._decoder = _open_decoder(require("av", reader.name), reader.details["codec"], device)
        self._escapes_zeros = reader.details["codec"] in ("h264", "hevc")
        self._decoder.extradata, self._decoder.options = stated.extradata, stated.options
        self._decoder.reorder_depth = stated.reorder_depth
        self._decoder.thread_type, self._decoder.thread_count = "FRAME", FRAMES_IN_FLIGHT

    def _decode(
        self, keyframe: Keyframe | None, times: set[int], stop: threading.Event
    ) -> Iterator[Any]:
        """Feed packets until those of all these presentation times are in."""
        if keyframe is not None:
            self._stream.container.seek(keyframe.seek_time, stream=self._stream)
        for packet in Packets(self._reader.track, self._stream, keyframe):
            if self._escapes_zeros and ZEROS in bytes(packet).rstrip(b"\0"):
                raise CannotDecodeError("it has a run of zeros, which the GPU would paint over")
            yield from self._decoder.decode(packet)
            if not packet.is_discard:
                times.discard(packet.pts)
            if not times or stop.is_set():
                break
        yield from self._decoder.decode(None)
        self._decoder.flush_buffers()

    def _check_colors(self, frame: Any, number: int) -> None:
        """A splice may change the matrix or the range, and only the CPU follows that."""
        tags = frame.colorspace, frame.color_range
        if tags in self._checked_tags:
            return
        # This decoder lacks the container's tags, so its own only tell when to ask the CPU.
        for on_cpu, _ in self._reader.decoded([number]):
            if color_tags(on_cpu) != self._reader.color_tags:
                raise CannotDecodeError(f"frame {number} has another colour matrix or range")
        self._checked_tags.add(tags)

    def frames(self, stretch: Stretch, stop: threading.Event) -> Iterator[tuple[Tensor, Tensor]]:
        index: Any = self._reader.index
        wanted = collections.deque(index.pts[np.asarray(stretch.numbers)].tolist())
        for frame in self._decode(stretch.keyframe, set(wanted), stop):
            if frame.is_corrupt or (frame.width, frame.height) != self._reader.layout[:2]:
                break
            if wanted and frame.pts == wanted[0]:
                if self._is_converted:
                    self._check_colors(frame, stretch.numbers[-len(wanted)])
                wanted.popleft()
                yield _as_tensors(frame)
        if wanted:
            raise CannotDecodeError(f"the GPU did not give frame {stretch.numbers[-len(wanted)]}")


def check_against_cpu(reader: VideoReader, number: int, planes: tuple[Tensor, Tensor]) -> None:
    """Refuse a video that the GPU decodes differently, such as one cropped at the left or top."""
    depth = DEPTHS[str(reader.pixel_format)]
    luma, chroma = (_low_bits(plane, depth).cpu().numpy() for plane in planes)
    for frame, _ in reader.decoded([number]):
        pairs = zip(plane_views(frame), (luma, chroma[..., 0], chroma[..., 1]), strict=True)
        if not all(itertools.starmap(np.array_equal, pairs)):
            raise CannotDecodeError(f"the GPU's frame {number} differs from the CPU's")


def stack_upright(reader: VideoReader, planes: Sequence[Tensor]) -> Tensor:
    """Luma or chroma planes as `(T, H, W)` or `(T, 2, h, w)`, with the CPU's values."""
    stack = _low_bits(torch.stack(list(planes)), DEPTHS[str(reader.pixel_format)])
    turn = reader.orientation
    stack = stack.transpose(1, 2) if turn.is_swapped else stack
    if backwards := [dim for dim, step in ((1, turn.down), (2, turn.right)) if step < 0]:
        stack = stack.flip(backwards)
    return (stack.movedim(3, 1) if stack.dim() == 4 else stack).view(planes[0].dtype)


def decode_stretches(
    reader: VideoReader,
    stretches: Iterable[Stretch],
    device: torch.device,
    stop: threading.Event,
    is_converted: bool = False,
) -> Generator[Iterator[tuple[Tensor, Tensor]], None, None]:
    """The planes of each stretch's frames, from one decoder. Use each up before the next."""
    with _in_context(device), reader.track.open() as stream:
        decoder = GpuDecoder(reader, stream, device, is_converted)
        for stretch in stretches:
            yield decoder.frames(stretch, stop)

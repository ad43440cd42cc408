"""Reads a file's frames to a device as chunks, with either decoder and in any order."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..io.errors import FileError, require
from ..io.video.nvdec import CannotDecodeError
from ..io.video.reader import VideoReader
from ..streaming.chunks import frames_of, stream_chunks, tune_for_kernels
from ..streaming.device_transfer import DeviceTransfer
from ..streaming.sizing import CHUNK_BYTES, ChunkSizing
from ..streaming.sources import FrameSource, open_source
from .gpu_decoding import DecodingPlan, OnPlanes, decode_on_gpu, plan_decoding

if TYPE_CHECKING:
    from .frame_file import FrameFile

Chunks = Generator[Tensor, None, None]

# Chunks of a pipe are small, so that results follow a camera closely.
PIPE_CHUNK_BYTES, PIPE_CHUNK_FRAMES = 2**22, 16
REORDER_BYTES = 2**28
DECODED_FOR = "cuda"  # the type of device whose own decoders are used


class Reading(NamedTuple):
    """Where one pass over a file takes its frames, and what it may use."""

    transfer: DeviceTransfer
    memory_limit: int | None = None
    on_time: Callable[[float], None] | None = None  # gets each frame's time, if the file has one
    reorder_bytes: float = REORDER_BYTES  # of frames that are held to be put in the order asked for


class Conversion(NamedTuple):
    """What turns the Y, U and V planes of some frames into other frames."""

    apply: OnPlanes
    frame_bytes: int  # of the result


def _stream(
    file: "FrameFile", source: FrameSource, reading: Reading, by_frame: bool, copy: bool
) -> Chunks:
    chunk_frames = None
    if file.is_pipe and source.spec is not None:
        room = min(PIPE_CHUNK_BYTES, (reading.memory_limit or 2 * PIPE_CHUNK_BYTES) // 2)
        chunk_frames = max(1, min(PIPE_CHUNK_FRAMES, room // max(1, source.spec.nbytes)))
    sizing = ChunkSizing(chunk_frames, 0, reading.memory_limit)
    if file.is_pipe:
        sizing.ahead = False  # read in this thread, where a signal can end the read
    elif not copy:
        tune_for_kernels(sizing, source, reading.transfer, by_frame)
    return frames_of(stream_chunks(source, reading.transfer, sizing))


def read_chunks(
    file: "FrameFile", reading: Reading, *, by_frame: bool, copy: bool = False
) -> Chunks:
    """The file as chunks on the device. Without `copy`, each is read-only and is reused.

    `by_frame` says that the consumer is as fast on single frames as on large chunks.
    """
    yield from _stream(file, open_source(file, copy, *reading), reading, by_frame, copy)


def in_parts(chunk: Tensor, result_bytes: int, reading: Reading) -> Sequence[Tensor]:
    """Cut a chunk so that no part's result is large, even if its frames are enlarged."""
    room = min(CHUNK_BYTES, reading.memory_limit or CHUNK_BYTES)
    return torch.split(chunk, max(1, room // result_bytes))


def choose_plan(file: "FrameFile", reading: Reading, wants_planes: bool) -> DecodingPlan | str:
    """How the GPU decodes a file whose numbers rise, or else why the CPU does."""
    reader, device = file._reader, reading.transfer.device
    if not isinstance(reader, VideoReader):
        return "it is not a video"
    if reader.decoder == "cpu":
        return "it was asked for"
    if device.type != DECODED_FOR or not file._numbers:
        return "no frames go to a GPU"
    reader.check_unchanged()
    is_automatic = reader.decoder == "auto"
    try:
        if reader.is_color and not wants_planes:
            raise CannotDecodeError("only the CPU converts whole frames to RGB; use preprocess")
        if is_automatic and reading.memory_limit is not None:
            raise CannotDecodeError("a decoder's own memory cannot be held to a memory_limit")
        return plan_decoding(reader, file._numbers, device, only_if_faster=is_automatic)
    except FileError:  # the CPU gives the frames before the damage, and then raises
        return "it is damaged"
    except CannotDecodeError as error:
        if is_automatic:
            return str(error)
        raise _refusal(reader, error) from None


def _refusal(reader: VideoReader, cause: Exception) -> FileError:
    return reader.error(f'the GPU cannot decode it: {cause}; decoder="auto" would use the CPU')


def _from_cpu(file: "FrameFile", reading: Reading, conversion: Conversion | None) -> Chunks:
    planes = file._reader.planes if conversion else None
    source = open_source(file._lend_from_cpu(reading.on_time, as_planes=planes is not None))
    with contextlib.closing(_stream(file, source, reading, by_frame=True, copy=False)) as chunks:
        for chunk in chunks:
            if conversion is None or planes is None:
                yield chunk
                continue
            for part in in_parts(chunk, conversion.frame_bytes, reading):
                yield conversion.apply(*planes.split(part))


def _from_gpu(
    file: "FrameFile", plan: DecodingPlan, reading: Reading, conversion: Conversion | None
) -> Chunks:
    """Where the GPU fails, the CPU goes on. So damage raises the same error on both."""
    reader: Any = file._reader
    on_planes, frame_bytes = conversion or (None, file._frame_bytes)
    blocks = decode_on_gpu(
        reader, plan, reading.transfer, on_planes, frame_bytes, reading.memory_limit
    )
    done, times = 0, reader.find_times() if reading.on_time else []
    try:
        with contextlib.closing(blocks):
            for block in blocks:
                for number in file._numbers[done : done + len(block)] if reading.on_time else ():
                    reading.on_time(times[number])  # type: ignore[misc]
                done += len(block)
                yield block
        return
    except (CannotDecodeError, FileError, require("av", file.name).FFmpegError) as error:
        if reader.decoder == "gpu":
            for _ in file[done : done + max(len(each.numbers) for each in plan.stretches)]._read():
                pass
            raise _refusal(reader, error) from error
    yield from _from_cpu(file[done:], reading, conversion)


def _reordered(file: "FrameFile", reading: Reading, conversion: Conversion | None) -> Chunks:
    """Read as many frames as may be held in the file's order, and give them in the caller's."""
    frame_bytes = conversion.frame_bytes if conversion else file._frame_bytes
    room = min(reading.reorder_bytes, reading.memory_limit or torch.inf)
    count = max(1, int(min(len(file), room / frame_bytes)))
    for start in range(0, len(file), count):
        numbers, places = np.unique(file._numbers[start : start + count], return_inverse=True)
        times: list[float] = []
        part = file._pick(tuple(numbers.tolist()))
        with contextlib.closing(
            read_file(part, reading._replace(on_time=times.append), conversion)
        ) as chunks:
            frames = [frame for chunk in chunks for frame in chunk.clone()]
        for place in places:
            if times and reading.on_time:
                reading.on_time(times[place])
            yield frames[place][None]


def read_file(
    file: "FrameFile",
    reading: Reading,
    conversion: Conversion | None = None,
    plan: DecodingPlan | str | None = None,
) -> Chunks:
    """Chunks of any length, each ready for the current stream and valid until the next."""
    if not file._is_in_order:
        return _reordered(file, reading, conversion)
    plan = plan or choose_plan(file, reading, conversion is not None)
    if isinstance(plan, str):
        return _from_cpu(file, reading, conversion)
    return _from_gpu(file, plan, reading, conversion)

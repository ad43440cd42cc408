"""`chunks`: a source as stacks on a device, each uploaded while the one before is in use."""

import contextlib
import operator
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ahead import run_ahead
from .device_transfer import DeviceLike, DeviceTransfer, open_transfer, refuse_capture
from .in_place import can_read_in_place, reading_in_place
from .memory.pool import Event
from .sizing import CACHED_CHUNK_BYTES, LARGE_CHUNK_BYTES, ChunkSizing
from .sources import (
    SMALL_FRAME,
    ArraySource,
    ChunkedSource,
    FrameSource,
    FrameSpec,
    IterableSource,
    Reading,
    open_source,
    to_frame,
)
from .staging import is_direct
from .streams import Stream

SUMMED_FRAMES = 8  # Sum this many frames at once, since each chunk reads and writes the totals.


class Chunk(NamedTuple):
    start: int  # the number of its first frame
    frames: Tensor


def note(error: BaseException, text: str) -> None:
    """Add a line to an error's traceback, as `add_note` does from Python 3.11 on."""
    with contextlib.suppress(AttributeError):
        error.__notes__ = [*getattr(error, "__notes__", []), f"torchframes: {text}"]


def _slices(source: FrameSource, sizing: ChunkSizing) -> Generator[Chunk, None, None]:
    """Views of a source that is already on the device."""
    start, stop, length = 0, 0, source.length or 0
    while stop < length:
        stop = min(length, start + sizing.frames)
        yield Chunk(start, source.view(start, stop))
        source.release(start, stop - sizing.overlap)
        start = stop - sizing.overlap


def _pinned_slices(
    frames: Tensor, transfer: DeviceTransfer, sizing: ChunkSizing
) -> Generator[Chunk, None, None]:
    with reading_in_place(transfer, frames) as view:
        yield from _slices(ArraySource(view, copied=False), sizing)


@contextlib.contextmanager
def _noting_position(source: FrameSource) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        note(error, f"raised while reading the source at frame {source.position}")
        raise


def _borrowed(
    source: IterableSource, spec: FrameSpec, transfer: DeviceTransfer, sizing: ChunkSizing
) -> Generator[Chunk, None, None]:
    """CPU chunks that the next may overwrite: the source's own frames, or one recycled tensor."""
    stop = threading.Event()
    with _noting_position(source):
        if sizing.frames == 1 and spec.device == transfer.device:
            for frame in source.take(torch.inf, stop):
                yield Chunk(source.position, to_frame(frame)[None])
            return
        frames = _allocate(source, spec, transfer, sizing, [])
        while source.most_left():
            start = source.position
            source.read(transfer, transfer.current(), frames, stop)
            yield Chunk(start, frames[: source.position - start])


def _allocate(
    source: FrameSource,
    spec: FrameSpec,
    transfer: DeviceTransfer,
    sizing: ChunkSizing,
    tail: list[Tensor],
) -> Tensor:
    """Allocate a chunk. The first call also allocates `tail`, which carries the overlap."""
    while True:
        kept = min(sizing.overlap, source.position)
        count = int(min(sizing.frames, kept + source.most_left()))
        try:
            with torch.inference_mode(False):  # Only then does torch count in-place changes.
                if sizing.overlap and not tail:
                    shape = min(sizing.overlap, count), *spec.shape
                    tail.append(transfer.empty(shape, spec.dtype, source.order))
                return transfer.empty((count, *spec.shape), spec.dtype, source.order)
        except torch.OutOfMemoryError as error:
            sizing.shrink(count, error)


def _fill(
    source: FrameSource,
    transfer: DeviceTransfer,
    stream: Stream,
    frames: Tensor,
    tail: list[Tensor],
    stop: threading.Event,
) -> tuple[Chunk, BaseException | None]:
    """Read the next chunk. If the source fails, return the frames before that, and the error."""
    first, failure = source.position, None
    kept = len(tail[0]) if tail and first else 0
    if kept:
        stream.copy(frames[:kept], tail[0])
    try:
        source.read(transfer, stream, frames[kept:], stop)
    except BaseException as error:
        failure = error
    frames = frames[: kept + source.position - first]
    if tail and len(frames) > len(tail[0]):  # a copy, since the consumer may change its chunk
        stream.copy(tail[0], frames[-len(tail[0]) :])
    return Chunk(first - kept, frames), failure


def _uploads(
    source: FrameSource,
    spec: FrameSpec,
    transfer: DeviceTransfer,
    stream: Stream,
    sizing: ChunkSizing,
    stop: threading.Event,
) -> Generator[tuple[Chunk, Event], None, None]:
    """Upload chunks on `stream`, and yield each with the event of its arrival."""
    tail: list[Tensor] = []  # Once allocated, it holds one tensor: the frames of the overlap.
    ready = None
    try:
        with _noting_position(source):
            while source.most_left() and not stop.is_set():
                first = source.position
                with stream.entered():
                    frames = _allocate(source, spec, transfer, sizing, tail)
                    chunk, failure = _fill(source, transfer, stream, frames, tail, stop)
                # We spin on the last upload, since Python runs slowly just after a sleep.
                ready = stream.record_event(spin=True)
                # Keep no reference while suspended, so that the consumer can free the chunk.
                parcel = [chunk]
                del chunk, frames
                if source.position > first:
                    yield parcel.pop(), ready
                if failure is not None:
                    raise failure
    finally:
        if ready is not None and spec.device.type == "cpu":  # the device may be reading the source
            ready.synchronize()


def _arrivals(
    source: FrameSource, spec: FrameSpec, transfer: DeviceTransfer, sizing: ChunkSizing
) -> Generator[Chunk, None, None]:
    """Uploaded chunks, each made ready for the consumer's current stream."""
    stop = threading.Event()
    # Frames on a GPU need no thread: the caller's stream writes them, and they are quick to copy.
    if sizing.ahead and spec.device.type == "cpu":
        made = _uploads(source, spec, transfer, transfer.upload, sizing, stop)
        uploads = run_ahead(made, transfer, sizing.depth, stop)
    else:
        uploads = _uploads(source, spec, transfer, transfer.current(), sizing, stop)

    def arrive(upload: tuple[Chunk, Event]) -> Chunk:
        (chunk, ready), stream = upload, transfer.current()
        stream.wait(ready)
        stream.hold(chunk.frames)
        return chunk

    with contextlib.closing(uploads):
        yield from map(arrive, uploads)


def _regrouped(
    source: ChunkedSource, transfer: DeviceTransfer, sizing: ChunkSizing, copies: int
) -> Generator[Chunk, None, None]:
    """The chunks may come from the caller's own function. So they are made only in the caller's
    loop and thread, where its autocast and other modes hold."""
    with contextlib.closing(source):
        refuse_capture(transfer, "streaming")
        if source.spec is not None:
            sizing.ahead = False
            sizing.fit(transfer, source.spec.nbytes, copies)
            yield from _arrivals(source, source.spec, transfer, sizing)


def stream_chunks(
    source: FrameSource, transfer: DeviceTransfer, sizing: ChunkSizing, copies: int = 1
) -> Generator[Chunk, None, None]:
    """Chunks ready for the current stream. Close it to end the thread that reads ahead."""
    if isinstance(source, ChunkedSource):
        return _regrouped(source, transfer, sizing, copies)
    if source.spec is None:
        return _slices(source, sizing)
    sizing.most_bytes //= source.spread  # With a step, a chunk maps more of a file than it holds.
    sizing.fit(transfer, source.spec.nbytes, copies)
    if source.is_on(transfer):
        return _slices(source, sizing)
    if sizing.only_reads and transfer.is_integrated:
        frames = source.whole()
        if frames is not None and can_read_in_place(transfer, frames):
            return _pinned_slices(frames, transfer, sizing)
    if sizing.may_borrow and isinstance(source, IterableSource):
        return _borrowed(source, source.spec, transfer, sizing)
    refuse_capture(transfer, "streaming")
    return _arrivals(source, source.spec, transfer, sizing)


def tune_for_kernels(
    sizing: ChunkSizing, source: FrameSource, transfer: DeviceTransfer, by_frame: bool = False
) -> None:
    """Adjust `sizing` for our own ops, which are quick, never block and only read their chunks.

    `by_frame` says that the op is no slower on one frame at a time.
    """
    if source.spec is None or not isinstance(source, ArraySource):
        if by_frame and not transfer.stages and source.spec is not None:
            # On the CPU, read large frames where they lie, and small ones through a cached chunk.
            is_small = source.spec.nbytes < SMALL_FRAME
            sizing.most_bytes, sizing.may_borrow = CACHED_CHUNK_BYTES if is_small else 0, True
        return
    sizing.only_reads = True
    if transfer.stages:
        sizing.most_bytes = LARGE_CHUNK_BYTES
    elif not by_frame:
        batch = min(LARGE_CHUNK_BYTES, SUMMED_FRAMES * source.spec.nbytes)
        sizing.most_bytes = max(sizing.most_bytes, batch)
    # Staged copies overlap the kernels without a thread. Pinned frames overlap them only on the
    # upload stream, which the reader thread uses. Starting it pays only for a long source.
    is_long = (source.length or 0) * source.spec.nbytes > 8 * LARGE_CHUNK_BYTES
    needs_stream = is_long and transfer.stages and is_direct(transfer, source.view(0, 2))
    sizing.ahead = needs_stream or not source.in_memory


def frames_of(arrivals: Generator[Chunk, None, None]) -> Generator[Tensor, None, None]:
    with contextlib.closing(arrivals):
        # Unlike a loop variable, `map` does not keep a chunk while the next is allocated.
        yield from map(operator.attrgetter("frames"), arrivals)


def chunks(
    source: Any,
    *,
    chunk_frames: int | None = None,
    overlap: int = 0,
    device: DeviceLike = None,
    memory_limit: int | None = None,
) -> Generator[Tensor, None, None]:
    """Yield a source as stacks on a device, which a thread reads and uploads ahead.

    A chunk is ready for the current stream, and stays valid while it is held. It is always a copy,
    also of a source that is already on the device, so writing to it never changes the source.

    Args:
        source: A tensor, array or memmap, cut along dimension 0, an opened file, or any iterable of
            frames. An iterable may reuse its buffer.
        chunk_frames: The frames in a chunk, overlap included. By default up to 64 MiB of them.
        overlap: Each chunk starts with this many of the last frames of the one before.
        device: The default is CUDA where there is one, and otherwise the CPU.
        memory_limit: Bytes of the device for the chunk in hand and those on their way. It must
            hold two chunks.

    Yields:
        Stacks of `chunk_frames` frames, of which the last may be shorter. If the source fails, the
        frames before that come first, and then its error is raised.

    Example:
        >>> import torch, torchframes
        >>> frames = torch.zeros(10, 4, 6)
        >>> [len(chunk) for chunk in torchframes.chunks(frames, chunk_frames=4)]
        [4, 4, 2]
    """
    sizing, transfer = ChunkSizing(chunk_frames, overlap, memory_limit), open_transfer(device)
    opened = open_source(source, True, Reading(transfer, memory_limit, chunk_frames))
    return frames_of(stream_chunks(opened, transfer, sizing))

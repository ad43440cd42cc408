"""Copies between the host and a device.

A GPU copies quickly only from pinned memory, so other host memory is *staged*: it passes through
recycled pinned buffers, a segment at a time. The host copies one segment while the GPU copies
another.
"""

import collections

import torch
from torch import Tensor

from ..core.torch_private import is_zero_tensor
from .copiers import PARALLEL_BYTES, HostCopy, copy_alone, copy_whole
from .device_transfer import DeviceTransfer
from .memory.pinned import is_pinned
from .memory.pool import LARGEST_BUFFER, Event, StagingBuffer, pool
from .streams import Stream

SEGMENTS_IN_FLIGHT = 3
SMALL_UPLOAD = 2**17  # bytes, which the host copies in less time than another stream would save


def memory_order(tensor: Tensor, first: int = 0) -> list[int]:
    """The tensor's dimensions by falling stride. The `first` few keep their places."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor[(0,) * first], device="meta").stride()
    return [
        *range(first),
        *(first + d for d in sorted(range(len(strides)), key=lambda d: -strides[d])),
    ]


def snapshot(transfer: DeviceTransfer, result: Tensor) -> Tensor:
    """Copy a result that will be downloaded later, since the code that made it may reuse it."""
    if transfer.must_download(result):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def is_plain(tensor: Tensor) -> bool:
    """Whether copying the tensor's bytes copies its values, in order."""
    is_dense = type(tensor) is Tensor and tensor.is_contiguous()
    return is_dense and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))


def is_direct(transfer: DeviceTransfer, on_host: Tensor) -> bool:
    """Whether a copy to or from this tensor needs no staging."""
    if not transfer.stages or not on_host.is_cpu or type(on_host) is not Tensor:
        return True
    return is_plain(on_host) and is_pinned(on_host)


def as_bytes(contiguous: Tensor) -> Tensor:
    """A flat uint8 view of a contiguous tensor."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def copy_now(target: Tensor, source: Tensor) -> None:
    """`copy_`, but libc makes a host copy that is small or has few threads.

    Torch's threads spin on every core after a copy, and two of them are slower than libc alone.
    """
    is_serial = source.nbytes < PARALLEL_BYTES or torch.get_num_threads() <= 2
    if is_serial and source.is_cpu and target.is_cpu and is_plain(source) and is_plain(target):
        copy_alone(target, source, source.nbytes)
    else:
        target.copy_(source)


def _largest_slice(host: Tensor, offset: int, room: int) -> Tensor:
    """The largest slice of at most `room` bytes that starts `offset` bytes into `host`.

    Bytes are counted as if `host` were contiguous.
    """
    host = host[None]
    while True:
        row = host.nbytes // len(host)
        index, offset = divmod(offset, row)
        if offset == 0 and row <= room:
            return host[index : index + room // row]
        host = host[index]


class StagedSegment:
    """As much of a host tensor, from byte `offset` on, as fits in one staging buffer."""

    def __init__(self, host: Tensor, offset: int, buffer: StagingBuffer) -> None:
        self._offset, self._buffer, room = offset, buffer, buffer.size
        self._is_plain, self._copy = is_plain(host), HostCopy()
        self._host = host if self._is_plain else _largest_slice(host, offset, room)
        self.nbytes = min(room, host.nbytes - offset) if self._is_plain else self._host.nbytes

    def in_buffer(self) -> Tensor:
        memory = self._buffer.memory  # A slice releases the GIL, which is slow to get back.
        return memory if self.nbytes == memory.nbytes else memory[: self.nbytes]

    def within(self, device_bytes: Tensor) -> Tensor:
        if self.nbytes == device_bytes.nbytes:
            return device_bytes
        return device_bytes[self._offset : self._offset + self.nbytes]

    def start_filling(self) -> None:
        """Start to copy from the host tensor to the buffer."""
        if self._is_plain:
            self._copy.start(self._buffer.memory, 0, self._host, self._offset, self.nbytes)
        else:
            self._buffer.view_like(self._host).copy_(self._host)

    def drain(self) -> None:
        """Copy from the buffer to the host tensor."""
        self.wait()  # for an earlier call that Ctrl-C interrupted
        if self._is_plain:
            self._copy.start(self._host, self._offset, self._buffer.memory, 0, self.nbytes)
            self.wait()
        else:
            self._host.copy_(self._buffer.view_like(self._host))

    def wait(self) -> None:
        self._copy.wait()

    def release(self, free_after: Event | None) -> None:
        self.wait()
        pool.release(self._buffer, free_after)


def _stage(stream: Stream, target: Tensor, source: Tensor) -> None:
    filling: collections.deque[StagedSegment] = collections.deque()
    offset, end, target = 0, source.nbytes, as_bytes(target)
    ahead = SEGMENTS_IN_FLIGHT if is_plain(source) else 1  # Strided copies are synchronous.
    try:
        while offset < end or filling:
            if offset < end and len(filling) < ahead:
                filling.append(segment := StagedSegment(source, offset, pool.lease(end - offset)))
                segment.start_filling()
                offset += segment.nbytes
            else:
                segment = filling[0]
                segment.wait()
                stream.copy(segment.within(target), segment.in_buffer())
                # A thread that slept on this event would wake too late to keep the GPU busy.
                sent = stream.record_event(spin=True)
                filling.popleft().release(sent)
    finally:
        for segment in filling:
            segment.release(stream.record_event())


def upload(transfer: DeviceTransfer, stream: Stream, target: Tensor, source: Tensor) -> bool:
    """Queue a copy into a dense device tensor. `stream` must be the current stream.

    Returns whether the device will read `source` itself, which must then not change until it has.
    """
    if not target.is_contiguous():
        order = memory_order(target)
        target, source = target.permute(order), source.permute(order)
    if is_direct(transfer, source):
        (stream.copy if transfer.stages else copy_now)(target, source)
        return transfer.stages and source.is_cpu
    _stage(stream, target, source)
    return False


def send(transfer: DeviceTransfer, stream: Stream, target: Tensor, source: Tensor) -> bool:
    """As `upload`, from any stream. The caller keeps a source that is read until it has been."""
    if source.is_cpu and transfer.stages and is_plain(source) and is_pinned(source):
        stream.copy_bytes(target, source, source.nbytes)
        return True
    with stream.entered():
        return upload(transfer, stream, target, source)


def lease_whole(nbytes: int) -> StagingBuffer | None:
    """One pinned buffer for all these bytes, if the pool has one so large."""
    if not 0 < nbytes <= LARGEST_BUFFER:
        return None
    buffer = pool.lease(nbytes)
    if buffer.size >= nbytes and buffer.region is not None:
        return buffer
    pool.release(buffer, None)
    return None


def stage_whole(transfer: DeviceTransfer, frame: Tensor) -> StagingBuffer | None:
    """A pinned copy of a plain host frame, unless it needs none or is too large for one buffer."""
    if not (transfer.stages and frame.is_cpu and is_plain(frame)):
        return None
    nbytes = frame.nbytes
    buffer = None if nbytes > SMALL_UPLOAD and is_pinned(frame) else lease_whole(nbytes)
    if buffer is not None:
        try:
            copy_whole(buffer.memory, frame, nbytes)
        except BaseException:
            pool.release(buffer, None)
            raise
    return buffer


def to_device(transfer: DeviceTransfer, tensor: Tensor) -> Tensor:
    """The tensor on the device, ready for the current stream. The original may change at once."""
    if transfer.has(tensor):
        return tensor
    stream, moved = transfer.current(), torch.empty_like(tensor, device=transfer.device)
    if upload(transfer, stream, moved, tensor.detach()):
        stream.record_event(spin=True).synchronize()
    return moved


class StagedDownload:
    """A staged copy from a contiguous device tensor to a host tensor."""

    def __init__(self, stream: Stream, target: Tensor, source: Tensor) -> None:
        self._stream, self._target, self._source = stream, target, as_bytes(source)
        self._offset = 0  # in bytes, of the next segment
        self._queued: collections.deque[tuple[StagedSegment, Event]] = collections.deque()

    def queue(self, most: float = torch.inf) -> None:
        """Queue segments until `most` are in flight. The stream must be the current one."""
        stream, end = self._stream, self._source.nbytes
        while self._offset < end and len(self._queued) < most:
            buffer = pool.lease(end - self._offset)
            try:
                segment = StagedSegment(self._target, self._offset, buffer)
                stream.copy(segment.in_buffer(), segment.within(self._source))
                queued = segment, stream.record_event()
            except BaseException:
                pool.release(buffer, stream.record_event())
                raise
            self._queued.append(queued)
            self._offset += segment.nbytes

    def finish(self) -> None:
        """Return when the target is complete. This can be called again after Ctrl-C."""
        while self._offset < self._source.nbytes or self._queued:
            if self._offset < self._source.nbytes:
                with self._stream.entered():
                    self.queue(SEGMENTS_IN_FLIGHT)
            segment, arrived = self._queued[0]
            arrived.synchronize()
            segment.drain()
            self._queued.popleft()
            segment.release(None)

    def release(self) -> None:
        """Give back the buffers of any segments that are still in flight."""
        while self._queued:
            segment, arrived = self._queued.popleft()
            segment.release(arrived)


class HeldBuffer:
    """A pinned buffer that the device uses until its owner has waited for the stream."""

    def __init__(self, buffer: StagingBuffer) -> None:
        self._buffer = buffer

    def finish(self) -> None:
        pass

    def release(self) -> None:
        pool.release(self._buffer, None)


class WholeDownload(HeldBuffer):
    """A copy to the host through one such buffer."""

    def __init__(
        self, stream: Stream, target: Tensor, source: Tensor, buffer: StagingBuffer
    ) -> None:
        super().__init__(buffer)
        self._target, self._source = target, source
        stream.copy_bytes(buffer.memory, source, source.nbytes)

    def finish(self) -> None:
        copy_alone(self._target, self._buffer.memory, self._target.nbytes)

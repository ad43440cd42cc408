"""Copies between the host and a device, in pieces, through leased buffers."""

import collections

import torch
from torch import Tensor

from ..core.torch_private import is_zero_tensor
from .copiers import SHARED_BYTES, HostCopy
from .device_transfer import DeviceTransfer
from .memory.pinned import is_pinned
from .memory.pool import Buffer, Event, pool
from .streams import Stream

AT_ONCE = 3  # pieces of a copy, so that neither the host's threads nor the device runs dry


def memory_order(tensor: Tensor, first: int = 0) -> list[int]:
    """Its dimensions from the outermost in memory. The `first` few keep their places."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor[(0,) * first], device="meta").stride()
    return [
        *range(first),
        *(first + d for d in sorted(range(len(strides)), key=lambda d: -strides[d])),
    ]


def snapshot(transfer: DeviceTransfer, result: Tensor) -> Tensor:
    """What can be downloaded later, although its maker may reuse the tensor."""
    if transfer.must_download(result):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes are its values, in order."""
    is_dense = type(tensor) is Tensor and tensor.is_contiguous()
    return is_dense and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))


def is_direct(transfer: DeviceTransfer, on_host: Tensor) -> bool:
    """Whether a copy to or from a host tensor is left to torch, with no staging."""
    if not transfer.stages or not on_host.is_cpu or type(on_host) is not Tensor:
        return True
    return is_plain(on_host) and is_pinned(on_host)


def copy_now(target: Tensor, source: Tensor) -> None:
    """After even a small copy, torch's threads spin on cores that a decoder needs."""
    is_small = source.nbytes < SHARED_BYTES and source.is_cpu and target.is_cpu
    if is_small and is_plain(source) and is_plain(target):
        HostCopy().start(target, 0, source, 0, source.nbytes)
    else:
        target.copy_(source)


def _run(host: Tensor, offset: int, room: int) -> Tensor:
    """The largest slice that fits `room`, from `offset` bytes into a contiguous copy of `host`."""
    host = host[None]
    while True:
        row = host.nbytes // len(host)
        index, offset = divmod(offset, row)
        if offset == 0 and row <= room:
            return host[index : index + room // row]
        host = host[index]


class Piece:
    """As much of a host tensor, from a byte `offset`, as fits a buffer."""

    def __init__(self, host: Tensor, offset: int, buffer: Buffer) -> None:
        self.offset, self.buffer, room = offset, buffer, buffer.size
        self._is_plain, self._copy = is_plain(host), HostCopy()
        self._host = host if self._is_plain else _run(host, offset, room)
        self.nbytes = min(room, host.nbytes - offset) if self._is_plain else self._host.nbytes

    def start_filling(self) -> None:
        if self._is_plain:
            self._copy.start(self.buffer.memory, 0, self._host, self.offset, self.nbytes)
        else:
            self.buffer.holding(self._host).copy_(self._host)

    def start_emptying(self) -> None:
        self.wait()
        if self._is_plain:
            self._copy.start(self._host, self.offset, self.buffer.memory, 0, self.nbytes)
        else:
            self._host.copy_(self.buffer.holding(self._host))

    def wait(self) -> None:
        self._copy.wait()

    def release(self, free_after: Event | None) -> None:
        self.wait()
        pool.release(self.buffer, free_after)


def send(stream: Stream, target: Tensor, offset: int, buffer: Buffer, nbytes: int) -> None:
    stream.copy_bytes(target, offset, buffer.memory, 0, nbytes, buffer.is_pinned)


def stage_first(transfer: DeviceTransfer, source: Tensor) -> Piece | None:
    """Start early on a host tensor that `upload` will stage for a contiguous target."""
    if not source.nbytes or not is_plain(source) or is_direct(transfer, source):
        return None
    piece = Piece(source, 0, pool.lease(source.nbytes))
    try:
        piece.start_filling()
    except BaseException:
        piece.release(None)
        raise
    return piece


def _stage(stream: Stream, target: Tensor, source: Tensor, first: Piece | None) -> None:
    filling = collections.deque([first] if first else [])
    offset, end = first.nbytes if first else 0, source.nbytes
    try:
        while offset < end or filling:
            if offset < end and len(filling) < AT_ONCE:
                filling.append(piece := Piece(source, offset, pool.lease(end - offset)))
                piece.start_filling()
                offset += piece.nbytes
            else:
                piece = filling[0]
                piece.wait()
                send(stream, target, piece.offset, piece.buffer, piece.nbytes)
                sent = stream.record_event(
                    spin=True
                )  # a sleeper wakes too late to keep the link busy
                filling.popleft().release(sent)
    finally:
        for piece in filling:
            piece.release(stream.record_event())


def upload(
    transfer: DeviceTransfer,
    stream: Stream,
    target: Tensor,
    source: Tensor,
    first: Piece | None = None,
) -> bool:
    """Queue a copy into a dense device tensor. The lane must be entered.

    Returns whether the device will read `source` itself, which must then not change until it has.
    """
    if not target.is_contiguous():
        order = memory_order(target)
        target, source = target.permute(order), source.permute(order)
    if first is None and is_direct(transfer, source):
        (stream.copy if transfer.stages else copy_now)(target, source)
        return transfer.stages and source.is_cpu
    _stage(stream, target, source, first)
    return False


def bring(transfer: DeviceTransfer, tensor: Tensor) -> Tensor:
    """The tensor on the device, for the current lane. The host's may then change at once."""
    if transfer.has(tensor):
        return tensor
    stream, moved = transfer.current(), torch.empty_like(tensor, device=transfer.device)
    if upload(transfer, stream, moved, tensor.detach()):
        stream.record_event(spin=True).synchronize()
    return moved


class Download:
    """A copy from a plain device tensor. `finish` may be called again after Ctrl-C."""

    def __init__(self, stream: Stream, target: Tensor, source: Tensor) -> None:
        self._stream, self._target, self._source = stream, target, source
        self._offset = 0  # of the next piece
        self._queued: collections.deque[tuple[Piece, Event]] = collections.deque()

    def queue(self, most: float = torch.inf) -> None:
        """Have up to `most` pieces under way. The lane must be entered."""
        stream, end = self._stream, self._source.nbytes
        while self._offset < end and len(self._queued) < most:
            buffer = pool.lease(end - self._offset)
            try:
                piece = Piece(self._target, self._offset, buffer)
                span = self._source, self._offset, piece.nbytes
                stream.copy_bytes(buffer.memory, 0, *span, buffer.is_pinned)
                queued = piece, stream.record_event()
            except BaseException:
                pool.release(buffer, stream.record_event())
                raise
            self._queued.append(queued)
            self._offset += piece.nbytes

    def finish(self) -> None:
        while self._offset < self._source.nbytes or self._queued:
            if self._offset < self._source.nbytes:
                with self._stream.entered():
                    self.queue(AT_ONCE)
            piece, arrived = self._queued[0]
            arrived.synchronize()
            piece.start_emptying()
            piece.wait()
            self._queued.popleft()
            piece.release(None)

    def abandon(self) -> None:
        while self._queued:
            piece, arrived = self._queued.popleft()
            piece.release(arrived)

"""Copies between the host and a device, in pieces, through leased buffers."""

import collections
import ctypes

import torch
from torch import Tensor

from ..memory.pinned import is_pinned
from ..memory.pool import Buffer, Mark, pool
from .link import Lane, Link

_copiers: list[None] = []  # one entry for each thread that is copying on the host


def memory_order(tensor: Tensor, first: int = 0) -> list[int]:
    """Its dimensions from the outermost in memory. The `first` few keep their places."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    strides = torch.empty_like(tensor[(0,) * first], device="meta").stride()
    return [
        *range(first),
        *(first + d for d in sorted(range(len(strides)), key=lambda d: -strides[d])),
    ]


def snapshot(link: Link, result: Tensor) -> Tensor:
    """What can be downloaded later, although its maker may reuse the tensor."""
    if link.must_download(result):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def copy_on_host(target: Tensor, source: Tensor) -> None:
    """Torch copies on all cores, so where other threads copy too, this one keeps to its own."""
    _copiers.append(None)
    try:
        lazy = source.is_conj() or source.is_neg() or source.dtype != target.dtype
        if len(_copiers) > 1 and source.is_contiguous() and target.is_contiguous() and not lazy:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        else:
            target.copy_(source)
    finally:
        _copiers.pop()


def staged(buffer: Buffer, like: Tensor) -> Tensor:
    memory = buffer.memory if like.nbytes == buffer.size else buffer.memory[: like.nbytes]
    memory = memory if like.dtype is torch.uint8 else memory.view(like.dtype)
    return memory if like.dim() == 1 else memory.view(like.shape)


class _Pieces:
    """Cuts a dense device tensor and a host tensor of its shape into matching dense runs."""

    def __init__(self, on_device: Tensor, on_host: Tensor) -> None:
        if on_device.dim() == 0 or (on_device.is_contiguous() and on_host.is_contiguous()):
            on_device, on_host = on_device.view(-1), on_host.view(-1)
        self.left = [(on_device, on_host)] if on_device.numel() else []

    @property
    def wanted(self) -> int:
        return self.left[-1][0].nbytes

    def take(self, room: int) -> tuple[Tensor, Tensor]:
        device, host = self.left.pop()
        while device.nbytes > room:
            rows = device.shape[0]
            count = room * rows // device.nbytes
            if count:
                parts = list(zip(device.split(count), host.split(count), strict=True))
            else:
                parts = [(device[0], host[0]), *([(device[1:], host[1:])] if rows > 1 else [])]
            self.left += reversed(parts)
            device, host = self.left.pop()
        return device, host


def is_direct(link: Link, on_host: Tensor) -> bool:
    """Whether the device can copy to or from a host tensor by itself."""
    plain = on_host.is_contiguous() and not (on_host.is_conj() or on_host.is_neg())
    return not link.stages or not on_host.is_cpu or (plain and is_pinned(on_host))


def upload(link: Link, lane: Lane, target: Tensor, source: Tensor) -> bool:
    """Queue a copy into a dense device tensor. The lane must be entered.

    Returns whether the device will read `source` itself, which must then not change until it has.
    """
    if not target.is_contiguous():
        order = memory_order(target)
        target, source = target.permute(order), source.permute(order)
    if is_direct(link, source):
        lane.copy(target, source)
        return link.stages and source.is_cpu
    pieces = _Pieces(target, source)
    while pieces.left:
        buffer = pool.lease(pieces.wanted)
        try:
            to, piece = pieces.take(buffer.size)
            pinned = staged(buffer, piece)
            copy_on_host(pinned, piece)
            lane.copy(to, pinned)
        finally:
            pool.release(buffer, lane.mark())
    return False


def bring(link: Link, tensor: Tensor) -> Tensor:
    """The tensor on the device, for the current lane. The host's may then change at once."""
    if link.has(tensor):
        return tensor
    lane, moved = link.current(), torch.empty_like(tensor, device=link.device)
    if upload(link, lane, moved, tensor.detach()):
        lane.mark(spin=True).synchronize()
    return moved


class Download:
    """A copy from a contiguous device tensor. `finish` may be called again after Ctrl-C."""

    def __init__(self, lane: Lane, target: Tensor, source: Tensor, direct: bool = False) -> None:
        self._lane, self._direct = lane, direct
        self._pieces = _Pieces(source, target)
        self._queued: collections.deque[tuple[Mark, Buffer | None, Tensor, Tensor]] = (
            collections.deque()
        )

    def queue(self, most: float = torch.inf) -> None:
        """Have up to `most` pieces under way. The lane must be entered."""
        while self._pieces.left and len(self._queued) < most:
            left = self._pieces.left.copy()
            buffer = None if self._direct else pool.lease(self._pieces.wanted)
            try:
                source, target = self._pieces.take(buffer.size if buffer else self._pieces.wanted)
                self._lane.copy(staged(buffer, source) if buffer else target, source)
                self._queued.append((self._lane.mark(), buffer, source, target))
            except BaseException:
                self._pieces.left = left
                if buffer is not None:
                    pool.release(buffer, self._lane.mark())
                raise

    def finish(self) -> None:
        while self._pieces.left or self._queued:
            if self._pieces.left:
                with self._lane.entered():
                    self.queue(2)
            mark, buffer, source, target = self._queued[0]
            mark.synchronize()
            if buffer is not None:
                copy_on_host(target, staged(buffer, source))
            self._queued.popleft()
            if buffer is not None:
                pool.release(buffer, None)

    def abandon(self) -> None:
        while self._queued:
            mark, buffer, *_ = self._queued.popleft()
            if buffer is None:
                mark.synchronize()
            else:
                pool.release(buffer, mark)

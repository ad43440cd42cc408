"""A pool of pinned staging buffers. Each is returned with the event after which it is free.

A caller waits only for the GPU, never for another caller, so none can deadlock. Where the limit
leaves no room it gets a smaller buffer, and at worst one that is not pinned.
"""

import contextlib
import mmap
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..threads import reset_after_fork
from .ledger import PinnedRegion, ledger

LARGEST_BUFFER = 2**23  # Larger buffers fall out of the cache, and smaller ones cost more calls.
SPARE_BUFFERS = 4  # With this many of a size in the pool, we wait for one instead of pinning more.
LIMIT_SHARE = 4  # A buffer is at most the pinned limit divided by this.
SMALLEST_SHARE = 64  # An unpinned buffer is faster than a pinned one this many times smaller.


class Event(Protocol):
    """A point in a stream's work, as `torch.cuda.Event` is."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


@dataclass(eq=False)
class StagingBuffer:
    memory: Tensor  # flat uint8
    size: int
    region: PinnedRegion | None  # None if the buffer is not pinned
    free_after: Event | None = None

    def view_like(self, like: Tensor) -> Tensor:
        """The start of the buffer, viewed with another tensor's shape and dtype."""
        return self.memory[: like.nbytes].view(like.dtype).view(like.shape)


def new_pages(nbytes: int) -> tuple[Tensor, range]:
    """Map new pages. Returns them as a uint8 tensor, and their range of addresses."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    pages = mmap.mmap(-1, nbytes, **private)
    with contextlib.suppress(AttributeError, OSError):  # large pages pin and copy faster
        pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    return memory, range(memory.data_ptr(), memory.data_ptr() + nbytes)


class StagingPool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._returned: dict[int, list[StagingBuffer]] = defaultdict(list)  # by size, oldest first

    def _take(self, size: int, spare: int = 1) -> StagingBuffer | None:
        """Take a free buffer of this size, or wait for the oldest. None with fewer than `spare`."""
        with self._lock:
            found = self._returned[size]
            if len(found) < spare:
                return None
            for buffer in found:
                if buffer.free_after is None or buffer.free_after.query():
                    found.remove(buffer)
                    return buffer
            buffer = found.pop(0)
        try:
            if buffer.free_after is not None:
                buffer.free_after.synchronize()
        except BaseException:
            with self._lock:
                found.insert(0, buffer)
            raise
        return buffer

    def _idle_sizes(self) -> list[int]:
        with self._lock:
            return [size for size, buffers in self._returned.items() if buffers]

    def _new(self, size: int) -> StagingBuffer | None:
        if ledger.used + size > ledger.limit:
            # Unpin only when there is no room, since it fails another thread's CUDA graph capture.
            ledger.collect()
        if ledger.used + size > ledger.limit:
            return None
        memory, span = new_pages(size)
        region = ledger.lock(memory, span)
        return None if region is None else StagingBuffer(memory, size, region)

    def free_one(self) -> bool:
        """Unpin one buffer that is not leased, and return whether there was any."""
        buffer = next(filter(None, map(self._take, self._idle_sizes())), None)
        if buffer is not None and buffer.region is not None:
            ledger.unlock(buffer.region)
        return buffer is not None

    def trim(self) -> None:
        """Unpin idle buffers while more is pinned than the limit allows."""
        while ledger.used > ledger.limit and self.free_one():
            pass

    def lease(self, wanted: int) -> StagingBuffer:
        """A free buffer of at least a page, which may be smaller than `wanted`."""
        # Sizes are powers of two, so that buffers can be reused.
        most = min(LARGEST_BUFFER, 1 << max(1, ledger.limit // LIMIT_SHARE).bit_length() - 1)
        size = first = max(mmap.PAGESIZE, min(most, 1 << (wanted - 1).bit_length()))
        while size >= max(mmap.PAGESIZE, first // SMALLEST_SHARE):
            buffer = self._take(size, SPARE_BUFFERS) or self._new(size) or self._take(size)
            if buffer is not None:
                return buffer
            # Prefer a buffer of another size to freeing one. Otherwise callers that want different
            # sizes would keep evicting each other's buffers.
            near = [other for other in self._idle_sizes() if other >= first // SMALLEST_SHARE]
            buffer = self._take(max(near)) if near else None
            if buffer is not None:
                return buffer
            if not self.free_one():
                size //= 2
        size = max(mmap.PAGESIZE, min(wanted, LARGEST_BUFFER))
        with torch.inference_mode(False):
            return StagingBuffer(torch.empty(size, dtype=torch.uint8, device="cpu"), size, None)

    def release(self, buffer: StagingBuffer, free_after: Event | None) -> None:
        buffer.free_after = free_after
        if buffer.region is not None:
            with self._lock:
                self._returned[buffer.size].append(buffer)
        self.trim()  # in case the limit was lowered while the buffer was in use


pool = StagingPool()
reset_after_fork(pool, pool.reset)

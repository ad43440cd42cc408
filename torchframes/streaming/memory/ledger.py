"""Counts pinned bytes against the limit, and frees memory only once the GPU is done with it."""

import collections
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...core import host_memory
from ..threads import reset_after_fork
from . import driver

DEFAULT_SHARE = 4  # of the memory that the process may use
IDLE_GPU_SECONDS = 5e-4  # in which an idle GPU passes a fence


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


class Region:
    """Host memory that the GPU may touch. Without a GPU it is counted, but not locked."""

    def __init__(self, owner: object, span: range, counted: int) -> None:
        self.owner = owner  # keeps the memory alive
        self.span = span
        self.counted = counted
        self.gpu: int | None = None  # that it was registered through
        self.holder: Callable[[], object] = lambda: None  # that users' tensors keep alive
        self.is_retired = False
        self.fence: list[Any] | None = None
        self.process = os.getpid()


class Ledger:
    """No lock is held while waiting for the GPU or pinning."""

    def __init__(self) -> None:
        self._limit: int | None = None
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self.used = 0
        self._locked: set[Region] = set()  # which must not be freed, even if they are lost
        self._lent: set[Region] = set()  # those that users' tensors are on
        # Finalizers may run in any thread at any time, so they take no lock.
        self._retired: collections.deque[Region] = collections.deque()

    @property
    def limit(self) -> int:
        if self._limit is None:
            self._limit = host_memory.usable_bytes() // DEFAULT_SHARE
        return self._limit

    def set_limit(self, nbytes: int | None) -> None:
        self._limit = nbytes

    def _count(self, nbytes: int) -> bool:
        limit = self.limit
        with self._lock:
            fits = nbytes <= 0 or self.used + nbytes <= limit
            self.used += nbytes * fits
        return fits

    def lock(self, owner: object, span: range, read_only: bool = False) -> Region | None:
        """Pin memory, or give None if that would pass the limit."""
        region = Region(owner, span, whole_pages(span.start % mmap.PAGESIZE + len(span)))
        if not self._count(region.counted):
            return None
        try:
            if driver.may_use_cuda():
                index = torch.cuda.current_device()
                driver.register(span.start, len(span), read_only, index)
                region.gpu = index
        except BaseException:
            self._count(-region.counted)
            raise
        self._locked.add(region)
        return region

    def unlock(self, region: Region) -> None:
        """The GPU must be done with it. It can be repeated, as after Ctrl-C."""
        if region.gpu is not None:
            gpu, region.gpu = region.gpu, None
            driver.unregister(region.span.start, gpu)
        self._lent.discard(region)
        self._locked.discard(region)
        counted, region.counted = region.counted, 0
        self._count(-counted)

    def retire_with(self, holder: object, region: Region) -> None:
        """Unlock the region when `holder` has gone and the GPU has caught up."""
        region.holder = weakref.ref(holder)
        if region.counted:
            self._lent.add(region)
        weakref.finalize(holder, self._retire, region).atexit = False

    def _retire(self, region: Region) -> None:
        if region.process == os.getpid():
            self._retired.append(region)
            region.is_retired = True

    def collect(self, wait: bool = False) -> None:
        """Unlock the retired regions that the GPU is done with, or `wait` until it is."""
        if not self._retired or driver.is_capturing():  # a fence would spoil the capture
            return
        regions = []
        try:
            while self._retired:
                regions.append(self._retired.popleft())
        except IndexError:  # another thread took the last
            pass
        try:
            self._unlock_fenced(regions, wait)
        finally:
            self._retired.extend(regions)

    def _unlock_fenced(self, regions: list[Region], wait: bool) -> None:
        fresh = [region for region in regions if region.fence is None]
        fence = driver.fence() if fresh and torch.cuda.is_initialized() else []
        for region in fresh:
            region.fence = fence
        deadline = time.perf_counter() + IDLE_GPU_SECONDS
        while not all(event.query() for event in fence) and time.perf_counter() < deadline:
            pass
        for region in list(regions):
            for event in region.fence if wait and region.fence else ():
                event.synchronize()
            if all(event.query() for event in region.fence or ()):
                self.unlock(region)
                regions.remove(region)

    def overlapping(self, span: range) -> list[Region]:
        """The regions that are locked for users, whether or not they are still held."""
        lent = self._lent.copy()
        return [r for r in lent if r.span.start < span.stop and span.start < r.span.stop]


ledger = Ledger()
reset_after_fork(ledger, ledger.reset)  # a child's copies are not pinned

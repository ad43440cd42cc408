"""Copies between host buffers, on a pool of threads that all callers share.

Torch's own copy would start a team of threads for each calling thread, and would keep the caller
from preparing the next copy meanwhile.
"""

import ctypes
import queue
import threading

import torch
from torch import Tensor

from .threads import reset_after_fork, start_thread

PARALLEL_BYTES = 2**19  # A smaller copy takes less time than waking the threads.
MIN_BLOCK_BYTES = 2**18
TINY_BYTES = 2**16  # Copying this much takes less time than handing over the GIL.

_memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class _CopyBlock:
    """Part of a copy. The first thread to call `run` does it, and later ones wait for that."""

    def __init__(self, target: int, source: int, nbytes: int, owners: object) -> None:
        self._lock = threading.Lock()
        self._arguments = target, source, nbytes
        self._owners = owners  # keeps the memory alive, and is None once the block is copied

    def run(self) -> None:
        with self._lock:
            if self._owners is not None:
                ctypes.memmove(*self._arguments)  # releases the GIL
                self._owners = None


class _CopyThreads:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self.blocks: queue.SimpleQueue[_CopyBlock] = queue.SimpleQueue()

    def _serve(self) -> None:
        while True:
            self.blocks.get().run()

    def start(self, count: int) -> bool:
        """Try to have `count` threads running, and return whether there are any."""
        with self._lock:
            while self._count < count and start_thread(self._serve, "copier", daemon=True):
                self._count += 1
        return self._count > 0


_threads = _CopyThreads()
reset_after_fork(_threads, _threads.reset)


class HostCopy:
    """A copy that runs in the background. `wait` is safe at any time, also after Ctrl-C."""

    def __init__(self) -> None:
        self._blocks: list[_CopyBlock] = []

    def start(
        self, target: Tensor, to: int, source: Tensor, at: int, nbytes: int, blocks: int = 6
    ) -> None:
        """Copy `nbytes` from byte `at` of `source` to byte `to` of `target`.

        The copy is cut into at most `blocks`. Keep them few, since each takes the GIL once.
        """
        to, at = target.data_ptr() + to, source.data_ptr() + at
        threads = torch.get_num_threads() if nbytes >= PARALLEL_BYTES else 1
        threads -= threads // 4  # The callers need cores too.
        if threads == 1 or not _threads.start(threads):
            (ctypes.memmove if nbytes > TINY_BYTES else _memmove_with_gil)(to, at, nbytes)
            return
        size = -(-nbytes // (blocks * MIN_BLOCK_BYTES)) * MIN_BLOCK_BYTES
        self._blocks = [
            _CopyBlock(to + offset, at + offset, min(size, nbytes - offset), (target, source))
            for offset in range(0, nbytes, size)
        ]
        for block in self._blocks:
            _threads.blocks.put(block)

    def wait(self) -> None:
        """Return when the copy is done. The caller copies any block that no thread has begun."""
        for block in reversed(self._blocks):
            block.run()
        self._blocks = []

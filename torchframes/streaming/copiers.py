"""Copies of host bytes, on threads that all callers share.

Torch's own copy starts a team of threads for each calling thread, and keeps the caller
from preparing the next copy meanwhile.
"""

import ctypes
import functools
import sys
import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import cpu_kernels
from .memory.driver import reset_after_fork
from .threads import start_thread

SHARED_BYTES = 2**19  # a smaller copy takes less time than waking the threads
BLOCK_BYTES = 2**16  # at least. A copy no larger keeps the GIL, which is slower to hand over
BLOCKS_EACH = 3  # of a copy for each thread, so that a late one delays it little

_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class _Copiers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self.count = 0
        self.kernel: Any = None
        self.queue = 0  # its address
        self._lacks_kernel = False

    def _open_queue(self) -> None:
        self.kernel = cpu_kernels.load("common.copy_queue")
        record, idle = self.new_record(), self.new_record()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(record))  # its threads never end
        queue = ctypes.addressof(record)
        self.kernel.act(self.kernel.WAIT, queue, ctypes.addressof(idle))  # compiles it
        self.queue = queue

    def hire(self, count: int) -> bool:
        """Whether there are any, after trying for `count`."""
        if self.count >= count:
            return True
        with self._lock:
            if not self.queue and not self._lacks_kernel:
                try:
                    self._open_queue()
                except cpu_kernels.NumbaError as error:
                    self._lacks_kernel = True
                    warnings.warn(f"host copies will use one thread, as {error}", stacklevel=1)
            if self._lacks_kernel:
                return False
            serve = functools.partial(self.kernel.act, self.kernel.SERVE, self.queue, 0)
            while self.count < count and start_thread(serve, "copier", daemon=True):
                self.count += 1
        return self.count > 0

    def new_record(self, *words: int) -> Any:
        return (ctypes.c_int64 * self.kernel.WORDS)(*words)


_copiers = _Copiers()
reset_after_fork(_copiers, _copiers.reset)


class HostCopy:
    """Made before it starts, so that whoever cleans up after Ctrl-C can always wait for it."""

    _running: tuple[Any, ...] | None = None

    def start(self, target: Tensor, to: int, source: Tensor, at: int, nbytes: int) -> None:
        """`to` and `at` are offsets in bytes."""
        span = target.data_ptr() + to, source.data_ptr() + at, nbytes
        threads = torch.get_num_threads() if nbytes >= SHARED_BYTES else 1
        threads -= threads // 4  # the callers need cores too
        if threads == 1 or sys.platform != "linux" or not _copiers.hire(threads):
            (ctypes.memmove if nbytes > BLOCK_BYTES else _move_with_gil)(*span)
            return
        block = max(1, nbytes // (BLOCKS_EACH * threads * BLOCK_BYTES)) * BLOCK_BYTES
        job, kernel = _copiers.new_record(*span, block), _copiers.kernel
        self._running = _copiers.queue, job, target, source
        kernel.act(kernel.POST, _copiers.queue, ctypes.addressof(job))

    def wait(self) -> None:
        if self._running is not None:
            (queue, job, *_), kernel = self._running, _copiers.kernel
            if queue == _copiers.queue:  # a forked child has none of its parent's threads
                kernel.act(kernel.WAIT, queue, ctypes.addressof(job))
            self._running = None

    __del__ = wait  # the threads must not outlast the memory

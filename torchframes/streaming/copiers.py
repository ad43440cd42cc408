"""Copies between host buffers, on threads that all callers share.

The threads serve a queue in compiled code, and never take the GIL. A pool of Python threads
uploads pageable frames about 30% slower. Torch's own copy is slower too, because it keeps the
caller from preparing the next copy meanwhile.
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
from .threads import reset_after_fork, start_thread

PARALLEL_BYTES = 2**19  # A smaller copy takes less time than waking the threads.
MIN_BLOCK_BYTES = 2**16  # The threads share a copy in blocks of a multiple of this size.
BLOCKS_PER_THREAD = 3  # With several blocks each, a late thread delays the copy little.
MOST_SHARED = 2  # With more callers at once, the later ones are faster without the threads.
QUICK_BYTES = 2**17  # A copy of up to this size takes less time than getting the GIL back.

# This is `memmove`, but unlike `ctypes.memmove` it keeps the GIL.
_move_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class _CopyThreads:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._lacks_kernel = False
        self.kernel: Any = None
        self.queue = 0  # the address of the queue of jobs

    def _open_queue(self) -> None:
        self.kernel = cpu_kernels.load("common.copy_queue")
        record, empty_job = self.new_record(), self.new_record()
        ctypes.pythonapi.Py_IncRef(
            ctypes.py_object(record)
        )  # Never freed, as the threads never end.
        queue = ctypes.addressof(record)
        self.kernel.act(self.kernel.WAIT, queue, ctypes.addressof(empty_job))  # compiles the kernel
        self.queue = queue

    def start(self, count: int) -> bool:
        """Try to have `count` threads running, and return whether there are any."""
        if self._count >= count:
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
            while self._count < count and start_thread(serve, "copier", daemon=True):
                self._count += 1
        return self._count > 0

    def new_record(self, *words: int) -> Any:
        """The memory of a queue or a job, as `copy_queue` lays them out."""
        return (ctypes.c_int64 * self.kernel.WORDS)(*words)


_threads = _CopyThreads()
reset_after_fork(_threads, _threads.reset)
_callers: set[int] = set()  # the threads that are in `copy_whole`
reset_after_fork(_callers, _callers.clear)


class HostCopy:
    """A copy that runs in the background. `wait` is safe at any time, also after Ctrl-C."""

    _running: tuple[Any, ...] | None = None

    def start(self, target: Tensor, to: int, source: Tensor, at: int, nbytes: int) -> None:
        """Copy `nbytes` from byte `at` of `source` to byte `to` of `target`."""
        span = target.data_ptr() + to, source.data_ptr() + at, nbytes
        threads = torch.get_num_threads() if nbytes >= PARALLEL_BYTES else 1
        threads -= threads // 4  # The callers need cores too.
        if threads == 1 or sys.platform != "linux" or not _threads.start(threads):
            ctypes.memmove(*span)
            return
        block = max(1, nbytes // (BLOCKS_PER_THREAD * threads * MIN_BLOCK_BYTES)) * MIN_BLOCK_BYTES
        job, kernel = _threads.new_record(*span, block), _threads.kernel
        self._running = _threads.queue, job, target, source
        kernel.act(kernel.POST, _threads.queue, ctypes.addressof(job))

    def wait(self) -> None:
        if self._running is not None:
            (queue, job, *_), kernel = self._running, _threads.kernel
            if queue == _threads.queue:  # A forked child has none of its parent's threads.
                kernel.act(kernel.WAIT, queue, ctypes.addressof(job))
            self._running = None

    __del__ = wait  # The threads must not write to memory that has been freed.


def copy_alone(target: Tensor, source: Tensor, nbytes: int) -> None:
    """Copy the first bytes of a plain host tensor, in this thread."""
    move = _move_with_gil if nbytes <= QUICK_BYTES else ctypes.memmove
    move(target.data_ptr(), source.data_ptr(), nbytes)


def copy_whole(target: Tensor, source: Tensor, nbytes: int) -> None:
    """The same, on the shared threads if that is faster. After Ctrl-C it waits for them."""
    if nbytes < PARALLEL_BYTES:
        copy_alone(target, source, nbytes)
        return
    copy, caller = HostCopy(), threading.get_ident()
    try:
        _callers.add(caller)
        if len(_callers) > MOST_SHARED:
            copy_alone(target, source, nbytes)
        else:
            copy.start(target, 0, source, 0, nbytes)
            copy.wait()
    finally:
        _callers.discard(caller)
        copy.wait()

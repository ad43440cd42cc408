"""Shares a kernel's work among threads.

Numba's own `parallel=True` is not safe in forked workers or when called from several threads.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MIN_SHARE = 2**21  # elements; a smaller share takes less time than waking a thread


class _HelperThreads:
    """Helper threads, as many as any call has asked for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._executor: ThreadPoolExecutor | None = None
        self._size = 0

    def offer(
        self, work: Callable[[int, int], None], start: int, stop: int, size: int
    ) -> Future[None] | None:
        """Queue one share of the work. Returns None if Python is exiting and accepts no more."""
        with self._lock:
            if self._executor is None or self._size < size:
                # The threads of the executor that this replaces end when their queue is empty.
                self._executor = ThreadPoolExecutor(size, thread_name_prefix="torchframes")
                self._size = size
            try:
                return self._executor.submit(work, start, stop)
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                return None


_pool = _HelperThreads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a child inherits none of the threads


def run_shared(work: Callable[[int, int], None], count: int, elements: int) -> None:
    """Cover `range(count)` with calls of `work(start, stop)`, on as many threads as torch uses.

    `elements` estimates the whole cost, as the number of elements that could be summed in that
    time. `work` must hold the tensors that it touches: other threads may still be running it after
    Ctrl-C has ended this call.
    """
    threads = min(count, elements // MIN_SHARE, torch.get_num_threads())
    if threads <= 1:
        work(0, count)
        return
    first, *rest = ((i * count // threads, (i + 1) * count // threads) for i in range(threads))
    # A cancelled share stays in the queue until a helper is free, and must not keep the tensors.
    held = [work]
    futures = [_pool.offer(lambda *share: held[0](*share), *share, threads - 1) for share in rest]
    work(*first)
    # Run any share that no helper has started here, so that callers do not wait for each other.
    for share, future in zip(reversed(rest), reversed(futures), strict=True):
        if future is None or future.cancel():
            work(*share)
    for future in futures:
        if future is not None and not future.cancelled():
            future.result()
    held.clear()

"""The futures of a `Pipeline`, and the thread that completes those that nobody waits for."""

import collections
import concurrent.futures
import contextlib
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ..core.torch_private import empty_on_host
from .device_transfer import DeviceTransfer
from .memory.driver import beside_captures
from .memory.pool import Event
from .staging import StagedDownload, WholeDownload, is_plain, lease_whole, snapshot
from .streams import Stream
from .threads import start_thread

SMALL_RESULT = 2**20  # Results of up to this many bytes are downloaded on the compute stream.
# Callers that ask for their results finish their own futures, and a worker that competed with them
# for the GIL would delay them. So until somebody watches a future, it looks only this often.
SWEEP_SECONDS = 0.05
MOST_PENDING = 64  # More futures than this wake the worker, since they hold their results.
IDLE_SECONDS = 1  # The worker ends after this long without a frame, and the next restarts it.
POLL_SECONDS = 1e-4, 1e-3  # the first and the longest pause of a thread that polls the device


class Download(Protocol):
    def finish(self) -> None:
        """Complete the result on the host, once the device has computed it."""

    def release(self) -> None:
        """Give back its memory."""


def _watch_and_acquire(on_watch: Callable[[], None], acquire: Callable[[], bool]) -> bool:
    on_watch()
    return acquire()


class FrameFuture(concurrent.futures.Future[Any]):
    """Completed by whoever comes first: a caller that asks for the result, or the worker.

    A callback, `wait`, `done` or a large result calls `on_watch`, which is `PendingFutures.watch`.
    """

    def __init__(self, on_watch: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._on_watch = on_watch
        # `wait` and `as_completed` call no method of a future. But they begin with this `acquire`,
        # which nothing else calls.
        condition: Any = self._condition
        condition.acquire = functools.partial(_watch_and_acquire, on_watch, condition.acquire)
        self._fetching = threading.Lock()
        self._downloads: list[Download] = []
        self.frame_read: Event | None = None  # until which the device reads the caller's own frame
        self.computed: Event | None = None
        self.fetched = self.finished = False
        self.value: Any = None
        self.error: BaseException | None = None

    def add_download(self, transfer: DeviceTransfer, stream: Stream, result: Tensor) -> Tensor:
        """Return the host tensor that will receive `result`, which `stream` is computing."""
        target = empty_on_host(result)
        if not transfer.must_download(result):
            return target.copy_(result)
        if result.nbytes > SMALL_RESULT:
            self.attach(StagedDownload(transfer.download, target, snapshot(transfer, result)))
            self._on_watch()  # so that the worker downloads it while the caller goes on
        else:
            # Memory that torch did not allocate may be a `device_view` of the host's. Copying
            # straight from that would make this thread wait for the stream.
            is_own = is_plain(result) and result.untyped_storage().resizable()
            plain = result if is_own else snapshot(transfer, result)
            if (buffer := lease_whole(plain.nbytes)) is not None:
                self.attach(WholeDownload(stream, target, plain, buffer))
            else:
                self.attach(staged := StagedDownload(stream, target, plain))
                staged.queue()
        return target

    def attach(self, download: Download) -> None:
        self._downloads.append(download)

    def fetch(self) -> None:
        """Bring the value to the host. This can be called again after Ctrl-C."""
        with self._fetching:
            try:
                if self.computed is not None:
                    self.computed.synchronize()
                for download in self._downloads:
                    download.finish()
            except Exception as error:
                self.error = self.error or error
            while self._downloads:
                self._downloads.pop().release()
            self.computed = None  # A kept future holds no CUDA event.
            self.fetched = True

    def finish(self) -> None:
        """Fetch the value and run the callbacks."""
        if self.finished:
            return
        self.fetch()
        try:
            if self.error is None:
                self.set_result(self.value)
            else:
                self.set_exception(self.error)
        except concurrent.futures.InvalidStateError:
            pass  # Another thread was first.
        self.finished = True

    def is_computed(self) -> bool:
        try:
            return (event := self.computed) is None or event.query()
        except RuntimeError:  # The device has failed, which `fetch` reports.
            return True

    def is_ready_to_fetch(self) -> bool:
        # The lock may be this thread's own, if a signal's handler has interrupted `result`.
        return not self._fetching.locked() and self.is_computed()

    def sleep_until_computed(self, timeout: float = math.inf) -> bool:
        """Whether it ended in time. We poll, as CUDA's wait has no timeout and spins a core."""
        (pause, longest), deadline = POLL_SECONDS, time.monotonic() + timeout
        while not self.is_computed():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(left, pause))
            pause = min(2 * pause, longest)
        return True

    def _finish_within(self, timeout: float | None) -> None:
        if timeout is None or self.sleep_until_computed(timeout):
            self.finish()

    def done(self) -> bool:
        if not self.finished:
            self._on_watch()
        return super().done()

    def running(self) -> bool:
        return not self.done()  # It starts at once, and cannot be cancelled.

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        self._on_watch()
        super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> Any:
        self._finish_within(timeout)
        if self.finished and self.error is None:  # the usual case, which needs no lock
            return self.value
        try:
            return super().result(None if timeout is None else 0)
        finally:
            del self  # Otherwise the error's traceback would form a cycle with this future.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._finish_within(timeout)
        return super().exception(None if timeout is None else 0)


class PendingFutures:
    """A pipeline's unfinished futures, oldest first, and the worker thread that finishes them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Unlike a `threading.Event`, this has no lock that Ctrl-C could leave taken.
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._futures: collections.deque[FrameFuture] = collections.deque()
        self._worker: threading.Thread | None = None
        self._is_watched = False
        # The worker needs `_lock`, and during `watch` a result's finalizer may join it in `close`.
        self._first_watch = threading.RLock()
        self._last_added = 0.0
        self.closed = False

    def _wake_worker(self) -> None:
        if self._alarms.empty():
            self._alarms.put(None)

    def watch(self) -> None:
        """From now on, the worker finishes each future as soon as it can.

        The first watcher finishes those that ended while the worker slept, so that it sees them
        done. None has a callback yet, because `add_done_callback` calls this first.
        """
        if self._is_watched:
            return
        with self._first_watch, beside_captures():
            if not self._is_watched:
                for future in self._unfinished():
                    if not future.is_ready_to_fetch():
                        break  # The worker takes the rest, so that callbacks keep their order.
                    future.finish()
                self._is_watched = True
                self._wake_worker()

    def add(self, future: FrameFuture) -> None:
        self._drop_finished()
        with self._lock:
            self._worker = self._worker or start_thread(self._work, "pipeline")
            if has_worker := self._worker is not None:
                self._futures.append(future)
                self._last_added = time.monotonic()
        if not has_worker:
            future.finish()
        elif self._is_watched or len(self._futures) > MOST_PENDING:
            self._wake_worker()

    def _drop_finished(self) -> None:
        dropped = []  # They are freed after the lock, since a result's finalizer may call `close`.
        with self._lock:
            while self._futures and self._futures[0].finished:
                dropped.append(self._futures.popleft())

    def _unfinished(self) -> list[FrameFuture]:
        self._drop_finished()
        with self._lock:
            return list(self._futures)

    def make_room(self, depth: int) -> None:
        """Wait until fewer than `depth` results are on the device.

        This runs no callbacks, since the caller of `submit` may hold a lock that they need.
        """
        if len(self._futures) >= depth:
            waiting = [future for future in self._unfinished() if not future.fetched]
            for future in waiting[: max(0, len(waiting) - depth + 1)]:
                future.fetch()

    def _sweep(self) -> None:
        for future in self._unfinished():
            future.sleep_until_computed()
            try:
                future.finish()
            except BaseException:  # The worker must survive a callback's SystemExit too.
                logging.getLogger(__name__).exception("a Pipeline's callback failed")

    @beside_captures()  # The caller may begin a capture while its last frames are pending.
    def _work(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._alarms.get(timeout=SWEEP_SECONDS)
            self._sweep()
            self._drop_finished()
            with self._lock:
                is_idle = time.monotonic() > self._last_added + IDLE_SECONDS
                is_exiting = not threading.main_thread().is_alive()  # Python waits for this thread.
                if not self._futures and (is_idle or is_exiting or self.closed):
                    self._worker = None
                    return

    def close(self, wait: bool) -> None:
        self.closed = True
        while wait and (futures := self._unfinished()):
            for future in futures:
                future.finish()
        self._wake_worker()
        worker = self._worker
        if wait and worker is not None and worker is not threading.current_thread():
            worker.join()

"""The futures of a `Pipeline`, and the thread that completes those that nobody waits for."""

import collections
import concurrent.futures
import contextlib
import logging
import threading
import time
from typing import Any, Protocol

from torch import Tensor

from ..core.torch_private import empty_on_host
from .device_transfer import DeviceTransfer
from .memory.pool import Event
from .staging import StagedDownload, WholeDownload, is_plain, lease_whole, snapshot
from .streams import Stream
from .threads import start_thread

SMALL_RESULT = 2**20  # Results of up to this many bytes are downloaded on the compute stream.
# The worker leaves a new future alone for this long, and longer if a caller asks for its result.
# Competing with that caller for the GIL would delay it.
HEAD_START_SECONDS = 1e-3
RECHECK_SECONDS = 0.01  # how often a wait with a timeout asks the device, if the worker is busy
IDLE_SECONDS = 0.1  # The worker ends after this long without a frame, and the next restarts it.


class Download(Protocol):
    def finish(self) -> None:
        """Complete the result on the host, once the device has computed it."""

    def release(self) -> None:
        """Give back its memory."""


class FrameFuture(concurrent.futures.Future[Any]):
    """Completed by whoever comes first: a caller that asks for the result, or the worker."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._fetching = threading.Lock()
        self._downloads: list[Download] = []
        self.computed: Event | None = None
        self._wakes_worker: Event | None = None
        self._worker_starts = time.monotonic() + HEAD_START_SECONDS
        self._is_awaited = False  # whether a caller is waiting for the result, and will finish it
        self.fetched = False
        self.value: Any = None
        self.error: BaseException | None = None

    def add_download(self, transfer: DeviceTransfer, stream: Stream, result: Tensor) -> Tensor:
        """Return the host tensor that will receive `result`, which `stream` is computing."""
        target = empty_on_host(result)
        if not transfer.must_download(result):
            return target.copy_(result)
        if result.nbytes > SMALL_RESULT:
            self.attach(StagedDownload(transfer.download, target, snapshot(transfer, result)))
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

    def record_end(self, stream: Stream) -> None:
        """Callers spin on one event, for low latency. The worker sleeps on another."""
        self.computed = stream.record_event(spin=True)
        self._wakes_worker = stream.record_event()

    def sleep_until_computed(self) -> None:
        if (seconds := self._worker_starts - time.monotonic()) > 0:
            time.sleep(seconds)
        while self._is_awaited and not self.done():
            time.sleep(HEAD_START_SECONDS)
        with contextlib.suppress(RuntimeError):  # The device has failed, which `fetch` reports.
            if (event := self._wakes_worker) is not None:
                event.synchronize()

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
            self.computed = self._wakes_worker = None  # A kept future holds no CUDA event.
            self.fetched = True

    def finish(self) -> None:
        """Fetch the value and run the callbacks."""
        if self.done():
            return
        self.fetch()
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Another thread was first.
            if self.error is None:
                self.set_result(self.value)
            else:
                self.set_exception(self.error)

    def _is_computed(self) -> bool:
        try:
            return (event := self.computed) is None or event.query()
        except RuntimeError:  # The device has failed, which `fetch` reports.
            return True

    def _finish_within(self, timeout: float | None) -> None:
        """CUDA cannot wait with a timeout, so we wait for the worker, which may be busy."""
        if timeout is not None:
            deadline = time.monotonic() + timeout
            while not self._is_computed():
                if (left := deadline - time.monotonic()) <= 0:
                    return
                concurrent.futures.wait([self], min(left, RECHECK_SECONDS))
        try:
            self._is_awaited = True
            self.finish()
        finally:
            self._is_awaited = False

    def result(self, timeout: float | None = None) -> Any:
        self._finish_within(timeout)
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
        self._changed = threading.Condition()
        self._futures: collections.deque[FrameFuture] = collections.deque()
        self._worker: threading.Thread | None = None
        self.closed = False

    def add(self, future: FrameFuture) -> None:
        with self._changed:
            self._worker = self._worker or start_thread(self._work, "pipeline")
            if self._worker is not None:
                self._futures.append(future)
                self._changed.notify()
                return
        future.finish()

    def _oldest(self) -> FrameFuture | None:
        with self._changed:
            while self._futures and self._futures[0].done():
                self._futures.popleft()
            return self._futures[0] if self._futures else None

    def make_room(self, depth: int) -> None:
        """Wait until fewer than `depth` results are on the device.

        This runs no callbacks, since the caller of `submit` may hold a lock that they need.
        """
        if len(self._futures) >= depth:
            with self._changed:
                waiting = [future for future in self._futures if not future.fetched]
            for future in waiting[: max(0, len(waiting) - depth + 1)]:
                future.fetch()

    def _work(self) -> None:
        while True:
            while (future := self._oldest()) is not None:
                future.sleep_until_computed()
                try:
                    future.finish()
                except BaseException:  # The worker must survive a callback's SystemExit too.
                    logging.getLogger(__name__).exception("a Pipeline's callback failed")
            with self._changed:
                self._changed.wait_for(lambda: self._futures or self.closed, IDLE_SECONDS)
                if not self._futures:
                    self._worker = None
                    return

    def close(self, wait: bool) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()
        if wait:
            while (future := self._oldest()) is not None:
                future.finish()
            worker = self._worker
            if worker is not None and worker is not threading.current_thread():
                worker.join()

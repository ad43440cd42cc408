"""The futures of a `Pipeline`, and the thread that finishes those that nobody waits for."""

import collections
import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
from torch import Tensor

from .device_transfer import DeviceTransfer
from .memory.pool import Event
from .staging import Download, is_plain, snapshot
from .streams import Stream
from .threads import start_thread

SMALL_RESULT = 2**20  # bytes; a larger one leaves the compute stream before it is downloaded
POLL_SECONDS = 1e-3
IDLE_POLLS = 100  # after which the watcher ends, until the next frame


class Result(Future[Any]):
    """Finished by whoever comes first: a caller that wants it, or the pipeline's watcher."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._fetching = threading.Lock()
        self.fetched = False
        self.computed: Event | None = None
        self.downloads: list[Download] = []
        self.is_small = True  # so that its bytes are on the host once it is computed
        self.value: Any = None
        self.error: BaseException | None = None

    def expect(self, transfer: DeviceTransfer, stream: Stream, result: Tensor) -> Tensor:
        """The host tensor that will hold what `stream` computes."""
        target = torch.empty(result.shape, dtype=result.dtype, device="cpu")
        if not transfer.must_download(result):
            return target.copy_(result)
        if result.nbytes > SMALL_RESULT:
            self.is_small = False
            self.downloads.append(Download(transfer.download, target, snapshot(transfer, result)))
        else:
            # Memory that is not torch's may be the host's, from which a copy waits for the lane.
            is_own = is_plain(result) and result.untyped_storage().resizable()
            plain = result if is_own else snapshot(transfer, result)
            self.downloads.append(Download(stream, target, plain))
            self.downloads[-1].queue()
        return target

    def fetch(self) -> None:
        """Bring the value to the host. Every step can be repeated, as after Ctrl-C."""
        with self._fetching:
            try:
                if self.computed is not None and not self.fetched:
                    self.computed.synchronize()
                for download in self.downloads:
                    download.finish()
            except Exception as error:
                self.error = self.error or error
            while self.downloads:
                self.downloads.pop().abandon()
            self.fetched = True

    def finish(self) -> None:
        """Also runs the callbacks, so `submit` leaves it to others: its caller may hold a lock."""
        self.fetch()
        with contextlib.suppress(InvalidStateError):
            if self.error is None:
                self.set_result(self.value)
            else:
                self.set_exception(self.error)

    def is_ready(self) -> bool:
        try:
            return self.computed is None or self.computed.query()
        except RuntimeError:  # the device has failed, which `finish` reports
            return True

    def _await(self, timeout: float | None) -> None:
        """Without the watcher, which may be the caller."""
        if timeout is not None:
            deadline = time.monotonic() + timeout
            while not self.is_ready():
                if time.monotonic() >= deadline:
                    return
                time.sleep(POLL_SECONDS / 10)
        if not self.done():
            self.finish()

    def result(self, timeout: float | None = None) -> Any:
        self._await(timeout)
        try:
            return super().result(None if timeout is None else 0)
        finally:
            del self  # or its error's traceback would lead back to it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception(None if timeout is None else 0)


class Outstanding:
    """The results that are not done, oldest first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: collections.deque[Result] = collections.deque()
        self._watcher: threading.Thread | None = None
        self.closed = False

    def watch(self, future: Result) -> bool:
        """False if there can be no watcher."""
        with self._lock:
            self._watcher = self._watcher or start_thread(self._poll, "pipeline")
            if self._watcher is not None:
                self._futures.append(future)
            return self._watcher is not None

    def _oldest(self) -> Result | None:
        with self._lock:
            while self._futures and self._futures[0].done():
                self._futures.popleft()
            return self._futures[0] if self._futures else None

    def make_room(self, depth: int) -> None:
        if len(self._futures) >= depth:
            with self._lock:
                waiting = [future for future in self._futures if not future.fetched]
            for future in waiting[: max(0, len(waiting) - depth + 1)]:
                future.fetch()

    def _poll(self) -> None:
        """It polls, because waking it would delay those who wait for a result themselves."""
        idle = 0
        while True:
            time.sleep(POLL_SECONDS)
            idle = 0 if self._futures else idle + 1
            while (future := self._oldest()) is not None and future.is_ready():
                future.finish()
            with self._lock:
                if not self._futures and (idle >= IDLE_POLLS or self.closed):
                    self._watcher = None
                    return

    def finish_all(self) -> None:
        while (future := self._oldest()) is not None:
            future.finish()
        watcher = self._watcher
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()

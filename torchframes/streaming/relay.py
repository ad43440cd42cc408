"""One thread that does the work of callers who come at the same time, while they wait.

Python that moves from core to core, handing over the GIL as it goes, is several times slower.
"""

import collections
import threading
from typing import Protocol

from .threads import start_thread

BUSY_POLL_SECONDS = 5e-5
IDLE_SECONDS = 0.1  # after which the thread ends, until the next job


class Job(Protocol):
    """Its steps never raise."""

    def begin(self) -> None:
        """Start what can go on during other jobs' `launch`."""

    def launch(self) -> None: ...

    def settle(self) -> bool:
        """Whether its caller has been let go. It must not wait."""


class Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Not a SimpleQueue, whose `get` waits for ever if a short timeout ends at the wrong moment.
        self._inbox: collections.deque[Job | None] = collections.deque()
        self._bell = threading.Lock()  # released to ring it
        self._thread: threading.Thread | None = None
        self._idle_seconds = IDLE_SECONDS

    def offer(self, job: Job) -> bool:
        """False if there can be no thread."""
        with self._lock:
            self._thread = self._thread or start_thread(self._serve, "pipeline-relay")
            if self._thread is not None:
                self._put(job)
            return self._thread is not None

    def _put(self, job: Job | None) -> None:
        self._inbox.append(job)
        if self._bell.locked():
            self._bell.release()

    def _next(self, wait: float) -> Job | None:
        while not self._inbox:
            if not self._bell.acquire(timeout=wait):
                return None
        return self._inbox.popleft()

    def _serve(self) -> None:
        begun: collections.deque[Job] = collections.deque()
        launched: collections.deque[Job] = collections.deque()
        while True:
            job = self._next(0 if begun else BUSY_POLL_SECONDS if launched else self._idle_seconds)
            if job is not None:
                job.begin()
                begun.append(job)
            elif begun:
                begun[0].launch()
                launched.append(begun.popleft())
            elif not launched:
                with self._lock:
                    if not self._inbox:
                        self._thread = None
                        return
            while launched and launched[0].settle():
                launched.popleft()

    def join(self) -> None:
        """Let the thread end as soon as it has no job."""
        with self._lock:
            thread, self._idle_seconds = self._thread, 0
            if thread is None or thread is threading.current_thread():
                return
            self._put(None)
        thread.join()

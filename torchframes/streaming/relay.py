"""One thread that does the work of callers who come at the same time, while they wait.

Python that moves from core to core, handing over the GIL as it goes, is several times slower.
"""

import collections
import queue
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
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._idle_seconds = IDLE_SECONDS

    def offer(self, job: Job) -> bool:
        """False if there can be no thread."""
        with self._lock:
            self._thread = self._thread or start_thread(self._serve, "pipeline-relay")
            if self._thread is not None:
                self._inbox.put(job)
            return self._thread is not None

    def _next(self, wait: float) -> Job | None:
        try:
            return self._inbox.get(wait > 0, wait)
        except queue.Empty:
            return None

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
                    if self._inbox.empty():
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
            self._inbox.put(None)
        thread.join()

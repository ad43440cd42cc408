"""One thread that does the work of callers who come at the same time, while they wait.

Python that moves from core to core, handing over the GIL as it goes, is several times slower.
"""

import collections
import queue
import threading
from typing import Protocol

BUSY_POLL_SECONDS = 5e-5
IDLE_SECONDS = 0.1  # after which the thread ends, until the next job


class Job(Protocol):
    """Its steps keep their errors for its caller."""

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

    def offer(self, job: Job) -> bool:
        """False if Python is exiting, and starts no more threads."""
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="torchframes-pipeline-relay")
                try:
                    thread.start()
                except RuntimeError:
                    return False
                self._thread = thread
            self._inbox.put(job)
        return True

    def _next(self, wait: float) -> Job | None:
        try:
            return self._inbox.get(wait > 0, wait)
        except queue.Empty:
            return None

    def _serve(self) -> None:
        begun: collections.deque[Job] = collections.deque()
        launched: collections.deque[Job] = collections.deque()
        while True:
            job = self._next(0 if begun else BUSY_POLL_SECONDS if launched else IDLE_SECONDS)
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
            thread = self._thread
            if thread is None or thread is threading.current_thread():
                return
            self._inbox.put(None)
        thread.join()

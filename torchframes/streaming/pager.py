"""Unmaps a memmap's pages in background threads, since that takes as long as uploading them."""

import collections
import functools
import threading
from typing import Any

from ..core.host_memory import release_pages
from .threads import start_thread

THREAD_BYTES = 2**23  # Releasing fewer bytes takes less time than starting a thread.
MOST_THREADS = 2


class PageReleaser:
    def __init__(self) -> None:
        self._threads: collections.deque[threading.Thread] = collections.deque()

    def release(self, part: Any) -> None:
        if len(self._threads) == MOST_THREADS:
            self._threads.popleft().join()
        release = functools.partial(release_pages, part)
        if part.nbytes >= THREAD_BYTES and (thread := start_thread(release, "reader-pages")):
            self._threads.append(thread)
        else:
            release()

"""Gives back a memmap's pages on other cores, since that takes about as long as uploading them."""

import collections
import functools
import threading
from typing import Any

from ..core.host_memory import release_pages
from .threads import start_thread

THREAD_BYTES = 2**23  # fewer take less time than starting a thread
MOST_THREADS = 2


class Pager:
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

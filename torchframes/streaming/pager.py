"""Maps and unmaps a memmap's pages on other cores, which takes about as long as reading them."""

import collections
import threading
from typing import Any

from ..memory.system import load_pages, release_pages
from .threads import start_thread

THREAD_BYTES = 2**23  # fewer take less time than starting a thread
MOST_RELEASING = 3


class Pager:
    def __init__(self) -> None:
        self._loading: threading.Thread | None = None
        self._releasing: collections.deque[threading.Thread] = collections.deque()

    def load(self, part: Any) -> None:
        """A hint. Where it falls behind, those who read the pages map them."""
        if part.nbytes >= THREAD_BYTES and not (self._loading and self._loading.is_alive()):
            self._loading = start_thread(lambda: load_pages(part), "reader-pages")

    def release(self, part: Any) -> None:
        loading = self._loading

        def release_when_loaded() -> None:
            if loading is not None:
                loading.join()
            release_pages(part)

        if len(self._releasing) == MOST_RELEASING:
            self._releasing.popleft().join()
        is_large = part.nbytes >= THREAD_BYTES
        if is_large and (thread := start_thread(release_when_loaded, "reader-pages")):
            self._releasing.append(thread)
        else:
            release_when_loaded()

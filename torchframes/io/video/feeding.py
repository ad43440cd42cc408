"""Runs a decoder's loop in a thread, so that it is fed while the caller works on a frame."""

import collections
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from ..errors import FileError
from ..reader import Frame

THREAD_NAME = "torchframes-feeder"
BATCHES_AHEAD = 2

Batch = tuple[list[Frame], Exception | None]


def _next_batch(frames: Generator[Frame, None, None], count: int) -> Batch:
    batch: list[Frame] = []
    try:
        batch.extend(itertools.islice(frames, count))
    except Exception as error:
        return batch, error
    return batch, None


def fed_ahead(
    name: str, frames: Generator[Frame, None, None], count: int, ended: threading.Event
) -> Generator[Frame, None, None]:
    """The same frames, then any error, handed over `count` at a time. None may reuse memory.

    Once `ended` is set, no more are wanted.
    """
    take = functools.partial(_next_batch, frames, count)
    coming: collections.deque[Callable[[], Batch]] = collections.deque()
    thread, process = ThreadPoolExecutor(1, THREAD_NAME), os.getpid()
    try:
        while True:
            if os.getpid() != process:
                raise FileError(name, "a loop over it cannot go on after a fork; start a new one")
            with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more work
                while len(coming) <= BATCHES_AHEAD:
                    coming.append(thread.submit(take).result)
            batch, error = (coming.popleft() if coming else take)()
            yield from batch
            if error is not None:
                raise error
            if len(batch) < count:
                return
    finally:
        ended.set()
        # A collector may close this from a feeder, which must not wait for itself.
        is_feeder = threading.current_thread().name.startswith(THREAD_NAME)
        may_wait = not is_feeder and os.getpid() == process
        thread.shutdown(may_wait, cancel_futures=True)
        if may_wait:
            frames.close()

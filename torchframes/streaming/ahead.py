"""Runs an iterator in a thread, a bounded number of items ahead of its consumer."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from .device_transfer import DeviceTransfer
from .memory.pool import Event
from .threads import in_callers_mode, reset_after_fork

Item = TypeVar("Item")

STUCK_SECONDS = 2  # How long to wait for a blocked source before leaving its thread behind.

_readers: dict[threading.Thread, Callable[[], None]] = {}


@atexit.register
def _end_readers() -> None:
    """Stop all readers, since a daemon thread that is inside torch at exit aborts the process."""
    for end in list(_readers.values()):
        end()


reset_after_fork(_readers, _readers.clear)


def run_ahead(
    items: Generator[Item, None, None], transfer: DeviceTransfer, depth: int, stop: threading.Event
) -> Generator[Item, None, None]:
    """Yield `items`, which a thread produces up to `depth` ahead. `stop` is set at the end.

    The thread needs a ticket for each item: an event that follows the consumer's work on an earlier
    one. So a slow consumer or a slow GPU holds the thread back.
    """
    tickets: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    mode = in_callers_mode()

    def work() -> None:
        try:
            with mode(), contextlib.closing(items):
                while (ticket := tickets.get()) is not None and not stop.is_set():
                    ticket.synchronize()
                    made.put((next(items), None))
        except BaseException as error:
            made.put((None, error))

    def end() -> None:
        stop.set()
        tickets.put(None)
        # The garbage collector may close the generator from any thread.
        if _readers.pop(thread, None) and thread is not threading.current_thread():
            thread.join(STUCK_SECONDS)

    # The first tickets follow the caller's earlier work, which may write the source.
    for _ in range(depth):
        tickets.put(transfer.current().record_event())
    thread = threading.Thread(target=work, name="torchframes-reader", daemon=True)
    thread.start()
    _readers[thread] = end
    try:
        while True:
            arrived: list[Any] = list(made.get())
            if isinstance(arrived[1], StopIteration):
                return
            if arrived[1] is not None:
                raise arrived.pop()
            yield arrived.pop(0)  # Keep no reference, so that the consumer can free it.
            tickets.put(transfer.current().record_event())
    finally:
        end()

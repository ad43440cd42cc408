"""Starts the threads that streaming can do without."""

import threading
from collections.abc import Callable


def start_thread(
    work: Callable[[], None], name: str, daemon: bool = False
) -> threading.Thread | None:
    """None if Python is exiting, and starts no more threads."""
    thread = threading.Thread(target=work, name=f"torchframes-{name}", daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread

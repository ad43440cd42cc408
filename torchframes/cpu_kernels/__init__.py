"""CPU kernels, compiled by Numba. Private.

Import this package early: it does not import Numba. Reach its modules through `load`.
"""

import concurrent.futures.thread  # noqa: F401  # its fork hooks must be in place before ours
import functools
import importlib
import os
import threading
from types import ModuleType

# Held while importing or compiling, and across a fork. A child forked in the middle of either
# would wait for ever on Python's or Numba's locks, whose owner it does not inherit.
compile_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire,
        after_in_parent=compile_lock.release,
        after_in_child=compile_lock.release,
    )


@functools.cache
def load(name: str) -> ModuleType:
    """The kernel module of one op family, such as "tiles", imported at its first use."""
    with compile_lock:
        return importlib.import_module(f"{__name__}.{name}")

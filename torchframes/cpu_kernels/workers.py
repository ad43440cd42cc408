"""Starts Numba in a DataLoader's parent process, so that its forked workers need not.

Starting Numba takes over half a second, and a DataLoader forks new workers for every epoch. What is
left to a worker is to read the kernel for its dtype from the disk cache, which takes a few
hundredths of a second. So the parent need not guess dtypes, and never compiles.
"""

import contextlib
import os
import sys
import traceback
import weakref

import torch

from . import NumbaError, load, using_numba

# The op family of each object whose kernels are not loaded yet.
_waiting: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def preload_for(owner: object, family: str) -> None:
    """Load an op family's kernels when a DataLoader next forks, if `owner` is still alive then.

    This only makes a note, so programs that fork no DataLoader workers pay nothing.
    """
    if not torch.compiler.is_compiling():
        _waiting[owner] = family


def forget(owner: object) -> None:
    """Undo `preload_for`."""
    _waiting.pop(owner, None)


def _is_in_data_loader() -> bool:
    """Torch has no hook for the start of workers. Torchdata's module has the same last name."""
    frames = traceback.walk_stack(sys._getframe())
    return any(str(frame.f_globals.get("__name__")).endswith("dataloader") for frame, _ in frames)


def _start_numba() -> None:
    """Numba otherwise imports and registers most of itself when it loads its first kernel."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()


def _before_fork() -> None:
    if not _waiting or not _is_in_data_loader():
        return
    owners = (reference() for reference in _waiting.keyrefs())  # a copy: threads may add more
    families = {_waiting.pop(owner, None) for owner in owners if owner is not None}
    # A fork hook cannot raise, so a broken Numba is reported by the worker that needs it.
    with contextlib.suppress(NumbaError):
        for family in filter(None, families):
            load(family)
        using_numba(_start_numba)


# Hooks run last to first, so this one comes before those that take locks for the fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)

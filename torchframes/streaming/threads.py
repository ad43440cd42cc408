"""Helpers for background threads: starting them, their gradient mode, and forks."""

import contextlib
import copy
import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import torch


def start_thread(
    work: Callable[[], None], name: str, daemon: bool = False
) -> threading.Thread | None:
    """Returns None if no thread can start, as when Python is exiting."""
    thread = threading.Thread(target=work, name=f"torchframes-{name}", daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def in_callers_mode() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A context manager that turns gradients off, and keeps the caller's inference mode.

    Tensors that were made in inference mode can be written only in that mode.
    """
    return torch.inference_mode if torch.is_inference_mode_enabled() else torch.no_grad


def reset_after_fork(state: object, reset: Callable[[], None]) -> None:
    """Call `reset` in every forked child.

    What `state` held is leaked there, because freeing a CUDA event in a child aborts it.
    """

    def in_child() -> None:
        inherited = copy.copy(state)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
        reset()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)

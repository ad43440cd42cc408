"""The CUDA driver calls that torch lacks, and whether this process may use CUDA at all."""

import contextlib
import copy
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

import torch

PORTABLE_AND_MAPPED, READ_ONLY = 3, 8  # flags of cuMemHostRegister
ALREADY_REGISTERED = 712


def may_use_cuda() -> bool:
    """Not in a DataLoader's worker, nor in a process forked after CUDA started."""
    in_worker = torch.utils.data.get_worker_info() is not None
    return not in_worker and not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _library() -> ctypes.CDLL:
    if torch.version.hip:
        raise RuntimeError("pinning memory needs NVIDIA's driver; use Tensor.pin_memory() on ROCm")
    torch.cuda.init()
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = ValueError if status == ALREADY_REGISTERED else RuntimeError
        raise error(f"CUDA could not {action}: {(text.value or b'unknown error').decode()}")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_library().cuDeviceGet(ctypes.byref(device), index), f"find GPU {index}")
    _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "start")
    return context


@contextlib.contextmanager
def _on(index: int) -> Iterator[ctypes.CDLL]:
    """A thread that has launched nothing yet has no context."""
    _check(_library().cuCtxPushCurrent_v2(_primary_context(index)), "start")
    try:
        yield _library()
    finally:
        _library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def register(address: int, nbytes: int, read_only: bool, index: int) -> None:
    """Pin memory for every GPU, by way of GPU `index`."""
    flags = PORTABLE_AND_MAPPED | READ_ONLY * read_only
    with _on(index) as cuda:
        status = cuda.cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), flags)
    _check(status, f"pin {nbytes:,} bytes")


def unregister(address: int, index: int) -> None:
    with _on(index) as cuda:
        _check(cuda.cuMemHostUnregister(ctypes.c_void_p(address)), "unpin memory")


def fence() -> list[torch.cuda.Event]:
    """Events that follow all the work queued so far, on every stream, without waiting for it.

    Drivers before CUDA 12.5 have no such event. There they follow the current and default streams.
    """
    events = []
    is_in_use = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    for index in filter(is_in_use, range(torch.cuda.device_count())):
        events.append(torch.cuda.current_stream(index).record_event())
        events.append(torch.cuda.default_stream(index).record_event())
        if hasattr(_library(), "cuCtxRecordEvent"):
            with _on(index) as cuda:
                handle = ctypes.c_void_p(events[-1].cuda_event)
                _check(cuda.cuCtxRecordEvent(_primary_context(index), handle), "record an event")
    return events


def reset_after_fork(state: object, reset: Callable[[], None]) -> None:
    """Have a child call `reset`, but keep what `state` held: freeing an event there aborts."""

    def in_child() -> None:
        inherited = copy.copy(state)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
        reset()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)

"""The CUDA driver calls that torch lacks or makes slowly, and whether CUDA may be used at all."""

import copy
import ctypes
import functools
import os
from collections.abc import Callable

import torch

from ...core.torch_private import is_forked_after_cuda

LIBRARY = "libcuda.so.1"
PORTABLE_AND_MAPPED, READ_ONLY = 3, 8  # flags of cuMemHostRegister
BLOCKING, UNTIMED = 1, 2  # of cuEventCreate
SHARES_ADDRESSES = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
NOT_READY, ALREADY_REGISTERED = 600, 712


def may_use_cuda() -> bool:
    """Not in a DataLoader's worker, nor in a process forked after CUDA started."""
    in_worker = torch.utils.data.get_worker_info() is not None
    return not in_worker and not is_forked_after_cuda() and torch.cuda.is_available()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _library() -> ctypes.CDLL:
    if torch.version.hip:
        raise RuntimeError("pinning memory needs NVIDIA's driver; use Tensor.pin_memory() on ROCm")
    torch.cuda.init()
    return ctypes.CDLL(LIBRARY)


def _check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = ValueError if status == ALREADY_REGISTERED else RuntimeError
        raise error(f"CUDA could not {action}: {(text.value or b'unknown error').decode()}")


def _device(index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _check(_library().cuDeviceGet(ctypes.byref(device), index), f"find GPU {index}")
    return device


def _is_in_use(index: int) -> bool:
    """Whether this process has started the GPU's primary context. Asking does not start it."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.byref(flags), ctypes.byref(is_active)
    _check(_library().cuDevicePrimaryCtxGetState(_device(index), *state), f"query GPU {index}")
    return bool(is_active.value)


class Context:
    """A GPU's primary context, which is the one that torch uses."""

    def __init__(self, index: int) -> None:
        device, self.handle = _device(index), ctypes.c_void_p()
        self.blocking, self.quick = _library(), ctypes.PyDLL(LIBRARY)  # which keeps the GIL
        _check(self.blocking.cuDevicePrimaryCtxRetain(ctypes.byref(self.handle), device), "start")
        self._push, self._pop = self.quick.cuCtxPushCurrent_v2, self.quick.cuCtxPopCurrent_v2
        self.spare_events: tuple[list[ctypes.c_void_p], ...] = [], []  # that sleep, and that spin

    def call(self, action: str, function: Callable[..., int], *arguments: object) -> bool:
        """False for "not ready". The calling thread may have another context, or none yet."""
        refused = 0
        try:
            refused = self._push(self.handle)
            status = refused or function(*arguments)
        finally:
            if not refused:
                self._pop(None)
        if status and status != NOT_READY:
            _check(status, action)
        return not status

    def copy(self, target: int, source: int, nbytes: int, stream: ctypes.c_void_p) -> None:
        """Queue a copy between the device and pinned memory."""
        span = ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(nbytes)
        self.call("copy", self.quick.cuMemcpyAsync, *span, stream)


context = functools.cache(Context)


class Event:
    """The end of a stream's work so far. Its handle is used again, and never destroyed."""

    _handle = None

    def __init__(self, context: Context, stream: ctypes.c_void_p, spin: bool) -> None:
        self._context, self._spare, self._has_passed = context, context.spare_events[spin], False
        try:
            handle = self._spare.pop()
        except IndexError:
            handle, flags = ctypes.c_void_p(), UNTIMED | BLOCKING * (not spin)
            context.call("make an event", context.quick.cuEventCreate, ctypes.byref(handle), flags)
        self._handle = handle
        context.call("record an event", context.quick.cuEventRecord, handle, stream)

    def __del__(self) -> None:
        if self._handle is not None:
            self._spare.append(self._handle)

    def query(self) -> bool:
        on = self._context
        if not self._has_passed and on.call("finish", on.quick.cuEventQuery, self._handle):
            self._has_passed = True
        return self._has_passed

    def synchronize(self) -> None:
        if not self.query():
            self._context.call("finish", self._context.blocking.cuEventSynchronize, self._handle)
            self._has_passed = True

    def hold_back(self, stream: ctypes.c_void_p) -> None:
        on = self._context
        on.call("order two streams", on.quick.cuStreamWaitEvent, stream, self._handle, 0)


def register(address: int, nbytes: int, read_only: bool, index: int) -> None:
    """Pin memory for every GPU, by way of GPU `index`."""
    span = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    flags = PORTABLE_AND_MAPPED | READ_ONLY * read_only
    context(index).call(f"pin {nbytes:,} bytes", _library().cuMemHostRegister_v2, *span, flags)


@functools.cache
def _shares_addresses(index: int) -> bool:
    shares = ctypes.c_int()
    status = _library().cuDeviceGetAttribute(ctypes.byref(shares), SHARES_ADDRESSES, _device(index))
    _check(status, f"query GPU {index}")
    return bool(shares.value)


def device_address(address: int) -> int:
    """Where the current GPU's kernels find pinned memory. On most, that is where the host does."""
    index = torch.cuda.current_device()
    if torch.version.hip or _shares_addresses(index):
        return address
    mapped, find = ctypes.c_size_t(), _library().cuMemHostGetDevicePointer_v2
    context(index).call(
        "map pinned memory", find, ctypes.byref(mapped), ctypes.c_void_p(address), 0
    )
    return mapped.value


def unregister(address: int, index: int) -> None:
    context(index).call("unpin memory", _library().cuMemHostUnregister, ctypes.c_void_p(address))


def fence() -> list[torch.cuda.Event]:
    """Events that follow all the work queued so far, on every stream, without waiting for it.

    Drivers before CUDA 12.5 have no such event, so there it does wait for that work.
    """
    events = []
    for index in filter(_is_in_use, range(torch.cuda.device_count())):
        events.append(torch.cuda.current_stream(index).record_event())
        events.append(torch.cuda.default_stream(index).record_event())
        if hasattr(_library(), "cuCtxRecordEvent"):
            on, handle = context(index), ctypes.c_void_p(events[-1].cuda_event)
            on.call("record an event", _library().cuCtxRecordEvent, on.handle, handle)
        else:
            torch.cuda.synchronize(index)
    return events


def reset_after_fork(state: object, reset: Callable[[], None]) -> None:
    """Have a child call `reset`, but keep what `state` held: freeing an event there aborts."""

    def in_child() -> None:
        inherited = copy.copy(state)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
        reset()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)

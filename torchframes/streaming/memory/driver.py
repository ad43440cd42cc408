"""The CUDA driver calls that torch lacks, made through NVIDIA's cuda-bindings.

Those bindings release the GIL in every call. That matters because a driver call can block behind
another thread that needs the GIL, such as a stream callback written in Python.
"""

import contextlib
import functools
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from ...core.torch_private import is_forked_after_cuda

CONTEXT_EVENTS_VERSION = 12050  # CUDA 12.5 added cuCtxRecordEvent
# Held while we capture a graph, which `fence` would spoil from any thread.
capture_lock = threading.RLock()


@functools.cache
def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False


def has_gpu_packages() -> bool:
    """Torch for Windows brings neither package. Until one is installed, its GPU is left alone."""
    return is_installed("triton") or is_installed("cuda.bindings")


def may_use_cuda() -> bool:
    """False without a GPU, in a DataLoader's worker, and in a process forked after CUDA started."""
    in_worker = torch.utils.data.get_worker_info() is not None
    if in_worker or is_forked_after_cuda():
        return False
    return torch.cuda.is_available() and has_gpu_packages()


def is_capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _bindings() -> Any:
    if torch.version.hip:
        raise RuntimeError("pinning memory needs NVIDIA's driver; use Tensor.pin_memory() on ROCm")
    torch.cuda.init()
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        major = str(torch.version.cuda).split(".")[0]
        raise ImportError(
            "streaming to a GPU needs NVIDIA's bindings, which this build of torch did not "
            f'install; run pip install "cuda-bindings=={major}.*"'
        ) from error


def _check(returned: tuple[Any, ...], action: str) -> Any:
    """Raise if a call failed, and return its last output. Every call returns its status first."""
    status, cuda = returned[0], _bindings()
    if status != cuda.CUresult.CUDA_SUCCESS:
        reason = (cuda.cuGetErrorString(status)[1] or b"unknown error").decode()
        is_misuse = status == cuda.CUresult.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        raise (ValueError if is_misuse else RuntimeError)(f"CUDA could not {action}: {reason}")
    return returned[-1]


def _device(index: int) -> Any:
    return _check(_bindings().cuDeviceGet(index), f"find GPU {index}")


def _is_in_use(index: int) -> bool:
    """Whether this process has started the GPU's primary context. Asking does not start it."""
    state = _bindings().cuDevicePrimaryCtxGetState(_device(index))
    return bool(_check(state, f"query GPU {index}"))


@functools.cache
def _primary_context(index: int) -> Any:
    return _check(_bindings().cuDevicePrimaryCtxRetain(_device(index)), f"start GPU {index}")


@contextlib.contextmanager
def _in_context(index: int) -> Iterator[Any]:
    """Make torch's context for a GPU current, since the thread may have another or none yet."""
    cuda = _bindings()
    _check(cuda.cuCtxPushCurrent(_primary_context(index)), f"use GPU {index}")
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent()


class CudaEvent(torch.cuda.Event):
    """Torch's event, with a `query` that releases the GIL as its other methods do."""

    # These are class attributes because a module's globals may be gone when `__del__` runs.
    _is_forked = staticmethod(is_forked_after_cuda)
    _leaked: ClassVar[list["CudaEvent"]] = []

    def query(self) -> bool:
        if torch.version.hip:
            return bool(super().query())
        cuda = _bindings()
        returned = cuda.cuEventQuery(self.cuda_event)  # works without a current context
        if returned[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
            return False
        _check(returned, "finish its work")
        return True

    def __del__(self) -> None:
        if self._is_forked():  # Destroying an event in a forked child would abort it.
            self._leaked.append(self)


def record_event(stream: torch.cuda.Stream) -> CudaEvent:
    event = CudaEvent(blocking=True)
    event.record(stream)
    return event


def copy(target: int, source: int, nbytes: int, stream: int, index: int) -> None:
    """Queue a copy between addresses on GPU `index` or in pinned memory."""
    returned = _bindings().cuMemcpyAsync(target, source, nbytes, stream)
    if returned[0]:  # A new thread has no context, and setting one for every copy would be slow.
        with _in_context(index) as cuda:
            _check(cuda.cuMemcpyAsync(target, source, nbytes, stream), f"copy {nbytes:,} bytes")


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Relax this thread's capture mode, in which asking about an event would spoil any capture.

    This never raises, since the worker must live to report a failure through its futures.
    """
    if torch.version.hip or not (torch.cuda.is_initialized() and is_installed("cuda.bindings")):
        yield
        return
    cuda = _bindings()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    failed, before = cuda.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if not failed:
            cuda.cuThreadExchangeStreamCaptureMode(before)


def mend_capture(stream: int) -> bool:
    """Replace a stream's spoiled capture by an empty one, and return whether it was spoiled.

    If a capture fails to end, torch leaves its allocator and its random generator unusable.
    """
    cuda = _bindings()
    status = _check(cuda.cuStreamIsCapturing(stream), "query a capture")
    is_spoiled = bool(status == cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    if is_spoiled:
        cuda.cuStreamEndCapture(stream)
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _check(cuda.cuStreamBeginCapture(stream, mode), "restart a capture")
    return is_spoiled


def new_stream(index: int) -> int:
    """The handle of a stream that, unlike torch's, nobody else is given."""
    with _in_context(index) as cuda:
        returned = cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(_check(returned, "make a stream"))


def _pins_read_only(index: int) -> bool:
    cuda = _bindings()
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED
    return bool(_check(cuda.cuDeviceGetAttribute(attribute, _device(index)), f"query GPU {index}"))


def register(address: int, nbytes: int, read_only: bool, index: int) -> None:
    """Pin host memory for every GPU, using the context of GPU `index`."""
    with _in_context(index) as cuda:
        flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        action = f"pin {nbytes:,} bytes"
        if read_only and _pins_read_only(index):
            flags |= cuda.CU_MEMHOSTREGISTER_READ_ONLY
        elif read_only:  # This still works if only the array is read-only, and not its pages.
            action += ", as this GPU pins only writable memory (copy them into pinned_empty)"
        _check(cuda.cuMemHostRegister(address, nbytes, flags), action)


def unregister(address: int, index: int) -> None:
    with _in_context(index) as cuda:
        _check(cuda.cuMemHostUnregister(address), "unpin memory")


def is_pageable(address: int) -> bool:
    """A quicker check than `Tensor.is_pinned`. CUDA gives an error for pageable memory.

    Any other error counts too, which is safe: pinned memory can be staged as well.
    """
    cuda = _bindings()
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(cuda.cuPointerGetAttribute(attribute, address)[0])


def device_address(address: int) -> int:
    """The address of pinned memory for the current GPU's kernels. On most it is the host's."""
    if torch.version.hip:
        return address
    with _in_context(torch.cuda.current_device()) as cuda:
        return int(_check(cuda.cuMemHostGetDevicePointer(address, 0), "map pinned memory"))


def _has_context_events() -> bool:
    version = _check(_bindings().cuDriverGetVersion(), "tell its version")
    return bool(version >= CONTEXT_EVENTS_VERSION)


def fence() -> list[CudaEvent]:
    """Events that complete after all the work queued so far, on every stream of every GPU.

    Drivers before CUDA 12.5 have no such event, so there this call waits for the work.
    """
    events = []
    for index in filter(_is_in_use, range(torch.cuda.device_count())):
        events.append(record_event(torch.cuda.current_stream(index)))
        events.append(record_event(torch.cuda.default_stream(index)))
        if _has_context_events():
            with _in_context(index) as cuda:
                returned = cuda.cuCtxRecordEvent(_primary_context(index), events[-1].cuda_event)
                _check(returned, "record an event")
        else:
            torch.cuda.synchronize(index)
    return events

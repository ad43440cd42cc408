"""Queues of work on a device. On the CPU every step happens at once, through the same calls."""

import contextlib
import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.torch_private import current_device
from .memory import driver
from .memory.pool import Event


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def _bytes(dense: Tensor, start: int, nbytes: int) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)[start : start + nbytes]


@dataclass
class Stream:
    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the calling thread's current lane."""
        return contextlib.nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy. The lane must be entered."""
        target.copy_(source)

    def copy_bytes(
        self, target: Tensor, to: int, source: Tensor, at: int, nbytes: int, pinned: bool
    ) -> None:
        """The same for part of two contiguous tensors, whose host side may be `pinned`."""
        self.copy(_bytes(target, to, nbytes), _bytes(source, at, nbytes))

    def record_event(self, spin: bool = False) -> Event:
        """The end of the work so far. A thread that waits for it sleeps, or will `spin`."""
        return _Passed()

    def wait(self, event: Event) -> None:
        """Hold later work back until `event`, but not the host."""
        event.synchronize()

    def hold(self, tensor: Tensor) -> None:
        """Keep a tensor's memory from being reused, once it is freed, until this lane is done."""


class _Entered:
    """`torch.cuda.stream`, with fewer Python calls."""

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        index = self._stream.device_index
        self._device = None if current_device() == index else torch.cuda.device(index)
        if self._device is not None:
            self._device.__enter__()
        self._before = torch.accelerator.current_stream(index)
        torch.accelerator.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        torch.accelerator.set_stream(self._before)
        if self._device is not None:
            self._device.__exit__(None, None, None)  # starts no context on the earlier device


@dataclass
class CudaStream(Stream):
    """Through torch alone, for ROCm."""

    stream: torch.cuda.Stream

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return _Entered(self.stream)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record_event(self, spin: bool = False) -> Event:
        event = torch.cuda.Event(blocking=not spin)
        event.record(self.stream)
        return event

    def wait(self, event: Event) -> None:
        self.stream.wait_event(event)  # type: ignore[arg-type]

    def hold(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            tensor.record_stream(self.stream)


class DriverStream(CudaStream):
    """Makes no tensor and no event for a step, since torch hands over the GIL for each of those."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__(stream)
        self._context = driver.context(stream.device_index)
        self._handle = ctypes.c_void_p(stream.cuda_stream)

    def copy_bytes(
        self, target: Tensor, to: int, source: Tensor, at: int, nbytes: int, pinned: bool
    ) -> None:
        if pinned:
            self._context.copy(target.data_ptr() + to, source.data_ptr() + at, nbytes, self._handle)
        else:  # which waits for the stream
            super().copy_bytes(target, to, source, at, nbytes, pinned)

    def record_event(self, spin: bool = False) -> Event:
        return driver.Event(self._context, self._handle, spin)

    def wait(self, event: Event) -> None:
        event.hold_back(self._handle)  # type: ignore[attr-defined]

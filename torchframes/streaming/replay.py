"""Captures a `Pipeline`'s function with its transfers in CUDA graphs, and replays them."""

import collections
import contextlib
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import empty_on_host
from .containers import map_tensors
from .copiers import copy_alone, copy_whole
from .device_transfer import DeviceTransfer
from .memory import driver
from .memory.pinned import device_view, pinned_empty
from .memory.pool import LARGEST_BUFFER, Event
from .staging import SMALL_UPLOAD, as_bytes, is_plain, send
from .streams import Stream

MOST_SHAPES = 16  # Frames of any further shapes or dtypes run without a graph.


class CaptureError(RuntimeError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            f"fn cannot be captured in a CUDA graph: {cause}. It must only queue work on the GPU, "
            "and change any state in place; or else leave out graph=True"
        )


def _is_pageable(frame: Tensor) -> bool:
    return frame.is_cpu and is_plain(frame) and driver.is_pageable(frame.data_ptr())


class _Target:
    """The pinned memory to which a graph downloads one tensor of the result."""

    def __init__(self, like: Tensor) -> None:
        self.pinned = pinned_empty(like.shape, like.dtype)
        is_small = 0 < like.nbytes <= SMALL_UPLOAD
        self._mapped = device_view(as_bytes(self.pinned)) if is_small else None

    def download(self, result: Tensor) -> Tensor:
        result = result.resolve_conj().resolve_neg()
        if self._mapped is not None and self._mapped.device == result.device and is_plain(result):
            # A kernel that writes to the host starts some microseconds sooner than a copy does.
            torch.add(as_bytes(result), 0, out=self._mapped)
            return self.pinned
        return self.pinned.copy_(result, non_blocking=True)


class _Slot:
    """One graph, with the memory that it reads and writes. It serves one frame at a time.

    In some releases of torch, destroying a graph frees the cuBLAS workspace of every graph that was
    captured on its stream. So a pipeline's slots go together, and keep their stream from reuse.
    """

    stream: Stream

    def __init__(
        self, like: Tensor, transfer: DeviceTransfer, free: collections.deque[Any]
    ) -> None:
        self.graph, self._transfer, self._free = torch.cuda.CUDAGraph(), transfer, weakref.ref(free)
        self.value: Any = None  # what `fn` returned, with pinned tensors in place of its own
        self._filling: list[tuple[Tensor, Tensor]] = []
        # The graph uploads a small frame itself. A large one arrives while other graphs run.
        self.is_small = like.is_cpu and like.nbytes <= SMALL_UPLOAD
        with torch.inference_mode(False), transfer.upload.entered():
            self.frame = torch.empty_like(like, device="meta" if self.is_small else transfer.device)
            if self.is_small:
                memory = pinned_empty(like.numel(), like.dtype)
                self.frame = memory.as_strided(like.shape, self.frame.stride())
        # Leasing a buffer for each frame would hand the GIL to other threads many times.
        self._staging: Tensor | None = None
        if SMALL_UPLOAD < like.nbytes <= LARGEST_BUFFER and _is_pageable(like):
            with contextlib.suppress(MemoryError):  # at the pinned limit, the pool's buffers serve
                self._staging = pinned_empty(like.nbytes, torch.uint8)

    def fill(self, frame: Tensor) -> tuple[Event | None, bool]:
        """Copy a frame in. Gives the event of its arrival, and whether it is read until then."""
        if self.is_small:
            if is_plain(frame):
                copy_alone(self.frame, frame, frame.nbytes)
            else:
                self.frame.copy_(frame)
            return None, False
        stream = self._transfer.upload if frame.is_cpu else self._transfer.current()
        if self._staging is not None and _is_pageable(frame):
            copy_whole(self._staging, frame, frame.nbytes)
            stream.copy_bytes(self.frame, self._staging, frame.nbytes)
            return stream.record_event(spin=True), False
        reads_frame = send(self._transfer, stream, self.frame, frame)
        return stream.record_event(spin=True), reads_frame

    def _new_result(self, pinned: Tensor) -> Tensor:
        self._filling.append((target := empty_on_host(pinned), pinned))
        return target

    def new_value(self) -> Any:
        """`value` with new tensors, which `finish` fills."""
        if isinstance(self.value, Tensor):  # the usual case, which skips a slow search
            return self._new_result(self.value)
        return map_tensors(self._new_result, self.value)

    def finish(self) -> None:
        for target, pinned in self._filling:
            copy_alone(target, pinned, pinned.nbytes)

    def release(self) -> None:
        self._filling.clear()
        if (free := self._free()) is not None:
            free.append(self)


class GraphReplayer:
    """The slots of a pipeline, by the kind of frame that they take. `stream` captures them.

    The graphs share their temporary memory, so the pipeline must run them one after another.
    """

    def __init__(
        self, fn: Callable[[Tensor], Any], transfer: DeviceTransfer, stream: Stream
    ) -> None:
        self._fn, self._transfer, self._stream = fn, transfer, stream
        self._pool = torch.cuda.graph_pool_handle()
        self._kinds: dict[Hashable, collections.deque[_Slot]] = {}  # the slots that are free
        self._failed_slot: _Slot | None = None
        self.failure: str | None = None

    @staticmethod
    def _kind(frame: Tensor) -> Hashable:
        return frame.shape, frame.stride(), frame.dtype, frame.is_cpu

    def take_free(self, frame: Tensor) -> _Slot | None:
        """Any thread may call this at any time."""
        try:
            return self._kinds[self._kind(frame)].pop()
        except (KeyError, IndexError):
            return None

    def _pool_bytes(self) -> int:
        return sum(each["allocated_size"] for each in torch.cuda.memory_snapshot(self._pool))

    def _run(self, slot: _Slot, targets: list[_Target]) -> None:
        def download(result: Tensor) -> Tensor:
            if result.device != self._transfer.device:
                raise ValueError(f"it returns a tensor on {result.device}")
            target = targets.pop(0) if targets else None
            kind = result.shape, result.dtype
            if target is None or (target.pinned.shape, target.pinned.dtype) != kind:
                raise ValueError("its results change in number, shape or dtype")
            return target.download(result)

        frame = slot.frame.to(self._transfer.device, non_blocking=True, copy=True)
        slot.value = map_tensors(download, self._fn(frame))

    def _capture(self, slot: _Slot, targets: list[_Target]) -> None:
        if torch.is_autocast_enabled("cuda"):  # whose cache of weights the graph would outlive
            raise ValueError("autocast is on outside it, so enter autocast inside fn")
        with driver.capture_lock, self._stream.entered():
            slot.graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._run(slot, targets)
            finally:
                was_spoiled = driver.mend_capture(torch.cuda.current_stream().cuda_stream)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    slot.graph.capture_end()
        if was_spoiled:
            raise ValueError("it, or another thread, made a call that ends a capture")

    def add_slot(self, frame: Tensor, value: Any) -> None:
        """Capture one more. This thread has just run `fn` on the frame, which gave `value`.

        That run compiled the kernels and made the thread's library handles, as no capture can.
        """
        kind, targets = self._kind(frame), list[_Target]()
        free = self._kinds.get(kind)
        if self._failed_slot or (free is None and len(self._kinds) >= MOST_SHAPES):
            return

        def add_target(result: Tensor) -> Tensor:
            targets.append(_Target(result))
            return result

        home = collections.deque[_Slot]() if free is None else free
        try:
            with torch.inference_mode(False):
                slot = _Slot(frame, self._transfer, home)
                map_tensors(add_target, value)
        except MemoryError:  # at the pinned limit, frames go on running plainly
            return
        before, cause, slot.stream = self._pool_bytes(), None, self._stream
        try:
            self._capture(slot, targets)
        except Exception as error:
            cause = str(error).partition("\n")[0]
        # A replay would go on reading the tensor that this one took the place of.
        keeps_tensor = cause is None and self._pool_bytes() > before
        if keeps_tensor or (cause is not None and free is None):
            self.failure = cause or "it keeps its frame or a new tensor for later calls"
            self._kinds.clear()  # since `fn`'s state may now be memory that was never written
        elif cause is None:
            self._kinds[kind] = home
            slot.release()
        else:  # The graphs that there are go on serving, and no more are captured.
            self._failed_slot = slot

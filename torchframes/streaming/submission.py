"""The steps of one frame through a `Pipeline`, which its caller takes or the relay does."""

import contextvars
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from torch import Tensor

from .ahead import in_callers_mode
from .containers import map_tensors
from .device_transfer import DeviceTransfer
from .futures import Outstanding, Result
from .memory.pinned import device_view, is_pinned
from .memory.pool import Event
from .relay import Relay
from .staging import Piece, stage_first, upload

HOLD_SECONDS = 1e-3  # for which the relay keeps a caller whose result may come, to wake it once
PATIENCE_SECONDS = 0.02  # after which a caller leaves although the relay is in another's `fn`


class Work:
    """A function, and the lane on which it runs for one frame at a time."""

    def __init__(self, fn: Callable[[Tensor], Any], transfer: DeviceTransfer) -> None:
        self._fn, self.transfer, self._stream = fn, transfer, transfer.new_stream()
        self._calling = threading.RLock()
        self._thread: int | None = None
        self.outstanding = Outstanding()

    def is_inside(self) -> bool:
        """Whether this thread is in a call of the function."""
        return self._thread == threading.get_ident()

    def call(self, frame: Tensor, uploaded: Event | None, set_up: Event, future: Result) -> None:
        stream = self._stream
        with self._calling, stream.entered():
            stream.wait(set_up)
            if uploaded is not None:
                stream.wait(uploaded)
                stream.hold(frame)
            outer, self._thread = self._thread, threading.get_ident()
            expect = functools.partial(future.expect, self.transfer, stream)
            try:
                result = self._fn(frame)
                is_single = isinstance(result, Tensor)  # for which a pytree takes too long
                future.value = expect(result) if is_single else map_tensors(expect, result)
            except Exception as error:
                future.error = error
            finally:
                self._thread = outer
                future.computed = stream.record_event(spin=True)
                del future, expect  # or an error's traceback would keep the frame in a cycle


class Submission:
    def __init__(self, work: Work, frame: Tensor, zero_copy: bool) -> None:
        self._work, self._frame = work, frame
        self._in_place = zero_copy and frame.is_cpu and is_pinned(frame)
        self._callers_stream, self._mode = work.transfer.current(), in_callers_mode()
        self._first: Piece | None = None
        self._read: Event | None = None  # by the device, straight from the caller's memory
        self._future: Result | None = None
        self._failure: BaseException | None = None

    def _upload(self) -> tuple[Tensor, Event | None]:
        transfer, frame = self._work.transfer, self._frame
        if self._in_place:
            return device_view(frame) if transfer.device.type == "cuda" else frame, None
        stream = transfer.upload if frame.is_cpu else self._callers_stream
        with stream.entered():
            on_device = transfer.empty_like(frame)
            first, self._first = self._first, None
            is_direct = upload(transfer, stream, on_device, frame, first)
        uploaded = stream.record_event(spin=True)
        self._read = uploaded if is_direct else None
        return on_device, uploaded

    def _launch(self) -> None:
        with self._mode():
            on_device, uploaded = self._upload()
            set_up = self._callers_stream.record_event(
                spin=True
            )  # which may have written `fn`'s state
            self._future = Result()
            self._work.call(on_device, uploaded, set_up, self._future)

    def _hand_over(self) -> None:
        """A new future has no callbacks, so any thread may finish it."""
        if self._future is None or self._future.fetched:
            return
        if not (self._work.transfer.stages and self._work.outstanding.watch(self._future)):
            self._future.finish()

    def _run(self) -> None:
        try:
            self._launch()
        finally:
            self._hand_over()

    def run(self) -> Result:
        try:
            self._run()
            if self._failure is not None or self._future is None:
                raise self._failure or CancelledError()
            return self._future
        finally:
            self._future = self._failure = None  # an error's traceback leads back here
            if self._read is not None:
                self._read.synchronize()


class Relayed(Submission):
    def __init__(self, work: Work, frame: Tensor, zero_copy: bool, relay: Relay) -> None:
        super().__init__(work, frame, zero_copy)
        self._relay, self._context = relay, contextvars.copy_context()
        self._stepping, self._released = threading.Lock(), threading.Lock()
        self._released.acquire()
        self._deadline: float | None = None  # once it is launched
        self._is_settled = False

    def _run(self) -> None:
        try:
            if not self._relay.offer(self):
                super()._run()
                return
            while not self._released.acquire(timeout=PATIENCE_SECONDS):
                self.settle()
        except BaseException:  # after Ctrl-C the relay must not go on with the caller's frame
            with self._stepping:
                self._is_settled = True
                self._hand_over()
            raise

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            step()
        except BaseException as error:
            self._failure = self._failure or error

    def _stage(self) -> None:
        self._first = stage_first(self._work.transfer, self._frame)

    def begin(self) -> None:
        self._guarded(self._stage)

    def launch(self) -> None:
        with self._stepping:
            if self._failure is None and not self._is_settled:
                self._context.run(self._guarded, self._launch)
            if self._first is not None:
                self._guarded(functools.partial(self._first.release, None))
            self._deadline = time.perf_counter() + HOLD_SECONDS

    def settle(self) -> bool:
        with self._stepping:
            if self._is_settled or self._deadline is None:
                return self._is_settled
            if self._future is not None and self._future.is_small:
                if self._future.is_ready():
                    self._guarded(self._future.finish)
                elif time.perf_counter() < self._deadline:
                    return False
            self._guarded(self._hand_over)
            self._is_settled = True
            self._released.release()
            return True

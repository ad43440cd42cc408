"""`Pipeline`: single frames from any thread to a device, and their results back."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .._arguments import at_least
from ..memory.pinned import device_view, is_pinned
from ..memory.pool import Mark
from .ahead import in_callers_mode
from .futures import Outstanding, Result
from .link import DeviceLike, Link, open_link, refuse_capture
from .relay import Relay
from .sources import to_frame
from .transfer import Piece, stage_first, upload

HOLD_SECONDS = (
    1e-3  # for which the relay keeps a caller whose result may come, to wake it only once
)


class _Work:
    """A function, and the lane on which it runs for one frame at a time."""

    def __init__(self, fn: Callable[[Tensor], Any], link: Link) -> None:
        self._fn, self.link, self.lane = fn, link, link.new_lane()
        self._calling = threading.RLock()
        self.thread: int | None = None  # that is inside `fn`
        self.outstanding = Outstanding()

    def call(self, frame: Tensor, uploaded: Mark | None, set_up: Mark, future: Result) -> None:
        with self._calling, self.lane.entered():
            self.lane.wait(set_up)
            if uploaded is not None:
                self.lane.wait(uploaded)
                self.lane.hold(frame)
            outer, self.thread = self.thread, threading.get_ident()
            try:
                result = self._fn(frame)
                expect = functools.partial(future.expect, self.link, self.lane)
                is_single = isinstance(result, Tensor)  # for which a pytree takes too long
                future.value = (
                    expect(result) if is_single else _pytree.tree_map_only(Tensor, expect, result)
                )
            except Exception as error:
                future.error = error
            finally:
                self.thread = outer
                future.computed = self.lane.mark(spin=True)


class _Frame:
    """One call of `submit`, whose steps the caller takes, or the relay does."""

    def __init__(self, work: _Work, tensor: Tensor, zero_copy: bool) -> None:
        self._work, self._tensor = work, tensor
        self._in_place = zero_copy and tensor.is_cpu and is_pinned(tensor)
        self._callers_lane, self._mode = work.link.current(), in_callers_mode()
        self._first: Piece | None = None
        self._deadline = 0.0
        self.released = threading.Lock()
        self.released.acquire()
        self.future: Result | None = None
        self.read: Mark | None = None  # by the device, straight from the caller's memory
        self.failure: BaseException | None = None  # for `submit` to raise

    def _upload(self) -> tuple[Tensor, Mark | None]:
        link, tensor = self._work.link, self._tensor
        if self._in_place:
            return device_view(tensor) if link.device.type == "cuda" else tensor, None
        lane = link.upload if tensor.is_cpu else self._callers_lane
        with lane.entered():
            on_device = torch.empty_like(tensor, device=link.device)
            first, self._first = self._first, None
            is_direct = upload(link, lane, on_device, tensor, first)
        uploaded = lane.mark(spin=True)
        self.read = uploaded if is_direct else None
        return on_device, uploaded

    def begin(self) -> None:
        try:
            self._first = stage_first(self._work.link, self._tensor)
        except BaseException as error:
            self.failure = error

    def launch(self) -> None:
        if self.failure is not None:
            return
        try:
            with self._mode():
                on_device, uploaded = self._upload()
                set_up = self._callers_lane.mark(spin=True)  # which may have written `fn`'s state
                self.future = Result()
                self._work.call(on_device, uploaded, set_up, self.future)
        except BaseException as error:
            self.failure = error
            if self._first is not None:
                self._first.release(None)
        self._deadline = time.perf_counter() + HOLD_SECONDS

    def settle(self) -> bool:
        future = self.future
        if future is not None and future.is_small and future.is_ready():
            future.finish()  # it has no callbacks yet
        elif future is not None and future.is_small and time.perf_counter() < self._deadline:
            return False
        self.hand_back()
        self.released.release()
        return True

    def hand_back(self) -> None:
        try:
            if self.future is not None and not self._work.link.stages:
                self.future.finish()
            elif self.future is not None and not self.future.fetched:
                self._work.outstanding.watch(self.future)
        except Exception as error:
            self.failure = self.failure or error


def _has_thread_state(frame: Tensor) -> bool:
    """Whether torch would treat `fn` differently in another thread."""
    casts = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    dispatches = torch._C._len_torch_dispatch_stack() > 0
    return casts or dispatches or torch.overrides.has_torch_function((frame,))


class Pipeline:
    """Runs `fn` on a device for frames that any number of threads submit.

    Uploads overlap each other and `fn`. `fn` is called for one frame at a time, before its
    `submit` returns, on a stream of the pipeline's own and without gradients, so it may keep state.
    When several threads submit at once, a thread of the pipeline's calls it for them.

    Args:
        fn: Takes one frame, and returns tensors, alone or in tuples, lists or dicts.
        device: The default is CUDA where there is one, and otherwise the CPU.
        depth: With this many results outstanding, `submit` waits for the oldest. Each thread that
            is inside `submit` may have one frame more on the device.
    """

    def __init__(
        self, fn: Callable[[Tensor], Any], *, device: DeviceLike = None, depth: int = 8
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}")
        self._depth = at_least(1, "depth", depth)
        self._work, self._relay = _Work(fn, open_link(device)), Relay()
        self._submitting: set[_Frame] = set()

    def submit(self, frame: Any, *, zero_copy: bool = False) -> Future[Any]:
        """Start on a frame. The future's `result()` is on the host, and is the caller's to keep.

        The frame may be overwritten as soon as this returns. With `zero_copy` and a pinned frame,
        `fn` reads the frame where it lies, so leave it unchanged until the future is done. An
        error in `fn` is raised by `result()`.
        """
        work = self._work
        if work.outstanding.closed:
            raise RuntimeError("cannot submit to a Pipeline that has been closed")
        tensor = to_frame(frame)
        refuse_capture(work.link, "a Pipeline")
        work.outstanding.make_room(self._depth)
        job = _Frame(work, tensor.detach() if tensor.requires_grad else tensor, zero_copy)
        try:
            self._submitting.add(job)
            if self._is_crowded(tensor) and self._relay.offer(job):
                job.released.acquire()
            else:
                job.launch()
                job.hand_back()
        finally:
            self._submitting.discard(job)
            if job.read is not None:
                job.read.synchronize()
        if job.failure is not None or job.future is None:
            raise job.failure or RuntimeError("the frame was not launched")
        return job.future

    def _is_crowded(self, frame: Tensor) -> bool:
        if len(self._submitting) < 2 or not self._work.link.stages or not frame.is_cpu:
            return False
        return self._work.thread != threading.get_ident() and not _has_thread_state(frame)

    def close(self) -> None:
        """Wait for the outstanding results, and refuse more frames. Dropping it is safe too."""
        self._work.outstanding.closed = True
        self._relay.join()
        self._work.outstanding.finish_all()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

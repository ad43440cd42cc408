"""`Pipeline`: single frames from any thread to a device, and their results back."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .._arguments import at_least
from ..memory.pinned import device_view, is_pinned
from ..memory.pool import Mark
from .link import DeviceLike, Link, open_link, refuse_capture
from .sources import to_frame
from .transfer import Download, snapshot, upload

SMALL_RESULT = 2**20  # bytes; a larger one leaves the compute stream before it is downloaded
POLL_SECONDS = 1e-3
IDLE_POLLS = 100  # after which the watcher ends, until the next frame


class _Result(Future[Any]):
    """Finished by whoever comes first: a caller that wants it, or the pipeline's watcher."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._fetching = threading.Lock()
        self.fetched = False
        self.computed: Mark | None = None
        self.downloads: list[Download] = []
        self.value: Any = None
        self.error: BaseException | None = None

    def fetch(self) -> None:
        """Bring the value to the host. Every step can be repeated, as after Ctrl-C."""
        with self._fetching:
            try:
                if self.computed is not None and not self.fetched:
                    self.computed.synchronize()
                for download in self.downloads:
                    download.finish()
            except Exception as error:
                self.error = self.error or error
            while self.downloads:
                self.downloads.pop().abandon()
            self.fetched = True

    def finish(self) -> None:
        """Also runs the callbacks, so `submit` leaves it to others: its caller may hold a lock."""
        self.fetch()
        with contextlib.suppress(InvalidStateError):
            if self.error is None:
                self.set_result(self.value)
            else:
                self.set_exception(self.error)

    def is_ready(self) -> bool:
        try:
            return self.computed is None or self.computed.query()
        except RuntimeError:  # the device has failed, which `finish` reports
            return True

    def _await(self, timeout: float | None) -> None:
        """Without the watcher, which may be the caller."""
        if timeout is not None:
            deadline = time.monotonic() + timeout
            while not self.is_ready():
                if time.monotonic() >= deadline:
                    return
                time.sleep(POLL_SECONDS / 10)
        if not self.done():
            self.finish()

    def result(self, timeout: float | None = None) -> Any:
        self._await(timeout)
        return super().result(None if timeout is None else 0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception(None if timeout is None else 0)


class Pipeline:
    """Runs `fn` on a device for frames that any number of threads submit.

    Uploads overlap each other and `fn`. `fn` is called by one submitting thread at a time, on a
    stream of the pipeline's own and without gradients, so it may keep state.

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
        self._fn, self._depth = fn, at_least(1, "depth", depth)
        self._link: Link = open_link(device)
        self._lane = self._link.new_lane()
        self._calling = threading.RLock()
        self._books = threading.Lock()
        self._outstanding: collections.deque[_Result] = collections.deque()
        self._watcher: threading.Thread | None = None
        self._closed = False

    def submit(self, frame: Any, *, zero_copy: bool = False) -> Future[Any]:
        """Start on a frame. The future's `result()` is on the host, and is the caller's to keep.

        The frame may be overwritten as soon as this returns. With `zero_copy` and a pinned frame,
        `fn` reads the frame where it lies, so leave it unchanged until the future is done. An
        error in `fn` is raised by `result()`.
        """
        if self._closed:
            raise RuntimeError("cannot submit to a Pipeline that has been closed")
        tensor, link = to_frame(frame).detach(), self._link
        refuse_capture(link, "a Pipeline")
        self._make_room()
        if zero_copy and tensor.is_cpu and is_pinned(tensor):
            on_device, uploaded, in_use = (
                device_view(tensor) if link.device.type == "cuda" else tensor,
                None,
                False,
            )
        else:
            lane = link.upload if tensor.is_cpu else link.current()
            with lane.entered():
                on_device = torch.empty_like(tensor, device=link.device)
                in_use = upload(link, lane, on_device, tensor)
            uploaded = lane.mark(spin=True)
        future = _Result()
        try:
            self._call(on_device, uploaded, future)
        finally:
            self._watch(future)
            if in_use and uploaded is not None:
                uploaded.synchronize()
        return future

    def _call(self, frame: Tensor, uploaded: Mark | None, future: _Result) -> None:
        lane, earlier = self._lane, self._link.current().mark()  # which may have set up `fn`
        with self._calling, lane.entered(), torch.no_grad():
            lane.wait(earlier)
            if uploaded is not None:
                lane.wait(uploaded)
                lane.hold(frame)
            try:
                result, fetch = self._fn(frame), functools.partial(self._target, future)
                is_single = isinstance(result, Tensor)  # for which a pytree takes too long
                future.value = (
                    fetch(result) if is_single else _pytree.tree_map_only(Tensor, fetch, result)
                )
            except Exception as error:
                future.error = error
            finally:
                future.computed = lane.mark(spin=True)

    def _target(self, future: _Result, result: Tensor) -> Tensor:
        """The host tensor that will hold a result."""
        link = self._link
        with torch.inference_mode(False):  # another thread may fill it
            target = torch.empty(result.shape, dtype=result.dtype, device="cpu")
        if not link.must_download(result):
            return target.copy_(result)
        if result.nbytes > SMALL_RESULT:
            future.downloads.append(Download(link.download, target, snapshot(link, result)))
        else:
            # Torch would apply a lazy sign on the host, before the bytes arrive.
            plain = result.resolve_conj().resolve_neg().contiguous()
            future.downloads.append(Download(self._lane, target, plain))
            future.downloads[-1].queue()
        return target

    def _watch(self, future: _Result) -> None:
        if not self._link.stages:
            future.finish()
            return
        with self._books:
            self._outstanding.append(future)
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._poll, name="torchframes-pipeline")
                self._watcher.start()

    def _oldest(self) -> _Result | None:
        with self._books:
            while self._outstanding and self._outstanding[0].done():
                self._outstanding.popleft()
            return self._outstanding[0] if self._outstanding else None

    def _make_room(self) -> None:
        if len(self._outstanding) >= self._depth:
            with self._books:
                waiting = [future for future in self._outstanding if not future.fetched]
            for future in waiting[: max(0, len(waiting) - self._depth + 1)]:
                future.fetch()

    def _poll(self) -> None:
        """Finishes what nobody waits for. It polls, because waking it would delay those who do."""
        idle = 0
        while True:
            time.sleep(POLL_SECONDS)
            idle = 0 if self._outstanding else idle + 1
            while (future := self._oldest()) is not None and future.is_ready():
                future.finish()
            with self._books:
                if not self._outstanding and (idle >= IDLE_POLLS or self._closed):
                    self._watcher = None
                    return

    def close(self) -> None:
        """Wait for the outstanding results, and refuse more frames. Dropping it is safe too."""
        self._closed = True
        while (future := self._oldest()) is not None:
            future.finish()
        watcher = self._watcher
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

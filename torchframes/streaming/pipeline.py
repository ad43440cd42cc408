"""`Pipeline`: single frames from any thread to a device, and their results back."""

import collections
import contextlib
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
        self._finishing = threading.Lock()
        self.computed: Mark | None = None
        self.downloads: list[Download] = []
        self.value: Any = None
        self.error: BaseException | None = None

    def finish(self) -> None:
        """Every step can be repeated, so Ctrl-C leaves the rest to the watcher."""
        with self._finishing:
            try:
                if self.computed is not None:
                    self.computed.synchronize()
                for download in self.downloads:
                    download.finish()
            except Exception as error:
                self.error = self.error or error
            self.abandon()
        with contextlib.suppress(InvalidStateError):
            if self.error is None:
                self.set_result(self.value)
            else:
                self.set_exception(self.error)

    def abandon(self) -> None:
        while self.downloads:
            self.downloads.pop().abandon()

    def is_ready(self) -> bool:
        try:
            return self.computed is None or self.computed.query()
        except RuntimeError:  # the device has failed, which `finish` reports
            return True

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and not self.done():
            self.finish()
        return super().result(timeout)


class Pipeline:
    """Runs `fn` on a device for frames that any number of threads submit.

    Uploads overlap each other and `fn`. `fn` is called by one submitting thread at a time, on a
    stream of the pipeline's own and without gradients, so it may keep state.

    Args:
        fn: Takes one frame, and returns tensors, alone or in tuples, lists or dicts.
        device: The default is CUDA where there is one, and otherwise the CPU.
        depth: With this many results outstanding, `submit` waits for the oldest.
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
        self._finish_all_but(self._depth - 1)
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
                future.value = _pytree.tree_map_only(
                    Tensor, lambda r: self._fetch(r, future), self._fn(frame)
                )
            except Exception as error:
                future.error = error
            finally:
                future.computed = lane.mark(spin=True)

    def _fetch(self, result: Tensor, future: _Result) -> Tensor:
        """The host tensor that will hold a result."""
        link = self._link
        with torch.inference_mode(False):  # another thread may fill it
            target = torch.empty(result.shape, dtype=result.dtype, device="cpu")
        if not link.must_download(result):
            return target.copy_(result)
        if result.nbytes > SMALL_RESULT:
            future.downloads.append(Download(link, link.download, target, snapshot(link, result)))
        else:
            future.downloads.append(Download(link, self._lane, target, result.contiguous()))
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

    def _oldest(self, beyond: int = 0) -> _Result | None:
        """The oldest result that is not done, if more than `beyond` are outstanding."""
        with self._books:
            while self._outstanding and self._outstanding[0].done():
                self._outstanding.popleft()
            return self._outstanding[0] if len(self._outstanding) > beyond else None

    def _finish_all_but(self, count: int) -> None:
        while len(self._outstanding) > count and (future := self._oldest(count)) is not None:
            future.finish()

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
        self._finish_all_but(0)
        watcher = self._watcher
        if watcher is not None and watcher is not threading.current_thread():
            watcher.join()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

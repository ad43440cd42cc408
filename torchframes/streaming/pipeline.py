"""`Pipeline`: single frames from any thread to a device, and their results back."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from ..core.arguments import at_least
from .containers import map_tensors
from .device_transfer import DeviceLike, open_transfer, refuse_capture
from .futures import FrameFuture, PendingFutures
from .memory.pinned import device_view, is_pinned
from .memory.pool import Event
from .sources import to_frame
from .staging import upload
from .threads import in_callers_mode


class Pipeline:
    """Runs `fn` on a device for frames that any number of threads submit.

    Uploads overlap each other and `fn`. `fn` is called for one frame at a time, so it may keep
    state or reuse its result. It runs inside `submit`, in the caller's thread, on a stream of the
    pipeline's own and without gradients. Leaving a `with` block closes the pipeline.

    Args:
        fn: Takes one frame on the device. It returns tensors or NumPy arrays, alone or in tuples,
            lists, mappings or dataclasses. Any other object is handed over as it is.
        device: Where `fn` runs. The default is CUDA where there is one, and otherwise the CPU.
        depth: With this many results outstanding, `submit` waits for the oldest. Each thread that
            is inside `submit` may have one frame more on the device.

    Example:
        >>> import torch, torchframes
        >>> with torchframes.Pipeline(lambda frame: frame.sum()) as pipeline:
        ...     future = pipeline.submit(torch.ones(4, 6))
        >>> future.result()
        tensor(24.)
    """

    def __init__(
        self, fn: Callable[[Tensor], Any], *, device: DeviceLike = None, depth: int = 8
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}")
        self._fn, self._depth = fn, at_least(1, "depth", depth)
        self._transfer = open_transfer(device)
        self._stream = self._transfer.new_stream()
        self._fn_lock = threading.RLock()  # reentrant, since `fn` may submit
        self._thread_in_fn: int | None = None
        self._pending = PendingFutures()

    def submit(self, frame: Any, *, zero_copy: bool = False) -> Future[Any]:
        """Upload a frame and call `fn` on it, without waiting for the device.

        Args:
            frame: A tensor, array or PIL image. It may be overwritten as soon as this returns.
            zero_copy: If the frame is pinned, `fn` gets the frame's own memory instead of a copy.
                Leave the frame unchanged until the future is done.

        Returns:
            A future whose `result()` is on the host and is the caller's to keep. If `fn` failed,
            `result()` raises its error.

        Raises:
            RuntimeError: The pipeline is closed, or a CUDA graph is being captured.
        """
        if self._pending.closed:
            raise RuntimeError("cannot submit to a Pipeline that has been closed")
        tensor = to_frame(frame)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        refuse_capture(self._transfer, "a Pipeline")
        self._pending.make_room(self._depth)
        with in_callers_mode()():
            on_device, uploaded, reads_frame = self._upload(tensor, zero_copy)
            future = FrameFuture()
            try:
                self._call(on_device, uploaded, future)
                return future
            finally:
                if self._transfer.stages:
                    self._pending.add(future)
                else:
                    future.finish()
                del future  # An error's traceback leads here, and would form a cycle with it.
                if reads_frame and uploaded is not None:
                    uploaded.synchronize()

    def _upload(self, frame: Tensor, zero_copy: bool) -> tuple[Tensor, Event | None, bool]:
        """The frame on the device, the event of its arrival, and whether it is read until then."""
        transfer = self._transfer
        if zero_copy and frame.is_cpu and is_pinned(frame):
            return device_view(frame) if transfer.device.type == "cuda" else frame, None, False
        stream = transfer.upload if frame.is_cpu else transfer.current()
        with stream.entered():
            on_device = transfer.empty_like(frame)
            reads_frame = upload(transfer, stream, on_device, frame)
        return on_device, stream.record_event(spin=True), reads_frame

    def _call(self, frame: Tensor, uploaded: Event | None, future: FrameFuture) -> None:
        stream = self._stream
        # The caller may have queued work that sets up `fn`'s state, such as its weights.
        callers_work = self._transfer.current().record_event(spin=True)
        with self._fn_lock, stream.entered():
            stream.wait(callers_work)
            if uploaded is not None:
                stream.wait(uploaded)
                stream.hold(frame)
            outer, self._thread_in_fn = self._thread_in_fn, threading.get_ident()
            download = functools.partial(future.add_download, self._transfer, stream)
            try:
                result = self._fn(frame)
                is_single = isinstance(result, Tensor)  # the usual case, which skips a slow search
                future.value = download(result) if is_single else map_tensors(download, result)
            except Exception as error:
                future.error = error
            finally:
                self._thread_in_fn = outer
                future.record_end(stream)
                del future, download  # as in `submit`

    def close(self) -> None:
        """Wait for the outstanding results, and refuse more frames.

        Dropping a pipeline without closing it is safe too.
        """
        # Inside `fn` we must not wait: a callback in the worker may be waiting to call `fn`.
        self._pending.close(wait=self._thread_in_fn != threading.get_ident())

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

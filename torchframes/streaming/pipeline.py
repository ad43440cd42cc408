"""`Pipeline`: single frames from any thread to a device, and their results back."""

import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import at_least
from .containers import map_tensors
from .device_transfer import DeviceLike, open_transfer, refuse_capture
from .futures import FrameFuture, PendingFutures
from .memory.pinned import device_view, is_pinned
from .memory.pool import Event, pool
from .replay import CaptureError, GraphReplayer
from .sources import to_frame
from .staging import SMALL_UPLOAD, HeldBuffer, send, stage_whole
from .streams import Stream, private_stream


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
        graph: On a GPU, capture `fn` with its transfers in CUDA graphs, and replay those. Python
            then runs `fn` only a few times for each shape of frame. So it must only queue work on
            the GPU, change any state in place, and return tensors that are on the GPU.

    Example:
        >>> import torch, torchframes
        >>> with torchframes.Pipeline(lambda frame: frame.sum()) as pipeline:
        ...     future = pipeline.submit(torch.ones(4, 6))
        >>> future.result()
        tensor(24.)
    """

    def __init__(
        self,
        fn: Callable[[Tensor], Any],
        *,
        device: DeviceLike = None,
        depth: int = 8,
        graph: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {type(fn).__name__}")
        if not isinstance(graph, bool):
            raise TypeError(f"graph must be True or False, got {graph!r}")
        self._fn, self._depth = fn, at_least(1, "depth", depth)
        self._transfer = open_transfer(device)
        is_replayed = graph and self._transfer.device.type == "cuda"
        self._stream = (
            private_stream(self._transfer.device) if is_replayed else self._transfer.new_stream()
        )
        self._fn_lock = threading.RLock()  # reentrant, since `fn` may submit
        self._thread_in_fn: int | None = None
        self._pending = PendingFutures()
        weakref.finalize(self, self._pending.close, wait=False).atexit = False
        self._replayer = GraphReplayer(fn, self._transfer, self._stream) if is_replayed else None
        self._last: tuple[Stream, Event] | None = None  # with graphs, where `fn` last ended

    def submit(self, frame: Any, *, zero_copy: bool = False) -> Future[Any]:
        """Upload a frame and call `fn` on it, without waiting for the device.

        Args:
            frame: A tensor, array or PIL image. It may be overwritten as soon as this returns.
            zero_copy: If the frame is pinned, `fn` gets the frame's own memory instead of a copy.
                Leave the frame unchanged until the future is done. A graph always takes a copy.

        Returns:
            A future whose `result()` is on the host and is the caller's to keep. If `fn` failed,
            `result()` raises its error, or a `RuntimeError` if it could not be captured.

        Raises:
            RuntimeError: The pipeline is closed, or a CUDA graph is being captured.
        """
        replayer = self._replayer  # read first, since `close` drops it
        if self._pending.closed:
            raise RuntimeError("cannot submit to a Pipeline that has been closed")
        tensor = to_frame(frame)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        refuse_capture(self._transfer, "a Pipeline")
        self._pending.make_room(self._depth)
        if replayer is not None and (slot := replayer.take_free(tensor)) is not None:
            return self._replay(slot, tensor)
        future = FrameFuture(self._pending.watch)
        try:
            if replayer is None:
                self._run(tensor, zero_copy, future)
            else:
                self._run_and_capture(replayer, tensor, future)
            return future
        finally:
            self._hand_over(future)
            del future  # An error's traceback leads here, and would form a cycle with it.

    def _hand_over(self, future: FrameFuture) -> None:
        """The last step of `submit`, so that all the others run during the upload."""
        frame_read, future.frame_read = future.frame_read, None
        try:
            if self._transfer.stages:
                self._pending.add(future)
            else:
                future.finish()
        finally:
            if frame_read is not None:
                frame_read.synchronize()

    def _run(self, frame: Tensor, zero_copy: bool, future: FrameFuture) -> None:
        transfer, on_device, uploaded = self._transfer, None, None
        is_shared = zero_copy and frame.is_cpu and is_pinned(frame)
        staged = None if is_shared else stage_whole(transfer, frame)
        is_small = staged is not None and frame.nbytes <= SMALL_UPLOAD
        try:
            with torch.set_grad_enabled(False):
                if is_shared:
                    on_device = device_view(frame) if transfer.device.type == "cuda" else frame
                elif staged is None:
                    on_device, uploaded = self._upload(frame, future)
                elif is_small:  # It waits its turn on our stream, so others must not wait for it.
                    future.attach(HeldBuffer(staged))
                # Each call below lets go of the GIL. Threads that wait for the lock do not take it.
                with self._fn_lock:
                    if staged is not None and not is_small:
                        with transfer.upload.entered():
                            on_device = self._unstage(transfer.upload, frame, staged)
                        uploaded = transfer.upload.record_event(spin=True)
                    # The caller may have queued work that sets up `fn`'s state, such as weights.
                    self._stream.wait(transfer.current().record_event(spin=True))
                    with self._stream.entered():
                        if on_device is None:
                            on_device = self._unstage(self._stream, frame, staged)
                        elif uploaded is not None:
                            self._stream.wait(uploaded)
                            self._stream.hold(on_device)
                        self._call(on_device, future)
        finally:
            if staged is not None and not is_small:
                pool.release(staged, uploaded)
            del future  # as in `submit`

    def _upload(self, frame: Tensor, future: FrameFuture) -> tuple[Tensor, Event]:
        """The frame on the device, and the event of its arrival."""
        stream = self._transfer.upload if frame.is_cpu else self._transfer.current()
        with stream.entered():
            on_device = self._transfer.empty_like(frame)
        reads_frame = send(self._transfer, stream, on_device, frame)
        uploaded = stream.record_event(spin=True)
        future.frame_read = uploaded if reads_frame else None
        return on_device, uploaded

    def _unstage(self, stream: Stream, frame: Tensor, staged: Any) -> Tensor:
        on_device = self._transfer.empty_like(frame)
        stream.copy_bytes(on_device, staged.memory, frame.nbytes)
        return on_device

    def _call(self, frame: Tensor, future: FrameFuture) -> None:
        outer, self._thread_in_fn = self._thread_in_fn, threading.get_ident()
        download = functools.partial(future.add_download, self._transfer, self._stream)
        try:
            result = self._fn(frame)
            is_single = isinstance(result, Tensor)  # the usual case, which skips a slow search
            future.value = download(result) if is_single else map_tensors(download, result)
        except Exception as error:
            future.error = error
        finally:
            self._thread_in_fn = outer
            future.computed = self._stream.record_event(spin=True)
            del future, download  # as in `submit`

    def _follow_last(self, stream: Stream) -> None:
        if self._last is not None and stream is not self._last[0]:
            stream.wait(self._last[1])

    def _run_and_capture(self, replayer: GraphReplayer, frame: Tensor, future: FrameFuture) -> None:
        try:
            with self._fn_lock, torch.set_grad_enabled(False):
                if replayer.failure is None:
                    self._follow_last(self._stream)
                    self._run(frame, False, future)
                    try:
                        if future.error is None:
                            replayer.add_slot(frame, future.value)
                    finally:  # Starting a capture queues a write to the random generator's state.
                        self._last = self._stream, self._stream.record_event(spin=True)
                if replayer.failure is not None:
                    future.error = CaptureError(replayer.failure)
        finally:
            del future  # as in `submit`

    def _replay(self, slot: Any, frame: Tensor) -> FrameFuture:
        """On the caller's own stream, since changing streams takes as long as a replay."""
        uploaded, reads_frame, computed = None, False, None
        try:
            uploaded, reads_frame = slot.fill(frame)
            stream = self._transfer.current()
            with self._fn_lock:
                self._follow_last(stream)
                try:
                    if uploaded is not None:
                        stream.wait(uploaded)
                    slot.graph.replay()
                finally:
                    computed = stream.record_event(spin=True)
                    self._last = stream, computed
        finally:  # The future is made last, while the GPU is at work.
            future = FrameFuture(self._pending.watch)
            future.attach(slot)
            future.computed = computed or uploaded
            future.frame_read = uploaded if reads_frame else None
            try:
                future.value = slot.new_value()
            finally:
                self._hand_over(future)
        return future

    def close(self) -> None:
        """Wait for the outstanding results, and refuse more frames.

        Dropping a pipeline without closing it is safe too.
        """
        # Inside `fn` we must not wait: a callback in the worker may be waiting to call `fn`.
        self._pending.close(wait=self._thread_in_fn != threading.get_ident())
        self._replayer = None  # which frees the graphs

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

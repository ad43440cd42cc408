"""`Pipeline`: single frames from any thread to a device, and their results back."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from ..core.arguments import at_least
from ..core.torch_private import may_be_in_dispatch_mode
from .device_transfer import DeviceLike, open_transfer, refuse_capture
from .relay import Relay
from .sources import to_frame
from .submission import Relayed, Submission, Work


def _has_thread_state(frame: Tensor) -> bool:
    """Whether torch would treat `fn` differently in another thread."""
    casts = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    dispatches = bool(may_be_in_dispatch_mode())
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
        self._work, self._relay = Work(fn, open_transfer(device)), Relay()
        self._callers: set[object] = set()  # inside `submit`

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
        refuse_capture(work.transfer, "a Pipeline")
        work.outstanding.make_room(self._depth)
        tensor, caller = tensor.detach() if tensor.requires_grad else tensor, object()
        try:
            self._callers.add(caller)
            if self._is_crowded(tensor):
                return Relayed(work, tensor, zero_copy, self._relay).run()
            return Submission(work, tensor, zero_copy).run()
        finally:
            self._callers.discard(caller)

    def _is_crowded(self, frame: Tensor) -> bool:
        if len(self._callers) < 2 or not self._work.transfer.stages or not frame.is_cpu:
            return False
        return not self._work.is_inside() and not _has_thread_state(frame)

    def close(self) -> None:
        """Wait for the outstanding results, and refuse more frames. Dropping it is safe too."""
        self._work.outstanding.closed = True
        if not self._work.is_inside():  # where other threads may be waiting for this one
            self._relay.join()
            self._work.outstanding.finish_all()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

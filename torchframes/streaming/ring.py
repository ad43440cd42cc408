"""`FrameRing`: the last few frames of a live source, as one stack."""

from typing import Any

import torch
from torch import Tensor

from ..core.arguments import at_least
from ..core.eager import never_compiled
from ..core.host_memory import check_fits, prefer_huge_pages
from .device_transfer import DeviceLike, StreamOrderedLock, open_transfer
from .sources import FrameSpec, to_frame
from .staging import memory_order, upload
from .streams import Stream


class FrameRing:
    """Keeps the last `size` frames on a device, in memory that is allocated once.

    Any number of threads may use one ring, each on its own stream. Every frame is stored twice, so
    that any window is one slice.

    Args:
        size: The number of frames to keep.
        device: The default is CUDA where there is one, and otherwise the CPU.

    Example:
        >>> import torch, torchframes
        >>> ring = torchframes.FrameRing(3)
        >>> for number in range(5):
        ...     ring.push(torch.full((4, 6), number))
        >>> ring.window()[:, 0, 0].tolist()
        [2, 3, 4]
    """

    def __init__(self, size: int, *, device: DeviceLike = None) -> None:
        self._size = at_least(1, "size", size)
        self._transfer = open_transfer(device)
        self._lock = StreamOrderedLock(self._transfer, "a FrameRing")
        self._spec: FrameSpec | None = None
        # One tensor, after the first push. Each frame is written twice in it, `size` apart.
        self._slots: list[Tensor] = []
        self._pushed = 0
        self._readers: list[Stream] = []  # streams that have taken a view since the last push

    def __len__(self) -> int:
        """The frames in the window."""
        return min(self._pushed, self._size)

    def _allocate(self, frame: Tensor) -> Tensor:
        count = 2 * self._size
        what = f"a FrameRing of {self._size:,} frames of {frame.nbytes:,} bytes, each stored twice,"
        check_fits(what, count * frame.nbytes, self._transfer.device)
        order = memory_order(frame[None], 1)
        with torch.inference_mode(False):
            return self._transfer.empty((count, *frame.shape), frame.dtype, order)

    @never_compiled
    def push(self, frame: Any) -> None:
        """Add a frame in place of the oldest.

        Args:
            frame: A tensor, array or PIL image, with the shape, dtype and device of the first. It
                may be overwritten as soon as this returns.

        Raises:
            MemoryError: The first frame shows that the ring is larger than the device's memory.
        """
        tensor = to_frame(frame).detach()
        with self._lock.take(self._slots.copy) as stream:
            if self._spec is None:
                self._slots[:] = [self._allocate(tensor)]
                self._spec = FrameSpec.of(tensor)
            self._spec.check(FrameSpec.of(tensor), f"frame {self._pushed}")
            while self._readers:
                if (reader := self._readers.pop()) != stream:
                    stream.wait(reader.record_event())
            first, second = self._slots[0][self._pushed % self._size :: self._size]
            in_use = upload(self._transfer, stream, first, tensor)
            stream.copy(second, first)
            self._pushed += 1
        if in_use:
            stream.record_event(spin=True).synchronize()

    @never_compiled
    def window(self, *, copy: bool = True) -> Tensor:
        """The last `size` frames, or all so far, oldest first.

        Args:
            copy: By default the result is a copy, which no later `push` changes. False returns a
                view of the ring, for a thread that does all the pushing itself. Do not write to
                the view. The next `push` changes it, after the work that is already queued on it.

        Raises:
            ValueError: No frame has been pushed yet.
        """
        with self._lock.take(self._slots.copy) as stream:
            if not self._pushed:
                raise ValueError("the ring has no frames yet; call push(frame) first")
            stop = (self._pushed - 1) % self._size + self._size + 1
            window = self._slots[0][stop - len(self) : stop]
            if copy:
                return prefer_huge_pages(torch.empty_like(window)).copy_(window)
            if stream not in self._readers:
                self._readers.append(stream)
            return window

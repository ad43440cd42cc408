"""The buffer for one strip: the same box of pixels from every frame, after masks and shifts."""

from typing import Any

import torch
from torch import Tensor

from ...core.host_memory import release_pages
from ...core.interop import to_tensor
from ...ops.common import checks, stacks
from ...streaming.device_transfer import DeviceTransfer
from ...streaming.sources import FrameSpec, to_mask
from ...streaming.staging import to_device, upload
from .. import fill_values
from .sources import FrameBlock

StripSlices = tuple[slice, ...]  # One slice for each dimension of a frame, with start and stop set


class FramePlacement:
    """The checked `mask`, `shifts` and `ignore`: which pixels are used, and where they move."""

    def __init__(
        self, spec: FrameSpec, mask: Any, shifts: Any, ignore: Any, narrow: bool = False
    ) -> None:
        self.spec, self.fill = spec, fill_values.as_fill(ignore, spec.dtype)
        self._given_mask, mask = mask, to_mask(mask)
        self.mask = None if mask is None else self._expanded(mask)
        self.has_mask_per_frame = self.mask is not None and len(self.mask) != 1
        self.shifts = None if shifts is None else self._as_shifts(stacks.as_shifts(shifts), narrow)
        # Whether a strip needs a mask of its own, with an entry for each frame.
        self.needs_full_mask = (
            self.has_mask_per_frame or shifts is not None or self.fill is not None
        )

    def _meta_stack(self, count: int) -> Tensor:
        return torch.empty((count, *self.spec.shape), dtype=self.spec.dtype, device="meta")

    def _expanded(self, mask: Tensor) -> Tensor:
        like = self._meta_stack(len(mask) if mask.dim() > len(self.spec.shape) else 1)
        checks.check_mask(mask.to("meta"), like)
        return mask.expand(like.shape)

    def _as_shifts(self, shifts: Tensor, narrow: bool) -> Any:
        like = self._meta_stack(len(shifts) if shifts.dim() else 1)
        stacks.check_shifts(shifts.to("meta"), like, single=False, narrow=narrow)
        return shifts.cpu().numpy()

    def lengths(self) -> dict[str, int]:
        """The length of each argument that has one entry per frame."""
        timed = {"shifts": self.shifts, "mask": self.mask if self.has_mask_per_frame else None}
        return {name: len(value) for name, value in timed.items() if value is not None}

    def check_length(self, count: int) -> None:
        for name, length in self.lengths().items():
            if length != count:
                raise ValueError(
                    f"{name} has {length} entries along dimension 0, but the source has {count} "
                    "frames; it needs one for each frame"
                )

    def release(self) -> None:
        """Let the system drop the pages of a memory-mapped mask."""
        release_pages(self._given_mask)


def _overlap(span: slice, size: int, move: int) -> tuple[slice, slice]:
    """Along one axis, where a shifted frame overlaps a strip: in the strip, and in the frame."""
    start = max(span.start, move)
    stop = max(start, min(span.stop, size + move))
    return slice(start - span.start, stop - span.start), slice(start - move, stop - move)


class StripBuffer:
    """The `values` of one strip on the device, and their `mask`, filled as the frames are read."""

    def __init__(
        self,
        placement: FramePlacement,
        box: StripSlices,
        count: int,
        order: list[int],
        transfer: DeviceTransfer,
    ) -> None:
        self._placement, self._box, self._transfer, self._filled = placement, box, transfer, 0
        shape = count, *(span.stop - span.start for span in box)
        self.values = transfer.empty(shape, placement.spec.dtype, order)
        self.mask = None
        if placement.needs_full_mask:
            self.mask = transfer.empty(shape, torch.bool, order).fill_(placement.shifts is None)
        elif placement.mask is not None:
            self.mask = to_device(transfer, placement.mask[0][box])

    def _put(self, target: Tensor, part: Tensor) -> None:
        stream = self._transfer.current()
        if upload(self._transfer, stream, target, part):
            stream.record_event().synchronize()  # the source may reuse its memory

    def _add_moved(self, frame: FrameBlock, number: int, use: Tensor) -> None:
        placement, transfer, (*channels, rows, cols) = self._placement, self._transfer, self._box
        moves = placement.shifts[number].tolist()  # type: ignore[index]
        to, of = zip(*map(_overlap, (rows, cols), frame.shape[-2:], moves), strict=True)
        if any(span.start == span.stop for span in to):
            return
        target: Any = number, ..., *to
        origin = *channels, *of
        self.values[target].copy_(to_device(transfer, to_tensor(frame[origin])))
        if placement.mask is None:
            use[target].fill_(True)
        else:
            use[target].copy_(
                to_device(transfer, placement.mask[number * placement.has_mask_per_frame][origin])
            )

    def add(self, block: FrameBlock) -> None:
        """Copy in the next frames, reading only the pixels that fall in the strip."""
        placement, box = self._placement, (slice(None), *self._box)
        times = slice(self._filled, self._filled + len(block))
        self._filled = times.stop
        if self.mask is not None and placement.shifts is not None:
            for number, frame in enumerate(block, times.start):
                self._add_moved(frame, number, self.mask)
        else:
            self._put(self.values[times], to_tensor(block[box]))
            if self.mask is not None and placement.mask is not None and placement.needs_full_mask:
                own = placement.mask[times] if placement.has_mask_per_frame else placement.mask
                self._put(self.mask[times], own[box].expand(self.mask[times].shape))

    def leave_out_fill(self, step: int) -> None:
        """Mask the ignored value, `step` frames at a time. Call it after the last `add`."""
        if self.mask is not None and self._placement.fill is not None:
            for values, use in zip(self.values.split(step), self.mask.split(step), strict=True):
                use.logical_and_(fill_values.differs(values, self._placement.fill))

"""One strip: a box of pixels of all the frames, as they land, and the mask of those to use."""

from typing import Any

import torch
from torch import Tensor

from ...core.host_memory import release_pages
from ...core.interop import to_tensor
from ...ops.common import checks, stacks
from ...streaming.device_transfer import DeviceTransfer
from ...streaming.sources import FrameSpec, to_mask
from ...streaming.staging import bring, upload
from .. import fill_values
from .sources import Block

Box = tuple[slice, ...]  # with a start and a stop for each dimension of a frame


class Landing:
    """Which pixels of the frames are used, and where they go."""

    def __init__(
        self, spec: FrameSpec, mask: Any, shifts: Any, ignore: Any, narrow: bool = False
    ) -> None:
        self.spec, self.fill = spec, fill_values.as_fill(ignore, spec.dtype)
        self._given_mask, mask = mask, to_mask(mask)
        self.mask = None if mask is None else self._expanded(mask)
        self.is_mask_timed = self.mask is not None and len(self.mask) != 1
        self.shifts = None if shifts is None else self._as_shifts(stacks.as_shifts(shifts), narrow)
        # Whether a strip needs a mask of its own, with an entry for each frame.
        self.is_uneven = self.is_mask_timed or shifts is not None or self.fill is not None

    def _outline(self, count: int) -> Tensor:
        return torch.empty((count, *self.spec.shape), dtype=self.spec.dtype, device="meta")

    def _expanded(self, mask: Tensor) -> Tensor:
        outline = self._outline(len(mask) if mask.dim() > len(self.spec.shape) else 1)
        checks.check_mask(mask.to("meta"), outline)
        return mask.expand(outline.shape)

    def _as_shifts(self, shifts: Tensor, narrow: bool) -> Any:
        outline = self._outline(len(shifts) if shifts.dim() else 1)
        stacks.check_shifts(shifts.to("meta"), outline, single=False, narrow=narrow)
        return shifts.cpu().numpy()

    def lengths(self) -> dict[str, int]:
        """Of the arguments that have an entry for each frame."""
        timed = {"shifts": self.shifts, "mask": self.mask if self.is_mask_timed else None}
        return {name: len(value) for name, value in timed.items() if value is not None}

    def check_length(self, count: int) -> None:
        for name, length in self.lengths().items():
            if length != count:
                raise ValueError(
                    f"{name} has {length} entries along dimension 0, but the source has {count} "
                    "frames; it needs one for each frame"
                )

    def release(self) -> None:
        release_pages(self._given_mask)


def _overlap(span: slice, size: int, move: int) -> tuple[slice, slice]:
    """Where in a strip's span a frame that has moved lands, and which part of the frame that is."""
    start = max(span.start, move)
    stop = max(start, min(span.stop, size + move))
    return slice(start - span.start, stop - span.start), slice(start - move, stop - move)


class Strip:
    def __init__(
        self, landing: Landing, box: Box, count: int, order: list[int], transfer: DeviceTransfer
    ) -> None:
        self._landing, self._box, self._transfer, self._filled = landing, box, transfer, 0
        shape = count, *(span.stop - span.start for span in box)
        self.values = transfer.empty(shape, landing.spec.dtype, order)
        self.mask = None
        if landing.is_uneven:
            self.mask = transfer.empty(shape, torch.bool, order).fill_(landing.shifts is None)
        elif landing.mask is not None:
            self.mask = bring(transfer, landing.mask[0][box])

    def _put(self, target: Tensor, part: Tensor) -> None:
        stream = self._transfer.current()
        if upload(self._transfer, stream, target, part):
            stream.record_event().synchronize()  # since the source may reuse its memory

    def _add_moved(self, frame: Block, number: int, use: Tensor) -> None:
        landing, transfer, (*channels, rows, cols) = self._landing, self._transfer, self._box
        moves = landing.shifts[number].tolist()  # type: ignore[index]
        to, of = zip(*map(_overlap, (rows, cols), frame.shape[-2:], moves), strict=True)
        if any(span.start == span.stop for span in to):
            return
        target: Any = number, ..., *to
        origin = *channels, *of
        self.values[target].copy_(bring(transfer, to_tensor(frame[origin])))
        if landing.mask is None:
            use[target].fill_(True)
        else:
            use[target].copy_(bring(transfer, landing.mask[number * landing.is_mask_timed][origin]))

    def add(self, block: Block) -> None:
        """The next frames. Only what lands in the strip is read."""
        landing, box = self._landing, (slice(None), *self._box)
        times = slice(self._filled, self._filled + len(block))
        self._filled = times.stop
        if self.mask is not None and landing.shifts is not None:
            for number, frame in enumerate(block, times.start):
                self._add_moved(frame, number, self.mask)
        else:
            self._put(self.values[times], to_tensor(block[box]))
            if self.mask is not None and landing.mask is not None and landing.is_uneven:
                own = landing.mask[times] if landing.is_mask_timed else landing.mask
                self._put(self.mask[times], own[box].expand(self.mask[times].shape))

    def leave_out_fill(self, step: int) -> None:
        """After the last `add`, `step` frames at a time."""
        if self.mask is not None and self._landing.fill is not None:
            for values, use in zip(self.values.split(step), self.mask.split(step), strict=True):
                use.logical_and_(fill_values.differs(values, self._landing.fill))

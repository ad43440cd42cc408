"""Cuts what an accumulator is given into checked stacks of a bounded size."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._interop import to_tensor
from ..frames import as_frames
from ..ops import checks, stacks
from .tally import CARRY_FRAMES

COPIED_BYTES = 2**26  # at a time, of frames that must be converted or moved
VIEWED_BYTES = 2**32  # at a time otherwise, so that Ctrl-C need not wait long


class Piece(NamedTuple):
    frames: Tensor
    mask: Tensor | None
    shifts: Tensor | None

    @property
    def uniform(self) -> bool:
        return self.mask is None and self.shifts is None

    def to(self, device: torch.device) -> "Piece":
        mask, shifts = (None if tensor is None else tensor.to(device) for tensor in self[1:])
        return Piece(self.frames.to(device), mask, shifts)


def is_array(source: object) -> bool:
    protocols = "__array_interface__", "__cuda_array_interface__", "__dlpack__"
    return isinstance(source, Tensor) or any(hasattr(source, name) for name in protocols)


def _as_mask(mask: Any) -> Tensor | None:
    if mask is not None and not is_array(mask):
        raise TypeError(f"mask must be a tensor or an array of bools, got {type(mask).__name__}")
    return None if mask is None else to_tensor(mask)


def _check(frames: Tensor, mask: Tensor | None, shifts: Tensor | None, single: bool) -> None:
    """Mask and shifts may be on any device, since they are moved with the frames."""
    stacks.check_stack(frames, None)
    if frames.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("an accumulator has no gradient, but the frames need one; detach them")
    if mask is not None:
        checks.check_mask(mask.to("meta"), frames[0].to("meta") if single else frames.to("meta"))
    if shifts is not None:
        stacks.check_shifts(shifts.to("meta"), frames.to("meta"), single)


def _rows(tensor: Tensor | None, dims: int, start: int, stop: int) -> Tensor | None:
    """The part for some frames of a tensor that has a time dimension if it has `dims` in all."""
    return tensor[start:stop] if tensor is not None and tensor.dim() == dims else tensor


def one_frame(frame: object, mask: Any, shifts: Any) -> Piece:
    frames = as_frames(frame).resolve_neg()[None]
    piece = Piece(frames, _as_mask(mask), stacks.as_shifts(shifts))
    _check(*piece, single=True)
    return piece


def array_pieces(source: Any, mask: Any, shifts: Any, device: torch.device) -> Iterator[Piece]:
    """All of the source is checked before the first piece."""
    if not isinstance(source, np.ndarray) or source.ndim < 3:
        source = as_frames(source)
    sample, length = as_frames(source[:2]), len(source)
    mask, shifts = _as_mask(mask), stacks.as_shifts(shifts)
    outline = source if isinstance(source, Tensor) else sample.new_empty(()).expand(source.shape)
    _check(outline, mask, shifts, single=False)
    if mask is not None and mask.dim() == source.ndim:
        mask = mask.expand(length, *mask.shape[1:])

    viewed = isinstance(source, Tensor) or sample.data_ptr() == source.ctypes.data
    budget = VIEWED_BYTES if viewed and sample.device == device else COPIED_BYTES
    frame_bytes = max(1, math.prod(source.shape[1:]) * sample.itemsize)
    step = min(CARRY_FRAMES, max(1, budget // frame_bytes))
    for start in range(0, max(1, length), step):
        stop = start + step
        frames = as_frames(source[start:stop]).resolve_neg()
        yield Piece(frames, _rows(mask, source.ndim, start, stop), _rows(shifts, 2, start, stop))


def iterated_pieces(source: Iterable[Any], mask: Any, shifts: Any) -> Iterator[Piece]:
    """A fault may show only after other pieces."""
    mask, shifts = _as_mask(mask), stacks.as_shifts(shifts)
    lengths = {} if shifts is None else {"shifts": len(shifts) if shifts.dim() == 2 else -1}
    count = 0
    for count, frame in enumerate(source, 1):
        frame, own_mask = as_frames(frame), mask
        if mask is not None and mask.dim() == frame.dim() + 1:
            lengths |= {} if len(mask) == 1 else {"mask": len(mask)}
            own_mask = mask[min(count, len(mask)) - 1] if len(mask) else mask
        if any(count > length for length in lengths.values()):
            break
        yield one_frame(frame, own_mask, None if shifts is None else shifts[count - 1])
    for name, length in lengths.items():
        if length != count:
            shape = tuple((mask if name == "mask" else shifts).shape)
            found = f"at least {count}" if count > length else count
            raise ValueError(
                f"{name} has the shape {shape} but the source has {found} frames; "
                "it needs one entry for each frame"
            )

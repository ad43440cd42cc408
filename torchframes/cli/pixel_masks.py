"""Which pixels count under --valid and --ignore."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MASKED_PIXELS = 2**24  # Masks are made for about this many pixels at a time, to bound their memory
WHOLE_FLOATS = 2**53  # A Python float holds every whole number below this
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()


def _as_signed(frames: Tensor) -> Tensor:
    """The same bits, since not every device can compare wide unsigned integers."""
    return frames.view(_SIGNED[frames.itemsize])


def _wrapped(number: int, dtype: torch.dtype) -> int:
    ends = torch.iinfo(dtype)
    return (number - ends.min) % (1 << ends.bits) + ends.min


def _within(frames: Tensor, low: float, high: float) -> Tensor:
    """As `valid` of the tile functions compares. NaN is never within the limits."""
    if frames.is_floating_point():
        values = frames.float() if frames.itemsize < 4 else frames
        return (values >= _rounded(low, values.dtype)).logical_and_(
            values <= _rounded(high, values.dtype)
        )
    ends = torch.iinfo(frames.dtype)
    low, high = max(low, ends.min), min(high, ends.max)
    if low > high or math.ceil(low) > high:
        return torch.zeros_like(frames, dtype=torch.bool)
    # Subtraction wraps around, so with `low` moved to the lowest value one comparison is enough.
    values = _as_signed(frames)
    shift = math.ceil(low) - torch.iinfo(values.dtype).min
    return values - _wrapped(shift, values.dtype) <= math.floor(high) - shift


def _differs(frames: Tensor, fill: float) -> Tensor:
    if frames.is_floating_point():
        return frames == frames if math.isnan(fill) else frames != fill
    values = _as_signed(frames)
    return values != _wrapped(int(fill), values.dtype)


def _stored_as(ignore: float, dtype: torch.dtype) -> float | None:
    """The value that `stack` would leave out, or None if no pixel can have it.

    No float32 equals -999.9, so that means the nearest one. But a whole number must match exactly,
    and nothing may round to 0 or infinity.
    """
    if not dtype.is_floating_point:
        ends = torch.iinfo(dtype)
        return ignore if ends.min <= ignore <= ends.max and ignore == int(ignore) else None
    with contextlib.suppress(OverflowError):
        nearest = _rounded(ignore, dtype)
        if nearest == ignore or math.isnan(nearest):
            return nearest
        is_whole = abs(ignore) < WHOLE_FLOATS and ignore == int(ignore)
        return None if is_whole or nearest == 0 or math.isinf(nearest) else nearest
    return None


def _with_nan(values: Tensor, is_empty: Tensor) -> Tensor:
    """Pixel values in a float dtype that holds them exactly, with NaN for the empty areas."""
    is_narrow = values.itemsize <= 2 or values.dtype is torch.float32
    floats = values.to(torch.float32 if is_narrow else torch.float64)
    if values.dtype is torch.int64:
        is_rounded = ((floats >= 2.0**63) | (floats.long() != values)) & ~is_empty
        if is_rounded.any():
            raise ValueError(
                f"--valid and --ignore give float64, to mark empty areas with NaN, but that cannot "
                f"hold the value {int(values[is_rounded][0])}; leave the flags out"
            )
    return floats.masked_fill(is_empty, math.nan)


class PixelFilter(NamedTuple):
    """The values of the two flags. With neither, every method leaves the work as it is."""

    valid: tuple[float, float] | None = None
    ignore: float | None = None

    @property
    def is_set(self) -> bool:
        return self.valid is not None or self.ignore is not None

    def mask(self, frames: Tensor) -> Tensor | None:
        """True where a pixel counts, or None if all do."""
        if self.is_set and frames.dtype is torch.bool:
            frames = frames.to(torch.uint8)
        mask = None if self.valid is None else _within(frames, *self.valid)
        fill = None if self.ignore is None else _stored_as(self.ignore, frames.dtype)
        if fill is None:
            return mask
        return _differs(frames, fill) if mask is None else mask.logical_and_(_differs(frames, fill))

    def in_parts(self, measure: Callable[[Tensor], Tensor], chunk: Tensor) -> Tensor:
        if not self.is_set:
            return measure(chunk)
        parts = chunk.split(max(1, MASKED_PIXELS // chunk[0].numel()))
        return torch.cat([measure(part) for part in parts])

    def marked(self, values: Tensor, count: Tensor) -> Tensor:
        """`values` with NaN where no pixel counted."""
        return _with_nan(values, count == 0) if self.is_set else values


def eroded(mask: Tensor, distance: int) -> Tensor:
    """True where the pixels at `distance` above, below, left and right are true as well."""
    result = mask.clone()
    for source, target in (mask, result), (mask.mT, result.mT):
        target[..., distance:] &= source[..., :-distance]
        target[..., :-distance] &= source[..., distance:]
    return result

"""Which pixels count under --valid and --ignore."""

import contextlib
import math

import torch
from torch import Tensor

WHOLE_FLOATS = 2**53  # A Python float holds every whole number below this
Limits = tuple[float, float]
# Not every device can compare or sort the others, and half floats are compared in float32.
_COMPARABLE = {
    **dict.fromkeys([torch.float16, torch.bfloat16], torch.float32),
    torch.bool: torch.uint8,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}


def comparable(frames: Tensor) -> Tensor:
    return frames.to(_COMPARABLE.get(frames.dtype, frames.dtype))


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()


def _within(values: Tensor, low: float, high: float) -> Tensor:
    """As `valid` of the tile functions compares. NaN is never within the limits."""
    if values.is_floating_point():
        return (values >= _rounded(low, values.dtype)) & (values <= _rounded(high, values.dtype))
    ends = torch.iinfo(values.dtype)
    if low > ends.max or high < ends.min:
        return torch.zeros_like(values, dtype=torch.bool)
    return (values >= math.ceil(max(low, ends.min))) & (values <= math.floor(min(high, ends.max)))


def _stored_as(ignore: float, dtype: torch.dtype) -> float | None:
    """The value that `stack` would leave out, or None if no pixel can have it.

    No float32 equals -999.9, so that means the nearest one. But a whole number must match exactly,
    and nothing may round to 0 or infinity.
    """
    with contextlib.suppress(OverflowError):
        if not dtype.is_floating_point:
            return None if math.isnan(ignore) else ignore
        nearest = _rounded(ignore, dtype)
        if nearest == ignore or math.isnan(nearest):
            return nearest
        is_whole = abs(ignore) < WHOLE_FLOATS and ignore == int(ignore)
        return None if is_whole or nearest == 0 or math.isinf(nearest) else nearest
    return None


def usable(frames: Tensor, valid: Limits | None, ignore: float | None) -> Tensor | None:
    """True where a pixel counts, or None if all do."""
    fill = None if ignore is None else _stored_as(ignore, frames.dtype)
    if valid is None and fill is None:
        return None
    values = comparable(frames)
    mask = None if valid is None else _within(values, *valid)
    if fill is None:
        return mask
    differs = values == values if math.isnan(fill) else ~_within(values, fill, fill)
    return differs if mask is None else mask & differs


def eroded(mask: Tensor, distance: int) -> Tensor:
    """True where the pixels at `distance` above, below, left and right are true as well."""
    result = mask.clone()
    for source, target in (mask, result), (mask.mT, result.mT):
        target[..., distance:] &= source[..., :-distance]
        target[..., :-distance] &= source[..., distance:]
    return result

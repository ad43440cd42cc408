"""Which pixels hold a fill value, such as the -200 or NaN that marks missing data."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ..core.layout import value_range

WHOLE_FLOATS = 2**53  # A Python float holds every whole number below this
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}


def _nearest_float(number: float, dtype: torch.dtype) -> float | None:
    """The value of `dtype` that a user means by `number`, or None.

    No float32 equals -999.9 or 1e20, so those mean the nearest one. A whole number below
    `WHOLE_FLOATS` must match exactly, and nothing may round to 0 or infinity.
    """
    try:
        nearest = torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()
    except OverflowError:
        return None
    if nearest == number or math.isnan(nearest):
        return nearest
    is_exact = abs(number) < WHOLE_FLOATS and number == int(number)
    return None if is_exact or nearest == 0 or math.isinf(nearest) else nearest


def as_fill(ignore: Any, dtype: torch.dtype) -> float | None:
    """`ignore` as a value of the dtype, or None if no pixel can have it."""
    if ignore is None:
        return None
    number: Any = ignore.item() if getattr(ignore, "ndim", None) == 0 else ignore
    if not isinstance(number, numbers.Real):
        raise TypeError(
            f"ignore must be one number, got {ignore!r}; leave out anything else with mask"
        )
    number = int(number) if isinstance(number, numbers.Integral) else float(number)
    if dtype.is_floating_point:
        return _nearest_float(number, dtype)
    lowest, highest = value_range(dtype)
    return int(number) if lowest <= number <= highest and number == int(number) else None


def differs(frames: Tensor, fill: float) -> Tensor:
    """True where a pixel is not `fill`, which is a result of `as_fill`."""
    if math.isnan(fill):
        return frames == frames
    if frames.dtype is torch.bool:  # comparing with a number would convert the frames to int64
        return frames != bool(fill)
    # Torch cannot compare wide unsigned integers on every device, so compare their bits as signed.
    values = frames.view(_SIGNED.get(frames.dtype, frames.dtype))
    wraps = fill > value_range(values.dtype)[1]
    return values != (fill - 2 ** (8 * values.itemsize) if wraps else fill)

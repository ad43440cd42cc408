"""Tells whether an integer total has wrapped around, and reports it."""

import torch
from torch import Tensor

from ...core.layout import OVERFLOW_MESSAGE
from ...core.torch_private import assert_on_device
from ..common import checks, stats

OVERFLOW_CHOICES = ("raise", "wrap")


def is_checked(total: torch.dtype, overflow: str) -> bool:
    checks.check_choice("overflow", overflow, OVERFLOW_CHOICES)
    return overflow == "raise" and not total.is_floating_point


def has_wrapped(before: Tensor, after: Tensor, rough_sum: Tensor) -> Tensor:
    """Where an integer total has wrapped around, given the added sum in floating point.

    Wrapping changes a value by a multiple of its dtype's whole range, which is far more than the
    rounding of `rough_sum` does. So this also works for 64-bit totals, which have no wider integer.
    """
    error = before.to(rough_sum.dtype) + rough_sum - after.to(rough_sum.dtype)
    wrapped: Tensor = error.abs() > 2.0 ** (8 * before.itemsize - 1)
    return wrapped


def overflow_error(before: Tensor, rough_sum: Tensor, wrapped: Tensor) -> OverflowError:
    first = tuple(wrapped.nonzero()[0].tolist())
    reached = before[first].item() + rough_sum[first].item()
    return OverflowError(f"{OVERFLOW_MESSAGE} ({before.dtype} would be {reached:,.0f} at {first})")


def checked_sum(before: Tensor, values: Tensor) -> Tensor:
    """Add an int64 stack to `before` in plain torch, and fail if the sum overflows its dtype."""
    after = stats.widen(before) + values.sum(0)
    rough_sum = stats.widen_to_float(values).sum(0)
    wrapped = has_wrapped(before, after.to(before.dtype), rough_sum)
    if type(wrapped) is Tensor and not (wrapped.is_cuda or wrapped.is_meta):
        if wrapped.any():
            raise overflow_error(before, rough_sum, wrapped)
        return after
    fits = wrapped.sum() == 0
    assert_on_device(fits, OVERFLOW_MESSAGE)
    return checks.fail_unless(fits, after)  # ONNX drops the assertion

"""Pairs of `(low, high)`: the `valid` values of a mean, and the `range` of a histogram."""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Optional

import numpy as np
import torch
from torch import Tensor

from ...core.bins import compares_in_float32
from ...core.layout import value_range
from ..common import checks, stats

Limits = Sequence[float] | None
if TYPE_CHECKING:
    LimitsLike = Limits
else:
    LimitsLike = Any  # TorchScript cannot tell the tuples of a union apart


def _python_limits(name: str, value: Any) -> list[float]:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is float:
        return [value[0], value[1]]
    pair = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    allowed = f"a pair of numbers, (low, high), such as {name}=(0, 255)"
    if name == "valid":
        allowed += ", with an infinity for a side that has no limit"
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} must be {allowed}, got {value!r}")
    return [_as_float(name, pair[0], allowed), _as_float(name, pair[1], allowed)]


def _as_float(name: str, limit: Any, allowed: str) -> Any:
    if isinstance(limit, Tensor) and limit.dim() == 0:
        limit = limit.item()
    if isinstance(limit, torch.SymInt):
        return torch.sym_float(limit)
    if type(limit) is int or isinstance(limit, numbers.Integral):
        limit = int(limit)
        # Rounding a limit would silently move it past some int64 values.
        if 2**53 < abs(limit) < 2**63 - 1 and float(limit) != limit:
            raise ValueError(
                f"the limit {limit} of {name} is not exact in float64; pass {float(limit):.0f}, "
                "or compare the frames yourself and pass a mask"
            )
        return float(limit)
    return checks.as_real(name, limit, allowed)


def as_limits(name: str, value: LimitsLike) -> list[float] | None:
    """Convert a pair of numbers to the list that an op takes. It can be scripted."""
    if not torch.jit.is_scripting():
        return None if value is None else _python_limits(name, value)
    return _scripted_limits(name, value)


def _scripted_limits(name: str, value: Any) -> list[float] | None:
    # TorchScript takes `value is None` to be always false for `Any`.
    if torch.jit.isinstance(value, Optional[list[float]]):  # noqa: UP045
        return value  # type: ignore[no-any-return]
    if torch.jit.isinstance(value, list[int]):
        return [float(limit) for limit in value]
    if torch.jit.isinstance(value, tuple[float, float]):
        return [value[0], value[1]]
    if torch.jit.isinstance(value, tuple[int, int]):
        return [float(value[0]), float(value[1])]
    if torch.jit.isinstance(value, tuple[int, float]):
        return [float(value[0]), value[1]]
    if torch.jit.isinstance(value, tuple[float, int]):
        return [value[0], float(value[1])]
    raise TypeError(f"{name} must be a pair of numbers, (low, high)")


def resolve_valid(valid: Limits, dtype: torch.dtype) -> tuple[float, float] | None:
    """Check `valid`, and return limits that pixels of `dtype` can be compared with exactly."""
    if valid is None:
        return None
    if len(valid) != 2 or not valid[0] <= valid[1]:
        raise ValueError(
            f"valid must be (low, high) with low <= high and no NaN, got {tuple(valid)}; "
            "pass an infinity for a side that has no limit"
        )
    low, high = valid
    if compares_in_float32(dtype):
        with np.errstate(over="ignore"):
            return float(np.float32(low)), float(np.float32(high))
    if dtype.is_floating_point:
        return low, high
    lowest, highest = value_range(dtype)
    if low > highest or high < lowest:
        return 1, 0
    low, high = math.ceil(max(low, lowest)), math.floor(min(high, highest))
    return (low, high) if low <= high else (1, 0)


def valid_mask(frames: Tensor, mask: Tensor | None, valid: Limits) -> Tensor | None:
    """The mask that has the same effect as `mask` and `valid` together."""
    limits = resolve_valid(valid, frames.dtype)
    if limits is None:
        return mask
    values = stats.widen(frames.detach())
    low, high = (stats.constant(values, limit) for limit in limits)
    inside = (values >= low) & (values <= high)
    return inside if mask is None else inside & mask

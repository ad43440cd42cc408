"""Checks of plain Python arguments, outside any op."""

import operator
from typing import Any


def at_least(lowest: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be {lowest} or more, got {value}")
    return operator.index(value)

"""Checks of Python arguments, for functions that are not ops."""

import operator
from typing import Any


def at_least(lowest: int, name: str, value: Any) -> int:
    """Return `value` as an int. Raise an error unless it is an integer of `lowest` or more."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < lowest:
        raise ValueError(f"{name} must be {lowest} or more, got {value}")
    return operator.index(value)

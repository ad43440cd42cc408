"""Lets a launch plan, which is written for integers, take a batch size that is not known yet.

A compiled package has no Python to plan with, so it holds one plan for each range of batch sizes.
A planner gets each size that depends on the batch as a `DynamicSize`, which knows its value for
every batch of the range. Arithmetic works on all those values. A comparison answers for the first,
and ends the range where the answer would change. So the plan is right for the range that is left,
whatever the planner does, and the next plan starts where this one ends.
"""

import contextvars
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass
class Packaging:
    """The dynamic sizes of a package's inputs, and the largest that its plans allow for each."""

    sizes: list[Any] = dataclasses.field(default_factory=list)
    largest: dict[Any, int] = dataclasses.field(default_factory=dict)


# Set while `export.compile_package` traces an op. Its tensors then have no memory.
packaging = contextvars.ContextVar[Packaging | None]("packaging", default=None)


class NeedsFixedSizes(Exception):
    """A planner raises this where its plan could not follow a dynamic size."""


@dataclasses.dataclass
class BatchRange:
    """The consecutive batch sizes for which one plan holds."""

    length: int

    def decide(self, answers: Any) -> Any:
        """The answer for the first batch size. The range ends before any other answer."""
        others = np.flatnonzero(answers[: self.length] != answers[0])
        if len(others):
            self.length = int(others[0])
        return answers[0].item()


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and its reflected method."""

    def apply(size: "DynamicSize", *operands: Any) -> Any:
        if any(isinstance(operand, float) for operand in operands):  # a package has only integers
            return operation(*(int(size) if operand is size else operand for operand in operands))
        values, typical, symbol = (
            operation(*(getattr(operand, field, operand) for operand in operands))
            for field in ("values", "typical", "symbol")
        )
        return DynamicSize(size.range, values, typical, symbol)

    return (lambda a, b: apply(a, a, b)), (lambda a, b: apply(a, b, a))


def _comparison(operation: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: a.range.decide(operation(a.values, getattr(b, "values", b)))


class DynamicSize:
    """An integer that depends on the batch size."""

    def __init__(self, batches: BatchRange, values: Any, typical: int, symbol: Any) -> None:
        self.range = batches
        self.values = values  # an array, with one for each batch size of the range
        self.typical = typical  # its value at the batch size that the plan is tuned for
        self.symbol = symbol  # a `SymInt`, from which the package computes it

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return int(self.range.decide(self.values))

    def __hash__(self) -> int:
        return hash(int(self))

    def __deepcopy__(self, memo: object) -> int:
        """A kernel's constants are copied from its configuration, and each can have one value."""
        return int(self)

    def bit_length(self) -> int:
        return int(self.range.decide(np.frexp(self.values)[1]))


def typical(size: int) -> int:
    """The size to tune for. What is chosen from it must be right, if slower, for any other."""
    return size.typical if isinstance(size, DynamicSize) else size


def common_divisor(*sizes: int) -> int:
    """The greatest divisor of these sizes, at every batch size."""
    return math.gcd(*(np.gcd.reduce(s.values) if isinstance(s, DynamicSize) else s for s in sizes))

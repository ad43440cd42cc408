"""Traces an op's launches for every batch size, with one plan for each range of sizes.

The package holds the launches of all plans. Each has no programs outside its own range, and a
launch without programs is skipped on the host. `core/dynamic.py` explains how ranges are found.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import SymInt, Tensor

from torchframes.core.dynamic import BatchRange, DynamicSize, NeedsFixedSizes, packaging
from torchframes.core.layout import TensorSpec
from torchframes.core.torch_private import tree_map

from ..common.launch import Launch, Scratch, recording
from . import embedding

LARGEST_BATCH = 2**20
RETUNED_AT = (2, 8, 32, 128, 512)  # the batch sizes from which a plan is tuned anew
MOST_PLANS = 64  # a median over a dynamic number of frames needs about 50
BEYOND_ANY_SIZE = 2**40


class RecordedLaunch(NamedTuple):
    launch: Launch
    tensors: list[Tensor | Scratch | None]
    integers: dict[str, Any]


class RangePlan(NamedTuple):
    is_active: Any  # a size that is 1 within the plan's range, and 0 outside it
    launches: list[RecordedLaunch]


def _map_sizes(function: Callable[[SymInt], Any], arguments: Any) -> Any:
    """Replace every dynamic size among a planner's arguments."""

    def replace(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            shape, strides = (tuple(map(replace, sizes)) for sizes in (value.shape, value.strides))
            return dataclasses.replace(value, shape=shape, strides=strides)
        if isinstance(value, SymInt):
            return function(value) if value.node.expr.free_symbols else int(value)
        return value

    return tree_map(replace, arguments)


def _evaluate(size: SymInt, batches: Any) -> Any:
    functions = {"FloorDiv": np.floor_divide, "PythonMod": np.mod, "Max": np.maximum}
    expression = size.node.expr
    return sympy.lambdify([*expression.free_symbols], expression, [functions, "numpy"])(batches)


def _symbol(size: Any) -> Any:
    return size.symbol if isinstance(size, DynamicSize) else size


def _record(run: Callable[..., None], arguments: tuple[Any, ...]) -> list[RecordedLaunch]:
    launches: list[Any] = []
    token = recording.set(launches)
    try:
        run(*arguments)
    finally:
        recording.reset(token)
    return [RecordedLaunch(*launch) for launch in launches]


def _fits_parameters(recorded: RecordedLaunch) -> bool:
    """Whether no dynamic integer outgrows its parameter. This ends the range where one would."""
    sizes = [(recorded.launch.programs, 32)]
    for name, value in recorded.integers.items():
        sizes.append((value, embedding.integer_type(recorded.launch, name).primitive_bitwidth))
    return all(size < 2**31 for size, bits in sizes if isinstance(size, DynamicSize) and bits == 32)


def _plan_range(
    planner: Callable[..., Any], arguments: Any, tensors: Any, batches: Any, tuned_for: int
) -> tuple[list[RecordedLaunch], int]:
    """The launches for the first of `batches`, and for how many they hold. That may be none."""
    covered = BatchRange(len(batches))

    def follow(size: SymInt) -> DynamicSize:
        values, typical = _evaluate(size, batches), int(_evaluate(size, tuned_for))
        # A plan's integers are computed outside its range too, and must not overflow there.
        return DynamicSize(covered, values, typical, torch.sym_max(size, int(values.min())))

    try:
        launches = _record(planner(*_map_sizes(follow, arguments)), tensors)
    except NeedsFixedSizes:
        return [], 0
    return launches, covered.length if all(map(_fits_parameters, launches)) else 0


def _is_within(size: SymInt, first: int, end: int) -> Any:
    """1 if an input with this size has a batch size from `first` up to `end`, and otherwise 0.

    Torch assumes that a dynamic size is above 1, so it would simplify a comparison wrongly.
    """
    has_started, has_ended = (
        (size + (BEYOND_ANY_SIZE - int(_evaluate(size, edge)))) // BEYOND_ANY_SIZE
        for edge in (first, end)
    )
    return has_started - has_ended


def _plan_ranges(planner: Callable[..., Any], arguments: Any, tensors: Any) -> Iterator[RangePlan]:
    sizes: list[SymInt] = []
    fixed_arguments = _map_sizes(sizes.append, arguments)
    if not sizes:
        yield RangePlan(1, _record(planner(*fixed_arguments), tensors))
        return
    package, symbols = packaging.get(), {s for size in sizes for s in size.node.expr.free_symbols}
    assert package is not None
    given = next((n for n in package.sizes if n.node.expr.free_symbols == symbols), None)
    if given is None or len(symbols) > 1:
        raise ValueError("an op's tensors may have only one dynamic size, which an input must give")
    symbol, environment = symbols.pop(), given.node.shape_env
    example, bounds = int(environment.backed_var_to_val[symbol]), environment.var_to_range[symbol]
    first = int(bounds.lower) if bounds.lower > 2 else 1  # torch gives 2 for any minimum below that
    end = int(min(bounds.upper, LARGEST_BATCH)) + 1
    for _ in range(MOST_PLANS):
        start = max(edge for edge in (1, *RETUNED_AT) if edge <= first)
        stop = min(edge for edge in (*RETUNED_AT, end) if edge > first)
        tuned_for = example if start <= example < stop else min(max(first, 2 * start), stop - 1)
        batches = np.arange(first, stop, dtype=np.int64)
        launches, length = _plan_range(planner, arguments, tensors, batches, tuned_for)
        if length:
            yield RangePlan(_is_within(given, first, first + length), launches)
        first += length
        if first == end or length == 0:
            break
    if first <= (bounds.upper if bounds.upper <= LARGEST_BATCH else example):
        raise ValueError(
            f"a package cannot take these tensors with a dynamic size of {first} or more; make "
            "them contiguous, lower its `max`, or fix that size"
        )
    package.largest[symbol] = min(first - 1, package.largest.get(symbol, first))


def _allocate_scratch(plans: list[RangePlan]) -> dict[Scratch, Tensor]:
    """Only one plan is active in a call, so the plans share their buffers."""
    users: dict[Any, list[tuple[Scratch, Any]]] = {}
    for plan in plans:
        tensors = itertools.chain.from_iterable(recorded.tensors for recorded in plan.launches)
        for i, scratch in enumerate(dict.fromkeys(t for t in tensors if isinstance(t, Scratch))):
            size = plan.is_active * _symbol(scratch.size)
            users.setdefault((i, scratch.dtype, scratch.zeroed), []).append((scratch, size))
    buffers: dict[Scratch, Tensor] = {}
    for (_, dtype, zeroed), uses in users.items():
        # Torch would ask whether a dynamic size is 0 or 1, and fix the batch size by its answer.
        size, device = torch.sym_max(2, sum(size for _, size in uses)), uses[0][0].device
        buffer = (torch.zeros if zeroed else torch.empty)(size, dtype=dtype, device=device)
        buffers |= {scratch: buffer for scratch, _ in uses}
    return buffers


def _trace(planner: Callable[..., Any], arguments: Any, *tensors: Any) -> None:
    plans = list(_plan_ranges(planner, arguments, tensors))
    buffers = _allocate_scratch(plans)
    embedding.trace_launches([
        (
            launch,
            plan.is_active * _symbol(launch.programs),
            [buffers[tensor] if isinstance(tensor, Scratch) else tensor for tensor in given],
            {name: _symbol(value) for name, value in integers.items()},
        )
        for plan in plans
        for launch, given, integers in plan.launches
    ])  # fmt: skip


class TracedPlanners:
    """Has the planners of an op family's module, but their plans add launches to a traced graph."""

    def __init__(self, family: ModuleType) -> None:
        self._family = family

    def __getattr__(self, name: str) -> Callable[..., Any]:
        planner = getattr(self._family, name)
        return lambda *arguments: functools.partial(_trace, planner, arguments)

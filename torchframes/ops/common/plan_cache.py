"""Caches each call's checks and launch plan, for later calls on tensors of the same layout.

On a single frame, checking, planning and allocating take longer than the GPU kernel does.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...core.dynamic import packaging
from ...core.host_memory import HUGE_PAGE, prefer_huge_pages
from ...core.torch_private import current_device, quick_empty

MAX_CALLS = 1024
Call = TypeVar("Call")
Run = Callable[..., None]

# For arguments that have passed an op's checks, the function that computes the op on them.
calls: dict[Hashable, Any] = {}


def remember(key: Hashable, call: Call) -> Call:
    """Cache `call` and return it. `key` must hold all that the checks and the plan depend on."""
    if packaging.get():
        return call
    if len(calls) >= MAX_CALLS:
        calls.clear()
    calls[key] = call
    return call


def do_nothing(*_: object) -> None:
    """The plan for empty frames."""


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Return a function that allocates an uninitialised, contiguous tensor as fast as possible."""
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    quickly = quick_empty.get(device.type)
    if quickly is None or packaging.get():
        return anywhere
    arguments = tuple(shape), anywhere(device="meta").stride(), dtype
    if device.type == "cpu":
        allocate = functools.partial(quickly, *arguments)
        is_large = math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE
        return (lambda: prefer_huge_pages(allocate())) if is_large else allocate
    index = device.index
    return lambda: quickly(*arguments) if current_device() == index else anywhere()


def with_new_result(
    shape: Sequence[int], dtype: torch.dtype, frames: Tensor, plan: Callable[[], Run]
) -> Callable[..., Tensor]:
    """Return a function that allocates a result and fills it by `plan()(result, *tensors)`.

    `plan` is called once, and not at all for empty frames.
    """
    allocate = allocator(shape, dtype, frames.device)
    if frames.numel() == 0:
        return lambda *_: allocate()
    run = plan()

    def compute(*tensors: Tensor | None) -> Tensor:
        result = allocate()
        run(result, *tensors)
        return result

    return compute

"""Remembers what a call worked out, for the next call on frames that lie the same way.

On one frame the checks, the plan and the allocation take longer than the GPU does.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...core.host_memory import HUGE_PAGE, prefer_huge_pages
from ...core.torch_private import current_device, quick_empty

MAX_CALLS = 1024
Call = TypeVar("Call")
Run = Callable[..., None]

calls: dict[Hashable, Any] = {}  # what each op keeps of arguments that have passed its checks


def remember(key: Hashable, call: Call) -> Call:
    """`key` must hold everything that the checks and the plan looked at."""
    if len(calls) >= MAX_CALLS:
        calls.clear()
    calls[key] = call
    return call


def _nothing(*_: object) -> None:
    pass


do_nothing: Run = _nothing  # the plan for empty frames


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes contiguous, uninitialised results."""
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    quickly = quick_empty.get(device.type)
    if quickly is None:
        return anywhere
    arguments = tuple(shape), anywhere(device="meta").stride(), dtype
    if device.type == "cpu":
        allocate = functools.partial(quickly, *arguments)
        is_large = math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE
        return (lambda: prefer_huge_pages(allocate())) if is_large else allocate
    index = device.index
    return lambda: quickly(*arguments) if current_device() == index else anywhere()


def filling(
    shape: Sequence[int], dtype: torch.dtype, frames: Tensor, plan: Callable[[], Run]
) -> Callable[..., Tensor]:
    """An op with one new result, which `plan()(result, *tensors)` fills.

    Empty frames need no plan.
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

"""Remembers what a call worked out, for the next call on frames that lie the same way.

On one frame the checks, the plan and the allocation take longer than the GPU does.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

MAX_CALLS = 1024
Call = TypeVar("Call")

# Has the functions that compiled models allocate with, in a third of `torch.empty`'s time.
_guards = getattr(torch._C._dynamo, "guards", None)


calls: dict[Hashable, Any] = {}  # what each op keeps of arguments that have passed its checks


def remember(key: Hashable, call: Call) -> Call:
    """`key` must hold everything that the checks and the plan looked at."""
    if len(calls) >= MAX_CALLS:
        calls.clear()
    calls[key] = call
    return call


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes contiguous, uninitialised results."""
    anywhere = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    quickly = getattr(_guards, f"_empty_strided_{device.type}", None)
    if quickly is None:
        return anywhere
    arguments = tuple(shape), anywhere(device="meta").stride(), dtype
    if device.type == "cpu":
        return functools.partial(quickly, *arguments)
    current_device, index = torch._C._cuda_getDevice, device.index
    return lambda: quickly(*arguments) if current_device() == index else anywhere()

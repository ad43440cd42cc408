"""Allocates the results of regions and of boxes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..common import plan_cache

Compute = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def with_new_results(
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    plan: Callable[[], plan_cache.Run],
) -> Compute:
    """Like `plan_cache.with_new_result`, for a result of each of the dtypes."""
    by_dtype = {dtype: plan_cache.allocator(shape, dtype, device) for dtype in set(dtypes)}
    allocators = [by_dtype[dtype] for dtype in dtypes]
    run = plan() if math.prod(shape) else plan_cache.do_nothing

    def compute(frames: Tensor, groups: Tensor) -> tuple[Tensor, ...]:
        outs = tuple([allocate() for allocate in allocators])
        run(outs, frames, groups)
        return outs

    return compute

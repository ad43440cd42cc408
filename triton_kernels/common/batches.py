"""Fits a batch of any shape into the three batch dimensions that a kernel takes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchframes.core.dynamic import DynamicSize, NeedsFixedSizes
from torchframes.core.layout import TensorSpec, ceil_div

Run = Callable[..., None]

MAX_INDEX = 2**31 - 2**10  # of the work in one launch, since its indices have 32 bits


class FiveDims(NamedTuple):
    """The sizes or the strides of a batch of frames."""

    outer: tl.int64
    inner: tl.int64
    channels: tl.int64
    rows: tl.int64
    cols: tl.int64


@triton.jit
def frame_offset(frame: tl.tuple, strides: FiveDims) -> tl.tensor:
    """`frame` is an outer index, an inner one and a channel."""
    offset = frame[0].to(tl.int64) * strides.outer + frame[1].to(tl.int64) * strides.inner
    return offset + frame[2].to(tl.int64) * strides.channels


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """`divmod` for numbers below 2**31, in which it is several times quicker than in 64 bits."""
    quotient = (index.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, index - quotient * size.to(tl.int32)


def plan_in_slices(
    plan: Callable[..., Run], specs: Sequence[TensorSpec | None], one_by_one: bool
) -> Run:
    """Take the batch's shortest dimension an index at a time, or else in halves.

    `plan(*specs)` gives `run(*tensors)`. The first spec is the frames', and all have their batch.
    """
    assert specs[0] is not None
    if isinstance(specs[0].numel(), DynamicSize):
        raise NeedsFixedSizes
    size, dim = min((size, dim) for dim, size in enumerate(specs[0].shape[:-2]) if size > 1)
    step = 1 if one_by_one else ceil_div(size, 2)
    slices = [(dim, start, min(step, size - start)) for start in range(0, size, step)]
    plan = functools.cache(plan)  # most slices lie alike
    runs = [plan(*(spec and spec.narrow(*at) for spec in specs)) for at in slices]

    def run(*tensors: Tensor) -> None:
        whole = [
            spec and tensor.expand(spec.shape) for spec, tensor in zip(specs, tensors, strict=True)
        ]
        for at, run_slice in zip(slices, runs, strict=True):
            run_slice(*(None if tensor is None else tensor.narrow(*at) for tensor in whole))

    return run

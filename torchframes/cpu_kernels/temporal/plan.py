"""Sums, moments, statistics and window means over time, in one read of the frames.

Each planner looks only at the shapes, strides and dtypes of its tensors. The function that it
returns takes any tensors that lie the same way, from any thread, and uses only their addresses.
Frames are `(T, ..., H, W)`, and a planned mask is expanded to their shape. Nothing is checked here.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from numba.core import types
from torch import Tensor

from ...core.layout import LONGEST_NARROW_SUM, TensorSpec, sums_exactly
from .kernel import Targets, plan_walk
from .patches import GROUP_FRAMES, Op
from .pixel_moments import SUMS_BYTES, add_to_moments, reduce_to_stats, tracking_of
from .short_windows import average_stack, is_short, short_window_of
from .totals import add_to_total, addition_of, settle_sums
from .windows import average_windows, scratch_bytes, window_of

_SETTLE_LANES = 16  # no more than any `Addition.lanes`


def _sums_dtype(frames: TensorSpec) -> torch.dtype:
    if not sums_exactly(frames.dtype):
        return torch.float64
    return torch.int32 if frames.shape[0] <= LONGEST_NARROW_SUM else torch.int64


def plan_add(
    total: TensorSpec,
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
    blend: bool,
    checked: bool,
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], bool]:
    """`run(total, frames, mask, shifts, alpha)` adds each frame, or blends it in by `alpha`.

    If `checked`, it returns whether an integer total wrapped around on the way.
    """
    op = Op(add_to_total, addition_of(frames.dtype, total.dtype, blend, checked), "updated")
    sums, is_one_group = _sums_dtype(frames), frames.shape[0] <= GROUP_FRAMES
    if total.dtype.is_floating_point and sums != total.dtype and not (is_one_group or blend):
        # The stack is summed apart from the total, which is then rounded only once.
        settling = replace(addition_of(sums, total.dtype), lanes=_SETTLE_LANES)
        how = addition_of(frames.dtype, sums)
        if frames.dtype in (torch.float16, torch.bfloat16):  # slow to widen, and 13 bits to spare
            how = replace(how, working=types.float32)
        op = Op(add_to_total, how, "updated", sums.itemsize, Op(settle_sums, settling, "updated"))
    walk = plan_walk(op, [total], frames, mask, shifted)
    return lambda total, frames, mask, shifts, alpha: walk((total,), frames, mask, shifts, alpha)


def plan_moments(
    state: Sequence[TensorSpec | None], frames: TensorSpec, mask: TensorSpec | None, shifted: bool
) -> Callable[[Targets, Tensor, Tensor | None, Tensor | None], object]:
    """`run(state, frames, mask, shifts)` adds the frames to those moments that are not None.

    `state` is `(count, pivot, total, squares, low, high)`, all with the same strides.
    """
    if all(field is None for field in state):
        return lambda *_: None
    _, _, total, squares, low, high = state
    sums = None if total is None else total.dtype
    how = tracking_of(frames.dtype, sums, squares is not None, low is not None or high is not None)
    walk = plan_walk(Op(add_to_moments, how, "updated"), state, frames, mask, shifted)
    return lambda state, frames, mask, shifts: walk(state, frames, mask, shifts, 0)


def plan_stats(
    outs: Sequence[TensorSpec], frames: TensorSpec, mask: TensorSpec | None, correction: int
) -> Callable[[Sequence[Tensor], Tensor, Tensor | None], object]:
    """`run(outs, frames, mask)` fills `(mean, std, min, max, count)`."""
    how = tracking_of(frames.dtype, torch.int64, True, True)
    op = Op(reduce_to_stats, how, "written", SUMS_BYTES + 2 * frames.itemsize)
    walk = plan_walk(op, outs, frames, mask)
    return lambda outs, frames, mask: walk(outs, frames, mask, None, correction)


def plan_window_mean(
    out: TensorSpec, frames: TensorSpec, size: int
) -> Callable[[Tensor, Tensor], object]:
    """`run(out, frames)` fills a contiguous `out` with the mean of every `size` frames."""
    if is_short(frames, size):
        op = Op(average_stack, short_window_of(frames.dtype), "written")
        # Frame t of this stack holds the t-th frame of every window.
        windows = replace(
            frames, shape=(size, *out.shape), strides=(frames.strides[0], *frames.strides)
        )
        walk = plan_walk(op, [out], windows, None)
    else:
        how = window_of(frames.dtype)
        op = Op(average_windows, how, "series", scratch_bytes(how, frames.shape[0], size))
        walk = plan_walk(op, [out.new_empty(out.shape[1:], out.dtype)], frames, None)
    return lambda out, frames: walk((out,), frames, None, None, size)

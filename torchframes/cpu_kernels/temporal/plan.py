"""The planners of sums, moments, statistics and window means over `(T, ..., H, W)` frames.

Each chooses a reducer, and reads the frames once. `groups.py` defines the terms.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from numba.core import types
from torch import Tensor

from ...core.layout import LONGEST_NARROW_SUM, TensorSpec, sums_exactly
from .groups import TimeReducer
from .kernel import Targets, plan_time_reduction
from .patches import GROUP_FRAMES
from .pixel_moments import SUMS_BYTES, add_to_moments, pixel_moments_config, reduce_to_stats
from .short_windows import average_stack, is_short, short_mean_config
from .totals import add_config, add_to_total, settle_sums
from .windows import average_windows, scratch_bytes, sliding_mean_config

_SETTLE_LANES = 16  # no more than any `AddConfig.lanes`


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
    config = add_config(frames.dtype, total.dtype, blend, checked)
    reducer = TimeReducer(add_to_total, config, "updated")
    sums, is_one_group = _sums_dtype(frames), frames.shape[0] <= GROUP_FRAMES
    if total.dtype.is_floating_point and sums != total.dtype and not (is_one_group or blend):
        # Sum the stack separately, so that the total is rounded only once.
        settling = replace(add_config(sums, total.dtype), lanes=_SETTLE_LANES)
        config = add_config(frames.dtype, sums)
        if frames.dtype in (torch.float16, torch.bfloat16):
            # Converting these to float64 is slow, and float32 has 13 bits to spare for a group.
            config = replace(config, working=types.float32)
        settle = TimeReducer(settle_sums, settling, "updated")
        reducer = TimeReducer(add_to_total, config, "updated", sums.itemsize, settle)
    run = plan_time_reduction(reducer, [total], frames, mask, shifted)
    return lambda total, frames, mask, shifts, alpha: run((total,), frames, mask, shifts, alpha)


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
    extremes = low is not None or high is not None
    config = pixel_moments_config(frames.dtype, sums, squares is not None, extremes)
    reducer = TimeReducer(add_to_moments, config, "updated")
    run = plan_time_reduction(reducer, state, frames, mask, shifted)
    return lambda state, frames, mask, shifts: run(state, frames, mask, shifts, 0)


def plan_stats(
    outs: Sequence[TensorSpec], frames: TensorSpec, mask: TensorSpec | None, correction: int
) -> Callable[[Sequence[Tensor], Tensor, Tensor | None], object]:
    """`run(outs, frames, mask)` fills `(mean, std, min, max, count)`."""
    config = pixel_moments_config(frames.dtype, torch.int64, True, True)
    reducer = TimeReducer(reduce_to_stats, config, "written", SUMS_BYTES + 2 * frames.itemsize)
    run = plan_time_reduction(reducer, outs, frames, mask)
    return lambda outs, frames, mask: run(outs, frames, mask, None, correction)


def plan_window_mean(
    out: TensorSpec, frames: TensorSpec, size: int
) -> Callable[[Tensor, Tensor], object]:
    """`run(out, frames)` fills a contiguous `out` with the mean of every `size` frames."""
    if is_short(frames, size):
        reducer = TimeReducer(average_stack, short_mean_config(frames.dtype), "written")
        # Frame t of this stack holds the t-th frame of every window.
        windows = replace(
            frames, shape=(size, *out.shape), strides=(frames.strides[0], *frames.strides)
        )
        run = plan_time_reduction(reducer, [out], windows, None)
    else:
        config = sliding_mean_config(frames.dtype)
        reducer = TimeReducer(
            average_windows, config, "series", scratch_bytes(config, frames.shape[0], size)
        )
        run = plan_time_reduction(reducer, [out.new_empty(out.shape[1:], out.dtype)], frames, None)
    return lambda out, frames: run((out,), frames, None, None, size)

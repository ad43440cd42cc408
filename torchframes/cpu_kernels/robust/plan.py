"""Medians and sigma-clipped means over time.

Each planner looks only at the shapes, strides and dtypes of its tensors. The function that it
returns takes any tensors that lie the same way, from any thread, and uses only their addresses.
Frames are `(T, ..., H, W)`, and a planned mask is expanded to their shape. Nothing is checked here.

The algorithm depends on the number of frames and the dtype alone, so a pixel's result is the same
in any part of a stack.
"""

from dataclasses import replace

from ...core.layout import TensorSpec, largest_step, relative_rounding
from . import long_stacks, short_stacks
from .clipping import DEVIATIONS, Clipping
from .kernel import Op, Run, Settings, plan_patches
from .keys import keying_of

# The longest stacks that go through a sorting network.
SHORT_MEDIAN = 320
SHORT_CLIPPED_MEAN = 4096


def plan_median(frames: TensorSpec, mask: TensorSpec | None) -> Run:
    """`run(out, frames, mask)` fills a contiguous `out`."""
    count, how = frames.shape[0], keying_of(frames.dtype, clips=False)
    cost = 4 * frames.itemsize
    if count <= SHORT_MEDIAN:
        op = Op(short_stacks.find_medians, how, False, short_stacks.scratch_bytes(count), cost)
    else:
        op = Op(long_stacks.find_medians, how, True, 0, cost)
    network = short_stacks.sorting_network(1 if op.by_pixel else count)
    return plan_patches(op, Settings(network, Clipping(0.0, 0, 0, 0.0, 0.0)), frames, mask)


def plan_clipped_mean(
    frames: TensorSpec,
    mask: TensorSpec | None,
    sigma: float,
    iterations: int,
    deviation: str | None,
) -> Run:
    """`run(out, frames, mask)` fills a contiguous `out`."""
    count, how = frames.shape[0], keying_of(frames.dtype, clips=True)
    cost = 32
    if count <= SHORT_CLIPPED_MEAN:
        op = Op(
            short_stacks.find_clipped_means, how, False, short_stacks.scratch_bytes(count), cost
        )
    else:
        scratch = long_stacks.sorting_bytes(count, frames.itemsize)
        op = Op(long_stacks.find_clipped_means, replace(how, group=1), True, scratch, cost)
    network = short_stacks.sorting_network(1 if op.by_pixel else count)
    limits = relative_rounding(frames.dtype), largest_step(frames.dtype)
    clipping = Clipping(float(sigma), int(iterations), DEVIATIONS[deviation], *limits)
    return plan_patches(op, Settings(network, clipping), frames, mask)

"""The planners of medians and sigma-clipped means over `(T, ..., H, W)` frames.

The algorithm depends on the number of frames and the dtype alone, so a pixel's result is the same
in any crop of a stack.
"""

from dataclasses import replace

from ...core.layout import TensorSpec, largest_step, relative_rounding
from . import long_stacks, short_stacks
from .clipping import DEVIATIONS, ClipOptions
from .kernel import SeriesOptions, SeriesReducer, SeriesRun, plan_series_reduction
from .keys import sort_key_config

# The longest stacks that go through a sorting network.
SHORT_MEDIAN = 320
SHORT_CLIPPED_MEAN = 4096


def plan_median(frames: TensorSpec, mask: TensorSpec | None) -> SeriesRun:
    """`run(out, frames, mask)` fills a contiguous `out`."""
    count, config = frames.shape[0], sort_key_config(frames.dtype, clips=False)
    cost = 4 * frames.itemsize
    if count <= SHORT_MEDIAN:
        reducer = SeriesReducer(
            short_stacks.find_medians, config, False, short_stacks.scratch_bytes(count), cost
        )
    else:
        reducer = SeriesReducer(long_stacks.find_medians, config, True, 0, cost)
    network = short_stacks.sorting_network(1 if reducer.by_pixel else count)
    return plan_series_reduction(
        reducer, SeriesOptions(network, ClipOptions(0.0, 0, 0, 0.0, 0.0)), frames, mask
    )


def plan_clipped_mean(
    frames: TensorSpec,
    mask: TensorSpec | None,
    sigma: float,
    iterations: int,
    deviation: str | None,
) -> SeriesRun:
    """`run(out, frames, mask)` fills a contiguous `out`."""
    count, config = frames.shape[0], sort_key_config(frames.dtype, clips=True)
    cost = 32
    if count <= SHORT_CLIPPED_MEAN:
        reducer = SeriesReducer(
            short_stacks.find_clipped_means, config, False, short_stacks.scratch_bytes(count), cost
        )
    else:
        scratch = long_stacks.sorting_bytes(count, frames.itemsize)
        reducer = SeriesReducer(
            long_stacks.find_clipped_means, replace(config, group=1), True, scratch, cost
        )
    network = short_stacks.sorting_network(1 if reducer.by_pixel else count)
    limits = relative_rounding(frames.dtype), largest_step(frames.dtype)
    clipping = ClipOptions(float(sigma), int(iterations), DEVIATIONS[deviation], *limits)
    return plan_series_reduction(reducer, SeriesOptions(network, clipping), frames, mask)

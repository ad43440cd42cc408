"""Plans the launches of `region_means` and `region_stats`."""

import functools

import torch
from torch import Tensor

from torchframes.core.layout import WARP, TensorSpec, ceil_div, sums_exactly

from ..common.arrangement import Axis, arrange, check_countable, interleaved
from ..common.batches import MAX_INDEX, Run, plan_in_slices
from ..common.float_pairs import uses_pairs
from ..common.launch import Launch, describe_device
from ..common.moments import NO_OUTS
from ..common.unit_moments import SumConfig
from ..common.units import UnitConfig
from .label_kernel import add_regions
from .totals import BLOCK, RegionScratch, count_fields, finish_regions

THREADS = WARP  # a program goes on until its last lane has no label left, so it is small
FRAME_LANES = 4  # their 64-bit totals fill one 32-byte sector
LONGEST_SPAN = 32  # frames. A unit's next label reads them again, from the cache if they are few
WIDEST_UNIT = TALLEST_UNIT = 8
UNIT_PIXELS = 32
REGISTERS = 128
PROGRAMS_WANTED = 32  # for each SM


def _shares_labels(axis: Axis, cols: Axis) -> bool:
    return axis.second == 0 and not interleaved(axis, cols)


def _plan(correction: int | None, frames: TensorSpec, labels: TensorSpec, *outs: TensorSpec) -> Run:
    out_strides, count = (*outs[0].strides[:-1], 0, 0), outs[0].shape[-1]
    layout = arrange(frames, None, labels, out_strides, _shares_labels)
    if layout is None or outs[0].numel() > MAX_INDEX:
        plan_slice = functools.partial(_plan, correction)
        return plan_in_slices(plan_slice, (frames, labels, *outs), layout is None)
    sizes, device, exact = layout.sizes, describe_device(frames.device), sums_exactly(frames.dtype)
    sums = SumConfig.of(frames.dtype, correction is not None, uses_pairs(device.arch, frames.dtype))
    vector = min(layout.vector, WIDEST_UNIT)
    height = min(ceil_div(UNIT_PIXELS, vector), TALLEST_UNIT)
    packs = exact and not sums.stats and vector >= 4 and frames.dtype is not torch.bool
    lanes = FRAME_LANES if sizes.channels >= FRAME_LANES else 1
    unit_count = ceil_div(sizes.rows, height) * sizes.cols // vector
    check_countable(sizes, unit_count)

    planes, groups = sizes.outer * sizes.inner, ceil_div(sizes.channels, lanes)
    blocks = ceil_div(unit_count * lanes, THREADS)
    steps = planes * groups * blocks // max(1, PROGRAMS_WANTED * device.processors)
    span = lanes * max(1, min(steps, LONGEST_SPAN // lanes))
    spans = ceil_div(sizes.channels, span)
    group_stride = count_fields(sums) * count * lanes
    scratch_layout = RegionScratch(count, planes * count, group_stride, groups * group_stride)
    scratch_size = planes * (count + groups * group_stride)

    shared = dict(sizes=sizes, layout=scratch_layout, SUMS=sums, ARCH=device.arch)
    arguments = shared | dict(
        frame_strides=layout.frames,
        label_strides=layout.second,
        blocks=blocks,
        spans=spans,
        span=span,
        BOOL_LABELS=labels.dtype is torch.bool,
        CONFIG=UnitConfig(THREADS, lanes, vector, height, False, False, packs),
    )
    programs, warps = planes * spans * blocks, max(1, THREADS // WARP)
    passes = [
        Launch(add_regions, programs, arguments | dict(SECOND_PASS=second), warps, REGISTERS)
        for second in ([False] if exact else [False, True])
    ]
    results = outs[0].numel()
    arguments = shared | dict(
        results=results, out_strides=layout.out, correction=correction or 0, LANES=lanes
    )
    finish = Launch(finish_regions, ceil_div(results, BLOCK.value), arguments, warps=8)

    def run(frames: Tensor, labels: Tensor, *outs: Tensor) -> None:
        scratch = frames.new_zeros(scratch_size, dtype=torch.int64)
        for launch in passes:
            launch.run((frames, labels, scratch))
        finish.run((frames, scratch, *outs, *NO_OUTS[len(outs) :]))

    return run


def plan_region_stats(
    frames: TensorSpec, labels: TensorSpec, count: int, correction: int | None
) -> Run:
    """`run(outs, frames, labels)` fills only the means if `correction` is None."""
    out = frames.new_empty((*frames.shape[:-2], count), torch.int64)
    run = _plan(correction, frames, labels, *[out] * (1 if correction is None else 5))
    return lambda outs, frames, labels: run(frames, labels, *outs)

"""The kernel of `box_stats`, and its plan. A program reads one box of one frame."""

import functools

import torch
import triton
import triton.language as tl

from torchframes.core.layout import WARP, TensorSpec, ceil_div

from ..common import moments, unit_moments, units
from ..common.arrangement import arrange, check_countable
from ..common.batches import MAX_INDEX, FiveDims, Run, divide, frame_offset, plan_in_slices
from ..common.float64 import has_slow_float64
from ..common.float_pairs import uses_pairs
from ..common.launch import Launch, await_earlier_kernels, describe_device, kernel
from ..common.moments import StatsPointers
from ..common.unit_moments import SumConfig
from ..common.units import Rectangle, UnitConfig

THREADS = 512
FEW_THREADS = 128  # where float64 is slow, since every thread works out the box's results
HEIGHT = 4


@triton.jit
def _clip(first: tl.tensor, apart: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Along one axis, a box's first pixel in the frame and its length there."""
    start = tl.minimum(tl.maximum(tl.load(first).to(tl.int64), 0), size)
    end = tl.minimum(tl.maximum(tl.load(first + apart).to(tl.int64), start), size)
    return start, (end - start).to(tl.int32)


@kernel
def reduce_boxes(
    frames: tl.tensor,
    boxes: tl.tensor,
    outs: StatsPointers,
    sizes: FiveDims,
    strides: FiveDims,
    out_strides: FiveDims,
    count: tl.int32,
    box_stride: tl.int64,
    to_top: tl.int64,
    to_left: tl.int64,
    to_end: tl.int64,
    correction: tl.int64,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A box's top and left are so many elements into it, and their ends `to_end` further."""
    dtype: tl.constexpr = frames.dtype.element_ty
    index, channel = divide(tl.program_id(0), sizes.channels)
    index, box = divide(index, count)
    outer, inner = divide(index, sizes.inner)
    frame, lane = (outer, inner, channel), tl.arange(0, CONFIG.lanes)
    pixels = units.source(frames, frame, strides)
    sums = unit_moments.start(lane, dtype, SUMS, CONFIG)

    await_earlier_kernels(ARCH)
    corners = boxes + box.to(tl.int64) * box_stride
    top, rows = _clip(corners + to_top, to_end, sizes.rows)
    left, cols = _clip(corners + to_left, to_end, sizes.cols)
    area = Rectangle(top, left, rows, cols)
    unit_count = tl.cdiv(rows, CONFIG.height) * units.count_across(area, CONFIG)
    for step in range(tl.cdiv(unit_count, CONFIG.lanes)):
        values, uses, inside = units.read(pixels, pixels, area, step, lane, SUMS.bools, CONFIG)
        if CONFIG.packed:
            sums = unit_moments.add_words(sums, values, uses, inside, SUMS, ARCH)
        else:
            sums = unit_moments.add(sums, values, uses, inside, dtype, SUMS)
    sums = unit_moments.finish(sums, SUMS, CONFIG)
    offset = frame_offset(frame, out_strides) + box + tl.zeros_like(lane)
    moments.store_results(outs, offset, sums, lane == 0, correction, False, True)


def _plan(correction: int, frames: TensorSpec, boxes: TensorSpec, *outs: TensorSpec) -> Run:
    layout = arrange(frames, None, None, (*outs[0].strides[:-1], 0, 0))
    if layout is None or outs[0].numel() > MAX_INDEX:
        plan_slice = functools.partial(_plan, correction)
        return plan_in_slices(plan_slice, (frames, boxes, *outs), layout is None)
    arch = describe_device(frames.device).arch
    sums = SumConfig.of(frames.dtype, True, uses_pairs(arch, frames.dtype))
    threads = FEW_THREADS if has_slow_float64(arch) else THREADS
    # Moments in float64 take many registers for each column.
    vector = layout.vector if sums.exact or sums.pairs else min(layout.vector, 2)
    check_countable(layout.sizes, ceil_div(layout.sizes.rows, HEIGHT) * layout.sizes.cols // vector)
    packs = frames.dtype in (torch.uint8, torch.bool) and vector >= 4 and not layout.paired
    box_stride, step = boxes.strides[-2:]
    arguments = dict(
        sizes=layout.sizes,
        strides=layout.frames,
        out_strides=layout.out,
        count=boxes.shape[-2],
        box_stride=box_stride,
        to_top=0 if layout.transposed else step,
        to_left=step if layout.transposed else 0,
        to_end=2 * step,
        correction=correction,
        SUMS=sums,
        CONFIG=UnitConfig(threads, threads, vector, HEIGHT, layout.paired, False, packs),
        ARCH=arch,
    )
    launch = Launch(reduce_boxes, outs[0].numel(), arguments, threads // WARP)
    return lambda *tensors: launch.run(tensors)


def plan_box_stats(frames: TensorSpec, boxes: TensorSpec, correction: int) -> Run:
    """`run(outs, frames, boxes)`."""
    batch = frames.shape[:-2]
    out = frames.new_empty((*batch, boxes.shape[0]), torch.int64)
    for_each_frame = TensorSpec(
        (*batch, *boxes.shape), (*[0] * len(batch), *boxes.strides), boxes.dtype, boxes.device
    )
    run = _plan(correction, frames, for_each_frame, *[out] * 5)
    return lambda outs, frames, boxes: run(frames, boxes, *outs)

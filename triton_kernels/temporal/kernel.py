"""The one kernel behind sums, running means, statistics and window means over time.

A program takes a block of pixels through all the frames. Where there are too few pixels to fill
the GPU, time is split into parts. Each part has programs of its own, which write to scratch, and a
second launch merges the parts.
"""

from typing import NamedTuple

import triton.language as tl

from ..common.launch import await_earlier_kernels, kernel, whole_vectors
from .loads import PixelBlock, StridedView, aligned, locate
from .pixel_moments import merge_parts, partial_fields, sum_moments, write_moments
from .sums import add_up, chain_blends
from .windows import join_spans, slide


class OutPointers(NamedTuple):
    """A total and perhaps its count, the fields of `Stats`, or those of `Moments`."""

    first: tl.tensor
    second: tl.tensor
    third: tl.tensor
    fourth: tl.tensor
    fifth: tl.tensor
    sixth: tl.tensor


class Offsets(NamedTuple):
    """Where this launch starts in each tensor."""

    frames: tl.int64
    mask: tl.int64
    out: tl.int64


class StackStrides(NamedTuple):
    time: tl.int64
    outer: tl.int64
    rows: tl.int64
    cols: tl.int64
    channels: tl.int64


class StackSizes(NamedTuple):
    length: tl.int64  # frames, or windows
    outers: tl.int64
    height: tl.int64
    width: tl.int64
    part_length: tl.int64
    outer_blocks: tl.uint32
    row_blocks: tl.uint32
    col_blocks: tl.uint32


class TaskSettings(NamedTuple):
    """Each task uses only some of these."""

    field_size: tl.int64 = 0  # values in each array of the scratch for moments
    window: tl.int64 = 0
    correction: tl.int64 = 0
    fits_float32: tl.int32 = 0  # whether float32 holds every sum exactly


@kernel
def reduce_over_time(
    frames: tl.tensor,
    mask: tl.tensor,
    shifts: tl.tensor,
    scratch: tl.tensor,
    outs: OutPointers,
    alpha_bits: tl.int64,
    starts: Offsets,
    sizes: StackSizes,
    frame_strides: StackStrides,
    mask_strides: StackStrides,
    out_strides: StackStrides,
    settings: TaskSettings,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.uint32)
    band = program // sizes.col_blocks.to(tl.uint32)
    plane = band // sizes.row_blocks.to(tl.uint32)
    part = (plane // sizes.outer_blocks.to(tl.uint32)).to(tl.int64)
    block = PixelBlock(
        plane.to(tl.int64) - part * sizes.outers,
        (band - plane * sizes.row_blocks.to(tl.uint32)).to(tl.int64) * CONFIG.rows,
        (program - band * sizes.col_blocks.to(tl.uint32)).to(tl.int64) * CONFIG.cols,
        sizes.outers.to(tl.int64),
        sizes.height.to(tl.int64),
        sizes.width.to(tl.int64),
    )
    view = StridedView(starts.frames, *frame_strides)
    stack = frames, view, mask, StridedView(starts.mask, *mask_strides), shifts
    first = part * sizes.part_length
    last = tl.minimum(first + sizes.part_length, sizes.length)
    out_view = StridedView(starts.out, *out_strides)
    offsets, live = locate(out_view, block, CONFIG, CONFIG.out_along, CONFIG.out_vector)
    if CONFIG.partial:
        offsets += whole_vectors(part * out_view.time, CONFIG.out_vector)

    await_earlier_kernels(ARCH)
    if CONFIG.task == "sum" or (CONFIG.task == "add" or CONFIG.task == "blend"):
        target = outs.first, outs.second, offsets, live
        add_up(stack, block, first, last, target, alpha_bits, settings.fits_float32, CONFIG)
    elif CONFIG.task == "chain":
        target = outs.first + offsets, live
        chain_blends(frames, scratch, view, block, last, target, alpha_bits, CONFIG)
    elif CONFIG.task == "slide" or CONFIG.task == "spans":
        target = aligned(outs.first, CONFIG.out_vector) + offsets, live, out_view.time
        if CONFIG.task == "slide":
            slide(frames, view, block, first, last, settings.window, target, CONFIG)
        else:
            join_spans(frames, view, block, first, last, settings.window, target, scratch, CONFIG)
    else:
        if scratch is not None:
            fields = partial_fields(scratch, settings.field_size, frames.dtype.element_ty, CONFIG)
        if scratch is not None and not CONFIG.partial:
            sums = merge_parts(fields, view, block, last, CONFIG)
        else:
            sums = sum_moments(stack, block, first, last, CONFIG)
        target = fields if CONFIG.partial else outs
        write_moments(
            sums, target, offsets, live, settings.correction, settings.fits_float32, CONFIG, ARCH
        )

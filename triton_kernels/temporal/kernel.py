"""The kernel that takes a block of pixels through time, for every accumulation job.

Where there are too few pixels to fill the GPU, time is cut into *parts*. Each has programs of its
own that write to scratch, and a second launch walks through the parts.
"""

import triton.language as tl

from ..common.launch import await_earlier_kernels, kernel, whole_vectors
from .loads import Block, aligned, locate
from .pixel_moments import deliver, measure, merge_parts, partial_fields
from .sums import add_up, chain_blends
from .windows import join_spans, slide


@kernel
def walk_stack(
    frames: tl.tensor,
    mask: tl.tensor,
    shifts: tl.tensor,
    scratch: tl.tensor,
    out0: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    out3: tl.tensor,
    out4: tl.tensor,
    out5: tl.tensor,
    alpha_bits: tl.int64,
    frames_offset: tl.int64,
    mask_offset: tl.int64,
    out_offset: tl.int64,
    length: tl.int64,
    outers: tl.int64,
    height: tl.int64,
    width: tl.int64,
    part_length: tl.int64,
    outer_blocks: tl.uint32,
    row_blocks: tl.uint32,
    col_blocks: tl.uint32,
    frames_time: tl.int64,
    frames_outer: tl.int64,
    frames_rows: tl.int64,
    frames_cols: tl.int64,
    frames_channels: tl.int64,
    mask_time: tl.int64,
    mask_outer: tl.int64,
    mask_rows: tl.int64,
    mask_cols: tl.int64,
    mask_channels: tl.int64,
    out_time: tl.int64,
    out_outer: tl.int64,
    out_rows: tl.int64,
    out_cols: tl.int64,
    out_channels: tl.int64,
    field_size: tl.int64,
    window: tl.int64,
    correction: tl.int64,
    fits_float32: tl.int32,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.uint32)
    band = program // col_blocks.to(tl.uint32)
    plane = band // row_blocks.to(tl.uint32)
    part = (plane // outer_blocks.to(tl.uint32)).to(tl.int64)
    block = Block(
        plane.to(tl.int64) - part * outers,
        (band - plane * row_blocks.to(tl.uint32)).to(tl.int64) * FORM.rows,
        (program - band * col_blocks.to(tl.uint32)).to(tl.int64) * FORM.cols,
        outers.to(tl.int64),
        height.to(tl.int64),
        width.to(tl.int64),
    )
    view = frames_offset, frames_time, frames_outer, frames_rows, frames_cols, frames_channels
    mask_view = mask_offset, mask_time, mask_outer, mask_rows, mask_cols, mask_channels
    out_view = out_offset, out_time, out_outer, out_rows, out_cols, out_channels
    stack = frames, view, mask, mask_view, shifts
    first = part * part_length
    last = tl.minimum(first + part_length, length)
    offsets, live = locate(out_view, block, FORM, FORM.out_along, FORM.out_vector)
    if FORM.partial:
        offsets += whole_vectors(part * out_time, FORM.out_vector)

    await_earlier_kernels(ARCH)
    if FORM.job == "sum" or (FORM.job == "add" or FORM.job == "blend"):
        target = out0, out1, offsets, live
        add_up(stack, block, first, last, target, alpha_bits, fits_float32, FORM)
    elif FORM.job == "chain":
        chain_blends(frames, scratch, view, block, last, (out0 + offsets, live), alpha_bits, FORM)
    elif FORM.job == "slide" or FORM.job == "spans":
        target = aligned(out0, FORM.out_vector) + offsets, live, out_time
        if FORM.job == "slide":
            slide(frames, view, block, first, last, window, target, FORM)
        else:
            join_spans(frames, view, block, first, last, window, target, scratch, FORM)
    else:
        outs = out0, out1, out2, out3, out4, out5
        if scratch is not None:
            fields = partial_fields(scratch, field_size, frames.dtype.element_ty, FORM)
        if scratch is not None and not FORM.partial:
            sums = merge_parts(fields, view, block, last, FORM)
        else:
            sums = measure(stack, block, first, last, FORM)
        if FORM.partial:
            outs = fields
        deliver(sums, outs, offsets, live, correction, fits_float32, FORM)

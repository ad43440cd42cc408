"""Plans for the accumulation ops. `cpu_kernels.accumulation` has the same four planners.

A planner looks at how its tensors lie: frames are `(T, ...)`, and a mask has their shape. The plan
then serves any tensors that lie the same way, and uses only their addresses.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchframes.core.layout import (
    LONGEST_NARROW_SUM,
    WIDEST_LOAD,
    Dim,
    TensorSpec,
    ceil_div,
    sums_exactly,
)

from ..common.launch import Launch, as_constants, describe_device, float_bits
from .config import Job, Memory, Shape, choose_form, count_blocks
from .dims import FRAMES, MASK, OUT, UNSHIFTED, Walk, describe_stack
from .kernel import walk_stack
from .tuning import MERGE_SHAPE, choose_part_length, choose_shape, with_groups_as_rows

Tensors = Sequence[Tensor | None]

LONGEST_QUICK_WINDOW = 2**22 - 1  # see `stack_windows._write_mean`
NO_OUTS = (None,) * 6
TENSORS = FRAMES, MASK, OUT


def _describe(
    name: str,
    outs: Sequence[TensorSpec | None],
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
) -> Job:
    given = {FRAMES: [frames], OUT: [out for out in outs if out is not None]}
    if mask is not None:
        given[MASK] = [mask]
    memories = {
        role: tuple(Memory(tensor.itemsize, tensor.address, tensor.ragged) for tensor in tensors)
        for role, tensors in given.items()
    }
    walk = describe_stack(frames, mask, given[OUT][0], shifted)
    return Job(name, walk, frames.dtype, memories, describe_device(frames.device))


class _Step:
    """One kernel, and its offsets for each index of the walk's extra dimensions."""

    def __init__(self, job: Job, shape: Shape, part_length: int, **integers: int) -> None:
        walk, blocks = job.walk, count_blocks(job, shape)
        length = walk.time.size - max(0, job.window - 1)
        self.form = choose_form(job, shape)
        self.starts = [
            [sum(i * dim[t] for i, dim in zip(index, walk.extra, strict=True)) for t in TENSORS]
            for index in itertools.product(*(range(dim.size) for dim in walk.extra))
        ]
        arguments = dict(
            dict.fromkeys(("alpha_bits", "frames_offset", "mask_offset", "out_offset"), 0),
            **dict(zip(("outer_blocks", "row_blocks", "col_blocks"), blocks, strict=True)),
            **{
                f"{Dim._fields[tensor]}_{name}": dim[tensor]
                for tensor in TENSORS
                for name, dim in zip(Walk._fields, walk.dims, strict=False)
            },
            **{"field_size": 0, "correction": 0, "fits_float32": 0, **integers},
            length=length,
            outers=walk.outer.size,
            height=walk.rows.size,
            width=walk.width,
            part_length=part_length,
            window=job.window,
            FORM=as_constants(self.form),
            ARCH=job.device.arch,
        )
        programs = math.prod(blocks) * ceil_div(length, part_length)
        registers = None if job.wide else shape.registers
        self.launch = Launch(walk_stack, programs, arguments, shape.warps, registers, job.checked)


def _through_scratch(job: Job, parts: int, itemsize: int) -> tuple[Job, Job, int]:
    """The job that writes each part to scratch, the one that reads them, and scratch's length."""
    walk, scratch = job.walk, (Memory(itemsize, 0, False),)
    pitch = ceil_div(walk.width, WIDEST_LOAD) * WIDEST_LOAD
    plane = walk.rows.size * pitch
    strides = walk.outer.size * plane, plane, pitch, walk.channels.size, 1
    reading = walk.with_strides(FRAMES, strides).with_strides(MASK, [0] * len(strides))
    reading = reading._replace(
        time=reading.time._replace(size=parts), shifts=(UNSHIFTED, UNSHIFTED, UNSHIFTED)
    )
    writing = walk.with_strides(OUT, strides)
    return (
        job._replace(walk=writing, memories={**job.memories, OUT: scratch}, partial=True),
        job._replace(walk=reading, memories={FRAMES: scratch, OUT: job.memories[OUT]}),
        parts * strides[0],
    )


def _describe_addition(
    total: TensorSpec,
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
    blend: bool,
    checked: bool,
) -> Job:
    exact = sums_exactly(frames.dtype)
    name = "blend" if blend else "add" if total.dtype.is_floating_point and not exact else "sum"
    job = _describe(name, [total], frames, mask, shifted)
    if name != "sum":
        return job
    may_wrap = not (checked or total.dtype.is_floating_point) and total.itemsize <= 4
    wide = not may_wrap and (not exact or frames.shape[0] > LONGEST_NARROW_SUM)
    return job._replace(wide=wide, checked=checked)


def plan_add(
    total: TensorSpec,
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
    blend: bool,
    checked: bool,
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], None]:
    """Add frames to `total`, or blend them into it. If `checked`, overflow fails an assertion."""
    job = _describe_addition(total, frames, mask, shifted, blend, checked)
    shape = choose_shape(job)
    part_length = choose_part_length(job, shape, frames.shape[0])
    parts, rest = ceil_div(frames.shape[0], part_length), NO_OUTS[1:]
    fits = int(job.fits_float32(frames.shape[0]))
    if parts == 1:
        whole = _Step(job, shape, part_length, fits_float32=fits)

        def run(
            total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None, alpha: float
        ) -> None:
            for start in whole.starts:
                whole.launch.run(
                    (frames, mask, shifts, None, total, *rest), (float_bits(alpha), *start)
                )

        return run

    wide = job.wide and (part_length > LONGEST_NARROW_SUM or not sums_exactly(job.dtype))
    dtype = total.dtype if job.name != "sum" else torch.int64 if wide else torch.int32
    writing, reading, size = _through_scratch(job, parts, dtype.itemsize)
    reading = reading._replace(name="chain" if blend else job.name, dtype=dtype)
    # Scratch holds the sum of any part, unless the frames are int64 themselves.
    writing = writing._replace(wide=wide, checked=checked and frames.dtype is torch.int64)
    first = _Step(writing, shape, part_length)
    second = _Step(reading, MERGE_SHAPE, parts, fits_float32=fits)

    def run_in_parts(
        total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None, alpha: float
    ) -> None:
        sums = total.new_empty(size, dtype=dtype)
        counts = torch.empty_like(sums) if blend else None
        log_fade = float_bits(math.log1p(-alpha) if alpha < 1 else -math.inf)
        for start, merge_start in zip(first.starts, second.starts, strict=True):
            tensors = frames, mask, shifts, None, sums, counts, *rest[1:]
            first.launch.run(tensors, (float_bits(alpha), *start))
            second.launch.run((sums, None, None, counts, total, *rest), (log_fade, *merge_start))

    return run_in_parts


def _partial_bytes(job: Job) -> int:
    """The scratch for one element of one part, as `stack_moments.partial_fields` cuts it."""
    counter, itemsize = 8 if job.wide else 4, job.dtype.itemsize
    if sums_exactly(job.dtype):
        return 2 * counter + (counter if itemsize == 1 else 8) + 2 * itemsize
    return counter + 8 * (2 + job.pivots) + 2 * itemsize


def _plan_moments(
    job: Job, correction: int = 0
) -> Callable[[Tensors, Tensor, Tensor | None, Tensor | None], None]:
    length, shape = job.walk.time.size, choose_shape(job)
    part_length = choose_part_length(job, shape, length)
    parts = ceil_div(length, part_length)
    job = job._replace(wide=part_length > LONGEST_NARROW_SUM)
    ending = dict(correction=correction, fits_float32=int(job.fits_float32(length)))
    if parts == 1:
        whole = _Step(job, shape, length, **ending)

        def run(outs: Tensors, frames: Tensor, mask: Tensor | None, shifts: Tensor | None) -> None:
            for start in whole.starts:
                whole.launch.run((frames, mask, shifts, None, *outs), (0, *start))

        return run

    writing, reading, size = _through_scratch(job, parts, job.dtype.itemsize)
    first = _Step(writing, shape, part_length, field_size=size)
    second = _Step(reading, MERGE_SHAPE, parts, field_size=size, **ending)
    nbytes = size * _partial_bytes(job)

    def run_in_parts(
        outs: Tensors, frames: Tensor, mask: Tensor | None, shifts: Tensor | None
    ) -> None:
        scratch = frames.new_empty(nbytes, dtype=torch.uint8)
        for start, merge_start in zip(first.starts, second.starts, strict=True):
            first.launch.run((frames, mask, shifts, scratch, *NO_OUTS), (0, *start))
            second.launch.run((frames, None, None, scratch, *outs), (0, *merge_start))

    return run_in_parts


def plan_moments(
    state: Sequence[TensorSpec | None], frames: TensorSpec, mask: TensorSpec | None, shifted: bool
) -> Callable[[Tensors, Tensor, Tensor | None, Tensor | None], None]:
    """Add frames to those fields of `moments.Moments` that `state` keeps, all with one layout."""
    job = _describe("moments", state, frames, mask, shifted)
    return _plan_moments(job._replace(pivots=state[1] is not None))


def plan_stats(
    outs: Sequence[TensorSpec], frames: TensorSpec, mask: TensorSpec | None, correction: int
) -> Callable[[Sequence[Tensor], Tensor, Tensor | None], None]:
    """Fill `(mean, std, min, max, count)`, which all have the same strides."""
    job = _describe("stats", outs, frames, mask, False)
    run = _plan_moments(job._replace(pivots=not sums_exactly(frames.dtype)), correction)
    return lambda outs, frames, mask: run((*outs, None), frames, mask, None)


def plan_window_mean(
    out: TensorSpec, frames: TensorSpec, size: int
) -> Callable[[Tensor, Tensor], None]:
    job = _describe("slide" if sums_exactly(frames.dtype) else "spans", [out], frames, None, False)
    is_single = frames.dtype.is_floating_point and frames.itemsize < 8
    narrow = (is_single or job.fits_float32(size)) and size <= LONGEST_QUICK_WINDOW
    job = job._replace(window=size, wide=not narrow)
    job = with_groups_as_rows(job) if job.name == "spans" else job
    shape = choose_shape(job)
    step = _Step(job, shape, choose_part_length(job, shape, out.shape[0]))
    slots = step.launch.programs * step.form.rows * step.form.cols
    slots *= 1 if job.rows_are_groups else ceil_div(size, shape.unroll)
    has_groups = job.name == "spans" and size > shape.unroll

    def run(out: Tensor, frames: Tensor) -> None:
        scratch = frames.new_empty(slots, dtype=torch.float64) if has_groups else None
        for start in step.starts:
            step.launch.run((frames, None, None, scratch, out, *NO_OUTS[1:]), (0, *start))

    return run

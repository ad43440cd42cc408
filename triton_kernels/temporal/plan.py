"""Plans the launches of the ops over time. `cpu_kernels.temporal` has the same four planners.

A planner takes the specs of its tensors: frames are `(T, ...)`, and a mask has their shape. It
returns a function that takes any tensors with those specs.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchframes.core.layout import (
    LONGEST_NARROW_SUM,
    WIDEST_LOAD,
    TensorSpec,
    ceil_div,
    sums_exactly,
)

from ..common.launch import Launch, describe_device, float_bits, new_scratch
from .config import Alignment, TemporalProblem, TemporalTuning, choose_config, count_blocks
from .dims import FRAMES, MASK, OUT, UNSHIFTED, describe_stack
from .kernel import Offsets, StackSizes, StackStrides, TaskSettings, reduce_over_time
from .tuning import (
    MERGE_TUNING,
    SUM_MERGE_TUNING,
    choose_part_length,
    choose_tuning,
    with_groups_as_rows,
)

Tensors = Sequence[Tensor | None]

LONGEST_QUICK_WINDOW = 2**22 - 1  # see `windows._write_mean`
NO_OUTS = (None,) * 6
TENSORS = FRAMES, MASK, OUT


def _describe(
    name: str,
    outs: Sequence[TensorSpec | None],
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
) -> TemporalProblem:
    given = {FRAMES: [frames], OUT: [out for out in outs if out is not None]}
    if mask is not None:
        given[MASK] = [mask]
    alignments = {
        role: tuple(Alignment(tensor.itemsize, tensor.address, tensor.ragged) for tensor in tensors)
        for role, tensors in given.items()
    }
    stack = describe_stack(frames, mask, given[OUT][0], shifted)
    return TemporalProblem(name, stack, frames.dtype, alignments, describe_device(frames.device))


class TemporalLaunch:
    """One kernel, and where it starts for each index of the stack's extra dimensions."""

    def __init__(
        self, problem: TemporalProblem, tuning: TemporalTuning, part_length: int, **settings: int
    ) -> None:
        stack, blocks = problem.stack, count_blocks(problem, tuning)
        length = stack.time.size - max(0, problem.window - 1)
        self.config = choose_config(problem, tuning)
        self.starts = [
            [sum(i * dim[t] for i, dim in zip(index, stack.extra, strict=True)) for t in TENSORS]
            for index in itertools.product(*(range(dim.size) for dim in stack.extra))
        ]
        strides = [StackStrides(*(dim[tensor] for dim in stack.dims)) for tensor in TENSORS]
        sizes = length, stack.outer.size, stack.rows.size, stack.width, part_length
        arguments = dict(
            alpha_bits=0,
            starts=Offsets(0, 0, 0),
            sizes=StackSizes(*sizes, *blocks),
            frame_strides=strides[0],
            mask_strides=strides[1],
            out_strides=strides[2],
            settings=TaskSettings(window=problem.window, **settings),
            CONFIG=self.config,
            ARCH=problem.device.arch,
        )
        programs = math.prod(blocks) * ceil_div(length, part_length)
        registers = tuning.wide_registers if problem.wide else tuning.registers
        self.launch = Launch(
            reduce_over_time, programs, arguments, tuning.warps, registers, problem.checked
        )


def _through_scratch(
    problem: TemporalProblem, parts: int, itemsize: int
) -> tuple[TemporalProblem, TemporalProblem, int]:
    """The problem that writes parts to scratch, the one that merges them, and scratch's length."""
    stack, scratch = problem.stack, (Alignment(itemsize, 0, False),)
    pitch = ceil_div(stack.width, WIDEST_LOAD) * WIDEST_LOAD
    plane = stack.rows.size * pitch
    strides = stack.outer.size * plane, plane, pitch, stack.channels.size, 1
    reading = stack.with_strides(FRAMES, strides).with_strides(MASK, [0] * len(strides))
    reading = reading._replace(
        time=reading.time._replace(size=parts), shifts=(UNSHIFTED, UNSHIFTED, UNSHIFTED)
    )
    writing = stack.with_strides(OUT, strides)
    return (
        problem._replace(
            stack=writing, alignments={**problem.alignments, OUT: scratch}, partial=True
        ),
        problem._replace(stack=reading, alignments={FRAMES: scratch, OUT: problem.alignments[OUT]}),
        parts * strides[0],
    )


def _describe_addition(
    total: TensorSpec,
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
    blend: bool,
    checked: bool,
) -> TemporalProblem:
    exact = sums_exactly(frames.dtype)
    name = "blend" if blend else "add" if total.dtype.is_floating_point and not exact else "sum"
    problem = _describe(name, [total], frames, mask, shifted)
    if name != "sum":
        return problem
    may_wrap = not (checked or total.dtype.is_floating_point) and total.itemsize <= 4
    wide = not may_wrap and (not exact or frames.shape[0] > LONGEST_NARROW_SUM)
    return problem._replace(wide=wide, checked=checked)


def plan_add(
    total: TensorSpec,
    frames: TensorSpec,
    mask: TensorSpec | None,
    shifted: bool,
    blend: bool,
    checked: bool,
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], None]:
    """Add frames to `total`, or blend them into it. If `checked`, overflow fails an assertion."""
    problem = _describe_addition(total, frames, mask, shifted, blend, checked)
    tuning = choose_tuning(problem)
    part_length = choose_part_length(problem, tuning, frames.shape[0])
    parts, rest = ceil_div(frames.shape[0], part_length), NO_OUTS[1:]
    fits = int(problem.fits_float32(frames.shape[0]))
    if parts == 1:
        whole = TemporalLaunch(problem, tuning, part_length, fits_float32=fits)

        def run(
            total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None, alpha: float
        ) -> None:
            for start in whole.starts:
                whole.launch.run(
                    (frames, mask, shifts, None, total, *rest), (float_bits(alpha), *start)
                )

        return run

    wide = problem.wide and (part_length > LONGEST_NARROW_SUM or not sums_exactly(problem.dtype))
    dtype = total.dtype if problem.task != "sum" else torch.int64 if wide else torch.int32
    writing, reading, size = _through_scratch(problem, parts, dtype.itemsize)
    reading = reading._replace(task="chain" if blend else problem.task, dtype=dtype)
    # Scratch holds the sum of any part, unless the frames are int64 themselves.
    writing = writing._replace(wide=wide, checked=checked and frames.dtype is torch.int64)
    first = TemporalLaunch(writing, tuning, part_length)
    merging = SUM_MERGE_TUNING if problem.task == "sum" else MERGE_TUNING
    second = TemporalLaunch(reading, merging, parts, fits_float32=fits)

    def run_in_parts(
        total: Tensor, frames: Tensor, mask: Tensor | None, shifts: Tensor | None, alpha: float
    ) -> None:
        sums = new_scratch(total, size, dtype)
        counts = new_scratch(total, size, dtype) if blend else None
        log_fade = float_bits(math.log1p(-alpha) if alpha < 1 else -math.inf)
        for start, merge_start in zip(first.starts, second.starts, strict=True):
            tensors = frames, mask, shifts, None, sums, counts, *rest[1:]
            first.launch.run(tensors, (float_bits(alpha), *start))
            second.launch.run((sums, None, None, counts, total, *rest), (log_fade, *merge_start))

    return run_in_parts


def _partial_bytes(problem: TemporalProblem) -> int:
    """The scratch for one element of one part, as `pixel_moments.partial_fields` cuts it."""
    counter, itemsize = 8 if problem.wide else 4, problem.dtype.itemsize
    if sums_exactly(problem.dtype):
        return 2 * counter + (counter if itemsize == 1 else 8) + 2 * itemsize
    return counter + 8 * (2 + problem.pivots) + 2 * itemsize


def _plan_moments(
    problem: TemporalProblem, correction: int = 0
) -> Callable[[Tensors, Tensor, Tensor | None, Tensor | None], None]:
    length, tuning = problem.stack.time.size, choose_tuning(problem)
    part_length = choose_part_length(problem, tuning, length)
    parts = ceil_div(length, part_length)
    problem = problem._replace(wide=part_length > LONGEST_NARROW_SUM)
    ending = dict(correction=correction, fits_float32=int(problem.fits_float32(length)))
    if parts == 1:
        whole = TemporalLaunch(problem, tuning, length, **ending)

        def run(outs: Tensors, frames: Tensor, mask: Tensor | None, shifts: Tensor | None) -> None:
            for start in whole.starts:
                whole.launch.run((frames, mask, shifts, None, *outs), (0, *start))

        return run

    writing, reading, size = _through_scratch(problem, parts, problem.dtype.itemsize)
    first = TemporalLaunch(writing, tuning, part_length, field_size=size)
    second = TemporalLaunch(reading, MERGE_TUNING, parts, field_size=size, **ending)
    nbytes = size * _partial_bytes(problem)

    def run_in_parts(
        outs: Tensors, frames: Tensor, mask: Tensor | None, shifts: Tensor | None
    ) -> None:
        scratch = new_scratch(frames, nbytes, torch.uint8)
        for start, merge_start in zip(first.starts, second.starts, strict=True):
            first.launch.run((frames, mask, shifts, scratch, *NO_OUTS), (0, *start))
            second.launch.run((frames, None, None, scratch, *outs), (0, *merge_start))

    return run_in_parts


def plan_moments(
    state: Sequence[TensorSpec | None], frames: TensorSpec, mask: TensorSpec | None, shifted: bool
) -> Callable[[Tensors, Tensor, Tensor | None, Tensor | None], None]:
    """Add frames to those fields of `moments.Moments` that `state` keeps, all with one layout."""
    problem = _describe("moments", state, frames, mask, shifted)
    return _plan_moments(problem._replace(pivots=state[1] is not None))


def plan_stats(
    outs: Sequence[TensorSpec], frames: TensorSpec, mask: TensorSpec | None, correction: int
) -> Callable[[Sequence[Tensor], Tensor, Tensor | None], None]:
    """Fill `(mean, std, min, max, count)`, which all have the same strides."""
    problem = _describe("stats", outs, frames, mask, False)
    run = _plan_moments(problem._replace(pivots=not sums_exactly(frames.dtype)), correction)
    return lambda outs, frames, mask: run((*outs, None), frames, mask, None)


def plan_window_mean(
    out: TensorSpec, frames: TensorSpec, size: int
) -> Callable[[Tensor, Tensor], None]:
    problem = _describe(
        "slide" if sums_exactly(frames.dtype) else "spans", [out], frames, None, False
    )
    is_single = frames.dtype.is_floating_point and frames.itemsize < 8
    narrow = (is_single or problem.fits_float32(size)) and size <= LONGEST_QUICK_WINDOW
    problem = problem._replace(window=size, wide=not narrow)
    problem = with_groups_as_rows(problem) if problem.task == "spans" else problem
    tuning = choose_tuning(problem)
    step = TemporalLaunch(problem, tuning, choose_part_length(problem, tuning, out.shape[0]))
    slots = step.launch.programs * step.config.rows * step.config.cols
    slots *= 1 if problem.rows_are_groups else ceil_div(size, tuning.unroll)
    has_groups = problem.task == "spans" and size > tuning.unroll

    def run(out: Tensor, frames: Tensor) -> None:
        scratch = new_scratch(frames, slots, torch.float64) if has_groups else None
        for start in step.starts:
            step.launch.run((frames, None, None, scratch, out, *NO_OUTS[1:]), (0, *start))

    return run

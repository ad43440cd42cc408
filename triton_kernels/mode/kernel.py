"""The mode filter's kernel and plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from torchframes.core.layout import (
    TensorSpec,
    ceil_div,
    is_transposed,
    merge_dims,
    power_of_two,
    stack_dims,
    value_range,
)

from ..common.launch import await_earlier_kernels, describe_device, kernel
from ..common.planes import PlaneLaunch, own_block, plane_start
from .voting import count_labels, slide_windows, sort_windows

COUNTED, SLIDING = tl.constexpr(-1), tl.constexpr(-2)


@dataclass(frozen=True)
class ModeKernelConfig:
    """Everything but the dtype that the kernel is compiled for."""

    radius: int  # of windows that are sorted, or else COUNTED or SLIDING
    rows: int
    cols: int
    slots: int  # a power of two, with room for the values that a thread sorts
    dense: bool  # whether a row's pixels are next to each other
    ignores: bool
    has_minimum: bool
    lowest: int
    highest: int  # 1 for bools, which are read as bytes, of which any but 0 is true


class ModeTuning(NamedTuple):
    radius: int
    rows: int
    cols: int
    warps: int
    registers: int | None = None


@kernel
def filter_frames(
    out: tl.tensor,
    frames: tl.tensor,
    frames_offset: tl.int64,
    out_offset: tl.int64,
    blocks: tl.uint32,
    inners: tl.uint32,
    col_blocks: tl.uint32,
    radius: tl.int32,
    min_count: tl.int32,
    voting_bits: tl.int64,
    ignore: tl.int64,
    height: tl.int64,
    width: tl.int64,
    frames_outer: tl.int64,
    frames_inner: tl.int64,
    frames_rows: tl.int64,
    frames_cols: tl.int64,
    out_outer: tl.int64,
    out_inner: tl.int64,
    out_rows: tl.int64,
    out_cols: tl.int64,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    block, plane = own_block(blocks, inners)
    band = block // col_blocks.to(tl.uint32)
    top = band.to(tl.int64) * CONFIG.rows
    left = (block - band * col_blocks.to(tl.uint32)).to(tl.int64) * CONFIG.cols
    frames += plane_start(plane, frames_offset, frames_outer, frames_inner)
    frame = frames, height, width, frames_rows, 1 if CONFIG.dense else frames_cols
    target = out + plane_start(plane, out_offset, out_outer, out_inner), out_rows, out_cols
    rules = voting_bits, min_count, ignore

    await_earlier_kernels(ARCH)
    if CONFIG.radius == COUNTED:
        count_labels(frame, target, top, left, radius, rules, CONFIG)
    elif CONFIG.radius == SLIDING:
        slide_windows(frame, target, top, left, radius, rules, CONFIG)
    else:
        sort_windows(frame, target, top, left, rules, CONFIG)


def choose_tuning(radius: int, itemsize: int, arch: int) -> ModeTuning:
    if radius <= (2 if itemsize == 8 else 3):  # sorting more is slow to run and to compile
        return ModeTuning(radius, 4 if radius < 3 and itemsize < 8 else 2, 128, 4)
    side = max(16, power_of_two(2 * radius))
    # Except on an H100, the matrices leave too few registers for wide labels.
    # On sm_120 they do for all labels.
    is_cramped = arch not in (0, 90) and (itemsize >= 4 or arch >= 120)
    if arch == 75 or (is_cramped and side == 64):  # on sm_75 Triton does not use tensor cores
        rows = min(side, 32) // (4 if itemsize == 8 else 2)  # at most twice the radius
        return ModeTuning(SLIDING.value, rows, 3 * side, side // 8)
    budget = 128 if side == 32 and not is_cramped and arch < 100 else None
    return ModeTuning(COUNTED.value, side, side, {16: 1, 32: 4, 64: 8}[side], budget)


def plan_mode_filter(
    frames: TensorSpec, radius: int, bitshift: int, min_count: int, ignore: int | None
) -> Callable[[Tensor, Tensor], None]:
    """`run(out, frames)` fills a contiguous `out` of the frames' shape and dtype."""
    *batch, rows, cols = stack_dims(frames, None, frames.new_empty(frames.shape, frames.dtype))
    if is_transposed(rows, cols):
        rows, cols = cols, rows
    radius = min(radius, max(rows.size, cols.size) - 1)
    arch = describe_device(frames.device).arch
    tuning = choose_tuning(radius, frames.itemsize, arch)
    options = cols.frames == 1, ignore is not None, min_count > 1
    side = 2 * max(0, tuning.radius) + 1
    slots = power_of_two((tuning.rows + side - 1) * side)
    config = ModeKernelConfig(*tuning[:3], slots, *options, *map(int, value_range(frames.dtype)))
    col_blocks = ceil_div(cols.size, tuning.cols)
    arguments = {
        "col_blocks": col_blocks,
        "radius": radius,
        "min_count": min_count,
        "voting_bits": -1 << bitshift,
        "ignore": ignore or 0,
        "height": rows.size,
        "width": cols.size,
        "frames_rows": rows.frames,
        "frames_cols": cols.frames,
        "out_rows": rows.out,
        "out_cols": cols.out,
        "CONFIG": config,
        "ARCH": arch,
    }
    blocks = col_blocks * ceil_div(rows.size, tuning.rows)
    return PlaneLaunch(filter_frames, merge_dims(batch), blocks, arguments, *tuning[3:]).run

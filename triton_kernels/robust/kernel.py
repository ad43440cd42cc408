"""The kernel and the plans of the median, quantiles and the clipped mean.

A thread sorts a short series of values in its registers. A long series is bisected instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from torchframes.core.layout import (
    UNIT,
    WARP,
    TensorSpec,
    ceil_div,
    largest_step,
    merge_dims,
    power_of_two,
    relative_rounding,
    stack_dims,
    sums_exactly,
    value_range,
)

from ..common.float_pairs import uses_pairs
from ..common.launch import await_earlier_kernels, describe_device, float_bits, from_bits, kernel
from ..common.planes import PlaneLaunch, own_block, plane_start
from .bisection import bisected_clipped_mean, bisected_median
from .in_registers import sorted_clipped_mean, sorted_median

Run = Callable[[Tensor, Tensor, Tensor | None], None]

LONGEST_EXACT = 32  # up to this many frames, each length has a kernel of its own
SORTED_BYTES = 256  # that a thread can sort in its registers
HELD_BYTES = 128  # of keys that a thread keeps in registers while it bisects
MOST_SLOTS = 1024


@dataclass(frozen=True)
class RobustKernelConfig:
    """Everything but the dtype that the kernel is compiled for."""

    clips: bool
    is_quantile: bool
    deviation: str  # "std", "mad", or "step" for a MAD that the data's step replaces where it is 0
    rounding: float  # see `relative_rounding`
    largest_step: float
    pixels: int
    slots: int  # frames that are read at a time
    sorted: int  # how many of those are sorted, or 0 to bisect
    halvings: int  # steps of a binary search among the sorted values
    is_full: bool  # whether there are just that many frames
    streams: bool  # whether there are more frames than slots
    masked: bool
    narrow: bool  # whether the values have 16 bits or fewer, and so are summed as integers
    in_float32: bool  # whether sorted values are clipped in float32 where that is sure to be right
    knows_rank: bool  # whether the plan gives the results of `rank_of` in place of the quantile
    highest: float  # 1 for bools, which are read as bytes, of which any but 0 is true


class RobustTuning(NamedTuple):
    pixels: int
    slots: int
    sorted: int
    warps: int
    registers: int | None = None


@kernel
def reduce_series(
    out: tl.tensor,
    frames: tl.tensor,
    mask: tl.tensor,
    frames_offset: tl.int64,
    mask_offset: tl.int64,
    out_offset: tl.int64,
    blocks: tl.uint32,
    inners: tl.uint32,
    number_bits: tl.int64,
    iterations: tl.int32,
    rank: tl.int32,
    length: tl.int32,
    width: tl.int64,
    frames_time: tl.int64,
    frames_outer: tl.int64,
    frames_inner: tl.int64,
    frames_cols: tl.int64,
    mask_time: tl.int64,
    mask_outer: tl.int64,
    mask_inner: tl.int64,
    mask_cols: tl.int64,
    out_outer: tl.int64,
    out_inner: tl.int64,
    out_cols: tl.int64,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    block, plane = own_block(blocks, inners)
    col = block.to(tl.int64) * CONFIG.pixels + tl.arange(0, CONFIG.pixels)
    seen = tl.minimum(col, width - 1)  # so that no load needs a mask for it
    starts = plane_start(plane, frames_offset, frames_outer, frames_inner) + seen * frames_cols
    view = frames, starts, frames_time.to(tl.int64)
    mask_view = view
    if CONFIG.masked:
        starts = plane_start(plane, mask_offset, mask_outer, mask_inner) + seen * mask_cols
        mask_view = mask, starts, mask_time.to(tl.int64)
    stack = view, mask_view, tl.cast(CONFIG.sorted, tl.int32) if CONFIG.is_full else length
    number = from_bits(number_bits)  # sigma, or the quantile

    await_earlier_kernels(ARCH)
    if CONFIG.clips and CONFIG.sorted > 0:
        result = sorted_clipped_mean(stack, number, iterations, CONFIG)
    elif CONFIG.clips:
        result = bisected_clipped_mean(stack, number, iterations, CONFIG)
    elif CONFIG.sorted > 0:
        quantile = number if CONFIG.is_quantile else None
        result = sorted_median(stack, quantile, rank if CONFIG.knows_rank else None, CONFIG)
    else:
        result = bisected_median(stack, None, None, number if CONFIG.is_quantile else None, CONFIG)
    places = out + plane_start(plane, out_offset, out_outer, out_inner) + col * out_cols
    tl.store(places, result.to(out.dtype.element_ty), col < width)


def choose_tuning(length: int, dtype: torch.dtype, clips: bool) -> RobustTuning:
    size = max(4, dtype.itemsize)
    if length * size <= SORTED_BYTES:
        count = int(length if length <= LONGEST_EXACT else 8 * ceil_div(length, 8))
        warps = 1 if clips else 4
        return RobustTuning(WARP * warps, power_of_two(count), count, warps)
    slots = min(MOST_SLOTS, power_of_two(length))
    pixels = 16 if slots <= 256 else 8
    registers = None
    if size == 4 and length <= slots:  # ptxas would take so many that too few programs run at once
        registers = 64 if not clips else 96 if sums_exactly(dtype) else 168
    return RobustTuning(
        pixels, slots, 0, max(1, pixels * slots * size // WARP // HELD_BYTES), registers
    )


def _plan(
    frames: TensorSpec,
    mask: TensorSpec | None,
    number: float | None,
    iterations: int = 0,
    deviation: str | None = None,
) -> Run:
    is_quantile = number is not None and iterations == 0
    time, *space = stack_dims(frames, mask, frames.new_empty(frames.shape[1:], frames.dtype))
    dims = list(merge_dims(space)) or [UNIT]
    cols = min(dims, key=lambda dim: (-min(dim.size, WARP), dim.frames))
    dims.remove(cols)
    tuning = choose_tuning(time.size, frames.dtype, iterations > 0)
    arch, rank = describe_device(frames.device).arch, 0
    knows_rank = is_quantile and mask is None and time.size == tuning.sorted
    if knows_rank and number:
        place = number * (tuning.sorted - 1)
        rank = int(place)
        number = place - rank - (place - rank >= 0.5)
    config = RobustKernelConfig(
        clips=iterations > 0,
        is_quantile=is_quantile,
        deviation=deviation or "step",
        rounding=relative_rounding(frames.dtype),
        largest_step=largest_step(frames.dtype),
        pixels=tuning.pixels,
        slots=tuning.slots,
        sorted=tuning.sorted,
        halvings=tuning.sorted.bit_length(),
        is_full=time.size == tuning.sorted,
        streams=time.size > tuning.slots,
        masked=mask is not None,
        narrow=sums_exactly(frames.dtype),
        in_float32=uses_pairs(arch, frames.dtype),
        knows_rank=knows_rank,
        highest=value_range(frames.dtype)[1],
    )
    arguments = {
        "number_bits": float_bits(number or 0),
        "iterations": iterations,
        "rank": rank,
        "length": time.size,
        "width": cols.size,
        "frames_time": time.frames,
        "frames_cols": cols.frames,
        "mask_time": time.mask,
        "mask_cols": cols.mask,
        "out_cols": cols.out,
        "CONFIG": config,
        "ARCH": arch,
    }
    blocks = ceil_div(cols.size, tuning.pixels)
    options = tuning.warps, tuning.registers, not is_quantile  # a quantile rounds as NumPy's does
    return PlaneLaunch(reduce_series, dims, blocks, arguments, *options).run


def plan_median(frames: TensorSpec, mask: TensorSpec | None) -> Run:
    """`run(out, frames, mask)` fills a contiguous `out`. The planned mask has the frames' shape."""
    return _plan(frames, mask, None)


def plan_quantile(frames: TensorSpec, mask: TensorSpec | None, q: float) -> Run:
    return _plan(frames, mask, q)


def plan_clipped_mean(
    frames: TensorSpec,
    mask: TensorSpec | None,
    sigma: float,
    iterations: int,
    deviation: str | None,
) -> Run:
    return _plan(frames, mask, sigma, iterations, deviation)

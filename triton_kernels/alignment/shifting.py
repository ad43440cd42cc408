"""The kernel of `shift_frames`, and its plan.

A thread goes down one column of the result. It filters each row of the frame across, and keeps the
last few in registers to filter them down. Neighbours' loads overlap, and hit the L1 cache.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchframes.core.dynamic import typical
from torchframes.core.layout import TensorSpec, ceil_div, dims_of, merge_dims

from ..common.batches import divide
from ..common.launch import await_earlier_kernels, describe_device, float_bits, from_bits, kernel
from ..common.planes import PlaneLaunch, own_block, plane_start

CUBIC, PI = tl.constexpr(-0.75), tl.constexpr(math.pi)
PROGRAMS_AN_SM = 16  # below which the bands of rows get shorter


class ShiftTuning(NamedTuple):
    columns: int  # that a program takes
    warps: int
    unroll: int  # rows whose loads are in flight together
    rows: int  # the most that a program takes
    registers: int | None


@triton.jit
def _weight(t: tl.tensor, TAP: tl.constexpr, TAPS: tl.constexpr) -> tl.tensor:
    x = tl.abs(t - (TAP - (TAPS // 2 - 1)))
    if TAPS == 2:
        weight = 1 - x
    elif TAPS == 8:
        # The factor sin(pi x) is the same for all taps but for its sign, and so it cancels.
        x = tl.maximum(x, 2.0**-60)
        weight = tl.sin(x * tl.full((), PI / 4, t.dtype)) / (x * x)
        weight = weight if (TAP % 2 == 1) == (TAP < 4) else -weight
    elif TAP == 1 or TAP == 2:
        weight = (x * (CUBIC + 2) - (CUBIC + 3)) * x * x + 1
    else:
        weight = (x - 1) * (x - 2) * (x - 2) * CUBIC
    return weight


@triton.jit
def _axis(shift: tl.tensor, size: tl.tensor, real: tl.constexpr, TAPS: tl.constexpr) -> tl.tuple:
    """The whole part of the way back to the source, whether that is all, and the taps' weights."""
    back = tl.where(
        tl.abs(shift) < size, -shift, tl.cast(size, tl.float64)
    )  # NaN goes beyond it too
    whole = tl.floor(back)
    t = (back - whole).to(real)
    weights = ()  # type: tl.tuple
    total = tl.zeros_like(t)
    for tap in tl.static_range(TAPS):
        weights += (_weight(t, tap, TAPS),)
        total += weights[tap]
    if TAPS == 8:
        weights = [weight / total for weight in weights]
    return whole.to(tl.int32), back == whole, weights


@triton.jit
def _blend(values: tl.tuple, is_whole: tl.tensor, weights: tl.tuple) -> tl.tensor:
    """A whole shift copies its pixel, since a weight of 0 would still spread NaN."""
    total = values[0] * weights[0]
    for tap in tl.static_range(1, len(weights)):
        total += values[tap] * weights[tap]
    return tl.where(is_whole, values[len(weights) // 2 - 1], total)


@triton.jit
def _as_real(value: tl.tensor, real: tl.constexpr, BOOLS: tl.constexpr) -> tl.tensor:
    if BOOLS:
        value = (value != 0).to(real)
    elif value.dtype.is_int() and value.dtype.primitive_bitwidth <= 16:
        # The instruction that converts these is slow. The low bits of this float are its units.
        value = (value.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return value.to(real)


@triton.jit
def _filtered_row(taps: tl.tuple, across: tl.tuple, BOOLS: tl.constexpr) -> tl.tensor:
    values = ()
    for tap in tl.static_range(len(taps)):
        values += (_as_real(tl.load(taps[tap]), across[2][0].dtype, BOOLS),)
    return _blend(values, across[1], across[2])


@triton.jit
def _clamp(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.cast(tl.minimum(tl.maximum(index, 0), size - 1), tl.int64)


@triton.jit
def _lands(index: tl.tensor, axis: tl.tuple, size: tl.tensor) -> tl.tensor:
    return (index + axis[0] >= 0) & (index + axis[0] < size - 1 + axis[1].to(tl.int32))


@triton.jit
def _filtered_rows(
    first: tl.tensor, stride: tl.tensor, across: tl.tuple, COUNT: tl.constexpr, BOOLS: tl.constexpr
) -> tl.tuple:
    """So many rows whose taps lie side by side, and the pointer to the next."""
    rows = ()
    for _ in tl.static_range(COUNT):
        taps = ()
        for tap in tl.static_range(len(across[2])):
            taps += (first + tap,)
        rows += (_filtered_row(taps, across, BOOLS),)
        first += stride
    return rows, first


@kernel
def shift_columns(
    out: tl.tensor,
    frames: tl.tensor,
    shifts: tl.tensor,
    frames_offset: tl.int64,
    mask_offset: tl.int64,
    out_offset: tl.int64,
    frames_outer: tl.int64,
    frames_inner: tl.int64,
    mask_outer: tl.int64,
    mask_inner: tl.int64,
    out_outer: tl.int64,
    out_inner: tl.int64,
    blocks: tl.int32,
    inners: tl.int32,
    frames_rows: tl.int64,
    frames_cols: tl.int64,
    height: tl.int32,
    width: tl.int32,
    band_rows: tl.int32,
    fill_bits: tl.int64,
    TAPS: tl.constexpr,
    BOOLS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The strides of `shifts` take the place of a mask's."""
    real: tl.constexpr = out.dtype.element_ty
    block, plane = own_block(blocks, inners)
    band, block = divide(block.to(tl.int32), tl.cdiv(width, COLUMNS))
    top, x = band * band_rows, block * COLUMNS + tl.arange(0, COLUMNS)
    source = frames + plane_start(plane, frames_offset, frames_outer, frames_inner)
    pair = shifts + plane_start(plane, mask_offset, mask_outer, mask_inner)
    places = out + plane_start(plane, out_offset, out_outer, out_inner) + x
    places += top.to(tl.int64) * width
    fill = from_bits(fill_bits).to(real)

    await_earlier_kernels(ARCH)
    down = _axis(tl.load(pair), height, real, TAPS)
    across = _axis(tl.load(pair + 1), width, real, TAPS)
    above, left = top + down[0] - (TAPS // 2 - 1), x + across[0] - (TAPS // 2 - 1)
    leftmost = block * COLUMNS + across[0] - (TAPS // 2 - 1)
    is_inside = (above >= 0) & (tl.maximum(above + (TAPS - 1), top) + band_rows <= height)
    is_inside &= (leftmost >= 0) & (leftmost + (COLUMNS + TAPS - 1) <= width)
    if is_inside & (frames_cols == 1):  # most programs, which need no clamps and no fill
        first = source + above * frames_rows + left
        filtered, first = _filtered_rows(first, frames_rows, across, TAPS - 1, BOOLS)
        for _ in range(0, band_rows, UNROLL):
            window, first = _filtered_rows(first, frames_rows, across, UNROLL, BOOLS)
            window = filtered + window
            for i in tl.static_range(UNROLL):
                tl.store(places, _blend(window[i : i + TAPS], down[1], down[2]), x < width)
                places += width
            filtered = window[UNROLL:]
    else:
        columns, recent = (), (tl.zeros(x.shape, real),) * TAPS
        for tap in tl.static_range(TAPS):
            columns += (source + _clamp(left + tap, width) * frames_cols,)
        for start in range(1 - TAPS, tl.minimum(band_rows, height - top), UNROLL // 2):
            rows = recent
            for i in tl.static_range(UNROLL // 2):
                offset, taps = _clamp(above + start + (i + TAPS - 1), height) * frames_rows, ()
                for tap in tl.static_range(TAPS):
                    taps += (columns[tap] + offset,)
                rows += (_filtered_row(taps, across, BOOLS),)
            for i in tl.static_range(UNROLL // 2):
                row, value = start + i, _blend(rows[i + 1 : i + 1 + TAPS], down[1], down[2])
                lands = _lands(x, across, width) & _lands(top + row, down, height)
                exists = (x < width) & (row >= 0) & (row < tl.minimum(band_rows, height - top))
                tl.store(
                    places + tl.cast(row, tl.int64) * width, tl.where(lands, value, fill), exists
                )
            recent = rows[UNROLL // 2 :]


def choose_tuning(taps: int, dtype: torch.dtype) -> ShiftTuning:
    if taps == 8 or dtype.itemsize == 8:
        return ShiftTuning(128, 4, 4, 64, None)
    return ShiftTuning(128, 2, 8, 32, 96)


def plan_shift(frames: TensorSpec, taps: int, fill: float) -> Callable[..., None]:
    """`run(out, frames, shifts)` fills the contiguous `out`. `shifts` is float64 `(T, 2)`."""
    *batch, height, width = frames.shape
    device, tuning = describe_device(frames.device), choose_tuning(taps, frames.dtype)
    out_strides = frames.new_empty(frames.shape, frames.dtype).strides[:-2]
    shifts_strides = 2, *[0] * (len(batch) - 1)
    planes = merge_dims(dims_of(batch, frames.strides[:-2], shifts_strides, out_strides))
    across = ceil_div(width, tuning.columns)
    bands = ceil_div(PROGRAMS_AN_SM * device.processors, across * typical(math.prod(batch)))
    band_rows = min(tuning.rows, tuning.unroll * ceil_div(height, bands * tuning.unroll))
    arguments = dict(
        frames_rows=frames.strides[-2],
        frames_cols=frames.strides[-1],
        height=height,
        width=width,
        band_rows=band_rows,
        fill_bits=float_bits(fill),
        TAPS=taps,
        BOOLS=frames.dtype is torch.bool,
        COLUMNS=tuning.columns,
        UNROLL=tuning.unroll,
        ARCH=device.arch,
    )
    blocks = across * ceil_div(height, band_rows)
    return PlaneLaunch(shift_columns, planes, blocks, arguments, tuning.warps, tuning.registers).run

"""The kernel of `tile_differences`, and its plan."""

import functools
import math
from fractions import Fraction

import numpy as np
import torch
import triton
import triton.language as tl

from torchframes.core.layout import TensorSpec, Tiling, sums_exactly

from ..common import float_pairs, packed, unit_moments, units
from ..common.arrangement import arrange
from ..common.batches import FiveDims, Run, plan_in_slices
from ..common.launch import await_earlier_kernels, describe_device, float_bits, from_bits, kernel
from ..common.moments import Moments
from ..common.unit_moments import SumConfig
from . import unit_sums
from .unit_tiles import MOST_TILES, UnitGeometry, UnitMenu, own_subtile, plan_units, result_spec

MENU = UnitMenu(threads=128, lanes=(1, 8, 32, 64, 128), heights=(4, 1, 2), fewest_pixels=2**13)
HUGE = tl.constexpr(2.0**120)  # the sum of a unit's differences could overflow float32 from here on


@triton.jit
def _distance(left: tl.tensor, right: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """For integers the compiler would take several instructions, where the GPU has one."""
    if left.dtype.is_int() and ARCH > 0:
        distance = tl.inline_asm_elementwise(
            "sad.s32 $0, $1, $2, 0;", "=r,r,r", [left, right], tl.int32, True, 1
        )
    else:
        distance = tl.abs(left - right)
    return distance


@triton.jit
def _pair_distance(left: tl.tensor, right: tl.tensor) -> tl.tuple:
    rounded, rest = float_pairs.two_sum(left, -right)
    return tl.abs(rounded), tl.where(rounded < 0, -rest, rest)


@triton.jit
def _passes(left: tl.tensor, right: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """`threshold` is from `_threshold_pair`."""
    rounded, rest = _pair_distance(left.to(tl.float32), right.to(tl.float32))
    limit = threshold.to(tl.int32).to(tl.float32, bitcast=True)
    limit_rest = (threshold.to(tl.int64) >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return (rounded > limit) | (rounded == limit) & (rest > limit_rest)


@triton.jit
def _add_pairs(
    sums: Moments, rows: tl.tuple, other_rows: tl.tuple, uses: tl.tuple, inside: tl.tensor
) -> Moments:
    """A unit with a huge difference is scaled down. The bits that others then lose do not show."""
    chosen = unit_moments.as_run([use & inside for use in uses], inside)
    lefts = unit_moments.as_run([row.to(tl.float32) for row in rows], inside)
    rights = unit_moments.as_run([row.to(tl.float32) for row in other_rows], inside)
    count, distances = sums.count, ()
    largest, rests = tl.zeros_like(lefts[0]), tl.zeros_like(lefts[0])
    for i in tl.static_range(len(chosen)):
        largest = tl.maximum(largest, tl.where(chosen[i], tl.abs(lefts[i] - rights[i]), 0.0))
    exponent = tl.where(largest < HUGE, 0, 8)
    scale = float_pairs.power_of_two(-exponent)
    for i in tl.static_range(len(chosen)):
        rounded, rest = _pair_distance(lefts[i] * scale, rights[i] * scale)
        distances += (tl.where(chosen[i], rounded, 0.0),)
        rests += tl.where(chosen[i], rest, 0.0)
        count += chosen[i].to(tl.int32)
    total = sums.total + float_pairs.wide_sum(distances, rests, exponent)
    return Moments(count, sums[1], total, sums[3], sums[4], sums[5])


@kernel
def sum_differences(
    frames: tl.tensor,
    reference: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    geometry: UnitGeometry,
    frame_strides: FiveDims,
    reference_strides: FiveDims,
    mask_strides: FiveDims,
    field_stride: tl.int64,
    threshold: tl.int64,
    HAS_THRESHOLD: tl.constexpr,
    EXACT: tl.constexpr,
    PAIRS: tl.constexpr,
    BOOLS: tl.constexpr,
    REFERENCE_BOOLS: tl.constexpr,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With HAS_THRESHOLD, a difference becomes 1 if it passes the threshold and otherwise 0."""
    subtile = own_subtile(geometry, CONFIG)
    pixels = units.source(frames, subtile.frame, frame_strides)
    others = units.source(reference, subtile.frame, reference_strides)
    flags = units.source(mask if CONFIG.masked else frames, subtile.frame, mask_strides)
    WIDE: tl.constexpr = tl.int32 if EXACT else tl.float64
    SUMMED: tl.constexpr = tl.uint16 if EXACT or HAS_THRESHOLD else tl.float64
    limit = threshold.to(tl.int32) if EXACT else from_bits(threshold)
    sums = unit_moments.start(subtile.lane, SUMMED, SUMS, CONFIG)

    await_earlier_kernels(ARCH)
    for step in range(geometry.steps):
        unit = units.find(subtile.area, subtile.lane + step * CONFIG.lanes, CONFIG)
        rows = units.load(pixels, unit, BOOLS, CONFIG)
        other_rows = units.load(others, unit, REFERENCE_BOOLS, CONFIG)
        uses, inside, values = units.uses(flags, unit, CONFIG), units.inside(unit, CONFIG), ()
        if CONFIG.packed:
            for i in tl.static_range(CONFIG.height):
                word = packed.distance(rows[i], other_rows[i], ARCH)
                if HAS_THRESHOLD:
                    word = packed.within(word, 0, tl.minimum(limit, 255)) ^ packed.ONES
                values += (word,)
            sums = unit_moments.add_words(sums, values, uses, inside, SUMS, ARCH)
        elif SUMS.pairs:
            sums = _add_pairs(sums, rows, other_rows, uses, inside)
        else:
            for i in tl.static_range(CONFIG.height):
                if PAIRS:
                    value = _passes(rows[i], other_rows[i], threshold).to(tl.int32)
                else:
                    value = _distance(rows[i].to(WIDE), other_rows[i].to(WIDE), ARCH)
                    if HAS_THRESHOLD:
                        value = (value > limit).to(tl.int32)
                values += (tl.where(uses[i], value, 0) if CONFIG.masked else value,)
            sums = unit_moments.add(sums, values, uses, inside, SUMMED, SUMS)
    unit_sums.write(sums, subtile, out, field_stride, SUMS, CONFIG)


def _threshold_pair(threshold: float) -> int:
    """The bits of the highest pair that, rounded to float64, does not pass the threshold."""
    candidates = threshold, math.nextafter(threshold, math.inf)
    midpoint = (Fraction(candidates[0]) + Fraction(candidates[1])) / 2
    rounded = min(map(np.float32, candidates), key=lambda x: abs(Fraction(float(x)) - midpoint))
    rest = np.float32(float(midpoint - Fraction(float(rounded))))
    if float(rounded) + float(rest) > threshold:
        rest = np.nextafter(rest, np.float32(-np.inf))
    return int(np.array([rounded, rest]).view(np.int64)[0])


def _plan(
    tilings: tuple[Tiling, Tiling],
    threshold: float | None,
    frames: TensorSpec,
    reference: TensorSpec,
    mask: TensorSpec | None,
    out: TensorSpec,
) -> Run:
    # Neighbouring frames often share a reference, or are each other's. As channels they are read
    # side by side, so that the second read finds the pixels in the cache.
    layout = arrange(frames, mask, reference, out.strides, as_channels=lambda *_: True)
    if layout is None or out.numel() > MOST_TILES:
        plan_slice = functools.partial(_plan, tilings, threshold)
        return plan_in_slices(plan_slice, (frames, reference, mask, out), layout is None)
    dtypes, device = {frames.dtype, reference.dtype}, describe_device(frames.device)
    exact, has_threshold = all(map(sums_exactly, dtypes)), threshold is not None
    pairs = not exact and float_pairs.uses_pairs(device.arch, *dtypes)
    pairs &= (threshold or 0) < HUGE.value
    to_bits = _threshold_pair if pairs else float_bits
    if not exact:  # values in float64 or in pairs take many registers
        layout = layout._replace(vector=min(layout.vector, 4))
    has_bytes = dtypes <= {torch.uint8, torch.bool}
    plan = plan_units(layout, tilings, MENU, device, mask is not None, has_bytes)
    arguments = dict(
        reference_strides=layout.second,
        threshold=int(min(threshold or 0, 2**17)) if exact else to_bits(threshold or 0),
        HAS_THRESHOLD=has_threshold,
        EXACT=exact,
        PAIRS=pairs,
        BOOLS=frames.dtype is torch.bool,
        REFERENCE_BOOLS=reference.dtype is torch.bool,
        ARCH=device.arch,
    )
    sums = SumConfig.of(torch.uint16 if exact or has_threshold else torch.float64, False, pairs)
    registers = 64 if exact and mask is None else 96
    return unit_sums.plan_sums(sum_differences, plan, layout, tilings, sums, arguments, registers)


def plan_tile_differences(
    frames: TensorSpec,
    reference: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    threshold: float | None,
) -> Run:
    """`run(out, frames, reference, mask)`."""
    run = _plan(tilings, threshold, frames, reference, mask, result_spec(frames, tilings))
    return lambda out, frames, reference, mask: run(frames, reference, mask, out)

"""The kernel of `tile_differences`, and its plan."""

import functools

import torch
import triton
import triton.language as tl

from torchframes.core.layout import TensorSpec, Tiling, sums_exactly

from ..common import packed, unit_moments, units
from ..common.arrangement import arrange
from ..common.batches import FiveDims, Run, plan_in_slices
from ..common.launch import await_earlier_kernels, describe_device, float_bits, from_bits, kernel
from ..common.unit_moments import SumConfig
from . import unit_sums
from .unit_tiles import MOST_TILES, UnitGeometry, UnitMenu, own_subtile, plan_units, result_spec

MENU = UnitMenu(threads=128, lanes=(1, 8, 32, 64, 128), heights=(4, 1, 2), fewest_pixels=2**13)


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
        else:
            for i in tl.static_range(CONFIG.height):
                value = _distance(rows[i].to(WIDE), other_rows[i].to(WIDE), ARCH)
                if HAS_THRESHOLD:
                    value = (value > limit).to(tl.int32)
                values += (tl.where(uses[i], value, 0) if CONFIG.masked else value,)
            sums = unit_moments.add(sums, values, uses, inside, SUMMED, SUMS)
    unit_sums.write(sums, subtile, out, field_stride, SUMS, CONFIG)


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
    if not exact:  # values in float64 take many registers
        layout = layout._replace(vector=min(layout.vector, 4))
    has_bytes = dtypes <= {torch.uint8, torch.bool}
    plan = plan_units(layout, tilings, MENU, device, mask is not None, has_bytes)
    arguments = dict(
        reference_strides=layout.second,
        threshold=int(min(threshold or 0, 2**17)) if exact else float_bits(threshold or 0),
        HAS_THRESHOLD=has_threshold,
        EXACT=exact,
        BOOLS=frames.dtype is torch.bool,
        REFERENCE_BOOLS=reference.dtype is torch.bool,
        ARCH=device.arch,
    )
    sums = SumConfig.of(torch.uint16 if exact or has_threshold else torch.float64, stats=False)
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

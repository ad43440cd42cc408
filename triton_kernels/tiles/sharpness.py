"""The kernel of `tile_sharpness`, and its plan."""

import functools

import torch
import triton
import triton.language as tl

from torchframes.core.layout import TensorSpec, Tiling, sums_exactly, value_range

from ..common import float_pairs, packed, pair_moments, unit_moments, units
from ..common.arrangement import arrange
from ..common.batches import FiveDims, Run, plan_in_slices
from ..common.launch import await_earlier_kernels, describe_device, kernel
from ..common.moments import Moments
from ..common.unit_moments import SumConfig
from ..common.units import Unit, UnitSource
from . import unit_sums
from .unit_tiles import MOST_TILES, UnitGeometry, UnitMenu, own_subtile, plan_units, result_spec

MENU = UnitMenu(128, lanes=(1, 8, 32, 64, 128), heights=(4, 6, 8), fewest_pixels=2**14, halo=2)
HEADROOM = tl.constexpr(4)  # bits by which pixels are scaled down, so that no pair overflows
ALONG_ROW = tl.constexpr(0x01FC01)  # the bytes 1, -4 and 1


@triton.jit
def _load_with_border(
    frame: UnitSource, unit: Unit, geometry: UnitGeometry, CONFIG: tl.constexpr
) -> tl.tuple:
    """A unit's rows with one more above and below, and the pixels left and right of its own rows.

    The frame is mirrored about its outermost pixels, as OpenCV does it.
    """
    HEIGHT: tl.constexpr = CONFIG.height
    WORDS: tl.constexpr = CONFIG.packed
    height, width, pixels = geometry.rows.size, geometry.cols.size, units.at(frame, unit, CONFIG)
    has_rows, has_cols = (height > 1).to(tl.int32), (width > 1).to(tl.int32)
    above = tl.where(unit.top > 0, -1, has_rows)
    left = tl.where(unit.left > 0, -1, has_cols)
    right = CONFIG.vector - tl.where(unit.left + CONFIG.vector < width, 0, 1 + has_cols)
    rows_to_end = tl.minimum(height - unit.top, HEIGHT + 1).to(tl.int32)

    rows, lefts, rights = (units.load_row(pixels, above, unit.rows > 0, WORDS, CONFIG),), (), ()
    for i in tl.static_range(HEIGHT):
        start = pixels.base + pixels.corner + i * pixels.rows
        lefts += (tl.load(start + left * pixels.cols, i < unit.rows, other=0),)
        rights += (tl.load(start + right * pixels.cols, i < unit.rows, other=0),)
        if i == 0:
            rows += (units.load_row(pixels, 0, unit.rows > 0, WORDS, CONFIG),)
        below = tl.where(i + 1 == rows_to_end, i - has_rows, i + 1)
        rows += (units.load_row(pixels, below, i < unit.rows, WORDS, CONFIG),)
    return rows, lefts, rights


@triton.jit
def _neighbours(row: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """What is left and what is right of each column, given those two for the whole row."""
    if row.shape[1] == 1:
        before, after = left[:, None].to(row.dtype), right[:, None].to(row.dtype)
    else:
        even, odd = tl.split(tl.reshape(row, (row.shape[0], row.shape[1] // 2, 2)))
        before = tl.interleave(_neighbours(odd, left, right)[0], even)
        after = tl.interleave(odd, _neighbours(even, left, right)[1])
    return before, after


@triton.jit
def _add_pixels(
    sums: Moments,
    around: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    dtype: tl.constexpr,
    BOOLS: tl.constexpr,
    SUMS: tl.constexpr,
) -> Moments:
    WIDE: tl.constexpr = sums.low.dtype
    if BOOLS:
        around = [[values != 0 for values in part] for part in around]
    rows, lefts, rights = [[values.to(WIDE) for values in part] for part in around]
    laplacians = ()
    for i in tl.static_range(len(uses)):
        left, right = _neighbours(rows[i + 1], lefts[i], rights[i])
        laplacian = (rows[i] + rows[i + 2]) + (left + right) - 4 * rows[i + 1]
        laplacians += (tl.where(uses[i], laplacian, 0),)
    return unit_moments.add(sums, laplacians, uses, inside, dtype, SUMS)


@triton.jit
def _add_pairs(sums: Moments, around: tl.tuple, uses: tl.tuple, inside: tl.tensor) -> Moments:
    """Scaling loses bits only of pixels whose squares are far too small for a float32 result."""
    SCALE: tl.constexpr = 0.5**HEADROOM
    rows, lefts, rights = [[values.to(tl.float32) * SCALE for values in part] for part in around]
    laplacians, rests = (), ()
    for i in tl.static_range(len(uses)):
        left, right = _neighbours(rows[i + 1], lefts[i], rights[i])
        # The compiler shares each of these two sums with a diagonal neighbour.
        upper, upper_rest = float_pairs.two_sum(rows[i], right)
        lower, lower_rest = float_pairs.two_sum(left, rows[i + 2])
        ring, ring_rest = float_pairs.two_sum(upper, lower)
        rounded, rest = float_pairs.two_sum(ring, -4 * rows[i + 1])
        rest += upper_rest + lower_rest + ring_rest
        rounded, rest = float_pairs.fast_two_sum(rounded, rest)
        laplacians, rests = laplacians + (rounded,), rests + (rest,)
    values, rests = unit_moments.as_run(laplacians, inside), unit_moments.as_run(rests, inside)
    chosen = unit_moments.as_run([use & inside for use in uses], inside)
    return pair_moments.add(sums, values, chosen, rests, HEADROOM)


@triton.jit
def _add_words(
    sums: Moments,
    around: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    """Each Laplacian is two dot products of bytes: one along its row, and one down its column."""
    rows, lefts, rights = around
    laplacians, flags = (), ()
    for i in tl.static_range(CONFIG.height):
        word, zero = rows[i + 1], tl.zeros_like(inside)
        before, after = _neighbours(word, lefts[i].to(tl.int32) << 24, rights[i])
        lines = (
            packed.permute(before, word, zero + 0x6543, ARCH),
            packed.permute(word, after, zero + 0x4321, ARCH),
        )
        for byte in tl.static_range(4):
            # Of the four pixels in a line and the two pairs in `ends`, the weights pick this one's.
            ends = packed.permute(rows[i], rows[i + 2], zero + 0x5140 + byte // 2 * 0x2222, ARCH)
            use = (uses[i] >> 8 * byte if CONFIG.masked else uses[i]) & 1
            total = packed.weigh(ends, zero + use * (0x0101 << 16 * (byte % 2)), zero, ARCH)
            weights = zero + use * (ALONG_ROW << 8 * (byte % 2))
            laplacians += (packed.weigh(lines[byte // 2], weights, total, ARCH),)
            flags += (use != 0,)
    for byte in tl.static_range(4):
        own = inside >> 8 * byte & 1 != 0
        sums = unit_moments.add(sums, laplacians[byte::4], flags[byte::4], own, tl.uint8, SUMS)
    return sums


@kernel
def sum_laplacians(
    frames: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    geometry: UnitGeometry,
    frame_strides: FiveDims,
    mask_strides: FiveDims,
    field_stride: tl.int64,
    SUMS: tl.constexpr,
    BOOLS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    subtile = own_subtile(geometry, CONFIG)
    pixels = units.source(frames, subtile.frame, frame_strides)
    flags = units.source(mask if CONFIG.masked else frames, subtile.frame, mask_strides)
    REAL: tl.constexpr = tl.float32 if SUMS.pairs else tl.float64
    SUMMED: tl.constexpr = frames.dtype.element_ty if SUMS.exact else REAL
    sums = unit_moments.start(subtile.lane, SUMMED, SUMS, CONFIG)

    await_earlier_kernels(ARCH)
    for step in range(geometry.steps):
        unit = units.find(subtile.area, subtile.lane + step * CONFIG.lanes, CONFIG)
        uses, inside = units.uses(flags, unit, CONFIG), units.inside(unit, CONFIG)
        around = _load_with_border(pixels, unit, geometry, CONFIG)
        if CONFIG.packed:
            sums = _add_words(sums, around, uses, inside, SUMS, CONFIG, ARCH)
        elif SUMS.pairs:
            sums = _add_pairs(sums, around, uses, inside)
        else:
            sums = _add_pixels(sums, around, uses, inside, SUMMED, BOOLS, SUMS)
    unit_sums.write(sums, subtile, out, field_stride, SUMS, CONFIG)


def _plan(
    tilings: tuple[Tiling, Tiling], frames: TensorSpec, mask: TensorSpec | None, out: TensorSpec
) -> Run:
    layout = arrange(frames, mask, None, out.strides)
    if layout is None or out.numel() > MOST_TILES:
        return plan_in_slices(
            functools.partial(_plan, tilings), (frames, mask, out), layout is None
        )
    (lowest, highest), device = value_range(frames.dtype), describe_device(frames.device)
    most_squares = tilings[0].largest * tilings[1].largest * (4 * (highest - lowest)) ** 2
    exact = sums_exactly(frames.dtype) and most_squares < 2**63
    has_bytes = exact and frames.dtype is torch.uint8
    menu = MENU if has_bytes else MENU._replace(heights=MENU.heights[:1])
    pairs = frames.dtype.is_floating_point and float_pairs.uses_pairs(device.arch, frames.dtype)
    if pairs:  # a unit of 32 pixels shares the work of its borders and its run
        menu = MENU._replace(heights=(4 if layout.vector >= 8 else 8,))
    elif not exact:  # values in float64 take many registers
        layout = layout._replace(vector=min(layout.vector, 4))
    plan = plan_units(layout, tilings, menu, device, mask is not None, has_bytes)
    arguments = dict(BOOLS=frames.dtype is torch.bool, ARCH=device.arch)
    sums = SumConfig.of(frames.dtype if exact else torch.float64, True, pairs)
    registers = 80 if exact and not has_bytes and mask is None else 168 if pairs else 128
    return unit_sums.plan_sums(sum_laplacians, plan, layout, tilings, sums, arguments, registers)


def plan_tile_sharpness(
    frames: TensorSpec, mask: TensorSpec | None, tilings: tuple[Tiling, Tiling]
) -> Run:
    """`run(out, frames, mask)`."""
    run = _plan(tilings, frames, mask, result_spec(frames, tilings))
    return lambda out, frames, mask: run(frames, mask, out)

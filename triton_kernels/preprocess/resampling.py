"""Resamples one block of one plane, as two matrix products on the tensor cores.

A tile of pixels times the columns' weights gives narrow rows, and the rows' weights times those
give the result. Most weights are 0, yet this is far cheaper than reading each tap by itself.

    result[rows, lanes] += down[rows, y] @ (pixels[y, x] @ across[x, lanes])

A lane is one column of the result, in one of the channels that are interleaved in the plane.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import align_down, side_by_side, whole_vectors

FAR = tl.constexpr(1e9)  # a position at which every weight is 0
MIDDLE = tl.constexpr(128.0)  # bytes are centred on this, which halves float16's rounding


class Plane(NamedTuple):
    """Strides in elements, and the spacing of the samples as a fraction of luma pixels."""

    image: tl.int64
    group: tl.int64  # between the channels that different programs take
    row: tl.int64
    step: tl.int64  # between a row's elements, of which each pixel has PIXEL
    channel: tl.int32  # between interleaved channels
    is_aligned: tl.int32  # whether rows may be read in whole vectors
    rows_over: tl.int32
    rows_under: tl.int32
    cols_over: tl.int32
    cols_under: tl.int32


class Taps(NamedTuple):
    """The pixels along one axis that a block draws on. Positions count from `first`."""

    first: tl.tensor
    count: tl.tensor
    centre: tl.tensor  # of the block's first resized pixel
    scale: tl.tensor  # pixels for each resized pixel
    slope: tl.tensor  # the filter's units for each pixel
    reach: tl.tensor  # where its weights fall to 0, in its own units


@triton.jit
def find_taps(
    axis: tl.tuple, count: tl.tensor, over: tl.tensor, under: tl.tensor, filter: tl.tuple
) -> Taps:
    """For `count` resized pixels from `place` on. Samples lie `over / under` pixels apart."""
    start, length, resized, place = axis
    is_area, support = filter
    place = tl.minimum(tl.maximum(place, -count), resized)  # far into a bar it could overflow
    # The centre is a fraction of integers, since float32 is too coarse for the far side of a frame.
    divisor = 2 * resized.to(tl.int64) * over
    dividend = (2 * start.to(tl.int64) * resized + (2 * place.to(tl.int64) + 1) * length) * under
    scale = 2.0 * length * under / divisor.to(tl.float32)
    slope = 1.0 / tl.where(is_area, tl.minimum(scale, 1.0), tl.maximum(scale, 1.0))
    radius = tl.where(is_area, (scale + 1) / 2, support / slope)
    whole = (dividend.to(tl.float32) / divisor.to(tl.float32)).to(tl.int32)
    centre = (dividend - whole * divisor).to(tl.float32) / divisor.to(tl.float32)
    first = whole + tl.floor(centre - radius + 0.5).to(tl.int32)
    last = whole + tl.ceil(centre + (count - 1) * scale + radius - 0.5).to(tl.int32)
    first = tl.maximum(first, (start.to(tl.int64) * under // over).to(tl.int32))
    last = tl.minimum(
        last, (((start + length).to(tl.int64) * under + over - 1) // over).to(tl.int32)
    )
    return Taps(first, last - first, centre + (whole - first), scale, slope, radius * slope)


@triton.jit
def _positions(taps: Taps, pixels: tl.tensor) -> tl.tensor:
    is_tap = (pixels >= 0) & (pixels < taps.count)
    return tl.where(is_tap, (pixels.to(tl.float32) + 0.5) * taps.slope, FAR)


@triton.jit
def _centres(taps: Taps, places: tl.tensor) -> tl.tensor:
    return (taps.centre + places.to(tl.float32) * taps.scale) * taps.slope


@triton.jit
def _weigh(distance: tl.tensor, taps: Taps, CUBIC: tl.constexpr) -> tl.tensor:
    t = tl.abs(distance)
    if CUBIC:  # Keys' cubic with a = -0.5
        rest = tl.maximum(2 - t, 0.0)
        return tl.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (0.5 * rest - 0.5) * rest * rest)
    else:  # a triangle for "bilinear", and a trapezoid for "area"
        return tl.clamp(taps.reach - t, 0.0, 1.0)


@triton.jit
def _resample_tiles(
    source: tl.tuple,
    down: Taps,
    across: Taps,
    lanes: tl.tuple,
    CONFIG: tl.constexpr,
    PIXEL: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Read tiles of `CONFIG.tile_rows` by WIDTH elements, VECTOR at a time."""
    corner, plane, channels = source
    lane_cols, lane_channels = lanes
    dtype: tl.constexpr = corner.dtype.element_ty
    weight_dtype: tl.constexpr = tl.float16 if CONFIG.in_halves else tl.float32
    skipped, pitch = 0, plane.row
    if VECTOR > 1:
        corner, skipped = align_down(corner, dtype)
        skipped, pitch = skipped.to(tl.int32), whole_vectors(pitch, VECTOR)
    end = skipped + (across.count - 1) * PIXEL + (channels - 1) * plane.channel + 1
    if VECTOR > 1:
        end = whole_vectors(end + VECTOR - 1, VECTOR)
    row_centres, lane_centres = (
        _centres(down, tl.arange(0, CONFIG.rows)),
        _centres(across, lane_cols),
    )
    gain = 1.0 / tl.maximum(across.scale, 1.0)  # keeps the narrow rows in float16's range

    sums = tl.zeros((CONFIG.rows, lane_cols.shape[0]), tl.float32)
    spoiled = tl.zeros(sums.shape, tl.float32)
    lane_totals, row_totals = (
        tl.zeros(lane_cols.shape, tl.float32),
        tl.zeros((CONFIG.rows,), tl.float32),
    )
    for left in tl.range(0, end, WIDTH, num_stages=1):
        elements = left + tl.arange(0, WIDTH)
        shifted = elements - skipped + 16 * PIXEL  # not negative, so that division rounds down
        distances = _positions(across, shifted // PIXEL - 16)[:, None] - lane_centres[None, :]
        x_weights = _weigh(distances, across, CONFIG.is_cubic)
        if PIXEL > 1:
            is_own = (shifted % PIXEL)[:, None] == (lane_channels * plane.channel)[None, :]
            x_weights = tl.where(is_own, x_weights, 0.0)
        x_weights = x_weights.to(weight_dtype)
        totals = tl.sum(x_weights.to(tl.float32), 0) * gain
        lane_totals += totals
        row_totals = tl.zeros((CONFIG.rows,), tl.float32)
        for top in tl.range(
            0, down.count, CONFIG.tile_rows, num_stages=CONFIG.stages if VECTOR > 1 else 1
        ):
            rows = top + tl.arange(0, CONFIG.tile_rows)
            if VECTOR > 1:
                offsets = rows[:, None] * pitch + elements[None, :]
            else:
                offsets = side_by_side(rows[:, None] * pitch, elements[None, :] * plane.step)
            is_read = (rows < down.count)[:, None] & (elements < end)[None, :]
            pixels = tl.load(corner + offsets, is_read, other=0)
            distances = _positions(down, rows)[None, :] - row_centres[:, None]
            y_weights = _weigh(distances, down, CONFIG.is_cubic).to(weight_dtype)
            row_totals += tl.sum(y_weights.to(tl.float32), 1)
            if CONFIG.in_halves:
                # A byte's bits are a subnormal float16, of its value over 2**24.
                narrow = tl.dot(pixels.to(tl.uint16).to(tl.float16, bitcast=True), x_weights)
                narrow = narrow * (gain * 2**24) - (totals * MIDDLE)[None, :]
                sums = tl.dot(y_weights, narrow.to(tl.float16), sums)
            else:
                values = (pixels != 0 if CONFIG.is_bool else pixels).to(tl.float32)
                if dtype.is_floating():  # a weight of 0 times NaN would spoil the whole block
                    is_finite = tl.abs(values) < float("inf")
                    values = tl.where(is_finite, values, 0.0)
                    hits = tl.dot((~is_finite).to(tl.float16), (x_weights != 0).to(tl.float16))
                    spoiled = tl.dot((y_weights != 0).to(tl.float16), hits.to(tl.float16), spoiled)
                narrow = tl.dot(values, x_weights, input_precision=CONFIG.precision) * gain
                sums = tl.dot(y_weights, narrow, sums, input_precision=CONFIG.precision)
    means = sums * (1.0 / row_totals)[:, None] * (1.0 / lane_totals)[None, :]
    return means + MIDDLE if CONFIG.in_halves else tl.where(spoiled > 0, float("nan"), means)


@triton.jit
def resample(
    source: tl.tuple,
    block: tl.tuple,
    filter: tl.tuple,
    lanes: tl.tuple,
    CONFIG: tl.constexpr,
    PIXEL: tl.constexpr,
) -> tl.tensor:
    """The block's weighted means, `(CONFIG.rows, lanes)`. Those outside the box mean nothing.

    `source` is the plane's first pixel, its `Plane` and its number of interleaved channels. `lanes`
    are each lane's column within the block, and its channel.
    """
    (start, plane, channels), (rows, cols, width) = source, block
    down = find_taps(rows, CONFIG.rows, plane.rows_over, plane.rows_under, filter)
    across = find_taps(cols, width, plane.cols_over, plane.cols_under, filter)
    corner = start + down.first * plane.row + across.first * (PIXEL * plane.step)
    source = corner, plane, channels
    # Both ways are in one kernel, so that a new size of frame compiles nothing.
    if plane.is_aligned:
        VECTOR: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
        means = _resample_tiles(
            source, down, across, lanes, CONFIG, PIXEL, VECTOR, CONFIG.tile_cols
        )
    else:
        means = _resample_tiles(source, down, across, lanes, CONFIG, PIXEL, 1, CONFIG.gather_cols)
    return means

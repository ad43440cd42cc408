"""Resamples one plane, as two matrix products on the tensor cores.

A tile of pixels times the columns' weights gives narrow rows, and the rows' weights times those
give the result. Most weights are 0, yet this is far cheaper than reading each tap by itself.

    result[rows, lanes] += y_weights[rows, y] @ (pixels[y, x] @ x_weights[x, lanes])

A lane is one column of the result, in one of the channels that are interleaved in the plane. A
program goes down a strip of columns, a block of rows at a time.

Aligned bytes take the fast way: the strip's first tile is read in wide loads, with weights that are
worked out once. The plan makes strips no wider than that. All else is read an element at a time.
Both ways are in one kernel, so that a new size of frame compiles nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import side_by_side, whole_vectors
from .weights import Taps, find_taps, if_tap, lane_weights, normaliser, weigh

MIDDLE = tl.constexpr(128.0)  # bytes are centred on this, which halves float16's rounding


class Plane(NamedTuple):
    """Strides in elements, and the spacing of the samples as a fraction of luma pixels."""

    image: tl.int64
    group: tl.int64  # between the channels that are not interleaved
    row: tl.int64
    step: tl.int64  # between a row's elements, of which each pixel has `FORMAT.pixel`
    channel: tl.int32  # between interleaved channels
    channels: tl.int32
    is_aligned: tl.int32  # whether rows may be read 16 bytes at a time
    rows_over: tl.int32
    rows_under: tl.int32
    cols_over: tl.int32
    cols_under: tl.int32


class Strip(NamedTuple):
    """The columns of a plane that a program reads. Elements count from `start`."""

    start: tl.tensor  # in the plane's first row
    end: tl.tensor  # the number of elements
    plane: Plane
    taps: Taps
    centres: tl.tensor  # of each lane
    origins: tl.tensor  # each lane's first element
    gains: tl.tensor  # what normalises each lane's weights
    weights: tl.tuple  # of the first tile


@triton.jit
def open_strip(
    start: tl.tensor,
    plane: Plane,
    taps: Taps,
    lanes: tl.tuple,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Strip:
    """`lanes` are each lane's column within the strip, and its channel."""
    start += taps.first * (plane.step * FORMAT.pixel)
    skipped = (
        (start.to(tl.int64) & 15).to(tl.int32) // (2 if FORMAT.is_paired else 1) * plane.is_aligned
    )
    end = skipped + (taps.count - 1) * FORMAT.pixel + (plane.channels - 1) * plane.channel + 1
    centres, origins = taps.centre + lanes[0] * taps.scale, skipped + lanes[1] * plane.channel
    weights = ()
    if CONFIG.in_halves:
        # Tensor cores take their operands from shared memory in 16-bit words. So bytes are read two
        # at a time, and the first and the second each have a matrix of weights.
        COUNT: tl.constexpr = 1 if FORMAT.is_paired else 2
        for i in tl.static_range(COUNT):
            elements = tl.arange(0, FORMAT.words) * COUNT + i
            weights += (lane_weights(taps, elements, centres, origins, FORMAT.pixel, CONFIG),)
    gains = normaliser(taps, centres, CONFIG)
    return Strip(
        start - skipped,
        tl.where(taps.count > 0, end, 0),
        plane,
        taps,
        centres,
        origins,
        gains,
        weights,
    )


@triton.jit
def _as_half(values: tl.tensor, BYTE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """One byte of each value. Its bits are a subnormal float16, of its value over 2**24."""
    if CONFIG.has_ptx and values.dtype.is_uint16():  # the compiler would take the words one by one
        CODE: tl.constexpr = (
            "prmt.b32 $0, $1, 0, 0x4341;" if BYTE else "prmt.b32 $0, $1, 0, 0x4240;"
        )
        return tl.inline_asm_elementwise(CODE, "=r,r", [values], tl.float16, is_pure=True, pack=2)
    else:
        return (values.to(tl.uint16) >> 8 * BYTE & 255).to(tl.float16, bitcast=True)


@triton.jit
def _add_bytes(
    sums: tl.tuple,
    pixels: tl.tensor,
    weights: tl.tuple,
    gains: tl.tensor,
    middle: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """There are two sums where the bytes of a word are U and V."""
    y_weights, x_weights = weights
    added = ()
    for i in tl.static_range(len(sums)):
        narrow = tl.dot(_as_half(pixels, i, CONFIG), x_weights[0])
        if len(x_weights) == 2:
            narrow = tl.dot(_as_half(pixels, 1, CONFIG), x_weights[1], narrow)
        narrow = narrow * (gains * 16777216.0)[None, :] - middle
        added += (tl.dot(y_weights, narrow.to(tl.float16), sums[i]),)
    return added


@triton.jit
def _add_floats(
    sums: tl.tuple, pixels: tl.tensor, weights: tl.tuple, gains: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The second sum counts the taps that are not finite."""
    total, spoiled = sums
    y_weights, x_weights = weights
    values = (pixels != 0 if CONFIG.is_bool else pixels).to(tl.float32)
    if pixels.dtype.is_floating():  # a weight of 0 times NaN would spoil the whole block
        is_finite = tl.abs(values) < float("inf")
        values = tl.where(is_finite, values, 0.0)
        hits = tl.dot((~is_finite).to(tl.float16), (x_weights != 0).to(tl.float16))
        spoiled = tl.dot((y_weights != 0).to(tl.float16), hits.to(tl.float16), spoiled)
    narrow = tl.dot(values, x_weights, input_precision=CONFIG.precision) * gains[None, :]
    return tl.dot(y_weights, narrow, total, input_precision=CONFIG.precision), spoiled


@triton.jit
def _row_centres(down: Taps, CONFIG: tl.constexpr) -> tl.tensor:
    # Adding a product of zeros gives the centres, and so the weights, the layout of a product's
    # rows. The weights then reach the tensor cores without passing through shared memory.
    zeros = tl.dot(
        tl.zeros((CONFIG.rows, 16), tl.float16), tl.zeros((16, CONFIG.lanes), tl.float16)
    )
    return down.centre + tl.arange(0, CONFIG.rows) * down.scale + tl.sum(zeros, 1)


@triton.jit
def _row_weights(down: Taps, centres: tl.tensor, top: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    rows = if_tap(down, tl.arange(0, CONFIG.tile_rows).to(tl.float32) + top)
    return weigh(down, rows[None, :], centres[:, None], CONFIG)


@triton.jit
def resample(
    strip: Strip, axis: tl.tuple, index: tl.tensor, FORMAT: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """The block whose first row is `index`: one `(CONFIG.rows, lanes)`, or U and V if they are paired.

    Values that lie in a bar mean nothing.
    """
    plane = strip.plane
    down = find_taps(axis, index, CONFIG.rows, plane.rows_over, plane.rows_under, CONFIG)
    corner, centres = strip.start + down.first * plane.row, _row_centres(down, CONFIG)
    PER_WORD: tl.constexpr = 1 if FORMAT.is_paired else 2
    done = plane.is_aligned * (FORMAT.words * PER_WORD)
    tiles = plane.is_aligned + tl.cdiv(tl.maximum(strip.end - done, 0), CONFIG.gather_cols)
    middle = MIDDLE / tiles.to(tl.float32)  # each tile takes its share
    zero = tl.zeros((CONFIG.rows, CONFIG.lanes), tl.float32)
    sums = (zero,) if CONFIG.in_halves and not FORMAT.is_paired else (zero, zero)

    if CONFIG.in_halves:
        words = tl.multiple_of((corner.to(tl.int64) & -16).to(tl.pointer_type(tl.uint16)), 16)
        pitch, cols = whole_vectors(plane.row // PER_WORD, 8), tl.arange(0, FORMAT.words)
        is_needed = cols < whole_vectors((strip.end + 8 * PER_WORD - 1) // PER_WORD, 8)
        for top in tl.range(
            0, down.count * plane.is_aligned, CONFIG.tile_rows, num_stages=CONFIG.stages
        ):
            rows = top + tl.arange(0, CONFIG.tile_rows)
            is_read = (rows < down.count)[:, None] & is_needed[None, :]
            pixels = tl.load(words + rows[:, None] * pitch + cols[None, :], is_read, other=0)
            weights = _row_weights(down, centres, top, CONFIG), strip.weights
            sums = _add_bytes(sums, pixels, weights, strip.gains, middle, CONFIG)

    for left in tl.range(done, strip.end, CONFIG.gather_cols, num_stages=1, disable_licm=True):
        elements = left + tl.arange(0, CONFIG.gather_cols)
        x_weights = lane_weights(
            strip.taps, elements, strip.centres, strip.origins, FORMAT.pixel, CONFIG
        )
        for row in tl.range(0, down.count, CONFIG.tile_rows, num_stages=1):
            ys = row + tl.arange(0, CONFIG.tile_rows)
            offsets = side_by_side(ys[:, None] * plane.row, elements[None, :] * plane.step)
            exists = (ys < down.count)[:, None] & (elements < strip.end)[None, :]
            values, y_weights = (
                tl.load(corner + offsets, exists, other=0),
                _row_weights(down, centres, row, CONFIG),
            )
            if CONFIG.in_halves:
                sums = _add_bytes(
                    sums, values, (y_weights, (x_weights,)), strip.gains, middle, CONFIG
                )
            else:
                sums = _add_floats(sums, values, (y_weights, x_weights), strip.gains, CONFIG)

    gains = normaliser(down, centres, CONFIG)[:, None]
    if not CONFIG.in_halves:
        return (tl.where(sums[1] > 0, float("nan"), sums[0] * gains),)
    elif FORMAT.is_paired:
        return sums[0] * gains + MIDDLE, sums[1] * gains + MIDDLE
    else:
        return (sums[0] * gains + MIDDLE,)

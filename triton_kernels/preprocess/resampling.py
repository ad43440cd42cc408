"""Resamples one plane, as two matrix products on the tensor cores.

A tile of pixels times the columns' weights gives narrow rows, and the rows' weights times those
give the result. Most weights are 0, yet this is far cheaper than reading each tap by itself.

    result[rows, lanes] += y_weights[rows, y] @ (pixels[y, x] @ x_weights[x, lanes])

A lane is one column of the result, in one of the channels that are interleaved in the plane. A
program goes down a strip of columns, a block of rows at a time.

Aligned uint8 and uint16 take the fast way: the strip's first tile is read in wide loads, with weights that are
worked out once. The plan makes strips no wider than that. All else is read an element at a time.
Both ways are in one kernel, so that a new size of frame compiles nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.launch import align_down, side_by_side, whole_vectors
from .weights import Taps, lane_weights, normaliser, weigh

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
    PER_WORD: tl.constexpr = 2 if FORMAT.kind == "bytes" else 1
    skipped = (start.to(tl.int64) & 15).to(tl.int32) * PER_WORD // 2 * plane.is_aligned
    end = skipped + (taps.length - 1) * FORMAT.pixel + (plane.channels - 1) * plane.channel + 1
    centres, origins = (
        taps.centre + lanes[0] * taps.filter.scale,
        skipped + lanes[1] * plane.channel,
    )
    weights = ()
    if CONFIG.in_halves:
        # Tensor cores take their operands from shared memory in 16-bit words. So bytes are read two
        # at a time, and the first and the second each have a matrix of weights.
        for i in tl.static_range(PER_WORD):
            elements = tl.arange(0, FORMAT.words) * PER_WORD + i
            weights += (lane_weights(taps, elements, centres, origins, FORMAT.pixel, CONFIG),)
    end, gains = tl.where(taps.length > 0, end, 0), normaliser(taps, centres, CONFIG)
    return Strip(start - skipped, end, plane, taps, centres, origins, gains, weights)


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
def _to_tf32(values: tl.tensor) -> tl.tensor:
    """Keep the 10 bits of fraction that tensor cores use."""
    return (values.to(tl.int32, bitcast=True) & -(2**13)).to(tl.float32, bitcast=True)


@triton.jit
def _narrow(
    narrow: tl.tuple,
    pixels: tl.tensor,
    weights: tl.tuple,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Add a tile times its columns' weights.

    The two sums are of each word's two bytes. For floats the second counts what is not finite.
    """
    first, second = narrow
    if CONFIG.in_halves:
        first = tl.dot(_as_half(pixels, 0, CONFIG), weights[0], first)
        if FORMAT.kind != "bytes":
            second = tl.dot(_as_half(pixels, 1, CONFIG), weights[0], second)
        elif len(weights) == 2:
            first = tl.dot(_as_half(pixels, 1, CONFIG), weights[1], first)
    else:
        values = (pixels != 0 if CONFIG.is_bool else pixels).to(tl.float32)
        if pixels.dtype.is_floating():  # a weight of 0 times NaN would spoil the whole block
            is_finite = tl.abs(values) < float("inf")
            values = tl.where(is_finite, values, 0.0)
            second = tl.dot((~is_finite).to(tl.float16), (weights[0] != 0).to(tl.float16), second)
        if CONFIG.precision == "ieee":
            first = tl.dot(values, weights[0], first, input_precision="ieee")
        else:  # as "tf32x3", but without its checks for infinities, which take most of its time
            coarse, coarse_weights = _to_tf32(values), _to_tf32(weights[0])
            first = tl.dot(values - coarse, coarse_weights, first, input_precision="tf32")
            first = tl.dot(coarse, weights[0] - coarse_weights, first, input_precision="tf32")
            first = tl.dot(coarse, coarse_weights, first, input_precision="tf32")
    return first, second


@triton.jit
def _add_rows(
    sums: tl.tuple,
    narrow: tl.tuple,
    rows: tl.tuple,
    gains: tl.tensor,
    FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Add the rows' weights times those narrow rows that are new. `centres` count from the tile."""
    first, second = sums
    down, centres, is_new, middle = rows
    indices = tl.arange(0, CONFIG.tile_rows).to(tl.float32)
    weights = weigh(down.filter, indices[None, :], centres[:, None], CONFIG)
    used = is_new.to(tl.float32)[:, None]
    gains = (gains * (16777216.0 if CONFIG.in_halves else 1.0))[None, :] * used
    if FORMAT.kind == "floats":
        first = tl.dot(weights, narrow[0] * gains, first, input_precision=CONFIG.precision)
        second = tl.dot((weights != 0).to(tl.float16), (narrow[1] > 0).to(tl.float16), second)
    elif FORMAT.kind == "words":  # two halves hold the value between them
        values = (narrow[0] / 256 + narrow[1]) * gains
        coarse = values.to(tl.float16)
        first = tl.dot(weights, coarse, first)
        first = tl.dot(weights, (values - coarse).to(tl.float16), first)
    else:
        middles = used * middle
        first = tl.dot(weights, (narrow[0] * gains - middles).to(tl.float16), first)
        if FORMAT.kind == "pairs":
            second = tl.dot(weights, (narrow[1] * gains - middles).to(tl.float16), second)
    return first, second


@triton.jit
def resample(strip: Strip, down: Taps, FORMAT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """One block `(CONFIG.rows, lanes)`, or for pairs U and V. Values in a bar mean nothing."""
    plane = strip.plane
    corner = strip.start + down.first * plane.row
    PER_WORD: tl.constexpr = 2 if FORMAT.kind == "bytes" else 1
    done = plane.is_aligned * (FORMAT.words * PER_WORD)  # elements that the wide loads take
    middle = tl.where((done > 0) & (done < strip.end), MIDDLE / 2, MIDDLE)
    # Adding a product of zeros gives the centres, and so the weights, the layout of a product's
    # rows. The weights then reach the tensor cores without passing through shared memory.
    zeros = tl.dot(
        tl.zeros((CONFIG.rows, 16), tl.float16), tl.zeros((16, CONFIG.lanes), tl.float16)
    )
    centres = down.centre + tl.arange(0, CONFIG.rows) * down.filter.scale + tl.sum(zeros, 1)
    nothing, rows = (
        tl.zeros((CONFIG.tile_rows, CONFIG.lanes), tl.float32),
        tl.arange(0, CONFIG.tile_rows),
    )
    sums = zeros, zeros

    if CONFIG.in_halves:
        # Masks would cost more than the loads. So columns past the strip repeat its last ones, and
        # a tile that would pass the last tap moves up, as far as the plane allows.
        cols = tl.arange(0, FORMAT.words)
        last = tl.maximum(strip.end - 1, 0) // (8 * PER_WORD)
        pitch = whole_vectors(plane.row.to(tl.int32) // PER_WORD, 8)
        places = (rows[:, None] * pitch + (tl.minimum(cols // 8, last) * 8 + cols % 8)[None, :]).to(
            tl.uint32
        )
        lowest = tl.maximum(down.length - CONFIG.tile_rows, -down.first)
        count = tl.where(strip.end > 0, down.length * plane.is_aligned, 0)
        for next_row in tl.range(0, count, CONFIG.tile_rows, num_stages=CONFIG.stages):
            top = tl.minimum(next_row, lowest)
            words, _ = align_down(corner + top * plane.row, tl.uint16)
            narrow = _narrow(
                (nothing, nothing), tl.load(words + places), strip.weights, FORMAT, CONFIG
            )
            is_new = (rows >= next_row - top) & (rows < down.length - top)
            sums = _add_rows(
                sums, narrow, (down, centres - top, is_new, middle), strip.gains, FORMAT, CONFIG
            )

    for row in tl.range(
        0, tl.where(done < strip.end, down.length, 0), CONFIG.tile_rows, disable_licm=True
    ):
        rest = nothing, nothing
        STAGES: tl.constexpr = 1 if CONFIG.in_halves else CONFIG.stages
        for left in tl.range(done, strip.end, CONFIG.gather_cols, num_stages=STAGES):
            elements = left + tl.arange(0, CONFIG.gather_cols)
            offsets = side_by_side(
                (row + rows)[:, None] * plane.row, elements[None, :] * plane.step
            )
            exists = (rows < down.length - row)[:, None] & (elements < strip.end)[None, :]
            values = tl.load(corner + offsets, exists, other=0)
            weights = lane_weights(
                strip.taps, elements, strip.centres, strip.origins, FORMAT.pixel, CONFIG
            )
            rest = _narrow(rest, values, (weights,), FORMAT, CONFIG)
        sums = _add_rows(
            sums,
            rest,
            (down, centres - row, rows < down.length - row, middle),
            strip.gains,
            FORMAT,
            CONFIG,
        )

    gains = normaliser(down, centres, CONFIG)[:, None]
    if FORMAT.kind == "floats":
        means = (tl.where(sums[1] > 0, float("nan"), sums[0] * gains),)
    elif FORMAT.kind == "words":
        means = (sums[0] * (gains * 256),)
    elif FORMAT.kind == "pairs":
        means = sums[0] * gains + MIDDLE, sums[1] * gains + MIDDLE
    else:
        means = (sums[0] * gains + MIDDLE,)
    return means

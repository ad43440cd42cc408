"""The two matrix products that resample a tile of pixels, on the tensor cores.

The tile times its columns' weights gives narrow rows, and the rows' weights times those give the
result. Most weights are 0, yet this is far cheaper than reading each tap by itself.

    sums[rows, outputs] += row_weights[rows, y] @ (pixels[y, x] @ column_weights[x, outputs])

An output is one column of the result, in one of the channels that are interleaved in the plane.
Each product has a pair of sums, whose meaning depends on `FORMAT.kind`:

    kind      narrow rows                 sums
    "bytes"   the value, unused           the value, unused
    "pairs"   U, V                        U, V
    "words"   low byte, high byte         the value over 256, unused
    "floats"  the value, non-finite taps  the value, non-finite taps
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .weights import AxisFilter, weigh


class RowWeighing(NamedTuple):
    """How a block weighs narrow rows."""

    filter: AxisFilter
    centres: tl.tensor  # of the block's rows, counted from its first tap
    gain: tl.tensor  # brings the narrow rows near the pixels' own range
    middle: tl.tensor  # what each pass over the rows takes off bytes, to round them less


@triton.jit
def _as_half(values: tl.tensor, BYTE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """One byte of each value. Its bits are a subnormal float16, of its value over 2**24."""
    if CONFIG.has_ptx and values.dtype.is_uint16():  # the compiler would take the words one by one
        CODE: tl.constexpr = "prmt.b32 $0, $1, 0, " + ("0x4341;" if BYTE else "0x4240;")
        return tl.inline_asm_elementwise(CODE, "=r,r", [values], tl.float16, is_pure=True, pack=2)
    else:
        return (values.to(tl.uint16) >> 8 * BYTE & 255).to(tl.float16, bitcast=True)


@triton.jit
def _to_tf32(values: tl.tensor) -> tl.tensor:
    """Keep the 10 bits of fraction that tensor cores use."""
    return (values.to(tl.int32, bitcast=True) & -(2**13)).to(tl.float32, bitcast=True)


@triton.jit
def no_rows(CONFIG: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((CONFIG.tile_rows, CONFIG.outputs), tl.float32)
    return zeros, zeros


@triton.jit
def add_columns(
    narrow: tl.tuple, pixels: tl.tensor, weights: tl.tuple, KIND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """The first product. Bytes that were read as words have a matrix for each byte of the word."""
    first, second = narrow
    if CONFIG.in_halves:
        first = tl.dot(_as_half(pixels, 0, CONFIG), weights[0], first)
        if KIND != "bytes":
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
def add_rows(
    sums: tl.tuple,
    narrow: tl.tuple,
    top: tl.tensor,
    is_used: tl.tensor,
    rows: RowWeighing,
    KIND: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The second product, for narrow rows that start `top` rows after the block's first tap."""
    first, second = sums
    # Bits 1 and 2 of an index come from the thread's number. The rest is then a constant in the
    # code, which needs no register.
    indices = tl.arange(0, CONFIG.tile_rows)[None, :]
    centres = (rows.centres - top)[:, None] - (indices & 6)
    weights = weigh(rows.filter, (indices & ~6).to(tl.float32), centres, CONFIG)
    used = is_used.to(tl.float32)[:, None]
    gains = used * (rows.gain * (2.0**24 if CONFIG.in_halves else 1.0))
    if KIND == "floats":
        first = tl.dot(weights, narrow[0] * gains, first, input_precision=CONFIG.precision)
        second = tl.dot((weights != 0).to(tl.float16), (narrow[1] > 0).to(tl.float16), second)
    elif KIND == "words":  # two halves hold the value between them
        values = (narrow[0] / 256 + narrow[1]) * gains
        coarse = values.to(tl.float16)
        first = tl.dot(weights, coarse, first)
        first = tl.dot(weights, (values - coarse).to(tl.float16), first)
    else:
        middles = used * rows.middle
        first = tl.dot(weights, (narrow[0] * gains - middles).to(tl.float16), first)
        if KIND == "pairs":
            second = tl.dot(weights, (narrow[1] * gains - middles).to(tl.float16), second)
    return first, second


@triton.jit
def to_means(
    sums: tl.tuple, down: tl.tensor, across: tl.tensor, middle: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """One block, or for pairs U and V. `down` and `across` normalise each axis's weights."""
    if KIND == "floats":
        means = (tl.where(sums[1] > 0, float("nan"), sums[0] * down * across),)
    elif KIND == "words":
        means = (sums[0] * (down * 256) * across,)
    else:
        means = ((sums[0] * down + middle) * across,)
        if KIND == "pairs":
            means += ((sums[1] * down + middle) * across,)
    return means

"""Makes each pixel's mean and deviation with little float64, for GPUs where it is slow.

A division and a square root in float64 would take longer there than reading a hundred frames.
Counts are at most `LONGEST_NARROW_SUM`.
"""

import triton
import triton.language as tl

from ..common import float_pairs
from ..common.moments import Moments


@triton.jit
def _as_pair(integers: tl.tensor) -> tl.tuple:
    rounded = integers.to(tl.float32)
    return rounded, (integers - rounded.to(tl.int32)).to(tl.float32)


@triton.jit
def rounded_quotient(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of 32-bit integers. The remainder of the first division is exact."""
    dividend, rest = _as_pair(total)
    divisor = count.to(tl.float32)
    guess = tl.div_rn(dividend, divisor)
    return guess + tl.div_rn(tl.fma(guess, -divisor, dividend) + rest, divisor)


@triton.jit
def _rounded_root(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The float32 nearest to the root of a quotient, by bisection among the eight around a guess.

    The two sides of a comparison may wrap round, but they are close, so their difference is right.
    """
    guess = tl.sqrt_rn(tl.div_rn(dividend.to(tl.float32), divisor.to(tl.float32)))
    bits = guess.to(tl.int32, bitcast=True) - 4
    for level in tl.static_range(2, -1, -1):
        below = bits + (1 << level) - 1
        midpoint = (2 * (below & 0x7FFFFF) + (2**24 + 1)).to(tl.int64)
        shift = (151 - (below >> 23) & 63).to(tl.int64)
        is_above = (dividend << shift << shift) - midpoint * midpoint * divisor > 0
        bits = tl.where(is_above, below + 1, bits)
    return tl.where((dividend > 0) & (divisor > 0), bits.to(tl.float32, bitcast=True), guess)


@triton.jit
def _root(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Of a float64, which is cut into a power of 4 and a pair from 1 to 4, over an integer."""
    bits = dividend.to(tl.int64, bitcast=True)
    field = (bits >> 52).to(tl.int32) & 2047
    exponent, odd = field - 1023 >> 1, field - 1023 & 1
    top = ((bits >> 29).to(tl.int32) & 0x7FFFFF | 127 + odd << 23).to(tl.float32, bitcast=True)
    top_rest = (bits.to(tl.int32) & 2**29 - 1).to(tl.float32) * float_pairs.power_of_two(odd - 52)
    bottom, bottom_rest = _as_pair(divisor)
    guess = tl.sqrt(top / bottom)
    product = guess * bottom
    product_rest = tl.fma(guess, bottom, -product) + guess * bottom_rest
    residual = tl.fma(guess, -product, top) + top_rest - guess * product_rest
    root = tl.where(divisor > 0, guess + residual / (2 * product), float("inf"))  # Newton's step
    root *= float_pairs.power_of_two(exponent >> 1)
    root *= float_pairs.power_of_two(exponent + 1 >> 1)
    root = tl.where((bits < 0) | (field == 0), tl.where(divisor > 0, 0.0, float("nan")), root)
    return tl.where(field == 2047, float("nan"), root)


@triton.jit
def mean_and_deviation(sums: Moments, correction: tl.tensor) -> tl.tuple:
    count, pivot, total, squares, low, high = sums
    divisor = count * tl.maximum(count - correction, 0).to(tl.int32)
    if total.dtype.is_floating():
        size = count.to(tl.float32)
        share, wide_size = tl.div_rn(1.0, size), float_pairs.widen(size, 0)
        whole = tl.fma(wide_size, pivot, total)
        mean = whole * float_pairs.widen(tl.fma(share, -size, 1.0) * share, 0)
        mean = tl.fma(whole, float_pairs.widen(share, 0), mean).to(tl.float32)
        mean = tl.where((low == float("-inf")) | (high == float("inf")), low + high, mean)
        std = _root(squares * wide_size - total * total, divisor)
    else:
        mean = rounded_quotient(total, count)
        std = _rounded_root(squares.to(tl.int64) * count - total.to(tl.int64) * total, divisor)
    return mean, std

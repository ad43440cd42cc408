"""Arithmetic on pairs of float32, for GPUs whose float64 is slow.

A pair stands for the sum of a rounded value and its rest. The compiler may fuse a product with a
sum, so every product that is added here is either exact or a `tl.fma`.
"""

import torch
import triton
import triton.language as tl

from .float64 import has_slow_float64


def uses_pairs(arch: int, *dtypes: torch.dtype) -> bool:
    """Whether pairs should replace float64. Float32 must hold every value of the dtypes."""
    return has_slow_float64(arch) and all(d.itemsize <= 2 or d is torch.float32 for d in dtypes)


@triton.jit
def two_sum(left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """Knuth's exact sum. Its rest is NaN if the rounded sum is not finite."""
    rounded = left + right
    taken = rounded - left
    return rounded, (left - (rounded - taken)) + (right - taken)


@triton.jit
def fast_two_sum(larger: tl.tensor, smaller: tl.tensor) -> tl.tuple:
    """Dekker's exact sum. `larger` must be a multiple of the last place of `smaller`."""
    rounded = larger + smaller
    return rounded, smaller - (rounded - larger)


@triton.jit
def exponent_field(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) >> 23 & 255


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """For exponents from -126 to 127."""
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def widen(values: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`values * 2**exponent` in float64, made with integers because a conversion is slow too."""
    is_denormal = exponent_field(values) == 0
    values = tl.where(is_denormal, values * 2.0**24, values)
    bits, field = values.to(tl.int32, bitcast=True), exponent_field(values)
    wide_field = field + exponent + tl.where(is_denormal, 896 - 24, 896)
    wide_field = tl.where(field == 0, 0, tl.where(field == 255, 2047, wide_field))
    upper = bits >> 3 & ~0x7FF00000 | wide_field << 20
    lower = (bits << 29).to(tl.uint32, bitcast=True)
    return (upper.to(tl.int64) << 32 | lower.to(tl.int64)).to(tl.float64, bitcast=True)


@triton.jit
def widen_pair(rounded: tl.tensor, rest: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return widen(rounded, exponent) + widen(rest, exponent)


@triton.jit
def wide_sum(terms: tl.tuple, rest: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The terms and a small `rest`, summed as a pair and then widened. Infinities are kept."""
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total, lost = two_sum(total, terms[i])
        rest += lost
    return widen_pair(total, tl.where(rest == rest, rest, 0.0), exponent)

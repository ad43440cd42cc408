"""Finds the bin of a value, exactly where `numpy.histogram` puts it."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchframes.core.bins import Bins, compares_in_float32
from torchframes.core.layout import sums_exactly, value_range

from ..common.float64 import has_slow_float64
from ..common.launch import from_bits
from ..common.sorting import columns, joined

LARGEST_SCALE = 1e30  # integers in bins this narrow all equal `first`, and 0 * infinity is NaN


class BinRule(NamedTuple):
    """The last four are the bits of floats, which `_as_float` reads."""

    number: tl.int32
    shift: tl.int32  # see `Bins.shift`; -1 if there is none
    low: tl.int32  # if there is a shift
    first: tl.int64  # the lowest value that counts
    last: tl.int64
    scale: tl.int64  # bins in a step of 1
    offset: tl.int64  # bins below `first`, plus a half for rounding


def edge_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which values of `dtype` are compared with edges."""
    return torch.float32 if compares_in_float32(dtype) or sums_exactly(dtype) else torch.float64


def describe_bins(bins: Bins, dtype: torch.dtype, arch: int) -> BinRule:
    first, last, scale, shift = bins.low, bins.high, 1 / bins.width, None
    if sums_exactly(dtype):
        lowest, highest = value_range(dtype)
        first, last = max(math.ceil(first), lowest), min(math.floor(last), highest)
        shift = bins.shift
    elif compares_in_float32(dtype):
        first, last = torch.tensor([first, last], dtype=torch.float32, device="cpu").tolist()
    offset = (first - bins.low) * scale + 0.5
    scale = min(scale, LARGEST_SCALE) if sums_exactly(dtype) else scale
    by_shift = (-1, 0) if shift is None else (shift, int(bins.low))
    reals = torch.tensor([first, last, scale, offset], dtype=torch.float64, device="cpu")
    is_narrow = has_slow_float64(arch) and edge_dtype(dtype) is torch.float32
    bits = reals.float().view(torch.int32) if is_narrow else reals.view(torch.int64)
    return BinRule(bins.number, *by_shift, *bits.tolist())


@triton.jit
def _as_float(bits: tl.tensor, real: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """To save registers, ptxas repeats a conversion from float64 in the loop."""
    if has_slow_float64(ARCH) and real.is_fp32():
        value = bits.to(tl.int32).to(real, bitcast=True)
    else:
        value = from_bits(bits).to(real)
    return value


@triton.jit
def find_bins(
    values: tl.tensor,
    uses: tl.tensor,
    inside: tl.tensor,
    edges: tl.tensor,
    rule: BinRule,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Each value's bin, or -1. Arithmetic finds the nearest edge, and a comparison the side."""
    real: tl.constexpr = edges.dtype.element_ty
    values, first = values.to(real), _as_float(rule.first, real, ARCH)
    guess = (values - first) * _as_float(rule.scale, real, ARCH)
    guess += _as_float(rule.offset, real, ARCH)
    # Limits that nothing passes take less work than joining four conditions for each pixel.
    low = tl.where(uses, first, float("nan"))
    high = tl.where(inside, _as_float(rule.last, real, ARCH), float("nan"))
    counts = (values >= low) & (values <= high)
    nearest = tl.minimum(tl.where(counts, guess, 0.0).to(tl.int32), rule.number)
    is_below = tl.where(counts, values, float("-inf")) < _gather(edges, nearest)
    return tl.minimum(nearest - is_below.to(tl.int32), rule.number - 1)


@triton.jit
def _gather(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A column at a time, or Triton would move the indices between threads."""
    if len(index.shape) == 1:
        found = tl.load(table + index)
    else:
        found = joined([tl.load(table + column) for column in columns(index)])
    return found

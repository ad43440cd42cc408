"""Finds the bin of a value, exactly where `numpy.histogram` puts it."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchframes.core.bins import Bins, compares_in_float32
from torchframes.core.layout import sums_exactly, value_range

from ..common.launch import float_bits, from_bits
from ..common.sorting import columns, joined

LARGEST_SCALE = 1e30  # integers in bins this narrow all equal `first`, and 0 * infinity is NaN


class BinRule(NamedTuple):
    """The last four are from `float_bits`."""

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


def describe_bins(bins: Bins, dtype: torch.dtype) -> BinRule:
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
    return BinRule(bins.number, *by_shift, *map(float_bits, (first, last, scale, offset)))


@triton.jit
def find_bins(
    values: tl.tensor, uses: tl.tensor, inside: tl.tensor, edges: tl.tensor, rule: BinRule
) -> tl.tensor:
    """Each value's bin, or -1. Arithmetic finds the nearest edge, and a comparison the side."""
    real: tl.constexpr = edges.dtype.element_ty
    values, first = values.to(real), from_bits(rule.first).to(real)
    guess = (values - first) * from_bits(rule.scale).to(real) + from_bits(rule.offset).to(real)
    # Limits that nothing passes take less work than joining four conditions for each pixel.
    low = tl.where(uses, first, float("nan"))
    high = tl.where(inside, from_bits(rule.last).to(real), float("nan"))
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

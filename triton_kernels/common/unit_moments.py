"""Keeps the `Moments` of the units that a lane reads.

8- and 16-bit values are summed in 32 bits within a unit, and in 64 from unit to unit. For others
each column of the vector has its own moments, in float64. Where float64 is slow, a unit is one run
of `pair_moments.py`.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from torchframes.core.layout import sums_exactly, value_range

from . import moments, packed, pair_moments
from .moments import Moments
from .sorting import columns


@dataclass(frozen=True)
class SumConfig:
    """What is summed. The extremes are those of the values' dtype."""

    stats: bool
    lowest: float
    highest: float
    exact: bool  # whether the sums are integers
    bools: bool
    pairs: bool  # whether a unit is summed in pairs of float32

    @classmethod
    def of(cls, dtype: torch.dtype, stats: bool, pairs: bool) -> "SumConfig":
        exact = sums_exactly(dtype)
        return cls(stats, *value_range(dtype), exact, dtype is torch.bool, pairs and not exact)


@triton.jit
def start(
    lane: tl.tensor, dtype: tl.constexpr, SUMS: tl.constexpr, CONFIG: tl.constexpr
) -> Moments:
    like = tl.zeros((lane.shape[0], 1 if SUMS.exact or SUMS.pairs else CONFIG.vector), tl.int32)
    empty = moments.start(like, dtype, True, True, SUMS.lowest, SUMS.highest)
    return moments.widen(empty) if SUMS.exact else empty


@triton.jit
def _add_unit(sums: Moments, unit: Moments, inside: tl.tensor, SUMS: tl.constexpr) -> Moments:
    unit = moments.reduce(unit, inside, 1, SUMS.stats, SUMS.lowest, SUMS.highest)
    return moments.merge(sums, Moments(*[field[:, None] for field in unit]), False)


@triton.jit
def as_run(rows: tl.tuple, like: tl.tensor) -> tl.tuple:
    """Each pixel of a unit as a block of one column. The rows broadcast to the shape of `like`."""
    run = ()
    for i in tl.static_range(len(rows)):
        each = columns(tl.broadcast_to(rows[i], like.shape))
        for column in tl.static_range(len(each)):
            run += (each[column][:, None],)
    return run


@triton.jit
def add(
    sums: Moments,
    values: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    dtype: tl.constexpr,
    SUMS: tl.constexpr,
) -> Moments:
    """Add a unit's rows, which must be 0 where they are not used.

    Their squares must fit where those of `dtype` do. See `units.uses` and `units.inside`.
    """
    if SUMS.pairs:
        chosen = as_run([use & inside for use in uses], inside)
        sums = pair_moments.add(sums, as_run(values, inside), chosen)
    elif sums.total.dtype.is_floating():
        for i in tl.static_range(len(values)):
            value = tl.where(inside, values[i], tl.zeros_like(values[i]))
            sums = moments.add(sums, value, uses[i] & inside, SUMS.stats)
    else:
        unit = moments.start(inside, dtype, True, SUMS.stats, SUMS.lowest, SUMS.highest)
        for i in tl.static_range(len(values)):
            unit = moments.add(unit, values[i], uses[i], SUMS.stats)
        sums = _add_unit(sums, unit, inside, SUMS)
    return sums


@triton.jit
def add_words(
    sums: Moments,
    words: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    SUMS: tl.constexpr,
    ARCH: tl.constexpr,
) -> Moments:
    unit = packed.start(inside)
    for i in tl.static_range(len(words)):
        unit = packed.add(unit, words[i], uses[i] & inside, True, SUMS.stats, ARCH)
    return _add_unit(sums, packed.finish(unit, SUMS.highest), True, SUMS)


@triton.jit
def finish(sums: Moments, SUMS: tl.constexpr, CONFIG: tl.constexpr) -> Moments:
    """Merge the lanes of each rectangle."""
    sums = moments.widen(sums)
    return moments.reduce(sums, True, CONFIG.lanes, SUMS.stats, SUMS.lowest, SUMS.highest)

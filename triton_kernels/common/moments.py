"""Running statistics inside a kernel: start them, add values, reduce them, write them out.

Without STATS only `count` and `total` are kept up, and the compiler drops the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

FIELDS = tl.constexpr(6)
FIELDS_WITHOUT_STATS = tl.constexpr(2)


class Moments(NamedTuple):
    """`total` and `squares` sum `value - pivot` and its square.

    For 8- and 16-bit integers the pivot is 0 and the sums are exact. Other dtypes take a finite
    pivot from the data, so that the variance does not cancel.
    """

    count: tl.tensor
    pivot: tl.tensor
    total: tl.tensor
    squares: tl.tensor
    low: tl.tensor
    high: tl.tensor


class StatsPointers(NamedTuple):
    """Where the results go. All but the mean are None for an op that gives only means."""

    mean: tl.tensor
    std: tl.tensor
    min: tl.tensor
    max: tl.tensor
    count: tl.tensor


NO_OUTS = (None,) * 5


def count_fields(stats: bool) -> int:
    """How many int64 values `store_partial` writes."""
    return int((FIELDS if stats else FIELDS_WITHOUT_STATS).value)


@triton.jit
def start(
    like: tl.tensor,
    dtype: tl.constexpr,
    MASKED: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> Moments:
    """Empty moments in the shape of `like`, each with room for 256 values of `dtype`."""
    bits: tl.constexpr = dtype.primitive_bitwidth
    if dtype.is_floating():
        value_type: tl.constexpr = tl.float64 if bits == 64 else tl.float32
        total = tl.zeros(like.shape, tl.float64 if STATS else value_type)
        squares = total
    elif bits <= 16:
        value_type: tl.constexpr = tl.int32  # type: ignore[no-redef]
        total = tl.zeros(like.shape, tl.int32)
        squares = tl.zeros(like.shape, tl.int32 if bits == 8 else tl.int64)
    else:
        value_type: tl.constexpr = dtype  # type: ignore[no-redef]
        total = tl.zeros(like.shape, tl.float64)
        squares = total
    low = tl.full(like.shape, HIGHEST, value_type)
    high = tl.full(like.shape, LOWEST, value_type)
    count = tl.zeros(like.shape if MASKED else (like.shape[0], 1), tl.int32)
    return Moments(count, total, total, squares, low, high)


@triton.jit
def widen(moments: Moments) -> Moments:
    """The same moments, with room for any number of values."""
    count, pivot, total, squares, low, high = moments
    if not total.dtype.is_floating():
        total, squares = total.to(tl.int64), squares.to(tl.int64)
    return Moments(count.to(tl.int64), pivot, total, squares, low, high)


@triton.jit
def add(
    moments: Moments,
    value: tl.tensor,
    use: tl.tensor,
    STATS: tl.constexpr,
    PIVOTS: tl.constexpr = True,
) -> Moments:
    """Add `value` where `use` holds. It must be 0 elsewhere."""
    count, pivot, total, squares, low, high = moments
    value = value.to(low.dtype)
    term = value.to(total.dtype)
    if STATS:
        if PIVOTS and total.dtype.is_floating():
            finite = tl.abs(value) < float("inf") if value.dtype.is_floating() else True
            pivot = tl.where((count == 0) & finite, term, pivot)
            term = tl.where(use, term - pivot, 0.0)
        squares += term.to(squares.dtype) * term.to(squares.dtype)
        low = tl.where(use, tl.minimum(low, value, tl.PropagateNan.ALL), low)
        high = tl.where(use, tl.maximum(high, value, tl.PropagateNan.ALL), high)
    return Moments(count + use.to(count.dtype), pivot, total + term, squares, low, high)


@triton.jit
def merge(first: Moments, second: Moments, PIVOTS: tl.constexpr) -> Moments:
    """Of the two pivots, keep the one nearer the mean. It is still a value from the data."""
    count, pivot, total, squares, low, high = first
    other_count, other_pivot, other_total, other_squares, other_low, other_high = second
    if PIVOTS:
        apart = other_pivot - pivot
        both = total + other_total
        nearer = tl.abs(both - count * apart) < tl.abs(both + other_count * apart)
        switch = (count == 0) | (nearer & (other_count > 0))
        moved = tl.where(switch, -apart, apart)
        moved_count = tl.where(switch, count, other_count)
        moved_total = tl.where(switch, total, other_total)
        moved = tl.where(moved_count > 0, moved, 0.0)
        pivot = tl.where(switch, other_pivot, pivot)
        squares += moved * (2 * moved_total + moved_count * moved)
        total += moved_count * moved
    low = tl.minimum(low, other_low, tl.PropagateNan.ALL)
    high = tl.maximum(high, other_high, tl.PropagateNan.ALL)
    return Moments(
        count + other_count, pivot, total + other_total, squares + other_squares, low, high
    )


@triton.jit
def fold_lanes(
    values: tl.tensor, fold: tl.constexpr, GROUP: tl.constexpr, APART: tl.constexpr
) -> tl.tensor:
    """Fold each row, then each GROUP of rows that lie APART. Every row gets its group's result."""
    rows = fold(values, 1)
    if GROUP > 1:
        if APART > 1:
            groups = tl.reshape(rows, rows.shape[0] // (GROUP * APART), GROUP, APART)
        else:
            groups = tl.reshape(rows, rows.shape[0] // GROUP, GROUP)
        folded = tl.expand_dims(fold(groups, 1), 1)
        rows = tl.reshape(tl.broadcast_to(folded, groups.shape), rows.shape)
    return rows


@triton.jit
def reduce(
    moments: Moments,
    use: tl.tensor,
    GROUP: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    APART: tl.constexpr = 1,
) -> Moments:
    """Merge 2-D moments, where `use` holds, over each GROUP of rows that lie APART.

    Gives one result a row.
    """
    counts, pivots, totals, squares, lows, highs = moments
    counts = tl.where(use, counts, 0)
    totals = tl.where(use, totals, 0)
    count = fold_lanes(counts, tl.sum, GROUP, APART)
    pivot = tl.zeros(count.shape, totals.dtype)
    square = pivot
    low = tl.zeros(count.shape, lows.dtype)
    high = low
    if STATS:
        squares = tl.where(use, squares, 0)
        lows = tl.where(use, lows, tl.full(lows.shape, HIGHEST, lows.dtype))
        highs = tl.where(use, highs, tl.full(highs.shape, LOWEST, highs.dtype))
        low = fold_lanes(lows, tl.min, GROUP, APART)
        high = fold_lanes(highs, tl.max, GROUP, APART)
        if lows.dtype.is_floating():
            spoiled = fold_lanes(
                tl.where(lows != lows, lows, 0.0), tl.sum, GROUP, APART
            )  # tl.min skips NaN
            low = tl.where(spoiled != spoiled, spoiled, low)
            high = tl.where(spoiled != spoiled, spoiled, high)
        if totals.dtype.is_floating():
            pivots = tl.where(counts > 0, pivots, 0.0)
            # Near the mean, and exactly the value of a flat tile.
            pivot = fold_lanes(pivots * counts + totals, tl.sum, GROUP, APART) / tl.maximum(
                count, 1
            )
            pivot = tl.where(low == high, low.to(tl.float64), pivot)
            moved = tl.where(counts > 0, pivots - pivot[:, None], 0.0)
            squares += moved * (2 * totals + counts * moved)
            totals += counts * moved
        else:
            squares = squares.to(tl.int64)
        square = fold_lanes(squares, tl.sum, GROUP, APART)
    return Moments(count, pivot, fold_lanes(totals, tl.sum, GROUP, APART), square, low, high)


@triton.jit
def _to_bits(values: tl.tensor) -> tl.tensor:
    if values.dtype.is_floating():
        values = values.to(tl.float64).to(tl.int64, bitcast=True)
    return values.to(tl.int64)


@triton.jit
def store_partial(
    place: tl.tensor,
    field_stride: tl.tensor,
    moments: Moments,
    live: tl.tensor,
    STATS: tl.constexpr,
) -> None:
    """Write moments to int64 scratch, for `load_partial` in a later kernel."""
    count, pivot, total, squares, low, high = moments
    fields = (count, total, pivot, squares, low, high)
    for i in tl.static_range(FIELDS if STATS else FIELDS_WITHOUT_STATS):
        tl.store(place + i * field_stride, _to_bits(fields[i]), live)


@triton.jit
def _load_field(place: tl.tensor, live: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    values = tl.load(place, live, other=0)
    if FLOAT:
        values = values.to(tl.float64, bitcast=True)
    return values


@triton.jit
def load_partial(
    place: tl.tensor,
    field_stride: tl.tensor,
    live: tl.tensor,
    STATS: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> Moments:
    """What `store_partial` wrote for values of a dtype that ends at HIGHEST, in 64 bits."""
    float_values: tl.constexpr = HIGHEST > 2**63
    float_sums: tl.constexpr = HIGHEST > 2**16
    count = _load_field(place, live, False)
    total = _load_field(place + field_stride, live, float_sums)
    live = live & STATS
    pivot = _load_field(place + 2 * field_stride, live, float_sums)
    squares = _load_field(place + 3 * field_stride, live, float_sums)
    low = _load_field(place + 4 * field_stride, live, float_values)
    high = _load_field(place + 5 * field_stride, live, float_values)
    return Moments(count, pivot, total, squares, low, high)


@triton.jit
def _about_mean(moments: Moments, mean: tl.tensor) -> tl.tuple:
    """The total and the squares in float64. Integer sums first move their pivot next to `mean`."""
    count, _, total, squares, _, _ = moments
    if not total.dtype.is_floating():
        nearest = tl.floor(tl.where(count > 0, mean, 0.0) + 0.5).to(tl.int64)
        remainder = total - nearest * count
        squares -= nearest * (total + remainder)
        total = remainder
    return total.to(tl.float64), squares.to(tl.float64)


@triton.jit
def variance(moments: Moments) -> tl.tensor:
    """Of the population, in float64. From integer sums it has the same bits as on the CPU."""
    count, _, total, _, _, _ = moments
    size = count.to(tl.float64)
    total, squares = _about_mean(moments, total.to(tl.float64) / size)
    spread = squares - total * total / size
    return tl.where(spread < 0, 0.0, spread) / size


@triton.jit
def deviation(spread: tl.tensor, count: tl.tensor, correction: tl.tensor) -> tl.tensor:
    """`spread` is the sum of the squared distances from the mean."""
    freedom = tl.maximum(count - correction, 0).to(tl.float64)
    return tl.sqrt(tl.where(spread < 0, 0.0, spread) / freedom)


@triton.jit
def store_others(
    outs: tl.tuple, offset: tl.tensor, std: tl.tensor, moments: Moments, live: tl.tensor
) -> None:
    """Write every result but the mean."""
    count, _, _, _, low, high = moments
    if outs[2].dtype.element_ty.primitive_bitwidth < 64 and low.dtype.is_floating():
        low, high = (
            low.to(tl.float32),
            high.to(tl.float32),
        )  # the interpreter needs this for bfloat16
    tl.store(outs[1] + offset, std, live)
    tl.store(outs[2] + offset, low, live)
    tl.store(outs[3] + offset, high, live)
    tl.store(outs[4] + offset, count, live)


@triton.jit
def store_results(
    outs: tl.tuple,
    offset: tl.tensor,
    moments: Moments,
    live: tl.tensor,
    correction: tl.tensor,
    fits_float32: tl.tensor,
    STATS: tl.constexpr,
) -> None:
    """Write the mean to `outs[0]`; with STATS also std, min, max and count to the others.

    `fits_float32` says that float32 holds every count and sum exactly. Its one rounded division
    then equals the float64 one, which is slow on all but data-centre GPUs.
    """
    count, pivot, total, _, low, high = moments
    if fits_float32:
        mean = tl.div_rn(total.to(tl.float32), count.to(tl.float32)).to(outs[0].dtype.element_ty)
    else:
        mean = (total.to(tl.float64) / count.to(tl.float64)).to(outs[0].dtype.element_ty)
    if STATS:
        size = count.to(tl.float64)
        if total.dtype.is_floating():
            # Merging can make NaN of infinite sums, but the extremes still tell the mean.
            infinite = (low == float("-inf")) | (high == float("inf"))
            mean = tl.where(infinite, low.to(tl.float64) + high, pivot + total / size)
            mean = mean.to(outs[0].dtype.element_ty)
        total, squares = _about_mean(moments, mean)
        spread = squares - total * (total / size)
        store_others(outs, offset, deviation(spread, count, correction), moments, live)
    tl.store(outs[0] + offset, mean, live)

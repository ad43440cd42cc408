"""Sliding means at a cost that does not grow with the window.

For 8- and 16-bit integers, the task "slide" adds each frame to an exact sum as it enters the window
and subtracts it as it leaves.

For other dtypes, the task "spans" never subtracts, so that nothing drifts and a NaN stays in its
own windows. As in van Herk's filter, time is cut into spans of the window's size, and a window is
the end of one span plus the start of the next. Registers hold a group of `CONFIG.unroll` frames.
Where a span has several groups, scratch holds their sums. If the block has enough rows, each group
gets one of them. Otherwise the frames are read again as they leave the window.
"""

import triton
import triton.language as tl

from ..common.launch import whole_vectors
from .float32_results import rounded_quotient
from .loads import (
    EVICT_FIRST,
    EVICT_LAST,
    EVICT_NORMALLY,
    PixelBlock,
    StridedView,
    aligned,
    read,
    reorder,
)


@triton.jit
def _read_group(
    frames: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    time: tl.tensor,
    count: tl.tensor,
    real: tl.constexpr,
    CONFIG: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    values, _ = read(
        frames,
        view,
        block,
        None,
        time,
        count,
        CONFIG,
        CONFIG.unroll,
        CONFIG.along,
        CONFIG.vector,
        EVICT,
    )
    terms = ()
    for i in tl.static_range(CONFIG.unroll):
        terms = terms + ((values[i] != 0 if CONFIG.highest == 1 else values[i]).to(real),)
    return terms


@triton.jit
def _write_mean(
    total: tl.tensor,
    window: tl.tensor,
    target: tl.tuple,
    index: tl.tensor,
    exists: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    places, live, time_stride = target
    if CONFIG.pairs:
        mean = rounded_quotient(total.to(tl.int32), window.to(tl.int32))
    elif CONFIG.wide:
        mean = total.to(tl.float64) / window.to(tl.float64)
    else:
        # For an integer divisor below 2**22, one correction of the product gives the rounded
        # quotient, in a third of a division's instructions. It makes NaN of infinity.
        dividend, divisor = total.to(tl.float32), window.to(tl.float32)
        reciprocal = tl.div_rn(1.0, divisor)
        guess = dividend * reciprocal
        mean = tl.fma(tl.fma(guess, -divisor, dividend), reciprocal, guess)
        if total.dtype.is_floating():
            mean = tl.where(mean == mean, mean, guess)
    mean = reorder(mean.to(places.dtype.element_ty), CONFIG.out_along)
    places += whole_vectors(index * time_stride, CONFIG.out_vector)
    tl.store(places, mean, live & exists, eviction_policy=EVICT_FIRST)


@triton.jit
def slide(
    frames: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    first: tl.tensor,
    last: tl.tensor,
    window: tl.tensor,
    target: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Write the means of the windows that start from `first` to `last`, by an exact running sum."""
    total = tl.zeros((CONFIG.rows, CONFIG.cols), tl.int64 if CONFIG.wide else tl.int32)
    for time in range(first, first + window - 1, CONFIG.unroll):
        count = tl.minimum(first + window - 1 - time, CONFIG.unroll).to(tl.int32)
        entering = _read_group(frames, view, block, time, count, total.dtype, CONFIG, EVICT_LAST)
        for i in tl.static_range(CONFIG.unroll):
            total += entering[i]
    for time in range(first, last, CONFIG.unroll):
        count = tl.minimum(last - time, CONFIG.unroll).to(tl.int32)
        ahead = time + window - 1
        # The cache should keep what has entered the window, and nothing else.
        entering = _read_group(frames, view, block, ahead, count, total.dtype, CONFIG, EVICT_LAST)
        leaving = _read_group(frames, view, block, time, count, total.dtype, CONFIG, EVICT_FIRST)
        for i in tl.static_range(CONFIG.unroll):
            total += entering[i]
            _write_mean(total, window, target, time + i, i < count, CONFIG)
            total -= leaving[i]


@triton.jit
def _sums_after(terms: tl.tuple) -> tl.tuple:
    """For each term, the sum of those that follow it."""
    sums = (tl.zeros_like(terms[0]),)
    for i in tl.static_range(len(terms) - 1, 0, -1):
        sums = (sums[0] + terms[i],) + sums
    return sums


@triton.jit
def _write_group(
    leaving: tl.tuple,
    between: tl.tensor,
    entering: tl.tuple,
    target: tl.tuple,
    index: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    window: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Write the means from `index` on that lie in `first` to `last`. Gives the entering sum."""
    skipped = tl.minimum(tl.maximum(first - index, 0), CONFIG.unroll).to(tl.int32)
    count = tl.minimum(tl.maximum(last - index, 0), CONFIG.unroll).to(tl.int32)
    entered = tl.zeros_like(entering[0])
    for i in tl.static_range(CONFIG.unroll):
        entered += entering[i]
        total = leaving[i] + entered + between.to(entered.dtype)
        _write_mean(total, window, target, index + i, (i >= skipped) & (i < count), CONFIG)
    return entered


@triton.jit
def _sums_around(terms: tl.tuple, slots: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """For each row's group, the sums of the groups above it and below it.

    They go through scratch, because for a scan or a gather Triton would spread a warp over rows.
    """
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    tl.debug_barrier()
    tl.store(slots, total)
    tl.debug_barrier()
    row = tl.arange(0, CONFIG.rows)[:, None]
    above, below = tl.zeros_like(total), tl.zeros_like(total)
    for other in tl.static_range(CONFIG.rows):
        group_sum = tl.load(slots + (other - row) * CONFIG.cols).to(total.dtype)
        above += tl.where(row > other, group_sum, 0)
        below += tl.where(row < other, group_sum, 0)
    return above, below


@triton.jit
def join_spans(
    frames: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    first: tl.tensor,
    last: tl.tensor,
    window: tl.tensor,
    target: tl.tuple,
    scratch: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Write the means of the windows that start from `first`, which starts a span, to `last`."""
    real: tl.constexpr = tl.float64 if CONFIG.wide else tl.float32
    SIZE: tl.constexpr = CONFIG.rows * CONFIG.cols
    zero = tl.zeros((CONFIG.rows, CONFIG.cols), tl.float64)
    end = last + window - 1  # of the frames
    groups = 1 if CONFIG.rows_are_groups else tl.cdiv(window, CONFIG.unroll)
    if scratch is not None:
        slots = (
            tl.arange(0, CONFIG.rows)[:, None] * CONFIG.cols + tl.arange(0, CONFIG.cols)[None, :]
        )
        slots = (
            aligned(scratch, CONFIG.vector) + tl.program_id(0).to(tl.int64) * groups * SIZE + slots
        )
    if scratch is None or CONFIG.rows_are_groups:
        later = zero.to(real)
        leaving = (later,) * CONFIG.unroll
        ahead = tl.arange(0, CONFIG.rows)[:, None] * CONFIG.unroll if CONFIG.rows_are_groups else 0
        for span in range(first, end, window):
            count = tl.minimum(end - span, window).to(tl.int32) - ahead
            entering = _read_group(frames, view, block, span, count, real, CONFIG, EVICT_NORMALLY)
            between = later
            if CONFIG.rows_are_groups:
                earlier, later = _sums_around(entering, slots, CONFIG)
                between += earlier
            index = span - window + 1
            lowest, stop = first - ahead, index + count
            _write_group(leaving, between, entering, target, index, lowest, stop, window, CONFIG)
            leaving = _sums_after(entering)
    else:
        for span in range(first, end, window):
            stop = tl.minimum(span + window, end)
            earlier = zero  # the entering span's groups so far
            for time in range(span, stop, CONFIG.unroll):
                slot = slots + (time - span) // CONFIG.unroll * SIZE
                size = tl.minimum(span + window - time, CONFIG.unroll).to(tl.int32)
                size = tl.where(span > first, size, 0)
                behind = time - window
                leaving = _read_group(frames, view, block, behind, size, real, CONFIG, EVICT_FIRST)
                count = tl.minimum(stop - time, CONFIG.unroll).to(tl.int32)
                entering = _read_group(frames, view, block, time, count, real, CONFIG, EVICT_LAST)
                between = earlier + tl.load(slot, span > first, other=0)
                index = time - window + 1
                entered = _write_group(
                    _sums_after(leaving), between, entering, target, index, first, index + count,
                    window, CONFIG,
                ).to(tl.float64)  # fmt: skip
                tl.debug_barrier()  # Triton may give a slot's load and store to different threads
                tl.store(slot, entered)
                earlier += entered
            if stop < end:
                later = zero
                for back in range(groups):
                    slot = slots + (groups - 1 - back) * SIZE
                    tl.debug_barrier()
                    group_sum = tl.load(slot)
                    tl.debug_barrier()
                    tl.store(slot, later)
                    later += group_sum
                tl.debug_barrier()

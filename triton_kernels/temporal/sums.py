"""Adds frames to a total, or blends them into an average.

The task "sum" adds integers, "add" floats, and "blend" is the running mean.
"""

import triton
import triton.language as tl

from torchframes.core import layout

from ..common import float_pairs
from .loads import PixelBlock, StridedView, aligned, read, read_used, reorder, unless_masked

OVERFLOW_MESSAGE = tl.constexpr(layout.OVERFLOW_MESSAGE)


@triton.jit
def _has_wrapped(before: tl.tensor, added: tl.tensor, after: tl.tensor) -> tl.tensor:
    """Whether `after`, which is `before + added` in the dtype of `before`, has overflowed."""
    if added.dtype.primitive_bitwidth > before.dtype.primitive_bitwidth:
        # Counted from the dtype's lowest value, a sum that fits has no higher bits.
        BITS: tl.constexpr = before.dtype.primitive_bitwidth
        above_lowest = (
            before.to(added.dtype) + added + before.dtype.is_int_signed() * 2 ** (BITS - 1)
        )
        wrapped = above_lowest >> BITS != 0
    elif before.dtype.is_int_unsigned():
        wrapped = after < before
    else:  # both terms have one sign, and their sum has the other
        wrapped = ((before ^ after) & (added.to(before.dtype) ^ after)) < 0
    return wrapped


@triton.jit
def _add_floats(
    total: tl.tensor, values: tl.tuple, dtype: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """These few floats are added in the target's dtype, since most GPUs are slow at float64."""
    if not CONFIG.pairs or dtype.is_fp32():
        group = tl.zeros(total.shape, dtype)
        for i in tl.static_range(len(values)):
            group += values[i].to(dtype)
        total += group.to(total.dtype)
    elif values[0].dtype.is_fp16() and len(values) > 1:  # a pair holds their sum exactly
        terms = [value.to(tl.float32) for value in values]
        total += float_pairs.wide_sum(terms, tl.zeros_like(terms[0]), 0)
    else:
        for i in tl.static_range(len(values)):
            total += float_pairs.widen(values[i].to(tl.float32), 0)
    return total


@triton.jit
def _add_frames(
    sums: tl.tuple,
    stack: tl.tuple,
    block: PixelBlock,
    time: tl.tensor,
    alpha: tl.tensor,
    CONFIG: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """`sums` are the total and a count: of the frames in a blend, or of a sum's overflows."""
    total, count = sums
    values, uses = read_used(stack, block, time, COUNT, CONFIG, COUNT)
    for i in tl.static_range(COUNT):
        value = values[i] != 0 if CONFIG.highest == 1 else values[i]
        if CONFIG.task == "sum":
            after = total + value.to(total.dtype)
            if CONFIG.checked and value.dtype.is_int64():
                count += _has_wrapped(total, value, after).to(count.dtype)
            total = after
        elif CONFIG.task == "blend":
            total = tl.where(uses[i], tl.fma(alpha, value.to(total.dtype) - total, total), total)
            count += uses[i].to(count.dtype)
    if CONFIG.task == "add":
        total = _add_floats(total, values, alpha.dtype, CONFIG)
    return total, count


@triton.jit
def _add_sum(total: tl.tensor, added: tl.tensor, fits_float32: tl.tensor) -> tl.tensor:
    """A float32 total is rounded only once."""
    if not total.dtype.is_fp32() or added.dtype.is_fp32():
        total += added.to(total.dtype)
    elif fits_float32:  # the same result without float64
        total += added.to(tl.float32)
    else:
        total = (total.to(tl.float64) + added.to(tl.float64)).to(tl.float32)
    return total


@triton.jit
def add_up(
    stack: tl.tuple,
    block: PixelBlock,
    first: tl.tensor,
    last: tl.tensor,
    target: tl.tuple,
    alpha_bits: tl.tensor,
    fits_float32: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    totals, counts, offsets, live = target
    dtype: tl.constexpr = totals.dtype.element_ty
    places = aligned(totals, CONFIG.out_vector) + offsets
    zero = tl.zeros((CONFIG.rows, CONFIG.cols), tl.float64 if dtype.is_fp64() else tl.float32)
    # A sum of many frames reads the total last, to spare the registers.
    READS_LAST: tl.constexpr = CONFIG.task != "blend" and CONFIG.unroll > 1
    before = reorder(zero.to(dtype), CONFIG.out_along)
    if not CONFIG.partial and not READS_LAST:
        before = tl.load(places, live)
    if CONFIG.task == "sum":
        start = zero.to(tl.int64 if CONFIG.wide else tl.int32)
    elif CONFIG.task == "add":  # only stacks of a few frames are not unrolled
        start = zero.to(tl.float64 if CONFIG.unroll > 1 else dtype)
    else:
        start = reorder(before, CONFIG.out_along)
    alpha = alpha_bits.to(tl.int64).to(tl.float64, bitcast=True).to(zero.dtype)
    no_count = zero if CONFIG.varies or CONFIG.checked else tl.zeros((1, 1), zero.dtype)
    sums = start, no_count
    rest = last - (last - first) % CONFIG.unroll
    if CONFIG.pairs and CONFIG.unroll > 1:  # the last frames are a group too, and come first
        group = zero, no_count
        for time in range(rest, last):
            group = _add_frames(group, stack, block, time, alpha, CONFIG, 1)
        sums = group[0].to(start.dtype), no_count
    for time in range(first, rest, CONFIG.unroll):
        sums = _add_frames(sums, stack, block, time, alpha, CONFIG, CONFIG.unroll)
    if CONFIG.unroll > 1 and not CONFIG.pairs:
        for time in range(rest, last):
            sums = _add_frames(sums, stack, block, time, alpha, CONFIG, 1)
    total, count = unless_masked(stack, block, sums, (start, no_count), CONFIG)
    if not CONFIG.partial and READS_LAST:
        before = tl.load(places, live)
    total, count = reorder(total, CONFIG.out_along), reorder(count, CONFIG.out_along)
    after = total if CONFIG.task == "blend" else _add_sum(before, total, fits_float32)
    tl.store(places, after, live)
    if counts is not None:
        tl.store(aligned(counts, CONFIG.out_vector) + offsets, count, live)
    if CONFIG.checked:
        wrapped = _has_wrapped(before, total, after) | (count != 0)
        tl.device_assert(~(wrapped & live), OVERFLOW_MESSAGE)


@triton.jit
def chain_blends(
    blends: tl.tensor,
    counts: tl.tensor,
    view: StridedView,
    block: PixelBlock,
    parts: tl.tensor,
    target: tl.tuple,
    log_bits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Each part has blended its frames into 0. What came before fades by `1 - alpha` for each.

    That power is taken in float64, from its logarithm: it may be near 0 or near 1.
    """
    places, live = target
    total = reorder(tl.load(places, live), CONFIG.out_along).to(tl.float64)
    log_fade = log_bits.to(tl.int64).to(tl.float64, bitcast=True)
    for first in range(0, parts, CONFIG.unroll):
        left = parts - first
        blend, _ = read(blends, view, block, None, first, left, CONFIG, CONFIG.unroll, "cols", 1)
        count, _ = read(counts, view, block, None, first, left, CONFIG, CONFIG.unroll, "cols", 1)
        for i in tl.static_range(CONFIG.unroll):
            faded = total * tl.exp(count[i].to(tl.float64) * log_fade)
            spoiled = total - total  # an infinite average is NaN after the next frame
            total = tl.where(count[i] != 0, faded + spoiled + blend[i], total)
    tl.store(places, reorder(total.to(places.dtype.element_ty), CONFIG.out_along), live)

"""Per-pixel moments over time. The task "stats" writes results, and "moments" adds to a state."""

import triton
import triton.language as tl

from ..common import moments, pair_moments
from ..common.float64 import has_slow_float64
from ..common.moments import Moments
from .float32_results import mean_and_deviation
from .loads import PixelBlock, StridedView, aligned, locate, read_used, reorder, unless_masked


@triton.jit
def _no_moments(dtype: tl.constexpr, CONFIG: tl.constexpr, WIDE: tl.constexpr) -> Moments:
    like = tl.zeros((CONFIG.rows, CONFIG.cols), tl.int32)
    empty = moments.start(like, dtype, True, True, CONFIG.lowest, CONFIG.highest)
    return moments.widen(empty) if WIDE else empty


@triton.jit
def _add_moments(
    sums: Moments,
    stack: tl.tuple,
    block: PixelBlock,
    time: tl.tensor,
    count: tl.tensor,
    CONFIG: tl.constexpr,
    MOST: tl.constexpr,
) -> Moments:
    """Only pairs allow a `count` below MOST."""
    values, uses = read_used(stack, block, time, count, CONFIG, MOST)
    if CONFIG.pairs and MOST > 1:
        present = ()
        for i in tl.static_range(MOST):
            present += (uses[i] & (i < count),)
        sums = pair_moments.add(sums, values, present)
    else:
        for i in tl.static_range(MOST):
            value = values[i] != 0 if CONFIG.highest == 1 else values[i]
            sums = moments.add(sums, value, uses[i], True, CONFIG.pivots)
    return sums


@triton.jit
def sum_moments(
    stack: tl.tuple, block: PixelBlock, first: tl.tensor, last: tl.tensor, CONFIG: tl.constexpr
) -> Moments:
    empty = _no_moments(stack[0].dtype.element_ty, CONFIG, CONFIG.wide)
    sums = empty
    # A load along time is wide only if all of it is wanted.
    if CONFIG.pairs and (CONFIG.along != "time" and CONFIG.mask_along != "time"):
        for time in range(first, last, CONFIG.unroll):
            left = tl.minimum(last - time, CONFIG.unroll).to(tl.int32)
            sums = _add_moments(sums, stack, block, time, left, CONFIG, CONFIG.unroll)
    else:
        rest = last - (last - first) % CONFIG.unroll
        for time in range(first, rest, CONFIG.unroll):
            sums = _add_moments(sums, stack, block, time, CONFIG.unroll, CONFIG, CONFIG.unroll)
        if CONFIG.unroll > 1:
            for time in range(rest, last):
                sums = _add_moments(sums, stack, block, time, 1, CONFIG, 1)
    if not CONFIG.varies:
        count = empty.count + (last - first).to(empty.count.dtype)  # frees a register a pixel
        sums = Moments(count, sums.pivot, sums.total, sums.squares, sums.low, sums.high)
    count, pivot, total, squares, low, high = unless_masked(stack, block, sums, empty, CONFIG)
    return Moments(count, pivot, total, squares, low, high)


@triton.jit
def partial_fields(
    scratch: tl.tensor, size: tl.tensor, dtype: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Cut scratch bytes into an array of `size` values for each field of `Moments`."""
    like = _no_moments(dtype, CONFIG, CONFIG.wide)
    fields = ()
    for i in tl.static_range(moments.FIELDS):
        field_type = like[i].dtype if i < 4 else dtype
        fields = fields + (aligned(scratch, 16).to(tl.pointer_type(field_type)),)
        if i != 1 or CONFIG.pivots:
            scratch += size * (field_type.primitive_bitwidth // 8)
    return fields


@triton.jit
def merge_parts(
    fields: tl.tuple, view: StridedView, block: PixelBlock, parts: tl.tensor, CONFIG: tl.constexpr
) -> Moments:
    offsets, live = locate(view, block, CONFIG, "cols", 1)
    empty = _no_moments(fields[4].dtype.element_ty, CONFIG, True)
    sums = empty
    for first in range(0, parts, CONFIG.unroll):
        for i in tl.static_range(CONFIG.unroll):
            exists = first + i < parts
            loaded = ()
            for field in tl.static_range(moments.FIELDS):
                value = empty[field]
                if field != 1 or CONFIG.pivots:
                    places = fields[field] + offsets + (first + i) * view.time
                    value = tl.where(exists, tl.load(places, live & exists).to(value.dtype), value)
                loaded = loaded + (value,)
            sums = moments.merge(sums, loaded, CONFIG.pivots)
    return sums


@triton.jit
def write_moments(
    sums: Moments,
    outs: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    correction: tl.tensor,
    fits_float32: tl.tensor,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Write a part's moments, write results, or merge into a state that keeps some fields."""
    reordered = ()
    for i in tl.static_range(moments.FIELDS):
        reordered = reordered + (reorder(sums[i], CONFIG.out_along),)
    if CONFIG.task == "stats" and not CONFIG.partial:
        places = ()
        for i in tl.static_range(5):
            places = places + (aligned(outs[i], CONFIG.out_vector),)
        IS_NARROW: tl.constexpr = sums.count.dtype.is_int32()
        if has_slow_float64(ARCH) and (IS_NARROW and (CONFIG.pairs or not CONFIG.pivots)):
            mean, std = mean_and_deviation(reordered, correction)
            moments.store_others(places, offsets, std, reordered, live)
            tl.store(aligned(outs[0], CONFIG.out_vector) + offsets, mean, live)
        else:
            moments.store_results(places, offsets, reordered, live, correction, fits_float32, True)
    else:
        if not CONFIG.partial:
            reordered, before = moments.widen(reordered), ()
            for i in tl.static_range(moments.FIELDS):
                value = reordered[i]
                if outs[i] is not None:
                    value = tl.load(aligned(outs[i], CONFIG.out_vector) + offsets, live).to(
                        value.dtype
                    )
                before = before + (value,)
            reordered = moments.merge(before, reordered, CONFIG.pivots)
        for i in tl.static_range(moments.FIELDS):
            if outs[i] is not None and (i != 1 or CONFIG.pivots):
                tl.store(aligned(outs[i], CONFIG.out_vector) + offsets, reordered[i], live)

"""Per-pixel moments over time. The job "stats" writes results, and "moments" adds to a state."""

import triton
import triton.language as tl

from ..common import moments
from ..common.moments import Moments
from .loads import Block, aligned, locate, read_used, turn, unless_masked


@triton.jit
def _no_moments(dtype: tl.constexpr, FORM: tl.constexpr, WIDE: tl.constexpr) -> Moments:
    like = tl.zeros((FORM.rows, FORM.cols), tl.int32)
    empty = moments.start(like, dtype, True, True, FORM.lowest, FORM.highest)
    return moments.widen(empty) if WIDE else empty


@triton.jit
def _add_moments(
    sums: Moments,
    stack: tl.tuple,
    block: Block,
    time: tl.tensor,
    FORM: tl.constexpr,
    COUNT: tl.constexpr,
) -> Moments:
    values, uses = read_used(stack, block, time, FORM, COUNT)
    for i in tl.static_range(COUNT):
        value = values[i] != 0 if FORM.highest == 1 else values[i]
        sums = moments.add(sums, value, uses[i], True, FORM.pivots)
    return sums


@triton.jit
def measure(
    stack: tl.tuple, block: Block, first: tl.tensor, last: tl.tensor, FORM: tl.constexpr
) -> Moments:
    empty = _no_moments(stack[0].dtype.element_ty, FORM, FORM.wide)
    sums = empty
    rest = last - (last - first) % FORM.unroll
    for time in range(first, rest, FORM.unroll):
        sums = _add_moments(sums, stack, block, time, FORM, FORM.unroll)
    if FORM.unroll > 1:
        for time in range(rest, last):
            sums = _add_moments(sums, stack, block, time, FORM, 1)
    if not FORM.varies:
        count = empty.count + (last - first).to(empty.count.dtype)  # frees a register a pixel
        sums = Moments(count, sums.pivot, sums.total, sums.squares, sums.low, sums.high)
    count, pivot, total, squares, low, high = unless_masked(stack, block, sums, empty, FORM)
    return Moments(count, pivot, total, squares, low, high)


@triton.jit
def partial_fields(
    scratch: tl.tensor, size: tl.tensor, dtype: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Cut scratch bytes into an array of `size` values for each field of `Moments`."""
    like = _no_moments(dtype, FORM, FORM.wide)
    fields = ()
    for i in tl.static_range(moments.FIELDS):
        field_type = like[i].dtype if i < 4 else dtype
        fields = fields + (aligned(scratch, 16).to(tl.pointer_type(field_type)),)
        if i != 1 or FORM.pivots:
            scratch += size * (field_type.primitive_bitwidth // 8)
    return fields


@triton.jit
def merge_parts(
    fields: tl.tuple, view: tl.tuple, block: Block, parts: tl.tensor, FORM: tl.constexpr
) -> Moments:
    offsets, live = locate(view, block, FORM, "cols", 1)
    empty = _no_moments(fields[4].dtype.element_ty, FORM, True)
    sums = empty
    for first in range(0, parts, FORM.unroll):
        for i in tl.static_range(FORM.unroll):
            exists = first + i < parts
            loaded = ()
            for field in tl.static_range(moments.FIELDS):
                value = empty[field]
                if field != 1 or FORM.pivots:
                    places = fields[field] + offsets + (first + i) * view[1]
                    value = tl.where(exists, tl.load(places, live & exists).to(value.dtype), value)
                loaded = loaded + (value,)
            sums = moments.merge(sums, loaded, FORM.pivots)
    return sums


@triton.jit
def deliver(
    sums: Moments,
    outs: tl.tuple,
    offsets: tl.tensor,
    live: tl.tensor,
    correction: tl.tensor,
    fits_float32: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Write a part's moments, write results, or merge into a state that keeps some fields."""
    turned = ()
    for i in tl.static_range(moments.FIELDS):
        turned = turned + (turn(sums[i], FORM.out_along),)
    if FORM.job == "stats" and not FORM.partial:
        places = ()
        for i in tl.static_range(5):
            places = places + (aligned(outs[i], FORM.out_vector),)
        moments.store_results(places, offsets, turned, live, correction, fits_float32, True)
    else:
        if not FORM.partial:
            turned, before = moments.widen(turned), ()
            for i in tl.static_range(moments.FIELDS):
                value = turned[i]
                if outs[i] is not None:
                    value = tl.load(aligned(outs[i], FORM.out_vector) + offsets, live).to(
                        value.dtype
                    )
                before = before + (value,)
            turned = moments.merge(before, turned, FORM.pivots)
        for i in tl.static_range(moments.FIELDS):
            if outs[i] is not None and (i != 1 or FORM.pivots):
                tl.store(aligned(outs[i], FORM.out_vector) + offsets, turned[i], live)

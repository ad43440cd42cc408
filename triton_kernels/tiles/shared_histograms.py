"""Counts a subtile's histogram in shared memory, and adds it to the result."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import packed, units
from ..common.batches import FiveDims
from ..common.launch import await_earlier_kernels, kernel
from ..common.sorting import columns
from . import binning, counters
from .binning import BinRule
from .unit_tiles import UnitGeometry, own_subtile

OUT_OF_RANGE = tl.constexpr(2**20)  # for 16-bit values


class OwnCounters(NamedTuple):
    """A thread's addresses in shared memory."""

    first: tl.tensor
    stride: tl.tensor  # from one bin's counter to the next's
    spare: tl.tensor  # for the pixels that do not count


@triton.jit
def _increment(addresses: tl.tensor) -> None:
    each = columns(addresses)
    for i in tl.static_range(len(each)):
        counters.increment(each[i])


@triton.jit
def _count_words(
    words: tl.tuple, uses: tl.tuple, inside: tl.tensor, own: OwnCounters, ARCH: tl.constexpr
) -> tl.tensor:
    """Counting unused bytes as zeros is quicker than skipping them. Returns how many they were."""
    zero, unused, chosen = tl.zeros_like(own.first), tl.zeros_like(own.first), columns(inside)
    for i in tl.static_range(len(words)):
        row, flags = columns(words[i]), columns(uses[i])
        for column in tl.static_range(len(row)):
            choice = flags[column % len(flags)] & chosen[column]
            unused = packed.dot(choice ^ packed.ONES, zero + packed.ONES, unused, ARCH)
            for byte in tl.static_range(4):
                stride = zero + (own.stride << 8 * byte)
                counters.increment(packed.dot(row[column] & choice * 255, stride, own.first, ARCH))
    return unused


@triton.jit
def _count_by_shift(
    rows: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    own: OwnCounters,
    rule: BinRule,
    first_bin: tl.tensor,
) -> None:
    """One unsigned comparison finds both the values out of range and the pixels that are unused."""
    slots = tl.minimum(rule.number - first_bin, counters.WORDS)
    low = tl.minimum(rule.low + (first_bin.to(tl.int64) << rule.shift), OUT_OF_RANGE).to(tl.int32)
    includes_end = (first_bin + slots == rule.number).to(tl.int32)
    span = (slots << rule.shift) + includes_end
    lows = tl.where(inside, low, OUT_OF_RANGE)
    for i in tl.static_range(len(rows)):
        above = rows[i].to(tl.int32) - lows
        use = above.to(tl.uint32) < tl.where(uses[i], span, 0).to(tl.uint32)
        slot = tl.minimum(above >> rule.shift, slots - 1)
        _increment(tl.where(use, own.first[:, None] + slot * own.stride, own.spare[:, None]))


@triton.jit
def _count_by_edges(
    rows: tl.tuple,
    uses: tl.tuple,
    inside: tl.tensor,
    own: OwnCounters,
    rule: BinRule,
    first_bin: tl.tensor,
    edges: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    addresses = ()  # all edges are loaded before the first count, which would hold up the loads
    for i in tl.static_range(len(rows)):
        if rows[i].dtype.primitive_bitwidth == 8:
            slot, use = rows[i].to(tl.uint8).to(tl.int32), uses[i] & inside
        else:
            slot = binning.find_bins(rows[i], uses[i], inside, edges, rule, ARCH) - first_bin
            use = slot.to(tl.uint32) < counters.WORDS
        addresses += (tl.where(use, own.first[:, None] + slot * own.stride, own.spare[:, None]),)
    for i in tl.static_range(len(rows)):
        _increment(addresses[i])


@kernel
def count_in_shared_memory(
    frames: tl.tensor,
    mask: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    first_bin: tl.int32,
    geometry: UnitGeometry,
    frame_strides: FiveDims,
    mask_strides: FiveDims,
    rule: BinRule,
    copies: tl.int32,
    BOOLS: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Count as many bins from `first_bin` as there are counters.

    Each bin has `copies` counters side by side, so that a warp's threads seldom wait for the same
    bank of memory. 8-bit frames have counters for each value, which go to their bins at the end.
    """
    dtype: tl.constexpr = frames.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    subtile = own_subtile(geometry, CONFIG)
    pixels = units.source(frames, subtile.frame, frame_strides)
    flags = units.source(mask if CONFIG.masked else frames, subtile.frame, mask_strides)
    lane, base = subtile.lane, counters.reserve()
    spare, unused = base + 4 * (counters.WORDS + lane % counters.SPARE_WORDS), tl.zeros_like(lane)
    own = OwnCounters(base + 4 * (lane & (copies - 1)), 4 * copies, spare)
    slots = 256 if BITS == 8 else tl.minimum(rule.number - first_bin, counters.WORDS)
    for word in range(0, slots * copies, 4 * CONFIG.lanes):
        counters.clear_four(base + 4 * (word + 4 * lane))
    tl.debug_barrier()

    await_earlier_kernels(ARCH)
    # There are two loops, because in one the work for both ways would be done before the choice.
    CAN_SHIFT: tl.constexpr = BITS == 16 and dtype.is_int()
    if CAN_SHIFT and rule.shift >= 0:
        for step in range(geometry.steps):
            rows, uses, inside = units.read(pixels, flags, subtile.area, step, lane, BOOLS, CONFIG)
            _count_by_shift(rows, uses, inside, own, rule, first_bin)
    else:
        for step in range(geometry.steps):
            rows, uses, inside = units.read(pixels, flags, subtile.area, step, lane, BOOLS, CONFIG)
            if CONFIG.packed:
                unused += _count_words(rows, uses, inside, own, ARCH)
            else:
                _count_by_edges(rows, uses, inside, own, rule, first_bin, edges, ARCH)
    if CONFIG.packed:
        counters.add(own.first, -unused)
    tl.debug_barrier()

    for done in range(0, slots, CONFIG.lanes):
        slot, count = tl.minimum(done + lane, slots - 1), tl.zeros_like(lane)
        for copy in range(copies):  # each lane starts at another copy, which is in another bank
            count += counters.read(base + 4 * (slot * copies + ((copy + lane) & (copies - 1))))
        index = first_bin + slot
        if BITS == 8:
            index = binning.find_bins(slot.to(dtype), True, True, edges, rule, ARCH)
        use = (done + lane < slots) & (count > 0) & (index >= 0)
        tl.atomic_add(out + subtile.out + index, count.to(tl.int64), use, sem="relaxed")

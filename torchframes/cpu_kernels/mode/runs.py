"""Finds a tile's runs, ranks their keys, and finds the modes by a *sweep* over the runs.

A sweep's time grows with the number of runs, and not with the radius. `plan.py` defines the terms.
"""

from typing import Any

from numba.core.types import int32, uint8, uint16

from ..common.compiler import inline
from ..common.dtypes import ReadConfig
from ..common.pointers import copy_bytes, fill_bytes, load, pointer, read_int, store, write
from ..common.sorting import radix_sort
from ..common.vectors import convert, full, lane_bits, lowest_bit, maximum
from .plan import (
    ABSTAINS,
    LAST_RANK,
    SLOTS_PER_RUN,
    TILE_COLS,
    VOTE,
    HaloTile,
    ModeBuffers,
    ModeSchedule,
)

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # Fibonacci hashing
_EMPTY = 2**16 - 1  # a slot of the hash table


@inline
def find_runs(config: ReadConfig, buffers: ModeBuffers, tile: HaloTile, limit: int) -> int:
    """Fill `starts` and return the number of runs, but give up soon after that passes `limit`."""
    bits, lanes, starts = config.pixel.bits, config.lanes, pointer(buffers.starts, uint16)
    runs = 0
    for i in range(0, tile.size, lanes):
        keys, flags = load(buffers.keys, i, bits, lanes), load(buffers.abstaining, i, uint8, lanes)
        changes = lane_bits(keys != load(buffers.keys, i - 1, bits, lanes)) | (i == 0)
        changes |= lane_bits(flags != load(buffers.abstaining, i - 1, uint8, lanes))
        while changes and i + lowest_bit(changes) < tile.size:
            starts[runs] = i + lowest_bit(changes)
            runs += 1
            changes &= changes - 1
        if runs > limit:
            break
    starts[runs] = tile.size
    return runs


@inline
def _slot_of(key: int, slots: Any, slot_bits: int, distinct: Any) -> int:
    """The slot of the hash table that holds a key, or the empty one where it belongs."""
    last_slot = (1 << slot_bits) - 1
    slot = ((key ^ (key >> 32)) * _GOLDEN >> (64 - slot_bits)) & last_slot
    while slots[slot] != _EMPTY and distinct[slots[slot]] != key:
        slot = (slot + 1) & last_slot
    return slot


@inline
def rank_keys(config: ReadConfig, buffers: ModeBuffers, runs: int) -> int:
    """Fill `run_ranks` and `sorted_keys`, and return the number of distinct keys."""
    pixel = config.pixel
    starts, run_ranks = pointer(buffers.starts, uint16), pointer(buffers.run_ranks, uint16)
    slots, distinct = pointer(buffers.slots, uint16), pointer(buffers.distinct_keys, pixel.bits)
    slot_bits = 1
    while 1 << slot_bits < SLOTS_PER_RUN * runs and slot_bits <= 8 * pixel.itemsize:
        slot_bits += 1
    fill_bytes(buffers.slots, 255, 2 << slot_bits)

    # List the distinct keys. For now, each run gets its key's index in that list.
    count = 0
    for run in range(runs):
        if read_int(buffers.abstaining, starts[run], uint8):
            run_ranks[run] = ABSTAINS
            continue
        key = read_int(buffers.keys, starts[run], pixel.bits)
        slot = _slot_of(key, slots, slot_bits, distinct)
        if slots[slot] == _EMPTY:
            slots[slot], distinct[count] = count, key
            count += 1
        run_ranks[run] = slots[slot]

    # Sort them, and replace each index with a rank.
    copy_bytes(buffers.sorted_keys, buffers.distinct_keys, count * pixel.itemsize)
    radix_sort(pixel, buffers.sorted_keys, count, buffers.sorting)
    ranks = pointer(buffers.distinct_ranks, uint16)
    for rank in range(count):
        key = read_int(buffers.sorted_keys, rank, pixel.bits)
        ranks[slots[_slot_of(key, slots, slot_bits, distinct)]] = rank
    for run in range(runs):
        if run_ranks[run] != ABSTAINS:
            run_ranks[run] = ranks[run_ranks[run]]
    return count


@inline
def _votes_of(buffers: ModeBuffers, run: int, row_end: int) -> Any:
    """How many of a run's pixels lie within the columns of each window of a row.

    A slice of `ramp` says how many columns of each window lie at or after a given column.
    """
    starts = pointer(buffers.starts, uint16)
    from_start = load(buffers.ramp, row_end - starts[run], uint16, TILE_COLS)
    return from_start - load(buffers.ramp, row_end - starts[run + 1], uint16, TILE_COLS)


@inline
def sweep_runs(
    plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, runs: int, keys: int
) -> None:
    """Fill `scores`. For each key, move a row of windows down as its runs enter and leave."""
    side, pitch = 2 * plan.radius + 1, plan.pitch
    starts, run_ranks = pointer(buffers.starts, uint16), pointer(buffers.run_ranks, uint16)
    heads, links = pointer(buffers.heads, uint16), pointer(buffers.links, uint16)
    for i in range(pitch + TILE_COLS):
        write(buffers.ramp, i, uint16, min(max(i - pitch + side, 0), side))
    for y in range(tile.height):
        store(buffers.scores, y * TILE_COLS, full(LAST_RANK, int32, TILE_COLS))
    # Link each key's runs into a list. It ends with a run that starts below the plane.
    for rank in range(keys):
        heads[rank] = runs
    for run in range(runs - 1, -1, -1):
        rank = run_ranks[run]
        if rank != ABSTAINS:
            links[run], heads[rank] = heads[rank], run

    for rank in range(keys):
        entering = leaving = heads[rank]
        votes, bottom = full(0, uint16, TILE_COLS), 0
        while True:
            if leaving == entering:  # the windows are empty until the next run
                bottom = starts[entering] // pitch
            top = bottom - side + 1
            if top >= tile.height:
                break
            while starts[entering] < (bottom + 1) * pitch:
                votes += _votes_of(buffers, entering, (bottom + 1) * pitch)
                entering = links[entering]
            if top >= 0:
                scores = convert(votes, int32) * VOTE | (LAST_RANK - rank)
                best = load(buffers.scores, top * TILE_COLS, int32, TILE_COLS)
                store(buffers.scores, top * TILE_COLS, maximum(best, scores))
            while starts[leaving] < (top + 1) * pitch:
                votes -= _votes_of(buffers, leaving, (top + 1) * pitch)
                leaving = links[leaving]
            bottom += 1

"""Ranks a tile's keys, and finds its modes by a *sweep*, whose time grows with the number of runs.

`plan.py` defines the other terms.
"""

from typing import Any

from numba.core.types import int32, int64, uint16

from ..common.compiler import Callback, NoConstants, inline
from ..common.pointers import copy_bytes, fill_bytes, load, read_int, store, write
from ..common.vectors import convert, full, maximum
from .plan import ABSTAINS, LAST_RANK, TILE_COLS, VOTE, HaloTile, ModeBuffers, ModeSchedule

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # Fibonacci hashing
_EMPTY = 2**16 - 1
MAX_COMPARED_KEYS = 48  # more keys than this go through a radix sort


@inline
def _sort_by_bytes(buffers: ModeBuffers, count: int) -> None:
    """Radix sort the indices of the distinct keys into `order`.

    The sort in `robust/long_stacks.py` moves the keys themselves, and is slower if it also has to
    serve here.
    """
    varying = 0
    for number in range(count):
        varying |= read_int(buffers.run_keys, number, int64) ^ read_int(buffers.run_keys, 0, int64)
        write(buffers.order, number, uint16, number)
    for shift in range(0, 64, 8):
        if not (varying >> shift) & 255:
            continue
        sign = 128 * (shift == 56)
        fill_bytes(buffers.digits, 0, 2 * 256)
        copy_bytes(buffers.spare, buffers.order, 2 * count)
        for number in range(count):
            digit = (read_int(buffers.run_keys, number, int64) >> shift & 255) ^ sign
            write(buffers.digits, digit, uint16, read_int(buffers.digits, digit, uint16) + 1)
        below = 0
        for digit in range(256):
            size = read_int(buffers.digits, digit, uint16)
            write(buffers.digits, digit, uint16, below)
            below += size
        for place in range(count):
            number = read_int(buffers.spare, place, uint16)
            digit = (read_int(buffers.run_keys, number, int64) >> shift & 255) ^ sign
            target = read_int(buffers.digits, digit, uint16)
            write(buffers.digits, digit, uint16, target + 1)
            write(buffers.order, target, uint16, number)


@Callback
def rank_keys(config: NoConstants, buffers: ModeBuffers, runs: int) -> None:
    """Fill `run_ranks`, `order` and `key_count`."""
    # First number the distinct keys in the order in which they occur, with a hash table.
    bits = 1
    while 1 << bits < 2 * runs:
        bits += 1
    last_slot = (1 << bits) - 1
    fill_bytes(buffers.slots, 255, 2 << bits)
    count = 0
    for run in range(runs):
        if read_int(buffers.run_ranks, run, uint16) == ABSTAINS:
            continue
        key = read_int(buffers.run_keys, run, int64)
        slot = ((key ^ (key >> 32)) * _GOLDEN >> (64 - bits)) & last_slot
        number = read_int(buffers.slots, slot, uint16)
        while number != _EMPTY and read_int(buffers.run_keys, number, int64) != key:
            slot = (slot + 1) & last_slot
            number = read_int(buffers.slots, slot, uint16)
        if number == _EMPTY:
            number = count
            write(buffers.slots, slot, uint16, number)
            write(buffers.run_keys, number, int64, key)
            count += 1
        write(buffers.run_ranks, run, uint16, number)
    write(buffers.key_count, 0, int64, count)

    write(buffers.order, 0, uint16, 0)  # rank 0 wins even where nothing votes
    if count > MAX_COMPARED_KEYS:
        _sort_by_bytes(buffers, count)
    else:
        for number in range(count):
            key, rank = read_int(buffers.run_keys, number, int64), 0
            for other in range(count):
                rank += read_int(buffers.run_keys, other, int64) < key
            write(buffers.order, rank, uint16, number)
    for rank in range(count):
        write(buffers.spare, read_int(buffers.order, rank, uint16), uint16, rank)
    for run in range(runs):
        number = read_int(buffers.run_ranks, run, uint16)
        if number != ABSTAINS:
            write(buffers.run_ranks, run, uint16, read_int(buffers.spare, number, uint16))


@inline
def _votes_of(buffers: ModeBuffers, run: int, row_end: int) -> Any:
    """How many of a run's pixels lie within the columns of each window of a row."""
    start, stop = read_int(buffers.starts, run, uint16), read_int(buffers.starts, run + 1, uint16)
    from_start = load(buffers.ramp, row_end - start, uint16, TILE_COLS)
    return from_start - load(buffers.ramp, row_end - stop, uint16, TILE_COLS)


@Callback
def sweep_runs(
    config: NoConstants, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, runs: int
) -> None:
    """Fill `scores`. For each key, move a row of windows down, counting runs as they enter and
    leave.
    """
    side, pitch, count = 2 * plan.radius + 1, plan.pitch, read_int(buffers.key_count, 0, int64)
    for i in range(pitch + TILE_COLS):
        write(buffers.ramp, i, uint16, min(max(i - pitch + side, 0), side))
    for y in range(tile.height):
        store(buffers.scores, y * TILE_COLS, full(LAST_RANK, int32, TILE_COLS))
    # Link each key's runs into a list. It ends with a run that starts below the plane.
    for rank in range(count):
        write(buffers.spare, rank, uint16, runs)
    for run in range(runs - 1, -1, -1):
        rank = read_int(buffers.run_ranks, run, uint16)
        if rank != ABSTAINS:
            write(buffers.links, run, uint16, read_int(buffers.spare, rank, uint16))
            write(buffers.spare, rank, uint16, run)

    for rank in range(count):
        entering = leaving = read_int(buffers.spare, rank, uint16)
        votes, bottom = full(0, uint16, TILE_COLS), 0
        while True:
            if leaving == entering:  # the windows are empty until the next run
                bottom = read_int(buffers.starts, entering, uint16) // pitch
            top = bottom - side + 1
            if top >= tile.height:
                break
            while read_int(buffers.starts, entering, uint16) < (bottom + 1) * pitch:
                votes += _votes_of(buffers, entering, (bottom + 1) * pitch)
                entering = read_int(buffers.links, entering, uint16)
            if top >= 0:
                scores = convert(votes, int32) * VOTE | (LAST_RANK - rank)
                best = load(buffers.scores, top * TILE_COLS, int32, TILE_COLS)
                store(buffers.scores, top * TILE_COLS, maximum(best, scores))
            while read_int(buffers.starts, leaving, uint16) < (top + 1) * pitch:
                votes -= _votes_of(buffers, leaving, (top + 1) * pitch)
                leaving = read_int(buffers.links, leaving, uint16)
            bottom += 1

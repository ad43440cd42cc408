"""Ranks a tile's keys, and finds its modes from its runs, in a time that follows their number."""

from typing import Any

from numba.core.types import int32, int64, uint16

from ..common.compiler import Callback, NoConstants, inline
from ..common.pointers import load, read_int, store, write
from ..common.vectors import convert, full, maximum
from .plan import ABSTAINS, LAST_RANK, TILE_COLS, VOTE, Job, Scratch, Tile
from .primitives import copy_bytes, fill_bytes

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # Fibonacci hashing
_EMPTY = 2**16 - 1
MAX_COMPARED_KEYS = 48  # more are sorted by their bytes


@inline
def _sort_by_bytes(at: Scratch, count: int) -> None:
    """A radix sort into `order`."""
    varying = 0
    for number in range(count):
        varying |= read_int(at.run_keys, number, int64) ^ read_int(at.run_keys, 0, int64)
        write(at.order, number, uint16, number)
    for shift in range(0, 64, 8):
        if not (varying >> shift) & 255:
            continue
        sign = 128 * (shift == 56)
        fill_bytes(at.digits, 0, 2 * 256)
        copy_bytes(at.spare, at.order, 2 * count)
        for number in range(count):
            digit = (read_int(at.run_keys, number, int64) >> shift & 255) ^ sign
            write(at.digits, digit, uint16, read_int(at.digits, digit, uint16) + 1)
        below = 0
        for digit in range(256):
            size = read_int(at.digits, digit, uint16)
            write(at.digits, digit, uint16, below)
            below += size
        for place in range(count):
            number = read_int(at.spare, place, uint16)
            digit = (read_int(at.run_keys, number, int64) >> shift & 255) ^ sign
            target = read_int(at.digits, digit, uint16)
            write(at.digits, digit, uint16, target + 1)
            write(at.order, target, uint16, number)


@Callback
def rank_keys(how: NoConstants, at: Scratch, runs: int) -> None:
    """Fill `run_ranks`, `order` and `key_count`."""
    # First number the keys in the order that they are met.
    bits = 1
    while 1 << bits < 2 * runs:
        bits += 1
    last_slot = (1 << bits) - 1
    fill_bytes(at.slots, 255, 2 << bits)
    count = 0
    for run in range(runs):
        if read_int(at.run_ranks, run, uint16) == ABSTAINS:
            continue
        key = read_int(at.run_keys, run, int64)
        slot = ((key ^ (key >> 32)) * _GOLDEN >> (64 - bits)) & last_slot
        number = read_int(at.slots, slot, uint16)
        while number != _EMPTY and read_int(at.run_keys, number, int64) != key:
            slot = (slot + 1) & last_slot
            number = read_int(at.slots, slot, uint16)
        if number == _EMPTY:
            number = count
            write(at.slots, slot, uint16, number)
            write(at.run_keys, number, int64, key)
            count += 1
        write(at.run_ranks, run, uint16, number)
    write(at.key_count, 0, int64, count)

    write(at.order, 0, uint16, 0)  # rank 0 wins even where nothing votes
    if count > MAX_COMPARED_KEYS:
        _sort_by_bytes(at, count)
    else:
        for number in range(count):
            key, rank = read_int(at.run_keys, number, int64), 0
            for other in range(count):
                rank += read_int(at.run_keys, other, int64) < key
            write(at.order, rank, uint16, number)
    for rank in range(count):
        write(at.spare, read_int(at.order, rank, uint16), uint16, rank)
    for run in range(runs):
        number = read_int(at.run_ranks, run, uint16)
        if number != ABSTAINS:
            write(at.run_ranks, run, uint16, read_int(at.spare, number, uint16))


@inline
def _votes_of(at: Scratch, run: int, row_end: int) -> Any:
    """How many of a run's pixels lie within the columns of each window of a row."""
    start, stop = read_int(at.starts, run, uint16), read_int(at.starts, run + 1, uint16)
    from_start = load(at.ramp, row_end - start, uint16, TILE_COLS)
    return from_start - load(at.ramp, row_end - stop, uint16, TILE_COLS)


@Callback
def sweep_runs(how: NoConstants, job: Job, at: Scratch, tile: Tile, runs: int) -> None:
    """Fill `scores`. Key by key, a row of windows moves down while runs enter and leave it."""
    side, pitch, count = 2 * job.radius + 1, job.pitch, read_int(at.key_count, 0, int64)
    for i in range(pitch + TILE_COLS):
        write(at.ramp, i, uint16, min(max(i - pitch + side, 0), side))
    for y in range(tile.height):
        store(at.scores, y * TILE_COLS, full(LAST_RANK, int32, TILE_COLS))
    # Every list ends in the run after the last, which starts below the plane.
    for rank in range(count):
        write(at.spare, rank, uint16, runs)
    for run in range(runs - 1, -1, -1):
        rank = read_int(at.run_ranks, run, uint16)
        if rank != ABSTAINS:
            write(at.links, run, uint16, read_int(at.spare, rank, uint16))
            write(at.spare, rank, uint16, run)

    for rank in range(count):
        entering = leaving = read_int(at.spare, rank, uint16)
        votes, bottom = full(0, uint16, TILE_COLS), 0
        while True:
            if leaving == entering:  # the windows are empty until the next run
                bottom = read_int(at.starts, entering, uint16) // pitch
            top = bottom - side + 1
            if top >= tile.height:
                break
            while read_int(at.starts, entering, uint16) < (bottom + 1) * pitch:
                votes += _votes_of(at, entering, (bottom + 1) * pitch)
                entering = read_int(at.links, entering, uint16)
            if top >= 0:
                scores = convert(votes, int32) * VOTE | (LAST_RANK - rank)
                best = load(at.scores, top * TILE_COLS, int32, TILE_COLS)
                store(at.scores, top * TILE_COLS, maximum(best, scores))
            while read_int(at.starts, leaving, uint16) < (top + 1) * pitch:
                votes -= _votes_of(at, leaving, (top + 1) * pitch)
                leaving = read_int(at.links, leaving, uint16)
            bottom += 1

"""The mode of large windows whose runs are short, from histograms. `plan.py` defines the terms."""

from numba.core.types import int8, int32, int64, uint8, uint16

from ..common.compiler import Callback, NoConstants, inline
from ..common.pointers import fill_bytes, load, read_int, store, write
from ..common.vectors import convert, full, lane_bits, lane_max, lowest_bit, maximum
from .plan import (
    ABSTAINS,
    BOUND_RANKS,
    CHUNK,
    LAST_RANK,
    MAX_CHUNKS,
    TILE_COLS,
    VOTE,
    HaloTile,
    ModeBuffers,
    ModeSchedule,
)

_LANES = 16


@Callback
def paint_ranks(config: NoConstants, buffers: ModeBuffers, runs: int) -> None:
    """Fill the plane of ranks."""
    for run in range(runs):
        ranks = full(read_int(buffers.run_ranks, run, uint16), uint16, _LANES)
        start, stop = (
            read_int(buffers.starts, run, uint16),
            read_int(buffers.starts, run + 1, uint16),
        )
        while start < stop:  # the next run overwrites the excess
            store(buffers.ranks, start, ranks)
            start += _LANES


@inline
def _count_row(plan: ModeSchedule, buffers: ModeBuffers, row: int, change: int) -> None:
    for x in range(plan.pitch):
        rank = read_int(buffers.ranks, row * plan.pitch + x, uint16)
        if rank != ABSTAINS:
            index = (rank // CHUNK * plan.pitch + x) * CHUNK + rank % CHUNK
            write(buffers.bins, index, uint8, read_int(buffers.bins, index, uint8) + change)


@Callback
def sum_columns(
    config: NoConstants, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, count: int
) -> None:
    """Fill `scores` by sliding a sum of column histograms along each row, `CHUNK` ranks at a time.

    The time grows with the number of keys, and not with the radius.
    """
    reach, chunks = 2 * plan.radius, max(count - 1, 0) // CHUNK + 1
    fill_bytes(buffers.bins, 0, chunks * plan.pitch * CHUNK)
    for y in range(-reach, tile.height):
        _count_row(plan, buffers, y + reach, 1)
        if y < 0:
            continue
        fill_bytes(buffers.leaders, 0, 2 * CHUNK * tile.width)
        for chunk in range(chunks):
            columns = buffers.bins + chunk * plan.pitch * CHUNK
            # The low bits let an earlier chunk win a tie.
            sums = full(MAX_CHUNKS - 1 - chunk, uint16, CHUNK)
            leaving = full(0, int8, CHUNK)
            for x in range(reach):
                sums += convert(load(columns, x * CHUNK, int8, CHUNK), uint16) * MAX_CHUNKS
            for x in range(tile.width):
                entering = load(columns, (x + reach) * CHUNK, int8, CHUNK)
                sums += convert(entering - leaving, uint16) * MAX_CHUNKS
                leaving = load(columns, x * CHUNK, int8, CHUNK)
                leaders = load(buffers.leaders, x * CHUNK, uint16, CHUNK)
                store(buffers.leaders, x * CHUNK, maximum(leaders, sums))
        for x in range(tile.width):
            leaders = load(buffers.leaders, x * CHUNK, uint16, CHUNK)
            best = int64(lane_max(leaders))
            lane = lowest_bit(lane_bits(leaders == best))
            rank = (MAX_CHUNKS - 1 - best % MAX_CHUNKS) * CHUNK + lane
            write(
                buffers.scores,
                y * TILE_COLS + x,
                int32,
                best // MAX_CHUNKS * VOTE + LAST_RANK - rank,
            )
        _count_row(plan, buffers, y, -1)


@inline
def _highest(scores: int, start: int, stop: int) -> int:
    highest = full(0, int32, _LANES)
    for i in range(start, stop, _LANES):
        highest = maximum(highest, load(scores, i, int32, _LANES))
    return int(lane_max(highest))


@Callback
def slide_window(
    config: NoConstants, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, count: int
) -> None:
    """Fill `scores` by moving one window back and forth through the tile, with a score for each
    rank.

    Each block of ranks has an upper bound on its scores. It is recomputed only when the best score
    turns out to have fallen. So the time grows with the radius, and not with the number of keys.
    """
    side, pitch, blocks = 2 * plan.radius + 1, plan.pitch, (count + BOUND_RANKS - 1) // BOUND_RANKS
    for rank in range(blocks * BOUND_RANKS):
        write(buffers.bins, rank, int32, LAST_RANK - rank)
    fill_bytes(buffers.bounds, 0, 4 * (blocks + _LANES))
    write(buffers.bounds, 0, int32, LAST_RANK)  # wins where nothing votes
    best, y, x = LAST_RANK, 0, -side  # the window starts outside the plane, empty
    for _ in range(side - 1 + tile.height * tile.width):
        if y % 2 == 0 and x < tile.width - 1:
            leaving, entering, step = y * pitch + x, y * pitch + x + side, pitch
            x += 1
        elif y % 2 == 1 and x > 0:
            x -= 1
            leaving, entering, step = y * pitch + x + side, y * pitch + x, pitch
        else:
            leaving, entering, step = y * pitch + x, (y + side) * pitch + x, 1
            y += 1
        for i in range(side if leaving >= 0 else 0):
            rank = read_int(buffers.ranks, leaving + i * step, uint16)
            if rank != ABSTAINS:
                write(buffers.bins, rank, int32, read_int(buffers.bins, rank, int32) - VOTE)
        for i in range(side):
            rank = read_int(buffers.ranks, entering + i * step, uint16)
            if rank != ABSTAINS:
                score = read_int(buffers.bins, rank, int32) + VOTE
                write(buffers.bins, rank, int32, score)
                bound = read_int(buffers.bounds, rank // BOUND_RANKS, int32)
                write(buffers.bounds, rank // BOUND_RANKS, int32, max(bound, score))
                best = max(best, score)
        while read_int(buffers.bins, LAST_RANK - best % VOTE, int32) != best:
            block = (LAST_RANK - best % VOTE) // BOUND_RANKS
            write(
                buffers.bounds,
                block,
                int32,
                _highest(buffers.bins, block * BOUND_RANKS, (block + 1) * BOUND_RANKS),
            )
            best = _highest(buffers.bounds, 0, blocks)
        if x >= 0:
            write(buffers.scores, y * TILE_COLS + x, int32, best)

"""The mode of large windows whose runs are short, from histograms of ranks."""

from numba.core.types import int8, int32, int64, uint8, uint16

from ..common.compiler import Callback, NoConstants, inline
from ..common.pointers import load, read_int, store, write
from ..common.vectors import convert, full, lane_max, maximum
from .plan import ABSTAINS, BLOCK, CHUNK, LAST_RANK, MAX_CHUNKS, TILE_COLS, VOTE, Job, Scratch, Tile
from .primitives import fill_bytes, lane_bits, lowest_bit

_LANES = 16


@Callback
def paint_ranks(how: NoConstants, at: Scratch, runs: int) -> None:
    """Fill the plane of ranks."""
    for run in range(runs):
        ranks = full(read_int(at.run_ranks, run, uint16), uint16, _LANES)
        start, stop = read_int(at.starts, run, uint16), read_int(at.starts, run + 1, uint16)
        while start < stop:  # the next run overwrites the excess
            store(at.ranks, start, ranks)
            start += _LANES


@inline
def _count_row(job: Job, at: Scratch, row: int, change: int) -> None:
    for x in range(job.pitch):
        rank = read_int(at.ranks, row * job.pitch + x, uint16)
        if rank != ABSTAINS:
            index = (rank // CHUNK * job.pitch + x) * CHUNK + rank % CHUNK
            write(at.bins, index, uint8, read_int(at.bins, index, uint8) + change)


@Callback
def sum_columns(how: NoConstants, job: Job, at: Scratch, tile: Tile, count: int) -> None:
    """Fill `scores` by adding up the histograms of columns along each row, a chunk at a time.

    The time follows the number of keys, and not the radius.
    """
    reach, chunks = 2 * job.radius, max(count - 1, 0) // CHUNK + 1
    fill_bytes(at.bins, 0, chunks * job.pitch * CHUNK)
    for y in range(-reach, tile.height):
        _count_row(job, at, y + reach, 1)
        if y < 0:
            continue
        fill_bytes(at.leaders, 0, 2 * CHUNK * tile.width)
        for chunk in range(chunks):
            columns = at.bins + chunk * job.pitch * CHUNK
            # The low bits let an earlier chunk win a tie.
            sums = full(MAX_CHUNKS - 1 - chunk, uint16, CHUNK)
            leaving = full(0, int8, CHUNK)
            for x in range(reach):
                sums += convert(load(columns, x * CHUNK, int8, CHUNK), uint16) * MAX_CHUNKS
            for x in range(tile.width):
                entering = load(columns, (x + reach) * CHUNK, int8, CHUNK)
                sums += convert(entering - leaving, uint16) * MAX_CHUNKS
                leaving = load(columns, x * CHUNK, int8, CHUNK)
                leaders = load(at.leaders, x * CHUNK, uint16, CHUNK)
                store(at.leaders, x * CHUNK, maximum(leaders, sums))
        for x in range(tile.width):
            leaders = load(at.leaders, x * CHUNK, uint16, CHUNK)
            best = int64(lane_max(leaders))
            lane = lowest_bit(lane_bits(leaders == best))
            rank = (MAX_CHUNKS - 1 - best % MAX_CHUNKS) * CHUNK + lane
            write(at.scores, y * TILE_COLS + x, int32, best // MAX_CHUNKS * VOTE + LAST_RANK - rank)
        _count_row(job, at, y, -1)


@inline
def _highest(scores: int, start: int, stop: int) -> int:
    highest = full(0, int32, _LANES)
    for i in range(start, stop, _LANES):
        highest = maximum(highest, load(scores, i, int32, _LANES))
    return int(lane_max(highest))


@Callback
def slide_window(how: NoConstants, job: Job, at: Scratch, tile: Tile, count: int) -> None:
    """Fill `scores` by snaking one window through the tile, with a score for each rank.

    Each block of ranks has an upper bound on its scores, which is tightened only when a score that
    has fallen would win. So the time follows the radius, and not the number of keys.
    """
    side, pitch, blocks = 2 * job.radius + 1, job.pitch, (count + BLOCK - 1) // BLOCK
    for rank in range(blocks * BLOCK):
        write(at.bins, rank, int32, LAST_RANK - rank)
    fill_bytes(at.bounds, 0, 4 * (blocks + _LANES))
    write(at.bounds, 0, int32, LAST_RANK)  # wins where nothing votes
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
            rank = read_int(at.ranks, leaving + i * step, uint16)
            if rank != ABSTAINS:
                write(at.bins, rank, int32, read_int(at.bins, rank, int32) - VOTE)
        for i in range(side):
            rank = read_int(at.ranks, entering + i * step, uint16)
            if rank != ABSTAINS:
                score = read_int(at.bins, rank, int32) + VOTE
                write(at.bins, rank, int32, score)
                bound = read_int(at.bounds, rank // BLOCK, int32)
                write(at.bounds, rank // BLOCK, int32, max(bound, score))
                best = max(best, score)
        while read_int(at.bins, LAST_RANK - best % VOTE, int32) != best:
            block = (LAST_RANK - best % VOTE) // BLOCK
            write(at.bounds, block, int32, _highest(at.bins, block * BLOCK, (block + 1) * BLOCK))
            best = _highest(at.bounds, 0, blocks)
        if x >= 0:
            write(at.scores, y * TILE_COLS + x, int32, best)

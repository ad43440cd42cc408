"""The mode of large windows whose runs are short, from histograms. `plan.py` defines the terms."""

from numba.core.types import int8, int32, int64, uint8, uint16

from ..common.compiler import inline
from ..common.pointers import fill_bytes, load, pointer, store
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


@inline
def _paint_ranks(buffers: ModeBuffers, runs: int) -> None:
    """Fill the plane of ranks."""
    starts, run_ranks = pointer(buffers.starts, uint16), pointer(buffers.run_ranks, uint16)
    for run in range(runs):
        for i in range(int64(starts[run]), int64(starts[run + 1]), _LANES):
            # The next run overwrites the excess.
            store(buffers.ranks, i, full(run_ranks[run], uint16, _LANES))


@inline
def _count_row(plan: ModeSchedule, buffers: ModeBuffers, row: int, change: int) -> None:
    """Add a row of the plane to the columns' histograms, or remove it if `change` is -1."""
    ranks, bins = pointer(buffers.ranks, uint16), pointer(buffers.bins, uint8)
    for x in range(plan.pitch):
        rank = ranks[row * plan.pitch + x]
        if rank != ABSTAINS:
            bins[(rank // CHUNK * plan.pitch + x) * CHUNK + rank % CHUNK] += change


@inline
def sum_columns(plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, keys: int) -> None:
    """Fill `scores` by sliding a sum of column histograms along each row, `CHUNK` ranks at a time.

    The time grows with the number of keys, and not with the radius.
    """
    reach, chunks = 2 * plan.radius, max(keys - 1, 0) // CHUNK + 1
    scores = pointer(buffers.scores, int32)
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
            scores[y * TILE_COLS + x] = best // MAX_CHUNKS * VOTE + LAST_RANK - rank
        _count_row(plan, buffers, y, -1)


@inline
def _highest(scores: int, start: int, stop: int) -> int:
    highest = full(0, int32, _LANES)
    for i in range(start, stop, _LANES):
        highest = maximum(highest, load(scores, i, int32, _LANES))
    return int(lane_max(highest))


@inline
def slide_window(plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, keys: int) -> None:
    """Fill `scores` by moving one window in a zigzag through the tile, with a score for each rank.

    Each block of ranks has an upper bound on its scores. It is recomputed only when the best score
    turns out to have fallen. So the time grows with the radius, and not with the number of keys.
    """
    side, pitch, blocks = 2 * plan.radius + 1, plan.pitch, (keys + BOUND_RANKS - 1) // BOUND_RANKS
    ranks, scores = pointer(buffers.ranks, uint16), pointer(buffers.scores, int32)
    bins, bounds = pointer(buffers.bins, int32), pointer(buffers.bounds, int32)
    for rank in range(blocks * BOUND_RANKS):
        bins[rank] = LAST_RANK - rank
    fill_bytes(buffers.bounds, 0, 4 * (blocks + _LANES))
    bounds[0] = LAST_RANK  # wins where nothing votes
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
            rank = ranks[leaving + i * step]
            if rank != ABSTAINS:
                bins[rank] -= VOTE
        for i in range(side):
            rank = ranks[entering + i * step]
            if rank != ABSTAINS:
                score = bins[rank] = bins[rank] + VOTE
                bounds[rank // BOUND_RANKS] = max(bounds[rank // BOUND_RANKS], score)
                best = max(best, score)
        while bins[LAST_RANK - best % VOTE] != best:
            block = (LAST_RANK - best % VOTE) // BOUND_RANKS
            bounds[block] = _highest(buffers.bins, block * BOUND_RANKS, (block + 1) * BOUND_RANKS)
            best = _highest(buffers.bounds, 0, blocks)
        if x >= 0:
            scores[y * TILE_COLS + x] = best


@inline
def count_histograms(
    plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile, runs: int, keys: int
) -> None:
    """Fill `scores` by the method that suits the number of distinct keys."""
    _paint_ranks(buffers, runs)
    if keys <= MAX_CHUNKS * CHUNK:
        sum_columns(plan, buffers, tile, keys)
    else:
        slide_window(plan, buffers, tile, keys)

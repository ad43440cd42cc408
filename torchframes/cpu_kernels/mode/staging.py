"""Moves a mode filter's tiles from the frames into planes, and their winners to the output."""

from typing import Any

from numba.core.types import int32, int64, uint8, uint16

from ..common.compiler import Callback, inline
from ..common.pointers import load, read, read_int, store, transpose, write
from ..common.vectors import convert, full, minimum, where
from .plan import ABSTAINS, LAST_RANK, TILE_COLS, VOTE, Job, Labels, Scratch, Tile
from .primitives import copy_bytes, fill_bytes, lane_bits, lowest_bit


@Callback
def gather(how: Labels, job: Job, at: Scratch, tile: Tile) -> None:
    """Fill the planes of pixels, keys and abstentions."""
    size, square, plane, rows, cols = how.itemsize, how.square, tile.size, tile.rows, tile.cols
    if tile.clipped:
        for i in range(0, plane, how.lanes):
            store(at.pixels, i, full(job.filler, how.bits, how.lanes))
    source, target = tile.source, at.pixels + tile.corner * size
    if job.row_stride == 1 and job.col_stride != 1 and rows >= square and cols >= square:
        for x in range(0, cols, square):
            for y in range(0, rows, square):
                top, left = min(y, rows - square), min(x, cols - square)  # the last ones overlap
                index, to = top + left * job.col_stride, target + (top * job.pitch + left) * size
                transpose(source, index, job.col_stride, to, job.pitch, how.bits, how.square)
    else:
        for _ in range(rows):
            if job.col_stride == 1:
                copy_bytes(target, source, cols * size)
            else:
                for x in range(cols):
                    write(target, x, how.bits, read(source, x * job.col_stride, how.bits))
            target += job.pitch * size
            source += job.row_stride * size

    fill_bytes(at.abstaining, 1, plane)
    for row in range(rows):
        fill_bytes(at.abstaining + tile.corner + row * job.pitch, 0, cols)
    if how.boolean or job.ignoring or job.key_bits != -1:
        for i in range(0, plane, how.lanes):
            pixels = load(at.pixels, i, how.bits, how.lanes)
            if how.boolean:
                pixels = minimum(pixels, 1)
            store(at.keys, i, pixels & job.key_bits)
            ignored = convert(pixels == job.filler, uint8) & job.ignoring
            store(at.abstaining, i, load(at.abstaining, i, uint8, how.lanes) | ignored)


@Callback
def find_runs(how: Labels, at: Scratch, tile: Tile, limit: int) -> None:
    """List the runs and set `run_count`, but give up soon after it passes `limit`."""
    runs = 0
    for i in range(0, tile.size, how.lanes):
        keys = load(at.keys, i, how.bits, how.lanes)
        flags = load(at.abstaining, i, uint8, how.lanes)
        changes = lane_bits(keys != load(at.keys, i - 1, how.bits, how.lanes)) | (i == 0)
        changes |= lane_bits(flags != load(at.abstaining, i - 1, uint8, how.lanes))
        while changes:
            start = i + lowest_bit(changes)
            if start >= tile.size:
                break
            write(at.starts, runs, uint16, start)
            write(at.run_keys, runs, int64, read(at.keys, start, how.bits))
            write(at.run_ranks, runs, uint16, read_int(at.abstaining, start, uint8) * ABSTAINS)
            runs += 1
            changes &= changes - 1
        if runs > limit:
            break
    write(at.starts, runs, uint16, tile.size)
    write(at.run_count, 0, int64, runs)


@inline
def store_winners(
    how: Labels,
    job: Job,
    at: Scratch,
    tile: Tile,
    y: int,
    x: int,
    rows: int,
    winners: Any,
    weak: Any,
) -> None:
    """Write a vector of results. Pixels stay if they are ignored or their winner is `weak`.

    It may span several `rows` of a narrow plane.
    """
    if job.ignoring or job.min_count > 1:
        centre = (y + job.radius) * job.pitch + x + job.radius
        ignored = load(at.abstaining, centre, uint8, how.lanes) != 0
        winners = where(weak | ignored, load(at.pixels, centre, how.bits, how.lanes), winners)
    target = tile.out + (y * job.cols + x) * how.itemsize
    if x + how.lanes <= tile.width:
        store(target, 0, winners)
    else:
        store(at.spill, 0, winners)
        for row in range(rows):
            source = at.spill + row * job.pitch * how.itemsize
            copy_bytes(target, source, (tile.width - x) * how.itemsize)
            target += job.cols * how.itemsize


@inline
def _key_of(at: Scratch, score: int) -> Any:
    rank = LAST_RANK - (score & LAST_RANK)
    return read_int(at.run_keys, read_int(at.order, rank, uint16), int64)


@Callback
def store_scores(how: Labels, job: Job, at: Scratch, tile: Tile) -> None:
    """Write a tile's results from the scores of its winners."""
    for y in range(tile.height):
        for x in range(0, tile.width, how.lanes):
            first = y * TILE_COLS + x
            scores, score = load(at.scores, first, int32, how.lanes), read(at.scores, first, int32)
            winners = full(_key_of(at, score), how.bits, how.lanes)
            if lane_bits(((scores ^ score) & LAST_RANK) != 0):
                for lane in range(min(how.lanes, tile.width - x)):
                    key = _key_of(at, read(at.scores, first + lane, int32))
                    write(at.spill, lane, how.bits, key)
                winners = load(at.spill, 0, how.bits, how.lanes)
            store_winners(how, job, at, tile, y, x, 1, winners, scores < job.min_count * VOTE)

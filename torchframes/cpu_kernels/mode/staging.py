"""Copies a mode filter's tiles from the frames into planes, and their results to the output.

`plan.py` defines the terms. A *winner* is the key with the most votes in a window.
"""

from typing import Any

from numba.core.types import int32, int64, uint8, uint16

from ..common.compiler import Callback, inline
from ..common.pointers import copy_bytes, fill_bytes, load, read, read_int, store, transpose, write
from ..common.vectors import convert, full, lane_bits, lowest_bit, minimum, where
from .plan import (
    ABSTAINS,
    LAST_RANK,
    TILE_COLS,
    VOTE,
    HaloTile,
    LabelConfig,
    ModeBuffers,
    ModeSchedule,
)


@Callback
def gather(config: LabelConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile) -> None:
    """Fill the planes of pixels, keys and abstentions."""
    size, square, plane, rows, cols = (
        config.itemsize,
        config.square,
        tile.size,
        tile.rows,
        tile.cols,
    )
    if tile.clipped:
        for i in range(0, plane, config.lanes):
            store(buffers.pixels, i, full(plan.filler, config.bits, config.lanes))
    source, target = tile.source, buffers.pixels + tile.corner * size
    if plan.row_stride == 1 and plan.col_stride != 1 and rows >= square and cols >= square:
        for x in range(0, cols, square):
            for y in range(0, rows, square):
                top, left = min(y, rows - square), min(x, cols - square)  # the last ones overlap
                index, to = top + left * plan.col_stride, target + (top * plan.pitch + left) * size
                transpose(
                    source, index, plan.col_stride, to, plan.pitch, config.bits, config.square
                )
    else:
        for _ in range(rows):
            if plan.col_stride == 1:
                copy_bytes(target, source, cols * size)
            else:
                for x in range(cols):
                    write(target, x, config.bits, read(source, x * plan.col_stride, config.bits))
            target += plan.pitch * size
            source += plan.row_stride * size

    fill_bytes(buffers.abstaining, 1, plane)
    for row in range(rows):
        fill_bytes(buffers.abstaining + tile.corner + row * plan.pitch, 0, cols)
    if config.boolean or plan.ignoring or plan.key_bits != -1:
        for i in range(0, plane, config.lanes):
            pixels = load(buffers.pixels, i, config.bits, config.lanes)
            if config.boolean:
                pixels = minimum(pixels, 1)
            store(buffers.keys, i, pixels & plan.key_bits)
            ignored = convert(pixels == plan.filler, uint8) & plan.ignoring
            store(buffers.abstaining, i, load(buffers.abstaining, i, uint8, config.lanes) | ignored)


@Callback
def find_runs(config: LabelConfig, buffers: ModeBuffers, tile: HaloTile, limit: int) -> None:
    """List the runs and set `run_count`, but give up soon after it passes `limit`."""
    runs = 0
    for i in range(0, tile.size, config.lanes):
        keys = load(buffers.keys, i, config.bits, config.lanes)
        flags = load(buffers.abstaining, i, uint8, config.lanes)
        changes = lane_bits(keys != load(buffers.keys, i - 1, config.bits, config.lanes)) | (i == 0)
        changes |= lane_bits(flags != load(buffers.abstaining, i - 1, uint8, config.lanes))
        while changes:
            start = i + lowest_bit(changes)
            if start >= tile.size:
                break
            write(buffers.starts, runs, uint16, start)
            write(buffers.run_keys, runs, int64, read(buffers.keys, start, config.bits))
            write(
                buffers.run_ranks,
                runs,
                uint16,
                read_int(buffers.abstaining, start, uint8) * ABSTAINS,
            )
            runs += 1
            changes &= changes - 1
        if runs > limit:
            break
    write(buffers.starts, runs, uint16, tile.size)
    write(buffers.run_count, 0, int64, runs)


@inline
def store_winners(
    config: LabelConfig,
    plan: ModeSchedule,
    buffers: ModeBuffers,
    tile: HaloTile,
    place: tuple[int, int, int],
    winners: Any,
    weak: Any,
) -> None:
    """Write a vector of results. A pixel keeps its value if it is ignored or its winner is `weak`.

    `place` is the vector's `(y, x)` in the tile, and the number of rows that it spans if the plane
    is narrow.
    """
    y, x, rows = place
    if plan.ignoring or plan.min_count > 1:
        centre = (y + plan.radius) * plan.pitch + x + plan.radius
        ignored = load(buffers.abstaining, centre, uint8, config.lanes) != 0
        winners = where(
            weak | ignored, load(buffers.pixels, centre, config.bits, config.lanes), winners
        )
    target = tile.out + (y * plan.cols + x) * config.itemsize
    if x + config.lanes <= tile.width:
        store(target, 0, winners)
    else:
        store(buffers.spill, 0, winners)
        for row in range(rows):
            source = buffers.spill + row * plan.pitch * config.itemsize
            copy_bytes(target, source, (tile.width - x) * config.itemsize)
            target += plan.cols * config.itemsize


@inline
def _key_of(buffers: ModeBuffers, score: int) -> Any:
    rank = LAST_RANK - (score & LAST_RANK)
    return read_int(buffers.run_keys, read_int(buffers.order, rank, uint16), int64)


@Callback
def store_scores(
    config: LabelConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile
) -> None:
    """Write a tile's results from the scores of its winners."""
    for y in range(tile.height):
        for x in range(0, tile.width, config.lanes):
            first = y * TILE_COLS + x
            scores, score = (
                load(buffers.scores, first, int32, config.lanes),
                read(buffers.scores, first, int32),
            )
            winners = full(_key_of(buffers, score), config.bits, config.lanes)
            if lane_bits(((scores ^ score) & LAST_RANK) != 0):
                for lane in range(min(config.lanes, tile.width - x)):
                    key = _key_of(buffers, read(buffers.scores, first + lane, int32))
                    write(buffers.spill, lane, config.bits, key)
                winners = load(buffers.spill, 0, config.bits, config.lanes)
            store_winners(
                config, plan, buffers, tile, (y, x, 1), winners, scores < plan.min_count * VOTE
            )

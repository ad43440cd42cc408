"""Copies a mode filter's tiles from the frames into planes, and their results to the output.

`plan.py` defines the terms. A *winner* is the key with the most votes in a window.
"""

from typing import Any

from numba.core.types import int32, uint8

from ..common.compiler import inline
from ..common.copies import StridedRect
from ..common.dtypes import ReadConfig, decode
from ..common.pointers import call, copy_bytes, fill_bytes, load, pointer, store
from ..common.vectors import convert, full, lane_bits, where
from .plan import LAST_RANK, TILE_COLS, VOTE, HaloTile, ModeBuffers, ModeSchedule


@inline
def load_tile(config: ReadConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile) -> None:
    """Fill the planes of pixels, keys and abstentions."""
    pixel, bits, lanes = config.pixel, config.pixel.bits, config.lanes
    if tile.clipped:
        for i in range(0, tile.size, lanes):
            store(buffers.pixels, i, full(plan.filler, bits, lanes))
    target = StridedRect(buffers.pixels + tile.corner * pixel.itemsize, plan.pitch, 1)
    source = StridedRect(tile.source, plan.row_stride, plan.col_stride)
    call(plan.copy, target, source, tile.rows, tile.cols)

    fill_bytes(buffers.abstaining, 1, tile.size)
    for row in range(tile.rows):
        fill_bytes(buffers.abstaining + tile.corner + row * plan.pitch, 0, tile.cols)
    is_bool = pixel.highest == 1  # `decode` turns any true byte into 1
    if is_bool or plan.ignoring or plan.key_bits != -1:
        for i in range(0, tile.size, lanes):
            pixels = decode(pixel, load(buffers.pixels, i, bits, lanes), bits)
            store(buffers.keys, i, pixels & plan.key_bits)
            ignored = convert(pixels == plan.filler, uint8) & plan.ignoring
            store(buffers.abstaining, i, load(buffers.abstaining, i, uint8, lanes) | ignored)


@inline
def store_winners(
    config: ReadConfig,
    plan: ModeSchedule,
    buffers: ModeBuffers,
    tile: HaloTile,
    y: int,
    x: int,
    winners: Any,
    too_few_votes: Any,
) -> None:
    """Write a vector of results. Ignored pixels, and those with `too_few_votes`, do not change."""
    pixel, lanes = config.pixel, config.lanes
    if plan.ignoring or plan.min_count > 1:
        centre = (y + plan.radius) * plan.pitch + x + plan.radius
        ignored = load(buffers.abstaining, centre, uint8, lanes) != 0
        unchanged = load(buffers.pixels, centre, pixel.bits, lanes)
        winners = where(too_few_votes | ignored, unchanged, winners)
    target = tile.out + (y * plan.cols + x) * pixel.itemsize
    if x + lanes <= tile.width:
        store(target, 0, winners)
    else:
        store(buffers.spill, 0, winners)
        copy_bytes(target, buffers.spill, (tile.width - x) * pixel.itemsize)


@inline
def store_scores(
    config: ReadConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile
) -> None:
    """Write a tile's results from the scores of its winners."""
    bits, lanes = config.pixel.bits, config.lanes
    keys, spill = pointer(buffers.sorted_keys, bits), pointer(buffers.spill, bits)
    scores = pointer(buffers.scores, int32)
    for y in range(tile.height):
        for x in range(0, tile.width, lanes):
            first = y * TILE_COLS + x
            vector = load(buffers.scores, first, int32, lanes)
            winners = full(keys[LAST_RANK - (scores[first] & LAST_RANK)], bits, lanes)
            if lane_bits(((vector ^ scores[first]) & LAST_RANK) != 0):  # the winners differ
                for lane in range(min(lanes, tile.width - x)):
                    spill[lane] = keys[LAST_RANK - (scores[first + lane] & LAST_RANK)]
                winners = load(buffers.spill, 0, bits, lanes)
            store_winners(
                config, plan, buffers, tile, y, x, winners, vector < plan.min_count * VOTE
            )

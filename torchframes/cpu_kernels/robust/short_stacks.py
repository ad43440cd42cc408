"""Medians and clipped means of short stacks: a sorting network orders a vector of pixels at once.

Scratch holds each lane's count, then a *block* of keys, a frame to a row, with a spare row on
either side.
"""

import functools
import math

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from ..common.compiler import Callback, inline
from ..common.pointers import load, store
from ..common.vectors import convert, full, lane_min, maximum, minimum, where
from .clipping import clip_bounds, tally
from .kernel import Patch, Settings
from .keys import VECTOR_BYTES, Keying, gather, midpoint, read_keys, value_of

_BLOCK = 3 * VECTOR_BYTES  # where the first key is


def scratch_bytes(frames: int) -> int:
    return _BLOCK + (frames + 1) * VECTOR_BYTES


@functools.lru_cache(maxsize=16)
def sorting_network(frames: int) -> NDArray[np.uint16]:
    """The pairs of rows to put in order, by Batcher's merge exchange."""
    rows, top = np.arange(frames), 1 << (frames - 1).bit_length() >> 1
    pairs, bit = [np.empty((0, 2), int)], top
    while bit:
        distance, span, side = bit, top, 0
        while distance > 0:
            lower = rows[(rows & bit == side) & (rows + distance < frames)]
            pairs.append(np.stack([lower, lower + distance], 1))
            distance, span, side = span - bit, span >> 1, bit
        bit >>= 1
    return np.concatenate(pairs).astype(np.uint16)


@inline
def _sort_block(how: Keying, patch: Patch, column: int, network: NDArray[np.uint16]) -> None:
    """Fill the block from one vector of the patch's pixels. A spoiled lane's count is 0."""
    bits, lanes, block = how.pixel.bits, how.lanes, patch.scratch + _BLOCK
    counts = full(patch.frames, types.int16, lanes)
    spoiled = counts < 0
    for frame in range(patch.frames):
        at, flag = frame * patch.pitch + column, frame * patch.flag_pitch + column
        keys, used, spoils = read_keys(how, patch.values, patch.flags, at, flag)
        store(block, frame * lanes, keys)
        if how.pixel.floating or patch.flags:
            counts = where(used, counts, counts - 1)
            spoiled = spoiled | spoils
    store(patch.scratch, 0, counts - where(spoiled, counts, 0))

    for pair in range(len(network)):
        first, second = network[pair, 0] * lanes, network[pair, 1] * lanes
        one, other = load(block, first, bits, lanes), load(block, second, bits, lanes)
        least = minimum(one, other)
        # For 64-bit keys LLVM would turn a plain minimum and maximum into slow masked stores.
        store(block, second, one ^ other ^ least if lanes == 8 else maximum(one, other))
        store(block, first, least)


@Callback
def find_medians(how: Keying, patch: Patch, settings: Settings) -> None:
    bits, lanes, frames = how.pixel.bits, how.lanes, patch.frames
    for column in range(0, patch.pixels, lanes):
        _sort_block(how, patch, column, settings.network)
        whole = lane_min(load(patch.scratch, 0, types.int16, lanes)) == frames
        for lane in range(0, lanes, how.group):
            keys = patch.scratch + _BLOCK + lane * how.pixel.itemsize
            counts = convert(load(patch.scratch, lane, types.int16, how.group), types.int32)
            if whole:
                low = load(keys, (frames - 1 >> 1) * lanes, bits, how.group)
                high = load(keys, (frames >> 1) * lanes, bits, how.group)
            else:
                low = gather(keys, counts - 1 >> 1, lanes, bits)
                high = gather(keys, counts >> 1, lanes, bits)
            median = convert(midpoint(value_of(how, low), value_of(how, high)), how.result)
            store(patch.results, column + lane, where(counts > 0, median, math.nan))


@Callback
def find_clipped_means(how: Keying, patch: Patch, settings: Settings) -> None:
    lanes, (network, clipping) = how.lanes, settings
    for column in range(0, patch.pixels, lanes):
        _sort_block(how, patch, column, network)
        for lane in range(0, min(lanes, patch.pixels - column), how.group):
            keys = patch.scratch + _BLOCK + lane * how.pixel.itemsize
            counts = convert(load(patch.scratch, lane, types.int16, how.group), types.int32)
            lower, upper = clip_bounds(how, keys, lanes, counts, clipping)
            total, count = full(0, types.float64, how.group), full(0, types.int64, how.group)
            ends = convert(counts, types.int64)
            for row in range(patch.frames):
                values = value_of(how, load(keys, row * lanes, how.pixel.bits, how.group))
                total, count = tally(values, ends > row, lower, upper, total, count)
            mean = total / convert(convert(count, types.int32), types.float64)
            store(patch.results, column + lane, convert(mean, how.result))

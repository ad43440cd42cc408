"""The mode of small windows, by comparing every pair of their keys, for many pixels at once."""

from dataclasses import dataclass

from numba.core.types import uint8

from ..common.compiler import Callback
from ..common.pointers import load, store
from ..common.vectors import convert, full, maximum, where
from .plan import Job, Labels, Scratch, Tile
from .primitives import lane_bits
from .staging import store_winners


@dataclass(frozen=True)
class Window(Labels):
    side: int


@Callback
def count_pairs(how: Window, job: Job, at: Scratch, tile: Tile) -> None:
    """Write a tile's results. A key has all its votes at its last place in the window."""
    side, lanes, abstentions = how.side, how.lanes, job.ignoring | tile.clipped
    zero = full(0, how.bits, how.lanes)
    stacked = max(lanes - tile.width, 0) // job.pitch + 1  # rows of a narrow plane in one vector
    for y in range(0, tile.height, stacked):
        rows = min(stacked, tile.height - y)
        for x in range(0, tile.width, lanes):
            corner = y * job.pitch + x
            winners, differences = load(at.keys, corner, how.bits, lanes), zero
            for row in range(side):
                for col in range(side):
                    keys = load(at.keys, corner + row * job.pitch + col, how.bits, lanes)
                    differences = differences | (keys ^ winners)
            most = zero + side * side
            if lane_bits(differences != 0) or (abstentions and job.min_count > 1):
                most = abstained = zero
                for place in range(side * side):
                    index = corner + place // side * job.pitch + place % side
                    keys, votes = load(at.keys, index, how.bits, lanes), zero + 1
                    store(at.window, place * lanes, keys)  # aligned, so faster to read again
                    for earlier in range(place):
                        others = load(at.window, earlier * lanes, how.bits, lanes)
                        votes += convert(keys == others, how.bits)
                    if abstentions:
                        # They all have the filler's key, so one correction serves every pair.
                        abstained += convert(load(at.abstaining, index, uint8, lanes), how.bits)
                        votes -= where(keys == (job.filler & job.key_bits), abstained, 0)
                    wins = votes + convert(keys < winners, how.bits) > most
                    winners, most = where(wins, keys, winners), maximum(most, votes)
            store_winners(how, job, at, tile, y, x, rows, winners, most < job.min_count)

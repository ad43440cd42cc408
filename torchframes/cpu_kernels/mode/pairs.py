"""The mode of small windows, by comparing every pair of their keys, for many pixels at once.

`plan.py` defines the terms.
"""

from dataclasses import dataclass

from numba.core.types import uint8

from ..common.compiler import Callback
from ..common.pointers import load, store
from ..common.vectors import convert, full, lane_bits, maximum, where
from .plan import HaloTile, LabelConfig, ModeBuffers, ModeSchedule
from .staging import store_winners


@dataclass(frozen=True)
class PairsConfig(LabelConfig):
    side: int


@Callback
def count_pairs(
    config: PairsConfig, plan: ModeSchedule, buffers: ModeBuffers, tile: HaloTile
) -> None:
    """Write a tile's results.

    Each key in a window counts the equal keys before it, so the last of them has the full count.
    """
    side, lanes, abstentions = config.side, config.lanes, plan.ignoring | tile.clipped
    zero = full(0, config.bits, config.lanes)
    stacked = max(lanes - tile.width, 0) // plan.pitch + 1  # rows of a narrow plane in one vector
    for y in range(0, tile.height, stacked):
        rows = min(stacked, tile.height - y)
        for x in range(0, tile.width, lanes):
            corner = y * plan.pitch + x
            winners, differences = load(buffers.keys, corner, config.bits, lanes), zero
            for row in range(side):
                for col in range(side):
                    keys = load(buffers.keys, corner + row * plan.pitch + col, config.bits, lanes)
                    differences = differences | (keys ^ winners)
            most = zero + side * side
            if lane_bits(differences != 0) or (abstentions and plan.min_count > 1):
                most = abstained = zero
                for place in range(side * side):
                    index = corner + place // side * plan.pitch + place % side
                    keys, votes = load(buffers.keys, index, config.bits, lanes), zero + 1
                    store(buffers.window, place * lanes, keys)  # aligned, so faster to read again
                    for earlier in range(place):
                        others = load(buffers.window, earlier * lanes, config.bits, lanes)
                        votes += convert(keys == others, config.bits)
                    if abstentions:
                        # Abstaining pixels all have the filler's key, so subtract them from it.
                        abstained += convert(
                            load(buffers.abstaining, index, uint8, lanes), config.bits
                        )
                        votes -= where(keys == (plan.filler & plan.key_bits), abstained, 0)
                    wins = votes + convert(keys < winners, config.bits) > most
                    winners, most = where(wins, keys, winners), maximum(most, votes)
            store_winners(config, plan, buffers, tile, (y, x, rows), winners, most < plan.min_count)

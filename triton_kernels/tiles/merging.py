"""Joins the moments of each tile's subtiles, always in the same order."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl

from torchframes.core.layout import ceil_div

from ..common import moments
from ..common.batches import FiveDims
from ..common.launch import Launch, await_earlier_kernels, kernel, new_scratch
from ..common.moments import NO_OUTS, StatsPointers

THREADS = 256


@kernel
def merge_subtiles(
    partials: tl.tensor,
    outs: StatsPointers,
    tiles: tl.int64,
    parts: tl.int32,
    sizes: FiveDims,
    out_strides: FiveDims,
    correction: tl.int64,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
    STATS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`partials` has the shape `(field, *sizes, parts)`."""
    lane = tl.arange(0, TILES * PARTS)
    tile = tl.program_id(0).to(tl.int64) * TILES + lane // PARTS
    place = partials + tile * parts + lane % PARTS
    parts_left = tl.where(tile < tiles, parts - lane % PARTS, 0)

    await_earlier_kernels(ARCH)
    merged = moments.load_partial(place, tiles * parts, parts_left > 0, STATS, HIGHEST)
    for done in range(PARTS, parts, PARTS):
        more = moments.load_partial(place + done, tiles * parts, parts_left > done, STATS, HIGHEST)
        pairs = [tl.join(merged[i], more[i]) for i in (0, 1, 2, 3, 4, 5)]
        merged = moments.reduce(pairs, pairs[0] > 0, 1, STATS, LOWEST, HIGHEST)
    column = [field[:, None] for field in merged]
    merged = moments.reduce(column, column[0] > 0, PARTS, STATS, LOWEST, HIGHEST)

    index, offset = tile.to(tl.int32), tl.zeros_like(tile)
    for dim in tl.static_range(4, 0, -1):
        offset += index % sizes[dim].to(tl.int32) * out_strides[dim].to(tl.int64)
        index //= sizes[dim].to(tl.int32)
    offset += index * out_strides.outer.to(tl.int64)
    live = (tile < tiles) & (lane % PARTS == 0)
    if STATS and outs.std is None:
        tl.store(outs.mean + offset, moments.variance(merged), live)
    else:
        moments.store_results(outs, offset, merged, live, correction, False, STATS)


class SubtileMerge:
    """The scratch to which subtiles are written, and the launch that makes results of it.

    `extremes` are those of the dtype that was summed. With `stats` and one output, the result is
    the variance.
    """

    def __init__(
        self,
        sizes: FiveDims,
        out_strides: FiveDims,
        parts: int,
        extremes: tuple[float, float],
        arch: int,
        stats: bool,
        correction: int = 0,
    ) -> None:
        lanes, tiles = 8 if parts <= 32 else THREADS, math.prod(sizes)
        self.strides = FiveDims(*(parts * math.prod(sizes[dim + 1 :]) for dim in range(5)))
        self.field_stride = tiles * parts
        self._size = self.field_stride * moments.count_fields(stats)
        arguments = dict(
            tiles=tiles,
            parts=parts,
            sizes=sizes,
            out_strides=out_strides,
            correction=correction,
            TILES=THREADS // lanes,
            PARTS=lanes,
            STATS=stats,
            LOWEST=extremes[0],
            HIGHEST=extremes[1],
            ARCH=arch,
        )
        self._launch = Launch(merge_subtiles, ceil_div(tiles * lanes, THREADS), arguments, warps=8)

    def new_scratch(self, like: torch.Tensor) -> torch.Tensor:
        return new_scratch(like, self._size, torch.int64)

    def run(self, scratch: torch.Tensor, outs: Sequence[torch.Tensor]) -> None:
        self._launch.run((scratch, *outs, *NO_OUTS[len(outs) :]))

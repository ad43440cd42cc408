"""Plans the launches of `tile_means` and `tile_stats`."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from torchframes.core.layout import (
    TensorSpec,
    Tiling,
    ceil_div,
    sums_exactly,
    value_range,
)

from ..common.launch import Launch
from .config import TileKernelConfig, TileProblem, TileSplit, complete_config, count_warps
from .planning import plan_reading
from .stats_kernel import FiveDims, merge_subtiles, reduce_tiles
from .subtiles import describe_geometry, five_dims

Run = Callable[[torch.Tensor, torch.Tensor | None, Sequence[torch.Tensor]], None]

MAX_SUBTILES = 2**31 - 2**10  # in one launch, since their indices have 32 bits
MERGE_THREADS = 256
NO_OUTS = (None,) * 5


def _fits_float32(problem: TileProblem) -> bool:
    """Whether a whole tile's sum is a float32, or an integer that float32 holds exactly."""
    dtype = problem.dtype
    if sums_exactly(dtype):
        lowest, highest = value_range(dtype)
        pixels = problem.row_tiling.largest * problem.col_tiling.largest
        return pixels * max(-lowest, highest) <= 2**24
    return dtype.is_floating_point and dtype.itemsize < 8 and not problem.stats


def _merge_launch(
    sizes: FiveDims,
    out_strides: FiveDims,
    parts: int,
    correction: int,
    config: TileKernelConfig,
    arch: int,
) -> Launch:
    lanes, tiles = 8 if parts <= 32 else MERGE_THREADS, math.prod(sizes)
    arguments = dict(
        tiles=tiles,
        parts=parts,
        sizes=sizes,
        out_strides=out_strides,
        correction=correction,
        TILES=MERGE_THREADS // lanes,
        PARTS=lanes,
        STATS=config.stats,
        LOWEST=config.lowest,
        HIGHEST=config.highest,
        ARCH=arch,
    )
    return Launch(merge_subtiles, ceil_div(tiles * lanes, MERGE_THREADS), arguments, warps=8)


class TileStatsPlan:
    """One launch, or two where tiles are split."""

    def __init__(self, problem: TileProblem, split: TileSplit, correction: int) -> None:
        dims, config, arch = (
            five_dims(problem),
            complete_config(problem, split),
            problem.device.arch,
        )
        tiles = problem.row_tiling.tiles, problem.col_tiling.tiles
        sizes = FiveDims(dims[0].size, dims[1].size, dims[2].size, *tiles)
        field_stride = math.prod(sizes) * split.parts
        self.scratch, self.merge = problem.scratch_fields * field_stride, None
        if config.splits:  # the first kernel then writes to scratch, and not to the outputs
            out_strides = FiveDims(*(dim.out for dim in dims))
            self.merge = _merge_launch(sizes, out_strides, split.parts, correction, config, arch)
            dims = tuple(
                dim._replace(out=split.parts * math.prod(sizes[i + 1 :]))
                for i, dim in enumerate(dims)
            )
        geometry = describe_geometry(problem, split, dims)
        arguments = dict(
            geometry=geometry,
            field_stride=field_stride,
            correction=correction,
            fits_float32=int(_fits_float32(problem)),
            CONFIG=config,
            ARCH=arch,
        )
        programs = ceil_div(geometry.subtiles, config.subtiles)
        self.reduce = Launch(
            reduce_tiles, programs, arguments, count_warps(config), config.registers
        )

    def __call__(
        self, frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor]
    ) -> None:
        # The usual case skips `Launch.run`, since on one frame every Python call shows in the time.
        packed = self.reduce.packed
        if packed is not None and self.merge is None and packed.run((frames, mask, *outs)):
            return
        unused = NO_OUTS[len(outs) :]
        if self.merge is None:
            self.reduce.run((frames, mask, None, *outs, *unused))
        else:
            partials = frames.new_empty(self.scratch, dtype=torch.int64)
            self.reduce.run((frames, mask, partials, *NO_OUTS))
            self.merge.run((frames, partials, *outs, *unused))


def _plan_in_slices(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
    one_by_one: bool,
) -> Run:
    """Take the batch's shortest dimension an index at a time, or else in halves."""
    size, dim = min((size, dim) for dim, size in enumerate(frames.shape[:-2]) if size > 1)
    step = 1 if one_by_one else ceil_div(size, 2)
    slices = [(dim, start, min(step, size - start)) for start in range(0, size, step)]
    plan = functools.cache(plan_tile_stats)  # most slices lie alike
    runs = [
        plan(
            frames.narrow(*at),
            mask and mask.narrow(*at),
            tilings,
            tuple(out.narrow(dim, 0, at[2]) for out in outs),
            correction,
        )
        for at in slices
    ]

    def run(frames: torch.Tensor, mask: torch.Tensor | None, outs: Sequence[torch.Tensor]) -> None:
        mask = None if mask is None else mask.expand(frames.shape)
        for at, run_slice in zip(slices, runs, strict=True):
            own_mask = None if mask is None else mask.narrow(*at)
            run_slice(frames.narrow(*at), own_mask, [out.narrow(*at) for out in outs])

    return run


def plan_tile_stats(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
) -> Run:
    """`run(frames, mask, outs)` fills `(mean,)` or `(mean, std, min, max, count)`.

    The outputs all have the same strides. `mask` has the frames' shape, and nothing is empty.
    """
    problem, split = plan_reading(frames, mask, outs[0], tilings, stats=len(outs) > 1)
    subtiles = problem.tile_count * problem.layout.channels.size * split.parts
    has_too_many_dims = len(problem.layout.batch) > 2
    if has_too_many_dims or subtiles > MAX_SUBTILES:  # too much for one launch
        return _plan_in_slices(frames, mask, tilings, outs, correction, has_too_many_dims)
    return TileStatsPlan(problem, split, correction)

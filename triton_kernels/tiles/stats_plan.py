"""Plans the launches of `tile_means` and `tile_stats`."""

from collections.abc import Sequence

import torch

from torchframes.core.layout import TensorSpec, Tiling, ceil_div, sums_exactly, value_range

from ..common.batches import MAX_INDEX, FiveDims, Run, plan_in_slices
from ..common.launch import Launch, float_bits
from ..common.moments import NO_OUTS
from .config import TileProblem, TileSplit, complete_config, count_warps
from .merging import SubtileMerge
from .planning import plan_reading
from .stats_kernel import reduce_tiles
from .subtiles import describe_geometry, five_dims

Limits = tuple[float, float] | None


def _fits_float32(problem: TileProblem) -> bool:
    """Whether a whole tile's sum is a float32, or an integer that float32 holds exactly."""
    dtype = problem.dtype
    if sums_exactly(dtype):
        lowest, highest = value_range(dtype)
        pixels = problem.row_tiling.largest * problem.col_tiling.largest
        return pixels * max(-lowest, highest) <= 2**24
    return dtype.is_floating_point and dtype.itemsize < 8 and not problem.stats


class TileStatsPlan:
    """One launch, or two where tiles are split."""

    def __init__(
        self, problem: TileProblem, split: TileSplit, correction: int, valid: Limits
    ) -> None:
        dims, config = five_dims(problem), complete_config(problem, split)
        arch = problem.device.arch
        tiles = problem.row_tiling.tiles, problem.col_tiling.tiles
        sizes = FiveDims(dims[0].size, dims[1].size, dims[2].size, *tiles)
        self.merge = None
        if config.splits:  # the first kernel then writes to scratch, and not to the outputs
            out_strides, extremes = FiveDims(*(dim.out for dim in dims)), value_range(problem.dtype)
            self.merge = SubtileMerge(
                sizes, out_strides, split.parts, extremes, arch, config.stats, correction
            )
            dims = tuple(d._replace(out=n) for d, n in zip(dims, self.merge.strides, strict=True))
        low, high = map(float_bits if problem.dtype.is_floating_point else int, valid or (0, 0))
        geometry = describe_geometry(problem, split, dims)
        arguments = dict(
            geometry=geometry,
            field_stride=self.merge.field_stride if self.merge else 0,
            correction=correction,
            fits_float32=int(_fits_float32(problem)),
            low=low,
            high=high,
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
        if self.merge is None:
            self.reduce.run((frames, mask, None, *outs, *NO_OUTS[len(outs) :]))
        else:
            partials = self.merge.new_scratch(frames)
            self.reduce.run((frames, mask, partials, *NO_OUTS))
            self.merge.run(partials, outs)


def plan_tile_stats(
    frames: TensorSpec,
    mask: TensorSpec | None,
    tilings: tuple[Tiling, Tiling],
    outs: Sequence[TensorSpec],
    correction: int,
    valid: Limits = None,
) -> Run:
    """`run(frames, mask, outs)` fills `(mean,)` or `(mean, std, min, max, count)`.

    The outputs all have the same strides. `mask` has the frames' shape, and nothing is empty.
    """
    problem, split = plan_reading(frames, mask, outs[0], tilings, len(outs) > 1, valid is not None)
    subtiles = outs[0].numel() * split.parts
    has_too_many_dims = len(problem.layout.batch) > 2
    if not has_too_many_dims and subtiles <= MAX_INDEX:
        return TileStatsPlan(problem, split, correction, valid)

    def plan_slice(frames: TensorSpec, mask: TensorSpec | None, *outs: TensorSpec) -> Run:
        run = plan_tile_stats(frames, mask, tilings, outs, correction, valid)
        return lambda frames, mask, *outs: run(frames, mask, outs)

    run = plan_in_slices(plan_slice, (frames, mask, *outs), has_too_many_dims)
    return lambda frames, mask, outs: run(frames, mask, *outs)

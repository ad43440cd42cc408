"""What `tile_differences` and `tile_sharpness` share: writing a subtile's moments, and merging."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchframes.core.layout import WARP, Tiling

from ..common import moments, unit_moments
from ..common.arrangement import Arrangement
from ..common.batches import FiveDims, Run
from ..common.launch import Launch
from ..common.moments import Moments
from ..common.unit_moments import SumConfig
from .merging import SubtileMerge
from .unit_tiles import Subtile, UnitPlan


@triton.jit
def write(
    sums: Moments,
    subtile: Subtile,
    out: tl.tensor,
    field_stride: tl.tensor,
    SUMS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The mean, or with `SUMS.stats` the variance. `out` is scratch where tiles are split."""
    # Nothing needs the extremes. Replacing them lets the compiler drop the work on them. They
    # must differ, or the tile would be taken as flat.
    zero = tl.zeros_like(sums.low)
    sums = unit_moments.finish(
        Moments(sums[0], sums[1], sums[2], sums[3], zero + 1, zero), SUMS, CONFIG
    )
    if not CONFIG.masked:
        pixels = subtile.area.rows * subtile.area.cols
        sums = Moments(pixels, sums[1], sums[2], sums[3], sums[4], sums[5])
    live = subtile.exists & (subtile.lane == 0)
    if CONFIG.splits:
        place = out + subtile.out + subtile.part
        moments.store_partial(place, field_stride, sums, live, SUMS.stats)
    elif SUMS.stats:
        tl.store(out + subtile.out, moments.variance(sums), live)
    else:
        moments.store_results((out,), subtile.out, sums, live, 0, False, False)


def plan_sums(
    function: Any,
    plan: UnitPlan,
    layout: Arrangement,
    tilings: tuple[Tiling, Tiling],
    sums: SumConfig,
    arguments: dict[str, Any],
    registers: int,
) -> Run:
    """Gives `run(*inputs, out)` for a kernel that ends with `write`."""
    geometry, merge = plan.geometry, None
    if plan.config.splits:
        down, across = tilings[::-1] if layout.transposed else tilings
        sizes = FiveDims(*layout.sizes[:3], down.tiles, across.tiles)
        extremes = sums.lowest, sums.highest
        merge = SubtileMerge(sizes, layout.out, plan.parts, extremes, arguments["ARCH"], sums.stats)
        geometry = geometry._replace(out_strides=merge.strides)
    arguments = arguments | dict(
        geometry=geometry,
        frame_strides=layout.frames,
        mask_strides=layout.mask,
        field_stride=merge.field_stride if merge else 0,
        SUMS=sums,
        CONFIG=plan.config,
    )
    launch = Launch(function, plan.programs, arguments, plan.config.threads // WARP, registers)

    def run(*tensors: Tensor) -> None:
        if merge is None:
            launch.run(tensors)
        else:
            scratch = merge.new_scratch(tensors[0])
            launch.run((*tensors[:-1], scratch))
            merge.run(scratch, tensors[-1:])

    return run

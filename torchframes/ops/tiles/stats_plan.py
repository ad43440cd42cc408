"""Checks and runs the kernels that `tile_means` and `tile_stats` share."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import increment_version

from ...core.layout import TensorSpec, mask_spec, placement
from ..common import checks, plan_cache, registry, stats
from . import family
from .limits import Limits, resolve_valid
from .tiling import Sizes


def check_out(out: Tensor, frames: Tensor, shape: Sequence[int]) -> None:
    checks.check_strided("out", out)
    if out.shape != tuple(shape):
        raise ValueError(
            f"out has the shape {checks.shown(out.shape)}, but the result has "
            f"{checks.shown(shape)}; out is never resized"
        )
    if out.dtype != stats.mean_dtype(frames.dtype):
        raise TypeError(
            f"out has the dtype {out.dtype}, but means of {frames.dtype} frames are "
            f"{stats.mean_dtype(frames.dtype)}"
        )
    checks.check_device("out", out, frames)


def _plan(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    narrow: bool,
    valid: Limits,
    correction: int | None,
    out: Tensor | None,
) -> Callable[[Tensor, Tensor | None, Tensor | None], Sequence[Tensor]]:
    """Check the arguments, and return a function that runs the op on tensors of this layout."""
    tilings, shape = family.check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction or 0)
    limits = resolve_valid(valid, frames.dtype)
    spec = TensorSpec.of(frames)
    dtypes = stats.stats_dtypes(frames.dtype)[: 1 if correction is None else None]
    if out is not None:
        check_out(out, frames, shape)
        check_overlap = checks.overlap_check("out", out, frames=frames, mask=mask)
    out_specs = (
        [spec.new_empty(shape, dtype) for dtype in dtypes] if out is None else [TensorSpec.of(out)]
    )
    allocate, *allocate_others = [
        plan_cache.allocator(shape, dtype, frames.device) for dtype in dtypes
    ]
    run: plan_cache.Run = plan_cache.do_nothing
    if frames.numel():
        kernels = registry.kernels("tiles", frames)
        run = kernels.plan_tile_stats(
            spec,
            mask_spec(mask, frames),
            tilings,
            out_specs,
            correction or 0,
            limits,
        )

    def run_plan(frames: Tensor, mask: Tensor | None, out: Tensor | None) -> Sequence[Tensor]:
        if out is None:
            outs = [allocate()]
            for allocate_other in allocate_others:
                outs.append(allocate_other())
        else:
            check_overlap(out, frames, mask)
            increment_version((out,))
            outs = [out]
        run(frames, mask, outs)
        return outs

    return run_plan


def compute(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    narrow: bool,
    valid: Limits,
    correction: int | None = None,
    out: Tensor | None = None,
) -> Sequence[Tensor]:
    """Compute only the means if `correction` is None, and otherwise every field of `Stats`."""
    key = (
        "tiles",
        placement(frames),
        mask is not None and placement(mask),
        out is not None and placement(out),
        grid is not None and tuple(grid),
        tile is not None and tuple(tile),
        narrow,
        valid is not None and tuple(valid),
        correction,
    )
    run_plan = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(frames, grid, tile, mask, narrow, valid, correction, out)
    )
    return run_plan(frames, mask, out)

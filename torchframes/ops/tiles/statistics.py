"""`tile_stats`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.torch_private import can_skip_dispatch
from ..common import checks, stats
from ..common.stats import Stats
from . import family, mosaic, tiling
from .limits import Limits, LimitsLike, as_limits, resolve_valid, valid_mask
from .stats_plan import compute
from .tiling import Pair, Sizes, as_pair


def _compute(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
    valid: Limits = None,
) -> tuple[Tensor, ...]:
    return tuple(compute(frames, grid, tile, mask, narrow, valid, correction))


def _reference(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
    valid: Limits,
) -> tuple[Tensor, ...]:
    tilings, _ = family.check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction)
    values, use = family.gather(stats.widen(frames), valid_mask(frames, mask, valid), tilings)
    results = stats.reference_stats(
        values, use.expand_as(values), family.TILE_DIMS, frames.dtype, correction
    )
    return tuple(result.contiguous() for result in results)


def _fake(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
    valid: Limits,
) -> tuple[Tensor, ...]:
    _, shape = family.check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction)
    resolve_valid(valid, frames.dtype)
    return stats.empty_stats(frames, shape)


def _backward(
    grads: Sequence[Tensor | None],
    results: Sequence[Tensor],
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
    valid: Limits,
) -> Tensor:
    tilings, _ = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    spread = functools.partial(tiling.spread, shape=frames.shape, tilings=tilings)
    count_true = functools.partial(family.count_true, grid=grid, tile=tile)
    mask = valid_mask(frames, mask, valid)
    return stats.stats_gradient(grads, results, frames, mask, correction, spread, count_true)


family.define(
    "tile_stats(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None,"
    " int correction=0, bool narrow=False, float[]? valid=None)"
    " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    compiled=_compute,
    reference=_reference,
    fake=_fake,
    backward=_backward,
)


def _call(
    frames: Tensor,
    grid: list[int] | None,
    tile: list[int] | None,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
    valid: list[float] | None,
) -> Stats:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile a second condition)
        if can_skip_dispatch(frames, grid, tile, mask, correction, narrow, valid):
            return Stats(*compute(frames, grid, tile, mask, narrow, valid, correction))
    results = torch.ops.torchframes.tile_stats(frames, grid, tile, mask, correction, narrow, valid)
    return Stats(results[0], results[1], results[2], results[3], results[4])


def tile_stats(
    frames: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
    valid: LimitsLike = None,
    bayer: str | None = None,
) -> Stats:
    """Return the mean, deviation, minimum, maximum and count of each tile, from one read.

    Args:
        frames: `(..., H, W)`, as for `tile_means`.
        grid: The number of tiles, as one integer or (rows, columns). With neither `grid` nor
            `tile`, it is 32 by 32.
        tile: The size of a tile, instead of `grid`.
        mask: Bools that broadcast to the frames; true means "use".
        correction: The variance divides by `count - correction`. 0 gives NumPy's and OpenCV's
            deviation, and 1 torch's.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.
        valid, bayer: As for `tile_means`.

    Returns:
        `Stats` whose fields have the shape `(..., rows, cols)`, or `(..., 4, rows, cols)` with
        `bayer`.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 20]], dtype=torch.uint8)
        >>> stats = torchframes.tile_stats(frame, tile=2)
        >>> stats.std.tolist(), stats.max.tolist()
        ([[5.0, 0.0]], [[10, 20]])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    limits = None if valid is None else as_limits("valid", valid)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask)
        correction = checks.as_integer("correction", correction)
        checks.check_flag("narrow", narrow)
    if bayer is None:
        return _call(frames, grids, tiles, mask, correction, narrow, limits)
    colors, mask = mosaic.split(frames, mask, bayer, narrow)
    results = _call(colors, grids, tiles, mask, correction, True, limits)
    joined = [mosaic.join(result, bayer) for result in results]
    return Stats(joined[0], joined[1], joined[2], joined[3], joined[4])

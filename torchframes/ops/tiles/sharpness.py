"""`tile_sharpness`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.layout import TensorSpec, ceil_div, mask_spec, sums_exactly, value_range
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats
from . import family, mosaic, tiling
from .family import TILE_DIMS
from .tiling import Pair, Sizes, Tilings, as_pair


def _compute(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    key = family.plan_key(frames, grid, tile, mask, "sharpness", narrow)
    compute = plan_cache.calls.get(key)
    if compute is None:
        tilings, shape = family.check(frames, grid, tile, mask, narrow)

        def plan() -> plan_cache.Run:
            run: plan_cache.Run = registry.kernels("tiles", frames).plan_tile_sharpness(
                TensorSpec.of(frames), mask_spec(mask, frames), tilings
            )
            return run

        compute = plan_cache.with_new_result(shape, stats.mean_dtype(frames.dtype), frames, plan)
        plan_cache.remember(key, compute)
    return compute(frames, mask)


def _neighbours(pixels: Tensor) -> list[tuple[int, Tensor]]:
    """The dimension and indices of the pixels above, below, left and right. Borders reflect."""
    found = []
    for dim in -2, -1:
        last = pixels.shape[dim] - 1
        index = torch.arange(last + 1, device=pixels.device)
        found.append((dim, (index - 1).abs().clamp(max=last)))
        found.append((dim, (last - (last - 1 - index).abs()).clamp(min=0)))
    return found


def _laplacian(pixels: Tensor) -> Tensor:
    up, down, left, right = (pixels.index_select(dim, index) for dim, index in _neighbours(pixels))
    return up + down + left + right - 4 * pixels


def _squares_fit(dtype: torch.dtype, tilings: Tilings) -> bool:
    """Whether int64 holds the sum of a tile's squared Laplacian."""
    if not sums_exactly(dtype):
        return False
    lowest, highest = value_range(dtype)
    too_many = ceil_div(2**63, int(4 * (highest - lowest)) ** 2)
    return not checks.known(tilings[0].largest * tilings[1].largest >= too_many)


def _exact_variance(values: Tensor, use: Tensor) -> Tensor:
    """Subtracts the integer nearest to the mean from the exact sums, so that nothing cancels."""
    real, values = stats.widen_to_float, torch.where(use, values, 0)
    count, total, squares = (terms.sum(TILE_DIMS) for terms in (use, values, values * values))
    pivot = (real(total) / real(count.clamp(min=1)) + 0.5).floor().long()
    rest = total - pivot * count
    squares = squares - pivot * (total + rest)
    return (real(squares) - real(rest) * real(rest) / real(count)) / real(count)


def _reference(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, narrow: bool
) -> Tensor:
    tilings, _ = family.check(frames, grid, tile, mask, narrow)
    if _squares_fit(frames.dtype, tilings):
        variance = _exact_variance(*family.gather(_laplacian(stats.widen(frames)), mask, tilings))
    else:
        values, use = family.gather(_laplacian(stats.widen_to_float(frames)), mask, tilings)
        low = torch.where(use, values, torch.inf).amin(TILE_DIMS, keepdim=True)
        squares = stats.squared_deviations(values, use, TILE_DIMS, low)
        variance = squares.squeeze(TILE_DIMS) / use.sum(TILE_DIMS)
    return variance.to(stats.mean_dtype(frames.dtype)).contiguous()


def _fake(frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, narrow: bool) -> Tensor:
    _, shape = family.check(frames, grid, tile, mask, narrow)
    return frames.new_empty(shape, dtype=stats.mean_dtype(frames.dtype))


def _backward(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    narrow: bool,
) -> Tensor:
    tilings, _ = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    laplacian = _laplacian(stats.widen(frames))
    means = torch.ops.torchframes.tile_means(laplacian, grid, tile, mask, True)
    # A tile with a NaN that the loss does not use must not make the gradient NaN.
    unused = tiling.spread((grads[0] == 0) & ~means.isfinite(), frames.shape, tilings)
    deviations = laplacian - tiling.spread(means, frames.shape, tilings)
    deviations = torch.where(unused if mask is None else unused | ~mask, 0, deviations)
    shares = family.mean_gradient(grads[0], frames, grid, tile, mask, laplacian.dtype)
    of_laplacian = 2 * shares * deviations
    gradient = -4 * of_laplacian
    for dim, index in _neighbours(frames):
        gradient = gradient.index_add(dim, index, of_laplacian)
    return gradient.to(frames.dtype)


family.define(
    "tile_sharpness(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None,"
    " bool narrow=False) -> Tensor",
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
    narrow: bool,
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile a second condition)
        if can_skip_dispatch(frames, grid, tile, mask, narrow):
            return _compute(frames, grid, tile, mask, narrow)
    result: Tensor = torch.ops.torchframes.tile_sharpness(frames, grid, tile, mask, narrow)
    return result


def tile_sharpness(
    frames: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    narrow: bool = False,
    bayer: str | None = None,
) -> Tensor:
    """Return the variance of the Laplacian in each tile, which is highest in focus.

    The Laplacian is the sum of a pixel's four neighbours minus four times the pixel. It is taken
    over the whole frame, whose borders reflect as in `cv2.Laplacian`.

    Args:
        frames, grid, tile, narrow, bayer: As for `tile_means`.
        mask: Chooses which values of the Laplacian count. A pixel that it leaves out still takes
            part in the Laplacian of its neighbours.

    Returns:
        `(..., rows, cols)`, or `(..., 4, rows, cols)` with `bayer`. It is float32, or float64 for
        float64 frames.

    Example:
        >>> edge = torch.tensor([[0, 0, 30, 30]], dtype=torch.uint8)
        >>> ramp = torch.tensor([[0, 10, 20, 30]], dtype=torch.uint8)
        >>> torchframes.tile_sharpness(torch.stack([edge, ramp]), grid=1).flatten()
        tensor([450., 200.])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask)
        checks.check_flag("narrow", narrow)
    if bayer is None:
        return _call(frames, grids, tiles, mask, narrow)
    colors, mask = mosaic.split(frames, mask, bayer, narrow)
    return mosaic.join(_call(colors, grids, tiles, mask, True), bayer)

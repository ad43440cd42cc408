"""`tile_means` and `tile_stats`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...core.layout import TensorSpec, mask_spec, placement
from ...core.torch_private import can_skip_dispatch, is_exporting
from ..common import checks, plan_cache, registry, stats
from ..common.batching import Dims, batch_first, batch_mask
from ..common.stats import Stats
from . import tiling
from .tiling import Pair, Tilings, as_pair

Sizes = Sequence[int] | None
Grads = Sequence[Tensor | None]

TILE_DIMS = (-3, -1)  # the dimensions within a tile, in the result of `tiling.gather`


def _check(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, narrow: bool
) -> tuple[Tilings, tuple[int, ...]]:
    checks.check_strided("frames", frames)
    checks.check_channels_first(frames.shape, narrow)
    resolved = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    if mask is not None:
        checks.check_mask(mask, frames)
    return resolved


def _check_out(out: Tensor, frames: Tensor, shape: Sequence[int]) -> None:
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
    correction: int | None,
    out: Tensor | None,
) -> Callable[[Tensor, Tensor | None, Tensor | None], Sequence[Tensor]]:
    """Check the arguments, and return a function that runs the op on tensors of this layout."""
    tilings, shape = _check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction or 0)
    spec = TensorSpec.of(frames)
    dtypes = stats.stats_dtypes(frames.dtype)[: 1 if correction is None else None]
    if out is not None:
        _check_out(out, frames, shape)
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
            spec, mask_spec(mask, frames), tilings, out_specs, correction or 0
        )

    def compute(frames: Tensor, mask: Tensor | None, out: Tensor | None) -> Sequence[Tensor]:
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

    return compute


def _compute(
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    narrow: bool,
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
        correction,
    )
    compute = plan_cache.calls.get(key) or plan_cache.remember(
        key, _plan(frames, grid, tile, mask, narrow, correction, out)
    )
    return compute(frames, mask, out)


def _gather(frames: Tensor, mask: Tensor | None, tilings: Tilings) -> tuple[Tensor, Tensor]:
    values, use = tiling.gather(stats.widen(frames), tilings)
    if mask is not None:
        use = use & tiling.gather(mask.expand(frames.shape), tilings)[0]
    return values, use


def _count_true(flags: Tensor, grid: Sizes, tile: Sizes) -> Tensor:
    count: Tensor = torch.ops.torchframes.tile_stats(flags, grid, tile, flags, 0, True)[4]
    return count


def _batch_arguments(
    size: int, dims: Dims, frames: Tensor, mask: Tensor | None, narrow: bool
) -> tuple[Tensor, Tensor | None]:
    """For vmap: check one sample's shape, then move the mapped dimension to the front."""
    frames = batch_first(frames, dims[0], size)
    checks.check_channels_first(frames.shape[1:], narrow)
    checks.check_frames(frames.shape[1:], frames.dtype)
    return frames, None if mask is None else batch_mask(mask, dims[3], frames)


# tile_means


def compute_means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    return _compute(frames, grid, tile, mask, narrow)[0]


def reference_means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    tilings, _ = _check(frames, grid, tile, mask, narrow)
    values, use = _gather(frames, mask, tilings)
    return stats.reference_mean(values, use, TILE_DIMS, frames.dtype).contiguous()


def fake_means(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    _, shape = _check(frames, grid, tile, mask, narrow)
    return frames.new_empty(shape, dtype=stats.mean_dtype(frames.dtype))


def _batched_means(
    info: Any,
    dims: Dims,
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    narrow: bool,
) -> tuple[Tensor, int]:
    frames, mask = _batch_arguments(info.batch_size, dims, frames, mask, narrow)
    return torch.ops.torchframes.tile_means(frames, grid, tile, mask, True), 0


def means_backward(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    tilings, _ = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    if mask is None:
        count = tiling.areas(frames.shape, tilings, frames.device)
    else:
        count = _count_true(mask.expand(*mask.shape[:-2], *frames.shape[-2:]), grid, tile)
    shares = (grads[0] / count.clamp(min=1)).to(frames.dtype)
    gradient = tiling.spread(shares, frames.shape, tilings)
    return gradient if mask is None else torch.where(mask, gradient, 0)


registry.define(
    "tile_means(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None,"
    " bool narrow=False) -> Tensor",
    compiled=compute_means,
    reference=reference_means,
    fake=fake_means,
    batched=_batched_means,
    backward=means_backward,
    linear=True,
)


# tile_means with `out`. Saved models call this op, so it may only gain arguments with defaults.


def _means_into(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, out: Tensor, narrow: bool = False
) -> None:
    _compute(frames, grid, tile, mask, narrow, out=out)


def _fake_means_into(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, out: Tensor, narrow: bool = False
) -> None:
    _check_out(out, frames, _check(frames, grid, tile, mask, narrow)[1])


def _reference_means_into(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, out: Tensor, narrow: bool = False
) -> None:
    _fake_means_into(frames, grid, tile, mask, out, narrow)
    out.copy_(reference_means(frames, grid, tile, mask, narrow))


def _batched_means_into(
    info: Any,
    dims: Dims,
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    out: Tensor,
    narrow: bool,
) -> tuple[None, None]:
    if dims[4] is None:
        raise ValueError("out must be mapped over too, or every sample would write to it")
    frames, mask = _batch_arguments(info.batch_size, dims, frames, mask, narrow)
    torch.ops.torchframes._tile_means_into(frames, grid, tile, mask, out.movedim(dims[4], 0), True)
    return None, None


registry.define(
    "_tile_means_into(Tensor frames, SymInt[2]? grid, SymInt[2]? tile, Tensor? mask,"
    " Tensor(a!) out, bool narrow=False) -> ()",
    compiled=_means_into,
    reference=_reference_means_into,
    fake=_fake_means_into,
    batched=_batched_means_into,
    backward=None,
)


# tile_stats


def _stats(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
) -> tuple[Tensor, ...]:
    return tuple(_compute(frames, grid, tile, mask, narrow, correction))


def _reference_stats(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
) -> tuple[Tensor, ...]:
    tilings, _ = _check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction)
    values, use = _gather(frames, mask, tilings)
    results = stats.reference_stats(
        values, use.expand_as(values), TILE_DIMS, frames.dtype, correction
    )
    return tuple(result.contiguous() for result in results)


def _fake_stats(
    frames: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
) -> tuple[Tensor, ...]:
    _, shape = _check(frames, grid, tile, mask, narrow)
    checks.check_correction(correction)
    return stats.empty_stats(frames, shape)


def _batched_stats(
    info: Any,
    dims: Dims,
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
) -> tuple[tuple[Tensor, ...], int]:
    frames, mask = _batch_arguments(info.batch_size, dims, frames, mask, narrow)
    return torch.ops.torchframes.tile_stats(frames, grid, tile, mask, correction, True), 0


def _stats_backward(
    grads: Grads,
    results: Sequence[Tensor],
    frames: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    correction: int,
    narrow: bool,
) -> Tensor:
    tilings, _ = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    spread = functools.partial(tiling.spread, shape=frames.shape, tilings=tilings)
    count_true = functools.partial(_count_true, grid=grid, tile=tile)
    return stats.stats_gradient(grads, results, frames, mask, correction, spread, count_true)


registry.define(
    "tile_stats(Tensor frames, SymInt[2]? grid=None, SymInt[2]? tile=None, Tensor? mask=None,"
    " int correction=0, bool narrow=False)"
    " -> (Tensor mean, Tensor std, Tensor min, Tensor max, Tensor count)",
    compiled=_stats,
    reference=_reference_stats,
    fake=_fake_stats,
    batched=_batched_stats,
    backward=_stats_backward,
)


def tile_means(
    frames: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
    narrow: bool = False,
) -> Tensor:
    """Return the mean of each tile of `(..., H, W)` frames, as `(..., rows, cols)`.

    Args:
        frames: Bools, integers of up to 32 bits, int64 or floats, with any strides.
        grid: The number of tiles, as one integer or (rows, columns). Edge i lies at `i * H //
            rows`. With neither `grid` nor `tile`, it is 32 by 32.
        tile: The size of a tile, instead of `grid`. A last partial tile is averaged over its own
            pixels.
        mask: Bools that broadcast to the frames; true means "use". A tile with no pixel left gives
            NaN.
        out: Where to write the result. It needs the result's shape, dtype and device.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Returns:
        Float32 means, or float64 for float64 frames. 8- and 16-bit integers are summed exactly.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 30], [2, 12, 22, 32]], dtype=torch.uint8)
        >>> torchframes.tile_means(frame, grid=(1, 2))
        tensor([[ 6., 26.]])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask, out=out)
        checks.check_flag("narrow", narrow)
        if can_skip_dispatch(frames, grids, tiles, mask, out, narrow):
            if out is None:
                return compute_means(frames, grids, tiles, mask, narrow)
            _means_into(frames, grids, tiles, mask, out, narrow)
            return out
        if out is not None and is_exporting():
            # Export cannot decompose an op that writes to an argument.
            exported = torch.ops.torchframes.tile_means(frames, grids, tiles, mask, narrow)
            _check_out(out, frames, exported.shape)
            return out.copy_(exported)
    if out is None:
        means: Tensor = torch.ops.torchframes.tile_means(frames, grids, tiles, mask, narrow)
        return means
    torch.ops.torchframes._tile_means_into(frames, grids, tiles, mask, out, narrow)
    return out


def tile_stats(
    frames: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    correction: int = 0,
    narrow: bool = False,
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

    Returns:
        `Stats` whose fields have the shape `(..., rows, cols)`.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 20]], dtype=torch.uint8)
        >>> stats = torchframes.tile_stats(frame, tile=2)
        >>> stats.std.tolist(), stats.max.tolist()
        ([[5.0, 0.0]], [[10, 20]])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, mask=mask)
        correction = checks.as_integer("correction", correction)
        checks.check_flag("narrow", narrow)
        if can_skip_dispatch(frames, grids, tiles, mask, correction, narrow):
            return Stats(*_stats(frames, grids, tiles, mask, correction, narrow))
    results = torch.ops.torchframes.tile_stats(frames, grids, tiles, mask, correction, narrow)
    return Stats(results[0], results[1], results[2], results[3], results[4])

"""`tile_differences`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import TensorSpec, mask_spec, placement
from ...core.torch_private import can_skip_dispatch
from ..common import checks, plan_cache, registry, stats
from . import family, mosaic
from .tiling import Pair, Sizes, Tilings, as_pair


@torch.fx.wrap
def _check_reference(reference: Tensor, frames: Tensor) -> None:
    checks.check_strided("reference", reference)
    if reference.dtype not in checks.FRAME_DTYPES:
        raise TypeError(
            f"reference has the unsupported dtype {reference.dtype}; convert it to a dtype that "
            "frames may have, such as torch.float32"
        )
    checks.check_device("reference", reference, frames)
    checks.check_mask_shape(reference.shape, frames.shape, "reference")


def _check(
    frames: Tensor,
    reference: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    threshold: float | None,
    narrow: bool,
) -> tuple[Tilings, tuple[int, ...], torch.dtype]:
    """Return the tilings, and the result's shape and dtype."""
    tilings, shape = family.check(frames, grid, tile, mask, narrow)
    _check_reference(reference, frames)
    if threshold is not None and not threshold >= 0:
        raise ValueError(
            f"threshold must be 0 or more, got {threshold}; pass None for the mean difference"
        )
    is_double = torch.float64 in (frames.dtype, reference.dtype)
    return tilings, shape, torch.float64 if is_double else torch.float32


def _compute(
    frames: Tensor,
    reference: Tensor,
    grid: Sizes = None,
    tile: Sizes = None,
    mask: Tensor | None = None,
    threshold: float | None = None,
    narrow: bool = False,
) -> Tensor:
    key = family.plan_key(
        frames, grid, tile, mask, "differences", placement(reference), threshold, narrow
    )
    compute = plan_cache.calls.get(key)
    if compute is None:
        tilings, shape, dtype = _check(frames, reference, grid, tile, mask, threshold, narrow)

        def plan() -> plan_cache.Run:
            specs = TensorSpec.of(frames), mask_spec(reference, frames), mask_spec(mask, frames)
            kernels = registry.kernels("tiles", frames)
            run: plan_cache.Run = kernels.plan_tile_differences(*specs, tilings, threshold)
            return run

        compute = plan_cache.remember(key, plan_cache.with_new_result(shape, dtype, frames, plan))
    return compute(frames, reference, mask)


def _subtract(frames: Tensor, reference: Tensor) -> Tensor:
    return stats.widen_to_float(frames) - stats.widen_to_float(reference)


def _reference(
    frames: Tensor,
    reference: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    threshold: float | None,
    narrow: bool,
) -> Tensor:
    tilings, _, dtype = _check(frames, reference, grid, tile, mask, threshold, narrow)
    differences, use = family.gather(_subtract(frames, reference), mask, tilings)
    sizes = torch.where(use, differences, 0).abs()
    if threshold is not None:
        sizes = (sizes > stats.constant(sizes, threshold)).long()
    return stats.reference_mean(sizes, use, family.TILE_DIMS, dtype).contiguous()


def _fake(frames: Tensor, *others: Any) -> Tensor:
    _, shape, dtype = _check(frames, *others)
    return frames.new_empty(shape, dtype=dtype)


def _backward(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    frames: Tensor,
    reference: Tensor,
    grid: Sizes,
    tile: Sizes,
    mask: Tensor | None,
    *_: Any,
) -> tuple[Tensor | None, Tensor | None]:
    differences = _subtract(frames.detach(), reference.detach())
    signs = (differences > 0).to(torch.int8) - (differences < 0).to(torch.int8)
    gradient = family.mean_gradient(grads[0], frames, grid, tile, mask, grads[0].dtype) * signs
    return (
        gradient.to(frames.dtype) if frames.is_floating_point() else None,
        -gradient.sum_to_size(reference.shape).to(reference.dtype)
        if reference.is_floating_point()
        else None,
    )


family.define(
    "tile_differences(Tensor frames, Tensor reference, SymInt[2]? grid=None, SymInt[2]? tile=None,"
    " Tensor? mask=None, float? threshold=None, bool narrow=False) -> Tensor",
    compiled=_compute,
    reference=_reference,
    fake=_fake,
    backward=_backward,
    has_gradient=lambda frames, reference, grid, tile, mask, threshold, narrow: threshold is None,
)


def _call(
    frames: Tensor,
    reference: Tensor,
    grid: list[int] | None,
    tile: list[int] | None,
    mask: Tensor | None,
    threshold: float | None,
    narrow: bool,
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript would compile a second condition)
        if can_skip_dispatch(frames, reference, grid, tile, mask, threshold, narrow):
            return _compute(frames, reference, grid, tile, mask, threshold, narrow)
    result: Tensor = torch.ops.torchframes.tile_differences(
        frames, reference, grid, tile, mask, threshold, narrow
    )
    return result


def tile_differences(
    frames: Tensor,
    reference: Tensor,
    grid: Pair = None,
    tile: Pair = None,
    mask: Tensor | None = None,
    threshold: float | None = None,
    narrow: bool = False,
    bayer: str | None = None,
) -> Tensor:
    """Return each tile's mean absolute difference from `reference`. Integers never wrap around.

    Args:
        frames, grid, tile, mask, narrow, bayer: As for `tile_means`.
        reference: Broadcasts to the frames, and may have another dtype. For the motion in a video,
            pass `frames[1:]` and `frames[:-1]`.
        threshold: With this, the result is the share of pixels that differ by more than it.

    Returns:
        `(..., rows, cols)`, or `(..., 4, rows, cols)` with `bayer`. It is float32, or float64 if
        either input is.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 30]], dtype=torch.uint8)
        >>> before = torch.tensor([[4, 10, 20, 230]], dtype=torch.uint8)
        >>> torchframes.tile_differences(frame, before, grid=(1, 2))
        tensor([[  2., 100.]])
        >>> torchframes.tile_differences(frame, before, grid=(1, 2), threshold=25)
        tensor([[0.0000, 0.5000]])
    """
    grids, tiles = as_pair("grid", grid), as_pair("tile", tile)
    if not torch.jit.is_scripting():
        checks.check_tensors(frames=frames, reference=reference, mask=mask)
        if threshold is not None:
            threshold = checks.as_real("threshold", threshold, "a number or None")
        checks.check_flag("narrow", narrow)
    if bayer is None:
        return _call(frames, reference, grids, tiles, mask, threshold, narrow)
    colors, mask = mosaic.split(frames, mask, bayer, narrow)
    if not torch.jit.is_scripting():
        _check_reference(reference, frames)
    reference = mosaic.colors(reference.expand_as(frames))
    return mosaic.join(_call(colors, reference, grids, tiles, mask, threshold, True), bayer)

"""What the tile ops share: their checks, their vmap rule, and parts of references and gradients."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.layout import placement
from ..common import checks, registry
from ..common.batching import Dims, batch_first, batch_mask
from . import tiling
from .tiling import Sizes, Tilings

TILE_DIMS = (-3, -1)  # the dimensions within a tile, in the result of `gather`


def check(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, narrow: bool
) -> tuple[Tilings, tuple[int, ...]]:
    """Return the tilings of the rows and columns, and the shape `(..., rows, cols)`."""
    checks.check_strided("frames", frames)
    checks.check_channels_first(frames.shape, narrow)
    resolved = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    if mask is not None:
        checks.check_mask(mask, frames)
    return resolved


def plan_key(
    frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, *others: Hashable
) -> Hashable:
    """The key of a call in `plan_cache`. `others` are the op's name and its other arguments."""
    return (
        placement(frames),
        mask is not None and placement(mask),
        grid is not None and tuple(grid),
        tile is not None and tuple(tile),
        others,
    )


def gather(pixels: Tensor, mask: Tensor | None, tilings: Tilings) -> tuple[Tensor, Tensor]:
    """`tiling.gather`, whose second result is also false where the mask is."""
    values, use = tiling.gather(pixels, tilings)
    if mask is not None:
        use = use & tiling.gather(mask.expand(pixels.shape), tilings)[0]
    return values, use


def count_true(flags: Tensor, grid: Sizes, tile: Sizes) -> Tensor:
    count: Tensor = torch.ops.torchframes.tile_stats(flags, grid, tile, flags, 0, True)[4]
    return count


def mean_gradient(
    grad: Tensor, frames: Tensor, grid: Sizes, tile: Sizes, mask: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Share each tile's `grad` equally among the pixels that the mask leaves it."""
    tilings, _ = tiling.resolve(frames.shape, frames.dtype, grid, tile)
    if mask is None:
        count = tiling.areas(frames.shape, tilings, frames.device)
    else:
        count = count_true(mask.expand(*mask.shape[:-2], *frames.shape[-2:]), grid, tile)
    gradient = tiling.spread((grad / count.clamp(min=1)).to(dtype), frames.shape, tilings)
    return gradient if mask is None else torch.where(mask, gradient, 0)


def _call_batched(op: Any, names: Sequence[str], size: int, dims: Dims, args: Sequence[Any]) -> Any:
    """Check one sample's shapes, then call the op with the mapped dimension in front."""
    given, mapped = dict(zip(names, args, strict=True)), dict(zip(names, dims, strict=True))
    frames = batch_first(given["frames"], mapped["frames"], size)
    checks.check_channels_first(frames.shape[1:], given["narrow"])
    checks.check_frames(frames.shape[1:], frames.dtype)
    given.update(frames=frames, narrow=True)
    for name in "mask", "reference":
        if given.get(name) is not None:
            given[name] = batch_mask(given[name], mapped[name], frames, name)
    if "out" in given:
        if mapped["out"] is None:
            raise ValueError("out must be mapped over too, or every sample would write to it")
        given["out"] = given["out"].movedim(mapped["out"], 0)
    return op(*given.values())


def define(schema: str, **parts: Any) -> None:
    """`registry.define`, with a vmap rule that goes by the names of the schema's arguments."""
    name, names = schema.partition("(")[0], registry.argument_names(schema)

    def batched(info: Any, dims: Dims, *args: Any) -> tuple[Any, int | None]:
        op = getattr(torch.ops.torchframes, name)
        results = _call_batched(op, names, info.batch_size, dims, args)
        return results, None if results is None else 0

    registry.define(schema, batched=batched, **parts)

"""The transforms that measure tiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core import annotations, samples
from ..core.interop import is_pil_image
from ..ops.common import checks
from ..ops.common.stats import Stats
from ..ops.tiles import tile_ops, tiling
from ..ops.tiles.tiling import Pair
from . import scaling
from .base import AveragingTransform


class _TileTransform(AveragingTransform):
    _family = "tiles"
    grid: list[int] | None
    tile: list[int] | None
    scale: bool | None  # repeated, since TorchScript reads the annotations of one class only
    if TYPE_CHECKING:  # TorchScript would not move a buffer that is declared optional
        mask: Tensor | None

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        *,
        scale: bool | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(scale)
        self.grid = tiling.as_pair("grid", grid)
        self.tile = tiling.as_pair("tile", tile)
        tiling.check_pairs(self.grid, self.tile)
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"narrow": False} | state)  # pickles of version 0.1 lack it

    def _transform(self, value: Any) -> Any:
        if is_pil_image(value) and value.width <= checks.MAX_CHANNELS:
            # a PIL image's layout is never in doubt
            return self._run(samples.as_tensor(value), narrow=True)
        return super()._transform(value)

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        return samples.follow_image(value, frames, self._move)

    def _move(self, annotation: Any, size: Sequence[int]) -> Any:
        return annotations.resize(annotation, *self._edges(size))

    def _edges(self, size: Sequence[int]) -> list[list[int]]:
        tilings, _ = tiling.resolve(size, torch.uint8, self.grid, self.tile)
        return [
            [min(length, i * axis.extent // axis.tiles) for i in range(axis.tiles + 1)]
            for axis, length in zip(tilings, size, strict=True)
        ]

    def extra_repr(self) -> str:
        name = "grid" if self.tile is None else "tile"
        pair = tuple(self.tile or self.grid or tiling.DEFAULT_GRID)
        return f"{name}={pair}{self._scale_repr()}" + (", narrow=True" if self.narrow else "")


class TileMeans(_TileTransform):
    """`tile_means` as a module. A sample's masks, boxes and key points shrink with its image.

    Args:
        grid: The number of tiles, as one integer or (rows, columns). The default is 32 by 32.
        tile: The size of a tile, instead of `grid`.
        mask: Bools that broadcast to the frames. It is a buffer, so it moves with the module.
        scale: True divides the means of integer frames by their dtype's highest value, as
            torchvision's `ToDtype(scale=True)` does. False keeps the frames' scale. So does None,
            but it refuses an integer `tv_tensors.Image` or `Video`.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.

    Example:
        >>> shrink = torchframes.transforms.TileMeans(tile=4, scale=True)
        >>> shrink(torch.full((4, 8), 255, dtype=torch.uint8))
        tensor([[1., 1.]])
    """

    def forward(self, frames: Tensor) -> Tensor:
        means: Tensor = torch.ops.torchframes.tile_means(
            frames, self.grid, self.tile, self.mask, self.narrow
        )
        return scaling.scaled(means, frames) if self.scale is True else means


class TileStats(_TileTransform):
    """`tile_stats` as a module. It takes samples as `TileMeans` does, and returns `Stats`.

    Args:
        grid, tile, mask, narrow: As for `TileMeans`.
        correction: The variance divides by `count - correction`.
        scale: As for `TileMeans`. With True, `min` and `max` are scaled too and become floats.

    Example:
        >>> frame = torch.tensor([[0, 10, 20, 20]], dtype=torch.uint8)
        >>> torchframes.transforms.TileStats(tile=2)(frame).std
        tensor([[5., 0.]])
    """

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        correction: int = 0,
        *,
        scale: bool | None = None,
        narrow: bool = False,
    ) -> None:
        super().__init__(grid, tile, mask, scale=scale, narrow=narrow)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        stats = tile_ops.tile_stats(
            frames, self.grid, self.tile, self.mask, self.correction, self.narrow
        )
        return scaling.scaled_stats(stats, frames) if self.scale is True else stats

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, correction={self.correction}"

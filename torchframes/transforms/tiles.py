"""The transforms that measure tiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core import annotations, samples
from ..ops.common import checks
from ..ops.common.stats import Stats
from ..ops.tiles import histograms, limits, mosaic, tiling
from ..ops.tiles.limits import Limits
from ..ops.tiles.means import tile_means
from ..ops.tiles.sharpness import tile_sharpness
from ..ops.tiles.statistics import tile_stats
from ..ops.tiles.tiling import Pair
from . import scaling
from .base import AveragingTransform, FrameTransform


class _TileTransform(FrameTransform):
    _family = "tiles"
    grid: list[int] | None
    tile: list[int] | None
    bayer: str | None
    if TYPE_CHECKING:  # TorchScript would not move a buffer that is declared optional
        mask: Tensor | None

    def __init__(
        self,
        grid: Pair,
        tile: Pair,
        mask: Tensor | None,
        narrow: bool,
        bayer: str | None,
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self.grid = tiling.as_pair("grid", grid)
        self.tile = tiling.as_pair("tile", tile)
        tiling.check_pairs(self.grid, self.tile)
        checks.check_tensors(mask=mask)
        self.register_buffer("mask", mask)
        checks.check_flag("narrow", narrow)
        self.narrow = narrow
        if bayer is not None:
            mosaic.split(torch.empty(2, 2, device="meta"), None, bayer, True)  # checks the pattern
        self.bayer = bayer

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"narrow": False, "bayer": None} | state)  # older pickles lack these

    def _follow(self, value: Any, frames: list[Any]) -> Any:
        return samples.follow_image(value, frames, self._move)

    def _move(self, annotation: Any, size: Sequence[int]) -> Any:
        return annotations.resize(annotation, *self._edges(size))

    def _edges(self, size: Sequence[int]) -> list[list[int]]:
        """Where the tiles begin and end, in pixels of the whole frame."""
        step = 1 if self.bayer is None else 2
        size = [length // step for length in size]
        tilings, _ = tiling.resolve(size, torch.uint8, self.grid, self.tile)
        return [
            [step * min(length, i * axis.extent // axis.tiles) for i in range(axis.tiles + 1)]
            for axis, length in zip(tilings, size, strict=True)
        ]

    def _described(self, *names: str) -> str:
        pair = tuple(self.tile or self.grid or tiling.DEFAULT_GRID)
        name = "grid" if self.tile is None else "tile"
        return f"{name}={pair}{self._shown(*names, 'narrow', 'bayer')}"


class _TileAverages(_TileTransform, AveragingTransform):
    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        *,
        scale: bool | None = None,
        narrow: bool = False,
        valid: Limits = None,
        bayer: str | None = None,
    ) -> None:
        super().__init__(grid, tile, mask, narrow, bayer, scale=scale)
        self.valid = limits.as_limits("valid", valid)
        limits.resolve_valid(self.valid, torch.float64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"valid": None} | state)  # older pickles lack it

    def extra_repr(self) -> str:
        return self._described("scale", "valid")


class TileMeans(_TileAverages):
    """`tile_means` as a module. A sample's masks, boxes and key points shrink with its image.

    Args:
        grid: The number of tiles, as one integer or (rows, columns). The default is 32 by 32.
        tile: The size of a tile, instead of `grid`.
        mask: Bools that broadcast to the frames. It is a buffer, so it moves with the module.
        scale: True divides the means of integer frames by their dtype's highest value, as
            torchvision's `ToDtype(scale=True)` does. False keeps the frames' scale. So does None,
            but it refuses an integer `tv_tensors.Image` or `Video`.
        narrow: True if the frames really are at most 4 pixels wide, and not channels-last.
        valid: `(low, high)`, on the frames' own scale. Only values in this closed range count.
        bayer: The pattern of a mosaic, such as "rggb". The result is then `(..., 4, rows, cols)`.

    Example:
        >>> shrink = torchframes.transforms.TileMeans(tile=4, scale=True)
        >>> shrink(torch.full((4, 8), 255, dtype=torch.uint8))
        tensor([[1., 1.]])
    """

    def forward(self, frames: Tensor) -> Tensor:
        means = tile_means(
            frames, self.grid, self.tile, self.mask, None, self.narrow, self.valid, self.bayer
        )
        return scaling.scaled(means, frames) if self.scale is True else means


class TileStats(_TileAverages):
    """`tile_stats` as a module. It takes samples as `TileMeans` does, and returns `Stats`.

    Args:
        grid, tile, mask, narrow, valid, bayer: As for `TileMeans`.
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
        valid: Limits = None,
        bayer: str | None = None,
    ) -> None:
        super().__init__(grid, tile, mask, scale=scale, narrow=narrow, valid=valid, bayer=bayer)
        self.correction: int = checks.as_integer("correction", correction)
        checks.check_correction(self.correction)

    def forward(self, frames: Tensor) -> Stats:
        stats = tile_stats(
            frames, self.grid, self.tile, self.mask, self.correction, self.narrow, self.valid,
            self.bayer,
        )  # fmt: skip
        return scaling.scaled_stats(stats, frames) if self.scale is True else stats

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, correction={self.correction}"


class TileSharpness(_TileTransform, AveragingTransform):
    """`tile_sharpness` as a module. It takes samples as `TileMeans` does.

    Args:
        grid, tile, mask, narrow, bayer: As for `tile_sharpness`.
        scale: As for `TileMeans`. True gives the sharpness that the frames would have as floats
            from 0 to 1, which can be up to 16.

    Example:
        >>> frame = torch.tensor([[0, 0, 0, 0, 0, 0, 255, 255]], dtype=torch.uint8)
        >>> torchframes.transforms.TileSharpness(tile=4, scale=True)(frame)
        tensor([[0.0000, 0.5000]])
    """

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        *,
        scale: bool | None = None,
        narrow: bool = False,
        bayer: str | None = None,
    ) -> None:
        super().__init__(grid, tile, mask, narrow, bayer, scale=scale)

    def forward(self, frames: Tensor) -> Tensor:
        variance = tile_sharpness(frames, self.grid, self.tile, self.mask, self.narrow, self.bayer)
        if self.scale is True:  # a variance has the square of the frames' scale
            variance = scaling.scaled(scaling.scaled(variance, frames), frames)
        return variance

    def extra_repr(self) -> str:
        return self._described("scale")


class TileHistograms(_TileTransform):
    """`tile_histograms` as a module. It takes samples as `TileMeans` does.

    The counts are no picture, so they are a plain tensor also for an `Image` or `Video`.

    Args:
        grid, tile, mask, bins, range, narrow, bayer: As for `tile_histograms`.

    Example:
        >>> frame = torch.tensor([[0, 10, 70, 255]], dtype=torch.uint8)
        >>> torchframes.transforms.TileHistograms(grid=1, bins=4)(frame)
        tensor([[[2, 1, 0, 1]]])
    """

    _gives_pictures = False

    def __init__(
        self,
        grid: Pair = None,
        tile: Pair = None,
        mask: Tensor | None = None,
        bins: int = 256,
        range: Limits = None,
        *,
        narrow: bool = False,
        bayer: str | None = None,
    ) -> None:
        super().__init__(grid, tile, mask, narrow, bayer)
        self.bins: int = checks.as_integer("bins", bins)
        self.range = limits.as_limits("range", range)
        histograms.resolve_bins(self.bins, self.range, torch.uint8)  # no dtype allows more

    def forward(self, frames: Tensor) -> Tensor:
        return histograms.tile_histograms(
            frames, self.grid, self.tile, self.mask, self.bins, self.range, self.narrow, self.bayer
        )

    def extra_repr(self) -> str:
        return self._described("bins", "range")

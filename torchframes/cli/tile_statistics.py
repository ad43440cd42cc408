"""The statistics of `tiles`, for one chunk after another."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import tile_differences, tile_means, tile_sharpness, tile_stats
from .percentiles import tile_percentiles
from .pixel_masks import PixelFilter, eroded
from .tile_layout import TileLayout


@functools.cache
def _corners(bayer: str) -> list[tuple[int, int]]:
    """Each colour's row and column in the pattern, in the order that the tile functions give."""
    numbered = torch.tensor([[0, 1], [2, 3]], dtype=torch.uint8, device="cpu")
    return [divmod(int(number), 2) for number in tile_means(numbered, 1, bayer=bayer)]


@dataclass
class TileStatistic:
    """Measures the chunks of one file in order. A tile in which no pixel counts is NaN."""

    stat: str  # one of `STATS`, or a percentile such as p99
    tiles: TileLayout
    bayer: str | None
    pixels: PixelFilter
    previous: Tensor | None = None  # for motion, the frame before the next chunk, as a stack of one
    _previous_mask: Tensor | None = None

    def __call__(self, chunk: Tensor) -> Tensor:
        measure = STATS.get(self.stat, TileStatistic.percentile)
        return self.pixels.in_parts(functools.partial(measure, self), chunk)

    def _call(self, function: Callable[..., Any], *frames: Tensor, **options: Any) -> Any:
        tiling = self.tiles.grid, self.tiles.tile
        return function(*frames, *tiling, narrow=True, bayer=self.bayer, **options)

    def _of_valid(self, function: Callable[..., Any], chunk: Tensor) -> Any:
        """For the functions that take the limits themselves, and need no mask for them."""
        mask = PixelFilter(ignore=self.pixels.ignore).mask(chunk)
        return self._call(function, chunk, mask=mask, valid=self.pixels.valid)

    def mean(self, chunk: Tensor) -> Tensor:
        means: Tensor = self._of_valid(tile_means, chunk)
        return means

    def std(self, chunk: Tensor) -> Tensor:
        deviations: Tensor = self._of_valid(tile_stats, chunk).std
        return deviations

    def extreme(self, chunk: Tensor) -> Tensor:
        found = self._of_valid(tile_stats, chunk)
        return self.pixels.marked(getattr(found, self.stat), found.count)

    def sharpness(self, chunk: Tensor) -> Tensor:
        """A pixel's Laplacian counts only if its four neighbours of the same colour count too."""
        mask = self.pixels.mask(chunk)
        mask = None if mask is None else eroded(mask, 2 if self.bayer else 1)
        variances: Tensor = self._call(tile_sharpness, chunk, mask=mask)
        return variances

    def motion(self, chunk: Tensor) -> Tensor:
        """A pixel's difference counts only if the pixel counts in both frames."""
        before = chunk[:1] if self.previous is None else self.previous
        earlier = self.pixels.mask(before) if self._previous_mask is None else self._previous_mask
        mask, first_mask, later_masks = self.pixels.mask(chunk), None, None
        if mask is not None and earlier is not None:
            first_mask, later_masks = mask[:1] & earlier, mask[1:] & mask[:-1]
            self._previous_mask = mask[-1:].clone()
        first: Tensor = self._call(tile_differences, chunk[:1], before, mask=first_mask)
        if self.previous is None:
            first.fill_(math.nan)
        self.previous = chunk[-1:].clone()  # the chunk's memory will be reused
        if len(chunk) == 1:
            return first
        later = self._call(tile_differences, chunk[1:], chunk[:-1], mask=later_masks)
        return torch.cat([first, later])

    def percentile(self, chunk: Tensor) -> Tensor:
        q = float(self.stat.removeprefix("p")) / 100
        colors = (
            [chunk[..., y::2, x::2] for y, x in _corners(self.bayer)] if self.bayer else [chunk]
        )
        each = [tile_percentiles(own, self.pixels.mask(own), self.tiles, q) for own in colors]
        found = torch.stack(each, -3) if self.bayer else each[0]
        if not self.pixels.is_set:
            return found
        return self.pixels.marked(found, self._of_valid(tile_stats, chunk).count)


STATS: dict[str, Callable[[TileStatistic, Tensor], Tensor]] = {
    "mean": TileStatistic.mean,
    "std": TileStatistic.std,
    "min": TileStatistic.extreme,
    "max": TileStatistic.extreme,
    "sharpness": TileStatistic.sharpness,
    "motion": TileStatistic.motion,
}

"""The statistics of `tiles`, for one chunk after another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import tile_differences, tile_means, tile_sharpness, tile_stats
from .percentiles import TileLayout, tile_percentiles
from .pixel_masks import Limits, eroded, usable

MASKED_PIXELS = 2**24  # Masks are made for about this many pixels at a time, to bound their memory


def _with_nan(values: Tensor, is_empty: Tensor) -> Tensor:
    """Pixel values in a float dtype that holds them exactly, with NaN for the empty tiles."""
    is_narrow = values.itemsize <= 2 or values.dtype is torch.float32
    floats = values.to(torch.float32 if is_narrow else torch.float64)
    if values.dtype is torch.int64:
        is_rounded = ((floats >= 2.0**63) | (floats.long() != values)) & ~is_empty
        if is_rounded.any():
            raise ValueError(
                f"--valid and --ignore give float64, to mark empty tiles with NaN, but that cannot "
                f"hold the value {int(values[is_rounded][0])}; leave the flags out"
            )
    return floats.masked_fill(is_empty, math.nan)


@dataclass
class TileStatistic:
    """Measures the chunks of one file in order. A tile in which no pixel counts is NaN."""

    stat: str  # one of `STATS`, or a percentile such as p99
    tiles: TileLayout
    bayer: str | None
    valid: Limits | None
    ignore: float | None
    previous: Tensor | None = None  # for motion, the frame before the next chunk, as a stack of one

    def __call__(self, chunk: Tensor) -> Tensor:
        measure = STATS.get(self.stat, TileStatistic.percentile)
        if self.valid is None and self.ignore is None:
            return measure(self, chunk)
        parts = chunk.split(max(1, MASKED_PIXELS // chunk[0].numel()))
        return torch.cat([measure(self, part) for part in parts])

    def _call(self, function: Callable[..., Any], *frames: Tensor, **options: Any) -> Any:
        tiling = self.tiles.grid, self.tiles.tile
        return function(*frames, *tiling, narrow=True, bayer=self.bayer, **options)

    def _of_valid(self, function: Callable[..., Any], chunk: Tensor) -> Any:
        """For the functions that take the limits themselves, and need no mask for them."""
        return self._call(function, chunk, mask=usable(chunk, None, self.ignore), valid=self.valid)

    def _mask(self, chunk: Tensor) -> Tensor | None:
        return usable(chunk, self.valid, self.ignore)

    def _marked(self, values: Tensor, is_empty: Tensor) -> Tensor:
        return values if self.valid is None and self.ignore is None else _with_nan(values, is_empty)

    def mean(self, chunk: Tensor) -> Tensor:
        means: Tensor = self._of_valid(tile_means, chunk)
        return means

    def std(self, chunk: Tensor) -> Tensor:
        deviations: Tensor = self._of_valid(tile_stats, chunk).std
        return deviations

    def extreme(self, chunk: Tensor) -> Tensor:
        found = self._of_valid(tile_stats, chunk)
        return self._marked(getattr(found, self.stat), found.count == 0)

    def sharpness(self, chunk: Tensor) -> Tensor:
        """A pixel's Laplacian counts only if its four neighbours of the same colour count too."""
        mask = self._mask(chunk)
        mask = None if mask is None else eroded(mask, 2 if self.bayer else 1)
        variances: Tensor = self._call(tile_sharpness, chunk, mask=mask)
        return variances

    def _differences(self, frames: Tensor, before: Tensor) -> Tensor:
        mask, earlier = self._mask(frames), self._mask(before)
        both = None if mask is None or earlier is None else mask & earlier
        differences: Tensor = self._call(tile_differences, frames, before, mask=both)
        return differences

    def motion(self, chunk: Tensor) -> Tensor:
        first = self._differences(chunk[:1], chunk[:1] if self.previous is None else self.previous)
        if self.previous is None:
            first.fill_(math.nan)
        self.previous = chunk[-1:].clone()  # the chunk's memory will be reused
        if len(chunk) == 1:
            return first
        return torch.cat([first, self._differences(chunk[1:], chunk[:-1])])

    def _percentile_of(self, frames: Tensor) -> Tensor:
        percent = float(self.stat.removeprefix("p"))
        return self._marked(*tile_percentiles(frames, self._mask(frames), self.tiles, percent))

    def percentile(self, chunk: Tensor) -> Tensor:
        if self.bayer is None:
            return self._percentile_of(chunk)
        # In a cell of 2x2, Gr is beside red, Gb is above or below it, and blue is opposite.
        corners = (divmod(self.bayer.index("r") ^ color, 2) for color in range(4))
        return torch.stack([self._percentile_of(chunk[..., y::2, x::2]) for y, x in corners], -3)


STATS: dict[str, Callable[[TileStatistic, Tensor], Tensor]] = {
    "mean": TileStatistic.mean,
    "std": TileStatistic.std,
    "min": TileStatistic.extreme,
    "max": TileStatistic.extreme,
    "sharpness": TileStatistic.sharpness,
    "motion": TileStatistic.motion,
}

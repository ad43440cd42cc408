"""Exact percentiles of tiles: from histograms with a bin for each value, or else by sorting."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import histogram_quantiles, tile_histograms, tile_stats
from .pixel_masks import comparable
from .text import Array

MOST_ENTRIES = 2**22  # The bins, or the pixels to sort, that are held at once
BINS_PER_PIXEL = 8  # With more bins than this for each pixel of a tile, sorting takes less time


class TileLayout(NamedTuple):
    """`grid` and `tile` for the tile functions, and where the tiles' rows and columns meet."""

    grid: tuple[int, int] | None
    tile: tuple[int, int] | None
    rows: Array
    cols: Array

    def one_row(self, height: int) -> "TileLayout":
        return self._replace(grid=self.grid and (1, self.grid[1]), rows=np.array([0, height]))


def _bins_of(frames: Tensor, mask: Tensor | None, tile_pixels: int) -> tuple[int, int] | None:
    """A range that holds every value that counts, or None if it would have too many bins."""
    if frames.is_floating_point() or frames.itemsize > 2:
        return None
    found = tile_stats(frames, 1, mask=mask, narrow=True)
    low, high = int(comparable(found.min).min()), int(comparable(found.max).max())
    bins = 1 << max(0, high - low).bit_length()  # few sizes, so that their plans are reused
    return (low, low + bins) if bins <= BINS_PER_PIXEL * tile_pixels else None


def _by_counting(
    frames: Tensor, mask: Tensor | None, tiles: TileLayout, q: float, span: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    bins = span[1] - span[0]
    counts = tile_histograms(frames, tiles.grid, tiles.tile, mask, bins, span, narrow=True)
    found = histogram_quantiles(counts, q, span)
    return found.nan_to_num().to(frames.dtype), found.isnan()


def _padded_places(edges: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tile's pixels along an axis, padded to one length, and which of them are its own."""
    places = edges[:-1, None] + np.arange(np.diff(edges).max())
    own, is_own = np.minimum(places, edges[-1] - 1), places < edges[1:, None]
    return torch.from_numpy(own).to(device), torch.from_numpy(is_own).to(device)


def _by_sorting(
    frames: Tensor, mask: Tensor | None, tiles: TileLayout, q: float
) -> tuple[Tensor, Tensor]:
    (rows, own_rows), (cols, own_cols) = (
        _padded_places(edges, frames.device) for edges in (tiles.rows, tiles.cols)
    )
    places = ..., rows[:, None, :, None], cols[None, :, None, :]
    counts = own_rows[:, None, :, None] & own_cols[None, :, None, :]
    counts = (counts if mask is None else counts & mask[places]).flatten(-2)
    values = comparable(frames)[places].flatten(-2)
    last = math.inf if values.is_floating_point() else torch.iinfo(values.dtype).max
    ordered = values.masked_fill_(~counts, last).sort().values
    count = counts.sum(-1, keepdim=True).expand(*ordered.shape[:-1], 1)
    found = ordered.gather(-1, (count.double() * q - 1).ceil().clamp(min=0).long())
    highest = ordered[..., -1:]  # NaN sorts last, and spoils its tile as in NumPy
    found = torch.where(highest.isnan(), highest, found)
    return found[..., 0].to(frames.dtype), count[..., 0] == 0


def tile_percentiles(
    frames: Tensor, mask: Tensor | None, tiles: TileLayout, percent: float
) -> tuple[Tensor, Tensor]:
    """NumPy's `inverted_cdf` percentile of each tile in the frames' dtype, and which are empty."""
    pixels = int(np.diff(tiles.rows).max() * np.diff(tiles.cols).max())
    span, q = _bins_of(frames, mask, pixels), percent / 100
    per_tile = span[1] - span[0] if span else pixels
    per_frame = (
        per_tile * (len(tiles.rows) - 1) * (len(tiles.cols) - 1) * frames[0, ..., 0, 0].numel()
    )
    # A frame that needs too much at once is taken a row of tiles at a time.
    bands = [(slice(None), tiles)]
    if per_frame > MOST_ENTRIES:
        ends = itertools.pairwise(tiles.rows.tolist())
        bands = [(slice(top, bottom), tiles.one_row(bottom - top)) for top, bottom in ends]
    step = max(1, MOST_ENTRIES * len(bands) // per_frame)

    shape = *frames.shape[:-2], len(tiles.rows) - 1, len(tiles.cols) - 1
    found, is_empty = frames.new_empty(shape), frames.new_empty(shape, dtype=torch.bool)
    for start, (row, (band, own)) in itertools.product(
        range(0, len(frames), step), enumerate(bands)
    ):
        part = slice(start, start + step), ..., band, slice(None)
        given = frames[part], None if mask is None else mask[part], own, q
        place = *part[:2], slice(row, row + len(own.rows) - 1), slice(None)
        found[place], is_empty[place] = _by_counting(*given, span) if span else _by_sorting(*given)
    return found, is_empty

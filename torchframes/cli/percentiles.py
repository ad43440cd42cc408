"""Exact percentiles of tiles: from histograms with a bin for each value, or else by sorting."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import histogram_quantiles, tile_histograms, tile_stats
from .text import Array
from .tile_layout import TileLayout

MOST_ENTRIES = 2**22  # The bins, or the pixels to sort, that are held at once
BINS_PER_PIXEL = 8  # With more bins than this for each pixel of a tile, sorting takes less time
_SORTABLE = {  # Not every device can sort these
    **dict.fromkeys([torch.float16, torch.bfloat16], torch.float32),
    torch.bool: torch.uint8,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}


def _bins_of(frames: Tensor, mask: Tensor | None, tile_pixels: int) -> tuple[int, int] | None:
    """A range that holds every value that counts, or None if it would have too many bins."""
    if frames.is_floating_point() or frames.itemsize > 2:
        return None
    found = tile_stats(frames, 1, mask=mask, narrow=True)
    low, high = int(found.min.int().min()), int(found.max.int().max())
    bins = 1 << max(0, high - low).bit_length()  # few sizes, so that their plans are reused
    return (low, low + bins) if bins <= BINS_PER_PIXEL * tile_pixels else None


def _by_counting(
    frames: Tensor, mask: Tensor | None, tiles: TileLayout, q: float, span: tuple[int, int]
) -> Tensor:
    bins = span[1] - span[0]
    counts = tile_histograms(frames, tiles.grid, tiles.tile, mask, bins, span, narrow=True)
    return histogram_quantiles(counts, q, span).nan_to_num().to(frames.dtype)


def _padded_indices(edges: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tile's pixels along an axis, padded to one length, and which of them are its own."""
    indices = edges[:-1, None] + np.arange(np.diff(edges).max())
    inside, is_own = np.minimum(indices, edges[-1] - 1), indices < edges[1:, None]
    return torch.from_numpy(inside).to(device), torch.from_numpy(is_own).to(device)


def _by_sorting(frames: Tensor, mask: Tensor | None, tiles: TileLayout, q: float) -> Tensor:
    rows, own_rows = _padded_indices(tiles.rows, frames.device)
    cols, own_cols = _padded_indices(tiles.cols, frames.device)
    by_tile = ..., rows[:, None, :, None], cols[None, :, None, :]
    is_own = own_rows[:, None, :, None] & own_cols[None, :, None, :]
    is_counted = (is_own if mask is None else is_own & mask[by_tile]).flatten(-2)
    values = frames.to(_SORTABLE.get(frames.dtype, frames.dtype))[by_tile].flatten(-2)
    last = math.inf if values.is_floating_point() else torch.iinfo(values.dtype).max
    ordered = values.masked_fill_(~is_counted, last).sort().values
    count = is_counted.sum(-1, keepdim=True).expand(*ordered.shape[:-1], 1)
    found = ordered.gather(-1, (count.double() * q - 1).ceil().clamp(min=0).long())
    highest = ordered[..., -1:]  # NaN sorts last, and spoils its tile as in NumPy
    return torch.where(highest.isnan(), highest, found)[..., 0].to(frames.dtype)


def tile_percentiles(frames: Tensor, mask: Tensor | None, tiles: TileLayout, q: float) -> Tensor:
    """NumPy's `inverted_cdf` quantile of each tile in the frames' dtype; any value if empty."""
    pixels = int(np.diff(tiles.rows).max() * np.diff(tiles.cols).max())
    span = _bins_of(frames, mask, pixels)
    rows, cols, channels = len(tiles.rows) - 1, len(tiles.cols) - 1, math.prod(frames.shape[1:-2])
    per_frame = (span[1] - span[0] if span else pixels) * rows * cols * channels

    def cut(*index: Any) -> tuple[Tensor, Tensor | None]:
        return frames[index], None if mask is None else mask[index]

    found = []
    if per_frame > MOST_ENTRIES and rows > 1:  # then one row of tiles at a time
        for top, bottom in itertools.pairwise(tiles.rows.tolist()):
            row = cut(..., slice(top, bottom), slice(None))
            found.append(tile_percentiles(*row, tiles.one_row(bottom - top), q))
        return torch.cat(found, -2)
    step = max(1, MOST_ENTRIES // per_frame)
    for start in range(0, len(frames), step):
        part = cut(slice(start, start + step))
        found.append(_by_counting(*part, tiles, q, span) if span else _by_sorting(*part, tiles, q))
    return torch.cat(found)

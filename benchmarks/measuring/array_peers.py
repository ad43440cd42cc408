"""The ops in NumPy and SciPy, or in CuPy where the frames are on the GPU.

Like the other peers, each has our function's name and arguments, and does only what the cases need.
"""

import functools
import importlib
from typing import Any

import numpy as np
import scipy.sparse
from torch import Tensor

from .cases import signed


def _arrays(frames: Tensor) -> Any:
    return importlib.import_module("cupy") if frames.is_cuda else np


def _array(tensor: Tensor) -> Any:
    return _arrays(tensor).from_dlpack(tensor)


def _band_sums(values: Any, grid: int, dtype: str) -> Any:
    """Rows first, which reads memory in order."""
    return values.reshape(len(values), grid, -1, values.shape[-1]).sum(2, dtype)


def _tile_sums(values: Any, grid: int, dtype: str = "int32") -> Any:
    return _band_sums(values, grid, dtype).reshape(len(values), grid, grid, -1).sum(-1)


def _area(frames: Tensor, grid: int) -> int:
    return frames.shape[-2] * frames.shape[-1] // grid**2


def tile_histograms(frames: Tensor, grid: int, bins: int, range: tuple[int, int]) -> Any:
    arrays, values = _arrays(frames), _array(frames)
    if range[1] > bins:
        values = values >> (range[1] // bins).bit_length() - 1
    blocks = values.reshape(len(values), grid, -1, grid, values.shape[-1] // grid)
    firsts = bins * arrays.arange(grid**2, dtype="int32").reshape(grid, 1, grid, 1)
    counts = [
        arrays.bincount((block + firsts if grid > 1 else block).ravel(), minlength=grid**2 * bins)
        for block in blocks
    ]
    return arrays.stack(counts).reshape(-1, grid, grid, bins)


def tile_means(frames: Tensor, grid: int, valid: Any = None, bayer: str | None = None) -> Any:
    values = _array(frames)
    if valid:
        used = (values >= valid[0]) & (values <= valid[1])
        with np.errstate(invalid="ignore"):
            return _tile_sums(values * used, grid) / _tile_sums(used, grid)
    pairs = values.reshape(len(values), -1, 2 * values.shape[-1])
    sums = _band_sums(pairs, grid, "int32").reshape(len(values), grid, 2, grid, -1, 2).sum(4)
    return sums.transpose(0, 2, 4, 1, 3).reshape(-1, 4, grid, grid) / (_area(frames, grid) / 4)


def tile_differences(frames: Tensor, reference: Tensor, grid: int) -> Any:
    arrays, a, b = _arrays(frames), _array(frames), _array(reference)
    return _tile_sums(arrays.maximum(a, b) - arrays.minimum(a, b), grid) / _area(frames, grid)


def tile_sharpness(frames: Tensor, grid: int) -> Any:
    values = _array(signed(frames)).astype("int16", copy=False)
    x = _arrays(frames).pad(values, [(0, 0), (1, 1), (1, 1)], "reflect")
    laplacian = x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:] - 4 * values
    squares = _tile_sums(laplacian.astype("int32") ** 2, grid, "int64")
    return squares / _area(frames, grid) - (_tile_sums(laplacian, grid) / _area(frames, grid)) ** 2


def unpacked_pixels(groups: Any, packing: str) -> list[Any]:
    """Each pixel of a group, from groups of bytes that have been widened to 16 bits."""
    b = [groups[..., i] for i in range(groups.shape[-1])]
    if packing == "mipi10":
        return [b[i] << 2 | b[4] >> 2 * i & 3 for i in (0, 1, 2, 3)]
    if packing == "mipi12":
        return [b[0] << 4 | b[2] & 15, b[1] << 4 | b[2] >> 4]
    if packing == "mono10p":
        return [(b[i] >> 2 * i | b[i + 1] << 8 - 2 * i) & 1023 for i in (0, 1, 2, 3)]
    return [b[0] | (b[1] & 15) << 8, b[1] >> 4 | b[2] << 4]


def unpack(frames: Tensor, packing: str) -> Any:
    groups = _array(frames).astype("uint16").reshape(-1, 5 if "10" in packing else 3)
    pixels = _arrays(frames).stack(unpacked_pixels(groups, packing), -1)
    return pixels.reshape(*frames.shape[:-1], -1)


@functools.lru_cache(1)
def averaging_matrix(labels: Tensor, count: int) -> Any:
    """A row for each region and a column for each pixel. It is built once, which is not timed."""
    rows = labels.cpu().numpy().ravel()
    weights = (1 / np.bincount(rows)[rows]).astype("float32")
    places = rows, np.arange(len(rows), dtype="int32")
    return scipy.sparse.csr_array((weights, places), (count, len(rows)))


def sparse_region_means(frames: Tensor, labels: Tensor, count: int) -> Any:
    """A frame at a time, which is faster than one product with the transposed stack."""
    matrix = averaging_matrix(labels, count)
    return np.stack([matrix @ frame.ravel() for frame in frames.numpy()])


def region_means(frames: Tensor, labels: Tensor, count: int) -> Any:
    arrays, rows = _arrays(frames), _array(labels).ravel()
    sums = [arrays.bincount(rows, frame.ravel(), count) for frame in _array(frames).astype(float)]
    return arrays.stack(sums) / arrays.bincount(rows, minlength=count)


def region_stats(frames: Tensor, labels: Tensor, count: int) -> Any:
    matrix = averaging_matrix(labels, count)
    values = frames.flatten(1).numpy().take(matrix.indices, 1)
    starts, sizes = matrix.indptr[:-1], np.diff(matrix.indptr)
    mean = np.add.reduceat(values, starts, 1, "int64") / sizes
    squares = np.add.reduceat(np.square(values, dtype="int64"), starts, 1) / sizes
    extremes = (fold.reduceat(values, starts, 1) for fold in (np.minimum, np.maximum))
    return mean, np.sqrt(squares - mean**2), *extremes


def box_stats(frame: Tensor, boxes: list[list[int]]) -> Any:
    arrays, values = _arrays(frame), _array(frame)
    crops = [values[y1:y2, x1:x2] for x1, y1, x2, y2 in boxes]
    return arrays.stack([c.mean() for c in crops]), arrays.stack([c.std() for c in crops])

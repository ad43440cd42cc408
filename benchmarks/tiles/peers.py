"""Tile statistics as other libraries give them, each written the fastest way that we found.

A peer is built from example frames and a grid, and gives None where it cannot do the job. It maps
frames to `[mean]` or `[mean, std, min, max]`.
"""

import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Grid = tuple[int, int]
Peer = Callable[[Tensor], list[Any]]


def edges(size: int, tiles: int) -> np.ndarray:
    return np.arange(tiles + 1) * size // tiles


def _is_even(frames: Tensor, grid: Grid) -> bool:
    return frames.shape[-2] % grid[0] == 0 and frames.shape[-1] % grid[1] == 0


def _blocks(frames: Any, grid: Grid) -> Any:
    *batch, height, width = frames.shape
    return frames.reshape(*batch, grid[0], height // grid[0], grid[1], width // grid[1])


def _torch_splitter(size: int, tiles: int, dim: int, device: torch.device) -> Callable[..., Tensor]:
    """Splits `dim` into tiles. Uneven ones are gathered and padded with zeros."""
    if size % tiles == 0:
        return lambda values: values.unflatten(dim, (tiles, -1))
    bounds = torch.from_numpy(edges(size, tiles)).to(device)
    index = bounds[:-1, None] + torch.arange(size // tiles + 1, device=device)
    inside, index = index < bounds[1:, None], index.clamp(max=size - 1)
    if dim == -1:
        return lambda values: values[..., index] * inside
    return lambda values: values[..., index, :] * inside[..., None]


def eager_torch(example: Tensor, grid: Grid, stats: bool) -> Peer:
    height, width = example.shape[-2:]
    split_rows = _torch_splitter(height, grid[0], -2, example.device)
    split_cols = _torch_splitter(width, grid[1], -1, example.device)
    areas = np.outer(np.diff(edges(height, grid[0])), np.diff(edges(width, grid[1])))
    area = torch.from_numpy(areas).to(example.device, torch.float32)
    dims = (-3, -1)

    def means(frames: Tensor) -> list[Any]:
        wide = torch.int32 if frames.dtype == torch.uint8 else torch.float32
        return [split_cols(split_rows(frames.to(wide))).sum(dims, dtype=wide) / area]

    def statistics(frames: Tensor) -> list[Any]:
        blocks = _blocks(frames.float(), grid)
        std, mean = torch.std_mean(blocks, dims, correction=0)
        return [mean, std, blocks.amin(dims), blocks.amax(dims)]

    return statistics if stats else means


def compiled_torch(example: Tensor, grid: Grid, stats: bool) -> Peer:
    torch.compiler.reset()
    return torch.compile(eager_torch(example, grid, stats), dynamic=False, fullgraph=True)


def _array_peer(arrays: Any, example: Tensor, grid: Grid, stats: bool) -> Peer:
    height, width = example.shape[-2:]
    rows, cols = edges(height, grid[0]), edges(width, grid[1])
    area = arrays.asarray(np.outer(np.diff(rows), np.diff(cols)))
    wide = "float32" if example.is_floating_point() else "uint32"
    if arrays is np and example.dtype == torch.uint8 and height <= 256 * grid[0]:
        wide = "uint16"

    def sums(values: Any, dtype: str) -> Any:
        """Rows first, which reads memory in order."""
        if height % grid[0] == 0:
            bands = values.reshape(*values.shape[:-2], grid[0], -1, width).sum(-2, dtype)
        else:
            spans = itertools.pairwise(rows)
            bands = arrays.stack([values[..., a:b, :].sum(-2, dtype) for a, b in spans], -2)
        if width % grid[1] == 0:
            return bands.reshape(*bands.shape[:-1], grid[1], -1).sum(-1)
        return arrays.stack([bands[..., a:b].sum(-1) for a, b in itertools.pairwise(cols)], -1)

    def peer(frames: Tensor) -> list[Any]:
        values = arrays.from_dlpack(frames)
        mean = sums(values, wide) / area
        if not stats:
            return [mean]
        squares = sums(arrays.square(values, dtype="float32"), "float32") / area
        blocks = _blocks(values, grid)
        return [
            mean,
            arrays.sqrt(squares - mean**2),
            blocks.min(-3).min(-1),
            blocks.max(-3).max(-1),
        ]

    return peer


def numpy(example: Tensor, grid: Grid, stats: bool) -> Peer:
    return _array_peer(np, example, grid, stats)


def cupy(example: Tensor, grid: Grid, stats: bool) -> Peer | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    return _array_peer(importlib.import_module("cupy"), example, grid, stats)


def opencv(example: Tensor, grid: Grid, stats: bool) -> Peer | None:
    """`INTER_AREA` rounds to the frames' dtype and shares the pixels on uneven tiles' edges."""
    import cv2

    cv2.setNumThreads(1)
    if example.dtype == torch.float16 or min(example.shape[-2:]) < 8 * max(grid):
        return None  # unsupported, or tiles so small that the shared pixels change the means

    def resize(image: np.ndarray) -> Any:
        if image.ndim == 3:
            return resize_hwc(image.transpose(1, 2, 0)).transpose(2, 0, 1)
        return resize_hwc(image.T).T if image.strides[0] < image.strides[1] else resize_hwc(image)

    def resize_hwc(image: np.ndarray) -> Any:
        return cv2.resize(image, grid[::-1], interpolation=cv2.INTER_AREA)

    def describe(tile: np.ndarray) -> list[float]:
        mean, std = cv2.meanStdDev(tile)
        return [mean.item(), std.item(), *cv2.minMaxLoc(tile)[:2]]

    def statistics(frames: Tensor) -> list[Any]:
        tiles = _blocks(frames.numpy(), grid).transpose(0, 1, 3, 2, 4)
        found = [[[describe(tile) for tile in row] for row in frame] for frame in tiles]
        return list(np.moveaxis(np.array(found), -1, 0))

    return statistics if stats else lambda frames: [np.stack([resize(f) for f in frames.numpy()])]


def scikit_image(example: Tensor, grid: Grid, stats: bool) -> Peer | None:
    from skimage.measure import block_reduce

    if not _is_even(example, grid):
        return None
    block = *[1] * (example.dim() - 2), example.shape[-2] // grid[0], example.shape[-1] // grid[1]
    functions = [np.mean, np.std, np.min, np.max] if stats else [np.mean]
    return lambda frames: [block_reduce(frames.numpy(), block, f) for f in functions]


_TORCH = {"torch.compile": compiled_torch, "eager torch": eager_torch}
PEERS: dict[str, dict[str, Callable[[Tensor, Grid, bool], Peer | None]]] = {
    "cuda": {**_TORCH, "CuPy": cupy},
    "cpu": {**_TORCH, "OpenCV": opencv, "NumPy": numpy, "scikit-image": scikit_image},
}

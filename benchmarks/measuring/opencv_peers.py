"""The ops in OpenCV, as a loop over frames and tiles."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from torch import Tensor

from .cases import signed


def _each_tile(function: Callable[..., Any], grid: int, *images: Any) -> Any:
    height, width = (side // grid for side in images[0].shape)
    tiles = [image.reshape(grid, height, grid, width).swapaxes(1, 2) for image in images]
    return np.array([list(map(function, *rows)) for rows in zip(*tiles, strict=True)])


def tile_histograms(frames: Tensor, grid: int, bins: int, range: tuple[int, int]) -> Any:
    def count(tile: Any) -> Any:
        return cv2.calcHist([tile], [0], None, [bins], range).ravel()

    return np.stack([_each_tile(count, grid, frame) for frame in frames.numpy()])


def _bayer_means(frame: Any, grid: int) -> Any:
    """Every other row is an image of two colours. `INTER_AREA` rounds to the frame's dtype."""
    halves = (frame[y::2].reshape(len(frame) // 2, -1, 2) for y in (0, 1))
    means = [cv2.resize(half, (grid, grid), interpolation=cv2.INTER_AREA) for half in halves]
    return np.concatenate(means, -1).transpose(2, 0, 1)


def tile_means(frames: Tensor, grid: int, valid: Any = None, bayer: str | None = None) -> Any:
    if bayer:
        return np.stack([_bayer_means(frame, grid) for frame in frames.numpy()])
    means = [_each_tile(cv2.mean, grid, f, cv2.inRange(f, *valid)) for f in frames.numpy()]
    return np.stack(means)[..., 0]


def tile_differences(frames: Tensor, reference: Tensor, grid: int) -> Any:
    def mean(a: Any, b: Any) -> Any:
        return cv2.norm(a, b, cv2.NORM_L1) / a.size

    pairs = zip(frames.numpy(), reference.expand_as(frames).numpy(), strict=True)
    return np.stack([_each_tile(mean, grid, *pair) for pair in pairs])


def tile_sharpness(frames: Tensor, grid: int) -> Any:
    laplacians = (cv2.Laplacian(frame, cv2.CV_16S) for frame in signed(frames).numpy())
    found = np.stack([_each_tile(cv2.meanStdDev, grid, image) for image in laplacians])
    return found.reshape(-1, grid, grid, 2)[..., 1] ** 2


def box_stats(frame: Tensor, boxes: list[list[int]]) -> Any:
    values = frame.numpy()
    found = [cv2.meanStdDev(values[y1:y2, x1:x2]) for x1, y1, x2, y2 in boxes]
    return tuple(np.array(found).reshape(-1, 2).T)

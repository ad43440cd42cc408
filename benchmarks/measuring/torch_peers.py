"""The ops in plain torch, which torch.compile is given too."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, int16, int32

from .array_peers import averaging_matrix, unpacked_pixels
from .cases import signed

IN_TILE = (2, 4)  # the dimensions of `_blocks` that run over a tile's pixels


def _blocks(values: Tensor, grid: int) -> Tensor:
    return values.reshape(len(values), grid, -1, grid, values.shape[-1] // grid)


def _means(values: Tensor, grid: int) -> Tensor:
    blocks = _blocks(values, grid)
    return blocks.sum(IN_TILE, dtype=int32) / (blocks.shape[2] * blocks.shape[4])


def tile_histograms(frames: Tensor, grid: int, bins: int, range: tuple[int, int]) -> Tensor:
    values = signed(frames)
    if range[1] > bins:
        values = values >> (range[1] // bins).bit_length() - 1
    firsts = bins * torch.arange(grid**2, dtype=int32, device=frames.device).view(grid, 1, grid, 1)
    counts = [
        (block + firsts if grid > 1 else block).flatten().bincount(minlength=grid**2 * bins)
        for block in _blocks(values, grid)
    ]
    return torch.stack(counts).view(-1, grid, grid, bins)


def tile_means(frames: Tensor, grid: int, valid: Any = None, bayer: str | None = None) -> Tensor:
    values = signed(frames)
    if valid:
        used = (values >= valid[0]) & (values <= valid[1])
        return _means(values * used, grid) / _means(used, grid)
    return torch.stack([_means(values[:, y::2, x::2], grid) for y in (0, 1) for x in (0, 1)], 1)


def tile_differences(frames: Tensor, reference: Tensor, grid: int) -> Tensor:
    return _means((signed(frames).to(int16) - signed(reference)).abs(), grid)


def tile_sharpness(frames: Tensor, grid: int) -> Tensor:
    values = signed(frames).float()
    x = torch.nn.functional.pad(values, [1] * 4, "reflect")
    laplacian = x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:] - 4 * values
    blocks = _blocks(laplacian, grid)
    return blocks.square().mean(IN_TILE) - blocks.mean(IN_TILE).square()


def unpack(frames: Tensor, packing: str) -> Tensor:
    groups = frames.to(int16).unflatten(-1, (-1, 5 if "10" in packing else 3))
    return torch.stack(unpacked_pixels(groups, packing), -1).flatten(-2)


def _region_means(values: Tensor, labels: Tensor, count: int) -> Tensor:
    sums = values.new_zeros(len(values), count).index_add_(1, labels.flatten(), values.flatten(1))
    return sums / labels.flatten().bincount(minlength=count)


def region_means(frames: Tensor, labels: Tensor, count: int) -> Tensor:
    return _region_means(frames.float(), labels, count)


@functools.lru_cache(1)
def _sparse_matrix(labels: Tensor, count: int) -> Tensor:
    matrix = averaging_matrix(labels, count)
    starts, pixels, weights = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that sparse tensors are in beta
        return torch.sparse_csr_tensor(starts, pixels, weights, matrix.shape).to(labels.device)


def sparse_region_means(frames: Tensor, labels: Tensor, count: int) -> Tensor:
    return (_sparse_matrix(labels, count) @ frames.flatten(1).float().T).T


def region_stats(frames: Tensor, labels: Tensor, count: int) -> tuple[Tensor, ...]:
    values, whole = frames.double(), frames.flatten(1).int()
    mean, squares = (_region_means(power, labels, count) for power in (values, values.square()))
    index, empty = labels.flatten().long().expand_as(whole), whole.new_zeros(mean.shape)
    extremes = (
        empty.scatter_reduce(1, index, whole, fold, include_self=False) for fold in ("amin", "amax")
    )
    return mean, (squares - mean.square()).sqrt(), *extremes


def box_stats(frame: Tensor, boxes: list[list[int]]) -> tuple[Tensor, Tensor]:
    values = frame.float()
    found = [torch.std_mean(values[y1:y2, x1:x2], correction=0) for x1, y1, x2, y2 in boxes]
    std, mean = zip(*found, strict=True)
    return torch.stack(mean), torch.stack(std)

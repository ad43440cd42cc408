"""Turns `grid` and `tile` arguments into tilings, and groups pixels by tile in plain torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.layout import Tiling, ceil_div
from ..common.checks import as_integer, check_frames, fail_unless, is_integer, known, shown

Pair = int | tuple[int, int] | list[int] | None
Sizes = Sequence[int] | None
Tilings = tuple[Tiling, Tiling]

DEFAULT_GRID = (32, 32)
MAX_TILES = 2**30  # in one frame


def _larger(a: Any, b: Any) -> Any:
    """`max` without a branch on a symbolic size. Torch 2.11 cannot compile `sym_max` of ints."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else torch.sym_max(a, b)


def _smaller(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else torch.sym_min(a, b)


def _not_a_pair(name: str, value: object) -> str:
    return (
        f"{name} must be a positive pair of integers, (rows, columns), such as {name}=(8, 16); "
        f"got {value!r}"
    )


def _python_pair(name: str, value: Any) -> list[int]:
    if type(value) is int:
        return [as_integer(name, value)] * 2
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return [as_integer(name, value[0]), as_integer(name, value[1])]
    has_items = isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
    sizes = list(value) if has_items or isinstance(value, (tuple, list)) else [value, value]
    if not all(is_integer(size) for size in sizes):
        raise TypeError(_not_a_pair(name, value))
    return [as_integer(name, size) for size in sizes]


def as_pair(name: str, value: Pair) -> list[int] | None:
    """Convert one integer or a pair to the list of two that an op takes. It can be scripted."""
    if value is None:
        return None
    if not torch.jit.is_scripting():
        return _python_pair(name, value)
    if isinstance(value, int):
        return [value, value]
    if isinstance(value, list):
        return value
    return [value[0], value[1]]


def check_pairs(grid: Sizes, tile: Sizes) -> None:
    if grid is not None and tile is not None:
        raise ValueError(
            f"got both grid={shown(grid)} and tile={shown(tile)}; pass grid for the number of "
            "tiles or tile for their size, not both"
        )
    for name, pair in (("grid", grid), ("tile", tile)):
        if pair is not None and (len(pair) != 2 or any(known(size < 1) for size in pair)):
            raise ValueError(_not_a_pair(name, shown(pair)))


def resolve(
    shape: Sequence[int], dtype: torch.dtype, grid: Sizes, tile: Sizes
) -> tuple[Tilings, tuple[int, ...]]:
    """Check the arguments. Return the tilings of the rows and columns, and the result's shape."""
    check_frames(shape, dtype)
    check_pairs(grid, tile)
    *batch, height, width = shape
    # Symbolic sizes are clamped to 1 so that tracing goes on. The op refuses bad ones when it runs.
    if tile is not None:
        tile = [_larger(size, 1) for size in tile]
        rows, cols = ceil_div(height, tile[0]), ceil_div(width, tile[1])
        height = rows * _smaller(tile[0], height)
        width = cols * _smaller(tile[1], width)
    else:
        rows, cols = DEFAULT_GRID if grid is None else (_larger(size, 1) for size in grid)
        if known(rows > height) or known(cols > width):
            raise ValueError(
                f"grid {shown((rows, cols))} is finer than frames of {int(height)} rows and "
                f"{int(width)} columns: each tile needs a pixel; pass a coarser grid"
            )
    if known(rows * cols > MAX_TILES):
        raise ValueError(
            f"a frame may have at most {MAX_TILES} tiles, got {rows} by {cols}; use larger tiles"
        )
    return (Tiling(rows, height), Tiling(cols, width)), (*batch, rows, cols)


def is_even(shape: Sequence[int], tilings: Tilings) -> bool:
    """Whether all tiles certainly have one size."""
    return all(
        known(tiling.extent == size) and known(size % tiling.tiles == 0)
        for tiling, size in zip(tilings, shape[-2:], strict=True)
    )


def _edges(tiling: Tiling, size: int, device: torch.device) -> Tensor:
    edges = torch.arange(tiling.tiles + 1, device=device) * tiling.extent // tiling.tiles
    return edges.clamp(max=size)


def areas(shape: Sequence[int], tilings: Tilings, device: torch.device) -> Tensor:
    """The number of pixels in each tile, as `(rows, cols)`."""
    heights = _edges(tilings[0], shape[-2], device).diff()
    return heights[:, None] * _edges(tilings[1], shape[-1], device).diff()


def gather(pixels: Tensor, tilings: Tilings) -> tuple[Tensor, Tensor]:
    """Group pixels as `(..., rows, tile height, cols, tile width)`, padding the smaller tiles.

    The second result is a mask that is false for the padding.
    """
    inside = []
    for dim, tiling in zip((-2, -1), tilings, strict=True):
        size = pixels.shape[dim]
        edges = _edges(tiling, size, pixels.device)
        # Pad to at least 2, or export would specialise the program on whether a tile has size 1.
        index = edges[:-1, None] + torch.arange(_larger(tiling.largest, 2), device=pixels.device)
        inside.append(index < edges[1:, None])
        # A program with dynamic sizes may be given frames that leave a tile empty or that the tiles
        # do not cover. It must fail then.
        fits = ((~inside[-1][:, 0]).sum() == 0) & (inside[-1].sum() == size)
        index = fail_unless(fits, index.clamp(max=size - 1))
        pixels = pixels[..., index, :] if dim == -2 else pixels[..., index]
    return pixels, inside[0][:, :, None, None] & inside[1]


def spread(values: Tensor, shape: Sequence[int], tilings: Tilings) -> Tensor:
    """Give every pixel of frames of `shape` the value of its tile."""
    for dim, tiling in zip((-1, -2), tilings[::-1], strict=True):
        after = torch.arange(1, shape[dim] + 1, device=values.device)
        values = values.index_select(dim, (after * tiling.tiles - 1) // tiling.extent)
    return values

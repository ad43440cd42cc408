"""The tiles that --grid or --tile ask for."""

from argparse import Namespace
from typing import NamedTuple

import numpy as np

from .. import FrameFile
from ..io import FileError
from .text import Array

DEFAULT_GRID = 32, 32


class TileLayout(NamedTuple):
    """`grid` and `tile` for the tile functions, and where the tiles' rows and columns meet."""

    grid: tuple[int, int] | None
    tile: tuple[int, int] | None
    rows: Array
    cols: Array

    def one_row(self, height: int) -> "TileLayout":
        return self._replace(grid=self.grid and (1, self.grid[1]), rows=np.array([0, height]))


def tile_layout(frames: FrameFile, flags: Namespace) -> TileLayout:
    """With --bayer, that of one colour."""
    height, width = (size // (2 if flags.bayer else 1) for size in frames.shape[-2:])
    if flags.tile is not None:
        tall, wide = flags.tile
        return TileLayout(
            None, flags.tile, np.r_[0:height:tall, height], np.r_[0:width:wide, width]
        )
    rows, cols = grid = flags.grid or DEFAULT_GRID
    if rows > height or cols > width:
        raise FileError(
            frames.name,
            f"{'the' if flags.grid else 'the default'} grid of {rows}x{cols} is finer than its "
            f"{'colours' if flags.bayer else 'frames'} of {height} rows and {width} columns; pass "
            f"--grid {min(rows, height)}x{min(cols, width)} or less",
        )
    edges = np.arange(rows + 1) * height // rows, np.arange(cols + 1) * width // cols
    return TileLayout(grid, None, *edges)

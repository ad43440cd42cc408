"""Tile results for people: a printed summary, or a picture."""

import math
from pathlib import Path

import numpy as np

from ..io.reader import Array
from ..io.writers.images import as_plane
from ..io.writers.plots import TilePlot
from ..workflows.frame_file import FrameFile
from . import text
from .digest import Digest

PRINTED_ROWS, PRINTED_COLS = 8, 8


def _level_name(stat: str) -> str:
    return "brightness" if stat == "mean" else f"average tile {stat}"


def _grid(average: Array) -> str:
    """Evenly spaced tiles, as many as fit a terminal, under their row and column numbers."""
    rows, cols = (
        np.unique(np.linspace(0, size - 1, most).round().astype(int))
        for size, most in zip(average.shape, (PRINTED_ROWS, PRINTED_COLS), strict=True)
    )
    shown = average[np.ix_(rows, cols)]
    largest = np.abs(shown[np.isfinite(shown)]).max(initial=0) or 1
    digits = math.floor(math.log10(largest)) + 1
    style = f".{max(0, 4 - digits)}f" if -1 <= digits <= 7 else ".2e"
    lines = [["", *(f"col {col}" for col in cols)]]
    for row, values in zip(rows, shown, strict=True):
        lines.append([f"row {row}", *(format(value, style) for value in values)])
    width = max(len(cell) for line in lines for cell in line)
    return "\n".join("  ".join(cell.rjust(width) for cell in line) for line in lines)


def summary(frames: FrameFile, stat: str, digest: Digest) -> str:
    average = digest.average()
    rows = {
        "input": frames.name,
        "frames": f"{digest.count:,} of {text.frame_kind(frames)}",
        "tiles": f"the {stat} of each, in {average.shape[-2]} rows and {average.shape[-1]} columns",
    }
    if digest.lowest and digest.highest:
        ends = (f"{text.number(v)} in frame {n}" for v, n in (digest.lowest, digest.highest))
        rows[_level_name(stat)] = "from {} to {}".format(*ends)
    is_sampled = average.shape[-2] > PRINTED_ROWS or average.shape[-1] > PRINTED_COLS
    heading = f"{'Some tiles' if is_sampled else 'Tiles'}, averaged over time"
    heading += " and channels:" if average.ndim > 2 else ":"
    extremes = "Of all tiles, averaged over time:\n" + text.table(text.extremes(average))
    return "\n\n".join([text.table(rows), f"{heading}\n{_grid(as_plane(average))}", extremes])


def plot(
    frames: FrameFile,
    stat: str,
    digest: Digest,
    edges: tuple[Array, Array],
    still: tuple[Array, ...],
) -> TilePlot:
    """`still` is a frame's number, its pixels and its tiles, each as a stack of one."""
    number, pixels, tiles = (array[0] for array in still)
    name = Path(frames.name).name or frames.name
    return TilePlot(
        title=f"{name}: the {stat} of each tile, in a grid of {text.size(tiles.shape[-2:])}",
        value_label=f"tile {stat}{', over channels' * (tiles.ndim > 2)}",
        edges=edges,
        frame=pixels,
        frame_title=f"Frame {number} under its tiles",
        frame_tiles=tiles,
        average_title=f"Average of {text.counted(digest.count, 'frame')}",
        average_tiles=digest.average(),
        curve=digest.curve(_level_name(stat)),
    )

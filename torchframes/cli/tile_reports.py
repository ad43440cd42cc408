"""Tile results for people: a printed summary, or a picture."""

import math
from pathlib import Path

import numpy as np

from .. import FrameFile
from . import text
from .preview import as_plane
from .text import Array
from .tile_plot import TilePlot
from .tile_summary import TileSummary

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


def summary(frames: FrameFile, stat: str, measured: TileSummary) -> str:
    average = measured.average()
    rows = {
        "input": frames.name,
        "frames": f"{measured.count:,} of {text.shape_and_dtype(frames)}",
        "tiles": f"the {stat} of each, in {average.shape[-2]} rows and {average.shape[-1]} columns",
    }
    if measured.lowest and measured.highest:
        ends = (f"{text.number(v)} in frame {n}" for v, n in (measured.lowest, measured.highest))
        rows[_level_name(stat)] = "from {} to {}".format(*ends)
    is_sampled = average.shape[-2] > PRINTED_ROWS or average.shape[-1] > PRINTED_COLS
    heading = f"{'Some tiles' if is_sampled else 'Tiles'}, averaged over time"
    heading += " and channels:" if average.ndim > 2 else ":"
    extremes = "Of all tiles, averaged over time:\n" + text.table(text.extremes(average))
    return "\n\n".join([text.table(rows), f"{heading}\n{_grid(as_plane(average))}", extremes])


def plot(
    frames: FrameFile,
    stat: str,
    measured: TileSummary,
    edges: tuple[Array, Array],
    shown_frame: tuple[int, Array, Array],
) -> TilePlot:
    """`shown_frame` is a frame's number, its pixels and its tiles."""
    number, pixels, tiles = shown_frame
    name = Path(frames.name).name or frames.name
    return TilePlot(
        title=f"{name}: the {stat} of each tile, in a grid of {text.size(tiles.shape[-2:])}",
        value_label=f"tile {stat}{', over channels' * (tiles.ndim > 2)}",
        edges=edges,
        frame=pixels,
        frame_title=f"Frame {number} under its tiles",
        frame_tiles=tiles,
        average_title=f"Average of {text.counted(measured.count, 'frame')}",
        average_tiles=measured.average(),
        curve=measured.curve(_level_name(stat)),
    )

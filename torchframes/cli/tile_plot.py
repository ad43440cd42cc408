"""The picture of a file's tiles: heat maps, and curves over time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import FrameFile
from . import text
from .plotting import WIDTH_INCHES, as_png, draw_curve, new_figure
from .preview import as_plane, display_range
from .text import Array
from .tile_summary import TileSummary

CURVE_INCHES = 2.2
SHOWN_PIXELS = 1024  # A frame is subsampled to at most this many pixels along a side
INKS = {"R": "tab:red", "Gr": "tab:olive", "Gb": "tab:green", "B": "tab:blue"}


class ShownFrame(NamedTuple):
    number: int
    pixels: Array
    tiles: Array


class PlottedFrame:
    """Keeps the frame to draw: the middle one, or `first` if the file is shorter than it said."""

    def __init__(self, frames: FrameFile, first: int) -> None:
        self._frames = frames
        self._wanted = sorted({0, first, (frames.estimated_length or 0) // 2})
        self._pixels: dict[int, Array] = {}
        self._chunk_start = self._tiles_start = 0

    def offer_pixels(self, chunk: Tensor) -> None:
        start, self._chunk_start = self._chunk_start, self._chunk_start + len(chunk)
        for index in self._wanted:
            if start <= index < self._chunk_start:
                self._pixels = {index: chunk[index - start].cpu().numpy().copy()}

    def offer_tiles(self, numbers: Sequence[int], tiles: Array) -> None:
        start, self._tiles_start = self._tiles_start, self._tiles_start + len(numbers)
        for index in self._wanted:
            if start <= index < self._tiles_start:
                self._chosen = index, numbers[index - start], tiles[index - start].copy()

    def result(self) -> ShownFrame:
        index, number, tiles = self._chosen
        if index not in self._pixels:  # another rank measured it
            self._pixels[index] = self._frames[index].numpy()
        return ShownFrame(number, self._pixels[index], tiles)


def _draw_heat(
    panels: Sequence[Any], maps: Array, alphas: Sequence[float], measured: TileSummary, label: str
) -> None:
    """Maps side by side, on one scale."""
    height, width = (edges[-1] for edges in measured.edges)
    low, high = display_range(maps)
    for axes, tiles, alpha in zip(panels, maps, alphas, strict=True):
        heat = axes.pcolormesh(
            *measured.edges[::-1], tiles, cmap="inferno", vmin=low, vmax=high, alpha=alpha
        )
        axes.set(xlim=(0, width), ylim=(height, 0), xlabel="column")
        axes.set_aspect("equal" if 1 / 8 <= height / width <= 8 else "auto")
        axes.tick_params(labelleft=axes is panels[0])
    panels[0].set_ylabel("row")
    bar = axes.inset_axes((1.03, 0, 0.0175 * len(panels), 1))
    axes.figure.colorbar(heat, cax=bar, label=label, extend="both")  # outliers are clipped


def _draw_frame(figure: Any, stat: str, measured: TileSummary, shown: ShownFrame) -> None:
    left, right = panels = figure.subplots(1, 2)
    height, width = shown.pixels.shape[-2:]
    stride = -(-max(height, width) // SHOWN_PIXELS)
    grey = as_plane(shown.pixels[..., ::stride, ::stride])
    black, white = display_range(grey)
    left.imshow(grey, cmap="gray", vmin=black, vmax=white, extent=(0, width, height, 0))
    left.set_title(f"Frame {shown.number} under its tiles")
    right.set_title(f"Average of {text.counted(measured.count, 'frame')}")
    maps = np.stack([as_plane(shown.tiles), as_plane(measured.average())])
    label = f"tile {stat}{', over channels' * (shown.tiles.ndim > 2)}"
    _draw_heat(panels, maps, (0.5, 1), measured, label)


def _draw_colors(figure: Any, stat: str, measured: TileSummary) -> None:
    panels = figure.subplots(1, len(measured.colors))
    for axes, color in zip(panels, measured.colors, strict=True):
        axes.set_title(f"{color}, average of {text.counted(measured.count, 'frame')}")
    _draw_heat(panels, measured.average(), [1] * len(panels), measured, f"tile {stat}")


def draw_png(path: str, stat: str, measured: TileSummary, plotted: PlottedFrame | None) -> bytes:
    """Without a frame to draw, it has a map for each of the Bayer colours."""
    rows, cols = measured.edges
    share = 0.42 if plotted else 0.21  # of the figure's width, for one map
    map_inches = float(np.clip(share * WIDTH_INCHES * rows[-1] / cols[-1], 1.5, 6.5))
    subject = f"the {stat} of each tile, in a grid of {text.size((len(rows) - 1, len(cols) - 1))}"
    figure = new_figure(path, subject, map_inches + CURVE_INCHES + 1.7)
    layout = figure.add_gridspec(2, height_ratios=[map_inches + 0.8, CURVE_INCHES + 0.5])
    above, below = figure.add_subfigure(layout[0]), figure.add_subfigure(layout[1]).subplots()
    curves = measured.levels.curves()
    if plotted is None:
        _draw_colors(above, stat, measured)
        for trace, color in enumerate(measured.colors):
            draw_curve(below, curves, trace, label=color, color=INKS[color])
        below.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        _draw_frame(above, stat, measured, plotted.result())
        draw_curve(below, curves, 0)
    below.set_ylabel(measured.level_name(stat))
    return as_png(figure)

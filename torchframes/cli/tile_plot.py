"""The picture of a file's tiles: heat maps, and a curve over time."""

import importlib
import io
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import text
from .preview import as_plane, display_range
from .text import Array
from .tile_summary import TileSummary, level_name

WIDTH_INCHES, CURVE_INCHES, DPI = 12, 2.2, 110
SHOWN_PIXELS = 1024  # A frame is subsampled to at most this many pixels along a side
MARKED_POINTS = 60  # A curve with no more points than this has a dot on each


class ShownFrame(NamedTuple):
    number: int
    pixels: Array
    tiles: Array


def check_plotting(name: str) -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ImportError(
            f"{name}: this needs the module matplotlib; "
            "install it with: pip install 'torchframes[plot]'"
        ) from error


def _draw_maps(
    figure: Any, stat: str, measured: TileSummary, shown: ShownFrame, is_square: bool
) -> None:
    left, right = figure.subplots(1, 2)
    height, width = shown.pixels.shape[-2:]
    stride = -(-max(height, width) // SHOWN_PIXELS)
    grey = as_plane(shown.pixels[..., ::stride, ::stride])
    black, white = display_range(grey)
    left.imshow(grey, cmap="gray", vmin=black, vmax=white, extent=(0, width, height, 0))
    left.set(title=f"Frame {shown.number} under its tiles", ylabel="row")
    right.set_title(f"Average of {text.counted(measured.count, 'frame')}")
    right.tick_params(labelleft=False)

    maps = as_plane(shown.tiles), as_plane(measured.average())
    low, high = display_range(np.stack(maps))
    for axes, tiles, alpha in zip((left, right), maps, (0.5, 1), strict=True):
        heat = axes.pcolormesh(
            *measured.edges[::-1], tiles, cmap="inferno", vmin=low, vmax=high, alpha=alpha
        )
        axes.set(xlim=(0, width), ylim=(height, 0), xlabel="column")
        axes.set_aspect("equal" if is_square else "auto")
    bar = right.inset_axes((1.03, 0, 0.035, 1))
    label = f"tile {stat}{', over channels' * (shown.tiles.ndim > 2)}"
    figure.colorbar(heat, cax=bar, label=label, extend="both")  # outliers are clipped


def _draw_curve(axes: Any, stat: str, measured: TileSummary) -> None:
    numbers, times, mean, low, high = measured.curve()
    has_times = not np.isnan(times).any()
    x = times if has_times else numbers
    axes.fill_between(x, low, high, alpha=0.3, linewidth=0)
    axes.plot(x, mean, marker="o" if len(x) <= MARKED_POINTS else "", ms=3)
    axes.set(xlabel="time (s)" if has_times else "frame", ylabel=level_name(stat))
    axes.ticklabel_format(useOffset=False)
    if not has_times:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.margins(x=0.01)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def draw_png(path: str, stat: str, measured: TileSummary, shown: ShownFrame) -> bytes:
    from matplotlib.figure import Figure

    aspect = shown.pixels.shape[-2] / shown.pixels.shape[-1]
    map_inches = float(np.clip(0.42 * WIDTH_INCHES * aspect, 1.5, 6.5))
    figure = Figure(figsize=(WIDTH_INCHES, map_inches + CURVE_INCHES + 1.7), layout="constrained")
    name = (Path(path).name or path).encode(errors="replace").decode()
    grid = text.size(shown.tiles.shape[-2:])
    figure.suptitle(f"{name}: the {stat} of each tile, in a grid of {grid}", parse_math=False)
    layout = figure.add_gridspec(2, height_ratios=[map_inches + 0.8, CURVE_INCHES + 0.5])
    above, below = figure.add_subfigure(layout[0]), figure.add_subfigure(layout[1])
    _draw_maps(above, stat, measured, shown, is_square=1 / 8 <= aspect <= 8)
    _draw_curve(below.subplots(), stat, measured)

    encoded = io.BytesIO()
    with warnings.catch_warnings():  # The font may lack some letters of the file's name.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
        figure.savefig(encoded, format="png", dpi=DPI)
    return encoded.getvalue()

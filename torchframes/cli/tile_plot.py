"""The picture of a file's tiles: heat maps, and a curve over time."""

import importlib
import io
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..io import OutputFile
from .preview import as_plane, display_range
from .text import Array

WIDTH_INCHES, CURVE_INCHES, DPI = 12, 2.2, 110
SHOWN_PIXELS = 1024  # A frame is subsampled to at most this many pixels along a side
MARKED_POINTS = 60  # A curve with no more points than this has a dot on each


class TimeCurve(NamedTuple):
    """Each point stands for one frame or several, whose range is `low` to `high`."""

    x: Array
    mean: Array
    low: Array
    high: Array
    x_label: str
    y_label: str


class TilePlot(NamedTuple):
    title: str
    value_label: str
    edges: tuple[Array, Array]  # The pixel positions where rows and columns of tiles meet
    frame: Array
    frame_title: str
    frame_tiles: Array
    average_title: str
    average_tiles: Array
    curve: TimeCurve


def check_plotting(name: str) -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ImportError(
            f"{name}: this needs the module matplotlib; "
            "install it with: pip install 'torchframes[plot]'"
        ) from error


def _draw_maps(figure: Any, left: Any, right: Any, plot: TilePlot, is_square: bool) -> None:
    height, width = plot.frame.shape[-2:]
    stride = -(-max(height, width) // SHOWN_PIXELS)
    grey = as_plane(plot.frame[..., ::stride, ::stride])
    black, white = display_range(grey)
    left.imshow(grey, cmap="gray", vmin=black, vmax=white, extent=(0, width, height, 0))

    maps = as_plane(plot.frame_tiles), as_plane(plot.average_tiles)
    low, high = display_range(np.stack(maps))
    titles = plot.frame_title, plot.average_title
    for axes, tiles, title, alpha in zip((left, right), maps, titles, (0.5, 1), strict=True):
        heat = axes.pcolormesh(
            *plot.edges[::-1], tiles, cmap="inferno", vmin=low, vmax=high, alpha=alpha
        )
        axes.set(title=title, xlim=(0, width), ylim=(height, 0), xlabel="column")
        axes.set_aspect("equal" if is_square else "auto")
    left.set_ylabel("row")
    right.tick_params(labelleft=False)
    bar = right.inset_axes((1.03, 0, 0.035, 1))
    figure.colorbar(heat, cax=bar, label=plot.value_label, extend="both")  # outliers are clipped


def _draw_curve(axes: Any, curve: TimeCurve) -> None:
    axes.fill_between(curve.x, curve.low, curve.high, alpha=0.3, linewidth=0)
    axes.plot(curve.x, curve.mean, marker="o" if len(curve.x) <= MARKED_POINTS else "", ms=3)
    axes.set(xlabel=curve.x_label, ylabel=curve.y_label)
    axes.ticklabel_format(useOffset=False)
    if curve.x.dtype.kind == "i":
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.margins(x=0.01)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def write_tile_plot(output: OutputFile, plot: TilePlot) -> None:
    from matplotlib.figure import Figure

    aspect = plot.frame.shape[-2] / plot.frame.shape[-1]
    map_inches = float(np.clip(0.42 * WIDTH_INCHES * aspect, 1.5, 6.5))
    figure = Figure(figsize=(WIDTH_INCHES, map_inches + CURVE_INCHES + 1.7), layout="constrained")
    figure.suptitle(plot.title.encode(errors="replace").decode(), parse_math=False)
    layout = figure.add_gridspec(2, height_ratios=[map_inches + 0.8, CURVE_INCHES + 0.5])
    above, below = figure.add_subfigure(layout[0]), figure.add_subfigure(layout[1])
    left, right = above.subplots(1, 2)
    _draw_maps(above, left, right, plot, is_square=1 / 8 <= aspect <= 8)
    _draw_curve(below.subplots(), plot.curve)

    encoded = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph|Matplotlib currently"
        )  # the font may lack the name's letters
        figure.savefig(encoded, format="png", dpi=DPI)
    output.write(encoded.getvalue())

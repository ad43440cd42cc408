"""What the plots share: a titled figure, curves over time, and the PNG."""

import importlib
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from .text import Array
from .traces import Curves

WIDTH_INCHES, DPI = 12, 110
MARKED_POINTS = 60  # A curve with no more points than this has a dot on each


def check_plotting(name: str) -> None:
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise ImportError(
            f"{name}: this needs matplotlib; install it with: pip install matplotlib"
        ) from error


def new_figure(path: str, subject: str, height_inches: float) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(WIDTH_INCHES, height_inches), layout="constrained")
    name = (Path(path).name or path).encode(errors="replace").decode()
    figure.suptitle(f"{name}: {subject}", parse_math=False)
    return figure


def time_axis(axes: Any, curves: Curves) -> Array:
    """Label the x axis in seconds, or else in frames, and give each point's place on it."""
    has_times = not np.isnan(curves.times).any()
    axes.set_xlabel("time (s)" if has_times else "frame")
    if not has_times:
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return curves.times if has_times else curves.numbers


def draw_curve(axes: Any, curves: Curves, trace: int, **style: Any) -> None:
    """Where a point stands for several frames, a band shows their range."""
    x = time_axis(axes, curves)
    marker = "o" if len(x) <= MARKED_POINTS else ""
    (line,) = axes.plot(x, curves.mean[:, trace], marker=marker, ms=3, **style)
    low, high = curves.low[:, trace], curves.high[:, trace]
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.3, linewidth=0)
    axes.ticklabel_format(useOffset=False)
    axes.margins(x=0.01)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def as_png(figure: Any) -> bytes:
    encoded = io.BytesIO()
    with warnings.catch_warnings():  # The font may lack some letters of the file's name.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
        figure.savefig(encoded, format="png", dpi=DPI)
    return encoded.getvalue()

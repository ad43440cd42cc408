"""Condenses any number of tile results in memory that does not grow, and describes them."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from .. import FrameFile
from . import text
from .preview import as_plane
from .text import Array
from .traces import Traces

PRINTED_ROWS, PRINTED_COLS = 8, 8


class TileSummary:
    """Each tile's average over time, and each frame's level: the average of its tiles, by area.

    Values that are not finite are left out of both. Channels share one level, but if they are the
    Bayer `colors`, each has its own.
    """

    def __init__(
        self, edges: tuple[Array, Array], colors: Sequence[str] = (), is_masked: bool = False
    ) -> None:
        self.edges = edges  # The pixel positions where rows and columns of tiles meet
        self.colors, self._is_masked = colors, is_masked
        self._areas = np.outer(*map(np.diff, edges)).astype(np.float64)
        self._sums: Array = np.zeros(())
        self._counts: Array = np.zeros(())
        self.levels = Traces()
        # For each trace that has had a level, its lowest and highest, with their frames' numbers.
        self.ends: dict[int, tuple[tuple[float, int], tuple[float, int]]] = {}

    @property
    def count(self) -> int:
        return self.levels.count

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, numbers: Sequence[int], times: Array, tiles: Array) -> None:
        is_finite = np.isfinite(tiles)
        values = np.where(is_finite, tiles, 0)
        self._sums = self._sums + values.sum(0, dtype=np.float64)
        self._counts = self._counts + is_finite.sum(0)
        by_trace = len(values), len(self.colors) or 1, -1, *self._areas.shape
        total, area = (
            np.einsum("tkcij,ij->tk", each.reshape(by_trace), self._areas)
            for each in (values, is_finite)
        )
        self.levels.add(numbers, times, levels := total / area)
        for trace, own in enumerate(levels.T):
            if not np.isnan(own).all():
                indices = int(np.nanargmin(own)), int(np.nanargmax(own))
                new = ((own[at], numbers[at]) for at in indices)
                ends, level = [*self.ends.get(trace, ()), *new], operator.itemgetter(0)
                self.ends[trace] = min(ends, key=level), max(ends, key=level)

    @np.errstate(invalid="ignore")
    def average(self) -> Array:
        return self._sums / self._counts

    def level_name(self, stat: str) -> str:
        """Under a mask a tile still weighs its whole area, so the level is no mean of pixels."""
        return "brightness" if stat == "mean" and not self._is_masked else f"average tile {stat}"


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
    return text.columns(lines)


def report(frames: FrameFile, stat: str, measured: TileSummary) -> str:
    average = measured.average()
    rows = {
        "input": frames.name,
        "frames": f"{measured.count:,} of {text.shape_and_dtype(frames)}",
        "tiles": f"the {stat} of each, in {average.shape[-2]} rows and {average.shape[-1]} columns",
    }
    for trace, ends in sorted(measured.ends.items()):
        name = measured.level_name(stat)
        name += f" of {measured.colors[trace]}" if measured.colors else ""
        rows[name] = "from {} to {}".format(*(f"{text.number(v)} in frame {n}" for v, n in ends))
    is_sampled = average.shape[-2] > PRINTED_ROWS or average.shape[-1] > PRINTED_COLS
    which = "Some tiles" if is_sampled else "Tiles"
    grids = [
        f"{which} of {color}, averaged over time:\n{_grid(tiles)}"
        for color, tiles in zip(measured.colors, average, strict=False)
    ]
    over = "time and channels" if average.ndim > 2 else "time"
    grids = grids or [f"{which}, averaged over {over}:\n{_grid(as_plane(average))}"]
    extremes = text.table(text.extremes(average, colors=measured.colors))
    return "\n\n".join([text.table(rows), *grids, f"Of all tiles, averaged over time:\n{extremes}"])

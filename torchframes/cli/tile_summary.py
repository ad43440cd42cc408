"""Condenses any number of tile results in memory that does not grow, and describes them."""

import math
from collections.abc import Sequence

import numpy as np

from .. import FrameFile
from . import text
from .preview import as_plane
from .text import Array

PRINTED_ROWS, PRINTED_COLS = 8, 8
MAX_POINTS = 2048  # With more frames than this, each point of the curve stands for several
# A point is a row of seven columns: its number of frames, the sums of their numbers and of their
# times, how many have a level, and the sum, lowest and highest of those levels. To merge points,
# each column is reduced with its function here.
_COMBINE = (np.add, np.add, np.add, np.add, np.add, np.fmin, np.fmax)


def _combined(points: Array, groups: Array) -> Array:
    """Merge each run of points that have the same number in `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    columns = zip(_COMBINE, points.T, strict=True)
    return np.stack([combine.reduceat(column, starts) for combine, column in columns], 1)


class TileSummary:
    """Each tile's average over time, and each frame's level: the average of its tiles, by area.

    Values that are not finite are left out of both.
    """

    def __init__(self, edges: tuple[Array, Array]) -> None:
        self.edges = edges  # The pixel positions where rows and columns of tiles meet
        self._areas = np.outer(*map(np.diff, edges)).astype(np.float64)
        self._sums: Array = np.zeros(())
        self._counts: Array = np.zeros(())
        self._points: Array = np.empty((0, len(_COMBINE)))
        self._point_frames = 1
        self.count = 0
        self.lowest: tuple[float, int] | None = None  # a level, and its frame's number
        self.highest: tuple[float, int] | None = None

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, numbers: Sequence[int], times: Array, tiles: Array) -> None:
        is_finite = np.isfinite(tiles)
        values = np.where(is_finite, tiles, 0)
        self._sums = self._sums + values.sum(0, dtype=np.float64)
        self._counts = self._counts + is_finite.sum(0)
        by_channel = len(values), -1, *self._areas.shape
        total, area = (
            np.einsum("tcij,ij->t", each.reshape(by_channel), self._areas)
            for each in (values, is_finite)
        )
        self._add_levels(numbers, times, total / area)

    def _add_levels(self, numbers: Sequence[int], times: Array, levels: Array) -> None:
        known = ~np.isnan(levels)
        if known.any():
            low, high = int(np.nanargmin(levels)), int(np.nanargmax(levels))
            if self.lowest is None or levels[low] < self.lowest[0]:
                self.lowest = levels[low], numbers[low]
            if self.highest is None or levels[high] > self.highest[0]:
                self.highest = levels[high], numbers[high]

        old = np.arange(len(self._points)) * self._point_frames
        firsts = np.concatenate([old, self.count + np.arange(len(levels))])
        self.count += len(levels)
        while self.count > MAX_POINTS * self._point_frames:
            self._point_frames *= 2
        counted = np.array(numbers)
        sums = np.ones(len(levels)), counted, times, known, np.where(known, levels, 0)
        points = np.concatenate([self._points, np.stack([*sums, levels, levels], 1)])
        self._points = _combined(points, firsts // self._point_frames)

    @np.errstate(invalid="ignore")
    def average(self) -> Array:
        return self._sums / self._counts

    @np.errstate(invalid="ignore")
    def curve(self) -> tuple[Array, Array, Array, Array, Array]:
        """Each point's frame number and time, and the mean, lowest and highest of its levels."""
        frames, numbers, times, known, total, low, high = self._points.T
        return (numbers / frames).astype(int), times / frames, total / known, low, high


def level_name(stat: str) -> str:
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


def report(frames: FrameFile, stat: str, measured: TileSummary) -> str:
    average = measured.average()
    rows = {
        "input": frames.name,
        "frames": f"{measured.count:,} of {text.shape_and_dtype(frames)}",
        "tiles": f"the {stat} of each, in {average.shape[-2]} rows and {average.shape[-1]} columns",
    }
    if measured.lowest and measured.highest:
        ends = (f"{text.number(v)} in frame {n}" for v, n in (measured.lowest, measured.highest))
        rows[level_name(stat)] = "from {} to {}".format(*ends)
    is_sampled = average.shape[-2] > PRINTED_ROWS or average.shape[-1] > PRINTED_COLS
    heading = f"{'Some tiles' if is_sampled else 'Tiles'}, averaged over time"
    heading += " and channels:" if average.ndim > 2 else ":"
    extremes = "Of all tiles, averaged over time:\n" + text.table(text.extremes(average))
    return "\n\n".join([text.table(rows), f"{heading}\n{_grid(as_plane(average))}", extremes])

"""Condenses any number of tile results for a summary or a plot, in memory that does not grow."""

import numpy as np

from .text import Array
from .tile_plot import TimeCurve

MAX_POINTS = 2048  # With more frames than this, each point of the curve stands for several
# A point is a row of seven columns: its number of frames, the sums of their numbers and of their
# times, how many have a level, and the sum, lowest and highest of those levels. These merge points.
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
        self._areas = np.outer(*map(np.diff, edges)).astype(np.float64)
        self._sums: Array = np.zeros(())
        self._counts: Array = np.zeros(())
        self._points: Array = np.empty((0, len(_COMBINE)))
        self._point_frames = 1
        self.count = 0
        self.lowest: tuple[float, int] | None = None  # a level, and its frame's number
        self.highest: tuple[float, int] | None = None

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, numbers: range, times: Array, tiles: Array) -> None:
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

    def _add_levels(self, numbers: range, times: Array, levels: Array) -> None:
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
        counted = np.arange(numbers.start, numbers.stop, numbers.step)
        sums = np.ones(len(levels)), counted, times, known, np.where(known, levels, 0)
        points = np.concatenate([self._points, np.stack([*sums, levels, levels], 1)])
        self._points = _combined(points, firsts // self._point_frames)

    @np.errstate(invalid="ignore")
    def average(self) -> Array:
        return self._sums / self._counts

    @np.errstate(invalid="ignore")
    def curve(self, label: str) -> TimeCurve:
        frames, numbers, times, known, total, low, high = self._points.T
        if np.isnan(times).any():
            return TimeCurve(
                (numbers / frames).astype(int), total / known, low, high, "frame", label
            )
        return TimeCurve(times / frames, total / known, low, high, "time (s)", label)

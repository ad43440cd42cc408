"""Follows some values over any number of frames, in memory that does not grow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .text import Array

MAX_POINTS = 2048  # With more frames than this, each point of a curve stands for several
# A point is seven rows, with a column for each trace: its number of frames, the sums of their
# numbers and of their times, how many have a value, and the sum, lowest and highest of those
# values. To merge points, each row is reduced with its function here.
_COMBINE = (np.add, np.add, np.add, np.add, np.add, np.fmin, np.fmax)


class Curves(NamedTuple):
    """Each point's frame number and time, and `(points, traces)` of its frames' values."""

    numbers: Array
    times: Array
    mean: Array
    low: Array
    high: Array


def _combined(points: Array, groups: Array) -> list[Array]:
    """Merge each run of points that have the same number in `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    rows = zip(_COMBINE, points.swapaxes(0, 1), strict=True)
    return list(np.stack([combine.reduceat(row, starts) for combine, row in rows], 1))


class Traces:
    """Values that are not finite are left out, and counted for each trace in `not_finite`."""

    def __init__(self, most_points: int = MAX_POINTS) -> None:
        self._points: list[Array] = []
        self._most_points, self._point_frames = most_points, 1
        self.count = 0
        self.not_finite: Array = np.zeros((), np.int64)

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, numbers: Sequence[int], times: Array, values: Array) -> None:
        """`values` is `(frames, traces)`."""
        start, self.count = self.count, self.count + len(values)
        while self.count > self._most_points * self._point_frames:
            self._point_frames *= 2
            if self._points:
                self._points = _combined(np.stack(self._points), np.arange(len(self._points)) // 2)
        known = np.isfinite(values)
        self.not_finite = self.not_finite + (~known).sum(0)
        sums = 1.0, np.array(numbers)[:, None], times[:, None], known, np.where(known, values, 0)
        extremes = [np.where(known, values, np.nan)] * 2
        points = np.stack(np.broadcast_arrays(*sums, *extremes), 1)
        order = np.arange(start, self.count)
        if start % self._point_frames:  # the last point has room for more frames
            points, order = np.concatenate([[self._points.pop()], points]), np.r_[start, order]
        self._points += _combined(points, order // self._point_frames)

    @np.errstate(invalid="ignore")
    def curves(self) -> Curves:
        frames, numbers, times, known, total, low, high = np.stack(self._points, 1)
        return Curves(
            (numbers / frames)[:, 0].astype(int), (times / frames)[:, 0], total / known, low, high
        )

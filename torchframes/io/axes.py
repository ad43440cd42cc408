"""Which axes of a stored array are time, channels, rows and columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .errors import FileError
from .reader import Array

Axis = int | str
Selection = Mapping[Any, int] | None
COLOR_COUNTS = (3, 4)


class Axes:
    """Cuts a stored array into `count` frames of `shape`.

    Args:
        labels: A letter for each axis, where the format has them. "S" is a pixel's samples.
        axis: The one that is time, by number, letter or name. Any others stay in each frame.
        select: An index for each axis to drop.
        layout: "HWC" if the last axis is channels, "CHW" if the third from last is, or "HW".
        is_planar: Whether the format's last two axes are rows and columns by convention.
        names: A name for each axis, in place of `labels`. Names of one letter each are labels too.

    Attributes:
        is_color: The file or `layout` says that a frame has three or four channels.
        may_be_channels_last: The last axis is taken as columns, but is as short as channels would
            be, and neither the file nor `layout` says which it is.
    """

    def __init__(
        self,
        name: str,
        stored: Sequence[int],
        labels: str = "",
        axis: Axis | None = None,
        select: Selection = None,
        layout: str | None = None,
        is_planar: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        names = [each or "" for each in names] if len(names) == len(stored) else ()
        if names and all(len(each) == 1 for each in names):
            labels = "".join(names).upper()
        self._names = [each.upper() for each in names or labels]
        self._name, self._stored, self._labels = name, tuple(map(int, stored)), labels
        self._fixed = self._selected(select)
        left = [d for d in range(len(self._stored)) if d not in self._fixed]
        asked = None if axis is None else self._number(axis, "axis")
        if asked is None and names and len(left) > 2:  # time is not taken for rows or columns
            asked = next((d for d in left[-2:] if self._names[d] in ("T", "TIME")), None)
        if asked in self._fixed:
            raise self._error(f"axis and select both name {axis!r}")
        left = [d for d in left if d != asked]
        # tifffile labels an axis Q when it knows nothing about it.
        is_stated = layout is not None or (bool(labels) and "Q" not in labels)
        self.may_be_channels_last = not is_stated and self._looks_channels_last(left)
        layout = self._layout("HW" if layout is None and is_planar else layout, left)
        if len(left) < len(layout):
            raise self._error(f"a frame needs {len(layout)} of them")
        outer, inner = left[: -len(layout)], left[-len(layout) :]
        self.time = self._find_time(outer) if asked is None else asked
        self._fixed |= {d: 0 for d in outer if self._stored[d] == 1 and d != self.time}
        kept = [d for d in outer if d != self.time and d not in self._fixed]
        self._is_interleaved = layout == "HWC"
        kept += [inner[2], *inner[:2]] if self._is_interleaved else inner
        self.shape = tuple(self._stored[d] for d in kept)
        self.count = 1 if self.time is None else self._stored[self.time]
        self.is_color = layout != "HW" and self.shape[-3] in COLOR_COUNTS

    def _looks_channels_last(self, left: list[int]) -> bool:
        if len(left) < 3 or self._labels.endswith("S"):
            return False
        rows, columns, channels = (self._stored[d] for d in left[-3:])
        return rows > 1 and channels <= max(COLOR_COUNTS) < columns

    def _label(self, d: int) -> str:
        is_unique = self._names and self._names[d] and self._names.count(self._names[d]) == 1
        return self._names[d] if is_unique else str(d)

    def _error(self, advice: str) -> FileError:
        axes = ", ".join(f"{self._label(d)}: {size}" for d, size in enumerate(self._stored))
        return FileError(self._name, f"its axes and their sizes are ({axes}); {advice}")

    def _number(self, axis: Axis, option: str) -> int:
        count = len(self._stored)
        if isinstance(axis, str) and self._names.count(axis.upper()) == 1:
            return self._names.index(axis.upper())
        if isinstance(axis, (int, np.integer)) and -count <= axis < count:
            return int(axis) % count
        raise self._error(f"{option} must name one of them, got {axis!r}")

    def _selected(self, select: Selection) -> dict[int, int]:
        if not isinstance(select, (Mapping, type(None))):
            raise self._error(f"select must map axes to indices, as {{0: 2}} does, got {select!r}")
        fixed = {self._number(axis, "select"): index for axis, index in (select or {}).items()}
        for d, index in fixed.items():
            size = self._stored[d]
            if not isinstance(index, (int, np.integer)) or not -size <= index < size:
                raise self._error(f"select needs an index below {size}, got {index!r}")
        return {d: int(index) % self._stored[d] for d, index in fixed.items()}

    def _layout(self, layout: str | None, left: list[int]) -> str:
        if layout is not None:
            if str(layout).strip().upper() not in ("HW", "HWC", "CHW"):
                raise self._error(f"layout must be HW, HWC or CHW, got {layout!r}")
            return layout.strip().upper()
        labels = "".join(self._labels[d] for d in left) if self._labels else ""
        if labels.endswith("S") or labels[-3:-1] == "YX":
            return "HWC"
        if "S" in labels[:-2]:
            return "CHW"
        if not labels and len(left) > 2 and self._stored[left[-1]] in COLOR_COUNTS:
            raise self._error("pass layout=HWC if the last is colour, or else layout=HW")
        return "HW"

    def _find_time(self, outer: list[int]) -> int | None:
        long = [d for d in outer if self._stored[d] > 1]
        if len(long) > 1:
            first, second = map(self._label, long[:2])
            raise self._error(
                f"several could be time, so pass axis={first} to keep the others in each frame, "
                f"or select an index of axis {second} to drop it"
            )
        return long[0] if long else None

    def index(self, frame: int) -> tuple[int | slice, ...]:
        """Where a frame is in the stored array. `arrange` what it picks."""
        fixed = self._fixed | ({} if self.time is None else {self.time: frame})
        return tuple(fixed.get(d, slice(None)) for d in range(len(self._stored)))

    def arrange(self, picked: Array) -> Array:
        return np.moveaxis(picked, -1, -3) if self._is_interleaved else picked

    def view(self, stored: Array) -> Array:
        """All the frames of an array, time first."""
        left = [d for d in range(len(self._stored)) if d not in self._fixed]
        picked = stored[tuple(self._fixed.get(d, slice(None)) for d in range(len(self._stored)))]
        frames = (
            picked[None] if self.time is None else np.moveaxis(picked, left.index(self.time), 0)
        )
        return self.arrange(frames)

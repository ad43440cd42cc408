"""Prints tile results as CSV, as they come."""

import math
from collections.abc import Sequence

import numpy as np

from ..io import OutputFile
from .text import Array


def _value_format(dtype: np.dtype[np.generic]) -> str:
    """Enough digits to read the same value back."""
    return "%d" if dtype.kind != "f" else "%r" if dtype.itemsize > 4 else "%.9g"


class TileCsvWriter:
    """One line a tile. A frame's lines are formatted in one call, which is what makes it fast."""

    def __init__(self, output: OutputFile) -> None:
        self._output = output
        self._line_ends: list[str] = []

    def _start(self, values: Array) -> None:
        *channels, rows, cols = values.shape[1:]
        shape = (math.prod(channels), rows, cols) if channels else (rows, cols)
        self._output.write(f"frame,time,{'channel,' * bool(channels)}row,col,value\n".encode())
        value = _value_format(values.dtype)
        ends = (f"{','.join(map(str, place))},{value}\n" for place in np.ndindex(shape))
        self._line_ends = ["", *ends]

    def add(self, numbers: Sequence[int], times: Array, tiles: Array) -> None:
        if not self._line_ends:
            self._start(tiles)
        for number, time, values in zip(numbers, times.tolist(), tiles, strict=True):
            lines = f"{number},{'' if math.isnan(time) else time},".join(self._line_ends)
            self._output.write((lines % tuple(values.ravel().tolist())).encode())

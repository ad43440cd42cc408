"""Tile results, written as they come."""

import math
from typing import NamedTuple

import numpy as np

from ..reader import Array
from .frames import NpyFrames
from .output import Output


class Block(NamedTuple):
    """The results of consecutive frames."""

    numbers: range  # in the file
    times: Array  # in seconds, or NaN
    values: Array  # (T, ..., rows, cols)


class NpyWriter:
    def __init__(self, output: Output) -> None:
        self._values = NpyFrames(output)

    def add(self, block: Block) -> None:
        self._values.add(block.values)

    def finish(self) -> None:
        self._values.finish()


def _value_format(dtype: np.dtype[np.generic]) -> str:
    """Enough digits to read the same value back."""
    return "%d" if dtype.kind != "f" else "%r" if dtype.itemsize > 4 else "%.9g"


class CsvWriter:
    """One line a tile. A frame's lines are formatted in one call, which is what makes it fast."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._line_ends: list[str] = []

    def _start(self, values: Array) -> None:
        *channels, rows, cols = values.shape[1:]
        shape = (math.prod(channels), rows, cols) if channels else (rows, cols)
        self._output.write(f"frame,time,{'channel,' * bool(channels)}row,col,value\n".encode())
        value = _value_format(values.dtype)
        ends = (f"{','.join(map(str, place))},{value}\n" for place in np.ndindex(shape))
        self._line_ends = ["", *ends]

    def add(self, block: Block) -> None:
        if not self._line_ends:
            self._start(block.values)
        for number, time, values in zip(
            block.numbers, block.times.tolist(), block.values, strict=True
        ):
            lines = f"{number},{'' if math.isnan(time) else time},".join(self._line_ends)
            self._output.write((lines % tuple(values.ravel().tolist())).encode())

    def finish(self) -> None:
        pass

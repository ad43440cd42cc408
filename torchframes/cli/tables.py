"""Writes each frame's results to a CSV or .npy file, as they come."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..io import OutputFile
from .text import Array

Keys = Mapping[str, Sequence[object]]


def _value_format(dtype: np.dtype[np.generic]) -> str:
    """Enough digits to read the same value back."""
    return "%d" if dtype.kind != "f" else "%r" if dtype.itemsize > 4 else "%.9g"


def channel_keys(frame_shape: Sequence[int]) -> Keys:
    return {"channel": range(math.prod(frame_shape[:-2]))} if len(frame_shape) > 2 else {}


class CsvWriter:
    """Each frame has a line for every combination of the `keys`, with a value in each of `columns`.

    A frame's lines are formatted in one call, which is what makes it fast.
    """

    def __init__(self, output: OutputFile, keys: Keys, columns: Sequence[str]) -> None:
        self._output, self._keys, self._columns = output, keys, columns
        self._line_ends: list[str] = []

    def _start(self, results: Array) -> None:
        self._output.write(f"{','.join(['frame', 'time', *self._keys, *self._columns])}\n".encode())
        values = [_value_format(results.dtype)] * len(self._columns)
        keys = itertools.product(*self._keys.values())
        self._line_ends = ["", *(f"{','.join([*map(str, key), *values])}\n" for key in keys)]

    def add(self, numbers: Sequence[int], times: Array, results: Array) -> None:
        if not self._line_ends:
            self._start(results)
        for number, time, values in zip(numbers, times.tolist(), results, strict=True):
            lines = f"{number},{'' if math.isnan(time) else time},".join(self._line_ends)
            self._output.write((lines % tuple(values.ravel().tolist())).encode())


class ArrayWriter:
    """A .npy file that grows. Unlike `FrameWriter`, it takes results that are not images."""

    def __init__(self, output: OutputFile) -> None:
        self._output, self._count = output, 0

    def add(self, numbers: Sequence[int], times: Array, results: Array) -> None:
        self._count += len(results)
        shape, header = (self._count, *results.shape[1:]), io.BytesIO()
        fields = {"descr": results.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self._output.seek(0)  # NumPy pads a header, so that the count does not change its length
        self._output.write(header.getvalue())
        self._output.seek(0, io.SEEK_END)
        self._output.write(np.ascontiguousarray(results).data)

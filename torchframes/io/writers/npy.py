"""Writes .npy files."""

import io

import numpy as np

from ..reader import Array
from .encoder import FrameEncoder


class NpyEncoder(FrameEncoder):
    def _write_header(self) -> None:
        """NumPy pads a header so that its length does not depend on the first dimension."""
        header = io.BytesIO()
        fields = {"descr": self._descr, "fortran_order": False, "shape": self._shape()}
        np.lib.format.write_array_header_1_0(header, fields)
        self._output.write(header.getvalue())

    def _start(self, frames: Array) -> None:
        self._descr = frames.dtype.str
        self._write_header()

    def _write(self, frames: Array) -> None:
        self._output.write(np.ascontiguousarray(frames).data)

    def finish(self) -> None:
        self._output.seek(0)
        self._write_header()


ENCODER = NpyEncoder

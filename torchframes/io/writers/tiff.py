"""Writes TIFF files."""

import numpy as np

from ..axes import COLOR_COUNTS
from ..reader import Array
from .encoder import FrameEncoder

CLASSIC_TIFF_BYTES = 2**32 - 2**25  # The reach of 32-bit offsets, less some room for headers
TIFF_PAGE_BYTES = 512  # An upper bound for the directory of one page


class TiffEncoder(FrameEncoder):
    module = "tifffile"

    def _start(self, frames: Array) -> None:
        import tifffile

        count = 1 if self._is_image else self._source and self._source.count
        pages = frames[0, ..., 0, 0].size
        most = (count or np.inf) * (frames[0].nbytes + pages * TIFF_PAGE_BYTES)
        self._tiff = tifffile.TiffWriter(self._output, bigtiff=most > CLASSIC_TIFF_BYTES)

    def _write(self, frames: Array) -> None:
        layout = {"photometric": "minisblack"}  # planes that are not colours become pages
        if self._is_color and frames.ndim > 3 and frames.shape[-3] in COLOR_COUNTS:
            layout = {"photometric": "rgb", "planarconfig": "separate"}
        for frame in frames:
            pixels = frame.astype(np.uint8) if frame.dtype == bool else frame
            self._tiff.write(pixels, contiguous=True, **layout)

    def finish(self) -> None:
        self._tiff.close()


ENCODER = TiffEncoder

"""Writes FITS files."""

import numpy as np

from ..fits import COLOR_AXIS, FRAME_AXIS
from ..reader import Array
from .encoder import FrameEncoder

FITS_BLOCK = 2880  # A FITS file is padded to a multiple of this many bytes


def _as_fits(pixels: Array) -> Array:
    wider = {"bool": "uint8", "float16": "float32"}  # FITS has neither
    return pixels.astype(wider.get(pixels.dtype.name, pixels.dtype), copy=False)


class FitsEncoder(FrameEncoder):
    """Astropy makes only the header, since its streaming needs the number of frames first."""

    module = "astropy.io.fits"

    def _write_header(self) -> None:
        self._header[f"NAXIS{len(self._shape())}"] = self._shape()[0]
        self._output.write(self._header.tostring().encode())

    def _start(self, frames: Array) -> None:
        from astropy.io import fits

        outline = np.broadcast_to(_as_fits(frames[..., :1, :1]).flat[0], self._shape())
        self._header = fits.PrimaryHDU(outline).header
        # Say what three planes are, or a reader could not tell colours from frames.
        if self._frame_shape[-3:-2] == (3,):
            self._header["CTYPE3"] = COLOR_AXIS if self._is_color else FRAME_AXIS
        if not self._is_image:
            self._header[f"CTYPE{outline.ndim}"] = FRAME_AXIS
        self._write_header()

    def _write(self, frames: Array) -> None:
        frames = _as_fits(frames)
        size = frames.itemsize
        # FITS integers are signed, except bytes. BZERO marks the other kind: flip its top bit.
        flip = np.array(("BZERO" in self._header) << 8 * size - 1, f"u{size}")
        for frame in frames:
            self._output.write((frame.view(f"u{size}") ^ flip).astype(f">u{size}", "C").data)

    def finish(self) -> None:
        self._output.write(bytes(-self._output.tell() % FITS_BLOCK))
        self._output.seek(0)
        self._write_header()


ENCODER = FitsEncoder

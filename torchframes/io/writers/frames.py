"""Frames with their exact values, written as they come."""

import io
from typing import Any, ClassVar

import numpy as np

from ..errors import FileError, require
from ..fits import FRAME_AXIS
from ..reader import Array, Reader
from .images import as_fits, as_tiff, fits_cards
from .output import Output

CLASSIC_TIFF_BYTES = 2**32 - 2**25  # that 32-bit offsets reach, less some for headers
TIFF_PAGE_BYTES = 512  # more than a page's directory takes
FITS_BLOCK = 2880


class FrameWriter:
    """`add` takes stacks. The file has no time axis if the `source` of the frames has only one."""

    module: ClassVar[str] = "numpy"

    def __init__(self, output: Output, source: Reader | None = None) -> None:
        self._output, self._source, self._count = output, source, 0
        self._is_color = source is not None and source.is_color

    @classmethod
    def check(cls, name: str, shape: tuple[int, ...], count: int | None) -> None:
        """Before any work. `count` is None where it is not certain."""
        require(cls.module, name)

    def _shape(self) -> tuple[int, ...]:
        is_image = self._source is not None and self._source.count == 1
        return self._frame_shape if is_image else (self._count, *self._frame_shape)

    def _start(self, frames: Array) -> None:
        pass

    def _write(self, frames: Array) -> None:
        raise NotImplementedError

    def add(self, frames: Array) -> None:
        if self._count == 0:
            self._frame_shape: tuple[int, ...] = frames.shape[1:]
            self._start(frames)
        self._write(frames)
        self._count += len(frames)

    def finish(self) -> None:
        pass


class NpyFrames(FrameWriter):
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


class TiffFrames(FrameWriter):
    module = "tifffile"

    def _start(self, frames: Array) -> None:
        import tifffile

        count, pages = self._source and self._source.count, frames[0, ..., 0, 0].size
        most = (count or np.inf) * (frames[0].nbytes + pages * TIFF_PAGE_BYTES)
        self._tiff = tifffile.TiffWriter(self._output, bigtiff=most > CLASSIC_TIFF_BYTES)

    def _write(self, frames: Array) -> None:
        for frame in frames:
            pixels, layout = as_tiff(frame, self._is_color)
            self._tiff.write(pixels, contiguous=True, **layout)

    def finish(self) -> None:
        self._tiff.close()


class FitsFrames(FrameWriter):
    """Of integers. Astropy's own streaming needs the number of frames first."""

    module = "astropy.io.fits"

    def _write_header(self) -> None:
        self._header[f"NAXIS{len(self._shape())}"] = self._shape()[0]
        self._output.write(self._header.tostring().encode())

    def _start(self, frames: Array) -> None:
        from astropy.io import fits

        outline = np.broadcast_to(as_fits(frames[..., :1, :1]).flat[0], self._shape())
        self._header = fits.PrimaryHDU(outline).header
        self._header.update(fits_cards(self._frame_shape, self._is_color))
        if outline.ndim == frames.ndim:  # or three frames could be taken for colours
            self._header[f"CTYPE{outline.ndim}"] = FRAME_AXIS
        self._write_header()

    def _write(self, frames: Array) -> None:
        size = frames.itemsize
        # FITS has one sign for each size. BZERO gives the other, by flipping the top bit.
        flip = np.array(("BZERO" in self._header) << 8 * size - 1, f"u{size}")
        for frame in frames:
            self._output.write((frame.view(f"u{size}") ^ flip).astype(f">u{size}", "C").data)

    def finish(self) -> None:
        self._output.write(bytes(-self._output.tell() % FITS_BLOCK))
        self._output.seek(0)
        self._write_header()


class PngFrame(FrameWriter):
    module = "PIL.Image"

    @classmethod
    def check(cls, name: str, shape: tuple[int, ...], count: int | None) -> None:
        super().check(name, shape, count)
        if (count or 0) > 1:
            raise FileError(
                name, "a PNG holds one frame; pick one with --start and --stop, or write a .tif"
            )
        if len(shape) > 3 or (len(shape) == 3 and shape[0] > 4):
            raise FileError(
                name,
                f"a PNG holds up to 4 channels, but a frame has the shape {shape}; write a .tif",
            )

    def _narrowed(self, frame: Array) -> Array:
        if frame.dtype == bool and frame.ndim == 2:
            return frame
        stored = np.iinfo(np.uint16 if frame.itemsize > 1 and frame.ndim == 2 else np.uint8)
        low, high = int(frame.min()), int(frame.max())
        if low < 0 or high > stored.max:
            raise FileError(
                self._output.name,
                f"a PNG of these frames holds values from 0 to {stored.max}, but they go from "
                f"{low} to {high}; write a .tif or .npy",
            )
        return frame.astype(stored.dtype)

    def _copy_palette(self, image: Any) -> None:
        from PIL import Image

        source = self._source
        if source is None or (source.format, source.pixel_format) != ("image", "P"):
            return
        if source.applies_palette:
            return
        with Image.open(source.path) as original:
            colors = original.getpalette() or []
            image.putpalette(colors + [0] * (3 * (image.getextrema()[1] + 1) - len(colors)))
            if "transparency" in original.info:
                image.info["transparency"] = original.info["transparency"]

    def _write(self, frames: Array) -> None:
        from PIL import Image

        self.check(self._output.name, frames.shape[1:], self._count + len(frames))
        planes = frames.reshape(-1, *frames.shape[-2:])
        pixels = self._narrowed(planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, -1))
        image, encoded = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
        if image.mode == "L":
            self._copy_palette(image)
        image.save(encoded, format="png")
        self._output.write(encoded.getvalue())


FRAME_FORMATS: dict[str, type[FrameWriter]] = {
    ".npy": NpyFrames,
    **dict.fromkeys((".tif", ".tiff"), TiffFrames),
    **dict.fromkeys((".fits", ".fit", ".fts"), FitsFrames),
    ".png": PngFrame,
}

"""`FrameWriter`, and an encoder for each format that it writes."""

import io
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..axes import COLOR_COUNTS
from ..errors import FileError, require
from ..fits import COLOR_AXIS, FRAME_AXIS
from ..reader import Array, Reader
from .output import OutputFile

CLASSIC_TIFF_BYTES = 2**32 - 2**25  # The reach of 32-bit offsets, less some room for headers
TIFF_PAGE_BYTES = 512  # An upper bound for the directory of one page
FITS_BLOCK = 2880  # A FITS file is padded to a multiple of this many bytes


class FrameEncoder:
    """Writes one format. `source` is the reader of the file that the frames were made from."""

    module: ClassVar[str] = "numpy"  # The library that the format needs

    def __init__(
        self, output: OutputFile, source: Reader | None, is_image: bool, is_color: bool
    ) -> None:
        self._output, self._source = output, source
        self._is_image, self._is_color = is_image, is_color
        self.count = 0

    def check(self, shape: tuple[int, ...], count: int | None) -> None:
        """Refuse frames that the format cannot hold. `count` is None where it is not certain."""

    def _shape(self) -> tuple[int, ...]:
        return self._frame_shape if self._is_image else (self.count, *self._frame_shape)

    def _start(self, frames: Array) -> None:
        pass

    def _write(self, frames: Array) -> None:
        raise NotImplementedError

    def add(self, frames: Array) -> None:
        if self.count == 0:
            self._frame_shape: tuple[int, ...] = frames.shape[1:]
            self._start(frames)
        self._write(frames)
        self.count += len(frames)

    def finish(self) -> None:
        pass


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


class PngEncoder(FrameEncoder):
    module = "PIL.Image"

    def check(self, shape: tuple[int, ...], count: int | None) -> None:
        name = self._output.name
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
        """The same values in a dtype that PNG has."""
        if frame.dtype.kind == "f":
            raise FileError(self._output.name, "a PNG holds only integers; write a .tif or .npy")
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

        self.check(frames.shape[1:], self.count + len(frames))
        planes = frames.reshape(-1, *frames.shape[-2:])
        pixels = self._narrowed(planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, -1))
        image, encoded = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
        if image.mode == "L":
            self._copy_palette(image)
        image.save(encoded, format="png")
        self._output.write(encoded.getvalue())


ENCODERS: dict[str, type[FrameEncoder]] = {
    ".npy": NpyEncoder,
    **dict.fromkeys((".tif", ".tiff"), TiffEncoder),
    **dict.fromkeys((".fits", ".fit", ".fts"), FitsEncoder),
    ".png": PngEncoder,
}


class FrameWriter:
    """Writes frames with their exact values as they come, so that there may be any number.

    The output's extension picks the format: .npy, .tif, .fits or, for one frame of integers, .png.
    TIFF and FITS store bool as uint8, and FITS stores float16 as float32.

    Args:
        output: An open `OutputFile`.
        like: The result of `open_frames` that the frames are made from, one for one. It gives the
            defaults below and a PNG's palette, and lets frames that cannot fit be refused at once.
        is_image: There is one frame, and the file gets no time axis.
        is_color: Three or four channels are colours, and are marked so in TIFF and FITS.

    Raises:
        FileError: The extension is unknown, or the format cannot hold the frames.
        ImportError: The format needs `pip install 'torchframes[io]'`.

    Example:
        >>> import pathlib, tempfile, torch, torchframes
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "frames.npy")
        ...     with torchframes.io.OutputFile(path) as output:
        ...         writer = torchframes.io.FrameWriter(output)
        ...         writer.add(torch.zeros(5, 6, 8))
        ...         writer.finish()
        ...     len(torchframes.open_frames(path))
        5
    """

    def __init__(
        self,
        output: OutputFile,
        like: Any = None,
        *,
        is_image: bool | None = None,
        is_color: bool | None = None,
    ) -> None:
        self._name = name = output.name
        encoder = next((e for end, e in ENCODERS.items() if name.lower().endswith(end)), None)
        if encoder is None:
            raise FileError(name, f"the output must end in one of {', '.join(ENCODERS)}")
        require(encoder.module, name)
        source: Reader | None = None if like is None else like._reader
        if is_image is None:
            is_image = source is not None and source.count == 1
        if is_color is None:
            is_color = like is not None and like.is_color
        self._encoder, self._is_image = encoder(output, source, is_image, is_color), is_image
        self._spec: tuple[tuple[int, ...], np.dtype[Any]] | None = None
        if source is not None:
            self._encoder.check(like.shape, like.estimated_length if source.count else None)

    def add(self, frames: Tensor | Array) -> None:
        """Append a `(T, ..., H, W)` tensor or array. All frames need one shape and dtype."""
        array = frames.numpy(force=True) if isinstance(frames, Tensor) else np.asarray(frames)
        if array.ndim < 3 or array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
            raise ValueError(
                f"frames must be real numbers of the shape (T, ..., H, W), got {array.dtype} of "
                f"{array.shape}; pass one frame as frame[None]"
            )
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        spec = array.shape[1:], array.dtype
        if self._spec not in (None, spec):
            raise ValueError(
                f"frames have the shape and dtype {spec}, but earlier had {self._spec}"
            )
        if self._is_image and self._encoder.count + len(array) > 1:
            raise ValueError("an image has one frame; pass is_image=False to write more")
        if len(array):
            self._spec = spec
            self._encoder.add(array)

    def finish(self) -> None:
        """Complete the file. Call it once, after the last `add` and before the output closes."""
        if self._spec is None:
            raise FileError(self._name, "there are no frames to write")
        self._encoder.finish()

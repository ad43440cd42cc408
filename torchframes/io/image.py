"""Single images and animations, through Pillow."""

import contextlib
import math
import mmap
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .errors import require
from .palettes import is_gray, needs_lookup
from .reader import Array, Frame, Reader

FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "GIF")
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values that swap the sides
PNG_DEPTH_AT = 24
GIF_END, JPEG_END = b";", b"\xff\xd9"
BINARY_PNM, TEXT_PNM = (b"P5", b"P6"), (b"P2", b"P3")


class ImageReader(Reader):
    format, kind = "image", "an image"

    def __init__(self, path: Path, max_frame_bytes: int, *, palette: str | None = None) -> None:
        super().__init__(path, max_frame_bytes)
        with self.path.open("rb") as file:
            self._head = file.read(PNG_DEPTH_AT + 1)
        with self._opened() as image:
            self._format, (width, height) = image.format, image.size
            self._check_end(image)
            self.check_size((height, width), 1)
            self.count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            self.pixel_format, self.details["image"] = image.mode, image.format
            channels, dtype = self._find_samples(image)
            if image.mode == "P" and self.count == 1:
                channels = self._settle_palette(image, palette)
            self.is_color = channels > 1 and image.mode != "CMYK"
            self._is_photo = image.format in ("JPEG", "MPO", "WEBP")
            if self._is_photo and image.getexif().get(ORIENTATION) in SIDEWAYS:
                height, width = width, height
        self.describe((channels, height, width) if channels > 1 else (height, width), dtype)

    def _check_end(self, image: Any) -> None:
        """Pillow shows as much of these as there is. It must have read only the header."""
        if image.format not in ("GIF", "JPEG", "MPO", "BMP"):
            return
        with mmap.mmap(image.fp.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if image.format == "BMP":
                codec, _, offset, layout = image.tile[0]
                self.check_holds(offset + image.height * layout[1] * (codec == "raw"))
            elif image.format == "GIF" and data[-1:] != GIF_END:
                raise self.error("truncated: it lacks the byte that ends a GIF")
            elif image.format != "GIF" and data.rfind(JPEG_END, image.fp.tell()) < 0:
                raise self.error("truncated: it lacks the marker that ends a JPEG")

    def _find_samples(self, image: Any) -> tuple[int, np.dtype[Any]]:
        """Pillow would cut deep colour to 8 bits, and stretch a PNM to its own range."""
        name = image.mode if self.count == 1 else "RGB"
        mode = require("PIL.ImageMode", self.name).getmode(name)
        channels, is_deep_png = len(mode.bands), image.format == "PNG" and self._head[-1] == 16
        self._is_deep_color = is_deep_png and channels > 1
        self._pnm_from = image.tile[0][2] if self._head[:2] in BINARY_PNM + TEXT_PNM else None
        if is_deep_png and self.count != 1:
            raise self.error("a 16-bit animation is not read as an image; pass format=video")
        if self._is_deep_color:
            return 2 if "LA" in image.tile[0][3] else channels, np.dtype("u2")
        if self._pnm_from is None:
            return channels, np.dtype(mode.typestr)
        codec, *_, arguments = image.tile[0]
        is_deep = image.mode == "I" if codec == "raw" else arguments[-1] > 255
        self.check_holds(self._pnm_from + image.height * image.width * channels * (1 + is_deep))
        return channels, np.dtype("u2" if is_deep else "u1")

    def _settle_palette(self, image: Any, palette: str | None) -> int:
        """Gives the number of channels. `image.getpalette` would decode the pixels."""
        order, data = image.palette.getdata()
        entries = np.frombuffer(data, np.uint8).reshape(-1, len(order))[:, :3]
        self.applies_palette = needs_lookup(self, entries, palette)
        return 3 if self.applies_palette and not is_gray(entries) else 1

    def _pnm_samples(self, start: int) -> Array:
        data, count = self.path.read_bytes()[start:], math.prod(self.shape)
        if self._head[:2] in TEXT_PNM:
            words = re.sub(rb"#.*", b"", data).split()
            samples, extra = (
                np.array(list(map(int, words[:count])), self.dtype),
                bool(words[count:]),
            )
        else:
            samples = np.frombuffer(data, self.dtype.newbyteorder(">"), count)
            extra = bool(data[samples.nbytes :].strip())
        if extra:
            raise self.error("damaged, or it holds several images: more follows the first")
        return samples.reshape(*self.shape[-2:], *self.shape[:-2])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        pillow = require("PIL.Image", self.name)
        try:
            image = pillow.open(self.path, formats=FORMATS)
        except pillow.UnidentifiedImageError:
            raise self.error("damaged, or not a PNG, JPEG, BMP, WebP, PNM or GIF image") from None
        except pillow.DecompressionBombError as error:
            raise self.error(f"too large for PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
        with image:
            yield image

    def _decode(self, image: Any) -> Array:
        """With the channels last."""
        if self._is_deep_color:
            deep: Array = require("imagecodecs", self.name).png_decode(self.path.read_bytes())
            return deep[..., : self.shape[0]]  # a transparent colour adds a channel
        if self._pnm_from is not None:
            return self._pnm_samples(self._pnm_from)
        if self.applies_palette:  # Pillow warns if a palette with transparency goes straight to RGB
            colors = np.asarray(image.convert("RGBA"))
            return colors[..., :3] if self.is_color else colors[..., 0]
        if self._is_photo and image.getexif().get(ORIENTATION, 1) != 1:
            image = require("PIL.ImageOps", self.name).exif_transpose(image)
        pixels = np.asarray(image if self.count == 1 else image.convert("RGB"))
        return (
            pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels
        )  # Pillow's true is 255

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if self._format == "PNG":  # decoding skips the checksums
            with self._opened() as image:
                image.verify()
        with self._opened() as image:
            for number in numbers:
                image.seek(number)
                pixels = self._decode(image)
                yield Frame(np.moveaxis(pixels, -1, 0) if pixels.ndim == 3 else pixels)


READER = ImageReader

"""Single images and animations, through Pillow."""

import math
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .errors import require
from .palettes import is_gray, needs_lookup
from .reader import Array, Frame, Reader

FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "GIF")
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values that swap the sides
JPEG_END = b"\xff\xd9"


class ImageReader(Reader):
    format, kind = "image", "an image"

    def __init__(self, path: Path, max_frame_bytes: int, *, palette: str | None = None) -> None:
        super().__init__(path, max_frame_bytes)
        with self._open() as image:
            width, height = image.size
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

    def _open(self) -> Any:
        pillow = require("PIL.Image", self.name)
        try:
            return pillow.open(self.path, formats=FORMATS)
        except pillow.DecompressionBombError as error:
            raise self.error(f"too large for PIL.Image.MAX_IMAGE_PIXELS: {error}") from None

    def _find_samples(self, image: Any) -> tuple[int, np.dtype[Any]]:
        """Pillow would cut deep colour to 8 bits, and stretch a PNM to its own range."""
        name = image.mode if self.count == 1 else "RGB"
        mode = require("PIL.ImageMode", self.name).getmode(name)
        channels, is_deep_png = len(mode.bands), image.format == "PNG" and "16" in image.tile[0][3]
        self._is_deep_color = is_deep_png and channels > 1
        self._is_pnm = image.format == "PPM" and image.mode in ("L", "I", "RGB")
        if is_deep_png and self.count != 1:
            raise self.error("a 16-bit animation is not read as an image; pass format=video")
        if self._is_deep_color:
            return 2 if "LA" in image.tile[0][3] else channels, np.dtype("u2")
        if self._is_pnm:
            codec, *_, arguments = image.tile[0]
            is_deep = image.mode == "I" if codec == "raw" else arguments[-1] > 255
            return channels, np.dtype("u2" if is_deep else "u1")
        return channels, np.dtype(mode.typestr)

    def _settle_palette(self, image: Any, palette: str | None) -> int:
        """Gives the number of channels. `image.getpalette` would decode the pixels."""
        order, data = image.palette.getdata()
        entries = np.frombuffer(data, np.uint8).reshape(-1, len(order))[:, :3]
        self.applies_palette = needs_lookup(self, entries, palette)
        return 3 if self.applies_palette and not is_gray(entries) else 1

    def _pnm_samples(self, image: Any) -> Array:
        codec, _, offset, _ = image.tile[0]
        data, count = self.path.read_bytes()[offset:], math.prod(self.shape)
        if codec == "ppm_plain":  # the samples are text, among comments
            samples = np.array(re.sub(rb"#.*", b"", data).split(), self.dtype)
        else:
            samples = np.frombuffer(data, self.dtype.newbyteorder(">"), count)
            if data[samples.nbytes :].strip():
                raise self.error("damaged, or it holds several images: more follows the first")
        return samples.reshape(*self.shape[-2:], *self.shape[:-2])

    def _decode(self, image: Any) -> Array:
        """With the channels last."""
        if self._is_deep_color:
            deep: Array = require("imagecodecs", self.name).png_decode(self.path.read_bytes())
            return deep[..., : self.shape[0]]  # a transparent colour adds a channel
        if self._is_pnm:
            return self._pnm_samples(image)
        if self.applies_palette:  # Pillow warns if a palette with transparency goes straight to RGB
            colors = np.asarray(image.convert("RGBA"))
            return colors[..., :3] if self.is_color else colors[..., 0]
        if self._is_photo and image.getexif().get(ORIENTATION, 1) != 1:
            image = require("PIL.ImageOps", self.name).exif_transpose(image)
        pixels = np.asarray(image if self.count == 1 else image.convert("RGB"))
        # Pillow stores true as 255.
        return pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels

    def _check_whole(self, image: Any) -> None:
        """Decoding skips a PNG's checksums, and takes zeros for the rest of a JPEG."""
        if image.format == "PNG":
            with self._open() as spare:  # which cannot be decoded afterwards
                spare.verify()
        elif image.format in ("JPEG", "MPO") and JPEG_END not in image.fp.read():
            raise self.error("truncated: it lacks the marker that ends a JPEG")

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        with self._open() as image:
            self._check_whole(image)
            for number in numbers:
                image.seek(number)
                pixels = self._decode(image)
                yield Frame(np.moveaxis(pixels, -1, 0) if pixels.ndim == 3 else pixels)


READER = ImageReader

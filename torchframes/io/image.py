"""Single images and animations, through Pillow."""

import contextlib
import math
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .errors import require
from .reader import Array, Frame, Reader

FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "GIF")
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values that swap the sides
PNG_DEPTH_AT = 24
GIF_END = b";"


class ImageReader(Reader):
    format, kind = "image", "an image"

    def __init__(self, path: Path, max_frame_bytes: int) -> None:
        super().__init__(path, max_frame_bytes)
        with self.path.open("rb") as file:
            head = file.read(PNG_DEPTH_AT + 1)
            file.seek(-1, os.SEEK_END)
            last = file.read()
        with self._opened() as image:
            self._format, (width, height) = image.format, image.size
            if image.format == "GIF" and last != GIF_END:
                raise self.error("truncated: it lacks the byte that ends a GIF")
            self.check_size((height, width), 1)
            self.count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            self.pixel_format, self.details["image"] = image.mode, image.format
            mode = require("PIL.ImageMode", self.name).getmode(
                "RGB" if self.count > 1 else image.mode
            )
            channels, dtype = len(mode.bands), np.dtype(mode.typestr)

            # Pillow would cut these to 8 bits, or stretch them to its own range.
            self._is_deep_png = image.format == "PNG" and head[-1] == 16 and channels > 1
            self._is_deep_png &= self.count == 1
            self._plain_from = image.tile[0][2] if head[:2] in (b"P5", b"P6") else None
            if self._is_deep_png:
                channels, dtype = 2 if "LA" in image.tile[0][3] else channels, np.dtype("u2")
            if self._plain_from is not None:
                codec, *_, arguments = image.tile[0]
                is_deep = arguments[-1] > 255 if codec == "ppm" else image.mode == "I"
                dtype = np.dtype("u2" if is_deep else "u1")
                self.check_holds(self._plain_from + height * width * channels * dtype.itemsize)
            elif image.format == "BMP" and image.tile[0][0] == "raw":
                self.check_holds(image.tile[0][2] + height * image.tile[0][3][1])

            self._is_photo = image.format in ("JPEG", "MPO", "WEBP")
            if self._is_photo and image.getexif().get(ORIENTATION) in SIDEWAYS:
                height, width = width, height
        self.describe((channels, height, width) if channels > 1 else (height, width), dtype)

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
        if self._is_deep_png:
            deep: Array = require("imagecodecs", self.name).png_decode(self.path.read_bytes())
            return deep[..., : self.shape[0]]  # a transparent colour adds a channel
        if self._plain_from is not None:
            stored = self.dtype.newbyteorder(">")
            samples = np.fromfile(self.path, stored, math.prod(self.shape), offset=self._plain_from)
            return samples.reshape(*self.shape[-2:], *self.shape[:-2])
        if self._is_photo and image.getexif().get(ORIENTATION, 1) != 1:
            image = require("PIL.ImageOps", self.name).exif_transpose(image)
        pixels = np.asarray(image if self.count == 1 else image.convert("RGB"))
        return (
            pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels
        )  # Pillow's true is 255

    def read(self, start: int, stop: int | None, step: int) -> Generator[Frame, None, None]:
        if self._format == "PNG":  # decoding skips the checksums
            with self._opened() as image:
                image.verify()
        with self._opened() as image:
            for number in range(self.count or 0)[start:stop:step]:
                image.seek(number)
                pixels = self._decode(image)
                yield Frame(np.moveaxis(pixels, -1, 0) if pixels.ndim == 3 else pixels)


READER = ImageReader

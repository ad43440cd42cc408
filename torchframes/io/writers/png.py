"""Writes one frame as a PNG file."""

import io
from typing import Any

import numpy as np

from ..errors import FileError
from ..reader import Array
from .encoder import FrameEncoder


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


ENCODER = PngEncoder

"""Headerless frames in a file, memory-mapped."""

import functools
import math
import numbers
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.arguments import at_least
from ..core.frames import as_frames
from ..core.interop import Encoding
from ..core.packings import PACKINGS
from ..core.raw_layout import (
    measure,
    packed_shape,
    parse_bytes,
    parse_options,
    parse_packing,
    parse_shape,
)
from .axes import COLOR_COUNTS
from .reader import Array, Frame, PlaneLayout, Reader, frames_from_map

SLOWEST, FASTEST = 1e-18, 1e18  # frames a second, so that every frame has a finite time
SIZING_OPTIONS = "shape, dtype, pitch, pixel_format, packing or offset"


class RawReader(Reader):
    format, kind = "raw", "raw frames"
    keeps_header = False

    def __init__(
        self,
        path: Any,
        max_frame_bytes: int,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
        pitch: int | None = None,
        pixel_format: str | None = None,
        layout: str | None = None,
        offset: int = 0,
        rate: float | None = None,
        packing: str | None = None,
    ) -> None:
        super().__init__(self._locate(path), max_frame_bytes)
        if shape is None:
            raise self.error("raw frames have no header, so pass their shape")
        try:
            self._layout, encoding, self._luma = parse_options(layout, dtype, pixel_format)
            self._stored_shape = pixel_shape = parse_shape(shape, self._layout, self._luma)
            if packing is not None:
                self.packing = parse_packing(packing, self._layout, encoding, self._luma)
                self.bit_depth = PACKINGS[self.packing].bit_depth
                self._stored_shape, encoding = packed_shape(pixel_shape, self.packing), None
            self._stored_dtype = _numpy_dtype(encoding or Encoding(torch.uint8))
            size = self._stored_dtype.itemsize
            self._extent = measure(self._stored_shape, self._layout, size, pitch, self._luma)
            self._offset = at_least(0, "offset", parse_bytes("offset", offset))
            self.rate = _as_rate(rate)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from None
        self.pixel_format = self._luma.name if self._luma else self.packing
        self.check_size(pixel_shape, 2 if self.packing else size)
        if (stored := self._extent.frame_bytes) > max_frame_bytes:
            raise self.error(
                f"with a pitch of {self._extent.pitch:,} and any chroma, a frame takes {stored:,} "
                f"bytes, but the limit is {max_frame_bytes:,}; raise max_frame_bytes if need be"
            )
        self.count = self._count()
        *rest, last = self._stored_shape
        self.describe((last, *rest) if self._layout == "HWC" else (*rest, last), self._stored_dtype)
        self.is_color = len(self.shape) > 2 and self.shape[-3] in COLOR_COUNTS
        if self._luma and self._luma.chroma != "none":
            options = {"shape": self._stored_shape, "pitch": pitch, "pixel_format": pixel_format}
            split = functools.partial(_split_planes, options)
            self.planes = PlaneLayout(stored, np.dtype("u1"), split, {})

    def _locate(self, path: Any) -> Path:
        return Path(path)

    def _count(self) -> int | None:
        size, each = self.path.stat().st_size - self._offset, self._extent.frame_bytes
        if size <= 0:
            raise self.error(f"an offset of {self._offset:,} bytes leaves no frames")
        if size % each:
            self.mark_cut(
                size // each,
                f"its {size:,} bytes do not divide into frames of {each:,}, but leave "
                f"{size % each:,}; or else {SIZING_OPTIONS} is wrong",
            )
        return size // each

    def settle_damage(self, skips: bool) -> None:
        if self.whole_count is not None and not skips:  # a wrong shape would garble every frame
            raise self.cut_error
        super().settle_damage(skips)

    def _cut(self, data: Array) -> Array:
        """`(T, frame_bytes)` bytes as frames."""
        rows, row_bytes, pitch, _ = self._extent
        padded = data[:, : rows * pitch].reshape(len(data), rows, pitch)
        samples: Any = padded[..., :row_bytes].view(self._stored_dtype)
        if self._luma is not None:
            samples = self._luma.luma_of_rows(samples, self._stored_shape[-1])
        frames: Array = samples.reshape(len(data), *self._stored_shape)
        return np.moveaxis(frames, -1, 1) if self._layout == "HWC" else frames

    def _mapped_bytes(self) -> Array:
        shape = self.count or 0, self._extent.frame_bytes
        self.check_holds(self._offset + math.prod(shape))
        return np.memmap(self.path, np.uint8, "r", self._offset, shape)

    def mapped(self) -> Array | None:
        return self._cut(self._mapped_bytes())

    def read_planes(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        return frames_from_map(self._mapped_bytes(), numbers)


def _split_planes(options: dict[str, Any], data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    flat = data.reshape(-1)
    return as_frames(flat, **options), as_frames(flat, plane="uv", **options)


def _numpy_dtype(encoding: Encoding) -> np.dtype[Any]:
    if encoding.dtype is torch.bfloat16:
        raise ValueError("dtype cannot be bfloat16; read uint16, and view the frames as bfloat16")
    native = np.dtype(str(encoding.dtype).removeprefix("torch."))
    return native.newbyteorder() if encoding.swapped else native


def _as_rate(rate: Any) -> float | None:
    if rate is None:
        return None
    number: Any = rate if isinstance(rate, numbers.Real) and not isinstance(rate, bool) else 0
    if not SLOWEST <= number <= FASTEST:
        raise ValueError(f"rate must be from {SLOWEST} to {FASTEST} frames a second, got {rate!r}")
    return float(rate)


READER = RawReader

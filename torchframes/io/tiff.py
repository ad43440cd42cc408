"""TIFF stacks: plain pages, ImageJ, OME and the other flavours that tifffile knows."""

import contextlib
import functools
import math
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .axes import Axes, Axis, Selection
from .datasets import Dataset, choose
from .errors import require
from .pieces import frames_from_planes
from .reader import Array, Frame, Reader
from .tiff_pages import Place, find_directories, raising_logged_errors
from .tiff_stacks import TiffStack, find_places, find_stacks

SECONDS = {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "µs": 1e-6, "us": 1e-6, "min": 60, "h": 3600}


def _find_rate(tiff: Any, label: str) -> float | None:
    """`label` is that of the axis that serves as time."""
    imagej = tiff.imagej_metadata or {}
    interval, unit = imagej.get("finterval"), imagej.get("tunit", "s")
    if tiff.is_ome:
        intervals = set(re.findall(r'\sTimeIncrement="([^"]*)', tiff.ome_metadata))
        interval = intervals.pop() if len(intervals) == 1 else None
        unit = [*re.findall(r'\sTimeIncrementUnit="([^"]*)', tiff.ome_metadata), "s"][0]
    with contextlib.suppress(ValueError, KeyError, ZeroDivisionError):
        if interval and label == "T":
            rate = 1 / (float(interval) * SECONDS[unit])
        else:
            rate = float(imagej["fps"])
        return rate if 0 < rate < math.inf else None
    return None


def _word(code: Any) -> str:
    return str(getattr(code, "name", code)).lower()


class TiffReader(Reader):
    format, kind = "tiff", "a TIFF file"

    def __init__(
        self,
        path: Path,
        max_frame_bytes: int,
        *,
        dataset: Dataset = None,
        axis: Axis | None = None,
        select: Selection = None,
        layout: str | None = None,
    ) -> None:
        super().__init__(path, max_frame_bytes)
        with raising_logged_errors(), self._open(0) as tiff:
            directories = find_directories(self, tiff)
            stacks = find_stacks(self, tiff, directories)
            entries = [stack.entry(number) for number, stack in enumerate(stacks)]
            is_plain = all(stack.series is None for stack in stacks)
            several = "its pages change in size or type" if is_plain else "it holds several series"
            chosen = choose(self, entries, dataset, several)
            stack = stacks[chosen]
            self._axes = Axes(self.name, stack.shape, stack.labels, axis, select, layout)
            self.describe_axes(self._axes, stack.page.dtype)
            self._outer, self._page_shape = self._split(stack)
            self._stored_dtype = self.dtype.newbyteorder(tiff.byteorder)
            places = find_places(self, tiff, directories, stack)
            self._places = np.fromiter(places, (np.int64, len(Place._fields)))
            self._take_notes(tiff, stack)
            if len(stacks) > 1:
                self.details["dataset"] = str(entries[chosen])

    def _open(self, file: int) -> Any:
        return require("tifffile", self.name).TiffFile(self.paths[file])

    def _split(self, stack: TiffStack) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes across pages, and those within one."""
        for d in range(len(stack.shape)):
            if math.prod(stack.shape[d:]) == stack.page.size:
                return stack.shape[:d], stack.shape[d:]
        raise self.error(f"its shape {stack.shape} is not made of its pages {stack.page.shape}")

    def _take_notes(self, tiff: Any, stack: TiffStack) -> None:
        page, time = stack.page, self._axes.time
        self.rate = None if time is None else _find_rate(tiff, stack.labels[time])
        self.pixel_format = f"{_word(page.photometric)}, {page.bitspersample}-bit"
        self.details["axes"] = f"{stack.labels} {stack.shape}"
        if page.compression != 1:
            self.details["compression"] = _word(page.compression)

    def mapped(self) -> Array | None:
        files, _, _, offsets = self._places.T
        page_bytes = math.prod(self._page_shape) * self.dtype.itemsize
        spacing = int(offsets[1] - offsets[0]) if len(offsets) > 1 else page_bytes
        is_even = spacing >= page_bytes and (np.diff(offsets) == spacing).all()
        if not is_even or not offsets[0] or files.any():
            return None
        span = int(offsets[-1] - offsets[0]) + page_bytes
        data = np.memmap(self.path, np.uint8, "r", int(offsets[0]), span)
        pages = np.lib.stride_tricks.as_strided(
            data, (len(offsets), page_bytes), (spacing, 1), subok=True, writeable=False
        )
        return self._axes.view(
            pages.view(self._stored_dtype).reshape(self._outer + self._page_shape)
        )

    def _decode(self, tiff: Any, place: Place) -> Array:
        if tiff.is_lsm:  # whose offsets tifffile repairs as it opens the file
            page = tiff.pages[place.number]
        else:
            tiff.filehandle.seek(place.directory)
            page = require("tifffile", self.name).TiffPage(tiff, place.number)
        if page.size != math.prod(self._page_shape) or page.dtype != self.dtype:
            raise self.error(
                f"its pages change in size or type: page {place.number} is {page.shape} "
                f"{page.dtype}, but the others are {self._page_shape} {self.dtype}"
            )
        pixels: Array = page.asarray()
        return pixels

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if self.mapped() is not None:
            yield from super().read_at(numbers)
            return
        with contextlib.ExitStack() as current:

            @functools.lru_cache(1)
            def opened(file: int) -> Any:
                current.close()
                return current.enter_context(self._open(file))

            def read_page(number: int) -> Array:
                place = Place(*self._places[number].tolist())
                with raising_logged_errors():
                    tiff = opened(place.file)
                    if not place.pixels:
                        return self._decode(tiff, place).reshape(self._page_shape)
                    tiff.filehandle.seek(place.pixels)
                    pixels: Array = tiff.filehandle.read_array(
                        self.dtype.newbyteorder(tiff.byteorder), math.prod(self._page_shape)
                    )
                    return pixels.reshape(self._page_shape)

            yield from frames_from_planes(self._axes, numbers, self._outer, read_page)


READER = TiffReader

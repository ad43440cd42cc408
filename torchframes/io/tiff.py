"""TIFF stacks: plain pages, ImageJ, OME, DNG and the other flavours that tifffile knows."""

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
from .pieces import check_piece, frames_from_planes
from .reader import Array, Frame, Reader
from .tiff_header import CFA, find_bayer, read_header
from .tiff_stacks import MOST_PLANNED, Place, TiffStack, TiffSurvey, find_break, raising_damage

# The values of Orientation that reverse the stored rows or columns, and that then swap the two.
TURNS = (3, 4, 6, 7), (2, 3, 7, 8), (5, 6, 7, 8)
MISSING = Place(-1, 0, 0, 0)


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
        with raising_damage() as logged, self._open(0) as tiff:
            survey = TiffSurvey(tiff, joins_batches=dataset is None)
            stacks, fault = survey.stacks, survey.fault
            if any(re.search("TiffTag 270|OME series raised", r.getMessage()) for r in logged):
                fault = fault or "truncated: its description breaks off"
                stacks = [] if select or axis is not None else stacks  # it had named the axes
            if fault and all(stack.is_aside for stack in stacks):
                raise self.error(fault)
            self.paths += map(Path, [*survey.files][1:])
            entries = [stack.entry(number) for number, stack in enumerate(stacks)]
            is_plain = not any(stack.name or stack.labels[0] not in "ISY" for stack in stacks)
            several = "its pages change in size or type" if is_plain else "it holds several series"
            stack = stacks[chosen := choose(self, entries, dataset, several)]
            self._outer, self._inner, page = stack.outer, stack.inner, stack.page
            self._stored_dtype = page.dtype.newbyteorder(tiff.byteorder)
            self._places = np.array([place or MISSING for place in stack.places] or [MISSING])
            # A mosaic stays as it lay on the sensor, so that its dark and flat frames fit it.
            orientation = page.photometric != CFA and page.tags.valueof("Orientation")
            self._turn = [orientation in values for values in TURNS]
            self._row_axis = page.axes.index("Y") - page.ndim
            shape = self._outer + self._turned(np.broadcast_to(False, stack.inner)).shape
            self._axes = Axes(self.name, shape, stack.labels, axis, select, layout)
            self.describe_axes(self._axes, self._settle_values(tiff, page))
            self._count_whole(fault, tiff.ome_metadata or "")
            self._take_notes(read_header(tiff, page, chosen), stack)
            if len(stacks) > 1:
                self.details["dataset"] = str(entries[chosen])

    def _open(self, file: int | Path) -> Any:
        path = self.paths[file] if isinstance(file, int) else file
        # tifffile guesses where the pages of a classic ScanImage file are, and loses the last.
        tiff = require("tifffile", self.name).TiffFile(path, is_scanimage=False)
        tiff.is_scanimage = tiff.is_bigtiff and tiff.pages and tiff.pages.first.is_scanimage
        return tiff

    def _settle_values(self, tiff: Any, page: Any) -> Any:
        """Gives the dtype. ImageJ adds 32,768 to signed pixels, and a DNG may compand its own."""
        line = [(tiff.imagej_metadata or {}).get(key) for key in ("cf", "c0", "c1")]
        self._is_offset = page.dtype == np.uint16 and line == [0, -32768, 1]
        table = page.tags.valueof("LinearizationTable")
        self._table = None if table is None else np.array(table, np.uint16)
        return np.int16 if self._is_offset else page.dtype if table is None else np.uint16

    def _count_whole(self, fault: str, xml: str) -> None:
        """The frames are those whose pages are all there. A gap between them counts as a cut."""
        planned, time = math.prod(self._outer), self._axes.time
        if planned > max(len(self._places), MOST_PLANNED):
            raise self.error(f"damaged: its metadata counts {planned:,} planes")
        held = np.pad(self._places[:, 0] >= 0, (0, planned - len(self._places)))
        if not held.all():  # tifffile passes over the cut files of an OME set
            for name in set(re.findall(r"FileName=[\"']([^\"']+)", xml)):
                fault = fault or self._find_cut(self.path.parent / name)
        index, grid = list(self._axes.index(0)[: len(self._outer)]), held.reshape(1, *self._outer)
        if time is not None and time < len(index):
            grid, index[time] = grid.swapaxes(0, time + 1), 0
        picked = grid[(slice(None), *index)].reshape(len(grid), -1)
        whole = np.broadcast_to(picked.all(1), self._axes.count)
        self._first = int(whole.argmax())  # the first files of an OME set may be elsewhere
        count = int(np.append(whole[self._first :], False).argmin())
        if not count or whole[self._first + count :].any():
            fault = fault or f"incomplete: of its {planned:,} planes, some are missing"
        if not count:
            raise self.error(fault)
        self.count = len(whole) - self._first if fault else count
        if fault:
            self.mark_cut(count, fault)
            self.cut_error = self.error(fault)  # which says itself whether it is a truncation
        elif count < len(whole):
            self.details["frames planned"] = str(len(whole))

    def _find_cut(self, path: Path) -> str:
        with contextlib.suppress(Exception), self._open(path) as tiff:
            if not find_break(tiff):
                return ""
        return f"truncated: {path.name} breaks off" if path.exists() else ""

    def _take_notes(self, header: dict[str, Any], stack: TiffStack) -> None:
        page, time = stack.page, self._axes.time
        kept = [d for d, at in enumerate(self._axes.index(0)) if isinstance(at, slice)]
        order = self._axes.arrange(np.broadcast_to(False, kept)).shape
        axes = "".join(stack.labels[d] for d in (time, *order) if d is not None)
        bits, playback = header.pop("significant_bits"), header.pop("playback_rate")
        if self._turn[2] and header["pixel_size"]:
            header["pixel_size"] = header["pixel_size"][::-1]
        self.header, self.bayer = {"axes": axes, **header}, find_bayer(page)
        if self.dtype.kind in "iu" and isinstance(page.bitspersample, int):
            self.bit_depth = bits or (page.bitspersample if self._table is None else 16)
        if time is not None:
            interval = header["frame_interval"] if axes[0] == "T" else None
            self.rate = 1 / interval if interval else playback
        self.pixel_format = f"{_word(page.photometric)}, {page.bitspersample}-bit"
        self.details["axes"] = f"{stack.labels} {stack.outer + stack.inner}"
        if page.compression != 1:
            self.details["compression"] = _word(page.compression)

    def _turned(self, pixels: Array) -> Array:
        y, (*flips, swaps) = self._row_axis, self._turn
        if any(flips):
            pixels = np.flip(pixels, tuple(y + d for d in (0, 1) if flips[d]))
        return pixels.swapaxes(y, y + 1) if swaps else pixels

    def mapped(self) -> Array | None:
        files, _, _, offsets, _ = self._places[: np.flatnonzero(self._places[:, 0] >= 0)[-1] + 1].T
        page_bytes = math.prod(self._inner) * self._stored_dtype.itemsize
        spacing = int(offsets[1] - offsets[0]) if len(offsets) > 1 else page_bytes
        is_even = spacing >= page_bytes and (np.diff(offsets) == spacing).all()
        is_converted = self._is_offset or self._table is not None
        if not is_even or not offsets[0] or files.any() or is_converted:
            return None
        span = int(offsets[-1] - offsets[0]) + page_bytes
        data = np.memmap(self.path, np.uint8, "r", int(offsets[0]), span)
        # This spans the pages that were planned, so it is cut to the whole frames below.
        pages = np.lib.stride_tricks.as_strided(
            data, (math.prod(self._outer), page_bytes), (spacing, 1), subok=True, writeable=False
        )
        stored = pages.view(self._stored_dtype).reshape(self._outer + self._inner)
        return self._axes.view(self._turned(stored))[: self.whole_count or self.count]

    def _read_page(self, tiff: Any, place: Place) -> Array:
        tiff.filehandle.seek(place.pixels or place.directory)
        if place.pixels:
            dtype = self._stored_dtype.newbyteorder(tiff.byteorder)
            return np.asarray(tiff.filehandle.read_array(dtype, math.prod(self._inner)))
        with raising_damage():
            parse = require("tifffile", self.name).TiffPage
            # tifffile repairs an LSM file's offsets as it opens it.
            page = tiff.pages[place.number] if tiff.is_lsm else parse(tiff, place.number)
            for shape in page.shape, page.chunks:
                check_piece(self, shape, self.dtype.itemsize)
            pixels: Array = page.asarray()[... if place.sample < 0 else place.sample]
        if (pixels.shape, pixels.dtype.name) != (self._inner, self._stored_dtype.name):
            raise self.error(f"page {place.number} changes to {pixels.shape} {pixels.dtype}")
        return pixels

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        if self.mapped() is not None:
            yield from super().read_at(numbers)
            return
        with contextlib.ExitStack() as current:

            @functools.lru_cache(1)
            def opened(file: int) -> Any:
                current.close()
                with raising_damage():
                    return current.enter_context(self._open(file))

            def read_plane(number: int) -> Array:
                place = Place(*self._places[number].tolist())
                pixels = self._read_page(opened(place.file), place).reshape(self._inner)
                if self._is_offset:
                    pixels = (pixels ^ np.uint16(0x8000)).view(np.int16)
                if self._table is not None:
                    pixels = self._table.take(pixels, mode="clip")
                return self._turned(pixels)

            stored = [number + self._first for number in numbers] if self._first else numbers
            yield from frames_from_planes(self._axes, stored, self._outer, read_plane)


READER = TiffReader

"""FITS files, from astronomy. Rows come in the order in which they are stored."""

import bisect
import contextlib
import math
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from .axes import Axes, Axis, Selection
from .cuts import check_counted, whole_part
from .datasets import Dataset, Entry, choose
from .errors import require
from .fits_cards import COLOR_AXIS, FRAME_AXIS, Scaling, bayer_of, card, is_bottom_up
from .flat import FlatArray, is_gzipped, open_unzipped
from .muting import muted
from .pieces import Index, check_piece, frames_from_chunks
from .reader import Array, Frame, Reader

BLOCK_BYTES = 2880  # Headers and data are padded to a multiple of this
SECTION_BYTES = 2**22  # Frames of tiles are fetched together, since each section has a fixed cost
DETAILS = {"OBJECT": "object", "DATE-OBS": "observed", "EXPTIME": "exposure", "BUNIT": "unit"}
TIME_AXES = ("TIME", "UTC", "TAI", "TT")


def _entry(number: int, unit: Any, primary: Any) -> Entry:
    """A nameless array with fewer axes than the primary one is a table of values for its frames."""
    name = str(card(unit.header, "EXTNAME", "" if number else "PRIMARY"))
    names = (name, f"{name},{card(unit.header, 'EXTVER', 1)}") if name else ()
    is_table = not name and len(unit.shape) < card(primary.header, "NAXIS", 0)
    is_candidate = not is_table and name.upper() not in ("THUMBNAIL", "PREVIEW")
    return Entry(number, f"{unit.shape} {Scaling.of(unit.header).dtype}", names, is_candidate)


def _first_keyword(file: IO[bytes]) -> bytes:
    """It also refuses more axes or columns than FITS allows, which astropy would count through."""
    head = file.read(BLOCK_BYTES)
    if found := re.match(rb"(?s)(?:SIMPLE|XTENSION).*?((?:NAXIS  |TFIELDS) = +\d{4,})", head):
        raise ValueError(found[1].decode())
    return head[:8]


class _TileTable:
    """Stands in for astropy's private table of tiles, and passes on whatever else it is asked.

    That one parses three cards to read each tile of a section, which takes longer than decoding.
    """

    def __init__(self, table: Any, file: IO[bytes], size: int) -> None:
        self._table, self._stream, self._most, self._theap = table, file, size, table._theap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def _get_raw_data(self, count: int, dtype: Any, offset: int) -> Array:
        self._stream.seek(offset)
        nbytes = min(int(count) * np.dtype(dtype).itemsize, self._most)
        return np.frombuffer(self._stream.read(nbytes), dtype, count)


class FitsReader(Reader):
    format, kind = "fits", "a FITS file"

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
        fits = require("astropy.io.fits", self.name)
        with open_unzipped(self.path) as file, muted("astropy"):
            units, size, cut = self._list_units(file)
            images = [
                _entry(number, unit, units[0])
                for number, unit in enumerate(units)
                if getattr(unit, "is_image", False) and len(unit.shape) > 1 and 0 not in unit.shape
            ]
            if cut and not images:
                raise self.error(f"truncated: {cut}")
            self._size = size
            self._number = int((entry := images[choose(self, images, dataset)]).key)
            unit, self.details["dataset"] = units[self._number], str(entry)
            self.header, self._scaling = unit.header, Scaling.of(unit.header)
            self._axes = self._find_axes(unit.shape, axis, select, layout)
            self.describe_axes(self._axes, self._scaling.dtype)
            offset, stored = unit.fileinfo()["datLoc"], self._scaling.stored
            self._stored = FlatArray(self.path, offset, unit.shape, stored, is_gzipped(self.path))
            self._tile = self._find_tile(unit) if isinstance(unit, fits.CompImageHDU) else None
            has_tail = size > offset + unit.fileinfo()["datSpan"]
            if cut and self._tile:
                self.mark_cut(self._count_readable(), cut)
            elif cut:
                self._stored = whole_part(self, self._stored, self._axes, size)
                if self.whole_count is None:
                    self.mark_cut(self._axes.count, cut)
            elif has_tail and unit is units[-1] and len(unit.shape) > 2 and not self._tile:
                check_counted(self, self._stored, size, BLOCK_BYTES)
            # Without INHERIT, only a primary HDU that has no data of its own describes the others.
            if self._number and card(self.header, "INHERIT", not units[0].size):
                self.header.extend(units[0].header, unique=True)
            self._take_notes()

    def _open(self, file: IO[bytes]) -> Any:
        """It takes a file, since a name might be taken as a URL."""
        fits = require("astropy.io.fits", self.name)
        return fits.open(file, memmap=False, do_not_scale_image_data=True, ignore_missing_end=True)

    def _list_units(self, file: IO[bytes]) -> tuple[list[Any], int, str | None]:
        """The HDUs, the unzipped size, and how the file is cut. astropy only warns of that."""
        units: list[Any] = []
        try:
            _first_keyword(file)
            file.seek(0)
            for unit in self._open(file):
                if min((unit.size, *getattr(unit, "shape", ()))) < 0:
                    raise ValueError(f"HDU {len(units)} has a negative size")
                units.append(unit)
                file.seek(end := unit.fileinfo()["datLoc"] + unit.fileinfo()["datSpan"])
                following = _first_keyword(file)
                if not (follows := following in (b"SIMPLE  ", b"XTENSION"[: len(following) or 8])):
                    break  # the end, or other bytes, which some programs append
        finally:  # This also names the fault of a gzipped file, and verifies its checksum.
            size = file.seek(0, os.SEEK_END)
        if size > end:
            return units, size, f"HDU {len(units)} has no whole header" if follows else None
        lacks_padding = end - size == -units[-1].size % BLOCK_BYTES  # some programs leave it out
        cut = f"its header needs {end:,} bytes, but it has {size:,}"
        return units, size, None if size == end or lacks_padding else cut

    def _find_axes(
        self, shape: tuple[int, ...], axis: Axis | None, select: Selection, layout: str | None
    ) -> Axes:
        """Colour cameras store red, green and blue as three planes, just like three frames."""
        third = len(shape) - 3
        has_three_planes = third >= 0 and shape[third] == 3
        kind = str(card(self.header, "CTYPE3")).upper() if has_three_planes else None
        if kind == COLOR_AXIS:
            return Axes(self.name, shape, "I" * third + "SYX", axis, select, layout)
        axes = Axes(self.name, shape, "", axis, select, layout, is_planar=True)
        is_guessed = axis is None and layout is None and axes.time == third
        if has_three_planes and is_guessed and kind not in (FRAME_AXIS, *TIME_AXES):
            raise self.error(
                "its three planes could be colours or frames; pass layout=CHW if they are red, "
                "green and blue, or else layout=HW"
            )
        return axes

    def _find_tile(self, unit: Any) -> tuple[int, ...]:
        shape, tile = unit.shape, tuple(map(int, map(min, unit.tile_shape, unit.shape)))
        needed = math.prod(-(-size // step) for size, step in zip(shape, tile, strict=True))
        if needed > unit.fileinfo()["datSpan"]:
            raise self.error(f"damaged: its header needs {needed:,} tiles, which it cannot hold")
        # astropy decodes all the tiles that a frame touches into one array.
        spans = zip(self._axes.index(0), shape, tile, strict=True)
        touched = tuple(size if isinstance(at, slice) else step for at, size, step in spans)
        check_piece(self, touched, self._scaling.stored.itemsize)
        self.details["compression"] = str(unit.compression_type)
        return tile

    def _count_readable(self) -> int:
        """Tiles vary in length, so only decoding tells which frames lie before a cut."""

        def fails(number: int) -> bool:
            with contextlib.suppress(Exception):
                return not list(self.read_at([number]))
            return True

        return bisect.bisect_left(range(self._axes.count), True, key=fails)

    def _take_notes(self) -> None:
        header, shape = self.header, self._stored.shape
        self.pixel_format = f"BITPIX {header['BITPIX']}"
        self.bit_depth = None if self.dtype.kind == "f" else 8 * self.dtype.itemsize
        if self.shape[-2:] == shape[-2:] and self._axes.index(0)[-2:] == (slice(None),) * 2:
            self.is_bottom_up = is_bottom_up(header)
            self.bayer = None if self.is_color else bayer_of(header, shape[-2])
        if self._axes.time is not None:
            n = len(shape) - self._axes.time
            is_time = str(card(header, f"CTYPE{n}")).upper() in TIME_AXES
            is_in_seconds = card(header, f"CUNIT{n}", "s") in ("s", "sec", "seconds")
            step = card(header, f"CDELT{n}")
            if is_time and is_in_seconds and isinstance(step, (int, float)) and step > 0:
                self.rate = 1 / step
        self.details |= {word: str(v) for key, word in DETAILS.items() if (v := card(header, key))}

    def mapped(self) -> Array | None:
        is_plain = self._tile is None and self._scaling.is_identity
        return self._stored.mapped(self._axes) if is_plain else None

    def _read_tiles(self, numbers: Sequence[int], tile: Any) -> Generator[Frame, None, None]:
        with open_unzipped(self.path) as file:
            with muted("astropy"):
                unit = self._open(file)[self._number]
                with contextlib.suppress(AttributeError):  # as in astropy 6, which is only slower
                    unit._bintable = _TileTable(unit._bintable, file, self._size)

            def fetch(index: Index) -> Array:
                with muted("astropy"):
                    block: Array = unit.section[index]
                return block

            if (
                isinstance(numbers, range)
                and numbers.step == 1
                and (time := self._axes.time) is not None
            ):
                group = tile[time] * math.prod(self.shape) * self.dtype.itemsize
                tile = (
                    *tile[:time],
                    tile[time] * max(1, SECTION_BYTES // group),
                    *tile[time + 1 :],
                )
            yield from frames_from_chunks(self._axes, numbers, tile, self.dtype.itemsize, fetch)

    def read_at(self, numbers: Sequence[int]) -> Generator[Frame, None, None]:
        with contextlib.closing(
            self._read_tiles(numbers, self._tile)
            if self._tile
            else self._stored.read(self._axes, numbers)
        ) as frames:
            for frame in frames:
                yield Frame(self._scaling.apply(frame.pixels))


READER = FitsReader

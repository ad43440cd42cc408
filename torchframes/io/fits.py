"""FITS files, from astronomy. Rows come in the order in which they are stored."""

import contextlib
import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from .axes import Axes, Axis, Selection
from .datasets import Dataset, choose
from .errors import require
from .fits_units import Unit, find_units, list_entries
from .flat import FlatArray, is_gzipped, open_unzipped
from .muting import muted
from .pieces import Index, check_piece, frames_from_chunks
from .reader import Array, Frame, Reader

DETAILS = {"OBJECT": "object", "DATE-OBS": "observed", "EXPTIME": "exposure", "BUNIT": "unit"}
# Values of CTYPE3, which says what the third axis is. The first two are also what we write.
COLOR_AXIS, FRAME_AXIS, TIME_AXES = "RGB", "FRAME", ("TIME", "UTC", "TAI", "TT")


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
        with muted("astropy"):
            images = [unit for unit in find_units(self) if unit.is_image]
            unit = images[choose(self, list_entries(images), dataset)]
            self._number, self._scaling = unit.number, unit.scaling
            self._axes = self._find_axes(unit, axis, select, layout)
            self.describe_axes(self._axes, self._scaling.dtype)
            self._tile = self._checked_tile(unit) if unit.is_tiled else None
            self._stored = FlatArray(
                self.path, unit.offset, unit.shape, self._scaling.stored, is_gzipped(self.path)
            )
            self.details["dataset"] = str(unit.entry)
            with contextlib.suppress(fits.VerifyError):  # a malformed card of no consequence
                self._take_notes(unit.header)

    def _find_axes(
        self, unit: Unit, axis: Axis | None, select: Selection, layout: str | None
    ) -> Axes:
        """Colour cameras store red, green and blue as three planes, just like three frames."""
        third = len(unit.shape) - 3
        has_three_planes = third >= 0 and unit.shape[third] == 3
        kind = str(unit.header.get("CTYPE3")).upper() if has_three_planes else None
        if kind == COLOR_AXIS:
            return Axes(self.name, unit.shape, "I" * third + "SYX", axis, select, layout)
        axes = Axes(self.name, unit.shape, "", axis, select, layout, is_planar=True)
        is_guessed = axis is None and layout is None and axes.time == third
        if has_three_planes and is_guessed and kind not in (FRAME_AXIS, *TIME_AXES):
            raise self.error(
                "its three planes could be colours or frames; pass layout=CHW if they are red, "
                "green and blue, or else layout=HW"
            )
        return axes

    def _checked_tile(self, unit: Unit) -> tuple[int, ...]:
        shape, tile = unit.shape, unit.tile
        needed = math.prod(-(-size // step) for size, step in zip(shape, tile, strict=True))
        if needed != (rows := unit.header["NAXIS2"]):
            raise self.error(f"damaged: its header needs {needed:,} tiles, but it has {rows:,}")
        # astropy decodes all the tiles that a frame touches into one array.
        spans = zip(self._axes.index(0), shape, tile, strict=True)
        touched = tuple(size if isinstance(at, slice) else step for at, size, step in spans)
        check_piece(self, touched, self._scaling.stored.itemsize)
        return tile

    def _take_notes(self, header: Any) -> None:
        self.pixel_format = f"BITPIX {header['ZBITPIX' if self._tile else 'BITPIX']}"
        if self._tile:
            self.details["compression"] = str(header.get("ZCMPTYPE"))
        if self._axes.time is not None:
            n = len(self._stored.shape) - self._axes.time
            is_time = str(header.get(f"CTYPE{n}")).upper() in TIME_AXES
            is_in_seconds = header.get(f"CUNIT{n}", "s") in ("s", "sec", "seconds")
            step = header.get(f"CDELT{n}")
            if is_time and is_in_seconds and isinstance(step, (int, float)) and step > 0:
                self.rate = 1 / step
        self.details |= {word: str(header[key]) for key, word in DETAILS.items() if header.get(key)}

    def mapped(self) -> Array | None:
        is_plain = self._tile is None and self._scaling.is_identity
        return self._stored.mapped(self._axes) if is_plain else None

    def _read_tiles(
        self, numbers: Sequence[int], tile: tuple[int, ...]
    ) -> Generator[Frame, None, None]:
        fits = require("astropy.io.fits", self.name)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open_unzipped(self.path))  # a name might be taken as a URL
            with muted("astropy"):
                units = fits.open(file, memmap=False, do_not_scale_image_data=True)
                section = stack.enter_context(units)[self._number].section

            def fetch(index: Index) -> Array:
                with muted("astropy"):
                    block: Array = section[index]
                return block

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

"""The header and data units (HDUs) of a FITS file.

`astropy.io.fits.open` takes a damaged header for the end of the file, so they are walked here.
"""

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from .datasets import Entry
from .errors import require
from .flat import open_unzipped, unzipped_size
from .reader import Array, Reader

BLOCK_BYTES, CARD_BYTES = 2880, 80
MOST_HEADER_BLOCKS = 10_000
STORED_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


class Scaling(NamedTuple):
    """What turns stored values into physical ones. The dtypes are those that astropy gives."""

    stored: np.dtype[Any]
    scale: float
    zero: float
    blank: int | None

    @property
    def is_identity(self) -> bool:
        return (self.scale, self.zero, self.blank) == (1, 0, None)

    @property
    def _flips_sign(self) -> bool:
        """FITS has no int8 and no wider unsigned integers, and stores them with an offset."""
        zero = -128 if self.stored.itemsize == 1 else 2 ** (8 * self.stored.itemsize - 1)
        return self.stored.kind != "f" and (self.scale, self.zero, self.blank) == (1, zero, None)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.is_identity or self.stored.kind == "f":
            return self.stored.newbyteorder("=")
        if self._flips_sign:
            return np.dtype("i1" if self.stored.itemsize == 1 else f"u{self.stored.itemsize}")
        return np.dtype(np.float32 if self.stored.itemsize <= 2 else np.float64)

    def apply(self, stored: Array) -> Array:
        if self.is_identity:
            return stored
        values = np.array(stored, self.dtype)
        if self._flips_sign:
            values ^= self.dtype.type(int(self.zero))
            return values
        with np.errstate(all="ignore"):
            values *= self.scale
            values += self.zero
        if self.blank is not None:
            values[stored == self.blank] = np.nan
        return values


class Unit(NamedTuple):
    number: int
    header: Any
    offset: int  # of its data

    @property
    def is_tiled(self) -> bool:
        return bool(self.header.get("XTENSION") == "BINTABLE" and self.header.get("ZIMAGE"))

    @property
    def shape(self) -> tuple[int, ...]:
        return _sizes(self.header, "ZNAXIS" if self.is_tiled else "NAXIS")

    @property
    def tile(self) -> tuple[int, ...]:
        row = (1,) * (len(self.shape) - 1) + self.shape[-1:]
        sizes = (self.header.get(f"ZTILE{len(row) - d}", size) for d, size in enumerate(row))
        return tuple(map(min, sizes, self.shape))

    @property
    def is_image(self) -> bool:
        has_pixels = self.is_tiled or self.header.get("XTENSION", "IMAGE") in ("IMAGE", "IUEIMAGE")
        return has_pixels and len(self.shape) > 1 and 0 not in self.shape

    @property
    def scaling(self) -> Scaling:
        stored = _stored_dtype(self.header, "ZBITPIX" if self.is_tiled else "BITPIX")
        scale, zero = self.header.get("BSCALE", 1), self.header.get("BZERO", 0)
        if not all(isinstance(value, (int, float)) for value in (scale, zero)):
            raise ValueError(f"BSCALE is {scale!r} and BZERO is {zero!r}")
        blank = self.header.get("BLANK", self.header.get("ZBLANK"))
        has_blank = isinstance(blank, int) and stored.kind != "f"
        return Scaling(stored, scale, zero, blank if has_blank else None)

    @property
    def entry(self) -> Entry:
        name = str(self.header.get("EXTNAME", "" if self.number else "PRIMARY"))
        names = (name, f"{name},{self.header.get('EXTVER', 1)}") if name else ()
        is_preview = name.upper() in ("THUMBNAIL", "PREVIEW")
        return Entry(self.number, f"{self.shape} {self.scaling.dtype}", names, not is_preview)


def list_entries(images: list[Unit]) -> list[Entry]:
    """Nameless arrays with fewer axes than the primary one are tables of values for its frames."""
    axes = len(images[0].shape) if images and images[0].number == 0 else 0
    return [
        image.entry._replace(is_candidate=False)
        if len(image.shape) < axes and not image.entry.names
        else image.entry
        for image in images
    ]


def _count(header: Any, key: str, default: int | None = None) -> int:
    value = header.get(key, default)
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{key} is {value!r}")
    return value


def _sizes(header: Any, key: str) -> tuple[int, ...]:
    return tuple(_count(header, f"{key}{n}") for n in range(_count(header, key), 0, -1))


def _stored_dtype(header: Any, key: str) -> np.dtype[Any]:
    if header.get(key) not in STORED_DTYPES:
        raise ValueError(f"{key} is {header.get(key)!r}")
    return np.dtype(STORED_DTYPES[header[key]])


def _data_bytes(header: Any) -> int:
    sizes = _sizes(header, "NAXIS")
    if header.get("GROUPS") is True and sizes[-1:] == (0,):
        sizes = sizes[:-1]
    values = _count(header, "PCOUNT", 0) + math.prod(sizes) if sizes else 0
    return _stored_dtype(header, "BITPIX").itemsize * max(_count(header, "GCOUNT", 1), 1) * values


def _header_blocks(reader: Reader, file: IO[bytes], block: bytes) -> Iterator[bytes]:
    for _ in range(MOST_HEADER_BLOCKS):
        if len(block) < BLOCK_BYTES:
            raise reader.error("truncated: it ends within a header")
        yield block
        keys = (block[start : start + 8] for start in range(0, BLOCK_BYTES, CARD_BYTES))
        if any(key.rstrip(b" \0") == b"END" for key in keys):
            return
        block = file.read(BLOCK_BYTES)
    raise ValueError("a header has no END")


def find_units(reader: Reader) -> list[Unit]:
    parse = require("astropy.io.fits", reader.name).Header.fromstring
    size = unzipped_size(reader.path)
    units: list[Unit] = []
    with open_unzipped(reader.path) as file:
        while block := file.read(BLOCK_BYTES):
            keyword = b"XTENSION" if units else b"SIMPLE"
            if not keyword.startswith(block[: len(keyword)]):
                if units and (len(block) < BLOCK_BYTES or not block.strip(b" \0")):
                    break  # filler, which some programs append
                raise ValueError(f"HDU {len(units)} does not start with {keyword.decode()}")
            header = parse(b"".join(_header_blocks(reader, file, block)).decode("latin-1"))
            units.append(Unit(len(units), header, file.tell()))
            end = file.tell() + _data_bytes(header)
            if end != size:  # some programs leave the last padding out
                end += -end % BLOCK_BYTES
            reader.check_holds(end, size)
            file.seek(end)
    return units

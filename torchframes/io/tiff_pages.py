"""Where the pages of a TIFF file are, and whether they are whole.

tifffile logs damage and goes on with what it has, and programs often turn its log off.
"""

import contextlib
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .muting import muted
from .pieces import check_piece
from .reader import Reader

# Tags that pixels do without, and pages that another program has added.
HARMLESS = ("invalid data type", "missing data ByteCounts tag", "invalid shaped series metadata")


class Place(NamedTuple):
    """Where a page is."""

    file: int  # among the reader's paths
    number: int
    directory: int  # the offset of its IFD
    pixels: int  # their offset if they are stored plainly, or else 0


@contextlib.contextmanager
def raising_logged_errors() -> Iterator[None]:
    with muted("tifffile") as records:
        yield
    for message in (record.getMessage() for record in records if record.levelname == "ERROR"):
        if not any(harmless in message for harmless in HARMLESS):
            raise ValueError(message.split("> ", 1)[-1])


def find_directories(reader: Reader, tiff: Any) -> list[int]:
    """The offsets of the IFDs, whose chain must come to its proper end."""
    form, file = tiff.tiff, tiff.filehandle

    def number(offset: int, code: str) -> int:
        reader.check_holds(offset + struct.calcsize(code), file.size, "its list of pages")
        file.seek(offset)
        return int(struct.unpack(code, file.read(struct.calcsize(code)))[0])

    found: dict[int, None] = {}
    offset = number(8 if tiff.is_bigtiff else 4, form.offsetformat)
    while offset:
        if offset in found:
            raise reader.error(f"damaged: page {len(found) - 1} leads back to an earlier one")
        found[offset] = None
        tags = number(offset, form.tagnoformat)
        offset = number(offset + form.tagnosize + tags * form.tagsize, form.offsetformat)
    return list(found)


def locate(reader: Reader, root: str, page: Any) -> Place:
    """Checks a `TiffPage` or `TiffFrame`, and adds its file to the reader's paths if not `root`."""
    key, file = page.keyframe, page.parent.filehandle
    offsets, counts = page.dataoffsets, page.databytecounts
    whose, number = f"page {page.index}", 0
    if file.path != root:
        whose, path = f"{whose} of {file.name}", Path(file.path)
        if path not in reader.paths:
            reader.paths.append(path)
        number = reader.paths.index(path)
    if not key.is_final:
        check_piece(reader, key.shape, key.dtype.itemsize)
        check_piece(reader, key.chunks, key.dtype.itemsize)
    is_packed = key.compression != 1 or key.is_subsampled or isinstance(key.bitspersample, tuple)
    least = 1 if is_packed else key.size * key.bitspersample // 8
    pieces = 1 if key.is_final else math.prod(key.chunked)
    if min(len(offsets), len(counts)) < pieces or 0 in (*offsets, *counts) or sum(counts) < least:
        raise reader.error(f"damaged: {whose} lacks pixels for its shape {key.shape}")
    ends = (
        [offsets[0] + key.nbytes] if key.is_final else map(sum, zip(offsets, counts, strict=False))
    )
    reader.check_holds(max(ends), file.size, whose)
    return Place(number, page.index, page.offset, offsets[0] if key.is_final else 0)

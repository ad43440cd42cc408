"""What the walk through a stack hands to an op: a few frames of one patch, in dense rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba.core import types

from ..common.compiler import Constants, inline
from ..common.dtypes import Pixel
from ..common.pointers import load, prefetch, read
from ..common.vectors import full
from ..tiles.plan import CACHE_LINE

MAX_TARGETS = 6
PREFETCH_BYTES = 512  # how far ahead each frame is fetched


class Visit(NamedTuple):
    """Pitches count elements. Rows narrower than a vector have room for one."""

    height: int
    width: int
    start: int  # the number of the first frame
    frames: int  # in this visit
    stack_frames: int
    stack_pixels: int  # in each frame
    targets: tuple[int, ...]  # the address of each, or 0 for one that is not kept
    target_pitch: int
    pixels: int  # a table of each frame's address
    pitch: int
    onward: int  # from a frame's pixels to those that the next visit is likely to read
    flags: int  # a table of the address of each frame's mask
    flag_pitch: int
    scratch: int  # the op's own, which lasts through all visits to a patch
    alarm: int  # the address of a byte that the op may set, which the walk then reports


ANY_VISIT = Visit._make([0] * len(Visit._fields))._replace(targets=(0,) * MAX_TARGETS)


@dataclass(frozen=True)
class Reading(Constants):
    """The constants that every op has."""

    pixel: Pixel
    lanes: int
    masked: bool = field(default=False, kw_only=True)


@inline
def place(how: Reading, visit: Visit, row: int, slot: int) -> tuple[int, int]:
    """The column of the vector that is due at column `slot`, and how far ahead to prefetch.

    The last vector moves left so as to end with the row.
    """
    column = max(min(slot, visit.width - how.lanes), 0)
    ahead = min(PREFETCH_BYTES // how.pixel.itemsize, visit.width)
    if slot + ahead >= visit.width:
        next_row = visit.pitch if row + 1 < visit.height else visit.onward - row * visit.pitch
        ahead += next_row - visit.width
    return column, ahead


@inline
def target_ahead(visit: Visit, row: int, slot: int, lead: int) -> int:
    """How far ahead to prefetch a target: `lead` pixels of the patch, and at most a row."""
    ahead = min(lead, visit.width)
    if slot + ahead >= visit.width and row + 1 < visit.height:
        ahead += visit.target_pitch - visit.width
    return ahead


@inline
def fetch(
    how: Reading, visit: Visit, frame: int, row: int, column: int, ahead: int
) -> tuple[Any, Any]:
    """A vector of one frame's `Pixel.bits`, and which of its lanes to use."""
    pixels, at = read(visit.pixels, frame, types.int64), row * visit.pitch + column
    for line in range(0, how.lanes, CACHE_LINE // how.pixel.itemsize):
        prefetch(pixels, at + ahead + line, how.pixel.bits)
    use = full(1, types.uint8, how.lanes)
    if how.masked:
        flags, flag = read(visit.flags, frame, types.int64), row * visit.flag_pitch + column
        prefetch(flags, flag + PREFETCH_BYTES, types.uint8)
        use = load(flags, flag, types.uint8, how.lanes)
    return load(pixels, at, how.pixel.bits, how.lanes), use != 0

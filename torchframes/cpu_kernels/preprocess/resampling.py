"""Resamples a *band* of one plane: BAND rows of the result.

    frame --sum_rows--> rows[BAND, CHUNK] --transpose--> columns[CHUNK, BAND] --> sums[size, BAND]

The vertical pass comes first and treats a row as plain elements, so it reads whole vectors however
the channels are interleaved. After the transposition a vector holds one column of the band, so the
horizontal pass uses whole vectors too, for any number of taps. A band is taken a chunk of columns
at a time, which keeps these buffers in cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba.core import types

from ..common.compiler import Callback, Constants
from ..common.dtypes import PixelType, decode
from ..common.pointers import call, fill_bytes, load, prefetch, read, store, take, transpose
from ..common.vectors import convert, full, lane_numbers, minimum, multiply_add
from .taps import Axis, window

BAND = 16
COLUMN_BYTES = 4 * BAND
CHUNK = 1024  # elements of a row
SQUARE = 4  # the side of a square that is transposed in registers

_WIDE, _NARROW = 64, 8  # lanes of the vertical pass


@dataclass(frozen=True)
class BandConfig(Constants):
    floating: bool  # whether pixels may be NaN, so that weights of 0 must be skipped


class Plane(NamedTuple):
    """The frames or their chroma. Columns are the axis whose samples lie closest in memory."""

    image: int  # strides in bytes
    channel: int
    row: int
    col: int
    step: int  # elements between those that are read
    pixel: int  # elements that are read for each column, gaps included
    together: int  # channels that are interleaved, and so are read at once
    within: int  # elements between those channels
    chunk: int  # columns
    down: Axis
    across: Axis


class Buffers(NamedTuple):
    """Offsets in scratch, in bytes."""

    rows: int
    pitch: int  # elements between those rows
    columns: int
    sums: int
    staged: int


class Band(NamedTuple):
    scratch: int
    first: int  # the window of its first row
    direction: int  # 1, or -1 if it is mirrored
    height: int  # at most BAND


@Callback
def sum_rows(
    pixel: PixelType, target: int, source: tuple[int, int, int, int], weights: int, taps: int
) -> None:
    """Add up `taps` rows. `source` has their address, pitch in bytes, step and length."""
    corner, pitch, step, length = source
    if step == 1 and length >= _WIDE:
        for slot in range(0, length, _WIDE):
            at = min(slot, length - _WIDE)  # the last vector overlaps the one before
            wide = full(0, types.float32, _WIDE)
            for tap in range(taps):
                # The next result needs the rows below, and the CPU does not foresee so many.
                prefetch(corner + (tap + taps) * pitch, at, pixel.bits)
                weight = read(weights, tap, types.float32)
                if not pixel.floating or weight != 0:
                    bits = load(corner + tap * pitch, at, pixel.bits, _WIDE)
                    wide = multiply_add(decode(pixel, bits, types.float32), weight, wide)
            store(target, at, wide)
        return
    for at in range(0, length, _NARROW):
        offsets = convert(minimum(lane_numbers(_NARROW, 1), length - 1 - at), types.int64) * step
        is_gathered = step != 1 or at + _NARROW > length
        narrow = full(0, types.float32, _NARROW)
        for tap in range(taps):
            weight = read(weights, tap, types.float32)
            if not pixel.floating or weight != 0:
                few = take(corner + tap * pitch, at * step, pixel.bits, offsets, is_gathered)
                narrow = multiply_add(decode(pixel, few, types.float32), weight, narrow)
        store(target, at, narrow)


@Callback
def resample_band(
    config: BandConfig, plane: Plane, buffers: Buffers, band: Band, addresses: tuple[int, int, int]
) -> None:
    """`addresses` are those of the plane's first pixel, of its sums, and of `sum_rows`."""
    origin, sums, vertical_pass = addresses
    scratch, size, pitch = band.scratch, plane.across.size, buffers.pitch
    rows, columns = scratch + buffers.rows, scratch + buffers.columns
    fill_bytes(sums, 0, plane.together * size * COLUMN_BYTES)
    lowest, highest, _ = window(plane.across, scratch, size)
    unfinished = 0
    for left in range(lowest, highest, plane.chunk):
        right = min(left + plane.chunk, highest)
        length = (right - left - 1) * plane.pixel + (plane.together - 1) * plane.within + 1
        for lane in range(BAND):
            first, stop, weights = 0, 0, 0
            if lane < band.height:
                first, stop, weights = window(
                    plane.down, scratch, band.first + lane * band.direction
                )
            source = origin + first * plane.row + left * plane.col, plane.row, plane.step, length
            call(vertical_pass, rows + 4 * lane * pitch, source, weights, stop - first)

        for at in range(0, length, SQUARE):
            for lane in range(0, BAND, SQUARE):
                target = columns + at * COLUMN_BYTES + 4 * lane
                transpose(rows, lane * pitch + at, pitch, target, BAND, types.float32, SQUARE)

        # A window may reach into several chunks, each of which adds its part.
        while window(plane.across, scratch, unfinished)[1] <= left:
            unfinished += 1
        for index in range(unfinished, size):
            first, stop, weights = window(plane.across, scratch, index)
            if first >= right:
                break
            for channel in range(plane.together):
                total = full(0, types.float32, BAND)
                for col in range(max(first, left), min(stop, right)):
                    weight = read(weights, col - first, types.float32)
                    if not config.floating or weight != 0:
                        at = (col - left) * plane.pixel + channel * plane.within
                        column = load(columns, at * BAND, types.float32, BAND)
                        total = multiply_add(column, weight, total)
                at = (channel * size + index) * BAND
                store(sums, at, load(sums, at, types.float32, BAND) + total)

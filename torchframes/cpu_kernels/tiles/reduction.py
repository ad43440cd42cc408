"""The interface between the kernel that reads tiles and a reduction of their pixels.

A *subtile* is a whole tile, or part of a large one. A *strip* is a rectangle of at most `MAX_ROWS`
rows that crosses one or more subtiles. A *column* is one element of each of its rows, so an RGB
pixel has three. A *partial* is a reduction's partial result for one channel of a subtile.

    rows of a strip --add_rows--> columns --fold--> partial --merge--> partial --finish--> result

Rows are added in whole vectors, wherever the tiles' edges are. The edges matter only in `fold`,
which runs once for many rows. `moments.py` is the reduction behind `tile_means` and `tile_stats`.

A reduction may be given *derived* values, such as differences, in place of the frames' pixels. They
are computed for one group of rows at a time (see `derived.py`).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ..common.compiler import inline
from ..common.dtypes import ReadConfig

MAX_ROWS = 256  # in a strip, so that the sum of a column of bytes fits in 16 bits
MAX_ROW_BYTES = 8192  # in a strip, so that its columns stay in cache and their sum fits in 32 bits
GROUP_ROWS = 6  # added in registers between two updates of the columns
FOLD_LANES = 8  # columns, or narrow tiles, that are folded at once
PREFETCH_BYTES = 256  # how far ahead a long row is prefetched


class StripColumns(NamedTuple):
    """The scratch in which a reduction keeps its state for each column of the current strip."""

    address: int  # of `capacity * column_bytes` bytes, which are not cleared
    capacity: int  # in columns; there is room to read a vector of `FOLD_LANES` past the last one
    stride: int  # columns from one pixel to the next
    height: int  # rows in the strip


class RowGroup(NamedTuple):
    """Some rows of a strip, each dense in memory. Pitches and distances count elements."""

    pixels: int  # the address of the first row
    pitch: int
    flags: int  # the address of its mask, which has one byte for each element
    flag_pitch: int
    height: int
    width: int  # at least one vector; columns that are no part of the strip are never folded
    ahead: int  # how far ahead to prefetch
    first: bool  # whether this is the strip's first group
    last: bool


class NarrowTiles(NamedTuple):
    """One channel of `FOLD_LANES` whole tiles that lie side by side in a strip."""

    edges: int  # the address of their int32 edges, in pixels from the left of the strip
    widest: int  # in pixels
    channel: int
    out: int  # the element of the outputs that takes the first tile's result
    out_stride: int


@inline
def _do_nothing(config: object, args: object, columns: object, tiles: object) -> None:
    pass


@dataclass(frozen=True)
class TileReduction(ReadConfig):
    """Subclass this and give the result to `kernel.plan_tile_reduction`.

    Each function is an `inline` one, wrapped in `staticmethod`, whose first argument is this
    object. `args` is the reduction's own tuple of run-time values, such as its outputs' addresses.
    Partials are passed by address, and one that is all zero bytes must stand for no pixels.
    """

    column_bytes: int = field(kw_only=True)
    partial_bytes: int = field(kw_only=True)
    derived: bool = field(default=False, kw_only=True)  # if so, `pixel` is the type of those values
    # The planner sets these two, and `masked`. Above `MAX_PIXEL_STRIDE` columns for each pixel, all
    # strides share one compilation: `many_channels` is then true and `pixel_stride` is 1.
    pixel_stride: int = field(default=1, kw_only=True)
    many_channels: bool = field(default=False, kw_only=True)

    # (config, args, StripColumns, RowGroup) adds the rows to the columns.
    add_rows: ClassVar[Callable[..., None]]
    # (config, StripColumns, first column, pixels, partial) sets the partial from those columns.
    fold: ClassVar[Callable[..., None]]
    # (config, partial, other) adds the other partial to the first.
    merge: ClassVar[Callable[..., None]]
    # (config, args, index, partial) writes a tile's result at that element of the outputs.
    finish: ClassVar[Callable[..., None]]
    # An optional shortcut: (config, args, StripColumns, NarrowTiles) folds and finishes at once.
    finish_narrow: ClassVar[Callable[..., None]] = staticmethod(_do_nothing)

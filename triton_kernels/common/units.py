"""Reads a rectangle of a frame in units, of which each lane takes one at a time.

A unit is a vector wide and a few rows high. Vectors are aligned in the frame, so the first and last
of a row may reach past the rectangle, but never past the frame:

           0   4   8   12  16
           +-+=+===+===+=+-+
           | | 0 | 1 | 2 | |     the rectangle has 6 units, in reading order
           +-+-+---+---+-+-+
           | | 3 | 4 | 5 | |
           +-+=+===+===+=+-+

Frames that allow no aligned vectors have units of one column. Unlike the readers behind
`tile_means`, this one knows where each pixel is, so a kernel can read a second tensor or the
neighbours too. Rows are blocks of `(lanes, vector)`, and are 0 past the rectangle's last row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from . import packed
from .batches import FiveDims, divide, frame_offset
from .launch import align_down, load_vectors, whole_vectors
from .sorting import joined


@dataclass(frozen=True)
class UnitConfig:
    """Everything but the dtypes that a kernel on units is compiled for."""

    threads: int  # in a program
    lanes: int  # that share a rectangle, or in the kernel for labels a unit
    vector: int
    height: int
    paired: bool  # see `Arrangement`
    masked: bool
    packed: bool  # whether rows come as words of several pixels
    splits: bool = False  # whether a tile has several subtiles


class Rectangle(NamedTuple):
    top: tl.tensor
    left: tl.tensor
    rows: tl.tensor
    cols: tl.tensor


class Unit(NamedTuple):
    top: tl.tensor  # in the frame
    left: tl.tensor
    rows: tl.tensor  # from its top to the rectangle's bottom; under 1 if the lane has no unit
    start: tl.tensor  # its first column, counted from the rectangle's left edge
    cols: tl.tensor  # of the rectangle


class UnitSource(NamedTuple):
    """One frame of a tensor for each lane."""

    base: tl.tensor  # a 16-byte boundary
    corner: tl.tensor  # from there to the frame's first pixel
    rows: tl.tensor  # this and the next are strides
    cols: tl.tensor


@triton.jit
def source(tensor: tl.tensor, frame: tl.tuple, strides: FiveDims) -> UnitSource:
    base, origin = align_down(tensor, tensor.dtype.element_ty)
    return UnitSource(base, origin + frame_offset(frame, strides), strides.rows, strides.cols)


@triton.jit
def count_across(area: Rectangle, CONFIG: tl.constexpr) -> tl.tensor:
    lead = area.left.to(tl.int32) & (CONFIG.vector - 1)
    return tl.maximum((lead + area.cols + (CONFIG.vector - 1)) // CONFIG.vector, 1)


@triton.jit
def find(area: Rectangle, index: tl.tensor, CONFIG: tl.constexpr) -> Unit:
    band, column = divide(index, count_across(area, CONFIG))
    start = column * CONFIG.vector - (area.left.to(tl.int32) & (CONFIG.vector - 1))
    rows = tl.where(area.cols > 0, area.rows - band * CONFIG.height, 0)
    cols = area.cols + tl.zeros_like(index)
    return Unit(area.top + band * CONFIG.height, area.left + start, rows, start, cols)


@triton.jit
def _load_wide(starts: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Triton would share more than 16 bytes among threads, so those are loaded in halves."""
    if COUNT * starts.dtype.element_ty.primitive_bitwidth <= 128:
        values = load_vectors(starts, live[:, None], COUNT)
    else:
        left = _load_wide(starts, live, COUNT // 2)
        right = _load_wide(starts + COUNT // 2, live, COUNT // 2)
        values = tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), (left.shape[0], COUNT))
    return values


@triton.jit
def at(pixels: UnitSource, unit: Unit, CONFIG: tl.constexpr) -> UnitSource:
    """The same source, with its corner at the unit's first pixel."""
    cols = pixels.cols if CONFIG.vector == 1 else 2 if CONFIG.paired else 1
    corner = pixels.corner + unit.top * pixels.rows + unit.left * cols
    return UnitSource(pixels.base, corner, pixels.rows, cols)


@triton.jit
def load_row(
    pixels: UnitSource, row: tl.tensor, live: tl.tensor, WORDS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """The vector so many rows below the corner of `at`, or 0 where `live` fails."""
    VECTOR: tl.constexpr = CONFIG.vector
    SPAN: tl.constexpr = 2 * VECTOR if CONFIG.paired else VECTOR
    starts = (
        pixels.base + whole_vectors(pixels.corner, SPAN) + row * whole_vectors(pixels.rows, SPAN)
    )
    if WORDS:
        COUNT: tl.constexpr = VECTOR * starts.dtype.element_ty.primitive_bitwidth // 32
        values = load_vectors(starts.to(tl.pointer_type(tl.int32)), live[:, None], COUNT)
    else:
        values = _load_wide(starts, live, SPAN)
    if CONFIG.paired:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], VECTOR, 2)))
        values = tl.where((pixels.corner & 1 == 0)[:, None], even, odd)
    return values


@triton.jit
def load(pixels: UnitSource, unit: Unit, BOOLS: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """A unit's rows. Bools are read as bytes, of which any but 0 is true."""
    own, rows = at(pixels, unit, CONFIG), ()
    for i in tl.static_range(CONFIG.height):
        values = load_row(own, i, i < unit.rows, CONFIG.packed, CONFIG)
        if BOOLS:
            values = packed.nonzero(values) if CONFIG.packed else (values != 0).to(tl.uint8)
        rows += (values,)
    return rows


@triton.jit
def uses(mask: UnitSource, unit: Unit, CONFIG: tl.constexpr) -> tl.tuple:
    """For each row, which pixels count if their column is `inside`."""
    if CONFIG.masked:
        flags = load(mask, unit, True, CONFIG)
    rows = ()
    for i in tl.static_range(CONFIG.height):
        if CONFIG.masked:
            use = flags[i] if CONFIG.packed else flags[i] != 0
        else:
            use = (i < unit.rows)[:, None]
            if CONFIG.packed:
                use = tl.where(use, packed.ONES, 0)
        rows += (use,)
    return rows


@triton.jit
def inside(unit: Unit, CONFIG: tl.constexpr) -> tl.tensor:
    """Which columns of a unit belong to the rectangle. For words, it is a choice of bytes.

    Made with `tl.arange`, the columns would lie in other threads than the pixels do.
    """
    chosen = ()
    if CONFIG.packed:
        bits = packed.span_bits(unit.start, unit.cols, CONFIG.vector)
        for column in tl.static_range(0, CONFIG.vector, 4):
            chosen += (packed.from_nibble(bits >> column),)
    else:
        for column in tl.static_range(CONFIG.vector):
            chosen += ((unit.start + column).to(tl.uint32) < unit.cols.to(tl.uint32),)
    return joined(chosen)


@triton.jit
def read(
    pixels: UnitSource,
    mask: UnitSource,
    area: Rectangle,
    step: tl.tensor,
    lane: tl.tensor,
    BOOLS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The results of `load`, `uses` and `inside` for one of a lane's steps through a rectangle."""
    unit = find(area, lane + step * CONFIG.lanes, CONFIG)
    return load(pixels, unit, BOOLS, CONFIG), uses(mask, unit, CONFIG), inside(unit, CONFIG)

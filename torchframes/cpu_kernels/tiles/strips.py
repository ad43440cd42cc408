"""Reads a strip of a frame into its columns: in place if vectors can, or else through scratch."""

from numba.core import types

from ..common.compiler import inline
from ..common.pointers import load, read, store, write
from ..common.vectors import full, repeat
from .columns import GROUP_ROWS, PREFETCH_BYTES, Columns, Reduction, add_rows
from .plan import Walk

_SMALL_STRIP_BYTES = 2**16
_FLAG_LANES = 16  # no more than the room at the end of a row of scratch


@inline
def stride_of(how: Reduction, walk: Walk) -> int:
    """Columns for each pixel: a constant, unless there are many."""
    return walk.cols.frames if how.banded else how.pixel_stride


@inline
def _spread_flags(how: Reduction, walk: Walk, line: int, flags: int, pixels: int) -> None:
    """Copy one row of the mask so that each element of the frames has a flag of its own."""
    stride, step, channels = stride_of(how, walk), walk.cols.mask, walk.channels
    if channels.mask:
        for channel in range(channels.size):
            for x in range(pixels):
                flag = read(flags, x * step + channel * channels.mask, types.uint8)
                write(line, x * stride + channel, types.uint8, flag)
    elif step == 1 and pixels >= _FLAG_LANES and not how.banded:
        for slot in range(0, pixels, _FLAG_LANES):
            x = min(slot, pixels - _FLAG_LANES)
            some = load(flags, x, types.uint8, _FLAG_LANES)
            store(line, x * stride, repeat(some, how.pixel_stride))
    else:
        for x in range(pixels):
            same = full(read(flags, x * step, types.uint8), types.uint8, _FLAG_LANES)
            # The next pixel overwrites the excess.
            for channel in range(0, stride, _FLAG_LANES):
                store(line, x * stride + channel, same)


@inline
def sum_strip(
    how: Reduction,
    walk: Walk,
    scratch: int,
    columns: Columns,
    frames: int,
    corner: int,
    mask: int,
    mask_corner: int,
    height: int,
    pixels: int,
) -> None:
    """Fill `columns` from the strip that starts at element `corner` of the frames."""
    rows, bits = walk.rows, how.pixel.bits
    width = (pixels - 1) * stride_of(how, walk) + walk.channels.size
    # A vector may run past the end of a narrow row, but not past that of the tensor.
    span = max(width, how.lanes)
    gather_pixels = corner + (height - 1) * rows.frames + span > walk.vectors_end
    gather_flags = how.masked and mask_corner + (height - 1) * rows.mask + span > walk.flags_end
    # A small strip ends before a stream would get going, so fetch the one below it instead.
    ahead = height * rows.frames
    row_span = min(rows.frames, walk.cols.size * walk.cols.frames)  # without a crop's gap
    if height * row_span * how.pixel.itemsize > _SMALL_STRIP_BYTES:
        ahead = PREFETCH_BYTES // how.pixel.itemsize
    # A group's rows lie far apart, so that memory is read as several long streams.
    steps = (height + GROUP_ROWS - 1) // GROUP_ROWS
    # The sums of a single vector can stay in registers. Narrower floats keep the order that they
    # have when gathered, so that the last frame of a batch rounds as the others do.
    single = width <= how.lanes if how.pixel.exact else width == how.lanes
    if single and not gather_pixels and not gather_flags:
        steps = 1
    shortest, longer = divmod(height, steps) if steps > 1 else (height, 0)
    for top in range(steps):
        group = shortest + (top < longer)
        source = frames + (corner + top * rows.frames) * how.pixel.itemsize
        flags = mask + mask_corner + top * rows.mask
        pitch, flag_pitch = steps * rows.frames, steps * rows.mask
        if gather_pixels:
            lines = scratch + walk.scratch.pixels
            for row in range(group):
                for column in range(width):
                    value = read(source, row * pitch + column * walk.element_stride, bits)
                    write(lines, row * walk.line + column, bits, value)
            source, pitch = lines, walk.line
        if gather_flags:
            lines = scratch + walk.scratch.flags
            for row in range(group):
                _spread_flags(how, walk, lines + row * walk.line, flags + row * flag_pitch, pixels)
            flags, flag_pitch = lines, walk.line
        first, last = top == 0, top == steps - 1
        add_rows(how, columns, source, pitch, flags, flag_pitch, group, span, ahead, first, last)

"""Reads the rows of a strip for a reduction: in place if vectors can, or else through a copy."""

from typing import Any, NamedTuple

from numba.core import types

from ..common.compiler import inline
from ..common.pointers import call, load, read, store, write
from ..common.vectors import full, repeat
from .derived import DerivedRows
from .plan import StripSchedule
from .reduction import GROUP_ROWS, PREFETCH_BYTES, RowGroup, StripColumns, TileReduction

_SMALL_STRIP_BYTES = 2**16
_FLAG_LANES = 16  # no more than the room at the end of a row of scratch


class StripSource(NamedTuple):
    """Where a strip lies."""

    frames: int  # an address
    corner: int  # the strip's first element, counted from there
    mask: int
    mask_corner: int
    width: int  # in pixels
    out: int  # the element of the outputs at which its frame starts
    top: int
    left: int
    derive: Any  # the address and the arguments of the function that derives values, if any


@inline
def stride_of(config: TileReduction, plan: StripSchedule) -> int:
    """Columns from one pixel to the next. It is a constant unless there are many channels."""
    return plan.cols.frames if config.many_channels else config.pixel_stride


@inline
def _spread_flags(
    config: TileReduction, plan: StripSchedule, line: int, flags: int, pixels: int
) -> None:
    """Copy one row of the mask so that each element of the frames has a flag of its own."""
    stride, step, channels = stride_of(config, plan), plan.cols.mask, plan.channels
    if channels.mask:
        for channel in range(channels.size):
            for x in range(pixels):
                flag = read(flags, x * step + channel * channels.mask, types.uint8)
                write(line, x * stride + channel, types.uint8, flag)
    elif step == 1 and pixels >= _FLAG_LANES and not config.many_channels:
        for slot in range(0, pixels, _FLAG_LANES):
            x = min(slot, pixels - _FLAG_LANES)
            some = load(flags, x, types.uint8, _FLAG_LANES)
            store(line, x * stride, repeat(some, config.pixel_stride))
    else:
        for x in range(pixels):
            same = full(read(flags, x * step, types.uint8), types.uint8, _FLAG_LANES)
            # The next pixel overwrites the excess.
            for channel in range(0, stride, _FLAG_LANES):
                store(line, x * stride + channel, same)


@inline
def read_strip(
    config: TileReduction,
    plan: StripSchedule,
    args: Any,
    scratch: int,
    strip: StripSource,
    columns: StripColumns,
) -> None:
    """Give all rows of a strip to the reduction's `add_rows`, a group at a time."""
    frames, corner, mask, mask_corner, pixels, out, strip_top, left, derive = strip
    rows, bits, height = plan.rows, config.pixel.bits, columns.height
    width = (pixels - 1) * stride_of(config, plan) + plan.channels.size
    # A vector may run past the end of a narrow row, but not past that of the tensor.
    span = max(width, config.lanes)
    gather_pixels = config.derived or corner + (height - 1) * rows.frames + span > plan.vectors_end
    gather_flags = config.masked and mask_corner + (height - 1) * rows.mask + span > plan.flags_end
    # A small strip ends before prefetching along its rows would help, so prefetch the next strip.
    ahead = height * rows.frames
    row_span = min(rows.frames, plan.cols.size * plan.cols.frames)  # without a crop's gap
    if height * row_span * config.pixel.itemsize > _SMALL_STRIP_BYTES:
        ahead = PREFETCH_BYTES // config.pixel.itemsize
    # A group's rows lie far apart, so that memory is read as several long streams.
    steps = (height + GROUP_ROWS - 1) // GROUP_ROWS
    # A strip that is one vector wide is read as a single group, so its sums stay in registers.
    # Narrower float strips are not: some need a copy, and all must add in the same order.
    single = width <= config.lanes if config.pixel.exact else width == config.lanes
    if single and not gather_pixels and not gather_flags:
        steps = 1
    shortest, longer = divmod(height, steps) if steps > 1 else (height, 0)
    for top in range(steps):
        group = shortest + (top < longer)
        source = frames + (corner + top * rows.frames) * config.pixel.itemsize
        flags = mask + mask_corner + top * rows.mask
        pitch, flag_pitch = steps * rows.frames, steps * rows.mask
        if config.derived:
            lines, spare = scratch + plan.buffers.pixels, scratch + plan.buffers.spare
            stride, y = stride_of(config, plan), strip_top + top
            at = corner + top * rows.frames
            wanted = DerivedRows(
                frames, at, out, y, steps, group, left, pixels, stride, lines, spare
            )
            call(derive[0], plan, derive[1], wanted)
            source, pitch = lines, plan.line
        elif gather_pixels:
            lines = scratch + plan.buffers.pixels
            for row in range(group):
                for column in range(width):
                    value = read(source, row * pitch + column * plan.element_stride, bits)
                    write(lines, row * plan.line + column, bits, value)
            source, pitch = lines, plan.line
        if gather_flags:
            lines = scratch + plan.buffers.flags
            for row in range(group):
                _spread_flags(
                    config, plan, lines + row * plan.line, flags + row * flag_pitch, pixels
                )
            flags, flag_pitch = lines, plan.line
        first, last = top == 0, top == steps - 1
        dense = RowGroup(source, pitch, flags, flag_pitch, group, span, ahead, first, last)
        config.add_rows(config, args, columns, dense)

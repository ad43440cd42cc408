"""The kernel of `preprocess`. A program makes one block of the result, from its box to its store.

Its columns are those that lie closest together in memory, so they are the caller's rows if the
frames are transposed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torchframes.core.preprocessing import FITS

from ..common.launch import await_earlier_kernels, kernel, side_by_side
from .resampling import Plane, resample

CROP, PAD = tl.constexpr(FITS.index("crop")), tl.constexpr(FITS.index("pad"))


@dataclass(frozen=True)
class PreprocessKernelConfig:
    """Everything but the dtypes that the kernel is compiled for."""

    rows: int  # of a block of the result
    lanes: int
    tile_rows: int  # of the pixels that are read at once
    tile_cols: int
    gather_cols: int  # in place of `tile_cols`, for rows that are not aligned
    stages: int  # tiles in flight
    pixel: int  # elements from one pixel to the next that are read, gaps included
    chroma_pixel: int
    is_chroma_interleaved: bool
    is_cubic: bool
    is_bool: bool  # read as bytes, of which any but 0 is true
    in_halves: bool  # whether the products are in float16, which is precise enough for bytes
    precision: str  # of the products otherwise


class SharedBox(NamedTuple):
    """The box and flip of all frames, unless tensors give each its own."""

    x1: tl.int32
    y1: tl.int32
    x2: tl.int32
    y2: tl.int32
    flip: tl.int32


class Geometry(NamedTuple):
    """In the caller's rows and columns."""

    height: tl.int32
    width: tl.int32
    rows: tl.int32  # of the result
    cols: tl.int32
    fit: tl.int32  # its place in FITS
    is_area: tl.int32
    is_transposed: tl.int32


class Blocks(NamedTuple):
    """How the result is split among programs."""

    across: tl.uint32
    down: tl.uint32
    groups: tl.uint32  # of channels
    channels: tl.int32  # in a group
    width: tl.int32  # columns


class FloatBits(NamedTuple):
    """The float32 fields of `Colors` and `Preprocessing`, since a launch passes only integers."""

    gain: tl.int32
    offset: tl.int32
    low: tl.int32
    high: tl.int32
    chroma_gain: tl.int32
    chroma_offset: tl.int32
    red_v: tl.int32
    green_u: tl.int32
    green_v: tl.int32
    blue_u: tl.int32
    fill: tl.int32
    scale0: tl.int32
    scale1: tl.int32
    scale2: tl.int32
    scale3: tl.int32
    shift0: tl.int32
    shift1: tl.int32
    shift2: tl.int32
    shift3: tl.int32


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _by_channel(channel: tl.tensor, bits: tl.tuple) -> tl.tensor:
    later = tl.where(channel == 2, bits[2], bits[3])
    return _float(tl.where(channel == 0, bits[0], tl.where(channel == 1, bits[1], later)))


@triton.jit
def _load_span(ends: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """One axis of a box, clamped to the frame and to at least one pixel."""
    start = tl.minimum(tl.maximum(tl.load(ends), 0), limit - 1)
    return start.to(tl.int32), tl.minimum(tl.maximum(tl.load(ends + 2), start + 1), limit).to(
        tl.int32
    )


@triton.jit
def _fit_axis(
    fit: tl.tensor, length: tl.tensor, other: tl.tensor, size: tl.tensor, other_size: tl.tensor
) -> tl.tuple:
    """`core.preprocessing.fit_axis`."""
    resized, first = size.to(tl.int64), size.to(tl.int64) * 0
    if fit == CROP:
        resized = tl.maximum(resized, other_size.to(tl.int64) * length // other)
        first = (resized - size + (resized - size) // 2 % 2) // 2
    elif fit == PAD:
        natural = (2 * other_size.to(tl.int64) * length + other) // (2 * other)
        resized = tl.minimum(resized, tl.maximum(natural, 1))
        first = -((size - resized) // 2)
    return resized, first


@triton.jit
def _choose(swapped: tl.tensor, plain: tl.tuple, other: tl.tuple) -> tl.tuple:
    chosen = ()
    for i in tl.static_range(len(plain)):
        chosen += (tl.where(swapped, other[i], plain[i]),)
    return chosen


@triton.jit
def _place(axis: tl.tuple, indices: tl.tensor) -> tl.tuple:
    """For pixels of the result: where they are stored, whether they exist, and whether in a bar."""
    _, _, resized, first, size, stride, is_flipped = axis
    is_bar = (indices + first < 0) | (indices + first >= resized)
    return (
        tl.where(is_flipped, size - 1 - indices, indices) * stride.to(tl.int64),
        indices < size,
        is_bar,
    )


@triton.jit
def _store(values: tl.tensor, channel: tl.tensor, target: tl.tuple, floats: FloatBits) -> None:
    """Clamp, fill the bars, normalise and store. `channel` is one number, or one for each lane."""
    places, plane_size, exists, is_bar = target
    # Comparisons keep NaN, which `tl.clamp` would drop.
    values = tl.where(values < _float(floats.low), _float(floats.low), values)
    values = tl.where(values > _float(floats.high), _float(floats.high), values)
    values = tl.where(is_bar, _float(floats.fill), values)
    scale = _by_channel(channel, (floats.scale0, floats.scale1, floats.scale2, floats.scale3))
    shift = _by_channel(channel, (floats.shift0, floats.shift1, floats.shift2, floats.shift3))
    tl.store(places + channel * plane_size, values * scale + shift, exists)


@triton.jit
def _resample_chroma(
    start: tl.tensor, plane: Plane, block: tl.tuple, filter: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    if CONFIG.is_chroma_interleaved:
        pairs = tl.arange(0, 2 * CONFIG.lanes)
        both = resample(
            (start, plane, 2), block, filter, (pairs // 2, pairs % 2), CONFIG, CONFIG.chroma_pixel
        )
        return tl.split(both.reshape(CONFIG.rows, CONFIG.lanes, 2))
    else:
        lanes = tl.arange(0, CONFIG.lanes), tl.zeros((CONFIG.lanes,), tl.int32)
        u = tl.zeros((CONFIG.rows, CONFIG.lanes), tl.float32)
        v = u
        for i in range(2):  # a loop, so that the code is compiled only once
            u = v
            v = resample(
                (start + i * plane.group, plane, 1),
                block,
                filter,
                lanes,
                CONFIG,
                CONFIG.chroma_pixel,
            )
        return u, v


@kernel
def preprocess_blocks(
    out: tl.tensor,
    frames: tl.tensor,
    chroma: tl.tensor,
    boxes: tl.tensor,
    flips: tl.tensor,
    shared: SharedBox,
    geometry: Geometry,
    blocks: Blocks,
    plane: Plane,
    chroma_plane: Plane,
    floats: FloatBits,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.uint32)
    band = program // blocks.across.to(tl.uint32)
    left = (program - band * blocks.across.to(tl.uint32)).to(tl.int32) * blocks.width
    sheet = band // blocks.down.to(tl.uint32)
    top = (band - sheet * blocks.down.to(tl.uint32)).to(tl.int32) * CONFIG.rows
    image = (sheet // blocks.groups.to(tl.uint32)).to(tl.int64)
    group = sheet.to(tl.int64) - image * blocks.groups

    await_earlier_kernels(ARCH)
    x1, y1, x2, y2, flip = shared
    if boxes is not None:
        x1, x2 = _load_span(boxes + 4 * image, geometry.width)
        y1, y2 = _load_span(boxes + 4 * image + 1, geometry.height)
    if flips is not None:
        flip = tl.load(flips + image).to(tl.int32)
    tall, first_row = _fit_axis(geometry.fit, y2 - y1, x2 - x1, geometry.rows, geometry.cols)
    wide, first_col = _fit_axis(geometry.fit, x2 - x1, y2 - y1, geometry.cols, geometry.rows)
    y_axis = y1, y2 - y1, tall, first_row, geometry.rows, geometry.cols, False
    x_axis = x1, x2 - x1, wide, first_col, geometry.cols, 1, flip != 0
    rows = _choose(geometry.is_transposed != 0, y_axis, x_axis)
    cols = _choose(geometry.is_transposed != 0, x_axis, y_axis)
    block = (
        (rows[0], rows[1], rows[2], rows[3] + top),
        (cols[0], cols[1], cols[2], cols[3] + left),
        blocks.width,
    )
    filter = geometry.is_area != 0, 2.0 if CONFIG.is_cubic else 1.0

    lane_channels = tl.arange(0, CONFIG.lanes) // blocks.width
    lane_cols = tl.arange(0, CONFIG.lanes) - lane_channels * blocks.width
    source = frames + image * plane.image + group * plane.group, plane, blocks.channels
    values = resample(source, block, filter, (lane_cols, lane_channels), CONFIG, CONFIG.pixel)
    values = values * _float(floats.gain) + _float(floats.offset)
    if chroma is not None:
        u, v = _resample_chroma(
            chroma + image * chroma_plane.image, chroma_plane, block, filter, CONFIG
        )

    down, has_row, is_bar_row = _place(rows, top + tl.arange(0, CONFIG.rows))
    across, has_col, is_bar_col = _place(cols, left + lane_cols)
    plane_size = geometry.rows.to(tl.int64) * geometry.cols
    out += image * (3 if chroma is not None else blocks.groups * blocks.channels) * plane_size
    target = (
        out + side_by_side(down[:, None], across[None, :]),
        plane_size,
        has_row[:, None] & (has_col & (lane_channels < blocks.channels))[None, :],
        is_bar_row[:, None] | is_bar_col[None, :],
    )
    if chroma is None:
        _store(values, (group * blocks.channels + lane_channels)[None, :], target, floats)
    else:
        u = u * _float(floats.chroma_gain) + _float(floats.chroma_offset)
        v = v * _float(floats.chroma_gain) + _float(floats.chroma_offset)
        _store(values + _float(floats.red_v) * v, group, target, floats)
        green = values + _float(floats.green_u) * u + _float(floats.green_v) * v
        _store(green, group + 1, target, floats)
        _store(values + _float(floats.blue_u) * u, group + 2, target, floats)

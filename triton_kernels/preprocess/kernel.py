"""The kernel of `preprocess`. A program makes a strip of the result's columns, a block at a time.

Its columns are those that lie closest together in memory, so they are the caller's rows if the
frames are transposed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torchframes.core.preprocessing import FITS

from ..common.launch import await_earlier_kernels, kernel, side_by_side
from .resampling import Plane, open_strip, resample
from .weights import find_taps, make_filter

CROP, PAD = tl.constexpr(FITS.index("crop")), tl.constexpr(FITS.index("pad"))


@dataclass(frozen=True)
class PlaneFormat:
    """How the kernel reads the frames, or the chroma."""

    pixel: int  # elements from one pixel to the next that are read, gaps included
    kind: str  # "bytes", "words" (uint16), "pairs" (NV12's U and V as one word) or "floats"
    words: int  # of 16 bits, in a row of a strip's first tile


@dataclass(frozen=True)
class PreprocessKernelConfig:
    """Everything else that the kernel is compiled for, but the dtypes."""

    rows: int  # of a block of the result
    lanes: int
    tile_rows: int  # of the pixels that are read at once
    gather_cols: int  # of a tile that is read an element at a time
    stages: int  # of the pipeline that loads tiles ahead
    is_cubic: bool
    is_bool: bool  # read as bytes, of which any but 0 is true
    in_halves: bool  # whether the products are in float16, which is precise enough for bytes
    precision: str  # of the products otherwise
    has_ptx: bool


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


class Strips(NamedTuple):
    """How the result is split among programs."""

    across: tl.uint32
    down: tl.uint32
    groups: tl.uint32  # of interleaved channels
    width: tl.int32
    height: tl.int32


class Axis(NamedTuple):
    """How a box's rows or columns become those of the result."""

    start: tl.tensor
    length: tl.tensor
    resized: tl.tensor  # these two are the results of `fit_axis`
    first: tl.tensor
    size: tl.tensor  # in the result
    stride: tl.tensor
    is_flipped: tl.tensor
    is_area: tl.tensor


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
def _choose(swapped: tl.tensor, plain: tl.tuple, other: tl.tuple) -> Axis:
    v = ()
    for i in tl.static_range(len(plain)):
        v += (tl.where(swapped, other[i], plain[i]),)
    return Axis(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7])


@triton.jit
def _place(axis: Axis, indices: tl.tensor) -> tl.tuple:
    """For pixels of the result: where they are stored, whether they exist, and whether in a bar."""
    offsets = tl.where(axis.is_flipped, axis.size - 1 - indices, indices) * axis.stride
    bar = tl.maximum(-axis.first, 0).to(tl.int32)
    is_bar = (indices < bar) | (indices >= bar + tl.minimum(axis.resized, axis.size).to(tl.int32))
    return offsets, indices < axis.size, is_bar


@triton.jit
def _store(
    values: tl.tensor, first: tl.tensor, channel: tl.tensor, target: tl.tuple, floats: FloatBits
) -> None:
    """Clamp, fill the bars, normalise and store. `channel` counts from the program's `first`."""
    out, down, across, plane_size, exists, is_bar = target
    values = tl.clamp(values, _float(floats.low), _float(floats.high), tl.PropagateNan.ALL)
    values = tl.where(is_bar, _float(floats.fill), values)
    scale = _by_channel(
        first + channel, (floats.scale0, floats.scale1, floats.scale2, floats.scale3)
    )
    shift = _by_channel(
        first + channel, (floats.shift0, floats.shift1, floats.shift2, floats.shift3)
    )
    places = out + side_by_side(down[:, None], across[None, :] + channel * plane_size)
    tl.store(places, values * scale + shift, exists)


@kernel
def preprocess_strips(
    out: tl.tensor,
    frames: tl.tensor,
    chroma: tl.tensor,
    boxes: tl.tensor,
    flips: tl.tensor,
    shared: SharedBox,
    geometry: Geometry,
    strips: Strips,
    plane: Plane,
    uv: Plane,
    floats: FloatBits,
    FORMAT: tl.constexpr,
    UV_FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.uint32)
    band = program // strips.across.to(tl.uint32)
    left = (program - band * strips.across.to(tl.uint32)).to(tl.int32) * strips.width
    sheet = band // strips.down.to(tl.uint32)
    top = (band - sheet * strips.down.to(tl.uint32)).to(tl.int32) * strips.height
    image = (sheet // strips.groups.to(tl.uint32)).to(tl.int64)
    group = sheet.to(tl.int64) - image * strips.groups

    await_earlier_kernels(ARCH)
    x1, y1, x2, y2, flip = shared
    if boxes is not None:
        x1, x2 = _load_span(boxes + 4 * image, geometry.width)
        y1, y2 = _load_span(boxes + 4 * image + 1, geometry.height)
    if flips is not None:
        flip = tl.load(flips + image).to(tl.int32)
    tall, first_row = _fit_axis(geometry.fit, y2 - y1, x2 - x1, geometry.rows, geometry.cols)
    wide, first_col = _fit_axis(geometry.fit, x2 - x1, y2 - y1, geometry.cols, geometry.rows)
    is_area = geometry.is_area != 0
    y_axis = y1, y2 - y1, tall, first_row, geometry.rows, geometry.cols, False, is_area
    x_axis = x1, x2 - x1, wide, first_col, geometry.cols, 1, flip != 0, is_area
    rows = _choose(geometry.is_transposed != 0, y_axis, x_axis)
    cols = _choose(geometry.is_transposed != 0, x_axis, y_axis)

    channels = tl.arange(0, CONFIG.lanes) // strips.width
    lanes = tl.arange(0, CONFIG.lanes) - channels * strips.width, channels
    taps = find_taps(make_filter(cols, 1, 1, CONFIG), cols, left, strips.width)
    strip = open_strip(
        frames + image * plane.image + group * plane.group, plane, taps, lanes, FORMAT, CONFIG
    )
    if chroma is not None:
        uv_filter = make_filter(rows, uv.rows_over, uv.rows_under, CONFIG)
        uv_taps = find_taps(
            make_filter(cols, uv.cols_over, uv.cols_under, CONFIG), cols, left, strips.width
        )
        start = (
            chroma.to(tl.pointer_type(tl.uint16)) if UV_FORMAT.kind == "pairs" else chroma
        ) + image * uv.image
        u_strip = open_strip(start, uv, uv_taps, lanes, UV_FORMAT, CONFIG)
        if UV_FORMAT.kind != "pairs":
            v_strip = open_strip(start + uv.group, uv, uv_taps, lanes, UV_FORMAT, CONFIG)

    filter = make_filter(rows, 1, 1, CONFIG)
    plane_size = geometry.rows * geometry.cols
    out += (3 * image if chroma is not None else sheet.to(tl.int64) * plane.channels) * plane_size
    across, has_col, is_bar_col = _place(cols, left + lanes[0])
    for index in tl.range(
        top,
        tl.minimum(top + strips.height, rows.size),
        CONFIG.rows,
        num_stages=1,
        disable_licm=True,
    ):
        values = resample(strip, find_taps(filter, rows, index, CONFIG.rows), FORMAT, CONFIG)[0]
        values = values * _float(floats.gain) + _float(floats.offset)
        if chroma is not None:
            uv_down = find_taps(uv_filter, rows, index, CONFIG.rows)
            planes = resample(u_strip, uv_down, UV_FORMAT, CONFIG)
            if UV_FORMAT.kind != "pairs":
                planes += resample(v_strip, uv_down, UV_FORMAT, CONFIG)
        down, has_row, is_bar_row = _place(rows, index + tl.arange(0, CONFIG.rows))
        exists = has_row[:, None] & (has_col & (channels < plane.channels))[None, :]
        target = out, down, across, plane_size, exists, is_bar_row[:, None] | is_bar_col[None, :]
        if chroma is None:
            _store(values, group.to(tl.int32) * plane.channels, channels[None, :], target, floats)
        else:
            u = planes[0] * _float(floats.chroma_gain) + _float(floats.chroma_offset)
            v = planes[1] * _float(floats.chroma_gain) + _float(floats.chroma_offset)
            green = values + _float(floats.green_u) * u + _float(floats.green_v) * v
            _store(values + _float(floats.red_v) * v, 0, 0, target, floats)
            _store(green, 0, 1, target, floats)
            _store(values + _float(floats.blue_u) * u, 0, 2, target, floats)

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
from .resampling import PlaneStrides, open_strip, resample
from .weights import find_taps, make_filter

CROP, PAD = tl.constexpr(FITS.index("crop")), tl.constexpr(FITS.index("pad"))


@dataclass(frozen=True)
class PlaneFormat:
    """How the kernel reads the frames, or the chroma."""

    pixel: int  # elements from one pixel to the next that are read, gaps included
    kind: str  # "bytes", "words" (uint16), "pairs" (NV12's U and V as one word) or "floats"
    per_word: int  # elements in a 16-bit word
    words: int  # of 16 bits, in a row of a strip's first tile


@dataclass(frozen=True)
class PreprocessKernelConfig:
    """Everything else that the kernel is compiled for, but the dtypes."""

    rows: int  # of a block of the result
    outputs: int
    tile_rows: int  # of the pixels that are read at once
    gather_cols: int  # of a tile that is read an element at a time
    stages: int  # of the pipeline that loads tiles ahead
    load_words: int  # of a tile's rows that are taken at once, which bounds the registers
    is_cubic: bool
    is_bool: bool  # read as bytes, of which any but 0 is true
    in_halves: bool  # whether the products are in float16, as for uint8 and uint16
    precision: str  # of the products otherwise
    has_ptx: bool


class SharedBox(NamedTuple):
    """The box and flip of all frames, unless tensors give each its own."""

    x1: tl.int32
    y1: tl.int32
    x2: tl.int32
    y2: tl.int32
    flip: tl.int32


class ResizeGeometry(NamedTuple):
    """In the caller's rows and columns."""

    height: tl.int32
    width: tl.int32
    rows: tl.int32  # of the result
    cols: tl.int32
    fit: tl.int32  # its place in FITS
    is_area: tl.int32
    is_transposed: tl.int32


class StripGrid(NamedTuple):
    """How the result is split among programs."""

    across: tl.uint32
    down: tl.uint32
    groups: tl.uint32  # of interleaved channels
    width: tl.int32
    height: tl.int32


class BoxAxis(NamedTuple):
    """How a box's rows or columns become those of the result."""

    start: tl.tensor
    length: tl.tensor
    resized: tl.tensor  # these two are the results of `fit_axis`
    first: tl.tensor
    size: tl.tensor  # in the result
    origin: tl.tensor  # where its first pixel is stored
    stride: tl.tensor  # negative if it is flipped
    shown_start: tl.tensor  # the pixels between the bars
    shown_stop: tl.tensor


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
    middle: tl.int32  # of the range of bytes, which are centred on it while they are float16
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
def _choose(swapped: tl.tensor, plain: tl.tuple, other: tl.tuple) -> BoxAxis:
    chosen = ()
    for i in tl.static_range(len(plain)):
        chosen += (tl.where(swapped, other[i], plain[i]),)
    start, length, resized, first, size, origin, stride = chosen  # type: ignore[misc]
    bar = tl.maximum(-first, 0).to(tl.int32)
    shown_stop = bar + tl.minimum(resized, size).to(tl.int32)
    return BoxAxis(start, length, resized, first, size, origin, stride, bar, shown_stop)


@triton.jit
def _fit_box(box: tl.tuple, geometry: ResizeGeometry) -> tl.tuple:
    """The kernel's rows and columns, each as a `BoxAxis`."""
    x1, y1, x2, y2, flip = box
    tall, first_row = _fit_axis(geometry.fit, y2 - y1, x2 - x1, geometry.rows, geometry.cols)
    wide, first_col = _fit_axis(geometry.fit, x2 - x1, y2 - y1, geometry.cols, geometry.rows)
    origin, stride = tl.where(flip != 0, geometry.cols - 1, 0), tl.where(flip != 0, -1, 1)
    y_axis = y1, y2 - y1, tall, first_row, geometry.rows, 0, geometry.cols
    x_axis = x1, x2 - x1, wide, first_col, geometry.cols, origin, stride
    is_transposed = geometry.is_transposed != 0
    return _choose(is_transposed, y_axis, x_axis), _choose(is_transposed, x_axis, y_axis)


@triton.jit
def _is_bar(axis: BoxAxis, indices: tl.tensor) -> tl.tensor:
    return (indices < axis.shown_start) | (indices >= axis.shown_stop)


@triton.jit
def _finish(
    values: tl.tensor, channel: tl.tensor, block: tl.tuple, fit: tl.tensor, floats: FloatBits
) -> tl.tensor:
    """Clamp, fill the bars and normalise. `channel` is one number, or one for each output."""
    rows, ys, cols, xs = block
    values = tl.clamp(values, _float(floats.low), _float(floats.high), tl.PropagateNan.ALL)
    if fit == PAD:
        is_bar = _is_bar(rows, ys)[:, None] | _is_bar(cols, xs)[None, :]
        values = tl.where(is_bar, _float(floats.fill), values)
    scale = _by_channel(channel, (floats.scale0, floats.scale1, floats.scale2, floats.scale3))
    shift = _by_channel(channel, (floats.shift0, floats.shift1, floats.shift2, floats.shift3))
    return values * scale + shift


@triton.jit
def _to_rgb(luma: tl.tensor, chroma: tl.tuple, floats: FloatBits) -> tl.tuple:
    u = chroma[0] * _float(floats.chroma_gain) + _float(floats.chroma_offset)
    v = chroma[1] * _float(floats.chroma_gain) + _float(floats.chroma_offset)
    green = luma + _float(floats.green_u) * u + _float(floats.green_v) * v
    return luma + _float(floats.red_v) * v, green, luma + _float(floats.blue_u) * u


@triton.jit
def _outputs(width: tl.tensor, FORMAT: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Each output's column and channel: first all columns of one channel, then of the next."""
    outputs, channels = tl.arange(0, CONFIG.outputs), tl.zeros((1,), tl.int32)
    for i in tl.static_range(1, FORMAT.pixel):
        channels = channels + (outputs >= i * width)
    return outputs - channels * width, channels


@kernel
def preprocess_strips(
    out: tl.tensor,
    frames: tl.tensor,
    chroma: tl.tensor,
    boxes: tl.tensor,
    flips: tl.tensor,
    shared: SharedBox,
    geometry: ResizeGeometry,
    strips: StripGrid,
    plane: PlaneStrides,
    uv: PlaneStrides,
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
    rows, cols = _fit_box((x1, y1, x2, y2, flip), geometry)
    is_area, middle = geometry.is_area != 0, _float(floats.middle)

    outputs = _outputs(strips.width, FORMAT, CONFIG)
    filter = make_filter(rows, 1, 1, is_area, CONFIG)
    taps = find_taps(make_filter(cols, 1, 1, is_area, CONFIG), cols, left, strips.width)
    frames += image * plane.image + group * plane.group
    strip = open_strip(frames, plane, taps, outputs, FORMAT, CONFIG)
    if chroma is not None:
        uv_filter = make_filter(rows, uv.rows_over, uv.rows_under, is_area, CONFIG)
        across = make_filter(cols, uv.cols_over, uv.cols_under, is_area, CONFIG)
        uv_taps = find_taps(across, cols, left, strips.width)
        if UV_FORMAT.kind == "pairs":
            start = chroma.to(tl.pointer_type(tl.uint16)) + image * uv.image
        else:
            start = chroma + image * uv.image
            v_strip = open_strip(start + uv.group, uv, uv_taps, outputs, UV_FORMAT, CONFIG)
        u_strip = open_strip(start, uv, uv_taps, outputs, UV_FORMAT, CONFIG)

    plane_size = geometry.rows * geometry.cols
    out += sheet.to(tl.int64) * (plane.channels if chroma is None else 3) * plane_size
    bottom = tl.minimum(top + strips.height, rows.size)
    # Values that are hoisted out of this loop would take registers from the loops within it.
    for index in tl.range(top, bottom, CONFIG.rows, num_stages=1, disable_licm=True):
        luma = resample(strip, find_taps(filter, rows, index, CONFIG.rows), middle, FORMAT, CONFIG)[
            0
        ]
        results = (luma * _float(floats.gain) + _float(floats.offset),)
        if chroma is not None:
            down = find_taps(uv_filter, rows, index, CONFIG.rows)
            planes = resample(u_strip, down, middle, UV_FORMAT, CONFIG)
            if UV_FORMAT.kind != "pairs":
                planes += resample(v_strip, down, middle, UV_FORMAT, CONFIG)
            results = _to_rgb(results[0], planes, floats)
        # The width is always the strip's. Hiding that keeps these vectors from being hoisted too.
        columns, channels = _outputs(tl.where(index < bottom, strips.width, 0), FORMAT, CONFIG)
        ys, xs = index + tl.arange(0, CONFIG.rows), left + columns
        is_used = (columns < strips.width) & (channels < plane.channels) & (xs < cols.size)
        exists = (ys < bottom)[:, None] & is_used[None, :]
        offsets = rows.origin + cols.origin + xs * cols.stride + channels * plane_size
        for i in tl.static_range(len(results)):
            channel = (
                i
                if chroma is not None
                else (group.to(tl.int32) * plane.channels + channels)[None, :]
            )
            values = _finish(results[i], channel, (rows, ys, cols, xs), geometry.fit, floats)
            places = side_by_side(ys[:, None] * rows.stride, offsets[None, :] + i * plane_size)
            tl.store(out + places, values, exists)

"""A decoded frame as an array. The layout is worked out once, from the first frame."""

import ctypes
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..reader import Array
from .track import av_version

Convert = Callable[[Any], Array]

LUMA_WEIGHTS = 19595, 38470, 7471  # BT.601's for red, green and blue, out of 65536
# Packed formats: which sample is the first luma, and how many samples further the next one is.
PACKED_LUMA = {"yuyv422|yvyu422|ya": (0, 2), "uyvy422": (1, 2), "xyz": (1, 3)}
HIGH_BITS = r"p[024]1|xyz|.*msb"
# From FFmpeg's AVColorSpace to numbers that swscale shares. Any other is taken as BT.601.
MATRICES, BT601 = {1: 1, 4: 4, 7: 7, 9: 9, 10: 9}, 5
UNCONVERTED = {8: "YCgCo", 11: "YDzDx", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-R", 17: "YCgCo-R"}
LIMITED_RANGE, FULL_RANGE = 1, 2
WIDEST_VECTOR = 64  # pixels that swscale writes at once, at most
UNSPECIFIED = 2  # of a transfer function, or of primaries


def bit_depth(format: Any) -> int:
    if format.name.startswith("bayer"):
        return int(format.bits_per_pixel)
    return int(max(component.bits for component in format.components))


def _stored_dtype(format: Any) -> np.dtype[Any]:
    kind = "f" if re.search("f(16|32)", format.name) else "u"
    size = next(size for size in (1, 2, 4) if bit_depth(format) <= 8 * size)
    return np.dtype(f"{'>' if format.is_big_endian else '<'}{kind}{size}")


def _is_rgb_coded(format: Any) -> bool:
    return bool(format.is_rgb and not format.has_palette and not format.name.startswith("bayer"))


def is_gray(format: Any) -> bool:
    return bool(format.name.startswith(("gray", "ya")))


def stored_range(frame: Any) -> str | None:
    name = frame.format.name
    if frame.format.has_palette:
        return None
    if name.startswith("yuvj"):
        return "full"
    stated = {LIMITED_RANGE: "limited", FULL_RANGE: "full"}.get(frame.color_range)
    # Players take YUV that does not say as limited, and RGB and gray as full.
    is_yuv = len(frame.format.components) > 2 and not (frame.format.is_rgb or "xyz" in name)
    return stated or ("limited" if is_yuv else "full")


def color_range(frame: Any, color: str) -> str | None:
    """Of the pixels that `pixel_reader` gives."""
    is_converted = color == "rgb" and not _is_rgb_coded(frame.format)
    return "full" if is_converted else stored_range(frame)


def _bottom_up_memory(plane: Any) -> Any:
    """PyAV's versions differ on where the buffer of such a plane starts, but not on row 0."""
    lowest = plane.buffer_ptr + (plane.height - 1) * plane.line_size
    memory: Any = (ctypes.c_char * plane.buffer_size).from_address(lowest)
    memory.owner = plane
    return memory


def _samples(
    first: Any,
    dtype: np.dtype[Any],
    index: int = 0,
    skip: int = 0,
    step: int = 1,
    shape: tuple[int, int] | None = None,
) -> Convert:
    """A view of every `step`-th sample of a plane's rows, from sample `skip` on."""
    shape = shape or (first.height, first.width)
    offset, stride = skip * dtype.itemsize, step * dtype.itemsize
    plane_of, ndarray = type(first.planes[0]), np.ndarray  # `planes` would make all of them

    def view(frame: Any) -> Array:
        plane = plane_of(frame, index)
        pitch = plane.line_size
        if pitch >= 0:
            return ndarray(shape, dtype, plane, offset, (pitch, stride))
        top_row = offset - pitch * (shape[0] - 1)
        return ndarray(shape, dtype, _bottom_up_memory(plane), top_row, (pitch, stride))

    return view


def plane_view(frame: Any, index: int) -> Array:
    """One plane of a planar frame."""
    shape = frame.planes[index].height, frame.planes[index].width
    return _samples(frame, _stored_dtype(frame.format), index, shape=shape)(frame)


def _component(first: Any, index: int = 0, skip: int = 0, step: int = 1) -> Convert:
    view = _samples(first, _stored_dtype(first.format), index, skip, step)
    if re.match(HIGH_BITS, first.format.name) and (shift := 16 - bit_depth(first.format)):
        return lambda frame: view(frame) >> shift
    return view


def _stored_components(first: Any) -> list[Convert]:
    """The luma alone, or red, green and blue."""
    format, name, width = first.format, first.format.name, first.width
    if name.startswith("mono"):
        packed = _samples(first, np.dtype("u1"), shape=(first.height, -(-width // 8)))
        flip = np.uint8(255 if name == "monow" else 0)
        return [lambda frame: np.unpackbits(packed(frame) ^ flip, axis=1, count=width)]
    for names, place in PACKED_LUMA.items():
        if re.match(names, name):
            return [_component(first, 0, *place)]
    if not format.is_rgb and not format.is_planar and len(format.components) > 2:
        planar = "yuv444p" if bit_depth(format) == 8 else f"yuv444p{bit_depth(format)}le"
        return [lambda frame: plane_view(frame.reformat(format=planar), 0)]
    if not _is_rgb_coded(format):
        return [_component(first)]
    if format.is_planar:
        return [_component(first, component.plane) for component in format.components[:3]]
    order = re.split(r"f|[1-9]", name)[0]  # such as "bgr0" or "argb"
    return [_component(first, 0, order.index(color), len(order)) for color in "rgb"]


def color_tags(frame: Any) -> tuple[int, int]:
    """Its matrix and its range, as swscale numbers them."""
    levels = LIMITED_RANGE if stored_range(frame) == "limited" else FULL_RANGE
    return MATRICES.get(frame.colorspace, BT601), levels


def converter(av: Any, width: int, format: str, tags: tuple[int, int] | None = None) -> Any:
    """Converts to that format and those tags, by each frame's own, which a splice may change."""
    # Older PyAV pads rows so little that one thread's last vector may land in another's row.
    may_spill = width % WIDEST_VECTOR and av_version(av) < (18, 1, 1)
    reformatter = av.video.reformatter.VideoReformatter()

    def convert(frame: Any) -> Any:
        matrix, levels = color_tags(frame)
        if (matrix, levels) == tags:
            return frame
        # Older PyAV passes these tags on, and swscale refuses some though it has no use for them.
        frame.colorspace, frame.color_trc, frame.color_primaries = matrix, UNSPECIFIED, UNSPECIFIED
        new_matrix, new_levels = tags or (matrix, FULL_RANGE)
        return reformatter.reformat(
            frame,
            format=format,
            src_colorspace=matrix,
            dst_colorspace=new_matrix,
            src_color_range=levels,
            dst_color_range=new_levels,
            threads=1 if may_spill else 0,  # 0 is all cores
        )

    return convert


def _weigh(red: Array, green: Array, blue: Array) -> Array:
    dtype = red.dtype.newbyteorder("=")
    wide = np.float64 if dtype.kind == "f" else np.uint32 if dtype.itemsize <= 2 else np.uint64
    total: Array = np.multiply(red, LUMA_WEIGHTS[0], dtype=wide)
    total += np.multiply(green, LUMA_WEIGHTS[1], dtype=wide)
    total += np.multiply(blue, LUMA_WEIGHTS[2], dtype=wide)
    if dtype.kind == "f":
        total /= 65536
    else:
        total += 32768
        total >>= 16
    return total.astype(dtype)


def palette_entries(frame: Any) -> Array:
    """The red, green and blue of each index. FFmpeg stores them as ARGB words."""
    words = np.frombuffer(frame.planes[1], np.uint32, 256)
    return (words[:, None] >> np.array([16, 8, 0], np.uint32)).astype(np.uint8)


def palette_luma(entries: Array, indices: Array) -> Array:
    return _weigh(*entries.T).take(indices)


def _stretched(read: Convert, depth: int, black: int = 16, white: int = 235) -> Convert:
    """To full range, from levels that are given as for 8 bits."""
    top, unit = 2**depth - 1, 2 ** (depth - 8)
    levels = (np.arange(top + 1) - black * unit) * (top / ((white - black) * unit))
    table = levels.round().clip(0, top).astype(np.min_scalar_type(top))
    return lambda frame: table.take(read(frame), mode="clip")


def _needs_swscale(format: Any, color: str) -> bool:
    if _is_rgb_coded(format):
        return not format.is_planar and bit_depth(format) % 8 > 0  # its samples share bytes
    return color == "rgb" and not is_gray(format)


def pixel_reader(av: Any, first: Any, color: str) -> Convert:
    """What gives the pixels of frames that are laid out as `first` is.

    `color` is "luma", "rgb", or for a grey video "gray", which is one channel of "rgb".
    """
    if _needs_swscale(first.format, color):
        depth = bit_depth(first.format)
        to_rgb = converter(av, first.width, "rgb24" if depth <= 8 else f"gbrp{depth}le")
        read = pixel_reader(av, to_rgb(first), color)
        # From limited range, swscale's deep white is only 255 shifted left, such as 1020.
        deep = _stretched(read, depth, 0, 255) if 8 < depth <= 16 else read
        return lambda frame: (deep if stored_range(frame) == "limited" else read)(to_rgb(frame))
    height, width = first.height, first.width
    components = _stored_components(first)
    if color == "luma":
        if len(components) == 1:
            return components[0]
        return lambda frame: _weigh(*(component(frame) for component in components))
    if first.format.name == "rgb24":
        rows = _samples(first, np.dtype("u1"), shape=(height, 3 * width))
        return lambda frame: rows(frame).reshape(height, width, 3).transpose(2, 0, 1)
    if len(components) == 3:
        return lambda frame: np.stack([component(frame) for component in components])
    gray, dtype = components[0], _stored_dtype(first.format)
    if stored_range(first) == "limited" and dtype.kind == "u" and dtype.itemsize <= 2:
        gray = _stretched(gray, bit_depth(first.format))  # which swscale does not do for gray
    return (
        gray if color == "gray" else lambda frame: np.broadcast_to(gray(frame), (3, height, width))
    )

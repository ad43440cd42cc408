"""Parses the options that say how frames lie in flat bytes: shape, dtype, pitch and format."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from .interop import DTYPES, Encoding
from .packings import PACKINGS
from .pixel_formats import PIXEL_FORMATS, PixelFormat

_LAYOUTS = ("HWC", "CHW", "HW")
# Only this many items of `shape` are read, in case it is a whole image or an endless iterator.
_MOST_SIZES = 8


class RawFrameSize(NamedTuple):
    rows: int
    row_bytes: int
    pitch: int
    frame_bytes: int


def measure(
    shape: tuple[int, ...],
    layout: str | None,
    itemsize: int,
    pitch: object,
    fmt: PixelFormat | None,
) -> RawFrameSize:
    """Work out the bytes of one row and of one whole frame, including padding and chroma."""
    row_dims = 2 if layout == "HWC" else 1
    rows = math.prod(shape[:-row_dims])
    row_bytes = itemsize * (fmt.row_samples(shape[-1]) if fmt else math.prod(shape[-row_dims:]))
    step = row_bytes if pitch is None else _parse_pitch(pitch, row_bytes)
    chroma_rows, _, chroma_pitch = fmt.chroma_rows(rows, shape[-1], step) if fmt else (0, 0, 0)
    if (frame_bytes := rows * step + chroma_rows * chroma_pitch) >= 2**63:
        raise ValueError(
            f"a frame of the shape {shape} with a pitch of {step} takes {frame_bytes:,} bytes, but "
            "the limit is that of a tensor, below 2**63."
        )
    return RawFrameSize(rows, row_bytes, step, frame_bytes)


def parse_options(
    layout: Any, dtype: object, pixel_format: object
) -> tuple[str | None, Encoding | None, PixelFormat | None]:
    layout = None if layout is None else _parse_layout(layout)
    encoding = None if dtype is None else _parse_dtype(dtype)
    fmt = None if pixel_format is None else _parse_pixel_format(pixel_format)
    if fmt is not None:
        _check_format_options(fmt, layout, encoding)
        encoding = encoding or Encoding(fmt.dtype)
    return layout, encoding, fmt


def _parse_layout(layout: object) -> str:
    name = layout.strip().upper() if isinstance(layout, str) else None
    if name is None or name not in _LAYOUTS:
        raise (TypeError if name is None else ValueError)(
            f"layout must be 'HWC', 'CHW' or 'HW', but is {layout!r}. Name only the last "
            "dimensions: 'HWC' also fits a batch of shape (N, H, W, C)."
        )
    return name


def _parse_pixel_format(pixel_format: object) -> PixelFormat:
    name = pixel_format.strip().lower() if isinstance(pixel_format, str) else None
    if name is not None and name in PIXEL_FORMATS:
        return PIXEL_FORMATS[name]
    raise (TypeError if name is None else ValueError)(
        f"pixel_format must be one of {', '.join(PIXEL_FORMATS)}, but is {pixel_format!r}. For "
        'packed colour such as RGB, pass shape=(H, W, C) and layout="HWC" instead.'
    )


def parse_packing(
    packing: object, layout: str | None, encoding: Encoding | None, fmt: PixelFormat | None
) -> str:
    name = packing.strip().lower() if isinstance(packing, str) else None
    if name is None or name not in PACKINGS:
        raise (TypeError if name is None else ValueError)(
            f"packing must be one of {', '.join(PACKINGS)}, but is {packing!r}."
        )
    if fmt is not None:
        raise ValueError(f"packing={name!r} conflicts with pixel_format={fmt.name!r}. Give one.")
    if encoding not in (None, Encoding(torch.uint16)):
        raise ValueError(
            f"dtype {encoding} conflicts with packing={name!r}, which gives uint16. "
            "Leave dtype out."
        )
    if layout == "HWC":
        raise ValueError(
            f"packing={name!r} is for grey or Bayer rows, which have no interleaved channels. "
            'Leave the channels out, or pass layout="CHW" for planes.'
        )
    return name


def packed_shape(shape: tuple[int, ...], packing: str) -> tuple[int, ...]:
    """`shape` with the bytes of a row in place of its pixels."""
    group, width = PACKINGS[packing], shape[-1]
    groups, left = divmod(width, len(group.pixels))
    if left:
        raise ValueError(
            f"{packing} packs {len(group.pixels)} pixels into {group.group_bytes} bytes, so a row "
            f"of {width} pixels does not fit. Count the width in pixels, not bytes; if the rows "
            f"are padded, give the padded width, such as {(groups + 1) * len(group.pixels)}."
        )
    return (*shape[:-1], groups * group.group_bytes)


def parse_plane(plane: object, fmt: PixelFormat | None) -> str:
    name = plane.strip().lower() if isinstance(plane, str) else None
    if name is None or name not in ("y", "uv"):
        raise (TypeError if name is None else ValueError)(
            f"plane must be 'y' or 'uv', but is {plane!r}. U and V are the two channels of 'uv'."
        )
    if name == "uv" and fmt is None:
        raise ValueError(
            f"plane={plane!r} needs a pixel_format, such as 'nv12', to say where the chroma lies."
        )
    if name == "uv" and fmt is not None and fmt.chroma == "none":
        raise ValueError(
            f"plane={plane!r} conflicts with pixel_format={fmt.name!r}, which is grey and has no "
            "chroma. Leave plane out."
        )
    return name


def _parse_dtype(dtype: Any) -> Encoding:
    if isinstance(dtype, torch.dtype | str):
        known = DTYPES.get(str(dtype).strip().lower().removeprefix("torch."))
        if known is not None:
            return Encoding(known)
    try:
        return Encoding.from_numpy(np.dtype(dtype.strip() if isinstance(dtype, str) else dtype))
    except (TypeError, ValueError, OverflowError, SyntaxError):  # NumPy evaluates some strings
        raise TypeError(
            f"dtype must be a torch or NumPy dtype among {', '.join(DTYPES)}, but is {dtype!r}. "
            "Write, for example, torch.uint16, or '>u2' for big-endian."
        ) from None


def parse_shape(shape: Any, layout: str | None, fmt: PixelFormat | None) -> tuple[int, ...]:
    try:
        if isinstance(shape, set | dict | bytes):
            raise TypeError
        sizes = tuple(_integer(size) for size in itertools.islice(shape, _MOST_SIZES))
    except TypeError:
        raise TypeError(
            f"shape must be a sequence of integers, but is {shape!r}. Give rows first, as in "
            "shape=(1080, 1920)."
        ) from None
    names = layout or "HW"
    if len(sizes) != len(names) or min(sizes) < 1:
        context = f" with layout={layout!r}" if layout else ""
        channels = "" if fmt or layout else ' Frames with channels need layout="HWC" or "CHW".'
        raise ValueError(
            f"shape must be ({', '.join(names)}){context}, all positive, but is {sizes}. Give the "
            f"size of one frame: their number follows from the size of the data.{channels}"
        )
    return sizes


def parse_bytes(name: str, value: object) -> int:
    try:
        return _integer(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer number of bytes, but is {value!r}.") from None


def _parse_pitch(value: object, row_bytes: int) -> int:
    pitch = parse_bytes("pitch", value)
    if pitch < row_bytes:
        raise ValueError(
            f"pitch must be at least the {row_bytes} bytes of one row, but is {pitch}. Count it in "
            "bytes, not pixels, and give shape with rows first."
        )
    return pitch


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)


def _check_format_options(fmt: PixelFormat, layout: str | None, encoding: Encoding | None) -> None:
    if layout not in (None, "HW"):
        raise ValueError(
            f"layout={layout!r} conflicts with pixel_format={fmt.name!r}, which sets the order "
            "of the samples itself. Leave layout out."
        )
    if encoding is not None and encoding.dtype != fmt.dtype:
        raise ValueError(
            f"dtype {encoding} conflicts with pixel_format={fmt.name!r}, whose samples are "
            f"{Encoding(fmt.dtype)}. Leave dtype out."
        )

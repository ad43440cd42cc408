"""Anything that holds pixels, as a tensor of frames."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ._interop import DTYPES, Encoding, decode, is_pil_image, to_tensor
from ._pixel_formats import PIXEL_FORMATS, SAME_LUMA, PixelFormat

__all__ = ["as_frames"]

_LAYOUTS = ("HWC", "CHW", "HW")
_BYTE_DTYPES = (torch.uint8, torch.int8)


def as_frames(
    data: object,
    *,
    layout: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | npt.DTypeLike | None = None,
    pitch: int | None = None,
    pixel_format: str | None = None,
) -> Tensor:
    """Return `data` as a tensor of shape `(..., H, W)`, on the device where it already is.

    The result shares memory with `data` wherever torch can describe that memory. Flipped,
    big-endian and misaligned data and PIL images are copied. Tensors cannot be marked read-only,
    so do not write to a view of read-only data.

    Args:
        data: A tensor, NumPy array, PIL image, DLPack or CUDA array, or a buffer such as `bytes`.
        layout: The order of the last dimensions of `data`, or of `shape`. `"HWC"` moves the
            channels in front of the rows. `"CHW"` and `"HW"` leave the order as it is.
        shape: The size of one frame in flat data, which is cut into `(T, H, W)`. With `layout`
            it may be `(H, W, C)` or `(C, H, W)`, and the result is `(T, C, H, W)`.
        dtype: How flat bytes are read: a torch or NumPy dtype, such as `">u2"` for big-endian.
            It never converts values. The default is the dtype of `pixel_format` or of `data`.
        pitch: Bytes from the start of one row of flat data to the start of the next.
        pixel_format: `"nv12"`, `"i420"`, `"yuyv"`, `"uyvy"`, `"p010"`, `"gray8"` or `"gray16"`.
            The result is the luma as it is stored: p010 keeps its 10 bits in the high bits.

    Raises:
        TypeError: `data` or an argument is of a kind that is not supported.
        ValueError: The arguments conflict with each other or do not fit `data`.

    Example:
        >>> as_frames(bytes(2 * 720 * 640), shape=(480, 640), pixel_format="nv12").shape
        torch.Size([2, 480, 640])
    """
    layout = None if layout is None else _parse_layout(layout)
    encoding = None if dtype is None else _parse_dtype(dtype)
    luma = None if pixel_format is None else _parse_pixel_format(pixel_format)
    if luma is not None:
        _check_luma_options(luma, layout, encoding)
        encoding = encoding or Encoding(luma.dtype)
    if pitch is not None and shape is None:
        raise ValueError(
            f"pitch={pitch!r} needs shape=(H, W): it describes the rows of flat data. To drop the "
            "padding of an array that has rows already, pass data[..., :W]."
        )

    frames = to_tensor(data)
    if is_pil_image(data):
        _check_pil_options(layout, shape, pixel_format)
        if frames.dim() == 3:
            layout = "HWC"
        elif layout == "HWC":
            frames = frames.unsqueeze(-1)
    if encoding is not None:
        encoding = _encoding_left_to_apply(encoding, data, frames, luma, flat=shape is not None)

    if shape is not None:
        frames = _cut(frames, _parse_shape(shape, layout, luma), layout, encoding, pitch, luma)
    else:
        _check_dimensions(frames, layout, luma)
        if luma is not None:
            frames = luma.luma_of_array(frames)
    return frames.movedim(-1, -3) if layout == "HWC" else frames


def _cut(
    data: Tensor,
    shape: tuple[int, ...],
    layout: str | None,
    encoding: Encoding | None,
    pitch: int | None,
    luma: PixelFormat | None,
) -> Tensor:
    """Flat `data` as `(T, *shape)`. With an `encoding`, `data` holds the pixels' bytes."""
    if not _is_flat(data):
        raise ValueError(
            f"shape={shape} cuts flat data into frames, but data already has shape "
            f"{tuple(data.shape)}. Leave shape out, or pass data.reshape(-1)."
        )
    flat = data.reshape(-1)
    pixel = encoding or Encoding(flat.dtype)
    size = pixel.dtype.itemsize
    row_dims = 2 if layout == "HWC" else 1
    rows = math.prod(shape[:-row_dims])
    row_samples = luma.row_samples(shape[-1]) if luma else math.prod(shape[-row_dims:])
    row_bytes = row_samples * size
    pitch = row_bytes if pitch is None else _parse_pitch(pitch, row_bytes)
    frame_bytes = rows * pitch + (luma.chroma_bytes(rows, shape[-1], pitch) if luma else 0)

    total_bytes = flat.numel() * flat.element_size()
    count, left_over = total_bytes // frame_bytes, total_bytes % frame_bytes
    if left_over:
        raise ValueError(
            f"data of {total_bytes:,} bytes does not divide into frames of {frame_bytes:,} bytes "
            f"(shape {shape}, {luma.name if luma else pixel}, pitch {pitch}): {left_over:,} bytes "
            f"are left over after {count:,} whole frames. Check shape, dtype, pitch and "
            "pixel_format, or slice off any header or partial frame."
        )

    # Slicing in the data's own dtype keeps autograd history, so bytes are the last resort.
    if pitch % flat.element_size():
        flat, encoding = flat.contiguous().view(torch.uint8), pixel
    elif encoding is not None:
        flat = flat.view(torch.uint8)
    unit = flat.element_size()
    planes = flat.view(count, frame_bytes // unit)[:, : rows * pitch // unit]
    samples = planes.view(count, rows, pitch // unit)[..., : row_bytes // unit]
    if encoding is not None:
        samples = decode(samples.view(count, rows, row_samples, size), encoding)
    return luma.luma_of_rows(samples, shape[-1]) if luma else samples.view(count, *shape)


def _is_flat(data: Tensor) -> bool:
    """Also true of the single row in which OpenCV returns an unconverted camera frame."""
    return sum(length != 1 for length in data.shape) <= 1


def _encoding_left_to_apply(
    wanted: Encoding, data: object, tensor: Tensor, luma: PixelFormat | None, *, flat: bool
) -> Encoding | None:
    """`wanted` if `tensor` holds the pixels' bytes, or None if it holds their values."""
    was_swapped = not getattr(getattr(data, "dtype", None), "isnative", True)
    if wanted.dtype == tensor.dtype and (was_swapped or not wanted.swapped):
        return None
    if flat and tensor.dtype in _BYTE_DTYPES:
        return wanted
    asked = f"pixel_format={luma.name!r} needs {wanted}" if luma else f"dtype is {wanted}"
    raise ValueError(
        f"{asked}, but data holds {Encoding(tensor.dtype)}. Values are never converted, and only "
        "flat bytes with shape=(H, W) are read as another dtype. To convert, call .to(dtype) on "
        "the result. To reinterpret, pass the data's flat uint8 view with shape=(H, W)."
    )


def _check_dimensions(frames: Tensor, layout: str | None, luma: PixelFormat | None) -> None:
    if frames.dim() < 2 or (luma is not None and _is_flat(frames)):
        raise ValueError(
            f"data of shape {tuple(frames.shape)} is flat, but frames are (..., H, W). Pass "
            "shape=(H, W) to cut it into frames."
        )
    if layout is not None and frames.dim() < len(layout):
        raise ValueError(
            f"layout={layout!r} needs at least 3 dimensions, but data has shape "
            f"{tuple(frames.shape)}. Leave layout out for frames without channels."
        )


def _check_luma_options(luma: PixelFormat, layout: str | None, encoding: Encoding | None) -> None:
    if layout not in (None, "HW"):
        raise ValueError(
            f"layout={layout!r} conflicts with pixel_format={luma.name!r}, whose luma has no "
            "channels. Leave layout out."
        )
    if encoding is not None and encoding.dtype != luma.dtype:
        raise ValueError(
            f"dtype {encoding} conflicts with pixel_format={luma.name!r}, whose luma is "
            f"{Encoding(luma.dtype)}. Leave dtype out."
        )


def _check_pil_options(layout: str | None, shape: object, pixel_format: str | None) -> None:
    options = {
        "layout": None if layout == "HWC" else layout,
        "shape": shape,
        "pixel_format": pixel_format,
    }
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name}={value!r} does not apply to a PIL image, which knows its own size and "
                f"mode and comes out channels first. Leave {name} out; image.resize() and "
                "image.convert() change the image."
            )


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
    advice = 'For packed colour such as RGB, pass shape=(H, W, C) and layout="HWC" instead.'
    for known, other_names in SAME_LUMA.items():
        if name in other_names:
            advice = f"Use {known!r}, which has the same luma."
    raise (TypeError if name is None else ValueError)(
        f"pixel_format must be one of {', '.join(PIXEL_FORMATS)}, but is {pixel_format!r}. {advice}"
    )


def _parse_dtype(dtype: Any) -> Encoding:
    if isinstance(dtype, torch.dtype | str):
        known = DTYPES.get(str(dtype).strip().lower().removeprefix("torch."))
        if known is not None:
            return Encoding(known)
    try:
        return Encoding.from_numpy(np.dtype(dtype.strip() if isinstance(dtype, str) else dtype))
    except (TypeError, ValueError, SyntaxError):  # NumPy evaluates parts of some strings
        raise TypeError(
            f"dtype must be a torch or NumPy dtype among {', '.join(DTYPES)}, but is {dtype!r}. "
            "Write, for example, torch.uint16, or '>u2' for big-endian."
        ) from None


def _parse_shape(shape: Any, layout: str | None, luma: PixelFormat | None) -> tuple[int, ...]:
    try:
        if isinstance(shape, set | dict | bytes):
            raise TypeError
        sizes = tuple(_integer(size) for size in shape)
    except TypeError:
        raise TypeError(
            f"shape must be a sequence of integers, but is {shape!r}. Give rows first, as in "
            "shape=(1080, 1920)."
        ) from None
    names = layout or "HW"
    if len(sizes) != len(names) or min(sizes) < 1:
        context = f" with layout={layout!r}" if layout else ""
        channels = "" if luma or layout else ' Frames with channels need layout="HWC" or "CHW".'
        raise ValueError(
            f"shape must be ({', '.join(names)}){context}, all positive, but is {sizes}. Give the "
            f"size of one frame: their number follows from the size of the data.{channels}"
        )
    return sizes


def _parse_pitch(pitch: object, row_bytes: int) -> int:
    try:
        pitch = _integer(pitch)
    except TypeError:
        raise TypeError(f"pitch must be an integer number of bytes, but is {pitch!r}.") from None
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

"""`as_frames`, which views arrays, images and raw buffers as tensors of frames."""

from collections.abc import Sequence

import numpy.typing as npt
import torch
from torch import Tensor

from .interop import Encoding, decode, is_pil_image, to_tensor
from .pixel_formats import PixelFormat
from .raw_layout import measure, parse_options, parse_plane, parse_shape

__all__ = ["as_frames"]

_BYTE_DTYPES = (torch.uint8, torch.int8)


def as_frames(
    data: object,
    *,
    layout: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | npt.DTypeLike | None = None,
    pitch: int | None = None,
    pixel_format: str | None = None,
    plane: str = "y",
) -> Tensor:
    """Return `data` as a tensor of shape `(..., H, W)`, on the device where it already is.

    The result shares memory with `data` wherever torch can describe that memory. Flipped,
    big-endian and misaligned data, PIL images and chroma that is stored with V first are copied.
    Our ops refuse to write to a view of read-only data. Torch's own in-place ops cannot tell, so
    clone such a view for them.

    Args:
        data: A tensor, NumPy array, PIL image, DLPack or CUDA array, or a buffer such as `bytes`.
        layout: The order of the last dimensions of `data`, or of `shape`. `"HWC"` moves the
            channels in front of the rows. `"CHW"` and `"HW"` leave the order as it is.
        shape: The size of one frame in flat data, which is cut into `(T, H, W)`. With `layout`
            it may be `(H, W, C)` or `(C, H, W)`, and the result is `(T, C, H, W)`.
        dtype: How flat bytes are read: a torch or NumPy dtype, such as `">u2"` for big-endian.
            It never converts values. The default is the dtype of `pixel_format` or of `data`.
        pitch: Bytes from the start of one row of flat data to the start of the next.
        pixel_format: `"nv12"`, `"nv21"`, `"i420"`, `"yv12"`, `"yuyv"`, `"yvyu"`, `"uyvy"`,
            `"vyuy"`, `"p010"`, `"gray8"` or `"gray16"`, or another usual name of one, such as
            `"yuv420p"`, `"YUY2"` or `"Mono8"`. Values are as they are stored: p010 keeps its 10
            bits in the high bits.
        plane: `"y"` gives the luma of `pixel_format`. `"uv"` gives its chroma as `(..., 2, h, w)`,
            with U first and at the size at which it is stored.

    Returns:
        A plain tensor with the rows and columns last.

    Raises:
        TypeError: `data` or an argument is of a kind that is not supported.
        ValueError: The arguments conflict with each other or do not fit `data`.

    Example:
        >>> buffer = bytes(2 * 720 * 640)
        >>> torchframes.as_frames(buffer, shape=(480, 640), pixel_format="nv12").shape
        torch.Size([2, 480, 640])
        >>> torchframes.as_frames(buffer, shape=(480, 640), pixel_format="nv12", plane="uv").shape
        torch.Size([2, 2, 240, 320])
    """
    layout, encoding, fmt = parse_options(layout, dtype, pixel_format)
    plane = parse_plane(plane, fmt)
    if pitch is not None and shape is None:
        raise ValueError(
            f"pitch={pitch!r} needs shape=(H, W): it describes the rows of flat data. To drop the "
            "padding of an array that has rows already, pass data[..., :W]."
        )

    # `FrameFile` cannot be imported here, because its module imports this one.
    if hasattr(data, "_lend"):
        raise TypeError(
            "data is an opened file, which may not fit in memory. Stream it with map_chunks, "
            "FrameAccumulator.extend or a chunked_ function, or read all its frames with "
            "data.read()."
        )
    frames = to_tensor(data)
    if is_pil_image(data):
        _check_pil_options(layout, shape, pixel_format)
        if frames.dim() == 3:
            layout = "HWC"
        elif layout == "HWC":
            frames = frames.unsqueeze(-1)
    if encoding is not None:
        encoding = _encoding_left_to_apply(encoding, data, frames, fmt, flat=shape is not None)

    if shape is not None:
        frames = _split_into_frames(
            frames, parse_shape(shape, layout, fmt), layout, encoding, pitch, fmt, plane
        )
    else:
        _check_dimensions(frames, layout, fmt)
        if fmt is not None:
            frames = fmt.luma_of_array(frames) if plane == "y" else fmt.chroma_of_array(frames)
    return frames.movedim(-1, -3) if layout == "HWC" else frames


def _split_into_frames(
    data: Tensor,
    shape: tuple[int, ...],
    layout: str | None,
    encoding: Encoding | None,
    pitch: int | None,
    fmt: PixelFormat | None,
    plane: str,
) -> Tensor:
    """Cut flat `data` into frames. With an `encoding`, `data` holds the pixels' bytes."""
    if not _is_flat(data):
        raise ValueError(
            f"shape={shape} cuts flat data into frames, but data already has shape "
            f"{tuple(data.shape)}. Leave shape out, or pass data.reshape(-1)."
        )
    flat = data.reshape(-1)
    pixel = encoding or Encoding(flat.dtype)
    size = pixel.dtype.itemsize
    rows, row_bytes, pitch, frame_bytes = measure(shape, layout, size, pitch, fmt)

    total_bytes = flat.numel() * flat.element_size()
    count, left_over = total_bytes // frame_bytes, total_bytes % frame_bytes
    if left_over:
        raise ValueError(
            f"data of {total_bytes:,} bytes does not divide into frames of {frame_bytes:,} bytes "
            f"(shape {shape}, {fmt.name if fmt else pixel}, pitch {pitch}): {left_over:,} bytes "
            f"are left over after {count:,} whole frames. Check shape, dtype, pitch and "
            "pixel_format, or slice off any header or partial frame."
        )

    # Viewing the data as bytes loses its autograd history, so do that only where it is needed.
    if pitch % flat.element_size():
        flat, encoding = flat.contiguous().view(torch.uint8), pixel
    elif encoding is not None:
        flat = flat.view(torch.uint8)
    start = 0
    if fmt is not None and plane == "uv" and fmt.chroma != "packed":
        start = rows * pitch
        rows, row_bytes, pitch = fmt.chroma_rows(rows, shape[-1], pitch)
    unit = flat.element_size()
    planes = flat.view(count, frame_bytes // unit).narrow(1, start // unit, rows * pitch // unit)
    samples = planes.view(count, rows, pitch // unit)[..., : row_bytes // unit]
    if encoding is not None:
        samples = decode(samples.view(count, rows, row_bytes // size, size), encoding)
    if fmt is None:
        return samples.view(count, *shape)
    return fmt.luma_of_rows(samples, shape[-1]) if plane == "y" else fmt.chroma_of_rows(samples)


def _is_flat(data: Tensor) -> bool:
    """Whether at most one dimension is longer than 1. OpenCV gives raw frames as `(1, N)`."""
    return sum(length != 1 for length in data.shape) <= 1


def _encoding_left_to_apply(
    wanted: Encoding, data: object, tensor: Tensor, fmt: PixelFormat | None, *, flat: bool
) -> Encoding | None:
    """Return `wanted` if `tensor` holds bytes to decode, or None if it holds the pixel values."""
    was_swapped = not getattr(getattr(data, "dtype", None), "isnative", True)
    if wanted.dtype == tensor.dtype and (was_swapped or not wanted.swapped):
        return None
    if flat and tensor.dtype in _BYTE_DTYPES:
        return wanted
    asked = f"pixel_format={fmt.name!r} needs {wanted}" if fmt else f"dtype is {wanted}"
    raise ValueError(
        f"{asked}, but data holds {Encoding(tensor.dtype)}. Values are never converted, and only "
        "flat bytes with shape=(H, W) are read as another dtype. To convert, call .to(dtype) on "
        "the result. To reinterpret, pass the data's flat uint8 view with shape=(H, W)."
    )


def _check_dimensions(frames: Tensor, layout: str | None, fmt: PixelFormat | None) -> None:
    if frames.dim() < 2 or (fmt is not None and _is_flat(frames)):
        raise ValueError(
            f"data of shape {tuple(frames.shape)} is flat, but frames are (..., H, W). Pass "
            "shape=(H, W) to cut it into frames."
        )
    if layout is not None and frames.dim() < len(layout):
        raise ValueError(
            f"layout={layout!r} needs at least 3 dimensions, but data has shape "
            f"{tuple(frames.shape)}. Leave layout out for frames without channels."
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

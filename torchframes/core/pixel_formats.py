"""Where the luma lies in the pixel formats of cameras and video decoders."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .layout import ceil_div

_MAX_CHANNELS = 4


class PixelFormat(NamedTuple):
    name: str
    dtype: torch.dtype
    # Where the chroma lies: "packed" between the luma samples, or after the luma in planes of half
    # its height.
    chroma: Literal["none", "packed", "one plane", "two planes"]
    first_luma: int = 0  # the index of the first luma sample in a packed row

    def row_samples(self, width: int) -> int:
        """The number of samples in a row of luma, with any packed chroma. Those come in pairs."""
        return 4 * ceil_div(width, 2) if self.chroma == "packed" else width

    def chroma_bytes(self, height: int, width: int, pitch: int) -> int:
        """Bytes between the last row of luma and the next frame."""
        if self.chroma == "one plane":
            # An odd width makes unpadded chroma rows one sample longer than the luma's.
            return ceil_div(height, 2) * max(pitch, 2 * ceil_div(width, 2) * self.dtype.itemsize)
        if self.chroma == "two planes":
            return 2 * ceil_div(height, 2) * ceil_div(pitch, 2)
        return 0

    def luma_of_rows(self, rows: Tensor, width: int) -> Tensor:
        return rows[..., self.first_luma : 2 * width : 2] if self.chroma == "packed" else rows

    def luma_of_array(self, array: Tensor) -> Tensor:
        """The luma of frames that are already shaped, as OpenCV shapes them."""
        if self.chroma == "packed":
            if array.dim() < 3 or array.shape[-1] != 2:
                raise self._wrong_shape(array, "(..., H, W, 2)")
            return array[..., self.first_luma]
        planes = array.squeeze(-1) if array.dim() > 2 else array
        rows, width = planes.shape[-2:]
        has_channels = planes.dim() > 2 and width <= _MAX_CHANNELS
        if self.chroma == "none":
            if has_channels:
                raise self._wrong_shape(array, "(..., H, W) without channels")
            return planes
        if has_channels or rows % 3 or width % 2:
            raise self._wrong_shape(array, "(..., H * 3 / 2, W) with even H and W")
        return planes[..., : rows // 3 * 2, :]

    def _wrong_shape(self, array: Tensor, expected: str) -> ValueError:
        return ValueError(
            f"pixel_format={self.name!r} needs an array of shape {expected}, but data has shape "
            f"{tuple(array.shape)}. If it does hold {self.name}, pass data.reshape(-1) with "
            'shape=(H, W). If it is a colour image, pass layout="HWC" instead of pixel_format.'
        )


PIXEL_FORMATS = {
    pixel_format.name: pixel_format
    for pixel_format in (
        PixelFormat("nv12", torch.uint8, "one plane"),
        PixelFormat("i420", torch.uint8, "two planes"),
        PixelFormat("yuyv", torch.uint8, "packed", first_luma=0),
        PixelFormat("uyvy", torch.uint8, "packed", first_luma=1),
        PixelFormat("p010", torch.uint16, "one plane"),
        PixelFormat("gray8", torch.uint8, "none"),
        PixelFormat("gray16", torch.uint16, "none"),
    )
}

# Other names from FFmpeg, V4L2 and GenICam for formats with the same luma layout. Error messages
# use them to suggest our name.
SAME_LUMA = {
    "nv12": ("nv21",),
    "i420": ("yuv420p", "yuvj420p", "yu12", "yv12", "iyuv"),
    "yuyv": ("yuy2", "yuyv422", "yvyu"),
    "uyvy": ("uyvy422", "vyuy"),
    "p010": ("p010le", "p012", "p016"),
    "gray8": ("gray", "grey", "grey8", "y8", "y800", "mono8"),
    "gray16": ("gray16le", "grey16", "y16", "mono16"),
}

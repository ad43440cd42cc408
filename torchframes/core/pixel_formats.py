"""Where the luma and the chroma lie in the pixel formats of cameras and video decoders."""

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
    v_first: bool = False

    def row_samples(self, width: int) -> int:
        """The number of samples in a row of luma, with any packed chroma. Those come in pairs."""
        return 4 * ceil_div(width, 2) if self.chroma == "packed" else width

    def chroma_rows(self, height: int, width: int, pitch: int) -> tuple[int, int, int]:
        """The number of rows that follow the luma, the bytes of chroma in each, and their pitch."""
        if self.chroma == "one plane":
            # An odd width makes unpadded chroma rows one sample longer than the luma's.
            row_bytes = 2 * ceil_div(width, 2) * self.dtype.itemsize
            return ceil_div(height, 2), row_bytes, max(pitch, row_bytes)
        if self.chroma == "two planes":
            return 2 * ceil_div(height, 2), ceil_div(width, 2), ceil_div(pitch, 2)
        return 0, 0, 0

    def luma_of_rows(self, rows: Tensor, width: int) -> Tensor:
        return rows[..., self.first_luma : 2 * width : 2] if self.chroma == "packed" else rows

    def chroma_of_rows(self, rows: Tensor) -> Tensor:
        """`(..., 2, h, w)` with U first, from packed rows or from the rows that follow the luma."""
        if self.chroma == "packed":
            rows = rows[..., 1 - self.first_luma :: 2]
        return self._split_chroma(rows)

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

    def chroma_of_array(self, array: Tensor) -> Tensor:
        """The chroma of frames that are already shaped, as `(..., 2, h, w)` with U first."""
        *batch, height, width = self.luma_of_array(array).shape
        if self.chroma == "packed":
            if width % 2:
                raise self._wrong_shape(array, "(..., H, W, 2) with even W for its chroma")
            return self._split_chroma(array[..., 1 - self.first_luma])
        rows = array.squeeze(-1)[..., height:, :]
        if self.chroma == "two planes":
            # Each row of the array holds two rows of chroma, so this copies if rows are padded.
            rows = rows.reshape(*batch, height, width // 2)
        return self._split_chroma(rows)

    def _split_chroma(self, rows: Tensor) -> Tensor:
        *batch, count, length = rows.shape
        if self.chroma == "two planes":
            planes = rows.view(*batch, 2, count // 2, length)
        else:
            planes = rows.view(*batch, count, length // 2, 2).movedim(-1, -3)
        # Torch has no negative strides, so putting U before V takes a copy.
        return planes.flip(-3) if self.v_first else planes

    def _wrong_shape(self, array: Tensor, expected: str) -> ValueError:
        return ValueError(
            f"pixel_format={self.name!r} needs an array of shape {expected}, but data has shape "
            f"{tuple(array.shape)}. If it does hold {self.name}, pass data.reshape(-1) with "
            'shape=(H, W). If it is a colour image, pass layout="HWC" instead of pixel_format.'
        )


# Each layout, with the other names that FFmpeg, V4L2, GenICam and FourCC codes give it.
_FORMATS_AND_OTHER_NAMES = (
    (PixelFormat("nv12", torch.uint8, "one plane"), ""),
    (PixelFormat("nv21", torch.uint8, "one plane", v_first=True), ""),
    (PixelFormat("i420", torch.uint8, "two planes"), "yuv420p yuvj420p yuv420 yu12 iyuv"),
    (PixelFormat("yv12", torch.uint8, "two planes", v_first=True), "yvu420"),
    (PixelFormat("yuyv", torch.uint8, "packed"), "yuy2 yuyv422"),
    (PixelFormat("yvyu", torch.uint8, "packed", v_first=True), "yvyu422"),
    (PixelFormat("uyvy", torch.uint8, "packed", first_luma=1), "uyvy422"),
    (PixelFormat("vyuy", torch.uint8, "packed", first_luma=1, v_first=True), ""),
    (PixelFormat("p010", torch.uint16, "one plane"), "p010le p012 p012le p016 p016le"),
    (PixelFormat("gray8", torch.uint8, "none"), "gray grey grey8 y8 y800 mono8"),
    (PixelFormat("gray16", torch.uint16, "none"), "gray16le grey16 y16 mono16"),
)
PIXEL_FORMATS = {
    name: fmt._replace(name=name)
    for fmt, other_names in _FORMATS_AND_OTHER_NAMES
    for name in (fmt.name, *other_names.split())
}

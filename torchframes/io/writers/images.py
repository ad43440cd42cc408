"""One `(..., H, W)` array as a file: at full precision, or as a preview."""

import io
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import numpy as np

from ..axes import COLOR_COUNTS
from ..errors import require
from ..fits import COLOR_AXIS, FRAME_AXIS
from ..reader import Array
from .output import Output

CLIPPED_PERCENT = 0.5  # at each end of a preview's range
FEW_LEVELS = 16  # as in a mask, where every level matters
SAMPLED_PIXELS = 2**20


def _without_fill(values: Array) -> Array:
    """A fill value, like saturation, shows as many pixels that all have the extreme value."""
    for extreme in values.min(), values.max():
        is_extreme = values == extreme
        if 100 * is_extreme.mean() > CLIPPED_PERCENT:
            values = values[~is_extreme]
    return values


def display_range(image: Array) -> tuple[float, float]:
    """The values to show as black and white, whatever NaN, fill values and hot pixels there are."""
    finite = image[np.isfinite(image)]
    if finite.size == 0:
        return 0, 1
    values = finite[:: finite.size // SAMPLED_PIXELS | 1].astype(np.float64)
    if len(np.unique(values)) > FEW_LEVELS:
        percents = CLIPPED_PERCENT, 25, 75, 100 - CLIPPED_PERCENT
        low, lower, upper, high = np.percentile(_without_fill(values), percents)
        # Where fill is averaged with data it leaves a dark tail. A bright tail is the subject.
        if low < 0 < lower < upper:
            low = max(low, values[values >= lower - 3 * (upper - lower)].min())
        if low < high:
            return float(low), float(high)
    low, high = float(finite.min()), float(finite.max())
    return (low, high) if low < high else (min(low, 0), max(high, 0) or float(low == 0))


def as_plane(image: Array) -> Array:
    """The mean over any leading axes."""
    with np.errstate(invalid="ignore", over="ignore"):
        plane: Array = image.reshape(-1, *image.shape[-2:]).mean(0, dtype=np.float64)
    return plane


def viewable(image: Array, is_color: bool) -> Array:
    """A 64-bit image in a type that common viewers open, if one holds its values exactly."""
    dtypes = ["uint16", "int32", "float32"]
    if image.dtype.kind == "f" or is_color:  # Pillow shows wrong values for 16-bit colour planes
        dtypes = ["float32", "int32"]
    for dtype in dtypes:
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = image.astype(dtype)
            if np.array_equal(narrow.astype(image.dtype), image, equal_nan=True):
                return narrow
    return image


def _npy(file: BinaryIO, image: Array, is_color: bool) -> None:
    np.save(file, image, allow_pickle=False)


def as_tiff(image: Array, is_color: bool) -> tuple[Array, dict[str, str]]:
    """The pixels and the options that tifffile takes. Planes that are not colours are pages."""
    image = image.astype(np.uint8) if image.dtype == bool else image
    if is_color and image.shape[-3] in COLOR_COUNTS:
        return image, {"photometric": "rgb", "planarconfig": "separate"}
    return image, {"photometric": "minisblack"}


def _tiff(file: BinaryIO, image: Array, is_color: bool) -> None:
    import tifffile

    pixels, layout = as_tiff(image, is_color)
    tifffile.imwrite(file, pixels, **layout)


def as_fits(image: Array) -> Array:
    wider = {"bool": "uint8", "float16": "float32"}  # FITS has neither
    return image.astype(wider.get(image.dtype.name, image.dtype))


def fits_cards(frame_shape: tuple[int, ...], is_color: bool) -> dict[str, str]:
    """What tells a reader that three planes are red, green and blue, or that they are not."""
    has_three_planes = frame_shape[-3:-2] == (3,)
    return {"CTYPE3": COLOR_AXIS if is_color else FRAME_AXIS} if has_three_planes else {}


def _fits(file: BinaryIO, image: Array, is_color: bool) -> None:
    from astropy.io import fits

    unit = fits.PrimaryHDU(as_fits(image))
    unit.header.update(fits_cards(image.shape, is_color))
    unit.writeto(file)


def _preview(file: BinaryIO, image: Array, is_color: bool) -> None:
    from PIL import Image

    as_rgb = image.ndim == 3 and len(image) in COLOR_COUNTS  # false colour helps in a preview
    shown = np.moveaxis(image[:3], 0, -1) if as_rgb else as_plane(image)
    low, high = display_range(shown)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = (shown.astype(np.float64) - low) / (high - low)
    levels = np.rint(255 * np.nan_to_num(scaled).clip(0, 1)).astype(np.uint8)
    Image.fromarray(levels).save(file, format="png")


class ImageFormat(NamedTuple):
    encode: Callable[[BinaryIO, Array, bool], None]
    module: str

    def check(self, name: str) -> None:
        require(self.module, name)

    def write(self, output: Output, image: Array, is_color: bool) -> None:
        # Given a real file, NumPy reports a full disk without its cause.
        encoded = io.BytesIO()
        self.encode(encoded, image, is_color)
        output.write(encoded.getvalue())


IMAGE_FORMATS = {
    ".npy": ImageFormat(_npy, "numpy"),
    **dict.fromkeys((".tif", ".tiff"), ImageFormat(_tiff, "tifffile")),
    **dict.fromkeys((".fits", ".fit", ".fts"), ImageFormat(_fits, "astropy.io.fits")),
    ".png": ImageFormat(_preview, "PIL.Image"),
}

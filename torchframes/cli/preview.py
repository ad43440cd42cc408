"""Scales results for people to look at."""

import numpy as np

from .text import Array

CLIPPED_PERCENT = 0.5  # The share of pixels that saturate at each end of a preview's range
FEW_LEVELS = 16  # An image with no more levels than this is a mask, and none of them is clipped
SAMPLED_PIXELS = 2**20  # The range is estimated from about this many pixels


def _without_fill(values: Array) -> Array:
    """Drop an extreme value that many pixels share, which is a fill value or saturation."""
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
        # Negative fill averaged with data leaves a dark tail, so cut that. Bright tails are real.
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


def preview(image: Array) -> Array:
    """The image in 8 bits: `(3, H, W)` if it has three or four planes, and otherwise `(H, W)`."""
    as_rgb = image.ndim == 3 and len(image) in (3, 4)  # even false colour helps in a preview
    shown = np.moveaxis(image[:3], 0, -1) if as_rgb else as_plane(image)
    low, high = display_range(shown)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = (shown.astype(np.float64) - low) / (high - low)
    levels: Array = np.rint(255 * np.nan_to_num(scaled).clip(0, 1)).astype(np.uint8)
    return np.moveaxis(levels, -1, 0) if as_rgb else levels

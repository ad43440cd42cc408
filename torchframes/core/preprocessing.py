"""What `preprocess` does to a frame, in the terms that its kernels take."""

from typing import NamedTuple

FITS = ("stretch", "crop", "pad")
FILTERS = ("bilinear", "bicubic", "area")
MAX_CHANNELS = 4  # that one launch normalises differently

Box = tuple[int, int, int, int]  # (x1, y1, x2, y2), with the ends excluded


class Colors(NamedTuple):
    """From resampled values to the range 0 to 1.

    A value, or the luma, becomes `value * gain + offset`. Chroma likewise becomes `u` and `v`, and
    then red is `luma + red_v * v`, and so on.
    """

    gain: float
    offset: float
    low: float  # results are clamped to these, which may be infinite
    high: float
    chroma_gain: float = 0.0
    chroma_offset: float = 0.0
    red_v: float = 0.0
    green_u: float = 0.0
    green_v: float = 0.0
    blue_u: float = 0.0


class Preprocessing(NamedTuple):
    """The checked settings of a call, apart from its boxes and flips."""

    fit: str
    filter: str
    colors: Colors
    fill: float  # of the bars, in the range 0 to 1
    # Last, a result becomes `value * scale + shift`. These have MAX_CHANNELS entries, and the last
    # also serves any further channels.
    scales: tuple[float, ...]
    shifts: tuple[float, ...]


def fit_axis(fit: str, length: int, other: int, size: int, other_size: int) -> tuple[int, int]:
    """Fit `length` pixels of a box to `size` pixels of a result. `other` is the other axis.

    Returns the length that they are resized to, and the resized pixel with which the result starts.
    That is negative if a bar comes first. "crop" rounds as torchvision's `Resize` and `CenterCrop`.
    """
    if fit == "crop":
        resized = max(size, other_size * length // other)
        return resized, round((resized - size) / 2)
    if fit == "pad":
        resized = min(size, max(1, (2 * other_size * length + other) // (2 * other)))
        return resized, -((size - resized) // 2)
    return size, 0


def chroma_spacing(length: int, chroma_length: int) -> tuple[int, int]:
    """The luma pixels that one chroma sample covers along an axis, as a fraction.

    With an odd size, the last chroma sample of a subsampled frame reaches past its edge.
    """
    factor = -(-length // chroma_length)
    return (factor, 1) if -(-length // factor) == chroma_length else (length, chroma_length)

"""The Y, U and V planes of a decoded frame, for callers that convert the colours themselves."""

import functools
import math
import re
from typing import Any

from torch import Tensor

from ..reader import Array, PlaneLayout
from .orientation import Orientation
from .pixels import plane_view, stored_range

PLANAR = re.compile(r"yuv[ja]?4\d\dp(\d+le)?")
# By FFmpeg's AVColorSpace. An untagged video is BT.601, as it is for FFmpeg's own conversion.
MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601", 9: "bt2020"}


def _split(shapes: list[tuple[int, ...]], packed: Tensor) -> tuple[Tensor, Tensor]:
    luma, chroma = packed.split([math.prod(shape) for shape in shapes], 1)
    return luma.unflatten(1, shapes[0]), chroma.unflatten(1, shapes[1])


def plane_views(frame: Any) -> list[Array]:
    return [plane_view(frame, index) for index in range(3)]


def describe_planes(first: Any, orientation: Orientation) -> PlaneLayout | None:
    """None unless the frame is planar YUV with a usual matrix, whose upright chroma is in place."""
    if not PLANAR.fullmatch(first.format.name) or first.colorspace not in MATRICES:
        return None
    luma, u, _ = map(orientation.apply, plane_views(first))
    # An odd size has half a chroma sample at its end, which a flip would move to the start.
    steps = orientation.down, orientation.right
    if any(step < 0 and n % m for step, n, m in zip(steps, luma.shape, u.shape, strict=True)):
        return None
    tags = {
        "bit_depth": first.format.components[0].bits,
        "matrix": MATRICES[first.colorspace],
        "color_range": stored_range(first),
    }
    split = functools.partial(_split, [luma.shape, (2, *u.shape)])
    return PlaneLayout(luma.size + 2 * u.size, luma.dtype, split, tags)


def pack_planes(frame: Any, orientation: Orientation, buffer: Array) -> None:
    """Copy the planes into `buffer`, upright and one after another."""
    start = 0
    for plane in map(orientation.apply, plane_views(frame)):
        buffer[start : start + plane.size].reshape(plane.shape)[...] = plane
        start += plane.size

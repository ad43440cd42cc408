"""Turns and mirrors frames as the display matrix tells a player to."""

import struct
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..reader import Array

SIDE_DATA_TYPES = 48  # more than FFmpeg has


def _with_named_side_data(av: Any, frame: Any) -> Any:
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    unnamed = set(range(SIDE_DATA_TYPES)) - {kind.value for kind in av.sidedata.sidedata.Type}
    removals = [graph.add("sidedata", f"mode=delete:type={kind}") for kind in unnamed]
    graph.link_nodes(source, *removals, graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


class Orientation(NamedTuple):
    """Rows and columns are swapped first, and then each runs forwards (1) or backwards (-1)."""

    is_swapped: bool = False
    down: int = 1
    right: int = 1

    @classmethod
    def of(cls, av: Any, frame: Any) -> "Orientation":
        """To the nearest quarter turn."""
        try:
            side_data = frame.side_data
        except ValueError:  # older PyAV lists none if it has no name for one, such as EXIF
            side_data = _with_named_side_data(av, frame).side_data
        matrix = side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # The pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        is_swapped = abs(b) + abs(c) > abs(a) + abs(d)
        down, right = (b, c) if is_swapped else (d, a)
        return cls(is_swapped, -1 if down < 0 else 1, -1 if right < 0 else 1)

    def apply(self, pixels: Array) -> Array:
        if self.is_swapped:
            pixels = pixels.swapaxes(-1, -2)
        return pixels[..., :: self.down, :: self.right]

    def bayer(self, width: int, height: int, format: str) -> str | None:
        """The pattern of a mosaic in that pixel format, once it is turned."""
        if not format.startswith("bayer_"):
            return None
        tiles = np.tile(np.reshape(list(format[6:10]), (2, 2)), (2, 2))
        return "".join(self.apply(tiles[: 2 + height % 2, : 2 + width % 2])[:2, :2].flat)

    def __str__(self) -> str:
        is_mirrored = (self.down != self.right) != self.is_swapped
        degrees = (90 if self.is_swapped else 0) + (0 if self.down > 0 else 180)
        return f"{degrees} degrees clockwise" + (", then mirrored" if is_mirrored else "")


UPRIGHT = Orientation()

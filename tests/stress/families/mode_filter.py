import math

import mode_oracle
import oracle
import torch

from .. import values
from ..cases import Op
from ..precision import Expected

INTEGERS = [dtype for dtype in oracle.DTYPES if not dtype.is_floating_point]
# Each small radius has a kernel of its own, and so has each of the ranges.
RADII = [(0, 0), (1, 1), (1, 1), (2, 2), (3, 3), (4, 8), (9, 16), (17, 32)]
KINDS = [values.labels, values.labels, values.patches, values.noise, values.outliers, values.offset]
MOST_PIXELS = 1500


def _shape(draw, radius):
    if draw.is_big:
        return draw.big_shape(draw.trait("length", [1, 3]))
    batch = draw.trait("length", [(), (), (1,), (2,)]) + draw.channels()
    room = MOST_PIXELS // math.prod(batch)
    # A frame that is smaller than the radius takes the kernel of a smaller one.
    longer = draw.integer(1 if radius <= 1 else radius + 1, 200)
    sides = draw.integer(1, max(1, min(longer, room // longer))), longer
    return *batch, *draw.pick([sides, sides, sides[::-1]])


def draw_mode_filter(draw):
    radii = {"medium": RADII[1:6], "large": RADII[2:4]}.get(draw.scale, RADII)
    least, most = draw.trait("radius", radii)
    radius = least + int(draw.rng.integers(most - least + 1))
    frames = draw.frames(_shape(draw, radius), KINDS[1:3] if draw.is_big else KINDS)
    width = 1 if draw.dtype == torch.bool else 8 * frames.itemsize
    bitshift = draw.pick([0, 0, int(draw.rng.integers(width)), width - 1])
    if draw.scale == "large":  # so that random bytes repeat
        bitshift = 5
    min_count, ignore = 1, None
    if draw.trait("has minimum", [False, False, True]):
        min_count = draw.integer(2, (2 * radius + 1) ** 2 + 1)
    if draw.trait("ignores", [False, False, True]):
        pixel = frames[tuple(draw.rng.integers(frames.shape))]
        ignore = draw.pick([int(pixel.item())] * 3 + [0])
    return dict(
        frames=frames,
        radius=radius,
        bitshift=bitshift,
        min_count=min_count,
        ignore=ignore,
        narrow=True,
    )


def expect_mode_filter(frames, narrow, **settings):
    modes = mode_oracle.mode_filter(frames.numpy(), **settings)
    return [Expected("mode", modes, frames.dtype, same_bits=True)]


OPS = [
    Op(
        "mode_filter",
        draw_mode_filter,
        expect_mode_filter,
        INTEGERS,
        medium_groups=4,
        footprint=lambda arguments: ((1, 1), arguments["radius"]),
    )
]

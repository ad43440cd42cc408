import numpy as np
import torch

from .. import values
from ..cases import Op, first_and_last
from ..precision import Expected

# The bits of a pixel, and the bytes of the fewest pixels that fill whole bytes.
PACKINGS = {"mipi10": (10, 5), "mipi12": (12, 3), "mono10p": (10, 5), "mono12p": (12, 3)}


def draw_unpack(draw):
    packing = draw.trait("packing", list(PACKINGS))
    group_bytes = PACKINGS[packing][1]
    if draw.is_big:
        *rows, width = draw.big_shape(8000 if draw.scale == "large" else 3)
        groups = -(-width // (4 * group_bytes)) * 4
    else:
        *rows, groups = draw.stack_shape(draw.integer(1, 4), 4, 2**13)
    frames = draw.frames((*rows, groups * group_bytes), [values.noise] * 3 + [values.extremes])
    if draw.scale == "small":
        frames = frames[(0,) * draw.trait("dimensions dropped", [0, 0, 0, 1, len(rows)])]
    return dict(frames=frames, packing=packing)


def expect_unpack(frames, packing):
    """From single bits, lowest first. MIPI keeps a group's low bits in its last byte."""
    depth, group_bytes = PACKINGS[packing]
    bits = np.unpackbits(frames.numpy().reshape(-1, group_bytes), -1, bitorder="little")
    if packing.startswith("mipi"):
        bits = np.hstack([bits[:, -8:].reshape(-1, depth - 8), bits[:, :-8].reshape(-1, 8)])
    pixels = bits.reshape(-1, depth) @ (1 << np.arange(depth))
    return [Expected("pixels", pixels.reshape(*frames.shape[:-1], -1), torch.uint16)]


OPS = [
    Op(
        "unpack",
        draw_unpack,
        expect_unpack,
        [torch.uint8],
        small_groups=12,
        camera_groups=4,
        far_groups=2,
        large_groups=1,
        expect_parts=first_and_last(expect_unpack),
    )
]

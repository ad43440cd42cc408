import math

import oracle

from .. import precision
from ..cases import Op

# A kernel is compiled for about the size of a tile, down and across.
HEIGHTS = [(1, 1), (2, 4), (5, 16), (5, 16), (17, 60), (260, 600)]
WIDTHS = [(1, 1), (2, 3), (5, 7), (9, 14), (17, 28), (36, 60), (70, 110), (140, 230), (600, 900)]
MOST_TILES, MOST_PIXELS = 150, 2**17  # of a small case, but for rounding


def _big_tiling(draw):
    """Tiles so small that a medium case crowds the GPU with them."""
    if draw.scale == "large":
        tile = draw.integer(8, 300), draw.integer(16, 300)
        return draw.big_shape(draw.trait("length", [1, 5])), {"tile": tile}
    height = draw.integer(*draw.trait("tile height", [(2, 4), (5, 8)]))
    width = draw.integer(*draw.trait("tile width", WIDTHS[1:-1]))
    return draw.big_shape(draw.integer(1, 3), times=2), {"tile": (height, width)}


def tiling(draw, has_time=False):
    """A shape, and a grid or a tile size for it."""
    if draw.is_big:
        return _big_tiling(draw)
    batch = draw.channels()
    if has_time or draw.trait("has time", [True, True, False]):
        batch = draw.integer(2, 9), *batch
    height = draw.integer(*draw.trait("tile height", HEIGHTS))
    least_width, most_width = draw.trait("tile width", WIDTHS)
    width = draw.integer(least_width, most_width)
    room = max(1, min(MOST_TILES, MOST_PIXELS // (height * width)) // math.prod(batch))
    rows = draw.integer(1, math.isqrt(room))
    least = draw.trait("tiles across", [1, 2, 2, 3]) * least_width
    frame_width = draw.size("width", least, max(least, width * room // rows))
    sides = rows * height - int(draw.rng.integers(height)) * (rows > 1), frame_width
    if batch and draw.scale == "small" and draw.chance(0.01):
        batch = 0, *batch[1:]
    if draw.chance(0.5):
        return (*batch, *sides), {"tile": (height, width)}
    return (*batch, *sides), {"grid": (rows, -(-frame_width // width))}


def footprint(arguments):
    return arguments["tile"], 0


def draw_means(draw):
    shape, pair = tiling(draw)
    frames, out = draw.frames(shape), None
    if draw.trait("has out", [False, False, True]):
        sides = zip(shape[-2:], pair.get("tile", (1, 1)), strict=True)
        grid = pair.get("grid") or [-(-size // side) for size, side in sides]
        out = draw.target("out", (*shape[:-2], *grid), precision.mean_dtype(draw.dtype))
    return dict(frames=frames, **pair, mask=draw.mask(frames), out=out, narrow=True)


def expect_means(frames, narrow, out=None, **arguments):
    means, _, low, high, count = oracle.tile_stats(frames, **arguments)

    def mean_size():
        return oracle.tile_stats(precision.magnitudes(frames), **arguments)[0]

    largest = precision.largest(low, high)
    return [precision.mean(means, frames.dtype, count, lambda: largest, mean_size)]


def draw_stats(draw):
    shape, pair = tiling(draw)
    frames = draw.frames(shape)
    correction = draw.pick([0, 1] if draw.is_big else [0, 0, 1, 1, 2, 7])
    return dict(frames=frames, **pair, mask=draw.mask(frames), correction=correction, narrow=True)


def expect_stats(frames, narrow, **arguments):
    return precision.stats(oracle.tile_stats(frames, **arguments), frames.dtype)


OPS = [
    Op("tile_means", draw_means, expect_means, target="out", medium_groups=8, footprint=footprint),
    Op("tile_stats", draw_stats, expect_stats, medium_groups=6, footprint=footprint),
]

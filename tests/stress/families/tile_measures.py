"""Histograms, differences and sharpness of tiles, and the options `valid` and `bayer`."""

import functools
import math
from fractions import Fraction

import numpy as np
import oracle
import scipy.ndimage
import torch
from oracle import widened

from .. import precision
from ..cases import Op
from ..precision import Expected
from . import tiles

PATTERNS = ["rggb", "bggr", "grbg", "gbrg"]
BINS = [(256, 256), (256, 256), (256, 256), (1, 7), (20, 300), (4096, 4096), (9000, 17000)]


def _big_tiling(draw):
    """Large tiles, so that their histograms fit in memory, or one that programs must share."""
    shape = draw.big_shape(draw.trait("length", [1, 5]))
    if draw.scale == "medium" and draw.trait("one tile", [False, True]):
        return shape, {"tile": shape[-2:]}
    return shape, {"tile": (draw.integer(200, 300), draw.size("tile width", 256, 500))}


def _tiling(draw):
    if draw.is_big:
        return _big_tiling(draw)
    shape, pair = tiles.tiling(draw)
    if draw.camera and draw.trait("whole vectors", [True, True, False]):
        width = -(-draw.integer(*draw.trait("tile width", tiles.WIDTHS)) // 16) * 16
        across = -(-shape[-1] // width)
        ((key, (down, _)),) = pair.items()
        return (*shape[:-1], across * width), {key: (down, width if key == "tile" else across)}
    return shape, pair


def _draw_tiles(draw, is_bayer=None):
    shape, pair = _tiling(draw)
    if is_bayer is None:
        is_bayer = draw.trait("bayer", [False, False, False, True])
    if is_bayer and draw.is_big:
        shape = *shape[:-2], *(side + side % 2 for side in shape[-2:])
    elif is_bayer:
        shape = *shape[:-2], 2 * shape[-2], 2 * shape[-1]
    frames, bayer = draw.frames(shape), draw.pick(PATTERNS) if is_bayer else None
    mask = None if draw.camera and draw.trait("no mask", [True, False]) else draw.mask(frames)
    return dict(frames=frames, **pair, mask=mask, narrow=True, bayer=bayer)


def _by_colour(expect):
    """Gives the oracle the four colours of Bayer frames as frames of their own."""

    def split(tensor, shape, pattern):
        y, x = divmod(pattern.index("r"), 2)
        corners = (y, x), (y, 1 - x), (1 - y, x), (1 - y, 1 - x)
        return torch.stack([tensor.expand(shape)[..., a::2, b::2] for a, b in corners], -3)

    def expect_by_colour(bayer, narrow, **arguments):
        shape = arguments["frames"].shape
        for name, value in arguments.items():
            if bayer and torch.is_tensor(value):
                arguments[name] = split(value, shape, bayer)
        return expect(**arguments)

    return expect_by_colour


def _footprint(arguments, halo=0):
    return [side * (2 if arguments["bayer"] else 1) for side in arguments["tile"]], halo


def _each_tile(function, values, mask, grid=None, tile=None, shape=()):
    """`function` of the values that count in each tile. Its results have this `shape`."""
    use = np.broadcast_to(True if mask is None else mask.numpy(), values.shape)
    sides = zip(values.shape[-2:], grid or (None, None), tile or (None, None), strict=True)
    rows, cols = (oracle._spans(*side) for side in sides)
    results = np.empty((*values.shape[:-2], len(rows), len(cols), *shape))
    for *batch, row, col in np.ndindex(*values.shape[:-2], len(rows), len(cols)):
        place = (*batch, rows[row], cols[col])
        results[(*batch, row, col)] = function(values[place][use[place]])
    return results


def _two_pixels(frames, draw):
    """Limits that some pixels lie exactly on, lowest first."""
    if not frames.numel():
        return 0.0, 1.0
    pixels = [frames[tuple(draw.rng.integers(frames.shape))].item() for _ in range(2)]
    return sorted(np.nan_to_num(np.array(pixels, float)).clip(-1e30, 1e30).tolist())


def _draw_options(draw):
    options = draw.trait("options", ["valid", "valid", "bayer", "bayer", "both"])
    arguments = _draw_tiles(draw, is_bayer=options != "valid")
    if options == "bayer":
        return arguments
    low, high = _two_pixels(arguments["frames"], draw)
    if draw.is_big:  # so that most tiles have many pixels
        return dict(arguments, valid=(min(low, 9.0), max(high, 99.0)))
    choices = [(low, high)] * 4 + [(low - 0.3, high + 0.3), (low + 0.3, low + 0.6), (low, low)]
    choices += [(-math.inf, high), (low, math.inf), (-math.inf, math.inf), (1e35, 1e36)]
    return dict(arguments, valid=draw.pick(choices))


def _with_valid(expect):
    def expect_valid(frames, mask, valid=None, **arguments):
        if valid is not None:
            if not frames.is_floating_point():
                low, high = (max(-(2**64), min(2**64, limit)) for limit in valid)
                valid = math.ceil(low), math.floor(high)
            elif frames.itemsize <= 4:
                valid = np.float32(valid).tolist()
            pixels = widened(frames)
            inside = torch.from_numpy((pixels >= valid[0]) & (pixels <= valid[1]))
            mask = inside if mask is None else inside & mask
        return expect(frames=frames, mask=mask, narrow=True, **arguments)

    return expect_valid


def draw_histograms(draw):
    arguments = _draw_tiles(draw)
    bins = draw.integer(*draw.trait("bins", BINS[:2] if draw.scale == "large" else BINS))
    kind = draw.trait("range", ["default", "default", "powers of two", "any"])
    if kind == "default" and precision.sums_exactly(draw.dtype):
        return dict(arguments, bins=bins)
    if kind == "powers of two":
        low = draw.pick([0, 0, -128, 3])
        return dict(arguments, bins=bins, range=(low, low + (bins << draw.pick([0, 1, 4, 8]))))
    low, high = _two_pixels(arguments["frames"], draw)
    eps = (precision.SINGLE if draw.dtype.is_floating_point else precision.DOUBLE).eps
    narrowest = 20 * eps * bins * max(abs(low), abs(high), 1e-3)  # the op refuses under 8 ulps
    return dict(arguments, bins=bins, range=(low, max(high, low + narrowest)))


def expect_histograms(frames, bins, range=None, **arguments):
    highest, lowest = oracle.highest_and_lowest(frames.dtype)
    edges = np.linspace(*(range or (lowest, highest + 1)), bins + 1)
    if frames.is_floating_point() and frames.itemsize <= 4:
        edges = edges.astype(np.float32).astype(np.float64)
    values = widened(frames).astype(np.float64)
    counts = _each_tile(lambda x: np.histogram(x, edges)[0], values, shape=(bins,), **arguments)
    return [Expected("counts", counts, torch.int64)]


def draw_differences(draw):
    arguments = _draw_tiles(draw)
    frames, dtype = arguments["frames"], draw.dtype
    if not draw.camera and not draw.is_big:
        other = draw.trait("other dtype", oracle.DTYPES)
        dtype = draw.trait("reference dtype", [dtype, dtype, torch.float32, other])
    shapes = [
        frames.shape,
        frames.shape,
        frames.shape[-2:],
        frames.shape[-2:],
        (1, frames.shape[-1]),
    ]
    reference = draw.beside("reference", draw.trait("reference shape", shapes), dtype)
    threshold = None
    if draw.trait("has threshold", [False, False, True]):
        low, high = _two_pixels(frames, draw)
        threshold = draw.pick([0.0, 1.0, 2.5, 20.0, high - low, 1e30])
    return dict(arguments, reference=reference, threshold=threshold)


def expect_differences(frames, reference, threshold, **arguments):
    dtypes = frames.dtype, reference.dtype
    result = torch.float64 if torch.float64 in dtypes else torch.float32
    distances = np.abs(widened(frames).astype(np.float64) - widened(reference).astype(np.float64))
    if threshold is not None:
        distances = distances > threshold
    means = _each_tile(lambda x: x.sum() / np.float64(x.size), distances, **arguments)
    if threshold is not None or all(map(precision.sums_exactly, dtypes)):
        return [Expected("difference", means, result, same_bits=True)]
    summing = (_each_tile(len, distances, **arguments) + 2) * precision.rounding(
        means, torch.float64
    )
    return [Expected("difference", means, result, precision.rounding(means, result) + summing)]


def _exact_variance(values):
    count, total, squares = len(values), int(values.sum()), int(np.square(values).sum())
    return float(Fraction(count * squares - total**2, count**2)) if count else np.nan


def _variance(values):
    return np.var(values - values[0]) if len(values) else np.nan


def expect_sharpness(frames, **arguments):
    values, result = widened(frames).astype(np.float64), precision.mean_dtype(frames.dtype)
    seconds = (scipy.ndimage.correlate1d(values, [1, -2, 1], i, mode="mirror") for i in (-2, -1))
    laplacian = sum(seconds)
    if precision.sums_exactly(frames.dtype):
        variance = _each_tile(_exact_variance, laplacian.astype(np.int64), **arguments)
        return [Expected("sharpness", variance, result, same_bits=True)]
    variance, count = (_each_tile(f, laplacian, **arguments) for f in (_variance, len))
    # The order in which a pixel's neighbours are added moves its Laplacian by up to `noise`.
    near = scipy.ndimage.maximum_filter(precision.finite_size(values), 3, axes=(-2, -1))
    largest = _each_tile(lambda x: x.max(initial=0), near, **arguments)
    noise, size = 32 * precision.DOUBLE.eps * largest, precision.finite_size(variance)
    error = precision.rounding(variance, result) + noise * (2 * np.sqrt(size) + noise)
    error += (count * np.sqrt(count) + 8) * precision.rounding(size, torch.float64)
    overflows = count * (16 * largest) ** 2 > precision.DOUBLE.max
    return [Expected("sharpness", variance, result, np.where(overflows, np.inf, error))]


def _op(name, draw, expect, **settings):
    usual = dict(small_groups=12, medium_groups=2, far_groups=2, large_groups=1)
    return Op(name, draw, _by_colour(expect), **{"footprint": _footprint, **usual, **settings})


OPS = [
    _op("tile_histograms", draw_histograms, expect_histograms, camera_groups=8, dims_after_tiles=1),
    _op("tile_differences", draw_differences, expect_differences, camera_groups=4),
    _op(
        "tile_sharpness",
        _draw_tiles,
        expect_sharpness,
        camera_groups=4,
        footprint=functools.partial(_footprint, halo=1),
    ),
    _op(
        "valid_or_bayer_means",
        _draw_options,
        _with_valid(tiles.expect_means),
        variant_of="tile_means",
        camera_groups=5,
    ),
    _op(
        "valid_or_bayer_stats",
        _draw_options,
        _with_valid(tiles.expect_stats),
        variant_of="tile_stats",
        medium_groups=1,
        far_groups=0,
        large_groups=0,
    ),
]

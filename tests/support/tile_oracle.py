"""Each tile function in NumPy, one tile at a time, with the arguments of the public function."""

import numpy as np
import oracle
import torch
from oracle import widened


def _is_exact(*tensors):
    return all(not x.is_floating_point() and x.itemsize <= 2 for x in tensors)


def _compared(values, frames):
    """Limits or edges in the precision in which they are compared with these frames."""
    with np.errstate(over="ignore"):
        is_short = frames.is_floating_point() and frames.itemsize <= 4
        return np.asarray(values, np.float32 if is_short else np.float64).astype(np.float64)


def colors(pixels, shape, bayer):
    """R, Gr, Gb and B of an array that broadcasts to `shape`, stacked before the last two sizes."""
    pixels = np.broadcast_to(pixels, shape)
    if bayer is None:
        return pixels
    (red_row, red_col), (blue_row, blue_col) = (divmod(bayer.index(c), 2) for c in "rb")
    starts = (red_row, red_col), (red_row, blue_col), (blue_row, red_col), (blue_row, blue_col)
    return np.stack([pixels[..., row::2, col::2] for row, col in starts], -3)


def _use(frames, mask, bayer):
    return colors(True if mask is None else mask.numpy(), frames.shape, bayer)


def _by_tile(function, values, use, grid, tile, extra=()):
    rows, cols = oracle.tile_spans(values.shape, grid, tile)
    shape = (*values.shape[:-2], len(rows), len(cols))
    results = np.empty((*shape, *extra), np.int64 if extra else np.float64)
    with np.errstate(all="ignore"):
        for index in np.ndindex(shape):
            place = (*index[:-2], rows[index[-2]], cols[index[-1]])
            results[index] = function(values[place][use[place]])
    return results


def tile_stats(frames, grid=None, tile=None, mask=None, correction=0, valid=None, bayer=None):
    values, use = colors(widened(frames), frames.shape, bayer), _use(frames, mask, bayer)
    if valid is not None:
        low, high = _compared(valid, frames) if frames.is_floating_point() else valid
        exact = values if frames.is_floating_point() else values.astype(object)
        use = use & (exact >= low) & (exact <= high)
    split = torch.from_numpy(values.copy()).to(frames.dtype)
    return oracle.tile_stats(split, grid, tile, torch.from_numpy(use.copy()), correction)


def tile_histograms(frames, grid=None, tile=None, mask=None, bins=256, range=None, bayer=None):
    if range is None:
        highest, lowest = oracle.highest_and_lowest(frames.dtype)
        range = lowest, highest + 1
    edges = _compared(np.linspace(*range, bins + 1), frames)
    values = colors(widened(frames).astype(np.float64), frames.shape, bayer)
    use = _use(frames, mask, bayer) & ~np.isnan(values)
    return _by_tile(lambda x: np.histogram(x, edges)[0], values, use, grid, tile, (bins,))


def tile_differences(
    frames, reference, grid=None, tile=None, mask=None, threshold=None, bayer=None
):
    with np.errstate(all="ignore"):
        sizes = np.abs(widened(frames).astype(np.float64) - widened(reference).astype(np.float64))
    values = colors(sizes if threshold is None else sizes > threshold, frames.shape, bayer)
    use = _use(frames, mask, bayer)
    return _by_tile(lambda x: x.sum() / np.float64(x.size), values, use, grid, tile)


def _variance(values):
    if values.size == 0:
        return np.nan
    if values.dtype == np.float64:
        return (values - values[0]).var()
    exact = values.astype(object)
    return (exact.size * (exact * exact).sum() - exact.sum() ** 2) / exact.size**2


def tile_sharpness(frames, grid=None, tile=None, mask=None, bayer=None):
    values = widened(frames).astype(np.int64 if _is_exact(frames) else np.float64)
    values = colors(values, frames.shape, bayer)
    x = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(1, 1)] * 2, "reflect")
    with np.errstate(all="ignore"):
        around = x[..., :-2, 1:-1] + x[..., 2:, 1:-1] + x[..., 1:-1, :-2] + x[..., 1:-1, 2:]
        return _by_tile(_variance, around - 4 * values, _use(frames, mask, bayer), grid, tile)


def assert_result(result, expected, *inputs):
    """Counts, and results of 8- and 16-bit inputs, must have the oracle's bits."""
    result = torch.as_tensor(result).detach().cpu().numpy()
    is_double = any(x.dtype == torch.float64 for x in inputs)
    if expected.dtype != np.int64 and not is_double:
        expected = expected.astype(np.float32)
    if expected.dtype == np.int64 or _is_exact(*inputs):
        np.testing.assert_array_equal(result, expected, strict=True)
    else:
        np.testing.assert_allclose(result, expected, 1e-12 if is_double else 2e-7, strict=True)


def check_stats(backend, frames, **arguments):
    expected = tile_stats(frames, **arguments)
    oracle.assert_means(backend.tile_means(frames, **arguments), expected[0], frames)
    oracle.assert_stats(backend.tile_stats(frames, **arguments), expected, frames)


def check_histograms(backend, frames, **arguments):
    expected = tile_histograms(frames, **arguments)
    assert_result(backend.tile_histograms(frames, **arguments), expected)


def check_differences(backend, frames, reference, **arguments):
    expected = tile_differences(frames, reference, **arguments)
    result = backend.tile_differences(frames, reference, **arguments)
    assert_result(result, expected, frames, reference)


def check_sharpness(backend, frames, **arguments):
    expected = tile_sharpness(frames, **arguments)
    assert_result(backend.tile_sharpness(frames, **arguments), expected, frames)

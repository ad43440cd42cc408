"""Random frames, and their tile statistics worked out one tile at a time in NumPy."""

import itertools
import math

import numpy as np
import torch

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32,
    torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
]  # fmt: skip


def random_frames(shape, dtype=torch.uint8, seed=0):
    """Values over an integer dtype's whole range."""
    rng = np.random.default_rng(seed)
    if dtype == torch.bool:
        return torch.from_numpy(rng.random(shape) < 0.6).clone()
    if dtype.is_floating_point:
        return torch.from_numpy(rng.normal(20, 50, shape)).to(dtype, copy=True)
    limits = torch.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return torch.from_numpy(values).to(dtype, copy=True)


def widened(tensor):
    return tensor.detach().to(torch.float64 if tensor.is_floating_point() else torch.int64).numpy()


def _spans(size, grid, tile):
    edges = [*range(0, size, tile), size] if tile else [i * size // grid for i in range(grid + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _pair(value):
    return value if isinstance(value, (tuple, list)) else (value, value)


def tile_spans(shape, grid, tile):
    """The slices of the tiles' rows, and of their columns."""
    return map(_spans, shape[-2:], _pair(grid or 32), _pair(tile))


def highest_and_lowest(dtype):
    if dtype.is_floating_point:
        return np.inf, -np.inf
    return (1, 0) if dtype == torch.bool else (torch.iinfo(dtype).max, torch.iinfo(dtype).min)


def _describe(pixels, dtype, correction):
    if pixels.size == 0:
        return np.nan, np.nan, *highest_and_lowest(dtype), 0
    real = pixels.astype(np.float64)
    with np.errstate(all="ignore"):
        total = pixels.sum() if dtype.itemsize <= 2 else real.sum()
        centred = real - real[0]
        spread = np.square(centred - centred.mean()).sum()
        std = np.sqrt(spread / np.float64(max(0, pixels.size - correction)))
    return total / pixels.size, std, pixels.min(), pixels.max(), pixels.size


def tile_stats(frames, grid=None, tile=None, mask=None, correction=0):
    values = widened(frames)
    use = np.broadcast_to(True if mask is None else mask.numpy(), values.shape)
    rows, cols = tile_spans(values.shape, grid, tile)
    shape = (*values.shape[:-2], len(rows), len(cols))
    dtypes = np.float64, np.float64, values.dtype, values.dtype, np.int64
    results = [np.empty(shape, dtype) for dtype in dtypes]
    for index in np.ndindex(shape):
        place = (*index[:-2], rows[index[-2]], cols[index[-1]])
        found = _describe(values[place][use[place]], frames.dtype, correction)
        for result, value in zip(results, found, strict=True):
            result[index] = value
    return results


def assert_means(means, expected, frames):
    assert means.dtype == (torch.float64 if frames.dtype == torch.float64 else torch.float32)
    assert means.shape == expected.shape
    if not frames.is_floating_point() and frames.itemsize <= 2:
        np.testing.assert_array_equal(means.numpy(), expected.astype(np.float32))
    else:
        magnitudes = np.abs(np.nan_to_num(widened(frames), posinf=0, neginf=0).astype(np.float64))
        error = 4 * torch.finfo(means.dtype).eps
        scale = magnitudes.mean() if math.prod(frames.shape) else 0
        np.testing.assert_allclose(means.numpy(), expected, rtol=error, atol=error * scale)


def assert_stats(stats, expected, frames):
    mean, std, low, high, count = expected
    assert_means(stats.mean, mean, frames)
    dtypes = [result.dtype for result in stats[1:]]
    assert dtypes == [stats.mean.dtype, frames.dtype, frames.dtype, torch.int64]
    np.testing.assert_allclose(
        stats.std, std, rtol=1e-12 if std.dtype == stats.std.numpy().dtype else 3e-7
    )
    np.testing.assert_array_equal(widened(stats.min), low, strict=True)
    np.testing.assert_array_equal(widened(stats.max), high, strict=True)
    np.testing.assert_array_equal(stats.count.numpy(), count, strict=True)


def check(backend, frames, correction=0, **arguments):
    """Compare both tile ops with NumPy."""
    expected = tile_stats(frames, correction=correction, **arguments)
    assert_means(backend.means(frames, **arguments), expected[0], frames)
    assert_stats(backend.stats(frames, correction=correction, **arguments), expected, frames)

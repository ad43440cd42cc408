"""The mode filter worked out one pixel at a time in NumPy."""

import numpy as np
import torch


def mode_filter(array, radius, bitshift=0, min_count=1, ignore=None):
    array = np.asarray(array)
    values = (array != 0 if array.dtype == bool else array).astype(np.int64)
    result = values.copy()
    for *frame, y, x in np.ndindex(values.shape):
        if values[(*frame, y, x)] == ignore:
            continue
        spans = (slice(max(0, at - radius), at + radius + 1) for at in (y, x))
        window = values[(*frame, *spans)]
        labels, votes = np.unique(window[window != ignore] >> bitshift, return_counts=True)
        if votes.max() >= min_count:
            result[(*frame, y, x)] = labels[votes.argmax()] << bitshift
    return result.astype(array.dtype)


def random_labels(shape, dtype=torch.uint8, count=5, seed=0):
    """So few that they repeat, with the dtype's lowest and highest among them."""
    rng = np.random.default_rng(seed)
    if dtype == torch.bool:
        return torch.from_numpy(rng.random(shape) < 0.5).clone()
    limits = torch.iinfo(dtype)
    labels = [limits.min, limits.max, *rng.integers(limits.min, limits.max, count - 2)]
    return torch.from_numpy(rng.choice(labels, shape)).to(dtype, copy=True)


def check(backend, frames, *arguments):
    result = backend.mode_filter(frames, *arguments)
    assert result.is_contiguous()
    np.testing.assert_array_equal(result.numpy(), mode_filter(frames, *arguments), strict=True)

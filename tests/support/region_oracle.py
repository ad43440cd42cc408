"""Labels and boxes to test with, and their statistics worked out one group at a time in NumPy."""

import backends
import numpy as np
import oracle
import torch

QUICK_DTYPES = [torch.uint8, torch.int16, torch.float32]
# Triton's interpreter is too slow to run every test in the quick run.
QUICK_BACKENDS = backends.NAMES if torch.cuda.is_available() else ["cpu", "reference"]
LABEL_DTYPES = [dtype for dtype in oracle.DTYPES if not dtype.is_floating_point]
# Each makes a view of the shape (2, H, W) from `make(shape)`.
LAYOUTS = {
    "contiguous": lambda make, h, w: make((2, h, w)),
    "cropped": lambda make, h, w: make((3, h + 2, w + 7))[1:, 1:-1, 3:-4],
    "transposed": lambda make, h, w: make((2, w, h)).mT,
    "two channels": lambda make, h, w: make((h, w, 2)).permute(2, 0, 1),
    "three channels": lambda make, h, w: make((h, w, 3)).permute(2, 0, 1)[1:],
    "four channels": lambda make, h, w: make((h, w, 4)).permute(2, 0, 1)[1::2],
    "stepped": lambda make, h, w: make((2, 2 * h, 5 * w))[:, ::2, ::5],
    "expanded": lambda make, h, w: make((1, h, 1)).expand(2, h, w),
}


def cells(shape, count, dtype=torch.int32, seed=0):
    """Compact regions: each pixel has the number of the nearest of some random points."""
    from scipy.spatial import KDTree

    points = np.random.default_rng(seed).random((count, len(shape))) * shape
    nearest = KDTree(points).query(np.indices(shape).reshape(len(shape), -1).T)[1]
    return torch.from_numpy(nearest.reshape(shape)).to(dtype, copy=True)


def scattered(shape, count, dtype=torch.int32, seed=0):
    """A random label for each pixel. Some are too low or too high to count."""
    labels = np.random.default_rng(seed).integers(-1, count + 1, shape)
    return torch.from_numpy(labels).to(dtype, copy=True)


def random_boxes(count, height, width, seed=0):
    """Some reach past the frame."""
    corners = np.random.default_rng(seed).integers(-2, (width + 3, height + 3), (count, 2, 2))
    return torch.from_numpy(np.sort(corners, 1).reshape(count, 4)).clone()


def _stats(frames, count, correction, choose):
    values = oracle.widened(frames)
    shape = (*values.shape[:-2], count)
    dtypes = np.float64, np.float64, values.dtype, values.dtype, np.int64
    results = [np.empty(shape, dtype) for dtype in dtypes]
    for index in np.ndindex(shape):
        pixels = choose(values[index[:-1]], index[:-1], index[-1]).ravel()
        found = oracle._describe(pixels, frames.dtype, correction)
        for result, value in zip(results, found, strict=True):
            result[index] = value
    return results


def region_stats(frames, labels, count, correction=0):
    labels = np.broadcast_to(oracle.widened(labels), frames.shape)
    return _stats(frames, count, correction, lambda frame, at, k: frame[labels[at] == k])


def box_stats(frames, boxes, correction=0):
    slices = [np.s_[y1:y2, x1:x2] for x1, y1, x2, y2 in np.maximum(boxes.numpy(), 0).tolist()]
    return _stats(frames, len(slices), correction, lambda frame, at, k: frame[slices[k]])


def check_regions(backend, frames, labels, count, correction=0):
    expected = region_stats(frames, labels, count, correction)
    oracle.assert_means(backend.region_means(frames, labels, count), expected[0], frames)
    oracle.assert_stats(backend.region_stats(frames, labels, count, correction), expected, frames)


def check_boxes(backend, frames, boxes, correction=0):
    expected = box_stats(frames, boxes, correction)
    oracle.assert_stats(backend.box_stats(frames, boxes, correction), expected, frames)


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        np.testing.assert_array_equal(result.cpu().numpy(), other.cpu().numpy(), strict=True)


def with_odd_values(dtype):
    """A frame whose rows hold NaN or infinities, in their first column or a later one."""
    frame = oracle.random_frames((9, 20), dtype)
    frame[0, 0] = frame[1, 11] = torch.nan
    frame[2, 0] = frame[3, 19] = frame[4, 3] = torch.inf
    frame[4, 4] = frame[5, 9] = -torch.inf
    frame[6], frame[7, 5] = torch.inf, -torch.nan
    return frame


def faint_noise(shape, dtype):
    level = {torch.uint16: 65000, torch.int32: 2e9, torch.float32: 1e6, torch.float64: 1e12}[dtype]
    return torch.from_numpy(level + np.random.default_rng(0).integers(0, 3, shape)).to(dtype)

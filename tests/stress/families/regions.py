"""Labelled regions and boxes, some of which lie outside the results or the frame."""

import numpy as np
import oracle
import torch
from oracle import widened

from .. import layouts, precision
from ..cases import Op, first_and_last

LABEL_DTYPES = [dtype for dtype in oracle.DTYPES if not dtype.is_floating_point]
COUNTS = [(1, 4), (5, 60), (5, 60), (300, 600), (300, 600), (3000, 9000)]
LENGTHS = [(1, 1), (2, 7), (8, 40), (41, 150)]


def _shape(draw):
    if draw.is_big:
        return draw.big_shape(8000 if draw.scale == "large" else draw.trait("length", [3, 70]))
    least, most = draw.trait("length", LENGTHS)
    shape = draw.stack_shape(draw.integer(least, most), most, 2**15)
    return shape[1:] if most == 1 and draw.layout != "channels-last" else shape


def _label_kinds(count):
    def scattered(shape, dtype, draw):
        """Some labels are out of range, and some would be in range if cut to 16 or 32 bits."""
        highest, lowest = oracle.highest_and_lowest(dtype)
        strays = np.array([-1, count, count + 1, 2**16, 2**32 + 1, -(2**32), highest, lowest])
        is_stray = draw.rng.random(shape) < draw.pick([0, 0, 0.02, 0.5])
        labels = np.where(
            is_stray, draw.rng.choice(strays, shape), draw.rng.integers(count, size=shape)
        )
        return torch.from_numpy(labels.clip(lowest, highest)).to(dtype)

    def patches(shape, dtype, draw):
        *batch, height, width = shape
        down, across = draw.integer(2, 40), draw.integer(2, 90)
        coarse = widened(scattered((*batch, height // down + 1, width // across + 1), dtype, draw))
        labels = coarse.repeat(down, -2).repeat(across, -1)[..., :height, :width]
        return torch.from_numpy(labels).to(dtype)

    def cells(shape, dtype, draw):
        labels = widened(patches(shape, dtype, draw))
        return torch.from_numpy(labels * (labels % 5 == 1)).to(dtype)

    return [scattered, patches, patches, cells]


def draw_means(draw):
    frames = draw.frames(_shape(draw))
    count = draw.integer(*draw.trait("count", COUNTS[:-1] if draw.is_big else COUNTS))
    plane = frames.shape[-2:]
    others = [] if draw.is_big else [frames.shape, frames.shape, (1, plane[1]), (plane[0], 1)]
    shape = draw.trait("labels shape", [plane] * 6 + others)
    dtypes = [torch.int32, torch.int64, torch.uint16] if draw.camera else LABEL_DTYPES
    labels = draw.beside("labels", shape, draw.trait("labels dtype", dtypes), _label_kinds(count))
    if draw.scale == "small" and draw.chance(0.01):
        count = 0
    return dict(frames=frames, labels=labels, count=count, narrow=True)


def draw_stats(draw):
    return dict(draw_means(draw), correction=draw.pick([0, 1] if draw.is_big else [0, 0, 1, 2, 7]))


def _region_stats(frames, labels, count, correction):
    """Sorts the pixels of all frames by their place in the result, and folds each run."""
    shape, area = (*frames.shape[:-2], count), frames.shape[-2] * frames.shape[-1]
    labels = np.broadcast_to(widened(labels), frames.shape).reshape(-1, area)
    used = (labels >= 0) & (labels < count)
    places = (labels + count * np.arange(len(labels))[:, None])[used]
    order = np.argsort(places, kind="stable")
    values = widened(frames).reshape(-1, area)[used][order]
    present, starts, sizes = np.unique(places[order], return_index=True, return_counts=True)

    def fold(function, terms, empty):
        result = np.full(len(labels) * count, empty, terms.dtype)
        result[present] = function.reduceat(terms, starts)
        return result.reshape(shape)

    real, counts = values.astype(np.float64), fold(np.add, np.ones(len(values), np.int64), 0)
    centred = real - real[starts].repeat(sizes)
    centred -= (np.add.reduceat(centred, starts) / sizes).repeat(sizes)
    std = np.sqrt(fold(np.add, centred**2, np.nan) / np.maximum(0, counts - correction))
    highest, lowest = oracle.highest_and_lowest(frames.dtype)
    extremes = fold(np.minimum, values, highest), fold(np.maximum, values, lowest)
    return fold(np.add, real, np.nan) / counts, std, *extremes, counts


def expect_stats(frames, labels, count, narrow, correction=0):
    return precision.stats(_region_stats(frames, labels, count, correction), frames.dtype)


def expect_means(**arguments):
    return expect_stats(**arguments)[:1]


def draw_boxes(draw):
    length = draw.integer(1, 3)
    shape = _shape(draw) if draw.is_big else draw.stack_shape(length, 3, 2**15)
    frames, dtype = draw.frames(shape), draw.trait("boxes dtype", [torch.int32, torch.int64])
    count = draw.integer(*draw.trait("boxes", [(1, 1), (2, 9)] + [(10, 60)] * (not draw.is_big)))
    if draw.scale == "small" and draw.chance(0.01):
        count = 0

    def corners():
        sides = np.array(shape[:-3:-1])
        first = draw.rng.integers(-2, sides + 1, (count, 2))
        boxes = np.concatenate([first, first + draw.rng.integers(-1, sides + 3, (count, 2))], 1)
        highest, lowest = oracle.highest_and_lowest(dtype)
        strays = np.clip([lowest, highest, -1, 2**32 + 1, -(2**32) + 1, 2**31], lowest, highest)
        is_stray = draw.rng.random(boxes.shape) < draw.pick([0, 0.1, 0.5])
        boxes = np.where(is_stray, draw.rng.choice(strays, boxes.shape), boxes)
        return torch.from_numpy(boxes).to(dtype)

    layout = draw.trait("boxes layout", ["contiguous", "contiguous", "transposed", "stepped"])
    boxes = layouts.lay("boxes", (count, 4), dtype, layout, draw, corners)
    return dict(frames=frames, boxes=boxes, correction=draw.pick([0, 0, 1, 7]), narrow=True)


def expect_boxes(frames, boxes, correction, narrow):
    values = widened(frames)
    dtypes = np.float64, np.float64, values.dtype, values.dtype, np.int64
    results = [np.empty((*frames.shape[:-2], len(boxes)), dtype) for dtype in dtypes]
    for *batch, k in np.ndindex(results[0].shape):
        x1, y1, x2, y2 = boxes[k].clamp(min=0).tolist()
        found = oracle._describe(values[(*batch,)][y1:y2, x1:x2].ravel(), frames.dtype, correction)
        for result, value in zip(results, found, strict=True):
            result[(*batch, k)] = value
    return precision.stats(results, frames.dtype)


def _send_boxes(arguments, device, draw):
    return arguments, ["boxes"] if draw.seed.case % 4 == 3 else []


def _op(name, draw, expect, **settings):
    usual = dict(small_groups=12, medium_groups=1, far_groups=2, large_groups=1)
    return Op(name, draw, expect, expect_parts=first_and_last(expect), **usual | settings)


OPS = [
    _op("region_means", draw_means, expect_means, camera_groups=4, medium_groups=2),
    _op("region_stats", draw_stats, expect_stats, camera_groups=2),
    _op("box_stats", draw_boxes, expect_boxes, send=_send_boxes),
]

"""Calls of every op that has a GPU kernel, as modules with a dynamic batch size."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from oracle import random_frames
from torch.utils._pytree import tree_leaves

import torchframes as tf

NV12 = {"matrix": "bt709", "color_range": "limited"}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(*inputs)))


class Case(NamedTuple):
    function: Callable
    inputs: Callable  # of the batch size, the height and the width
    dims: tuple = (0,)  # each input's dynamic dimension, or None
    least: int = 1  # batch size
    tolerance: float = 1e-6  # against the CPU's kernels

    def dynamic_shapes(self, name="batch"):
        batch = torch.export.Dim(name, min=self.least)
        return (tuple(None if dim is None else {dim: batch} for dim in self.dims),)


def frames(dtype=torch.uint8, channels=()):
    return lambda n, *size: (random_frames((n, *channels, *size), dtype),)


def masked(dtype):
    return lambda *shape: (random_frames(shape, dtype), random_frames(shape) > 60)


def labelled(dtype):
    def inputs(n, height, width):
        labels = torch.arange(height)[:, None] * 3 // height * 2 + torch.arange(width) * 2 // width
        return random_frames((n, height, width), dtype), labels.int()

    return inputs


def boxed(n, height, width):
    boxes = torch.tensor([[1, 2, width - 3, height], [0, 0, 5, 4], [4, 1, width, 7]])
    return random_frames((n, height, width), torch.uint16), boxes


def cropped(n, height, width):
    boxes = torch.tensor([0, 1, width - 4, height]) + torch.arange(n)[:, None] % 3 * torch.eye(4)[0]
    return random_frames((n, 3, height, width)), boxes.long(), torch.arange(n) % 2 == 1


def yuv(n, height, width):
    return random_frames((n, height, width)), random_frames((n, height // 2, width // 2, 2))


def with_total(dtype):
    return lambda n, *size: (random_frames(size).to(dtype), random_frames((n, *size)))


def with_shifts(n, *size):
    return random_frames((n, *size)), torch.arange(2.0 * n).view(n, 2) % 5 * 0.75 - 1


def rolled(n, *size):
    scene = random_frames(size)
    moved = torch.stack([scene.roll((i % 3, -(i % 4)), (0, 1)) for i in range(n)])
    return moved // 2 + random_frames(moved.shape) // 32, scene


def means_into(x):
    out = x.new_empty((x.shape[0], 2, 3), dtype=torch.float32)
    return tf.tile_means(x, (2, 3), out=out)


def stacks_of(length):
    """The batch is the second dimension, so the stride of time is dynamic."""
    return lambda n, height, width: (random_frames((length, n, height, width)),)


CASES = {
    "tile_means": Case(lambda x: tf.tile_means(x, (2, 3)), frames()),
    "tile_means out": Case(means_into, frames(torch.float32)),
    "tile_means crop": Case(lambda x: tf.tile_means(x[:, 1:, 3:], 2), frames()),
    "tile_means RGB": Case(
        lambda x: tf.tile_means(x.permute(0, 3, 1, 2), tile=4),
        lambda *shape: (random_frames((*shape, 3)),),
    ),
    "tile_means Bayer": Case(lambda x: tf.tile_means(x, 2, bayer="grbg"), frames(torch.uint16)),
    "tile_means vmap": Case(torch.vmap(lambda x: tf.tile_means(x, 2)), frames()),
    "tile_stats": Case(lambda x, m: tf.tile_stats(x, 2, mask=m), masked(torch.uint8), (0, 0)),
    "tile_histograms": Case(lambda x: tf.tile_histograms(x, 1, bins=16), frames()),
    "tile_histograms of floats": Case(
        lambda x: tf.tile_histograms(x, 2, bins=7, range=(0.1, 0.9)), frames(torch.float32)
    ),
    "tile_stats valid": Case(
        lambda x: tf.tile_stats(x, 2, valid=(0.1, 0.9)), frames(torch.float16)
    ),
    "tile_differences": Case(lambda x: tf.tile_differences(x[1:], x[:-1], 2), frames(), least=3),
    "tile_sharpness": Case(lambda x: tf.tile_sharpness(x, 2), frames()),
    "region_means": Case(lambda x, y: tf.region_means(x, y, 6), labelled(torch.uint8), (0, None)),
    "region_stats": Case(lambda x, y: tf.region_stats(x, y, 6), labelled(torch.float32), (0, None)),
    "box_stats": Case(tf.box_stats, boxed, (0, None)),
    "unpack": Case(lambda x: tf.unpack(x, "mipi12"), frames()),
    "preprocess": Case(
        lambda x, boxes, flips: tf.preprocess(x, (7, 9), boxes, flips), cropped, (0, 0, 0), 1, 2e-3
    ),
    "preprocess NV12": Case(
        lambda y, uv: tf.preprocess(y, 8, chroma=uv.movedim(-1, 1), **NV12), yuv, (0, 0), 1, 2e-3
    ),
    "mode_filter": Case(lambda x: tf.mode_filter(x, bitshift=6), frames()),
    "accumulate_": Case(tf.accumulate_, with_total(torch.int32), (None, 0)),
    "running_mean_": Case(
        lambda mean, x: tf.running_mean_(mean, x, 0.25), with_total(torch.float32), (None, 0)
    ),
    "accumulate_ every other": Case(
        lambda total, x: tf.accumulate_(total, x[::2]), with_total(torch.int32), (None, 0), 3
    ),
    "frame_stats": Case(tf.frame_stats, frames()),
    "frame_stats of stacks": Case(tf.frame_stats, stacks_of(5), (1,)),
    "window_mean": Case(lambda x: tf.window_mean(x, 3), frames(torch.float32), least=4),
    "window_mean of stacks": Case(lambda x: tf.window_mean(x, 2, 2), stacks_of(6), (1,)),
    "frame_median": Case(tf.frame_median, frames()),
    "frame_quantile": Case(lambda x: tf.frame_quantile(x, 0.3), frames()),
    "clipped_mean": Case(lambda x: tf.clipped_mean(x, 1.5), stacks_of(7), (1,)),
    "shift_frames": Case(tf.shift_frames, with_shifts, (0, 0), tolerance=1e-3),
    "estimate_shifts": Case(
        lambda x, scene: tf.estimate_shifts(x, scene, subpixel=True), rolled, (0, None), 1, 1e-2
    ),
}


def assert_agrees(case, run, inputs, device="cpu"):
    """Compare `run` with the CPU's kernels, in its results and in what it does to its inputs."""
    given = [tensor.to(device, copy=True) for tensor in inputs]
    results = [tensor.cpu() for tensor in (*run(*given), *given)]
    expected = [*Calling(case.function)(*inputs), *inputs]
    torch.testing.assert_close(
        results, expected, rtol=case.tolerance, atol=case.tolerance, equal_nan=True
    )

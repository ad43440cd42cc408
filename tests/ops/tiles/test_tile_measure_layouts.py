"""Histograms, differences, sharpness and `valid` on frames and masks that lie in every way."""

import pytest
import tile_oracle
import torch
from oracle import random_frames
from processes import run_python
from sampling import TRITON
from test_tile_layouts import LARGE_TILES, ODD_SHAPES

SHAPES = {
    **ODD_SHAPES,
    "a multiple of 16": ((2, 9, 48), lambda x: x),
    "a multiple of 4": ((2, 9, 20), lambda x: x),
    "aligned crop": ((2, 9, 64), lambda x: x[:, 2:7, 16:48]),
    "two by two": ((3, 2, 2), lambda x: x),
    "no frames": ((2, 0, 5, 7), lambda x: x),
}


def check(backend, op, frames, other, **arguments):
    """`other` is a second set of frames that lie in the same way."""
    if op == "valid":
        tile_oracle.check_stats(backend, frames, valid=(10, 200), **arguments)
    elif op == "histograms":
        limits = None if frames.itemsize <= 2 else (-40, 90)
        tile_oracle.check_histograms(backend, frames, bins=16, range=limits, **arguments)
    elif op == "differences":
        tile_oracle.check_differences(backend, frames, other, **arguments)
        tile_oracle.check_differences(
            backend, frames, other.contiguous(), threshold=50, **arguments
        )
    else:
        tile_oracle.check_sharpness(backend, frames, **arguments)


every_op = pytest.mark.parametrize("op", ["valid", "histograms", "differences", "sharpness"])
some_dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32], ids=str)


# Numba compiles each op anew for each number of channels.
CHANNELS = {"RGB", "aligned RGB", "RGB of RGBA", "five channels"}


@pytest.mark.pairwise(backend=["cpu"], dtype=[torch.uint8], name=sorted({*SHAPES} - CHANNELS))
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8], name=["RGB"], op=["histograms"])
@pytest.mark.each_value(backend=TRITON, name=["a multiple of 16", "a multiple of 4", "odd crop"])
@every_op
@some_dtypes
@pytest.mark.parametrize("name", SHAPES)
def test_odd_shapes(backend, name, dtype, op):
    shape, view = SHAPES[name]
    frames, other = (view(random_frames(shape, dtype, seed)) for seed in range(2))
    grid = min(2, frames.shape[-2]), min(3, frames.shape[-1])
    check(backend, op, frames, other, grid=grid)


@pytest.mark.each_value(backend=["cpu", "reference"])
@every_op
@pytest.mark.parametrize("width", [32, 19])
@pytest.mark.parametrize("kept", ["", "w", "h1", "hw", "n11", "n1w", "nhw", "transposed", "none"])
def test_masks(backend, kept, width, op):
    frames, other = random_frames((2, 2, 7, width))
    if kept == "transposed":
        mask = random_frames((width, 7), torch.bool, seed=1).mT
    elif kept == "none":
        mask = torch.zeros(7, width, dtype=torch.bool)
    else:
        shape = [{"n": 2, "h": 7, "w": width, "1": 1}[size] for size in kept]
        mask = random_frames((1, *shape), torch.bool, seed=2)[0]
    check(backend, op, frames, other, tile=(4, 13), mask=mask)


@pytest.mark.each_value(backend=["cpu"])
@every_op
@pytest.mark.parametrize("tile", [1, (1, 99), (99, 1), 2], ids=str)
def test_the_smallest_tiles(backend, tile, op):
    check(backend, op, *random_frames((2, 3, 5)), tile=tile)


LARGE = {**LARGE_TILES, "video": ((3, 270, 480), 8), "many frames": ((700, 6, 16), (1, 2))}


@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8], masked=[False])
@every_op
@some_dtypes
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_large_tiles_and_batches(backend, name, masked, dtype, op):
    backend.skip_if_slow()
    shape, grid = LARGE[name]
    mask = random_frames(shape[-2:], torch.bool, seed=1) if masked else None
    check(backend, op, *random_frames((2, *shape), dtype), grid=grid, mask=mask)


PEAKS = """
import sys, peaks, torch, torchframes as tf
frames = torch.ones(16, 2048, 2048, dtype=torch.uint8, device=sys.argv[1])
options = dict(grid=4, mask=frames[0] > 0, bayer=sys.argv[2] or None)
for call in (
    lambda x: tf.tile_means(x, valid=(1, 9), **options),
    lambda x: tf.tile_stats(x, valid=(1, 9), **options),
    lambda x: tf.tile_histograms(x, bins=16, **options),
    lambda x: tf.tile_differences(x, x[0], **options),
    lambda x: tf.tile_sharpness(x, **options),
):
    call(frames)  # which compiles
    peaks.print_peak(sys.argv[1], call, frames)
"""


@pytest.mark.slow
@pytest.mark.parametrize("bayer", ["", "bggr"])
def test_no_temporary_has_the_size_of_a_frame(device, bayer):
    # Freed blocks go back to the system, so that one of the first call cannot hide the second's.
    printed = run_python(PEAKS, device, bayer, MALLOC_MMAP_THRESHOLD_="65536")
    assert [int(peak) < 2048 * 2048 / 2 for peak in printed.split()] == [True] * 5, printed

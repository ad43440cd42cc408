"""`tile_differences`, against NumPy and OpenCV."""

import math

import cv2
import numpy as np
import oracle
import pytest
import torch
from oracle import DTYPES, random_frames
from tile_oracle import check_differences

pytestmark = pytest.mark.each_value(backend=["reference"])


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["cpu", "triton"], dtype=[torch.uint8])
@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(backend, dtype, threshold):
    frames = random_frames((3, 5, 32), dtype)
    check_differences(backend, frames[1:], frames[:-1], grid=(2, 3), threshold=threshold)


@pytest.mark.parametrize("threshold", [None, 60])
@pytest.mark.parametrize(
    "names",
    ["uint8 float32", "uint8 int8", "int16 uint16", "bool uint8", "half double", "float uint32"],
)
def test_a_reference_of_another_dtype(backend, names, threshold):
    ours, theirs = (getattr(torch, name) for name in names.split())
    frames, reference = random_frames((2, 5, 20), ours), random_frames((5, 20), theirs, seed=1)
    check_differences(backend, frames, reference, grid=2, threshold=threshold)


@pytest.mark.each_value(backend=["cpu", "reference"])
@pytest.mark.parametrize("shape", [(), (16,), (5, 1), (2, 1, 1), (5, 16), (2, 1, 16)], ids=str)
def test_the_reference_broadcasts(backend, shape):
    reference = random_frames((1, *shape), seed=1)[0]
    check_differences(backend, random_frames((2, 5, 16)), reference, tile=(2, 7))


@pytest.mark.parametrize("dtype", DTYPES[1:8], ids=str)
def test_the_ends_of_a_dtype_do_not_wrap(backend, dtype):
    highest, lowest = oracle.highest_and_lowest(dtype)
    frames = torch.tensor([[highest, lowest] * 8, [lowest, highest] * 8], dtype=dtype)
    result = backend.tile_differences(frames[:1], frames[1:], 1)
    assert result.item() == np.float32(highest - lowest)


@pytest.mark.each_value(backend=["cpu", "reference"])
@pytest.mark.parametrize("threshold", [0, 6.999, 7, 254, 255, 1e30, math.inf])
def test_a_difference_must_be_greater_than_the_threshold(backend, threshold):
    frames = torch.arange(256, dtype=torch.uint8).view(4, 64)
    zero = torch.zeros_like(frames)
    for pair in (frames, zero), (zero, frames):
        check_differences(backend, *pair, grid=1, threshold=threshold)


@pytest.mark.parametrize("threshold", [None, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nan_and_infinity_stay_in_their_tile(backend, dtype, threshold):
    frames = torch.tensor([[0.1, 0, math.nan, 1, math.inf, 1, math.inf, 1]], dtype=dtype)
    reference = torch.tensor([[0, 0, 0, 0, 0, 0, math.inf, 0]], dtype=dtype)
    for mask in None, frames.isfinite():
        check_differences(backend, frames, reference, tile=2, mask=mask, threshold=threshold)


@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
def test_a_large_frame_against_opencv(backend, dtype):
    backend.skip_if_slow()
    frame, before = random_frames((2, 1080, 1920), dtype)
    sizes = cv2.absdiff(frame.numpy(), before.numpy())
    assert backend.tile_differences(frame, before, 1) == np.float32(sizes.sum() / sizes.size)
    share = backend.tile_differences(frame, before, 1, threshold=100)
    assert share == np.float32((sizes > 100).mean())

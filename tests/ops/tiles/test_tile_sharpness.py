"""`tile_sharpness`, against NumPy and OpenCV."""

import math

import cv2
import numpy as np
import oracle
import pytest
import torch
from oracle import DTYPES, random_frames
from tile_oracle import check_sharpness

pytestmark = pytest.mark.each_value(backend=["reference"])


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["cpu", "triton"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(backend, dtype):
    frames = random_frames((2, 5, 32), dtype)
    # The variance of int64's whole range is infinite in float32.
    check_sharpness(backend, frames // 16 if dtype == torch.int64 else frames, grid=(2, 3))


@pytest.mark.each_value(backend=["cpu", "reference"], masked=[False])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (2, 2), (7, 20), (1080, 1920)], ids=str)
def test_against_opencv(backend, shape, masked):
    if shape[0] > 100:
        backend.skip_if_slow()
    frame = random_frames(shape)
    mask = random_frames(shape, torch.bool, seed=2) if masked else None
    laplacian = cv2.Laplacian(frame.numpy(), cv2.CV_64F)
    _, std = cv2.meanStdDev(laplacian, mask=mask.byte().numpy() if masked else None)
    np.testing.assert_allclose(backend.tile_sharpness(frame, 1, mask=mask), std**2, rtol=2e-7)


@pytest.mark.each_value(backend=["reference"], size=[8])
@pytest.mark.parametrize("size", [8, 1000])
@pytest.mark.parametrize("dtype", DTYPES[:5], ids=str)
def test_the_sharpest_frame(backend, dtype, size):
    if size > 100:
        backend.skip_if_slow()
    highest, lowest = oracle.highest_and_lowest(dtype)
    cell = torch.tensor([[highest, lowest], [lowest, highest]])
    result = backend.tile_sharpness(cell.repeat(size // 2, size).to(dtype), 1)
    assert result.item() == np.float32((4 * (highest - lowest)) ** 2)


@pytest.mark.slow
def test_squares_past_int64(backend):
    backend.skip_if_slow()
    row = torch.tensor([0, 65535] * 2**14, dtype=torch.uint16)
    checkerboard = row.as_strided((2**14, 2**13 + 2), (1, 1))
    np.testing.assert_allclose(backend.tile_sharpness(checkerboard, 1), 16 * 65535**2, rtol=2e-7)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int32, torch.float64], ids=str)
def test_a_large_mean_does_not_cancel(backend, dtype):
    steepness = 100 if dtype == torch.uint16 else 10**6
    bowl = (steepness * torch.arange(24) ** 2).expand(6, 24)
    check_sharpness(backend, (bowl + random_frames((6, 24), torch.bool)).to(dtype), grid=(1, 3))
    assert backend.tile_sharpness(bowl.to(dtype), (1, 3))[0, 1] == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_reach_their_neighbours_even_if_masked(backend, bad):
    frames = random_frames((4, 16), torch.float32)
    frames[1, 7] = bad
    for mask in None, frames.isfinite():
        result = backend.tile_sharpness(frames, (1, 4), mask=mask)
        assert result.isnan().tolist() == [[False, True, True, False]]
    check_sharpness(backend, frames, grid=(1, 4), mask=(torch.arange(16) - 7).abs() > 1)

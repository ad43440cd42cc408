"""`valid=` on `tile_means` and `tile_stats`."""

import math

import numpy as np
import oracle
import pytest
import tile_oracle
import torch
from oracle import DTYPES, random_frames
from tile_oracle import check_stats

import torchframes

INF = math.inf


def middle_half(frames):
    """Limits that are values of the frames, so that both ends are met."""
    ordered = np.sort(oracle.widened(frames), axis=None)
    return float(ordered[ordered.size // 4]), float(ordered[-ordered.size // 4])


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["cpu", "triton"], dtype=[torch.uint8], masked=[False])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(backend, dtype, masked):
    frames = random_frames((2, 5, 32), dtype)
    mask = random_frames((5, 32), torch.bool, seed=1) if masked else None
    valid = (1, 1) if dtype == torch.bool else middle_half(frames)
    check_stats(backend, frames, grid=(2, 3), mask=mask, valid=valid)


@pytest.mark.each_value(backend=["cpu", "reference"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.uint32], ids=str)
@pytest.mark.parametrize(
    "valid",
    [(-INF, INF), (0.5, 99.5), (-1e30, 0), (3.2, 3.8), (1e12, INF), (-INF, -INF), (255, 255)],
    ids=str,
)
def test_limits_between_and_beyond_integers(backend, dtype, valid):
    values = [-128, -1, 0, 1, 3, 4, 99, 100, 127, 254, 255, 2**32 - 1]
    check_stats(backend, torch.tensor([values] * 2).to(dtype), grid=(1, 2), valid=valid)


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("valid", [(2**60, 2**60), (-(2**63), 2**60), (2**60, 2**63 - 1)], ids=str)
def test_int64_is_compared_exactly(backend, valid):
    frames = torch.tensor([[-(2**63), 2**60 - 1, 2**60, 2**60 + 1, 2**63 - 1]])
    stats = backend.tile_stats(frames, 1, valid=valid)
    inside = [value for value in frames[0].tolist() if valid[0] <= value <= valid[1]]
    assert [x.item() for x in stats[2:]] == [min(inside), max(inside), len(inside)]


@pytest.mark.each_value(backend=["reference", "triton"], dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_floats_on_and_next_to_the_limits(backend, dtype):
    ends = torch.tensor([0.1, 0.7], dtype=dtype)
    near = [ends.nextafter(torch.full_like(ends, way)) for way in (-INF, INF)]
    odd = torch.tensor([math.nan, INF, -INF, -0.0], dtype=dtype)
    frames = torch.cat([ends, *near, odd])[None]
    for valid in (0.1, 0.7), (0, 1e300), (-INF, INF):
        check_stats(backend, frames, tile=(1, 2), valid=valid)


@pytest.mark.slow
def test_float32_limits_are_rounded_as_in_numpy():
    frame = np.array([[0.1, 0.7]], np.float32)
    assert ((frame >= 0.1) & (frame <= 0.7)).all()
    stats = torchframes.tile_stats(torch.from_numpy(frame), 1, valid=(0.1, 0.7))
    assert stats.count.item() == 2


def test_out_and_new_limits_on_the_same_frames(device):
    frames, out = random_frames((2, 6, 8)), torch.empty(2, 2, 2, device=device).mT
    for valid in (10, 200), (10, 100), None, np.array([50, 200]):
        assert torchframes.tile_means(frames.to(device), 2, out=out, valid=valid) is out
        oracle.assert_means(out.cpu(), tile_oracle.tile_stats(frames, 2, valid=valid)[0], frames)

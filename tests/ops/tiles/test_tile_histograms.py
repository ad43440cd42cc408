"""`tile_histograms` and `histogram_quantiles`, against NumPy and OpenCV."""

import math

import cv2
import numpy as np
import oracle
import pytest
import torch
from oracle import DTYPES, random_frames
from tile_oracle import check_histograms

import torchframes

pytestmark = pytest.mark.each_value(backend=["reference"])


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["cpu", "triton"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(backend, dtype):
    frames = random_frames((2, 5, 32), dtype)
    values = oracle.widened(frames).astype(np.float64)
    limits = (0, 1) if dtype == torch.bool else np.quantile(values, [0.1, 0.9])
    check_histograms(backend, frames, grid=(2, 3), bins=7, range=limits)


@pytest.mark.parametrize("bins", [1, 2, 100, 256, 1024])
@pytest.mark.parametrize("dtype", DTYPES[:5], ids=str)
def test_the_default_range(backend, dtype, bins):
    frames = random_frames((4, 48), dtype)
    frames[0, 0], frames[0, 1] = oracle.highest_and_lowest(dtype)
    check_histograms(backend, frames, grid=(1, 2), bins=bins)


@pytest.mark.each_value(backend=["cpu", "reference"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("bins", "limits"),
    [
        (16, (16, 144)), (255, (0, 255)), (10, (-0.5, 99.5)), (30, (0, 3)), (49, (1, 99)),
        (4, (-512, 512)), (3, (1000, 2000)), (5, (-1e18, 1e18)),
    ],
    ids=str,
)  # fmt: skip
def test_every_integer_around_the_edges(backend, dtype, bins, limits):
    frames = torch.arange(-16, 272).view(2, -1).to(dtype)
    check_histograms(backend, frames, grid=1, bins=bins, range=limits)


@pytest.mark.parametrize("dtype", DTYPES[-4:], ids=str)
@pytest.mark.parametrize(
    ("bins", "limits"), [(10, (0, 1)), (37, (-0.3, 1.9)), (100, (1000, 1000.1))], ids=str
)
def test_floats_on_and_next_to_the_edges(backend, dtype, bins, limits):
    if backend.interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter turns subnormal bfloat16 values into 0")
    edges = torch.from_numpy(np.linspace(*limits, bins + 1)).to(dtype)
    near = [edges.nextafter(torch.full_like(edges, way)) for way in (-math.inf, math.inf)]
    frames = torch.stack([edges, *near, edges])
    frames[3, :5] = torch.tensor([math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).max])
    check_histograms(backend, frames, grid=(4, 1), bins=bins, range=limits)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float64], ids=str)
def test_against_numpy_with_its_own_edges(backend, dtype):
    frames = random_frames((6, 40), torch.float64).to(dtype)
    counts = backend.tile_histograms(frames, 1, bins=23, range=(-50, 80))
    np.testing.assert_array_equal(counts[0, 0], np.histogram(frames.numpy(), 23, (-50, 80))[0])


@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bins", "end"), [(torch.uint8, 256, 256), (torch.uint16, 4096, 4096)], ids=str
)
def test_a_large_frame_against_opencv(backend, dtype, bins, end, flat):
    backend.skip_if_slow()
    noise = random_frames((1080, 1920), torch.int16).int() % end
    frame = (torch.full_like(noise, end - 1) if flat else noise).to(dtype)
    counts = backend.tile_histograms(frame, (2, 1), bins=bins, range=(0, end))
    for found, half in zip(counts[:, 0], np.split(frame.numpy(), 2), strict=True):
        expected = cv2.calcHist([half], [0], None, [bins], [0, end])
        np.testing.assert_array_equal(found, expected.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("bins", [2**16, 2**20])
def test_very_many_bins(backend, bins):
    backend.skip_if_slow()
    check_histograms(backend, random_frames((2, 300, 400), torch.uint16), grid=(1, 2), bins=bins)


@pytest.mark.each_value
def test_quantiles_against_numpy(device):
    frames, q = random_frames((3, 10, 10)) // 3 + 5, np.linspace(0, 1, 101)
    counts = torchframes.tile_histograms(frames.to(device), 1)[:, 0, 0]
    expected = np.quantile(frames.flatten(1).double().numpy(), q, 1, method="inverted_cdf").T
    for alike in counts, counts.short(), counts.mT.contiguous().mT, counts / 4:
        found = torchframes.histogram_quantiles(alike, q, (0, 256)).cpu()
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    median = torchframes.histogram_quantiles(counts, 0.5, (0, 256)).cpu()
    np.testing.assert_array_equal(median.numpy(), expected[:, 50], strict=True)


@pytest.mark.each_value
def test_quantiles_are_lower_edges_or_nan(device):
    counts = torch.tensor([[0, 1, 0, 2, 0, 0, 1], [0] * 7], device=device)
    found = torchframes.histogram_quantiles(counts, (0, 0.25, 0.26, 1), (-0.3, 1.9)).cpu()
    np.testing.assert_array_equal(found, [np.linspace(-0.3, 1.9, 8)[[1, 1, 3, 6]], [np.nan] * 4])
    assert torchframes.histogram_quantiles(counts[:0], [0.5], (0, 1)).shape == (0, 1)
    assert torchframes.histogram_quantiles(counts[0], 1, (0, 7)).tolist() == 6

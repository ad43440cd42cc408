"""The values of `region_means` and `region_stats`."""

import numpy as np
import oracle
import pytest
import region_oracle
import torch
from oracle import random_frames
from region_oracle import (
    LABEL_DTYPES,
    LAYOUTS,
    QUICK_BACKENDS,
    QUICK_DTYPES,
    assert_same_bits,
    cells,
    check_regions,
    scattered,
)
from scipy import ndimage

import torchframes

pytestmark = pytest.mark.each_value(backend=QUICK_BACKENDS)


@pytest.mark.each_value(backend=["cpu"], dtype=QUICK_DTYPES)
@pytest.mark.each_value(backend=["triton-crowded"], dtype=[torch.float32])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_frames_of_every_dtype(backend, dtype):
    check_regions(backend, random_frames((2, 5, 80), dtype), cells((5, 80), 4), 5, correction=1)


@pytest.mark.each_value(backend=QUICK_BACKENDS, dtype=[torch.uint16, torch.int64])
@pytest.mark.parametrize("dtype", LABEL_DTYPES, ids=str)
def test_labels_of_every_dtype(backend, dtype):
    """The dtype's extremes must not wrap into a region, and `count` need not fit the dtype."""
    labels = cells((4, 37), 5, torch.int64)
    labels[1, 3], labels[2, 36] = oracle.highest_and_lowest(dtype)
    labels[3, :4] = torch.tensor([2**32, 2**32 + 1, 2**31, 1 - 2**32])
    check_regions(backend, random_frames((4, 37)), labels.to(dtype), 258)


def test_any_byte_but_zero_is_true(backend):
    flags = torch.tensor([[0, 255, 1, 2] * 5], dtype=torch.uint8).view(torch.bool)
    stats = backend.region_stats(random_frames((1, 20)), flags)
    assert stats.count.tolist() == [5, 15]


def test_agrees_with_scipy(backend):
    frame, labels, index = random_frames((12, 32), torch.int16), cells((12, 32), 6), range(6)
    functions = ndimage.mean, ndimage.standard_deviation, ndimage.minimum, ndimage.maximum
    for result, function in zip(backend.region_stats(frame, labels), functions, strict=False):
        expected = function(frame.double().numpy(), labels.numpy(), index)
        np.testing.assert_allclose(result, expected, rtol=2e-7)


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["triton"], layout=["three channels"], width=[36])
@pytest.mark.parametrize("width", [48, 36, 37])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_in_any_layout(backend, layout, width):
    frames = LAYOUTS[layout](random_frames, 5, width)
    check_regions(backend, frames, cells((5, width), 4), 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_for_each_frame_in_any_layout(backend, layout):
    labels = LAYOUTS[layout](lambda shape: cells(shape, 6), 5, 36)
    check_regions(backend, random_frames((2, 5, 36), torch.int16), labels, 6)


@pytest.mark.parametrize("shape", [(), (20,), (3, 1), (3, 3, 20), (2, 1, 1, 3, 20)], ids=str)
def test_labels_broadcast_over_many_dimensions(backend, shape):
    frames = random_frames((3, 2, 2, 3, 20)).permute(2, 1, 0, 3, 4)
    check_regions(backend, frames, scattered(shape, 3, seed=1), 3)


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (2, 9, 3)], ids=str)
def test_thin_frames(backend, shape):
    check_regions(backend, random_frames(shape), cells(shape[-2:], 2), 2)


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 4, 8)], ids=str)
@pytest.mark.parametrize("count", [0, 3])
def test_nothing_to_count(backend, shape, count):
    check_regions(backend, random_frames(shape), torch.full((4, 8), -1).int(), count)


@pytest.mark.each_value(backend=QUICK_BACKENDS, dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [d for d in oracle.DTYPES if d.is_floating_point], ids=str)
def test_nan_and_infinity_stay_in_their_region(backend, dtype):
    frame, rows = region_oracle.with_odd_values(dtype), torch.arange(9).int()[:, None]
    check_regions(backend, frame, rows, 10)
    check_regions(backend, frame, torch.where(frame.isfinite(), rows, -1), 9)


@pytest.mark.each_value(backend=QUICK_BACKENDS, dtype=[torch.float32])
@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.int32, torch.float32, torch.float64], ids=str
)
def test_faint_noise_on_a_bright_level(backend, dtype):
    check_regions(backend, region_oracle.faint_noise((6, 48), dtype), cells((6, 48), 3), 3)


def test_flat_regions_of_very_different_levels(backend):
    labels, levels = cells((6, 40), 4), torch.tensor([0.1, -3e30, 7e-30, 0])
    stats = backend.region_stats(levels[labels], labels, 4)
    assert stats.std.tolist() == [0] * 4
    assert_same_bits([stats.mean, backend.region_means(levels[labels], labels, 4)], [levels] * 2)


def test_a_correction_as_large_as_the_region(backend):
    labels = torch.tensor([[0, 1, 1, 2, 2, 2]]).int()
    check_regions(backend, random_frames((1, 6)), labels, 4, correction=2)


@pytest.mark.each_value(dtype=[torch.int16])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.uint16], ids=str)
def test_short_integers_give_the_same_bits_everywhere(device, dtype):
    frames, labels = random_frames((3, 70, 130), dtype), cells((70, 130), 40)
    one_at_a_time = [torchframes.region_stats(frame.mT, labels.mT) for frame in frames]
    together = torchframes.region_stats(frames.to(device), labels.to(device))
    assert_same_bits(together, map(torch.stack, zip(*one_at_a_time, strict=True)))


@pytest.mark.each_value(backend=["triton"])
@pytest.mark.parametrize("backend", ["triton", "triton-crowded"], indirect=True)
def test_gpu_kernels_give_the_bits_of_the_cpu(backend, monkeypatch):
    frames, labels = random_frames((2, 5, 48), torch.int16), cells((5, 48), 7)
    boxes = region_oracle.random_boxes(5, 5, 48)
    results = *backend.region_stats(frames, labels, 7, 1), *backend.box_stats(frames, boxes, 1)
    monkeypatch.undo()
    expected = torchframes.region_stats(frames, labels, 7, 1)
    assert_same_bits(results, (*expected, *torchframes.box_stats(frames, boxes, 1)))


@pytest.mark.each_value(backend=["cpu", "triton"], dtype=QUICK_DTYPES, make=[cells])
@pytest.mark.each_value(backend=["cpu"], dtype=QUICK_DTYPES, make=[scattered])
@pytest.mark.parametrize("dtype", [*QUICK_DTYPES, torch.uint16, torch.float64], ids=str)
@pytest.mark.parametrize("make", [cells, scattered])
@pytest.mark.parametrize("width", [256, 252, 251])
def test_large_frames(backend, dtype, make, width):
    backend.skip_if_slow()
    frames = random_frames((2, 90, 256), dtype)[..., :width]
    check_regions(backend, frames, make((90, width), 30), 30)


@pytest.mark.parametrize(("frames", "count"), [(150, 3), (3, 100_000)])
def test_many_frames_or_regions(backend, frames, count):
    backend.skip_if_slow()
    stack, labels = random_frames((frames, 40, 64), torch.int16), scattered((40, 64), count)
    index = np.arange(count)
    sums = [ndimage.sum_labels(frame, labels.numpy(), index) for frame in stack.numpy()]
    areas = ndimage.sum_labels(np.ones((40, 64)), labels.numpy(), index)
    expected = (torch.from_numpy(np.array(sums)) / torch.from_numpy(areas)).float()
    results = backend.region_means(stack, labels, count), backend.region_stats(stack, labels, count)
    assert_same_bits([results[0], results[1].mean], [expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int16], ids=str)
def test_sums_of_extremes_pass_32_bits(backend, dtype):
    backend.skip_if_slow()
    extremes = torch.tensor(oracle.highest_and_lowest(dtype))
    frames = extremes[:, None, None].repeat(1, 2100, 8200).to(dtype)
    check_regions(backend, frames, torch.tensor(0).int(), 1)
    region_oracle.check_boxes(backend, frames, torch.tensor([[0, 0, 8200, 2100]]))


def test_an_outlier_in_the_first_pixel_costs_no_precision(backend):
    backend.skip_if_slow()
    frame = region_oracle.faint_noise((1500, 1500), torch.float32) / 7
    frame[0, 0] = 0
    check_regions(backend, frame, torch.tensor(0).int(), 1)
    region_oracle.check_boxes(backend, frame, torch.tensor([[0, 0, 1500, 1500]]))


def test_results_do_not_depend_on_the_threads():
    frames, labels = random_frames((7, 600, 700), torch.float32), cells((60, 700), 9).repeat(10, 1)
    boxes, before, results = region_oracle.random_boxes(80, 600, 700), torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            regions = torchframes.region_stats(frames, labels)
            results.append((*regions, *torchframes.box_stats(frames, boxes)))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@pytest.mark.each_value
@pytest.mark.parametrize(
    ("labels", "dtype", "count"),
    [
        ([0, 6], torch.int32, 7),
        ([-5, -3], torch.int64, 0),
        ([3, 2], torch.uint16, 4),
        ([3, 40000], torch.uint16, 40001),
        ([0, 1], torch.bool, 2),
    ],
)
def test_count_defaults_to_the_highest_label_plus_one(device, labels, dtype, count):
    frames, labels = random_frames((1, 2)).to(device), torch.tensor(labels).to(device, dtype)
    assert torchframes.region_means(frames, labels).shape == (count,)

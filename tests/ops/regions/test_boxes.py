"""The values of `box_stats`."""

import cv2
import numpy as np
import oracle
import pytest
import region_oracle
import torch
from oracle import random_frames
from region_oracle import (
    LAYOUTS,
    QUICK_BACKENDS,
    QUICK_DTYPES,
    assert_same_bits,
    check_boxes,
    random_boxes,
)

import torchframes
from torchframes.ops.regions import boxes as plain

pytestmark = pytest.mark.each_value(backend=QUICK_BACKENDS)


@pytest.mark.each_value(backend=["cpu"], dtype=QUICK_DTYPES)
@pytest.mark.each_value(backend=["triton-crowded"], dtype=[torch.float32])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_frames_of_every_dtype(backend, dtype):
    check_boxes(backend, random_frames((2, 6, 80), dtype), random_boxes(4, 6, 80), correction=1)


def test_agrees_with_opencv(backend):
    frame, boxes = random_frames((9, 70)), [(0, 0, 70, 9), (3, 2, 36, 7), (69, 8, 70, 9)]
    stats = backend.box_stats(frame, boxes)
    expected = [cv2.meanStdDev(frame.numpy()[y1:y2, x1:x2]) for x1, y1, x2, y2 in boxes]
    np.testing.assert_allclose(torch.stack(stats[:2], 1), np.squeeze(expected), rtol=2e-7)


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["triton"], layout=["three channels"], width=[36])
@pytest.mark.parametrize("width", [48, 36, 37])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_in_any_layout(backend, layout, width):
    boxes = torch.cat([random_boxes(2, 5, width), torch.tensor([[0, 0, width, 5]])])
    check_boxes(backend, LAYOUTS[layout](random_frames, 5, width), boxes)


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (0, 4, 8), (2, 1, 3, 4, 8)], ids=str)
def test_thin_frames_and_any_batch(backend, shape):
    frames = random_frames(shape[::-1]).permute(*reversed(range(len(shape))))
    check_boxes(backend, frames, torch.tensor([[0, 0, 50, 50], [0, 1, 3, 3]]))


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_boxes_are_clipped_and_may_be_empty(backend, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    boxes = [(low, low, high, high), (high, high, low, low), (high, 0, high, 4), (-9, -9, -1, -1)]
    boxes += [(3, 1, 3, 4), (5, 1, 2, 4), (1, 4, 6, 2), (6, 4, 2, 1), (9, 0, 12, 4), (-3, 2, 4, 99)]
    if dtype == torch.int64:  # in 32 bits these would lie within the frame
        boxes += [(2**32, 0, 2**32 + 4, 4), (1 - 2**32, 1, 2**32 + 3, 2**31)]
    check_boxes(backend, random_frames((5, 9)), torch.tensor(boxes, dtype=dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda b: b.mT.contiguous().mT,
        lambda b: b[1::2],
        lambda b: b[2].expand(2, 4),
        lambda b: b[:0],
    ],
    ids=["transposed", "stepped", "expanded", "none"],
)
def test_boxes_in_any_layout(backend, view):
    check_boxes(backend, random_frames((2, 8, 20)), view(random_boxes(4, 8, 20)))


@pytest.mark.each_value
def test_boxes_in_any_container(device):
    from torchvision.tv_tensors import BoundingBoxes

    frame, rows = random_frames((8, 20)), [[1, 2, 9, 7], [0, 0, 4, 30]]
    expected = region_oracle.box_stats(frame, torch.tensor(rows))
    tensors = [torch.tensor(rows, dtype=dtype) for dtype in (torch.uint8, torch.int16, torch.int64)]
    arrays = [np.array(rows, "u8"), np.array(rows, ">i4"), np.array(rows[::-1])[::-1]]
    typed = BoundingBoxes(rows, format="XYXY", canvas_size=(8, 20))
    for boxes in rows, tuple(map(tuple, rows)), list(tensors[-1]), typed, *tensors, *arrays:
        stats = torchframes.box_stats(frame.to(device), boxes)
        assert {type(field) for field in stats} == {torch.Tensor}
        oracle.assert_stats(torchframes.Stats(*(field.cpu() for field in stats)), expected, frame)
    assert torchframes.box_stats(frame.to(device), []).mean.shape == (0,)


@pytest.mark.each_value(backend=QUICK_BACKENDS, dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [d for d in oracle.DTYPES if d.is_floating_point], ids=str)
def test_nan_and_infinity_stay_in_their_box(backend, dtype):
    boxes = torch.tensor([*[(0, y, 20, y + 1) for y in range(9)], (1, 0, 11, 4)])
    check_boxes(backend, region_oracle.with_odd_values(dtype), boxes)


@pytest.mark.each_value(backend=QUICK_BACKENDS, dtype=[torch.float32])
@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.int32, torch.float32, torch.float64], ids=str
)
def test_faint_noise_on_a_bright_level(backend, dtype):
    check_boxes(backend, region_oracle.faint_noise((6, 48), dtype), random_boxes(3, 6, 48))


def test_a_flat_box_has_no_deviation(backend):
    stats = backend.box_stats(torch.full((7, 33), 0.1), [(1, 1, 32, 7)])
    assert (stats.mean, stats.std) == (torch.tensor(0.1), 0)


@pytest.mark.each_value(backend=["cpu", "triton"], dtype=QUICK_DTYPES)
@pytest.mark.parametrize("dtype", [*QUICK_DTYPES, torch.uint16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(400, 640), (3, 9, 9001), (3000, 52)], ids=str)
def test_large_boxes(backend, dtype, shape):
    backend.skip_if_slow()
    boxes = torch.cat([random_boxes(20, *shape[-2:]), torch.tensor([[0, 0, 9999, 9999]])])
    check_boxes(backend, random_frames(shape, dtype), boxes)


def test_the_reference_takes_a_few_boxes_at_a_time(monkeypatch):
    frames, boxes = random_frames((2, 6, 9)), random_boxes(7, 6, 9)
    whole = plain.reference_stats(frames, boxes, 0)
    monkeypatch.setattr(plain, "MOST_MASKED", 3 * frames.numel())
    assert_same_bits(plain.reference_stats(frames, boxes, 0), whole)

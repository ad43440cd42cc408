"""What regions and boxes refuse."""

import numpy as np
import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import torchframes

FRAMES, LABELS = torch.zeros(2, 4, 6), torch.zeros(4, 6, dtype=torch.int32)
BAD_FRAMES = [
    (dict(frames=FRAMES.numpy()), TypeError, "frames must be a tensor"),
    (dict(frames=torch.zeros(6)), ValueError, r"must have the shape \(..., H, W\)"),
    (dict(frames=torch.zeros(2, 0, 6)), ValueError, "frames are empty"),
    (dict(frames=FRAMES.cfloat()), TypeError, "unsupported dtype"),
    (dict(frames=torch.zeros(8, 8, 3)), ValueError, "looks channels-last"),
    (dict(narrow=1), TypeError, "narrow must be True or False"),
]


@pytest.mark.parametrize("function", [torchframes.region_means, torchframes.region_stats])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_FRAMES,
        (dict(labels=LABELS.numpy()), TypeError, r"pass torch.as_tensor\(labels\)"),
        (dict(labels=LABELS.float()), TypeError, r"got torch.float32; pass labels.long\(\)"),
        (dict(labels=LABELS.float(), count=None), TypeError, "must be bools or integers"),
        (dict(labels=LABELS.to(torch.uint64)), TypeError, "got torch.uint64"),
        (dict(labels=LABELS.to_sparse()), TypeError, "labels must be dense"),
        (dict(labels=LABELS.to("meta")), ValueError, "labels is on meta"),
        (dict(labels=LABELS.mT), ValueError, r"labels has the shape \(6, 4\)"),
        (dict(labels=LABELS[None, None]), ValueError, "does not broadcast"),
        (dict(count=-1), ValueError, "count must be from 0 to .* got -1"),
        (dict(count=2**31), ValueError, "got 2147483648"),
        (dict(labels=torch.tensor(2**40), count=None), ValueError, "without large gaps"),
        (dict(count=2.0), TypeError, "count must be an integer"),
        (dict(count=True), TypeError, "count must be an integer"),
    ],
)
def test_bad_regions(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"frames": FRAMES, "labels": LABELS, "count": 2, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_FRAMES,
        (dict(boxes=torch.ones(1, 4)), TypeError, r"float32; pass boxes.round\(\).long\(\)"),
        (dict(boxes=torch.ones(1, 4) > 0), TypeError, "got torch.bool"),
        (dict(boxes=[(0, 0, 2.5, 2)]), TypeError, "got float64; pass numpy.rint"),
        (dict(boxes=np.ones((1, 4), "f4")), TypeError, "got float32; pass numpy.rint"),
        (dict(boxes=np.full((1, 4), 2**63, "u8")), TypeError, "fit int64"),
        (dict(boxes=[(0, 0, 2**70, 2)]), TypeError, "fit int64"),
        (dict(boxes=[(0, 0, None, 2)]), TypeError, "must hold integers"),
        (dict(boxes=[(0, 0, 2, 2), (0, 0)]), ValueError, "lengths differ"),
        (dict(boxes=(0, 0, 2, 2)), ValueError, r"got \(4,\); pass one box as \[box\]"),
        (dict(boxes=torch.ones(3, 5).long()), ValueError, r"got \(3, 5\)"),
        (dict(boxes=torch.ones(2, 3, 4).long()), ValueError, "use torch.vmap"),
        (dict(boxes=torch.ones(1, 4).long().to("meta")), ValueError, "boxes is on meta"),
        (dict(boxes=torch.ones(1, 4).long().to_sparse()), TypeError, "boxes must be dense"),
        (dict(boxes=None), TypeError, "got NoneType"),
        (
            dict(boxes=BoundingBoxes([[1, 1, 2, 2]], format="XYWH", canvas_size=(4, 6))),
            ValueError,
            "got the format XYWH",
        ),
        (dict(correction=-1), ValueError, "correction must be 0 or more"),
        (dict(correction=0.5), TypeError, "correction must be an integer"),
    ],
)
def test_bad_boxes(change, error, message):
    with pytest.raises(error, match=message):
        torchframes.box_stats(**{"frames": FRAMES, "boxes": [(0, 0, 2, 2)], **change})


def test_a_negative_correction_of_regions():
    with pytest.raises(ValueError, match="correction must be 0 or more"):
        torchframes.region_stats(FRAMES, LABELS, 1, -1)


def test_export_needs_count():
    class Traces(torch.nn.Module):
        def forward(self, frames, labels):
            return torchframes.region_means(frames, labels)

    with pytest.raises(ValueError, match="exported program needs count"):
        torch.export.export(Traces(), (FRAMES, LABELS))


def test_vmap_checks_each_sample():
    with pytest.raises(ValueError, match=r"frames must have the shape"):
        torch.vmap(lambda row: torchframes.region_means(row, LABELS[0], 1))(FRAMES[0])
    with pytest.raises(ValueError, match="does not broadcast"):
        torch.vmap(lambda frame: torchframes.region_stats(frame, FRAMES.int(), 1))(FRAMES)
    with pytest.raises(ValueError, match=r"boxes must have the shape \(K, 4\)"):
        torch.vmap(lambda box: torchframes.box_stats(FRAMES, box))(LABELS[:, :4])


@pytest.mark.cuda
def test_a_cuda_graph_refuses_boxes_on_the_host():
    frames = FRAMES.cuda()
    with pytest.raises(RuntimeError, match="on the GPU"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torchframes.box_stats(frames + 1, [(0, 0, 2, 2)])

"""Bad arguments are refused before any launch, with a message that names the value and the fix."""

from types import SimpleNamespace

import numpy as np
import preprocess_oracle as expected
import pytest
import torch
from oracle import random_frames

import torchframes
from torchframes.ops.common import plan_cache, registry

FRAMES = random_frames((2, 3, 10, 14))
YUV = {
    "frames": FRAMES[:, 0],
    "chroma": FRAMES[:, 1:, :5, :7],
    "matrix": "bt709",
    "color_range": "full",
}
INSIDE = r"0 <= x1 < x2 <= 14 and 0 <= y1 < y2 <= 10, got "
BAD_VALUES = [
    ({"size": 0}, r"size must be .* from 1 to 1,048,576; got \(0, 0\)"),
    ({"size": (4, -1)}, r"got \(4, -1\)"),
    ({"size": (3, 4, 4)}, r"one integer or \(rows, columns\).* got \(3, 4, 4\)"),
    ({"size": 2**20 + 1}, "got .*1048577"),
    ({"size": 2**15}, "at most 268,435,456 pixels"),
    ({"crop": (0, 0, 15, 10)}, INSIDE + r"\(0, 0, 15, 10\)"),
    ({"crop": (0, 0, 10, 14)}, INSIDE + r"\(0, 0, 10, 14\)"),
    ({"crop": (-1, 0, 5, 5)}, INSIDE + r"\(-1, "),
    ({"crop": (5, 0, 5, 5)}, INSIDE + r"\(5, "),
    ({"crop": (1, 2, 3)}, INSIDE + r"\(1, 2, 3\)"),
    ({"crop": ()}, INSIDE + r"\(\)"),
    ({"crop": [[0, 0, 5, 5], [3, 4, 9, 2]]}, INSIDE + r"\(3, 4, 9, 2\)"),
    ({"crop": torch.tensor([0, 0, 2**32 + 5, 5])}, INSIDE + r"\(0, 0, 4294967301, 5\)"),
    ({"crop": torch.ones(4, 2).long()}, r"in its last dimension, got the shape \(4, 2\)"),
    ({"crop": torch.ones(3, 4).long()}, r"crop has the shape \(3, 4\), but needs one entry"),
    ({"flip": [True] * 3}, r"flip has the shape \(3,\), but needs one entry"),
    ({"fit": "cover"}, "one of 'stretch', 'crop', 'pad', got 'cover'"),
    ({"filter": "nearest"}, "one of 'bilinear', 'bicubic', 'area', got 'nearest'"),
    ({"mean": []}, r"one finite number, or one for each channel; got mean=\[\]"),
    ({"std": []}, r"std must be one finite number.*std=\[\]"),
    ({"mean": np.nan}, r"finite.*mean=\[nan\]"),
    ({"mean": [0.5] * 2}, r"are for 2 channels, but frames of the shape \(2, 3, 10, 14\) have 3"),
    ({"mean": [0.5] * 3, "std": [0.5] * 2}, r"one for each channel; .*std=\[0.5, 0.5\]"),
    ({"std": (1, 0, 1)}, r"std must be above 0, got \[1.0, 0.0, 1.0\]"),
    ({"mean": (124, 116, 104)}, r"mean=\[124.0, 116.0, 104.0\] is too large.*divide .* by 255"),
    ({"std": 255}, r"std=255.0 is too large for torch.uint8 frames.*0 to 1"),
    ({"fit": "pad", "fill": 114}, "fill=114.0 is too large"),
    ({"frames": FRAMES.short(), "bit_depth": 12, "mean": 2048}, "mean=2048.0 .* by 4095"),
    ({**YUV, "frames": FRAMES[:, 0] / 255, "chroma": YUV["chroma"] / 255, "mean": 99}, "large"),
    ({"fill": np.inf}, "fill must be finite, got inf"),
    ({"bit_depth": 9}, "from 1 to 8 for torch.uint8 frames, got 9"),
    ({"bit_depth": 0}, "from 1 to 8 .* got 0"),
    ({"frames": FRAMES.float(), "bit_depth": 8}, "bit_depth=8 applies to integers.*leave it out"),
    ({"matrix": "bt709"}, 'chroma is missing; pass .*plane="uv"'),
    ({**YUV, "matrix": None}, 'needs matrix and color_range.*matrix="bt709"'),
    ({**YUV, "color_range": None}, "needs matrix and color_range"),
    ({**YUV, "matrix": "709"}, "one of 'bt601', 'bt709', 'bt2020', got '709'"),
    ({**YUV, "color_range": "tv"}, "one of 'limited', 'full', got 'tv'"),
    ({**YUV, "chroma": YUV["chroma"].movedim(1, -1)}, r"\(2, 5, 7, 2\).*must be \(2, 2\) \+"),
    ({**YUV, "frames": FRAMES[:, 0, :4]}, "no larger than the luma's"),
    ({**YUV, "frames": FRAMES[:, 0].short(), "chroma": YUV["chroma"].short()}, "need bit_depth"),
    ({**YUV, "chroma": YUV["chroma"].to("meta")}, r'move it with chroma.to\("cpu"\)'),
    ({"frames": FRAMES[0, 0, 0]}, r"\(..., H, W\), got \(14,\)"),
    ({"frames": FRAMES[..., :0]}, "frames are empty"),
]
BAD_TYPES = [
    ({"size": None}, "size must be .* got None"),
    ({"size": 22.4}, r"size=\(8, 16\); got 22.4"),
    ({"crop": (0, 0, 5.5, 5)}, "each side of crop must be an integer, got 5.5"),
    ({"crop": torch.ones(2, 4)}, r"got torch.float32; pass crop.round\(\).long\(\)"),
    ({"crop": "centre"}, r"crop must be a box \(x1, y1, x2, y2\).*'centre'"),
    ({"flip": 0.5}, "flip must be True, False or a tensor of bools, got 0.5"),
    ({"flip": torch.ones(2)}, "got torch.float32; pass flip != 0"),
    ({"mean": "imagenet"}, "mean must be a number, or one for each channel, got 'imagenet'"),
    ({"mean": torch.zeros(3, requires_grad=True)}, r"needs a gradient.*mean.detach\(\)"),
    ({"dtype": torch.uint8}, "dtype must be float16, .* got torch.uint8"),
    ({"dtype": "float16"}, "such as torch.float16; got 'float16'"),
    ({"bit_depth": 8.0}, "bit_depth must be an integer, got 8.0"),
    ({**YUV, "chroma": YUV["chroma"].float()}, "chroma is torch.float32.*same dtype"),
    ({"frames": FRAMES.numpy()}, r"got ndarray; pass as_frames\(data\)"),
]


def call(**changes):
    return torchframes.preprocess(**{"frames": FRAMES, "size": 4, **changes})


@pytest.fixture
def no_launch(monkeypatch):
    kernels = SimpleNamespace(plan_preprocess=lambda *_: lambda *_: pytest.fail("it launched"))
    monkeypatch.setattr(registry, "kernels", lambda *_: kernels)
    monkeypatch.setattr(plan_cache, "calls", {})


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_a_bad_value(no_launch, changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)


@pytest.mark.parametrize(("changes", "message"), BAD_TYPES)
def test_a_bad_type(no_launch, changes, message):
    with pytest.raises(TypeError, match=message):
        call(**changes)


@pytest.mark.parametrize("spelling", [tuple, torch.tensor], ids=["tuple", "tensor"])
@pytest.mark.parametrize("way", ["kernel", "float64", "gradient", "func.grad", "vmap"])
def test_every_path_checks_every_box_on_the_host(way, spelling):
    def total(frames, box):
        return call(frames=frames, crop=box).sum()

    run = {
        "kernel": lambda box: total(FRAMES, box),
        "float64": lambda box: total(FRAMES.double(), box),
        "gradient": lambda box: total(FRAMES.float().requires_grad_(), box),
        "func.grad": lambda box: torch.func.grad(total)(FRAMES.float(), box),
        "vmap": lambda box: torch.vmap(total, (0, None))(FRAMES, box),
    }[way]
    run(spelling([0, 0, 14, 10]))  # so that the next call finds a remembered plan
    with pytest.raises(ValueError, match=INSIDE):
        run(spelling([0, 0, 15, 10]))


def test_the_op_takes_one_of_each_pair():
    boxes = torch.tensor([0, 0, 5, 5])
    with pytest.raises(ValueError, match="pass one of each pair"):
        torch.ops.torchframes.preprocess(FRAMES, [4, 4], boxes, box=[0, 0, 5, 5])


@pytest.mark.parametrize(
    ("frames", "options"),
    [(FRAMES.float(), {}), (FRAMES, {"bit_depth": 1})],
    ids=["float", "1 bit"],
)
def test_frames_that_keep_their_scale_take_a_mean_on_it(frames, options):
    wanted = expected.preprocess(FRAMES.float(), 4, mean=124, std=58)
    expected.assert_close(call(frames=frames, mean=124, std=58, **options), wanted, torch.uint8)

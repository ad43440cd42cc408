"""`Preprocess` on every kind of image, and the annotations that follow it."""

import numpy as np
import preprocess_oracle as expected
import pytest
import scripting
import torch
from oracle import random_frames
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

from torchframes.transforms import Preprocess

SIZE = (24, 40)
PLANES = random_frames((3, *SIZE))
PICTURE = Image.fromarray(PLANES.permute(1, 2, 0).numpy())
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
BOXES = torch.tensor(
    [[0, 0, 40, 24], [10, 2, 25, 20], [3, 7, 18, 12], [-6, -3, 47, 30], [0, 0, 2, 1]]
)
ROTATED = torch.tensor([[20, 12, 14, 6, 30], [18, 10, 5, 9, -70], [33, 17, 16, 8, 135.0]])
CROP = (4, 2, 36, 18)
# For CROP and a size of (11, 14): what torchvision does after that crop.
FITS = {
    "stretch": lambda **how: [v2.Resize((11, 14), **how)],
    "crop": lambda **how: [v2.Resize((11, 22), **how), v2.CenterCrop((11, 14))],
    "pad": lambda **how: [v2.Resize((7, 14), **how), v2.Pad([0, 2])],
}
every_fit = pytest.mark.parametrize("fit", FITS)
every_flip = pytest.mark.parametrize("flip", [False, True])


def check(result, planes, size, **options):
    wanted = expected.preprocess_frame(planes, size, **options)
    expected.assert_close(result, wanted, planes.dtype, options.get("std", 1.0))


@pytest.mark.parametrize(
    "image", [PLANES, PLANES.numpy(), PICTURE, tv_tensors.Image(PLANES)], ids=type
)
def test_kinds_of_image_alone_and_in_compose(image):
    prepare = Preprocess(9, fit="crop", **IMAGENET)
    check(prepare(image), PLANES, 9, fit="crop", **IMAGENET)
    result, label = v2.Compose([prepare, v2.RandomHorizontalFlip(1)])(image, 7)
    assert label == 7
    assert type(result) is (type(image) if isinstance(image, torch.Tensor) else torch.Tensor)
    check(result, PLANES, 9, fit="crop", flip=True, **IMAGENET)


def test_a_video_stays_one():
    result = Preprocess(9)({"clip": tv_tensors.Video(PLANES[None]), "label": torch.tensor(3)})
    assert (type(result["clip"]), result["label"]) == (tv_tensors.Video, 3)
    check(result["clip"][0], PLANES, 9)


@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV"]
)
def test_pil_modes(mode):
    image = PICTURE.convert(mode)
    colours = v2.functional.pil_to_tensor(image.convert("RGB"))
    check(Preprocess(9, **IMAGENET)(image), colours, 9, **IMAGENET)
    keeps_bands = mode in ("1", "L", "LA", "RGBA")
    bands = torch.tensor(np.array(image, "u1")).view(*SIZE, -1).permute(2, 0, 1)
    check(
        Preprocess(9)(image),
        (bands.bool() if mode == "1" else bands) if keeps_bands else colours,
        9,
    )


def test_deep_pil_modes():
    levels = random_frames(SIZE, torch.uint16)
    check(Preprocess(9)(Image.fromarray(levels.numpy())), levels, 9)
    check(Preprocess(9)(Image.fromarray(levels.float().numpy())), levels.float(), 9)
    wide = Image.fromarray(levels.int().numpy())
    check(Preprocess(9, bit_depth=16)(wide), levels, 9)
    with pytest.raises(ValueError, match=r"mode 'I'.*bit_depth=16"):
        Preprocess(9)(wide)


def test_only_an_array_can_look_channels_last():
    check(Preprocess(9)(PICTURE.crop((0, 0, 3, 24))), PLANES[..., :3], 9)
    check(Preprocess(9, narrow=True)(PLANES[..., :3]), PLANES[..., :3], 9)
    with pytest.raises(ValueError, match='layout="HWC"'):
        Preprocess(9)(np.array(PICTURE))


@pytest.mark.parametrize("copy", scripting.COPIES)
def test_pickled_and_scripted(device, copy):
    options = dict(crop=CROP, flip=True, fit="pad", filter="area", bit_depth=8, fill=1, **IMAGENET)
    result = copy(Preprocess(9, dtype=torch.float16, **options)).to(device)(PLANES.to(device))
    assert result.dtype == torch.float16
    check(result, PLANES, 9, **options)
    check(copy(torch.nn.Sequential(Preprocess(9)))(PLANES.to(device)), PLANES, 9)
    tags, planes = {"matrix": "bt601", "color_range": "full"}, PLANES.to(device)
    rgb = copy(Preprocess(9, **tags))(planes[0], planes[1:])
    check(rgb, PLANES[0], 9, chroma=PLANES[1:], **tags)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be"),
        ({"crop": (5, 5, 2, 9)}, ValueError, r"0 <= x1 < x2.*got \(5, 5, 2, 9\)"),
        ({"crop": BOXES}, TypeError, "torchframes.preprocess takes one for each frame"),
        ({"flip": 0.5}, TypeError, "flip must be True, False"),
        ({"fit": "cover"}, ValueError, "fit must be one of"),
        ({"std": 0}, ValueError, "std must be above 0"),
        ({"dtype": torch.uint8}, TypeError, "dtype must be float16"),
        ({"matrix": "709"}, ValueError, "matrix must be one of"),
    ],
)
def test_bad_arguments_raise_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        Preprocess(**{"size": 9, **options})


def test_repr():
    assert repr(Preprocess(8)) == "Preprocess(size=(8, 8))"
    assert (
        repr(Preprocess((4, 8), fit="pad", std=0.5))
        == "Preprocess(size=(4, 8), fit='pad', std=[0.5])"
    )


# Annotations


def follow(annotation, fit, flip, crop=CROP, size=(11, 14)):
    image = torch.zeros(SIZE, dtype=torch.uint8, device=annotation.device)
    _, moved = Preprocess(size, crop, flip, fit)(image, annotation)
    assert type(moved) is type(annotation)
    assert (moved.dtype, moved.device) == (annotation.dtype, annotation.device)
    assert getattr(moved, "canvas_size", moved.shape[-2:]) == size
    return moved.to("cpu")


def by_torchvision(annotation, fit, flip, **how):
    cropped = v2.functional.crop(annotation, top=2, left=4, height=16, width=32)
    return v2.Compose([*FITS[fit](**how), v2.RandomHorizontalFlip(flip)])(cropped)


@pytest.mark.pairwise
@every_fit
@every_flip
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.float32], ids=str)
def test_a_mask_takes_the_nearest_label(device, fit, flip, dtype):
    labels = random_frames((2, *SIZE)).to(dtype)
    nearest = v2.InterpolationMode.NEAREST_EXACT
    wanted = by_torchvision(labels.double(), fit, flip, interpolation=nearest)
    assert torch.equal(follow(Mask(labels.to(device)), fit, flip).double(), wanted)
    assert follow(Mask(labels[:0].to(device)), fit, flip).shape == (0, 11, 14)


@pytest.mark.pairwise
@every_fit
@every_flip
@pytest.mark.parametrize("name", ["XYXY", "XYWH", "CXCYWH", "XYWHR", "CXCYWHR", "XYXYXYXY"])
@pytest.mark.parametrize("clamping_mode", ["soft", "hard", None])
def test_boxes_of_every_format_move_as_in_torchvision(device, fit, flip, name, clamping_mode):
    values, first = (BOXES, "XYXY") if name in ("XYXY", "XYWH", "CXCYWH") else (ROTATED, "CXCYWHR")
    values = v2.functional.convert_bounding_box_format(values.double(), first, name)
    boxes = BoundingBoxes(values, format=name, canvas_size=SIZE, clamping_mode=clamping_mode)
    moved = follow(boxes.to(device), fit, flip)
    torch.testing.assert_close(moved, by_torchvision(boxes, fit, flip), atol=1e-3, rtol=0)
    assert (moved.format, moved.clamping_mode) == (boxes.format, clamping_mode)
    none = tv_tensors.wrap(values[:0].to(device), like=boxes)
    assert follow(none, fit, flip).shape == none.shape


@every_fit
@every_flip
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_key_points_and_integer_boxes_move_as_in_torchvision(device, fit, flip, dtype):
    points = KeyPoints(BOXES.view(5, 2, 2).to(dtype), canvas_size=SIZE)
    for annotation in points, BoundingBoxes(BOXES.to(dtype), format="XYXY", canvas_size=SIZE):
        moved = follow(annotation.to(device), fit, flip)
        torch.testing.assert_close(moved, by_torchvision(annotation, fit, flip))


def test_boxes_of_bytes_do_not_wrap_around():
    boxes = BoundingBoxes(BOXES[:3].byte(), format="XYXY", canvas_size=SIZE)
    assert torch.equal(follow(boxes, "crop", True), follow(boxes.to(torch.int64), "crop", True))


@every_fit
@every_flip
@pytest.mark.parametrize("size", [(48, 85), (75, 80), (48, 59)], ids=str)
def test_a_box_and_a_mask_stay_on_their_object(fit, flip, size):
    """These sizes leave an odd number of pixels to cut off or to fill."""
    image = torch.zeros(1, *SIZE, dtype=torch.uint8)
    image[:, 5:16, 9:22] = 255
    boxes = BoundingBoxes([[9.0, 5, 22, 16]], format="XYXY", canvas_size=SIZE)
    prepare = Preprocess(size, flip=flip, fit=fit, filter="area")
    result, target = prepare(image, {"boxes": boxes, "masks": Mask(image > 0)})
    x1, y1, x2, y2 = target["boxes"][0].tolist()
    for shares, start, stop in (result[0].amax(0), x1, x2), (result[0].amax(1), y1, y2):
        edges = torch.arange(len(shares) + 1.0).clamp(start, stop)
        torch.testing.assert_close(shares, edges.diff(), atol=0.01, rtol=0)
    assert target["masks"][result > 0.51].all()
    assert not target["masks"][result < 0.24].any()


def test_an_image_and_its_mask_compile_as_one_graph():
    torch.compiler.reset()
    prepare, sample = Preprocess(9, CROP, True, "pad"), (tv_tensors.Image(PLANES), Mask(PLANES[0]))
    compiled = torch.compile(prepare, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*sample), prepare(*sample))


def test_samples_that_could_be_misread_are_refused():
    with pytest.raises(TypeError, match="Mask without its image; pass both"):
        Preprocess(9)(Mask(PLANES))
    with pytest.raises(TypeError, match="one of them may be labels"):
        Preprocess(9)(PICTURE, PICTURE.convert("P"))
    with pytest.raises(ValueError, match=r"size \(24, 9\), but its image has the size \(24, 40\)"):
        Preprocess(9)(PICTURE, Mask(PLANES[..., :9]))

import numpy as np
import oracle
import pytest
import scripting
import skimage
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchframes.transforms import ModeFilter, TileMeans, TileStats

PHOTO = skimage.data.astronaut()[:64, :96]
PLANES = torch.from_numpy(PHOTO).permute(2, 0, 1)
MEANS = oracle.tile_stats(PLANES, 4)[0]


@pytest.mark.parametrize(
    "image", [PLANES, PLANES.numpy(), Image.fromarray(PHOTO), tv_tensors.Image(PLANES)], ids=type
)
def test_kinds_of_image(image):
    means = TileMeans(4)(image)
    assert type(means) is (type(image) if isinstance(image, torch.Tensor) else torch.Tensor)
    oracle.assert_means(means, MEANS, PLANES)
    oracle.assert_stats(TileStats(4)(image), oracle.tile_stats(PLANES, 4), PLANES)


def test_a_grey_image_keeps_its_channel_as_in_torchvision():
    image = Image.fromarray(PHOTO[..., 0])
    assert torch.equal(TileMeans(4)(image), TileMeans(4)(v2.functional.pil_to_tensor(image)))


def test_in_compose_with_a_label():
    pipeline = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), TileMeans(4), v2.Identity()])
    means, label = pipeline(Image.fromarray(PHOTO), 7)
    assert label == 7
    oracle.assert_means(means.flip(-1), MEANS, PLANES)


def test_only_the_images_of_a_sample_change():
    others = {"labels": torch.arange(3), "mask": tv_tensors.Mask(PLANES[0]), "name": "a"}
    result = TileMeans(4)({**others, "video": tv_tensors.Video(PLANES[None])})
    oracle.assert_means(result["video"][0], MEANS, PLANES)
    assert all(result[key] is value for key, value in others.items())


def test_the_first_bare_tensor_is_the_image():
    target = torch.ones(8, 8)
    stats, passed = TileStats(4)(PLANES, target)
    oracle.assert_means(stats.mean, MEANS, PLANES)
    assert passed is target


def test_the_next_transform_still_finds_the_images():
    image = tv_tensors.Image(PLANES)
    pipeline = v2.Compose([TileMeans(4), v2.Normalize([0], [2])])
    result = pipeline({"label": torch.tensor(7), "left": image, "right": image})
    assert result["label"] == 7
    for side in "left", "right":
        oracle.assert_means(result[side] * 2, MEANS, PLANES)


@pytest.mark.parametrize(
    "image", [PLANES, Image.fromarray(PHOTO), tv_tensors.Image(PLANES)], ids=type
)
@pytest.mark.parametrize("mask", [PLANES[0], Image.fromarray(PHOTO[..., 0])], ids=type)
def test_the_mode_filter_does_not_guess_which_is_the_mask(image, mask):
    with pytest.raises(TypeError, match=r"2 pictures of the size \(64, 96\).*tv_tensors.Mask"):
        ModeFilter()(image, mask)


def test_a_sample_without_frames():
    with pytest.raises(TypeError, match="holds int, str"):
        TileMeans()(("photo.png", 3))


@pytest.mark.parametrize("copy", scripting.COPIES)
def test_pickled_and_scripted(device, copy):
    arguments = {"tile": (10, 20), "mask": PLANES[0] > 100}
    expected = oracle.tile_stats(PLANES, correction=1, **arguments)
    means = copy(TileMeans(**arguments)).to(device)(PLANES.to(device))
    oracle.assert_means(means.cpu(), expected[0], PLANES)
    stats = copy(TileStats(correction=1, **arguments)).to(device)(PLANES.to(device))
    np.testing.assert_allclose(stats.std.cpu(), expected[1], rtol=3e-7)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"grid": 0}, ValueError, "grid must be a positive"),
        ({"grid": 2, "tile": 2}, ValueError, "got both"),
        ({"correction": -1}, ValueError, "correction must be"),
        ({"mask": np.ones(3)}, TypeError, "mask must be a tensor"),
    ],
)
def test_bad_arguments_raise_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        TileStats(**arguments)


@pytest.mark.parametrize("copy", [lambda module: module, scripting.SCRIPTED])
def test_the_mask_moves_with_the_module(copy):
    module = copy(TileMeans(4, mask=PLANES[0] > 100)).to("meta")
    assert module(PLANES.to("meta")).shape == (3, 4, 4)
    assert list(module.state_dict()) == ["mask"]


def test_repr():
    assert repr(TileMeans()) == "TileMeans(grid=(32, 32))"
    assert repr(TileStats(tile=8, correction=1)) == "TileStats(tile=(8, 8), correction=1)"

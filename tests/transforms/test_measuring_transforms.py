"""Histograms, sharpness, regions and unpacking as transforms, and `valid` and `bayer`."""

import numpy as np
import oracle
import pytest
import region_oracle
import scripting
import tile_oracle
import torch
from PIL import Image
from test_transforms import IN_EACH_GRAPH
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Mask

from torchframes.transforms import (
    Preprocess,
    RegionMeans,
    TileHistograms,
    TileMeans,
    TileSharpness,
    TileStats,
    Unpack,
)

SIZE = (12, 20)
FRAMES = oracle.random_frames((3, *SIZE))
LABELS = region_oracle.scattered(SIZE, 4)  # from -1 to 4
TILES = {"tile": (4, 3), "mask": oracle.random_frames(SIZE, torch.bool)}
MOSAIC = {**TILES, "bayer": "grbg"}
VALID = {**MOSAIC, "valid": (16, 235)}
BINS = {**MOSAIC, "bins": 5, "range": (10, 200)}


def mipi12(packed):
    first, second, low = oracle.widened(packed).reshape(-1, 3).T
    pixels = np.stack([first * 16 + low % 16, second * 16 + low // 16], -1)
    return pixels.reshape(*packed.shape[:-1], -1)


# How to make each transform, and its result in NumPy.
CASES = {
    "TileMeans": (lambda: TileMeans(**VALID), lambda x: tile_oracle.tile_stats(x, **VALID)[0]),
    "TileStats": (lambda: TileStats(**VALID), lambda x: tile_oracle.tile_stats(x, **VALID)),
    "TileHistograms": (
        lambda: TileHistograms(**BINS),
        lambda x: tile_oracle.tile_histograms(x, **BINS),
    ),
    "plain TileHistograms": (
        lambda: TileHistograms(2),
        lambda x: tile_oracle.tile_histograms(x, 2),
    ),
    "TileSharpness": (
        lambda: TileSharpness(**MOSAIC),
        lambda x: tile_oracle.tile_sharpness(x, **MOSAIC),
    ),
    "scaled TileSharpness": (
        lambda: TileSharpness(2, scale=True),
        lambda x: tile_oracle.tile_sharpness(x.double() / 255, 2),
    ),
    "RegionMeans": (
        lambda: RegionMeans(LABELS),
        lambda x: region_oracle.region_stats(x, LABELS, 5)[0],
    ),
    "scaled RegionMeans": (
        lambda: RegionMeans(LABELS, 7, scale=True),
        lambda x: region_oracle.region_stats(x.double() / 255, LABELS, 7)[0],
    ),
    "Unpack": (lambda: Unpack("mipi12"), mipi12),
}


def check(name, convert, device="cpu"):
    make, expect = CASES[name]
    frames = FRAMES[..., :18] if name == "Unpack" else FRAMES
    result = convert(make().to(device), frames.to(device))(frames.to(device))
    found = torch.stack([part.double() for part in result]) if name == "TileStats" else result
    np.testing.assert_allclose(found.cpu().numpy(), np.array(expect(frames), float), 1e-6)


@pytest.mark.pairwise(name=sorted({*CASES} - {"TileStats"}))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("copy", scripting.COPIES)
def test_pickled_and_scripted(device, name, copy):
    check(name, lambda module, _: copy(module), device)


@pytest.mark.each_value(name=["TileMeans", "TileHistograms", "RegionMeans", "Unpack"])
@pytest.mark.parametrize("name", CASES)
@IN_EACH_GRAPH
def test_in_a_graph(device, name, convert):
    torch.compiler.reset()  # all transforms share one __call__, and its limit of recompiles
    check(name, convert, device)


@pytest.mark.parametrize(
    ("transform", "kind"),
    [
        (TileSharpness(2, scale=False), tv_tensors.Video),
        (Unpack("mipi10"), tv_tensors.Video),
        (TileHistograms(2), torch.Tensor),
        (RegionMeans(LABELS, scale=False), torch.Tensor),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_picture_keeps_its_torchvision_type(transform, kind):
    sample = transform({"clip": tv_tensors.Video(FRAMES[None]), "label": 7})
    assert (type(sample["clip"]), sample["label"]) == (kind, 7)
    assert torch.equal(sample["clip"], transform(FRAMES[None]))
    with pytest.raises(TypeError, match="Mask without its image"):
        transform(Mask(FRAMES))


@pytest.mark.parametrize("transform", [TileSharpness(2), RegionMeans(LABELS)], ids=type)
def test_an_integer_image_must_say_its_scale(transform):
    with pytest.raises(ValueError, match="scale=True"):
        transform(tv_tensors.Image(FRAMES))


@pytest.mark.parametrize(
    "make",
    [
        lambda **narrow: TileHistograms(2, **narrow),
        pytest.param(
            lambda **narrow: TileSharpness(2, bayer="rggb", **narrow), marks=pytest.mark.slow
        ),
        lambda **narrow: RegionMeans(LABELS[:, :4], **narrow),
    ],
    ids=["TileHistograms", "TileSharpness", "RegionMeans"],
)
def test_narrow_frames_need_the_flag_unless_they_are_a_pil_image(make):
    frames = FRAMES[..., :4]
    with pytest.raises(ValueError, match="narrow=True"):
        make()(frames)
    image = Image.fromarray(frames.permute(1, 2, 0).numpy())
    assert torch.equal(make()(image), make(narrow=True)(frames))


@pytest.mark.parametrize("kind", [TileMeans, TileStats, TileSharpness, TileHistograms])
@pytest.mark.parametrize(
    ("arguments", "rows", "cols"),
    [
        ({"tile": (4, 3)}, [0, 4, 8, 12], [0, 3, 6, 9, 12, 15, 18, 20]),
        ({"tile": (4, 3), "bayer": "bggr"}, [0, 8, 12], [0, 6, 12, 18, 20]),
        ({"grid": (4, 3), "bayer": "bggr"}, [0, 2, 6, 8, 12], [0, 6, 12, 20]),
    ],
    ids=["plain", "tiles of a mosaic", "grid of a mosaic"],
)
def test_annotations_follow_the_tiles(kind, arguments, rows, cols):
    numbers = np.arange((len(rows) - 1) * (len(cols) - 1)).reshape(len(rows) - 1, -1)
    mask = Mask(numbers.repeat(np.diff(rows), 0).repeat(np.diff(cols), 1))
    corners = [[cols[1], rows[1], cols[-1], rows[2]]]
    boxes = BoundingBoxes(corners, format="XYXY", canvas_size=SIZE, dtype=torch.float32)
    _, mask, boxes = kind(**arguments)(FRAMES, mask, boxes)
    np.testing.assert_array_equal(mask, numbers)
    assert (boxes.tolist(), boxes.canvas_size) == ([[1, 1, len(cols) - 1, 2]], numbers.shape)


def test_a_packed_sample_goes_on_to_other_transforms():
    packed, labels = tv_tensors.Image(FRAMES[:1, :, :18]), LABELS[:, :12]
    pipeline = v2.Compose([Unpack("mipi12"), Preprocess(12, flip=True, bit_depth=12)])
    image, mask = pipeline(packed, Mask(labels))
    np.testing.assert_allclose(image.flip(-1), mipi12(packed) / 4095, atol=1e-6)
    assert torch.equal(mask.flip(-1), labels)


def test_regions_leave_a_samples_annotations():
    mask = Mask(LABELS)
    assert RegionMeans(mask)(FRAMES, mask)[1] is mask


@pytest.mark.parametrize("copy", [lambda module: module, scripting.SCRIPTED])
def test_the_labels_move_with_the_module_and_are_not_read_again(copy):
    module = copy(RegionMeans(Mask(LABELS))).half().to("meta")
    assert module(FRAMES.to("meta")).shape == (3, 5)
    assert {name: each.dtype for name, each in module.state_dict().items()} == {
        "labels": torch.int32
    }


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TileMeans(valid=(9, 1)), ValueError, r"low <= high and no NaN, got \(9"),
        (lambda: TileStats(valid=9), TypeError, "valid must be a pair"),
        (lambda: TileMeans(bayer="rgbg"), ValueError, "bayer must be .* got 'rgbg'"),
        (lambda: TileSharpness(bayer=True), (TypeError, ValueError), "bayer must be"),
        (lambda: TileSharpness(scale=255), TypeError, "scale must be"),
        (lambda: TileHistograms(grid=2, tile=2), ValueError, "got both"),
        (lambda: TileHistograms(bins=0), ValueError, "bins must be from 1"),
        (lambda: TileHistograms(bins=2.5), TypeError, "bins must be an integer"),
        (lambda: TileHistograms(range=(1, 1)), ValueError, "range must be two finite"),
        (lambda: RegionMeans(LABELS.numpy()), TypeError, "labels must be a tensor"),
        (lambda: RegionMeans(LABELS.float(), 3), TypeError, "labels must be bools or integers"),
        (lambda: RegionMeans(LABELS, -1), ValueError, "count must be from 0"),
        (lambda: RegionMeans(LABELS, narrow=1), TypeError, "narrow must be"),
        (lambda: Unpack("raw10"), ValueError, "packing must be one of 'mipi10'"),
    ],
)
def test_bad_arguments_raise_at_construction(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "text",
    [
        "TileMeans(grid=(2, 3), valid=(1.0, 254.0), bayer='rggb')",
        "TileSharpness(tile=(8, 8), scale=True, narrow=True)",
        "TileHistograms(grid=(1, 1), bins=64, range=(0.0, 1024.0), bayer='gbrg')",
        "Unpack(packing='mono10p')",
    ],
)
def test_a_repr_is_the_call(text):
    assert repr(eval(text)) == text


def test_the_repr_of_regions():
    assert repr(RegionMeans(LABELS, scale=False)) == "RegionMeans(count=5, scale=False)"

import sys

import mode_oracle
import numpy as np
import oracle
import pytest
import scripting
import skimage
import stack_oracle
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchframes
from torchframes.transforms import FrameStats, ModeFilter, TileMeans, TileStats, WindowMean

PHOTO = skimage.data.astronaut()[:64, :96]
PLANES = torch.from_numpy(PHOTO).permute(2, 0, 1)
MEANS = oracle.tile_stats(PLANES, 4)[0]


@pytest.mark.parametrize(
    "image", [PLANES, PLANES.numpy(), Image.fromarray(PHOTO), tv_tensors.Image(PLANES)], ids=type
)
def test_kinds_of_image(image):
    scale = False if isinstance(image, tv_tensors.Image) else None
    means = TileMeans(4, scale=scale)(image)
    assert type(means) is (type(image) if isinstance(image, torch.Tensor) else torch.Tensor)
    oracle.assert_means(means, MEANS, PLANES)
    oracle.assert_stats(TileStats(4, scale=scale)(image), oracle.tile_stats(PLANES, 4), PLANES)


def test_a_grey_image_keeps_its_channel_as_in_torchvision():
    image = Image.fromarray(PHOTO[..., 0])
    assert torch.equal(TileMeans(4)(image), TileMeans(4)(v2.functional.pil_to_tensor(image)))


def test_in_compose_with_a_label():
    shrink = TileMeans(4, scale=False)
    pipeline = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), shrink, v2.Identity()])
    means, label = pipeline(Image.fromarray(PHOTO), 7)
    assert label == 7
    oracle.assert_means(means.flip(-1), MEANS, PLANES)


def test_only_the_images_of_a_sample_change():
    others = {"labels": torch.arange(3), "name": "a", "nothing": None}
    result = TileMeans(4, scale=False)({**others, "video": tv_tensors.Video(PLANES[None])})
    oracle.assert_means(result["video"][0], MEANS, PLANES)
    assert all(result[key] is value for key, value in others.items())


def test_the_first_bare_tensor_is_the_image():
    target = torch.ones(8, 8)
    stats, passed = TileStats(4)(PLANES, target)
    oracle.assert_means(stats.mean, MEANS, PLANES)
    assert passed is target


def test_the_next_transform_still_finds_the_images():
    image = tv_tensors.Image(PLANES)
    pipeline = v2.Compose([TileMeans(4, scale=False), v2.Normalize([0], [2])])
    result = pipeline({"label": torch.tensor(7), "left": image, "right": image})
    assert result["label"] == 7
    for side in "left", "right":
        oracle.assert_means(result[side] * 2, MEANS, PLANES)


@pytest.mark.parametrize(
    "image", [PLANES, Image.fromarray(PHOTO), tv_tensors.Image(PLANES)], ids=type
)
@pytest.mark.parametrize("mask", [PLANES[0], Image.fromarray(PHOTO[..., 0])], ids=type)
@pytest.mark.parametrize(
    "transform", [ModeFilter(), TileMeans(4, scale=True), TileStats(4, scale=True)], ids=type
)
def test_no_transform_guesses_which_is_the_mask(transform, image, mask):
    with pytest.raises(TypeError, match=r"2 pictures of the size \(64, 96\).*tv_tensors.Mask"):
        transform(image, mask)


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
        ({"scale": 255}, TypeError, "scale must be True or False"),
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
    assert repr(WindowMean(2, scale=False)) == "WindowMean(size=2, scale=False)"


# scale

AVERAGES = {
    "TileMeans": lambda **scale: TileMeans((2, 3), **scale),
    "TileStats": lambda **scale: TileStats((2, 3), **scale),
    "FrameStats": FrameStats,
    "WindowMean": lambda **scale: WindowMean(2, **scale),
}


def assert_scaled(name, result, frames):
    """Compare with NumPy's statistics of the floats that torchvision makes of the frames."""
    floats = v2.functional.to_dtype(frames, torch.float64, scale=True)
    if name == "WindowMean":
        expected = [stack_oracle.window_mean(floats, 2)]
    elif name == "FrameStats":
        expected = stack_oracle.frame_stats(floats)
    else:
        expected = oracle.tile_stats(floats, (2, 3))[: 1 if name == "TileMeans" else 5]
    results = result if isinstance(result, tuple) else [result]
    assert all(part.dtype == torch.float32 for part in results[:4])
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found.cpu(), wanted, rtol=1e-6, atol=1e-7)


def test_an_integer_image_normalises_to_the_range_that_a_model_expects():
    def pipeline(shrink):
        normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return v2.Compose([shrink, v2.ToDtype(torch.float32, scale=True), normalize])

    white = tv_tensors.Image(torch.full((3, 32, 32), 255, dtype=torch.uint8))
    with pytest.raises(ValueError, match="scale=True"):
        pipeline(TileMeans(4))(white)
    assert pipeline(TileMeans(4, scale=True))(white).max().item() == pytest.approx(2.64)


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("kind", [tv_tensors.Image, tv_tensors.Video])
def test_only_an_integer_image_or_video_must_say_its_scale(name, kind):
    transform, frames = AVERAGES[name](), oracle.random_frames((3, 2, 6, 9))
    for arguments, named in (
        ([kind(frames)], {}),
        ([kind(frames), 7], {}),
        ([], {"frames": kind(frames)}),
    ):
        with pytest.raises(ValueError, match=rf"{name} .*uint8 {kind.__name__}.*scale=False"):
            transform(*arguments, **named)
    for dtype in torch.float32, torch.bool:
        torch.testing.assert_close(transform(kind(frames.to(dtype))), transform(frames.to(dtype)))
    torch.testing.assert_close(AVERAGES[name](scale=False)(kind(frames)), transform(frames))


@pytest.mark.each_value
@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("copy", scripting.COPIES)
def test_scale_agrees_with_torchvision(device, name, copy):
    transform = copy(AVERAGES[name](scale=True))
    for dtype in torch.bool, torch.uint8, torch.uint16, torch.int16, torch.float32:
        frames = oracle.random_frames((3, 6, 9), dtype)
        assert_scaled(name, transform(frames.to(device)), frames)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint32, torch.int32, torch.int64], ids=str)
def test_the_highest_value_is_scaled_to_1(device, dtype):
    frames = torch.tensor([[torch.iinfo(dtype).max]], dtype=dtype, device=device)
    assert TileMeans(1, scale=True)(frames).item() == pytest.approx(1, abs=2e-7)


def test_scaled_statistics_of_no_pixels_are_those_of_floats():
    stats = TileStats(1, mask=torch.tensor(False), scale=True)(PLANES[0])
    np.testing.assert_array_equal(torch.cat(stats).ravel(), [np.nan, np.nan, np.inf, -np.inf, 0])


def exported(module, frames):
    program = torch.export.export(module, (frames,))
    return program.run_decompositions(torchframes.export.decompositions()).module()


IN_EACH_GRAPH = pytest.mark.parametrize(
    "convert",
    [
        lambda module, _: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module, _: torch.fx.symbolic_trace(module),
        exported,
    ],
    ids=["compiled", "fx", "exported"],
)


@pytest.mark.each_value
@pytest.mark.parametrize("name", AVERAGES)
@IN_EACH_GRAPH
def test_scale_in_a_graph(device, name, convert):
    torch.compiler.reset()  # all transforms share one __call__, and its limit of recompiles
    frames = oracle.random_frames((3, 6, 9))
    module = convert(AVERAGES[name](scale=True), frames.to(device))
    assert_scaled(name, module(frames.to(device)), frames)


@pytest.mark.parametrize("name", ["TileMeans", "WindowMean"])
def test_a_video_and_its_mask_compile_as_one_graph(name):
    torch.compiler.reset()
    frames = oracle.random_frames((3, 2, 6, 9))
    compiled = torch.compile(AVERAGES[name](scale=True), fullgraph=True, backend="eager")
    means, mask = compiled(tv_tensors.Video(frames), tv_tensors.Mask(frames[0, 0]))
    assert_scaled(name, means, frames)
    assert mask.shape == means.shape[-2:]


def test_a_sample_with_plain_values_compiles_as_one_graph():
    torch.compiler.reset()
    others = {"label": 3, "weight": 0.5, "name": "a", "none": None, "flags": [True]}
    compiled = torch.compile(TileMeans(4, scale=False), fullgraph=True, backend="eager")
    result = compiled({"image": PLANES, "scores": np.ones(2), **others})
    np.testing.assert_allclose(result["image"], MEANS, rtol=1e-6)
    assert {name: result[name] for name in others} == others


class LazyModule:
    """Like the modules of `importlib.util.LazyLoader`, it imports more when it is looked at."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch

    @property
    def __class__(self):
        self.monkeypatch.setitem(sys.modules, f"imported_{len(sys.modules)}", sys)
        return type(sys)


def test_compiling_beside_a_lazy_module(monkeypatch):
    def function(video):
        return tile_means(video), accumulator.extend(video).mean()

    tile_means, accumulator = TileMeans(1), torchframes.FrameAccumulator(device="cpu")
    torch.compiler.reset()
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # for the compiler's own imports
    monkeypatch.setitem(sys.modules, "lazy", LazyModule(monkeypatch))
    means, mean = torch.compile(function, backend="eager")(torch.ones(3, 2, 6, 9))
    assert means.eq(1).all()
    assert mean.eq(1).all()


@pytest.mark.parametrize("transform", [WindowMean(2, scale=True), FrameStats(scale=True)], ids=type)
@pytest.mark.parametrize(
    "frames",
    [
        Image.fromarray(PHOTO),
        tv_tensors.Image(PLANES),
        tv_tensors.Video(PLANES.expand(2, 4, 3, -1, -1)),
    ],
    ids=type,
)
def test_channels_and_batches_are_not_taken_for_time(transform, frames):
    with pytest.raises(ValueError, match=r"\(T, C, H, W\).*plain tensor with time first"):
        transform(frames)


# Colours


@pytest.mark.parametrize("bands", [2, 3, 4])
@pytest.mark.parametrize(
    "settings",
    [(1, 0, 1, None), (2, 0, 1, 255), (1, 0, 1, -1), (1, 7, 4, 255), (1, 3, 3, None)],
    ids=str,
)
def test_whole_colours_of_a_pil_image_vote(bands, settings):
    radius, bitshift, min_count, ignore = settings
    colours = [[1, 2, 3, 4], [6, 0, 5, 4], [9, 200, 0, 255], [255, 0, 77, 0], [255] * 4]
    palette = np.array(colours, np.uint8)[:, :bands]
    picture = palette[np.random.default_rng(0).integers(5, size=(9, 11))]

    expected, voting = picture.copy(), (picture.astype(int) != ignore).any(-1)
    for y, x in np.argwhere(voting):
        window = tuple(slice(max(0, at - radius), at + radius + 1) for at in (y, x))
        ballots = picture[window][voting[window]] >> bitshift << bitshift
        candidates, votes = np.unique(ballots, axis=0, return_counts=True)
        if votes.max() >= min_count:
            expected[y, x] = candidates[votes.argmax()]
    result = ModeFilter(*settings)(Image.fromarray(picture))
    np.testing.assert_array_equal(result.permute(1, 2, 0), expected, strict=True)


def test_a_shift_of_all_the_bits_of_a_colour_is_refused():
    with pytest.raises(ValueError, match="bitshift must be from 0 to 7"):
        ModeFilter(bitshift=8)(Image.fromarray(PHOTO))


# Channels-last data

SPATIAL = {
    "TileMeans": lambda **narrow: TileMeans(tile=16, **narrow),
    "TileStats": lambda **narrow: TileStats(tile=16, **narrow),
    "ModeFilter": ModeFilter,
}


def assert_transformed(name, result, frames):
    if name == "ModeFilter":
        np.testing.assert_array_equal(result.cpu(), mode_oracle.mode_filter(frames, 1))
    else:
        means = result.mean if name == "TileStats" else result
        oracle.assert_means(means.cpu(), oracle.tile_stats(frames, tile=16)[0], frames)


@pytest.mark.parametrize("name", SPATIAL)
def test_a_channels_last_array_is_refused(name):
    red = np.full((64, 64, 3), [255, 0, 0], np.uint8)
    for sample in red, torch.from_numpy(red), (red, 7), tv_tensors.Image(red > 0):
        with pytest.raises(ValueError, match='layout="HWC"'):
            SPATIAL[name]()(sample)
    result = SPATIAL[name]()(torchframes.as_frames(red, layout="HWC"))
    assert_transformed(name, result, torch.from_numpy(red.transpose(2, 0, 1)))


@pytest.mark.each_value
@pytest.mark.parametrize("name", SPATIAL)
@pytest.mark.parametrize("copy", scripting.COPIES)
def test_narrow_frames_have_a_way_through(device, name, copy):
    frames, transform = PLANES[..., :3], SPATIAL[name](narrow=True)
    assert "narrow=True" in repr(transform)
    assert_transformed(name, copy(transform)(frames.to(device)), frames)
    with pytest.raises(TypeError, match="narrow must be True or False"):
        SPATIAL[name](narrow="yes")


@pytest.mark.parametrize("name", SPATIAL)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_narrow_pil_image_just_works(name, mode):
    image, transform = Image.fromarray(PHOTO[:, :4, 0]).convert(mode), SPATIAL[name]()
    assert_transformed(name, transform(image), v2.functional.pil_to_tensor(image))
    assert not transform.narrow

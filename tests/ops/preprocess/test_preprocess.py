"""`preprocess` on every back end, against `F.interpolate` in float64, torchvision and Pillow."""

import backends
import numpy as np
import oracle
import preprocess_oracle as expected
import pytest
import torch
from oracle import random_frames
from PIL import Image
from preprocess_oracle import QUARTER_LEVEL, assert_close
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FILTERS, FITS = ("bilinear", "bicubic", "area"), ("stretch", "crop", "pad")
BT709 = {"matrix": "bt709", "color_range": "limited"}


@pytest.fixture(params=["cpu", "reference", "triton"])
def backend(request, monkeypatch):
    """The kernel's plan does not depend on how full the GPU is."""
    yield from backends.activate(request.param, monkeypatch)


def check(backend, frames, size, **options):
    result = backend.preprocess(frames, size, **options)
    assert result.is_contiguous()
    assert result.dtype == options.pop("dtype", torch.float32)
    wanted = expected.preprocess(frames, size, **options)
    assert_close(result, wanted, frames.dtype, options.get("std", 1.0))


def stored_as(frames, order, padding=0):
    """The same values, with dimensions stored in `order` and the innermost one padded."""
    stored = frames.permute(order)
    room = random_frames((*stored.shape[:-1], stored.shape[-1] + padding), frames.dtype, 9)
    room[..., : stored.shape[-1]] = stored
    return room[..., : stored.shape[-1]].permute(*np.argsort(order))


LAYOUTS = {
    "planar": lambda x: x,
    "channels-last": lambda x: stored_as(x, (0, 2, 3, 1)),
    "RGB of RGBA": lambda x: stored_as(x, (0, 2, 3, 1), 1),
    "8 bands": lambda x: stored_as(x, (0, 2, 3, 1), 5),
    "transposed": lambda x: stored_as(x, (0, 1, 3, 2)),
    "transposed channels-last": lambda x: stored_as(x, (0, 3, 2, 1)),
    "odd pitch": lambda x: stored_as(x, (0, 1, 2, 3), 3),
    "cut from larger frames": lambda x: stored_as(x, (0, 1, 2, 3), 16)[..., 3:, 5:],
    "every other pixel": lambda x: x[..., ::2, 1::2],
    "expanded": lambda x: x[:1, :1, :, :1].expand(x.shape),
}


@pytest.mark.pairwise
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((150, 592), (20, 33)),
        ((37, 53), (70, 75)),
        ((131, 32), (17, 40)),
        ((300, 704), 1),
        ((1, 1), (3, 2)),
        ((66, 48), (66, 48)),
    ],
    ids=str,
)
def test_sizes(backend, shape, size, fit, filter):
    check(backend, random_frames((1, 1, *shape)), size, fit=fit, filter=filter, fill=0.25)


@pytest.mark.pairwise(dtype=[torch.uint8, torch.float32])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, dtype):
    frames = LAYOUTS[layout](random_frames((2, 3, 72, 112), dtype))
    options = {"crop": (3, 1, 50, 22), "flip": True, "fit": "crop", "mean": MEAN, "std": STD}
    check(backend, frames, (11, 14), **options)


@pytest.mark.pairwise(backend=backends.NAMES[1:3], filter=["bicubic"])
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint16, torch.float16], filter=["bicubic"])
@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_dtypes(backend, dtype, filter):
    check(backend, random_frames((1, 2, 70, 80), dtype), (37, 9), filter=filter)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_result_dtypes(backend, dtype):
    check(backend, random_frames((1, 3, 30, 80)), 12, mean=MEAN, std=STD, dtype=dtype)


def test_bit_depth_scales_and_bounds_the_overshoot(backend):
    frames = (random_frames((1, 1, 9, 16), torch.bool) * 4095).to(torch.uint16)
    check(backend, frames, 30, filter="bicubic", bit_depth=12)
    assert backend.preprocess(frames, 30, filter="bicubic", bit_depth=12).max() == 1


@pytest.mark.parametrize("depth", [1, 4])
def test_bytes_of_few_bits_are_as_precise(backend, depth):
    check(backend, random_frames((1, 1, 70, 80)) >> 8 - depth, 23, bit_depth=depth)


def test_the_same_size_gives_the_pixels_themselves(backend):
    frames = random_frames((2, 20, 48))
    torch.testing.assert_close(
        backend.preprocess(frames, (20, 48)), frames / 255, rtol=0, atol=2e-7
    )


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("layout", ["channels-last", "transposed"])
def test_each_frame_has_its_own_box_and_flip(backend, layout, fit):
    frames = LAYOUTS[layout](random_frames((4, 3, 80, 80)))
    boxes = torch.tensor([[0, 0, 80, 80], [79, 79, 80, 80], [17, 5, 40, 46], [3, 20, 77, 29]])
    flips = torch.tensor([True, False, False, True])
    check(backend, frames, (9, 12), crop=boxes.int(), flip=flips, fit=fit, mean=MEAN, std=STD)


def test_boxes_run_along_the_first_dimensions(backend):
    clips = random_frames((2, 3, 2, 20, 32)).transpose(1, 2)  # as from (B, C, T, H, W)
    boxes, flips = torch.tensor([[1, 2, 30, 19], [8, 0, 20, 11]]), torch.tensor([[True, False]])
    wanted = torch.stack([
        expected.preprocess(clip, 7, box.tolist(), flips[0], mean=MEAN)
        for clip, box in zip(clips, boxes, strict=True)
    ])  # fmt: skip
    for frames in clips, clips.contiguous():
        assert_close(backend.preprocess(frames, 7, boxes, flips, mean=MEAN), wanted, torch.uint8)
    grey = clips[:, 0, 0]
    wanted = expected.preprocess(grey, 7, boxes)[:, 0]
    assert_close(backend.preprocess(grey, 7, boxes), wanted, torch.uint8)
    assert_close(backend.preprocess(grey[1], 7, boxes[1]), wanted[1], torch.uint8)


@pytest.mark.parametrize("mean", [0.5, [0.1 * i for i in range(6)]], ids=["one", "each"])
def test_many_channels(backend, mean):
    check(backend, random_frames((1, 6, 12, 16)), 5, mean=mean, std=0.5)


def test_an_empty_batch(backend):
    if backend.device == "cpu":
        assert backend.preprocess(torch.zeros(0, 3, 8, 8), (4, 5)).shape == (0, 3, 4, 5)


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_spoils_only_the_results_that_draw_on_it(backend, bad, filter):
    frames = stored_as(random_frames((1, 3, 40, 52), torch.float32), (0, 2, 3, 1))
    frames[0, 1, 20, 30] = frames[0, :, 10, 1] = bad  # the second lies outside the box
    options = {"crop": (2, 0, 52, 40), "filter": filter}
    result, wanted = (
        backend.preprocess(frames, 12, **options),
        expected.preprocess(frames, 12, **options),
    )
    assert torch.equal(result.isfinite(), wanted.isfinite())
    assert_close(result[result.isfinite()], wanted[wanted.isfinite()], torch.float32)


def test_crop_equals_torchvisions_resize_and_center_crop(backend):
    for width in range(45, 51):  # each way that half the excess can round
        frames = random_frames((3, 31, width))
        wanted = v2.CenterCrop(16)(v2.Resize(16)(frames.double() / 255))
        assert_close(backend.preprocess(frames, 16, fit="crop"), wanted, torch.uint8)


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_it_equals_pillow(backend, filter):
    frame, box = random_frames((60, 90), torch.float32), (7, 3, 81, 58)
    image = (
        Image.fromarray(frame.numpy()).crop(box).resize((21, 70), Image.Resampling[filter.upper()])
    )
    wanted = torch.tensor(np.array(image)).double()
    assert_close(backend.preprocess(frame, (70, 21), box, filter=filter), wanted, torch.float32)


def test_the_far_side_of_a_wide_frame_is_as_precise(backend):
    frames = random_frames((1, 1, 2, 40_000), torch.float32)
    check(backend, frames, (2, 31), crop=(39_987, 0, 40_000, 2))


def yuyv(luma, chroma):
    packed = torch.stack([luma[..., ::2], chroma[:, 0], luma[..., 1::2], chroma[:, 1]], -1)
    return packed.flatten(-2)[..., ::2], packed[..., 1::2].movedim(-1, 1)


YUV_LAYOUTS = {
    "nv12": ((2, 2), lambda y, uv: (y, stored_as(uv, (0, 2, 3, 1)))),
    "i420": ((2, 2), lambda y, uv: (y, uv)),
    "yuyv": ((1, 2), yuyv),
    "444": ((1, 1), lambda y, uv: (y, uv)),
    "411": ((1, 4), lambda y, uv: (y, stored_as(uv, (0, 1, 2, 3), 3))),
    "turned nv12": ((2, 2), lambda y, uv: (y.mT.contiguous().mT, stored_as(uv, (0, 3, 2, 1)))),
}


def yuv(layout, dtype=torch.uint8, shape=(2, 128, 128)):
    (down, across), arrange = YUV_LAYOUTS[layout]
    shapes = shape, (shape[0], 2, shape[1] // down, shape[2] // across)
    planes = [
        random_frames(s, torch.uint8 if dtype.is_floating_point else dtype, 1) for s in shapes
    ]
    return arrange(*(p / 255 if dtype.is_floating_point else p for p in planes))


@pytest.mark.pairwise(dtype=[torch.uint8])
@pytest.mark.each_value
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", YUV_LAYOUTS)
def test_yuv_layouts(backend, layout, dtype):
    luma, chroma = yuv(layout, dtype)
    boxes, flips = torch.tensor([[0, 0, 128, 128], [12, 6, 88, 30]]), torch.tensor([False, True])
    options = {"crop": boxes, "flip": flips, "fit": "pad", "mean": MEAN, "std": STD, **BT709}
    check(backend, luma, (21, 37), chroma=chroma, **options)


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["triton"])
@pytest.mark.pairwise(backend=["reference"])
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("color_range", ["limited", "full"])
@pytest.mark.parametrize("matrix", ["bt601", "bt709", "bt2020"])
def test_yuv_tags(backend, matrix, color_range, filter):
    luma, chroma = yuv("nv12")
    options = {"matrix": matrix, "color_range": color_range, "filter": filter}
    check(backend, luma, (50, 30), chroma=chroma, **options)


def test_ten_bits_in_the_low_or_the_high_bits_agree(backend):
    low = [(plane.int() * 4 + 1).to(torch.uint16) for plane in yuv("nv12")]
    high = [(plane.int() * 64).to(torch.uint16) for plane in low]
    check(backend, low[0], 9, chroma=low[1], bit_depth=10, **BT709)
    torch.testing.assert_close(
        backend.preprocess(high[0], 9, chroma=high[1], **BT709),
        backend.preprocess(low[0], 9, chroma=low[1], bit_depth=10, **BT709),
    )


@pytest.mark.parametrize("box", [None, (5, 3, 20, 14)], ids=str)
def test_chroma_keeps_its_place_in_odd_frames_and_boxes(backend, box):
    """Area sampling of 4:2:0 equals that of the same chroma repeated for each pixel."""
    luma, chroma = random_frames((1, 15, 21)), random_frames((1, 2, 8, 11), seed=1)
    repeated = chroma.repeat_interleave(2, 2).repeat_interleave(2, 3)[..., :15, :21]
    options = {"crop": box, "filter": "area", **BT709}
    wanted = expected.preprocess(luma, 6, chroma=repeated, **options)
    assert_close(backend.preprocess(luma, 6, chroma=chroma, **options), wanted, torch.uint8)


def test_chroma_of_any_size_is_stretched_over_the_frame(backend):
    luma, chroma = random_frames((1, 15, 21)), random_frames((1, 2, 7, 10), seed=1)
    planes = expected.preprocess(luma, 6)[:, 0], expected.preprocess(chroma, 6)
    wanted = expected.preprocess(planes[0], 6, chroma=planes[1], **BT709)
    assert_close(backend.preprocess(luma, 6, chroma=chroma, **BT709), wanted, torch.uint8)


@pytest.mark.parametrize(
    ("matrix", "name"), [("bt601", "ITU601"), ("bt709", "ITU709"), ("bt2020", 9)]
)
@pytest.mark.parametrize(("color_range", "tag"), [("limited", 1), ("full", 2)])
def test_colours_equal_ffmpegs(matrix, name, color_range, tag):
    av = pytest.importorskip("av")
    planes = random_frames((3, 16, 64)).clamp(40, 215)
    frame = av.VideoFrame.from_ndarray(planes.numpy(), "yuv444p")
    tags = {"src_colorspace": name, "dst_colorspace": name, "src_color_range": tag}
    rgb = frame.reformat(format="rgb24", dst_color_range=2, **tags).to_ndarray()
    ours = backends.Backend("reference", "cpu").preprocess(
        planes[0], (16, 64), chroma=planes[1:], matrix=matrix, color_range=color_range
    )
    np.testing.assert_allclose(ours.permute(1, 2, 0), rgb / 255, atol=4 * QUARTER_LEVEL)


@pytest.mark.cuda
@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("kind", ["planar", "channels-last", "nv12", "i420"])
def test_full_hd_to_224(kind, filter):
    backend, options = (
        backends.Backend("triton", "cuda"),
        {"filter": filter, "mean": MEAN, "std": STD},
    )

    if kind in YUV_LAYOUTS:
        luma, chroma = yuv(kind, shape=(1, 1080, 1920))
        check(backend, luma, 224, chroma=chroma, **options, **BT709)
    else:
        check(backend, LAYOUTS[kind](random_frames((1, 3, 1080, 1920))), 224, **options)

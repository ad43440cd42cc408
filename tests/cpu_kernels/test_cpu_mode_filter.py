"""Each method of the CPU mode filter, on frames that cross the seams of its tiles."""

from concurrent.futures import ThreadPoolExecutor

import mode_oracle
import numpy as np
import pytest
import tifffile
import torch
from backends import from_tensors
from PIL import Image, ImageFilter
from skimage.filters import rank
from test_cpu_accumulation import scattered
from test_cpu_threads import slow

from torchframes import cpu_kernels

DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"]
QUICK_DTYPES = "bool", "uint8", "int16", "int64"


def in_each_dtype(method, *arguments):
    for dtype in DTYPES:
        param = pytest.param if dtype in QUICK_DTYPES else slow
        yield param(dtype, *arguments, id=f"{method} {dtype}")


def filtered(frames, radius, bitshift=0, min_count=1, ignore=None):
    frames = torch.as_tensor(frames)
    run = from_tensors(cpu_kernels.load("mode").plan_mode_filter)
    guarded = torch.full((frames.numel() * frames.itemsize + 256,), 77, dtype=torch.uint8)
    out = guarded[128:-128].view(frames.dtype).view(frames.shape)
    run(frames, radius, bitshift, min_count, ignore)(out, frames)
    assert (guarded[:128] == 77).all()
    assert (guarded[-128:] == 77).all()
    return out.numpy()


def check(array, *arguments):
    expected = mode_oracle.mode_filter(array, *arguments)
    np.testing.assert_array_equal(filtered(array, *arguments), expected, strict=True)


def labelled(shape, dtype, count, patch=1):
    """Square patches of `count` labels, with the dtype's lowest and highest among them."""
    coarse = (*shape[:-2], -(-shape[-2] // patch), -(-shape[-1] // patch))
    labels = mode_oracle.random_labels(coarse, getattr(torch, dtype), count).numpy()
    return labels.repeat(patch, -2).repeat(patch, -1)[..., : shape[-2], : shape[-1]].copy()


@pytest.fixture
def low_tiles(monkeypatch):
    monkeypatch.setattr(cpu_kernels.load("mode.plan"), "MAX_TILE_ROWS", 7)


@pytest.mark.usefixtures("low_tiles")
@pytest.mark.parametrize("options", [False, True], ids=["plain", "with every option"])
@pytest.mark.parametrize(
    ("dtype", "radius", "count", "patch"),
    [
        *in_each_dtype("pairs", 1, 4, 1),
        *in_each_dtype("sweep", 5, 4, 9),
        *in_each_dtype("columns", 4, 20, 1),
        pytest.param("uint8", 0, 4, 1, id="one pixel"),
        slow("int8", 3, 30, 1, id="most pairs"),
        pytest.param("int64", 2, 9, 1, id="most wide pairs"),
        pytest.param("int16", 1, 3, 40, id="uniform vectors"),
        pytest.param("int64", 2, 4, 70, id="sweep of a small window"),
        pytest.param("int64", 32, 5000, 3, id="sweep of many keys"),
        pytest.param("uint8", 6, 5000, 1, id="every chunk"),
        slow("int8", 6, 5000, 1, id="every chunk of signed keys"),
        slow("int32", 1, 3, 40, id="uniform wide vectors"),
        pytest.param("int16", 4, 400, 1, id="slide"),
        pytest.param("int64", 32, 10**5, 1, id="slide over distinct keys"),
    ],
)
def test_methods(dtype, radius, count, patch, options):
    array = labelled((19, 263), dtype, count, patch)
    if not options:
        check(array, radius)
        return
    ignore = int(array[0, 0])
    array[8:11, 120:140] = ignore
    check(array, radius, 0 if dtype == "bool" else 2, 3 if patch == 1 else 3 * radius**2, ignore)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
@pytest.mark.parametrize("width", [1, 7, 31])
def test_frames_narrower_than_a_vector(dtype, width):
    array = labelled((2, 71, width), dtype, 4)
    check(array, 1)
    check(array, 1, 2, 3, int(array[0, 0, 0]))


@pytest.mark.parametrize("count", [31, 32, 33, 256, 257])
def test_numbers_of_keys_where_methods_change(count):
    labels = (np.arange(count) - count // 2) * 2**40
    check(labels[np.random.default_rng(0).permutation(20 * 50) % count].reshape(20, 50), 4)


@pytest.mark.parametrize("radius", [1, 2, 6])
@pytest.mark.parametrize("value", [0, 9])
def test_votes_from_outside_the_frame_do_not_count(radius, value):
    array = np.full((15, 20), value, np.uint8)
    array[0, 0] += 1
    check(array, radius, 1, (radius + 1) ** 2 + 1)
    check(array, radius, 1, 2**15)
    check(array, radius, 1, 1, value)


@pytest.mark.parametrize("radius", [1, 4])
def test_every_pixel_is_ignored(radius):
    array = np.full((9, 140), -5, np.int64)
    assert (filtered(array, radius, 1, 1, -5) == -5).all()


@pytest.mark.parametrize("count", [3, 1000])
def test_windows_where_nothing_votes(count):
    array = labelled((30, 100), "int16", count)
    array[:12, :12] = array[15:, 40:55] = 7
    check(array, 4, 0, 1, 7)


def test_the_most_votes_fit_beside_a_chunk():
    array = np.full((65, 165), 255, np.uint8)
    array[:, 65:] = labelled((65, 100), "uint8", 5000)
    assert filtered(array, 32, 0, 65**2)[32, 32] == 255
    array[32, 32] = 254
    assert filtered(array, 32, 0, 65**2 - 1)[32, 32] == 255
    assert filtered(array, 32, 0, 65**2)[32, 32] == 254


@pytest.mark.parametrize("radius", [1, 4])
def test_any_byte_but_zero_is_true(radius):
    array = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 2, 255]), (12, 70))
    for arguments in [(), (0, 2**15), (0, 1, 1)]:
        result = filtered(torch.from_numpy(array).view(torch.bool), radius, *arguments)
        expected = mode_oracle.mode_filter(array != 0, radius, *arguments)
        np.testing.assert_array_equal(result.view(np.uint8), expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 130), (70, 1), (2, 3), (5, 64), (3, 129)])
def test_small_frames(shape):
    for dtype in ("uint8", "int64"):
        for radius in (1, 2, 32):
            check(labelled(shape, dtype, 4), radius)


@pytest.mark.parametrize("dtype", ["uint8", "int16", slow("int32"), "int64"])
def test_layouts(dtype):
    random = np.random.default_rng(0)
    array = labelled((2, 3, 37, 150), dtype, 4)
    expected = np.array([[filtered(frame, 1) for frame in frames] for frames in array])
    for _ in range(30):
        np.testing.assert_array_equal(filtered(scattered(array, random), 1), expected)
    for part in (array[:1], array[..., :1, :], array[..., :1]):
        frames = torch.from_numpy(part).expand(array.shape)
        np.testing.assert_array_equal(filtered(frames, 1), filtered(frames.contiguous(), 1))


@pytest.mark.parametrize("radius", [1, slow(2), slow(3), 7, slow(15), slow(32)])
@pytest.mark.parametrize("content", ["noise", "mask"])
def test_equals_scikit_image_and_pillow(radius, content, shared_data):
    array = np.random.default_rng(0).integers(0, 256, (200, 300), np.uint8)
    if content == "mask":
        array = tifffile.imread(shared_data("stardist_mask2d.tif"))[:200, :300].astype(np.uint8)
    side = 2 * radius + 1
    modal = rank.modal(array, np.ones((side, side), bool))
    np.testing.assert_array_equal(filtered(array, radius), modal)
    np.testing.assert_array_equal(filtered(array.astype(np.int64) << 50, radius) >> 50, modal)
    pillow = Image.fromarray(array).filter(ImageFilter.ModeFilter(side))
    np.testing.assert_array_equal(filtered(array, radius, min_count=3), pillow)


@pytest.mark.parametrize("radius", [1, 5])
def test_one_plan_serves_many_threads(radius, monkeypatch):
    stack = torch.from_numpy(labelled((8, 150, 400), "int16", 300, 2))
    expected = filtered(stack, radius)
    monkeypatch.setattr(cpu_kernels.load("common.threads"), "MIN_SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    run = from_tensors(cpu_kernels.load("mode").plan_mode_filter)(stack[0], radius, 0, 1, None)
    out = torch.empty_like(stack)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, out, stack))
    np.testing.assert_array_equal(out.numpy(), expected)

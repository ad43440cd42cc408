"""The branches of the CPU kernel of `preprocess` that the op's own tests do not reach."""

import sys
import tracemalloc

import preprocess_oracle as expected
import pytest
import torch
from oracle import random_frames
from test_cpu_threads import run_python

from torchframes import cpu_kernels, preprocess
from torchframes.ops.common import plan_cache

BT709 = {"matrix": "bt709", "color_range": "limited"}


def check(frames, size, **options):
    wanted = expected.preprocess(frames, size, **options)
    expected.assert_close(preprocess(frames, size, **options), wanted, frames.dtype)


def interleaved(shape, bands, dtype=torch.uint8):
    """`(N, C, H, W)` frames that are the first channels of pixels with `bands` channels."""
    count, channels, *sides = shape
    return random_frames((count, *sides, bands), dtype).permute(0, 3, 1, 2)[:, :channels]


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "area"])
@pytest.mark.parametrize("cols", [2, 301, 2500])
@pytest.mark.parametrize("bands", [1, 3])
def test_windows_cross_chunks(bands, cols, filter):
    frames = interleaved((1, bands, 5, 2100), bands)
    check(frames, (3, cols), filter=filter, crop=(7, 0, 2099, 5), flip=True)


@pytest.mark.parametrize("size", [(40, 3000), (70, 300)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_bars_fill_whole_bands_and_follow_a_flip(is_transposed, size):
    frames = random_frames((1, 1, 15, 1100))
    if is_transposed:
        frames, size = frames.mT, size[::-1]
    check(frames, size, fit="pad", fill=0.5, flip=True)


@pytest.mark.parametrize(("channels", "bands"), [(1, 9), (2, 40), (20, 20), (1100, 1100)])
def test_pixels_that_are_far_apart(channels, bands):
    check(interleaved((2, channels, 5, 21), bands), (3, 4))


def test_chroma_may_lie_in_another_order_than_the_luma():
    luma, chroma = random_frames((1, 40, 60)), random_frames((1, 2, 30, 20)).mT
    check(luma, 17, chroma=chroma, **BT709)


@pytest.mark.parametrize("width", [9, 90])
def test_a_weight_of_zero_ignores_nan(width):
    frames = random_frames((7, width), torch.float32)
    frames[3, 4] = torch.nan
    result = preprocess(frames, (7, width), filter="bicubic")
    torch.testing.assert_close(result, frames, rtol=0, atol=0, equal_nan=True)


def test_a_nan_in_u_leaves_red_alone():
    luma, chroma = torch.full((6, 6), 0.5), torch.full((2, 6, 6), 0.5)
    chroma[0] = torch.nan
    is_spoiled = preprocess(luma, 1, chroma=chroma, **BT709).isnan()
    assert is_spoiled.flatten().tolist() == [False, True, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_results_round_as_in_torch(dtype):
    # Every finite value of either dtype, each tie between two of them, and the ties' neighbours.
    ties = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    frames = torch.stack([ties, ties + 1, ties - 1]).view(torch.float32).view(-1, 1024)
    wanted = torch.where(frames.isfinite(), frames, torch.nan).to(dtype)
    result = preprocess(frames, frames.shape, dtype=dtype)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


def test_results_do_not_depend_on_how_bands_are_shared(monkeypatch):
    frames, flips = random_frames((3, 2, 50, 70)), torch.tensor([True, False, True])
    boxes = torch.tensor([[0, 0, 70, 50], [9, 8, 30, 41], [5, 20, 66, 29]])
    whole = preprocess(frames, 40, boxes, flips, fit="pad")

    def in_pairs(work, count, cost):
        for start in range(0, count, 2):
            work(start, min(start + 2, count))

    monkeypatch.setattr(cpu_kernels.load("preprocess.plan"), "run_shared", in_pairs)
    assert torch.equal(preprocess(frames, 40, boxes, flips, fit="pad"), whole)


def test_other_sizes_options_and_layouts_compile_nothing(monkeypatch):
    preprocess(random_frames((1, 1, 8, 8)), 4)
    monkeypatch.setattr(cpu_kernels.load("common.compiler"), "using_numba", None)
    plan_cache.calls.clear()
    check(interleaved((1, 3, 31, 90), 4).mT, (50, 7), fit="crop", filter="area", flip=True)
    check(random_frames((1, 8, 8)), 5, chroma=random_frames((1, 2, 4, 4)), **BT709)


def test_scratch_is_far_smaller_than_a_frame():
    frames = torch.zeros(3, 2160, 3840, dtype=torch.uint8)
    preprocess(frames, 224)
    tracemalloc.start()
    try:
        preprocess(frames, 224)
        assert tracemalloc.get_traced_memory()[1] < 2**19 * torch.get_num_threads()
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_nothing_is_read_past_the_last_pixel():
    run_python("""
        import torchframes

        memory = torch.from_numpy(bytes_before_a_locked_page(4))
        for width in 1, 7, 8, 21, 22, 63, 64, 65:
            for channel, col in (1000, 1), (1, 3), (1, 4), (1000, 2), (1, 40), (1, 0):
                strides = channel, 3000, col
                start = len(memory) - 1 - (2 * channel + 3000 + (width - 1) * col)
                frames = memory.as_strided((3, 2, width), strides, start)
                torchframes.preprocess(frames, 5, filter="bicubic", narrow=True)
    """)

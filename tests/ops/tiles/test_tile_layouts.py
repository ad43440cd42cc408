"""The tile ops on frames that lie in every way."""

import math

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, random_frames
from sampling import NOT_NUMBA, TRITON

pytestmark = pytest.mark.each_value

# The shape of the storage, and the view of it. What lies around a view is noise.
ODD_SHAPES = {
    "one pixel": ((1, 1), lambda x: x),
    "one row": ((1, 77), lambda x: x),
    "one column": ((77, 1), lambda x: x),
    "narrow": ((3, 11, 3), lambda x: x),
    "odd pitch": ((2, 19, 61), lambda x: x),
    "half-aligned pitch": ((3, 9, 72), lambda x: x),
    "odd crop": ((2, 20, 64), lambda x: x[:, 1:, 1:]),
    "odd crop of an odd pitch": ((21, 67), lambda x: x[2:, 3:]),
    "aligned rows, ragged end": ((9 * 48 - 5,), lambda x: x.as_strided((9, 43), (48, 1))),
    "transposed": ((2, 37, 21), lambda x: x.mT),
    "RGB": ((2, 9, 23, 3), lambda x: x.permute(0, 3, 1, 2)),
    "aligned RGB": ((2, 9, 32, 3), lambda x: x.permute(0, 3, 1, 2)),
    "RGB of RGBA": ((9, 23, 4), lambda x: x[..., 1:].permute(2, 0, 1)),
    "transposed pairs": ((23, 9, 2), lambda x: x.permute(2, 1, 0)),
    "UYVY luma": ((2, 9, 23, 2), lambda x: x[..., 1]),
    "five channels": ((9, 11, 5), lambda x: x.permute(2, 0, 1)),
    "repeated row": ((2, 1, 37), lambda x: x.expand(2, 9, 37)),
    "repeated column": ((9, 1), lambda x: x.expand(2, 9, 37)),
    "sliding windows": ((45,), lambda x: x.unfold(0, 35, 1)),
    "four batch dimensions": ((3, 3, 4, 3, 5, 7), lambda x: x[:2, :2, :3, :2]),
}
# Tiles that need several pieces, or the widest and tallest programs.
LARGE_TILES = {
    "tall": ((1100, 48), 1),
    "tall and narrow": ((8300, 4), (1, 2)),
    "tall and odd": ((1101, 21), 1),
    "wide": ((50, 1104), 1),
    "wide and odd": ((50, 1101), 1),
    "wide and flat": ((8, 2000), (1, 1)),
    "whole rows": ((2, 20000), (2, 1)),
    "uneven, in parts": ((2, 150, 1301), (2, 2)),
}


@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu", "reference"], dtype=[torch.uint8])
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ODD_SHAPES)
def test_odd_shapes(backend, name, dtype):
    shape, view = ODD_SHAPES[name]
    frames = view(random_frames(shape, dtype))
    oracle.check(backend, frames, grid=(min(2, frames.shape[-2]), min(3, frames.shape[-1])))


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("name", ["odd pitch", "odd crop", "transposed", "RGB"])
def test_odd_shapes_with_masks(backend, name, dtype):
    shape, view = ODD_SHAPES[name]
    frames = view(random_frames(shape, dtype))
    padded = random_frames(16 * math.prod(shape), torch.bool, seed=1)
    alike = view(padded[: math.prod(shape)].view(shape))
    for mask in alike, random_frames(frames.shape[-2:], torch.bool, seed=2):
        oracle.check(backend, frames, grid=(2, 3), mask=mask)


@pytest.mark.each_value(backend=["triton"], name=["tall", "wide and odd", "uneven, in parts"])
@pytest.mark.each_value(backend=["triton-crowded"], name=["tall"], dtype=[torch.uint8])
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8, torch.uint16])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float64], ids=str)
@pytest.mark.parametrize("name", LARGE_TILES)
def test_large_tiles(backend, name, dtype):
    shape, grid = LARGE_TILES[name]
    oracle.check(backend, random_frames(shape, dtype), grid=grid)


@pytest.mark.each_value(backend=["cpu"])
def test_large_tiles_with_channels_and_masks(backend):
    frames = random_frames((2, 70, 400, 3)).permute(0, 3, 1, 2)
    oracle.check(backend, frames, grid=(1, 2))
    frames = random_frames((300, 640))
    oracle.check(backend, frames, grid=1, mask=random_frames(frames.shape, torch.bool, seed=1))


@pytest.mark.each_value(backend=["cpu", "reference", "triton"])
def test_more_parts_than_one_merge_takes(backend):
    oracle.check(backend, random_frames((2, 270_000), torch.float32), grid=1)


@pytest.mark.each_value
@pytest.mark.each_value(backend=TRITON)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(19, 8, 32), (19, 7, 33), (2, 5, 30, 32)], ids=str)
def test_many_small_frames(backend, shape, dtype):
    frames = random_frames(shape, dtype)
    oracle.check(backend, frames, grid=(2, 4))
    oracle.check(backend, frames, grid=(2, 4), mask=random_frames(shape, torch.bool, seed=1))


def test_a_mask_that_starts_aligned_but_has_another_pitch(backend):
    frames, flags = random_frames((2, 8, 32)), random_frames(2 * 8 * 35, torch.bool, seed=1)
    for strides in (8 * 32, 35, 1), (8 * 32 + 3, 32, 1):
        oracle.check(backend, frames, grid=2, mask=flags.as_strided(frames.shape, strides))


def test_frames_that_differ_only_in_address(backend):
    """A remembered plan must not serve another alignment."""
    storage = random_frames(8 * 32 + 16)
    flags = random_frames(8 * 32 + 16, torch.bool, seed=1)
    for offset, mask_offset in (0, 0), (3, 3), (3, 0):
        frame, mask = storage[offset:][:256].view(8, 32), flags[mask_offset:][:256].view(8, 32)
        oracle.check(backend, frame, grid=2, mask=mask)


@st.composite
def views(draw, shape, dtype):
    """A random view of `shape` that ends where its storage does, or a little before."""
    strides, reach = [0] * len(shape), 1
    usual = list(reversed(range(len(shape))))
    for dim in draw(st.just(usual) | st.permutations(usual)):
        stride = reach * draw(st.sampled_from([1, 1, 1, 1, 0, 2, 3]))
        if reach > 1 and stride:
            stride += -stride % draw(st.sampled_from([1, 1, 4, 16]))
        strides[dim] = stride
        reach = max(reach, stride * shape[dim])
    offset = draw(st.integers(0, 17))
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    size += -size % draw(st.sampled_from([1, 16]))
    storage = random_frames(size, dtype, seed=draw(st.integers(0, 99)))
    return storage.as_strided(shape, strides, offset)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
@settings(max_examples=12)
def test_drawn_layouts(backend, dtype, data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3).filter(lambda b: math.prod(b) <= 6))
    height, width = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 150))
    shape = (*batch, height, width)
    arguments = {}
    if data.draw(st.booleans()):
        arguments["grid"] = [data.draw(st.integers(1, min(n, 4))) for n in (height, width)]
    else:
        arguments["tile"] = [data.draw(st.integers(n // 4 + 1, n + 2)) for n in (height, width)]
    if data.draw(st.booleans()):
        kept = shape[data.draw(st.integers(0, len(shape))) :]
        mask_shape = [data.draw(st.sampled_from([n, n, 1])) for n in kept]
        arguments["mask"] = data.draw(views(mask_shape, torch.bool))
    oracle.check(backend, data.draw(views(shape, dtype)), **arguments)

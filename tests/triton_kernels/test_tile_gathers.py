"""The tile ops on what wide loads do not suit: bands, masked colour, narrow tiles, float stats."""

import backends
import oracle
import pytest
import torch
from oracle import random_frames

import torchframes


def channels_first(frames):
    return frames.movedim(-1, -3)


# Every storage is whole wide loads, so that bytes are cut from words.
INTERLEAVED = {
    "crop": ((2, 8, 32), lambda x: x[:, 1:, 3:]),
    "Bayer plane": ((2, 16, 46), lambda x: x[:, 1::2, 1::2]),
    "four Bayer planes": ((8, 2, 23, 2), lambda x: x.permute(1, 3, 0, 2)),
    "RGB": ((2, 8, 23, 3), channels_first),
    "green": ((2, 8, 23, 3), lambda x: x[..., 1]),
    "GB of RGB": ((2, 8, 23, 3), lambda x: channels_first(x[..., 1:])),
    "RGBA": ((8, 23, 4), channels_first),
    "RGB of ARGB": ((8, 23, 4), lambda x: channels_first(x[..., 1:])),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("name", INTERLEAVED)
@pytest.mark.each_value(backend=["triton", "triton-crowded"], name=["crop", "green", "RGB of ARGB"])
def test_odd_masks_on_interleaved_pixels(backend, name, dtype):
    shape, view = INTERLEAVED[name]
    frames = view(random_frames(shape, dtype))
    height, width = frames.shape[-2:]
    flags = random_frames((16 * frames.numel(),), torch.bool, seed=1)
    masks = {
        "alike": view(random_frames(shape, torch.bool, seed=2)),
        "one frame": flags[1:][: height * width].view(height, width),
        "planar": flags[: frames.numel()].view(frames.shape),
        "one column": flags[:height, None],
    }
    for mask in masks.values():
        oracle.check(backend, frames, grid=(2, 3), mask=mask)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32], ids=str)
@pytest.mark.parametrize("bands", [6, 7, 8, 148])
@pytest.mark.each_value(backend=["triton", "triton-crowded"], bands=[6, 7])
def test_odd_numbers_of_bands(backend, bands, dtype):
    frames = channels_first(random_frames((5, 9, bands), dtype))
    oracle.check(backend, frames, grid=2)
    oracle.check(backend, frames, grid=2, mask=random_frames(frames.shape, torch.bool, seed=1))


WORDS_OF_CHANNELS = {
    "8 bands": ((2, 11, 3, 8), channels_first, (2, 2), True),
    "the last 4 of 8": ((11, 3, 8), lambda x: channels_first(x[..., 4:]), (1, 2), True),
    "4 that straddle words": ((11, 3, 8), lambda x: channels_first(x[..., 1:5]), (1, 2), False),
    "8 of 10": ((11, 3, 10), lambda x: channels_first(x[..., :8]), (1, 2), False),
    "columns": ((19, 12), lambda x: x, (1, 12), True),
    "cropped columns": ((2, 19, 16), lambda x: x[..., 4:-4], (1, 8), True),
    "columns off a word": ((19, 12), lambda x: x[..., 2:-2], (1, 8), False),
    "rows of a transposed frame": ((19, 12), lambda x: x.mT, (12, 2), True),
}


@pytest.mark.parametrize("name", WORDS_OF_CHANNELS)
@pytest.mark.each_value(backend=["triton", "triton-crowded"])
def test_words_of_four_channels(backend, name):
    shape, view, grid, _ = WORDS_OF_CHANNELS[name]
    oracle.check(backend, view(random_frames(shape)), grid=grid)


@pytest.mark.parametrize(
    ("name", "dtype", "mask_dims"),
    [("8 bands", torch.uint8, 4), ("8 bands", torch.bool, 2), ("columns", torch.uint8, 2)],
    ids=str,
)
@pytest.mark.each_value(backend=["triton", "triton-crowded"])
def test_masked_words_of_four_channels(backend, name, dtype, mask_dims):
    shape, view, grid, _ = WORDS_OF_CHANNELS[name]
    frames = view(random_frames(shape, dtype))
    mask = random_frames(frames.shape[-mask_dims:], torch.bool, seed=1)
    oracle.check(backend, frames, grid=grid, mask=mask)


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "grid"), [((520, 250, 261, 8), (7, 9)), ((80, 715, 1284, 1), (2, 1284))], ids=str
)
@pytest.mark.each_value
def test_large_batches_of_channel_words(shape, grid, masked):
    """Their units are deeper."""
    frames = channels_first(torch.randint(256, shape, dtype=torch.uint8, device="cuda"))
    mask = frames > 9 if masked else None
    found, last = torchframes.tile_stats(frames, grid, None, mask), frames[-2:].cpu()
    expected = oracle.tile_stats(last, grid, mask=last > 9 if masked else None)
    oracle.assert_stats(found._make(field[-2:].cpu() for field in found), expected, last)
    assert torch.equal(torchframes.tile_means(frames, grid, None, mask), found.mean)


@pytest.mark.parametrize("name", WORDS_OF_CHANNELS)
def test_channels_are_loaded_as_words_only_where_those_are_aligned(name):
    launches = pytest.importorskip("launches")
    shape, view, grid, expected = WORDS_OF_CHANNELS[name]
    call, _ = launches.planned(view(random_frames(shape)), with_stats=True, grid=grid)[0]
    assert call.arguments["CONFIG"].channel_words.value == expected


@pytest.mark.each_value(backend=["triton"])
def test_every_other_band(backend):
    oracle.check(backend, channels_first(random_frames((2, 5, 9, 12)))[:, 1::2], grid=2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("grid", [(1, 70), (2, 70), (37, 1), (1, 35)], ids=str)
@pytest.mark.each_value(backend=["triton", "triton-crowded"])
def test_odd_profiles_of_rows_and_columns(backend, grid, dtype):
    oracle.check(backend, random_frames((2, 37, 70), dtype), grid=grid)


@pytest.mark.each_value(backend=["triton"])
def test_bands_of_a_tile_in_parts(backend):
    oracle.check(backend, channels_first(random_frames((40, 41, 8), torch.float64)), grid=1)


@pytest.mark.parametrize("hidden", [0.0, float("nan"), float("inf")])
@pytest.mark.each_value(backend=["triton-crowded"])
def test_a_masked_value_is_never_the_pivot(backend, hidden):
    """Lanes meet their first used pixel late, or never."""
    frames = 1e9 + random_frames((40, 50)).double()
    mask = torch.zeros(frames.shape, dtype=torch.bool)
    mask[33:, 7::5] = True
    oracle.check(backend, frames.masked_fill(~mask, hidden), grid=(1, 2), mask=mask)


@pytest.mark.cuda
@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16], ids=str)
@pytest.mark.parametrize(
    "shape", [(4100, 4100, 3), (17, 2**20, 2), (2**21, 5, 3), (300, 301, 128)], ids=str
)
@pytest.mark.each_value
def test_the_fullest_sums_do_not_overflow(monkeypatch, shape, dtype, crowded):
    backends.use_triton(monkeypatch, crowded)
    highest = torch.iinfo(dtype).max
    frames = channels_first(torch.full(shape, highest, dtype=dtype, device="cuda"))
    mean, std, _, _, count = torch.ops.torchframes.tile_stats(frames, (1, 1))
    assert mean.eq(highest).all()
    assert std.eq(0).all()
    assert count.eq(shape[0] * shape[1]).all()


@pytest.mark.each_value(backend=["triton-crowded"])
def test_a_float64_mean_of_repeated_values_is_not_worn_by_rounding(backend):
    frames = random_frames((12, 9, 1), torch.float64).expand(12, 9, 22)
    oracle.check(backend, frames, grid=1)

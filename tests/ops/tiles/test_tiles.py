"""Values of the tile ops, on every back end."""

import cv2
import numpy as np
import oracle
import pytest
import skimage
import torch
from oracle import DTYPES, random_frames
from sampling import NOT_NUMBA, TRITON

import torchframes

pytestmark = pytest.mark.each_value
QUICK_DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int64, torch.bfloat16, torch.float32,
]  # fmt: skip


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=TRITON)
@pytest.mark.each_value(backend=["cpu"], dtype=QUICK_DTYPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_every_dtype(backend, dtype, masked):
    mask = random_frames((21, 80), torch.bool, seed=1) if masked else None
    oracle.check(backend, random_frames((2, 21, 80), dtype), grid=(2, 3), mask=mask)


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize(("dtype", "value"), [(torch.uint8, 200), (torch.uint16, 40000)])
def test_unsigned_values_stay_unsigned(backend, dtype, value):
    frame = torch.full((8, 32), value, dtype=dtype)
    assert backend.means(frame, grid=2).unique().tolist() == [value]


def test_edge_tiles_are_not_dark(backend):
    frame = torch.full((5, 5), 100, dtype=torch.uint8)
    assert backend.means(frame, tile=2).tolist() == [[100] * 3] * 3


def test_tiles_neither_overlap_nor_share_pixels(backend):
    row = torch.tensor([[0, 10, 20, 30, 40]], dtype=torch.uint8)
    assert backend.means(row, grid=(1, 2)).tolist() == [[5, 30]]


def test_squares_are_wide(backend):
    assert backend.stats(torch.tensor([[0, 255]], dtype=torch.uint8), grid=1).std.item() == 127.5


def test_row_padding_is_not_counted(backend):
    buffer = torch.zeros(32, 128, dtype=torch.uint8)
    buffer[:, :32] = 16
    frames = torchframes.as_frames(buffer.flatten(), shape=(32, 32), pitch=128)
    assert backend.means(frames, grid=1).item() == 16


@pytest.mark.pairwise(dtype=[torch.uint16, torch.float32])
@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.int32, torch.float32, torch.float64], ids=str
)
def test_variance_does_not_cancel(backend, dtype):
    frame = torch.tensor([60000, 60002]).repeat(25, 20).to(dtype)
    assert backend.stats(frame, grid=1).std.item() == 1


@pytest.mark.each_value(backend=["cpu", "reference", "triton"])
def test_variance_of_a_large_offset(backend):
    oracle.check(backend, 1e12 + random_frames((70, 70), torch.float64) / 50, grid=1)


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_flat_tile_has_no_deviation(backend, dtype):
    assert not backend.stats(torch.full((30, 70), 0.1, dtype=dtype), grid=(1, 3)).std.any()


@pytest.mark.each_value(backend=TRITON, dtype=[torch.uint8, torch.uint16], end=["max"])
@pytest.mark.pairwise(backend=["cpu"], dtype=[torch.uint8, torch.uint16, torch.int16])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int16], ids=str)
@pytest.mark.parametrize("end", ["min", "max"])
def test_extreme_values_in_the_tallest_pieces(backend, dtype, end):
    frame = torch.full((1024, 128), getattr(torch.iinfo(dtype), end), dtype=dtype)
    oracle.check(backend, frame, grid=1)


def test_tile_sum_past_32_bits(backend):
    backend.skip_if_slow()
    frame = torch.full((4096, 4096), 65535, dtype=torch.uint16)
    stats = backend.stats(frame, grid=1)
    assert backend.means(frame, grid=1).item() == stats.mean.item() == 65535
    assert (stats.std.item(), stats.count.item()) == (0, 4096**2)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(device):
    frames = torch.zeros(257, 2048, 4096, dtype=torch.uint8, device=device)
    frames[-1] = 7
    for means in torchframes.tile_means(frames), torchframes.tile_stats(frames).mean:
        assert means[-1].unique().tolist() == [7]
        assert not means[:-1].any()
    stats = torchframes.tile_stats(frames.view(-1, 4096), grid=1)
    assert (stats.count.item(), stats.mean.item()) == (frames.numel(), np.float32(7 / 257))
    assert torchframes.tile_means(frames.view(1, -1), grid=(1, 257))[0, -2:].tolist() == [0, 7]


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(4, 40), (300, 40), (2, 5 * 700)], ids=str)
def test_nan_and_infinity_stay_in_their_tile(backend, dtype, shape):
    frame = random_frames(shape, dtype)
    width = shape[1] // 5
    frame[0, width - 1] = torch.nan
    frame[0, 2 * width] = frame[-1, 3 * width] = torch.inf
    frame[0, 3 * width + 1] = -torch.inf
    oracle.check(backend, frame, grid=(1, 5))
    oracle.check(backend, frame, grid=(1, 5), mask=frame.isfinite())


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], dtype=[torch.uint8, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("height", [4, 300])
def test_nothing_left(backend, dtype, height):
    mask = torch.arange(32) >= 16
    frame = random_frames((height, 32), dtype)
    oracle.check(backend, frame, grid=(1, 2), mask=mask)
    stats = backend.stats(frame, grid=(1, 2), mask=mask)
    assert stats.count[0, 0] == 0
    assert stats.mean[0, 0].isnan()
    assert stats.std[0, 0].isnan()


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("correction", [1, 4, 9])
def test_correction(backend, dtype, correction):
    oracle.check(backend, random_frames((5, 5), dtype), tile=2, correction=correction)


@pytest.mark.each_value(backend=NOT_NUMBA)
@pytest.mark.each_value(backend=["cpu"], step=[1])
@pytest.mark.parametrize("step", [1, 5])
def test_any_byte_but_zero_is_true(backend, step):
    """Pillow's 1-bit images hold 255."""
    truth = random_frames((2, 8, 32 * step), torch.bool)
    loud = (truth * random_frames(truth.shape).clamp(min=1)).view(torch.bool)
    frame, mask = truth[..., ::step]
    expected = oracle.tile_stats(frame, grid=2, mask=mask)
    frame, mask = loud[..., ::step]
    oracle.assert_stats(backend.stats(frame, grid=2, mask=mask), expected, frame)
    oracle.assert_means(
        backend.means(frame, grid=2), oracle.tile_stats(truth[0, :, ::step], 2)[0], frame
    )


def test_a_tile_larger_than_the_frame(backend):
    oracle.check(backend, random_frames((5, 9)), tile=(2**40, 4))


def test_an_empty_batch(backend):
    frames = torch.empty(2, 0, 40, 40, dtype=torch.uint16)
    assert backend.means(frames).shape == (2, 0, 32, 32)
    assert {result.shape for result in backend.stats(frames, tile=16)} == {(2, 0, 3, 3)}


def test_the_default_grid_against_opencv(device):
    photo = skimage.data.camera()
    means = torch.ops.torchframes.tile_means(torchframes.as_frames(photo).to(device))
    expected = cv2.resize(photo.astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(means.cpu(), expected, rtol=1e-6)


def test_a_colour_photo_against_scikit_image(device):
    photo = skimage.data.astronaut()
    frames = torchframes.as_frames(photo, layout="HWC").to(device)
    stats = torchframes.tile_stats(frames, tile=(16, 8))
    for result, function in zip(stats, (np.mean, np.std, np.min, np.max), strict=False):
        expected = skimage.measure.block_reduce(photo, (16, 8, 1), function)
        np.testing.assert_allclose(result.cpu().permute(1, 2, 0), expected, rtol=2e-7)


def test_real_video_luma(device, shared_data):
    data = shared_data("CiscoVT2people_320x192_12fps.yuv").read_bytes()
    frames = torchframes.as_frames(data, shape=(192, 320), pixel_format="i420")
    luma = np.frombuffer(data, np.uint8).reshape(9, 288, 320)[:, :192]
    expected = luma.reshape(9, 32, 6, 32, 10).mean(axis=(2, 4), dtype=np.float64)
    oracle.assert_means(torchframes.tile_means(frames.to(device)).cpu(), expected, frames)


@pytest.mark.parametrize("grid", [1, 7])
def test_floats_give_the_same_bits_every_time(device, grid):
    frames = random_frames((3, 1100, 1300), torch.float32).to(device)
    first = torchframes.tile_means(frames, grid), *torchframes.tile_stats(frames, grid)
    for _ in range(5):
        again = torchframes.tile_means(frames, grid), *torchframes.tile_stats(frames, grid)
        assert all(map(torch.equal, first, again))


def test_out_is_filled_through_its_strides(backend):
    frames = random_frames((2, 300, 40))
    for grid in (3, 4), (1, 2):
        board = torch.full((9, 9, 2), -1.0, device=backend.device)
        out = board[1 : 1 + grid[1], ::2][:, : grid[0]].permute(2, 1, 0)
        version = out._version
        assert torchframes.tile_means(frames.to(backend.device), grid, out=out) is out
        assert out._version > version
        oracle.assert_means(out.cpu(), oracle.tile_stats(frames, grid)[0], frames)
        assert (board != -1).sum() == out.numel()


def test_out_may_lie_in_the_row_padding(device):
    buffer = torch.ones(4, 10, device=device)
    torchframes.tile_means(buffer[:, :8].mul_(3), grid=(4, 2), out=buffer[:, 8:])
    assert buffer.unique().tolist() == [3]


def test_other_devices_run_the_reference():
    op = torch.ops.torchframes.tile_means.default
    frames = random_frames((9, 9), torch.uint16)
    means = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.XPU), frames, [2, 2])
    oracle.assert_means(means, oracle.tile_stats(frames, 2)[0], frames)

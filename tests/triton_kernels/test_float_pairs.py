"""The kernels that avoid float64 keep its precision, on the inputs that are hardest for float32."""

import math

import numpy as np
import oracle
import pytest
import region_oracle
import stack_oracle
import tile_oracle
import torch
from torch import bfloat16, float16, float32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = [float32, float16, bfloat16]


def with_outliers(noise, *outliers):
    noise.flat[: len(outliers)] = outliers
    return noise


def with_odd_values(noise, limits):
    odd = np.random.default_rng(1).choice([np.nan, np.inf, -np.inf, np.inf], noise.shape)
    return np.where(np.abs(noise) > 2.6, odd, noise)


# Each makes values from normal noise and the limits of their dtype.
HARD = {
    "noise": lambda noise, limits: noise,
    "flat": lambda noise, limits: np.full_like(noise, 0.3),
    "faint": lambda noise, limits: 1000 * (1 + limits.eps * (noise > 1.5)),
    "around 1": lambda noise, limits: -1 + limits.eps * noise,
    "steps": lambda noise, limits: 1.5 ** np.round(noise),
    "huge": lambda noise, limits: np.tanh(noise) * limits.max,
    "huge and faint": lambda noise, limits: limits.max * (1 - limits.eps * (noise > 0)),
    "large": lambda noise, limits: noise * limits.max**0.48,
    "small": lambda noise, limits: noise * limits.tiny**0.48,
    "tiny": lambda noise, limits: noise * limits.tiny * 4,
    "denormal": lambda noise, limits: noise * limits.tiny / 8,
    "every size": lambda noise, limits: np.sin(99 * noise) * limits.max ** np.tanh(noise),
    "outlier": lambda noise, limits: with_outliers(noise / 99 + 0.3, -9999),
    "cancelling": lambda noise, limits: with_outliers(noise, 2**15, -(2**15)),
    "odd": with_odd_values,
}


def hard_frames(kind, shape, dtype, seed=0):
    noise = np.random.default_rng(seed).normal(size=shape)
    frames = torch.from_numpy(HARD[kind](noise, torch.finfo(dtype))).to(dtype)
    if dtype is bfloat16 and not torch.cuda.is_available():  # the interpreter spoils its denormals
        frames[frames.abs() < torch.finfo(dtype).tiny] = 0
    return frames


def every_kind(shape, dtype, seed=0):
    return torch.stack([hard_frames(kind, shape, dtype, seed) for kind in HARD])


def assert_rounded(result, expected, scale=0.0):
    """At most 0.51 of the last place off, plus the rounding of pairs on terms of `scale`."""
    result = result.numpy()
    rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    place = np.spacing(np.minimum(np.abs(rounded), np.float32(3e38))).astype(np.float64)
    allowed = np.where(place > 2.0**-149, 0.51 * place, place) * (expected != 0) + 2.0**-38 * scale
    wrong = finite & ~(np.abs(result - expected) <= allowed)
    assert not wrong.any(), (np.argwhere(wrong), result[wrong], expected[wrong])


def assert_stats(stats, expected):
    mean, std, low, high, count = expected
    assert_rounded(stats.mean, mean, np.maximum(np.abs(low), np.abs(high)))
    assert_rounded(stats.std, std)
    for result, exact in zip(stats[2:], (low, high, count), strict=True):
        np.testing.assert_array_equal(oracle.widened(result), exact)


def some_mask(shape, masked):
    return oracle.random_frames(shape, torch.bool, 1) if masked else None


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.each_value(dtype=[float32], masked=[True], geforce=["triton-geforce-crowded"])
class TestHardValues:
    def test_tile_stats(self, geforce, dtype, masked):
        frames, mask = every_kind((24, 40), dtype), some_mask((24, 40), masked)
        expected = oracle.tile_stats(frames, (1, 2), mask=mask, correction=1)
        assert_stats(geforce.tile_stats(frames, (1, 2), mask=mask, correction=1), expected)

    def test_means_of_gathered_pixels(self, geforce, dtype, masked):
        frames, mask = hard_frames("odd", (24, 200), dtype)[:, ::5], some_mask((24, 40), masked)
        expected = oracle.tile_stats(frames, (2, 5), mask=mask)[0]
        oracle.assert_means(geforce.tile_means(frames, (2, 5), mask=mask), expected, frames)

    @pytest.mark.parametrize("length", [37, 1, 3, 5, 300])
    @pytest.mark.each_value(dtype=[float32], length=[37], geforce=["triton-geforce-crowded"])
    def test_frame_stats(self, geforce, dtype, masked, length):
        frames = every_kind((length, 8), dtype).transpose(0, 1).contiguous()
        mask = some_mask(frames.shape, masked)
        expected = stack_oracle.frame_stats(frames, mask, 1)
        assert_stats(geforce.frame_stats(frames, mask, 1), expected)

    def test_differences(self, geforce, dtype, masked):
        frames, others = (every_kind((8, 24), dtype, seed) for seed in (0, 1))
        options = dict(grid=(1, 2), mask=some_mask((8, 24), masked))
        expected = tile_oracle.tile_differences(frames, others, **options)
        assert_rounded(geforce.tile_differences(frames, others, **options), expected)

    def test_sharpness(self, geforce, dtype, masked):
        frames = every_kind((12, 24), dtype)
        options = dict(grid=(1, 2), mask=some_mask((12, 24), masked))
        expected = tile_oracle.tile_sharpness(frames, **options)
        assert_rounded(geforce.tile_sharpness(frames, **options), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.slow
def test_hard_values_in_regions_and_boxes(geforce, dtype):
    frames, labels = every_kind((12, 24), dtype), region_oracle.cells((12, 24), 3)
    expected = region_oracle.region_stats(frames, labels, 4)
    assert_stats(geforce.region_stats(frames, labels, 4), expected)
    scale = np.maximum(np.abs(expected[2]), np.abs(expected[3]))
    assert_rounded(geforce.region_means(frames, labels, 4), expected[0], scale)
    boxes = torch.tensor([[1, 0, 22, 11], [3, 3, 3, 9]])
    assert_stats(geforce.box_stats(frames, boxes), region_oracle.box_stats(frames, boxes))


@pytest.mark.each_value(geforce=["triton-geforce-crowded"])
def test_a_region_and_a_box_of_faint_noise(geforce):
    frames = hard_frames("faint", (8, 16), float32)
    region_oracle.check_regions(geforce, frames, torch.zeros(8, 16, dtype=torch.int32), 1)
    region_oracle.check_boxes(geforce, frames, torch.tensor([[1, 0, 14, 7]]))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["frames", "time is densest"])
@pytest.mark.slow
def test_a_dark_first_frame_spoils_no_long_stack(geforce, order):
    frames = torch.full((2003, 4), 0.3).permute(order).contiguous().permute(order)[:, None]
    frames[0] = 0
    assert_stats(geforce.frame_stats(frames), stack_oracle.frame_stats(frames))


@pytest.mark.slow
def test_sharpness_of_a_bowl_of_single_pixels_and_beside_a_masked_giant(geforce):
    rows, cols = np.indices((16, 32))
    bowl = torch.from_numpy(0.1 * rows**2 + 0.37 * cols**2).float()
    noise, mask = hard_frames("noise", (16, 32), float32), torch.zeros(16, 32, dtype=torch.bool)
    mask[1:-1, 1:-1], mask[4:7, 4:7] = True, False
    bowl[5, 5] = 3e38
    for frame, options in (bowl, dict(grid=1, mask=mask)), (noise[:4, :8], dict(tile=1)):
        expected = tile_oracle.tile_sharpness(frame, **options)
        assert_rounded(geforce.tile_sharpness(frame, **options), expected)


@pytest.mark.parametrize(
    "threshold",
    [1, 0, 0.1, 1 + 2**-24, 1 + 2**-52, 1 + 3 * 2**-24 - 2**-52, 1e-42, 3.5e38, math.inf],
)
@pytest.mark.each_value(threshold=[1, 0.1], geforce=["triton-geforce-crowded"])
def test_a_threshold_is_passed_as_in_float64(geforce, threshold):
    level = np.float32(min(threshold, 3e38))
    rest = np.float32(min(threshold, 5e38) - float(level))
    near = [0, *(sign * 2.0**-bits for sign in (1, -1) for bits in (23, 24, 52, 53, 54, 80))]
    rests = [np.nextafter(rest, np.float32(side)) for side in (-np.inf, np.inf)]
    others = [*(-rest - level * np.float32(near)), *np.negative(rests), -level, np.nan, np.inf]
    others = torch.tensor([[*others, -(2.0**-53) * (1 + 2.0**-23), -1e-45]] * 2, dtype=float32)
    frames = torch.full_like(others, level)
    frames[1], others[1] = others[0], frames[0]
    tile_oracle.check_differences(geforce, frames, others, tile=1, threshold=threshold)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("total", [torch.float64, float32], ids=str)
@pytest.mark.each_value(dtype=[float16], geforce=["triton-geforce-crowded"])
def test_totals(geforce, dtype, total):
    kinds = ["noise", "tiny", "denormal", "large", "odd"] + ["every size"] * (total != float32)
    frames = torch.stack([hard_frames(kind, (19, 16), dtype) for kind in kinds], 1)
    result = geforce.accumulate_(torch.zeros(frames.shape[1:], dtype=total), frames)
    values = oracle.widened(frames)
    scale = np.nan_to_num(np.abs(values).sum(0), nan=1, posinf=1)
    error = 4 * torch.finfo(total).eps
    np.testing.assert_allclose(result.numpy() / scale, values.sum(0) / scale, rtol=0, atol=error)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint8, torch.int16, torch.bool], ids=str)
@pytest.mark.parametrize(("length", "correction"), [(5, 1), (2, 0), (2, 2), (768, 0)])
@pytest.mark.each_value(dtype=[torch.uint16], length=[5], geforce=["triton-geforce-crowded"])
def test_integer_statistics_are_rounded_once(geforce, dtype, length, correction):
    frames = oracle.random_frames((length, 2, 1024 if length < 9 else 256), dtype)
    frames[1:, 0, :9] = frames[1, 0, :9].clone()
    frames[:, 0, :2] = frames[0, 0, :2].clone()
    mask = oracle.random_frames(frames.shape, torch.bool, 1)
    mask[:, 0] = True
    stats = geforce.frame_stats(frames, mask, correction)
    mean, std, *_ = stack_oracle.frame_stats(frames, mask, correction)
    np.testing.assert_array_equal(stats.mean, mean.astype(np.float32))
    np.testing.assert_array_equal(stats.std, std.astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int16], ids=str)
@pytest.mark.slow
def test_long_windows_are_rounded_once(geforce, dtype):
    frames = (oracle.random_frames((776, 1, 512), torch.int32) & 0x3FFF | 0x4000).to(dtype)
    stack_oracle.check_windows(geforce, frames, 768)


@pytest.mark.each_value(geforce=["triton-geforce-crowded"])
def test_bins_from_limits_in_float32(geforce):
    frames = hard_frames("noise", (8, 64), float32)
    tile_oracle.check_histograms(geforce, frames, grid=1, bins=7, range=(-0.3, 1.1))

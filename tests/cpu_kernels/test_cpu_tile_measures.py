"""The CPU kernels for valid ranges, histograms, differences and sharpness, against NumPy."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from oracle import random_frames, widened
from scipy import ndimage
from test_cpu_threads import run_python, set_threads, slow  # noqa: F401
from test_cpu_tiles import interleaved, masks_for

from torchframes import cpu_kernels
from torchframes.core.bins import Bins
from torchframes.core.layout import TensorSpec, Tiling, mask_spec

of = TensorSpec.of


def tilings_of(frames, grid):
    return tuple(map(Tiling, grid, frames.shape[-2:]))


def output(frames, grid, dtype, *bins):
    """Full of a wrong value, since a kernel must write every element."""
    return torch.full((*frames.shape[:-2], *grid, *bins), 77, dtype=dtype)


def result_dtype(*tensors):
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def histograms(frames, grid, bins, mask=None):
    out, plan = output(frames, grid, torch.int64, bins.number), cpu_kernels.load("tiles")
    specs = of(frames), mask_spec(mask, frames)
    plan.plan_tile_histograms(*specs, tilings_of(frames, grid), bins)(out, frames, mask)
    return out


def differences(frames, reference, grid, mask=None, threshold=None):
    out, plan = output(frames, grid, result_dtype(frames, reference)), cpu_kernels.load("tiles")
    specs = of(frames), of(reference.expand(frames.shape)), mask_spec(mask, frames)
    run = plan.plan_tile_differences(*specs, tilings_of(frames, grid), threshold)
    run(out, frames, reference, mask)
    return out


def sharpness(frames, grid, mask=None):
    out, plan = output(frames, grid, result_dtype(frames)), cpu_kernels.load("tiles")
    specs = of(frames), mask_spec(mask, frames)
    plan.plan_tile_sharpness(*specs, tilings_of(frames, grid))(out, frames, mask)
    return out


def per_tile(function, values, grid, mask):
    """`function` of the values that count in each tile."""
    use = np.broadcast_to(True if mask is None else mask.numpy(), values.shape)
    rows, cols = (
        [slice(i * size // tiles, (i + 1) * size // tiles) for i in range(tiles)]
        for size, tiles in zip(values.shape[-2:], grid, strict=True)
    )
    places = itertools.product(*map(range, values.shape[:-2]), rows, cols)
    results = np.array([function(values[place][use[place]]) for place in places])
    return results.reshape(*values.shape[:-2], *grid, *results.shape[1:])


def assert_close(result, function, values, grid, mask):
    with np.errstate(invalid="ignore", over="ignore"):
        expected = per_tile(lambda v: function(v) if v.size else np.nan, values, grid, mask)
        expected = expected.astype(result.numpy().dtype)
    np.testing.assert_allclose(result, expected, rtol=1e-12 if result.itemsize == 8 else 2e-7)


def check_histograms(frames, grid, bins, mask=None):
    edges = bins.edges(frames.dtype).astype(np.float64)
    values = widened(frames).astype(np.float64)
    expected = per_tile(lambda v: np.histogram(v[~np.isnan(v)], edges)[0], values, grid, mask)
    np.testing.assert_array_equal(histograms(frames, grid, bins, mask), expected)


def check_differences(frames, reference, grid, mask=None, threshold=None):
    with np.errstate(invalid="ignore"):
        values = np.abs(widened(frames).astype(np.float64) - widened(reference))
    values = values if threshold is None else values > threshold
    assert_close(differences(frames, reference, grid, mask, threshold), np.mean, values, grid, mask)


def check_sharpness(frames, grid, mask=None):
    values = widened(frames).astype(np.float64)
    with np.errstate(invalid="ignore"):
        values = sum(ndimage.correlate1d(values, [1, -2, 1], a, mode="mirror") for a in (-2, -1))
    assert_close(sharpness(frames, grid, mask), np.var, values, grid, mask)


def check_all(frames, grid, mask=None):
    check_histograms(frames, grid, Bins(16, 0, 256), mask)
    check_sharpness(frames, grid, mask)
    check_differences(frames, torch.empty_like(frames).copy_(frames.flip(-1, -2)), grid, mask)


def check_valid(frames, grid, valid, mask=None, stats=False):
    dtypes = [result_dtype(frames)] * 2 + [frames.dtype] * 2 + [torch.int64]
    outs = [output(frames, grid, dtype) for dtype in dtypes[: 5 if stats else 1]]
    specs = of(frames), mask_spec(mask, frames), tilings_of(frames, grid), [*map(of, outs)]
    cpu_kernels.load("tiles").plan_tile_stats(*specs, 0, valid)(frames, mask, outs)
    values = widened(frames)
    use = torch.from_numpy((values >= valid[0]) & (values <= valid[1]))
    expected = oracle.tile_stats(frames, grid, mask=use if mask is None else use & mask)
    for out, wanted in zip(outs, expected, strict=False):
        np.testing.assert_allclose(widened(out), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        pytest.param((2, 37, 183), (3, 4), id="plain"),
        pytest.param((5, 83), (2, 40), id="narrow tiles"),
        pytest.param((3, 1300), (1, 650), id="several tasks in a band"),
        pytest.param((300, 5), (1, 2), id="several strips"),
        pytest.param((2, 9000), (1, 1), id="wider than a strip"),
        pytest.param((2, 8193), (1, 1), id="a last strip of one pixel"),
        pytest.param((3, 1280), (3, 2), id="tiles of one row"),
        pytest.param((1, 70), (1, 2), id="one row"),
        pytest.param((3, 2, 2), (2, 1), id="all border"),
        pytest.param((1, 1), (1, 1), id="one pixel"),
    ],
)
def test_planar_layouts(shape, grid):
    frames = random_frames(shape)
    check_all(frames, grid)
    check_all(frames.mT, grid[::-1])
    check_all(frames.repeat_interleave(5, -1)[..., ::5], grid)
    check_all(frames[..., :1].expand(shape), grid)


@pytest.mark.parametrize(
    ("channels", "kept"), [(3, 2), (3, 1), slow(3, 3), slow(2, 2), slow(19, 19), slow(70, 67)]
)
@pytest.mark.parametrize("width", [3, 153])
def test_masked_channels(channels, kept, width):
    frames = interleaved((2, 14, width, channels), torch.uint8, kept)
    for mask in masks_for(frames):
        check_all(frames, (2, 3), mask)


def test_references_that_lie_unlike_the_frames():
    frames, mask = interleaved((2, 9, 75, 3), torch.uint8), random_frames((9, 75), torch.bool)
    for shape in (2, 3, 9, 75), (3, 9, 75), (2, 1, 9, 75), (9, 1), ():
        check_differences(frames, random_frames(shape or 1, seed=1), (2, 3), mask)
    check_differences(frames.contiguous(), frames.flip(0), (2, 3))
    check_differences(frames[0, 0].contiguous().mT, random_frames((75, 9)), (3, 2))


@pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.uint16), slow(torch.float32)], ids=str)
@pytest.mark.parametrize("shape", [(1000, 1100), slow((2, 1_100_000))], ids=str)
def test_split_tiles_on_any_number_of_threads(dtype, shape, set_threads, monkeypatch):  # noqa: F811
    monkeypatch.setattr("torchframes.cpu_kernels.common.threads.MIN_SHARE", 2**16)
    frames, other, grid = random_frames(shape, dtype), random_frames(shape, dtype, 1), (1, 2)
    results = set()
    for threads in (1, 2, 7):
        set_threads(threads)
        outs = histograms(frames, grid, Bins(16, 0, 256)), differences(frames, other, grid)
        results.add(tuple(out.numpy().tobytes() for out in (*outs, sharpness(frames, grid))))
    assert len(results) == 1
    check_all(frames, grid)


@pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.int8), slow(torch.uint16)], ids=str)
def test_the_largest_sums(dtype):
    limits, odd = torch.iinfo(dtype), np.indices((520, 4200)).sum(0) % 2
    board = torch.from_numpy(np.where(odd, limits.max, limits.min)).to(dtype)
    span = float(limits.max - limits.min)
    assert sharpness(board, (1, 1)) == np.float32((4 * span) ** 2)
    assert differences(board[1:], board[:-1], (1, 1)) == span


@pytest.mark.slow
def test_sharpness_of_a_tile_too_large_for_exact_sums():
    row = torch.tensor([0, 65535] * 2**13, dtype=torch.uint16)
    assert sharpness(row.expand(2**13 + 1, -1), (1, 1)) == np.float32((2 * 65535) ** 2)


@pytest.mark.parametrize("dtype", [slow(dtype) for dtype in oracle.DTYPES], ids=str)
def test_every_dtype(dtype):
    frames = random_frames((2, 9, 150), dtype)
    check_all(frames, (2, 3))
    check_histograms(frames, (2, 3), Bins(7, -20.5, 100))
    check_differences(frames, random_frames((9, 150), dtype, 1), (2, 3), threshold=0.5)
    check_valid(frames, (2, 3), (1, 1 if dtype == torch.bool else 90))


@pytest.mark.parametrize(
    "bins",
    [(256, 0, 256), (4, 8, 72), (3, -16, 8), (1, 0, 1), (10, 0, 255), (1000, 0.5, 99.25)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.int8), slow(torch.bool)], ids=str)
def test_bins_of_bytes_in_wide_large_and_small_tiles(dtype, bins):
    for grid in (1, 1), (1, 2), (6, 2):
        check_histograms(random_frames((2, 60, 171), dtype), grid, Bins(*bins))


@pytest.mark.parametrize("number", [256, 4096, 2**16, 2**17])
def test_16_bit_values_that_are_their_own_bins(number):
    frames = random_frames((90, 1003), torch.uint16).int() % min(number, 2**16)
    frames[1, 0], frames[2, 100], frames[3, 200:202] = 65535, min(number, 65535), 5000
    check_histograms(frames.to(torch.uint16), (1, 2), Bins(number, 0, number))


def test_channels_with_too_many_bins_to_count_together():
    check_histograms(interleaved((4, 20, 5), torch.uint8), (1, 1), Bins(2**20, 0, 2**20))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)], ids=str)
@pytest.mark.parametrize("bins", [(10, 0, 1), (999, -0.3, 7.1), (50, 1e6, 1e6 + 30)], ids=str)
def test_floats_at_and_beside_every_edge(dtype, bins):
    edges = Bins(*bins).edges(dtype)
    around = [np.nextafter(edges, edges.dtype.type(end)) for end in (-np.inf, np.inf)]
    values = np.concatenate([edges, *around, [np.nan, np.inf, -np.inf, -0.0, 3e38]])
    check_histograms(torch.from_numpy(values).to(dtype)[None], (1, 1), Bins(*bins))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.uint8, torch.uint8),
        (torch.uint8, torch.float32),
        slow((torch.uint8, torch.int8)),
        slow((torch.bool, torch.int8)),
        slow((torch.uint16, torch.uint8)),
        slow((torch.uint16, torch.int16)),
        slow((torch.float16, torch.float64)),
    ],
    ids=str,
)
def test_differences_of_two_dtypes(dtypes):
    frames, reference = (random_frames((9, 150), dtype, i) for i, dtype in enumerate(dtypes))
    if reference.is_floating_point():
        reference[0, 0], reference[8, 149] = torch.nan, torch.inf
    for threshold in None, 0, 30, 30.5, 256, 1e30, np.inf:
        check_differences(frames, reference, (2, 3), threshold=threshold)


@pytest.mark.slow
def test_sharpness_of_floats_with_special_values_or_a_large_mean():
    frames = random_frames((20, 90), torch.float32)
    frames[2, 3], frames[12, 40], frames[0, 80] = torch.nan, torch.inf, -torch.inf
    check_sharpness(frames, (2, 3))
    # A parabola's Laplacian is the same everywhere but at the borders.
    parabola = (torch.arange(90.0) ** 2 * 2**10).expand(20, -1)
    assert sharpness(parabola, (1, 3))[0, 1] == 0
    assert sharpness(torch.full((300, 200), 0.1), (1, 1)) == 0


@pytest.mark.parametrize("valid", [(16, 235), (0, 255), (7, 7), (1, 0)], ids=str)
def test_valid_bytes(valid):
    for grid in (2, 3), (2, 40):
        check_valid(random_frames((2, 9, 83)), grid, valid)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_valid_floats(dtype):
    frames, mask = random_frames((300, 83), dtype), random_frames((300, 83), torch.bool)
    specials = [torch.nan, -torch.nan, 0.0, -0.0, 0.1, -0.1, 1e-30, 65504]
    frames[0, :8], mask[0] = torch.tensor(specials), True
    limits = (-np.inf, np.inf), (0, 0), (-0.0, 0.1), (-0.1, -0.0), (1e-35, 7e4), (7e4, 8e4)
    for valid, grid in itertools.product(limits, [(1, 2), (100, 40)]):
        check_valid(frames, grid, np.float32(valid).tolist(), mask, stats=True)


@pytest.mark.slow
def test_no_vector_reads_past_the_end():
    run_python("""
        import torchframes

        for width in 1, 5, 33, 34, 64, 100:
            page = torch.from_numpy(bytes_before_a_locked_page(1))
            frames = page[-6 * width :].fill_(1).view(6, width)
            assert torchframes.tile_sharpness(frames, 1) == 0
            assert torchframes.tile_differences(frames, frames, 1) == 0
            assert torchframes.tile_histograms(frames, 1)[0, 0, 1] == frames.numel()
    """)

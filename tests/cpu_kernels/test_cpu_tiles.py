"""Each way in which the CPU tile kernel reads a strip and cuts it into tiles."""

import oracle
import pytest
import torch
from oracle import random_frames
from test_cpu_threads import run_python, slow

from torchframes import cpu_kernels
from torchframes.core.layout import TensorSpec, Tiling

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
# Each dtype, pixel stride and use of a mask compiles separately. The quick run reads every layout
# as uint8, and as float32 only those without channels.
layout_dtypes = pytest.mark.parametrize("dtype", [torch.uint8, slow(torch.float32)], ids=str)


def interleaved(shape, dtype, kept=None, seed=0):
    """Channels-last frames, with only the first `kept` channels in view."""
    return random_frames(shape, dtype, seed)[..., :kept].movedim(-1, -3)


def masks_for(frames):
    """One that lies as the frames do, a planar one, one for all channels, one for whole rows."""
    storage = random_frames(frames.untyped_storage().nbytes(), torch.bool, seed=1)
    yield storage.as_strided(frames.shape, frames.stride())
    for shape in frames.shape, frames.shape[-2:], (frames.shape[-2], 1):
        yield random_frames(shape, torch.bool, seed=2)


@dtypes
@pytest.mark.parametrize("cut", [{"tile": 1}, {"tile": (2, 6)}, {"grid": (2, 19)}], ids=str)
def test_narrow_tiles(backend, dtype, cut):
    frames = random_frames((2, 5, 83), dtype)
    oracle.check(backend, frames, correction=1, **cut)
    oracle.check(backend, frames, mask=random_frames(frames.shape, torch.bool, seed=1), **cut)


@layout_dtypes
@pytest.mark.parametrize("cut", [{"tile": 1}, {"tile": (2, 6)}, {"grid": (2, 19)}], ids=str)
def test_narrow_tiles_of_interleaved_channels(backend, dtype, cut):
    oracle.check(backend, interleaved((5, 83, 3), dtype), **cut)


@dtypes
def test_narrow_tiles_that_are_transposed_tall_or_in_several_units(backend, dtype):
    oracle.check(backend, random_frames((5, 83), dtype).mT, tile=(3, 2))
    oracle.check(backend, random_frames((300, 40), dtype), tile=(280, 2))
    oracle.check(backend, random_frames((2, 2101), dtype), tile=2)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.slow
def test_narrow_tiles_in_every_dtype(backend, dtype):
    oracle.check(backend, random_frames((7, 41), dtype), tile=(4, 3))


@pytest.mark.slow
def test_narrow_tiles_of_16_bit_extremes(backend):
    frames = random_frames((256, 72), torch.uint16)
    frames[:, :16] = 65535
    oracle.check(backend, frames, tile=(256, 6))


def test_a_special_value_stays_in_its_narrow_tile(backend):
    frames = random_frames((2, 41), torch.float32)
    frames[0, 0:20:4] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, torch.inf])
    frames[1, 17], frames[:, 24:28] = -torch.inf, 0.1
    oracle.check(backend, frames, tile=(2, 4))


@layout_dtypes
@pytest.mark.parametrize(("channels", "kept", "width"), [(3, 3, 53), (3, 2, 9), (19, 17, 53)])
def test_masks_of_interleaved_channels(backend, dtype, channels, kept, width):
    frames = interleaved((14, width, channels), dtype, kept)
    for mask in masks_for(frames):
        oracle.check(backend, frames, grid=2, mask=mask)


@layout_dtypes
@pytest.mark.parametrize(
    ("shape", "grid"),
    [((2, 9, 40, 5), (2, 9)), ((3, 150, 70), (1, 1)), ((270, 250, 6), 1), ((2, 3, 2048), 1)],
    ids=["narrow tiles", "several strips", "several subtiles", "the most channels"],
)
def test_many_bands(backend, dtype, shape, grid):
    oracle.check(backend, interleaved(shape, dtype), grid=grid)


@layout_dtypes
@pytest.mark.parametrize("width", [1280, 1042, 1031, 2**17])
def test_long_tiles_of_one_row(backend, dtype, width):
    for frames in random_frames((2, 3, width), dtype), interleaved((3, width, 3), dtype):
        oracle.check(backend, frames, grid=(3, 2))
        oracle.check(backend, frames.mT, grid=(1, 3))
        for mask in masks_for(frames):
            oracle.check(backend, frames, grid=(3, 1), mask=mask)


@dtypes
def test_rows_narrower_than_a_vector(backend, dtype):
    frames = random_frames((4, 300, 5), dtype)
    for mask in None, *masks_for(frames):
        oracle.check(backend, frames, grid=(1, 2), mask=mask)


@pytest.mark.slow
def test_equal_narrow_frames_round_alike_anywhere_in_a_batch(backend):
    means = backend.means(random_frames((200, 5), torch.float64).repeat(3, 1, 1), grid=(1, 5))
    assert torch.equal(means[0], means[-1])


@pytest.mark.slow
def test_no_vector_reads_past_the_frames_or_the_mask(backend):
    run_python("""
        import torchframes

        def ones_before_a_locked_page(dtype):
            page = torch.from_numpy(bytes_before_a_locked_page(1)).view(dtype)
            return page[-600:].fill_(1).view(6, 20, 5)

        frames, mask = map(ones_before_a_locked_page, (torch.uint8, torch.bool))
        assert (torchframes.tile_means(frames, (4, 1), mask=mask) == 1).all()
    """)


@pytest.mark.parametrize("channels", [8, 300, 2048, 100_000])
def test_scratch_does_not_grow_with_the_bands(backend, channels):
    shape, strides = (channels, 4, 4096), (1, 4096 * channels, channels)
    tilings = Tiling(4, 4), Tiling(4096, 4096)
    frames = TensorSpec(shape, strides, torch.uint8, torch.device("cpu"))
    moments, planner = cpu_kernels.load("tiles.moments"), cpu_kernels.load("tiles.plan")
    reduction = moments.TileMoments.of(moments.moment_types(torch.uint8, stats=True), masked=True)
    layout = planner.strip_layout(frames, frames, (4 * 4096, 4096, 1))
    plan = planner.plan_strips(reduction, frames, frames, tilings, layout)
    assert plan.scratch_bytes < 300_000

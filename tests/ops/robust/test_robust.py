"""`frame_median` and `clipped_mean` on every back end."""

import math

import backends
import numpy as np
import oracle
import pytest
import robust_oracle
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from robust_oracle import check_clipped_mean, check_median, noisy_frames

import torchframes

QUICK_DTYPES = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.bfloat16, torch.float32]
SORTED, BISECTED = 13, 70  # a length for each of the GPU's ways
# Plans do not depend on how full a GPU is.
BACKENDS = ["cpu", "reference", "triton", pytest.param("triton-geforce", marks=pytest.mark.slow)]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


def check_both(backend, frames, mask=None):
    check_median(backend, frames, mask)
    check_clipped_mean(backend, frames, mask=mask)


def random_mask(shape, seed=0):
    """Pixels range from wholly masked to wholly used."""
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.random(shape) < rng.uniform(-0.2, 1.2, shape[1:]))


def series(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).view(-1, 1, 1)


@pytest.mark.each_value
@pytest.mark.filterwarnings("ignore:Input data contains invalid values")
@pytest.mark.parametrize(("sigma", "iterations"), [(3, 5), (1, 1), (1, 3), (0.8, 50), (2, 2)])
@pytest.mark.parametrize(("deviation", "stdfunc"), [("mad", "mad_std"), ("std", "std")])
def test_the_oracle_is_astropys_sigma_clip(sigma, iterations, deviation, stdfunc):
    sigma_clip = pytest.importorskip("astropy.stats").sigma_clip
    frames, mask = noisy_frames((25, 20, 20), torch.float64), random_mask((25, 20, 20))
    frames[3, ::2], frames[5, :, ::3] = math.nan, math.inf
    data = np.ma.array(frames.numpy(), mask=~mask.numpy())
    clipped = sigma_clip(data, sigma, maxiters=iterations, stdfunc=stdfunc, axis=0)
    expected = robust_oracle.clipped_mean(frames, sigma, iterations, mask, deviation)
    np.testing.assert_allclose(clipped.mean(0).filled(np.nan), expected, rtol=1e-12)


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["triton"], dtype=QUICK_DTYPES)
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("length", [SORTED, BISECTED])
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_every_dtype(backend, dtype, length):
    frames = noisy_frames((length, 3, 10), dtype)
    frames[:, 0] = oracle.random_frames((length, 10), dtype)
    check_both(backend, frames, random_mask(frames.shape))


@pytest.mark.each_value(backend=["cpu", "reference"])
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["triton"], length=[1, 2, 33, 64, 65])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 16, 25, 32, 33, 64, 65, 128, 500, 1025, 2500])
def test_any_number_of_frames(backend, length):
    check_both(backend, noisy_frames((length, 2, 9)))


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["triton"], length=[37])
@pytest.mark.parametrize(("length", "dtype"), [(37, torch.float32), (1100, torch.float64)])
def test_masked_floats_in_lengths_that_are_padded(backend, length, dtype):
    check_both(backend, noisy_frames((length, 2, 7), dtype), random_mask((length, 2, 7)))


def test_an_even_count_gives_the_mean_of_the_middle_two(backend):
    assert backend.frame_median(series(4, 1, 3, 2, dtype=torch.uint8)).item() == 2.5


def test_an_outlier_does_not_hide_in_its_own_deviation(backend):
    assert backend.clipped_mean(series(10, 11, 9, 10, 1000)).item() == 10


@pytest.mark.each_value(backend=["reference", "triton"])
@pytest.mark.pairwise(backend=["cpu"], dtype=[torch.uint8, torch.int16, torch.int64])
@pytest.mark.parametrize("length", [SORTED, BISECTED])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32, torch.int64])
def test_the_ends_of_the_range_are_values_like_any_other(backend, dtype, length):
    ends = torch.tensor(oracle.highest_and_lowest(dtype))
    frames = ends[oracle.random_frames((length, 2, 12), torch.bool).long()].to(dtype)
    check_both(backend, frames, random_mask(frames.shape))


@pytest.mark.pairwise(dtype=[torch.float32])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("length", [SORTED, BISECTED])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nan_infinity_and_zeros(backend, dtype, length):
    frames = noisy_frames((length, 4, 8), dtype)
    frames[2, 0, :4], frames[2, 0, 4:] = math.nan, -math.nan
    frames[::3, 1], frames[1, 1] = math.inf, -math.inf
    frames[:, 2, :2], frames[:, 2, 2:4], frames[:, 2, 4] = math.inf, -math.inf, math.nan
    frames[::2, 3], frames[1::2, 3] = 0.0, -0.0
    frames[::3, 3] = torch.finfo(dtype).smallest_normal / 4
    check_both(backend, frames, torch.ones((), dtype=torch.bool))
    check_both(backend, frames, random_mask(frames.shape))


@pytest.mark.parametrize("length", [SORTED, BISECTED + 1])
def test_an_odd_count_of_the_largest_floats_does_not_overflow(backend, length):
    frames = torch.full((length, 1, 1), 1.7e308, dtype=torch.float64)
    assert backend.frame_median(frames, torch.ones((), dtype=torch.bool)).item() == 1.7e308


@pytest.mark.each_value(backend=["reference", "triton"])
@pytest.mark.pairwise(backend=["cpu"])
@pytest.mark.parametrize("length", [SORTED, BISECTED])
@pytest.mark.parametrize(
    ("sigma", "iterations"), [(0.3, 4), (0.9, 2), (1.2, 1), (1.5, 2**40), (1e300, 5)]
)
def test_sigma_and_iterations(backend, length, sigma, iterations):
    frames = noisy_frames((length, 4, 8))
    check_clipped_mean(backend, frames, sigma, iterations, random_mask(frames.shape))


@pytest.mark.parametrize("repeats", [1, 16])
def test_a_value_on_a_bound_is_kept(backend, repeats):
    """The bound is the rounded product added to the median, as in astropy."""
    middles = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, 32))
    centre, deviation = middles + 0.25, (middles + 0.25) - middles
    edge = centre - 2.7 * (deviation * robust_oracle.MAD_TO_STD)
    for lowest in edge, edge.nextafter(edge - 1):
        frames = torch.stack([lowest, middles, centre, centre, centre + deviation] * repeats)
        check_clipped_mean(backend, frames[:, None], 2.7, 1)


LAYOUTS = {
    "crop": lambda x: x[:, 0, 1:, 2:-1],
    "transposed": lambda x: x.mT,
    "channels last": lambda x: x.view(-1, 4, 6, 2).permute(0, 3, 1, 2),
    "time innermost": lambda x: x.view(8, 6, -1).permute(2, 0, 1),
    "repeated": lambda x: x[:, :1, :1].expand(-1, 2, 3, 6),
    "a pixel": lambda x: x[:, 0, :1, :1],
    "five dimensions": lambda x: x.view(-1, 2, 2, 2, 2, 3).permute(0, 4, 2, 3, 1, 5)[..., ::2],
    "no pixels": lambda x: x[:, :0],
}


@pytest.mark.each_value(backend=["cpu", "reference"])
@pytest.mark.each_value(backend=["triton"])
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("length", [SORTED, BISECTED])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, length):
    frames = LAYOUTS[layout](noisy_frames((length, 2, 4, 6)))
    check_median(backend, frames, random_mask(frames.shape))
    if not backend.interpreted:  # both find their pixels with the same code
        check_clipped_mean(backend, frames, mask=random_mask(frames.shape))


@pytest.mark.each_value
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("shape", [(SORTED, 1, 1), (5, 9), (9,), (SORTED, 5, 1)])
def test_masks_broadcast_and_any_byte_but_zero_is_true(backend, shape):
    frames, mask = noisy_frames((SORTED, 5, 9)), oracle.random_frames(shape, torch.bool)
    found = backend.frame_median(frames, (mask.byte() * 254).view(torch.bool))
    np.testing.assert_array_equal(found, robust_oracle.median(frames, mask))


@pytest.mark.each_value(backend=["cpu", "triton"])
@pytest.mark.parametrize("length", [25, 300, 1500])
def test_a_pixel_does_not_depend_on_its_neighbours_or_the_layout(backend, length):
    backend.skip_if_slow()
    frames = noisy_frames((length, 12, 101), torch.float64)
    whole = backend.clipped_mean(frames)
    np.testing.assert_allclose(whole, robust_oracle.clipped_mean(frames), rtol=1e-12)
    if backend.name != "reference":
        assert torch.equal(backend.clipped_mean(frames[:, 3:4, 7:50]), whole[3:4, 7:50])
        assert torch.equal(backend.clipped_mean(frames.mT.contiguous().mT), whole)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_drawn_cases(backend, data):
    length = data.draw(st.sampled_from([2, 7, SORTED, 40, BISECTED]))
    shape = length, *data.draw(st.tuples(st.integers(1, 3), st.integers(1, 12)))
    seed, sigma = data.draw(st.integers(0, 99)), data.draw(st.floats(0.5, 4))
    frames, mask = noisy_frames(shape, torch.uint8, seed), random_mask(shape, seed)
    check_median(backend, frames, mask)
    check_clipped_mean(backend, frames, sigma, data.draw(st.integers(1, 6)), mask)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("length", [SORTED, BISECTED])
def test_past_two_to_the_31_elements(length):
    frames = torch.zeros(length, 2**19 // length + 9000, 4096, dtype=torch.uint8, device="cuda")
    corner = noisy_frames((length, 4, 9), torch.uint8)
    frames[:, -4:, -9:] = corner
    mask = torch.ones((), dtype=torch.bool, device="cuda")
    found = torchframes.frame_median(frames, mask), torchframes.clipped_mean(frames, mask=mask)
    expected = robust_oracle.median(corner), robust_oracle.clipped_mean(corner)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result[-4:, -9:].cpu(), wanted.astype("f4"))


@pytest.mark.parametrize("op", [torchframes.frame_median, torchframes.clipped_mean])
@pytest.mark.parametrize(
    ("frames", "mask", "error", "message"),
    [
        (torch.ones(0, 4, 4), None, ValueError, "at least one frame"),
        (torch.ones(4, 4), None, ValueError, "with time first"),
        (torch.ones(2, 4, 4, dtype=torch.complex64), None, TypeError, "unsupported dtype"),
        (np.ones((2, 4, 4)), None, TypeError, "as_frames"),
        (torch.ones(2, 4, 4), torch.ones(4), TypeError, "torch.bool"),
        (torch.ones(2, 4, 4), torch.ones(3).bool(), ValueError, "does not broadcast"),
    ],
)
def test_bad_frames_and_masks(op, frames, mask, error, message):
    with pytest.raises(error, match=message):
        op(frames, mask=mask)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *[((sigma,), ValueError, "above 0") for sigma in (0, -1.0, math.nan, math.inf)],
        (("3",), TypeError, "sigma must be a number"),
        ((3, 0), ValueError, "iterations must be 1 or more"),
        ((3, None), TypeError, "iterations must be an integer"),
    ],
)
def test_bad_clipping(arguments, error, message):
    with pytest.raises(error, match=message):
        torchframes.clipped_mean(torch.ones(2, 4, 4), *arguments)

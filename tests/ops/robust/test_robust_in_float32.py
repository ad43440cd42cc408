"""The GPU kernels give the results of float64 where they work in float32."""

import backends
import numpy as np
import pytest
import robust_oracle
import torch
from robust_oracle import MAD_TO_STD, check_median, check_quantile, noisy_frames
from test_robust import BISECTED, SORTED, random_mask

DEVIATIONS = [None, "mad", "std"]


@pytest.fixture(params=["triton-geforce"])
def backend(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


def check_clipped_mean(backend, frames, sigma=3.0, iterations=5, mask=None, deviation=None):
    """With no absolute tolerance, so that tiny means count."""
    found = backend.clipped_mean(frames, sigma, iterations, mask, deviation).numpy()
    expected = robust_oracle.clipped_mean(frames, sigma, iterations, mask, deviation).astype("f4")
    np.testing.assert_allclose(found, expected, rtol=1.2e-7 * frames.is_floating_point())


def as_frames(rows):
    return torch.from_numpy(np.array(rows, "f4"))[:, None]


@pytest.mark.each_value(dtype=[torch.uint8, torch.float16, torch.float32], length=[SORTED])
@pytest.mark.parametrize("length", [2, SORTED, 40, 64])
@pytest.mark.parametrize("deviation", DEVIATIONS)
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float32], ids=str
)
def test_noise_with_outliers(backend, dtype, deviation, length):
    frames = noisy_frames((length, 2, 16), dtype)
    check_clipped_mean(backend, frames, 2.2, mask=random_mask(frames.shape), deviation=deviation)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter's calls")
@pytest.mark.each_value(deviation=[None])
@pytest.mark.parametrize("deviation", DEVIATIONS)
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32], ids=str)
def test_ordinary_frames_need_no_float64(backend, monkeypatch, dtype, deviation):
    from torchframes.triton_kernels.robust import in_registers

    def clip(ordered, count, sigma, *others, original=in_registers._clip):
        used.add(str(sigma.dtype))
        return original(ordered, count, sigma, *others)

    used, rng, shape = set(), np.random.default_rng(0), (SORTED, 8)
    monkeypatch.setattr(in_registers, "_clip", clip)
    kinds = rng.normal(6e4, 2, shape), rng.poisson(0.3, shape), np.zeros(shape), np.full(shape, 7)
    frames = as_frames(np.hstack(kinds)).to(dtype)
    check_clipped_mean(backend, frames, mask=random_mask(frames.shape), deviation=deviation)
    assert used == {"fp32"}


@pytest.mark.each_value(side=[1])
@pytest.mark.parametrize("repeats", [1, 16])
@pytest.mark.parametrize("side", [-1, 1])
def test_floats_on_either_side_of_a_bound(backend, side, repeats):
    centre, near = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype("f4") * [[1], [side]]
    near = (centre + near).astype("f4")
    edge = centre + 2.7 * ((near - centre) * MAD_TO_STD)  # which is then rounded up or down
    rows = [edge, near, centre, centre, centre - 3 * side]
    check_clipped_mean(backend, as_frames(rows * repeats), 2.7, 1)


@pytest.mark.each_value(repeats=[1])
@pytest.mark.parametrize("repeats", [1, 16])
@pytest.mark.parametrize("deviation", ["mad", "std"])
def test_an_integer_on_either_side_of_a_bound(backend, deviation, repeats):
    values = np.array([1000, 1007, 1007, 1014, 1060] * repeats)
    spread = 7 * MAD_TO_STD if deviation == "mad" else values.std()
    frames = torch.from_numpy(values).view(-1, 1, 1).short()
    for change, mean in (1e-12, 1017.6), (-1e-12, 1007):
        found = backend.clipped_mean(frames, 53 / spread + change, 1, deviation=deviation)
        assert found.item() == np.float32(mean)


@pytest.mark.each_value(length=[SORTED], scale=[1e-42, 1e-25, 5e33])
@pytest.mark.parametrize("length", [SORTED, 14, BISECTED])
@pytest.mark.parametrize("scale", [1e-45, 1e-42, 1e-25, 1e-20, 1e-9, 1e12, 1e20, 5e33])
@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_huge_and_tiny_floats(backend, deviation, scale, length):
    frames = (noisy_frames((length, 1, 16), torch.float64) * scale).float()
    check_clipped_mean(backend, frames, 1.5, deviation=deviation)


@pytest.mark.each_value(sigma=[1e39])
@pytest.mark.parametrize("sigma", [1e-300, 1e-40, 1e38, 1e39, 1e300])
def test_a_sigma_beyond_float32(backend, sigma):
    frames = noisy_frames((SORTED, 1, 16), torch.float32)
    frames[:9, :, ::2] = 3
    frames[:, 0, 1] = 2.0**-70 * (1 + torch.arange(SORTED) * 2.0**-20)
    frames[0, 0, 1] = 1e14
    check_clipped_mean(backend, frames, sigma, deviation="mad")


def test_two_distances_that_are_only_just_equal(backend):
    """Those of the last two values count as equal if they differ by 2**-22 of their size."""
    rng = np.random.default_rng(0)
    centre, least = rng.uniform(0.001, 0.01, 96).astype("f4"), rng.uniform(1, 2, 96).astype("f4")
    near = centre + least
    far = centre - least * (1 + 2.0**-22 * rng.uniform(0.7, 1.3, 96))
    check_clipped_mean(backend, as_frames([centre, centre, centre, near, far]))


def test_a_sum_that_cancels_beyond_a_pair(backend):
    small = np.random.default_rng(0).uniform(1, 2, (2, 8))
    large = np.full(8, 2.0**40)
    rows = [-large, -small[0], small[1] * 2.0**-20, small[0], large]
    check_clipped_mean(backend, as_frames(rows), 100, deviation="std")


def test_equal_floats_are_their_own_mean(backend):
    frame = torch.from_numpy(np.random.default_rng(0).lognormal(0, 5, (1, 32)).astype("f4"))
    assert torch.equal(backend.clipped_mean(frame.expand(SORTED, 1, 32)), frame)


@pytest.mark.slow
def test_a_pixel_that_needs_float64_changes_no_neighbour(backend):
    frames = noisy_frames((40, 8, 32), torch.float32)
    before = backend.clipped_mean(frames)
    frames[0, :, 0] = 1e38
    assert torch.equal(backend.clipped_mean(frames)[:, 1:], before[:, 1:])


@pytest.mark.each_value(length=[2])
@pytest.mark.parametrize("length", [2, 34, BISECTED])
def test_medians_and_quantiles_at_the_limits_of_float32(backend, length):
    rng, shape = np.random.default_rng(0), (length, 1, 32)
    largest = rng.uniform(2e38, 3.4e38, shape) * rng.choice([-1, 1, 1], shape)
    frames = torch.from_numpy(np.hstack([largest, rng.integers(-9, 9, shape) * 2.0**-149])).float()
    check_median(backend, frames)
    for q in 0.3, 0.5, 0.9:
        check_quantile(backend, frames, q)

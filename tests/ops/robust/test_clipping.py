"""The deviations of `clipped_mean`, and data whose MAD is 0."""

import backends
import numpy as np
import pytest
import torch
from robust_oracle import check_clipped_mean, noisy_frames
from test_robust import BACKENDS, BISECTED, SORTED, random_mask, series

import torchframes

STREAMED, LONG_ON_THE_CPU = 1030, 4100  # lengths that do not fit in registers, or a sorting network


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    yield from backends.activate(request.param, monkeypatch)


def photons(shape, dtype="u2"):
    return torch.from_numpy(np.random.default_rng(0).poisson(0.5, shape).astype(dtype))


@pytest.mark.pairwise(length=[100])
@pytest.mark.parametrize("length", [25, 100])
def test_photon_counts_keep_their_mean(backend, length):
    frames = photons((length, 16, 16))
    assert backend.clipped_mean(frames).mean() == pytest.approx(frames.numpy().mean(), rel=0.01)
    assert backend.clipped_mean(frames).mean() == pytest.approx(0.5, rel=0.03)


@pytest.mark.each_value(dtype=["u1", "u2", "f4"])
@pytest.mark.each_value(backend=["cpu"], dtype=["u1", "u2", "f4"])
@pytest.mark.parametrize(
    ("step", "dtype"), [(1, "u1"), (16, "u2"), (1 / 255, "f4"), (1 / 255, "f2"), (1 / 255, "f8")]
)
def test_quantised_noise_keeps_its_mean_and_loses_its_outliers(backend, step, dtype):
    levels = np.random.default_rng(0).normal(10.3, 0.5, (100, 8, 16)).round()
    with_outlier = np.concatenate([levels, np.full((1, 8, 16), 250)])
    means = backend.clipped_mean(torch.from_numpy((with_outlier * step).astype(dtype))) / step
    assert means.mean() == pytest.approx(10.3, abs=0.05)
    np.testing.assert_allclose(means, levels.mean(0), atol=0.01)  # in every pixel


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [torch.int16, torch.float32], ids=str)
@pytest.mark.parametrize("copies", [1, 20])
def test_a_lone_outlier_is_no_step(backend, dtype, copies):
    for values in (10, 11, 9, 10), (10, 10, 10, 10):
        assert backend.clipped_mean(series(*values * copies, 1000, dtype=dtype)) == 10
    assert backend.clipped_mean(series(*[10] * 4 * copies, 900, 1000, dtype=dtype)) == 10


@pytest.mark.pairwise(backend=["cpu", "reference"])
@pytest.mark.each_value(backend=["triton"], copies=[1])
@pytest.mark.parametrize("copies", [1, 5])
def test_saturated_or_dropped_frames_are_no_step(backend, copies):
    def mean(background, other, dtype):
        return backend.clipped_mean(series(*[background] * 12 * copies, other, other, dtype=dtype))

    assert mean(100, 255, torch.uint8) == 100
    assert mean(200, 0, torch.uint8) == 200
    assert mean(1000, 65535, torch.uint16) == 1000
    assert mean(100, 118, torch.uint8) == 100
    assert mean(102, 119, torch.uint8) > 102  # 4-bit levels, stretched to 8 bits
    assert mean(0, 255, torch.uint8) == pytest.approx(510 / (12 * copies + 2))  # one-bit frames


def test_without_a_shared_distance_integers_step_by_one(backend):
    assert backend.clipped_mean(series(8, 8, 8, 12, dtype=torch.int16)) == 9
    assert backend.clipped_mean(series(8, 8, 8, 13, dtype=torch.int16)) == 8
    assert backend.clipped_mean(series(8, 8, 8, 9)) == 8


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["triton"], length=[SORTED, BISECTED, STREAMED])
@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("length", [4, SORTED, 40, BISECTED, STREAMED, LONG_ON_THE_CPU])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64], ids=str)
def test_mostly_equal_values_follow_the_rule(backend, length, dtype):
    rng, shape = np.random.default_rng(length), (length, 2, 16 if length < STREAMED else 4)
    offsets = rng.choice([-40, -6, -3, 3, 6, 7, 40, 90], shape) * (rng.random(shape) < 4 / length)
    frames = torch.from_numpy(100 + offsets).to(dtype)
    check_clipped_mean(backend, frames, mask=random_mask(shape))
    check_clipped_mean(backend, frames, 0.5, mask=random_mask(shape, 1))


@pytest.mark.each_value(backend=["reference"])
@pytest.mark.each_value(backend=["triton"], length=[SORTED, BISECTED])
@pytest.mark.pairwise(backend=["cpu"])
@pytest.mark.parametrize("length", [SORTED, BISECTED, STREAMED, LONG_ON_THE_CPU])
@pytest.mark.parametrize(("deviation", "stdfunc"), [("mad", "mad_std"), ("std", "std")])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float64], ids=str)
def test_named_deviations_equal_astropys(backend, length, deviation, stdfunc, dtype):
    sigma_clip = pytest.importorskip("astropy.stats").sigma_clip
    shape = length, 3, 16 if length < STREAMED else 2
    frames, mask = noisy_frames(shape, dtype), random_mask(shape)
    frames[:, 0] = photons(frames[:, 0].shape)
    data = np.ma.array(frames.numpy().astype("f8"), mask=~mask.numpy())
    for sigma, iterations in (3.0, 5), (1.7, 2):
        clipped = sigma_clip(data, sigma, maxiters=iterations, stdfunc=stdfunc, axis=0)
        means = backend.clipped_mean(frames, sigma, iterations, mask, deviation).numpy()
        expected = clipped.mean(0).filled(np.nan).astype(means.dtype)
        np.testing.assert_allclose(means, expected, rtol=1e-12 * (dtype == torch.float64))


@pytest.mark.parametrize("copies", [1, 5])
def test_values_exactly_sigma_deviations_away_stay(backend, copies):
    frames = series(*[7, 7, 7, 7, 12] * 3 * copies, dtype=torch.uint8)  # a deviation of 2
    assert backend.clipped_mean(frames, 2.5, deviation="std") == 8
    assert backend.clipped_mean(frames, 2.499, deviation="std") == 7


@pytest.mark.parametrize("length", [SORTED, BISECTED])
def test_a_standard_deviation_that_overflows_clips_nothing(backend, length):
    frames = series(*[0] * (length - 1), 1e200, dtype=torch.float64)
    assert backend.clipped_mean(frames, deviation="std").item() == pytest.approx(1e200 / length)


@pytest.mark.parametrize("deviation", [None, "mad", "std"])
def test_chunks_gradients_and_vmap_use_the_deviation(device, deviation):
    frames = photons((40, 4, 8), "f4").to(device).requires_grad_()
    means = torchframes.clipped_mean(frames, deviation=deviation)
    check = dict(deviation=deviation, memory_limit=4000, device=device)
    assert torch.equal(
        torchframes.chunked_clipped_mean(frames.detach().cpu(), **check), means.cpu()
    )
    (weights,) = torch.autograd.grad(means.sum(), frames)
    torch.testing.assert_close((weights * frames).sum(0), means)
    mapped = torch.vmap(lambda stack: torchframes.clipped_mean(stack, deviation=deviation))
    assert torch.equal(mapped(frames.detach()[None])[0], means)


@pytest.mark.parametrize("function", [torchframes.clipped_mean, torchframes.chunked_clipped_mean])
@pytest.mark.parametrize("deviation", ["mad_std", np.std, 1])
def test_an_unknown_deviation_is_refused(function, deviation):
    with pytest.raises(ValueError, match="deviation must be one of None, 'mad', 'std'"):
        function(torch.ones(3, 2, 2), deviation=deviation)

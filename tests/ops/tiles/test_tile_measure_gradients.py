"""The gradients of differences, sharpness, `valid` and `bayer`."""

import pytest
import torch
from oracle import random_frames
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torchframes as tf

FUNCTIONS = {
    "means": lambda x, _, **options: tf.tile_means(x, valid=(-1, 1.6), **options),
    "stats": lambda x, _, **options: torch.stack(tf.tile_stats(x, valid=(-1, 1.6), **options)[:4]),
    "differences": tf.tile_differences,
    "sharpness": lambda x, _, **options: tf.tile_sharpness(x, **options),
}


def leaf(shape, device="cpu", seed=0):
    return (random_frames(shape, torch.float64, seed) / 50).to(device).requires_grad_()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("options", [{"tile": (3, 4)}, {"grid": 1, "bayer": "gbrg"}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_against_finite_differences(device, name, options, masked):
    inputs = leaf((2, 6, 8), device), leaf((6, 1), device, seed=1)
    mask = (torch.arange(48, device=device).view(6, 8) % 7 != 0) if masked else None

    def call(frames, reference):
        return FUNCTIONS[name](frames, reference, mask=mask, **options)

    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, nondet_tol=1e-12)
    assert gradgradcheck(call, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.each_value(name=["sharpness"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_backward_equals_the_gradient_of_the_reference(device, name):
    frames, reference = (leaf(shape, device).float() for shape in [(2, 6, 8), (8,)])

    def loss(frames, reference):
        result = FUNCTIONS[name](frames, reference + 0.1, grid=(1, 2), bayer="bggr")
        return (result * torch.arange(4, device=device).view(4, 1, 1)).sum() + reference.sum()

    expected = torch.func.grad(loss, (0, 1))(frames, reference)
    found = torch.autograd.grad(loss(frames, reference), (frames, reference))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (2, 2), (5, 1)], ids=str)
def test_sharpness_of_the_smallest_frames(device, shape):
    assert gradcheck(lambda x: tf.tile_sharpness(x, 1), leaf(shape, device), nondet_tol=1e-12)


@pytest.mark.parametrize("how", ["backward", "forward", "func"])
def test_a_float_reference_of_integer_frames(device, how):
    frames = torch.tensor([[[0, 10, 5, 9]], [[0, 0, 5, 9]]], dtype=torch.uint8, device=device)
    reference = torch.full((4,), 5.0, device=device)

    def loss(reference):
        return tf.tile_differences(frames, reference, 1).sum()

    if how == "backward":
        (gradient,) = torch.autograd.grad(loss(reference.requires_grad_()), reference)
    elif how == "func":
        gradient = torch.func.grad(loss)(reference)
    else:
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(reference, way) for way in torch.eye(4, device=device)]
            gradient = torch.stack([forward_ad.unpack_dual(loss(x)).tangent for x in duals])
    assert gradient.tolist() == [0.5, 0, 0, -0.5]


@pytest.mark.each_value(name=["means", "differences"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_nan_in_an_unused_tile_leaves_the_gradient_finite(device, name):
    frames = leaf((4, 12), device).detach().float()
    frames[1, 10] = torch.nan
    result = FUNCTIONS[name](frames.requires_grad_(), frames.new_zeros(()), grid=(1, 2))
    result[..., 0].sum().backward()
    assert frames.grad.isfinite().all()
    assert frames.grad[:, :6].any()


def test_counts_and_shares_have_no_gradient():
    frames = torch.ones(4, 4, dtype=torch.uint8)
    reference = torch.zeros(4, requires_grad=True)
    assert not tf.tile_differences(frames, reference, 1, threshold=0.5).requires_grad
    counts = tf.tile_histograms(reference[None], 1, bins=2, range=(0, 1))
    assert (counts.tolist(), counts.requires_grad) == ([[[4, 0]]], False)


def test_valid_means_keep_the_frames():
    frames = torch.ones(4, 4, requires_grad=True) * 1
    means = tf.tile_means(frames, 2, valid=(0, 1))
    frames.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        means.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient_under_compile(device, name):
    torch.compiler.reset()
    inputs = leaf((2, 6, 8), device), leaf((6, 8), device, seed=1)

    def loss(frames, reference):
        return FUNCTIONS[name](frames, reference, grid=(1, 2), bayer="grbg").sum() + reference.sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    found, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss))
    torch.testing.assert_close(found, expected)

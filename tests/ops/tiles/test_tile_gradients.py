"""Every kind of differentiation gives the true derivative, or raises."""

import pytest
import torch
from oracle import random_frames
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torchframes

TILINGS = [{"grid": (2, 3)}, {"tile": (3, 4)}]


def stacked_stats(frames, **arguments):
    return torch.stack(torchframes.tile_stats(frames, **arguments)[:4])


def reference(frames):
    """The statistics of 2 by 2 tiles of 4 by 6 frames, in native torch."""
    tiles = frames.unflatten(-1, (2, 3)).unflatten(-3, (2, 2))
    dims = (-3, -1)
    std = tiles.std(dims, correction=0)
    return torch.stack([tiles.mean(dims), std, tiles.amin(dims), tiles.amax(dims)])


@pytest.mark.each_value
@pytest.mark.parametrize("function", [torchframes.tile_means, stacked_stats])
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_against_finite_differences(device, function, tiling, masked):
    frames = (random_frames((2, 5, 7), torch.float64) / 50).to(device).requires_grad_()
    arguments = dict(tiling)
    if masked:
        arguments["mask"] = (torch.arange(35).view(5, 7) % 6 != 0).to(device)
    if function is stacked_stats:
        arguments["correction"] = int(masked)

    def call(frames):
        return function(frames, **arguments)

    assert gradcheck(call, frames, check_forward_ad=True, check_batched_grad=True)
    # The gather's gradient adds with atomics on CUDA.
    assert gradgradcheck(call, frames, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.each_value(dtype=[torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_narrow_floats_and_ties_match_torch(device, dtype):
    frames = (random_frames((3, 4, 6)) % 4).to(device, dtype).requires_grad_()
    wide = frames.detach().double().requires_grad_()
    stacked_stats(frames, grid=2).sum().backward()
    reference(wide).sum().backward()
    torch.testing.assert_close(frames.grad, wide.grad.to(dtype))


@pytest.mark.parametrize("functional", [False, True])
def test_flat_and_empty_tiles_give_no_nan(device, functional):
    frames = torch.full((2, 6), 0.1, device=device)
    frames[:, 4:] = torch.nan
    mask = ~frames.isnan()

    def loss(frames):
        stats = torchframes.tile_stats(frames, grid=(1, 3), mask=mask)
        means = torchframes.tile_means(frames, grid=(1, 3), mask=mask)
        return (stats.mean + stats.std + means)[:, :2].sum()

    if functional:
        gradient = torch.func.grad(loss)(frames)
    else:
        (gradient,) = torch.autograd.grad(loss(frames.requires_grad_()), frames)
    assert gradient.tolist() == [[0.5] * 4 + [0] * 2] * 2


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).square().sum()),
        lambda f: torch.vmap(torch.func.grad(lambda x: f(x).square().sum())),
        lambda f: torch.func.grad(lambda x: torch.vmap(f)(x).square().sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.flip(0),))[1],
        lambda f: lambda x: torch.func.jvp(torch.vmap(f), (x,), (x.flip(0),))[1],
        lambda f: lambda x: torch.func.linearize(f, x)[1](x.flip(0)),
        # The op sees only the outer variable.
        lambda f: torch.func.jacrev(lambda x: torch.func.grad(lambda y: (f(x) * y).sum())(x.sum())),
        lambda f: torch.func.jacfwd(lambda x: torch.func.jacfwd(lambda y: f(x) * y)(x.sum())),
    ],
)
def test_torch_func(device, transform):
    frames = random_frames((2, 4, 6), torch.float64).to(device)
    ours = transform(lambda x: stacked_stats(x, grid=2))(frames)
    torch.testing.assert_close(ours, transform(reference)(frames))


def test_gradient_under_compile(device):
    frames = random_frames((2, 4, 6), torch.float32).to(device).requires_grad_()

    def loss(frames):
        return stacked_stats(frames, grid=2).sum() + torchframes.tile_means(frames, 2).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    expected = reference(frames).sum() + reference(frames)[0].sum()
    torch.testing.assert_close(
        torch.autograd.grad(compiled(frames), frames), torch.autograd.grad(expected, frames)
    )


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_forward_mode_under_compile(compiler):
    frames = random_frames((4, 6), torch.float64)

    def tangents(function, frames):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(frames, frames.flip(0))))
        return dual.tangent, torch.func.jvp(function, (frames,), (frames.flip(0),))[1]

    compiled = torch.compile(tangents, backend=compiler, fullgraph=True)
    ours = compiled(lambda x: stacked_stats(x, grid=2) + x[:2, :2], frames)
    torch.testing.assert_close(ours, tangents(lambda x: reference(x) + x[:2, :2], frames))


def test_a_masked_nan_stays_out_of_second_derivatives():
    frames = random_frames((4, 6), torch.float64)
    mask = torch.arange(24).view(4, 6) > 0

    def hessian(frames):
        return torch.autograd.functional.hessian(
            lambda x: stacked_stats(x, grid=2, mask=mask).square().sum(), frames
        )

    torch.testing.assert_close(hessian(frames.where(mask, torch.nan)), hessian(frames))


def test_means_do_not_keep_the_frames():
    leaf = torch.ones(4, 4, requires_grad=True)
    frames = leaf * 1
    means = torchframes.tile_means(frames, 2)
    frames.add_(1)
    means.sum().backward()
    assert leaf.grad.unique().tolist() == [0.25]


def test_out_refuses_gradients():
    frames, out = torch.ones(4, 4), torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="has no gradient"):
        torchframes.tile_means(frames.clone().requires_grad_(), 2, out=out)
    with pytest.raises(RuntimeError, match="has no gradient"):
        torchframes.tile_means(frames, 2, out=out.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no gradient"):
        torchframes.tile_means(forward_ad.make_dual(frames, frames), 2, out=out)
    assert not out.any()
    with torch.no_grad():
        assert torchframes.tile_means(frames.requires_grad_(), 2, out=out).all()


def test_out_spoils_a_graph_that_saved_it():
    weight, out = torch.ones(2, 2, requires_grad=True), torch.zeros(2, 2)
    loss = (weight * out).sum()
    torchframes.tile_means(torch.ones(4, 4), 2, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

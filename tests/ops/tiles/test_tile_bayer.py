"""`bayer=` on every tile function."""

import cv2
import oracle
import pytest
import tile_oracle
import torch
from oracle import random_frames

import torchframes

PATTERNS = ["rggb", "bggr", "grbg", "gbrg"]


@pytest.mark.each_value(backend=["cpu", "reference"], dtype=[torch.uint8], mask_shape=[None])
@pytest.mark.each_value(backend=["reference"])
@pytest.mark.parametrize("mask_shape", [None, (8, 24), (2, 8, 1), ()], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.half], ids=str)
@pytest.mark.parametrize("bayer", PATTERNS)
def test_every_function(backend, bayer, dtype, mask_shape):
    frames, reference = random_frames((2, 8, 24), dtype), random_frames(24, dtype, seed=2)
    mask = None if mask_shape is None else random_frames((1, *mask_shape), torch.bool, seed=3)[0]
    arguments = {"tile": (3, 5), "mask": mask, "bayer": bayer}
    tile_oracle.check_stats(backend, frames, **arguments)
    tile_oracle.check_histograms(backend, frames, bins=4, range=(0, 256), **arguments)
    tile_oracle.check_differences(backend, frames, reference, **arguments)
    tile_oracle.check_sharpness(backend, frames, **arguments)


@pytest.mark.parametrize("bayer", PATTERNS)
def test_the_colors_are_those_of_opencv(bayer):
    mosaic = torch.tensor([[10, 20], [30, 40]], dtype=torch.uint8).repeat(4, 4)
    rgb = cv2.cvtColor(mosaic.numpy(), getattr(cv2, f"COLOR_Bayer{bayer.upper()}2RGB"))
    red, green_by_red, _, blue = torchframes.tile_means(mosaic, 1, bayer=bayer).flatten().tolist()
    assert (red, blue) == (rgb[4, 4, 0], rgb[4, 4, 2])
    assert {red, green_by_red} in ({10, 20}, {30, 40})


@pytest.mark.each_value(backend=["cpu"])
@pytest.mark.parametrize("shape", [(2, 2), (0, 4, 6), (16, 8), (2, 3, 12, 6)], ids=str)
def test_small_mosaics_do_not_look_channels_last(backend, shape):
    frames = random_frames(shape)
    means = backend.tile_means(frames, 1, narrow=False, bayer="gbrg")
    oracle.assert_means(means, tile_oracle.tile_stats(frames, 1, bayer="gbrg")[0], frames)


@pytest.mark.parametrize("bayer", PATTERNS)
def test_out_is_filled_through_its_strides(device, bayer):
    frames, buffer = random_frames((2, 8, 12)), torch.full((2, 3, 2, 5), -1.0, device=device)
    out = buffer[..., :4].permute(0, 3, 2, 1)
    arguments = {"grid": (2, 3), "valid": (9, 240), "bayer": bayer}
    assert torchframes.tile_means(frames.to(device), out=out, **arguments) is out
    oracle.assert_means(out.cpu(), tile_oracle.tile_stats(frames, **arguments)[0], frames)
    assert buffer[..., 4].eq(-1).all()


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda x: x[8:10, :2], ValueError, r"shape \(2, 2\), but the result has \(4, 2, 2\)"),
        (lambda x: x[8:].view(2, 2, 2, 2), ValueError, r"out has the shape \(2, 2, 2, 2\)"),
        (lambda x: x[8:].view(4, 2, 2).view(torch.int32), TypeError, "the dtype torch.int32"),
        (lambda x: x[8:, :2].expand(4, 2, 2), ValueError, "out overlaps itself"),
        (lambda x: x[7:9].view(4, 2, 2), ValueError, "out shares memory with frames"),
        (lambda x: x[8:].view(4, 2, 2).requires_grad_(), RuntimeError, "has no gradient"),
    ],
)
def test_a_bad_out_is_left_as_it_was(device, view, error, message):
    buffer = torch.arange(80.0, device=device).view(10, 8)
    with pytest.raises(error, match=message):
        torchframes.tile_means(buffer[:8], grid=2, out=view(buffer), bayer="bggr")
    assert buffer.flatten().tolist() == list(range(80))

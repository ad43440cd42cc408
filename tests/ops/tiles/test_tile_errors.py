"""Bad input gets the same message everywhere, before anything is written."""

import re

import numpy as np
import pytest
import torch

import torchframes

# The frames' shape and dtype, the arguments (a tensor as its shape and dtype), and the error.
BAD_INPUT = {
    "one dimension": ((64,), torch.uint8, {}, ValueError, "(..., H, W), got (64,)"),
    "no dimension": ((), torch.uint8, {}, ValueError, "(..., H, W), got ()"),
    "no rows": ((2, 0, 8), torch.uint8, {"tile": 2}, ValueError, "frames are empty"),
    "no columns": ((0, 8, 0), torch.uint8, {"tile": 2}, ValueError, "frames are empty"),
    "zero grid": ((8, 8), torch.uint8, {"grid": 0}, ValueError, "grid must be a positive"),
    "negative grid": ((8, 8), torch.uint8, {"grid": (-3, 2)}, ValueError, "got (-3, 2)"),
    "negative tile": ((8, 8), torch.uint8, {"tile": (2, -2)}, ValueError, "got (2, -2)"),
    "long grid": ((8, 8), torch.uint8, {"grid": (1, 2, 3)}, ValueError, "got (1, 2, 3)"),
    "short tile": ((8, 8), torch.uint8, {"tile": [2]}, ValueError, "got (2,)"),
    "fine grid": ((8, 9), torch.uint8, {"grid": (9, 2)}, ValueError, "8 rows and 9 columns"),
    "fine grid, no frames": ((0, 8, 9), torch.uint8, {}, ValueError, "(32, 32) is finer"),
    "channels last": ((1080, 1920, 3), torch.uint8, {}, ValueError, 'layout="HWC"'),
    "grid and tile": ((8, 8), torch.uint8, {"grid": 2, "tile": 4}, ValueError, "got both"),
    "complex": ((32, 32), torch.complex64, {}, TypeError, "unsupported dtype torch.complex64"),
    "uint64": ((32, 32), torch.uint64, {}, TypeError, "unsupported dtype torch.uint64"),
    "mask shape": ((32, 32), torch.uint8, {"mask": ((32, 2), torch.bool)}, ValueError, "(32, 2)"),
    "mask rank": (
        (32, 32),
        torch.uint8,
        {"mask": ((2, 1, 1), torch.bool)},
        ValueError,
        "(2, 1, 1)",
    ),
    "mask dtype": ((32, 32), torch.uint8, {"mask": ((32,), torch.uint8)}, TypeError, "mask != 0"),
}
FUNCTIONS = [torchframes.tile_means, torchframes.tile_stats]


def build(name, device):
    shape, dtype, arguments, error, message = BAD_INPUT[name]
    arguments = dict(arguments)
    if "mask" in arguments:
        mask_shape, mask_dtype = arguments["mask"]
        arguments["mask"] = torch.ones(mask_shape, dtype=mask_dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device), arguments, error, re.escape(message)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", BAD_INPUT)
def test_message_on_every_device(device, function, name):
    messages = set()
    for place in device, "meta":
        frames, arguments, error, message = build(name, place)
        with pytest.raises(error, match=message) as raised:
            function(frames, **arguments)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.each_value
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BAD_INPUT)
def test_message_under_compile(name, dynamic):
    frames, arguments, _, message = build(name, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(torchframes.tile_means, backend="aot_eager", dynamic=dynamic)
    with pytest.raises(Exception, match=message):
        compiled(frames, **arguments)


@pytest.mark.parametrize("grid", [2.5, "32", True, (2, 2.0), (None, 2), torch.tensor(2.0)], ids=str)
def test_a_grid_that_is_no_integer(grid):
    with pytest.raises(TypeError, match="grid must be a positive pair of integers"):
        torchframes.tile_means(torch.ones(40, 40), grid)


@pytest.mark.parametrize("grid", [np.int64(2), np.array([2, 2]), torch.Size([2, 2])], ids=str)
def test_numpy_integers_are_integers(grid):
    assert torchframes.tile_means(torch.ones(4, 4), grid).shape == (2, 2)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_array_names_as_frames(function):
    with pytest.raises(TypeError, match=r"got ndarray; pass as_frames\(data\)"):
        function(np.ones((40, 40)))


def test_negative_correction(device):
    with pytest.raises(ValueError, match="correction must be 0 or more, got -1"):
        torchframes.tile_stats(torch.ones(32, 32, device=device), correction=-1)


@pytest.mark.parametrize("correction", [0.5, None, True, torch.tensor(True)], ids=str)
def test_a_correction_that_is_no_integer(correction):
    with pytest.raises(TypeError, match="correction must be an integer"):
        torchframes.tile_stats(torch.ones(32, 32), correction=correction)


@pytest.mark.parametrize("name", ["frames", "mask", "out"])
def test_sparse_tensors(name):
    dense = {"frames": torch.ones(32, 32), "mask": torch.ones(32) > 0, "out": torch.ones(32, 32)}
    with pytest.raises(TypeError, match=f"{name} must be dense"):
        torchframes.tile_means(**{**dense, name: dense[name].to_sparse()})


def test_too_many_tiles():
    with pytest.raises(ValueError, match="at most 1073741824 tiles"):
        torchframes.tile_means(torch.ones(1).expand(2**16, 2**16), tile=1)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mask_and_out_on_another_device(other):
    for here, there in ("cpu", other), (other, "cpu"):
        frames = torch.ones(32, 32, device=here)
        with pytest.raises(ValueError, match=f"mask is on {there}.* but the frames are on {here}"):
            torchframes.tile_stats(frames, mask=torch.ones(32, dtype=torch.bool, device=there))
        with pytest.raises(ValueError, match=f"out is on {there}.* but the frames are on {here}"):
            torchframes.tile_means(frames, out=torch.ones(32, 32, device=there))


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda buffer: buffer[8:, :3], ValueError, r"out has the shape \(2, 3\)"),
        (lambda buffer: buffer[None, 8:, :2], ValueError, r"out has the shape \(1, 2, 2\)"),
        (lambda buffer: buffer[8:, :2].view(torch.int32), TypeError, "the dtype torch.int32"),
        (lambda buffer: buffer[9, :2].expand(2, 2), ValueError, "out overlaps itself"),
        (lambda buffer: buffer[9, :3].unfold(0, 2, 1), ValueError, "out overlaps itself"),
        (lambda buffer: buffer[7:9, :2], ValueError, "out shares memory with frames"),
    ],
)
def test_a_bad_out_is_left_as_it_was(device, view, error, message):
    buffer = torch.arange(80.0, device=device).view(10, 8)
    with pytest.raises(error, match=message):
        torchframes.tile_means(buffer[:8], grid=2, out=view(buffer))
    assert buffer.flatten().tolist() == list(range(80))

"""`torchframes mode`, against NumPy and scikit-image."""

import io
import os
import sys
from collections import Counter

import mode_oracle
import numpy as np
import pytest
import torch
from processes import run_python
from test_cli import _in_an_empty_folder, run  # noqa: F401

import torchframes
from torchframes.cli.main import main

Image = pytest.importorskip("PIL.Image")
ImageSequence = pytest.importorskip("PIL.ImageSequence")


def labels(shape, dtype="uint8"):
    array = mode_oracle.random_labels(shape, getattr(torch, dtype)).numpy()
    np.save("in.npy", array)
    return array


def whole_colors(frames, radius, bitshift=0, min_count=1, ignore=None):
    """The mode filter of `(..., C, H, W)` frames, a pixel at a time."""
    pixels = np.moveaxis(frames, -3, -1).astype(np.int64)
    result, ignored = pixels.copy(), [ignore] * pixels.shape[-1]
    for *frame, row, col in np.ndindex(pixels.shape[:-1]):
        around = (slice(max(0, at - radius), at + radius + 1) for at in (row, col))
        window = pixels[(*frame, *around)].reshape(-1, len(ignored)).tolist()
        votes = Counter(
            tuple(value >> bitshift << bitshift for value in color)
            for color in window
            if color != ignored
        )
        if pixels[(*frame, row, col)].tolist() != ignored and max(votes.values()) >= min_count:
            result[(*frame, row, col)] = max(sorted(votes), key=votes.get)
    return np.moveaxis(result, -1, -3).astype(frames.dtype)


def read(name):
    if name.endswith(".npy"):
        return np.load(name)
    if name.endswith(".tif"):
        return pytest.importorskip("tifffile").imread(name)
    with pytest.importorskip("astropy.io.fits").open(name) as units:
        units.verify("exception")
        return units[0].data.astype(units[0].data.dtype.newbyteorder("="))


@pytest.mark.pairwise(dtype=["uint8", "uint16"])
@pytest.mark.parametrize("name", ["o.npy", "o.tif", "o.fits"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "uint32", "int64"])
def test_labels_are_exact_in_every_format(device, name, dtype, capsys):
    pytest.importorskip({"o.tif": "tifffile", "o.fits": "astropy"}.get(name, "numpy"))
    frames = labels((5, 6, 7), dtype)
    run("mode", "in.npy", "--radius=1", "--device", device, "--memory-limit=700", "-o", name)
    expected = mode_oracle.mode_filter(frames, 1)
    expected = expected.astype("u1") if dtype == "bool" and name != "o.npy" else expected
    np.testing.assert_array_equal(read(name), expected, strict=True)
    assert np.array_equal(torch.stack(list(torchframes.open_frames(name))), expected)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["o.npy", "o.tif", "o.fits"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((6, 7), "HW"), ((3, 6, 7), "CHW"), ((4, 3, 6, 7), "CHW"), ((4, 2, 6, 3), "CHW")],
)
def test_the_shape_is_the_inputs(name, shape, layout):
    pytest.importorskip({"o.tif": "tifffile", "o.fits": "astropy"}.get(name, "numpy"))
    frames = labels(shape)
    run("mode", "in.npy", "--layout", layout, "--radius=1", "-o", name)
    oracle = whole_colors if shape[-3:-2] == (3,) else mode_oracle.mode_filter
    np.testing.assert_array_equal(read(name), oracle(frames, 1), strict=True)


@pytest.mark.each_value(dtype=["uint8", "int8", "uint16"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int16", "int64"])
@pytest.mark.parametrize("channels", [3, 4])
def test_whole_colors_vote(device, dtype, channels, capsys):
    random = np.random.default_rng(0)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (0, 2**16 - 1) if dtype == "int64" else (low, high)
    colors = random.integers(low, high, (6, channels), endpoint=True)
    colors[0], colors[1], colors[2] = high, low, colors[3] ^ 1
    pixels = colors.astype(dtype)[random.integers(0, 6, (2, 7, 9))]
    np.save("in.npy", pixels)
    frames, shift = np.moveaxis(pixels, -1, 1), 2 * (dtype != "bool")
    command = f"mode in.npy --layout HWC --radius 1 --device {device}"
    for flags, settings in [
        ("", ()),
        (f"--bitshift {shift} --min-count 3 --ignore {high}", (shift, 3, high)),
    ]:
        run(*f"{command} {flags} -o o.npy --overwrite".split())
        expected = whole_colors(frames, 1, *settings)
        np.testing.assert_array_equal(np.load("o.npy"), expected, strict=True)
        run(*f"{command} {flags}".split())
        assert f"changed  {(expected != frames).any(1).sum()} of 126 " in capsys.readouterr().out


def test_colors_too_wide_to_vote_are_refused(capsys):
    np.save("in.npy", np.full((5, 6, 3), 2**21))
    assert main(["mode", "in.npy", "--layout=HWC", "--radius=1"]) == 1
    assert "from 0 to 2,097,151; filter one channel at a time" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["mode --radius 1", "stack --stat max"])
def test_three_slices_stay_three_gray_pages(command):
    tifffile, frames = pytest.importorskip("tifffile"), labels((2, 3, 6, 7))
    tifffile.imwrite("in.tif", frames, imagej=True, metadata={"axes": "TZYX"})
    run(*command.split(), "in.tif", "--axis", "T", "-o", "o.tif")
    expected = mode_oracle.mode_filter(frames, 1) if "mode" in command else frames.max(0)
    with Image.open("o.tif") as found:
        pages = [np.asarray(page) for page in ImageSequence.Iterator(found)]
    np.testing.assert_array_equal(pages, expected.reshape(-1, 6, 7))


@pytest.mark.parametrize("name", ["o.tif", "o.fits"])
@pytest.mark.parametrize(("shape", "layout"), [((3, 6, 7), "HW"), ((2, 3, 6, 7), "CHW")])
def test_three_frames_or_colors_read_back_as_they_were(name, shape, layout):
    pytest.importorskip({"o.tif": "tifffile", "o.fits": "astropy"}[name])
    frames = labels(shape)
    run("mode", "in.npy", "--layout", layout, "--radius=0", "-o", name)
    np.testing.assert_array_equal(torch.stack(list(torchframes.open_frames(name))), frames)


def test_settings_and_summary(device, capsys):
    frames = labels((4, 9, 8), "int8")
    flags = f"in.npy --radius 2 --bitshift 3 --min-count 6 --ignore -128 --device {device}".split()
    expected = mode_oracle.mode_filter(frames, 2, 3, 6, -128)
    run("mode", *flags, "-o", "o.npy")
    np.testing.assert_array_equal(np.load("o.npy"), expected)
    run("mode", *flags, "--memory-limit=200")
    printed = capsys.readouterr().out
    assert f"changed  {(expected != frames).sum()} of 288 pixels" in printed
    assert "frames   4 of 9x8 int8" in printed


def test_a_pipe(monkeypatch):
    pytest.importorskip("tifffile")
    frames = labels((40, 6, 7))
    for name in "o.tif", "o.png":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frames.tobytes())))
        status = main(f"mode - --width 7 --height 6 --radius 1 -o {name}".split())
        assert status == (name == "o.png")
    np.testing.assert_array_equal(read("o.tif"), mode_oracle.mode_filter(frames, 1))
    assert sorted(os.listdir()) == ["in.npy", "o.tif"]


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16", "LA", "RGB", "RGBA"])
def test_a_png_keeps_its_values_and_palette(mode):
    dtype, channels = {"1": "bool", "I;16": "uint16"}.get(mode, "uint8"), len(mode) * mode.isalpha()
    planes = labels((max(1, channels), 9, 8), dtype)
    image = Image.fromarray(np.moveaxis(planes, 0, -1).squeeze())
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
        image.info["transparency"] = 0
    image.save("in.png")
    run("mode", "in.png", "--radius=1", "-o", "o.png")
    with Image.open("o.png") as found:
        assert (found.mode, found.getpalette(), found.info) == (
            mode,
            image.getpalette(),
            image.info,
        )
        expected = np.moveaxis(whole_colors(planes, 1), 0, -1).squeeze()
        np.testing.assert_array_equal(np.asarray(found), expected)


def test_a_png_takes_wide_labels_only_if_they_fit(capsys):
    np.save("in.npy", np.full((4, 4), 65535))
    run("mode", "in.npy", "--radius=1", "-o", "o.png")
    np.save("in.npy", np.full((4, 4), 65536))
    assert main(["mode", "in.npy", "--radius=1", "-o", "o.png", "--overwrite"]) == 1
    assert "o.png: a PNG of these frames holds values from 0 to 65535" in capsys.readouterr().err
    assert (np.asarray(Image.open("o.png")) == 65535).all()


@pytest.mark.slow
def test_a_real_mask_is_scikit_images(device, shared_data):
    from skimage.filters.rank import modal

    tifffile, path = pytest.importorskip("tifffile"), shared_data("stardist_mask2d.tif")
    run("mode", path, "--radius=4", "--device", device, "-o", "o.tif")
    expected = modal(tifffile.imread(path).astype("u1"), np.ones((9, 9), "u1")).astype("u2")
    np.testing.assert_array_equal(read("o.tif"), expected, strict=True)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_frames(device):
    pytest.importorskip("tifffile")
    code = """
import sys, peaks
from torchframes.cli.main import main
open("in.raw", "wb").truncate(2**28)
for count in 4, 32, 256:
    flags = f"--width 1024 --height 1024 --stop {count} --memory-limit 8M --device {sys.argv[1]}"
    flags += " --overwrite"
    assert peaks.print_peak("cpu", main, f"mode in.raw --radius 1 {flags} -o o.tif".split()) == 0
"""
    _, short, long = map(int, run_python(code, device).split())
    assert long <= short + 2**25
    os.remove("o.tif")

"""The commands read folders, palettes and colour files as meant, and write what viewers open."""

import os

import numpy as np
import pytest
from test_cli import _in_an_empty_folder, run  # noqa: F401

import torchframes
from torchframes.cli.main import main

Image = pytest.importorskip("PIL.Image")
fits = pytest.importorskip("astropy.io.fits")
tifffile = pytest.importorskip("tifffile")


def result(command):
    run(*command.split(), "-o", "o.npy", "--overwrite")
    return np.load("o.npy")


def test_an_unnumbered_file_of_a_folder_counts():
    os.mkdir("darks")
    for name, value in {"dark": 0, "dark (2)": 10, "dark (3)": 20}.items():
        Image.new("L", (6, 5), value).save(f"darks/{name}.png")
    assert (result("stack darks") == 10).all()


def test_compressed_and_plain_fits_files_of_a_folder_count():
    os.mkdir("night")
    for number in range(5):
        frame = np.full((5, 6), 2**number, np.int16)
        if number < 3:
            fits.CompImageHDU(frame).writeto(f"night/{number}.fits.fz")
        else:
            fits.writeto(f"night/{number}.fits", frame)
    assert (result("stack night --stat sum") == 31).all()


@pytest.mark.parametrize("name", ["in.png", "in.gif", "in.bmp"])
def test_tiles_and_stack_use_a_palettes_colors_and_mode_its_indices(name):
    indices = np.ones((8, 8), np.uint8)
    indices[0] = 0
    image = Image.fromarray(indices)
    image.putpalette([250] * 3 + [200] * 3)
    image.save(name)
    assert result(f"tiles {name} --grid 1").item() == 206.25
    assert result(f"tiles {name} --grid 1 --palette indices").item() == 0.875
    np.testing.assert_array_equal(result(f"stack {name}"), np.where(indices, 200, 250))
    np.testing.assert_array_equal(result(f"mode {name} --radius 0"), indices)
    for palette in "colors", "indices":
        run("mode", name, "--radius=0", "--palette", palette, "-o", f"{palette}.png")
        with Image.open(f"{palette}.png") as found:
            np.testing.assert_array_equal(found.convert("L"), np.where(indices, 200, 250))
    run("info", name)


def test_a_palette_video(capsys):
    av, random = pytest.importorskip("av"), np.random.default_rng(0)
    indices = random.integers(0, 256, (2, 8, 16), np.uint8)
    # ARGB: plain grey in the first frame, and colours in the second.
    palettes = np.stack([np.arange(1024).reshape(256, 4) // 4, random.integers(0, 256, (256, 4))])
    palettes[..., 0] = 255
    with av.open("in.mov", "w") as video:
        stream = video.add_stream("png", 25, width=16, height=8, pix_fmt="pal8")
        for frame in zip(indices, palettes.astype(np.uint8), strict=True):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "pal8")))
        video.mux(stream.encode())
    colors = np.stack([palettes[t, indices[t], 1:] for t in range(2)]).astype(np.uint8)
    luma = np.stack([Image.fromarray(frame).convert("L") for frame in colors])

    frames = iter(torchframes.open_frames("in.mov"))
    np.testing.assert_array_equal(next(frames), indices[0])
    with pytest.raises(ValueError, match='palette="colors"'):
        next(frames)
    np.testing.assert_array_equal(result("tiles in.mov --tile 1"), luma)
    np.testing.assert_array_equal(result("mode in.mov --radius 0"), indices)
    rgb = result("mode in.mov --radius 0 --color rgb")
    np.testing.assert_array_equal(rgb, np.moveaxis(colors, -1, 1))
    assert main(["info", "in.mov", "--color=rgb", "--palette=indices"]) == 1
    assert "--color rgb and --palette indices conflict" in capsys.readouterr().err


def test_rgb_fits_files_keep_their_three_planes(capsys):
    planes = np.broadcast_to(np.array([1000, 500, 200], np.uint16)[:, None, None], (3, 16, 16))
    os.mkdir("rgb")
    names = [f"rgb/{number}.fits" for number in range(4)]
    for name in names:
        fits.writeto(name, planes)
    for source in names, ["rgb"]:
        assert main(["stack", *source]) == 1
        assert "pass --layout CHW if they are red, green and blue" in capsys.readouterr().err
    run("stack", *names, "--layout", "CHW", "-o", "o.fits")
    np.testing.assert_array_equal(fits.getdata("o.fits"), planes)
    run("stack", "o.fits", "o.fits", "-o", "o.tif")  # our own file says that it is RGB
    with tifffile.TiffFile("o.tif") as found:
        assert found.pages[0].photometric == tifffile.PHOTOMETRIC.RGB
        np.testing.assert_array_equal(found.asarray(), planes)


@pytest.mark.parametrize(
    ("value", "dtype", "stored"),
    [
        (255, "uint8", "uint16"),
        (65535, "uint16", "int32"),
        (-7, "int16", "int32"),
        (2**31, "uint32", "float32"),
        (2**25 + 1, "uint32", "int32"),
        (2**31 + 1, "uint32", "float64"),
        (0.25, "float64", "float32"),
        (np.nan, "float64", "float32"),
        (0.1, "float64", "float64"),
    ],
)
def test_a_sum_gets_a_common_type_that_holds_it_exactly(value, dtype, stored):
    np.save("in.npy", np.full((2, 5, 6), value, dtype))
    for name, read in ("o.tif", tifffile.imread), ("o.fits", fits.getdata):
        run("stack", "in.npy", "--stat", "sum", "-o", name)
        assert read(name).dtype.name == stored
        np.testing.assert_equal(read(name)[4, 5].item(), 2 * value)
    assert result("stack in.npy --stat sum").itemsize == 8
    if "64" not in stored:
        with Image.open("o.tif") as found:
            np.testing.assert_equal(found.getpixel((5, 4)), 2 * value)


SAVERS = {
    "in.npy": np.save,
    "in.fits": fits.writeto,
    "in.tif": lambda name, data: tifffile.imwrite(name, data, photometric="minisblack"),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("last", [1, 2, 3])
def test_a_short_last_axis_needs_a_layout(name, last, capsys):
    if (name, last) == ("in.tif", 1):
        pytest.skip("tifffile stores this as one grey page")
    data = np.random.default_rng(0).integers(0, 9, (6, 8, last), np.uint8)
    SAVERS[name](name, data)
    for command in "tiles --grid 1", "stack", "mode --radius 1":
        assert main([*command.split(), name]) == 1
        assert "--layout HWC" in capsys.readouterr().err
    found = result(f"tiles {name} --grid 1 --layout HWC")
    np.testing.assert_allclose(found.ravel(), data.mean((0, 1)), 1e-6)
    found = result(f"tiles {name} --grid 1 --layout HW")
    np.testing.assert_allclose(found.ravel(), data.mean((1, 2)), 1e-6)


@pytest.mark.parametrize("source", ["in.png", "in.raw --width 3 --height 8", "in.npy --layout HW"])
def test_frames_that_really_are_narrow(device, source):
    frame = np.random.default_rng(0).integers(0, 9, (8, 3), np.uint8)
    Image.fromarray(frame).save("in.png")
    np.save("in.npy", [frame, frame])
    frame.tofile("in.raw")
    for command in [
        *(f"tiles --tile 1 --stat {stat}" for stat in ("mean", "min", "max")),
        *(f"stack --align --stat {stat}" for stat in ("mean", "median", "clipped-mean")),
        "mode --radius 0",
    ]:
        assert (result(f"{command} {source} --device {device}") == frame).all(), command
    assert not result(f"tiles --tile 1 --stat std {source} --device {device}").any()

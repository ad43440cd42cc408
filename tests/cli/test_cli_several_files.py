"""Several inputs as one recording, --skip-damaged, and what a file says of its pixels."""

from pathlib import Path

import numpy as np
import pytest
import videos
from astropy.io import fits
from test_cli import _in_an_empty_folder, run, saved, tiles_of  # noqa: F401

from torchframes.cli.main import main


def cut(name):
    Path(name).write_bytes(Path(name).read_bytes()[:-1])


def test_several_files_are_one_recording():
    frames = np.concatenate([saved(name="b.npy"), saved((2, 33, 50), name="a.npy")])
    run("tiles", "b.npy", "a.npy", "--grid=2", "--start=5", "--device=cpu", "-o", "o.npy")
    np.testing.assert_allclose(np.load("o.npy"), tiles_of(frames[5:], "mean", (2, 2)), 1e-6)
    assert main(["tiles", "b.npy", "a.npy", "-o", "a.npy", "--overwrite"]) == 1


@pytest.mark.parametrize("command", ["tiles", "regions --labels l.npy", "mode --radius 1", "stack"])
def test_damage_is_skipped_on_request_and_named(capsys, command):
    np.save("a.npy", saved()[:6])
    np.save("l.npy", np.ones((33, 50), "u1"))
    cut("in.npy")
    Path("empty.npy").touch()
    words = [*command.split(), "--device=cpu"]
    assert main([*words, "in.npy"]) == 1
    run(*words, "a.npy", "a.npy", "-o", "expected.npy")
    capsys.readouterr()
    run(*words, "empty.npy", "in.npy", "a.npy", "--skip-damaged", "-o", "o.npy")
    np.testing.assert_array_equal(np.load("o.npy"), np.load("expected.npy"))
    first, second = capsys.readouterr().err.splitlines()
    assert all(word in first for word in ("left out", "empty.npy", "the file is empty"))
    assert all(word in second for word in ("left out", "in.npy", "from 6 on: truncated"))


def test_info_shows_a_cut_and_a_depth(capsys):
    saved()
    cut("in.npy")
    run("info", "in.npy")
    assert "after frame 5 (truncated" in capsys.readouterr().out
    videos.write(Path("in.mp4"), videos.scenes(6, 16, 16), **videos.KINDS["first.mp4"])
    run("info", "in.mp4")
    assert "cut" not in capsys.readouterr().out
    cut("in.mp4")
    run("info", "in.mp4")
    assert "the last frame is cut" in capsys.readouterr().out
    Path("in.raw").write_bytes(bytes(10))
    run("info", "in.raw", "--width=4", "--height=2", "--packing=mipi10")
    assert "bit depth 10" in " ".join(capsys.readouterr().out.split())


def test_a_mosaic_is_shown_and_not_contradicted_silently(capsys):
    fits.writeto("in.fits", np.zeros((8, 8), "u1"), fits.Header({"BAYERPAT": "GRBG"}))
    run("info", "in.fits")
    assert "mosaic grbg" in " ".join(capsys.readouterr().out.split())
    for pattern in "grbg", "rggb":
        run("tiles", "in.fits", "--grid=1", "--device=cpu", "--bayer", pattern)
    note = "torchframes: in.fits: its mosaic is grbg, but --bayer rggb is used\n"
    assert capsys.readouterr().err == note

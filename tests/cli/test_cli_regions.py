"""`torchframes regions`, against SciPy."""

import os
from pathlib import Path

import numpy as np
import pytest
from test_cli import _in_an_empty_folder, read_csv, read_png, run, saved  # noqa: F401
from test_cli_measures import pipe, result

from torchframes.cli import pixel_masks
from torchframes.cli.main import main
from torchframes.cli.traces import Traces

ndimage = pytest.importorskip("scipy.ndimage")
SCIPY = {"mean": "mean", "std": "standard_deviation", "min": "minimum", "max": "maximum"}
LABELS = np.random.default_rng(1).choice([0, 1, 7, 65535], (33, 50)).astype(np.uint16)


@np.errstate(invalid="ignore")
def oracle(frames, labels=LABELS, stat="mean"):
    labels, measure = labels.astype(np.int64), getattr(ndimage, SCIPY[stat])
    planes = frames.reshape(-1, *labels.shape).astype(np.float64)
    traces = [measure(plane, labels, np.unique(labels[labels > 0])) for plane in planes]
    return np.reshape(traces, (*frames.shape[:-2], -1))


@pytest.fixture
def frames(_in_an_empty_folder):  # noqa: F811
    np.save("labels.npy", LABELS)
    return saved(dtype="uint16")


@pytest.mark.parametrize("stat", SCIPY)
def test_traces(frames, device, stat):
    found = result(
        f"regions in.npy --labels labels.npy --stat {stat} --device {device}", "--memory-limit=30k"
    )
    np.testing.assert_allclose(found, oracle(frames, stat=stat), rtol=1e-6)


def test_a_column_for_each_label_that_occurs(frames, monkeypatch, capsys):
    pipe(monkeypatch, frames.tobytes() + b"cut")
    raw = "- --width 50 --height 33 --dtype uint16 --rate 10 --step 2"
    assert main(f"regions {raw} --labels labels.npy -o o.csv".split()) == 1
    assert "the result of 4 whole frames was kept" in capsys.readouterr().err
    assert list(read_csv("o.csv")[0]) == ["frame", "time", "label_1", "label_7", "label_65535"]
    expected = np.c_[0:7:2, np.r_[0:7:2] / 10, oracle(frames[::2])]
    np.testing.assert_allclose(np.loadtxt("o.csv", delimiter=",", skiprows=1), expected, rtol=1e-6)


def test_channels_have_lines_of_their_own(frames):
    frames = saved((4, 2, 33, 50), "uint16")
    command = "regions in.npy --axis 0 --labels labels.npy"
    np.testing.assert_allclose(found := result(command), oracle(frames), rtol=1e-6)
    run(*command.split(), "-o", "o.csv")
    lines = [
        (int(n["frame"]), int(n["channel"]), np.float32(n["label_7"])) for n in read_csv("o.csv")
    ]
    assert lines == [(*place, found[(*place, 1)]) for place in np.ndindex(4, 2)]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.astype(">f4"),
        LABELS > 1,
        LABELS.astype(np.int16),
        LABELS[None].astype(np.uint64) << 40,
    ],
    ids=["whole floats", "a mask", "negative", "huge"],
)
def test_labels_of_other_types(frames, labels):
    np.save("labels.npy", labels)
    expected = oracle(frames, labels.reshape(33, 50))
    np.testing.assert_allclose(result("regions in.npy --labels labels.npy"), expected, rtol=1e-6)


def test_a_palette_gives_its_indices(frames):
    image = pytest.importorskip("PIL.Image").fromarray((LABELS % 256).astype(np.uint8))
    image.putpalette([200, 10, 30] * 256)  # all labels look alike
    image.save("labels.png")
    run("regions", "in.npy", "--labels", "labels.png", "-o", "o.csv")
    found = [float(line["label_255"]) for line in read_csv("o.csv")]
    np.testing.assert_allclose(found, oracle(frames)[:, 2], rtol=1e-6)


def test_the_summary(frames, capsys):
    run("regions", "in.npy", "--labels", "labels.npy", "--stat", "min")
    printed, trace = capsys.readouterr().out, oracle(frames, stat="min")[:, 1]
    row = next(line.split() for line in printed.splitlines() if line.split()[:1] == ["7"])
    expected = [7, (LABELS == 7).sum(), trace.mean(), trace.min(), trace.max()]
    np.testing.assert_allclose(list(map(float, row)), expected, rtol=1e-5)
    assert "the min of 3 regions" in printed
    assert "left out" not in printed


def test_the_summary_counts_what_it_leaves_out(frames, capsys):
    frames = frames.astype(np.float32)
    frames[1:3, LABELS == 7] = np.nan
    np.save("in.npy", frames)
    run("regions", "in.npy", "--labels", "labels.npy", "--memory-limit=30k")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["not", "finite", "2", "of", "21"] in [line[:5] for line in lines]
    rows = {line[0]: line for line in lines if line}
    assert [rows[label][-1] for label in ("1", "7", "65535")] == ["0", "2", "0"]
    assert float(rows["7"][2]) == pytest.approx(np.nanmean(oracle(frames)[:, 1]), rel=1e-5)


@pytest.mark.parametrize("stat", SCIPY)
@pytest.mark.parametrize("flags", ["--ignore 63", "--valid :62", "--valid 3: --ignore 63"])
def test_pixels_can_be_left_out(frames, device, stat, flags, monkeypatch):
    frames = frames % 64
    frames[2, LABELS == 7] = 63
    np.save("in.npy", frames)
    monkeypatch.setattr(pixel_masks, "MASKED_PIXELS", 2 * LABELS.size)
    found = result(f"regions in.npy --labels labels.npy --stat {stat} {flags} --device {device}")
    counts = (frames != 63) & ((frames >= 3) | ("3:" not in flags))
    expected = np.full((len(frames), 3), np.nan)
    for frame, region in np.ndindex(expected.shape):
        if (own := frames[frame, counts[frame] & ([1, 7, 65535][region] == LABELS)]).size:
            expected[frame, region] = getattr(own, stat)()
    assert np.isnan(expected).sum() == 1
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.each_value(count=[2, 40], stop=[7])
@pytest.mark.parametrize("count", [1, 2, 12, 40])
@pytest.mark.parametrize("stop", [1, 7])
@pytest.mark.filterwarnings("error")
def test_the_plot(frames, count, stop):
    np.save("labels.npy", np.arange(33 * 50).reshape(33, 50) % count + 1)
    run("regions", "in.npy", "--labels", "labels.npy", "--stop", stop, "-o", "o.png")
    colors = read_png("o.png")[..., :3].astype(int)
    assert (np.ptp(colors, axis=-1) > 50).sum() > 10  # more than black axes and text


@pytest.mark.parametrize("most", [1, 5, 200])
def test_traces_merge_runs_of_frames(most):
    values, kept = np.random.default_rng(0).random((96, 3)), Traces(most)
    for part in np.split(np.arange(96), [1, 2, 9, 70, 71]):
        kept.add(part, part / 10, values[part])
    curves = kept.curves()
    runs = values.reshape({1: 1, 5: 3, 200: 96}[most], -1, 3)
    np.testing.assert_allclose(curves[2:], [runs.mean(1), runs.min(1), runs.max(1)])


def test_real_files(shared_data):
    tifffile, movie = pytest.importorskip("tifffile"), shared_data("sima_example.tif")
    labels = tifffile.imread(shared_data("stardist_mask2d.tif"))[100:228, 100:356]
    tifffile.imwrite("cells.tif", labels)
    found = result("regions --labels cells.tif", movie)
    np.testing.assert_allclose(found, oracle(tifffile.imread(movie), labels), rtol=1e-6)


COLOR = np.zeros((33, 50, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "labels", "line"),
    [
        ("l.npy", LABELS.T, "1 image of 50x33, but the labels must be one image of 33x50"),
        ("l.npy", [LABELS] * 7, "7 images of 33x50, but the labels must be one image"),
        ("l.npy", LABELS / 2, "must be whole numbers, but it holds 0.5"),
        ("l.npy", np.where(LABELS, LABELS, np.nan), "but it holds nan"),
        ("l.npy", LABELS * 1j, "must be whole numbers"),
        ("l.npy", LABELS * 0, "it has no regions"),
        ("l.npy", COLOR, "(0: 33, 1: 50, 2: 3); save the labels as one grey"),
        ("l.png", COLOR, "it is a colour picture"),
        ("l.jpg", COLOR[..., 0], "JPEG changes values"),
        ("-", None, "raw frames have no header; save the labels as"),
        ("missing.tif", None, "missing.tif: No such file"),
        ("o.npy", LABELS, "o.npy: it is an input"),
    ],
)
def test_labels_that_are_refused(frames, name, labels, line, capsys):
    if name.endswith(".npy"):
        np.save(name, labels)
    elif labels is not None:
        pytest.importorskip("PIL.Image").fromarray(labels).save(name)
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    assert main(["regions", "in.npy", "--labels", name, "-o", "o.npy", "--overwrite"]) == 1
    assert line in capsys.readouterr().err
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before

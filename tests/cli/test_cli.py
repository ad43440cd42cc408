"""The commands' results, against NumPy."""

import csv
import io
import itertools
import os
import sys

import numpy as np
import pytest

import torchframes
from torchframes.cli import inputs, mode, running, tile_summary, tiles, traces, values
from torchframes.cli.main import main
from torchframes.core.packings import PACKINGS
from torchframes.core.pixel_formats import PIXEL_FORMATS
from torchframes.io import opening, raw
from torchframes.io.writers.frames import ENCODERS
from torchframes.ops.mode.mode_filter import MAX_RADIUS
from torchframes.ops.tiles.tiling import DEFAULT_GRID


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def saved(shape=(7, 33, 50), dtype="uint8", name="in.npy"):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        frames = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    else:
        frames = random.random(shape)
        frames = frames > 0.5 if dtype == "bool" else frames.astype(dtype)
    np.save(name, frames)
    return frames


def wide(frames):
    return frames.astype(np.float64 if frames.dtype.kind == "f" else np.int64)


def tiles_of(frames, stat, grid):
    rows, cols = (np.arange(n + 1) * s // n for n, s in zip(grid, frames.shape[-2:], strict=True))
    found = [
        getattr(wide(frames[..., top:bottom, left:right]), stat)((-2, -1))
        for top, bottom in itertools.pairwise(rows)
        for left, right in itertools.pairwise(cols)
    ]
    return np.stack(found, -1).reshape(*frames.shape[:-2], *grid)


def read_csv(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def read_png(name):
    return np.asarray(pytest.importorskip("PIL.Image").open(name))


@pytest.mark.parametrize("stat", ["mean", "std", "min", "max"])
@pytest.mark.parametrize("limit", [[], ["--memory-limit", "30k"]])
def test_tiles(device, stat, limit, capsys):
    frames = saved(dtype="uint16")
    run("tiles", "in.npy", "--grid=3x4", "--stat", stat, "--device", device, *limit, "-o", "o.npy")
    np.testing.assert_allclose(np.load("o.npy"), tiles_of(frames, stat, (3, 4)), rtol=1e-6)
    assert capsys.readouterr() == ("", "")
    assert sorted(os.listdir()) == ["in.npy", "o.npy"]


def test_tiles_of_a_size_and_the_default_grid(device):
    frames = saved((2, 32, 64))
    run("tiles", "in.npy", "--tile", "8x32", "--device", device, "-o", "size.npy")
    run("tiles", "in.npy", "--device", device, "-o", "default.npy")
    np.testing.assert_array_equal(np.load("size.npy"), tiles_of(frames, "mean", (4, 2)))
    np.testing.assert_array_equal(np.load("default.npy"), tiles_of(frames, "mean", (32, 32)))


@pytest.mark.each_value(dtype=["uint8", "float64", "uint16"])
@pytest.mark.parametrize(
    ("dtype", "stat"), [("uint8", "mean"), ("float64", "mean"), ("uint16", "max"), ("bool", "min")]
)
def test_csv_values_round_trip(device, dtype, stat):
    saved(dtype=dtype)
    for name in "o.npy", "o.csv":
        run("tiles", "in.npy", "--grid=2x3", "--stat", stat, "--device", device, "-o", name)
    expected, lines = np.load("o.npy"), read_csv("o.csv")
    assert list(lines[0]) == ["frame", "time", "row", "col", "value"]
    assert {line["time"] for line in lines} == {""}
    places = [tuple(int(line[key]) for key in ("frame", "row", "col")) for line in lines]
    assert places == list(np.ndindex(expected.shape))
    found = np.array([float(line["value"]) for line in lines]).astype(expected.dtype)
    np.testing.assert_array_equal(found, expected.ravel())


@pytest.mark.parametrize("name", ["in.raw", "-"])
def test_raw_channels_keep_their_frame_numbers_and_times(device, name, monkeypatch):
    frames = saved((41, 6, 8, 3))
    frames.tofile("in.raw")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(frames.tobytes())))
    flags = "--width 8 --height 6 --channels 3 --rate 50/2 --start 1 --step 2 --grid 1 -o o.csv"
    run("tiles", name, *flags.split(), "--device", device)
    lines = read_csv("o.csv")
    found = [(int(n["frame"]), float(n["time"]), int(n["channel"])) for n in lines]
    assert found == [(t, t / 25, c) for t in range(1, 41, 2) for c in range(3)]
    means = [float(line["value"]) for line in lines]
    np.testing.assert_allclose(means, frames[1::2].mean((1, 2)).ravel(), rtol=1e-6)


@pytest.mark.parametrize("stat", ["mean", "sum", "std", "min", "max"])
@pytest.mark.parametrize("limit", [[], ["--memory-limit", "14k"]])
def test_stack_of_several_files(device, stat, limit):
    frames = np.concatenate([saved(dtype="uint16"), saved((2, 33, 50), "uint16", "b é.npy")])
    run("stack", "in.npy", "b é.npy", "--stat", stat, "--device", device, *limit, "-o", "Ö u.NPY")
    tolerance = 1e-6 if stat in ("mean", "std") else 0
    np.testing.assert_allclose(np.load("Ö u.NPY"), getattr(wide(frames), stat)(0), rtol=tolerance)


def test_stack_of_selected_axes(device):
    frames = saved((2, 5, 2, 6, 7))
    flags = "--select 0=1 --axis 1 --start -3 --stat sum -o o.npy"
    run("stack", "in.npy", *flags.split(), "--device", device)
    np.testing.assert_array_equal(np.load("o.npy"), wide(frames)[1, -3:].sum(0))


def test_a_preview_is_not_ruined_by_fill_nan_or_hot_pixels():
    image = np.tile(np.linspace(10, 20, 100, dtype=np.float32), (100, 1))
    image[:30], image[30, :50], image[31, :3] = -200, -90, (np.nan, np.inf, 1e30)
    np.save("in.npy", image)
    run("stack", "in.npy", "-o", "o.png")
    preview = read_png("o.png")
    assert preview[:30].max() == preview[31, 0] == 0
    np.testing.assert_allclose(preview[50], np.linspace(0, 255, 100), atol=4)


@pytest.mark.each_value(value=[0, np.inf])
@pytest.mark.parametrize("value", [0, 7, -7, np.nan, np.inf])
@pytest.mark.filterwarnings("error")
def test_flat_frames_can_be_drawn_and_summed_up(value):
    np.save("in.npy", np.full((1, 2, 90), value, np.float32))
    for command in ["stack"], ["tiles", "--grid", "1x2"]:
        run(*command, "in.npy")
        run(*command, "in.npy", "-o", "o.png", "--overwrite")


def test_the_plot(device):
    saved((9, 3, 40, 60), name="$a_ 映像$.npy")
    run("tiles", "$a_ 映像$.npy", "--axis=0", "--tile=7", "--device", device, "-o", "o.png")
    assert read_png("o.png").std() > 20


def test_a_tile_summary_stays_small_and_keeps_a_flash():
    levels = np.zeros(10_001, np.float32)
    levels[7777], levels[5] = 100, np.nan
    kept = tile_summary.TileSummary((np.array([0, 4]), np.array([0, 4])))
    for start in range(0, len(levels), 999):
        part = levels[start : start + 999]
        numbers = range(start, start + len(part))
        kept.add(numbers, np.array(numbers) / 10, part.reshape(-1, 1, 1))
    _, times, _, _, high = kept.levels.curves()
    assert len(times) <= traces.MAX_POINTS
    assert times[high.argmax()] == pytest.approx(777.7, abs=0.4)
    assert (kept.ends[0][1], kept.average().item()) == ((100, 7777), 0.01)


def test_summaries(device, capsys):
    frames = np.zeros((3, 32, 40), np.uint8)
    frames[2, 4, 5] = 240
    np.save("in.npy", frames)
    run("tiles", "in.npy", "--grid", "8x10", "--device", device)
    run("stack", "in.npy", "--stat", "sum", "--device", device)
    printed = capsys.readouterr().out
    assert "from 0 in frame 0 to 0.1875 in frame 2" in printed
    assert "5 at row 1, column 1" in printed
    assert "240 at row 4, column 5" in printed


def test_info(capsys):
    saved()
    run("info", "in.npy", "--step", 2)
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows.items() >= dict(frames="4", width="50", height="33", dtype="uint8").items()
    for flags in ["info"], ["--version"]:
        run(*flags)
        assert capsys.readouterr().out.split()[:2] == ["torchframes", torchframes.__version__]


@pytest.mark.parametrize("command", [[], ["info"], ["tiles"], ["regions"], ["stack"], ["mode"]])
def test_help_has_examples(command, capsys):
    run(*command, "--help")
    assert "examples:\n  torchframes " in capsys.readouterr().out


def test_a_bar_shows_on_a_terminal(monkeypatch, capsys):
    saved()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run("stack", "in.npy", "in.npy", "-o", "o.npy")
    assert "/14 " in capsys.readouterr().err


def test_a_real_video_has_its_own_times(shared_data):
    av = pytest.importorskip("av")
    path = shared_data("flipping_a_pancake.mkv")
    run("tiles", path, "--grid", 1, "--step", 3, "--memory-limit", "4M", "-o", "o.csv")
    with av.open(path) as video:
        frames = [(f.time, f.to_ndarray()[:240].mean()) for f in video.decode(video=0)][::3]
    found = [(float(line["time"]), float(line["value"])) for line in read_csv("o.csv")]
    np.testing.assert_allclose(found, frames, rtol=1e-6)


def test_a_real_tiff(shared_data):
    tifffile, path = pytest.importorskip("tifffile"), shared_data("sima_example.tif")
    run("stack", path, "--stat", "sum", "-o", "o.tif")
    np.testing.assert_array_equal(tifffile.imread("o.tif"), wide(tifffile.imread(path)).sum(0))


@pytest.mark.parametrize("spelling", ["32x32", "32X32", "32×32", "32", " 32 x 32 ", "32,32"])
def test_spellings_of_a_pair(spelling):
    assert values.pair(spelling) == (32, 32)


def test_the_flags_offer_what_the_library_takes():
    assert set(inputs.FORMATS) == set(opening.EXTENSIONS)
    assert set(inputs.PIXEL_FORMATS.split(", ")) <= set(PIXEL_FORMATS)
    assert set(inputs.PACKINGS) == set(PACKINGS)
    assert set(running.IMAGE_EXTENSIONS) == set(ENCODERS)
    assert (values.SLOWEST, values.FASTEST) == (raw.SLOWEST, raw.FASTEST)
    assert (MAX_RADIUS, tuple(DEFAULT_GRID)) == (mode.MAX_RADIUS, tiles.DEFAULT_GRID)


def test_spellings_of_a_size():
    sizes = {"1.5G": 3 * 2**29, "10mb": 10**7, "2GiB": 2**31, "512 m": 2**29, "99": 99, "7B": 7}
    assert {spelling: values.byte_count(spelling) for spelling in sizes} == sizes

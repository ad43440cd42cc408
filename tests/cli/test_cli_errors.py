"""Every failure is one line and a status, and leaves the folder as it was."""

import io
import os
import shlex
import signal
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from torchframes.cli import tile_statistics
from torchframes.cli.main import main

FRAMES = np.arange(20 * 40 * 50, dtype=np.uint16).reshape(20, 40, 50)
RAW = "--width 50 --height 40 --dtype uint16"


@pytest.fixture(autouse=True)
def _among_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", FRAMES)
    np.save("small.npy", FRAMES[:, :8])
    np.save("complex.npy", FRAMES.astype(np.complex64))
    np.save("axes.npy", FRAMES.reshape(4, 5, 40, 50))
    np.save("pickle.npy", np.full((2, 2), None))
    FRAMES.tofile("in.raw")
    Path("cut.npy").write_bytes(Path("in.npy").read_bytes()[:-1])
    Path("empty.mp4").touch()
    Path("old.npy").write_bytes(b"an earlier result")
    os.symlink("in.npy", "soft.npy")
    os.link("in.npy", "hard.npy")
    os.mkdir("folder.npy")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def fails(capsys):
    def check(command, line, status=1):
        before = contents()
        assert main(shlex.split(command)) == status
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert line in err
        assert contents() == before

    return check


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("info missing.mp4", "missing.mp4: No such file"),
        ("info 'two\nlines'", r"two\nlines: No such file"),
        ("info pixel_format=1.npy", " pixel_format=1.npy: No such file"),
        ("tiles empty.mp4 -o old.npy --overwrite", "empty.mp4: the file is empty"),
        ("stack in.npy cut.npy -o old.npy --overwrite", "cut.npy: truncated"),
        ("stack pickle.npy", "pickle.npy: "),
        ("stack complex.npy", "complex.npy: "),
        ("stack in.npy small.npy", "small.npy: its frames are 8x50 uint16, but those of in.npy"),
        ("tiles small.npy", "pass --grid 8x32 or less"),
        ("tiles in.npy --start 20 -o old.npy --overwrite", "in.npy: it has no frames from --start"),
        ("stack in.npy --stop 0 -o old.npy --overwrite", "in.npy: it has no frames from --start"),
        ("tiles in.npy --memory-limit 7k", "in.npy: --memory-limit is 7,168 bytes"),
        ("tiles in.npy --max-frame-bytes 1k", "raise --max-frame-bytes"),
        ("tiles in.npy --device tpu", "--device must be"),
        ("tiles in.npy --color rgb", "--color does not apply to the format npy"),
        ("tiles in.npy --pixel-format nv12", "--pixel-format does not apply"),
        ("tiles axes.npy", "pass --axis 0 to keep the others in each frame, or --select 1=INDEX"),
        ("tiles axes.npy --select 1=9", "--select needs an index below 5"),
        ("tiles in.raw", "in.raw: raw frames have no header, so pass --width and --height"),
        ("tiles in.raw --width 50", "both --width and --height"),
        ("tiles in.raw --width 51 --height 40", "--width, --height, --dtype, --pitch"),
        (f"tiles in.raw {RAW} --pixel-format rgb24", "such as RGB, pass --channels instead"),
        (f"tiles in.raw {RAW} --channels 2 --layout hw", "leave it or --channels out"),
        (f"tiles in.raw {RAW} --channels 2 --pixel-format p010", "leave it or --channels out"),
        (f"tiles - {RAW} --pitch {2**40}", "with a pitch of 1,099,511,627,776"),
        ("tiles in.npy -o out.txt", "out.txt: the output must end in one of .npy, .csv, .png"),
        ("stack in.npy -o nowhere/out.npy", "nowhere/out.npy: there is no folder"),
        ("stack in.npy -o folder.npy", "folder.npy: it is a folder"),
        (f"stack in.npy -o {'x' * 300}.npy", "File name too long"),
        ("stack in.npy -o ./in.npy", "it is an input"),
        ("stack in.npy -o soft.npy", "soft.npy: it is an input"),
        ("tiles soft.npy -o hard.npy", "hard.npy: it is an input"),
        ("stack in.npy --stat median --align --stop 0", "in.npy: it has no frames from --start"),
        ("stack in.npy --stat median --sigma 2", "--sigma does not apply to --stat median"),
        ("stack in.npy --deviation std", "--deviation does not apply to --stat mean"),
        (
            "stack in.raw --width 2 --height 1 --stat median --memory-limit 1k",
            "in.raw: --memory-limit is 1,024 bytes, but one pixel of 40,000 frames",
        ),
        ("mode in.npy --radius 1 -o soft.npy", "soft.npy: it is an input"),
        (
            "mode in.npy --radius 1 --stop 0 -o old.npy --overwrite",
            "in.npy: it has no frames from --start",
        ),
        ("mode in.npy --radius 1 -o o.png", "o.png: a PNG holds one frame; pick one with --start"),
        ("mode in.npy --radius 1 --bitshift 16", "in.npy: --bitshift must be from 0 to 15"),
        (
            "mode in.raw --width 50 --height 40 --dtype float32 --radius 1",
            "in.raw: its frames are float32, but the mode filter counts equal values",
        ),
    ],
)
def test_bad_input(fails, command, line):
    fails(command, line)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--grid={grid}" for grid in ("0x4", "-1", "4x", "2x3x4", "1.5", "")),
        *(f"--memory-limit {limit}" for limit in ("-1", "0", "lots", "1e9", "5X")),
        *(f"--rate {rate}" for rate in ("0", "nan", "1/0", "1e999")),
        *("--grid 2 --tile 2", "--step 0", "--stat sum", "--select C", "--gri 2"),
    ],
)
def test_bad_flags(fails, flags):
    fails(f"tiles in.npy {flags}", flags.split()[0].partition("=")[0], status=2)


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("mode", "required: --radius"),
        ("mode --radius 33", "--radius: must be 32 or less"),
        ("mode --radius -1", "--radius: must be 0 or more"),
        ("mode --radius 1 --min-count 0", "--min-count: must be 1 or more"),
        ("mode --radius 1 --ignore 0.5", "--ignore: must be a whole number"),
        ("stack --ignore none", "--ignore: must be a number"),
        ("stack --stat clipped-mean --sigma 0", "--sigma: must be a number above 0"),
        ("stack --stat clipped-mean --iterations 0", "--iterations: must be 1 or more"),
    ],
)
def test_bad_settings(fails, command, line):
    fails(f"{command} in.npy", line, status=2)


@pytest.mark.parametrize("source", ["images", "'images/*.png'"])
def test_an_image_of_a_folder_is_an_input(fails, source):
    os.mkdir("images")
    for name in "12":
        pytest.importorskip("PIL.Image").new("L", (4, 4)).save(f"images/{name}.png")
    fails(f"stack {source} -o images/2.png", "images/2.png: it is an input")


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("tiles in.npy -o o.png", "matplotlib.figure"),
        ("stack in.npy -o o.tif", "tifffile"),
    ],
)
def test_a_missing_extra(fails, monkeypatch, command, module):
    monkeypatch.setitem(sys.modules, module, None)
    fails(command, f"pip install {module.partition('.')[0]}")


COMMANDS = ["tiles", "stack", "stack --stat median", "mode --radius 1"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_pipe_that_ends_within_its_first_frame(fails, monkeypatch, command, device):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FRAMES.tobytes()[:99])))
    fails(
        f"{command} - {RAW} --device {device} -o old.npy --overwrite",
        "standard input: it ended 99 bytes",
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_an_existing_output_is_replaced_only_on_request(fails, monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe := io.BytesIO(FRAMES.tobytes())))
    fails(f"{command} - {RAW} -o small.npy", "small.npy: it exists; choose another name, or pass")
    assert pipe.tell() == 0
    fails(f"{command} in.npy -o in.npy --overwrite", "it is an input")
    for flags in "-o new.npy", "-o small.npy --overwrite":
        assert main(f"{command} in.npy {flags}".split()) == 0
    assert Path("small.npy").read_bytes() == Path("new.npy").read_bytes()


def test_a_forgotten_output_name_does_not_cost_the_first_file(fails):
    fails("stack -o hard.npy small.npy small.npy", "hard.npy: it exists")


@pytest.mark.parametrize("source", ["in.raw", "-"])
def test_an_output_that_appears_during_the_work_is_kept(monkeypatch, capsys, source):
    measure, before = tile_statistics.STATS["mean"], set(contents())

    def racing(*arguments, **options):
        Path("o.npy").write_bytes(b"another program's")
        return measure(*arguments, **options)

    monkeypatch.setitem(tile_statistics.STATS, "mean", racing)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FRAMES.tobytes())))
    assert main(f"tiles {source} {RAW} --grid 1 -o o.npy".split()) == 1
    line, new = capsys.readouterr().err, set(contents()) - before - {Path("o.npy")}
    assert "o.npy: it appeared during the work" in line
    assert Path("o.npy").read_bytes() == b"another program's"
    assert len(new) == (source == "-")  # a pipe cannot be read again, so its result is saved
    for spare in new:
        assert spare.name in line
        np.testing.assert_array_equal(np.load(spare)[:, 0, 0], FRAMES.mean((1, 2)))


@pytest.mark.parametrize(
    "command",
    ["tiles -o old.npy", "tiles -o o.csv", "stack -o old.npy", "mode --radius 1 -o o.tif"],
)
def test_no_room_to_write(fails, command):
    resource = pytest.importorskip("resource")
    assert main([*command.split(), "in.npy", "--overwrite"]) == 0  # may write a kernel cache
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        line = f"{command.split()[-1]}: cannot be written (File too large)"
        fails(f"{command} in.npy --overwrite", line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_closed_output_pipe(fails, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        fails("info in.npy", "standard output: Broken pipe")


def signal_in_the_second_chunk(monkeypatch, number):
    calls, measure = [], tile_statistics.STATS["mean"]

    def signalling(*arguments, **options):
        calls.append(len(arguments[1]))
        if len(calls) == 2:
            signal.raise_signal(number)
        return measure(*arguments, **options)

    monkeypatch.setitem(tile_statistics.STATS, "mean", signalling)
    return calls


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_output_of_a_file(fails, monkeypatch, number):
    signal_in_the_second_chunk(monkeypatch, number)
    fails(
        "tiles in.npy --memory-limit 16k -o old.npy --overwrite",
        "torchframes: ",
        status=128 + number,
    )


def test_ctrl_c_amid_the_work_on_a_pipe_loses_no_frame(monkeypatch, device):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FRAMES.tobytes())))
    calls = signal_in_the_second_chunk(monkeypatch, signal.SIGINT)
    assert (
        main(f"tiles - {RAW} --grid 1 --memory-limit 16k --device {device} -o o.npy".split()) == 0
    )
    assert len(calls) == 2
    np.testing.assert_array_equal(np.load("o.npy")[:, 0, 0], FRAMES[: sum(calls)].mean((1, 2)))


@pytest.mark.parametrize("stat", ["sum", "median"])
def test_ctrl_c_ends_a_stalled_camera_and_keeps_its_frames(monkeypatch, device, stat):
    class Camera(io.BytesIO):
        def readinto(self, target):
            if count := super().readinto(target):
                return count
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait(30)
            pytest.fail("the read was not interrupted")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Camera(FRAMES.tobytes()[:-9])))
    assert main(f"stack - {RAW} --stat {stat} --device {device} -o o.npy".split()) == 0
    np.testing.assert_array_equal(np.load("o.npy"), getattr(np, stat)(FRAMES[:-1], 0))


def test_permissions_are_those_of_a_plain_write():
    os.chmod("old.npy", 0o640)
    os.symlink("old.npy", "link.npy")
    for name in "new.npy", "link.npy":
        assert main(["stack", "in.npy", "-o", name, "--overwrite"]) == 0
    assert os.stat("new.npy").st_mode == os.stat("in.npy").st_mode
    assert stat.S_IMODE(os.stat("old.npy").st_mode) == 0o640
    assert np.load("old.npy").shape == (40, 50)

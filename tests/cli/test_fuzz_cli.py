"""Any flag with any value gives the right result, or one line and no change to the folder."""

import contextlib
import io
import os
import re
import sys
import warnings
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from raw_oracle import dumps

from torchframes.cli import values
from torchframes.cli.main import COMMANDS, main

FRAMES = np.random.default_rng(0).integers(0, 9, (5, 6, 8), np.uint8)
EARLIER = b"an earlier result"
# Python's own complaints, and argparse's about a parser that raised one.
UNHELPFUL = re.compile(
    r"not (raw frames|a .npy file)|invalid \w+ value|invalid literal|Exceeds the limit|[oO]verflow"
    r"|too (large|big) to|has no attribute|out of memory|not supported between|codec can't|=\(H, W"
)


@pytest.fixture(scope="module", autouse=True)
def _among_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cli"))
        np.save("in.npy", FRAMES)
        FRAMES.tofile("in.raw")
        np.save("labels.npy", FRAMES[0])
        yield


def run(*words, piped=b""):
    """The status and the text, after the checks that hold for any command."""
    Path("out.npy").write_bytes(EARLIER)
    words = (words[0], "--overwrite", *words[1:]) if "-o" in words else words
    before, out, err = set(os.listdir()), io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped))),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        status = main(list(map(str, words)))
    assert not [str(warning.message) for warning in warned if warning.category is RuntimeWarning]
    if status == 0:
        assert err.getvalue() == ""
        return status, out.getvalue()
    line = err.getvalue()
    assert (status, out.getvalue(), len(line.splitlines())) in [(1, "", 1), (2, "", 1)]
    assert not UNHELPFUL.search(line), line
    if line.endswith(" was kept\n"):  # a pipe that ended inside a frame
        assert "-" in words
        assert np.load("out.npy").size
        return status, line
    assert (set(os.listdir()), Path("out.npy").read_bytes()) == (before, EARLIER)
    return status, line


def flags_of(command):
    """From its help, so that a new flag is fuzzed too."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main([command, "--help"])
    return re.findall(r"^  (?:-o.*, )?(--[a-z-]+) [A-Z{]", text.getvalue(), re.MULTILINE)


FLAGS = [(command, flag) for command in COMMANDS for flag in flags_of(command)]
EDGES = [sign * 2**bits + by for bits in (31, 62, 63, 64) for sign in (1, -1) for by in (-1, 0)]
WORDS = [
    *("", " ", "-", "--", "nan", "-inf", "1e308", "1e-320", "1e999999999", "1/0", "0/1", "1_0"),
    *(
        "9" * 5000,
        f"0={'9' * 5000}",
        "\u0663",
        "\xb2",
        "\u22121",
        "%s",
        "{0}",
        "\\1",
        "\udcff",
        "a\nb",
    ),
    *("cuda:-1", "cuda:999999999999", "cpu:7", "meta", "u2,u2", "O", "bool", "bfloat16", "c8"),
    *("raw", "tiff", "hwc", "chw", "hw", "nv12", "rgb", "std", "0=0", "-1=-1", "C=0", "2x2", "1k"),
    *("p0", "p99.9", "p101", "p", "pnan", "motion", "sharpness", "rggb", "mipi10", "mono12p"),
    *("1:5", ":", "-inf:inf", "5:1", "nan:", "1:2:3", "1e30:", f"-{'9' * 400}:{'9' * 5000}"),
]
VALUES = st.one_of(
    st.integers(-2, 9).map(str),
    st.sampled_from(EDGES).map(str),
    st.sampled_from(WORDS),
    st.text("0129-+.,=:pxekB ", max_size=5),
)
SOURCES = [["in.npy"], *([name, "--width", 8, "--height", 6] for name in ("in.raw", "-"))]
NEEDED = {"tiles": ["--grid", 1], "regions": ["--labels", "labels.npy"], "mode": ["--radius", 1]}


@settings(max_examples=200)
@given(st.sampled_from(FLAGS), VALUES, st.sampled_from(SOURCES), st.booleans())
@example(("tiles", "--rate"), "1e999999999", SOURCES[1], False)
@example(("tiles", "--rate"), "1e-320", SOURCES[1], False)
@example(("tiles", "--output"), "--", SOURCES[0], True)
@example(("stack", "--stat"), "--", SOURCES[0], True)
@example(("stack", "--memory-limit"), "9" * 5000, SOURCES[0], False)
@example(("info", "--axis"), "9" * 5000, SOURCES[0], False)
def test_any_value_of_any_flag(place, value, source, is_joined):
    command, flag = place
    words = [command, *source, *([] if flag == "--tile" else NEEDED.get(command, []))]
    words += [] if command == "info" else ["--device", "cpu", "-o", "out.npy"]
    words += (
        ["--stat", "clipped-mean"] if flag in ("--sigma", "--iterations", "--deviation") else []
    )
    words += [f"{flag}={value}"] if is_joined else [flag, value]
    status, text = run(*words, piped=FRAMES.tobytes())
    if status == 2:
        assert flag in text
    elif status == 0 and command != "info":
        assert np.load("out.npy").size


@settings(max_examples=100)
@given(
    st.sampled_from(["mean", "max", "sharpness", "motion", "p50"]),
    st.dictionaries(st.sampled_from(["--valid", "--ignore"]), VALUES, max_size=1),
    st.sets(st.sampled_from(["--bayer=grbg", "--packing=mipi10", "--valid=2:7", "--ignore=3"])),
    st.sampled_from(SOURCES),
)
@pytest.mark.slow
def test_the_flags_of_tiles_together(stat, drawn, fixed, source):
    flags = [*sorted(fixed), *(f"{flag}={value}" for flag, value in drawn.items())]
    words = "tiles", *source, "--tile", 2, "--stat", stat, *flags, "-o", "out.npy"
    status, _ = run(*words, piped=FRAMES.tobytes())
    assert status == 0 or drawn or ("--packing=mipi10" in fixed and source == ["in.npy"])
    if status == 0:
        assert np.load("out.npy").shape[1:] == ((4, 2, 2) if "--bayer=grbg" in fixed else (3, 4))


@settings(max_examples=25)
@given(dumps(["uint8", "<u2", ">u2"]), st.integers(0, 3), st.sampled_from(["dump", "-"]))
@pytest.mark.slow
def test_raw_flags_give_the_oracles_frames(dump, offset, name):
    layout, data = dump
    options = dict(layout.options, offset=offset)
    sizes = dict(zip(options["layout"] or "HW", options.pop("shape"), strict=True))
    options |= {"height": sizes["H"], "width": sizes["W"], "channels": sizes.get("C")}
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]
    Path("dump").write_bytes(stored := bytes(offset) + data)
    status, _ = run("stack", name, *flags, "--stat", "sum", "-o", "out.npy", piped=stored)
    expected = layout.frames(data) if data else None
    assert status == (expected is None)
    if expected is not None:
        np.testing.assert_array_equal(np.load("out.npy"), expected.sum(0))


ENDS = st.none() | st.integers(-7, 7) | st.sampled_from([2**62, -(2**62)])
SIZES = st.integers(1, 9) | st.just(10**18 - 1)


@settings(max_examples=30)
@given(
    st.sampled_from(["--grid", "--tile"]),
    st.tuples(SIZES, SIZES),
    st.sampled_from(["{}x{}", " {} X {} ", "{}×{}", "{}, {}"]),
    st.builds(slice, ENDS, ENDS, st.sampled_from([None, 2, 3, 2**62])),
)
@pytest.mark.slow
def test_tiles_of_any_grid_and_slice(flag, sizes, spelling, picked):
    ends = {f"--{name}": getattr(picked, name) for name in ("start", "stop", "step")}
    flags = [word for end in ends.items() if end[1] is not None for word in end]
    status, _ = run("tiles", "in.npy", flag, spelling.format(*sizes), *flags, "-o", "out.npy")
    is_too_fine = flag == "--grid" and (sizes[0] > 6 or sizes[1] > 8)
    assert status == (is_too_fine or not len(FRAMES[picked]))
    if status:
        return
    sums, counts = FRAMES[picked].astype(int), np.ones((1, 6, 8), int)
    for axis, size, length in zip((1, 2), sizes, (6, 8), strict=True):
        is_grid = flag == "--grid"
        starts = [i * length // size for i in range(size)] if is_grid else range(0, length, size)
        sums, counts = (np.add.reduceat(each, starts, axis) for each in (sums, counts))
    np.testing.assert_array_equal(np.load("out.npy"), (sums / counts).astype(np.float32))


@given(
    st.decimals(1, 9999, places=2),
    st.sampled_from(
        ["", "b", *(prefix + end for prefix in "kmgt" for end in ("", "i", "ib", "b"))]
    ),
    st.sampled_from([str.lower, str.upper]),
    st.sampled_from(["", " "]),
)
def test_sizes_count_as_documented(number, unit, case, space):
    power = " kmgt".index(unit.rstrip("ib") or " ")
    scale = 1000**power if unit[1:] == "b" else 1024**power
    assert values.byte_count(f"{number}{space}{case(unit)}") == int(Fraction(number) * scale)


@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_a_rate_may_be_a_ratio(frames, seconds):
    assert values.rate(f"{frames}/{seconds}") == float(Fraction(frames, seconds))


@pytest.mark.parametrize(
    "flags", ["--ignore -1e30", "--ignore -INF", "--select -1=-2", "--axis -1"]
)
def test_a_value_may_start_with_a_minus(flags):
    assert run("stack", "in.npy", *flags.split(), "-o", "out.npy")[0] == 0
    picked = FRAMES[None, ..., -2] if "--select" in flags else FRAMES
    np.testing.assert_allclose(np.load("out.npy"), picked.mean(-("--axis" in flags)), rtol=1e-6)


def test_names_after_two_dashes_stay_as_they_are():
    for name in "--axis", "-1":
        Path(name).write_bytes(Path("in.npy").read_bytes())
    assert "2 files" in run("stack", "--", "--axis", "-1")[1]


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("tiles --tile 1,024", "write 1024 for one number, or 1x24 for two"),
        ("stack --ignore 1e999", "beyond float64"),
        ("stack --ignore 1e-999", "beyond float64"),
    ],
)
def test_a_value_that_would_pass_for_another(command, line):
    assert line in run(*command.split(), "in.npy")[1]

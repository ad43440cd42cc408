"""A file with changed bytes is refused by name, or read in little time and memory."""

import re
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
import tifffile
import videos
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from stack_files import assert_same, noise

from torchframes import open_frames
from torchframes.io.errors import FileError

FRAMES = noise((5, 6, 7))
MOST_BYTES = 2**24
VIDEOS = ["last.mp4", "first.mp4", "fragments.mp4", "h264.mkv", "live.webm"]
ARRAYS = {
    "plain.npy": lambda path: np.save(path, FRAMES),
    "plain.fits": lambda path: fits.writeto(path, FRAMES),
    "second.fits": lambda path: fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(FRAMES)]).writeto(
        path
    ),
    "tiled.fits": lambda path: fits.CompImageHDU(FRAMES).writeto(path),
    "pages.tif": lambda path: tifffile.imwrite(path, FRAMES, metadata=None),
    "shaped.tif": lambda path: tifffile.imwrite(path, FRAMES),
    "imagej.tif": lambda path: tifffile.imwrite(path, FRAMES, imagej=True),
    "big.ome.tif": lambda path: tifffile.imwrite(path, FRAMES, bigtiff=True, compression="zlib"),
}
LENGTHS = [
    struct.pack(order + code, number)
    for order in "<>"
    for code, numbers in (("I", (0, 1, 8, 2**24, 2**31 - 1, 2**32 - 1)), ("Q", (2**63, 2**64 - 1)))
    for number in numbers
]
NUMERALS = [b"0", b"-1", b"1", b"2", b"9", b"999", b"99999999", b"9" * 19, b"1e99", b"1.5"]
PLACES = st.integers(0, 2**16)
CHANGES = st.one_of(
    st.tuples(st.just("flip"), PLACES, st.integers(0, 7)),
    st.tuples(st.just("write"), PLACES, st.sampled_from(LENGTHS)),
    st.tuples(st.just("number"), PLACES, st.sampled_from(NUMERALS)),
    st.tuples(st.just("drop"), PLACES, st.integers(1, 9)),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    for name, write in ARRAYS.items():
        write(folder / name)
    for name in VIDEOS:
        videos.write(folder / name, videos.scenes(14, 16, 16), **videos.KINDS[name])
    return folder


def changed(path, changes):
    data = bytearray(path.read_bytes())
    for kind, place, value in changes:
        # FITS is mostly padding, and its numbers and those of other metadata are text.
        pattern = rb"\d" if kind == "number" else rb"[^ \0]" if path.suffix == ".fits" else None
        places = (pattern and [m.start() for m in re.finditer(pattern, data)]) or range(len(data))
        at = places[place * 7919 % len(places)]
        if kind == "flip":
            data[at] ^= 1 << value
        elif kind == "drop":
            del data[at : at + value]
        else:
            at = max(0, at + 1 - len(value)) if kind == "number" else at
            data[at : at + len(value)] = value
    return written(path, data)


def written(path, data):
    copy = path.with_name(f"changed {path.name}")
    copy.write_bytes(data)
    return copy


def measured(function, *arguments):
    tracemalloc.start()
    try:
        result = function(*arguments)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    return result


def read(path, on_damage="raise"):
    """None if it is refused."""
    try:
        file = open_frames(path, max_frame_bytes=2**20, on_damage=on_damage)
        frames = [frame.numpy() for frame in file]
        assert len(file) == len(frames)
    except FileError as error:
        message = str(error)
    else:
        return np.stack(frames)
    assert message.startswith(f"{path}: ")
    assert len(message.splitlines()) == 1
    return None


@pytest.mark.each_value(name=[*ARRAYS][:1])
@settings(max_examples=15)
@given(st.lists(CHANGES, min_size=1, max_size=2))
@pytest.mark.parametrize("name", ARRAYS)
def test_a_changed_array(folder, name, changes):
    path = changed(folder / name, changes)
    frames = measured(read, path)
    if frames is not None and name == "plain.npy":
        assert_same(frames, np.load(path).reshape(frames.shape))
    elif frames is not None and name in ("plain.fits", "second.fits"):
        assert frames.size * 2 <= path.stat().st_size


@pytest.mark.each_value(name=["h264.mkv", "first.mp4"])
@settings(max_examples=10)
@given(PLACES)
@pytest.mark.parametrize("name", [*ARRAYS, "last.mp4", "first.mp4", "h264.mkv"])
def test_a_cut_file_is_refused_unless_its_frames_are_whole(folder, name, place):
    data = (folder / name).read_bytes()
    frames = read(written(folder / name, data[: place * 7919 % len(data)]))
    if frames is not None:
        assert_same(frames, FRAMES if name in ARRAYS else videos.plain_decode(folder / name))


@pytest.mark.each_value(name=["big.ome.tif"])
@settings(max_examples=10)
@given(PLACES)
@pytest.mark.parametrize("name", [*ARRAYS, "first.mp4", "h264.mkv"])
def test_a_cut_file_that_is_skipped_gives_only_true_frames_and_warns(folder, name, place):
    data = (folder / name).read_bytes()
    whole = FRAMES if name in ARRAYS else videos.plain_decode(folder / name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        frames = read(written(folder / name, data[: place * 7919 % len(data)]), "skip")
    if frames is not None:
        rest = iter(whole)
        assert all(any(np.array_equal(frame, true) for true in rest) for frame in frames)
        assert caught or len(frames) == len(whole)


@pytest.mark.each_value(name=["h264.mkv", "first.mp4"])
@settings(max_examples=10)
@given(CHANGES)
@pytest.mark.parametrize("name", VIDEOS)
def test_a_changed_video(folder, name, change):
    path = changed(folder / name, [change])
    frames = read(path)
    # An MP4's changed times can pass for an edit, and live WebM states no length.
    if frames is not None and len(frames) != 14:
        assert name != "h264.mkv"
        assert len(frames) == len(videos.plain_decode(path))


def test_an_npy_header_that_states_gigabytes(folder):
    path = folder / "plain.npy"
    data = b"\x93NUMPY\2\0" + b"\xff" * 4 + path.read_bytes()[12:]
    assert measured(read, written(path, data)) is None
